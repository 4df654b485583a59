//! The engine takes a column that is constant, or equal to another, before a ROLLUP or CUBE to be so after it, where
//! some rows have NULL there. It then leaves out sorts that are needed. So it is made to forget what it knew.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};

/// It runs before the rules that rely on that knowledge.
#[derive(Debug)]
pub struct ForgetAfterGroupingSets;

#[derive(Debug)]
struct ForgetExec {
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
}

impl PhysicalOptimizerRule for ForgetAfterGroupingSets {
    fn name(&self) -> &str {
        "forget_after_grouping_sets"
    }

    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let forget = |node: Arc<dyn ExecutionPlan>| {
            let has_sets =
                node.downcast_ref::<AggregateExec>().is_some_and(|node| node.group_expr().has_grouping_set());
            Ok(if has_sets { Transformed::yes(ForgetExec::above(node)) } else { Transformed::no(node) })
        };
        Ok(plan.transform_up(forget)?.data)
    }

    fn schema_check(&self) -> bool {
        true
    }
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

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }
}

impl DisplayAs for ForgetExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
