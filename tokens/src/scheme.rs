use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use arrow::datatypes::{DataType, TimeUnit};
use serde::{Deserialize, Serialize};

use crate::convert::plain_type;
use crate::ranged::Ranged;
use crate::text::sealed::Spelling;
use crate::text::shape::ShapeOptions;
use crate::text::{Classes, Family};
use crate::{Error, Result};

/// Each scheme's name, with the options that it takes.
pub const SCHEMES: &[(&str, &[&str])] = &[
    ("digits", &["keep_first", "keep_last", "tweak"]),
    ("shape", &["keep_first", "keep_last", "tweak", "alphabet"]),
    ("card", &["keep_first", "keep_last"]),
    ("iban", &["keep_last"]),
    ("uuid", &[]),
    ("siv", &[]),
    ("email", &["keep_domain"]),
    ("gcm", &[]),
    ("hash", &[]),
    ("integer", &["min", "max"]),
    ("decimal", &["precision", "scale", "min", "max"]),
    ("date", &["min", "max"]),
    ("timestamp", &["unit", "min", "max"]),
];

/// The elements of a new home, each with its scheme.
pub const BUILT_IN_ELEMENTS: &[(&str, &str)] = &[
    ("ssn", "digits"),
    ("phone", "digits"),
    ("card", "card"),
    ("iban", "iban"),
    ("uuid", "uuid"),
    ("name", "siv"),
    ("address", "siv"),
    ("email", "email"),
];

/// A way of making tokens, with valid options. With a key, it is an [`Element`](crate::Element).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "Written")]
pub struct Scheme {
    written: Written,
    pub(crate) method: Method,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Written {
    name: String,
    options: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    Shape(ShapeOptions),
    Sealed(Spelling),
    Gcm,
    Hash,
    Ranged(Ranged),
}

impl Scheme {
    pub fn new(name: &str, options: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        Written { name: name.to_lowercase(), options: options.into_iter().collect() }.try_into()
    }

    /// The scheme `name`, with options wide enough for a column of `data_type`.
    pub fn fitted(name: &str, data_type: &DataType) -> Result<Self> {
        let options = match (name, plain_type(data_type)) {
            ("timestamp", DataType::Timestamp(TimeUnit::Nanosecond, _)) => vec![("unit", "ns".to_owned())],
            (
                "decimal",
                DataType::Decimal32(precision, scale)
                | DataType::Decimal64(precision, scale)
                | DataType::Decimal128(precision, scale)
                | DataType::Decimal256(precision, scale),
            ) => {
                let (whole, scale) = (i32::from(*precision) - i32::from(*scale), i32::from(*scale).max(0));
                vec![("precision", (whole + scale).clamp(18, 38).to_string()), ("scale", scale.to_string())]
            }
            _ => Vec::new(),
        };
        Self::new(name, options.into_iter().map(|(option, value)| (option.to_owned(), value)))
    }

    pub fn exists(name: &str) -> bool {
        SCHEMES.iter().any(|(scheme, _)| *scheme == name)
    }

    pub fn name(&self) -> &str {
        &self.written.name
    }

    /// Whether equal values have equal tokens, so that tokens can be joined and grouped.
    pub fn is_deterministic(&self) -> bool {
        self.method != Method::Gcm
    }

    pub fn is_reversible(&self) -> bool {
        self.method != Method::Hash
    }

    /// Whether a token can be told from anything else, so that an altered one is an error.
    pub fn is_authenticated(&self) -> bool {
        matches!(self.method, Method::Sealed(_) | Method::Gcm)
    }

    /// Whether a token has its value's length and layout.
    pub fn keeps_shape(&self) -> bool {
        matches!(self.method, Method::Shape(_))
    }

    /// Whether all-digit values are standard FF1, so that a key from another product is of use.
    pub fn takes_imported_key(&self) -> bool {
        matches!(&self.method, Method::Shape(options) if options.family == Family::Shape)
    }

    /// The type that it works in.
    pub(crate) fn value_type(&self) -> DataType {
        match &self.method {
            Method::Ranged(ranged) => ranged.data_type.clone(),
            _ => DataType::Utf8,
        }
    }
}

impl TryFrom<Written> for Scheme {
    type Error = Error;

    fn try_from(written: Written) -> Result<Self> {
        let Written { name, options } = &written;
        let Some((_, allowed)) = SCHEMES.iter().find(|(scheme, _)| scheme == name) else {
            let names: Vec<&str> = SCHEMES.iter().map(|(name, _)| *name).collect();
            return Err(Error::Options(format!("there is no scheme {name:?}; the schemes are {}", names.join(", "))));
        };
        if let Some(unknown) = options.keys().find(|option| !allowed.contains(&option.as_str())) {
            let allowed = if allowed.is_empty() { "none".to_owned() } else { allowed.join(", ") };
            return Err(Error::Options(format!("the scheme {name} has no option {unknown:?}; it takes {allowed}")));
        }
        let ranged = |data_type| Ranged::new(data_type, options.get("min"), options.get("max")).map(Method::Ranged);
        let method = match name.as_str() {
            "digits" | "shape" => written.shape(Family::Shape)?,
            "card" => written.shape(Family::Card)?,
            "iban" => written.shape(Family::Iban)?,
            "uuid" => written.shape(Family::Uuid)?,
            "siv" => Method::Sealed(Spelling::Opaque),
            "email" => {
                Method::Sealed(Spelling::Email { keep_domain: written.option("keep_domain", false, "true or false")? })
            }
            "gcm" => Method::Gcm,
            "hash" => Method::Hash,
            "integer" => ranged(DataType::Int64)?,
            "decimal" => ranged(written.decimal_type()?)?,
            "date" => ranged(DataType::Date32)?,
            _ => ranged(DataType::Timestamp(written.time_unit()?, None))?,
        };
        Ok(Self { written, method })
    }
}

impl Written {
    fn option<T: FromStr>(&self, option: &str, default: T, expected: &str) -> Result<T> {
        let parse = |text: &String| text.parse().map_err(|_| Error::Options(format!("{option} must be {expected}")));
        self.options.get(option).map_or(Ok(default), parse)
    }

    fn shape(&self, family: Family) -> Result<Method> {
        let keep = |option| self.option(option, 0u8, "a number from 0 to 255").map(usize::from);
        let alphabet = self.options.get("alphabet").cloned();
        if alphabet.is_some() {
            Classes::new(alphabet.as_deref()).map_err(|cause| Error::Options(cause.into()))?;
        }
        let tweak = self.options.get("tweak").map_or("", String::as_str);
        let tweak = data_encoding::HEXLOWER_PERMISSIVE.decode(tweak.as_bytes()).ok().filter(|tweak| tweak.len() <= 256);
        let tweak = tweak.ok_or_else(|| Error::Options("tweak must be at most 256 bytes, in hexadecimal".into()))?;
        Ok(Method::Shape(ShapeOptions {
            family,
            keep_first: keep("keep_first")?,
            keep_last: keep("keep_last")?,
            alphabet,
            tweak,
        }))
    }

    fn decimal_type(&self) -> Result<DataType> {
        let precision: u8 = self.option("precision", 18, "a number from 1 to 38")?;
        let scale: u8 = self.option("scale", precision.min(2), "a number from 0 to the precision")?;
        if !(1..=38).contains(&precision) || scale > precision {
            return Err(Error::Options("precision must be from 1 to 38, and scale from 0 to the precision".into()));
        }
        Ok(DataType::Decimal128(precision, scale as i8))
    }

    fn time_unit(&self) -> Result<TimeUnit> {
        match self.options.get("unit").map_or("us", String::as_str) {
            "s" => Ok(TimeUnit::Second),
            "ms" => Ok(TimeUnit::Millisecond),
            "us" => Ok(TimeUnit::Microsecond),
            "ns" => Ok(TimeUnit::Nanosecond),
            _ => Err(Error::Options("unit must be s, ms, us or ns".into())),
        }
    }
}

impl From<Scheme> for Written {
    fn from(scheme: Scheme) -> Self {
        scheme.written
    }
}

/// As it is written in `CREATE ELEMENT`.
impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spell = |(option, value): (&String, &String)| format!("{option} = '{}'", value.replace('\'', "''"));
        let options: Vec<String> = self.written.options.iter().map(spell).collect();
        match options.is_empty() {
            true => f.write_str(self.name()),
            false => write!(f, "{} ({})", self.name(), options.join(", ")),
        }
    }
}
