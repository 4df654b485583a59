use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Schema, SchemaRef};
use cloakroom_keys::Keyring;
use serde::{Deserialize, Serialize};

use crate::error::without_panic;
use crate::{DataKey, Error, ForeignKeys, Result, Source, Spool, TextOptions, conform};

pub const BATCH_ROWS: usize = 8192;
/// Wide rows come in smaller batches.
const BATCH_BYTES: u64 = 4 << 20;

/// A file format that can be read.
pub trait InputFormat: Send + Sync {
    /// The file name endings of the format, in small letters. The first is the format's name.
    fn extensions(&self) -> &'static [&'static str];

    /// Whether a file with an unknown name and these first bytes is in this format.
    fn recognizes(&self, _start: &[u8]) -> bool {
        false
    }

    fn open(&self, source: Arc<dyn Source>, options: &ReadOptions) -> Result<Arc<dyn InputFile>>;

    /// Opens the files of one data set. A format that infers types does so across all of them.
    fn open_all(&self, sources: &[Arc<dyn Source>], options: &ReadOptions) -> Result<Vec<Arc<dyn InputFile>>> {
        let open = |source: &Arc<dyn Source>| {
            without_panic(|| self.open(Arc::clone(source), options)).map_err(|error| error.in_file(source.name()))
        };
        sources.iter().map(open).collect()
    }
}

/// An open file. It holds the footer, decrypted, so it must not outlive the check that let it be opened.
pub trait InputFile: Send + Sync {
    fn schema(&self) -> SchemaRef;

    /// Together the splits hold each row once, in order. They can be read at the same time.
    fn splits(&self) -> &[Split];

    /// Reads the selected columns. The types may differ from those asked for, if they cast to them; callers
    /// use [`read_split`], which does that.
    fn read(&self, split: &Split, selection: &Selection) -> Result<Batches>;

    /// What the file says about a column in each split, if it says anything.
    fn column_stats(&self, _column: usize) -> Option<ColumnStats> {
        None
    }

    /// Whether the columns' names come from a row that only looked like a header.
    fn guessed_header(&self) -> bool {
        false
    }

    /// The value stored under [`DESCRIPTOR_KEY`](crate::DESCRIPTOR_KEY).
    fn descriptor(&self) -> Option<&str> {
        None
    }

    /// The key, if the format's own encryption covers the whole file under this keyring.
    fn data_key(&self) -> Option<&DataKey> {
        None
    }
}

pub type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// A part of a file: a row group, a stripe, or a run of blocks or lines.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Split {
    /// Its place among the file's splits.
    pub index: usize,
    pub bytes: Range<u64>,
    /// `None` where only reading would tell.
    pub rows: Option<u64>,
}

/// One entry for each split; NULL where unknown. `min` and `max` are bounds, not necessarily values.
pub struct ColumnStats {
    pub min: ArrayRef,
    pub max: ArrayRef,
    pub nulls: ArrayRef,
}

/// Columns by position, in ascending order, and the fields to give them.
#[derive(Clone, Debug)]
pub struct Selection {
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
}

impl Selection {
    pub fn all(schema: SchemaRef) -> Self {
        Self { columns: (0..schema.fields().len()).collect(), schema }
    }
}

#[derive(Clone)]
pub struct ReadOptions {
    pub keyring: Option<Arc<Keyring>>,
    pub foreign_keys: Arc<ForeignKeys>,
    /// The schema that the file was written from, where a descriptor tells it. Nothing is then inferred.
    pub written_from: Option<SchemaRef>,
    /// Infer types from every row, not from a sample.
    pub thorough: bool,
    /// The size to aim for, in formats that can be split anywhere.
    pub split_bytes: u64,
    pub text: TextOptions,
    pub spool: Arc<Spool>,
}

impl Default for ReadOptions {
    fn default() -> Self {
        Self {
            keyring: None,
            foreign_keys: Arc::default(),
            written_from: None,
            thorough: false,
            split_bytes: 4 << 20,
            text: TextOptions::default(),
            spool: Arc::default(),
        }
    }
}

/// Reads a split in exactly the selected fields. A library's panic becomes an error, and so does a split
/// that gives more or fewer rows than the file promised.
pub fn read_split(file: &dyn InputFile, split: &Split, selection: &Selection) -> Result<Batches> {
    let mut batches = match split.rows {
        Some(rows) if selection.columns.is_empty() => {
            let sizes = (0..rows).step_by(BATCH_ROWS).map(move |first| (rows - first).min(BATCH_ROWS as u64));
            Box::new(sizes.map(|rows| batch_of(Arc::new(Schema::empty()), Vec::new(), rows as usize)))
        }
        _ => without_panic(|| file.read(split, selection))?,
    };
    let (schema, promised) = (Arc::clone(&selection.schema), split.rows);
    let (mut rows, mut ended) = (0, false);
    let mut next = move || match batches.next().transpose()? {
        Some(batch) => {
            rows += batch.num_rows() as u64;
            conform(&batch, &schema).map(Some)
        }
        None if promised.is_some_and(|promised| promised != rows) => {
            Err(Error::Unreadable("its count of rows is wrong".into()))
        }
        None => Ok(None),
    };
    Ok(Box::new(std::iter::from_fn(move || {
        let batch = if ended { None } else { without_panic(&mut next).transpose() };
        ended = !matches!(batch, Some(Ok(_)));
        batch
    })))
}

pub(crate) fn batch_of(schema: SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let rows = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(schema, columns, &rows).map_err(Error::unreadable)
}

/// Rows in a batch, for a split of `rows` rows that take `bytes` bytes.
pub(crate) fn batch_rows(rows: u64, bytes: u64) -> usize {
    (BATCH_BYTES.saturating_mul(rows) / bytes.max(1)).clamp(1, BATCH_ROWS as u64) as usize
}
