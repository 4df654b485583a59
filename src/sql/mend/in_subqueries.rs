//! `x IN (SELECT …)` is NULL where it finds no match but meets a NULL. The engine makes that false, except in a plain
//! `NOT IN` of a WHERE clause. This spells the NULL out wherever it would show.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    BinaryExpr, Expr, Filter, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, lit, when,
};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub struct ThreeValuedIn;

impl OptimizerRule for ThreeValuedIn {
    fn name(&self) -> &str {
        "three_valued_in"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        match plan {
            LogicalPlan::Filter(filter)
                if filter.predicate.exists(|expr| Ok(matches!(expr, Expr::InSubquery(_))))? =>
            {
                let condition = |condition| match condition {
                    Expr::InSubquery(test) if test.subquery.outer_ref_columns.is_empty() => Ok(Expr::InSubquery(test)),
                    other => mend(other, true),
                };
                let conditions = split_conjunction_owned(filter.predicate).into_iter().map(condition);
                let all = conjunction(conditions.collect::<Result<Vec<_>>>()?).unwrap_or(lit(true));
                Ok(Transformed::yes(LogicalPlan::Filter(Filter::try_new(all, filter.input)?)))
            }
            other => Ok(Transformed::no(other)),
        }
    }
}

/// `null_is_false` holds where only a true result counts.
#[recursive::recursive]
fn mend(expr: Expr, null_is_false: bool) -> Result<Expr> {
    let children = |expr: Expr, null_is_false| {
        Ok(expr.map_children(|child| mend(child, null_is_false).map(Transformed::yes))?.data)
    };
    match expr {
        Expr::InSubquery(test) if test.negated || !null_is_false => spell_out(test),
        Expr::BinaryExpr(BinaryExpr { op: Operator::And | Operator::Or, .. }) => children(expr, null_is_false),
        Expr::Case(mut case) if case.expr.is_none() => {
            for (when, then) in &mut case.when_then_expr {
                (**when, **then) = (mend(std::mem::take(when), true)?, mend(std::mem::take(then), false)?);
            }
            case.else_expr = case.else_expr.map(|other| mend(*other, false).map(Box::new)).transpose()?;
            Ok(Expr::Case(case))
        }
        other => children(other, false),
    }
}

fn spell_out(InSubquery { expr, subquery, negated }: InSubquery) -> Result<Expr> {
    let exists =
        |plan: Arc<LogicalPlan>| Expr::Exists(Exists::new(Subquery { subquery: plan, ..subquery.clone() }, false));
    let rows = LogicalPlanBuilder::from(Arc::clone(&subquery.subquery));
    let item = Expr::Column(rows.schema().qualified_field(0).into());
    let meets_null = (*expr)
        .clone()
        .is_null()
        .and(exists(Arc::clone(&subquery.subquery)))
        .or(exists(rows.filter(item.is_null())?.build()?.into()));
    let is_found = Expr::InSubquery(InSubquery::new(expr, subquery.clone(), false));
    when(is_found, lit(!negated)).when(meets_null, lit(ScalarValue::Boolean(None))).otherwise(lit(negated))
}
