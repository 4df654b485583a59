use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use cloakroom_formats::{self as formats, Batches, InputFile, Selection, Split};

/// Batches that are in memory already, as a file with a split for each.
pub struct MemoryRows {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
    splits: Vec<Split>,
}

impl MemoryRows {
    pub fn new(schema: SchemaRef, batches: &[RecordBatch]) -> Self {
        let slices = |batch: &RecordBatch| {
            let (batch, rows) = (batch.clone(), batch.num_rows());
            (0..rows)
                .step_by(formats::BATCH_ROWS)
                .map(move |first| batch.slice(first, formats::BATCH_ROWS.min(rows - first)))
        };
        let batches: Vec<RecordBatch> = batches.iter().flat_map(slices).collect();
        let split =
            |(index, batch): (usize, &RecordBatch)| Split { index, bytes: 0..0, rows: Some(batch.num_rows() as u64) };
        Self { schema, splits: batches.iter().enumerate().map(split).collect(), batches }
    }
}

impl InputFile for MemoryRows {
    fn schema(&self) -> SchemaRef {
        SchemaRef::clone(&self.schema)
    }

    fn splits(&self) -> &[Split] {
        &self.splits
    }

    fn read(&self, split: &Split, selection: &Selection) -> formats::Result<Batches> {
        Ok(Box::new(std::iter::once(Ok(self.batches[split.index].project(&selection.columns)?))))
    }
}
