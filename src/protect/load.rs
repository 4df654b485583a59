//! `protect --table`: from files into a new table, or onto the end of one.

use std::sync::Arc;

use arrow::datatypes::Schema;
use cloakroom_keys::random_id;
use tokio::task::block_in_place;

use super::rejects::SetAside;
use super::rules::Resolved;
use super::table_writer::TableWriter;
use super::{Context, Report, Rules};
use crate::Result;
use crate::catalog::{Layout, State, Storage, Table};
use crate::error::refuse;
use crate::files::{Dataset, Input, Opener, check_blank};
use crate::names::{CLEAR, DROP, new_name};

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
        (Some(table), true) if matches!(table.storage, Storage::Attached(_)) => {
            refuse!("the table {name} is attached; add files to its folder instead")
        }
        (None, true) => refuse!("there is no table {name} to append to"),
        (existing, _) => existing,
    };
    let known_fields = existing.iter().flat_map(|table| table.layout.schema.fields()).cloned();
    let (writer, mut report) = block_in_place(|| {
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
                Ok((TableWriter::write(context, table, existing.is_none(), resolved, &dataset)?, report))
            },
        )
    })?;
    report.rejected_rows = set_aside.save(context).await?;
    report.rows = writer.commit(context).await?;
    Ok(report)
}

/// Any column may be NULL in tomorrow's file.
pub(super) fn new_table(name: &str, resolved: &Resolved, storage: Storage) -> Result<Table> {
    let fields: Vec<_> =
        resolved.layout.schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true)).collect();
    let layout = Layout { schema: Arc::new(Schema::new(fields)), protections: resolved.layout.protections.clone() };
    Ok(Table {
        name: name.to_owned(),
        id: random_id()?,
        layout,
        dropped: resolved.dropped.clone(),
        blank: resolved.blank.clone(),
        storage,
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
