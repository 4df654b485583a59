//! Agreement with NIST's vectors and with other libraries. A round trip alone proves nothing.

use std::path::PathBuf;

use aes_siv::KeyInit;
use aes_siv::siv::Aes256Siv;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use fpe::ff1::{FF1, FlexibleNumeralString};
use serde_json::Value;

use super::*;

const ALPHABET: &str = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

fn derived(purpose: &str) -> [u8; 32] {
    *Key::from_bytes(&KEY).unwrap().derive(purpose).expose_secret()
}

fn fpe(radix: u32, tweak: &[u8], numerals: Vec<u16>) -> Vec<u16> {
    let cipher = FF1::<aes::Aes256>::new(&derived("ff1"), radix).unwrap();
    cipher.encrypt(tweak, &FlexibleNumeralString::from(numerals)).unwrap().into()
}

fn fpe_binary(bits: u32, tweak: &[u8], value: u128) -> u128 {
    let numerals = (0..bits).rev().map(|bit| (value >> bit & 1) as u16).collect();
    fpe(2, tweak, numerals).into_iter().fold(0, |value, bit| value << 1 | u128::from(bit))
}

#[test]
fn all_nist_vectors_pass_in_both_directions() {
    let default = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../shared/corpus");
    let folder = std::env::var_os("CLOAKROOM_CORPUS").map_or_else(default, PathBuf::from).join("ff1");
    if !folder.exists() {
        return eprintln!("skipped: there are no NIST vectors in {}", folder.display());
    }
    let read = |name: &str| serde_json::from_slice::<Value>(&std::fs::read(folder.join(name)).unwrap()).unwrap();
    let mut count = 0;
    let mut check = |alphabet: &Value, case: &Value, [plain, cipher]: [&str; 2]| {
        let field = |name: &str| case[name].as_str().unwrap();
        let element = imported(
            &format!("shape alphabet={} tweak={}", alphabet.as_str().unwrap(), field("tweak")),
            Some(field("key")),
        );
        // Enough copies to fill the widest AES step, and leave a remainder.
        let copies = if field(plain).len() < 40 { 70 } else { 1 };
        assert_eq!(
            &round_trip(&element, &text(vec![field(plain); copies])),
            &text(vec![field(cipher); copies]),
            "{case}"
        );
        count += 1;
    };
    for sample in read("nist-ff1-samples.json").as_array().unwrap() {
        check(&sample["alphabet"], sample, ["plaintext", "ciphertext"]);
    }
    for file in ["acvp-aes-ff1-2022.json", "acvp-aes-ff1-2023.json"] {
        for group in read(file)["testGroups"].as_array().unwrap() {
            group["tests"].as_array().unwrap().iter().for_each(|case| check(&group["alphabet"], case, ["pt", "ct"]));
        }
    }
    assert_eq!(count, 1209);
}

#[test]
fn six_to_200_symbols_in_radix_10_36_and_62_equal_the_fpe_crate() {
    let mut random = fastrand::Rng::with_seed(1);
    for radix in [10, 36, 62] {
        let mut values: Vec<Vec<u16>> = (6..=200)
            .chain((0..900).map(|at| 6 + at % 35))
            .map(|len| (0..len).map(|_| random.u16(..radix)).collect())
            .collect();
        values.extend((6..=40).flat_map(|len| [vec![0; len], vec![radix - 1; len]]));
        random.shuffle(&mut values);
        let spell = |numerals: &Vec<u16>| {
            numerals.iter().map(|&numeral| char::from(ALPHABET.as_bytes()[usize::from(numeral)])).collect::<String>()
        };
        let expected: Vec<String> = values.iter().map(|value| spell(&fpe(radix.into(), &[], value.clone()))).collect();
        assert_eq!(
            tokens_of(&format!("shape alphabet={}", &ALPHABET[..radix.into()]), values.iter().map(spell)),
            expected
        );
    }
}

#[test]
fn integers_are_binary_ff1_over_their_rank() {
    let mut random = fastrand::Rng::with_seed(2);
    let values: Vec<i64> = (0..300).map(|_| random.i64(..)).chain([0, -1, i64::MIN, i64::MAX]).collect();
    let expected = values
        .iter()
        .map(|value| (fpe_binary(64, &[], value.abs_diff(i64::MIN).into()) as i128 + i128::from(i64::MIN)).to_string());
    assert_eq!(
        strings(&round_trip(
            &element("integer"),
            &(Arc::new(arrow::array::Int64Array::from(values.clone())) as ArrayRef)
        )),
        Vec::from_iter(expected)
    );
}

#[test]
fn a_mixed_value_is_its_rank_under_binary_ff1_with_cycle_walking() {
    let (radixes, bases) = ([26u128, 26, 10, 10, 10, 10, 26], *b"AA0000a");
    let (size, tweak) = (radixes.iter().product::<u128>(), [0, 7, 1, 1, 0, 0, 0, 0, 2, 0, 0]);
    let spell = |mut rank: u128| {
        let mut letters = bases;
        (0..7).rev().for_each(|at| (letters[at], rank) = (bases[at] + (rank % radixes[at]) as u8, rank / radixes[at]));
        String::from_utf8(letters.into()).unwrap()
    };
    let walk = |rank| {
        std::iter::successors(Some(rank), |&rank| Some(fpe_binary(28, &tweak, rank)))
            .skip(1)
            .find(|&rank| rank < size)
            .unwrap()
    };
    let ranks = (0..size).step_by(size as usize / 200);
    assert_eq!(tokens_of("shape", ranks.clone().map(spell)), Vec::from_iter(ranks.map(walk).map(spell)));
}

#[test]
fn siv_and_email_equal_the_aes_siv_crate() {
    let seal = |headers: &[&[u8]], value: &str, step: usize| {
        let mut padded = [value.as_bytes(), &[0x80]].concat();
        padded.resize(padded.len().next_multiple_of(step), 0);
        Aes256Siv::new_from_slice(&[derived("siv mac"), derived("siv ctr")].concat())
            .unwrap()
            .encrypt(headers, &padded)
            .unwrap()
    };
    let mut random = fastrand::Rng::with_seed(3);
    let values: Vec<String> = (0..700).map(|at| (0..1 + at % 130).map(|_| random.alphanumeric()).collect()).collect();
    assert_eq!(
        tokens_of("siv", &values),
        Vec::from_iter(values.iter().map(|value| format!("s1{}", URL_SAFE_NO_PAD.encode(seal(&[], value, 32)))))
    );

    let domains = ["a.io", "sixteen-byte.org", "a.much.longer.example.org"];
    let addresses = || values.iter().zip(domains.iter().cycle());
    let expected = addresses().map(|(local, domain)| {
        format!("{}@{domain}", data_encoding::BASE32_DNSSEC.encode(&seal(&[domain.as_bytes()], local, 24)))
    });
    assert_eq!(
        tokens_of("email keep_domain=true", addresses().map(|(local, domain)| format!("{local}@{domain}"))),
        Vec::from_iter(expected)
    );
}
