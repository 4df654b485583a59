//! A DataFusion session built from an allow-list, for one statement. It can reach no file and no setting.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use chrono::{DateTime, Utc};
use datafusion::common::format::{ExplainAnalyzeCategories, MetricCategory, MetricType};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, plan_err};
use datafusion::execution::{SessionState, SessionStateBuilder, SessionStateDefaults as Defaults};
use datafusion::logical_expr::{LogicalPlan, ScalarUDF};
use datafusion::optimizer::{Optimizer, OptimizerRule};
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::prelude::SessionConfig;

use super::bounds;
use super::late_reveal::LateReveal;
use super::mend::in_lists::KeepListsApart;
use super::mend::in_subqueries::ThreeValuedIn;
use super::mend::padded_rows::ForgetAfterPadding;
use crate::jobs::Runner;

pub const CATALOG: &str = "cloakroom";
pub const SCHEMA: &str = "public";

/// A function that a new release of the engine adds stays out until it is listed.
static ALLOWED: LazyLock<HashSet<&str>> =
    LazyLock::new(|| include_str!("allowed_functions.txt").split_whitespace().collect());

/// `now` is what `now()` gives.
pub fn session(own_functions: Vec<Arc<ScalarUDF>>, runner: &Runner, now: DateTime<Utc>) -> SessionState {
    static SCALARS: LazyLock<Vec<Arc<ScalarUDF>>> = LazyLock::new(|| {
        allowed(Defaults::default_scalar_functions(), |function| function.name())
            .into_iter()
            .map(bounds::bounded)
            .collect()
    });
    let mut config =
        SessionConfig::new().with_information_schema(false).with_default_catalog_and_schema(CATALOG, SCHEMA);
    config.options_mut().sql_parser.enable_ident_normalization = false;
    // A sort sets this aside for each thread, which a small pool does not have.
    let set_aside = &mut config.options_mut().execution.sort_spill_reservation_bytes;
    *set_aside = (runner.limits.memory_bytes as usize / 64).min(10 << 20);
    // One shared table spares a join from dealing out its larger side. One thread builds it, while the others wait.
    let threads = config.target_partitions();
    config.options_mut().optimizer.hash_join_single_partition_threshold = (512 << 20) / (threads * threads).max(4);
    // Sizes in bytes and counts of batches would tell of hidden rows.
    config.options_mut().explain.analyze_level = MetricType::Summary;
    config.options_mut().explain.analyze_categories =
        ExplainAnalyzeCategories::Only(vec![MetricCategory::Rows, MetricCategory::Timing]);
    let mut planners = Defaults::default_expr_planners();
    planners.push(Arc::new(bounds::Concatenation::default()));
    let mut session = SessionStateBuilder::new()
        .with_config(config)
        .with_runtime_env(Arc::clone(&runner.environment))
        .with_expr_planners(planners)
        .with_optimizer_rules(rules())
        .with_physical_optimizer_rules(
            [vec![Arc::new(ForgetAfterPadding) as _], PhysicalOptimizer::new().rules].concat(),
        )
        .with_query_planner(Arc::new(LateReveal))
        .with_scalar_functions([&SCALARS[..], &own_functions].concat())
        .with_higher_order_functions(allowed(Defaults::default_higher_order_functions(), |function| function.name()))
        .with_aggregate_functions(allowed(Defaults::default_aggregate_functions(), |function| function.name()))
        .with_window_functions(allowed(Defaults::default_window_functions(), |function| function.name()))
        .with_table_function_list(allowed(Defaults::default_table_functions(), |function| function.name()))
        .build();
    session.mark_start_execution();
    session.execution_props_mut().query_execution_start_time = Some(now);
    session
}

fn rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    let mut rules = Optimizer::new().rules;
    rules.splice(..0, [Arc::new(ThreeValuedIn) as _, Arc::new(KeepListsApart) as _]);
    rules
}

pub fn is_function(name: &str) -> bool {
    ALLOWED.contains(name)
}

fn allowed<T>(mut functions: Vec<Arc<T>>, name: impl Fn(&T) -> &str) -> Vec<Arc<T>> {
    functions.retain(|function| ALLOWED.contains(name(function)));
    functions
}

/// A query can still plan to something else, as `SELECT … INTO` does.
pub fn check_only_reads(plan: &LogicalPlan) -> Result<()> {
    use LogicalPlan::*;
    let check = |node: &LogicalPlan| match node {
        Projection(_) | Filter(_) | Window(_) | Aggregate(_) | Sort(_) | Join(_) | Union(_) | TableScan(_)
        | EmptyRelation(_) | Subquery(_) | SubqueryAlias(_) | Limit(_) | Values(_) | Distinct(_) | Unnest(_)
        | RecursiveQuery(_) => Ok(TreeNodeRecursion::Continue),
        _ => plan_err!("this is not allowed: a query may only read"),
    };
    plan.apply_with_subqueries(check).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails when an upgrade adds a function, so that someone decides about it.
    #[test]
    fn only_the_functions_that_tell_of_files_or_the_engine_are_left_out() {
        let plain = SessionStateBuilder::new().with_default_features().build();
        let mut all: Vec<&str> = plain.scalar_functions().values().map(|function| function.name()).collect();
        all.extend(plain.higher_order_functions().values().map(|function| function.name()));
        all.extend(plain.aggregate_functions().values().map(|function| function.name()));
        all.extend(plain.window_functions().values().map(|function| function.name()));
        all.extend(plain.table_functions().keys().map(String::as_str));
        let left_out: std::collections::BTreeSet<&str> =
            all.into_iter().filter(|name| !ALLOWED.contains(name)).collect();
        assert_eq!(
            Vec::from_iter(left_out),
            ["arrow_field", "arrow_metadata", "file_row_index", "input_file_name", "version", "with_metadata"]
        );
    }

    #[tokio::test]
    async fn a_session_has_no_store_for_files() {
        let session = session(Vec::new(), &Runner::new(Default::default()).unwrap(), Utc::now());
        let local = datafusion::execution::object_store::ObjectStoreUrl::local_filesystem();
        assert!(session.runtime_env().object_store(local).is_err());
        assert!(session.table_factories().is_empty() && session.get_file_format_factory("csv").is_none());
    }
}
