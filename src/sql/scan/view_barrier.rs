//! A view as a leaf of the plan. It is planned and optimized apart, so that no expression of the caller's can be moved
//! below its filters. Only a plain view takes in filters, and only those that cannot fail.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{self, DataFusionError};
use datafusion::datasource::source_as_provider;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, reset_plan_states};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, execute_stream,
};
use futures::{StreamExt, TryStreamExt};

use super::barrier::Barrier;
use super::sieve;
use crate::caller::Caller;
use crate::catalog::Table;
use crate::error::engine_errors;
use crate::sql::functions::is_show;
use crate::sql::guard::Marks;
use crate::sql::late_reveal;
use crate::sql::lineage::{self, Origins};
use crate::sql::presentation::Presentation;
use crate::sql::query::{Planned, Resolved};
use crate::sql::source::{Way, explain_view};
use crate::sql::text::spelling::Spellings;
use crate::{Error, Result};

pub struct ViewBarrier {
    pub marks: Vec<Marks>,
    pub origins: Vec<Origins>,
    pub lookups: Vec<(String, u64)>,
    pub detokenizes: bool,
    view: Arc<Table>,
    caller: Arc<Caller>,
    way: Way,
    session: SessionState,
    plan: LogicalPlan,
    is_plain: bool,
    /// For each column, its place in `plan`.
    columns: Vec<usize>,
    schema: SchemaRef,
}

impl ViewBarrier {
    pub fn new(view: &Arc<Table>, resolved: &Resolved, spellings: &Spellings) -> Result<Self> {
        Self::plan(view, resolved, spellings).map_err(|error| explain_view(view, &resolved.caller, error))
    }

    pub fn shown_schema(&self) -> Result<Schema> {
        Ok(Arc::unwrap_or_clone(Presentation::new(&self.schema, str::to_owned, self.marks.clone(), false)?.schema))
    }

    fn filtered(&self, filters: &[Expr]) -> common::Result<LogicalPlan> {
        let admitted = filters.iter().filter(|filter| self.is_plain && cannot_fail(filter));
        let Some(all) = conjunction(admitted.cloned()) else { return Ok(self.plan.clone()) };
        let inner = all.transform_up(|expr| {
            let Expr::Column(column) = &expr else { return Ok(Transformed::no(expr)) };
            let at = self.columns[self.schema.index_of(&column.name)?];
            Ok(Transformed::yes(Expr::Column(self.plan.schema().qualified_field(at).into())))
        })?;
        LogicalPlanBuilder::new(self.plan.clone()).filter(inner.data)?.build()
    }

    fn plan(view: &Arc<Table>, resolved: &Resolved, spellings: &Spellings) -> Result<Self> {
        let (Planned { session, guarded }, explain) =
            (resolved.plan()?, |error: DataFusionError| resolved.explain(&error));
        let (plan, origins) = (&guarded.plan, lineage::origins(&guarded.plan));
        let optimized = session.optimize(plan).map_err(explain)?;
        let types = optimized.schema().inner();
        // Without late reveals, even a plain view reveals rows that it then leaves out.
        let is_plain = !*late_reveal::IS_OFF && is_plain(&optimized, true);
        if !is_plain && resolved.tables().iter().any(|table| table.reveals()) {
            resolved.caller.reveals_unseen_rows.store(true, Ordering::Relaxed);
        }
        let restricts = resolved.tables().iter().any(|table| table.forbids_columns());
        let is_forbidden =
            |columns: &[usize]| Ok::<_, Error>(restricts && reads_forbidden(&session, plan, columns).map_err(explain)?);
        if is_forbidden(&[])? {
            return Err(Error::Denied(format!(
                "its rows depend on a column that {} may not select",
                resolved.caller.name
            )));
        }
        // Only the columns that it had when it was made: `*` must not grow with the table.
        let (names, mut columns, mut fields) = (
            types.fields().iter().map(|field| resolved.result_name(field.name())).collect::<Vec<_>>(),
            Vec::new(),
            Vec::new(),
        );
        for own in view.layout.schema.fields() {
            if let Some(at) = crate::names::find(names.iter().map(String::as_str), own.name())?
                && !is_forbidden(&[at])?
            {
                columns.push(at);
                fields.push(types.field(at).clone().with_name(spellings.of(own.name())).with_nullable(true));
            }
        }
        Ok(Self {
            marks: columns.iter().map(|&at| guarded.marks[at].clone()).collect(),
            origins: columns.iter().map(|&at| origins[at]).collect(),
            lookups: guarded.lookups,
            detokenizes: guarded.detokenizes,
            view: Arc::clone(view),
            caller: Arc::clone(&resolved.caller),
            way: resolved.way.clone(),
            session,
            plan: guarded.plan,
            is_plain,
            columns,
            schema: Arc::new(Schema::new(fields)),
        })
    }
}

/// Whether it only picks columns, and rows by simple comparisons before any reveal. Otherwise its errors would
/// tell which of the rows that it leaves out pass a caller's filter.
fn is_plain(plan: &LogicalPlan, may_reveal: bool) -> bool {
    let is_picked = |expr: &Expr| {
        let expr = if let Expr::Alias(alias) = expr { &alias.expr } else { expr };
        is_column(expr) || (may_reveal && is_show(expr))
    };
    match plan {
        LogicalPlan::TableScan(scan) => {
            may_reveal
                || source_as_provider(&scan.source).is_ok_and(|source| source.downcast_ref::<Barrier>().is_some())
        }
        LogicalPlan::SubqueryAlias(alias) => is_plain(&alias.input, may_reveal),
        LogicalPlan::Projection(picks) => picks.expr.iter().all(is_picked) && is_plain(&picks.input, may_reveal),
        LogicalPlan::Filter(filter) => cannot_fail(&filter.predicate) && is_plain(&filter.input, false),
        _ => false,
    }
}

fn is_column(expr: &Expr) -> bool {
    matches!(expr, Expr::Column(_))
}

fn cannot_fail(filter: &Expr) -> bool {
    let tests_tokens = |test: &Expr| sieve::wanted_tokens(test).is_some_and(|(tested, _)| is_column(tested));
    sieve::only_compares(filter, &is_column, &tests_tokens)
}

fn project(plan: &LogicalPlan, columns: &[usize]) -> common::Result<LogicalPlan> {
    let all = plan.schema().columns();
    LogicalPlanBuilder::new(plan.clone()).project(columns.iter().map(|&at| Expr::Column(all[at].clone())))?.build()
}

/// The optimizer leaves in each scan only what these columns need.
fn reads_forbidden(session: &SessionState, plan: &LogicalPlan, columns: &[usize]) -> common::Result<bool> {
    let mut found = false;
    session.optimize(&project(plan, columns)?)?.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            found |= source_as_provider(&scan.source)?
                .downcast_ref::<Barrier>()
                .is_some_and(|barrier| barrier.forbids(scan.projection.as_ref()));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(found)
}

#[async_trait]
impl TableProvider for ViewBarrier {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> common::Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match self.is_plain && cannot_fail(filter) {
            true => TableProviderFilterPushDown::Inexact,
            false => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> common::Result<Arc<dyn ExecutionPlan>> {
        self.way.count_use()?;
        let picked = projection.cloned().unwrap_or_else(|| (0..self.columns.len()).collect());
        let plan = project(&self.filtered(filters)?, &picked.iter().map(|&at| self.columns[at]).collect::<Vec<_>>())?;
        let inner = self
            .session
            .create_physical_plan(&plan)
            .await
            .map_err(|error| explain_view(&self.view, &self.caller, engine_errors::while_running(&error, true)))?;
        let schema = EquivalenceProperties::new(Arc::new(self.schema.project(&picked)?));
        let properties = Arc::new(PlanProperties::new(
            schema,
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        ));
        Ok(Arc::new(ViewExec { name: self.view.name.clone(), inner, properties }))
    }
}

/// It has no children, so no rule, no dynamic filter and no EXPLAIN gets inside.
struct ViewExec {
    name: String,
    inner: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
}

impl ExecutionPlan for ViewExec {
    fn name(&self) -> &str {
        "ViewExec"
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

    /// A recursive query runs it again and again.
    fn reset_state(self: Arc<Self>) -> common::Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self {
            name: self.name.clone(),
            inner: reset_plan_states(Arc::clone(&self.inner))?,
            properties: Arc::clone(&self.properties),
        }))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> common::Result<SendableRecordBatchStream> {
        let schema = self.schema();
        // Its own expressions may fail on a row that it then leaves out, so their messages are withheld.
        let batches = execute_stream(Arc::clone(&self.inner), context)?.map(move |batch| {
            let batch = batch.map_err(|error| engine_errors::while_running(&error, true))?;
            Ok(cloakroom_formats::conform(&batch, &schema).map_err(Error::from)?)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches.try_filter(|batch| std::future::ready(batch.num_rows() > 0)),
        )))
    }
}

impl DisplayAs for ViewExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl fmt::Debug for ViewExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "ViewExec: {}", self.name)
    }
}

impl fmt::Debug for ViewBarrier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "View: {}", self.view.name)
    }
}
