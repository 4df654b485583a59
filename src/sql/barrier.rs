//! The barrier: a table provider whose scan is a leaf of the plan.
//!
//! A view would be no barrier, since the engine merges and reorders filters, and a user's expression would
//! then run on hidden rows. Here the row filter runs inside the leaf, where no rule can reach. A user's
//! filters come in only to skip splits, and are never run on rows.

use std::collections::BTreeSet;
use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::compute::{filter_record_batch, not, nullif};
use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
use cloakroom_formats::{Selection, Split};
use cloakroom_tokens::{ColumnPlan, shift_offsets};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{self, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use futures::{FutureExt, StreamExt};

use super::guard::Marks;
use super::row_filter::RowFilter;
use super::{Caller, Part, pruning};
use crate::catalog::Table;
use crate::files::Dataset;
use crate::{Error, Fault, Result};

/// One column that leaves the barrier.
pub struct Output {
    pub field: Field,
    /// The table's column that it comes from.
    pub column: usize,
    pub supply: Supply,
    pub marks: Marks,
    /// Whether the caller is shown its values, clear or masked.
    pub is_revealed: bool,
}

pub enum Supply {
    /// The column as stored. It is NULL on the rows that fail any of `limits`.
    Stored { limits: Vec<RowFilter> },
    /// The days by which a `shift` mask moves each row, where the column tells whose row it is.
    ShiftOffsets { days: NonZeroU32 },
}

#[derive(Clone)]
pub struct Barrier {
    policy: Arc<Policy>,
    schema: SchemaRef,
    part: Option<Part>,
}

/// What the barrier lets through.
struct Policy {
    table: Arc<Table>,
    caller: Arc<Caller>,
    plan: ColumnPlan,
    rows: Option<RowFilter>,
    outputs: Vec<Output>,
}

impl Barrier {
    pub fn new(
        table: &Arc<Table>,
        plan: ColumnPlan,
        rows: Option<RowFilter>,
        outputs: Vec<Output>,
        caller: &Arc<Caller>,
        part: Option<&Part>,
    ) -> Self {
        let schema = Arc::new(Schema::new(outputs.iter().map(|output| output.field.clone()).collect::<Vec<_>>()));
        let policy = Policy { table: Arc::clone(table), caller: Arc::clone(caller), plan, rows, outputs };
        Self { policy: Arc::new(policy), schema, part: part.cloned() }
    }

    pub fn outputs(&self) -> &[Output] {
        &self.policy.outputs
    }
}

#[async_trait]
impl TableProvider for Barrier {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> common::Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match pruning::can_prune(filter, self.outputs()) {
            true => TableProviderFilterPushDown::Inexact,
            false => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> common::Result<Arc<dyn ExecutionPlan>> {
        let Policy { table, caller, rows, outputs, .. } = &*self.policy;
        let opened = tokio::task::block_in_place(|| caller.services().tables.open(table, &caller.state));
        let opened = opened.map_err(|error| self.policy.explain(error))?;
        let mut splits = pruning::splits_to_read(&opened.dataset, outputs, filters, session);
        self.part.iter().try_for_each(|part| part.keep_own(&mut splits, &opened, table))?;
        let dataset = opened.dataset;
        let shown_splits = rows.is_none().then(|| (splits.len(), dataset.splits().count()));
        let picked = projection.cloned().unwrap_or_else(|| (0..outputs.len()).collect());
        self.policy.note_reading(&picked);
        let schema = Arc::new(self.schema.project(&picked)?);
        // Under a row filter, neither the count of rows nor that of splits may show.
        let count = splits.iter().map(|(_, split)| split.rows).sum::<Option<u64>>().filter(|_| rows.is_none());
        let threads = session.config().target_partitions();
        let partitions =
            Partitioning::UnknownPartitioning(if rows.is_some() { threads } else { threads.min(splits.len()).max(1) });
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::clone(&schema)),
            partitions,
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        let reader = Arc::new(Reader::new(Arc::clone(&self.policy), dataset, picked, schema)?);
        Ok(Arc::new(BarrierExec { reader, splits, count, shown_splits, properties: Arc::new(properties) }))
    }
}

impl Policy {
    fn note_reading(&self, picked: &[usize]) {
        let outputs =
            picked.iter().map(|&at| &self.outputs[at]).filter(|output| matches!(output.supply, Supply::Stored { .. }));
        self.caller.request.activity.note(|record| {
            record.tables.insert(self.table.name.clone());
            for output in outputs {
                let name = format!("{}.{}", self.table.name, self.table.layout.schema.field(output.column).name());
                record.revealed.extend(output.is_revealed.then(|| name.clone()));
                record.columns.insert(name);
            }
        });
    }

    /// Paths, line numbers and the names of hidden columns are for the operator alone.
    fn explain(&self, error: Error) -> Error {
        self.caller.services().tables.forget(&self.table);
        match error {
            Error::Denied(_) => error,
            _ if self.caller.access.operate().is_some() => error.at(format!("the table {}", self.table.name)),
            _ => Fault::Unavailable.error(format!(
                "the table {} cannot be read: a file is missing or damaged, or does not fit the table. The operator \
                 gets the details from the same query",
                self.table.name
            )),
        }
    }
}

/// Reads splits, and gives the picked outputs of the rows that pass.
struct Reader {
    policy: Arc<Policy>,
    dataset: Arc<Dataset>,
    picked: Vec<usize>,
    selection: Selection,
    schema: SchemaRef,
}

impl Reader {
    fn new(policy: Arc<Policy>, dataset: Arc<Dataset>, picked: Vec<usize>, schema: SchemaRef) -> Result<Self> {
        let outputs = || picked.iter().map(|&at| &policy.outputs[at]);
        let limits =
            outputs().flat_map(|output| if let Supply::Stored { limits } = &output.supply { &limits[..] } else { &[] });
        let filtered: BTreeSet<usize> =
            policy.rows.iter().chain(limits).flat_map(|filter| &filter.columns).copied().collect();
        let columns = Vec::from_iter(
            outputs().map(|output| output.column).chain(filtered.iter().copied()).collect::<BTreeSet<_>>(),
        );
        let mut fields = dataset.schema().project(&columns)?.fields().to_vec();
        // Columns that only pass through are read straight into the type that the engine wants.
        for output in outputs().filter(|output| {
            matches!(output.supply, Supply::Stored { .. })
                && output.marks.is_empty()
                && !filtered.contains(&output.column)
        }) {
            let field = &mut fields[columns.partition_point(|&column| column < output.column)];
            *field = Arc::new(field.as_ref().clone().with_data_type(output.field.data_type().clone()));
        }
        let selection = Selection { columns, schema: Arc::new(Schema::new(fields)) };
        Ok(Self { policy, dataset, picked, selection, schema })
    }

    fn read(self: Arc<Self>, (file, split): (usize, Split)) -> Box<dyn Iterator<Item = Result<RecordBatch>> + Send> {
        match self.dataset.read(file, &split, &self.selection) {
            Ok(batches) => Box::new(batches.map(move |batch| {
                batch.and_then(|batch| self.admit(batch)).map_err(|error| self.policy.explain(error))
            })),
            Err(error) => Box::new(std::iter::once(Err(self.policy.explain(error)))),
        }
    }

    fn admit(&self, mut batch: RecordBatch) -> Result<RecordBatch> {
        if let Some(filter) = &self.policy.rows {
            batch = filter_record_batch(&batch, &filter.passes(&self.clear(&batch, &filter.columns)?)?)?;
        }
        let columns =
            self.picked.iter().map(|&at| self.output(&batch, &self.policy.outputs[at])).collect::<Result<_>>()?;
        let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &rows)?)
    }

    fn output(&self, batch: &RecordBatch, output: &Output) -> Result<ArrayRef> {
        match &output.supply {
            Supply::Stored { limits } => {
                let mut stored = self.project(batch, &[output.column])?;
                if !self.dataset.is_protected && !output.marks.is_empty() {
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
            Supply::ShiftOffsets { days } => {
                let key = self.policy.caller.state.shift_key()?;
                Ok(Arc::new(shift_offsets(key, *days, self.clear(batch, &[output.column])?.column(0))?))
            }
        }
    }

    /// Clear values for the policy's own use. They do not leave the barrier.
    fn clear(&self, batch: &RecordBatch, columns: &[usize]) -> Result<RecordBatch> {
        let stored = self.project(batch, columns)?;
        Ok(if self.dataset.is_protected { self.policy.plan.reveal(&stored)? } else { stored })
    }

    fn project(&self, batch: &RecordBatch, columns: &[usize]) -> Result<RecordBatch> {
        let place = |column: &usize| self.selection.columns.partition_point(|read| read < column);
        Ok(batch.project(&columns.iter().map(place).collect::<Vec<_>>())?)
    }
}

struct BarrierExec {
    reader: Arc<Reader>,
    splits: Vec<(usize, Split)>,
    count: Option<u64>,
    /// How many splits are read, of how many.
    shown_splits: Option<(usize, usize)>,
    properties: Arc<PlanProperties>,
}

impl ExecutionPlan for BarrierExec {
    fn name(&self) -> &str {
        "BarrierExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> common::Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> common::Result<TreeNodeRecursion>,
    ) -> common::Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> common::Result<SendableRecordBatchStream> {
        let own: Vec<_> = self
            .splits
            .iter()
            .skip(partition)
            .step_by(self.properties.partitioning.partition_count())
            .cloned()
            .collect();
        let reader = Arc::clone(&self.reader);
        let batches = own.into_iter().flat_map(move |split| Arc::clone(&reader).read(split));
        // An empty batch would tell of hidden rows, through the counts in EXPLAIN ANALYZE.
        let batches =
            batches.filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0)).map(|batch| Ok(batch?));
        // Reading never waits, so without this a long scan would keep its thread from every other query.
        let batches = futures::stream::iter(batches).then(|batch| tokio::task::yield_now().map(|()| batch));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn partition_statistics(&self, partition: Option<usize>) -> common::Result<Arc<Statistics>> {
        let count = self
            .count
            .filter(|_| partition.is_none())
            .map_or(Precision::Absent, |count| Precision::Exact(count as usize));
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(count)))
    }
}

impl DisplayAs for BarrierExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl fmt::Debug for BarrierExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "BarrierExec: {}", self.reader.policy.table.name)?;
        self.shown_splits.map_or(Ok(()), |(read, all)| write!(f, ", splits={read}/{all}"))
    }
}

impl fmt::Debug for Barrier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Barrier: {}", self.policy.table.name)
    }
}
