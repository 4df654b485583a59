//! Parses one statement, and lets through only the kinds on the allow-list.

use std::collections::BTreeSet;

use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::admin::{self, Alteration, Show};
use super::nesting::{check_depth, check_expansion};
use super::script::{Script, spell};
use super::{query, spelling};
use crate::{Error, Result};

pub(super) const LONGEST_STATEMENT: usize = 200_000;
const MOST_TABLES: usize = 1000;

/// One parsed statement. It has no `Debug`, since it may hold a password or a clear value.
pub struct Statement {
    pub(super) kind: Kind,
    pub(super) tokens: Vec<TokenWithSpan>,
}

pub(super) enum Kind {
    Query(Query),
    Show(Show),
    Change(Box<Alteration>),
}

/// Kept as tokens: what its names mean depends on who runs it, and when.
#[derive(Clone)]
pub(super) struct Query {
    pub tokens: Vec<TokenWithSpan>,
    pub explain: Option<Explain>,
    pub relations: BTreeSet<String>,
    pub aliases: Vec<String>,
}

#[derive(Clone, Copy)]
pub(super) struct Explain {
    pub analyze: bool,
    pub verbose: bool,
}

impl Statement {
    /// Parses all of `sql` before any of it runs.
    pub fn parse_all(sql: &str) -> Result<Vec<Self>> {
        Script::split(sql)?.bind(&[])
    }

    pub(super) fn new(tokens: Vec<TokenWithSpan>) -> Result<Self> {
        Ok(Self { kind: parse(&tokens)?, tokens })
    }

    /// SQL that parses to this statement, with its parameters written in.
    pub fn text(&self) -> String {
        spell(&self.tokens)
    }

    /// As PostgreSQL names a finished statement, such as `CREATE ROLE` or `INSERT 0 5`.
    pub fn tag(&self, rows: Option<u64>) -> String {
        let mut words =
            self.tokens.iter().filter(|token| !is_space(token)).map(|token| token.token.to_string().to_uppercase());
        match (words.next().unwrap_or_default().as_str(), rows) {
            (verb @ ("CREATE" | "ALTER" | "DROP"), _) => format!("{verb} {}", words.next().unwrap_or_default()),
            ("INSERT", Some(rows)) => format!("INSERT 0 {rows}"),
            (verb, Some(rows)) => format!("{verb} {rows}"),
            (verb, None) => verb.to_owned(),
        }
    }

    pub fn changes(&self) -> bool {
        matches!(self.kind, Kind::Change(_))
    }

    /// Whether its result is rows that a reader may want.
    pub fn has_rows(&self) -> bool {
        if let Kind::Change(change) = &self.kind { matches!(**change, Alteration::CreateKey { .. }) } else { true }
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

pub(super) fn is_space(token: &TokenWithSpan) -> bool {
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
        let tree = parse_query(tokens.clone())?;
        let (relations, aliases) = (query::relations(&tree), spelling::aliases(&tree));
        return Ok(Kind::Query(Query { tokens, explain, relations, aliases }));
    }
    let known = explain.is_none() && admin::starts_statement(&parser);
    if !known {
        let line = parser.peek_token().span.start.line;
        return Err(Error::Sql(format!(
            "the statement on line {line} is not allowed. Cloakroom runs SELECT, EXPLAIN SELECT, DESCRIBE, SHOW, GRANT, DENY \
             and REVOKE, \
             and CREATE, ALTER and DROP for users, roles, API keys and elements; load tables with `cloakroom protect`"
        )));
    }
    parse_whole(parser, admin::parse)
}

pub(super) fn parse_query(tokens: Vec<TokenWithSpan>) -> Result<Box<ast::Query>> {
    let query = parse_whole(parser(tokens), |parser| parser.parse_query())?;
    check_depth(&query)?;
    check_expansion(&query)?;
    Ok(query)
}
