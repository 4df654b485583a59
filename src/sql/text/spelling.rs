//! Makes names match without regard to case, which the engine does not do.
//!
//! Each name gets one spelling for the statement, and both the statement and the tables' columns are
//! rewritten to it. Names that a table has in two cases are left as they are.

use std::collections::{HashMap, HashSet};

use arrow::datatypes::Schema;
use cloakroom_tokens::leaves;
use datafusion::sql::sqlparser::ast::{Query, SelectItem, SetExpr};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

#[derive(Default)]
pub struct Spellings {
    /// By the name in small letters.
    chosen: HashMap<String, String>,
    case_matters: HashSet<String>,
}

impl Spellings {
    /// `schemas` must hold only what the caller may see.
    pub fn new<'a>(schemas: impl Iterator<Item = &'a Schema>, tokens: &[TokenWithSpan]) -> Self {
        let mut spellings = Self::default();
        let mut members: HashMap<String, String> = HashMap::new();
        for schema in schemas {
            let mut columns = HashSet::new();
            for name in schema.fields().iter().map(|field| field.name()) {
                if !columns.insert(name.to_lowercase()) {
                    spellings.case_matters.insert(name.to_lowercase());
                }
                spellings.chosen.entry(name.to_lowercase()).or_insert_with(|| name.clone());
            }
            // A struct's members cannot be renamed, so their spelling wins.
            for name in leaves(schema).iter().flat_map(|leaf| &leaf.path[1..]) {
                if members.entry(name.to_lowercase()).or_insert_with(|| name.clone()) != name {
                    spellings.case_matters.insert(name.to_lowercase());
                }
            }
        }
        spellings.chosen.extend(members);
        for token in tokens {
            if let Token::Word(word) = &token.token
                && word.quote_style.is_some()
            {
                spellings.chosen.entry(word.value.to_lowercase()).or_insert_with(|| word.value.clone());
            }
        }
        spellings
    }

    pub fn of(&self, name: &str) -> String {
        let small = name.to_lowercase();
        if self.case_matters.contains(&small) {
            name.to_owned()
        } else {
            self.chosen.get(&small).cloned().unwrap_or(small)
        }
    }

    pub fn respell(&self, tokens: &[TokenWithSpan]) -> Vec<TokenWithSpan> {
        let mut tokens = tokens.to_vec();
        for token in &mut tokens {
            if let Token::Word(word) = &mut token.token {
                word.value = self.of(&word.value);
            }
        }
        tokens
    }
}

/// The result's aliases as the user wants them: as written if quoted, and else in small letters.
pub fn aliases(query: &Query) -> Vec<String> {
    let mut body = &*query.body;
    loop {
        body = match body {
            SetExpr::Query(inner) => &inner.body,
            SetExpr::SetOperation { left, .. } => left,
            SetExpr::Select(select) => {
                let alias = |item: &SelectItem| match item {
                    SelectItem::ExprWithAlias { alias, .. } if alias.quote_style.is_some() => Some(alias.value.clone()),
                    SelectItem::ExprWithAlias { alias, .. } => Some(alias.value.to_lowercase()),
                    _ => None,
                };
                return select.projection.iter().filter_map(alias).collect();
            }
            _ => return Vec::new(),
        };
    }
}
