//! Commits files of new rows: after the table's rows, in their place, or in place of those with the same key.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tokio::task::block_in_place;

use super::keys::KeyIndex;
use super::{Isolation, NewFiles, Opened, TableChange, Tables, Writer, retrying};
use crate::audit::Activity;
use crate::catalog::{Change, PastLoad, State, StoredFile, Table};
use crate::files::RowPlace;
use crate::{Error, Result};

const MOST_REMEMBERED: usize = 10_000;

pub struct Load {
    /// The table that the files were written for.
    pub table: Arc<Table>,
    pub is_new: bool,
    pub files: NewFiles,
    pub arrival: Arrival,
    /// If the table remembers these, the load was made already.
    pub ids: Vec<String>,
}

#[derive(PartialEq)]
pub enum Arrival {
    Append,
    Replace,
    /// On these columns.
    Merge(Vec<usize>),
}

impl Tables {
    /// Returns the rows added. `also` is as for `commit`. A lost race repeats only the comparison of keys.
    pub async fn load(
        &self,
        mut load: Load,
        activity: &Activity,
        also: impl Fn(&Arc<State>) -> Result<Vec<Change>>,
    ) -> Result<u64> {
        let is_blind = load.arrival == Arrival::Append && load.table.primary_key.is_empty();
        let turn = if is_blind { None } else { Some(self.take_turn(&load.table).await) };
        let (files, owned) = (load.files.files.clone(), std::sync::Mutex::new(std::mem::take(&mut load.files)));
        let (rows, load) = (files.iter().map(|file| file.rows).sum(), &load);
        let conflict = || Error::Conflict(format!("the table {}", load.table.name));
        let past = |table: &Table| {
            table.loads.iter().filter(|past| load.ids.contains(&past.id)).map(|past| past.rows).collect::<Vec<_>>()
        };
        let attempt = || async {
            let state = self.catalog.state().await?;
            let base =
                state.tables.get(&load.table.name).or(load.is_new.then_some(&load.table)).ok_or_else(conflict)?;
            match past(base)[..] {
                [] if (&base.id, base.layout.digest()?) == (&load.table.id, load.table.layout.digest()?) => {}
                [rows] if load.ids.len() == 1 && load.ids[0].starts_with(PastLoad::PARTS) => return Ok(rows),
                ref all if !all.is_empty() && all.len() == load.ids.len() => return Ok(0),
                _ => return Err(conflict()),
            }
            let mut change = TableChange::of(base, base.version == 0);
            let _hold = if is_blind || change.is_new { None } else { Some(self.hold(base).await?) };
            match (&load.arrival, base.primary_key.is_empty()) {
                (Arrival::Append, true) => {
                    (change.added, change.isolation) = (NewFiles::borrowed(files.clone()), Isolation::Blind)
                }
                _ if change.is_new => change.added = NewFiles::borrowed(files.clone()),
                (arrival, _) => block_in_place(|| self.reconcile(&mut change, &files, arrival, &state))?,
            }
            activity.note(|record| record.rows = Some(rows));
            let finish = |state: &Arc<State>, table: &mut Table| {
                let changes = if past(table).is_empty() { also(state)? } else { return Err(conflict()) };
                table.loads.retain(|past| load.arrival != Arrival::Replace || past.is_in_parts());
                table.loads.extend(load.ids.iter().map(|id| PastLoad { id: id.clone(), rows }));
                table.loads.drain(..table.loads.len().saturating_sub(MOST_REMEMBERED));
                crate::error::lock(&owned).keep();
                Ok(changes)
            };
            self.commit(&mut change, Some(activity), finish).await.map(|()| rows)
        };
        let rows = retrying(attempt).await?;
        drop(turn);
        self.tidy(&load.table.name).await;
        Ok(rows)
    }

    fn reconcile(&self, change: &mut TableChange, new: &[StoredFile], arrival: &Arrival, state: &State) -> Result<()> {
        let (table, writer) = (&*change.base, self.writer(state, &change.base)?);
        let (mut new, mut rewritten) = (new.to_vec(), Vec::new());
        match arrival {
            Arrival::Append => {}
            Arrival::Replace => {
                change.removed = table.files().iter().map(|file| file.path.clone()).collect();
                new = self.inherit_rules(&writer, table, new, state)?;
            }
            Arrival::Merge(columns) => {
                let (old, opened) = (self.open(table, state)?, self.open_stored(table, &new, state)?);
                let matches = KeyIndex::of(table, &opened, columns)?.matches(&old, true)?;
                let mut replaced: BTreeMap<usize, HashSet<usize>> = BTreeMap::new();
                matches.iter().for_each(|(old, _)| _ = replaced.entry(old.file).or_default().insert(old.row));
                for (file, rows) in replaced {
                    change.removed.insert(table.files()[file].path.clone());
                    let unchanged = |batch: &arrow::array::RecordBatch, _| Ok(batch.clone());
                    rewritten.extend(writer.rewrite(&old, table.files(), &[file], &unchanged, &|place, rules| {
                        (!rows.contains(&place.row)).then_some(rules)
                    })?);
                }
                if !table.primary_key.is_empty() {
                    new = pass_on(&writer, table, &old, (new, &opened), &matches, true)?;
                }
            }
        }
        let others: Vec<StoredFile> = change.files_after().into_iter().chain(rewritten.clone()).collect();
        self.check_unique(table, &new, &others, state)?;
        change.added = writer.finish([rewritten, new].concat());
        Ok(())
    }

    /// Gives each new row the `_acl` and `_expires` of the table's row with the same key, unless it has its own. Without
    /// this, a nightly load would show every hidden row.
    pub fn inherit_rules(
        &self,
        writer: &Writer,
        table: &Table,
        new: Vec<StoredFile>,
        state: &State,
    ) -> Result<Vec<StoredFile>> {
        let ruled: Vec<StoredFile> = table
            .files()
            .iter()
            .filter(|file| file.overrides.as_ref().is_some_and(|overrides| overrides.has_rules))
            .cloned()
            .collect();
        if ruled.is_empty() {
            return Ok(new);
        }
        let (old, opened) = (self.open_stored(table, &ruled, state)?, self.open_stored(table, &new, state)?);
        let matches = KeyIndex::of(table, &opened, &table.key_columns(&table.primary_key)?)?.matches(&old, true)?;
        pass_on(writer, table, &old, (new, &opened), &matches, false)
    }
}

/// With `keeps_age`, a new row also counts as inserted when the old one was.
fn pass_on(
    writer: &Writer,
    table: &Table,
    old: &Opened,
    (mut new, opened): (Vec<StoredFile>, &Opened),
    matches: &[(RowPlace, RowPlace)],
    keeps_age: bool,
) -> Result<Vec<StoredFile>> {
    let (mut by_file, now) = (BTreeMap::<usize, Vec<_>>::new(), chrono::Utc::now().timestamp_micros());
    matches.iter().for_each(|(from, to)| by_file.entry(to.file).or_default().push((from, to.row)));
    for (file, matches) in by_file {
        let mut rules = opened.overrides[file].rows(0..new[file].rows);
        for (from, row) in matches {
            let (inherited, own) =
                (old.overrides[from.file].rows(from.row as u64..from.row as u64 + 1).remove(0), &mut rules[row]);
            // Or the outcome would depend on whether it has been vacuumed yet.
            if inherited.has_expired(now, table.ttl) {
                continue;
            } else if keeps_age {
                own.inserted = inherited.inserted;
            }
            (own.acl, own.expires) = (own.acl.take().or(inherited.acl), own.expires.or(inherited.expires));
        }
        new[file] = writer.with_rules(&new[file], &rules)?;
    }
    Ok(new)
}
