//! The `siv` and `email` schemes: AES-SIV over the padded value, spelled as text.

use std::ops::Range;

use arrow::array::{Array, BinaryArray};
use base64::Engine;
use cloakroom_keys::Key;
use data_encoding::{BASE32_DNSSEC, Encoding};

use super::padding::{STEP, pad, padded_len, unpad};
use super::{BASE64, Output, content};
use crate::cipher::siv::{IV_BYTES, Siv, Slot};
use crate::{Error, Result};

const ROWS_AT_ONCE: usize = 256;
/// Also keeps a token from starting with `-`, which shells and spreadsheets would act on.
const PREFIX: &[u8] = b"s1";
/// RFC 2606 reserves this name, so mail to a token goes nowhere.
const NOWHERE: &[u8] = b".invalid";
/// Characters in each part of an address: under RFC 5321's limits, and a whole number of bytes.
const PART: usize = 56;
/// With the IV this is 40 bytes, or 64 characters: the longest local part that RFC 5321 allows.
const LOCAL_STEP: usize = 24;

/// Digits and small letters, since mail systems change case. Decoding takes either case.
static BASE32: Encoding = BASE32_DNSSEC;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    Opaque,
    Email { keep_domain: bool },
}

pub struct Sealed {
    siv: Siv,
    spelling: Spelling,
}

impl Sealed {
    pub fn new(key: &Key, spelling: Spelling) -> Self {
        Self { siv: Siv::new(&key.derive("siv mac"), &key.derive("siv ctr")), spelling }
    }

    pub fn protect(&self, values: &BinaryArray) -> Result<BinaryArray> {
        let mut out = Output::new(values.len(), 88 * values.len());
        let (mut buffer, mut slots, mut spelled) = (Vec::new(), Vec::new(), Vec::new());
        for rows in chunks(values) {
            buffer.clear();
            slots.clear();
            for value in rows.clone().filter_map(|row| content(values, row)) {
                let (secret, associated) = self.split_domain(value);
                let start = buffer.len();
                let step = if associated.is_some() { LOCAL_STEP } else { STEP };
                buffer.resize(start + IV_BYTES + padded_len(secret.len(), step), 0);
                pad(secret, &mut buffer[start + IV_BYTES..]);
                slots.push(Slot { bytes: start..buffer.len(), associated });
            }
            self.siv.seal(&mut buffer, &slots);
            self.write_rows(values, rows, &slots, &mut out, |slot, token| {
                self.spell(&buffer[slot.bytes.clone()], slot.associated, &mut spelled, token);
            });
        }
        out.finish(values)
    }

    pub fn reveal(&self, tokens: &BinaryArray) -> Result<BinaryArray> {
        let mut out = Output::new(tokens.len(), 24 * tokens.len());
        let (mut buffer, mut slots, mut joined) = (Vec::new(), Vec::new(), Vec::new());
        for rows in chunks(tokens) {
            buffer.clear();
            slots.clear();
            let filled = || rows.clone().filter_map(|row| Some((row, content(tokens, row)?)));
            for (row, token) in filled() {
                let (secret, associated) = self.split_domain(token);
                let start = buffer.len();
                let read = self.unspell(secret, associated.is_some(), &mut joined, &mut buffer);
                if read.is_none() || buffer.len() < start + 2 * IV_BYTES {
                    return Err(Error::not_a_token(row));
                }
                slots.push(Slot { bytes: start..buffer.len(), associated });
            }
            let row_of = |slot| filled().nth(slot).map_or(rows.start, |(row, _)| row);
            self.siv.open(&mut buffer, &slots).map_err(|slot| Error::not_a_token(row_of(slot)))?;
            self.write_rows(tokens, rows, &slots, &mut out, |slot, value| {
                value.extend_from_slice(unpad(&buffer[slot.text()]));
            });
        }
        out.finish(tokens)
    }

    /// Ends each row, after `write` and any kept domain where it has a slot.
    fn write_rows(
        &self,
        input: &BinaryArray,
        rows: Range<usize>,
        slots: &[Slot],
        out: &mut Output,
        mut write: impl FnMut(&Slot, &mut Vec<u8>),
    ) {
        let mut slots = slots.iter();
        for row in rows {
            if let Some(slot) = content(input, row).and_then(|_| slots.next()) {
                write(slot, &mut out.bytes);
                if let Some(domain) = slot.associated {
                    out.bytes.push(b'@');
                    out.bytes.extend_from_slice(domain);
                }
            }
            out.end_row();
        }
    }

    /// The part to seal, and the domain to keep. Only what is plainly a domain name is kept, and never one
    /// under `.invalid`, which marks the tokens that keep nothing.
    #[inline]
    fn split_domain<'a>(&self, text: &'a [u8]) -> (&'a [u8], Option<&'a [u8]>) {
        if self.spelling == (Spelling::Email { keep_domain: true })
            && let Some(at) = text.iter().rposition(|&byte| byte == b'@')
            && let domain = &text[at + 1..]
            && domain.contains(&b'.')
            && domain.iter().all(|&byte| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-'))
            && !domain.ends_with(NOWHERE)
        {
            return (&text[..at], Some(domain));
        }
        (text, None)
    }

    #[inline]
    fn spell(&self, sealed: &[u8], domain: Option<&[u8]>, spelled: &mut Vec<u8>, token: &mut Vec<u8>) {
        if self.spelling == Spelling::Opaque {
            return super::append_base64(PREFIX, sealed, token);
        }
        spelled.resize(BASE32.encode_len(sealed.len()), 0);
        BASE32.encode_mut(sealed, spelled);
        if domain.is_some() {
            return token.extend_from_slice(spelled);
        }
        for (at, part) in spelled.chunks(PART).enumerate() {
            token.extend(separator_before(at));
            token.extend_from_slice(part);
        }
        token.extend_from_slice(NOWHERE);
    }

    #[inline]
    fn unspell(&self, token: &[u8], kept_domain: bool, joined: &mut Vec<u8>, buffer: &mut Vec<u8>) -> Option<()> {
        if self.spelling == Spelling::Opaque {
            return BASE64.decode_vec(token.strip_prefix(PREFIX)?, buffer).ok();
        }
        let mut spelled = token;
        if !kept_domain {
            let (first, rest) = token.strip_suffix(NOWHERE)?.split_at_checked(PART)?;
            joined.clear();
            joined.extend_from_slice(first);
            for (part, at) in rest.chunks(PART + 1).zip(1..) {
                joined.extend_from_slice(part.strip_prefix(separator_before(at).as_slice())?);
            }
            spelled = joined;
        }
        let start = buffer.len();
        buffer.resize(start + BASE32.decode_len(spelled.len()).ok()?, 0);
        BASE32.decode_mut(spelled, &mut buffer[start..]).ok().map(drop)
    }
}

fn separator_before(part: usize) -> Option<u8> {
    match part {
        0 => None,
        1 => Some(b'@'),
        _ => Some(b'.'),
    }
}

fn chunks(values: &BinaryArray) -> impl Iterator<Item = Range<usize>> {
    (0..values.len()).step_by(ROWS_AT_ONCE).map(|first| first..values.len().min(first + ROWS_AT_ONCE))
}
