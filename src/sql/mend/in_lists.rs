//! The engine merges two IN lists on one value as sets. That is wrong if the value is NULL, or an item is NULL or no
//! literal: `x NOT IN (1, 5) OR x NOT IN (0, 9)` becomes `true`. So such lists are wrapped where it cannot see them.

use std::sync::{Arc, LazyLock};

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, ScalarUDF};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::sql::functions::{Function, Role};

static APART: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| {
    Function::pure("apart", Role::Ordinary, 1, DataType::Boolean, |list: &[ArrayRef], _| Ok(Arc::clone(&list[0])))
});

/// It runs before each simplification, since other rules bring conditions together.
#[derive(Debug)]
pub struct KeepListsApart;

impl OptimizerRule for KeepListsApart {
    fn name(&self) -> &str {
        "keep_lists_apart"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let names = NamePreserver::new(&plan);
        let named = |expr: Expr| match shared_subjects(&expr)?.is_empty() {
            true => Ok(Transformed::no(expr)),
            false => {
                let name = names.save(&expr);
                Ok(Transformed::yes(name.restore(keep_apart(expr)?)))
            }
        };
        plan.map_expressions(
            |expr| if matches!(expr, Expr::GroupingSet(_)) { expr.map_children(named) } else { named(expr) },
        )
    }
}

pub fn keep_apart(expr: Expr) -> Result<Expr> {
    let shared = shared_subjects(&expr)?;
    let wrap = |expr: Expr| {
        Ok(match subject(&expr) {
            Some(subject) if shared.contains(&subject) => {
                Transformed::new(APART.call(vec![expr]), true, TreeNodeRecursion::Jump)
            }
            _ if is_wrapped(&expr) => Transformed::new(expr, false, TreeNodeRecursion::Jump),
            _ => Transformed::no(expr),
        })
    };
    Ok(expr.transform_down(wrap)?.data)
}

/// The subjects of more than one list.
fn shared_subjects(expr: &Expr) -> Result<Vec<Subject>> {
    let (mut seen, mut shared) = (std::collections::HashSet::new(), Vec::new());
    expr.apply(|expr| {
        let subject = subject(expr);
        let is_done = subject.is_some() || is_wrapped(expr);
        shared.extend(subject.filter(|subject| !seen.insert(subject.clone())));
        Ok(if is_done { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
    })?;
    Ok(shared)
}

/// The names of the columns that a list tests. Casts and arithmetic around them may be simplified away.
type Subject = std::collections::BTreeSet<String>;

/// For an IN list, or a chain of ORs that will become one.
fn subject(expr: &Expr) -> Option<Subject> {
    let columns = |expr: &Expr| expr.column_refs().into_iter().map(|column| column.name.clone()).collect::<Subject>();
    let of_alternative = |expr: &Expr| match expr {
        Expr::BinaryExpr(BinaryExpr { op: Operator::Eq, .. }) => Some(columns(expr)),
        Expr::InList(list) if !list.negated => Some(columns(&list.expr)),
        _ => None,
    };
    match expr {
        Expr::InList(list) => Some(columns(&list.expr)),
        Expr::BinaryExpr(BinaryExpr { op: Operator::Or, .. }) => {
            let mut subjects =
                datafusion::logical_expr::utils::split_binary(expr, Operator::Or).into_iter().map(of_alternative);
            let first = subjects.next()??;
            subjects.all(|other| other.as_ref() == Some(&first)).then_some(first)
        }
        _ => None,
    }
}

fn is_wrapped(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.func == *APART)
}
