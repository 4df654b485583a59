//! The one writer of tables: write, sync, then commit. Until the commit, nothing has changed.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;

use cloakroom_formats::{Sink, WriteSpec, sync_folder};
use cloakroom_keys::random_id;

use super::Context;
use super::copy::{Copy, protect_once};
use super::output::{Sealing, Written};
use super::rules::Resolved;
use crate::catalog::{Change, Record, State, Storage, StoredFile, Table};
use crate::files::Dataset;
use crate::{Error, Result};

pub struct TableWriter {
    table: Table,
    is_new: bool,
    resolved: Resolved,
    path: String,
    written: Written,
}

impl TableWriter {
    /// Writes the data set's rows as one new file of the table.
    pub fn write(context: Context, table: Table, is_new: bool, resolved: Resolved, dataset: &Dataset) -> Result<Self> {
        let tables = context.home.tables();
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&tables)
            .and_then(|()| sync_folder(&context.home.folder))?;
        let (format, _) = context.formats.output_for("parquet")?;
        let plan = resolved.draft.plan(&table.layout)?;
        let (copy, files) = (Copy::new(dataset, context.progress), (0..dataset.files.len()).collect::<Vec<_>>());
        let fill = |spec: &WriteSpec, sink: Sink| {
            copy.write(&files, &|batch| protect_once(&plan, batch), &*format, spec, sink)
        };
        let sealing = Sealing {
            keyring: &resolved.draft.keyring,
            layout: table.layout.clone(),
            plan: plan.clone(),
            encrypt: true,
            partition: Vec::new(),
            folder: None,
        };
        let path = format!("{}-{}.parquet", table.id, random_id()?);
        let written = Written::create(
            &tables.join(&path),
            &*format,
            WriteSpec::plain(Arc::clone(plan.protected_schema())),
            Some(&sealing),
            &fill,
        )?;
        Ok(Self { table, is_new, resolved, path, written })
    }

    /// Returns the rows added. Appends to one table do not conflict: each adds its file to the list as it is then.
    pub async fn commit(self, context: Context<'_>) -> Result<u64> {
        let Self { table, is_new, mut resolved, path, written } = self;
        let file = StoredFile { path, id: written.file_id.clone(), rows: written.rows };
        let on_disk = context.home.tables().join(&file.path);
        tokio::task::block_in_place(|| written.publish(false))?;
        let decide = |current: &Arc<State>| {
            let mut changes = resolved.take_changes(current)?;
            let mut table = match current.tables.get(&table.name) {
                None if is_new => table.clone(),
                Some(now) if now.id == table.id && now.layout == table.layout => Table::clone(now),
                _ => return Err(Error::Conflict(format!("the table {}", table.name))),
            };
            if let Storage::Stored(files) = &mut table.storage {
                files.push(file.clone());
            }
            changes.push(Change::Put(Record::Table(Arc::new(table))));
            Ok((changes, file.rows))
        };
        let committed = context.catalog.commit(decide).await;
        // After a database error the commit may have landed all the same, so the file stays.
        if matches!(committed, Err(Error::Conflict(_))) {
            fs::remove_file(on_disk)?;
        }
        committed
    }
}
