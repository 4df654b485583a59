//! Row filters, which are SQL conditions on a table's clear values.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::compute::prep_null_mask_filter;
use arrow::datatypes::{DataType, Field, Schema};
use cloakroom_policies::Rows;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{self, DFSchema, TableReference, plan_err};
use datafusion::logical_expr::{Expr, ExprSchemable, lit};
use datafusion::optimizer::simplify_expressions::{ExprSimplifier, SimplifyContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::sqlparser::ast::ExprWithAlias;

use crate::caller::Caller;
use crate::catalog::Table;
use crate::error::engine_errors;
use crate::sql::mend::{in_lists, unsound};
use crate::sql::text::spelling::Spellings;
use crate::sql::text::statement;
use crate::sql::{engine, functions};
use crate::{Error, Result};

pub struct RowFilter {
    /// The table's columns that it reads, in ascending order.
    pub columns: Vec<usize>,
    condition: Arc<dyn PhysicalExpr>,
}

impl RowFilter {
    /// `None` for all rows. The filter's own error could name a hidden column, so it is not told.
    pub fn of(rows: &Rows, table: &Table, caller: &Arc<Caller>) -> Result<Option<Self>> {
        let Rows::Matching(filters) = rows else { return Ok(None) };
        Self::compile(filters, table, caller)
            .map(Some)
            .map_err(|_| Error::Denied(format!("a row filter on {} is not valid", table.name)))
    }

    /// The rows that pass any of `filters`.
    pub fn compile(filters: &BTreeSet<String>, table: &Table, caller: &Arc<Caller>) -> Result<Self> {
        let tokens = filters.iter().map(|filter| statement::tokenize(filter)).collect::<Result<Vec<_>>>()?;
        let spellings = Spellings::new(std::iter::once(&*table.layout.schema), &[]);
        let parse = |tokens: &Vec<_>| {
            statement::parse_whole(statement::parser(spellings.respell(tokens)), |parser| parser.parse_expr())
        };
        let mut conditions = tokens.iter().map(parse).collect::<Result<Vec<_>>>()?;
        unsound::mend_or_refuse(&mut conditions)?;
        let fields = table
            .layout
            .schema
            .fields()
            .iter()
            .map(|field| Field::new(spellings.of(field.name()), field.data_type().clone(), true));
        let schema = Schema::new(fields.collect::<Vec<_>>());
        let qualified = |schema: &Schema| {
            DFSchema::try_from_qualified_schema(TableReference::bare(spellings.of(&table.name)), schema)
        };
        let compile = || -> common::Result<Self> {
            let (session, whole) =
                (engine::session(functions::identity(caller), &caller.request.runner, caller.now), qualified(&schema)?);
            let plan = |expr| {
                checked(session.create_logical_expr_from_sql_expr(ExprWithAlias { expr, alias: None }, &whole)?, &whole)
            };
            let any = any_of(conditions.into_iter().map(plan).collect::<common::Result<_>>()?);
            let columns = any
                .column_refs()
                .into_iter()
                .map(|column| whole.index_of_column(column))
                .collect::<common::Result<BTreeSet<_>>>()?;
            let columns = Vec::from_iter(columns);
            let read = qualified(&schema.project(&columns)?)?;
            // As in a query, `now()` and constants are worked out once.
            let context = SimplifyContext::builder()
                .with_schema(Arc::new(read.clone()))
                .with_config_options(Arc::clone(session.config_options()))
                .with_query_execution_start_time(Some(caller.now))
                .build();
            let simplifier = ExprSimplifier::new(context);
            let simplified = simplifier.simplify(in_lists::keep_apart(simplifier.coerce(any, &read)?)?)?;
            Ok(Self { condition: session.create_physical_expr(simplified, &read)?, columns })
        };
        compile().map_err(|error| engine_errors::while_planning(&error, &tokens.concat()))
    }

    /// `clear` holds `self.columns`. A failure says nothing of its cause, which may be a hidden row.
    pub fn passes(&self, clear: &RecordBatch) -> Result<BooleanArray> {
        let result = self.condition.evaluate(clear).and_then(|result| result.into_array(clear.num_rows()));
        match result.ok().as_ref().and_then(|result| result.as_boolean_opt()) {
            Some(passes) if passes.null_count() > 0 => Ok(prep_null_mask_filter(passes)),
            Some(passes) => Ok(passes.clone()),
            None => Err(Error::Denied("a row filter could not be evaluated".into())),
        }
    }
}

/// A balanced tree, so that a user with thousands of roles does not get an expression as deep.
fn any_of(mut conditions: Vec<Expr>) -> Expr {
    match conditions.len() {
        0 | 1 => conditions.pop().unwrap_or(lit(false)),
        len => any_of(conditions.split_off(len / 2)).or(any_of(conditions)),
    }
}

fn checked(condition: Expr, schema: &DFSchema) -> common::Result<Expr> {
    let is_foreign = |expr: &Expr| {
        Ok(expr.is_volatile_node()
            || matches!(
                expr,
                Expr::Exists(_)
                    | Expr::InSubquery(_)
                    | Expr::ScalarSubquery(_)
                    | Expr::SetComparison(_)
                    | Expr::Placeholder(_)
            )
            || matches!(expr, Expr::AggregateFunction(_) | Expr::WindowFunction(_)))
    };
    if condition.exists(is_foreign)? {
        return plan_err!(
            "a row filter depends only on its row and its user: it has no subquery, aggregate or random()"
        );
    }
    match condition.get_type(schema)? {
        DataType::Boolean => Ok(condition),
        other => plan_err!("a row filter must be true or false, not of type {other}"),
    }
}
