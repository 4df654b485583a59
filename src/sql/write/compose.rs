//! Builds the queries behind a write, from the tokens of its parts.

use cloakroom_policies::Privilege;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{Action, Step, Write};
use crate::Result;
use crate::error::refuse;
use crate::sql::text::script::quoted_name;
use crate::sql::text::statement::{Query, is_space, tokenize, words};
use crate::sql::text::words::Tokens;

/// The table that a write changes, as its queries name it. The names are random, so that the user's own expressions
/// cannot reach the positions of rows, which would tell how many are hidden.
#[derive(Clone)]
pub struct Target {
    pub table: String,
    pub relation: String,
    pub row_column: String,
}

pub struct Drafted {
    pub(super) table: String,
    pub(super) draft: Draft,
}

pub(super) enum Draft {
    Ready(Action),
    Insert { columns: Vec<String>, query: Tokens, overwrites: bool },
    Change { alias: String, others: Option<Tokens>, clause: Clause },
    Merge { alias: String, source: Tokens, on: Tokens, clauses: Vec<Clause> },
    From { names: Vec<String>, query: Tokens, is_view: bool, is_materialized: bool, if_absent: bool, replaces: bool },
}

pub(super) struct Clause {
    pub when: When,
    pub condition: Option<Tokens>,
    /// SELECT does nothing.
    pub privilege: Privilege,
    pub values: Vec<(String, Tokens)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum When {
    Matched,
    OnlyInSource,
    OnlyInTarget,
}

impl Target {
    /// Takes the random names out of a message that lists the columns.
    pub fn hide_in(&self, message: &str) -> String {
        let kept: Vec<&str> = message.split(", ").filter(|item| !item.contains(&self.row_column)).collect();
        kept.join(", ").replace(&self.relation, &self.table)
    }
}

impl Drafted {
    /// `names_system_column` is of the whole statement.
    pub fn compose(self, names_system_column: bool) -> Result<Write> {
        let Self { table, draft } = self;
        let id = cloakroom_keys::random_id()?;
        let composer = Composer {
            target: Target { table: table.clone(), relation: format!("t{id}"), row_column: format!("r{id}") },
            names_system_column,
        };
        let action = match draft {
            Draft::Ready(action) => action,
            Draft::Insert { columns, query, overwrites } => {
                let everything =
                    Clause { when: When::Matched, condition: None, privilege: Privilege::Delete, values: Vec::new() };
                let deletion = overwrites.then(|| composer.step(&table, &composer.table_as(&table)?, &everything, &[]));
                let is_values = words(&query).next().is_some_and(|first| first == "values");
                let (placeholders, query) = (
                    if is_values { placeholders_in_rows(&query) } else { Vec::new() },
                    Query { has_exact_numbers: is_values, ..Query::new(query)? },
                );
                let steps = deletion.into_iter().chain([Ok(Step {
                    privilege: Privilege::Insert,
                    columns,
                    query,
                    placeholders,
                })]);
                Action::Rows { steps: steps.collect::<Result<_>>()?, overwrites }
            }
            Draft::Change { alias, others, clause } => {
                let from = others.map_or_else(
                    || composer.table_as(&alias),
                    |others| sql("{}, {}", &[&composer.table_as(&alias)?, &others]),
                )?;
                Action::Rows { steps: vec![composer.step(&alias, &from, &clause, &[])?], overwrites: false }
            }
            Draft::Merge { alias, source, on, clauses } => {
                Action::Rows { steps: composer.merge(&alias, &source, &on, &clauses)?, overwrites: false }
            }
            Draft::From { names, query, is_view, is_materialized, if_absent, replaces } => {
                let names = tokenize(&names.iter().map(|name| quoted_name(name)).collect::<Vec<_>>().join(", "))?;
                let query = Query::new(if names.is_empty() {
                    query
                } else {
                    sql("SELECT * FROM ({}) AS named ({})", &[&query, &names])?
                })?;
                if is_view && !is_materialized {
                    Action::CreateView { query, if_absent, replaces }
                } else {
                    Action::CreateFrom { query, is_view, if_absent }
                }
            }
        };
        Ok(Write { table, action })
    }
}

struct Composer {
    target: Target,
    names_system_column: bool,
}

impl Composer {
    /// A query for each clause, all on one snapshot.
    fn merge(&self, alias: &str, source: &Tokens, on: &Tokens, clauses: &[Clause]) -> Result<Vec<Step>> {
        let deciding = [source, on].into_iter().chain(clauses.iter().flat_map(|clause| &clause.condition));
        let is_call = |pair: &[&TokenWithSpan]| matches!((&pair[0].token, &pair[1].token), (Token::Word(word), Token::LParen) if ["random", "rand", "uuid"].contains(&word.value.to_lowercase().as_str()));
        if deciding.flatten().filter(|token| !is_space(token)).collect::<Vec<_>>().windows(2).any(is_call) {
            refuse!(
                "MERGE reads its source once for each clause, so the source and the conditions cannot use random() or uuid()"
            );
        }
        let (target, mut steps) = (self.table_as(alias)?, Vec::new());
        for (at, clause) in clauses.iter().enumerate() {
            let earlier = clauses[..at]
                .iter()
                .filter(|earlier| earlier.when == clause.when)
                .map(|earlier| earlier.condition.as_ref());
            let Some(earlier) = earlier.collect::<Option<Vec<_>>>() else {
                refuse!("clause {} of the MERGE can never apply, since an earlier one has no condition", at + 1)
            };
            let from = match clause.when {
                When::Matched => sql("{} JOIN {} ON {}", &[&target, source, on]),
                When::OnlyInSource => sql("{} LEFT ANTI JOIN {} ON {}", &[source, &target, on]),
                When::OnlyInTarget => sql("{} LEFT ANTI JOIN {} ON {}", &[&target, source, on]),
            };
            if clause.privilege != Privilege::Select {
                steps.push(self.step(alias, &from?, clause, &earlier)?);
            }
        }
        if steps.is_empty() { refuse!("the MERGE does nothing") } else { Ok(steps) }
    }

    /// `unless` are conditions that must not hold.
    fn step(&self, alias: &str, from: &Tokens, clause: &Clause, unless: &[&Tokens]) -> Result<Step> {
        let (row, is_insert) = (&self.target.row_column, clause.privilege == Privilege::Insert);
        let mut items =
            Vec::from_iter((!is_insert).then(|| tokenize(&format!("{}.{row}", quoted_name(alias)))).transpose()?);
        for ((_, value), at) in clause.values.iter().zip(0..) {
            items.push(sql(&format!("({{}}) AS {row}_{at}"), &[value])?);
        }
        let mut condition =
            clause.condition.as_ref().map_or_else(|| tokenize("true"), |condition| sql("({})", &[condition]))?;
        for earlier in unless {
            condition = sql("{} AND ({}) IS NOT TRUE", &[&condition, earlier])?;
        }
        let query = sql(
            if is_insert { "SELECT {} FROM {} WHERE {}" } else { "SELECT {} FROM {} WHERE {} ORDER BY 1" },
            &[&items.join(&TokenWithSpan::wrap(Token::Comma)), from, &condition],
        )?;
        let query = Query {
            target: Some(self.target.clone()),
            names_system_column: self.names_system_column,
            ..Query::new(query)?
        };
        let placeholders =
            clause.values.iter().zip(0..).filter_map(|((_, value), at)| Some((only_placeholder(value)?, at))).collect();
        let columns = clause.values.iter().map(|(name, _)| name.clone()).filter(|name| !name.is_empty()).collect();
        Ok(Step { privilege: clause.privilege, columns, query, placeholders })
    }

    fn table_as(&self, alias: &str) -> Result<Tokens> {
        tokenize(&format!("{} AS {}", self.target.relation, quoted_name(alias)))
    }
}

/// `template`, with one of `parts` for each `{}`.
pub(super) fn sql(template: &str, parts: &[&Tokens]) -> Result<Tokens> {
    let mut tokens = Vec::new();
    for (text, at) in template.split("{}").zip(0..) {
        tokens.extend(tokenize(text)?);
        tokens.extend(parts.get(at).into_iter().copied().flatten().cloned());
    }
    Ok(tokens)
}

fn only_placeholder(value: &[TokenWithSpan]) -> Option<String> {
    let solid: Vec<_> = value.iter().filter(|token| !is_space(token)).map(|token| &token.token).collect();
    if let [Token::Placeholder(mark)] = solid[..] { Some(mark.clone()) } else { None }
}

/// In `VALUES (…), (…)`, each placeholder that is all of a cell, and its column.
fn placeholders_in_rows(values: &Tokens) -> Vec<(String, usize)> {
    let (mut found, mut depth, mut column, mut start) = (Vec::new(), 0, 0, 0);
    for (at, token) in values.iter().enumerate() {
        if depth == 1 && matches!(token.token, Token::Comma | Token::RParen) {
            found.extend(only_placeholder(&values[start..at]).map(|mark| (mark, column)));
            (column, start) = (column + 1, at + 1);
        }
        match token.token {
            Token::LParen | Token::LBracket if depth == 0 => (depth, column, start) = (1, 0, at + 1),
            Token::LParen | Token::LBracket => depth += 1,
            Token::RParen | Token::RBracket => depth -= 1,
            _ => {}
        }
    }
    found
}
