//! The barrier: a table provider whose scan is a leaf of the plan.
//!
//! A view would be no barrier, since the engine merges and reorders filters, and a user's expression would
//! then run on hidden rows. Here the row filter runs inside the leaf, where no rule can reach. A user's
//! filters come in only to skip splits, and are never run on rows.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use async_trait::async_trait;
use cloakroom_formats::Split;
use cloakroom_tokens::ColumnPlan;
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
use super::reader::Reader;
use super::row_filter::RowFilter;
use super::row_rules::SystemColumn;
use super::{Caller, Part, pruning};
use crate::catalog::Table;
use crate::{Error, Fault};

/// One column that leaves the barrier.
pub struct Output {
    pub field: Field,
    pub supply: Supply,
    pub marks: Marks,
    /// Whether the caller is shown its values, clear or masked.
    pub is_revealed: bool,
    pub is_forbidden: bool,
}

pub enum Supply {
    /// One of the table's columns, as stored. It is NULL on the rows that fail any of `limits`.
    Stored {
        column: usize,
        limits: Vec<RowFilter>,
    },
    /// The days by which a `shift` mask moves each row, where the column tells whose row it is.
    ShiftOffsets {
        column: usize,
        days: NonZeroU32,
    },
    System(SystemColumn),
    /// The row's file and its number there, which no user may see.
    RowId,
}

#[derive(Clone)]
pub struct Barrier {
    policy: Arc<Policy>,
    schema: SchemaRef,
    part: Option<Part>,
}

/// What the barrier lets through.
pub struct Policy {
    pub table: Arc<Table>,
    pub caller: Arc<Caller>,
    pub plan: ColumnPlan,
    /// A row passes all of these,
    pub filters: Vec<RowFilter>,
    /// and each of these holds one of the roles in its `_acl`.
    pub acl_holders: Vec<Arc<Caller>>,
    pub hides_rows: bool,
    pub outputs: Vec<Output>,
}

impl Output {
    pub fn extra(field: Field, supply: Supply) -> Self {
        Self { field, supply, marks: Marks::new(), is_revealed: false, is_forbidden: false }
    }

    /// The table's column that it needs.
    pub fn column(&self) -> Option<usize> {
        if let Supply::Stored { column, .. } | Supply::ShiftOffsets { column, .. } = self.supply {
            Some(column)
        } else {
            None
        }
    }
}

impl Barrier {
    pub fn new(policy: Policy, part: Option<&Part>) -> Self {
        let schema =
            Arc::new(Schema::new(policy.outputs.iter().map(|output| output.field.clone()).collect::<Vec<_>>()));
        Self { policy: Arc::new(policy), schema, part: part.cloned() }
    }

    pub fn outputs(&self) -> &[Output] {
        &self.policy.outputs
    }

    pub fn forbids(&self, projection: Option<&Vec<usize>>) -> bool {
        self.outputs()
            .iter()
            .enumerate()
            .any(|(at, output)| output.is_forbidden && projection.is_none_or(|picked| picked.contains(&at)))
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
        let Policy { table, caller, hides_rows, outputs, .. } = &*self.policy;
        if self.forbids(projection) {
            return Err(Error::Denied(format!("a view needs a column that {} may not select", caller.name)).into());
        }
        let opened = tokio::task::block_in_place(|| caller.services().tables.open(table, &caller.state));
        let opened = opened.map_err(|error| self.policy.explain(error))?;
        let mut splits = pruning::splits_to_read(&opened.dataset, outputs, filters, session);
        self.part.iter().try_for_each(|part| part.keep_own(&mut splits, &opened, table))?;
        let shown_splits = (!hides_rows).then(|| (splits.len(), opened.dataset.splits().count()));
        let picked = projection.cloned().unwrap_or_else(|| (0..outputs.len()).collect());
        self.policy.note_reading(&picked);
        let schema = Arc::new(self.schema.project(&picked)?);
        // Where rows may be hidden, neither the count of rows nor that of splits may show.
        let count = splits.iter().map(|(_, split)| split.rows).sum::<Option<u64>>().filter(|_| !hides_rows);
        let threads = session.config().target_partitions();
        let partitions =
            Partitioning::UnknownPartitioning(if *hides_rows { threads } else { threads.min(splits.len()).max(1) });
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::clone(&schema)),
            partitions,
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        let reader = Arc::new(Reader::new(Arc::clone(&self.policy), opened, picked, schema)?);
        Ok(Arc::new(BarrierExec { reader, splits, count, shown_splits, properties: Arc::new(properties) }))
    }
}

impl Policy {
    fn note_reading(&self, picked: &[usize]) {
        self.caller.request.activity.note(|record| {
            record.tables.insert(self.table.name.clone());
            for output in picked.iter().map(|&at| &self.outputs[at]) {
                let name = match output.supply {
                    Supply::Stored { column, .. } => self.table.layout.schema.field(column).name(),
                    Supply::System(column) => column.name(),
                    Supply::ShiftOffsets { .. } | Supply::RowId => continue,
                };
                let name = format!("{}.{name}", self.table.name);
                record.revealed.extend(output.is_revealed.then(|| name.clone()));
                record.columns.insert(name);
            }
        });
    }

    /// Paths, line numbers and the names of hidden columns are for the operator alone.
    pub fn explain(&self, error: Error) -> Error {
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
