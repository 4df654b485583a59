//! Values that other products got wrong, and what each scheme promises.

use std::collections::HashSet;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::*;

use super::*;

const STRING_SCHEMES: [&str; 12] = [
    "digits",
    "shape",
    "shape keep_first=1 keep_last=2",
    "shape alphabet=abcXYZ+",
    "card",
    "card keep_first=6 keep_last=4",
    "iban",
    "uuid",
    "siv",
    "email",
    "email keep_domain=true",
    "gcm",
];

fn luhn(card: &str) -> u32 {
    let digits = card.chars().rev().filter_map(|digit| digit.to_digit(10));
    digits.zip([1, 2].into_iter().cycle()).map(|(digit, weight)| digit * weight / 10 + digit * weight % 10).sum::<u32>()
        % 10
}

fn mod97(iban: &str) -> u32 {
    let iban = iban.replace(' ', "");
    let digits: String =
        iban[4..].chars().chain(iban[..4].chars()).map(|letter| letter.to_digit(36).unwrap().to_string()).collect();
    digits.bytes().fold(0, |rest, digit| (10 * rest + u32::from(digit - b'0')) % 97)
}

fn fill(random: &mut fastrand::Rng, template: &str) -> String {
    let pick = |letter| match letter {
        '9' => random.digit(10),
        'A' => random.uppercase(),
        'x' => random.digit(16),
        other => other,
    };
    template.chars().map(pick).collect()
}

#[test]
fn every_digit_string_up_to_six_long_has_its_own_token() {
    for len in 1..=6 {
        let values: Vec<String> =
            (0..10usize.pow(len)).map(|value| format!("{value:0len$}", len = len as usize)).collect();
        let mut tokens = tokens_of("digits", &values);
        assert!(tokens.iter().zip(&values).filter(|(token, value)| token == value).count() < 7);
        tokens.sort();
        assert!(tokens == values);
    }
}

#[test]
fn a_small_domain_with_a_tweak_is_a_permutation_too() {
    let values: Vec<String> =
        ('A'..='Z').flat_map(|first| ('a'..='z').map(move |second| format!("{first}{second}"))).collect();
    let mut tokens = tokens_of("shape", &values);
    assert!(tokens.iter().zip(&values).filter(|(token, value)| token[..1] == value[..1]).count() < 60);
    tokens.sort();
    assert_eq!(tokens, values);
}

#[test]
fn arbitrary_unicode_comes_back_through_every_string_scheme() {
    let mut random = fastrand::Rng::with_seed(4);
    let ranges =
        ['\0'..='\x7f', '0'..='9', '0'..='f', '\0'..='\u{7ff}', '\0'..='\u{ffff}', '\0'..=char::MAX, '.'..='@'];
    let mut value = |_| {
        let (range, len) = (ranges[random.usize(..ranges.len())].clone(), if random.u8(..) < 9 { 300 } else { 36 });
        (random.u8(..) > 9).then(|| (0..random.usize(..len)).map(|_| random.char(range.clone())).collect::<String>())
    };
    let values: ArrayRef = Arc::new((0..1500).map(&mut value).collect::<StringArray>());
    for spec in STRING_SCHEMES {
        let (element, tokens) = (element(spec), round_trip(&element(spec), &values));
        if element.scheme().is_deterministic() {
            assert!(
                (0..60).all(|row| element.protect(&values.slice(row, 1)).unwrap() == tokens.slice(row, 1)),
                "a batch differs from a single value"
            );
        }
        if element.scheme().keeps_shape() {
            assert!(strings(&tokens).iter().zip(strings(&values)).all(|(token, value)| token.len() == value.len()));
        }
    }
}

#[test]
fn no_short_value_or_tail_passes_through() {
    let long = ["a".repeat(31), "a".repeat(32), "a".repeat(33)];
    for spec in STRING_SCHEMES {
        let values = ["J", "Li", "123", &long[0], &long[1], &long[2]];
        for (token, value) in tokens_of(spec, values).iter().zip(values) {
            assert!(token != value && !token.ends_with("aaaaaa"), "{spec}: {token}");
        }
    }
    assert_eq!(tokens_of("siv", ["J", &long[0], &long[1]]).iter().map(String::len).collect::<Vec<_>>(), [66, 66, 109]);
}

#[test]
fn other_scripts_are_enciphered_within_their_script() {
    let cases = [
        ("测试用户名", '\u{4e00}'..='\u{9fff}'),
        ("Иванова", 'Ѐ'..='џ'),
        ("٠١٢٣٤٥٦٧٨٩", '٠'..='٩'),
        ("😀😀😀😀", '🌀'..='🧿'),
    ];
    for (value, script) in cases {
        let token = tokens_of("digits", [value]).remove(0);
        assert!(token.chars().all(|letter| script.contains(&letter)));
        assert!(
            2 * token.chars().zip(value.chars()).filter(|(a, b)| a == b).count() < value.chars().count(),
            "{token}"
        );
    }
}

#[test]
fn empty_null_and_blank_stay_apart() {
    let values: ArrayRef =
        Arc::new(StringArray::from(vec![Some(""), None, Some(" "), Some("abc123"), Some("NULL"), Some("00123456")]));
    for spec in STRING_SCHEMES.into_iter().chain(["hash"]) {
        let tokens =
            if spec == "hash" { element(spec).protect(&values).unwrap() } else { round_trip(&element(spec), &values) };
        let tokens: Vec<_> = tokens.as_string::<i32>().iter().collect();
        assert_eq!(tokens[..2], [Some(""), None]);
        assert_eq!(tokens.iter().collect::<HashSet<_>>().len(), 6);
    }
}

#[test]
fn separators_and_storage_types_do_not_change_the_digits() {
    let tokens = tokens_of("digits", ["123456789", "123-45-6789", " (123) 45 6789"]);
    assert!(tokens.iter().all(|token| token.replace(['-', ' ', '(', ')'], "") == tokens[0]));
    for spec in ["digits", "siv", "integer", "decimal", "email"] {
        let types = [
            DataType::Int32,
            DataType::Int64,
            DataType::UInt32,
            DataType::Float64,
            DataType::Decimal128(12, 0),
            DataType::LargeUtf8,
        ];
        let number = cast(&text(["123456789"]), &DataType::Int64).unwrap();
        let spelled = types.into_iter().filter(|to| spec != "decimal" || *to != DataType::LargeUtf8);
        let tokens: HashSet<_> =
            spelled.map(|to| strings(&round_trip(&element(spec), &cast(&number, &to).unwrap()))).collect();
        assert_eq!(tokens.len(), 1, "{spec}");
    }
}

#[test]
fn the_limits_of_every_integer_type_come_back() {
    let limits = text([
        "0",
        "-1",
        "-128",
        "127",
        "255",
        "-32768",
        "32767",
        "65535",
        "-2147483648",
        "2147483647",
        "4294967295",
        "-9223372036854775808",
        "9223372036854775807",
        "9223372036854775808",
        "18446744073709551615",
    ]);
    use DataType::*;
    for to in [Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64] {
        for spec in ["integer", "digits", "siv", "gcm"] {
            round_trip(&element(spec), &cast(&limits, &to).unwrap());
        }
    }
    let token = |value: &str, to| strings(&element("integer").protect(&cast(&text([value]), &to).unwrap()).unwrap());
    assert_eq!(token("5", UInt64), token("5", Int8));
    assert_ne!(token("18446744073709551615", UInt64), token("-1", Int64));
}

#[test]
fn an_unfit_value_is_an_error_that_names_its_row_and_not_itself() {
    let floats: ArrayRef = Arc::new(Float64Array::from(vec![1.0, 77.125]));
    let cases = [
        ("integer", text(["1", "0077"])),
        ("integer", floats.clone()),
        ("decimal", floats),
        ("integer min=0 max=50", text(["1", "77"])),
        ("date", text(["2020-01-01", "1977-02-30"])),
    ];
    for (spec, values) in cases {
        let error = element(spec).protect(&values).unwrap_err().to_string();
        assert!(error.starts_with("row 2: ") && !error.contains("77"), "{error}");
    }
    assert!(element("date").protect(&cast(&text(["5"]), &DataType::Int32).unwrap()).is_err());
}

#[test]
fn a_cut_or_altered_token_is_an_error_with_its_position() {
    for spec in ["siv", "email", "email keep_domain=true", "gcm"] {
        let token = tokens_of(spec, ["zoe@example.org"]).remove(0);
        for at in 1..token.len() {
            let altered = format!("{}{}{}", &token[..at], if &token[at..=at] == "1" { 2 } else { 1 }, &token[at + 1..]);
            for bad in [&token[..at], &altered] {
                let error = element(spec).reveal(&text([&token, "", bad]), &DataType::Utf8).unwrap_err();
                assert!(error.to_string().starts_with("row 3: "), "{spec}: {error}");
            }
        }
    }
}

#[test]
fn a_megabyte_is_sealed_or_refused_at_the_stated_limit() {
    let big = "x".repeat(1 << 20);
    for spec in ["siv", "gcm", "email"] {
        assert!(tokens_of(spec, [&big])[0].len() < 2 << 20);
    }
    assert!(element("shape").protect(&text([&big])).unwrap_err().to_string().contains("4,096 bytes"));
    assert_ne!(tokens_of("shape", [&big[..4096]])[0], big[..4096]);
}

#[test]
fn cards_keep_their_luhn_remainder_and_their_kept_digits() {
    let mut random = fastrand::Rng::with_seed(5);
    let templates =
        ["4999999999999", "3999 999999 99999", "2999-9999-9999-9999", "6999999999999999999", "4999999999999999"];
    let cards: Vec<String> = templates.iter().cycle().take(3000).map(|template| fill(&mut random, template)).collect();
    for (spec, first, last) in [
        ("card", 0, 0),
        ("card keep_last=4", 0, 4),
        ("card keep_last=3", 0, 3),
        ("card keep_first=6 keep_last=4", 6, 4),
    ] {
        let tokens = tokens_of(spec, &cards);
        assert!(tokens.iter().zip(&cards).filter(|(token, card)| token == card).count() < 15);
        for (token, card) in tokens.iter().zip(&cards) {
            assert_eq!(luhn(token), luhn(card));
            let (token, card) = (token.replace([' ', '-'], ""), card.replace([' ', '-'], ""));
            assert_eq!((&token[..first], &token[token.len() - last..]), (&card[..first], &card[card.len() - last..]));
        }
    }
}

#[test]
fn ibans_keep_their_country_and_remainder_whatever_their_check_digits() {
    let mut random = fastrand::Rng::with_seed(6);
    let templates =
        ["DE## 9999 9999 9999 9999 99", "GB##AAAA99999999999999", "NO##99999999999", "MT##AAAA99999AAAAAAA99999AAAAAA"];
    let ibans: Vec<String> =
        (0..800).map(|at| fill(&mut random, templates[at / 200]).replace("##", &format!("{:02}", at % 100))).collect();
    for spec in ["iban", "iban keep_last=4"] {
        for (token, iban) in tokens_of(spec, &ibans).iter().zip(&ibans) {
            let usual = |iban: &str| (2..=98).contains(&iban[2..4].parse::<u32>().unwrap());
            assert_eq!((&token[..2], mod97(token), usual(token)), (&iban[..2], mod97(iban), usual(iban)));
            assert_ne!(token[4..], iban[4..]);
        }
    }
}

#[test]
fn uuids_stay_valid_in_their_case_and_as_bytes() {
    let mut random = fastrand::Rng::with_seed(7);
    let templates = [
        "xxxxxxxx-xxxx-4xxx-axxx-xxxxxxxxxxxx",
        "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx",
        "99999999-9999-9999-9999-999999999999",
        "g9999999-9999-9999-9999-999999999999",
    ];
    let uuids: Vec<String> = templates.iter().cycle().take(2000).map(|template| fill(&mut random, template)).collect();
    let tokens = tokens_of("uuid", &uuids);
    for token in tokens.iter().step_by(4) {
        assert!(
            &token[14..15] == "4" && "89ab".contains(&token[19..20]) && hex::decode(token.replace('-', "")).is_ok()
        );
    }
    let capitals = tokens_of("uuid", uuids.iter().step_by(4).map(|uuid| uuid.to_uppercase()));
    assert!(capitals.iter().zip(tokens.iter().step_by(4)).all(|(capital, small)| *capital == small.to_uppercase()));
    let bytes =
        FixedSizeBinaryArray::try_from_iter(uuids[..3].iter().map(|uuid| hex::decode(uuid.replace('-', "")).unwrap()))
            .unwrap();
    assert_eq!(strings(&round_trip(&element("uuid"), &(Arc::new(bytes) as ArrayRef))), tokens[..3]);
}

#[test]
fn an_email_token_is_a_valid_address_that_goes_nowhere() {
    for token in tokens_of("email", ["a@b.co", "not an address", &format!("{}@example.org", "x".repeat(64))]) {
        let (local, domain) = token.split_once('@').unwrap();
        assert!(local.len() <= 64 && token.len() <= 254 && domain.ends_with(".invalid"));
        assert!(
            domain
                .split('.')
                .chain([local])
                .all(|part| (1..=63).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_alphanumeric()))
        );
    }
    let kept = tokens_of("email keep_domain=true", ["zoe@example.org", "zoe@example.org (Zoe)", "zoe@x.invalid"]);
    assert!(kept[0].ends_with("@example.org") && !kept[1].contains("Zoe") && !kept[2].contains("@x."));
}

#[test]
fn usual_dates_stay_where_pandas_can_hold_them_and_the_rest_have_tokens_too() {
    let usual = -106_650..=106_650;
    let days = Date32Array::from_iter_values(usual.clone().chain([-719_162, -106_651, 106_651, 2_932_896]));
    let tokens = round_trip(&element("date"), &(Arc::new(days.clone()) as ArrayRef));
    assert!(
        tokens
            .as_primitive::<Date32Type>()
            .values()
            .iter()
            .zip(days.values())
            .all(|(token, day)| usual.contains(token) == usual.contains(day))
    );
    let times = text(["1999-12-31T23:59:59.123", "9999-12-31T00:00:00", "1678-01-01T00:00:00"]);
    let spellings = [
        DataType::Timestamp(TimeUnit::Millisecond, None),
        DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
    ];
    let [naive, zoned] = spellings.map(|to| round_trip(&element("timestamp"), &cast(&times, &to).unwrap()));
    assert_eq!(&naive, &zoned);
    let ages = Int8Array::from_iter_values(0..=120);
    let mut tokens = round_trip(&element("integer min=0 max=120"), &(Arc::new(ages) as ArrayRef))
        .as_primitive::<Int64Type>()
        .values()
        .to_vec();
    tokens.sort();
    assert_eq!(tokens, Vec::from_iter(0..=120));
    let largest =
        Decimal128Array::from(vec![10i128.pow(38) - 1, 1 - 10i128.pow(38), 0]).with_precision_and_scale(38, 4).unwrap();
    round_trip(&element("decimal precision=38 scale=4"), &(Arc::new(largest) as ArrayRef));
}

#[test]
fn gcm_never_repeats_and_hash_never_comes_back() {
    assert_eq!(
        [tokens_of("gcm", ["yes"; 500]), tokens_of("gcm", ["yes"; 500])].concat().iter().collect::<HashSet<_>>().len(),
        1000
    );
    let hashed = element("hash").protect(&text(["a", "b", "a"])).unwrap();
    assert_eq!(strings(&hashed)[0], hex::encode(&Key::from_bytes(&KEY).unwrap().derive("hash").sign(b"a")[..16]));
    assert!(element("hash").reveal(&hashed, &DataType::Utf8).is_err());
}

#[test]
fn bad_options_are_refused() {
    let bad = [
        ("shape", "alphabet", "aa"),
        ("shape", "alphabet", "aβ"),
        ("shape", "alphabet", "012345678"),
        ("card", "keep_last", "-1"),
        ("siv", "keep_last", "4"),
        ("integer", "min", "x"),
        ("decimal", "scale", "19"),
        ("ff3", "min", "0"),
    ];
    for (scheme, option, value) in bad {
        assert!(Scheme::new(scheme, [(option.into(), value.into())]).is_err(), "{scheme} {option}");
    }
}
