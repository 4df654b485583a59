//! Masks: what a user sees who may know something of a value, but not the value.

use std::fmt;
use std::num::{NonZeroU8, NonZeroU32, NonZeroU64};
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::*;
use chrono::{Datelike, NaiveDate};
use cloakroom_keys::Key;
use hmac::Mac;
use serde::{Deserialize, Serialize};

use crate::convert::{bytes_to_text, convert, has_spelling, is_text, plain_type, relabel, to_bytes, to_text};
use crate::ranged::per_day;
use crate::text::hash::hash;
use crate::text::is_separator;
use crate::{Error, Result, Step};

const HIDDEN: &str = "****";
/// HIPAA's safe harbor puts all ages over 89 in one group.
const OLDEST_AGE: u32 = 90;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mask {
    Last(NonZeroU8),
    First(NonZeroU8),
    /// Moves a date by up to `days` either way, by an amount that is fixed for each value of the column `by`.
    Shift {
        days: NonZeroU32,
        by: String,
    },
    Bucket(NonZeroU64),
    Year,
    Age,
    Hash,
    /// The token, as an ordinary value.
    Token,
    Redact,
    Null,
}

/// What some masks need besides the column.
pub struct MaskInputs<'a> {
    pub today: NaiveDate,
    /// For `shift`: each row's offset, from [`shift_offsets`].
    pub offsets: Option<&'a Int32Array>,
}

impl Mask {
    /// Whether a join on the result can only mean a join on the values behind it. The other masks give
    /// numbers and dates that someone may well want to compare as they are.
    pub fn identifies(&self) -> bool {
        !matches!(self, Self::Shift { .. } | Self::Bucket(_) | Self::Year | Self::Age)
    }

    /// Masks the step's leaf in a column of tokens. Whether this fails depends on types, never on values, so
    /// trying it on an empty column checks a grant.
    pub fn apply(
        &self,
        step: &Step,
        field: &Field,
        tokens: &ArrayRef,
        inputs: &MaskInputs,
    ) -> Result<(Field, ArrayRef)> {
        step.change(field, tokens, |leaf, tokens| {
            let masked = self.mask_leaf(step, tokens, inputs)?;
            let is_map_key =
                step.leaf.repeated && !leaf.is_nullable() && step.leaf.path.last().is_some_and(|name| name == "key");
            if is_map_key && *self == Self::Null {
                return Err(Error::Options("the keys of a map cannot be NULL; use redact".into()));
            }
            Ok((Field::new(leaf.name(), masked.data_type().clone(), !is_map_key), masked))
        })
    }

    fn mask_leaf(&self, step: &Step, tokens: &ArrayRef, inputs: &MaskInputs) -> Result<ArrayRef> {
        let (element, source) = (&step.element, plain_type(step.leaf.field.data_type()));
        let clear = || element.reveal(tokens, source);
        // Text under a `date` or `integer` element holds dates or integers.
        let typed = || if is_text(source) { element.reveal(tokens, &element.scheme().value_type()) } else { clear() };
        let wrong_type = || Error::WrongType { what: format!("the mask {self}"), found: source.clone() };
        let masked: Option<ArrayRef> = match self {
            Self::Token => Some(Arc::clone(tokens)),
            Self::Null => Some(new_null_array(source, tokens.len())),
            Self::Redact => Some(Arc::new(
                (0..tokens.len()).map(|row| tokens.is_valid(row).then_some(HIDDEN)).collect::<StringArray>(),
            )),
            Self::Hash => Some(Arc::new(bytes_to_text(hash(&element.mask_key, &to_bytes(&clear()?)?)?)?)),
            Self::First(shown) | Self::Last(shown) => {
                let keeps_shape = element.scheme().keeps_shape();
                let text = match (keeps_shape, has_spelling(source)) {
                    (true, _) => element.reveal(tokens, &DataType::Utf8)?,
                    (false, true) => clear()?,
                    (false, false) => return Err(wrong_type()),
                };
                let window = Window { shown: shown.get().into(), at_end: matches!(self, Self::Last(_)), keeps_shape };
                Some(Arc::new(window.mask(&to_text(&text)?)))
            }
            Self::Bucket(width) => bucket(&typed()?, width.get())?,
            Self::Year => {
                let values = typed()?;
                let new_year = |date: NaiveDate| date.with_ordinal(1).map(Date32Type::from_naive_date);
                let years = map_dates::<Date32Type>(&values, new_year)?;
                years.map(|years| convert(&years, values.data_type())).transpose()?
            }
            Self::Age => {
                map_dates::<Int32Type>(&typed()?, |born| Some(inputs.today.years_since(born)?.min(OLDEST_AGE) as i32))?
            }
            Self::Shift { .. } if step.leaf.repeated => {
                return Err(Error::Options("shift does not reach into lists or maps".into()));
            }
            Self::Shift { .. } => shift(&typed()?, inputs.offsets.ok_or(Error::Conversion)?)?,
        };
        masked.ok_or_else(wrong_type)
    }

    /// Lower ranks show more.
    fn rank(&self) -> (u8, i128, &str) {
        match self {
            Self::Last(shown) => (0, -i128::from(shown.get()), ""),
            Self::First(shown) => (1, -i128::from(shown.get()), ""),
            Self::Shift { days, by } => (2, days.get().into(), by),
            Self::Bucket(width) => (3, width.get().into(), ""),
            Self::Year => (4, 0, ""),
            Self::Age => (5, 0, ""),
            Self::Hash => (6, 0, ""),
            Self::Token => (7, 0, ""),
            Self::Redact => (8, 0, ""),
            Self::Null => (9, 0, ""),
        }
    }
}

/// The fixed order in which masks win when a user has several: the greater shows more.
impl Ord for Mask {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        other.rank().cmp(&self.rank())
    }
}

impl PartialOrd for Mask {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Last(shown) => write!(f, "last({shown})"),
            Self::First(shown) => write!(f, "first({shown})"),
            Self::Shift { days, by } => write!(f, "shift({days}, BY \"{}\")", by.replace('"', "\"\"")),
            Self::Bucket(width) => write!(f, "bucket({width})"),
            simple => f.write_str(&format!("{simple:?}").to_lowercase()),
        }
    }
}

/// For each person, a number of days from `-days` to `days`, never 0. It depends on the clear value alone,
/// so it is the same in every table.
pub fn shift_offsets(key: &Key, days: NonZeroU32, persons: &ArrayRef) -> Result<Int32Array> {
    let keyed = key.hmac().chain_update(days.get().to_be_bytes());
    let days = i64::from(days.get());
    let offset = |person: &[u8]| {
        let digest = keyed.clone().chain_update(person).finalize().into_bytes();
        let offset = (u64::from_be_bytes(digest.as_chunks().0[0]) % (2 * days) as u64) as i64 - days;
        (offset + i64::from(offset >= 0)) as i32
    };
    Ok(to_bytes(persons)?.iter().map(|person| person.map(offset)).collect())
}

/// The characters that `first` or `last` shows. Separators do not count.
struct Window {
    shown: usize,
    at_end: bool,
    /// Where the token shows the layout, so does the mask. Elsewhere it hides the length too.
    keeps_shape: bool,
}

impl Window {
    fn mask(&self, values: &StringArray) -> StringArray {
        let mut out = StringBuilder::with_capacity(values.len(), values.value_data().len());
        let mut masked = String::new();
        for value in values {
            let Some(value) = value else {
                out.append_null();
                continue;
            };
            masked.clear();
            let (before, shown, after) = self.split(value);
            self.hide(before, &mut masked);
            masked.push_str(shown);
            self.hide(after, &mut masked);
            out.append_value(&masked);
        }
        out.finish()
    }

    /// A value that the window would cover is all hidden.
    fn split<'a>(&self, value: &'a str) -> (&'a str, &'a str, &'a str) {
        let mut counted = value.char_indices().filter(|&(_, letter)| counts(letter));
        let mut next = || if self.at_end { counted.next_back() } else { counted.next() };
        let edge = (0..self.shown).map(|_| next()).last().flatten();
        match edge.filter(|_| next().is_some()) {
            Some((start, _)) if self.at_end => (&value[..start], &value[start..], ""),
            Some((start, letter)) => ("", &value[..start + letter.len_utf8()], &value[start + letter.len_utf8()..]),
            None => (value, "", ""),
        }
    }

    fn hide(&self, part: &str, masked: &mut String) {
        if self.keeps_shape {
            masked.extend(part.chars().map(|letter| if counts(letter) { '*' } else { letter }));
        } else if !part.is_empty() {
            masked.push_str(HIDDEN);
        }
    }
}

fn counts(letter: char) -> bool {
    !(letter.is_ascii() && is_separator(letter as u8))
}

/// Rounds down to a multiple of `width`. A result below the type's range is NULL. `None` for other types.
fn bucket(values: &ArrayRef, width: u64) -> Result<Option<ArrayRef>> {
    let source = values.data_type();
    let floored: ArrayRef = match source {
        _ if source.is_floating() => {
            let (floats, width) = (cast(values, &DataType::Float64)?, width as f64);
            Arc::new(
                floats.as_primitive::<Float64Type>().unary::<_, Float64Type>(|value| (value / width).floor() * width),
            )
        }
        _ if source.is_numeric() => {
            let scale = match source {
                DataType::Decimal32(_, scale)
                | DataType::Decimal64(_, scale)
                | DataType::Decimal128(_, scale)
                | DataType::Decimal256(_, scale) => (*scale).clamp(0, 38),
                _ => 0,
            };
            let wide = DataType::Decimal128(38, scale);
            let step = i128::from(width).saturating_mul(10i128.pow(scale as u32));
            let floor = |value: i128| value.checked_sub(value.rem_euclid(step));
            Arc::new(
                cast(values, &wide)?
                    .as_primitive::<Decimal128Type>()
                    .unary_opt::<_, Decimal128Type>(floor)
                    .with_data_type(wide),
            )
        }
        _ => return Ok(None),
    };
    Ok(Some(cast(&floored, source)?))
}

/// The numbers behind dates or timestamps, and how many make a day. `None` for other types.
fn ticks(values: &ArrayRef) -> Result<Option<(Int64Array, i64)>> {
    let per_day = match values.data_type() {
        DataType::Date32 => 1,
        DataType::Date64 => per_day(TimeUnit::Millisecond),
        DataType::Timestamp(unit, _) => per_day(*unit),
        _ => return Ok(None),
    };
    Ok(Some((cast(values, &DataType::Int64)?.as_primitive().clone(), per_day as i64)))
}

/// Applies `change` to each value's day, in UTC.
fn map_dates<T: ArrowPrimitiveType>(
    values: &ArrayRef,
    change: impl Fn(NaiveDate) -> Option<T::Native>,
) -> Result<Option<ArrayRef>> {
    Ok(ticks(values)?.map(|(ticks, per_day)| {
        let day = |tick: i64| NaiveDate::from_epoch_days(tick.div_euclid(per_day).try_into().ok()?);
        Arc::new(ticks.unary_opt::<_, T>(|tick| change(day(tick)?))) as ArrayRef
    }))
}

fn shift(values: &ArrayRef, offsets: &Int32Array) -> Result<Option<ArrayRef>> {
    let Some((ticks, per_day)) = ticks(values)? else { return Ok(None) };
    let moved = |(tick, days): (Option<i64>, Option<i32>)| tick?.checked_add(per_day.checked_mul(days?.into())?);
    let shifted: ArrayRef = Arc::new(ticks.iter().zip(offsets).map(moved).collect::<Int64Array>());
    let storage = if per_day == 1 { DataType::Int32 } else { DataType::Int64 };
    relabel(&cast(&shifted, &storage)?, values.data_type()).map(Some)
}
