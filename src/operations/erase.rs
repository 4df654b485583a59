//! Erasure. The fingerprints are committed first, which keeps new rows out; then each older file is searched.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, ArrayRef, RecordBatch};
use cloakroom_formats::{Pace, Selection, in_order};
use tokio::task::block_in_place;

use crate::caller::Request;
use crate::catalog::{Change, ElementDefinition, Fingerprint, Record, RecordId, State, Storage, StoredFile, Table};
use crate::error::refuse;
use crate::subjects::{Erased, Fingerprints};
use crate::tables::{Isolation, Opened, TableChange, Tables, retrying};
use crate::{Error, Result};

const MOST_VALUES: usize = 100_000;
const READERS_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Erasure {
    /// By table.
    pub rows: BTreeMap<String, u64>,
    /// Tables whose old files someone is still reading.
    pub still_read: Vec<String>,
    pub out_of_reach: Vec<String>,
}

pub async fn erase(request: &Request, element: &str, values: &ArrayRef) -> Result<Erasure> {
    let (tables, mut erasure) = (&request.services.tables, Erasure::default());
    let (element, command) = (&element.to_lowercase(), format!("erase {}", element.to_lowercase()));
    let begin = |state: &Arc<State>| {
        let last_erasure = state.erasures() + 1;
        let definition = ElementDefinition { last_erasure, ..state.definition(element)?.clone() };
        let erased = fingerprints(request, state, element, values)?
            .into_iter()
            .map(|value| Record::Erased(element.clone(), value));
        let records = erased.chain([Record::Element(definition), Record::Unfinished(command.clone())]);
        Ok((records.map(Change::Put).collect(), last_erasure))
    };
    let number = tables.catalog.commit(begin).await?;
    let step = || async {
        let state = tables.catalog.state().await?;
        let is_unsearched =
            |table: &&Arc<Table>| table.layout.has(element) && table.files().iter().any(|file| file.erasures < number);
        let Some(table) = state.tables.values().find(is_unsearched) else { return Ok(None) };
        let (_turn, _hold) = (tables.take_turn(table).await, tables.hold(table).await?);
        let (mut change, rows) = block_in_place(|| purge(tables, &state, table, number))?;
        let void_tickets = |_: &Arc<State>, table: &mut Table| {
            table.oldest_version = if rows > 0 { table.version } else { table.oldest_version };
            Ok(Vec::new())
        };
        tables.commit(&mut change, None, void_tickets).await.map(|()| Some((table.name.clone(), rows)))
    };
    while let Some((table, rows)) = retrying(step).await? {
        *erasure.rows.entry(table).or_default() += rows;
    }
    request.activity.note(|record| {
        (record.rows, record.tables) = (Some(erasure.rows.values().sum()), erasure.rows.keys().cloned().collect())
    });
    // An older ticket, or a file that an earlier write replaced, may have the rows too.
    let end = |state: &Arc<State>| {
        let with_old_files =
            state.tables.values().filter(|table| table.layout.has(element) && !table.retired.is_empty());
        let voided = with_old_files
            .map(|table| Record::Table(Arc::new(Table { oldest_version: table.version, ..Table::clone(table) })));
        Ok((voided.map(Change::Put).chain([Change::Remove(RecordId::Unfinished(command))]).collect(), ()))
    };
    request.activity.commit(end).await?;
    erasure.still_read = delete_old_files(tables, element, number).await?;
    Ok(Erasure { out_of_reach: out_of_reach(&tables.catalog.last_seen(), element, &erasure.rows), ..erasure })
}

/// What `erase` would do.
pub async fn count_rows(request: &Request, element: &str, values: &ArrayRef) -> Result<Erasure> {
    let (tables, element, mut rows) = (&request.services.tables, &element.to_lowercase(), BTreeMap::new());
    let mut draft = State::clone(&*tables.catalog.state().await?);
    draft.erased = [(element.clone(), fingerprints(request, &draft, element, values)?.into())].into();
    for table in draft.tables.values().filter(|table| table.layout.has(element) && !table.files().is_empty()) {
        let (_hold, all) = (tables.hold(table).await?, Vec::from_iter(0..table.files().len()));
        let found = block_in_place(|| find(&draft, table, &tables.open(table, &draft)?, &all))?;
        rows.insert(table.name.clone(), found.iter().map(|rows| rows.len() as u64).sum());
    }
    Ok(Erasure { out_of_reach: out_of_reach(&draft, element, &rows), rows, still_read: Vec::new() })
}

/// Returns how many of the values had been erased.
pub async fn readmit(request: &Request, element: &str, values: &ArrayRef) -> Result<usize> {
    let element = &element.to_lowercase();
    let decide = |state: &Arc<State>| {
        let mut listed = fingerprints(request, state, element, values)?;
        listed.retain(|value| state.erased.get(element).is_some_and(|erased| erased.contains(value)));
        Ok((
            listed.iter().map(|value| Change::Remove(RecordId::Erased(element.clone(), *value))).collect(),
            listed.len(),
        ))
    };
    request.activity.commit(decide).await
}

pub fn fingerprints(
    request: &Request,
    state: &State,
    element: &str,
    values: &ArrayRef,
) -> Result<HashSet<Fingerprint>> {
    let element = state.element(element)?;
    request.activity.note(|record| _ = record.elements.insert(element.name().to_owned()));
    if !(1..=MOST_VALUES).contains(&(values.len() - values.null_count())) {
        refuse!("give 1 to 100,000 values, one on each line of standard input");
    }
    let on_line = |error| match error {
        cloakroom_tokens::Error::Unfit { row, cause } => Error::Invalid(cause).at(format!("line {}", row + 1)),
        other => other.into(),
    };
    Ok(Fingerprints::new(state, &element)?.of_values(values).map_err(on_line)?.into_iter().flatten().collect())
}

/// Replaces the files that have erased rows, marks the others as searched, and counts the rows.
fn purge(tables: &Tables, state: &State, table: &Arc<Table>, number: u64) -> Result<(TableChange, u64)> {
    let (opened, writer, entries) = (tables.open(table, state)?, tables.writer(state, table)?, table.files());
    let files: Vec<usize> = (0..entries.len()).filter(|&at| entries[at].erasures < number).collect();
    let (found, mut searched) = (find(state, table, &opened, &files)?, Vec::new());
    for (&file, rows) in files.iter().zip(&found) {
        let unchanged = |batch: &RecordBatch, _| Ok(batch.clone());
        let kept = match rows.is_empty() {
            true => Some(entries[file].clone()),
            false => writer.rewrite(&opened, entries, &[file], &unchanged, &|place, rules| {
                (!rows.contains(&place.row)).then_some(rules)
            })?,
        };
        searched.extend(kept.map(|kept| StoredFile { erasures: state.erasures(), ..kept }));
    }
    let removed = files.iter().map(|&file| entries[file].path.clone()).collect();
    let change = TableChange {
        added: writer.finish(searched),
        removed,
        isolation: Isolation::OwnFiles,
        ..TableChange::of(table, false)
    };
    Ok((change, found.iter().map(|rows| rows.len() as u64).sum()))
}

/// For each of the files, the numbers of its erased rows.
fn find(state: &State, table: &Table, opened: &Opened, files: &[usize]) -> Result<Vec<BTreeSet<usize>>> {
    let (erased, schema) = (Erased::new(state, &state.plan(&table.layout)?)?, opened.dataset.schema());
    let columns =
        Vec::from_iter(erased.columns().filter_map(|name| schema.index_of(name).ok()).collect::<BTreeSet<_>>());
    let selection = Selection { schema: Arc::new(schema.project(&columns)?), columns };
    let search = |&file: &usize| {
        let (mut found, mut first) = (BTreeSet::new(), 0);
        for split in opened.dataset.files[file].file.splits() {
            for batch in opened.dataset.read(file, split, &selection)? {
                let batch = batch?;
                found.extend(
                    erased.rows(&batch)?.iter().flat_map(|rows| rows.values().set_indices()).map(|row| first + row),
                );
                first += batch.num_rows();
            }
        }
        Ok([Ok(found)])
    };
    Ok(std::thread::scope(|scope| {
        in_order(scope, files.iter(), Pace::default(), search).collect::<std::result::Result<_, _>>()
    })?)
}

/// Returns the tables that still have some.
async fn delete_old_files(tables: &Tables, element: &str, number: u64) -> Result<Vec<String>> {
    let deadline = tokio::time::Instant::now() + READERS_TIME;
    loop {
        tables.sweep().await?;
        let state = tables.catalog.state().await?;
        let has_old_files = |table: &&Arc<Table>| {
            let is_gone = |file: &StoredFile| {
                state.dropped.contains_key(&table.id) || table.files().iter().all(|live| live.path != file.path)
            };
            let retired = table.retired.iter().map(|retired| &retired.file);
            table.layout.has(element)
                && retired.chain(table.files()).any(|file| file.erasures < number && is_gone(file))
        };
        let left: Vec<String> = state
            .tables
            .values()
            .chain(state.dropped.values())
            .filter(has_old_files)
            .map(|table| table.name.clone())
            .collect();
        if left.is_empty() || tokio::time::Instant::now() > deadline {
            return Ok(left);
        }
        tokio::time::sleep(READERS_TIME / 50).await;
    }
}

fn out_of_reach(state: &State, element: &str, rows: &BTreeMap<String, u64>) -> Vec<String> {
    let attached = state.tables.values().filter(|table| table.layout.has(element)).filter_map(|table| {
        let Storage::Attached(attachment) = &table.storage else { return None };
        Some(format!("the attached table {}, in {}", table.name, attachment.locations.join(", ")))
    });
    let copies = state.outside_copies.values().filter(|copy| copy.elements.contains(element)).map(|copy| {
        format!("{}, of {}", copy.name, chrono::DateTime::from_timestamp(copy.time, 0).unwrap_or_default().date_naive())
    });
    let with_rows = state.tables.values().filter(|table| rows.get(&table.name).is_some_and(|&rows| rows > 0));
    let beside: BTreeSet<&String> =
        with_rows.flat_map(|table| &table.layout.protections).map(|leaf| &leaf.element).collect();
    let linked = beside.into_iter().filter_map(|other| {
        let joins = |table: &&Arc<Table>| table.layout.has(other) && !table.layout.has(element);
        let names = Vec::from_iter(state.tables.values().filter(joins).map(|table| table.name.as_str()));
        (!names.is_empty()).then(|| {
            format!(
                "rows of {}, which share the element {other}; if it identifies a person, their rows there stay",
                names.join(", ")
            )
        })
    });
    attached.chain(copies).chain(linked).collect()
}
