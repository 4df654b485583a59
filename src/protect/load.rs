//! `protect --table`: from files into a new table, or onto the end of one.

use tokio::task::block_in_place;

use super::rejects::SetAside;
use super::rules::Resolved;
use super::table_file::TableFile;
use super::{Context, Report, Rules};
use crate::catalog::{State, Storage, Table};
use crate::error::refuse;
use crate::files::{Dataset, Input, Opener, check_blank};
use crate::names::{CLEAR, DROP, new_name};
use crate::tables::{Removal, TableChange};
use crate::{Error, Result};

pub async fn protect_to_table(
    context: Context<'_>,
    input: &Input,
    rules: &Rules,
    name: &str,
    append: bool,
) -> Result<Report> {
    let (state, set_aside) = (context.catalog.state().await?, SetAside::prepare(context)?);
    let name = new_name("a table", name)?;
    let existing = match (state.tables.get(&name), append) {
        (Some(_), false) => refuse!("the table {name} exists; give --append to add to it, or DROP TABLE it first"),
        (Some(table), true) if !matches!(table.storage, Storage::Stored(_)) => return Err(not_stored(table)),
        (None, true) => refuse!("there is no table {name} to append to"),
        (existing, _) => existing,
    };
    let known_fields = existing.iter().flat_map(|table| table.layout.schema.fields()).cloned();
    let (file, table, mut resolved, mut report) = block_in_place(|| {
        Opener::new(context.formats, Some(&state), &set_aside.watch(input))?.expecting(known_fields).with_dataset(
            true,
            |dataset| {
                let (table, resolved) = match existing {
                    Some(table) => (Table::clone(table), resolve_for_append(&state, &dataset, rules, table)?),
                    None => {
                        let resolved = rules.resolve(&state, &dataset)?;
                        (new_table(&name, &resolved, Storage::Stored(Vec::new()))?, resolved)
                    }
                };
                let dataset = dataset.under(&table.layout, &resolved.dropped, None)?;
                let report =
                    Report { files: dataset.files.len(), decisions: resolved.decisions.clone(), ..Report::default() };
                Ok((
                    TableFile::write(context.tables, &resolved.draft, &table, &dataset, context.progress)?,
                    table,
                    resolved,
                    report,
                ))
            },
        )
    })?;
    report.rejected_rows = set_aside.save(context).await?;
    let added = vec![block_in_place(|| file.publish())?];
    let change = TableChange { table, is_new: existing.is_none(), added, removal: Removal::Nothing, load: None };
    let committed = context.tables.commit(&change, context.activity, |current| resolved.take_changes(current)).await;
    // After a database error the commit may have landed all the same, so the file stays.
    if matches!(committed, Err(Error::Conflict(_))) {
        context.tables.delete(&change.added)?;
    }
    report.rows = committed?;
    Ok(report)
}

pub(super) fn new_table(name: &str, resolved: &Resolved, storage: Storage) -> Result<Table> {
    let table = Table::new(name, resolved.layout.clone(), storage)?;
    Ok(Table { dropped: resolved.dropped.clone(), blank: resolved.blank.clone(), ..table })
}

pub fn not_stored(table: &Table) -> Error {
    Error::Invalid(match table.storage {
        Storage::Audit => format!("nobody can write to {}", table.name),
        _ => format!("the table {} is attached; change the files in its folder instead", table.name),
    })
}

/// The table's rules hold. Rules that are given again, as a script would, must agree with them.
fn resolve_for_append(state: &State, dataset: &Dataset, rules: &Rules, table: &Table) -> Result<Resolved> {
    let asked = Rules { scan: false, ..rules.clone() }.resolve(state, dataset)?;
    let resolved =
        Resolved::fixed(state, &table.layout, &[&asked.dropped[..], &table.dropped].concat(), "the table's rule");
    let has = &resolved.decisions;
    for decision in &asked.decisions {
        let same = |column: &str| column.to_lowercase() == decision.column.to_lowercase();
        let in_table = table.layout.schema.fields().iter().any(|field| same(field.name()));
        let agrees = match has
            .iter()
            .find(|has| has.column == decision.column)
            .or_else(|| has.iter().find(|has| same(&has.column)))
        {
            Some(has) => has.treatment == decision.treatment,
            None => decision.treatment == if in_table || decision.column.contains('.') { CLEAR } else { DROP },
        };
        if !agrees {
            refuse!("--append uses the table's rules, and they treat {:?} otherwise", decision.column);
        }
    }
    let is_named = |path: &Vec<String>| {
        asked.decisions.iter().any(|decision| decision.column.to_lowercase() == path.join(".").to_lowercase())
    };
    check_blank(
        dataset,
        &table.blank.iter().filter(|path| rules.scan && !is_named(path)).cloned().collect::<Vec<_>>(),
    )?;
    Ok(resolved)
}
