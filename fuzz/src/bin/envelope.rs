//! An envelope gives its content if it is unchanged, and an error otherwise.
#![no_main]

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use cloakroom_formats::conformance::write_in_parts;
use cloakroom_formats::{DataKey, Formats, ReadOptions, WriteSpec};
use cloakroom_fuzz::{KEYRING, edited, in_memory, with_keyring_id};

static ONE_CHUNK: LazyLock<Vec<u8>> = LazyLock::new(|| genuine(10));
static TWO_CHUNKS: LazyLock<Vec<u8>> = LazyLock::new(|| genuine(66_000));

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    [b'{', ..] => assert!(!opens(with_header(&with_keyring_id(input)))),
    [b'2', edits @ ..] => check_edits(&TWO_CHUNKS, edits),
    [b'1', edits @ ..] => check_edits(&ONE_CHUNK, edits),
    _ => assert!(!opens([&ONE_CHUNK[..7], input].concat())),
});

fn check_edits(original: &[u8], edits: &[u8]) {
    let bytes = edited(original, edits);
    assert_eq!(bytes == original, opens(bytes));
}

/// Whether it is taken for an envelope, and all of its content can be read.
fn opens(bytes: Vec<u8>) -> bool {
    let options = ReadOptions { keyring: Some(Arc::clone(&KEYRING)), ..ReadOptions::default() };
    Formats::default()
        .identify(Arc::new(in_memory(bytes)), None, &options)
        .is_ok_and(|file| file.data_key.is_some() && file.source.read(0..file.source.size()).is_ok())
}

fn with_header(header: &str) -> Vec<u8> {
    [&ONE_CHUNK[..8], &(header.len() as u32).to_le_bytes(), header.as_bytes(), &[0; 40]].concat()
}

fn genuine(length: usize) -> Vec<u8> {
    let notes: ArrayRef = Arc::new(StringArray::from(vec!["x".repeat(length)]));
    let (batch, key) = (RecordBatch::try_from_iter([("note", notes)]).unwrap(), DataKey::generate(&KEYRING).unwrap());
    let spec = WriteSpec { key: Some(&key), descriptor: Some("opaque"), ..WriteSpec::plain(batch.schema()) };
    write_in_parts(&*Formats::default().output_for("csv").unwrap().0, &spec, &batch, 1).unwrap()
}
