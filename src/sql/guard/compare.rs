//! Equality where a side is protected, and `lookup()`.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::{cast, concat};
use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, Projection, Subquery};

use super::Guard;
use super::marks::*;
use super::plans::subquery_of;
use crate::Error;
use crate::sql::functions::{Function, Role, one_of};

/// An expression that has been checked.
#[derive(Clone)]
pub struct Operand {
    pub expr: Expr,
    pub marks: Marks,
}

impl Guard<'_> {
    pub(super) fn equality(&mut self, left: Expr, op: Operator, right: Expr, scope: &Scope) -> Result<Expr> {
        match (looked_up(&left), looked_up(&right), op) {
            (None, Some(value), Operator::Eq) => return self.lookup(left, &[value], scope),
            (Some(value), None, Operator::Eq) => return self.lookup(right, &[value], scope),
            _ => {}
        }
        let (left, right) = (self.expr(left, scope)?, self.expr(right, scope)?);
        let (left, right) = self.comparable(left, right, scope)?;
        Ok(Expr::BinaryExpr(BinaryExpr::new(Box::new(left), op, Box::new(right))))
    }

    pub(super) fn in_list(&mut self, InList { expr, list, negated }: InList, scope: &Scope) -> Result<Expr> {
        if let Some(values) =
            list.iter().map(looked_up).collect::<Option<Vec<_>>>().filter(|values| !negated && !values.is_empty())
        {
            return self.lookup(*expr, &values, scope);
        }
        let subject = self.expr(*expr, scope)?;
        let mut pairs = Vec::new();
        for item in list {
            let item = self.expr(item, scope)?;
            pairs.push(self.comparable(subject.clone(), item, scope)?);
        }
        let subject = pairs.first().map_or(subject.expr, |(subject, _)| subject.clone());
        if pairs.iter().any(|(other, _)| *other != subject) {
            return Err(refusal("this IN list mixes tokens with other values; write it with OR".into()));
        }
        Ok(subject.in_list(pairs.into_iter().map(|(_, item)| item).collect(), negated))
    }

    /// Both sides of `IN (SELECT …)`, `= ANY` and their like.
    pub(super) fn against_subquery(
        &mut self,
        subject: Expr,
        subquery: Subquery,
        is_equality: bool,
        scope: &Scope,
    ) -> Result<(Expr, Subquery)> {
        let subject = self.expr(subject, scope)?;
        let width = subquery.subquery.schema().fields().len();
        let (plan, marks) = self.nested(scope, |guard| guard.plan(Arc::unwrap_or_clone(subquery.subquery)))?;
        let inner = Scope::of(plan.schema(), marks.clone());
        let mut columns: Vec<Expr> = plan.schema().columns().into_iter().take(width).map(Expr::Column).collect();
        let token = marks.iter().chain([&subject.marks]).find_map(token_in).cloned();
        let subject = match (&mut columns[..], &token) {
            ([column], _) if is_equality => {
                let item = Operand { expr: column.clone(), marks: marks[0].clone() };
                let (subject, item) = self.comparable_across((subject, scope), (item, &inner))?;
                *column = item;
                subject
            }
            (_, Some(mark)) => return Err(misuse(mark, "this comparison of tokens says nothing of their values")),
            (_, None) => subject.expr,
        };
        let is_as_planned = plan.schema().fields().len() == width
            && columns.iter().zip(plan.schema().columns()).all(|(expr, column)| *expr == Expr::Column(column));
        Ok((
            subject,
            subquery_of(if is_as_planned {
                plan
            } else {
                LogicalPlan::Projection(Projection::try_new(columns, Arc::new(plan))?)
            }),
        ))
    }

    /// Two expressions that are equal just when the values behind `left` and `right` are.
    pub(super) fn comparable(&self, left: Operand, right: Operand, scope: &Scope) -> Result<(Expr, Expr)> {
        self.comparable_across((left, scope), (right, scope))
    }

    fn comparable_across(
        &self,
        (left, left_scope): (Operand, &Scope),
        (right, right_scope): (Operand, &Scope),
    ) -> Result<(Expr, Expr)> {
        if is_null_literal(&left.expr) || is_null_literal(&right.expr) {
            return Ok((left.expr, right.expr));
        }
        require_comparable(&[&left.marks[..], &right.marks].concat(), "a comparison")?;
        let joins = |mark: &Mark| mark.element.scheme().is_deterministic();
        match whole(&left.marks).zip(whole(&right.marks)) {
            Some((a, b)) if a.is_of(b) && joins(a) && (a.seen, b.seen) != (Seen::Clear, Seen::Clear) => {
                Ok((self.token_behind(&left.expr, a, left_scope)?, self.token_behind(&right.expr, b, right_scope)?))
            }
            _ => match merge(vec![left.marks.clone(), right.marks.clone()], "") {
                Ok(_) => Ok((left.expr, right.expr)),
                Err(mixed) => Err(token_in(&left.marks)
                    .or(token_in(&right.marks))
                    .map_or(mixed, |mark| misuse(mark, "they equal only values of the same element"))),
            },
        }
    }

    /// `token(column)`.
    pub(super) fn token(&mut self, column: Expr, scope: &Scope) -> Result<Expr> {
        let Operand { expr, marks } = self.expr(column, scope)?;
        match whole(&marks).map(|mark| (mark, mark.seen)) {
            Some((mark, Seen::Clear)) => self.token_behind(&expr, mark, scope),
            _ if marks.iter().any(|mark| matches!(mark.seen, Seen::Masked | Seen::Blurred)) => {
                Err(refusal("token() of a masked column would show more than its mask".into()))
            }
            None if marks.iter().any(|mark| mark.seen == Seen::Clear) => {
                Err(refusal("token() takes one member of this column at a time".into()))
            }
            _ if marks.is_empty() => Err(refusal("token() takes a protected column".into())),
            _ => Ok(expr),
        }
    }

    fn token_behind(&self, expr: &Expr, mark: &Mark, scope: &Scope) -> Result<Expr> {
        match mark.seen {
            Seen::Token | Seen::OpenToken => Ok(expr.clone()),
            Seen::Clear => {
                let element = Arc::clone(&mark.element);
                let token_type = element.token_type(&type_of(expr, scope)?).map_err(Error::from)?;
                let role = Role::TokenOf(Arc::clone(&element));
                let body = move |values: &[ArrayRef], _| Ok(element.protect(&values[0])?);
                Ok(Function::pure("token", role, 1, token_type, body).call(vec![expr.clone()]))
            }
            Seen::Masked | Seen::Blurred => self.twin(expr, mark).ok_or_else(|| {
                refusal(format!(
                    "you see masks of {} here, and equal masks need not be equal values. A join works on \
                    the column itself, before it is grouped, combined or rounded by its mask; to compare the masks, \
                    cast them",
                    mark.element.name()
                ))
            }),
        }
    }

    /// The token beside a masked value, if there still is one.
    pub(super) fn twin(&self, expr: &Expr, mark: &Mark) -> Option<Expr> {
        match expr {
            Expr::Alias(alias) => self.twin(&alias.expr, mark),
            Expr::ScalarFunction(call) if matches!(Function::of(&call.func)?.role, Role::Show(_)) => {
                call.args.first().cloned()
            }
            Expr::Column(column) if mark.has_twin => Some(Expr::Column(self.twin_of(column))),
            Expr::OuterReferenceColumn(_, column) if mark.has_twin => {
                let scope = self.outer.iter().rfind(|scope| scope.find(column).is_some())?;
                Some(Expr::OuterReferenceColumn(scope.field(&self.twin_of(column))?, self.twin_of(column)))
            }
            _ => None,
        }
    }

    fn lookup(&mut self, column: Expr, values: &[Option<ScalarValue>], scope: &Scope) -> Result<Expr> {
        let Operand { expr, marks } = self.expr(column, scope)?;
        let Some(mark) = whole(&marks).filter(|mark| mark.element.scheme().is_deterministic()) else {
            return Err(refusal("lookup() is compared with a protected column, whose scheme is not gcm".into()));
        };
        if !mark.lookup && mark.seen != Seen::Clear {
            return Err(Error::Denied(format!(
                "{} needs LOOKUP on this column of {}",
                self.caller.name,
                mark.element.name()
            ))
            .into());
        }
        let column = self.token_behind(&expr, mark, scope)?;
        let token_type = type_of(&column, scope)?;
        let token = |value: &Option<ScalarValue>| -> Result<ArrayRef> {
            let value = value
                .as_ref()
                .ok_or_else(|| refusal("lookup() takes only a literal or a parameter".into()))?
                .to_array()?;
            let tokens = mark.element.read_typed(&value).and_then(|value| mark.element.protect(&value));
            Ok(cast(&tokens.map_err(|error| Error::from(error).at("lookup"))?, &token_type)?)
        };
        let wanted = values.iter().map(token).collect::<Result<Vec<_>>>()?;
        if mark.seen != Seen::Clear {
            self.lookups.push((mark.element.name().to_owned(), wanted.len() as u64));
        }
        Ok(one_of(concat(&wanted.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)?.call(vec![column]))
    }
}

/// If `expr` is a call of `lookup`, its argument, or `None` inside where that is no literal.
fn looked_up(expr: &Expr) -> Option<Option<ScalarValue>> {
    let Expr::ScalarFunction(call) = expr else { return None };
    matches!(Function::of(&call.func)?.role, Role::Lookup).then(|| match call.args.first()? {
        Expr::Literal(value, _) => Some(value.clone()),
        Expr::Negative(inner) => inner.as_literal()?.arithmetic_negate().ok(),
        // `DATE '1990-01-02'` is planned as a cast.
        Expr::Cast(typed) => typed.expr.as_literal()?.cast_to(typed.field.data_type()).ok(),
        _ => None,
    })
}

fn type_of(expr: &Expr, scope: &Scope) -> Result<DataType> {
    let empty = datafusion::common::DFSchema::empty();
    scope.0.iter().find_map(|(schema, _)| expr.get_type(&**schema).ok()).map_or_else(|| expr.get_type(&empty), Ok)
}
