//! Every scheme and mask on one core, Arrow array in and out, beside the `fpe` and `aes-siv` crates.
//!
//! Run with `cargo bench --bench tokens`, and any words to pick the rows that have one of them.
#![expect(clippy::unwrap_used, reason = "a benchmark fails by panicking")]

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use aes_siv::KeyInit;
use aes_siv::siv::Aes256Siv;
use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray, StringBuilder};
use arrow::compute::cast;
use arrow::datatypes::{DataType, TimeUnit};
use cloakroom_keys::{Key, KeyVersion};
use cloakroom_tokens::{ColumnPlan, Element, Mask, MaskInputs, Scheme, shift_offsets};
use data_encoding::{BASE32_DNSSEC, BASE64URL_NOPAD, Encoding};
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
    /// With the spelling of the tokens.
    AesSiv(fn() -> Encoding),
}

/// A number of values, and the work on them.
type Run<'a> = (usize, Box<dyn FnMut() + 'a>);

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
        ("name", "siv", column(NAMES), Peer::AesSiv(|| BASE64URL_NOPAD)),
        ("email", "email", column(EMAILS), Peer::AesSiv(|| BASE32_DNSSEC)),
        ("email, keep_domain", "email keep_domain=true", column(EMAILS), Peer::AesSiv(|| BASE32_DNSSEC)),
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
        let mut runs: Vec<Run> = vec![(ROWS, Box::new(|| drop(black_box(element.protect(&values).unwrap()))))];
        if element.scheme().is_reversible() {
            runs.push((ROWS, Box::new(|| drop(black_box(element.reveal(&tokens, values.data_type()).unwrap())))));
        }
        runs.extend(peer_runs(peer, &values));
        match per_value(runs)[..] {
            [protect, reveal, there, back] => {
                println!(
                    "| {label} | {protect:.1} | {reveal:.1} | {there:.0}, {back:.0} | {:.1}, {:.1} |",
                    there / protect,
                    back / reveal
                );
            }
            [protect, reveal] => println!("| {label} | {protect:.1} | {reveal:.1} | | |"),
            ref one_way => println!("| {label} | {:.1} | | | |", one_way[0]),
        }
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
        let run = || {
            let offsets =
                if let Mask::Shift { days, .. } = mask { shift_offsets(&key, days, &ssns).ok() } else { None };
            let inputs = MaskInputs { today: chrono::Utc::now().date_naive(), offsets: offsets.as_ref() };
            black_box(
                mask.apply(&plan.steps()[0], plan.protected_schema().field(0), tokens.column(0), &inputs).unwrap(),
            );
        };
        let time = per_value(vec![(ROWS, Box::new(run))])[0];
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

/// `fpe` gets its numerals ready-made, so only its cipher is timed. The `aes-siv` loop does the whole job with
/// one cipher and reused buffers: it pads, seals, spells and fills an Arrow array.
fn peer_runs(peer: Peer, values: &ArrayRef) -> Vec<Run<'static>> {
    const PEER_ROWS: usize = 1024;
    let values = values.slice(0, PEER_ROWS);
    match peer {
        Peer::None => Vec::new(),
        Peer::Fpe => [true, false]
            .map(|encrypt| {
                let cipher = FF1::<aes::Aes256>::new(&[7; 32], 10).unwrap();
                let digits = |value: &str| {
                    value.chars().filter_map(|digit| Some(digit.to_digit(10)? as u16)).collect::<Vec<_>>()
                };
                let inputs: Vec<FlexibleNumeralString> =
                    values.as_string::<i32>().iter().flatten().take(128).map(|value| digits(value).into()).collect();
                let one = move |input: &FlexibleNumeralString| {
                    if encrypt { cipher.encrypt(&[], input) } else { cipher.decrypt(&[], input) }
                };
                (
                    inputs.len(),
                    Box::new(move || inputs.iter().for_each(|input| drop(black_box(one(input).unwrap())))) as _,
                )
            })
            .into(),
        Peer::AesSiv(spelling) => {
            let (spelling, reading) = (spelling(), spelling());
            let (cipher, headers) = (|| Aes256Siv::new_from_slice(&[7; 64]).unwrap(), [[0u8; 0]; 0]);
            let (mut sealer, mut opener, mut buffer, mut text) = (cipher(), cipher(), Vec::new(), String::new());
            let mut protect = move || {
                let mut tokens = StringBuilder::with_capacity(PEER_ROWS, 88 * PEER_ROWS);
                for value in values.as_string::<i32>().iter().flatten() {
                    buffer.clear();
                    buffer.extend_from_slice(value.as_bytes());
                    buffer.push(0x80);
                    buffer.resize(buffer.len().next_multiple_of(32), 0);
                    sealer.encrypt_in_place(headers, &mut buffer).unwrap();
                    text.clear();
                    spelling.encode_append(&buffer, &mut text);
                    tokens.append_value(&text);
                }
                tokens.finish()
            };
            let (tokens, mut buffer) = (protect(), Vec::new());
            let mut reveal = move || {
                let mut values = StringBuilder::with_capacity(PEER_ROWS, 32 * PEER_ROWS);
                for token in tokens.iter().flatten() {
                    buffer.resize(reading.decode_len(token.len()).unwrap(), 0);
                    reading.decode_mut(token.as_bytes(), &mut buffer).unwrap();
                    opener.decrypt_in_place(headers, &mut buffer).unwrap();
                    values.append_value(
                        str::from_utf8(&buffer[..buffer.iter().rposition(|&byte| byte != 0).unwrap()]).unwrap(),
                    );
                }
                values.finish()
            };
            vec![
                (PEER_ROWS, Box::new(move || drop(black_box(protect())))),
                (PEER_ROWS, Box::new(move || drop(black_box(reveal())))),
            ]
        }
    }
}

/// Nanoseconds for each value: the median of many runs. The runs take turns, so noise hits them alike.
fn per_value(mut runs: Vec<Run>) -> Vec<f64> {
    let (started, mut times) = (Instant::now(), vec![Vec::new(); runs.len()]);
    while started.elapsed().as_millis() < 250 * runs.len() as u128 {
        for ((values, run), times) in runs.iter_mut().zip(&mut times) {
            let start = Instant::now();
            run();
            times.push(start.elapsed().as_nanos() as f64 / *values as f64);
        }
    }
    let median = |mut times: Vec<f64>| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    };
    times.into_iter().map(median).collect()
}
