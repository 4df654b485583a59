//! Parameters in PostgreSQL's text and binary forms.

use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use bytes::Buf;
use chrono::{DateTime, NaiveDate, NaiveTime};
use pgwire::api::Type;

use super::numeric;
use super::rows::{EPOCH_DAYS, EPOCH_MICROSECONDS};
use crate::{Error, Parameter, Result};

/// With no type, text is a string literal, which takes the type of what it is used with.
pub fn read(value: Option<&[u8]>, kind: Option<&Type>, is_binary: bool) -> Result<Parameter> {
    let Some(value) = value else { return Ok(kind.map_or(Parameter::Null, null_of)) };
    let kind = kind.unwrap_or(&Type::TEXT);
    let read =
        if is_binary { binary(value, kind) } else { str::from_utf8(value).ok().and_then(|value| text(value, kind)) };
    read.ok_or_else(|| Error::Invalid(format!("it is not a {} that can be read here", kind.name())))
}

pub fn null_of(kind: &Type) -> Parameter {
    Parameter::null_of(&arrow_type(kind))
}

fn arrow_type(kind: &Type) -> DataType {
    match *kind {
        Type::BOOL => DataType::Boolean,
        Type::INT2 | Type::INT4 | Type::INT8 | Type::OID => DataType::Int64,
        Type::FLOAT4 => DataType::Float32,
        Type::FLOAT8 => DataType::Float64,
        Type::NUMERIC => DataType::Decimal128(38, 10),
        Type::DATE => DataType::Date32,
        Type::TIME => DataType::Time64(TimeUnit::Microsecond),
        Type::TIMESTAMP => DataType::Timestamp(TimeUnit::Microsecond, None),
        Type::TIMESTAMPTZ => DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into())),
        Type::INTERVAL => DataType::Interval(IntervalUnit::MonthDayNano),
        Type::BYTEA => DataType::Binary,
        _ => item_of(kind).map_or(DataType::Utf8, |item| DataType::new_list(arrow_type(&item), true)),
    }
}

/// An array's type is named after its items'.
fn item_of(kind: &Type) -> Option<Type> {
    let name = kind.name().strip_prefix('_')?;
    (16..=3802).filter_map(Type::from_oid).find(|item| item.name() == name)
}

fn text(value: &str, kind: &Type) -> Option<Parameter> {
    match (item_of(kind), kind) {
        (Some(item), _) => {
            let read =
                |text_of_item: Option<String>| text_of_item.map_or(Some(Parameter::Null), |value| text(&value, &item));
            split_array(value)?.into_iter().map(read).collect::<Option<_>>().map(Parameter::List)
        }
        (None, &Type::UUID) => binary(&hex::decode(value.replace('-', "")).ok()?, kind),
        (None, &Type::BYTEA) => hex::decode(value.strip_prefix("\\x")?).ok().map(Parameter::Bytes),
        // psycopg writes `1 day 2:03:04`, which Arrow does not read.
        (None, &Type::INTERVAL)
            if let Some((days, clock)) =
                value.rsplit_once(' ').or(Some(("", value))).filter(|(_, clock)| clock.contains(':')) =>
        {
            let sign = if clock.starts_with('-') { "-" } else { "" };
            let parts = clock.trim_start_matches(['-', '+']).split(':').zip(["hours", "minutes", "seconds"]);
            Parameter::of_type(
                parts.fold(days.to_owned(), |all, (count, unit)| format!("{all} {sign}{count} {unit}")),
                &arrow_type(kind),
            )
            .ok()
        }
        (None, _) => Parameter::of_type(value.to_owned(), &arrow_type(kind)).ok(),
    }
}

fn binary(mut value: &[u8], kind: &Type) -> Option<Parameter> {
    if let Some(item) = item_of(kind) {
        let (dimensions, _flags, _item) =
            (value.try_get_i32().ok()?, value.try_get_i32().ok()?, value.try_get_u32().ok()?);
        let len = match dimensions {
            0 => 0,
            1 => (value.try_get_i32().ok()?, value.try_get_i32().ok()?).0,
            _ => return None,
        };
        let mut next = || match usize::try_from(value.try_get_i32().ok()?) {
            Ok(len) => binary(value.split_off(..len)?, &item),
            Err(_) => Some(Parameter::Null),
        };
        return (0..len).map(|_| next()).collect::<Option<_>>().map(Parameter::List);
    }
    let long = || value.try_into().ok().map(i64::from_be_bytes);
    let spelled = match *kind {
        Type::BYTEA => return Some(Parameter::Bytes(value.to_vec())),
        Type::BOOL => return Some(Parameter::Boolean(value != [0])),
        Type::INT2 => i16::from_be_bytes(value.try_into().ok()?).to_string(),
        Type::INT4 => i32::from_be_bytes(value.try_into().ok()?).to_string(),
        Type::OID => u32::from_be_bytes(value.try_into().ok()?).to_string(),
        Type::INT8 => long()?.to_string(),
        Type::FLOAT4 => f32::from_be_bytes(value.try_into().ok()?).to_string(),
        Type::FLOAT8 => f64::from_be_bytes(value.try_into().ok()?).to_string(),
        Type::NUMERIC => numeric::read(value)?,
        Type::DATE => {
            NaiveDate::from_epoch_days(i32::from_be_bytes(value.try_into().ok()?).checked_add(EPOCH_DAYS)?)?.to_string()
        }
        Type::TIME => (NaiveTime::MIN + chrono::Duration::microseconds(long()?)).to_string(),
        Type::TIMESTAMP | Type::TIMESTAMPTZ => {
            DateTime::from_timestamp_micros(long()?.checked_add(EPOCH_MICROSECONDS)?)?.naive_utc().to_string()
        }
        Type::INTERVAL => {
            let (microseconds, days, months) =
                (value.try_get_i64().ok()?, value.try_get_i32().ok()?, value.try_get_i32().ok()?);
            format!("{months} months {days} days {microseconds} microseconds")
        }
        Type::UUID => {
            let mut text = hex::encode(<[u8; 16]>::try_from(value).ok()?);
            [20, 16, 12, 8].into_iter().for_each(|at| text.insert(at, '-'));
            text
        }
        Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::CHAR | Type::JSON => {
            str::from_utf8(value).ok()?.to_owned()
        }
        _ => return None,
    };
    Parameter::of_type(spelled, &arrow_type(kind)).ok()
}

/// `{a,"b c",NULL}`, in one dimension.
fn split_array(text: &str) -> Option<Vec<Option<String>>> {
    let inner = text.trim().strip_prefix('{')?.strip_suffix('}')?;
    let (mut items, mut item, mut letters) = (Vec::new(), String::new(), inner.chars().chain([',']));
    let (mut is_in_quotes, mut was_quoted) = (false, false);
    while let Some(letter) = letters.next().filter(|_| !inner.is_empty()) {
        match letter {
            '\\' => item.push(letters.next()?),
            '"' => (is_in_quotes, was_quoted) = (!is_in_quotes, true),
            '{' if !is_in_quotes => return None,
            ' ' if !is_in_quotes && (was_quoted || item.is_empty()) => {}
            ',' if !is_in_quotes => {
                let (item, was_quoted) = (std::mem::take(&mut item), std::mem::take(&mut was_quoted));
                items.push(if was_quoted {
                    Some(item)
                } else {
                    Some(item.trim_end().to_owned()).filter(|item| !item.eq_ignore_ascii_case("null"))
                });
            }
            other => item.push(other),
        }
    }
    (!is_in_quotes).then_some(items)
}
