//! Deletes files that no table and no reader needs.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use cloakroom_formats::storage;
use tokio::task::block_in_place;

use super::Tables;
use crate::Result;
use crate::catalog::{Change, Pin, Record, RecordId, Retired, State, StoredFile, Table};

/// Twice the longest life of a load, so that no file that can still be committed is this old.
const ORPHAN_AGE: Duration = Duration::from_secs(48 * 3600);

impl Tables {
    /// Deletes the files of earlier versions that nobody is reading, and returns their number.
    pub async fn sweep(&self) -> Result<usize> {
        // Every version from the oldest one that is read stays whole.
        let is_free =
            |table: &Table, retired: &Retired, pins: &[Pin]| !self.readers.needs(pins, table, retired.version);
        let has_work = |table: &Arc<Table>| table.retired.iter().any(|retired| is_free(table, retired, &[]));
        let (seen, is_unread) =
            (self.catalog.state().await?, |table: &Table, pins: &[Pin]| !self.readers.needs(pins, table, u64::MAX));
        if !seen.tables.values().any(has_work) && !seen.dropped.values().any(|table| is_unread(table, &[])) {
            return Ok(0);
        }
        let decide = |state: &Arc<State>, pins: Vec<Pin>| {
            let (mut changes, mut files) = (Vec::new(), Vec::new());
            for table in state.tables.values() {
                let (free, kept): (Vec<_>, Vec<_>) =
                    table.retired.iter().cloned().partition(|retired| is_free(table, retired, &pins));
                if let Some(oldest_version) = free.iter().map(|retired| retired.version).max() {
                    let table = Table {
                        retired: kept,
                        oldest_version: oldest_version.max(table.oldest_version),
                        ..Table::clone(table)
                    };
                    // A data file outlives an entry that was replaced only for its overrides.
                    let needed: HashSet<&String> = table.all_paths().collect();
                    files.extend(
                        free.iter()
                            .flat_map(|retired| retired.file.paths())
                            .filter(|path| !needed.contains(path))
                            .cloned(),
                    );
                    changes.push(Change::Put(Record::Table(Arc::new(table))));
                }
            }
            for table in state.dropped.values().filter(|table| is_unread(table, &pins)) {
                files.extend(table.all_paths().cloned());
                changes.push(Change::Remove(RecordId::Dropped(table.id.clone())));
            }
            Ok((changes, files))
        };
        let files = self.catalog.commit_with_pins(decide).await?;
        self.delete(&files).map(|()| files.len())
    }

    /// Deletes what crashed writers and abandoned loads left behind, and returns the number of files.
    pub async fn sweep_orphans(&self) -> Result<usize> {
        let listed = block_in_place(|| storage::list(&self.home.tables()))?;
        let state = self.catalog.state().await?;
        let known: HashSet<&str> = state
            .tables
            .values()
            .chain(state.dropped.values())
            .flat_map(|table| table.all_paths())
            .map(String::as_str)
            .collect();
        let is_orphan = |file: &&storage::Listed| {
            let name = file.path.strip_prefix(self.home.tables()).ok().and_then(|name| name.to_str());
            name.is_some_and(|name| StoredFile::is_name(name) && !known.contains(name))
                && file.modified.elapsed().is_ok_and(|age| age > ORPHAN_AGE)
        };
        let orphans: Vec<_> = listed.iter().filter(is_orphan).collect();
        block_in_place(|| orphans.iter().try_for_each(|file| storage::remove(&file.path)))?;
        Ok(orphans.len())
    }

    fn delete<'a>(&self, paths: impl IntoIterator<Item = &'a String>) -> Result<()> {
        Ok(block_in_place(|| paths.into_iter().try_for_each(|path| storage::remove(&self.home.tables().join(path))))?)
    }
}
