//! The types of placeholders, for clients that ask before they send values.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::statement::{Kind, Query};
use crate::Result;
use crate::caller::Caller;
use crate::sql::Script;
use crate::sql::query::{QueryOptions, Resolved};

/// What each is compared with, cast to or stored in, where that can be told. An error comes again when it is bound.
pub async fn parameter_types(script: &Script, caller: Arc<Caller>) -> Vec<Option<DataType>> {
    let (mut types, mut lists) = (HashMap::new(), Vec::new());
    if let Ok((statement, found)) = script.unbound() {
        let queries = match &statement.kind {
            Kind::Query(query) => vec![query.clone()],
            Kind::Write(write) => {
                types.extend(write.assigned_placeholders(&caller));
                write.queries().cloned().collect()
            }
            _ => Vec::new(),
        };
        let planner = Arc::clone(&caller);
        let infer = async move {
            Ok(queries.iter().flat_map(|query| of_query(query, &planner).unwrap_or_default()).collect::<Vec<_>>())
        };
        types.extend(caller.request.runner.finish(infer).await.unwrap_or_default());
        lists = found;
    }
    types.extend(script.row_counts().into_iter().map(|number| (format!("${number}"), DataType::Int64)));
    let of = |number: usize| {
        types
            .remove(&format!("${number}"))
            .map(|kind| if lists.contains(&number) { DataType::new_list(kind, true) } else { kind })
    };
    (1..=script.parameters()).map(of).collect()
}

fn of_query(query: &Query, caller: &Arc<Caller>) -> Result<Vec<(String, DataType)>> {
    let (plan, mut found) =
        (Resolved::new(query, Arc::clone(caller), &QueryOptions::default())?.unguarded()?.1, Vec::new());
    let mut note = |expr: &Expr| {
        match expr {
            Expr::Placeholder(open) => {
                found.extend(open.field.as_ref().map(|field| (open.id.clone(), field.data_type().clone())))
            }
            Expr::Cast(cast) if let Expr::Placeholder(open) = &*cast.expr => {
                found.push((open.id.clone(), cast.field.data_type().clone()));
                return Ok(TreeNodeRecursion::Jump);
            }
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    };
    let _infallible =
        plan.apply_with_subqueries(|node: &LogicalPlan| node.apply_expressions(|expr| expr.apply(&mut note)));
    found.retain(|(_, kind)| !kind.is_null());
    Ok(found)
}
