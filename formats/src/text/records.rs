//! Splits CSV into records and fields, as RFC 4180 has it.
//!
//! The `csv` crate is not used because it does not tell `""` from nothing, which is what keeps an empty
//! string and NULL apart, and because it takes an unclosed quote for one long field.

use std::borrow::Cow;
use std::ops::Range;

use memchr::{memchr, memchr2, memrchr};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Marks {
    pub delimiter: u8,
    /// `\n`, with any `\r` before it, or else `\r` alone.
    pub newline: u8,
    /// `"`, or `NO_QUOTE`.
    pub quote: u8,
    /// Whether a space after a delimiter is part of the delimiter.
    pub padded: bool,
}

/// UTF-8 never has this byte.
pub const NO_QUOTE: u8 = 0xff;

/// A field's place, inside its quotes if it has any.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: u32,
    pub end: u32,
    pub quoted: bool,
    pub doubled_quotes: bool,
}

impl Span {
    fn bare(start: usize, end: usize) -> Self {
        Self { start: start as u32, end: end as u32, quoted: false, doubled_quotes: false }
    }

    pub fn range(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let raw = &text[self.range()];
        if self.doubled_quotes { raw.replace("\"\"", "\"").into() } else { raw.into() }
    }
}

pub struct Record {
    /// With its line ending.
    pub bytes: Range<usize>,
    pub fault: Option<Fault>,
    /// False only if it has none.
    pub has_quotes: bool,
    /// False if the input ran out first.
    pub ended: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    UnclosedQuote,
    TextAfterQuote,
}

impl Marks {
    /// Appends the fields of the record at `start`.
    #[inline]
    pub fn record(self, bytes: &[u8], start: usize, fields: &mut Vec<Span>) -> Record {
        let stop = memchr2(self.newline, self.quote, &bytes[start..]).map_or(bytes.len(), |at| start + at);
        if self.padded || bytes.get(stop) == Some(&self.quote) {
            return self.record_with_quotes(bytes, start, fields);
        }
        let mut field = start;
        let (words, rest) = bytes[start..stop].as_chunks::<8>();
        let mut last = [!self.delimiter; 8];
        last[..rest.len()].copy_from_slice(rest);
        for (word, base) in words.iter().chain([&last]).zip((start..).step_by(8)) {
            let mut found = equal_bytes(u64::from_le_bytes(*word), self.delimiter);
            while found != 0 {
                let at = base + found.trailing_zeros() as usize / 8;
                fields.push(Span::bare(field, at));
                (field, found) = (at + 1, found & (found - 1));
            }
        }
        fields.push(Span::bare(field, without_return(bytes, field, stop)));
        Record { bytes: start..bytes.len().min(stop + 1), fault: None, has_quotes: false, ended: stop < bytes.len() }
    }

    /// A quote opens only at the start of a field. Elsewhere it is text, as in `5" disk`.
    fn record_with_quotes(self, bytes: &[u8], start: usize, fields: &mut Vec<Span>) -> Record {
        let (mut at, mut fault) = (start, None);
        loop {
            let mut quoted = None;
            if bytes.get(at) == Some(&self.quote) {
                let mut span = Span { quoted: true, ..Span::bare(at + 1, at + 1) };
                loop {
                    let Some(found) = memchr(self.quote, &bytes[at + 1..]) else {
                        return Record {
                            bytes: start..bytes.len(),
                            fault: Some(Fault::UnclosedQuote),
                            has_quotes: true,
                            ended: false,
                        };
                    };
                    (span.end, at) = ((at + 1 + found) as u32, at + found + 2);
                    if bytes.get(at) != Some(&self.quote) {
                        break;
                    }
                    span.doubled_quotes = true;
                }
                quoted = Some(span);
            }
            let stop = bytes[at..]
                .iter()
                .position(|&byte| byte == self.delimiter || byte == self.newline)
                .map_or(bytes.len(), |len| at + len);
            let is_last = bytes.get(stop) != Some(&self.delimiter);
            let end = if is_last { without_return(bytes, at, stop) } else { stop };
            if quoted.is_some() && end > at {
                fault = Some(Fault::TextAfterQuote);
            }
            fields.push(quoted.unwrap_or(Span::bare(at, end)));
            if is_last {
                return Record {
                    bytes: start..bytes.len().min(stop + 1),
                    fault,
                    has_quotes: true,
                    ended: stop < bytes.len(),
                };
            }
            at = stop + 1 + usize::from(self.padded && bytes.get(stop + 1) == Some(&b' '));
        }
    }

    /// How many of `bytes`, which start at a record, make whole records.
    pub fn whole_records(self, bytes: &[u8]) -> usize {
        let (mut at, mut fields) = (0, Vec::new());
        loop {
            // Up to the next quote, every line ending ends a record.
            let quote = memchr(self.quote, &bytes[at..]).map(|found| at + found);
            at += memrchr(self.newline, &bytes[at..quote.unwrap_or(bytes.len())]).map_or(0, |found| found + 1);
            fields.clear();
            match quote.map(|_| self.record_with_quotes(bytes, at, &mut fields)) {
                Some(record) if record.ended => at = record.bytes.end,
                _ => return at,
            }
        }
    }
}

#[inline]
fn without_return(bytes: &[u8], start: usize, end: usize) -> usize {
    end - usize::from(end > start && bytes[end - 1] == b'\r')
}

/// The top bit of each byte of `word` that equals `byte`.
#[inline]
fn equal_bytes(word: u64, byte: u8) -> u64 {
    const LOW_BITS: u64 = 0x7f7f_7f7f_7f7f_7f7f;
    let differences = word ^ u64::from_le_bytes([byte; 8]);
    !(((differences & LOW_BITS) + LOW_BITS) | differences | LOW_BITS)
}
