//! The guard's walk over expressions. Whatever is not listed here takes no token.

use std::sync::Arc;

use arrow::datatypes::DataType;
use cloakroom_tokens::MAP_PARTS;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, TableReference, plan_err};
use datafusion::logical_expr::expr::{AggregateFunction, Case, Exists, ScalarFunction, Sort, WindowFunction};
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, SubqueryAlias, WindowFrameBound, WindowFrameUnits,
};

use super::Guard;
use super::compare::Operand;
use super::marks::*;
use super::plans::subquery_of;
use crate::sql::Direction;
use crate::sql::converter::Input;
use crate::sql::functions::{Function, Role};

/// Functions that give one of their first argument's values, or a list of them.
const PICKS: &[&str] = &[
    "first_value",
    "last_value",
    "nth_value",
    "any_value",
    "array_agg",
    "lag",
    "lead",
    "array_element",
    "array_slice",
];
/// Functions that look only at whether there is a value, or at how many there are.
const COUNTS: &[&str] =
    &["count", "approx_distinct", "grouping", "cardinality", "array_length", "empty", "arrow_typeof"];
/// Functions that give one of their arguments.
const CHOICES: &[&str] = &["coalesce", "nvl"];

impl Guard<'_> {
    pub(super) fn expr(&mut self, expr: Expr, scope: &Scope) -> Result<Operand> {
        let unknown = |column: &dyn std::fmt::Display| plan_err!("the origin of the column {column} is not known");
        let (expr, marks) = match expr {
            Expr::Column(ref column) => {
                scope.find(column).map_or_else(|| unknown(column), Ok).map(|marks| (expr.clone(), marks))?
            }
            Expr::OuterReferenceColumn(_, ref column) => {
                let marks = self.outer.iter().rev().find_map(|scope| scope.find(column));
                (expr.clone(), marks.map_or_else(|| unknown(column), Ok)?)
            }
            Expr::Alias(mut alias) => {
                let inner = self.expr(*alias.expr, scope)?;
                alias.expr = Box::new(inner.expr);
                (Expr::Alias(alias), inner.marks)
            }
            Expr::IsNull(_) | Expr::IsNotNull(_) => {
                (expr.map_children(|inner| Ok(Transformed::yes(self.expr(inner, scope)?.expr)))?.data, Marks::new())
            }
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: op @ (Operator::Eq | Operator::NotEq | Operator::IsDistinctFrom | Operator::IsNotDistinctFrom),
                right,
            }) => (self.equality(*left, op, *right, scope)?, Marks::new()),
            Expr::InList(list) => (self.in_list(list, scope)?, Marks::new()),
            Expr::InSubquery(mut test) => {
                (*test.expr, test.subquery) = self.against_subquery(*test.expr, test.subquery, true, scope)?;
                (Expr::InSubquery(test), Marks::new())
            }
            Expr::SetComparison(mut test) => {
                let is_equality = matches!(test.op, Operator::Eq | Operator::NotEq);
                (*test.expr, test.subquery) = self.against_subquery(*test.expr, test.subquery, is_equality, scope)?;
                // Where both sides have one name, as in `x > ALL (SELECT x FROM t)`, the engine compares x with itself.
                let apart =
                    SubqueryAlias::try_new(test.subquery.subquery, TableReference::bare(self.twin_ending.as_str()))?;
                test.subquery = subquery_of(LogicalPlan::SubqueryAlias(apart));
                (Expr::SetComparison(test), Marks::new())
            }
            Expr::Exists(Exists { subquery, negated }) => {
                let (plan, _) = self.nested(scope, |guard| guard.visible(Arc::unwrap_or_clone(subquery.subquery)))?;
                (Expr::Exists(Exists { subquery: subquery_of(plan), negated }), Marks::new())
            }
            Expr::ScalarSubquery(subquery) => {
                let (plan, marks) =
                    self.nested(scope, |guard| guard.visible(Arc::unwrap_or_clone(subquery.subquery)))?;
                (Expr::ScalarSubquery(subquery_of(plan)), marks.into_iter().next().unwrap_or_default())
            }
            Expr::Case(case) => self.case(case, scope)?,
            Expr::ScalarFunction(call) => self.scalar(call, scope)?,
            Expr::AggregateFunction(call) => self.aggregate(call, scope)?,
            Expr::WindowFunction(call) => self.window(*call, scope)?,
            other => {
                let why = match &other {
                    Expr::BinaryExpr(BinaryExpr { op, .. }) => format!("{op} on a token says nothing of its value"),
                    Expr::Cast(_) | Expr::TryCast(_) => "a cast of a token is not a cast of its value".to_owned(),
                    _ => "this test or operation on a token says nothing of its value".to_owned(),
                };
                (other.map_children(|child| self.plain(child, scope, &why).map(Transformed::yes))?.data, Marks::new())
            }
        };
        Ok(Operand { expr, marks })
    }

    /// An expression that must be no token. `why` ends the sentence that says so.
    pub(super) fn plain(&mut self, expr: Expr, scope: &Scope, why: &str) -> Result<Expr> {
        let Operand { expr, marks } = self.expr(expr, scope)?;
        token_in(&marks).map_or(Ok(expr), |mark| Err(misuse(mark, why)))
    }

    fn case(&mut self, mut case: Case, scope: &Scope) -> Result<(Expr, Marks)> {
        let subject = case.expr.take();
        let mut results = Vec::new();
        let mut result = |guard: &mut Self, expr: &mut Expr| {
            let checked = guard.expr(std::mem::take(expr), scope)?;
            results.extend((!is_null_literal(&checked.expr)).then_some(checked.marks));
            *expr = checked.expr;
            Ok::<_, datafusion::common::DataFusionError>(())
        };
        // A protected subject is compared case by case, as `=` would.
        let checked_subject = subject.clone().map(|subject| self.expr(*subject, scope)).transpose()?;
        let mut spelled_out = checked_subject.as_ref().is_some_and(|subject| !subject.marks.is_empty());
        for (when, _) in &case.when_then_expr {
            spelled_out |= subject.is_some() && !self.expr((**when).clone(), scope)?.marks.is_empty();
        }
        for (when, then) in &mut case.when_then_expr {
            **when = match subject.as_deref().filter(|_| spelled_out) {
                Some(subject) => self.equality(subject.clone(), Operator::Eq, std::mem::take(when), scope)?,
                None => self.plain(std::mem::take(when), scope, "they are no condition")?,
            };
            result(self, then)?;
        }
        case.else_expr.as_deref_mut().map(|other| result(self, other)).transpose()?;
        case.expr = checked_subject.filter(|_| !spelled_out).map(|subject| Box::new(subject.expr));
        Ok((Expr::Case(case), merge(results, "CASE")?))
    }

    fn scalar(&mut self, mut call: ScalarFunction, scope: &Scope) -> Result<(Expr, Marks)> {
        let name = call.name().to_owned();
        let marks = match Function::of(&call.func).map_or(Role::Ordinary, |function| function.role.clone()) {
            Role::Show(marks) => marks,
            Role::Lookup => {
                return Err(refusal("lookup() goes only after = or IN, with a protected column before it".into()));
            }
            Role::Token => return self.token(call.args.swap_remove(0), scope).map(|expr| (expr, Marks::new())),
            role @ (Role::Tokenize | Role::Detokenize) => {
                self.conversion(&mut call, matches!(role, Role::Tokenize), scope)?
            }
            Role::Ordinary if name == "get_field" => self.field(&mut call.args, scope)?,
            Role::Ordinary if matches!(name.as_str(), "map_keys" | "map_values") => member(
                &self.arguments("array_element", &mut call.args, scope)?,
                MAP_PARTS[usize::from(name == "map_values")],
            ),
            Role::Ordinary | Role::Late | Role::TokenOf(_) | Role::OneOf(_) => {
                self.arguments(&name, &mut call.args, scope)?
            }
        };
        Ok((Expr::ScalarFunction(call), marks))
    }

    /// Checks a function's arguments in place, and returns the marks of its result.
    fn arguments(&mut self, name: &str, arguments: &mut [Expr], scope: &Scope) -> Result<Marks> {
        let mut sources = Vec::new();
        for (at, argument) in arguments.iter_mut().enumerate() {
            let is_default = at == 2 && matches!(name, "lag" | "lead");
            let is_source = CHOICES.contains(&name) || (PICKS.contains(&name) && (at == 0 || is_default));
            let checked = self.expr(std::mem::take(argument), scope)?;
            match token_in(&checked.marks) {
                _ if is_source => sources.extend((!is_null_literal(&checked.expr)).then_some(checked.marks)),
                Some(_) if name == "approx_distinct" => require_comparable(&checked.marks, name)?,
                Some(mark) if !COUNTS.contains(&name) || (at > 0 && name == "array_length") => {
                    return Err(misuse(mark, &format!("{name}() of a token says nothing of its value")));
                }
                _ => {}
            }
            *argument = checked.expr;
        }
        merge(sources, &format!("{name}()"))
    }

    /// A member of a struct, or the value at a map's key.
    fn field(&mut self, arguments: &mut [Expr], scope: &Scope) -> Result<Marks> {
        let Some((parent, keys)) = arguments.split_first_mut() else { return Ok(Marks::new()) };
        let Operand { expr, mut marks } = self.expr(std::mem::take(parent), scope)?;
        let mut data_type = scope.0.iter().find_map(|(schema, _)| expr.get_type(&**schema).ok());
        *parent = expr;
        for key in keys {
            *key = self.plain(std::mem::take(key), scope, "they name no member")?;
            let name = key.as_literal().and_then(|name| name.try_as_str().flatten());
            (marks, data_type) = match (&data_type, name) {
                (Some(DataType::Struct(members)), Some(name)) => {
                    (member(&marks, name), members.find(name).map(|(_, field)| field.data_type().clone()))
                }
                (Some(DataType::Map(entry, _)), _) if token_in(&member(&marks, MAP_PARTS[0])).is_none() => {
                    let value = if let DataType::Struct(pair) = entry.data_type() { pair.last() } else { None };
                    (member(&marks, MAP_PARTS[1]), value.map(|value| value.data_type().clone()))
                }
                _ => token_in(&marks)
                    .map_or(Ok((Marks::new(), None)), |mark| Err(misuse(mark, "a clear key would not find them")))?,
            };
        }
        Ok(marks)
    }

    fn conversion(&mut self, call: &mut ScalarFunction, makes_tokens: bool, scope: &Scope) -> Result<Marks> {
        let [Expr::Literal(literal, _), input] = &mut call.args[..] else {
            return plan_err!("{} takes an element's name in quotes, and a value", call.func.name());
        };
        let name = literal.try_as_str().flatten().unwrap_or_default().to_owned();
        let direction = if makes_tokens { Direction::Tokenize } else { Direction::Detokenize };
        let mut converter = self.caller.converter(direction, &name)?;
        self.detokenizes |= !makes_tokens;
        let checked = self.expr(std::mem::take(input), scope)?;
        // A column's tokens are of a known version.
        if let Some(mark) = whole(&checked.marks).filter(|_| matches!(converter.input, Input::OfAnyVersion(_))) {
            let versioned = format!("{name}@{}", mark.element.key_version());
            converter = self.caller.converter(direction, &versioned).unwrap_or(converter);
            *literal = versioned.into();
        }
        let element = converter.element;
        let fits = |mark: &Mark| match mark.seen {
            Seen::Clear => makes_tokens,
            Seen::Token | Seen::OpenToken => !makes_tokens && Arc::ptr_eq(&mark.element, &element),
            Seen::Masked | Seen::Blurred => false,
        };
        if !checked.marks.iter().all(fits) {
            let takes = if makes_tokens {
                "clear values, never tokens or masks"
            } else {
                "only the tokens of that element and key version"
            };
            return Err(refusal(format!("{}('{}', …) takes {takes}", call.func.name(), element.name())));
        }
        *input = checked.expr;
        Ok(Vec::from_iter(makes_tokens.then(|| Mark {
            path: Vec::new(),
            element,
            seen: Seen::OpenToken,
            source: None,
            lookup: false,
            has_twin: false,
        })))
    }

    fn aggregate(&mut self, mut call: AggregateFunction, scope: &Scope) -> Result<(Expr, Marks)> {
        let params = &mut call.params;
        self.modifiers(&params.args, params.distinct, &mut params.filter, &mut params.order_by, scope)?;
        let marks = self.arguments(call.func.name(), &mut params.args, scope)?;
        Ok((Expr::AggregateFunction(call), marks))
    }

    fn window(&mut self, mut call: WindowFunction, scope: &Scope) -> Result<(Expr, Marks)> {
        let params = &mut call.params;
        let order = self.modifiers(&params.args, params.distinct, &mut params.filter, &mut params.order_by, scope)?;
        let frame = &params.window_frame;
        let has_distance = |bound: &WindowFrameBound| !bound.is_unbounded() && *bound != WindowFrameBound::CurrentRow;
        if let Some(mark) = token_in(&order).filter(|_| {
            frame.units == WindowFrameUnits::Range
                && (has_distance(&frame.start_bound) || has_distance(&frame.end_bound))
        }) {
            return Err(misuse(mark, "a RANGE over tokens says nothing of their values"));
        }
        for key in &mut params.partition_by {
            let checked = self.expr(std::mem::take(key), scope)?;
            require_comparable(&checked.marks, "PARTITION BY")?;
            *key = checked.expr;
        }
        let marks = self.arguments(call.fun.name(), &mut params.args, scope)?;
        Ok((Expr::from(call), marks))
    }

    /// Checks the DISTINCT, FILTER and ORDER BY of a call, and returns the marks of what it is ordered by.
    fn modifiers(
        &mut self,
        arguments: &[Expr],
        distinct: bool,
        filter: &mut Option<Box<Expr>>,
        order: &mut [Sort],
        scope: &Scope,
    ) -> Result<Marks> {
        for argument in arguments.iter().filter(|_| distinct) {
            require_comparable(&self.expr(argument.clone(), scope)?.marks, "DISTINCT")?;
        }
        if let Some(filter) = filter {
            **filter = self.plain(std::mem::take(filter), scope, "they are no condition")?;
        }
        let mut marks = Marks::new();
        for sort in order {
            let checked = self.expr(std::mem::take(&mut sort.expr), scope)?;
            sort.expr = checked.expr;
            marks.extend(checked.marks);
        }
        Ok(marks)
    }
}
