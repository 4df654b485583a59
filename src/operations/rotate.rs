//! Rotations that rewrite files. Each records its progress in the catalog, so running it again goes on from there.

use std::sync::Arc;

use cloakroom_formats::DataKey;
use tokio::task::block_in_place;

use crate::caller::Request;
use crate::catalog::{
    Change, ElementDefinition, Record, RecordId, Retired, Staged, State, Storage, StoredFile, Table, key_name,
};
use crate::error::refuse;
use crate::tables::{Isolation, NewFiles, TableChange, Tables, retrying};
use crate::{Error, Result};

const ROTATING_FILES: &str = "keys rotate --files";
/// How much work a crash can undo.
const STEP_BYTES: u64 = 128 << 20;
/// What writers have added during an element's rotation is done with them held up, once it is this little.
const LAST_STEP_BYTES: u64 = 4 << 20;

/// Returns the new version.
pub async fn rotate_files(request: &Request) -> Result<u32> {
    let (tables, name) = (&request.services.tables, DataKey::WRAPPING_KEY);
    let begin = |state: &Arc<State>| match state.unfinished.contains(ROTATING_FILES) {
        true => Ok((Vec::new(), state.keyring.newest_version(name)?)),
        false => State::clone(state)
            .add_key(name, None)
            .map(|(version, key)| (vec![key, Change::Put(Record::Unfinished(ROTATING_FILES.into()))], version)),
    };
    let version = tables.catalog.commit(begin).await?;
    let step = || async {
        request.require_wanted()?;
        let state = tables.catalog.state().await?;
        let Some((table, files)) = next_step(&state, |_, file| file.files_key < version) else { return Ok(false) };
        let (_hold, unchanged) = (tables.hold(table).await?, |batch: &arrow::array::RecordBatch| Ok(batch.clone()));
        let mut added =
            block_in_place(|| tables.writer(&state, table)?.copy(&tables.open(table, &state)?, &files, &unchanged))?;
        added.files.iter_mut().zip(&files).for_each(|(copy, &at)| *copy = table.files()[at].for_copy(copy));
        let removed = files.iter().map(|&at| table.files()[at].path.clone()).collect();
        let mut change =
            TableChange { added, removed, isolation: Isolation::OwnFiles, ..TableChange::of(table, false) };
        tables.commit(&mut change, None, |_, _| Ok(Vec::new())).await.map(|()| true)
    };
    while retrying(step).await? {
        tables.sweep().await?;
    }
    request.activity.commit(|_| Ok((vec![Change::Remove(RecordId::Unfinished(ROTATING_FILES.into()))], version))).await
}

/// New files are staged beside the old ones, and one commit switches them all. Returns the new version.
pub async fn rotate_element(request: &Request, name: &str) -> Result<u32> {
    let begin = |state: &Arc<State>| {
        let definition = state.definition(name)?;
        request.activity.note(|record| _ = record.elements.insert(definition.name.clone()));
        if let Some(version) = definition.next_version {
            return Ok((Vec::new(), (definition.name.clone(), version)));
        } else if !definition.scheme.is_reversible() {
            refuse!("{} is one-way, so there are no values to tokenize anew", definition.name);
        }
        let (version, key) = State::clone(state).add_key(&key_name(&definition.name), None)?;
        let rotating = ElementDefinition { next_version: Some(version), ..definition.clone() };
        Ok((vec![key, Change::Put(Record::Element(rotating))], (definition.name.clone(), version)))
    };
    let tables = &request.services.tables;
    let (element, version) = tables.catalog.commit(begin).await?;
    let rotation = Retokenizing { request, tables, element, version };
    while retrying(|| rotation.step()).await? {}
    tables.sweep().await.map(|_| version)
}

/// The first table with files that are `wanted`, and the places of a step's worth of them.
fn next_step(state: &State, wanted: impl Fn(&Table, &StoredFile) -> bool) -> Option<(&Arc<Table>, Vec<usize>)> {
    state.tables.values().find_map(|table| {
        let files = table.files().iter().enumerate().filter(|(_, file)| wanted(table, file));
        let fits = |before: &mut u64, (at, file): (usize, &StoredFile)| {
            (std::mem::replace(before, *before + file.bytes) < STEP_BYTES).then_some(at)
        };
        Some((table, files.scan(0, fits).collect::<Vec<_>>())).filter(|(_, files)| !files.is_empty())
    })
}

struct Retokenizing<'a> {
    request: &'a Request,
    tables: &'a Tables,
    element: String,
    version: u32,
}

impl Retokenizing<'_> {
    /// Whether there is more to do.
    async fn step(&self) -> Result<bool> {
        self.request.require_wanted()?;
        let state = self.tables.catalog.state().await?;
        if state.definition(&self.element)?.key_version >= self.version {
            return Ok(false);
        }
        let next = next_step(&state, |table, file| self.lacks(table, file))
            .filter(|_| self.bytes_left(&state) > LAST_STEP_BYTES);
        let Some((table, files)) = next else {
            return self.request.activity.commit(|state| block_in_place(|| self.switch(state))).await.map(|()| false);
        };
        let _hold = self.tables.hold(table).await?;
        let (mut copies, staged) = block_in_place(|| self.stage(&state, table, &files))?;
        let note = |state: &Arc<State>| {
            let is_on = self.definition(state).is_ok();
            let Some(now) = state.tables.get(&table.name).filter(|now| now.id == table.id && is_on) else {
                return Ok((Vec::new(), true));
            };
            let mut now = Table::clone(now);
            now.staged.extend(staged);
            now.retire_outdated()?;
            copies.keep();
            Ok((vec![Change::Put(Record::Table(Arc::new(now)))], true))
        };
        self.tables.catalog.commit(note).await
    }

    fn switch(&self, state: &State) -> Result<(Vec<Change>, ())> {
        self.request.require_wanted()?;
        let switched =
            ElementDefinition { key_version: self.version, next_version: None, ..self.definition(state)?.clone() };
        if self.bytes_left(state) > 16 * LAST_STEP_BYTES {
            return Err(Error::Conflict(format!("a table of {}", self.element)));
        }
        let (mut changes, mut made) = (vec![Change::Put(Record::Element(switched))], Vec::new());
        for old in state.tables.values().filter(|table| table.layout.has(&self.element)) {
            let mut new = self.rotated(old);
            (new.version, new.oldest_version) = (old.version + 1, old.version + 1);
            let lacking: Vec<usize> = (0..old.files().len()).filter(|&at| self.lacks(old, &old.files()[at])).collect();
            if !lacking.is_empty() {
                let (copies, staged) = self.stage(state, old, &lacking)?;
                made.push(copies);
                new.staged.extend(staged);
            }
            if let Storage::Stored(files) = &mut new.storage {
                for file in files {
                    let at = new.staged.iter().position(|staged| self.replaces(staged, file));
                    let copy = new
                        .staged
                        .swap_remove(at.ok_or_else(|| Error::Conflict(format!("the table {}", old.name)))?)
                        .file;
                    let replacement = StoredFile { since: new.version, ..file.for_copy(&copy) };
                    new.retired.push(Retired { file: std::mem::replace(file, replacement), version: new.version });
                }
            }
            new.retire_outdated()?;
            changes.push(Change::Put(Record::Table(Arc::new(new))));
        }
        made.iter_mut().for_each(NewFiles::keep);
        Ok((changes, ()))
    }

    fn stage(&self, state: &State, table: &Table, files: &[usize]) -> Result<(NewFiles, Vec<Staged>)> {
        let (rotated, old_plan, layout) = (self.rotated(table), state.plan(&table.layout)?, table.layout.digest()?);
        let new_plan = state.plan(&rotated.layout)?;
        let retokenize = |batch: &arrow::array::RecordBatch| Ok(new_plan.retokenize(&old_plan, batch)?);
        let copies = self.tables.writer(state, &rotated)?.copy(&self.tables.open(table, state)?, files, &retokenize)?;
        let staged = |(&at, file): (&usize, &StoredFile)| Staged {
            element: self.element.clone(),
            source: table.files()[at].path.clone(),
            layout: layout.clone(),
            file: file.clone(),
        };
        let staged = files.iter().zip(&copies.files).map(staged).collect();
        Ok((copies, staged))
    }

    /// Another process may have finished the same rotation.
    fn definition<'s>(&self, state: &'s State) -> Result<&'s ElementDefinition> {
        let rotating = state.elements.get(&self.element).filter(|element| element.next_version == Some(self.version));
        rotating.ok_or_else(|| Error::Conflict(format!("the element {}", self.element)))
    }

    fn rotated(&self, table: &Table) -> Table {
        Table {
            layout: table.layout.with_versions(|element| (element == self.element).then_some(self.version)),
            ..table.clone()
        }
    }

    fn replaces(&self, staged: &Staged, file: &StoredFile) -> bool {
        staged.source == file.path && staged.element == self.element
    }

    fn lacks(&self, table: &Table, file: &StoredFile) -> bool {
        table.layout.has(&self.element) && !table.staged.iter().any(|staged| self.replaces(staged, file))
    }

    fn bytes_left(&self, state: &State) -> u64 {
        let of_table = |table: &Arc<Table>| {
            table.files().iter().filter(|file| self.lacks(table, file)).map(|file| file.bytes).sum::<u64>()
        };
        state.tables.values().map(of_table).sum()
    }
}
