//! The work on keys, backups and people, which takes the root key.

use std::path::Path;
use std::sync::Arc;

use arrow::array::ArrayRef;
use cloakroom_formats::{Part, Sink, WriteSpec};
use cloakroom_policies::MayReveal;
use futures::TryStreamExt;
use tokio::task::block_in_place;

use super::Session;
use super::files::not_operator;
use crate::Result;
use crate::audit::{self, Action};
use crate::caller::Caller;
use crate::catalog::{State, Storage};
use crate::error::{lock, refuse};
use crate::files::{Destination, Output, Written, next_part, write_parts, write_to_stdout};
use crate::operations::{self, Erasure, Rotation};
use crate::sql::{self, Rows, Statement};

impl Session {
    /// Returns the new version of a key in the keyring.
    pub async fn rotate(&self, rotation: &Rotation) -> Result<Option<u32>> {
        let command = match rotation {
            Rotation::Roots | Rotation::Move { .. } => "keys rotate --root",
            Rotation::Files => "keys rotate --files",
            Rotation::Element(_) => "keys rotate --element",
        };
        let rotate = async |caller: Arc<Caller>, _| match (rotation, &caller.request) {
            (Rotation::Roots, request) => operations::rotate_roots(request, None, None).await.map(|()| None),
            (Rotation::Move { root_key, token_key }, request) => {
                operations::rotate_roots(request, root_key.as_ref(), token_key.as_ref().map(Option::as_ref))
                    .await
                    .map(|()| None)
            }
            (Rotation::Files, request) => operations::rotate_files(request).await.map(Some),
            (Rotation::Element(name), request) => operations::rotate_element(request, name).await.map(Some),
        };
        self.as_operator(Action::Keys, command, rotate).await
    }

    pub async fn destroy_key(&self, name: &str, version: u32, abandons_copies: bool) -> Result<()> {
        let destroy = async |caller: Arc<Caller>, _| {
            caller.state.keyring.get(name, version)?;
            caller.request.activity.note(|record| record.statement = Some(format!("keys destroy {name} {version}")));
            operations::destroy(&caller.request, name, version, abandons_copies).await
        };
        self.as_operator(Action::Keys, "keys destroy", destroy).await
    }

    /// Returns the names of the attached tables, whose files are not copied.
    pub async fn back_up(&self, folder: &Path) -> Result<Vec<String>> {
        let back_up = async |caller: Arc<Caller>, _| {
            operations::back_up(&caller.request, folder).await?;
            let attached = caller.state.tables.values().filter(|table| matches!(table.storage, Storage::Attached(_)));
            Ok(attached.map(|table| table.name.clone()).collect())
        };
        self.as_operator(Action::Backup, "backup", back_up).await
    }

    pub async fn erase(&self, element: &str, values: &ArrayRef, is_dry_run: bool) -> Result<Erasure> {
        let erase = async |caller: Arc<Caller>, _| match is_dry_run {
            true => operations::count_rows(&caller.request, element, values).await,
            false => operations::erase(&caller.request, element, values).await,
        };
        self.as_operator(Action::Erase, if is_dry_run { "erase --dry-run" } else { "erase" }, erase).await
    }

    /// Lets erased values in again, and returns their number.
    pub async fn readmit(&self, element: &str, values: &ArrayRef) -> Result<usize> {
        let readmit = async |caller: Arc<Caller>, _| operations::readmit(&caller.request, element, values).await;
        self.as_operator(Action::Erase, "erase --readmit", readmit).await
    }

    /// The numbers of the audit records that have any of these values, and whether such records are being made now.
    pub async fn records_that_show(&self, element: &str, values: &ArrayRef) -> Result<(Vec<u64>, bool)> {
        let search = async |caller: Arc<Caller>, _| {
            let wanted = operations::fingerprints(&caller.request, &caller.state, element, values)?;
            let found = audit::records_with(&caller.services().tables.catalog, wanted).await?;
            Ok((found, caller.state.definition(element)?.audits_values))
        };
        self.as_operator(Action::Statement, "audit --value", search).await
    }

    /// Writes a query's result with a recipient's pseudonyms, and returns its rows.
    pub async fn export(&self, statement: &Statement, recipient: &str, output: &Output) -> Result<u64> {
        let export = async |caller: Arc<Caller>, proof| {
            let (recipient, activity) = (crate::names::new_name("a recipient", recipient)?, &caller.request.activity);
            if !recipient.starts_with(char::is_alphabetic) || matches!(output.destination, Destination::Folder(_)) {
                refuse!("a recipient's name starts with a letter, and an export is one file");
            }
            output.prepare(&caller.services().tables.formats)?;
            activity.note(|record| sql::note_statement(statement, &caller.state, record));
            let (rows, elements) = sql::pseudonymized(statement, Arc::clone(&caller), &recipient, proof).await?;
            let name = format!("the export for {recipient} {}", output.place());
            let note =
                |state: &Arc<State>| Ok((vec![state.note_copy(name, elements.into_iter().collect(), [].into())], ()));
            caller.services().tables.catalog.commit(note).await?;
            activity.announce_reveal().await?;
            block_in_place(|| write_rows(&caller, rows, output))
                .inspect(|rows| activity.note(|record| record.rows = Some(*rows)))
        };
        self.as_operator(Action::Export, "export", export).await
    }

    pub(super) async fn as_operator<T>(
        &self,
        action: Action,
        command: &str,
        work: impl AsyncFnOnce(Arc<Caller>, MayReveal) -> Result<T>,
    ) -> Result<T> {
        let (recording, request) = self.begin(action)?;
        request.activity.note(|record| record.statement = Some(command.into()));
        let run = async {
            let caller = request.caller().await?;
            let proof = caller.access.operate().ok_or_else(not_operator)?;
            work(caller, proof).await
        };
        recording.finish(run.await)
    }
}

fn write_rows(caller: &Caller, Rows { schema, mut batches }: Rows, output: &Output) -> Result<u64> {
    let (format, codec) = output.prepare(&caller.services().tables.formats)?;
    let mut next_batch = async || {
        let batch = batches.try_next().await?;
        caller.request.activity.announce_values().await.map(|()| batch)
    };
    let mut batches = std::iter::from_fn(|| caller.request.runner.block_on(next_batch()).transpose());
    let parts = std::sync::Mutex::new(std::iter::from_fn(|| {
        next_part(&mut batches, |batch| batch).transpose().map(|part| Box::new(|| Ok(part?)) as Part)
    }));
    let spec = WriteSpec { codec, ..WriteSpec::plain(schema) };
    let fill = |spec: &WriteSpec, sink: Sink| write_parts(&mut *lock(&parts), &*format, spec, sink);
    let Destination::File(path) = &output.destination else { return write_to_stdout(spec, None, &fill) };
    let written = Written::create(path, &*format, spec, None, &fill)?;
    let rows = written.rows;
    written.publish(output.overwrite).map(|()| rows)
}
