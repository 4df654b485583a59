//! What each column of a plan is computed from. The guard's marks follow a protected column only while it is
//! unchanged; this follows it through any expression, so that a write cannot store it unprotected.

use std::ops::BitOr;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchemaRef};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan};

use super::functions::{Function, Role};
use super::guard::{Marks, Seen};
use super::scan::barrier::Barrier;
use super::scan::view_barrier::ViewBarrier;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Origins {
    pub clear: bool,
    pub token: bool,
    pub mask: bool,
}

const TOKEN: Origins = Origins { clear: false, token: true, mask: false };

/// `plan` has been through the guard.
pub fn origins(plan: &LogicalPlan) -> Vec<Origins> {
    Walk::default().plan(plan)
}

#[derive(Default)]
struct Walk {
    /// The inputs of the nodes whose expressions are being walked, innermost last.
    scopes: Vec<(DFSchemaRef, Vec<Origins>)>,
}

impl Walk {
    fn plan(&mut self, plan: &LogicalPlan) -> Vec<Origins> {
        let (width, outer) = (plan.schema().fields().len(), self.scopes.len());
        // An input stays in scope for those after it, as in a lateral join.
        for input in plan.inputs() {
            let origins = self.plan(input);
            self.scopes.push((input.schema().clone(), origins));
        }
        let inputs: Vec<Vec<Origins>> = self.scopes[outer..].iter().map(|(_, origins)| origins.clone()).collect();
        let of_inputs = inputs.iter().flatten().copied().fold(Origins::default(), BitOr::bitor);
        let mut origins = match plan {
            LogicalPlan::TableScan(scan) => match &source_as_provider(&scan.source) {
                Ok(table) if let Some(barrier) = table.downcast_ref::<Barrier>() => {
                    barrier.outputs().iter().map(|output| of_marks(&output.marks)).collect()
                }
                Ok(table) if let Some(view) = table.downcast_ref::<ViewBarrier>() => view.origins.clone(),
                _ => vec![Origins::default(); width],
            },
            LogicalPlan::Subquery(subquery) => self.plan(&subquery.subquery),
            LogicalPlan::Projection(projection) => self.exprs(&projection.expr),
            LogicalPlan::Distinct(Distinct::On(distinct)) => self.exprs(&distinct.select_expr),
            LogicalPlan::Window(window) => [inputs.concat(), self.exprs(&window.window_expr)].concat(),
            LogicalPlan::Aggregate(aggregate) => {
                let keys = aggregate
                    .group_expr
                    .iter()
                    .flat_map(|key| if let Expr::GroupingSet(sets) = key { sets.distinct_expr() } else { vec![key] });
                let (keys, results) = (self.exprs(keys), self.exprs(&aggregate.aggr_expr));
                let of_keys = keys.iter().copied().fold(Origins::default(), BitOr::bitor);
                // With grouping sets, the keys' places are not simply their order.
                if keys.len() + results.len() == width {
                    [keys, results].concat()
                } else {
                    [vec![of_keys; width - results.len()], results].concat()
                }
            }
            LogicalPlan::Union(_) => (0..width)
                .map(|at| inputs.iter().map(|input| input[at]).fold(Origins::default(), BitOr::bitor))
                .collect(),
            LogicalPlan::Values(values) => (0..width)
                .map(|at| {
                    self.exprs(values.values.iter().map(|row| &row[at]))
                        .into_iter()
                        .fold(Origins::default(), BitOr::bitor)
                })
                .collect(),
            LogicalPlan::Unnest(unnest) => unnest.dependency_indices.iter().map(|&from| inputs[0][from]).collect(),
            LogicalPlan::Join(_) => {
                plan.schema().columns().iter().map(|column| self.column(column).unwrap_or(of_inputs)).collect()
            }
            LogicalPlan::Filter(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::Limit(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Distinct(_) => inputs.concat(),
            // In a recursive query, any column can come to hold any other.
            _ => Vec::new(),
        };
        if origins.len() != width {
            origins = vec![of_inputs; width];
        }
        self.scopes.truncate(outer);
        origins
    }

    fn exprs<'a>(&mut self, exprs: impl IntoIterator<Item = &'a Expr>) -> Vec<Origins> {
        exprs.into_iter().map(|expr| self.expr(expr)).collect()
    }

    fn expr(&mut self, expr: &Expr) -> Origins {
        let unknown = Origins { clear: true, token: true, mask: true };
        let is_bare = |expr: &Expr| matches!(expr, Expr::Column(_) | Expr::Literal(..));
        let mut origins = match expr {
            Expr::Column(column) | Expr::OuterReferenceColumn(_, column) => {
                return self.column(column).unwrap_or(unknown);
            }
            // Whoever sees only tokens can tell these as well.
            Expr::IsNull(inner) | Expr::IsNotNull(inner) if is_bare(inner) => return Origins::default(),
            Expr::AggregateFunction(call) if call.func.name() == "count" => return Origins::default(),
            Expr::ScalarFunction(call) => match Function::of(&call.func).map(|function| &function.role) {
                Some(Role::Show(marks)) => return of_marks(marks),
                Some(Role::Tokenize) => return TOKEN,
                Some(Role::Detokenize) => return Origins { clear: true, ..Origins::default() },
                Some(_) if call.name() == "token" => return TOKEN,
                _ => Origins::default(),
            },
            Expr::ScalarSubquery(subquery) => {
                self.plan(&subquery.subquery).into_iter().fold(Origins::default(), BitOr::bitor)
            }
            _ => Origins::default(),
        };
        let _infallible = expr.apply_children(|child| {
            origins = origins | self.expr(child);
            Ok(TreeNodeRecursion::Continue)
        });
        // The outcome of a test on tokens is no token.
        let is_test = matches!(expr, Expr::InList(_) | Expr::InSubquery(_))
            || matches!(expr, Expr::BinaryExpr(test) if test.op.supports_propagation() && !test.op.is_numerical_operators())
            || matches!(expr, Expr::ScalarFunction(call) if call.name() == "looked_up");
        Origins { token: origins.token && !is_test, ..origins }
    }

    /// Of every column in scope with that name, since an outer one cannot be told from an inner one by name alone.
    fn column(&self, column: &Column) -> Option<Origins> {
        self.scopes
            .iter()
            .filter_map(|(schema, origins)| schema.maybe_index_of_column(column).map(|at| origins[at]))
            .reduce(BitOr::bitor)
    }
}

fn of_marks(marks: &Marks) -> Origins {
    let any = |kinds: &[Seen]| marks.iter().any(|mark| kinds.contains(&mark.seen));
    Origins {
        clear: any(&[Seen::Clear]),
        token: any(&[Seen::Token, Seen::OpenToken]),
        mask: any(&[Seen::Masked, Seen::Blurred]),
    }
}

impl BitOr for Origins {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self { clear: self.clear || other.clear, token: self.token || other.token, mask: self.mask || other.mask }
    }
}
