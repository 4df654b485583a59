//! The one writer of stored tables' files. They belong to a table only once a commit names them. All of it blocks.

use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use cloakroom_formats::{DataKey, Pace, Part, PendingFile, Sink, WriteSpec, in_order, storage};
use cloakroom_tokens::ColumnPlan;

use super::{Opened, Overrides, RowRules, Tables};
use crate::Result;
use crate::catalog::{State, StoredFile, Table};
use crate::error::{lock, refuse};
use crate::files::{
    Copy, Dataset, Progress, RowPlace, Sealing, Written, next_part, no_progress, protect_once, write_parts,
};
use crate::jobs::Runner;

/// A write replaces whole files, so they start small. Each is also an entry in the catalog, so once there are
/// `SMALL_FILES`, each new one holds a sixteenth of what came before it.
const SMALL_FILE_PARTS: usize = 2;
const SMALL_FILES: usize = 64;
const LARGEST_FILE_PARTS: usize = 64;

pub struct Writer<'a> {
    pub plan: ColumnPlan,
    tables: &'a Tables,
    state: &'a State,
    table: &'a Table,
    made: Mutex<NewFiles>,
}

/// Files that are deleted when this is dropped, unless they were kept.
#[derive(Default)]
pub struct NewFiles {
    pub files: Vec<StoredFile>,
    paths: Vec<PathBuf>,
}

impl NewFiles {
    /// Files that others wrote, and that must outlive a failed commit.
    pub fn borrowed(files: Vec<StoredFile>) -> Self {
        Self { files, paths: Vec::new() }
    }

    pub fn keep(&mut self) {
        self.paths.clear();
    }
}

impl Drop for NewFiles {
    /// What cannot be deleted now is swept later.
    fn drop(&mut self) {
        self.paths.iter().for_each(|path| _ = storage::remove(path));
    }
}

impl Tables {
    /// `table` has the layout that the files are to have.
    pub fn writer<'a>(&'a self, state: &'a State, table: &'a Table) -> Result<Writer<'a>> {
        Ok(Writer { plan: state.plan(&table.layout)?, tables: self, state, table, made: Mutex::default() })
    }
}

impl Writer<'_> {
    /// Tokenizes a data set's clear rows, and clusters them if the table asks for it. `admit` gets each batch as it is stored.
    pub fn protect(
        self,
        dataset: &Dataset,
        progress: &Progress,
        runner: &Runner,
        admit: &(dyn Fn(RecordBatch) -> Result<RecordBatch> + Sync),
    ) -> Result<NewFiles> {
        let protect = |batch: &RecordBatch, _| protect_once(&self.plan, batch).and_then(admit);
        let all: Vec<usize> = (0..dataset.files.len()).collect();
        let files = Copy::new(dataset, progress).with_parts(&all, &self.table.layout.schema, &protect, |parts| {
            let Some(column) = &self.table.cluster_by else { return self.insert(parts) };
            let mut sorted = std::thread::scope(|scope| {
                let batches = in_order(scope, parts, Pace::default(), |part| Ok(part()?.into_iter().map(Ok)));
                runner.sorted(self.plan.protected_schema(), column, &mut batches.map(|batch| Ok(batch?)))
            })?;
            self.insert(std::iter::from_fn(|| {
                let part = next_part(&mut sorted, |batch| batch).transpose()?;
                Some(Box::new(|| Ok(part?)) as Part)
            }))
        })?;
        Ok(self.finish(files))
    }

    /// Cuts rows that are tokenized already into files.
    pub fn insert<'p>(&self, parts: impl Iterator<Item = Part<'p>> + Send) -> Result<Vec<StoredFile>> {
        let (mut parts, now) = (parts.peekable(), chrono::Utc::now().timestamp_micros());
        let small = std::iter::from_fn(|| {
            Some(parts.by_ref().take(SMALL_FILE_PARTS).collect::<Vec<_>>()).filter(|parts| !parts.is_empty())
        });
        let write = |parts: Vec<Part<'p>>| Ok([Ok(self.write(parts.into_iter())?)]);
        // They have no names until all are written, so that a failure or a kill leaves none behind.
        let small = std::thread::scope(|scope| {
            in_order(scope, small.take(SMALL_FILES), Pace::default(), write).collect::<std::result::Result<Vec<_>, _>>()
        })?;
        let (mut files, mut parts_so_far) = (
            small.into_iter().map(|written| self.publish(written, now)).collect::<Result<Vec<_>>>()?,
            SMALL_FILES * SMALL_FILE_PARTS,
        );
        while parts.peek().is_some() {
            let count = parts_so_far.div_ceil(16).min(LARGEST_FILE_PARTS);
            files.push(self.publish(self.write(parts.by_ref().take(count))?, now)?);
            parts_so_far += count;
        }
        Ok(files.into_iter().flatten().collect())
    }

    /// One file in place of some of `opened`'s, whose entries are `entries`. `change` gets their batches whole, and
    /// then the rows for which `rules` gives `None` are left out. The result is `None` if no row is left.
    pub fn rewrite(
        &self,
        opened: &Opened,
        entries: &[StoredFile],
        files: &[usize],
        change: &(dyn Fn(&RecordBatch, RowPlace) -> Result<RecordBatch> + Sync),
        rules: &dyn Fn(RowPlace, RowRules) -> Option<RowRules>,
    ) -> Result<Option<StoredFile>> {
        let (mut kept_rules, mut kept) = (Vec::new(), std::collections::HashMap::new());
        for &file in files {
            let decided = opened.overrides[file]
                .rows(0..entries[file].rows)
                .into_iter()
                .enumerate()
                .map(|(row, old)| rules(RowPlace { file, row }, old));
            kept.insert(
                file,
                arrow::array::BooleanArray::from(
                    decided.map(|new| new.map(|new| kept_rules.push(new)).is_some()).collect::<Vec<_>>(),
                ),
            );
        }
        let Some(inserted) = kept_rules.iter().map(|rules| rules.inserted).max() else { return Ok(None) };
        let transform = |batch: &RecordBatch, place: RowPlace| {
            Ok(filter_record_batch(&change(batch, place)?, &kept[&place.file].slice(place.row, batch.num_rows()))?)
        };
        let written = Copy::new(&opened.dataset, &no_progress()).with_parts(
            files,
            opened.dataset.schema(),
            &transform,
            |parts| self.write(parts),
        )?;
        let (order, erasures) =
            (entries[files[0]].order, files.iter().map(|&file| entries[file].erasures).min().unwrap_or(0));
        let file = self.publish(written, inserted)?.map(|file| StoredFile { order, erasures, ..file });
        // Without a key there is no TTL, so the rows' own times are not worth a file.
        file.map(|file| if self.table.primary_key.is_empty() { Ok(file) } else { self.with_rules(&file, &kept_rules) })
            .transpose()
    }

    /// Copies of some of `opened`'s files, each with the same rows in the same order, made in parallel.
    pub fn copy(
        self,
        opened: &Opened,
        files: &[usize],
        change: &(dyn Fn(&RecordBatch) -> Result<RecordBatch> + Sync),
    ) -> Result<NewFiles> {
        let copy = |&file: &usize| {
            let written = Copy::new(&opened.dataset, &no_progress()).with_parts(
                &[file],
                opened.dataset.schema(),
                &|batch, _| change(batch),
                |parts| self.write(parts),
            )?;
            Ok(self.publish(written, 0)?.map(Ok))
        };
        let copies = std::thread::scope(|scope| {
            in_order(scope, files.iter(), Pace::default(), copy).collect::<std::result::Result<_, _>>()
        })?;
        Ok(self.finish(copies))
    }

    /// The same data, with other rules for its rows.
    pub fn with_rules(&self, file: &StoredFile, rules: &[RowRules]) -> Result<StoredFile> {
        let Some((content, entry)) =
            Overrides::of_rows(file, rules).seal(StoredFile::new_name(self.table, "rows")?, self.state)?
        else {
            return Ok(StoredFile { overrides: None, ..file.clone() });
        };
        let mut pending = PendingFile::create(&self.claim(&entry.path))?;
        pending.write_all(&content)?;
        pending.publish(false)?;
        Ok(StoredFile { overrides: Some(entry), ..file.clone() })
    }

    /// `files` are those of the result. Any others that it wrote are deleted now.
    pub fn finish(self, files: Vec<StoredFile>) -> NewFiles {
        let (mut unused, folder) = (std::mem::take(&mut *lock(&self.made)), self.tables.home.tables());
        let used: std::collections::HashSet<PathBuf> =
            files.iter().flat_map(StoredFile::paths).map(|path| folder.join(path)).collect();
        NewFiles { paths: unused.paths.extract_if(.., |path| used.contains(path)).collect(), files }
    }

    fn write<'p>(&self, parts: impl Iterator<Item = Part<'p>> + Send) -> Result<(String, Written)> {
        let ((format, _), parts) = (self.tables.formats.output_for("parquet")?, Mutex::new(parts));
        let checked = |part: Part<'p>| {
            Box::new(|| part()?.into_iter().map(|batch| Ok(self.check_required(batch)?)).collect()) as Part
        };
        let fill = |spec: &WriteSpec, sink: Sink| write_parts(lock(&parts).by_ref().map(checked), &*format, spec, sink);
        let (layout, plan) = (self.table.layout.clone(), self.plan.clone());
        let sealing =
            Sealing { keyring: &self.state.keyring, layout, plan, encrypt: true, partition: Vec::new(), folder: None };
        let (name, spec) = (
            StoredFile::new_name(self.table, "parquet")?,
            WriteSpec {
                key_columns: self.table.cluster_by.iter().chain(&self.table.primary_key).cloned().collect(),
                is_for_scans: true,
                ..WriteSpec::plain(Arc::clone(self.plan.protected_schema()))
            },
        );
        let written = Written::create(&self.tables.home.tables().join(&name), &*format, spec, Some(&sealing), &fill)?;
        Ok((name, written))
    }

    fn publish(&self, (path, written): (String, Written), inserted: i64) -> Result<Option<StoredFile>> {
        if written.rows == 0 {
            return Ok(None);
        }
        self.claim(&path);
        let file = StoredFile {
            path,
            id: written.file_id.clone(),
            rows: written.rows,
            bytes: written.bytes(),
            files_key: self.state.keyring.newest_version(DataKey::WRAPPING_KEY)?,
            erasures: self.state.erasures(),
            inserted,
            overrides: None,
            since: 0,
            order: None,
        };
        written.publish(false).map(|()| Some(file))
    }

    fn claim(&self, name: &str) -> PathBuf {
        let path = self.tables.home.tables().join(name);
        lock(&self.made).paths.push(path.clone());
        path
    }

    fn check_required(&self, batch: RecordBatch) -> Result<RecordBatch> {
        match self
            .table
            .required
            .iter()
            .find(|name| batch.column_by_name(name).is_some_and(|column| column.logical_null_count() > 0))
        {
            Some(name) => refuse!("the column {name:?} of {} takes no NULL", self.table.name),
            None => Ok(batch),
        }
    }
}
