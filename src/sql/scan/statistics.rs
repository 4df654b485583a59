//! What the optimizer is told of a scan. It chooses the order of joins by that, which users can see.

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::{SortOptions, cast, sort_limit, sum};
use arrow::datatypes::UInt64Type;
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, ScalarValue, Statistics};

use super::barrier::Output;
use super::reader::Reader;

/// Where rows may be hidden, all smaller tables look alike.
const FEWEST_ROWS_TOLD: usize = 4096;
const USUAL_TEXT_BYTES: usize = 32;

/// `rows` are those of the splits that are left to read. Bounds are never exact, or they would answer `min` and `max`.
pub fn of_scan(reader: &Reader, rows: Precision<usize>) -> Statistics {
    let hides_rows = reader.policy.hides_rows;
    let all_rows = || reader.opened.dataset.splits().map(|(_, split)| split.rows).sum::<Option<u64>>();
    let num_rows = match hides_rows {
        true => all_rows().map_or(Precision::Absent, |rows| {
            Precision::Inexact((rows as usize).next_power_of_two().max(FEWEST_ROWS_TOLD))
        }),
        false => rows,
    };
    let column = |output: &Output| {
        let width = output.field.data_type().primitive_width().unwrap_or(USUAL_TEXT_BYTES);
        let blank = ColumnStatistics::new_unknown().with_byte_size(num_rows.map(|rows| rows * width).to_inexact());
        let is_told = !hides_rows && output.has_open_bounds();
        let Some(stats) = output.column().filter(|_| is_told).and_then(|at| reader.opened.dataset.column_stats(at))
        else {
            return blank;
        };
        let nulls = stats.nulls.as_primitive_opt::<UInt64Type>().and_then(sum);
        let [least, most] =
            [(&stats.min, false), (&stats.max, true)].map(|(bounds, descending)| first(bounds, descending, output));
        ColumnStatistics {
            null_count: nulls.map_or(Precision::Absent, |nulls| Precision::Inexact(nulls as usize)),
            min_value: least.map_or(Precision::Absent, Precision::Inexact),
            max_value: most.map_or(Precision::Absent, Precision::Inexact),
            ..blank
        }
    };
    let column_statistics: Vec<_> = reader.outputs().map(column).collect();
    let total_byte_size =
        column_statistics.iter().fold(Precision::Inexact(0), |all, column| all.add(&column.byte_size));
    Statistics { num_rows, total_byte_size, column_statistics }
}

/// `None` if some split has no bound.
fn first(bounds: &ArrayRef, descending: bool, output: &Output) -> Option<ScalarValue> {
    let first = sort_limit(bounds, Some(SortOptions { descending, nulls_first: true }), Some(1))
        .ok()
        .filter(|first| !first.is_empty())?;
    ScalarValue::try_from_array(&cast(&first, output.field.data_type()).ok()?, 0).ok().filter(|bound| !bound.is_null())
}
