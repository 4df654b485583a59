//! Rows of JSON, turned on their side: a tree with a column of cells at each leaf.
//!
//! Arrow's own JSON reader rounds `1.5` into an integer column and a long number into a float, without a
//! word. Here a number stays text until its type is known to hold it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::mem::discriminant;
use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, StructArray, new_null_array};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, Fields};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::cells::{self, Guess, Syntax};
use super::dialect::{MOST_COLUMNS, looks_like_data};
use crate::Result;

const DEEPEST: usize = 32;
const TOO_MANY_KEYS: &str = "the rows have over 20,000 different keys";

/// The values at one place in the rows. `present` has an entry for each; the rest depends on their kind.
#[derive(Default)]
pub struct Node<'a> {
    present: Vec<bool>,
    /// Each value that is present, as written.
    written: Vec<&'a str>,
    /// Whether any row so far had a backslash. Few do, and then no cell needs to be searched for one.
    may_escape: bool,
    kind: Kind<'a>,
}

#[derive(Default)]
enum Kind<'a> {
    #[default]
    Unseen,
    Scalars,
    /// Values of several kinds, which only text can hold.
    Mixed,
    Lists(Vec<usize>, Box<Node<'a>>),
    Objects(Members<Node<'a>>),
}

/// In the order first seen.
#[derive(Clone)]
pub struct Members<T> {
    list: Vec<(String, T)>,
    places: HashMap<String, usize>,
}

impl<T> Default for Members<T> {
    fn default() -> Self {
        Self { list: Vec::new(), places: HashMap::new() }
    }
}

impl<T: Default> Members<T> {
    /// Rows mostly repeat their order of keys, so `likely` saves a hash. `None` if there are too many.
    fn entry(&mut self, name: &str, likely: usize) -> Option<&mut T> {
        let at = match self.list.get(likely) {
            Some((known, _)) if known == name => likely,
            _ if let Some(&at) = self.places.get(name) => at,
            _ if self.list.len() == MOST_COLUMNS => return None,
            _ => {
                self.places.insert(name.to_owned(), self.list.len());
                self.list.push((name.to_owned(), T::default()));
                self.list.len() - 1
            }
        };
        Some(&mut self.list[at].1)
    }
}

/// An object's entries, in order, with their values unparsed.
pub struct Entries<'a>(Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Entries<'a> {
    pub fn parse(json: &'a str) -> Option<Self> {
        serde_json::from_str(json).ok()
    }
}

impl<'de> Deserialize<'de> for Entries<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Key<'a>(#[serde(borrow)] Cow<'a, str>);
        struct Collect;
        impl<'de> Visitor<'de> for Collect {
            type Value = Entries<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<Entries<'de>, A::Error> {
                let mut entries = Vec::with_capacity(16);
                while let Some((Key(key), value)) = map.next_entry()? {
                    entries.push((key, value));
                }
                Ok(Entries(entries))
            }
        }
        deserializer.deserialize_map(Collect)
    }
}

impl<'a> Node<'a> {
    pub fn push_row(&mut self, line: &str, entries: Entries<'a>) -> std::result::Result<(), String> {
        self.may_escape |= memchr::memchr(b'\\', line.as_bytes()).is_some();
        self.push_members(entries, 0)?;
        self.present.push(true);
        if let Kind::Mixed = self.kind { Err(TOO_MANY_KEYS.into()) } else { Ok(()) }
    }

    fn push_members(&mut self, entries: Entries<'a>, depth: usize) -> std::result::Result<(), String> {
        let (row, may_escape) = (self.present.len(), self.may_escape);
        let Kind::Objects(members) = self.settle(Kind::Objects(Members::default())) else { return Ok(()) };
        for (at, (key, value)) in entries.0.into_iter().enumerate() {
            let Some(member) = members.entry(&key, at) else {
                self.kind = Kind::Mixed;
                break;
            };
            if member.present.len() > row {
                return Err("an object has the same key twice".into());
            }
            member.present.resize(row, false);
            member.may_escape = may_escape;
            member.push(value.get(), depth + 1)?;
        }
        Ok(())
    }

    fn push(&mut self, json: &'a str, depth: usize) -> std::result::Result<(), String> {
        let may_escape = self.may_escape;
        let invalid = || "a string has an invalid escape".to_owned();
        match json.as_bytes().first() {
            _ if depth > DEEPEST => return Err("the row is nested over 32 deep".into()),
            Some(b'n') => {
                self.present.push(false);
                return Ok(());
            }
            Some(b'{') => self.push_members(Entries::parse(json).ok_or_else(invalid)?, depth)?,
            Some(b'[') => {
                if let Kind::Lists(lengths, items) = self.settle(Kind::Lists(Vec::new(), Box::default())) {
                    let values: Vec<&RawValue> = serde_json::from_str(json).map_err(|_| invalid())?;
                    lengths.push(values.len());
                    items.may_escape = may_escape;
                    values.into_iter().try_for_each(|value| items.push(value.get(), depth + 1))?;
                }
            }
            _ if matches!(self.kind, Kind::Scalars) => {}
            _ => drop(self.settle(Kind::Scalars)),
        }
        self.written.push(json);
        self.present.push(true);
        Ok(())
    }

    /// The node's kind, once it has also seen a value of `kind`.
    fn settle(&mut self, kind: Kind<'a>) -> &mut Kind<'a> {
        if let Kind::Unseen = self.kind {
            self.kind = kind;
        } else if discriminant(&self.kind) != discriminant(&kind) {
            self.kind = Kind::Mixed;
        }
        &mut self.kind
    }

    pub fn shape(&self) -> Shape {
        match &self.kind {
            Kind::Unseen => Shape::Unseen,
            Kind::Mixed => Shape::Mixed,
            Kind::Scalars => {
                let mut guess = Guess::default();
                self.written
                    .iter()
                    .filter_map(|json| cell(json, self.may_escape))
                    .for_each(|(text, syntax)| guess.observe(&text, syntax));
                Shape::Scalar(guess)
            }
            Kind::Lists(_, items) => Shape::List(Box::new(items.shape())),
            Kind::Objects(members) => {
                let list = members.list.iter().map(|(name, member)| (name.clone(), member.shape())).collect();
                Shape::Object(Members { list, places: members.places.clone() })
            }
        }
    }

    /// The member that `fields` has no place for, and the first row that has it.
    pub fn unknown_member(&self, fields: &Fields) -> Option<(&str, usize)> {
        let Kind::Objects(members) = &self.kind else { return None };
        let known = fields.iter().filter(|field| members.places.contains_key(field.name())).count();
        let (name, member) =
            members.list.iter().filter(|_| known < members.list.len()).find(|(name, _)| fields.find(name).is_none())?;
        Some((name, member.present.iter().position(|&present| present).unwrap_or(0)))
    }

    /// The member `field` of these `rows` objects. The error is the first row that does not fit.
    pub fn build_member(&self, field: &Field, rows: usize, guessed: bool) -> std::result::Result<ArrayRef, usize> {
        match &self.kind {
            Kind::Objects(members) if let Some(&at) = members.places.get(field.name()) => {
                members.list[at].1.build(field, rows, guessed)
            }
            _ => Ok(new_null_array(field.data_type(), rows)),
        }
    }

    fn build(&self, field: &Field, rows: usize, guessed: bool) -> std::result::Result<ArrayRef, usize> {
        let present = || (0..rows).map(|row| self.present.get(row) == Some(&true));
        let first_present = present().position(|present| present).unwrap_or(0);
        let nulls = || Some(NullBuffer::from_iter(present()));
        match (&self.kind, field.data_type()) {
            (Kind::Unseen, data_type) => Ok(new_null_array(data_type, rows)),
            (kind, data_type)
                if data_type == &DataType::Utf8 || (matches!(kind, Kind::Scalars) && !data_type.is_nested()) =>
            {
                // A guess that a column is numbers does not hold for `"12"`, nor that it is dates for `""`.
                let takes = |(text, syntax): &(Cow<str>, Syntax)| {
                    !guessed
                        || data_type == &DataType::Utf8
                        || *syntax == Syntax::Bare
                        || (data_type.is_temporal() && !text.is_empty())
                };
                let (mut values, mut cells) = (self.written.iter(), Vec::with_capacity(rows));
                for (row, present) in present().enumerate() {
                    let json = present.then(|| values.next()).flatten();
                    cells.push(
                        json.map(|json| cell(json, self.may_escape).filter(takes).map(|(text, _)| text).ok_or(row))
                            .transpose()?,
                    );
                }
                cells::build(field, guessed, cells.iter().map(Option::as_deref))
            }
            (Kind::Lists(lengths, items), DataType::List(item)) => {
                let mut lengths = lengths.iter().copied();
                let offsets = OffsetBuffer::<i32>::from_lengths(
                    present().map(|present| present.then(|| lengths.next()).flatten().unwrap_or(0)),
                );
                let row_of = |at: usize| offsets.partition_point(|&offset| offset as usize <= at) - 1;
                let values = items.build(item, offsets[rows] as usize, guessed).map_err(row_of)?;
                Ok(Arc::new(ListArray::try_new(Arc::clone(item), offsets, values, nulls()).map_err(|_| first_present)?))
            }
            (Kind::Objects(_), DataType::Struct(fields)) => {
                if let Some((_, row)) = self.unknown_member(fields) {
                    return Err(row);
                }
                let members = fields
                    .iter()
                    .map(|member| self.build_member(member, rows, guessed))
                    .collect::<std::result::Result<_, _>>()?;
                Ok(Arc::new(
                    StructArray::try_new_with_length(fields.clone(), members, nulls(), rows)
                        .map_err(|_| first_present)?,
                ))
            }
            _ => Err(first_present),
        }
    }
}

/// A string's text, or any other value as it is written. `None` for a string with an invalid escape.
#[inline(always)]
fn cell(json: &str, may_escape: bool) -> Option<(Cow<'_, str>, Syntax)> {
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(text) if may_escape && text.contains('\\') => {
            Some((Cow::Owned(serde_json::from_str(json).ok()?), Syntax::Quoted))
        }
        Some(text) => Some((text.into(), Syntax::Quoted)),
        None => Some((json.into(), Syntax::Bare)),
    }
}

/// What the rows seen so far say of the type at one place.
#[derive(Clone, Default)]
pub enum Shape {
    #[default]
    Unseen,
    Mixed,
    Scalar(Guess),
    List(Box<Shape>),
    Object(Members<Shape>),
}

impl Shape {
    pub fn merge(&mut self, other: Self) {
        match (&mut *self, other) {
            (_, Self::Unseen) => {}
            (Self::Unseen, theirs) => *self = theirs,
            (Self::Scalar(ours), Self::Scalar(theirs)) => ours.merge(theirs),
            (Self::List(ours), Self::List(theirs)) => ours.merge(*theirs),
            (Self::Object(ours), Self::Object(theirs)) => {
                let mut members = theirs.list.into_iter().enumerate();
                if members
                    .try_for_each(|(at, (name, member))| ours.entry(&name, at).map(|ours| ours.merge(member)))
                    .is_none()
                {
                    *self = Self::Mixed;
                }
            }
            _ => *self = Self::Mixed,
        }
    }

    /// Whether these are objects whose keys are data, such as addresses or ids. As names they would stay clear.
    pub fn has_data_for_keys(&self) -> bool {
        self.members().iter().any(|(name, _)| looks_like_data(name))
    }

    pub fn is_unsettled(&self) -> bool {
        match self {
            Self::Unseen => true,
            Self::Mixed => false,
            Self::Scalar(guess) => guess.is_unsettled(false),
            Self::List(item) => item.is_unsettled(),
            Self::Object(members) => members.list.iter().any(|(_, member)| member.is_unsettled()),
        }
    }

    pub fn members(&self) -> &[(String, Shape)] {
        if let Self::Object(members) = self { &members.list } else { &[] }
    }

    pub fn field(&self, name: &str) -> Result<Field> {
        let data_type = match self {
            Self::Unseen | Self::Mixed => DataType::Utf8,
            Self::Object(members) if members.list.is_empty() || self.has_data_for_keys() => DataType::Utf8,
            Self::Scalar(guess) => return guess.field(name, false),
            Self::List(item) => DataType::List(Arc::new(item.field(name)?.with_name("item"))),
            Self::Object(members) => {
                DataType::Struct(members.list.iter().map(|(name, member)| member.field(name)).collect::<Result<_>>()?)
            }
        };
        Ok(Field::new(name, data_type, true))
    }
}
