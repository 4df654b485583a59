//! Writes one file of a stored table. It belongs to the table only once a commit names it.

use std::sync::Arc;

use cloakroom_formats::{Sink, WriteSpec};

use super::Progress;
use super::copy::{Copy, protect_once};
use super::output::{Sealing, Written};
use crate::Result;
use crate::catalog::{State, StoredFile, Table};
use crate::files::Dataset;
use crate::tables::Tables;

/// Complete, and as yet without a name, so that a failure leaves nothing behind.
pub struct TableFile {
    name: String,
    written: Written,
}

impl TableFile {
    /// Tokenizes the data set's rows, unless they are tokens already. It blocks, as `publish` does.
    pub fn write(
        tables: &Tables,
        state: &State,
        table: &Table,
        dataset: &Dataset,
        progress: &Progress,
    ) -> Result<Self> {
        let ((format, _), plan) = (tables.formats.output_for("parquet")?, state.plan(&table.layout)?);
        let (copy, files) = (Copy::new(dataset, progress), (0..dataset.files.len()).collect::<Vec<_>>());
        let protect =
            |batch: &_| if dataset.is_protected { Ok(Clone::clone(batch)) } else { protect_once(&plan, batch) };
        let fill = |spec: &WriteSpec, sink: Sink| copy.write(&files, &protect, &*format, spec, sink);
        let sealing = Sealing {
            keyring: &state.keyring,
            layout: table.layout.clone(),
            plan: plan.clone(),
            encrypt: true,
            partition: Vec::new(),
            folder: None,
        };
        let (name, spec) = (StoredFile::new_name(table)?, WriteSpec::plain(Arc::clone(plan.protected_schema())));
        let written = Written::create(&tables.home.tables().join(&name), &*format, spec, Some(&sealing), &fill)?;
        Ok(Self { name, written })
    }

    pub fn publish(self) -> Result<StoredFile> {
        let Self { name, written } = self;
        let file = StoredFile { path: name, id: written.file_id.clone(), rows: written.rows, added: (0, 0) };
        written.publish(false).map(|()| file)
    }
}
