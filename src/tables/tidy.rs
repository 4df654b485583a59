//! Merges small files, and takes expired rows off the disk.

use std::sync::Arc;

use arrow::array::RecordBatch;
use tokio::task::block_in_place;

use super::{Isolation, TableChange, Tables, Visibility};
use crate::Result;
use crate::catalog::{State, StoredFile, Table};

const SMALL_BYTES: u64 = 2 << 20;
const MERGED_BYTES: u64 = SMALL_BYTES * MANY as u64;
/// After a write, fewer small neighbours than this are not worth the work.
const MANY: usize = 16;

impl Tables {
    /// For after a commit, which stands whatever happens here. What is left undone, the next write does.
    pub async fn tidy(&self, table: &str) {
        let _ = (self.merge_small_files(table).await, self.sweep().await);
    }

    /// Leaves out the expired rows, and with `merges`, merges every two small neighbours or more. Returns how many rows
    /// that removes. It blocks.
    pub fn vacuum(&self, table: &Arc<Table>, state: &State, merges: bool, now: i64) -> Result<(TableChange, u64)> {
        let (opened, visibility) = (self.open(table, state)?, Visibility { now, ttl: table.ttl, admits: &|_| true });
        let expired = |at: usize| {
            opened.overrides[at]
                .visible(0..table.files()[at].rows, &visibility)
                .map_or(0, |live| live.false_count() as u64)
        };
        let groups = neighbours(table.files())
            .into_iter()
            .flat_map(|group| if merges { vec![group] } else { group.into_iter().map(|at| vec![at]).collect() });
        let groups: Vec<_> = groups.filter(|group| group.len() > 1 || expired(group[0]) > 0).collect();
        Ok((self.rewrite_groups(table, state, &groups, now)?, (0..table.files().len()).map(expired).sum()))
    }

    async fn merge_small_files(&self, table: &str) -> Result<()> {
        let crowded = |table: &Table| {
            neighbours(table.files()).into_iter().filter(|group| group.len() >= MANY).collect::<Vec<_>>()
        };
        let Some(seen) = self.catalog.last_seen().tables.get(table).filter(|table| !crowded(table).is_empty()).cloned()
        else {
            return Ok(());
        };
        let (_turn, state) = (self.take_turn(&seen).await, self.catalog.state().await?);
        let Some((table, groups)) =
            state.tables.get(table).map(|table| (table, crowded(table))).filter(|(_, groups)| !groups.is_empty())
        else {
            return Ok(());
        };
        let _hold = self.hold(table).await?;
        let mut change =
            block_in_place(|| self.rewrite_groups(table, &state, &groups, chrono::Utc::now().timestamp_micros()))?;
        self.commit(&mut change, None, |_, _| Ok(Vec::new())).await
    }

    fn rewrite_groups(
        &self,
        table: &Arc<Table>,
        state: &State,
        groups: &[Vec<usize>],
        now: i64,
    ) -> Result<TableChange> {
        let (opened, writer) = (self.open(table, state)?, self.writer(state, table)?);
        let merge = |group: &Vec<usize>| {
            writer.rewrite(&opened, table.files(), group, &|batch: &RecordBatch, _| Ok(batch.clone()), &|_, rules| {
                (!rules.has_expired(now, table.ttl)).then_some(rules)
            })
        };
        let merged = groups.iter().filter_map(|group| merge(group).transpose()).collect::<Result<_>>()?;
        let removed = groups.iter().flatten().map(|&at| table.files()[at].path.clone()).collect();
        Ok(TableChange {
            added: writer.finish(merged),
            removed,
            isolation: Isolation::BeforeAppends,
            ..TableChange::of(table, false)
        })
    }
}

/// Every file, in runs of small neighbours that would make one file together. A large file is a run of its own.
fn neighbours(files: &[StoredFile]) -> Vec<Vec<usize>> {
    let (mut groups, mut room): (Vec<Vec<usize>>, _) = (Vec::new(), 0);
    for (at, file) in files.iter().enumerate() {
        match groups.last_mut().filter(|_| file.bytes < SMALL_BYTES && file.bytes <= room) {
            Some(group) => group.push(at),
            None => {
                groups.push(vec![at]);
                room = if file.bytes < SMALL_BYTES { MERGED_BYTES } else { 0 };
            }
        }
        room = room.saturating_sub(file.bytes);
    }
    groups
}
