//! Samples a data set's columns, and judges whether they look sensitive.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use cloakroom_formats::{Selection, Split, in_order};
use cloakroom_tokens::detect::{self, Finding, Sample};
use cloakroom_tokens::{Leaf, leaf_values, leaves};

use super::Dataset;
use crate::Result;
use crate::error::refuse;

const SAMPLE_ROWS: usize = 8192;
/// Wide tables get fewer rows.
const SAMPLE_CELLS: usize = 1 << 20;
const SAMPLE_SPLITS: usize = 16;
/// With fewer splits than this, their first rows are not spread enough, so they are read through.
const FEW_SPLITS: usize = 4;

/// Judges the leaves that `wanted` picks. A leaf's sample is empty only if the whole leaf is.
pub fn examine(dataset: &Dataset, wanted: impl Fn(&Leaf) -> bool) -> Result<Vec<(Sample, Option<Finding>)>> {
    dataset.require_clear()?;
    let picked = leaves(dataset.schema()).into_iter().filter(wanted);
    let mut samples: Vec<Sample> = picked.map(|leaf| Sample::new(leaf.path, leaf.field.data_type())).collect();
    take_spread(dataset, samples.iter_mut().collect())?;
    take_first_values(dataset, samples.iter_mut().filter(|sample| sample.values.is_empty()).collect())?;
    let findings = detect::examine(&samples);
    Ok(samples.into_iter().zip(findings).collect())
}

/// Fails if one of the `blank` leaves, which were left clear because they were empty, now looks sensitive.
pub fn check_blank(dataset: &Dataset, blank: &[Vec<String>]) -> Result<()> {
    let small = |path: &[String]| path.join(".").to_lowercase();
    let is_blank = |leaf: &Leaf| blank.iter().any(|path| small(path) == small(&leaf.path));
    match examine(dataset, is_blank)?
        .into_iter()
        .find_map(|(sample, finding)| Some((sample.path.join("."), finding?.kind)))
    {
        Some((column, kind)) => refuse!(
            "{column:?} was empty when it was scanned and is not protected, but now looks sensitive ({kind}); \
             start anew with a rule for it, or give --column \"{column}=clear\""
        ),
        None => Ok(()),
    }
}

fn take_spread(dataset: &Dataset, mut samples: Vec<&mut Sample>) -> Result<()> {
    let selection = select(dataset, &samples)?;
    let all: Vec<_> = dataset.splits().filter(|_| !samples.is_empty()).collect();
    let count = all.len().min(SAMPLE_SPLITS);
    let rows_each = SAMPLE_ROWS.min(SAMPLE_CELLS / samples.len().max(1)).div_ceil(count.max(1)) as u64;
    // The first and the last are among them.
    let splits = (0..count).map(|at| all[at * (all.len() - 1) / (count - 1).max(1)]);
    let read = |(file, split): (usize, &Split)| {
        let batches = dataset.read(file, split, &selection)?.take(if count < FEW_SPLITS { usize::MAX } else { 1 });
        // Text does not know its rows, but has about this many bytes for each, or more.
        let row_bytes = 4 * dataset.schema().fields().len() as u64;
        let rows = split.rows.unwrap_or((split.bytes.end - split.bytes.start) / row_bytes);
        Ok(batches.map(move |batch| {
            let batch = batch?;
            let step = if count < FEW_SPLITS { rows } else { batch.num_rows() as u64 }.div_ceil(rows_each).max(1);
            let picked = UInt32Array::from_iter_values((0..batch.num_rows() as u32).step_by(step as usize));
            Ok(take_record_batch(&batch, &picked)?)
        }))
    };
    std::thread::scope(|scope| {
        in_order(scope, splits, dataset.pace(), read).try_for_each(|batch| extend(&mut samples, &batch?))
    })
}

/// Reads on until each of these sparse leaves has shown a value.
fn take_first_values(dataset: &Dataset, mut samples: Vec<&mut Sample>) -> Result<()> {
    if samples.is_empty() {
        return Ok(());
    }
    let selection = select(dataset, &samples)?;
    let read = |(file, split): (usize, &Split)| Ok(dataset.read(file, split, &selection)?.map(|batch| Ok(batch?)));
    std::thread::scope(|scope| {
        let mut batches = in_order(scope, dataset.splits(), dataset.pace(), read);
        while !samples.is_empty()
            && let Some(batch) = batches.next()
        {
            extend(&mut samples, &batch?)?;
            samples.retain(|sample| sample.values.is_empty());
        }
        Ok(())
    })
}

fn select(dataset: &Dataset, samples: &[&mut Sample]) -> Result<Selection> {
    let mut columns = samples
        .iter()
        .map(|sample| dataset.schema().index_of(&sample.path[0]))
        .collect::<std::result::Result<Vec<_>, _>>()?;
    columns.dedup();
    Ok(Selection { schema: Arc::new(dataset.schema().project(&columns)?), columns })
}

/// `samples` are in the order of the batch's columns.
fn extend(samples: &mut [&mut Sample], batch: &RecordBatch) -> Result<()> {
    let mut columns = batch.schema_ref().fields().iter().zip(batch.columns()).peekable();
    for sample in samples {
        while columns.next_if(|(field, _)| *field.name() != sample.path[0]).is_some() {}
        if let Some((field, column)) = columns.peek() {
            sample.extend(&leaf_values(field, column, &sample.path[1..])?);
        }
    }
    Ok(())
}
