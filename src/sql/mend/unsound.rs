//! SQL that the engine accepts and then answers wrongly. It is rewritten where that is simple, and else refused.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::*;

use super::literals;
use crate::sql::functions::LIKE_PATTERN;
use crate::sql::text::statement::call;
use crate::{Error, Result};

pub fn mend_or_refuse(tree: &mut impl VisitMut) -> Result<()> {
    VisitMut::visit(tree, &mut Mender).break_value().map_or(Ok(()), |cause| Err(Error::Sql(cause.into())))
}

struct Mender;

type Checked = ControlFlow<&'static str>;

fn refuse_if(wrong: bool, cause: &'static str) -> Checked {
    if wrong { ControlFlow::Break(cause) } else { ControlFlow::Continue(()) }
}

impl VisitorMut for Mender {
    type Break = &'static str;

    fn pre_visit_query(&mut self, query: &mut Query) -> Checked {
        let mut unvisited = vec![&mut *query.body];
        while let Some(body) = unvisited.pop() {
            match body {
                SetExpr::SetOperation { op, set_quantifier, left, right } => {
                    let counts_copies = *op != SetOperator::Union && *set_quantifier == SetQuantifier::All;
                    refuse_if(
                        counts_copies,
                        "INTERSECT ALL and EXCEPT ALL are not supported; leave out ALL, or count the rows",
                    )?;
                    unvisited.extend([&mut **left, &mut **right]);
                }
                SetExpr::Select(select) => {
                    name_repeats(select);
                    mend_using(select, query.order_by.as_ref())?
                }
                _ => {}
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> Checked {
        refuse_if(
            matches!(table, TableFactor::Table { sample: Some(_), .. }),
            "TABLESAMPLE is not supported; use WHERE random() < a fraction",
        )
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> Checked {
        if let Expr::Like { pattern, escape_char, .. } | Expr::ILike { pattern, escape_char, .. } = expr
            && let Some(escape) = escape_char.take()
        {
            let Ok(with_backslashes) = call(LIKE_PATTERN, vec![*pattern.clone(), Expr::value(escape)]) else {
                return ControlFlow::Break("ESCAPE is not supported");
            };
            **pattern = with_backslashes;
        }
        let has_wildcards = matches!(expr, Expr::SimilarTo { pattern, .. } if pattern.to_string().contains(['%', '_']));
        refuse_if(has_wildcards, "SIMILAR TO does not support % and _; use LIKE, or ~ with a regular expression")
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> Checked {
        mend_precedence(expr);
        literals::keep_digits(expr);
        ControlFlow::Continue(())
    }
}

/// The parser reads `a IS DISTINCT FROM b OR c` as `a IS DISTINCT FROM (b OR c)`. This moves such an AND or OR up,
/// and then past any NOT or AND that binds more tightly.
#[recursive::recursive]
fn mend_precedence(expr: &mut Expr) {
    let (takes_and, operand) = match expr {
        Expr::BinaryOp { op: BinaryOperator::Or, .. } => return,
        Expr::BinaryOp { op, right, .. } => (*op == BinaryOperator::And, right),
        Expr::IsDistinctFrom(_, last) | Expr::IsNotDistinctFrom(_, last) | Expr::UnaryOp { expr: last, .. } => {
            (false, last)
        }
        _ => return,
    };
    let Expr::BinaryOp { left, op, right } = &mut **operand else { return };
    if *op == BinaryOperator::Or || (*op == BinaryOperator::And && !takes_and) {
        let take = |expr: &mut Expr| std::mem::replace(expr, Expr::value(Value::Null));
        let (first, op, right) = (take(left), op.clone(), take(right));
        **operand = first;
        mend_precedence(expr);
        *expr = Expr::BinaryOp { left: take(expr).into(), op, right: right.into() };
    }
}

/// The engine refuses two columns of one name, as in `SELECT NULL, NULL`. It names a subquery after its column.
fn name_repeats(select: &mut Select) {
    let mut counts = std::collections::HashMap::new();
    for item in &mut select.projection {
        let SelectItem::UnnamedExpr(expr) = item else { continue };
        let name = if matches!(expr, Expr::Subquery(_)) { "subquery".into() } else { expr.to_string() };
        let earlier = *counts.entry(name.clone()).and_modify(|count| *count += 1).or_insert(0);
        if earlier > 0 {
            *item = SelectItem::ExprWithAlias {
                expr: expr.clone(),
                alias: Ident::with_quote('"', format!("{name}:{earlier}")),
            };
        }
    }
}

/// Of the two columns of a USING key, the engine shows the left for the bare name, and for `*` the one whose
/// table sorts first. In an outer join that may be the one that is NULL.
fn mend_using(select: &mut Select, order: Option<&OrderBy>) -> Checked {
    const ADVICE: &str = "in this outer join, the shared column must be named with its table, and * cannot be used; \
                          write a.key, b.key or coalesce(a.key, b.key)";
    let is_star = |item: &SelectItem| matches!(item, SelectItem::Wildcard(_));
    let mut has_left_using = false;
    for join in select.from.iter().flat_map(|from| &from.joins) {
        let (constraint, keeps_right) = match &join.join_operator {
            JoinOperator::Left(constraint) | JoinOperator::LeftOuter(constraint) => (constraint, false),
            JoinOperator::Right(constraint)
            | JoinOperator::RightOuter(constraint)
            | JoinOperator::FullOuter(constraint) => (constraint, true),
            _ => continue,
        };
        let has_star = select.projection.iter().any(is_star);
        match constraint {
            JoinConstraint::Natural => {
                refuse_if(keeps_right || has_star, "this NATURAL outer join is not supported; use USING or ON")?
            }
            JoinConstraint::Using(keys) if keeps_right => {
                let names_key = |name: &Ident| keys.iter().filter_map(last_name).any(|key| key.value == name.value);
                let is_key = |expr: &Expr| matches!(expr, Expr::Identifier(name) if names_key(name));
                refuse_if(has_star, ADVICE)?;
                visit_expressions(&*select, |expr| refuse_if(is_key(expr), ADVICE))?;
                order.iter().try_for_each(|order| visit_expressions(*order, |expr| refuse_if(is_key(expr), ADVICE)))?;
            }
            JoinConstraint::Using(_) => has_left_using |= has_star,
            _ => {}
        }
    }
    if has_left_using {
        let plain = SelectItem::Wildcard(WildcardAdditionalOptions::default());
        let Some(columns) =
            spell_star(&select.from).filter(|_| select.projection.iter().all(|item| !is_star(item) || *item == plain))
        else {
            return ControlFlow::Break(ADVICE);
        };
        select.projection = select
            .projection
            .drain(..)
            .flat_map(|item| if is_star(&item) { columns.clone() } else { vec![item] })
            .collect();
    }
    ControlFlow::Continue(())
}

/// `a.*, b.* EXCLUDE (key)`, if every table has a name.
fn spell_star(from: &[TableWithJoins]) -> Option<Vec<SelectItem>> {
    let all_of = |table: &TableFactor, keys: &[ObjectName]| {
        let name = match table {
            TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } => {
                vec![alias.name.clone()].into()
            }
            TableFactor::Table { name, .. } => name.clone(),
            _ => return None,
        };
        let opt_exclude = (!keys.is_empty()).then(|| ExcludeSelectItem::Multiple(keys.to_vec()));
        Some(SelectItem::QualifiedWildcard(
            SelectItemQualifiedWildcardKind::ObjectName(name),
            WildcardAdditionalOptions { opt_exclude, ..Default::default() },
        ))
    };
    let joined = |join: &Join| match &join.join_operator {
        JoinOperator::Join(constraint)
        | JoinOperator::Inner(constraint)
        | JoinOperator::Left(constraint)
        | JoinOperator::LeftOuter(constraint)
        | JoinOperator::CrossJoin(constraint) => match constraint {
            JoinConstraint::Using(keys) => all_of(&join.relation, keys),
            JoinConstraint::Natural => None,
            _ => all_of(&join.relation, &[]),
        },
        _ => None,
    };
    from.iter()
        .flat_map(|from| std::iter::once(all_of(&from.relation, &[])).chain(from.joins.iter().map(joined)))
        .collect()
}

fn last_name(name: &ObjectName) -> Option<&Ident> {
    name.0.last()?.as_ident()
}
