//! The one way that a stored table changes: files are written and synced first, and then committed here.

use std::collections::HashSet;
use std::sync::Arc;

use cloakroom_formats::DataKey;
use cloakroom_policies::{Effect, Grant, GrantKey, Privilege, Scope};
use tokio::sync::OwnedMutexGuard;

use super::{NewFiles, Tables};
use crate::audit::Activity;
use crate::catalog::{Change, ElementDefinition, PastLoad, Record, Retired, State, Storage, StoredFile, Table};
use crate::error::{lock, refuse};
use crate::{Error, Fault, Result};

const TRIES: u32 = 10;

pub struct TableChange {
    /// The table as the writer saw it, or a new one.
    pub base: Arc<Table>,
    pub is_new: bool,
    pub added: NewFiles,
    /// By path.
    pub removed: HashSet<String>,
    pub isolation: Isolation,
}

/// What other writers may have done since the base.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    /// Anything to the rows, since the change depends on none.
    Blind,
    /// Appends, which then count as having come after it.
    BeforeAppends,
    /// Anything to the files that it does not replace.
    OwnFiles,
    Nothing,
}

impl TableChange {
    pub fn of(base: &Arc<Table>, is_new: bool) -> Self {
        Self {
            base: Arc::clone(base),
            is_new,
            added: NewFiles::default(),
            removed: HashSet::new(),
            isolation: Isolation::Nothing,
        }
    }

    /// Its files once the change is made, if nobody else makes one.
    pub fn files_after(&self) -> Vec<StoredFile> {
        self.base
            .files()
            .iter()
            .filter(|file| !self.removed.contains(&file.path))
            .chain(&self.added.files)
            .cloned()
            .collect()
    }

    /// What was written must not be from before a rotation or an erasure. An element that is new is not in `state` yet.
    fn check_keys(&self, state: &State, table: &Table) -> Result<()> {
        let oldest = self.added.files.iter().filter(|file| file.order.is_none()).map(|file| file.erasures).min();
        for leaf in &table.layout.protections {
            let is_outdated = |now: &ElementDefinition| {
                now.key_version != leaf.key_version || oldest.is_some_and(|oldest| oldest < now.last_erasure)
            };
            if state.elements.get(&leaf.element).is_some_and(is_outdated) {
                return Err(Error::Conflict(format!("the element {}", leaf.element)));
            }
        }
        match self.added.files.iter().all(|file| state.keyring.get(DataKey::WRAPPING_KEY, file.files_key).is_ok()) {
            true => Ok(()),
            false => Err(Error::Conflict("the key of files".into())),
        }
    }

    fn apply(&self, state: &State) -> Result<Table> {
        let has_same_rules = |now: &Table| {
            (&now.id, &now.layout, &now.primary_key) == (&self.base.id, &self.base.layout, &self.base.primary_key)
        };
        let is_compatible = |now: &Table| match self.isolation {
            Isolation::Blind => true,
            Isolation::BeforeAppends => now.files().starts_with(self.base.files()) && now.ttl == self.base.ttl,
            Isolation::OwnFiles => self
                .base
                .files()
                .iter()
                .filter(|file| self.removed.contains(&file.path))
                .all(|file| now.files().contains(file)),
            Isolation::Nothing => now.version == self.base.version,
        };
        let mut table = match state.tables.get(&self.base.name) {
            None if self.is_new => Table::clone(&self.base),
            Some(now) if has_same_rules(now) && is_compatible(now) => Table::clone(now),
            _ => return Err(Error::Conflict(format!("the table {}", self.base.name))),
        };
        table.version += 1;
        let version = table.version;
        let (removed, mut files): (Vec<_>, Vec<_>) =
            table.files().iter().cloned().partition(|file| self.removed.contains(&file.path));
        let added = self.added.files.iter().zip(0..);
        files.extend(added.map(|(file, at)| StoredFile {
            since: version,
            order: file.order.or(Some((version, at))),
            ..file.clone()
        }));
        files.sort_by_key(|file| file.order);
        if files.iter().map(|file| &file.path).collect::<HashSet<_>>().len() < files.len() {
            refuse!("a part is named twice");
        }
        let roles = self.added.files.iter().flat_map(|file| &file.overrides).flat_map(|overrides| &overrides.roles);
        if let Some(role) = roles.into_iter().find(|role| state.policy.principal(role).is_none()) {
            refuse!("there is no role {role:?} for an _acl to name");
        }
        if files.is_empty() {
            table.loads.retain(PastLoad::is_in_parts);
        }
        if matches!(table.storage, Storage::Stored(_)) {
            table.storage = Storage::Stored(files);
        }
        table.retired.extend(removed.into_iter().map(|file| Retired { file, version }));
        Ok(table)
    }
}

impl Tables {
    /// `also` checks the writer against the catalog as it is at the commit, may change the table further, and gives
    /// any other changes that go with this one. With an activity, its record is committed too.
    pub async fn commit(
        &self,
        change: &mut TableChange,
        activity: Option<&Activity>,
        also: impl FnOnce(&Arc<State>, &mut Table) -> Result<Vec<Change>>,
    ) -> Result<()> {
        let mut added = std::mem::take(&mut change.added);
        change.added = NewFiles::borrowed(added.files.clone());
        let decide = |state: &Arc<State>| {
            let mut table = change.apply(state)?;
            let mut changes = also(state, &mut table)?;
            change.check_keys(state, &table)?;
            table.retire_outdated()?;
            changes.extend(owner_grants(&table).filter(|_| change.is_new));
            changes.push(Change::Put(Record::Table(Arc::new(table))));
            // From here the commit may land even if it reports a failure, or is never awaited.
            added.keep();
            Ok((changes, ()))
        };
        match activity {
            Some(activity) => {
                activity.note(|record| _ = record.tables.insert(change.base.name.clone()));
                activity.commit(decide).await
            }
            None => self.catalog.commit(decide).await,
        }
    }

    /// Held while a write that depends on the table's rows is computed and committed.
    pub async fn take_turn(&self, table: &Table) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = lock(&self.turns);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(&table.id).and_then(std::sync::Weak::upgrade).unwrap_or_default();
            turns.insert(table.id.clone(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }
}

/// Tries again after a conflict, at a random moment so that two writers part.
pub async fn retrying<T, F: Future<Output = Result<T>>>(mut attempt: impl FnMut() -> F) -> Result<T> {
    for tried in 1..TRIES {
        match attempt().await {
            Err(error) if error.fault() == Fault::Conflict => {
                let mut random = [0];
                cloakroom_keys::fill_random(&mut random)?;
                tokio::time::sleep(std::time::Duration::from_micros(u64::from(random[0]) * 100) * tried * tried).await;
            }
            done => return done,
        }
    }
    attempt().await
}

/// Whoever makes a table may read and write its rows. That reveals nothing.
fn owner_grants(table: &Table) -> impl Iterator<Item = Change> + '_ {
    let privileges = [Privilege::Select, Privilege::Insert, Privilege::Update, Privilege::Delete];
    let privileges = privileges.into_iter().take(if table.definition.is_some() { 1 } else { 4 });
    privileges.filter_map(|privilege| {
        let scope = Scope::Table { name: table.name.clone(), path: Vec::new() };
        let key = GrantKey { grantee: table.owner.clone()?, effect: Effect::Grant, privilege, scope, row_filter: None };
        Some(Change::Put(Record::Grant(Grant { key, mask: None, until: None })))
    })
}
