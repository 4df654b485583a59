//! The ways that text spells numbers, truth values and dates. A column gets a type only if all its values
//! are spelled one way. The field remembers that way, so that writing gives the text back.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, Date32Type, Field, TimeUnit};
use chrono::format::{Item, Parsed, StrftimeItems};
use chrono::{Datelike, NaiveDate, NaiveTime, Timelike};

pub const SPELLING_KEY: &str = "cloakroom.spelling";
const ANY_FLOAT: &str = "any";
const ISO_DATE: &str = "%Y-%m-%d";

const DATES: [&str; 13] = [
    ISO_DATE,
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%d %B %Y",
    "%b %d, %Y",
    "%B %d, %Y",
];
/// Other offsets are not here: a timestamp would lose them.
const TIMES: [&str; 10] = [
    "",
    "T%H:%M:%S%.f",
    " %H:%M:%S%.f",
    "T%H:%M:%S%.fZ",
    "T%H:%M:%S%.f+00:00",
    " %H:%M:%S%.f+00:00",
    " %H:%M",
    "T%H:%M",
    " %I:%M:%S %p",
    " %I:%M %p",
];
const TRUTHS: [[&str; 2]; 3] = [["false", "true"], ["FALSE", "TRUE"], ["False", "True"]];

static MOMENTS: LazyLock<Vec<Spelling>> = LazyLock::new(|| {
    DATES
        .iter()
        .flat_map(|date| TIMES.iter().filter_map(move |time| Spelling::moment(&format!("{date}{time}"))))
        .collect()
});

#[derive(Clone, Debug, PartialEq)]
pub enum Spelling {
    Integer,
    /// Always `scale` digits after the point.
    Decimal {
        point: u8,
        precision: u8,
        scale: u8,
    },
    /// The fewest digits that give the float back. A whole number ends in `.0`, or never does.
    Float {
        point: u8,
        whole_has_point: bool,
    },
    /// A JSON number, where `1.10` is just 1.1.
    AnyFloat,
    Truth([&'static str; 2]),
    Moment(Arc<Moment>),
}

#[derive(Debug, PartialEq)]
pub struct Moment {
    pub pattern: String,
    items: Vec<Item<'static>>,
    data_type: DataType,
}

impl Spelling {
    /// Every spelling that `text` is in, the narrowest first.
    pub fn all_for(text: &str) -> Vec<Self> {
        let mut all = vec![Self::Integer];
        for point in [b'.', b','] {
            let scale = Number::split(text, point).map_or(0, |number| number.fraction.len().min(39) as u8);
            let precisions = [18, 38].into_iter().filter(|&precision| (2..precision).contains(&scale));
            all.extend(precisions.map(|precision| Self::Decimal { point, precision, scale }));
            all.extend([false, true].map(|whole_has_point| Self::Float { point, whole_has_point }));
        }
        all.extend(TRUTHS.map(Self::Truth));
        if (8..40).contains(&text.len()) && text.bytes().filter(u8::is_ascii_digit).count() >= 5 {
            all.extend(MOMENTS.iter().cloned());
        }
        all.retain(|spelling| spelling.fits(text));
        all
    }

    pub fn moment(pattern: &str) -> Option<Self> {
        let items = StrftimeItems::new(pattern).parse_to_owned().ok()?;
        let zone =
            (pattern.ends_with('Z') || pattern.ends_with("+00:00") || pattern.ends_with('z')).then(|| "UTC".into());
        let timed = ["%H", "%I", "%T", "%R"].iter().any(|item| pattern.contains(item));
        let data_type = if timed { DataType::Timestamp(TimeUnit::Microsecond, zone) } else { DataType::Date32 };
        pattern.contains('%').then(|| Self::Moment(Arc::new(Moment { pattern: pattern.into(), items, data_type })))
    }

    /// The spelling that a field remembers, or else the usual one for its type.
    pub fn of(field: &Field) -> Option<Self> {
        let noted = field.metadata().get(SPELLING_KEY).map(String::as_str);
        let point = if noted.is_some_and(|noted| noted.contains(',')) { b',' } else { b'.' };
        match field.data_type() {
            DataType::Int64 => Some(Self::Integer),
            &DataType::Decimal128(precision, scale @ 1..) => {
                Some(Self::Decimal { point, precision, scale: scale as u8 })
            }
            DataType::Float64 if noted == Some(ANY_FLOAT) => Some(Self::AnyFloat),
            DataType::Float64 => {
                Some(Self::Float { point, whole_has_point: noted.is_none_or(|noted| noted.ends_with('0')) })
            }
            DataType::Boolean => {
                Some(Self::Truth(*TRUTHS.iter().find(|words| Some(words[1]) == noted).unwrap_or(&TRUTHS[0])))
            }
            DataType::Date32 | DataType::Timestamp(..) => {
                Self::moment(noted.unwrap_or(ISO_DATE)).filter(|moment| &moment.data_type() == field.data_type())
            }
            _ => None,
        }
    }

    pub fn field(&self, name: &str) -> Field {
        let noted = match self {
            Self::Integer => "1".to_owned(),
            Self::AnyFloat => ANY_FLOAT.to_owned(),
            Self::Decimal { point, .. } | Self::Float { point, whole_has_point: true } => {
                format!("1{}0", char::from(*point))
            }
            Self::Float { point, whole_has_point: false } => format!("1{}5", char::from(*point)),
            Self::Truth([_, truth]) => (*truth).to_owned(),
            Self::Moment(moment) => moment.pattern.clone(),
        };
        Field::new(name, self.data_type(), true).with_metadata([(SPELLING_KEY.to_owned(), noted)].into())
    }

    pub fn data_type(&self) -> DataType {
        match self {
            Self::Integer => DataType::Int64,
            Self::Decimal { precision, scale, .. } => DataType::Decimal128(*precision, *scale as i8),
            Self::Float { .. } | Self::AnyFloat => DataType::Float64,
            Self::Truth(_) => DataType::Boolean,
            Self::Moment(moment) => moment.data_type.clone(),
        }
    }

    pub fn is_iso_date(&self) -> bool {
        matches!(self, Self::Moment(moment) if moment.pattern == ISO_DATE)
    }

    pub fn point(&self) -> Option<u8> {
        match self {
            Self::Decimal { point, .. } | Self::Float { point, .. } => Some(*point),
            _ => None,
        }
    }

    pub fn fits(&self, text: &str) -> bool {
        match self {
            Self::Integer => integer(text).is_some(),
            Self::Decimal { point, precision, scale } => decimal(text, *point, *precision, *scale).is_some(),
            Self::Float { point, whole_has_point } => float(text, *point, *whole_has_point).is_some(),
            Self::AnyFloat => any_float(text).is_some(),
            Self::Truth(words) => words.contains(&text),
            Self::Moment(moment) => moment.parse(text).is_some(),
        }
    }
}

/// Digits with no sign but `-`, and no zero in front.
pub struct Number<'a> {
    negative: bool,
    pub whole: &'a [u8],
    pub fraction: &'a [u8],
}

impl<'a> Number<'a> {
    #[inline]
    pub fn split(text: &'a str, point: u8) -> Option<Self> {
        let digits = text.strip_prefix('-').unwrap_or(text).as_bytes();
        let (whole, rest) =
            digits.split_at(digits.iter().position(|byte| !byte.is_ascii_digit()).unwrap_or(digits.len()));
        let fraction = match rest {
            [] => rest,
            [first, fraction @ ..]
                if *first == point && !fraction.is_empty() && fraction.iter().all(u8::is_ascii_digit) =>
            {
                fraction
            }
            _ => return None,
        };
        matches!(whole, [_] | [b'1'..=b'9', ..]).then_some(Self {
            negative: digits.len() < text.len(),
            whole,
            fraction,
        })
    }

    /// Whether the mark could be one between thousands, as in `1,200`.
    pub fn could_be_grouped(&self) -> bool {
        self.fraction.len() == 3 && self.whole.len() <= 3 && self.whole != b"0"
    }

    /// All the digits as one number, if there are at most `most`. `None` for a negative zero too.
    #[inline]
    fn unscaled(&self, most: usize) -> Option<i128> {
        let digits = || self.whole.iter().chain(self.fraction).map(|digit| digit - b'0');
        let size = match self.fraction.len() + if self.whole == b"0" { 0 } else { self.whole.len() } {
            count if count > most => return None,
            ..=19 => digits().fold(0u64, |sum, digit| 10 * sum + u64::from(digit)).into(),
            _ => digits().fold(0i128, |sum, digit| 10 * sum + i128::from(digit)),
        };
        if self.negative { (size != 0).then_some(-size) } else { Some(size) }
    }
}

#[inline]
pub fn integer(text: &str) -> Option<i64> {
    Number::split(text, b'.').filter(|number| number.fraction.is_empty())?.unscaled(19)?.try_into().ok()
}

#[inline]
pub fn decimal(text: &str, point: u8, precision: u8, scale: u8) -> Option<i128> {
    Number::split(text, point).filter(|number| number.fraction.len() == usize::from(scale))?.unscaled(precision.into())
}

#[inline]
pub fn float(text: &str, point: u8, whole_has_point: bool) -> Option<f64> {
    let parse = || if point == b'.' { text.parse::<f64>().ok() } else { text.replace(',', ".").parse().ok() };
    let Some(number) = Number::split(text, point) else {
        // As programs print very large and very small floats. `12E3` is more likely a code.
        let (mantissa, exponent) = text.split_once(['e', 'E'])?;
        let printed =
            Number::split(mantissa, point).is_some_and(|number| number.whole.len() == 1 && number.fraction.len() <= 16);
        return parse().filter(|value| printed && exponent.starts_with(['+', '-']) && value.is_normal());
    };
    let tidy = match number.fraction {
        [] => !whole_has_point,
        b"0" => whole_has_point,
        fraction => !fraction.ends_with(b"0"),
    };
    // Up to 15 digits always survive a float.
    let survives = |value: &f64| {
        let mut spelled = Vec::new();
        number.whole.len() + number.fraction.len() <= 15
            || (spell_float(*value, point, whole_has_point, &mut spelled).is_ok() && spelled == text.as_bytes())
    };
    parse().filter(|value| tidy && survives(value))
}

#[inline]
pub fn any_float(text: &str) -> Option<f64> {
    let digits = text.bytes().take_while(|byte| !matches!(byte, b'e' | b'E')).filter(u8::is_ascii_digit).count();
    let short = text.parse().ok().filter(|value: &f64| digits <= 15 && value.is_finite());
    short.or_else(|| float(text, b'.', text.ends_with(".0")))
}

/// The fewest digits that read back, with no exponent.
#[inline]
pub fn spell_float(value: f64, point: u8, whole_has_point: bool, out: &mut Vec<u8>) -> std::io::Result<()> {
    let start = out.len();
    // The range in which the faster library writes no exponent.
    match (1e-4..1e15).contains(&value.abs()) {
        true => out.extend_from_slice(ryu::Buffer::new().format_finite(value).trim_end_matches(".0").as_bytes()),
        false => write!(out, "{value}")?,
    }
    if whole_has_point && value.is_finite() && value.fract() == 0.0 {
        out.extend_from_slice(b".0");
    }
    if point != b'.' {
        out[start..].iter_mut().filter(|byte| **byte == b'.').for_each(|byte| *byte = point);
    }
    Ok(())
}

impl Moment {
    /// Days or microseconds since 1970.
    #[inline]
    pub fn parse(&self, text: &str) -> Option<i64> {
        if self.pattern == ISO_DATE {
            let number = |digits: &[u8]| {
                digits
                    .iter()
                    .try_fold(0, |sum, digit| digit.is_ascii_digit().then(|| 10 * sum + u32::from(digit - b'0')))
            };
            let bytes @ [_, _, _, _, b'-', _, _, b'-', _, _] = text.as_bytes() else { return None };
            let date =
                NaiveDate::from_ymd_opt(number(&bytes[..4])? as i32, number(&bytes[5..7])?, number(&bytes[8..])?)?;
            return Some(Date32Type::from_naive_date(date).into());
        }
        let mut parsed = Parsed::new();
        chrono::format::parse(&mut parsed, text, self.items.iter()).ok()?;
        // chrono would take `01/02/03` for the year 3.
        let spelled_out = |date: &NaiveDate| date.year() >= 1000 || text.starts_with(&format!("{:04}-", date.year()));
        let date = parsed.to_naive_date().ok().filter(|date| spelled_out(date) && !text.starts_with([' ', '+']))?;
        if self.data_type == DataType::Date32 {
            return Some(Date32Type::from_naive_date(date).into());
        }
        let exact = |time: &NaiveTime| time.nanosecond().is_multiple_of(1000) && time.nanosecond() < 1_000_000_000;
        let local = date.and_time(parsed.to_naive_time().ok().filter(exact)?).and_utc().timestamp_micros();
        Some(local - 1_000_000 * i64::from(parsed.offset().unwrap_or(0)))
    }
}
