//! The engine takes a column that is constant, or equal to another, to stay so after a ROLLUP, a CUBE or an outer join
//! has put NULL into it. It then leaves out sorts that are needed. So it is made to forget what it knew.

use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, StatisticsArgs,
};

/// It runs before the rules that rely on that knowledge.
#[derive(Debug)]
pub struct ForgetAfterPadding;

#[derive(Debug)]
struct ForgetExec {
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
}

impl PhysicalOptimizerRule for ForgetAfterPadding {
    fn name(&self) -> &str {
        "forget_after_padding"
    }

    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let forget = |node: Arc<dyn ExecutionPlan>| {
            Ok(if spoils_knowledge(&*node) { Transformed::yes(ForgetExec::above(node)) } else { Transformed::no(node) })
        };
        Ok(plan.transform_up(forget)?.data)
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn spoils_knowledge(node: &dyn ExecutionPlan) -> bool {
    let join_type = (node.downcast_ref::<HashJoinExec>().map(|join| *join.join_type()))
        .or_else(|| node.downcast_ref::<NestedLoopJoinExec>().map(|join| *join.join_type()))
        .or_else(|| node.downcast_ref::<SortMergeJoinExec>().map(SortMergeJoinExec::join_type));
    let padded_sides = match join_type {
        Some(JoinType::Left) => 1..2,
        Some(JoinType::Right) => 0..1,
        Some(JoinType::Full) => 0..2,
        _ => return node.downcast_ref::<AggregateExec>().is_some_and(|node| node.group_expr().has_grouping_set()),
    };
    // Columns that are only equal to each other are padded together, and stay so.
    node.children()[padded_sides].iter().any(|side| {
        let known = &side.properties().eq_properties;
        let mut members = known.eq_group().iter().flat_map(|class| class.iter());
        !known.constants().is_empty() || members.any(|member| member.downcast_ref::<Column>().is_none())
    })
}

impl ForgetExec {
    fn above(input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        let known = input.properties();
        let partitioning = Partitioning::UnknownPartitioning(known.partitioning.partition_count());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(input.schema()),
            partitioning,
            known.emission_type,
            known.boundedness,
        );
        Arc::new(Self { input, properties: Arc::new(properties) })
    }
}

impl ExecutionPlan for ForgetExec {
    fn name(&self) -> &str {
        "ForgetExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn with_new_children(self: Arc<Self>, mut inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::above(inputs.swap_remove(0)))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    /// Exact bounds would make a column constant again.
    fn statistics_from_inputs(&self, inputs: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        Ok(Arc::new(Statistics::clone(&inputs[0]).to_inexact()))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }
}

impl DisplayAs for ForgetExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
