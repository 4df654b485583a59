//! `protect --table`: from files into a new table, or into one that exists.

use std::sync::Arc;

use tokio::task::block_in_place;

use super::rejects::SetAside;
use super::rules::Resolved;
use super::{Context, Report, Rules, Target};
use crate::Result;
use crate::catalog::{State, Storage, Table};
use crate::error::refuse;
use crate::files::{Dataset, Input, Opener, check_blank};
use crate::names::{CLEAR, DROP, Paths, new_name};
use crate::subjects::Erased;
use crate::tables::{Arrival, Load};

pub async fn protect_to_table(
    context: Context<'_>,
    input: &Input,
    rules: &Rules,
    name: &str,
    target: &Target,
) -> Result<Report> {
    let (state, set_aside) = (context.catalog.state().await?, SetAside::prepare(context)?);
    let name = new_name("a table", name)?;
    let existing = state.tables.get(&name);
    existing.iter().try_for_each(|table| table.require_writable())?;
    let arrival = match (target, existing) {
        (Target::NewTable(_), Some(_)) => refuse!("the table {name} exists; give --append, --replace or --merge-on"),
        (Target::Append { .. }, None) => refuse!("there is no table {name} to append to"),
        (Target::Merge { .. }, None) => refuse!("there is no table {name} to merge into"),
        (Target::Merge { on, .. }, Some(table)) => {
            let paths = Paths::of(&table.layout.schema);
            Arrival::Merge(
                table.key_columns(
                    &on.iter()
                        .map(|column| Ok(paths.resolve_parts(std::slice::from_ref(column))?.concat()))
                        .collect::<Result<Vec<_>>>()?,
                )?,
            )
        }
        (Target::Replace(_), _) => Arrival::Replace,
        _ => Arrival::Append,
    };
    if let Some(table) = existing
        && cluster_column(rules, table)?.is_some_and(|column| Some(column) != table.cluster_by)
    {
        refuse!("a load into a table uses the table's rules, and {name} is not clustered by that column");
    }
    let known_fields = existing.iter().flat_map(|table| table.layout.schema.fields()).cloned();
    let mut opener =
        block_in_place(|| Opener::new(context.formats, Some(&state), &set_aside.watch(input)))?.expecting(known_fields);
    let (mut ids, mut skipped_files) = (Vec::new(), 0);
    if let (Target::Append { again: false, .. }, Some(table)) = (target, existing) {
        (ids, skipped_files) = block_in_place(|| opener.skip_files(|id| table.loads.iter().any(|load| load.id == id)))?;
        if ids.is_empty() {
            return Ok(Report { skipped_files, ..Report::default() });
        }
    }
    let write = |dataset: Dataset| {
        let (table, resolved) = match existing {
            Some(table) => (Arc::clone(table), resolve_for_append(&state, &dataset, rules, table)?),
            None => {
                let resolved = rules.resolve(&state, &dataset)?;
                let table = resolved.new_table(&name, Storage::Stored(Vec::new()))?;
                (Arc::new(Table { cluster_by: cluster_column(rules, &table)?, ..table }), resolved)
            }
        };
        let dataset = dataset.under(&table.layout, &resolved.dropped, None)?;
        let writer = context.tables.writer(&resolved.draft, &table)?;
        let erased = Erased::new(&resolved.draft, &writer.plan)?;
        // A load may start over, with types that fit more of its rows.
        context.erased_rows.store(0, std::sync::atomic::Ordering::Relaxed);
        let files =
            writer.protect(&dataset, context.progress, context.runner, &|stored| context.leave_out(&erased, stored))?;
        Ok((files, dataset.files.len(), table, resolved))
    };
    let (new_files, files, table, resolved) = block_in_place(|| opener.with_dataset(true, write))?;
    let rejected_rows = set_aside.save(context).await?;
    let load = Load { table, is_new: existing.is_none(), files: new_files, arrival, ids };
    let rows = context.tables.load(load, context.activity, |current| resolved.changes_for(current)).await?;
    Ok(Report { rows, files, decisions: resolved.decisions, rejected_rows, skipped_files, ..Report::default() })
}

fn cluster_column(rules: &Rules, table: &Table) -> Result<Option<String>> {
    let Some(column) = &rules.cluster_by else { return Ok(None) };
    let column = Paths::of(&table.layout.schema).resolve_parts(std::slice::from_ref(column))?.concat();
    table.key_columns(std::slice::from_ref(&column)).map(|_| Some(column))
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
            refuse!("a load into a table uses the table's rules, and they treat {:?} otherwise", decision.column);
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
