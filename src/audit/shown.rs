//! The fingerprints of the values that someone was shown. They are the last member of a record, in base64.

use std::collections::HashSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::Result;
use crate::catalog::{Catalog, Fingerprint};

/// Half of a fingerprint keeps the log small, and still tells billions of values apart.
pub type Shown = [u8; 8];

const MEMBER: &[u8] = b",\"values\":\"";
const LINES_AT_ONCE: u64 = 8192;

pub fn shorten(fingerprint: Fingerprint) -> Shown {
    std::array::from_fn(|at| fingerprint[at])
}

pub fn spell(values: &[Shown]) -> String {
    STANDARD.encode(values.as_flattened())
}

/// A line that has fingerprints: what comes before them, and their text. No JSON string holds a bare quote.
pub fn split(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let at = memchr::memmem::find(line, MEMBER)?;
    Some((&line[..at], line[at + MEMBER.len()..].strip_suffix(b"\"}\n")?))
}

/// The numbers of the records that have any of these.
pub async fn records_with(catalog: &Catalog, wanted: impl IntoIterator<Item = Fingerprint>) -> Result<Vec<u64>> {
    let (wanted, mut found): (HashSet<Shown>, _) = (wanted.into_iter().map(shorten).collect(), Vec::new());
    let mut search = |number, line: &[u8]| {
        let values = split(line).and_then(|(_, text)| STANDARD.decode(text).ok()).unwrap_or_default();
        found.extend(values.as_chunks().0.iter().any(|value| wanted.contains(value)).then_some(number));
    };
    let end = catalog.count_lines().await? + 1;
    for first in (1..end).step_by(LINES_AT_ONCE as usize) {
        catalog.read_lines(first..end.min(first + LINES_AT_ONCE), &mut search).await?;
    }
    Ok(found)
}
