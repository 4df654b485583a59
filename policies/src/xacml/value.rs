use std::cmp::Ordering;

use chrono::{DateTime, NaiveDateTime, Utc};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    String,
    Boolean,
    Integer,
    Double,
    AnyUri,
    Date,
    Time,
    DateTime,
    X500Name,
}

/// As function names spell them.
pub const TYPES: [(Type, &str); 9] = [
    (Type::String, "string"),
    (Type::Boolean, "boolean"),
    (Type::Integer, "integer"),
    (Type::Double, "double"),
    (Type::AnyUri, "anyURI"),
    (Type::Date, "date"),
    (Type::Time, "time"),
    (Type::DateTime, "dateTime"),
    (Type::X500Name, "x500Name"),
];

#[derive(Clone)]
pub enum Value {
    Text(String),
    /// One of the catalog's names, in small letters. It matches text without regard to case.
    Name(String),
    Boolean(bool),
    Integer(i64),
    Double(f64),
    Moment(DateTime<Utc>),
    Bag(Vec<Value>),
}

impl Type {
    pub fn named(uri: &str) -> Option<Self> {
        let prefix = |kind: Self| {
            if kind == Self::X500Name {
                "urn:oasis:names:tc:xacml:1.0:data-type:"
            } else {
                "http://www.w3.org/2001/XMLSchema#"
            }
        };
        TYPES.iter().find(|(kind, name)| uri.strip_prefix(prefix(*kind)) == Some(name)).map(|(kind, _)| *kind)
    }

    pub fn read(self, text: &str) -> Option<Value> {
        let trimmed = text.trim();
        Some(match self {
            Self::String => Value::Text(text.to_owned()),
            Self::AnyUri => Value::Text(trimmed.to_owned()),
            Self::X500Name => {
                let part = |part: &str| {
                    part.split_once('=').map(|(name, value)| {
                        format!("{}={}", name.trim(), value.split_whitespace().collect::<Vec<_>>().join(" "))
                    })
                };
                Value::Text(trimmed.to_lowercase().split(',').map(part).collect::<Option<Vec<_>>>()?.join(","))
            }
            Self::Boolean => Value::Boolean(["false", "0", "true", "1"].iter().position(|word| *word == trimmed)? > 1),
            Self::Integer => Value::Integer(trimmed.parse().ok()?),
            Self::Double => Value::Double(trimmed.parse().ok()?),
            Self::DateTime => moment(trimmed)?,
            // The day on which XPath compares times.
            Self::Time => moment(&format!("1972-12-31T{trimmed}"))?,
            Self::Date => {
                trimmed.split_at_checked(10).and_then(|(date, zone)| moment(&format!("{date}T00:00:00{zone}")))?
            }
        })
    }
}

/// With no zone, it is in UTC.
fn moment(text: &str) -> Option<Value> {
    let zoned = DateTime::parse_from_rfc3339(text).ok().map(|moment| moment.to_utc());
    zoned.or_else(|| Some(text.parse::<NaiveDateTime>().ok()?.and_utc())).map(Value::Moment)
}

impl Value {
    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) | Self::Name(text) = self { Some(text) } else { None }
    }

    pub fn bag(&self) -> Option<&[Self]> {
        if let Self::Bag(values) = self { Some(values) } else { None }
    }

    pub fn truth(&self) -> Option<bool> {
        if let Self::Boolean(truth) = self { Some(*truth) } else { None }
    }

    /// Both as text, in small letters if either is a name.
    pub fn texts(&self, other: &Self) -> Option<(String, String)> {
        let folds = matches!(self, Self::Name(_)) || matches!(other, Self::Name(_));
        let fold = |text: &str| if folds { text.to_lowercase() } else { text.to_owned() };
        Some((fold(self.text()?), fold(other.text()?)))
    }

    pub fn compare(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Boolean(a), Self::Boolean(b)) => Some(a.cmp(b)),
            (Self::Integer(a), Self::Integer(b)) => Some(a.cmp(b)),
            (Self::Double(a), Self::Double(b)) => a.partial_cmp(b),
            (Self::Moment(a), Self::Moment(b)) => Some(a.cmp(b)),
            _ => self.texts(other).map(|(a, b)| a.cmp(&b)),
        }
    }

    pub fn is_in(&self, bag: &[Self]) -> bool {
        bag.iter().any(|item| self.compare(item) == Some(Ordering::Equal))
    }
}
