//! Moving batches between the types that a caller wants and the types that a format holds.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, SchemaRef};
use arrow::error::ArrowError;
use arrow_avro::schema::AVRO_ENUM_SYMBOLS_METADATA_KEY;

use crate::input::batch_of;
use crate::{Error, Result};

/// Gives a batch the fields of `schema`, by position. A value that does not fit is an error, never NULL.
pub fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let column = |(values, field): (&ArrayRef, &FieldRef)| {
        let fitted = fit_field(values, field).ok().filter(|fitted| field.is_nullable() || fitted.null_count() == 0);
        fitted.ok_or_else(|| Error::Column {
            column: field.name().clone(),
            cause: format!("a value of type {} does not fit the type {}", values.data_type(), field.data_type()),
        })
    };
    let columns = batch.columns().iter().zip(schema.fields()).map(column).collect::<Result<_>>()?;
    batch_of(Arc::clone(schema), columns, batch.num_rows())
}

/// An Avro enum's dictionary must list the field's symbols, in their order.
fn fit_field(values: &ArrayRef, field: &Field) -> std::result::Result<ArrayRef, ArrowError> {
    let Some(symbols) = enum_symbols(field) else { return fit(values, field.data_type()) };
    let places: HashMap<&str, i32> = symbols.iter().map(String::as_str).zip(0..).collect();
    let place =
        |symbol: &str| places.get(symbol).copied().ok_or_else(|| ArrowError::CastError("no such symbol".into()));
    let keys = fit(values, &DataType::Utf8)?
        .as_string::<i32>()
        .iter()
        .map(|symbol| symbol.map(place).transpose())
        .collect::<std::result::Result<Int32Array, _>>()?;
    fit(
        &(Arc::new(DictionaryArray::try_new(keys, Arc::new(StringArray::from_iter_values(&symbols)))?) as ArrayRef),
        field.data_type(),
    )
}

pub(crate) fn enum_symbols(field: &Field) -> Option<Vec<String>> {
    let symbols = field.metadata().get(AVRO_ENUM_SYMBOLS_METADATA_KEY);
    serde_json::from_str(symbols.filter(|_| matches!(field.data_type(), DataType::Dictionary(..)))?).ok()
}

fn has_enum(data_type: &DataType) -> bool {
    let stop_at_enum = &mut |leaf: &Field| enum_symbols(leaf).map_or(Ok(leaf.clone()), Err);
    data_type.is_nested() && map_leaves(&Field::new("", data_type.clone(), true), stop_at_enum).is_err()
}

/// Arrow's cast, except that members match by position, and that a map and a list of pairs are alike.
pub(crate) fn fit(values: &ArrayRef, target: &DataType) -> std::result::Result<ArrayRef, ArrowError> {
    let cast = |values: &dyn Array, target| {
        cast_with_options(values, target, &CastOptions { safe: false, ..Default::default() })
    };
    Ok(match (values.data_type(), target) {
        (found, _) if found == target && !has_enum(target) => Arc::clone(values),
        (DataType::Union(found, mode), DataType::Union(variants, wanted))
            if mode == wanted && found.len() == variants.len() =>
        {
            let (_, ids, offsets, children) = values.as_union().clone().into_parts();
            let children = children.iter().zip(variants.iter()).map(|(child, (_, variant))| fit_field(child, variant));
            Arc::new(UnionArray::try_new(
                variants.clone(),
                ids,
                offsets,
                children.collect::<std::result::Result<_, _>>()?,
            )?)
        }
        (DataType::Null, _) | (_, DataType::Null) if values.logical_null_count() == values.len() => {
            new_null_array(target, values.len())
        }
        (DataType::Struct(found), DataType::Struct(fields)) if found.len() == fields.len() => {
            let parent = values.as_struct();
            let members = parent.columns().iter().zip(fields).map(|(member, field)| fit_field(member, field));
            let members = members.collect::<std::result::Result<_, _>>()?;
            Arc::new(StructArray::try_new_with_length(fields.clone(), members, parent.nulls().cloned(), parent.len())?)
        }
        (DataType::Map(..), _) => fit(&(Arc::new(map_as_list(values.as_map())) as ArrayRef), target)?,
        (
            DataType::LargeList(item)
            | DataType::FixedSizeList(item, _)
            | DataType::ListView(item)
            | DataType::LargeListView(item),
            _,
        ) => fit(&cast(values, &DataType::List(Arc::clone(item)))?, target)?,
        (DataType::List(_), DataType::Map(entry, sorted)) => {
            let list = values.as_list::<i32>();
            let entries = fit(list.values(), entry.data_type())?.as_struct().clone();
            Arc::new(MapArray::try_new(
                Arc::clone(entry),
                list.offsets().clone(),
                entries,
                list.nulls().cloned(),
                *sorted,
            )?)
        }
        (DataType::List(_), _) if let Some(item) = item_of(target) => {
            let list = values.as_list::<i32>();
            let items = fit_field(list.values(), item)?;
            cast(&ListArray::try_new(Arc::clone(item), list.offsets().clone(), items, list.nulls().cloned())?, target)?
        }
        // A zone only labels the instant. Arrow would shift it.
        (DataType::Timestamp(unit, found), DataType::Timestamp(_, zone)) if found != zone => {
            let ticks = cast(values, &DataType::Int64)?;
            cast(&cast(&ticks, &DataType::Timestamp(*unit, zone.clone()))?, target)?
        }
        _ => cast(values, target)?,
    })
}

pub(crate) fn map_as_list(map: &MapArray) -> ListArray {
    let entry = Field::new("entries", map.entries().data_type().clone(), false);
    ListArray::new(entry.into(), map.offsets().clone(), Arc::new(map.entries().clone()), map.nulls().cloned())
}

pub(crate) fn item_of(data_type: &DataType) -> Option<&FieldRef> {
    match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => Some(item),
        DataType::ListView(item) | DataType::LargeListView(item) => Some(item),
        _ => None,
    }
}

/// Rebuilds a field with each leaf changed, in the order that files store them.
pub fn map_leaves<E>(
    field: &Field,
    change: &mut impl FnMut(&Field) -> std::result::Result<Field, E>,
) -> std::result::Result<Field, E> {
    let mut child = |child: &FieldRef| map_leaves(child, change).map(Arc::new);
    let data_type = match field.data_type() {
        DataType::Struct(members) if !members.is_empty() => {
            DataType::Struct(members.iter().map(child).collect::<std::result::Result<Fields, E>>()?)
        }
        DataType::Map(entry, sorted) => DataType::Map(child(entry)?, *sorted),
        DataType::List(item) => DataType::List(child(item)?),
        DataType::LargeList(item) => DataType::LargeList(child(item)?),
        DataType::FixedSizeList(item, size) => DataType::FixedSizeList(child(item)?, *size),
        DataType::ListView(item) => DataType::ListView(child(item)?),
        DataType::LargeListView(item) => DataType::LargeListView(child(item)?),
        _ => return change(field),
    };
    Ok(field.clone().with_data_type(data_type))
}

/// The simplest type with the same values: no dictionaries, views or large offsets.
pub(crate) fn simplest(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Dictionary(_, values) => simplest(values),
        DataType::RunEndEncoded(_, values) => simplest(values.data_type()),
        DataType::LargeUtf8 | DataType::Utf8View => DataType::Utf8,
        DataType::LargeBinary | DataType::BinaryView => DataType::Binary,
        DataType::Float16 => DataType::Float32,
        DataType::Decimal32(precision, scale) | DataType::Decimal64(precision, scale) => {
            DataType::Decimal128(*precision, *scale)
        }
        DataType::Decimal256(precision @ ..=38, scale) => DataType::Decimal128(*precision, *scale),
        other => item_of(other).map_or_else(|| other.clone(), |item| DataType::List(Arc::clone(item))),
    }
}

/// As `simplest`, for formats without unsigned numbers.
pub(crate) fn simplest_signed(data_type: &DataType) -> DataType {
    match simplest(data_type) {
        DataType::UInt8 | DataType::UInt16 => DataType::Int32,
        DataType::UInt32 => DataType::Int64,
        DataType::UInt64 => DataType::Decimal128(20, 0),
        DataType::Date64 => DataType::Timestamp(arrow::datatypes::TimeUnit::Millisecond, None),
        other => other,
    }
}
