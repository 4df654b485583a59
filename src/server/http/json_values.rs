//! Finds the values in a JSON request, and writes the answer as the same text with those values replaced. Everything
//! else, big numbers included, thus comes back as it was.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringBuilder};
use serde::de::{self, Deserializer};
use serde_json::value::RawValue;

use crate::error::refuse;
use crate::sql::token_as_text;
use crate::{Error, Fault, Result};

pub const MOST_VALUES: usize = 1_000_000;
const DEEPEST: usize = 32;

/// The values of each column, and where each is in the text.
pub struct Found<'a> {
    text: &'a str,
    /// In small letters, with dots between the names of nested members.
    paths: Vec<String>,
    columns: Vec<StringBuilder>,
    is_seen: Vec<bool>,
    /// In the text's order: each value, its column, and its record.
    places: Vec<(&'a str, u32, u32)>,
}

impl<'a> Found<'a> {
    pub fn in_values(values: &'a RawValue) -> Result<Self> {
        let (mut found, mut row) = (Self::new(values, vec![String::new()]), 0);
        each_item(values, "values", |value| {
            row += 1;
            match value.get().as_bytes()[0] {
                b'[' | b'{' => refuse!("value {row} is not a string, a number or null"),
                _ => found.add(value, 0, row),
            }
        })?;
        Ok(found)
    }

    pub fn in_records(records: &'a RawValue, columns: &[&str]) -> Result<Self> {
        let (mut found, mut row) = (Self::new(records, columns.iter().map(|name| name.to_lowercase()).collect()), 0);
        if found.paths.iter().collect::<std::collections::HashSet<_>>().len() < columns.len() {
            refuse!("a column is named twice");
        }
        each_item(records, "records", |record| {
            row += 1;
            if record.get().starts_with('{') {
                found.walk(record, "", None, row, 0)
            } else {
                refuse!("record {row} is not an object")
            }
        })?;
        match found.is_seen.iter().position(|is_seen| !is_seen && row > 0) {
            Some(missing) => refuse!("no record has the column {:?}", columns[missing]),
            None => Ok(found),
        }
    }

    pub fn take_columns(&mut self) -> Vec<ArrayRef> {
        self.columns.iter_mut().map(|column| Arc::new(column.finish()) as ArrayRef).collect()
    }

    /// The number of the record or value that is a column's `row`.
    pub fn record_of(&self, column: usize, row: usize) -> u32 {
        self.places.iter().filter(|place| place.1 as usize == column).nth(row).map_or(0, |place| place.2)
    }

    /// `{"name": …}`, around the text with `converted` in place of the values.
    pub fn answer<'c>(&self, opening: &str, converted: impl Iterator<Item = &'c ArrayRef>) -> Result<Vec<u8>> {
        let converted = converted.map(token_as_text).collect::<std::result::Result<Vec<_>, _>>()?;
        let mut values: Vec<_> = converted.iter().map(|column| column.as_string::<i32>().iter()).collect();
        let (mut out, mut copied) = (Vec::with_capacity(self.text.len() + 64), 0);
        out.extend_from_slice(opening.as_bytes());
        for (value, column, _) in &self.places {
            let start = value.as_ptr().addr() - self.text.as_ptr().addr();
            out.extend_from_slice(&self.text.as_bytes()[copied..start]);
            serde_json::to_writer(&mut out, &values[*column as usize].next().flatten())?;
            copied = start + value.len();
        }
        out.extend_from_slice(&self.text.as_bytes()[copied..]);
        out.push(b'}');
        Ok(out)
    }

    fn new(json: &'a RawValue, paths: Vec<String>) -> Self {
        let bytes = json.get().len() / paths.len().max(1);
        let columns = paths.iter().map(|_| StringBuilder::with_capacity(bytes / 12, bytes)).collect();
        Self {
            text: json.get(),
            is_seen: vec![false; paths.len()],
            paths,
            columns,
            places: Vec::with_capacity(bytes / 12),
        }
    }

    /// `column` is the one that covers this value, if any.
    fn walk(
        &mut self,
        value: &'a RawValue,
        path: &str,
        column: Option<usize>,
        record: u32,
        depth: usize,
    ) -> Result<()> {
        match (value.get().as_bytes()[0], column) {
            (b'[' | b'{', _) if depth == DEEPEST => refuse!("record {record} is nested over {DEEPEST} deep"),
            (b'[', _) => each_item(value, "", |item| self.walk(item, path, column, record, depth + 1)),
            (b'{', _) => each(value, |name, member| {
                let path = if depth == 0 { name.to_lowercase() } else { format!("{path}.{}", name.to_lowercase()) };
                let named = self.paths.iter().position(|wanted| *wanted == path).inspect(|&at| self.is_seen[at] = true);
                let mut below = self
                    .paths
                    .iter()
                    .enumerate()
                    .filter(|(_, wanted)| wanted.strip_prefix(&path).is_some_and(|rest| rest.starts_with('.')))
                    .peekable();
                if named.or(column).is_none() && below.peek().is_none() {
                    return Ok(());
                }
                // A parent that is null may well be the right one.
                below.filter(|_| member.get() == "null").for_each(|(at, _)| self.is_seen[at] = true);
                self.walk(member, &path, named.or(column), record, depth + 1)
            }),
            (_, Some(column)) => self.add(value, column, record),
            (b'n', None) => Ok(()),
            // It could be the sensitive member itself, or JSON in a string.
            (_, None) => refuse!("record {record} has a plain value at {path:?}, where a column lies deeper"),
        }
    }

    fn add(&mut self, value: &'a RawValue, column: usize, record: u32) -> Result<()> {
        let text = value.get();
        match text.as_bytes()[0] {
            _ if self.places.len() == MOST_VALUES => return Err(too_many_values()),
            b'n' => self.columns[column].append_null(),
            b't' | b'f' => refuse!("item {record} has a boolean, where a string, a number or null is expected"),
            b'"' if text.contains('\\') => self.columns[column].append_value(serde_json::from_str::<String>(text)?),
            b'"' => self.columns[column].append_value(&text[1..text.len() - 1]),
            // As a float's column would be, so that `123456789.0` has the token of its digits.
            _ => self.columns[column].append_value(text.strip_suffix(".0").unwrap_or(text)),
        }
        self.places.push((text, column as u32, record));
        Ok(())
    }
}

pub fn too_many_values() -> Error {
    Fault::TooLarge.error("a call takes at most 1,000,000 values")
}

fn each_item<'a>(array: &'a RawValue, name: &str, mut visit: impl FnMut(&'a RawValue) -> Result<()>) -> Result<()> {
    if array.get().starts_with('[') { each(array, |_, item| visit(item)) } else { refuse!("{name:?} must be an array") }
}

/// Visits an object's members, repeated names included, or an array's items, and keeps none of them.
fn each<'a>(json: &'a RawValue, visit: impl FnMut(&str, &'a RawValue) -> Result<()>) -> Result<()> {
    struct Each<'f, F>(F, &'f mut Result<()>);

    impl<'a, F: FnMut(&str, &'a RawValue) -> Result<()>> Each<'_, F> {
        fn visit<E: de::Error>(&mut self, name: &str, value: &'a RawValue) -> std::result::Result<(), E> {
            (self.0)(name, value).map_err(|error| {
                *self.1 = Err(error);
                E::custom("")
            })
        }
    }

    impl<'a, F: FnMut(&str, &'a RawValue) -> Result<()>> de::Visitor<'a> for Each<'_, F> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an array or an object")
        }

        fn visit_seq<A: de::SeqAccess<'a>>(mut self, mut items: A) -> std::result::Result<(), A::Error> {
            std::iter::from_fn(|| items.next_element().transpose()).try_for_each(|item| self.visit("", item?))
        }

        fn visit_map<A: de::MapAccess<'a>>(mut self, mut members: A) -> std::result::Result<(), A::Error> {
            let mut members = std::iter::from_fn(|| members.next_entry::<Cow<str>, _>().transpose());
            members.try_for_each(|member| member.and_then(|(name, value)| self.visit(&name, value)))
        }
    }

    let mut visited = Ok(());
    let parsed = serde_json::Deserializer::from_str(json.get()).deserialize_any(Each(visit, &mut visited));
    visited.and_then(|()| Ok(parsed?))
}
