//! Finds the splits whose bounds rule out a condition.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, UInt64Array};
use arrow::compute::cast;
use cloakroom_formats::ColumnStats;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, ScalarValue};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;

use super::barrier::Output;
use super::reader::Reader;

/// For each split of the table, whether it may have a row that passes. `None` if all may. `condition` is on the reader's
/// columns, and only the bounds of those that are `usable` count.
pub fn splits_that_may_pass(
    reader: &Reader,
    condition: Arc<dyn PhysicalExpr>,
    usable: &dyn Fn(&Output) -> bool,
) -> Option<Vec<bool>> {
    let predicate = PruningPredicateBuilder::new().with_file_schema(Arc::clone(&reader.schema)).build(condition)?;
    predicate.prune(&Bounds { reader, usable }).ok()
}

struct Bounds<'a> {
    reader: &'a Reader,
    usable: &'a dyn Fn(&Output) -> bool,
}

impl Bounds<'_> {
    fn of(&self, column: &Column) -> Option<(&Output, &ColumnStats)> {
        let output =
            self.reader.outputs().find(|output| *output.field.name() == column.name && (self.usable)(output))?;
        Some((output, self.reader.opened.dataset.column_stats(output.column()?)?))
    }
}

impl PruningStatistics for Bounds<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.of(column).and_then(|(output, stats)| cast(&stats.min, output.field.data_type()).ok())
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.of(column).and_then(|(output, stats)| cast(&stats.max, output.field.data_type()).ok())
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        Some(Arc::clone(&self.of(column)?.1.nulls))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(self.reader.opened.dataset.splits().map(|(_, split)| split.rows).collect::<UInt64Array>()))
    }

    fn num_containers(&self) -> usize {
        self.reader.opened.dataset.splits().count()
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
