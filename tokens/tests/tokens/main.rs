#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod frozen;
mod layouts;
mod masks;
mod oracles;
mod values;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::datatypes::DataType;
use cloakroom_keys::{Key, KeyVersion};
use cloakroom_tokens::{Element, Scheme};

const KEY: [u8; 32] = [7; 32];

/// An element from text such as `card keep_first=6 keep_last=4`.
fn element(spec: &str) -> Arc<Element> {
    imported(spec, None)
}

fn imported(spec: &str, ff1_key: Option<&str>) -> Arc<Element> {
    let mut words = spec.split(' ');
    let name = words.next().unwrap();
    let options = words.map(|option| option.split_once('=').map(|(name, value)| (name.into(), value.into())).unwrap());
    let keys = KeyVersion::new(Key::from_bytes(&KEY).unwrap(), ff1_key).unwrap();
    Arc::new(Element::new(name, Scheme::new(name, options).unwrap(), &keys).unwrap())
}

fn text<S: AsRef<str>>(values: impl IntoIterator<Item = S>) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(values))
}

fn strings(values: &ArrayRef) -> Vec<String> {
    let text = arrow::compute::cast(values, &DataType::Utf8).unwrap();
    text.as_string::<i32>().iter().map(|value| value.unwrap_or("NULL").to_owned()).collect()
}

/// The tokens, once they are seen to come back exactly.
fn round_trip(element: &Element, values: &ArrayRef) -> ArrayRef {
    let tokens = element.protect(values).unwrap();
    assert_eq!(tokens.data_type(), &element.token_type(values.data_type()).unwrap());
    assert_eq!(&element.reveal(&tokens, values.data_type()).unwrap(), values, "{element:?}");
    tokens
}

fn tokens_of<S: AsRef<str>>(spec: &str, values: impl IntoIterator<Item = S>) -> Vec<String> {
    strings(&round_trip(&element(spec), &text(values)))
}
