//! Parses one statement, and lets through only the kinds on the allow-list.

use std::collections::BTreeSet;

use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::nesting::{check_breadth, check_depth, check_expansion, check_tokens};
use super::script::{Script, spell};
use super::spelling;
use super::words::Words;
use crate::sql::admin::{self, Alteration, Control, Show};
use crate::sql::query;
use crate::sql::scan::row_rules::SystemColumn;
use crate::sql::write::{self, Target, Write};
use crate::{Error, Result};

/// One parsed statement. It has no `Debug`, since it may hold a password or a clear value.
pub struct Statement {
    pub(in crate::sql) kind: Kind,
    pub(in crate::sql) tokens: Vec<TokenWithSpan>,
}

pub(in crate::sql) enum Kind {
    Query(Query),
    Show(Show),
    Change(Box<Alteration>),
    Write(Box<Write>),
    Control(Control),
}

/// Kept as tokens: what its names mean depends on who runs it, and when.
#[derive(Clone)]
pub(in crate::sql) struct Query {
    pub tokens: Vec<TokenWithSpan>,
    pub explain: Option<Explain>,
    pub relations: BTreeSet<String>,
    pub aliases: Vec<String>,
    pub names_system_column: bool,
    /// For the query behind a write.
    pub target: Option<Target>,
    /// Whether a literal such as 0.1 is a decimal, and not a float.
    pub has_exact_numbers: bool,
}

#[derive(Clone, Copy)]
pub(in crate::sql) struct Explain {
    pub analyze: bool,
    pub verbose: bool,
}

impl Statement {
    /// Parses all of `sql` before any of it runs.
    pub fn parse_all(sql: &str) -> Result<Vec<Self>> {
        Script::split(sql)?.bind(&[])
    }

    pub(in crate::sql) fn new(tokens: Vec<TokenWithSpan>) -> Result<Self> {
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
        matches!(&self.kind, Kind::Change(change) if !change.is_dry_run())
            || (matches!(self.kind, Kind::Write(_) | Kind::Control(_)) && self.chosen_queue().is_none())
    }

    /// Whether it waits in a queue.
    pub fn is_job(&self) -> bool {
        matches!(self.kind, Kind::Query(_) | Kind::Write(_) | Kind::Control(Control::Rotate(_)))
    }

    /// For `SET queue`.
    pub fn chosen_queue(&self) -> Option<&Option<String>> {
        if let Kind::Control(Control::SetQueue(name)) = &self.kind { Some(name) } else { None }
    }

    /// Whether its result is rows that a reader may want.
    pub fn has_rows(&self) -> bool {
        match &self.kind {
            Kind::Query(_) | Kind::Show(_) => true,
            Kind::Change(change) => matches!(**change, Alteration::CreateKey { .. } | Alteration::ApplyPolicy { .. }),
            Kind::Write(_) | Kind::Control(_) => false,
        }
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

pub(in crate::sql) fn is_space(token: &TokenWithSpan) -> bool {
    matches!(token.token, Token::Whitespace(_))
}

pub(in crate::sql) fn tokenize(sql: &str) -> Result<Vec<TokenWithSpan>> {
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

pub(in crate::sql) fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    Parser::new(&GenericDialect).with_tokens_with_locations(tokens)
}

/// Runs `parse`, which must use up the tokens.
pub(in crate::sql) fn parse_whole<T>(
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
    check_tokens(tokens)?;
    let mut parser = parser(tokens.to_vec());
    let opening = Words(&mut parser).opening();
    if write::starts_statement(&opening) {
        let write = parse_whole(parser, |parser| Words(parser).write())?;
        return Ok(Kind::Write(Box::new(write.compose(names_system_column(tokens))?)));
    } else if admin::starts_statement(&opening) {
        return parse_whole(parser, admin::parse);
    }
    let explain = parser.parse_keyword(Keyword::EXPLAIN).then(|| Explain {
        analyze: parser.parse_keyword(Keyword::ANALYZE),
        verbose: parser.parse_keyword(Keyword::VERBOSE),
    });
    let first = parser.peek_token();
    if is_any_of(&first.token, &[Keyword::SELECT, Keyword::WITH, Keyword::VALUES, Keyword::FROM])
        || first.token == Token::LParen
    {
        return Ok(Kind::Query(Query { explain, ..Query::new(tokens[parser.index()..].to_vec())? }));
    }
    Err(Error::Sql(format!(
        "the statement on line {} is not allowed. Cloakroom runs queries, INSERT, UPDATE, DELETE and MERGE, and the \
         statements on tables, views, users and grants that its manual lists; load files with `cloakroom protect`",
        first.span.start.line
    )))
}

fn names_system_column(tokens: &[TokenWithSpan]) -> bool {
    words(tokens).any(|word| SystemColumn::named(&word).is_some())
}

/// In small letters.
pub(in crate::sql) fn words(tokens: &[TokenWithSpan]) -> impl Iterator<Item = String> {
    tokens
        .iter()
        .filter_map(|token| if let Token::Word(word) = &token.token { Some(word.value.to_lowercase()) } else { None })
}

impl Query {
    pub fn new(tokens: Vec<TokenWithSpan>) -> Result<Self> {
        let tree = parse_query(tokens.clone())?;
        let (relations, aliases, names_system_column) =
            (query::relations(&tree), spelling::aliases(&tree), names_system_column(&tokens));
        Ok(Self {
            tokens,
            explain: None,
            relations,
            aliases,
            names_system_column,
            target: None,
            has_exact_numbers: false,
        })
    }
}

pub(in crate::sql) fn parse_query(tokens: Vec<TokenWithSpan>) -> Result<Box<ast::Query>> {
    let query = parse_whole(parser(tokens), |parser| parser.parse_query())?;
    check_depth(&query)?;
    check_breadth(&query)?;
    check_expansion(&query)?;
    Ok(query)
}

pub(in crate::sql) fn parse_expr(sql: &str) -> Result<ast::Expr> {
    parse_whole(parser(tokenize(sql)?), |parser| parser.parse_expr())
}

pub fn call(function: &str, arguments: Vec<ast::Expr>) -> Result<ast::Expr> {
    let mut call = parse_expr(&format!("{function}()"))?;
    if let ast::Expr::Function(ast::Function { args: ast::FunctionArguments::List(list), .. }) = &mut call {
        list.args = arguments.into_iter().map(|argument| ast::FunctionArg::Unnamed(argument.into())).collect();
    }
    Ok(call)
}
