//! The one way that a stored table's rows change: files are written and synced first, and then committed here.

use std::collections::BTreeSet;
use std::sync::Arc;

use cloakroom_policies::{Effect, Grant, GrantKey, Privilege, Scope};

use super::Tables;
use crate::audit::Activity;
use crate::catalog::{Change, Load, Record, Retired, State, Storage, StoredFile, Table};
use crate::{Error, Fault, Result};

/// How long a load's id is remembered.
const LOAD_SECONDS: i64 = 7 * 24 * 3600;

pub struct TableChange {
    /// The table as the writer saw it, or a new one.
    pub table: Table,
    pub is_new: bool,
    pub added: Vec<StoredFile>,
    pub removal: Removal,
    /// A change whose id the table remembers is not made again.
    pub load: Option<String>,
}

pub enum Removal {
    Nothing,
    /// Whatever the table holds at the commit.
    Everything,
}

impl Tables {
    /// Returns the rows added. `also` checks the writer against the catalog as it is at the commit, and gives any
    /// changes that go with this one. Appends do not conflict: each adds its files to the list as it is then.
    pub async fn commit(
        &self,
        change: &TableChange,
        activity: &Activity,
        also: impl FnOnce(&Arc<State>) -> Result<Vec<Change>>,
    ) -> Result<u64> {
        let rows = change.added.iter().map(|file| file.rows).sum();
        let decide = |state: &Arc<State>| {
            let (mut changes, now) = (also(state)?, chrono::Utc::now().timestamp());
            let current = state.tables.get(&change.table.name);
            if let Some(earlier) =
                current.and_then(|table| table.loads.iter().find(|load| Some(&load.id) == change.load.as_ref()))
            {
                return Ok((Vec::new(), earlier.rows));
            }
            let mut table = match current {
                None if change.is_new => change.table.clone(),
                Some(now) if now.id == change.table.id && now.layout == change.table.layout => Table::clone(now),
                _ => return Err(Error::Conflict(format!("the table {}", change.table.name))),
            };
            table.version += 1;
            let version = table.version;
            let (removed, mut files): (Vec<_>, Vec<_>) =
                table.files().iter().cloned().partition(|_| matches!(change.removal, Removal::Everything));
            files.extend(
                change.added.iter().zip(0..).map(|(file, at)| StoredFile { added: (version, at), ..file.clone() }),
            );
            if files.iter().map(|file| &file.id).collect::<BTreeSet<_>>().len() < files.len() {
                return Err(Fault::Invalid.error("a part is named twice"));
            }
            table.storage = Storage::Stored(files);
            table.retired.extend(removed.into_iter().map(|file| Retired { file, version }));
            table.loads.retain(|load| load.at > now - LOAD_SECONDS);
            table.loads.extend(change.load.clone().map(|id| Load { id, rows, at: now }));
            changes.extend(owner_grants(&table).filter(|_| change.is_new));
            changes.push(Change::Put(Record::Table(Arc::new(table))));
            activity.note(|record| record.rows = record.rows.or(Some(rows)));
            Ok((changes, rows))
        };
        activity.note(|record| _ = record.tables.insert(change.table.name.clone()));
        let committed = activity.commit(decide).await?;
        // The change stands whatever happens here, and the next sweep tries again.
        let _ = self.sweep().await;
        Ok(committed)
    }
}

/// Whoever makes a table may read and write its rows. That reveals nothing.
fn owner_grants(table: &Table) -> impl Iterator<Item = Change> + '_ {
    let privileges = [Privilege::Select, Privilege::Insert, Privilege::Update, Privilege::Delete];
    table.owner.iter().flat_map(move |owner| {
        privileges.map(|privilege| {
            let scope = Scope::Table { name: table.name.clone(), path: Vec::new() };
            let key = GrantKey { grantee: owner.clone(), effect: Effect::Grant, privilege, scope, row_filter: None };
            Change::Put(Record::Grant(Grant { key, mask: None, until: None }))
        })
    })
}
