//! Skips the splits whose statistics rule out a query's filters.
//!
//! Only columns that the caller sees exactly as stored take part. An attached clear file has clear bounds for
//! its protected columns, and how much is skipped would give them away.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, UInt64Array};
use arrow::compute::cast;
use arrow::datatypes::{Schema, SchemaRef};
use cloakroom_formats::{ColumnStats, Split};
use datafusion::catalog::Session;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;

use super::barrier::{Output, Supply};
use crate::files::{DataFile, Dataset};

/// Whether a filter only compares such columns with literals, which cannot fail.
pub fn can_prune(filter: &Expr, outputs: &[Output]) -> bool {
    // Bounds leave out NaN, which the engine sorts above every number.
    let is_open = |output: &Output| {
        output.marks.is_empty()
            && matches!(output.supply, Supply::Stored { .. })
            && !output.field.data_type().is_floating()
    };
    let is_column = |expr: &Expr| {
        expr.try_as_col()
            .is_some_and(|column| outputs.iter().any(|output| *output.field.name() == column.name && is_open(output)))
    };
    let is_literal = |expr: &Expr| matches!(expr, Expr::Literal(..));
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And | Operator::Or, right }) => {
            can_prune(left, outputs) && can_prune(right, outputs)
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            use Operator::*;
            matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq)
                && ((is_column(left) && is_literal(right)) || (is_literal(left) && is_column(right)))
        }
        Expr::InList(list) => is_column(&list.expr) && list.list.iter().all(is_literal),
        Expr::IsNull(inner) | Expr::IsNotNull(inner) => is_column(inner),
        _ => false,
    }
}

/// Each split that may have a matching row, after the place of its file. In doubt, a split is read.
pub fn splits_to_read(
    dataset: &Dataset,
    outputs: &[Output],
    filters: &[Expr],
    session: &dyn Session,
) -> Vec<(usize, Split)> {
    let schema: SchemaRef =
        Arc::new(Schema::new(outputs.iter().map(|output| output.field.clone()).collect::<Vec<_>>()));
    let filters = filters
        .iter()
        .filter(|filter| can_prune(filter, outputs))
        .cloned()
        .map(datafusion::logical_expr::expr_rewriter::unnormalize_col);
    let predicate = conjunction(filters).and_then(|filter| {
        let physical = session.create_physical_expr(filter, &DFSchema::try_from(Arc::clone(&schema)).ok()?).ok()?;
        PruningPredicateBuilder::new().with_file_schema(Arc::clone(&schema)).build(physical)
    });
    let keep = |file: &DataFile| predicate.as_ref()?.prune(&FileStats { file, outputs }).ok();
    let kept: Vec<Option<Vec<bool>>> = dataset.files.iter().map(keep).collect();
    let is_kept = |(file, split): &(usize, &Split)| kept[*file].as_ref().is_none_or(|kept| kept[split.index]);
    dataset.splits().filter(is_kept).map(|(file, split)| (file, split.clone())).collect()
}

struct FileStats<'a> {
    file: &'a DataFile,
    outputs: &'a [Output],
}

impl FileStats<'_> {
    fn stats(&self, column: &Column) -> Option<(&Output, ColumnStats)> {
        let output = self.outputs.iter().find(|output| *output.field.name() == column.name)?;
        Some((output, self.file.column_stats(output.column()?)?))
    }
}

impl PruningStatistics for FileStats<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.stats(column).and_then(|(output, stats)| cast(&stats.min, output.field.data_type()).ok())
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.stats(column).and_then(|(output, stats)| cast(&stats.max, output.field.data_type()).ok())
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.stats(column)?.1.nulls)
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(self.file.file.splits().iter().map(|split| split.rows).collect::<UInt64Array>()))
    }

    fn num_containers(&self) -> usize {
        self.file.file.splits().len()
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
