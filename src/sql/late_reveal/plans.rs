//! The rule's walk over the nodes of a plan.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchemaRef, Result};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Aggregate, Expr, Filter, Join, LogicalPlan, Projection, ScalarUDF};

use super::expressions::{Deferred, Scope};
use crate::sql::functions;

#[derive(Default)]
pub struct Lifter {
    names_made: usize,
}

/// A plan with the columns of `original`, in their order. One that has a function in `shows` holds what the function
/// takes, under a new name, so that nothing can mistake it for the value. The others are unchanged.
struct Lifted {
    plan: LogicalPlan,
    original: DFSchemaRef,
    shows: Vec<Option<Arc<ScalarUDF>>>,
}

impl Lifter {
    /// With the same columns.
    pub fn whole(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        Ok(self.lift(plan)?.reveal(|_| true)?.plan)
    }

    #[recursive::recursive]
    fn lift(&mut self, plan: LogicalPlan) -> Result<Lifted> {
        let original = Arc::clone(plan.schema());
        let plan = plan.map_subqueries(|subquery| self.whole(subquery).map(Transformed::yes))?.data;
        let (plan, shows) = match plan {
            LogicalPlan::Projection(projection) => self.projection(projection)?,
            LogicalPlan::Filter(filter) => self.filter(filter)?,
            LogicalPlan::Join(join) => self.join(join)?,
            LogicalPlan::Aggregate(aggregate)
                if !aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) =>
            {
                self.aggregate(aggregate)?
            }
            // After a sort of everything, one thread would reveal it all.
            LogicalPlan::Sort(ref sort) if sort.fetch.is_some() => self.passing(plan)?,
            LogicalPlan::Limit(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Window(_) => self.passing(plan)?,
            other => (other.map_children(|input| self.whole(input).map(Transformed::yes))?.data, Vec::new()),
        };
        let shows = shows.into_iter().chain(std::iter::repeat(None)).take(original.fields().len()).collect();
        Ok(Lifted { plan, original, shows })
    }

    /// A node whose first columns are its input's, and whose expressions take values.
    fn passing(&mut self, plan: LogicalPlan) -> Result<Node> {
        let (used, mut shows) = (columns_of(&plan.expressions()), Vec::new());
        let plan = plan.map_children(|input| {
            let input = self.lift(input)?.reveal(|column| used.contains(column))?;
            shows = input.shows;
            Ok(Transformed::yes(input.plan))
        })?;
        Ok((plan.data.recompute_schema()?, shows))
    }

    fn projection(&mut self, Projection { expr, input, .. }: Projection) -> Result<Node> {
        let input = self.lift(Arc::unwrap_or_clone(input))?;
        let ([input], columns) = settle([input], |scope| self.columns(scope, &expr, |expr| scope.deferred(expr)))?;
        let (exprs, shows) = columns;
        Ok((LogicalPlan::Projection(Projection::try_new(exprs, Arc::new(input.plan))?), shows))
    }

    fn aggregate(&mut self, Aggregate { group_expr, aggr_expr, input, .. }: Aggregate) -> Result<Node> {
        let (input, keys) = (self.lift(Arc::unwrap_or_clone(input))?, group_expr.len());
        let all = [group_expr, aggr_expr].concat();
        let ([input], (mut exprs, shows)) = settle([input], |scope| self.columns(scope, &all, |expr| scope.key(expr)))?;
        let results = exprs.split_off(keys);
        Ok((LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(input.plan), exprs, results)?), shows))
    }

    /// The conditions that need no value go first, so that only the rows that pass them are revealed.
    fn filter(&mut self, Filter { predicate, input, .. }: Filter) -> Result<Node> {
        let filtered = |input: Lifted, conditions: Vec<Expr>| match conjunction(conditions) {
            Some(all) => Filter::try_new(all, Arc::new(input.plan))
                .map(|filter| Lifted { plan: LogicalPlan::Filter(filter), ..input }),
            None => Ok(input),
        };
        let input = self.lift(Arc::unwrap_or_clone(input))?;
        let (scope, mut early, mut late) = (scope_of([&input]), Vec::new(), Vec::new());
        for condition in split_conjunction_owned(predicate) {
            let on_tokens = scope.on_tokens(condition.clone())?;
            match on_tokens.column_refs().iter().any(|column| scope.0.contains_key(column)) {
                true => late.push(condition),
                false => early.push(on_tokens),
            }
        }
        let rewrite = |scope: &Scope| {
            Ok((late.iter().map(|condition| scope.on_tokens(condition.clone())).collect::<Result<_>>()?, ()))
        };
        let ([input], (late, ())) = settle([filtered(input, early)?], rewrite)?;
        filtered(input, Vec::from_iter(conjunction(late).map(functions::late)))
            .map(|output| (output.plan, output.shows))
    }

    fn join(&mut self, join: Join) -> Result<Node> {
        let sides = [self.lift(Arc::unwrap_or_clone(join.left))?, self.lift(Arc::unwrap_or_clone(join.right))?];
        let rewrite = |scope: &Scope| {
            let keys = join
                .on
                .iter()
                .map(|(left, right)| scope.pair(left, right).unwrap_or_else(|| (left.clone(), right.clone())));
            let all = keys.flat_map(<[Expr; 2]>::from).chain(join.filter.clone());
            Ok((all.map(|expr| scope.on_tokens(expr)).collect::<Result<Vec<_>>>()?, ()))
        };
        let ([left, right], (mut keys, ())) = settle(sides, rewrite)?;
        let filter = keys.split_off(2 * join.on.len()).pop();
        let deferred = scope_of([&left, &right]);
        let shows =
            join.schema.columns().iter().map(|column| Some(Arc::clone(&deferred.0.get(column)?.show))).collect();
        let joined = Join::try_new(
            Arc::new(left.plan),
            Arc::new(right.plan),
            keys.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect(),
            filter,
            join.join_type,
            join.join_constraint,
            join.null_equality,
            join.null_aware,
        )?;
        Ok((LogicalPlan::Join(joined), shows))
    }

    /// For expressions that each make a column. Those that `defer` accepts stay deferred.
    fn columns(
        &mut self,
        scope: &Scope,
        exprs: &[Expr],
        defer: impl Fn(&Expr) -> Option<Deferred>,
    ) -> Result<(Vec<Expr>, Shows)> {
        let column = |expr: &Expr| match defer(expr) {
            Some(Deferred { show, stored }) => {
                self.names_made += 1;
                let name = expr.qualified_name().1;
                Ok((stored.alias(format!("{name}\u{1}stored {}", self.names_made)), Some(show)))
            }
            None => Ok((NamePreserver::new_for_projection().save(expr).restore(scope.on_tokens(expr.clone())?), None)),
        };
        exprs.iter().map(column).collect()
    }
}

type Shows = Vec<Option<Arc<ScalarUDF>>>;
type Rewritten<T> = (Vec<Expr>, T);
type Node = (LogicalPlan, Shows);

/// Rewrites a node's expressions, and reveals in its inputs what they still need. That can spoil a use of the same
/// column's token, so it goes on until nothing more is needed.
fn settle<const N: usize, T>(
    mut inputs: [Lifted; N],
    mut rewrite: impl FnMut(&Scope) -> Result<Rewritten<T>>,
) -> Result<([Lifted; N], Rewritten<T>)> {
    loop {
        let scope = scope_of(&inputs);
        let rewritten = rewrite(&scope)?;
        let used = columns_of(&rewritten.0);
        if !used.iter().any(|column| scope.0.contains_key(column)) {
            return Ok((inputs, rewritten));
        }
        for input in &mut inputs {
            let taken = Lifted {
                plan: std::mem::take(&mut input.plan),
                original: Arc::clone(&input.original),
                shows: std::mem::take(&mut input.shows),
            };
            *input = taken.reveal(|column| used.contains(column))?;
        }
    }
}

fn scope_of<'a>(inputs: impl IntoIterator<Item = &'a Lifted>) -> Scope {
    let deferred = |(original, stored, show): (Column, Column, Option<Arc<ScalarUDF>>)| {
        Some((original, Deferred { show: show?, stored: Expr::Column(stored) }))
    };
    Scope(inputs.into_iter().flat_map(Lifted::columns).filter_map(deferred).collect())
}

fn columns_of(exprs: &[Expr]) -> HashSet<Column> {
    exprs.iter().flat_map(Expr::column_refs).cloned().collect()
}

impl Lifted {
    /// Each column's original name, its name now, and its function.
    fn columns(&self) -> impl Iterator<Item = (Column, Column, Option<Arc<ScalarUDF>>)> + use<> {
        let names = self.original.columns().into_iter().zip(self.plan.schema().columns());
        names.zip(self.shows.clone()).map(|((original, now), show)| (original, now, show))
    }

    fn reveal(self, is_wanted: impl Fn(&Column) -> bool) -> Result<Self> {
        if self.shows.iter().all(Option::is_none)
            || !self.columns().any(|(original, _, show)| show.is_some() && is_wanted(&original))
        {
            return Ok(self);
        }
        let column = |(original, now, show): (Column, Column, Option<Arc<ScalarUDF>>)| match show {
            Some(show) if is_wanted(&original) => {
                (show.call(vec![Expr::Column(now)]).alias_qualified(original.relation, original.name), None)
            }
            show => (Expr::Column(now), show),
        };
        let (exprs, shows) = self.columns().map(column).unzip();
        let plan = LogicalPlan::Projection(Projection::try_new(exprs, Arc::new(self.plan))?);
        Ok(Self { plan, original: self.original, shows })
    }
}
