//! A statement as the audit log keeps it. A value can be typed as a literal, a comment, or by mistake as a name, so
//! only keywords, signs and the names that the catalog knows are kept.

use std::collections::HashSet;

use cloakroom_tokens::leaves;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::statement::Kind;
use crate::audit::Record;
use crate::catalog::State;
use crate::sql::scan::row_rules::SystemColumn;
use crate::sql::{Statement, admin, engine, system};

const LONGEST: usize = 8192;
const OUR_FUNCTIONS: [&str; 5] = ["tokenize", "detokenize", "token", "lookup", "user_attr"];

/// Fills in the statement, and the tables that it names.
pub fn note_statement(statement: &Statement, state: &State, record: &mut Record) {
    let (named, new): (Vec<&String>, _) = match &statement.kind {
        Kind::Query(query) => (query.relations.iter().collect(), None),
        Kind::Write(write) => (
            write.queries().flat_map(|query| &query.relations).chain([&write.table]).collect(),
            write.is_definition().then_some(&write.table),
        ),
        Kind::Control(_) => (Vec::new(), None),
        Kind::Show(show) => (show.table().into_iter().collect(), None),
        Kind::Change(change) => (change.table().into_iter().collect(), change.new_name()),
    };
    let tables: Vec<_> = named.into_iter().filter_map(|name| state.tables.get(name)).collect();
    let columns = tables.iter().flat_map(|table| leaves(&table.layout.schema)).flat_map(|leaf| leaf.path);
    let columns: HashSet<String> = columns.map(|name| name.to_lowercase()).collect();
    let is_known = |name: &str| {
        columns.contains(name)
            || state.tables.contains_key(name)
            || state.elements.contains_key(name)
            || engine::is_function(name)
            || system::is_relation(name)
            || SystemColumn::named(name).is_some()
            || OUR_FUNCTIONS.contains(&name)
            // In a query, a user's name could be a value.
            || ((new.is_some() || !matches!(statement.kind, Kind::Query(_) | Kind::Write(_))) && is_administrative(name, state, new))
    };
    let mut text = String::new();
    for TokenWithSpan { token, .. } in &statement.tokens {
        match token {
            _ if text.len() > LONGEST => {
                text.push('…');
                break;
            }
            Token::Word(word) if word.keyword != Keyword::NoKeyword || is_known(&word.value.to_lowercase()) => {
                text += &word.to_string()
            }
            Token::Whitespace(_) => text.push(' '),
            sign if !matches!(sign, Token::Char(_)) && sign.to_string().bytes().all(is_sign) => {
                text += &sign.to_string()
            }
            _ => text.push('?'),
        }
    }
    record.tables.extend(tables.iter().map(|table| table.name.clone()));
    record.statement = Some(text.trim().to_owned());
}

fn is_administrative(name: &str, state: &State, new: Option<&String>) -> bool {
    admin::WORDS.split_whitespace().any(|word| word == name)
        || cloakroom_tokens::Scheme::exists(name)
        || state.queues.contains_key(name)
        || state.resources.contains(name)
        || state.policy.principal(name).is_some()
        || state.api_keys.values().any(|key| key.name == name)
        || new.is_some_and(|new| new == name)
}

fn is_sign(byte: u8) -> bool {
    byte.is_ascii_punctuation() && !matches!(byte, b'\'' | b'"' | b'`' | b'$')
}
