//! The uses of a revealed value that its token serves as well.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use cloakroom_tokens::{Element, is_text};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, Result, ScalarValue};
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, ScalarUDF};

use crate::sql::functions::{Function, Role, one_of};
use crate::sql::guard::{Mark, Seen};

/// A value that has not been computed yet: `show(stored)`.
#[derive(Clone)]
pub struct Deferred {
    pub show: Arc<ScalarUDF>,
    pub stored: Expr,
}

/// By the name that a node's expressions know it under, each deferred column of its inputs.
#[derive(Default)]
pub struct Scope(pub HashMap<Column, Deferred>);

impl Deferred {
    /// If tokens are equal just when the values are, their element and the values' type.
    pub fn bijection(&self) -> Option<(&Arc<Element>, &DataType)> {
        let Role::Show(marks) = &Function::of(&self.show)?.role else { return None };
        let [Mark { path, element, seen: Seen::Clear, source: Some(source), .. }] = &marks[..] else { return None };
        // Equal floats, such as 0.0 and -0.0, can differ in their spelling.
        let is_exact = is_text(source) || source.is_integer() || source.is_decimal() || source.is_temporal();
        let is_exact = is_exact && !matches!(source, DataType::Interval(_))
            || matches!(source, DataType::FixedSizeBinary(_) | DataType::Binary);
        (path.is_empty() && is_exact && element.scheme().is_deterministic()).then_some((element, source))
    }
}

impl Scope {
    pub fn deferred(&self, expr: &Expr) -> Option<Deferred> {
        match expr {
            Expr::Alias(alias) => self.deferred(&alias.expr),
            Expr::Column(column) => self.0.get(column).cloned(),
            Expr::ScalarFunction(call) if matches!(Function::of(&call.func)?.role, Role::Show(_)) => {
                let [stored @ Expr::Column(_)] = &call.args[..] else { return None };
                Some(Deferred { show: Arc::clone(&call.func), stored: stored.clone() })
            }
            _ => None,
        }
    }

    /// The token that can stand for `expr` wherever only equality counts.
    pub fn key(&self, expr: &Expr) -> Option<Deferred> {
        self.deferred(expr).filter(|deferred| deferred.bijection().is_some())
    }

    /// The tokens of both sides, if they are equal just when the sides are.
    pub fn pair(&self, left: &Expr, right: &Expr) -> Option<(Expr, Expr)> {
        let (left, right) = (self.key(left)?, self.key(right)?);
        let ((a, a_type), (b, b_type)) = (left.bijection()?, right.bijection()?);
        (Arc::ptr_eq(a, b) && a_type == b_type).then(|| (left.stored.clone(), right.stored.clone()))
    }

    /// The same result, from tokens where that can be.
    pub fn on_tokens(&self, expr: Expr) -> Result<Expr> {
        Ok(expr.transform_down(|expr| Ok(self.translate(&expr).map_or(Transformed::no(expr), Transformed::yes)))?.data)
    }

    fn translate(&self, expr: &Expr) -> Option<Expr> {
        use Operator::*;
        match expr {
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: op @ (Eq | NotEq | IsDistinctFrom | IsNotDistinctFrom),
                right,
            }) if let Some((left, right)) = self.pair(left, right) => {
                Some(Expr::BinaryExpr(BinaryExpr::new(left.into(), *op, right.into())))
            }
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Eq | NotEq), right }) => {
                let test = |subject, value: &Expr| self.is_among(subject, std::slice::from_ref(value), *op == NotEq);
                test(left, right).or_else(|| test(right, left))
            }
            Expr::InList(InList { expr, list, negated }) => self.is_among(expr, list, *negated),
            Expr::IsNull(inner) => Some(self.key(inner)?.stored.is_null()),
            Expr::IsNotNull(inner) => Some(self.key(inner)?.stored.is_not_null()),
            Expr::AggregateFunction(call) if call.func.name() == "count" => {
                let mut call = call.clone();
                let [argument] = &mut call.params.args[..] else { return None };
                *argument = self.key(argument)?.stored;
                Some(Expr::AggregateFunction(call))
            }
            Expr::ScalarFunction(call) => {
                let Role::TokenOf(element) = &Function::of(&call.func)?.role else { return None };
                let value = self.key(call.args.first()?)?;
                Arc::ptr_eq(value.bijection()?.0, element).then_some(value.stored)
            }
            _ => None,
        }
    }

    /// A literal that the element refuses is left to the comparison of values.
    fn is_among(&self, subject: &Expr, literals: &[Expr], negated: bool) -> Option<Expr> {
        let subject = match subject {
            Expr::Cast(cast) if is_text(cast.field.data_type()) => {
                self.key(&cast.expr).filter(|inner| inner.bijection().is_some_and(|(_, source)| is_text(source)))?
            }
            other => self.key(other)?,
        };
        let (element, source) = subject.bijection()?;
        let values = ScalarValue::iter_to_array(
            literals.iter().map(|literal| literal.as_literal().cloned()).collect::<Option<Vec<_>>>()?,
        )
        .ok()?;
        if values.data_type() != source && !(is_text(values.data_type()) && is_text(source)) {
            return None;
        }
        let test = one_of(element.protect(&values).ok()?).ok()?.call(vec![subject.stored]);
        Some(if negated { !test } else { test })
    }
}
