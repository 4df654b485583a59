//! The log as a file of rows, so that the barrier and the grants apply to it as to any table.

use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch, RecordBatchOptions, UInt64Array};
use arrow::datatypes::SchemaRef;
use cloakroom_formats::{self as formats, Batches, ColumnStats, InputFile, Selection, Split};
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use super::shown;
use crate::Result;
use crate::catalog::{Catalog, Table};

const SPLIT_RECORDS: u64 = 8192;
/// The column that is a line's number, and is not in the line.
const SEQUENCE: usize = 0;

pub struct AuditRows {
    catalog: Arc<Catalog>,
    runtime: Handle,
    schema: SchemaRef,
    /// Their ranges are of record numbers.
    splits: Vec<Split>,
}

impl AuditRows {
    /// The records so far. It blocks.
    pub fn open(catalog: &Arc<Catalog>, table: &Table) -> Result<Arc<dyn InputFile>> {
        let runtime = Handle::current();
        let end = runtime.block_on(catalog.count_lines())? + 1;
        // With no count of rows, even count(*) reads, and so verifies, every record.
        let split =
            |(index, first): (usize, u64)| Split { index, bytes: first..end.min(first + SPLIT_RECORDS), rows: None };
        let splits = (1..end).step_by(SPLIT_RECORDS as usize).enumerate().map(split).collect();
        let rows = Self { catalog: Arc::clone(catalog), runtime, schema: Arc::clone(&table.layout.schema), splits };
        Ok(Arc::new(rows))
    }
}

impl InputFile for AuditRows {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn splits(&self) -> &[Split] {
        &self.splits
    }

    fn read(&self, split: &Split, selection: &Selection) -> formats::Result<Batches> {
        let numbers = split.bytes.clone();
        let mut lines = Vec::new();
        let mut keep = |_, line: &[u8]| match shown::split(line) {
            Some((rest, _)) => lines.extend([rest, b"}\n"].concat()),
            None => lines.extend(line),
        };
        block_in_place(|| self.runtime.block_on(self.catalog.read_lines(numbers.clone(), &mut keep)))?;
        let schema = Arc::new(self.schema.project(&selection.columns)?);
        let mut decoder = arrow::json::ReaderBuilder::new(Arc::clone(&schema))
            .with_batch_size(SPLIT_RECORDS as usize)
            .build_decoder()?;
        let mut columns = Vec::new();
        if !selection.columns.is_empty() {
            decoder.decode(&lines)?;
            columns.extend(decoder.flush()?.iter().flat_map(|batch| batch.columns().to_vec()));
        }
        if let Some(first) = columns.first_mut().filter(|_| selection.columns[0] == SEQUENCE) {
            *first = Arc::new(Int64Array::from_iter_values(numbers.start as i64..numbers.end as i64));
        }
        let rows = RecordBatchOptions::new().with_row_count(Some((numbers.end - numbers.start) as usize));
        Ok(Box::new(std::iter::once(Ok(RecordBatch::try_new_with_options(schema, columns, &rows)?))))
    }

    fn column_stats(&self, column: usize) -> Option<ColumnStats> {
        let bounds = |bound: fn(&Split) -> u64| {
            Arc::new(Int64Array::from_iter_values(self.splits.iter().map(|split| bound(split) as i64)))
        };
        (column == SEQUENCE).then(|| ColumnStats {
            min: bounds(|split| split.bytes.start),
            max: bounds(|split| split.bytes.end - 1),
            nulls: Arc::new(UInt64Array::from(vec![0; self.splits.len()])),
        })
    }
}
