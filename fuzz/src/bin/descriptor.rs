//! A descriptor that opens says what was sealed, and for an unencrypted file only if no byte of that has changed.
#![no_main]

use std::io::Write;
use std::sync::LazyLock;

use cloakroom::Descriptor;
use cloakroom_formats::{PendingFile, Source};
use cloakroom_fuzz::{KEYRING, edited, in_memory, with_keyring_id};
use serde_json::Value;

const BODY: &str = include_str!("../../seeds/descriptor.json");

static BESIDE: LazyLock<Genuine> = LazyLock::new(|| Genuine::new(false));
static INSIDE: LazyLock<Genuine> = LazyLock::new(|| Genuine::new(true));

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    [b'{', ..] => check_body(input),
    [b'1', edits @ ..] => BESIDE.check(&edited(BESIDE.text.as_bytes(), edits), &BESIDE.file),
    [b'2', edits @ ..] => BESIDE.check(BESIDE.text.as_bytes(), &edited(&BESIDE.file, edits)),
    [b'3', edits @ ..] => INSIDE.check(&edited(INSIDE.text.as_bytes(), edits), &INSIDE.file),
    [b'4', edits @ ..] => INSIDE.check(INSIDE.text.as_bytes(), &edited(&INSIDE.file, edits)),
    _ => {
        for encrypted in [false, true] {
            assert!(Descriptor::open(&with_keyring_id(input), Some(&KEYRING), &in_memory(""), encrypted).is_err());
        }
    }
});

/// What lies behind the seal: any body that can be read can be sealed, and opens only as an encrypted file's.
fn check_body(json: &[u8]) {
    let Ok(mut body) = serde_json::from_slice::<Value>(json) else { return };
    // Arrow's reader panics on a malformed schema, which only a holder of the key could have sealed.
    let Some(schema) = body.pointer_mut("/layout/schema") else { return };
    *schema = serde_json::from_str::<Value>(BODY).unwrap()["layout"]["schema"].take();
    let Ok(descriptor) = serde_json::from_value::<Descriptor>(body) else { return };
    let text = descriptor.seal(&KEYRING).unwrap().text;
    let open = |encrypted| Descriptor::open(&text, Some(&KEYRING), &in_memory(""), encrypted);
    assert_eq!(open(true).ok().map(|opened| opened.layout), descriptor.encrypted.then_some(descriptor.layout));
    assert!(open(false).is_err());
}

/// An unencrypted file and its descriptor.
struct Genuine {
    descriptor: Descriptor,
    text: String,
    file: Vec<u8>,
}

impl Genuine {
    fn new(is_inside: bool) -> Self {
        let descriptor = Descriptor { encrypted: false, ..serde_json::from_str(BODY).unwrap() };
        let (mut sealed, folder) = (descriptor.seal(&KEYRING).unwrap(), tempfile::tempdir().unwrap());
        let mut file = PendingFile::create(&folder.path().join("file")).unwrap();
        write!(file, "rows {} footer", if is_inside { &sealed.text } else { "" }).unwrap();
        file.flush().unwrap();
        sealed.finish(&mut file, is_inside).unwrap();
        Self { descriptor, text: sealed.text, file: file.read(0..file.size()).unwrap().to_vec() }
    }

    fn check(&self, text: &[u8], file: &[u8]) {
        let open =
            |encrypted| Descriptor::open(&String::from_utf8_lossy(text), Some(&KEYRING), &in_memory(file), encrypted);
        assert!(open(true).is_err());
        match open(false) {
            Ok(opened) => assert!(file == self.file && opened.layout == self.descriptor.layout),
            Err(_) => assert!(file != self.file || text != self.text.as_bytes()),
        }
    }
}
