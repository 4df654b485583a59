//! A materialized view is one copy for all its readers, so it must not stand in for a source that limits any of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloakroom_policies::{Effect, Privilege, Rows, Scope};

use super::text::statement::{tokenize, words};
use crate::caller::Caller;
use crate::catalog::{Definition, State, Storage, Table};
use crate::error::refuse;
use crate::{Error, Result};

/// Returns what the view is to remember as `computed_under`.
pub fn check_computing(definition: &Definition, caller: &Caller) -> Result<BTreeMap<String, u64>> {
    let (state, sources) = (&caller.state, below(definition, &caller.state));
    for definition in sources.iter().filter_map(|source| source.definition.as_ref()).chain([definition]) {
        if words(&tokenize(&definition.sql)?).any(|word| ["current_user", "user_attr"].contains(&word.as_str())) {
            refuse!("a materialized view is the same for every reader, so it cannot use current_user or user_attr");
        }
    }
    for source in &sources {
        let limits = state.policy.grants().filter(|grant| grant.key.privilege == Privilege::Select).any(|grant| {
            matches!(&grant.key.scope, Scope::Table { name, path } if *name == source.name && (!path.is_empty() || (grant.key.row_filter.is_some() && grant.key.effect == Effect::Grant)))
        });
        if limits || source.has_row_rules() {
            let name = if caller.lists(source) { &source.name } else { "a table below it" };
            refuse!(
                "{name} has a row filter, a denied column, an _acl, an _expires or a TTL, which a materialized view would get round; use a plain view"
            );
        }
    }
    Ok(sources.iter().map(|source| (source.name.clone(), source.row_rules_version)).collect())
}

pub fn check_reading<'a>(table: &Table, mut readers: impl Iterator<Item = &'a Arc<Caller>>) -> Result<()> {
    let Some(definition) = table.definition.as_ref().filter(|_| matches!(table.storage, Storage::Stored(_))) else {
        return Ok(());
    };
    readers.try_for_each(|reader| {
        let is_limited = |(name, version): (&String, &u64)| {
            let Some(source) = reader.state.tables.get(name) else { return true };
            let sees_all = reader.access.through_view(&source.facts()).is_some_and(|access| access.rows == Rows::All);
            source.row_rules_version != *version
                || !sees_all
                || reader
                    .access
                    .denials()
                    .any(|denial| denial.key.scope.is_in_table(name) && !is_a_write(denial.key.privilege))
        };
        match definition.computed_under.iter().any(is_limited) {
            true => Err(Error::Denied(format!(
                "the materialized view {} would get round a limit that one of its sources now has",
                table.name
            ))),
            false => Ok(()),
        }
    })
}

fn is_a_write(privilege: Privilege) -> bool {
    privilege.is_on_table() && privilege != Privilege::Select
}

/// Every table and view that it draws on, at any depth.
pub fn below<'a>(definition: &Definition, state: &'a State) -> Vec<&'a Table> {
    let (mut found, mut unvisited): (Vec<&Table>, _) = (Vec::new(), Vec::from_iter(definition.sources.keys().cloned()));
    while let Some(name) = unvisited.pop() {
        if let Some(table) = state.tables.get(&name).filter(|_| found.iter().all(|seen| seen.name != name)) {
            found.push(table);
            unvisited.extend(
                table
                    .definition
                    .iter()
                    .flat_map(|definition| definition.sources.keys().chain(definition.computed_under.keys()))
                    .cloned(),
            );
        }
    }
    found
}
