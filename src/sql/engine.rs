//! A DataFusion session built from an allow-list, for one statement. It can reach no file and no setting.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, plan_err};
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder, SessionStateDefaults as Defaults};
use datafusion::logical_expr::{LogicalPlan, ScalarUDF};
use datafusion::prelude::SessionConfig;

/// A function that a new release of the engine adds stays out until it is listed.
static ALLOWED: LazyLock<HashSet<&str>> =
    LazyLock::new(|| include_str!("allowed_functions.txt").split_whitespace().collect());

pub fn session(own_functions: Vec<Arc<ScalarUDF>>) -> Result<SessionState> {
    // A spill would put clear values on disk.
    let no_spills = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    let runtime = RuntimeEnvBuilder::new().with_disk_manager_builder(no_spills).build_arc()?;
    runtime.deregister_object_store(ObjectStoreUrl::local_filesystem().as_ref())?;
    let mut config = SessionConfig::new().with_information_schema(false);
    config.options_mut().sql_parser.enable_ident_normalization = false;
    let mut scalars = allowed(Defaults::default_scalar_functions(), |function| function.name());
    scalars.extend(own_functions);
    let mut session = SessionStateBuilder::new()
        .with_config(config)
        .with_runtime_env(runtime)
        .with_expr_planners(Defaults::default_expr_planners())
        .with_scalar_functions(scalars)
        .with_higher_order_functions(allowed(Defaults::default_higher_order_functions(), |function| function.name()))
        .with_aggregate_functions(allowed(Defaults::default_aggregate_functions(), |function| function.name()))
        .with_window_functions(allowed(Defaults::default_window_functions(), |function| function.name()))
        .with_table_function_list(allowed(Defaults::default_table_functions(), |function| function.name()))
        .build();
    session.mark_start_execution();
    Ok(session)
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

    #[test]
    fn a_session_has_no_store_for_files_and_cannot_spill() {
        let session = session(Vec::new()).unwrap();
        assert!(session.runtime_env().object_store(ObjectStoreUrl::local_filesystem()).is_err());
        assert!(!session.runtime_env().disk_manager.tmp_files_enabled());
        assert!(session.table_factories().is_empty() && session.get_file_format_factory("csv").is_none());
    }
}
