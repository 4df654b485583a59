//! A view as a leaf of the plan. It is planned and optimized apart, so that no expression of the caller's can be moved
//! below its filters.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{self, DataFusionError};
use datafusion::datasource::source_as_provider;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, reset_plan_states};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, execute_stream,
};
use futures::{StreamExt, TryStreamExt};

use super::barrier::Barrier;
use crate::caller::Caller;
use crate::catalog::Table;
use crate::error::engine_errors;
use crate::sql::guard::Marks;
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

    fn plan(view: &Arc<Table>, resolved: &Resolved, spellings: &Spellings) -> Result<Self> {
        let (Planned { session, guarded }, explain) =
            (resolved.plan()?, |error: DataFusionError| resolved.explain(&error));
        let (plan, origins) = (&guarded.plan, lineage::origins(&guarded.plan));
        let types = Arc::clone(session.optimize(plan).map_err(explain)?.schema().inner());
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
            columns,
            schema: Arc::new(Schema::new(fields)),
        })
    }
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

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> common::Result<Arc<dyn ExecutionPlan>> {
        self.way.count_use()?;
        let picked = projection.cloned().unwrap_or_else(|| (0..self.columns.len()).collect());
        let plan = project(&self.plan, &picked.iter().map(|&at| self.columns[at]).collect::<Vec<_>>())?;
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
