//! The values of placeholders, from any protocol.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, TimeUnit};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use cloakroom_tokens::{is_text, plain_type};
use datafusion::sql::sqlparser::tokenizer::Token;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::statement::tokenize;
use crate::error::refuse;
use crate::{Error, Result};

const DEEPEST: usize = 32;
/// The engine's SQL has no name for this type.
const IN_UTC: &str = "Timestamp(Microsecond, Some(\"+00:00\"))";

/// It has no `Debug`, since it may be a password or a clear value.
#[derive(Clone, Serialize, Deserialize)]
pub enum Parameter {
    Null,
    Boolean(bool),
    /// As SQL spells it.
    Number(String),
    Text(String),
    Bytes(Vec<u8>),
    /// Text or NULL, to be cast to a type.
    Typed(Option<String>, String),
    List(Vec<Parameter>),
}

impl Parameter {
    pub fn from_json(json: &RawValue) -> Result<Self> {
        Self::from_json_at(json, 0)
    }

    pub fn from_arrow(values: &ArrayRef, row: usize) -> Result<Self> {
        let value = cast(&values.slice(row, 1), plain_type(values.data_type()))?;
        let unfit = |_| {
            Error::Invalid(format!("a parameter of type {} is not supported, or is out of range", value.data_type()))
        };
        let text = || {
            ArrayFormatter::try_new(&value, &FormatOptions::new().with_display_error(false))?.value(0).try_to_string()
        };
        Ok(match value.data_type() {
            other if value.logical_null_count() > 0 => Self::null_of(other),
            DataType::Binary | DataType::LargeBinary | DataType::BinaryView | DataType::FixedSizeBinary(_) => {
                Self::Bytes(cast(&value, &DataType::Binary)?.as_binary::<i32>().value(0).to_vec())
            }
            DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
                let items = cast(&value, &DataType::List(item.clone()))?.as_list::<i32>().value(0);
                Self::List((0..items.len()).map(|row| Self::from_arrow(&items, row)).collect::<Result<_>>()?)
            }
            other if other.is_nested() => refuse!("a parameter cannot be a struct, a map or a union"),
            other => Self::of_type(text().map_err(unfit)?, other)?,
        })
    }

    /// A value of a plain type, from its usual spelling.
    pub fn of_type(text: String, data_type: &DataType) -> Result<Self> {
        Ok(match data_type {
            DataType::Decimal32(..) | DataType::Decimal64(..) | DataType::Decimal128(..) | DataType::Decimal256(..) => {
                Self::decimal(text)
            }
            other if other.is_integer() => Self::Number(text.trim().to_owned()),
            other if is_text(other) => Self::Text(text),
            other => Self::Typed(
                Some(text),
                sql_type(other)
                    .ok_or_else(|| Error::Invalid(format!("a parameter of type {other} is not supported")))?,
            ),
        })
    }

    /// With as many digits as it is written with.
    pub fn decimal(text: String) -> Self {
        let (whole, fraction) = text.trim_start_matches(['-', '+']).split_once('.').unwrap_or((&text, ""));
        let is_plain = [whole.trim_start_matches('-'), fraction].concat().bytes().all(|byte| byte.is_ascii_digit());
        let digits = (whole.len() + fraction.len()).max(38);
        let sql_type = if is_plain { format!("DECIMAL({digits}, {})", fraction.len()) } else { "DOUBLE".into() };
        Self::Typed(Some(text), sql_type)
    }

    pub fn null_of(data_type: &DataType) -> Self {
        sql_type(data_type).map_or(Self::Null, |name| Self::Typed(None, name))
    }

    pub(in crate::sql) fn tokens(&self) -> Result<Vec<Token>> {
        let word = Token::make_keyword;
        Ok(match self {
            Self::Null => vec![word("NULL")],
            Self::Boolean(value) => vec![word(if *value { "TRUE" } else { "FALSE" })],
            Self::Text(text) => vec![Token::SingleQuotedString(text.clone())],
            Self::Bytes(bytes) => vec![Token::HexStringLiteral(hex::encode(bytes))],
            Self::Number(text) => {
                match &tokenize(text.strip_prefix(['-', '+']).unwrap_or(text)).unwrap_or_default()[..] {
                    [number] if matches!(number.token, Token::Number(..)) && text.starts_with('-') => {
                        vec![Token::LParen, Token::Minus, number.token.clone(), Token::RParen]
                    }
                    [number] if matches!(number.token, Token::Number(..)) => vec![number.token.clone()],
                    _ => refuse!("a parameter is not a number, where its type says so"),
                }
            }
            Self::Typed(text, name) if name == IN_UTC => {
                let value = text.clone().map_or(word("NULL"), Token::SingleQuotedString);
                vec![
                    Token::make_word("arrow_cast", None),
                    Token::LParen,
                    value,
                    Token::Comma,
                    Token::SingleQuotedString(IN_UTC.into()),
                    Token::RParen,
                ]
            }
            Self::Typed(text, name) => {
                let value = text.clone().map_or(word("NULL"), Token::SingleQuotedString);
                let name = tokenize(name)?.into_iter().map(|token| token.token);
                [word("CAST"), Token::LParen, value, word("AS")]
                    .into_iter()
                    .chain(name)
                    .chain([Token::RParen])
                    .collect()
            }
            Self::List(items) => {
                let items = items.iter().map(Self::tokens).collect::<Result<Vec<_>>>()?.join(&Token::Comma);
                [vec![word("ARRAY"), Token::LBracket], items, vec![Token::RBracket]].concat()
            }
        })
    }

    fn from_json_at(json: &RawValue, depth: usize) -> Result<Self> {
        let text = json.get();
        Ok(match text.as_bytes().first() {
            Some(b'[') if depth == DEEPEST => refuse!("a parameter is nested over {DEEPEST} deep"),
            Some(b'[') => {
                let items: Vec<&RawValue> = serde_json::from_str(text)?;
                if items.len() > super::nesting::LONGEST_STATEMENT {
                    return Err(crate::Fault::TooLarge.error("a parameter has over 200,000 items"));
                }
                Self::List(items.into_iter().map(|item| Self::from_json_at(item, depth + 1)).collect::<Result<_>>()?)
            }
            Some(b'{') => refuse!("a parameter is a string, a number, a boolean, null, or a list of these"),
            Some(b'"') => Self::Text(serde_json::from_str(text)?),
            Some(b'n') => Self::Null,
            Some(b't' | b'f') => Self::Boolean(text == "true"),
            _ => Self::Number(text.to_owned()),
        })
    }
}

fn sql_type(data_type: &DataType) -> Option<String> {
    Some(match data_type {
        DataType::Boolean => "BOOLEAN".into(),
        DataType::Float16 | DataType::Float32 => "REAL".into(),
        DataType::Float64 => "DOUBLE".into(),
        DataType::Decimal32(digits, scale)
        | DataType::Decimal64(digits, scale)
        | DataType::Decimal128(digits, scale)
        | DataType::Decimal256(digits, scale) => {
            format!("DECIMAL({digits}, {scale})")
        }
        DataType::Date32 | DataType::Date64 => "DATE".into(),
        DataType::Time32(_) | DataType::Time64(_) => "TIME".into(),
        DataType::Timestamp(_, Some(_)) => IN_UTC.into(),
        // Nanoseconds end in 2262.
        DataType::Timestamp(unit, _) => format!("TIMESTAMP({})", if *unit == TimeUnit::Nanosecond { 9 } else { 6 }),
        DataType::Interval(_) => "INTERVAL".into(),
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView => "BYTEA".into(),
        DataType::List(item) => sql_type(item.data_type()).filter(|name| name != IN_UTC)? + "[]",
        other if other.is_integer() => "BIGINT".into(),
        other if is_text(other) => "VARCHAR".into(),
        _ => return None,
    })
}
