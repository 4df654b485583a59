//! The schemes `integer`, `decimal`, `date` and `timestamp`: a permutation of a range of whole numbers.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::*;

use crate::cipher::{Direction, Domain, Permutation};
use crate::convert::{cast_exactly, convert, finish, is_text, plain_type, relabel};
use crate::{Error, Result};

/// Days since 1970: the whole years that pandas can hold, 1678 to 2261, and the years 1 to 9999.
const USUAL_DAYS: RangeInclusive<i128> = -106_650..=106_650;
const ALL_DAYS: RangeInclusive<i128> = -719_162..=2_932_896;

/// Holds every signed and every unsigned 64-bit number.
const WIDE_INTEGER: DataType = DataType::Decimal128(20, 0);
const ROWS_AT_ONCE: usize = 1024;

/// The usual values are permuted among themselves, and the rest among themselves. That keeps a date's
/// token where pandas can hold it, and still gives `9999-12-31` a token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ranged {
    pub data_type: DataType,
    usual: RangeInclusive<i128>,
    all: RangeInclusive<i128>,
}

impl Ranged {
    pub fn new(data_type: DataType, min: Option<&String>, max: Option<&String>) -> Result<Self> {
        let scaled = |days: RangeInclusive<i128>, per_day: i128| {
            (days.start() * per_day).max(i64::MIN.into())..=((days.end() + 1) * per_day - 1).min(i64::MAX.into())
        };
        let (usual, all) = match &data_type {
            DataType::Date32 => (USUAL_DAYS, ALL_DAYS),
            DataType::Timestamp(unit, _) => (scaled(USUAL_DAYS, per_day(*unit)), scaled(ALL_DAYS, per_day(*unit))),
            DataType::Decimal128(precision, _) => {
                let largest = 10i128.pow(u32::from(*precision)) - 1;
                (-largest..=largest, -largest..=largest)
            }
            _ => (i64::MIN.into()..=i64::MAX.into(), i64::MIN.into()..=u64::MAX.into()),
        };
        let whole = Self { data_type, usual, all };
        if min.is_none() && max.is_none() {
            return Ok(whole);
        }
        let bound = |text: Option<&String>, default: i128| {
            let Some(text) = text else { return Ok(default) };
            let parsed = whole.parse(&(Arc::new(StringArray::from(vec![text.as_str()])) as ArrayRef));
            let number = parsed
                .and_then(|parsed| Ok(numbers(&parsed)?.value(0)))
                .ok()
                .filter(|number| whole.all.contains(number));
            number.ok_or_else(|| Error::Options(format!("min and max must be values of type {}", whole.data_type)))
        };
        let range = bound(min, *whole.usual.start())?..=bound(max, *whole.usual.end())?;
        if range.start() >= range.end() {
            return Err(Error::Options("min must be less than max".into()));
        }
        Ok(Self { data_type: whole.data_type, usual: range.clone(), all: range })
    }

    /// `None` where the scheme does not take the type.
    pub fn token_type(&self, source: &DataType) -> Option<DataType> {
        let source = plain_type(source);
        let same_kind = match self.data_type.is_temporal() {
            true => matches!(source, DataType::Date32 | DataType::Date64 | DataType::Timestamp(..)),
            false => source.is_numeric(),
        };
        // The token of a small unsigned number may be negative, and that of a large one is large.
        let wide = source == &DataType::UInt64 && self.data_type == DataType::Int64;
        (same_kind || is_text(source) || source.is_null())
            .then(|| if wide { WIDE_INTEGER } else { self.data_type.clone() })
    }

    /// Reads typed-in text, where `12.5` and `12.50` are one value. Digits that the type lacks are an error.
    pub fn parse(&self, text: &ArrayRef) -> Result<ArrayRef> {
        let finer = match self.data_type {
            DataType::Decimal128(..) => DataType::Decimal256(76, 38),
            DataType::Timestamp(TimeUnit::Nanosecond, _) => self.data_type.clone(),
            DataType::Date32 | DataType::Timestamp(..) => DataType::Timestamp(TimeUnit::Microsecond, None),
            _ => return cast_exactly(text, &self.data_type),
        };
        let parsed = finish(text, convert(text, &finer)?, &finer).map_err(|error| match error {
            Error::Unfit { row, .. } => Error::unfit(row, format!("the value is not of type {}", self.data_type)),
            other => other,
        })?;
        cast_exactly(&parsed, &self.data_type)
    }

    /// `values` has the token type, and so has the result.
    pub fn apply(&self, permutation: &Permutation, direction: Direction, values: &ArrayRef) -> Result<ArrayRef> {
        let input = numbers(values)?;
        let (low, high) = (*self.usual.start(), *self.usual.end());
        let below = low.abs_diff(*self.all.start());
        let unusual_count = below + self.all.end().abs_diff(high);
        let mut output = vec![0; input.len()];
        let (mut usual, mut unusual) = (Ranks::default(), Ranks::default());
        for first in (0..input.len()).step_by(ROWS_AT_ONCE) {
            for row in (first..input.len().min(first + ROWS_AT_ONCE)).filter(|&row| input.is_valid(row)) {
                match input.value(row) {
                    value if self.usual.contains(&value) => usual.push(row, value.abs_diff(low)),
                    value if !self.all.contains(&value) => {
                        return Err(Error::unfit(row, "the value is outside the element's range"));
                    }
                    value if value < low => unusual.push(row, value.abs_diff(*self.all.start())),
                    value => unusual.push(row, below + value.abs_diff(high) - 1),
                }
            }
            permutation.apply_alike(direction, Domain::binary(high.abs_diff(low)), &[], &mut usual.ranks);
            usual.drain().for_each(|(row, rank)| output[row] = low.wrapping_add_unsigned(rank));
            permutation.apply_alike(
                direction,
                Domain::binary(unusual_count.saturating_sub(1)),
                &[1],
                &mut unusual.ranks,
            );
            for (row, rank) in unusual.drain() {
                output[row] =
                    if rank < below { self.all.start() + rank as i128 } else { high + 1 + (rank - below) as i128 };
            }
        }
        from_numbers(Decimal128Array::new(output.into(), input.nulls().cloned()), values.data_type())
    }
}

#[derive(Default)]
struct Ranks {
    rows: Vec<usize>,
    ranks: Vec<u128>,
}

impl Ranks {
    #[inline]
    fn push(&mut self, row: usize, rank: u128) {
        self.rows.push(row);
        self.ranks.push(rank);
    }

    fn drain(&mut self) -> impl Iterator<Item = (usize, u128)> {
        self.rows.drain(..).zip(self.ranks.drain(..))
    }
}

pub(crate) fn per_day(unit: TimeUnit) -> i128 {
    86_400
        * match unit {
            TimeUnit::Second => 1,
            TimeUnit::Millisecond => 1_000,
            TimeUnit::Microsecond => 1_000_000,
            TimeUnit::Nanosecond => 1_000_000_000,
        }
}

/// The whole numbers behind a column of 64-bit integers, decimals, dates or timestamps.
fn numbers(values: &ArrayRef) -> Result<Decimal128Array> {
    Ok(match values.as_primitive_opt::<Decimal128Type>() {
        Some(decimals) => decimals.clone(),
        None => cast(values, &DataType::Int64)?.as_primitive::<Int64Type>().unary(i128::from),
    })
}

fn from_numbers(numbers: Decimal128Array, data_type: &DataType) -> Result<ArrayRef> {
    let narrowed: ArrayRef = match data_type.primitive_width() {
        Some(4) => Arc::new(numbers.unary::<_, Int32Type>(|number| number as i32)),
        Some(8) => Arc::new(numbers.unary::<_, Int64Type>(|number| number as i64)),
        _ => Arc::new(numbers),
    };
    relabel(&narrowed, data_type)
}
