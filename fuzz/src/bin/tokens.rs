//! Under each scheme, values come back exactly, a batch equals its values one by one, and any text may be offered
//! as a token. The input is a letter that picks the element, and values with `|` between them.
#![no_main]

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, Int64Array, StringArray};
use arrow::datatypes::DataType;
use cloakroom_keys::{Key, KeyVersion};
use cloakroom_tokens::{Element, Scheme};

const SCHEMES: [&str; 20] = [
    "digits",
    "digits keep_first=2 keep_last=4 tweak=00ff",
    "shape",
    "shape keep_last=3",
    "shape alphabet=0123456789abcdef",
    "card",
    "card keep_first=6 keep_last=4",
    "iban",
    "iban keep_last=4",
    "uuid",
    "siv",
    "email",
    "email keep_domain=true",
    "gcm",
    "hash",
    "integer",
    "integer min=-5 max=120",
    "decimal precision=38 scale=4",
    "date",
    "timestamp unit=ms",
];

static ELEMENTS: LazyLock<[Element; 20]> = LazyLock::new(|| SCHEMES.map(element));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((letter, rest)) = input.split_first() else { return };
    let element = &ELEMENTS[usize::from(letter.wrapping_sub(b'a')) % SCHEMES.len()];
    let text: ArrayRef = Arc::new(StringArray::from_iter_values(String::from_utf8_lossy(rest).split('|').take(6)));
    let numbers = rest.as_chunks().0.iter().take(2).map(|bytes| i64::from_le_bytes(*bytes));
    let typed = element.read_typed(&text).ok().filter(|typed| typed.data_type() != &DataType::Utf8);
    for values in [text, Arc::new(Int64Array::from_iter_values(numbers))].into_iter().chain(typed) {
        as_values(element, &values);
        as_tokens(element, &values);
    }
});

fn as_values(element: &Element, values: &ArrayRef) {
    let Ok(tokens) = element.protect(values) else { return };
    if element.scheme().is_reversible() {
        assert_eq!(&element.reveal(&tokens, values.data_type()).unwrap(), values, "{element:?}");
    }
    if element.scheme().is_deterministic() && values.len() > 1 {
        let last = values.len() - 1;
        assert_eq!(&element.protect(&values.slice(last, 1)).unwrap(), &tokens.slice(last, 1), "{element:?}");
    }
}

/// A scheme that keeps the shape is a permutation, so whatever it reverses is that value's token.
fn as_tokens(element: &Element, tokens: &ArrayRef) {
    let Ok(values) = element.reveal(tokens, tokens.data_type()) else { return };
    if element.scheme().keeps_shape() && tokens.data_type() == &DataType::Utf8 {
        assert_eq!(&element.protect(&values).unwrap(), tokens, "{element:?}");
    }
}

fn element(scheme: &str) -> Element {
    let mut words = scheme.split(' ');
    let name = words.next().unwrap();
    let options = words.filter_map(|option| option.split_once('=')).map(|(name, value)| (name.into(), value.into()));
    let keys = KeyVersion::new(Key::from_bytes(&[7; 32]).unwrap(), None).unwrap();
    Element::new(name, Scheme::new(name, options).unwrap(), &keys).unwrap()
}
