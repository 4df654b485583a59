//! Inside the barrier: reads splits, and gives the picked outputs of the rows that pass.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, UInt64Array};
use arrow::compute::{filter_record_batch, not, nullif};
use arrow::datatypes::{Field, Schema, SchemaRef};
use cloakroom_formats::{Selection, Split};
use cloakroom_tokens::shift_offsets;

use super::barrier::{Output, Policy, Supply};
use super::row_filter::RowFilter;
use crate::files::RowPlace;
use crate::tables::{Opened, Visibility};
use crate::{Error, Result};

/// A row's id is its file's place, and below that this many bits for its number in the file.
const ROW_BITS: u32 = 36;

pub fn place_of(row_id: u64) -> RowPlace {
    RowPlace { file: (row_id >> ROW_BITS) as usize, row: (row_id & ((1 << ROW_BITS) - 1)) as usize }
}

pub struct Reader {
    pub policy: Arc<Policy>,
    pub opened: Opened,
    pub schema: SchemaRef,
    picked: Vec<usize>,
    selection: Selection,
}

impl Reader {
    pub fn new(policy: Arc<Policy>, opened: Opened, picked: Vec<usize>) -> Result<Self> {
        let outputs = || picked.iter().map(|&at| &policy.outputs[at]);
        let limits = outputs()
            .flat_map(|output| if let Supply::Stored { limits, .. } = &output.supply { &limits[..] } else { &[] });
        let filtered: BTreeSet<usize> =
            policy.filters.iter().chain(limits).flat_map(|filter| &filter.columns).copied().collect();
        let columns = Vec::from_iter(
            outputs().filter_map(Output::column).chain(filtered.iter().copied()).collect::<BTreeSet<_>>(),
        );
        let mut fields = opened.dataset.schema().project(&columns)?.fields().to_vec();
        // Columns that only pass through are read straight into the type that the engine wants.
        for output in outputs().filter(|output| output.marks.is_empty()) {
            if let Supply::Stored { column, .. } = output.supply
                && !filtered.contains(&column)
            {
                let field = &mut fields[columns.partition_point(|&read| read < column)];
                *field = Arc::new(field.as_ref().clone().with_data_type(output.field.data_type().clone()));
            }
        }
        let selection = Selection { columns, schema: Arc::new(Schema::new(fields)) };
        let schema = Arc::new(Schema::new(outputs().map(|output| output.field.clone()).collect::<Vec<_>>()));
        Ok(Self { policy, opened, picked, selection, schema })
    }

    /// For each column of `schema`.
    pub fn outputs(&self) -> impl Iterator<Item = &Output> {
        self.picked.iter().map(|&at| &self.policy.outputs[at])
    }

    /// A reader of some of its columns.
    pub fn narrowed(&self, columns: &[usize]) -> Result<Self> {
        Self::new(Arc::clone(&self.policy), self.opened.clone(), columns.iter().map(|&at| self.picked[at]).collect())
    }

    pub fn read(self: Arc<Self>, file: usize, split: &Split) -> Box<dyn Iterator<Item = Result<RecordBatch>> + Send> {
        let mut next_row =
            if self.opened.overrides.is_empty() { 0 } else { self.opened.dataset.files[file].first_row(split) };
        match self.opened.dataset.read(file, split, &self.selection) {
            Ok(batches) => Box::new(batches.map(move |batch| {
                let admit = |batch: RecordBatch| {
                    let rows = next_row..next_row + batch.num_rows() as u64;
                    next_row = rows.end;
                    self.admit(batch, file, rows)
                };
                batch.and_then(admit).map_err(|error| self.policy.explain(error))
            })),
            Err(error) => Box::new(std::iter::once(Err(self.policy.explain(error)))),
        }
    }

    fn admit(&self, batch: RecordBatch, file: usize, rows: Range<u64>) -> Result<RecordBatch> {
        let Policy { table, caller, acl_holders, filters, .. } = &*self.policy;
        let mut batch = self.with_extras(batch, file, &rows)?;
        let admits = |acl: &[String]| acl_holders.iter().all(|holder| holder.access.holds_any(acl));
        let visibility = Visibility { now: caller.now.timestamp_micros(), ttl: table.ttl, admits: &admits };
        if let Some(visible) = self
            .opened
            .overrides
            .get(file)
            .filter(|_| !table.primary_key.is_empty())
            .and_then(|overrides| overrides.visible(rows, &visibility))
        {
            batch = filter_record_batch(&batch, &visible)?;
        }
        for filter in filters {
            batch = filter_record_batch(&batch, &filter.passes(&self.clear(&batch, &filter.columns)?)?)?;
        }
        let mut extras = batch.columns()[self.selection.columns.len()..].iter().cloned();
        let columns = self.outputs().map(|output| self.output(&batch, output, &mut extras)).collect::<Result<_>>()?;
        let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &rows)?)
    }

    /// Adds the outputs that go by a row's position, so that they are filtered with it.
    fn with_extras(&self, batch: RecordBatch, file: usize, rows: &Range<u64>) -> Result<RecordBatch> {
        let extra = |output: &Output| -> Option<(Arc<Field>, ArrayRef)> {
            let values = match output.supply {
                Supply::System(column) => column.read(&self.opened.overrides.get(file)?.rows(rows.clone())),
                Supply::RowId => {
                    Arc::new(UInt64Array::from_iter_values(rows.clone().map(|row| (file as u64) << ROW_BITS | row)))
                }
                _ => return None,
            };
            Some((output.field.clone().into(), values))
        };
        let (fields, columns): (Vec<_>, Vec<_>) = self.outputs().filter_map(extra).unzip();
        if fields.is_empty() {
            return Ok(batch);
        }
        Ok(RecordBatch::try_new(
            Arc::new(Schema::new([batch.schema_ref().fields(), &fields[..]].concat())),
            [batch.columns(), &columns].concat(),
        )?)
    }

    fn output(
        &self,
        batch: &RecordBatch,
        output: &Output,
        extras: &mut impl Iterator<Item = ArrayRef>,
    ) -> Result<ArrayRef> {
        match &output.supply {
            Supply::Stored { column, limits } => {
                let mut stored = self.project(batch, &[*column])?;
                if !self.opened.dataset.is_protected && !output.marks.is_empty() {
                    stored = self.policy.plan.protect(&stored)?;
                }
                let limit = |column: ArrayRef, limit: &RowFilter| {
                    Ok::<_, Error>(nullif(&column, &not(&limit.passes(&self.clear(batch, &limit.columns)?)?)?)?)
                };
                Ok(arrow::compute::cast(
                    &limits.iter().try_fold(Arc::clone(stored.column(0)), limit)?,
                    output.field.data_type(),
                )?)
            }
            Supply::ShiftOffsets { column, days } => {
                let key = self.policy.caller.state.shift_key()?;
                Ok(Arc::new(shift_offsets(key, *days, self.clear(batch, &[*column])?.column(0))?))
            }
            Supply::System(_) | Supply::RowId => {
                extras.next().ok_or_else(|| Error::Invalid("only a stored table has system columns".into()))
            }
        }
    }

    /// Clear values for the policy's own use. They do not leave the barrier.
    fn clear(&self, batch: &RecordBatch, columns: &[usize]) -> Result<RecordBatch> {
        let stored = self.project(batch, columns)?;
        Ok(if self.opened.dataset.is_protected { self.policy.plan.reveal(&stored)? } else { stored })
    }

    fn project(&self, batch: &RecordBatch, columns: &[usize]) -> Result<RecordBatch> {
        let place = |column: &usize| self.selection.columns.partition_point(|read| read < column);
        Ok(batch.project(&columns.iter().map(place).collect::<Vec<_>>())?)
    }
}
