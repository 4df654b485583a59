//! The checks that every format must pass. A format outside this crate calls them from its own tests.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;

use crate::*;

/// Checks that `bytes` read as `expected`, whatever the size of the splits and whichever columns are selected,
/// and that the splits' counts and bounds are true. The error says what was wrong.
pub fn check_input(
    format: &dyn InputFormat,
    source: &Arc<dyn Source>,
    options: &ReadOptions,
    expected: &RecordBatch,
) -> Result<()> {
    let width = expected.num_columns();
    let selections = [(0..width).collect(), Vec::new(), vec![width - 1], (0..width).step_by(2).collect()];
    for split_bytes in [1, 61, 1000, 4099, 1 << 30] {
        let file = format.open(Arc::clone(source), &ReadOptions { split_bytes, ..options.clone() })?;
        ensure(file.splits().iter().enumerate().all(|(at, split)| split.index == at), "splits are numbered in order")?;
        for columns in &selections {
            let wanted = expected.project(columns)?;
            let selection = Selection { columns: columns.clone(), schema: wanted.schema() };
            // Read last to first, since splits must not depend on each other.
            let mut pieces = file
                .splits()
                .iter()
                .rev()
                .map(|split| read_whole(&*file, split, &selection))
                .collect::<Result<Vec<_>>>()?;
            pieces.reverse();
            ensure(
                concat_batches(&selection.schema, &pieces)? == wanted,
                "the splits together give each row once, in order",
            )?;
        }
        check_stats(&*file)?;
    }
    Ok(())
}

/// Writes `batch` in parts of `part_rows`, and returns the file.
pub fn write_in_parts(
    format: &dyn OutputFormat,
    spec: &WriteSpec,
    batch: &RecordBatch,
    part_rows: usize,
) -> Result<Vec<u8>> {
    let part = |first: usize| {
        let rows = batch.slice(first, part_rows.min(batch.num_rows() - first));
        Box::new(move || Ok(vec![rows])) as Part
    };
    let mut bytes = Vec::new();
    write_file(format, spec, (0..batch.num_rows()).step_by(part_rows).map(part), &mut bytes)?;
    Ok(bytes)
}

fn read_whole(file: &dyn InputFile, split: &Split, selection: &Selection) -> Result<RecordBatch> {
    Ok(concat_batches(&selection.schema, &read_split(file, split, selection)?.collect::<Result<Vec<_>>>()?)?)
}

fn check_stats(file: &dyn InputFile) -> Result<()> {
    use arrow::array::{Array, AsArray, Scalar};
    use arrow::compute::kernels::cmp::{gt, lt};
    let schema = file.schema();
    for (column, stats) in (0..schema.fields().len()).filter_map(|column| Some((column, file.column_stats(column)?))) {
        let selection = Selection { columns: vec![column], schema: Arc::new(schema.project(&[column])?) };
        for split in file.splits() {
            let values = arrow::compute::cast(read_whole(file, split, &selection)?.column(0), stats.min.data_type())?;
            let bound = |bounds: &dyn Array| Scalar::new(bounds.slice(split.index, 1));
            let outside = lt(&values, &bound(&stats.min))?.true_count() + gt(&values, &bound(&stats.max))?.true_count();
            ensure(outside == 0, "every value lies within its split's bounds")?;
            let nulls = stats.nulls.as_primitive::<arrow::datatypes::UInt64Type>();
            ensure(
                nulls.is_null(split.index) || nulls.value(split.index) == values.logical_null_count() as u64,
                "counts of NULLs are exact",
            )?;
        }
    }
    Ok(())
}

fn ensure(holds: bool, rule: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(format!("the format breaks the rule that {rule}"))) }
}
