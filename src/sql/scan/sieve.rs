//! Those of a user's filters that cannot fail, and so may come inside the barrier to save reading.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use cloakroom_formats::Split;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{self, DFSchema, ScalarValue};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, lit};
use datafusion::physical_expr::PhysicalExpr;

use super::barrier::{Output, Supply};
use super::pruning;
use super::reader::Reader;
use crate::Result;
use crate::error::engine_errors;
use crate::sql::functions::{Function, Role};

pub struct Sieve {
    pub tests_tokens: bool,
    /// Of the reader's columns, those that it tests; `probe` reads only these.
    columns: Vec<usize>,
    probe: Arc<Reader>,
    condition: Arc<dyn PhysicalExpr>,
    /// Falls with each split that was probed for nothing, and rises with each that a probe saved.
    credit: AtomicI64,
}

/// Whether a filter only compares columns with literals. A protected column is only asked whether it has certain tokens.
pub fn admits(filter: &Expr, outputs: &[Output]) -> bool {
    let output = |expr: &Expr| {
        outputs.iter().find(|output| expr.try_as_col().is_some_and(|column| *output.field.name() == column.name))
    };
    let tests_tokens = |test: &Expr| {
        wanted_tokens(test)
            .and_then(|(column, _)| output(column))
            .is_some_and(|output| matches!(output.supply, Supply::Stored { .. }))
    };
    only_compares(filter, &|expr| output(expr).is_some_and(Output::has_open_bounds), &tests_tokens)
}

/// Whether a filter is made of comparisons of columns with literals, and of tests that `is_harmless` accepts.
#[recursive::recursive]
pub fn only_compares(filter: &Expr, is_column: &dyn Fn(&Expr) -> bool, is_harmless: &dyn Fn(&Expr) -> bool) -> bool {
    let is_literal = |expr: &Expr| matches!(expr, Expr::Literal(..));
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And | Operator::Or, right }) => {
            only_compares(left, is_column, is_harmless) && only_compares(right, is_column, is_harmless)
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            use Operator::*;
            matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq)
                && ((is_column(left) && is_literal(right)) || (is_literal(left) && is_column(right)))
        }
        Expr::InList(list) => is_column(&list.expr) && list.list.iter().all(is_literal),
        Expr::IsNull(inner) | Expr::IsNotNull(inner) => is_column(inner),
        _ => is_harmless(filter),
    }
}

pub fn wanted_tokens(expr: &Expr) -> Option<(&Expr, &arrow::array::ArrayRef)> {
    let Expr::ScalarFunction(call) = expr else { return None };
    if let Role::OneOf(tokens) = &Function::of(&call.func)?.role { Some((call.args.first()?, tokens)) } else { None }
}

impl Sieve {
    pub fn new(reader: &Reader, filters: &[Expr], session: &dyn Session) -> common::Result<Option<Self>> {
        let is_read =
            |filter: &Expr| filter.column_refs().iter().all(|column| reader.schema.index_of(&column.name).is_ok());
        let filters = filters.iter().filter(|filter| admits(filter, &reader.policy.outputs) && is_read(filter));
        let Some(all) = conjunction(filters.cloned().map(unnormalize_col)) else { return Ok(None) };
        let spelled_out = all.transform_down(|expr| {
            let Some((column, tokens)) = wanted_tokens(&expr) else { return Ok(Transformed::no(expr)) };
            let list = (0..tokens.len()).map(|at| ScalarValue::try_from_array(tokens, at).map(lit));
            Ok(Transformed::yes(column.clone().in_list(list.collect::<common::Result<_>>()?, false)))
        })?;
        let is_tested = |at: &usize| {
            spelled_out.data.column_refs().iter().any(|column| column.name == *reader.schema.field(*at).name())
        };
        let columns: Vec<usize> = (0..reader.schema.fields().len()).filter(is_tested).collect();
        let probe = Arc::new(reader.narrowed(&columns)?);
        let condition =
            session.create_physical_expr(spelled_out.data, &DFSchema::try_from(Arc::clone(&probe.schema))?)?;
        let is_worth_probing =
            columns.len() < reader.schema.fields().len() && reader.opened.dataset.splits().nth(3).is_some();
        let credit = AtomicI64::new(if is_worth_probing { 2 } else { 0 });
        Ok(Some(Self { tests_tokens: spelled_out.transformed, columns, probe, condition, credit }))
    }

    /// An attached clear file has clear bounds for its protected columns, which must stay unused.
    pub fn splits_that_may_pass(&self) -> Option<Vec<bool>> {
        let has_tokens = self.probe.opened.dataset.is_protected;
        pruning::splits_that_may_pass(&self.probe, Arc::clone(&self.condition), &|output| {
            has_tokens || output.marks.is_empty()
        })
    }

    /// Reads only its own columns, to find whether a split has no row that passes. It gives up once that seldom pays.
    pub fn rules_out(&self, file: usize, split: &Split) -> bool {
        if self.credit.load(Ordering::Relaxed) <= 0 || split.rows.is_none() {
            return false;
        }
        let has_none = |batch: Result<RecordBatch>| {
            batch.and_then(|batch| self.passes(&batch)).is_ok_and(|passes| !passes.has_true())
        };
        let is_empty = Arc::clone(&self.probe).read(file, split).all(has_none);
        self.credit.fetch_add(if is_empty { 1 } else { -1 }, Ordering::Relaxed);
        is_empty
    }

    pub fn apply(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        Ok(filter_record_batch(batch, &self.passes(&batch.project(&self.columns)?)?)?)
    }

    fn passes(&self, tested: &RecordBatch) -> Result<BooleanArray> {
        let result = self.condition.evaluate(tested).and_then(|result| result.into_array(tested.num_rows()));
        Ok(result.map_err(|error| engine_errors::while_running(&error, true))?.as_boolean().clone())
    }
}
