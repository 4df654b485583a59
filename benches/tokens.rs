//! Every scheme and mask on one core, Arrow array in and out, beside the `fpe` and `aes-siv` crates.
//!
//! Run with `cargo bench --bench tokens`, and any words to pick the rows that have one of them.
#![expect(clippy::unwrap_used, reason = "a benchmark fails by panicking")]

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use aes_siv::KeyInit;
use aes_siv::siv::Aes256Siv;
use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, TimeUnit};
use cloakroom_keys::{Key, KeyVersion};
use cloakroom_tokens::{ColumnPlan, Element, Mask, MaskInputs, Scheme, shift_offsets};
use fpe::ff1::{FF1, FlexibleNumeralString};

/// The allocator of the `cloakroom` command. The peers, which allocate for each value, gain most from it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ROWS: usize = 8192;
const NAMES: &[&str] = &[
    "Aa",
    "Aaa Aaaaaaaa",
    "Aaaaaa Aaaaaaaaaaa",
    "Aaaé Aaaaaa",
    "Жжжж Жжжжжжж",
    "字字 字",
    "Aaaa-Aaa Aaaaaaaaa Aaaaaaaaaaaa Aaaaaaa",
];
const EMAILS: &[&str] = &["aaaaaaaa.999@example.com", "aaa@aaaaaa.org", "aaaaaaaaaaaa.999@mail.example.net"];

#[derive(Clone, Copy)]
enum Peer {
    None,
    Fpe,
    AesSiv,
}

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let is_wanted = |label: &str| wanted.is_empty() || wanted.iter().any(|word| label.contains(word));
    let typed = |templates: &[&str], to: DataType| cast(&column(templates), &to).unwrap();
    let (dates, ssns) = (typed(&["1#99-0#-1#"], DataType::Date32), column(&["999-99-9999"]));
    let amounts = typed(&["#9999.99", "#9.99"], DataType::Decimal128(18, 2));
    let schemes = [
        ("16 digits", "digits", column(&["9999999999999999"]), Peer::Fpe),
        ("ssn with dashes", "digits", ssns.clone(), Peer::Fpe),
        ("card with spaces", "card", column(&["4999 9999 9999 9999"]), Peer::Fpe),
        (
            "cards, mixed layouts",
            "card",
            column(&["4999999999999", "3999 999999 99999", "5999-9999-9999-9999", "6999999999999999999"]),
            Peer::Fpe,
        ),
        (
            "phones, mixed layouts",
            "digits",
            column(&["+1 (999) 999-9999", "999-999-9999", "+49 9999 9999999", "999.9999"]),
            Peer::Fpe,
        ),
        ("name", "siv", column(NAMES), Peer::AesSiv),
        ("email", "email", column(EMAILS), Peer::AesSiv),
        ("email, keep_domain", "email keep_domain=true", column(EMAILS), Peer::AesSiv),
        ("card, keep_last 4", "card keep_last=4", column(&["4999999999999999"]), Peer::Fpe),
        ("card, keep 6 and 4", "card keep_first=6 keep_last=4", column(&["4999999999999999"]), Peer::Fpe),
        ("five digits", "digits", column(&["99999"]), Peer::None),
        ("shape, passports", "shape", column(&["A99999999A", "AA9999999"]), Peer::None),
        ("shape, names in mixed scripts", "shape", column(NAMES), Peer::None),
        ("iban", "iban", column(&["DE#9 9999 9999 9999 9999 99", "GB#9AAAA99999999999999"]), Peer::None),
        ("uuid", "uuid", column(&["xxxxxxxx-xxxx-4xxx-bxxx-xxxxxxxxxxxx"]), Peer::None),
        ("siv, floats", "siv", typed(&["#9.99999999"], DataType::Float64), Peer::None),
        ("gcm", "gcm", column(NAMES), Peer::None),
        ("hash", "hash", column(NAMES), Peer::None),
        ("integer", "integer", typed(&["#99999999", "#9"], DataType::Int64), Peer::None),
        ("decimal", "decimal", amounts.clone(), Peer::None),
        ("date", "date", dates.clone(), Peer::None),
        (
            "timestamp",
            "timestamp",
            typed(&["20##-0#-1#T0#:1#:2#"], DataType::Timestamp(TimeUnit::Microsecond, None)),
            Peer::None,
        ),
    ];
    println!("| Values | Protect, ns | Reveal, ns | Peer, ns | Times the peer |\n|---|--:|--:|--:|--:|");
    for (label, spec, values, peer) in schemes.into_iter().filter(|(label, ..)| is_wanted(label)) {
        let element = element(spec);
        let tokens = element.protect(&values).unwrap();
        let protect = per_value(ROWS, || element.protect(&values).unwrap());
        let reveal = element
            .scheme()
            .is_reversible()
            .then(|| per_value(ROWS, || element.reveal(&tokens, values.data_type()).unwrap()));
        let versus = peer_times(peer, &values).zip(reveal).map_or(" | ".into(), |([there, back], reveal)| {
            format!("{there:.0}, {back:.0} | {:.1}, {:.1}", there / protect, back / reveal)
        });
        println!(
            "| {label} | {protect:.1} | {} | {versus} |",
            reveal.map_or(String::new(), |reveal| format!("{reveal:.1}"))
        );
    }

    let masks = [
        (r#"{"last":4}"#, "digits", &ssns),
        (r#"{"first":1}"#, "siv", &column(NAMES)),
        (r#""redact""#, "digits", &ssns),
        (r#""null""#, "digits", &ssns),
        (r#""token""#, "digits", &ssns),
        (r#""hash""#, "digits", &ssns),
        (r#""year""#, "date", &dates),
        (r#""age""#, "date", &dates),
        (r#"{"bucket":1000}"#, "decimal", &amounts),
        (r#"{"shift":{"days":30,"by":"id"}}"#, "date", &dates),
    ];
    println!("\n| Mask | On | From token to mask, ns |\n|---|---|--:|");
    for (json, spec, values) in masks.into_iter().filter(|(json, ..)| is_wanted(&format!("mask {json}"))) {
        let (mask, key): (Mask, _) = (serde_json::from_str(json).unwrap(), Key::random().unwrap());
        let batch = RecordBatch::try_from_iter([("x", Arc::clone(values))]).unwrap();
        let plan = ColumnPlan::new(batch.schema(), [(vec!["x".into()], element(spec))]).unwrap();
        let tokens = plan.protect(&batch).unwrap();
        let time = per_value(ROWS, || {
            let offsets =
                if let Mask::Shift { days, .. } = mask { shift_offsets(&key, days, &ssns).ok() } else { None };
            let inputs = MaskInputs { today: chrono::Utc::now().date_naive(), offsets: offsets.as_ref() };
            mask.apply(&plan.steps()[0], plan.protected_schema().field(0), tokens.column(0), &inputs).unwrap()
        });
        println!("| {mask} | {spec} | {time:.1} |");
    }
}

/// Random values from templates, where `9` is any digit, `#` one from 1 to 8, and a letter any of its kind.
fn column(templates: &[&str]) -> ArrayRef {
    let mut random = fastrand::Rng::with_seed(1);
    let mut value = |_| {
        let template = templates[random.usize(..templates.len())];
        let (varying, fixed) =
            template.split_at(template.find("@example").or(template.find("@mail")).unwrap_or(template.len()));
        let letter = |letter| match letter {
            '9' => random.digit(10),
            '#' => random.char('1'..='8'),
            'A' => random.uppercase(),
            'a' => random.lowercase(),
            'x' => random.digit(16),
            'ж' => random.char('а'..='я'),
            '字' => random.char('一'..='龥'),
            other => other,
        };
        varying.chars().map(letter).collect::<String>() + fixed
    };
    Arc::new(StringArray::from_iter_values((0..ROWS).map(&mut value)))
}

fn element(spec: &str) -> Arc<Element> {
    let mut words = spec.split(' ');
    let name = words.next().unwrap();
    let scheme = Scheme::new(
        name,
        words.filter_map(|option| option.split_once('=')).map(|(name, value)| (name.into(), value.into())),
    );
    Arc::new(Element::new(name, scheme.unwrap(), &KeyVersion::new(Key::random().unwrap(), None).unwrap()).unwrap())
}

/// The peers get their input ready-made, and their output is not spelled: only their cipher is timed.
fn peer_times(peer: Peer, values: &ArrayRef) -> Option<[f64; 2]> {
    let values = || values.as_string::<i32>().iter().flatten().take(1024);
    match peer {
        Peer::None => None,
        Peer::Fpe => {
            let cipher = FF1::<aes::Aes256>::new(&[7; 32], 10).unwrap();
            let digits =
                |value: &str| value.chars().filter_map(|digit| Some(digit.to_digit(10)? as u16)).collect::<Vec<_>>();
            let inputs: Vec<FlexibleNumeralString> = values().map(|value| digits(value).into()).collect();
            let each = |run: &dyn Fn(&FlexibleNumeralString) -> FlexibleNumeralString| {
                per_value(inputs.len(), || inputs.iter().for_each(|input| drop(black_box(run(input)))))
            };
            Some([
                each(&|input| cipher.encrypt(&[], input).unwrap()),
                each(&|input| cipher.decrypt(&[], input).unwrap()),
            ])
        }
        Peer::AesSiv => {
            let (mut cipher, headers) = (Aes256Siv::new_from_slice(&[7; 64]).unwrap(), [[0u8; 0]; 0]);
            let padded: Vec<Vec<u8>> = values()
                .map(|value| {
                    value.bytes().chain([0x80]).chain([0; 32]).take((value.len() + 1).next_multiple_of(32)).collect()
                })
                .collect();
            let sealed: Vec<Vec<u8>> = padded.iter().map(|value| cipher.encrypt(headers, value).unwrap()).collect();
            let there = per_value(padded.len(), || {
                padded.iter().for_each(|value| drop(black_box(cipher.encrypt(headers, value))))
            });
            Some([
                there,
                per_value(sealed.len(), || {
                    sealed.iter().for_each(|value| drop(black_box(cipher.decrypt(headers, value))))
                }),
            ])
        }
    }
}

/// Nanoseconds for each value: the median of the runs that fit in a third of a second.
fn per_value<T>(values: usize, mut run: impl FnMut() -> T) -> f64 {
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.len() < 5 || started.elapsed().as_millis() < 333 {
        let start = Instant::now();
        black_box(run());
        times.push(start.elapsed());
    }
    times.sort();
    times[times.len() / 2].as_nanos() as f64 / values as f64
}
