//! Finds rows by the values of their key columns. Tokens are equal just when values are, so nothing is revealed.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Float64Type};
use arrow::row::{OwnedRow, RowConverter, SortField};
use cloakroom_formats::Selection;

use super::{Opened, Tables, Visibility};
use crate::Result;
use crate::catalog::{State, StoredFile, Table};
use crate::error::refuse;
use crate::files::RowPlace;

/// The keys of some files' rows, each as 128 bits of keyed hash.
pub struct KeyIndex<'a> {
    table: &'a Table,
    /// In ascending order.
    columns: Vec<usize>,
    converter: RowConverter,
    hashers: [RandomState; 2],
    places: HashMap<[u64; 2], (u32, u32)>,
    /// The least and the greatest, for skipping splits where there is one column.
    bounds: Option<(OwnedRow, OwnedRow)>,
}

impl<'a> KeyIndex<'a> {
    /// Fails if a key is NULL, or is there twice. Expired rows do not count.
    pub fn of(table: &'a Table, opened: &Opened, columns: &[usize]) -> Result<Self> {
        let columns = Vec::from_iter(std::collections::BTreeSet::from_iter(columns.iter().copied()));
        let field =
            |&column: &usize| SortField::new(comparable_type(opened.dataset.schema().field(column).data_type()));
        let converter = RowConverter::new(columns.iter().map(field).collect())?;
        let mut index =
            Self { table, columns, converter, hashers: Default::default(), places: HashMap::new(), bounds: None };
        let (mut places, mut bounds) = (HashMap::new(), None::<(OwnedRow, OwnedRow)>);
        index.scan(opened, false, |key, is_null, place| {
            if is_null || places.insert(index.hash(key), (place.file as u32, place.row as u32)).is_some() {
                refuse!(
                    "the key {} {}",
                    index.names(),
                    if is_null { "is NULL in a row" } else { "would be the same in two rows" }
                );
            }
            match &mut bounds {
                Some((least, _)) if key < least.row() => *least = key.owned(),
                Some((_, greatest)) if key > greatest.row() => *greatest = key.owned(),
                Some(_) => {}
                None => bounds = Some((key.owned(), key.owned())),
            }
            Ok(())
        })?;
        (index.places, index.bounds) = (places, bounds);
        Ok(index)
    }

    /// Each row of `others` that has one of these keys, and the row here that has it.
    pub fn matches(&self, others: &Opened, with_expired: bool) -> Result<Vec<(RowPlace, RowPlace)>> {
        let mut found = Vec::new();
        if self.bounds.is_some() {
            self.scan(others, with_expired, |key, _, place| {
                found.extend(
                    self.places
                        .get(&self.hash(key))
                        .map(|&(file, row)| (place, RowPlace { file: file as usize, row: row as usize })),
                );
                Ok(())
            })?;
        }
        Ok(found)
    }

    fn scan(
        &self,
        opened: &Opened,
        with_expired: bool,
        mut visit: impl FnMut(arrow::row::Row, bool, RowPlace) -> Result<()>,
    ) -> Result<()> {
        let selection = Selection {
            schema: Arc::new(opened.dataset.schema().project(&self.columns)?),
            columns: self.columns.clone(),
        };
        let visibility =
            Visibility { now: chrono::Utc::now().timestamp_micros(), ttl: self.table.ttl, admits: &|_| true };
        for (file, split) in
            opened.dataset.splits().filter(|(file, split)| !self.rules_out(opened, *file, split.index).unwrap_or(false))
        {
            let mut first = opened.dataset.files[file].first_row(split);
            for batch in opened.dataset.read(file, split, &selection)? {
                let columns = batch?.columns().iter().map(comparable).collect::<Result<Vec<_>>>()?;
                let keys = self.converter.convert_columns(&columns)?;
                let live = opened.overrides[file]
                    .visible(first..first + keys.num_rows() as u64, &visibility)
                    .filter(|_| !with_expired);
                for (row, key) in
                    keys.iter().enumerate().filter(|(row, _)| live.as_ref().is_none_or(|live| live.value(*row)))
                {
                    visit(
                        key,
                        columns.iter().any(|column| column.is_null(row)),
                        RowPlace { file, row: first as usize + row },
                    )?;
                }
                first += keys.num_rows() as u64;
            }
        }
        Ok(())
    }

    fn rules_out(&self, opened: &Opened, file: usize, split: usize) -> Option<bool> {
        let ((least, greatest), [column]) = (self.bounds.as_ref()?, &self.columns[..]) else { return None };
        let stats =
            opened.dataset.files[file].column_stats(*column).filter(|stats| !stats.min.data_type().is_floating())?;
        let bound = |bounds: &ArrayRef| {
            self.converter
                .convert_columns(&[comparable(&bounds.slice(split, 1)).ok().filter(|bound| bound.is_valid(0))?])
                .ok()
        };
        Some(bound(&stats.max)?.row(0) < least.row() || bound(&stats.min)?.row(0) > greatest.row())
    }

    fn hash(&self, key: arrow::row::Row) -> [u64; 2] {
        self.hashers.each_ref().map(|hasher| hasher.hash_one(key.data()))
    }

    fn names(&self) -> String {
        let names: Vec<&str> =
            self.columns.iter().map(|&column| self.table.layout.schema.field(column).name().as_str()).collect();
        format!("({}) of {}", names.join(", "), self.table.name)
    }
}

impl Tables {
    /// Fails unless the primary key of each row of `new` is unique among those and `others`. It blocks.
    pub fn check_unique(&self, table: &Table, new: &[StoredFile], others: &[StoredFile], state: &State) -> Result<()> {
        if table.primary_key.is_empty() || new.is_empty() {
            return Ok(());
        }
        let index =
            KeyIndex::of(table, &self.open_stored(table, new, state)?, &table.key_columns(&table.primary_key)?)?;
        if index.matches(&self.open_stored(table, others, state)?, false)?.is_empty() {
            Ok(())
        } else {
            refuse!("the key {} would be the same in two rows", index.names())
        }
    }
}

fn comparable_type(data_type: &DataType) -> DataType {
    if data_type.is_floating() { DataType::Float64 } else { cloakroom_tokens::plain_type(data_type).clone() }
}

/// The two zeros of a float are one key.
fn comparable(values: &ArrayRef) -> Result<ArrayRef> {
    let values = arrow::compute::cast(values, &comparable_type(values.data_type()))?;
    Ok(values
        .as_primitive_opt::<Float64Type>()
        .map_or(Arc::clone(&values), |floats| Arc::new(floats.unary::<_, Float64Type>(|float| float + 0.0))))
}
