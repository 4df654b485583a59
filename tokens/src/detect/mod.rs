//! Finds sensitive columns from their names and a sample of their values. A finding never holds a value.

mod names;
mod values;

use std::fmt;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use crate::convert::{is_text, plain_type, to_text};

/// The most values on which a column's make-up is judged. All are searched for stray identifiers.
const JUDGED_VALUES: usize = 500;
/// Of a longer value, only this many bytes are looked at.
const LONGEST_VALUE: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    NationalId,
    Card,
    Iban,
    Email,
    Phone,
    Name,
    Address,
    Postcode,
    LifeDate,
    Coordinate,
    Document,
    RecordNumber,
    IpAddress,
    Uuid,
    Secret,
    FreeText,
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub kind: Kind,
    /// A built-in element, or a scheme.
    pub protection: &'static str,
    pub reason: String,
}

/// Some values of one leaf, none of them NULL or empty.
pub struct Sample {
    pub path: Vec<String>,
    pub data_type: DataType,
    pub values: Vec<String>,
}

impl Sample {
    pub fn new(path: Vec<String>, data_type: &DataType) -> Self {
        Self { path, data_type: plain_type(data_type).clone(), values: Vec::new() }
    }

    /// Adds the values that have a spelling, which bytes do if they are UTF-8.
    pub fn extend(&mut self, values: &ArrayRef) {
        let text = to_text(values).ok().or_else(|| Some(cast(values, &DataType::Utf8).ok()?.as_string().clone()));
        for text in text.iter().filter(|text| text.null_count() < text.len()) {
            let filled = text.iter().flatten().map(str::trim).filter(|value| !value.is_empty());
            self.values.extend(filled.map(|value| value[..value.floor_char_boundary(LONGEST_VALUE)].to_owned()));
        }
    }

    /// The leaf's own name, as small words with spaces between them.
    pub fn words(&self) -> String {
        names::words(self.path.last().map_or("", String::as_str))
    }

    /// Whether it is text that is mostly numbers, in any spelling. Codes with zeros in front are not.
    pub fn is_mostly_numbers(&self) -> bool {
        let is_number = |value: &&&str| {
            value.contains(char::is_numeric)
                && value.chars().all(|sign| sign.is_numeric() || " \u{a0}.,．()+-−".contains(sign))
        };
        let is_code =
            |value: &&str| matches!(value.as_bytes(), [b'0', b'0'..=b'9', ..]) || value.trim_matches('-').contains('-');
        let values = self.judged();
        self.holds_text() && !values.iter().any(is_code) && 2 * values.iter().filter(is_number).count() > values.len()
    }

    fn judged(&self) -> Vec<&str> {
        self.values.iter().step_by(self.values.len().div_ceil(JUDGED_VALUES).max(1)).map(String::as_str).collect()
    }

    fn holds_text(&self) -> bool {
        is_text(&self.data_type)
            || matches!(self.data_type, DataType::Binary | DataType::LargeBinary | DataType::BinaryView)
    }
}

/// A finding or none for each of a file's leaves, which must be in the file's order.
pub fn examine(samples: &[Sample]) -> Vec<Option<Finding>> {
    let mut findings: Vec<Option<Finding>> = samples.iter().map(examine_one).collect();
    for at in 1..samples.len() {
        let pair = [&samples[at - 1], &samples[at]];
        if pair.iter().all(|sample| names::says_nothing(sample))
            && findings[at - 1].is_none()
            && values::are_coordinates(pair)
        {
            let finding =
                finding(Kind::Coordinate, pair[0], "two neighbouring columns read as latitude and longitude".into());
            findings[at - 1..=at].fill(Some(finding));
        }
    }
    findings
}

/// Whether a column's name is itself someone's name, address or id, as when a file has no header.
pub fn is_identifier(name: &str) -> bool {
    values::is_identifier(name)
}

fn examine_one(sample: &Sample) -> Option<Finding> {
    let named = names::kind(sample).filter(|&kind| values::could_be(kind, sample));
    let (kind, reason) = match (named, values::kind(sample)) {
        (Some(named), Some((shown, share))) if named == shown => {
            (named, format!("its name, and {share}% of sampled values"))
        }
        (Some(named), Some((shown, _))) if !shown.is_unmistakable() => (named, "its name".to_owned()),
        (_, Some((shown, share))) => (shown, format!("{share}% of sampled values")),
        (Some(named), None) => (named, "its name".to_owned()),
        (None, None) => {
            let (inner, count) = values::mentions(sample)?;
            (
                Kind::FreeText,
                format!(
                    "{count} sampled {} of the kind {inner}",
                    if count == 1 { "value has a mention" } else { "values have mentions" }
                ),
            )
        }
    };
    Some(finding(kind, sample, reason))
}

fn finding(kind: Kind, sample: &Sample, reason: String) -> Finding {
    let spelled = is_text(&sample.data_type) || sample.data_type.is_numeric() || sample.data_type.is_null();
    let protection = match (kind, &sample.data_type) {
        (Kind::LifeDate, DataType::Date32) => "date",
        // As dates they join with the same dates in other files.
        (Kind::LifeDate, DataType::Timestamp(..))
            if sample.values.iter().all(|value| value.ends_with("T00:00:00")) && !sample.values.is_empty() =>
        {
            "date"
        }
        (Kind::LifeDate, DataType::Timestamp(..)) => "timestamp",
        (Kind::FreeText | Kind::Secret, _) => "gcm",
        (Kind::Name, _) => "name",
        (Kind::Address, _) => "address",
        (Kind::Email, _) => "email",
        (Kind::Uuid, DataType::FixedSizeBinary(16)) => "uuid",
        (Kind::LifeDate | Kind::Coordinate | Kind::IpAddress, _) => "siv",
        _ if !spelled => "siv",
        (Kind::NationalId, _) => "ssn",
        (Kind::Card, _) => "card",
        (Kind::Iban, _) => "iban",
        (Kind::Phone, _) => "phone",
        (Kind::Uuid, _) => "uuid",
        (Kind::Postcode | Kind::Document | Kind::RecordNumber, _) => "shape",
    };
    Finding { kind, protection, reason }
}

impl Kind {
    /// Whether values of this kind outweigh a name that says otherwise.
    fn is_unmistakable(self) -> bool {
        matches!(self, Self::Email | Self::Iban | Self::Uuid | Self::IpAddress)
    }

    /// Whether a file with such a column is about people.
    pub fn is_personal(self) -> bool {
        matches!(
            self,
            Self::NationalId | Self::Card | Self::Iban | Self::Email | Self::Name | Self::LifeDate | Self::Document
        )
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NationalId => "national id",
            Self::Card => "card number",
            Self::Iban => "IBAN",
            Self::Email => "email address",
            Self::Phone => "phone number",
            Self::Name => "person's name",
            Self::Address => "address",
            Self::Postcode => "postcode",
            Self::LifeDate => "birth or death date",
            Self::Coordinate => "coordinate",
            Self::Document => "passport or licence number",
            Self::RecordNumber => "account or record number",
            Self::IpAddress => "IP address",
            Self::Uuid => "UUID",
            Self::Secret => "password or security code",
            Self::FreeText => "free text",
        })
    }
}

/// The patterns are constants, which the tests compile.
#[expect(clippy::expect_used, reason = "see above")]
fn pattern(source: &str) -> regex::Regex {
    regex::Regex::new(source).expect("a valid pattern")
}
