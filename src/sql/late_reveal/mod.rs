//! Reveals as late, and so as little, as a query allows.
//!
//! A reveal is volatile, so the engine's own rules leave it in the projection above its barrier. Once they are done,
//! this rule carries the tokens up the plan in its place, until a node needs the values.

mod expressions;
mod plans;

use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::{Optimizer, OptimizerContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};

use super::functions::is_show;

/// For comparing answers with and without the rule.
pub static IS_OFF: LazyLock<bool> = LazyLock::new(|| std::env::var_os("CLOAKROOM_EAGER_REVEAL").is_some());

#[derive(Debug)]
pub struct LateReveal;

#[async_trait]
impl QueryPlanner for LateReveal {
    async fn create_physical_plan(&self, plan: &LogicalPlan, session: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        let mut plan = plan.clone();
        if !*IS_OFF && reveals(&plan)? {
            plan = match plan {
                LogicalPlan::Explain(ref explain) if !explain.logical_optimization_succeeded => plan,
                LogicalPlan::Explain(_) | LogicalPlan::Analyze(_) => {
                    plan.map_children(|query| rewrite(query).map(datafusion::common::tree_node::Transformed::yes))?.data
                }
                query => rewrite(query)?,
            };
        }
        DefaultPhysicalPlanner::default().create_physical_plan(&plan, session).await
    }
}

fn rewrite(plan: LogicalPlan) -> Result<LogicalPlan> {
    // Tests on tokens can now go down to the barrier, and some columns are no longer needed.
    let tidy = Optimizer::with_rules(vec![Arc::new(PushDownFilter::new()), Arc::new(OptimizeProjections::new())]);
    tidy.optimize(plans::Lifter::default().whole(plan)?, &OptimizerContext::new().with_max_passes(1), |_, _| {})
}

fn reveals(plan: &LogicalPlan) -> Result<bool> {
    let stop_at_reveal =
        |expr: &Expr| Ok(if is_show(expr) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue });
    let search = plan.apply_with_subqueries(|node| node.apply_expressions(|expr| expr.apply(stop_at_reveal)))?;
    Ok(search == TreeNodeRecursion::Stop)
}
