//! Arrow's batches as PostgreSQL's rows, in text or binary.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::*;
use bytes::{BufMut, BytesMut};
use chrono::{DateTime, Datelike, NaiveDate, NaiveTime};
use cloakroom_formats::conform;
use pgwire::api::Type;
use pgwire::messages::PgWireBackendMessage as Backend;
use pgwire::messages::data::{FieldDescription, RowDescription};

use super::{Failure, Handled, numeric};
use crate::sql::{SHOWN_AS_KEY, postgres_type};
use crate::wire::json_options;
use crate::{Error, Result};

/// PostgreSQL counts from the year 2000.
pub const EPOCH_DAYS: i32 = 10_957;
pub const EPOCH_MICROSECONDS: i64 = EPOCH_DAYS as i64 * 86_400_000_000;

/// Writes a row's value, which is not NULL. `None` if the type cannot hold it.
type Cell = Box<dyn Fn(usize, &mut BytesMut) -> Option<()>>;

/// No codes mean text, and one holds for all.
pub fn is_binary(formats: &[i16], at: usize) -> bool {
    formats.get(if formats.len() == 1 { 0 } else { at }) == Some(&1)
}

pub fn description(schema: &Schema, formats: &[i16]) -> Backend {
    let field = |(at, field): (usize, &FieldRef)| {
        let (kind, modifier) = type_of(field);
        FieldDescription::new(
            field.name().replace('\0', ""),
            0,
            0,
            kind.oid(),
            -1,
            modifier,
            is_binary(formats, at).into(),
        )
    };
    Backend::RowDescription(RowDescription::new(schema.fields().iter().enumerate().map(field).collect()))
}

/// The schema to send rows in. A client reads them as it was told to, even if the policy has changed since.
pub fn as_described(actual: &SchemaRef, described: Option<&(SchemaRef, bool)>) -> Handled<SchemaRef> {
    let Some((described, has_parameters)) = described else { return Ok(Arc::clone(actual)) };
    let pairs = || actual.fields().iter().zip(described.fields());
    let is_same = |(ours, told): (&FieldRef, &FieldRef)| {
        type_of(ours).0 == type_of(told).0 && (*has_parameters || ours.name() == told.name())
    };
    // A NULL stood in for each parameter, which can give a computed column another type.
    let is_computed = |(ours, told): (&FieldRef, &FieldRef)| {
        *has_parameters && ours.name() != told.name() && ours.metadata().is_empty()
    };
    if actual.fields().len() != described.fields().len()
        || !pairs().all(|pair| {
            is_same(pair) || is_computed(pair) || pair.0.data_type().is_integer() && pair.1.data_type().is_integer()
        })
    {
        return Err(Failure::Refused("0A000", "cached plan must not change result type".into()));
    }
    Ok(Arc::new(Schema::new(
        pairs().map(|pair| Arc::clone(if is_same(pair) { pair.0 } else { pair.1 })).collect::<Vec<_>>(),
    )))
}

pub fn write(batch: &RecordBatch, schema: &SchemaRef, formats: &[i16], out: &mut BytesMut) -> Result<()> {
    let (batch, start) = (conform(batch, schema)?, out.len());
    let unfit = |field: &Field| {
        Error::Invalid(format!(
            "column {:?}: a value is beyond what PostgreSQL's type holds, or is text with a NUL",
            field.name()
        ))
    };
    let mut columns = Vec::new();
    for (at, (field, values)) in schema.fields().iter().zip(batch.columns()).enumerate() {
        columns.push((
            field,
            values.logical_nulls(),
            cell(values, &type_of(field).0, is_binary(formats, at)).ok_or_else(|| unfit(field))?,
        ));
    }
    let write_row = |row: usize| {
        out.put_u8(b'D');
        let row_start = out.len();
        out.put_slice(&[0; 4]);
        out.put_u16(columns.len() as u16);
        for (field, nulls, cell) in &columns {
            put_sized(out, nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)), |out| cell(row, out))
                .ok_or_else(|| unfit(field))?;
        }
        let len = (out.len() - row_start) as u32;
        out[row_start..row_start + 4].copy_from_slice(&len.to_be_bytes());
        Ok(())
    };
    let written: Result<()> = (0..batch.num_rows()).try_for_each(write_row);
    written.inspect_err(|_| out.truncate(start))
}

/// A timestamp has microseconds there, and a token that lost digits would reverse to another value.
fn type_of(field: &Field) -> (Type, i32) {
    let is_token = field.metadata().get(SHOWN_AS_KEY).is_some_and(|shown| shown == "token");
    if is_token && matches!(field.data_type(), DataType::Timestamp(TimeUnit::Nanosecond, _)) {
        (Type::TEXT, -1)
    } else {
        postgres_type(field.data_type())
    }
}

fn put_sized(out: &mut BytesMut, is_null: bool, put: impl FnOnce(&mut BytesMut) -> Option<()>) -> Option<()> {
    out.put_i32(-1);
    if !is_null {
        let start = out.len();
        put(out)?;
        let len = i32::try_from(out.len() - start).ok()?;
        out[start - 4..start].copy_from_slice(&len.to_be_bytes());
    }
    Some(())
}

fn cell(values: &ArrayRef, kind: &Type, is_binary: bool) -> Option<Cell> {
    let microseconds = TimeUnit::Microsecond;
    Some(match *kind {
        Type::BOOL => {
            let values = cast(values, &DataType::Boolean)?.as_boolean().clone();
            Box::new(move |row, out| {
                put(out, &[[b'f', b't'], [0, 1]][usize::from(is_binary)][usize::from(values.value(row))..][..1])
            })
        }
        Type::INT2 | Type::INT4 | Type::INT8 if is_binary => {
            let width = [(Type::INT2, 2), (Type::INT4, 4)]
                .into_iter()
                .find(|(known, _)| known == kind)
                .map_or(8, |(_, width)| width);
            each::<Int64Type>(values, &DataType::Int64, move |value, out| put(out, &value.to_be_bytes()[8 - width..]))?
        }
        Type::INT2 | Type::INT4 | Type::INT8 => each::<Int64Type>(values, &DataType::Int64, |value, out| {
            put(out, itoa::Buffer::new().format(value).as_bytes())
        })?,
        Type::FLOAT4 if is_binary => {
            each::<Float32Type>(values, &DataType::Float32, |value, out| put(out, &value.to_be_bytes()))?
        }
        Type::FLOAT8 if is_binary => {
            each::<Float64Type>(values, &DataType::Float64, |value, out| put(out, &value.to_be_bytes()))?
        }
        Type::FLOAT4 | Type::FLOAT8 => each_text(values, |text, out| match text.strip_suffix("inf") {
            Some(sign) => write!(out, "{sign}Infinity").ok(),
            None => put(out, text.strip_suffix(".0").unwrap_or(text).as_bytes()),
        })?,
        Type::NUMERIC if is_binary => each_text(values, |text, out| {
            numeric::write(text, out);
            Some(())
        })?,
        Type::BYTEA => {
            let values = cast(values, &DataType::LargeBinary)?.as_binary::<i64>().clone();
            Box::new(move |row, out| {
                if is_binary {
                    put(out, values.value(row))
                } else {
                    write!(out, "\\x{}", hex::encode(values.value(row))).ok()
                }
            })
        }
        Type::DATE => each::<Date32Type>(values, &DataType::Date32, move |days, out| match is_binary {
            true => put(out, &days.checked_sub(EPOCH_DAYS)?.to_be_bytes()),
            false => put_date(NaiveDate::from_epoch_days(days)?, "", out),
        })?,
        Type::TIME => {
            each::<Time64MicrosecondType>(values, &DataType::Time64(microseconds), move |time, out| match is_binary {
                true => put(out, &time.to_be_bytes()),
                false => put(out, clock(NaiveTime::MIN + chrono::Duration::microseconds(time)).as_bytes()),
            })?
        }
        Type::TIMESTAMP | Type::TIMESTAMPTZ => {
            let zone = if let DataType::Timestamp(_, zone) = cloakroom_tokens::plain_type(values.data_type()) {
                zone.clone()
            } else {
                None
            };
            let offset = if zone.is_some() { "+00" } else { "" };
            each::<TimestampMicrosecondType>(values, &DataType::Timestamp(microseconds, zone), move |moment, out| {
                match is_binary {
                    true => put(out, &moment.checked_sub(EPOCH_MICROSECONDS)?.to_be_bytes()),
                    false => DateTime::from_timestamp_micros(moment).and_then(|moment| {
                        put_date(moment.date_naive(), &format!(" {}{offset}", clock(moment.time())), out)
                    }),
                }
            })?
        }
        Type::INTERVAL => each::<IntervalMonthDayNanoType>(
            values,
            &DataType::Interval(IntervalUnit::MonthDayNano),
            move |interval, out| {
                let (IntervalMonthDayNano { months, days, .. }, time) = (interval, interval.nanoseconds / 1000);
                let (sign, seconds, fraction) =
                    (if time < 0 { "-" } else { "" }, time.abs() / 1_000_000, time.abs() % 1_000_000);
                match is_binary {
                    true => put(out, &[&time.to_be_bytes()[..], &days.to_be_bytes(), &months.to_be_bytes()].concat()),
                    false => write!(
                        out,
                        "{} years {} mons {days} days {sign}{:02}:{:02}:{:02}.{fraction:06}",
                        months / 12,
                        months % 12,
                        seconds / 3600,
                        seconds / 60 % 60,
                        seconds % 60
                    )
                    .ok(),
                }
            },
        )?,
        Type::JSON => {
            let (field, options) = (Arc::new(Field::new("", values.data_type().clone(), true)), json_options());
            let mut encoder = arrow::json::writer::make_encoder(&field, values, &options).ok()?;
            let mut texts = vec![Vec::new(); values.len()];
            texts
                .iter_mut()
                .enumerate()
                .filter(|(row, _)| values.is_valid(*row))
                .for_each(|(row, text)| encoder.encode(row, text));
            Box::new(move |row, out| put(out, &texts[row]))
        }
        _ if kind.name().starts_with('_') => array(values, is_binary)?,
        // Clients in C would cut the text at a NUL.
        _ => each_text(values, |text, out| {
            memchr::memchr(0, text.as_bytes()).is_none().then(|| out.put_slice(text.as_bytes()))
        })?,
    })
}

fn array(values: &ArrayRef, is_binary: bool) -> Option<Cell> {
    use DataType::*;
    let (List(item) | LargeList(item) | FixedSizeList(item, _) | ListView(item) | LargeListView(item)) =
        values.data_type()
    else {
        return None;
    };
    let lists = cast(values, &LargeList(Arc::clone(item)))?.as_list::<i64>().clone();
    let (kind, nulls) = (postgres_type(item.data_type()).0, lists.values().logical_nulls());
    let item = cell(lists.values(), &kind, is_binary)?;
    Some(Box::new(move |row, out| {
        let mut places = lists.value_offsets()[row] as usize..lists.value_offsets()[row + 1] as usize;
        let is_null = |at: usize| nulls.as_ref().is_some_and(|nulls| nulls.is_null(at));
        if is_binary {
            let header = [
                i32::from(!places.is_empty()),
                places.clone().any(is_null).into(),
                kind.oid() as i32,
                places.len() as i32,
                1,
            ];
            header[..if places.is_empty() { 3 } else { 5 }].iter().for_each(|&number| out.put_i32(number));
            return places.try_for_each(|at| put_sized(out, is_null(at), |out| item(at, out)));
        }
        let quoted = |at: usize| {
            let mut text = BytesMut::new();
            if is_null(at) {
                return Some("NULL".into());
            }
            item(at, &mut text)?;
            let text = String::from_utf8_lossy(&text);
            let is_plain = !text.is_empty()
                && !text.eq_ignore_ascii_case("null")
                && !text.contains(|letter: char| letter.is_whitespace() || "{},\"\\".contains(letter));
            Some(if is_plain {
                text.into_owned()
            } else {
                format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
            })
        };
        write!(out, "{{{}}}", places.map(quoted).collect::<Option<Vec<String>>>()?.join(",")).ok()
    }))
}

fn each<T: ArrowPrimitiveType>(
    values: &ArrayRef,
    target: &DataType,
    put: impl Fn(T::Native, &mut BytesMut) -> Option<()> + 'static,
) -> Option<Cell> {
    let values = cast(values, target)?.as_primitive::<T>().clone();
    Some(Box::new(move |row, out| put(values.value(row), out)))
}

fn each_text(values: &ArrayRef, put: impl Fn(&str, &mut BytesMut) -> Option<()> + 'static) -> Option<Cell> {
    let values = cast(values, &DataType::Utf8View)?.as_string_view().clone();
    Some(Box::new(move |row, out| put(values.value(row), out)))
}

fn cast(values: &ArrayRef, target: &DataType) -> Option<ArrayRef> {
    cast_with_options(values, target, &CastOptions { safe: false, ..Default::default() }).ok()
}

fn put(out: &mut BytesMut, bytes: &[u8]) -> Option<()> {
    out.put_slice(bytes);
    Some(())
}

fn put_date(date: NaiveDate, time: &str, out: &mut BytesMut) -> Option<()> {
    let (is_common_era, year) = date.year_ce();
    if is_common_era && year <= 9999 {
        let digit = |number: u32, unit: u32| b'0' + (number / unit % 10) as u8;
        let (month, day) = (date.month(), date.day());
        out.put_slice(&[1000, 100, 10, 1].map(|unit| digit(year, unit)));
        out.put_slice(&[b'-', digit(month, 10), digit(month, 1), b'-', digit(day, 10), digit(day, 1)]);
        return put(out, time.as_bytes());
    }
    write!(out, "{year:04}-{:02}-{:02}{time}{}", date.month(), date.day(), if is_common_era { "" } else { " BC" }).ok()
}

fn clock(time: NaiveTime) -> String {
    let text = time.to_string();
    if text.contains('.') { text.trim_end_matches('0').to_owned() } else { text }
}
