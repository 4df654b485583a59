//! `attach`: a table over files that stay where they are.

use std::sync::Arc;

use cloakroom_formats::storage;
use tokio::task::block_in_place;

use super::rules::Resolved;
use super::{Context, Report, Rules};
use crate::catalog::{Attachment, Change, Record, State, Storage, Table};
use crate::error::refuse;
use crate::files::{Input, Opener};
use crate::names::new_name;
use crate::{Error, Result};

/// With `refresh`, an attached table keeps its rules and grants, and takes the files as they are now.
pub async fn attach(context: Context<'_>, name: &str, input: &Input, rules: &Rules, refresh: bool) -> Result<Report> {
    let (state, name) = (context.catalog.state().await?, new_name("a table", name)?);
    let existing = state.tables.get(&name);
    match existing.map(|table| &table.storage) {
        Some(Storage::Attached(_)) if refresh && !rules.is_empty() => {
            refuse!("--overwrite keeps the table's rules; DROP TABLE {name} first to change them")
        }
        Some(Storage::Attached(_)) if !refresh => {
            refuse!("the table {name} exists; give --overwrite to point it at these files")
        }
        Some(Storage::Stored(_) | Storage::Audit | Storage::View) => refuse!("the table {name} exists"),
        _ if input.locations == ["-"] => refuse!("standard input cannot be attached"),
        _ => {}
    }
    let absolute = |location: &String| Ok(storage::absolute(location.as_ref())?.to_string_lossy().into_owned());
    let input = Input {
        locations: input.locations.iter().map(absolute).collect::<Result<_>>()?,
        foreign_keys: Arc::default(),
        ..input.clone()
    };
    let known_fields = existing.iter().flat_map(|table| table.layout.schema.fields()).cloned();
    let (table, resolved, files) = block_in_place(|| {
        let dataset = Opener::new(context.formats, Some(&state), &input)?.expecting(known_fields).open(true)?;
        let current = dataset.layout.with_versions(|element| Some(state.elements.get(element)?.key_version));
        let fixed = |layout, dropped, reason| Resolved::fixed(&state, layout, dropped, reason);
        let resolved = match existing {
            Some(table) => {
                Resolved { blank: table.blank.clone(), ..fixed(&table.layout, &table.dropped, "the table's rule") }
            }
            None if dataset.is_protected && !rules.is_empty() => {
                refuse!("the files are already protected, and keep their rules")
            }
            None if dataset.is_protected => fixed(&current, &[], "protected in the files"),
            None => rules.resolve(&state, &dataset)?,
        };
        let attachment = Attachment {
            locations: input.locations.clone(),
            format: input.format.clone(),
            text: input.text.clone(),
            file_ids: dataset.file_ids(),
        };
        let mut table = resolved.new_table(&name, Storage::Attached(attachment))?;
        table.owner = existing.and_then(|table| table.owner.clone());
        resolved.draft.plan(&table.layout)?;
        let files = dataset.under(&table.layout, &table.dropped, Some(&resolved.draft))?.files.len();
        Ok((table, resolved, files))
    })?;
    let decide = |current: &Arc<State>| {
        let mut changes = resolved.changes_for(current)?;
        let id_of = |table: &Arc<Table>| table.id.clone();
        if current.tables.get(&name).map(id_of) != existing.map(id_of) {
            return Err(Error::Conflict(format!("the table {name}")));
        }
        changes.push(Change::Put(Record::Table(Arc::new(table))));
        Ok((changes, ()))
    };
    context.activity.note(|record| _ = record.tables.insert(name.clone()));
    context.activity.commit(decide).await?;
    Ok(Report { files, decisions: resolved.decisions, ..Report::default() })
}
