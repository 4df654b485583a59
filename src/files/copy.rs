//! The one pipeline behind every bulk command: read splits in parallel, cut their rows into parts, and change
//! and encode the parts in parallel, all in order and in bounded memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::Schema;
use cloakroom_formats::{self as formats, OutputFormat, Part, Selection, Sink, Split, WriteSpec, in_order, write_file};
use cloakroom_tokens::{ColumnPlan, is_text};

use super::Dataset;
use crate::{Error, Result};

const PART_ROWS: usize = 128 << 10;
const PART_BYTES: usize = 8 << 20;

/// Is told the bytes read so far, and their total.
pub type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

pub type Transform<'a> = &'a (dyn Fn(&RecordBatch, RowPlace) -> Result<RecordBatch> + Sync);

/// Where a batch starts.
#[derive(Clone, Copy)]
pub struct RowPlace {
    pub file: usize,
    pub row: usize,
}

pub fn no_progress() -> Progress {
    Arc::new(|_, _| {})
}

/// Writes one file, and returns its rows.
pub fn write_parts<'a>(
    parts: impl Iterator<Item = Part<'a>> + Send,
    format: &dyn OutputFormat,
    spec: &WriteSpec,
    sink: Sink,
) -> Result<u64> {
    let rows = AtomicU64::new(0);
    let count = |batches: &Vec<RecordBatch>| {
        _ = rows.fetch_add(batches.iter().map(|batch| batch.num_rows() as u64).sum(), Ordering::Relaxed)
    };
    write_file(format, spec, parts.map(|part| Box::new(|| part().inspect(count)) as Part), sink)?;
    Ok(rows.into_inner())
}

pub struct Copy<'a> {
    dataset: &'a Dataset,
    progress: &'a Progress,
    bytes_read: AtomicU64,
    bytes_in_all: u64,
}

/// A batch, and where it came from, for errors.
struct Traced {
    file: usize,
    first_row: usize,
    batch: RecordBatch,
}

impl<'a> Copy<'a> {
    pub fn new(dataset: &'a Dataset, progress: &'a Progress) -> Self {
        let bytes_in_all = dataset.splits().map(|(_, split)| bytes_of(split)).sum();
        Self { dataset, progress, bytes_read: AtomicU64::new(0), bytes_in_all }
    }

    /// Writes the columns of `spec.schema` from some of the files as one file, and returns its rows.
    pub fn write(
        &self,
        files: &[usize],
        transform: Transform,
        format: &dyn OutputFormat,
        spec: &WriteSpec,
        sink: Sink,
    ) -> Result<u64> {
        self.with_parts(files, &spec.schema, transform, |parts| write_parts(parts, format, spec, sink))
    }

    /// Gives `work` the parts of some of the files, in the columns that `wanted` names.
    pub fn with_parts<T>(
        &self,
        files: &[usize],
        wanted: &Schema,
        transform: Transform,
        work: impl for<'p> FnOnce(Box<dyn Iterator<Item = Part<'p>> + Send + 'p>) -> Result<T>,
    ) -> Result<T> {
        let input = self.dataset.schema();
        let kept: std::collections::HashSet<&String> = wanted.fields().iter().map(|field| field.name()).collect();
        let columns: Vec<usize> =
            (0..input.fields().len()).filter(|&at| kept.contains(input.field(at).name())).collect();
        let selection = Selection { schema: Arc::new(input.project(&columns)?), columns };
        let splits = files
            .iter()
            .flat_map(|&file| self.dataset.files[file].file.splits().iter().map(move |split| (file, split)));
        let read = |(file, split): (usize, &'a Split)| {
            let batches = self.dataset.read(file, split, &selection)?.map(move |batch| Ok((file, batch?)));
            Ok(batches.chain(std::iter::from_fn(|| self.advance(split))))
        };
        std::thread::scope(|scope| {
            let mut batches = number_rows(in_order(scope, splits, self.dataset.pace(), read));
            let parts = std::iter::from_fn(move || {
                let part = next_part(&mut batches, |traced| &traced.batch).transpose()?;
                Some(Box::new(move || part?.into_iter().map(|traced| Ok(self.change(traced, transform)?)).collect())
                    as Part)
            });
            work(Box::new(parts))
        })
    }

    fn change(&self, Traced { file, first_row, batch }: Traced, transform: Transform) -> Result<RecordBatch> {
        transform(&batch, RowPlace { file, row: first_row }).map_err(|error| match error {
            Error::Tokens(error) => {
                Error::from(error.renumber(|row| first_row + row)).at(&self.dataset.files[file].name)
            }
            other => other,
        })
    }

    fn advance<T>(&self, split: &Split) -> Option<T> {
        (self.progress)(
            self.bytes_read.fetch_add(bytes_of(split), Ordering::Relaxed) + bytes_of(split),
            self.bytes_in_all,
        );
        None
    }
}

/// With the text behind views, but not the rest of the buffers that they point into.
fn bytes_of_batch(batch: &RecordBatch) -> usize {
    let bytes = |column: &ArrayRef| match column.as_string_view_opt() {
        Some(views) => 4 * views.len() + views.lengths().map(|len| len as usize).sum::<usize>(),
        None => column.to_data().get_slice_memory_size().unwrap_or(0),
    };
    batch.columns().iter().map(bytes).sum()
}

fn bytes_of(split: &Split) -> u64 {
    split.bytes.end.saturating_sub(split.bytes.start)
}

fn number_rows(
    batches: impl Iterator<Item = formats::Result<(usize, RecordBatch)>>,
) -> impl Iterator<Item = formats::Result<Traced>> {
    let (mut current, mut next_row) = (0, 0);
    batches.map(move |batch| {
        let (file, batch) = batch?;
        let first_row = if file == current { next_row } else { 0 };
        (current, next_row) = (file, first_row + batch.num_rows());
        Ok(Traced { file, first_row, batch })
    })
}

/// Enough of the next batches for a row group. `None` at their end.
pub fn next_part<T, E>(
    items: &mut impl Iterator<Item = std::result::Result<T, E>>,
    batch_of: impl Fn(&T) -> &RecordBatch,
) -> std::result::Result<Option<Vec<T>>, E> {
    let (mut part, mut rows, mut bytes) = (Vec::new(), 0, 0);
    while rows < PART_ROWS
        && bytes < PART_BYTES
        && let Some(item) = items.next().transpose()?
    {
        let batch = batch_of(&item);
        (rows, bytes) = (rows + batch.num_rows(), bytes + bytes_of_batch(batch));
        part.extend((batch.num_rows() > 0).then_some(item));
    }
    Ok((!part.is_empty()).then_some(part))
}

/// Tokenizes a batch, unless it is tokens already: a file of tokens that lost its descriptor, or a query's
/// result. Only authenticated tokens can be told from values.
pub fn protect_once(plan: &ColumnPlan, batch: &RecordBatch) -> Result<RecordBatch> {
    for step in plan.steps().iter().filter(|step| step.element.scheme().is_authenticated()) {
        let Some(column) = batch.column_by_name(&step.leaf.path[0]).filter(|column| is_text(column.data_type())) else {
            continue;
        };
        let Some(row) = (0..column.len()).find(|&row| column.is_valid(row)) else { continue };
        let first = column.slice(row, 1);
        if step.element.reveal(&first, first.data_type()).is_ok_and(|value| value.to_data() != first.to_data()) {
            let cause = "this is a token already, and would be tokenized twice".to_owned();
            return Err(cloakroom_tokens::Error::Unfit { row, cause }.in_column(step.leaf.name()).into());
        }
    }
    Ok(plan.protect(batch)?)
}
