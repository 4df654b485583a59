use std::collections::HashSet;

use arrow::array::{Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::TimeUnit;
use chrono::NaiveDate;
use cloakroom_tokens::{ColumnPlan, Mask, MaskInputs, shift_offsets};

use super::*;

fn mask(json: &str) -> Mask {
    serde_json::from_str(json).unwrap()
}

fn masked(spec: &str, mask: &Mask, values: &ArrayRef, persons: &[&str]) -> cloakroom_tokens::Result<ArrayRef> {
    let batch = RecordBatch::try_from_iter([("x", Arc::clone(values))]).unwrap();
    let plan = ColumnPlan::new(batch.schema(), [(vec!["x".into()], element(spec))]).unwrap();
    let offsets = shift_offsets(&Key::from_bytes(&KEY).unwrap(), 30.try_into().unwrap(), &text(persons)).unwrap();
    let inputs = MaskInputs { today: NaiveDate::from_ymd_opt(2027, 1, 2).unwrap(), offsets: Some(&offsets) };
    Ok(mask
        .apply(&plan.steps()[0], plan.protected_schema().field(0), plan.protect(&batch).unwrap().column(0), &inputs)?
        .1)
}

#[test]
fn each_mask_shows_what_it_says_in_the_columns_own_type_where_it_can() {
    use DataType::*;
    let time = Timestamp(TimeUnit::Millisecond, Some("UTC".into()));
    type Case<'a> = (&'a str, &'a str, DataType, &'a [&'a str], DataType, &'a [&'a str]);
    let cases: &[Case] = &[
        (
            "digits",
            r#"{"last":4}"#,
            Utf8,
            &["123-45-6789", "1234", "1-2", "", "测试用户名", "١٢٣٤٥٦"],
            Utf8,
            &["***-**-6789", "****", "*-*", "", "*试用户名", "**٣٤٥٦"],
        ),
        ("digits", r#"{"first":3}"#, Int64, &["90210", "902"], Utf8, &["902**", "***"]),
        ("siv", r#"{"first":1}"#, Utf8, &["Иван Петров", "J"], Utf8, &["И****", "****"]),
        ("siv", r#""redact""#, Int32, &["5", "x"], Utf8, &["****", "NULL"]),
        ("date", r#""null""#, Date32, &["1990-05-06"], Date32, &["NULL"]),
        ("date", r#""year""#, Date32, &["1990-05-06", "1969-12-31"], Date32, &["1990-01-01", "1969-01-01"]),
        ("date", r#""year""#, Utf8, &["1990-05-06"], Date32, &["1990-01-01"]),
        ("timestamp", r#""year""#, time.clone(), &["1969-05-06T07:08:09"], time, &["1969-01-01T00:00:00Z"]),
        (
            "date",
            r#""age""#,
            Date32,
            &["2000-01-02", "2000-01-03", "1937-01-03", "1900-01-01", "2030-01-01"],
            Int32,
            &["27", "26", "89", "90", "NULL"],
        ),
        ("integer", r#"{"bucket":10}"#, Int16, &["0", "19", "-1", "-32768"], Int16, &["0", "10", "-10", "NULL"]),
        ("decimal", r#"{"bucket":1000}"#, Decimal128(9, 2), &["52345.67"], Decimal128(9, 2), &["52000.00"]),
        ("siv", r#"{"bucket":5}"#, Float64, &["-0.5", "7.25"], Float64, &["-5.0", "5.0"]),
    ];
    for (spec, json, source, values, result, expected) in cases {
        let shown = masked(spec, &mask(json), &cast(&text(*values), source).unwrap(), &[]).unwrap();
        assert_eq!(
            (shown.data_type(), strings(&shown)),
            (result, expected.iter().map(|value| value.to_string()).collect()),
            "{json}"
        );
    }
}

#[test]
fn a_hash_is_not_the_token_and_a_token_is() {
    let values = text(["123456789", "123456789", "987654321"]);
    let hashes = strings(&masked("gcm", &Mask::Hash, &values, &[]).unwrap());
    assert!(hashes[0] == hashes[1] && hashes[0] != hashes[2]);
    assert_ne!(hashes, strings(&element("hash").protect(&values).unwrap()));
    assert_eq!(&masked("digits", &Mask::Token, &values, &[]).unwrap(), &element("digits").protect(&values).unwrap());
}

#[test]
fn a_shift_keeps_each_persons_intervals_and_moves_every_date() {
    let persons: Vec<String> = (0..2000).map(|at| (at / 2).to_string()).collect();
    let dates = cast(&text(["2020-03-01", "2020-03-11"].repeat(1000)), &DataType::Date32).unwrap();
    let shift = mask(r#"{"shift": {"days": 30, "by": "id"}}"#);
    let shifted = masked("date", &shift, &dates, &Vec::from_iter(persons.iter().map(String::as_str))).unwrap();
    let days = |dates: &ArrayRef| dates.as_primitive::<arrow::datatypes::Date32Type>().values().to_vec();
    let moves: Vec<i32> = days(&shifted).iter().zip(days(&dates)).map(|(after, before)| after - before).collect();
    assert!(moves.chunks(2).all(|pair| pair[0] == pair[1]));
    assert_eq!(HashSet::<i32>::from_iter(moves), (-30..=30).filter(|&days| days != 0).collect());
}

#[test]
fn a_mask_that_does_not_fit_the_type_fails_on_an_empty_column() {
    for json in [r#""year""#, r#""age""#, r#"{"bucket":5}"#] {
        assert!(masked("siv", &mask(json), &text([""; 0]), &[]).is_err());
    }
}
