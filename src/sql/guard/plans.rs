//! The guard's walk over the nodes of a plan.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, NullEquality, Result, plan_err};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::*;

use super::Guard;
use super::compare::Operand;
use super::marks::*;
use crate::sql::scan::barrier::Barrier;
use crate::sql::scan::view_barrier::ViewBarrier;

/// A plan, and the marks of each of its columns.
pub type Checked = (LogicalPlan, Vec<Marks>);

impl Guard<'_> {
    /// The plan with the columns that the user wrote, and no twins.
    pub(super) fn visible(&mut self, plan: LogicalPlan) -> Result<Checked> {
        let (plan, marks) = self.plan(plan)?;
        let columns = plan.schema().columns();
        let twins: Vec<Column> = columns
            .iter()
            .zip(&marks)
            .filter(|(_, marks)| has_twin(marks))
            .map(|(column, _)| self.twin_of(column))
            .collect();
        if twins.is_empty() {
            return Ok((plan, marks));
        }
        let kept = columns.into_iter().zip(marks).filter(|(column, _)| !twins.contains(column));
        let (exprs, marks) = kept.map(|(column, marks)| (Expr::Column(column), without_twin(marks))).unzip();
        Ok((LogicalPlan::Projection(Projection::try_new(exprs, Arc::new(plan))?), marks))
    }

    pub(super) fn plan(&mut self, plan: LogicalPlan) -> Result<Checked> {
        match plan {
            LogicalPlan::TableScan(scan) => self.scan(scan),
            LogicalPlan::Projection(projection) => self.projection(projection),
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::Union(union) => self.union(union),
            LogicalPlan::RecursiveQuery(query) => self.recursion(query),
            LogicalPlan::Unnest(unnest) => self.unnest(unnest),
            LogicalPlan::SubqueryAlias(alias) => {
                let (input, marks) = self.plan(Arc::unwrap_or_clone(alias.input))?;
                Ok((LogicalPlan::SubqueryAlias(SubqueryAlias::try_new(Arc::new(input), alias.alias)?), marks))
            }
            LogicalPlan::Subquery(subquery) => {
                let (input, marks) = self.plan(Arc::unwrap_or_clone(subquery.subquery))?;
                Ok((LogicalPlan::Subquery(subquery_of(input)), marks))
            }
            LogicalPlan::Distinct(Distinct::All(input)) => {
                let (input, marks) = self.visible(Arc::unwrap_or_clone(input))?;
                marks.iter().try_for_each(|marks| require_comparable(marks, "DISTINCT or UNION"))?;
                Ok((LogicalPlan::Distinct(Distinct::All(Arc::new(input))), marks))
            }
            LogicalPlan::Filter(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::Limit(_)
            | LogicalPlan::Window(_)
            | LogicalPlan::Aggregate(_)
            | LogicalPlan::Distinct(Distinct::On(_))
            | LogicalPlan::Values(_)
            | LogicalPlan::EmptyRelation(_) => self.simple(plan),
            _ => plan_err!("this kind of query is not supported"),
        }
    }

    fn scan(&mut self, scan: TableScan) -> Result<Checked> {
        let provider = source_as_provider(&scan.source)?;
        let recursive = |table: &CteWorkTable| {
            self.recursive.iter().rfind(|(name, _)| name == table.name()).map(|(_, marks)| marks.clone())
        };
        let all: Option<Vec<Marks>> = match provider.downcast_ref::<Barrier>() {
            Some(barrier) => Some(barrier.outputs().iter().map(|output| output.marks.clone()).collect()),
            None if let Some(view) = provider.downcast_ref::<ViewBarrier>() => {
                self.lookups.extend(view.lookups.clone());
                self.detokenizes |= view.detokenizes;
                Some(view.marks.clone())
            }
            None => provider.downcast_ref().and_then(recursive),
        };
        if !scan.filters.is_empty() || scan.projection.is_some() {
            return plan_err!("this kind of scan is not supported");
        }
        let marks = all.unwrap_or_else(|| vec![Marks::new(); scan.projected_schema.fields().len()]);
        Ok((LogicalPlan::TableScan(scan), marks))
    }

    fn projection(&mut self, projection: Projection) -> Result<Checked> {
        let (input, marks) = self.plan(Arc::unwrap_or_clone(projection.input))?;
        let scope = Scope::of(input.schema(), marks);
        let (mut exprs, mut marks, mut twins) = (Vec::new(), Vec::new(), Vec::new());
        for (expr, column) in projection.expr.into_iter().zip(projection.schema.columns()) {
            let name = NamePreserver::new_for_projection().save(&expr);
            let Operand { expr, marks: mut own } = self.expr(expr, &scope)?;
            let twin = whole(&own).filter(|mark| mark.seen == Seen::Masked).and_then(|mark| self.twin(&expr, mark));
            own.iter_mut().for_each(|mark| mark.has_twin = twin.is_some());
            let named = self.twin_of(&column);
            // Decorrelation adds a column that it does not find bare, and would then have it twice.
            twins.extend(twin.map(|twin| {
                if twin.try_as_col() == Some(&named) { twin } else { twin.alias_qualified(named.relation, named.name) }
            }));
            exprs.push(name.restore(expr));
            marks.push(own);
        }
        marks.resize(exprs.len() + twins.len(), Marks::new());
        exprs.extend(twins);
        Ok((LogicalPlan::Projection(Projection::try_new(exprs, Arc::new(input))?), marks))
    }

    /// A node with at most one input, whose columns are its input's or are named after its expressions.
    fn simple(&mut self, plan: LogicalPlan) -> Result<Checked> {
        let (mut scope, names) = (Scope::default(), NamePreserver::new(&plan));
        let plan = plan.map_children(|input| {
            let (input, marks) = self.plan(input)?;
            scope = Scope::of(input.schema(), marks);
            Ok(Transformed::yes(input))
        })?;
        // How many of the node's first expressions are keys that rows are grouped by.
        let (keys, passes_input) = match &plan.data {
            LogicalPlan::Aggregate(aggregate) => (aggregate.group_expr.len(), false),
            LogicalPlan::Distinct(Distinct::On(distinct)) => (distinct.on_expr.len(), false),
            other => (0, !matches!(other, LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_))),
        };
        let is_values = matches!(plan.data, LogicalPlan::Values(_));
        let (mut made, mut count) = (HashMap::new(), 0);
        let plan = plan.data.map_expressions(|expr| {
            let is_key = count < keys;
            count += 1;
            let mut check = |expr: Expr| {
                let (saved, (relation, name)) = (names.save(&expr), expr.qualified_name());
                let Operand { expr, marks } = self.expr(expr, &scope)?;
                if is_key {
                    require_comparable(&marks, "grouping")?;
                }
                if let Some(mark) = token_in(&marks).filter(|_| is_values) {
                    return Err(misuse(mark, "VALUES cannot take them"));
                }
                made.insert(Column::new(relation, name), without_twin(marks));
                Ok(Transformed::yes(saved.restore(expr)))
            };
            if matches!(expr, Expr::GroupingSet(_)) { expr.map_children(check) } else { check(expr) }
        })?;
        let plan = if scope.0.is_empty() { plan.data } else { plan.data.recompute_schema()? };
        let marks_of = |column: Column| match scope
            .find(&column)
            .filter(|_| passes_input)
            .or_else(|| made.get(&column).cloned())
        {
            Some(marks) => Ok(marks),
            None if scope.0.is_empty() || column.name == Aggregate::INTERNAL_GROUPING_ID => Ok(Marks::new()),
            None => plan_err!("the origin of the column {column} is not known"),
        };
        let marks = plan.schema().columns().into_iter().map(marks_of).collect::<Result<_>>()?;
        Ok((self.hoist_tokens(plan)?, marks))
    }

    /// The engine turns a correlated subquery into a join only where it compares bare columns. So a clear
    /// column's token is computed below the filter.
    fn hoist_tokens(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let LogicalPlan::Filter(filter) = &plan else { return Ok(plan) };
        let columns: Vec<Expr> = filter.input.schema().columns().into_iter().map(Expr::Column).collect();
        let mut hoisted = Vec::new();
        let predicate = filter.predicate.clone().transform_down(|expr| {
            let is_token = matches!(&expr, Expr::ScalarFunction(call) if call.name() == "token");
            if !is_token || expr.contains_outer() {
                return Ok(Transformed::no(expr));
            }
            let name = self.twin_of(&Column::new_unqualified(format!("{} {}", self.outer.len(), hoisted.len())));
            hoisted.push(expr.alias(&name.name));
            Ok(Transformed::yes(Expr::Column(name)))
        })?;
        if hoisted.is_empty() || !filter.predicate.contains_outer() {
            return Ok(plan);
        }
        let below = Projection::try_new([columns.clone(), hoisted].concat(), Arc::clone(&filter.input))?;
        let filter = Filter::try_new(predicate.data, Arc::new(LogicalPlan::Projection(below)))?;
        Ok(LogicalPlan::Projection(Projection::try_new(columns, Arc::new(LogicalPlan::Filter(filter)))?))
    }

    fn join(&mut self, join: Join) -> Result<Checked> {
        let (left, marks) = self.plan(Arc::unwrap_or_clone(join.left))?;
        let left_scope = Scope::of(left.schema(), marks);
        // A lateral join's right side sees the left.
        let is_lateral = matches!(&*join.right, LogicalPlan::Subquery(_))
            || matches!(&*join.right, LogicalPlan::SubqueryAlias(alias) if matches!(&*alias.input, LogicalPlan::Subquery(_)));
        let right = Arc::unwrap_or_clone(join.right);
        let (right, marks) =
            if is_lateral { self.nested(&left_scope, |guard| guard.plan(right))? } else { self.plan(right)? };
        let right_scope = Scope::of(right.schema(), marks);
        let both = Scope([left_scope.0.clone(), right_scope.0.clone()].concat());
        // INTERSECT and EXCEPT are planned as such joins, and they are about the values as shown.
        let is_set_operation = join.null_equality == NullEquality::NullEqualsNull;
        let mut on = Vec::new();
        for (left, right) in join.on {
            let (left, right) = (self.expr(left, &left_scope)?, self.expr(right, &right_scope)?);
            let views_differ =
                whole(&left.marks).zip(whole(&right.marks)).is_some_and(|(a, b)| a.is_of(b) && a.seen != b.seen);
            on.push(if is_set_operation && !views_differ {
                require_comparable(
                    &merge(vec![left.marks, right.marks], "INTERSECT or EXCEPT")?,
                    "INTERSECT or EXCEPT",
                )?;
                (left.expr, right.expr)
            } else {
                self.comparable(left, right, &both)?
            });
        }
        let filter = join.filter.map(|filter| self.plain(filter, &both, "they are no condition")).transpose()?;
        let joined = Join::try_new(
            Arc::new(left),
            Arc::new(right),
            on,
            filter,
            join.join_type,
            JoinConstraint::On,
            join.null_equality,
            join.null_aware,
        )?;
        let sides = match join.join_type {
            JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => left_scope,
            JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => right_scope,
            JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full => both,
        };
        let mut marks: Vec<Marks> = sides.0.into_iter().flat_map(|(_, marks)| marks).collect();
        marks.resize(joined.schema.fields().len(), Marks::new());
        Ok((LogicalPlan::Join(joined), marks))
    }

    fn union(&mut self, union: Union) -> Result<Checked> {
        let inputs = union
            .inputs
            .into_iter()
            .map(|input| self.visible(Arc::unwrap_or_clone(input)))
            .collect::<Result<Vec<_>>>()?;
        let column = |at: usize| {
            let filled = inputs.iter().filter(|(input, _)| !input.schema().field(at).data_type().is_null());
            merge(filled.map(|(_, marks)| marks[at].clone()).collect(), "UNION")
        };
        let marks = (0..union.schema.fields().len()).map(column).collect::<Result<_>>()?;
        let inputs = inputs.into_iter().map(|(input, _)| Arc::new(input)).collect();
        Ok((LogicalPlan::Union(Union::try_new_with_loose_types(inputs)?), marks))
    }

    /// The recursive term is checked again until it keeps all the marks that it was given.
    fn recursion(&mut self, mut query: RecursiveQuery) -> Result<Checked> {
        let (start, mut marks) = self.visible(Arc::unwrap_or_clone(query.static_term))?;
        let summary = |marks: &[Marks]| marks.iter().flatten().map(|mark| (mark.seen, mark.lookup)).collect::<Vec<_>>();
        let step = loop {
            self.recursive.push((query.name.clone(), marks.clone()));
            let step = self.visible(LogicalPlan::clone(&query.recursive_term));
            self.recursive.pop();
            let (step, step_marks) = step?;
            let merged =
                marks.iter().zip(step_marks).map(|(start, step)| merge(vec![start.clone(), step], "a recursive query"));
            let merged = merged.collect::<Result<Vec<_>>>()?;
            if summary(&merged) == summary(&std::mem::replace(&mut marks, merged)) {
                break step;
            }
        };
        marks.iter().filter(|_| query.is_distinct).try_for_each(|marks| require_comparable(marks, "UNION"))?;
        (query.static_term, query.recursive_term) = (Arc::new(start), Arc::new(step));
        Ok((LogicalPlan::RecursiveQuery(query), marks))
    }

    fn unnest(&mut self, mut unnest: Unnest) -> Result<Checked> {
        let (input, marks) = self.visible(Arc::unwrap_or_clone(unnest.input))?;
        let column = |(field, &from): (&arrow::datatypes::FieldRef, &usize)| {
            if !unnest.struct_type_columns.contains(&from) {
                return Ok(marks[from].clone());
            }
            match field.name().strip_prefix(&format!("{}.", input.schema().field(from).name())) {
                Some(name) => Ok(member(&marks[from], name)),
                None => plan_err!("the origin of the column {} is not known", field.name()),
            }
        };
        let marks = unnest.schema.fields().iter().zip(&unnest.dependency_indices).map(column).collect::<Result<_>>()?;
        unnest.input = Arc::new(input);
        Ok((LogicalPlan::Unnest(unnest), marks))
    }

    /// Checks a subquery that can refer to the columns of `scope`.
    pub(super) fn nested<T>(&mut self, scope: &Scope, check: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.outer.push(scope.clone());
        let checked = check(self);
        self.outer.pop();
        checked
    }
}

fn has_twin(marks: &Marks) -> bool {
    marks.iter().any(|mark| mark.has_twin)
}

pub fn subquery_of(plan: LogicalPlan) -> Subquery {
    Subquery { outer_ref_columns: plan.all_out_ref_exprs(), subquery: Arc::new(plan), spans: Default::default() }
}
