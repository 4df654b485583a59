//! Turns a catalog query in PostgreSQL's dialect into one that the engine can plan, with the same answer.
//!
//! Most of what the engine lacks is used on indexes, constraints and the like, which Cloakroom has none of. A SELECT
//! from such a table has no rows, and an outer join to one gives NULLs, so those parts fall away.

use std::collections::HashSet;
use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::*;

use super::POSTGRES_VERSION;
use super::tables::{Catalog, is_always_empty};
use crate::sql::engine::{CATALOG, SCHEMA};
use crate::sql::text::statement::{call, parse_expr, parse_query, tokenize};
use crate::{Error, Result};

/// Between a column's name and what makes it unique, which the engine requires and PostgreSQL does not.
const UNIQUE: char = '\u{1}';
const AGGREGATES: [&str; 9] =
    ["count", "min", "max", "sum", "bool_and", "bool_or", "array_agg", "string_agg", "json_agg"];

pub fn to_engine_dialect(query: &mut Query, catalog: &Catalog) -> Result<()> {
    VisitMut::visit(query, &mut Rewriter { catalog }).break_value().map_or(Ok(()), Err)
}

pub fn column_name(name: &str) -> &str {
    name.split(UNIQUE).next().unwrap_or(name)
}

/// The SQL for a function whose answer is always the same here.
pub fn constant(function: &str) -> Option<String> {
    Some(match function {
        "version" => format!("'PostgreSQL {POSTGRES_VERSION} (Cloakroom {})'", env!("CARGO_PKG_VERSION")),
        "current_schema" => format!("'{SCHEMA}'"),
        "current_schemas" => format!("ARRAY['pg_catalog', '{SCHEMA}']"),
        "current_database" | "current_catalog" | "pg_get_userbyid" => format!("'{CATALOG}'"),
        "pg_encoding_to_char" => "'UTF8'".into(),
        "session_user" => "current_user".into(),
        "pg_table_is_visible" | "pg_type_is_visible" | "pg_function_is_visible" | "has_database_privilege" => {
            "true".into()
        }
        "pg_is_in_recovery" => "false".into(),
        "obj_description"
        | "col_description"
        | "shobj_description"
        | "pg_get_expr"
        | "pg_get_constraintdef"
        | "pg_get_indexdef"
        | "pg_get_viewdef"
        | "pg_get_partkeydef"
        | "pg_get_serial_sequence"
        | "pg_table_size"
        | "pg_size_pretty"
        | "pg_database_size"
        | "pg_collation_is_visible"
        | "pg_advisory_unlock_all" => "NULL".into(),
        _ => return None,
    })
}

struct Rewriter<'a> {
    catalog: &'a Catalog<'a>,
}

impl VisitorMut for Rewriter<'_> {
    type Break = Error;

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
        if let TableFactor::Table { name, alias, .. } = table {
            let parts: Vec<&str> = name.0.iter().filter_map(|part| Some(part.as_ident()?.value.as_str())).collect();
            match parts[..] {
                [.., "pg_catalog", last] => *name = vec![Ident::new(last)].into(),
                [.., "information_schema", last] => {
                    alias.get_or_insert_with(|| TableAlias {
                        explicit: true,
                        name: last.into(),
                        columns: Vec::new(),
                        at: None,
                    });
                    *name = vec![Ident::with_quote('"', format!("information_schema.{last}"))].into();
                }
                _ => {}
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        selects(&mut query.body).into_iter().for_each(name_columns);
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        stop_at_error(drop_empty_parts(query))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        stop_at_error(
            self.translate(expr).map(|translated| translated.into_iter().for_each(|translated| *expr = translated)),
        )
    }
}

impl Rewriter<'_> {
    /// Its parts are translated already.
    fn translate(&self, expr: &mut Expr) -> Result<Option<Expr>> {
        let not_any = matches!(expr, Expr::AllOp { .. });
        Ok(match expr {
            Expr::CompoundIdentifier(parts) if parts.len() > 2 => {
                Some(Expr::CompoundIdentifier(parts[parts.len() - 2..].to_vec()))
            }
            Expr::Identifier(name) if name.quote_style.is_none() && name.value == "current_schema" => {
                constant(&name.value).map(|sql| parse_expr(&sql)).transpose()?
            }
            Expr::Collate { expr, .. } => Some(*expr.clone()),
            Expr::BinaryOp { left, op: BinaryOperator::PGCustomBinaryOperator(name), right } => {
                let Expr::BinaryOp { op, .. } = parse_expr(&format!("a {} b", name.last().map_or("", String::as_str)))?
                else {
                    return Ok(None);
                };
                Some(Expr::BinaryOp { left: left.clone(), op, right: right.clone() })
            }
            Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. }
            | Expr::AllOp { left, compare_op: BinaryOperator::NotEq, right } => match &**right {
                Expr::Array(array) => {
                    Some(Expr::InList { expr: left.clone(), list: array.elem.clone(), negated: not_any })
                }
                _ => None,
            },
            Expr::Subquery(query) if has_no_rows(&query.body) => Some(null()),
            Expr::Subquery(query) => {
                aggregate_only_row(query)?;
                None
            }
            Expr::Exists { subquery, negated } if has_no_rows(&subquery.body) => {
                Some(Expr::value(Value::Boolean(*negated)))
            }
            Expr::InSubquery { subquery, negated, .. } if has_no_rows(&subquery.body) => {
                Some(Expr::value(Value::Boolean(*negated)))
            }
            Expr::Cast { expr, data_type, .. } => self.translate_cast(expr, data_type),
            Expr::Function(call) => {
                let name = last_name(&call.name);
                call.name = vec![Ident::new(&name)].into();
                match (name.as_str(), &call.args) {
                    ("array", FunctionArguments::Subquery(_)) => Some(null()),
                    // Its arguments are lists of options and privileges, which are all NULL here.
                    ("array_to_string" | "array_length", _) => Some(null()),
                    _ => constant(&name).map(|sql| parse_expr(&sql)).transpose()?,
                }
            }
            _ => None,
        })
    }

    fn translate_cast(&self, inner: &Expr, data_type: &mut DataType) -> Option<Expr> {
        let name = match data_type {
            DataType::Custom(name, _) => last_name(name),
            DataType::Regclass => "regclass".into(),
            DataType::Char(_) => "text".into(),
            _ => return None,
        };
        let literal = if let Expr::Value(value) = inner { value.value.clone().into_string() } else { None };
        match (name.as_str(), literal) {
            ("regclass", Some(name)) if name.parse::<u32>().is_err() => {
                return Some(
                    self.catalog.id_of(&name).map_or(null(), |id| Expr::value(Value::Number(id.to_string(), false))),
                );
            }
            ("oid" | "int2" | "int4" | "int8", _) => *data_type = DataType::BigInt(None),
            ("text" | "name" | "char" | "bpchar" | "varchar", _) => *data_type = DataType::Text,
            _ => return Some(inner.clone()),
        }
        None
    }
}

/// The engine joins a correlated subquery only if it aggregates. Of one row, the largest value is that row's.
fn aggregate_only_row(query: &mut Query) -> Result<()> {
    if let SetExpr::Select(select) = &mut *query.body
        && select.selection.is_some()
        && !has_aggregate(select)
        && let [SelectItem::ExprWithAlias { expr, .. }] = &mut select.projection[..]
        && query.limit_clause.is_none()
    {
        *expr = call("max", vec![expr.clone()])?;
    }
    Ok(())
}

fn has_aggregate(select: &Select) -> bool {
    let is_aggregate = |expr: &Expr| matches!(expr, Expr::Function(call) if call.over.is_none() && AGGREGATES.contains(&last_name(&call.name).as_str()));
    visit_expressions(&select.projection, |expr| {
        if is_aggregate(expr) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })
    .is_break()
}

fn selects(body: &mut SetExpr) -> Vec<&mut Select> {
    match body {
        SetExpr::Select(select) => vec![select],
        SetExpr::SetOperation { left, right, .. } => [left, right].into_iter().flat_map(|side| selects(side)).collect(),
        _ => Vec::new(),
    }
}

/// Gives each column the name that PostgreSQL would, before its expression is rewritten.
fn name_columns(select: &mut Select) {
    fn name_of(expr: &Expr) -> String {
        match expr {
            Expr::Identifier(name) => name.value.clone(),
            Expr::CompoundIdentifier(parts) => parts.last().map(|name| name.value.clone()).unwrap_or_default(),
            Expr::Function(call) => last_name(&call.name),
            Expr::Cast { expr, .. } | Expr::Nested(expr) => name_of(expr),
            _ => "?column?".into(),
        }
    }
    let mut taken = HashSet::new();
    for (at, item) in select.projection.iter_mut().enumerate() {
        let (expr, name) = match item {
            SelectItem::UnnamedExpr(expr) => (expr.clone(), name_of(expr)),
            SelectItem::ExprWithAlias { expr, alias } => (expr.clone(), alias.value.clone()),
            _ => continue,
        };
        let name = if taken.insert(name.clone()) { name } else { format!("{name}{UNIQUE}{at}") };
        *item = SelectItem::ExprWithAlias { expr, alias: Ident::with_quote('"', name) };
    }
}

fn drop_empty_parts(query: &mut Query) -> Result<()> {
    let mut nulled = Vec::new();
    for select in selects(&mut query.body) {
        let is_inner = |join: &&Join| {
            matches!(join.join_operator, JoinOperator::Join(_) | JoinOperator::Inner(_) | JoinOperator::CrossJoin(_))
        };
        let required = select
            .from
            .iter()
            .flat_map(|from| from.joins.iter().filter(is_inner).map(|join| &join.relation).chain([&from.relation]));
        if required.filter(|table| is_empty(table)).count() > 0 {
            *select = without_rows(select)?;
            query.order_by = None;
        }
        for from in &mut select.from {
            let is_dropped = |join: &mut Join| {
                matches!(join.join_operator, JoinOperator::Left(_) | JoinOperator::LeftOuter(_))
                    && is_empty(&join.relation)
            };
            nulled.extend(from.joins.extract_if(.., is_dropped).filter_map(|join| name_of_table(&join.relation)));
        }
    }
    let ControlFlow::<Infallible>::Continue(()) = visit_expressions_mut(query, |expr| {
        if matches!(expr, Expr::CompoundIdentifier(parts) if nulled.contains(&parts[0].value)) {
            *expr = null();
        }
        ControlFlow::Continue(())
    });
    // Ordering by a constant changes nothing.
    if let Some(OrderByKind::Expressions(keys)) = query.order_by.as_mut().map(|order| &mut order.kind) {
        keys.retain(|key| key.expr != null());
    }
    Ok(())
}

/// The same columns with no rows, or the one row that aggregates give over none.
fn without_rows(select: &Select) -> Result<Select> {
    let has_one_row =
        has_aggregate(select) && matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
    let SetExpr::Select(mut empty) =
        *parse_query(tokenize(if has_one_row { "SELECT 1" } else { "SELECT 1 WHERE false" })?)?.body
    else {
        return Ok(select.clone());
    };
    let blank = |item: &SelectItem| match item {
        SelectItem::ExprWithAlias { expr, alias } => {
            let counts = matches!(expr, Expr::Function(call) if last_name(&call.name) == "count");
            SelectItem::ExprWithAlias {
                expr: if counts { Expr::value(Value::Number("0".into(), false)) } else { null() },
                alias: alias.clone(),
            }
        }
        _ => SelectItem::ExprWithAlias { expr: null(), alias: "?column?".into() },
    };
    empty.projection = select.projection.iter().map(blank).collect();
    Ok(*empty)
}

fn is_empty(table: &TableFactor) -> bool {
    match table {
        TableFactor::Table { name, .. } => is_always_empty(&last_name(name)),
        TableFactor::Derived { subquery, .. } => has_no_rows(&subquery.body),
        _ => false,
    }
}

fn has_no_rows(body: &SetExpr) -> bool {
    match body {
        SetExpr::Select(select) => {
            select.from.is_empty() && select.selection == Some(Expr::value(Value::Boolean(false)))
        }
        SetExpr::Query(query) => has_no_rows(&query.body),
        SetExpr::SetOperation { left, right, .. } => has_no_rows(left) && has_no_rows(right),
        _ => false,
    }
}

fn name_of_table(table: &TableFactor) -> Option<String> {
    match table {
        TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } => {
            Some(alias.name.value.clone())
        }
        TableFactor::Table { name, .. } => Some(last_name(name)),
        _ => None,
    }
}

fn last_name(name: &ObjectName) -> String {
    name.0.last().and_then(|part| part.as_ident()).map(|part| part.value.to_lowercase()).unwrap_or_default()
}

fn null() -> Expr {
    Expr::value(Value::Null)
}

fn stop_at_error(result: Result<()>) -> ControlFlow<Error> {
    result.err().map_or(ControlFlow::Continue(()), ControlFlow::Break)
}
