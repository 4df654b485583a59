//! The schemes whose tokens are text.

mod base32;
mod classes;
mod digit_runs;
mod forms;
pub mod gcm;
pub mod hash;
mod padding;
pub mod sealed;
pub mod shape;

use std::sync::LazyLock;

use arrow::array::{Array, BinaryArray};
use arrow::buffer::{OffsetBuffer, ScalarBuffer};
use base64::Engine;
use base64::engine::general_purpose::NO_PAD;

pub use classes::{Classes, is_separator};
pub use forms::{Family, iban_remainder, luhn_remainder};

use crate::{Error, Result};

/// Builds the output for a column, a row at a time. The input's NULLs carry over.
struct Output {
    bytes: Vec<u8>,
    offsets: Vec<i32>,
}

impl Output {
    fn new(rows: usize, bytes: usize) -> Self {
        let mut offsets = Vec::with_capacity(rows + 1);
        offsets.push(0);
        Self { bytes: Vec::with_capacity(bytes), offsets }
    }

    #[inline]
    fn end_row(&mut self) {
        self.offsets.push(self.bytes.len() as i32);
    }

    fn finish(self, input: &BinaryArray) -> Result<BinaryArray> {
        i32::try_from(self.bytes.len()).map_err(|_| Error::BatchTooLarge)?;
        let offsets = OffsetBuffer::new(ScalarBuffer::from(self.offsets));
        Ok(BinaryArray::try_new(offsets, self.bytes.into(), input.nulls().cloned())?)
    }
}

/// A row's bytes, unless it is NULL or empty: those two stay as they are under every scheme.
#[inline]
fn content(values: &BinaryArray, row: usize) -> Option<&[u8]> {
    Some(values.value(row)).filter(|value| !value.is_empty() && values.is_valid(row))
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
static BASE64: LazyLock<base64::engine::Simd> = LazyLock::new(|| base64::engine::Simd::url_safe(NO_PAD));
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
static BASE64: LazyLock<base64::engine::GeneralPurpose> =
    LazyLock::new(|| base64::engine::GeneralPurpose::new(&base64::alphabet::URL_SAFE, NO_PAD));

#[inline]
fn append_base64(prefix: &[u8], bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(prefix);
    let start = out.len();
    out.resize(start + (4 * bytes.len()).div_ceil(3), 0);
    #[expect(clippy::expect_used, reason = "the room was just made")]
    BASE64.encode_slice(bytes, &mut out[start..]).expect("enough room");
}
