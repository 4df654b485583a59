//! Reads and authenticates everything, and goes on past what is damaged.

use std::sync::Arc;

use cloakroom_formats::{Pace, Selection, in_order};
use tokio::task::block_in_place;

use crate::Result;
use crate::caller::Caller;
use crate::catalog::{State, Storage, StoredFile, Table};
use crate::error::refuse;
use crate::files::Dataset;
use crate::tables::Tables;

#[derive(Default)]
pub struct Findings {
    /// Each names a thing, and what is wrong with it.
    pub damage: Vec<String>,
    /// Commands that were stopped, and can be run again.
    pub unfinished: Vec<String>,
    pub tables: usize,
    pub rows: u64,
    pub audit_records: u64,
}

/// The caller's state was loaded, so the catalog's seal holds. A backup has no writers, and no attached files.
pub async fn verify(caller: &Arc<Caller>, is_backup: bool) -> Result<Findings> {
    let tables = &caller.services().tables;
    let rotations = caller.state.elements.values().filter(|element| element.next_version.is_some());
    let unfinished = rotations
        .map(|element| format!("keys rotate --element {}", element.name))
        .chain(caller.state.unfinished.clone());
    let mut findings = Findings { unfinished: unfinished.collect(), ..Findings::default() };
    for name in caller.state.tables.keys() {
        let snapshot = || async {
            let state = tables.catalog.state().await?;
            let hold = futures::future::OptionFuture::from(
                state.tables.get(name).filter(|_| !is_backup).map(|table| tables.hold(table)),
            );
            Ok((hold.await.transpose()?, state))
        };
        let (_hold, state) = crate::tables::retrying(snapshot).await?;
        let Some(table) = state.tables.get(name) else { continue };
        let outcomes = block_in_place(|| match &table.storage {
            Storage::Stored(_) => check_stored(tables, &state, table),
            Storage::Attached(_) if !is_backup => {
                vec![tables.open(table, &state).and_then(|opened| read_whole(&opened.dataset))]
            }
            _ => Vec::new(),
        });
        findings.tables += usize::from(!outcomes.is_empty());
        for outcome in outcomes {
            outcome.map_or_else(
                |error| findings.damage.push(format!("the table {name}: {error}")),
                |rows| findings.rows += rows,
            );
        }
    }
    match tables.catalog.verify_lines().await {
        Ok(verified) => findings.audit_records = verified.records,
        Err(error) => findings.damage.push(error.to_string()),
    }
    Ok(findings)
}

/// Each file's rows. Those that a rotation has staged count for none.
fn check_stored(tables: &Tables, state: &State, table: &Table) -> Vec<Result<u64>> {
    if let Err(error) = state.plan(&table.layout) {
        return vec![Err(error)];
    }
    let live = table.files().iter().map(|file| (file, 1));
    let check = |(file, weight): (&StoredFile, u64)| {
        tables.forget(table);
        let data = StoredFile { overrides: None, ..file.clone() };
        let rows =
            tables.open_stored(table, &[data], state).and_then(|opened| read_whole(&opened.dataset)).and_then(|rows| {
                match rows == file.rows {
                    true => Ok(rows * weight),
                    false => refuse!("{} has {rows} rows, and should have {}", file.path, file.rows),
                }
            });
        [rows, tables.open_overrides(file, state).map(|_| 0)]
    };
    live.chain(table.staged.iter().map(|staged| (&staged.file, 0))).flat_map(check).chain([Ok(0)]).collect()
}

fn read_whole(dataset: &Dataset) -> Result<u64> {
    let all = Selection::all(Arc::clone(dataset.schema()));
    let count = |(file, split)| {
        Ok([Ok(dataset.read(file, split, &all)?.map(|batch| Ok(batch?.num_rows() as u64)).sum::<Result<u64>>()?)])
    };
    Ok(std::thread::scope(|scope| {
        in_order(scope, dataset.splits(), Pace::default(), count).sum::<std::result::Result<u64, _>>()
    })?)
}
