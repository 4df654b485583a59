//! An Arrow array can hold more than it shows: string views and dictionaries keep the values of rows that were
//! filtered out, and a NULL's slot keeps what was there before. IPC would send all of it.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::ScalarBuffer;
use arrow::compute::cast;
use arrow::datatypes::{ByteViewType, DataType};
use arrow::error::ArrowError;
use cloakroom_tokens::plain_type;

use crate::Result;

/// The same rows, in buffers that hold nothing else.
pub fn compact(batch: &RecordBatch) -> Result<RecordBatch> {
    let columns = batch.columns().iter().map(rebuild).collect::<std::result::Result<_, _>>()?;
    Ok(RecordBatch::try_new_with_options(
        batch.schema(),
        columns,
        &RecordBatchOptions::new().with_row_count(Some(batch.num_rows())),
    )?)
}

fn rebuild(array: &ArrayRef) -> std::result::Result<ArrayRef, ArrowError> {
    let through = |plain: &DataType| cast(&rebuild(&cast(array, plain)?)?, array.data_type());
    match array.data_type() {
        DataType::Dictionary(..) | DataType::RunEndEncoded(..) => through(plain_type(array.data_type())),
        DataType::ListView(item) | DataType::LargeListView(item) => through(&DataType::LargeList(Arc::clone(item))),
        DataType::Utf8View => views(array.as_string_view()),
        DataType::BinaryView => views(array.as_binary_view()),
        // The writer cuts a flat array's buffers to its rows.
        flat if !flat.is_nested() && array.null_count() == 0 => Ok(Arc::clone(array)),
        _ => {
            let copy = copy_valid_rows(&array.to_data())?;
            let children = copy.child_data().iter().map(|child| Ok(rebuild(&make_array(child.clone()))?.to_data()));
            let children = children.collect::<std::result::Result<Vec<_>, ArrowError>>()?;
            Ok(make_array(if children.is_empty() { copy } else { copy.into_builder().child_data(children).build()? }))
        }
    }
}

fn copy_valid_rows(data: &ArrayData) -> std::result::Result<ArrayData, ArrowError> {
    let (mut copy, mut next) = (MutableArrayData::new(vec![data], data.null_count() > 0, data.len()), 0);
    let runs: Vec<_> = data.nulls().map_or_else(|| vec![(0, data.len())], |nulls| nulls.valid_slices().collect());
    for (start, end) in runs.into_iter().chain([(data.len(), data.len())]) {
        if start > next {
            copy.try_extend_nulls(start - next)?;
        }
        if end > start {
            copy.try_extend(0, start, end)?;
        }
        next = end;
    }
    Ok(copy.freeze())
}

fn views<T: ByteViewType>(array: &GenericByteViewArray<T>) -> std::result::Result<ArrayRef, ArrowError> {
    let Some(nulls) = array.nulls().filter(|nulls| nulls.null_count() > 0) else { return Ok(Arc::new(array.gc())) };
    let shown: ScalarBuffer<u128> =
        array.views().iter().zip(nulls).map(|(&view, is_valid)| if is_valid { view } else { 0 }).collect();
    Ok(Arc::new(GenericByteViewArray::<T>::try_new(shown, array.data_buffers().to_vec(), Some(nulls.clone()))?.gc()))
}

#[cfg(test)]
mod tests {
    use arrow::compute::{filter, nullif};
    use arrow::datatypes::Field;

    use super::*;

    #[test]
    fn neither_a_filtered_row_nor_a_nulled_one_is_in_the_bytes_that_are_sent() {
        let text: ArrayRef = Arc::new(StringArray::from(vec![
            "shown",
            "SECRET and longer than a view",
            "SECRET",
            "SECRET, long as well",
        ]));
        let dictionary = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
        let mut columns = [DataType::Utf8, DataType::Utf8View, DataType::BinaryView, dictionary]
            .map(|kind| cast(&text, &kind).unwrap())
            .to_vec();
        columns.push(Arc::new(Int64Array::from_iter_values(
            [*b"shown...", *b"SECRET..", *b"SECRET..", *b"SECRET.."].map(i64::from_le_bytes),
        )));
        for inner in columns.clone() {
            let field = Arc::new(Field::new("item", inner.data_type().clone(), true));
            columns.push(cast(&inner, &DataType::List(Arc::clone(&field))).unwrap());
            columns.push(Arc::new(StructArray::from(vec![(field, inner)])));
        }
        for column in columns {
            let nulled = nullif(&column, &BooleanArray::from(vec![false, false, true, true])).unwrap();
            let batch =
                RecordBatch::try_from_iter([("a", filter(&nulled, &vec![true, false, true, true].into()).unwrap())])
                    .unwrap();
            let sent = crate::wire::encode_stream(&batch.schema(), std::slice::from_ref(&batch)).unwrap();
            assert!(memchr::memmem::find(&sent, b"SECRET").is_none(), "{}", column.data_type());
            assert_eq!(compact(&batch).unwrap(), batch);
        }
    }
}
