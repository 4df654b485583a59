//! What the targets for authenticated formats share. Random bytes never get past a seal, so those targets also
//! read their input as edits to something genuine.

use std::sync::{Arc, LazyLock};

use cloakroom_formats::{DataKey, MemoryFile};
use cloakroom_keys::Keyring;

pub static KEYRING: LazyLock<Arc<Keyring>> = LazyLock::new(|| {
    let mut keyring = Keyring::new().unwrap();
    keyring.add(DataKey::WRAPPING_KEY, None).unwrap();
    Arc::new(keyring)
});

/// Each edit is a place in two bytes (from the end if negative), how many bytes to remove (255 for all the rest),
/// how many to insert, and those bytes.
pub fn edited(original: &[u8], mut edits: &[u8]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    while let Some(([high, low, removed, inserted], rest)) = edits.split_first_chunk() {
        let start = isize::from(i16::from_be_bytes([*high, *low])).rem_euclid(bytes.len() as isize + 1) as usize;
        let end = if *removed == u8::MAX { bytes.len() } else { bytes.len().min(start + usize::from(*removed)) };
        let (insertion, rest) = rest.split_at(rest.len().min(usize::from(*inserted)));
        bytes.splice(start..end, insertion.iter().copied());
        edits = rest;
    }
    bytes
}

/// The input as text, with the keyring's id for each `$`: no fuzzer would guess it.
pub fn with_keyring_id(input: &[u8]) -> String {
    String::from_utf8_lossy(input).replace('$', KEYRING.id())
}

pub fn in_memory(bytes: impl Into<Vec<u8>>) -> MemoryFile {
    MemoryFile { name: "input".into(), bytes: bytes.into().into() }
}
