//! The one pipeline behind every bulk command: read splits in parallel, cut their rows into parts, and change
//! and encode the parts in parallel, all in order and in bounded memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{Array, RecordBatch};
use cloakroom_formats::{self as formats, OutputFormat, Part, Selection, Sink, Split, WriteSpec, in_order, write_file};
use cloakroom_tokens::{ColumnPlan, is_text};

use super::Progress;
use crate::files::Dataset;
use crate::{Error, Result};

const PART_ROWS: usize = 128 << 10;
const PART_BYTES: usize = 8 << 20;

pub type Transform<'a> = &'a (dyn Fn(&RecordBatch) -> cloakroom_tokens::Result<RecordBatch> + Sync);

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
        let input = self.dataset.schema();
        let kept: std::collections::HashSet<&String> = spec.schema.fields().iter().map(|field| field.name()).collect();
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
        let rows = AtomicU64::new(0);
        std::thread::scope(|scope| {
            let mut batches = number_rows(in_order(scope, splits, self.dataset.pace(), read));
            let parts = std::iter::from_fn(|| {
                let part = next_part(&mut batches).transpose()?;
                rows.fetch_add(
                    part.iter().flatten().map(|traced| traced.batch.num_rows() as u64).sum(),
                    Ordering::Relaxed,
                );
                Some(Box::new(move || part?.into_iter().map(|traced| Ok(self.change(traced, transform)?)).collect())
                    as Part)
            });
            write_file(format, spec, parts, sink)
        })?;
        Ok(rows.into_inner())
    }

    fn change(&self, Traced { file, first_row, batch }: Traced, transform: Transform) -> Result<RecordBatch> {
        transform(&batch)
            .map_err(|error| Error::from(error.renumber(|row| first_row + row)).at(&self.dataset.files[file].name))
    }

    fn advance<T>(&self, split: &Split) -> Option<T> {
        (self.progress)(
            self.bytes_read.fetch_add(bytes_of(split), Ordering::Relaxed) + bytes_of(split),
            self.bytes_in_all,
        );
        None
    }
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

fn next_part(batches: &mut impl Iterator<Item = formats::Result<Traced>>) -> formats::Result<Option<Vec<Traced>>> {
    let (mut part, mut rows, mut bytes) = (Vec::new(), 0, 0);
    while rows < PART_ROWS
        && bytes < PART_BYTES
        && let Some(traced) = batches.next().transpose()?
    {
        rows += traced.batch.num_rows();
        bytes += traced
            .batch
            .columns()
            .iter()
            .map(|column| column.to_data().get_slice_memory_size().unwrap_or(0))
            .sum::<usize>();
        part.extend((traced.batch.num_rows() > 0).then_some(traced));
    }
    Ok((!part.is_empty()).then_some(part))
}

/// Tokenizes a batch, unless it is tokens already: a file of tokens that lost its descriptor, or a query's
/// result. Only authenticated tokens can be told from values.
pub fn protect_once(plan: &ColumnPlan, batch: &RecordBatch) -> cloakroom_tokens::Result<RecordBatch> {
    for step in plan.steps().iter().filter(|step| step.element.scheme().is_authenticated()) {
        let Some(column) = batch.column_by_name(&step.leaf.path[0]).filter(|column| is_text(column.data_type())) else {
            continue;
        };
        let Some(row) = (0..column.len()).find(|&row| column.is_valid(row)) else { continue };
        let first = column.slice(row, 1);
        if step.element.reveal(&first, first.data_type()).is_ok_and(|value| value.to_data() != first.to_data()) {
            let cause = "this is a token already, and would be tokenized twice".to_owned();
            return Err(cloakroom_tokens::Error::Unfit { row, cause }.in_column(step.leaf.name()));
        }
    }
    plan.protect(batch)
}
