//! What a column's values say.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::LazyLock;

use arrow::datatypes::DataType;
use regex::Regex;

use super::{Kind, Sample, names, pattern};
use crate::text::{iban_remainder, luhn_remainder};

// Sources use `[0-9]` and ASCII word boundaries, which compile and run far faster than Unicode's.
const EMAIL: &str = r"[^\x00-\x20@<>,;]+@[^\x00-\x20@<>,;.]+(?:\.[^\x00-\x20@<>,;.]+)*\.[A-Za-z]{2,}";
const NATIONAL_ID: &str = concat!(
    r"[0-9]{3}-[0-9]{2}-[0-9]{4}|[0-9]{3} [0-9]{2} [0-9]{4}",
    r"|[A-Z]{2} ?[0-9]{2} ?[0-9]{2} ?[0-9]{2} ?[A-D]",
    r"|[0-9]{3}\.[0-9]{3}\.[0-9]{3}-[0-9]{2}"
);
const PHONE: &str = concat!(
    r"\+[0-9](?:[ ().-]{0,2}[0-9]){7,14}",
    r"|(?:1[ .-])?(?:\([0-9]{3}\) ?|[0-9]{3}[ .-])[0-9]{3}[ .-][0-9]{4}",
    r"|0[0-9]{2,4} [0-9]{3,4} ?[0-9]{3,4}"
);
const CARD: &str = r"[2-6](?:[ -]?[0-9]){12,18}";
const IBAN: &str = r"[A-Z]{2}[0-9]{2}(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?";
const IP: &str = r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}";
const POSTCODE: &str = r"[A-Z]{1,2}[0-9][A-Z0-9]? [0-9][A-Z]{2}|[A-Z][0-9][A-Z] [0-9][A-Z][0-9]|[0-9]{5}-[0-9]{4}";
const STREET: &str = concat!(
    r"[0-9]{1,6}[A-Za-z]?,? (?:[A-Z0-9][^ ]* ){1,4}",
    r"(?i-u:st|street|ave|avenue|rd|road|blvd|boulevard|dr|drive|ln|lane|way|ct|court|pl|place",
    r"|ter|terrace|trail|trace|pkwy|parkway|hwy|highway|cir|circle|sq|square|row|close|crescent|alley|plaza)(?-u:\b)",
    r"|[0-9]{1,4},? (?i-u:rue|avenue|boulevard|calle|place) [^ ]|(?:Rua|Calle|Via|Avenida|Av\.) [A-Z][^0-9]{2,40}[0-9]",
    r"|(?:tra(?:ß|ss)e|weg|platz|gasse|straat|gracht|gatan|veien|katu) [0-9]",
);
const TITLED_NAME: &str = r#"(?:Mr|Mrs|Ms|Miss|Dr)\.? [A-Z][a-z]+|(?i-u:(?:first|last|full)[ _]?name)"?: ?"?[A-Z]"#;
const BIRTH: &str = r"(?i-u:dob|born|date of birth)(?: on)?:? ?[0-9]{1,4}[./-][0-9]{1,2}[./-][0-9]{1,4}";
const DOCUMENT: &str = r"(?i-u:passport|licen[cs]e)(?i-u: no\.?| number)?:? #?[A-Z]{0,2}[0-9]{6,}";
/// An id after its label, in prose or in a cell of JSON.
const LABELLED: &str = r#"(?i-u:ssn|social security(?: number)?|national[ _]?id|tax[ _]?id)["':=# ]{1,4}[0-9]{9}"#;
const POSITION: &str = r"-?[0-9]{1,2}\.[0-9]{4,}, ?-?[0-9]{1,3}\.[0-9]{4,}";

const GIVEN_NAMES: &str = "aaron adam ahmed alan albert alex alexander alexandre ali alice amanda amy ana andrea \
    andrew angela \
    ann anna anne anthony antonio ashley barbara ben benjamin betty bob brandon brenda brian camille carl carlos carol \
    catherine charles charlotte chris christine christopher claire cynthia dan daniel david deborah dennis diana \
    diego donald \
    donna dorothy eduardo edward elena elizabeth emily emma eric eva fatima fernanda francesco frank françois gabriel \
    gary \
    george giulia grace gregory hannah hans harry heather helen helena henry hugo isabel isabelle ivan jack jacob \
    james jan \
    jane janet jason jean jeffrey jennifer jessica john jonathan jorge jose joseph josé joshua joão juan julia julie \
    justin \
    karen karl kathleen kathy kelly kenneth kevin kimberly larry laura leonie linda lisa lucas luis luís manuel marc \
    marco \
    margaret maria marie mark marta martha martin mary mateo matthew melissa michael michelle miguel mohamed mohammed \
    muhammad nancy natalia nicholas nicole noah olga oliver olivia omar pablo pamela patricia patrick paul pedro \
    peter pierre \
    priya rachel rahul raymond rebecca richard robert roberto ronald rosa ruth ryan samuel sandra sara sarah scott \
    sharon \
    sofia sophie stefan stephanie stephen steve steven susan teresa thomas tim timothy tom victor victoria walter wei \
    william";

/// A kind, the share of values that must show it, and the test of one value.
type Test = (Kind, usize, fn(&str) -> bool);

macro_rules! matches_whole {
    ($source:expr) => {{
        static WHOLE: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("^(?:{})$", $source)));
        |value: &str| WHOLE.is_match(value)
    }};
}

/// A tenth of all numbers pass Luhn's check, so cards need a clear majority.
const TESTS: &[Test] = &[
    (Kind::Card, 70, is_card),
    (Kind::Email, 50, |value| value.contains('@') && matches_whole!(EMAIL)(value)),
    (Kind::Uuid, 80, is_uuid),
    (Kind::Iban, 50, is_iban),
    (Kind::IpAddress, 70, |value| value.parse::<IpAddr>().is_ok()),
    (Kind::NationalId, 50, |value| digits(value) >= 6 && matches_whole!(NATIONAL_ID)(value)),
    (Kind::Phone, 50, |value| digits(value) >= 8 && matches_whole!(PHONE)(value)),
    (Kind::Postcode, 50, |value| digits(value) >= 2 && matches_whole!(POSTCODE)(value)),
    (Kind::Coordinate, 50, |value| digits(value) >= 10 && matches_whole!(POSITION)(value)),
    (Kind::Address, 25, is_address),
    (Kind::Name, 30, is_name),
];

/// The kind that enough values show, and their share in percent.
pub fn kind(sample: &Sample) -> Option<(Kind, usize)> {
    if sample.data_type == DataType::FixedSizeBinary(16) && sample.words().contains("id") {
        return Some((Kind::Uuid, 100));
    }
    let values = sample.judged();
    let share = |test: fn(&str) -> bool| 100 * values.iter().filter(|value| test(value)).count() / values.len().max(1);
    let tests = match &sample.data_type {
        _ if sample.holds_text() => TESTS,
        number if number.is_numeric() => &TESTS[..1],
        _ => &[],
    };
    let tests =
        tests.iter().filter(|(kind, ..)| !(matches!(kind, Kind::Name | Kind::Address) && names::names_a_thing(sample)));
    let found =
        tests.map(|&(kind, needed, test)| (kind, needed, share(test))).find(|(_, needed, share)| share >= needed);
    // Order and product numbers look the same, so a name that says anything else is believed.
    let document = || {
        let share = share(|value| matches_whole!("[A-Z]{1,2}[0-9]{6,9}[A-Z]?")(value));
        let distinct = 10 * values.iter().collect::<HashSet<_>>().len() > 9 * values.len();
        (share >= 90 && distinct).then_some((Kind::Document, share))
    };
    found
        .map(|(kind, _, share)| (kind, share))
        .or_else(|| (sample.holds_text() && names::says_nothing(sample)).then(document)?)
}

/// Whether the values leave room for what the name says. `phone_calls` holds no phone numbers.
pub fn could_be(kind: Kind, sample: &Sample) -> bool {
    let some = |test: fn(&String) -> bool| sample.values.is_empty() || sample.values.iter().any(test);
    let is_bare = !sample.words().contains(' ');
    match kind {
        Kind::Phone => is_bare || some(|value| digits(value) >= 7),
        Kind::Card => is_bare || some(|value| digits(value) >= 12 || value.contains(['*', 'X', 'x'])),
        Kind::Email => is_bare || some(|value| value.contains('@')),
        _ => true,
    }
}

pub fn is_identifier(text: &str) -> bool {
    let shows = |(kind, _, test): &Test| test(text) && (*kind != Kind::Name || is_full_name(text));
    TESTS.iter().any(shows)
}

/// A given name, and one more capitalized word that names no column, as `Grace Period` does.
fn is_full_name(text: &str) -> bool {
    let common =
        ["period", "date", "up", "down", "type", "id", "code", "status", "count", "name", "days", "value", "amount"];
    text.split_once(' ').is_some_and(|(given, rest)| {
        is_name(given) && rest.starts_with(char::is_uppercase) && !common.contains(&rest.to_lowercase().as_str())
    })
}

/// The first kind of identifier that any value mentions, and how many values mention it.
pub fn mentions(sample: &Sample) -> Option<(Kind, usize)> {
    static MENTIONS: LazyLock<Vec<(Kind, Regex)>> = LazyLock::new(|| {
        let sources = [
            (Kind::Email, EMAIL),
            (Kind::NationalId, NATIONAL_ID),
            (Kind::NationalId, LABELLED),
            (Kind::Card, CARD),
            (Kind::Iban, IBAN),
            (Kind::Phone, PHONE),
            (Kind::IpAddress, IP),
            (Kind::Address, STREET),
            (Kind::Postcode, POSTCODE),
            (Kind::Name, TITLED_NAME),
            (Kind::LifeDate, BIRTH),
            (Kind::Document, DOCUMENT),
            (Kind::Coordinate, POSITION),
        ];
        let named = format!(
            r"(?-u:\b)(?:{}) [A-Z][a-z]{{2,}}",
            GIVEN_NAMES
                .split_whitespace()
                .map(|name| name[..1].to_uppercase() + &name[1..])
                .collect::<Vec<_>>()
                .join("|")
        );
        sources
            .into_iter()
            .chain([(Kind::Name, named.as_str())])
            .map(|(kind, source)| (kind, pattern(source)))
            .collect()
    });
    let could_mention =
        |value: &&String| sample.holds_text() && value.len() >= 6 && (digits(value) > 0 || value.contains(['@', ' ']));
    let candidates: HashSet<&String> = sample.values.iter().filter(could_mention).collect();
    if candidates.is_empty() {
        return None;
    }
    MENTIONS.iter().find_map(|(kind, regex)| {
        let holds = |value: &str| {
            regex
                .find_iter(value)
                .any(|found| stands_alone(*kind, value, found.range()) && confirms(*kind, value, found.as_str()))
        };
        let count = candidates.iter().filter(|value| holds(value)).count();
        (count > 0).then_some((*kind, count))
    })
}

/// Whether a match is not just a piece of a longer code.
fn stands_alone(kind: Kind, value: &str, found: std::ops::Range<usize>) -> bool {
    let continues = |mut beside: Box<dyn Iterator<Item = char> + '_>| match beside.next() {
        Some('-' | '.' | '/') => beside.next().is_some_and(|next| next.is_ascii_alphanumeric()),
        next => next.is_some_and(|next| next.is_ascii_alphanumeric()),
    };
    matches!(kind, Kind::Email | Kind::Address | Kind::Name | Kind::Document)
        || !(continues(Box::new(value[..found.start].chars().rev())) || continues(Box::new(value[found.end..].chars())))
}

fn confirms(kind: Kind, value: &str, found: &str) -> bool {
    match kind {
        // A lone number is judged with the rest of its column.
        Kind::Card => is_card(found) && (found.len() < value.len() || found.contains([' ', '-'])),
        // A name counts inside a sentence. A whole cell, such as `Charlotte Park`, is judged with its column.
        Kind::Name => {
            found.contains([':', '.'])
                || value.split(' ').filter(|word| word.starts_with(char::is_lowercase)).count() >= 2
        }
        Kind::Iban => is_iban(found),
        Kind::IpAddress => found.parse::<IpAddr>().is_ok() && found.len() > 8,
        _ => true,
    }
}

/// Whether two columns hold precise numbers in the ranges of latitude and longitude.
pub fn are_coordinates([latitude, longitude]: [&Sample; 2]) -> bool {
    let within = |sample: &Sample, limit: f64| {
        let precise = |value: &&&str| {
            value.split_once('.').is_some_and(|(_, fraction)| fraction.len() >= 4)
                && value.parse().is_ok_and(|degrees: f64| (1.0..=limit).contains(&degrees.abs()))
        };
        let values = sample.judged();
        !values.is_empty() && 10 * values.iter().filter(precise).count() >= 8 * values.len()
    };
    within(latitude, 90.0) && within(longitude, 180.0)
}

fn digits(value: &str) -> usize {
    value.bytes().filter(u8::is_ascii_digit).count()
}

fn is_card(value: &str) -> bool {
    (13..=19).contains(&digits(value))
        && value.starts_with(['2', '3', '4', '5', '6'])
        && value.bytes().all(|byte| byte.is_ascii_digit() || matches!(byte, b' ' | b'-'))
        && luhn_remainder(value.chars().filter_map(|digit| digit.to_digit(10))) == 0
}

fn is_iban(value: &str) -> bool {
    let numerals = value.chars().filter_map(|letter| letter.to_digit(36));
    matches!(value.as_bytes(), [a, b, b'0'..=b'9', b'0'..=b'9', ..] if a.is_ascii_alphabetic() && b.is_ascii_alphabetic())
        && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b' ')
        && (15..=34).contains(&numerals.clone().count())
        && iban_remainder(numerals) == 1
}

fn is_uuid(value: &str) -> bool {
    let fits =
        |(at, byte): (usize, u8)| if matches!(at, 8 | 13 | 18 | 23) { byte == b'-' } else { byte.is_ascii_hexdigit() };
    value.len() == 36 && value.bytes().enumerate().all(fits)
}

/// A known kind of street, or a house number and capitalized words.
fn is_address(value: &str) -> bool {
    static KNOWN: LazyLock<Regex> = LazyLock::new(|| pattern(STREET));
    let numbered = matches_whole!("[0-9]{2,5}(?: [A-Z][A-Za-z']*[a-z]){2,3}(?: (?:Apt|Suite|Unit) [0-9]+)?");
    value.len() <= 80
        && value.contains(' ')
        && digits(value) > 0
        && value.split(' ').count() <= 10
        && (KNOWN.is_match(value) || numbered(value))
}

fn is_name(value: &str) -> bool {
    static GIVEN: LazyLock<HashSet<&str>> = LazyLock::new(|| GIVEN_NAMES.split_whitespace().collect());
    let words = || value.split([' ', ',']).filter(|word| !word.is_empty());
    value.len() <= 60
        && words().count() <= 4
        && words().take(2).any(|word| {
            word.starts_with(char::is_uppercase)
                && GIVEN.contains(word.trim_end_matches(char::is_numeric).to_lowercase().as_str())
        })
}
