//! Every Arrow type and layout, and leaves inside nested columns.

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::*;
use cloakroom_tokens::{ColumnPlan, leaf_values, leaves};

use super::*;

#[test]
fn every_layout_of_text_gives_the_same_tokens() {
    let values: ArrayRef = Arc::new(
        (0..100)
            .map(|at| (at % 7 > 0).then(|| format!("{:0width$}", at % 9, width = at % 3 * 9)))
            .collect::<StringArray>(),
    );
    let dictionary = DataType::Dictionary(DataType::Int8.into(), DataType::Utf8.into());
    for spec in ["digits", "card", "siv", "email"] {
        let expected = round_trip(&element(spec), &values);
        for layout in [
            DataType::Utf8,
            DataType::LargeUtf8,
            DataType::Utf8View,
            DataType::Binary,
            DataType::BinaryView,
            dictionary.clone(),
        ] {
            let sliced = cast(&values, &layout).unwrap().slice(13, 80);
            assert_eq!(&round_trip(&element(spec), &sliced), &expected.slice(13, 80), "{spec} on {layout}");
        }
    }
}

#[test]
fn a_dictionary_may_hold_an_unfit_value_that_no_row_uses() {
    let values = DictionaryArray::new(Int8Array::from(vec![1, 1, 1]), text(["x", "5"]));
    assert_eq!(
        &element("integer").protect(&(Arc::new(values) as ArrayRef)).unwrap(),
        &element("integer").protect(&text(["5"; 3])).unwrap()
    );
}

#[test]
fn siv_and_gcm_take_any_type() {
    use DataType::*;
    let numbers: ArrayRef = Arc::new(Int32Array::from(vec![Some(0), None, Some(1), Some(8_000)]));
    let zone = Some("+05:30".into());
    let types = [
        Boolean,
        UInt16,
        Float16,
        Float32,
        Decimal32(9, 2),
        Decimal128(20, 3),
        Decimal256(70, 20),
        Decimal128(9, -1),
        Date32,
        Time32(TimeUnit::Millisecond),
        Timestamp(TimeUnit::Nanosecond, zone),
        Timestamp(TimeUnit::Second, None),
        Duration(TimeUnit::Second),
        Interval(IntervalUnit::YearMonth),
    ];
    let mut columns: Vec<ArrayRef> = types.iter().map(|to| cast(&numbers, to).unwrap()).collect();
    columns.push(Arc::new(Float64Array::from(vec![
        0.1 + 0.2,
        -0.0,
        f64::NAN,
        f64::INFINITY,
        f64::MIN_POSITIVE,
        f64::MAX,
    ])));
    columns.push(Arc::new(BinaryArray::from(vec![&b"\xff\x00\x80"[..], b"", b"\x80"])));
    columns.push(Arc::new(FixedSizeBinaryArray::try_from_iter([[0u8; 3], [0x80; 3]].into_iter()).unwrap()));
    columns.push(Arc::new(IntervalMonthDayNanoArray::from(vec![IntervalMonthDayNano::new(1, -2, 3)])));
    columns.push(Arc::new(Date64Array::from(vec![86_400_001])));
    columns.push(Arc::new(NullArray::new(3)));
    for column in columns {
        assert_eq!(round_trip(&element("siv"), &column).len(), round_trip(&element("gcm"), &column).len());
    }
}

fn nested() -> RecordBatch {
    let item = |data_type| Arc::new(Field::new_list_field(data_type, true));
    let contact = DataType::Struct(
        vec![Field::new("email", DataType::Utf8, false), Field::new("kind", DataType::Utf8, true)].into(),
    );
    let pair = DataType::Struct(
        vec![Field::new("keys", DataType::Utf8, false), Field::new("values", DataType::Int64, true)].into(),
    );
    let schema = Schema::new(vec![
        Field::new("contact", contact.clone(), true),
        Field::new("history", DataType::LargeList(item(contact)), true),
        Field::new("grid", DataType::List(item(DataType::FixedSizeList(item(DataType::Utf8), 2))), true),
        Field::new("ids", DataType::Map(Arc::new(Field::new("entries", pair, false)), false), true),
    ]);
    let rows = r#"
        {"contact": {"email": "skipped"}, "history": [{"email": "skipped"}], "grid": [["s", "s"]], "ids": {"s": 1}}
        {"contact": {"email": "a@x.org", "kind": "home"}, "history": [{"email": "b@x.org", "kind": "work"}, null], "grid": [["1", null], null], "ids": {"tax": 7, "none": null}}
        {"contact": null, "history": null, "grid": [], "ids": null}
        {"contact": {"email": ""}, "history": [], "grid": null, "ids": {"big": 900}}"#;
    arrow::json::ReaderBuilder::new(Arc::new(schema))
        .build(rows.as_bytes())
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .slice(1, 3)
}

fn plan(batch: &RecordBatch, rules: &[(&str, &str)]) -> ColumnPlan {
    ColumnPlan::new(
        batch.schema(),
        rules.iter().map(|(path, spec)| (path.split('.').map(String::from).collect(), element(spec))),
    )
    .unwrap()
}

#[test]
fn leaves_in_structs_lists_and_maps_are_tokenized_and_their_siblings_are_not() {
    let batch = nested();
    let rules = [("contact.email", "email"), ("history.email", "email"), ("grid", "siv"), ("ids.value", "integer")];
    let plan = plan(&batch, &rules);
    let protected = plan.protect(&batch).unwrap();
    assert_eq!(&protected.schema(), plan.protected_schema());
    for leaf in leaves(&batch.schema()) {
        let values = |batch: &RecordBatch| {
            let at = batch.schema().index_of(&leaf.path[0]).unwrap();
            leaf_values(batch.schema().field(at), batch.column(at), &leaf.path[1..]).unwrap()
        };
        let rule = rules.iter().find(|(path, _)| *path == leaf.name());
        assert_eq!(
            &values(&protected),
            &rule.map_or(values(&batch), |(_, spec)| element(spec).protect(&values(&batch)).unwrap())
        );
    }
    assert_eq!(plan.reveal(&protected).unwrap(), batch);
}

#[test]
fn an_error_inside_a_map_names_the_column_and_the_row() {
    let error = plan(&nested(), &[("ids.value", "integer min=0 max=99")]).protect(&nested()).unwrap_err();
    assert_eq!(error.to_string(), "column \"ids.value\": row 3: the value is outside the element's range");
}
