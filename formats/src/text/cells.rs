//! From a column of cells to a type, and to an array of that type.

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::*;

use super::options::is_declared;
use super::spelling::{self, Number, Spelling};
use crate::types::{fit, simplest};
use crate::{Error, Result, Selection};

/// What the values seen so far allow a column to be.
#[derive(Clone, Default)]
pub struct Guess {
    /// `None` until there is a value. With none left, the column is text.
    spellings: Option<Vec<Spelling>>,
    /// Whether a value showed that its point is no separator of thousands, as `0,125` and `1234,5` do.
    point_is_decimal: bool,
}

/// What a file's syntax says of a value's type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    /// A CSV cell can be anything.
    Open,
    /// A JSON string is text or a date.
    Quoted,
    /// A JSON number or truth value.
    Bare,
}

impl Guess {
    pub fn observe(&mut self, text: &str, syntax: Syntax) {
        let spellings = self.spellings.get_or_insert_with(|| {
            Spelling::all_for(text).into_iter().chain((syntax == Syntax::Bare).then_some(Spelling::AnyFloat)).collect()
        });
        spellings.retain(|spelling| {
            (syntax != Syntax::Quoted || matches!(spelling, Spelling::Moment(_))) && spelling.fits(text)
        });
        if let Some(point) = spellings.first().and_then(Spelling::point).filter(|_| !self.point_is_decimal) {
            // With an exponent it does not split, and is no grouped number either.
            self.point_is_decimal = Number::split(text, point)
                .is_none_or(|number| !number.fraction.is_empty() && !number.could_be_grouped());
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.point_is_decimal |= other.point_is_decimal;
        match (&mut self.spellings, other.spellings) {
            (Some(ours), Some(theirs)) => ours.retain(|spelling| theirs.contains(spelling)),
            (ours, theirs) => *ours = ours.take().or(theirs),
        }
    }

    /// Whether more rows could still make a difference that reading them would not notice.
    pub fn is_unsettled(&self, decimal_commas: bool) -> bool {
        self.spellings.is_none() || self.field("", decimal_commas).is_err()
    }

    /// `decimal_commas` tells whether the file comes from where `1.234` may be a thousand and more.
    pub fn field(&self, name: &str, decimal_commas: bool) -> Result<Field> {
        let ambiguous = |cause: String| Err(Error::Column { column: name.into(), cause });
        match self.spellings.as_deref().unwrap_or_default() {
            [] => Ok(Field::new(name, DataType::Utf8, true)),
            [Spelling::Moment(first), Spelling::Moment(second), ..]
                if first.pattern.starts_with("%d") && second.pattern.starts_with("%m") =>
            {
                let kind = if first.pattern.contains(':') { "timestamp" } else { "date" };
                ambiguous(format!(
                    "its dates could be day first or month first; give --type \"{name}={kind}({})\" or --type \
                     \"{name}={kind}({})\"",
                    first.pattern, second.pattern
                ))
            }
            [first, ..]
                if !self.point_is_decimal && first.point().is_some_and(|point| point == b',' || decimal_commas) =>
            {
                ambiguous(format!(
                    "the mark in its numbers could be a decimal point or could group thousands; give --type \
                     \"{name}=decimal(18,3)\" if it is a point, or --type \"{name}=text\""
                ))
            }
            [first, ..] => Ok(first.field(name)),
        }
    }
}

/// The fields to build for a selection. A caller who wants text gets the file's own, whatever it looks like.
pub fn as_wanted(all: &Schema, selection: &Selection) -> SchemaRef {
    let field = |(&column, wanted): (&usize, &FieldRef)| match simplest(wanted.data_type()) {
        DataType::Utf8 => Field::new(all.field(column).name(), DataType::Utf8, true),
        _ => all.field(column).clone(),
    };
    Arc::new(Schema::new(selection.columns.iter().zip(selection.schema.fields()).map(field).collect::<Vec<_>>()))
}

/// Builds a column of the field's type. The error is the first row that does not fit.
///
/// A guessed type takes only the spelling that it was guessed from. A known one takes any that loses nothing.
pub fn build<'a>(
    field: &Field,
    guessed: bool,
    cells: impl ExactSizeIterator<Item = Option<&'a str>> + Clone,
) -> std::result::Result<ArrayRef, usize> {
    if simplest(field.data_type()) == DataType::Utf8 {
        // The first cells give a guess at the size.
        let mut text = StringBuilder::with_capacity(
            cells.len(),
            (cells.clone().take(16).flatten().map(str::len).sum::<usize>() / 14 + 1).min(64) * cells.len(),
        );
        cells.for_each(|cell| text.append_option(cell));
        return Ok(Arc::new(text.finish()));
    }
    // Only text tells an empty string from NULL.
    let cells = cells.map(|cell| cell.filter(|text| !text.is_empty()));
    let spelling = Spelling::of(field);
    match spelling.as_ref().map(|spelling| spelled(spelling, cells.clone())) {
        Some(Ok(column)) => Ok(column),
        Some(Err(row)) if guessed => Err(row),
        Some(Err(row)) => any_spelling(field, cells).map_err(|other| row.max(other)),
        None => any_spelling(field, cells),
    }
}

fn spelled<'a>(
    spelling: &Spelling,
    cells: impl ExactSizeIterator<Item = Option<&'a str>>,
) -> std::result::Result<ArrayRef, usize> {
    fn parse<'a, T: ArrowPrimitiveType>(
        cells: impl ExactSizeIterator<Item = Option<&'a str>>,
        data_type: DataType,
        parse: impl Fn(&str) -> Option<T::Native>,
    ) -> std::result::Result<ArrayRef, usize> {
        let mut column = PrimitiveBuilder::<T>::with_capacity(cells.len()).with_data_type(data_type);
        for (row, cell) in cells.enumerate() {
            column.append_option(cell.map(|text| parse(text).ok_or(row)).transpose()?);
        }
        Ok(Arc::new(column.finish()))
    }
    let data_type = spelling.data_type();
    match *spelling {
        Spelling::Integer => parse::<Int64Type>(cells, data_type, spelling::integer),
        Spelling::Decimal { point, precision, scale } => {
            parse::<Decimal128Type>(cells, data_type, |text| spelling::decimal(text, point, precision, scale))
        }
        Spelling::Float { point, whole_has_point } => {
            parse::<Float64Type>(cells, data_type, |text| spelling::float(text, point, whole_has_point))
        }
        Spelling::AnyFloat => parse::<Float64Type>(cells, data_type, spelling::any_float),
        Spelling::Truth(words) => {
            let truth = |(row, cell): (usize, Option<&str>)| {
                cell.map(|text| words.contains(&text).then_some(text == words[1]).ok_or(row)).transpose()
            };
            Ok(Arc::new(cells.enumerate().map(truth).collect::<std::result::Result<BooleanArray, _>>()?))
        }
        Spelling::Moment(ref moment) if data_type == DataType::Date32 => {
            parse::<Date32Type>(cells, data_type, |text| Some(moment.parse(text)? as i32))
        }
        Spelling::Moment(ref moment) => parse::<TimestampMicrosecondType>(cells, data_type, |text| moment.parse(text)),
    }
}

/// Arrow's parser, checked against a finer type because it rounds.
fn any_spelling<'a>(
    field: &Field,
    cells: impl Iterator<Item = Option<&'a str>> + Clone,
) -> std::result::Result<ArrayRef, usize> {
    let (target, declared) = (field.data_type(), is_declared(field));
    let plainly = |cell: &str| {
        [b'.', b','].into_iter().find(|&mark| {
            Number::split(cell, mark).is_some_and(|number| !number.fraction.is_empty() && !number.could_be_grouped())
        })
    };
    let point =
        match declared {
            true => cells.clone().flatten().find_map(plainly).or_else(|| {
                cells.clone().flatten().find_map(|cell| cell.bytes().find(|byte| matches!(byte, b'.' | b',')))
            }),
            false => Spelling::of(field).and_then(|spelling| spelling.point()),
        };
    let mut text = StringBuilder::new();
    for (row, cell) in cells.enumerate() {
        match cell {
            Some(cell) if target.is_numeric() => {
                let padded = matches!(cell.trim_start_matches('-').as_bytes(), [b'0', b'0'..=b'9', ..]);
                let mark = cell.bytes().find(|byte| matches!(byte, b'.' | b','));
                // `1.200` is 1200 where the point is a comma, so a doubtful mark must be the column's own.
                let grouped = mark.is_some_and(|mark| {
                    mark != point.unwrap_or(b'.')
                        && Number::split(cell, mark).is_some_and(|number| number.could_be_grouped())
                });
                if grouped || (padded && !declared) {
                    return Err(row);
                }
                text.append_value(cell.trim().replace(',', "."));
            }
            cell => text.append_option(cell),
        }
    }
    let text: ArrayRef = Arc::new(text.finish());
    let finer = match target {
        DataType::Decimal32(..) | DataType::Decimal64(..) | DataType::Decimal128(..) => {
            Some(DataType::Decimal256(76, 38))
        }
        DataType::Date32 => Some(DataType::Timestamp(TimeUnit::Second, None)),
        DataType::Timestamp(_, zone) => Some(DataType::Timestamp(TimeUnit::Nanosecond, zone.clone())),
        _ => None,
    };
    let convert = |text: &ArrayRef| {
        let column = fit(text, target).ok()?;
        let same = |finer: &DataType| Some(cast(text, finer).ok()?.to_data() == cast(&column, finer).ok()?.to_data());
        finer.as_ref().is_none_or(|finer| same(finer) != Some(false)).then_some(column)
    };
    convert(&text).ok_or_else(|| (0..text.len()).find(|&row| convert(&text.slice(row, 1)).is_none()).unwrap_or(0))
}

/// The error for a cell that `build` refused.
pub fn misfit(field: &Field, guessed: bool, line: u64) -> Error {
    let column = field.name();
    match guessed {
        true => Error::WrongGuess { line, column: column.into() },
        false => Error::AtLine {
            line,
            cause: format!(
                "the value of {column:?} is not exactly of type {}; --null and --type say how to read it",
                field.data_type()
            ),
        },
    }
}
