//! The `siv` and `email` schemes: AES-SIV over the padded value, spelled as text.

use std::ops::Range;

use arrow::array::{Array, BinaryArray};
use base64::Engine;
use cloakroom_keys::Key;

use super::padding::{STEP, pad, padded_len, unpad};
use super::{BASE64, Output, append_base64, base32, content};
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

    /// Each slot starts on a boundary of the spelling's groups, with zeros before it. So one call spells a whole
    /// buffer, and each token is a slice of the result.
    pub fn protect(&self, values: &BinaryArray) -> Result<BinaryArray> {
        let mut out = Output::new(values.len(), 88 * values.len());
        let (mut buffer, mut slots, mut spelled) = (Vec::new(), Vec::new(), Vec::new());
        for rows in chunks(values) {
            slots.clear();
            let mut end = 0;
            let filled = || rows.clone().filter_map(|row| content(values, row));
            for value in filled() {
                let (secret, associated) = self.split_domain(value);
                let len = IV_BYTES
                    + associated.map_or(padded_len(secret.len(), STEP), |_| padded_len(secret.len(), LOCAL_STEP));
                slots.push(Slot { bytes: end..end + len, associated });
                end += self.spelling.whole_groups(len);
            }
            buffer.clear();
            buffer.resize(end, 0);
            for (value, slot) in filled().zip(&slots) {
                pad(
                    &value[..value.len() - slot.associated.map_or(0, |domain| domain.len() + 1)],
                    &mut buffer[slot.text()],
                );
            }
            self.siv.seal(&mut buffer, &slots);
            spelled.clear();
            match self.spelling {
                Spelling::Opaque => append_base64(&[], &buffer, &mut spelled),
                Spelling::Email { .. } => base32::encode(&buffer, &mut spelled),
            }
            self.write_rows(values, rows, &slots, &mut out, |slot, token| {
                self.frame(
                    &spelled[self.spelling.letters(slot.bytes.start)..self.spelling.letters(slot.bytes.end)],
                    slot,
                    token,
                );
            });
        }
        out.finish(values)
    }

    pub fn reveal(&self, tokens: &BinaryArray) -> Result<BinaryArray> {
        let mut out = Output::new(tokens.len(), 32 * tokens.len());
        let (mut buffer, mut slots, mut spelled) = (Vec::new(), Vec::new(), Vec::new());
        let zero = if self.spelling == Spelling::Opaque { b'A' } else { b'0' };
        for rows in chunks(tokens) {
            slots.clear();
            spelled.clear();
            let filled = || rows.clone().filter_map(|row| Some((row, content(tokens, row)?)));
            let mut end = 0;
            for (row, token) in filled() {
                let ((secret, associated), before) = (self.split_domain(token), spelled.len());
                let letters =
                    self.unframe(secret, associated.is_some(), &mut spelled).map_or(0, |()| spelled.len() - before);
                let len = self.spelling.bytes(letters);
                if len < 2 * IV_BYTES || self.spelling.letters(len) != letters {
                    return Err(Error::not_a_token(row));
                }
                slots.push(Slot { bytes: end..end + len, associated });
                end += self.spelling.whole_groups(len);
                (spelled.len()..self.spelling.letters(end)).for_each(|_| spelled.push(zero));
            }
            buffer.resize(end, 0);
            let mut decode = |bytes: Range<usize>| {
                let spelled = &spelled[self.spelling.letters(bytes.start)..self.spelling.letters(bytes.end)];
                match self.spelling {
                    Spelling::Opaque => BASE64.decode_slice(spelled, &mut buffer[bytes]).is_ok(),
                    Spelling::Email { .. } => base32::decode(spelled, &mut buffer[bytes]),
                }
            };
            let group_end = |slot: &Slot| slot.bytes.start + self.spelling.whole_groups(slot.bytes.len());
            let misspelt = (!decode(0..end))
                .then(|| slots.iter().position(|slot| !decode(slot.bytes.start..group_end(slot))).unwrap_or(0));
            // A last letter's spare bits must be zero, or one value would have several tokens.
            let loose =
                || slots.iter().position(|slot| slot.bytes.end < group_end(slot) && buffer[slot.bytes.end] != 0);
            if let Some(slot) = misspelt.or_else(loose).or_else(|| self.siv.open(&mut buffer, &slots).err()) {
                return Err(Error::not_a_token(filled().nth(slot).map_or(rows.start, |(row, _)| row)));
            }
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

    /// Puts a token's prefix, or an address's signs, around its letters.
    #[inline]
    fn frame(&self, letters: &[u8], slot: &Slot, token: &mut Vec<u8>) {
        if self.spelling == Spelling::Opaque || slot.associated.is_some() {
            if self.spelling == Spelling::Opaque {
                token.extend_from_slice(PREFIX);
            }
            return token.extend_from_slice(letters);
        }
        let (parts, rest) = letters.as_chunks::<PART>();
        for (part, at) in parts.iter().zip(1..) {
            token.extend_from_slice(part);
            if at < parts.len() || !rest.is_empty() {
                token.push(separator_before(at));
            }
        }
        token.extend_from_slice(rest);
        token.extend_from_slice(NOWHERE);
    }

    #[inline]
    fn unframe(&self, token: &[u8], kept_domain: bool, letters: &mut Vec<u8>) -> Option<()> {
        let rest = match self.spelling {
            Spelling::Opaque => token.strip_prefix(PREFIX)?,
            Spelling::Email { .. } if kept_domain => token,
            Spelling::Email { .. } => {
                let (parts, rest) = token.strip_suffix(NOWHERE)?.as_chunks::<{ PART + 1 }>();
                for (part, at) in parts.iter().zip(1..) {
                    (part[PART] == separator_before(at) && !rest.is_empty()).then_some(())?;
                    letters.extend_from_slice(&part[..PART]);
                }
                rest
            }
        };
        letters.extend_from_slice(rest);
        Some(())
    }
}

impl Spelling {
    /// Base64 spells 3 bytes as 4 letters, and base32 spells 5 as 8.
    #[inline]
    fn whole_groups(self, bytes: usize) -> usize {
        if self == Self::Opaque { bytes.next_multiple_of(3) } else { bytes.next_multiple_of(5) }
    }

    #[inline]
    fn letters(self, bytes: usize) -> usize {
        if self == Self::Opaque { (4 * bytes).div_ceil(3) } else { (8 * bytes).div_ceil(5) }
    }

    #[inline]
    fn bytes(self, letters: usize) -> usize {
        if self == Self::Opaque { 3 * letters / 4 } else { 5 * letters / 8 }
    }
}

#[inline]
fn separator_before(part: usize) -> u8 {
    if part == 1 { b'@' } else { b'.' }
}

fn chunks(values: &BinaryArray) -> impl Iterator<Item = Range<usize>> {
    (0..values.len()).step_by(ROWS_AT_ONCE).map(|first| first..values.len().min(first + ROWS_AT_ONCE))
}
