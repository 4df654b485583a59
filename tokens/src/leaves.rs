//! The leaves of nested columns. A path names struct fields, and a map's `key` or `value`. Lists add nothing
//! to a path: `phones.number` is that field of every item.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, nullif};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};

use crate::{Error, Result};

pub const MAP_PARTS: [&str; 2] = ["key", "value"];

/// A column that is not nested, or the innermost part of one that is.
#[derive(Clone, Debug)]
pub struct Leaf {
    pub path: Vec<String>,
    pub field: FieldRef,
    /// Whether it lies in a list or a map, so that a row has any number of them.
    pub repeated: bool,
}

impl Leaf {
    pub fn name(&self) -> String {
        self.path.join(".")
    }
}

pub fn leaves(schema: &Schema) -> Vec<Leaf> {
    fn collect(field: &FieldRef, path: Vec<String>, repeated: bool, found: &mut Vec<Leaf>) {
        let mut descend =
            |name: &str, child, repeated| collect(child, [&path[..], &[name.to_owned()]].concat(), repeated, found);
        match field.data_type() {
            DataType::Struct(fields) => fields.iter().for_each(|child| descend(child.name(), child, repeated)),
            DataType::Map(entries, _) => {
                MAP_PARTS.iter().zip(entry_fields(entries)).for_each(|(name, child)| descend(name, child, true))
            }
            other => match item_field(other) {
                Some(item) => collect(item, path, true, found),
                None => found.push(Leaf { path, field: Arc::clone(field), repeated }),
            },
        }
    }
    let mut found = Vec::new();
    schema.fields().iter().for_each(|field| collect(field, vec![field.name().clone()], false, &mut found));
    found
}

fn item_field(data_type: &DataType) -> Option<&FieldRef> {
    match data_type {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => Some(item),
        DataType::ListView(item) | DataType::LargeListView(item) => Some(item),
        _ => None,
    }
}

fn entry_fields(entries: &Field) -> &[FieldRef] {
    match entries.data_type() {
        DataType::Struct(fields) => fields,
        _ => &[],
    }
}

/// Changes a leaf: takes its values, and gives its new field and values.
pub type Change<'a> = &'a dyn Fn(&Field, &ArrayRef) -> Result<(Field, ArrayRef)>;

/// Replaces the leaf at `path`, counted from below `field`, and leaves its siblings as they are.
pub fn change_leaf(field: &Field, values: &ArrayRef, path: &[String], change: Change) -> Result<(Field, ArrayRef)> {
    let changed: ArrayRef = match field.data_type() {
        DataType::Struct(fields) => {
            let names = fields.iter().map(|field| field.name().as_str());
            Arc::new(change_member(values.as_struct(), names, path, change)?)
        }
        DataType::List(item) => change_items::<i32>(item, values, path, change)?,
        DataType::LargeList(item) => change_items::<i64>(item, values, path, change)?,
        DataType::ListView(item) | DataType::LargeListView(item) => {
            let list = change_items::<i64>(item, &cast(values, &DataType::LargeList(Arc::clone(item)))?, path, change)?;
            let item = item_field(list.data_type()).cloned().ok_or(Error::Conversion)?;
            let small = matches!(field.data_type(), DataType::ListView(_));
            cast(&list, &if small { DataType::ListView(item) } else { DataType::LargeListView(item) })?
        }
        DataType::FixedSizeList(item, size) => {
            let (list, width) = (values.as_fixed_size_list(), *size as usize);
            let items = hide(list.values(), list.nulls().map(|nulls| nulls.expand(width)).as_ref())?;
            let (item, items) =
                change_leaf(item, &items, path, change).map_err(|error| error.renumber(|item| item / width))?;
            Arc::new(FixedSizeListArray::try_new_with_length(
                item.into(),
                *size,
                items,
                list.nulls().cloned(),
                list.len(),
            )?)
        }
        DataType::Map(entry, sorted) => {
            let map = values.as_map();
            let (offsets, entries) = trim(map.offsets(), map.entries());
            let entries = change_member(entries.as_struct(), MAP_PARTS.into_iter(), path, change)
                .map_err(|error| locate(error, &offsets))?;
            let entry = entry.as_ref().clone().with_data_type(entries.data_type().clone());
            Arc::new(MapArray::try_new(entry.into(), offsets, entries, map.nulls().cloned(), *sorted)?)
        }
        _ => return change(field, values),
    };
    Ok((field.clone().with_data_type(changed.data_type().clone()), changed))
}

fn change_member<'a>(
    parent: &StructArray,
    mut names: impl Iterator<Item = &'a str>,
    path: &[String],
    change: Change,
) -> Result<StructArray> {
    let (name, rest) = path.split_first().ok_or(Error::Conversion)?;
    let at = names.position(|candidate| candidate == name).ok_or(Error::Conversion)?;
    let (mut fields, mut members) = (parent.fields().to_vec(), parent.columns().to_vec());
    let (field, member) = change_leaf(&fields[at], &hide(&members[at], parent.nulls())?, rest, change)?;
    (fields[at], members[at]) = (field.into(), member);
    Ok(StructArray::try_new(Fields::from(fields), members, parent.nulls().cloned())?)
}

fn change_items<O: OffsetSizeTrait>(
    item: &Field,
    values: &ArrayRef,
    path: &[String],
    change: Change,
) -> Result<ArrayRef> {
    let list = values.as_list::<O>();
    let (offsets, items) = trim(list.offsets(), list.values());
    let (item, items) = change_leaf(item, &items, path, change).map_err(|error| locate(error, &offsets))?;
    Ok(Arc::new(GenericListArray::try_new(item.into(), offsets, items, list.nulls().cloned())?))
}

/// What lies under a NULL parent is arbitrary, and need not be a fit value or token.
fn hide(values: &ArrayRef, parent_nulls: Option<&NullBuffer>) -> Result<ArrayRef> {
    match parent_nulls.filter(|nulls| nulls.null_count() > 0 && !values.data_type().is_null()) {
        Some(nulls) => Ok(nullif(values, &BooleanArray::new(!nulls.inner(), None))?),
        None => Ok(Arc::clone(values)),
    }
}

/// Drops the items outside a slice.
fn trim<O: OffsetSizeTrait>(offsets: &OffsetBuffer<O>, items: &dyn Array) -> (OffsetBuffer<O>, ArrayRef) {
    let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
    let from_zero = OffsetBuffer::new(offsets.iter().map(|&offset| offset - first).collect());
    (from_zero, items.slice(first.as_usize(), (last - first).as_usize()))
}

/// Turns an item's position into its row.
fn locate<O: OffsetSizeTrait>(error: Error, offsets: &OffsetBuffer<O>) -> Error {
    error.renumber(|item| offsets.partition_point(|offset| offset.as_usize() <= item) - 1)
}

/// The values of the leaf at `path`, counted from below `field`.
pub fn leaf_values(field: &Field, values: &ArrayRef, path: &[String]) -> Result<ArrayRef> {
    let found = std::cell::OnceCell::new();
    change_leaf(field, values, path, &|leaf, values| {
        Ok((leaf.clone(), Arc::clone(found.get_or_init(|| Arc::clone(values)))))
    })?;
    found.into_inner().ok_or(Error::Conversion)
}

/// For each row, whether `test` holds for any of its values of the leaf at `path`.
pub fn rows_where(
    field: &Field,
    values: &ArrayRef,
    path: &[String],
    test: &dyn Fn(&ArrayRef) -> Result<BooleanArray>,
) -> Result<BooleanArray> {
    let mark = |leaf: &Field, values: &ArrayRef| {
        Ok((leaf.clone().with_data_type(DataType::Boolean), Arc::new(test(values)?) as ArrayRef))
    };
    any_in_each_row(&change_leaf(field, values, path, &mark)?.1, path)
}

fn any_in_each_row(marks: &ArrayRef, path: &[String]) -> Result<BooleanArray> {
    let member = |parent: &StructArray, at: Option<usize>| {
        any_in_each_row(parent.column(at.ok_or(Error::Conversion)?), &path[1..])
    };
    let of_lists = |items: BooleanArray, ends: Vec<usize>| {
        ends.windows(2).map(|ends| items.slice(ends[0], ends[1] - ends[0]).has_true()).collect()
    };
    let found: Vec<bool> = match marks.data_type() {
        DataType::Struct(fields) => {
            member(marks.as_struct(), fields.find(&path[0]).map(|(at, _)| at))?.values().iter().collect()
        }
        DataType::Map(..) => {
            let entries = member(marks.as_map().entries(), MAP_PARTS.iter().position(|part| *part == path[0]))?;
            of_lists(entries, marks.as_map().offsets().iter().map(|&end| end as usize).collect())
        }
        other if let Some(item) = item_field(other) => {
            let lists = cast(marks, &DataType::LargeList(Arc::clone(item)))?;
            let lists = lists.as_list::<i64>();
            of_lists(any_in_each_row(lists.values(), path)?, lists.offsets().iter().map(|&end| end as usize).collect())
        }
        _ => marks.as_boolean().values().iter().collect(),
    };
    Ok(found.into_iter().enumerate().map(|(row, is_found)| Some(is_found && marks.is_valid(row))).collect())
}
