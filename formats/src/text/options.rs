use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use serde::{Deserialize, Serialize};

use super::spelling::{SPELLING_KEY, Spelling};
use crate::{Error, Result};

/// What a text file cannot say about itself.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TextOptions {
    /// A label from the WHATWG Encoding Standard. UTF-8 by default.
    pub encoding: Option<String>,
    pub delimiter: Option<char>,
    /// Whether `"` is a character like any other.
    pub no_quotes: bool,
    /// The line of the header, from 1. With 0 there is none, and the columns are `c1`, `c2` and so on.
    pub header_line: Option<u64>,
    /// Unquoted text that stands for NULL, as nothing does.
    pub nulls: Vec<String>,
    /// Columns whose type is known. The first of a name counts, and case does not.
    #[serde(skip)]
    pub known_fields: Vec<FieldRef>,
    /// Where malformed rows go, instead of being errors.
    #[serde(skip)]
    pub rejects: Option<Arc<Rejects>>,
}

impl TextOptions {
    pub(super) fn known_field(&self, name: &str) -> Option<Field> {
        let alike = || self.known_fields.iter().filter(|field| field.name().to_lowercase() == name.to_lowercase());
        // An exact match wins only between columns that differ in case alone; a declared type comes first.
        let declared = alike().find(|field| is_declared(field));
        let known = declared.or_else(|| alike().find(|field| field.name() == name)).or_else(|| alike().next())?;
        Some(known.as_ref().clone().with_name(name).with_nullable(true))
    }
}

/// Marks a field whose type the user gave, so that `007` may become 7.
const DECLARED_KEY: &str = "cloakroom.declared";

pub fn is_declared(field: &Field) -> bool {
    field.metadata().contains_key(DECLARED_KEY)
}

/// Reads a type as users write it: `text`, `int`, `float`, `bool`, `decimal(12,2)`, `date`, `timestamp`, or
/// one of the last two with a strftime pattern, as in `date(%d/%m/%Y)`.
pub fn declared_field(name: &str, written: &str) -> Result<FieldRef> {
    let (kind, detail) = match written.strip_suffix(')').and_then(|rest| rest.split_once('(')) {
        Some((kind, detail)) => (kind, Some(detail)),
        None => (written, None),
    };
    let decimal = |detail: &str| {
        let (precision, scale) = detail.split_once(',')?;
        let (precision, scale) = (precision.trim().parse().ok()?, scale.trim().parse::<u8>().ok()?);
        ((1..=38).contains(&precision) && scale <= precision).then_some(DataType::Decimal128(precision, scale as i8))
    };
    let field = match (kind.trim().to_lowercase().as_str(), detail) {
        ("date" | "timestamp", Some(pattern)) => Spelling::moment(pattern).map(|spelling| spelling.field(name)),
        ("decimal", Some(detail)) => decimal(detail).map(|data_type| Field::new(name, data_type, true)),
        (kind, None) => match kind {
            "text" | "string" | "varchar" | "utf8" => Some(DataType::Utf8),
            "int" | "integer" | "bigint" | "int64" => Some(DataType::Int64),
            "float" | "double" | "float64" => Some(DataType::Float64),
            "bool" | "boolean" => Some(DataType::Boolean),
            "date" => Some(DataType::Date32),
            "timestamp" => Some(DataType::Timestamp(TimeUnit::Microsecond, None)),
            _ => None,
        }
        .map(|data_type| Field::new(name, data_type, true)),
        _ => None,
    };
    let cause =
        "its type must be text, int, float, bool, decimal(p,s), date, timestamp, date(PATTERN) or timestamp(PATTERN)";
    let mut field = field.ok_or_else(|| Error::Column { column: name.into(), cause: cause.into() })?;
    field.metadata_mut().insert(DECLARED_KEY.into(), "true".into());
    Ok(Arc::new(field))
}

/// Whether the field's type is a guess from text.
pub fn was_inferred(field: &Field) -> bool {
    field.metadata().contains_key(SPELLING_KEY) && !is_declared(field)
}

/// Past this, the file is not in the format at all.
const MOST_REJECTED_BYTES: usize = 64 << 20;

/// Rows that were set aside. Reading a split twice records its rows once.
#[derive(Default)]
pub struct Rejects(Mutex<Rejected>);

#[derive(Default)]
struct Rejected {
    /// By file and line.
    rows: BTreeMap<(usize, u64), RejectedRow>,
    bytes: usize,
}

#[derive(Clone)]
pub struct RejectedRow {
    pub file: String,
    pub line: u64,
    pub cause: String,
    pub text: String,
}

impl Rejects {
    /// `file_number` tells apart files whose names are shown alike.
    pub(super) fn add(&self, file_number: usize, row: RejectedRow) -> Result<()> {
        let Rejected { rows, bytes } = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (line, size) = (row.line, row.text.len() + row.file.len() + 200);
        if rows.insert((file_number, line), row).is_none() {
            *bytes += size;
        }
        match *bytes <= MOST_REJECTED_BYTES {
            true => Ok(()),
            false => Err(Error::AtLine {
                line,
                cause: "over 64 MiB of rows are malformed; check the delimiter and the header".into(),
            }),
        }
    }

    pub fn rows(&self) -> Vec<RejectedRow> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).rows.values().cloned().collect()
    }
}
