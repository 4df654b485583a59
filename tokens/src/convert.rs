//! Conversions that lose nothing, or fail.

use std::fmt::{Display, Write};
use std::str::FromStr;
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::*;

use crate::{Error, Result};

/// Casts to `target`, and checks that casting back gives the same values.
pub fn cast_exactly(values: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
    if values.data_type() == target {
        return Ok(Arc::clone(values));
    }
    let wrong_type =
        |_| Error::WrongType { what: format!("a column of type {target}"), found: values.data_type().clone() };
    let converted = convert(values, target).map_err(wrong_type)?;
    if !values.data_type().is_null() {
        let back = convert(&converted, values.data_type()).map_err(wrong_type)?;
        if let Some(row) = first_difference(values, &back) {
            return Err(Error::unfit(
                row,
                format!("the value is not exactly one of type {target}, and would not come back as it is"),
            ));
        }
    }
    Ok(converted)
}

/// Arrow's cast, where a value that does not fit becomes NULL. A zone only labels an instant here: Arrow
/// would shift the instant when it adds one.
pub(crate) fn convert(values: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
    let without_zone = |data_type: &DataType| match data_type {
        DataType::Timestamp(unit, _) => DataType::Timestamp(*unit, None),
        other => other.clone(),
    };
    let mut values = relabel(values, &without_zone(values.data_type()))?;
    // Arrow's own cast from a date to a timestamp wraps around on overflow.
    if values.data_type() == &DataType::Date32 && matches!(target, DataType::Timestamp(..)) {
        values = cast(&values, &DataType::Timestamp(TimeUnit::Second, None))?;
    }
    relabel(&cast(&values, &without_zone(target))?, target)
}

/// The same bytes under another type of the same layout.
pub(crate) fn relabel(values: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    if values.data_type() == data_type {
        return Ok(Arc::clone(values));
    }
    Ok(make_array(values.to_data().into_builder().data_type(data_type.clone()).build()?))
}

fn first_difference(a: &ArrayRef, b: &ArrayRef) -> Option<usize> {
    if a.to_data() == b.to_data() {
        return None;
    }
    (0..a.len()).find(|&row| a.slice(row, 1).to_data() != b.slice(row, 1).to_data())
}

pub fn is_text(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View)
}

fn is_bytes(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Binary | DataType::LargeBinary | DataType::BinaryView | DataType::FixedSizeBinary(_))
}

/// The type of the values, whatever encoding they are in.
pub fn plain_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => plain_type(values),
        DataType::RunEndEncoded(_, values) => plain_type(values.data_type()),
        other => other,
    }
}

/// Types with no spelling that Arrow can read back. Their bytes stand for them.
fn raw_width(data_type: &DataType) -> Option<i32> {
    match data_type {
        DataType::Duration(_) | DataType::Interval(_) | DataType::Date64 => {}
        DataType::Decimal32(_, scale)
        | DataType::Decimal64(_, scale)
        | DataType::Decimal128(_, scale)
        | DataType::Decimal256(_, scale)
            if *scale < 0 => {}
        _ => return None,
    }
    data_type.primitive_width().map(|width| width as i32)
}

/// Whether `to_bytes` always gives text.
pub(crate) fn has_spelling(data_type: &DataType) -> bool {
    !is_bytes(data_type) && raw_width(data_type).is_none()
}

/// The bytes that stand for each value. They are its usual spelling, so that a value has one token whether
/// it is stored as a number or as text.
pub(crate) fn to_bytes(values: &ArrayRef) -> Result<BinaryArray> {
    let values = &cast(values, plain_type(values.data_type()))?;
    let source = values.data_type();
    let spelled = match source {
        DataType::Float64 => spell(values.as_primitive::<Float64Type>()),
        DataType::Float32 | DataType::Float16 => spell(cast(values, &DataType::Float32)?.as_primitive::<Float32Type>()),
        DataType::Null => new_null_array(&DataType::Binary, values.len()),
        _ if is_text(source) || is_bytes(source) => Arc::clone(values),
        _ if source.is_integer() => cast(values, &DataType::Utf8)?,
        _ => match raw_width(source) {
            Some(width) => relabel(values, &DataType::FixedSizeBinary(width))?,
            None => cast_exactly(values, &DataType::Utf8)?,
        },
    };
    let total: usize = match spelled.data_type() {
        DataType::Utf8View => spelled.as_string_view().lengths().map(|len| len as usize).sum(),
        DataType::BinaryView => spelled.as_binary_view().lengths().map(|len| len as usize).sum(),
        _ => 0,
    };
    i32::try_from(total).map_err(|_| Error::BatchTooLarge)?;
    Ok(cast(&spelled, &DataType::Binary).map_err(|_| Error::BatchTooLarge)?.as_binary().clone())
}

pub(crate) fn to_text(values: &ArrayRef) -> Result<StringArray> {
    match values.as_string_opt() {
        Some(text) => Ok(text.clone()),
        None => bytes_to_text(to_bytes(values)?),
    }
}

pub(crate) fn bytes_to_text(bytes: BinaryArray) -> Result<StringArray> {
    StringArray::try_from_binary(bytes.clone()).or_else(|_| {
        // Bytes outside a slice, or under a NULL, are not ours to judge.
        let text = cast(&bytes, &DataType::Utf8)?;
        match (0..bytes.len()).find(|&row| bytes.is_valid(row) && text.is_null(row)) {
            Some(row) => Err(Error::unfit(row, "the value is not UTF-8 text; siv and gcm take any bytes")),
            None => Ok(text.as_string().clone()),
        }
    })
}

/// The inverse of `to_bytes`.
pub(crate) fn from_bytes(bytes: BinaryArray, source: &DataType) -> Result<ArrayRef> {
    let plain = plain_type(source);
    match raw_width(plain) {
        Some(width) => finish(&bytes, relabel(&cast(&bytes, &DataType::FixedSizeBinary(width))?, plain)?, source),
        None if is_bytes(plain) => finish(&bytes, cast(&bytes, plain)?, source),
        None => from_text(bytes_to_text(bytes)?, source),
    }
}

pub(crate) fn from_text(text: StringArray, source: &DataType) -> Result<ArrayRef> {
    let restored = match plain_type(source) {
        DataType::Float64 => parse::<Float64Type>(&text),
        DataType::Float32 | DataType::Float16 => parse::<Float32Type>(&text),
        DataType::Null => return Ok(new_null_array(source, text.len())),
        plain if is_bytes(plain) => return from_bytes(text.into(), source),
        plain => convert(&(Arc::new(text.clone()) as ArrayRef), plain)?,
    };
    finish(&text, restored, source)
}

/// Checks that no value was lost on the way to `restored`, and gives it the source's encoding.
pub(crate) fn finish(before: &dyn Array, restored: ArrayRef, source: &DataType) -> Result<ArrayRef> {
    if restored.null_count() > before.null_count()
        && let Some(row) = (0..before.len()).find(|&row| before.is_valid(row) && restored.is_null(row))
    {
        return Err(Error::unfit(row, format!("the value is not of type {source}")));
    }
    Ok(cast(&restored, source)?)
}

/// Rust's spelling is the shortest that reads back, and gives a whole number no `.0`. So an id that pandas
/// turned into a float keeps its token.
fn spell<T: ArrowPrimitiveType<Native: Display>>(floats: &PrimitiveArray<T>) -> ArrayRef {
    let mut text = StringBuilder::with_capacity(floats.len(), 8 * floats.len());
    for float in floats {
        match float.map(|float| write!(text, "{float}")) {
            Some(_) => text.append_value(""),
            None => text.append_null(),
        }
    }
    Arc::new(text.finish())
}

fn parse<T: ArrowPrimitiveType<Native: FromStr>>(text: &StringArray) -> ArrayRef {
    Arc::new(text.iter().map(|text| text?.parse::<T::Native>().ok()).collect::<PrimitiveArray<T>>())
}
