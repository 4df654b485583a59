//! Splits SQL into statements, and lets through only the kinds on the allow-list.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, Expr, Visit, Visitor};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::admin::{self, Alteration, Show};
use crate::{Error, Result};

const LONGEST_STATEMENT: usize = 200_000;
const DEEPEST: usize = 1000;
const MOST_TABLES: usize = 1000;

/// One parsed statement. It has no `Debug`, since it may hold a password or a clear value.
pub struct Statement {
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Query(Query),
    Show(Show),
    Change(Box<Alteration>),
}

/// Kept as tokens: what its names mean depends on who runs it, and when.
pub(super) struct Query {
    pub tokens: Vec<TokenWithSpan>,
    pub explain: Option<Explain>,
}

#[derive(Clone, Copy)]
pub(super) struct Explain {
    pub analyze: bool,
    pub verbose: bool,
}

impl Statement {
    /// Parses all of `sql` before any of it runs.
    pub fn parse_all(sql: &str) -> Result<Vec<Self>> {
        let tokens = tokenize(sql.trim_start_matches('\u{feff}'))?;
        let statements =
            tokens.split(|token| token.token == Token::SemiColon).filter(|tokens| !tokens.iter().all(is_space));
        statements.map(|tokens| Ok(Self { kind: parse(tokens)? })).collect()
    }

    /// Whether `sql` ends in a semicolon that is in no string or comment.
    pub fn is_complete(sql: &str) -> bool {
        tokenize(sql).is_ok_and(|tokens| {
            tokens.iter().rfind(|token| !is_space(token)).is_some_and(|last| last.token == Token::SemiColon)
        })
    }
}

fn is_any_of(token: &Token, keywords: &[Keyword]) -> bool {
    matches!(token, Token::Word(word) if keywords.contains(&word.keyword))
}

fn is_space(token: &TokenWithSpan) -> bool {
    matches!(token.token, Token::Whitespace(_))
}

pub(super) fn tokenize(sql: &str) -> Result<Vec<TokenWithSpan>> {
    let tokens = Tokenizer::new(&GenericDialect, sql).tokenize_with_location();
    tokens.map_err(|error| {
        Error::Sql(format!(
            "syntax error at line {}, column {}: {}",
            error.location.line,
            error.location.column,
            cloakroom_formats::scrub(&error.message)
        ))
    })
}

pub(super) fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    Parser::new(&GenericDialect).with_tokens_with_locations(tokens)
}

/// Runs `parse`, which must use up the tokens.
pub(super) fn parse_whole<T>(
    mut parser: Parser,
    parse: impl FnOnce(&mut Parser) -> std::result::Result<T, ParserError>,
) -> Result<T> {
    let parsed = parse(&mut parser).and_then(|parsed| match parser.peek_token() {
        end if end.token == Token::EOF => Ok(parsed),
        other => parser.expected("the end of the statement", other),
    });
    parsed.map_err(syntax_error)
}

/// The parser's message quotes what it found, which may be a password.
fn syntax_error(error: ParserError) -> Error {
    let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = error else {
        return Error::Sql("the statement is nested too deeply".into());
    };
    let place = message
        .rsplit_once(" at Line: ")
        .map(|(_, place)| place)
        .filter(|place| place.replace(", Column: ", "").bytes().all(|byte| byte.is_ascii_digit()));
    let place =
        place.map_or(" at the end".into(), |place| format!(" at line {}", place.replace(", Column:", ", column")));
    match message.split_once(", found: ") {
        Some((expected, _)) => {
            Error::Sql(format!("syntax error{place}: {}", expected.replace("Expected:", "expected")))
        }
        None => Error::Sql(format!("syntax error: {}", cloakroom_formats::scrub(&message))),
    }
}

fn parse(tokens: &[TokenWithSpan]) -> Result<Kind> {
    let is_table = |token: &&TokenWithSpan| is_any_of(&token.token, &[Keyword::SELECT, Keyword::JOIN]);
    if tokens.iter().filter(|token| !is_space(token)).count() > LONGEST_STATEMENT
        || tokens.iter().filter(is_table).count() > MOST_TABLES
    {
        return Err(Error::Sql("a statement has at most 200,000 words and signs, and 1,000 SELECTs and JOINs".into()));
    }
    let mut parser = parser(tokens.to_vec());
    let explain = parser.parse_keyword(Keyword::EXPLAIN).then(|| Explain {
        analyze: parser.parse_keyword(Keyword::ANALYZE),
        verbose: parser.parse_keyword(Keyword::VERBOSE),
    });
    let first = parser.peek_token().token;
    let starts_query = is_any_of(&first, &[Keyword::SELECT, Keyword::WITH, Keyword::VALUES, Keyword::FROM]);
    if starts_query || first == Token::LParen {
        let tokens = tokens[parser.index()..].to_vec();
        parse_query(tokens.clone())?;
        return Ok(Kind::Query(Query { tokens, explain }));
    }
    let known = explain.is_none() && admin::starts_statement(&parser);
    if !known {
        let line = parser.peek_token().span.start.line;
        return Err(Error::Sql(format!(
            "the statement on line {line} is not allowed. Cloakroom runs SELECT, EXPLAIN SELECT, DESCRIBE, SHOW, GRANT, DENY \
             and REVOKE, \
             and CREATE, ALTER and DROP for users, roles and elements; load tables with `cloakroom protect`"
        )));
    }
    parse_whole(parser, admin::parse)
}

pub(super) fn parse_query(tokens: Vec<TokenWithSpan>) -> Result<Box<ast::Query>> {
    let query = parse_whole(parser(tokens), |parser| parser.parse_query())?;
    check_depth(&query)?;
    Ok(query)
}

/// The parser limits parentheses, but builds a chain such as `1 + 1 + …` to any depth.
pub(super) fn check_depth(tree: &impl Visit) -> Result<()> {
    struct Depth(usize);
    impl Visitor for Depth {
        type Break = ();

        fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
            self.0 += 1;
            if self.0 > DEEPEST { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }

        fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
            self.0 -= 1;
            ControlFlow::Continue(())
        }
    }
    tree.visit(&mut Depth(0))
        .continue_value()
        .ok_or_else(|| Error::Sql("an expression is over 1,000 operators deep; use IN for a long list".into()))
}
