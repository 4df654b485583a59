//! `tokenize` and `detokenize`: a value on each line in, and its counterpart on each line out.

use std::io::{self, Read, Write};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryBuilder, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use cloakroom_formats::{Pace, in_order};
use cloakroom_tokens::Error::Unfit;

use crate::{Error, Result};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const CHUNK_BYTES: usize = 256 << 10;
const LONGEST_LINE: usize = 64 << 20;

pub fn convert(converter: &(dyn Fn(&ArrayRef) -> Result<ArrayRef> + Sync)) -> Result<()> {
    let (mut rest, mut next_line, mut ended) = (Vec::new(), 1, false);
    let chunks = std::iter::from_fn(move || {
        let chunk = if ended {
            None
        } else {
            read_lines(&mut rest).map_err(|error| error.at(format!("line {next_line}"))).transpose()
        };
        ended = !matches!(chunk, Some(Ok(_)));
        let first_line = next_line;
        next_line += chunk.iter().flatten().map(|chunk| memchr::memchr_iter(b'\n', chunk).count()).sum::<usize>();
        Some((first_line, chunk?))
    });
    let work = |(first_line, chunk): (usize, Result<Vec<u8>>)| {
        let chunk = chunk?;
        let text = if first_line == 1 { chunk.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&chunk) } else { &chunk };
        let converted =
            split(text).and_then(|values| join(&converter(&values)?)).map_err(|error| on_line(error, first_line));
        Ok([Ok(converted?)])
    };
    let mut out = io::stdout().lock();
    std::thread::scope(|scope| {
        in_order(scope, chunks, Pace::default(), work).try_for_each(|lines| Ok(out.write_all(&lines?)?))
    })
}

/// For a command that needs all of its values before it starts.
pub fn read_all() -> Result<ArrayRef> {
    let (mut text, mut rest) = (Vec::new(), Vec::new());
    while let Some(lines) = read_lines(&mut rest)? {
        text.extend(lines);
        if text.len() > LONGEST_LINE {
            return Err(Error::Invalid("standard input is over 64 MiB".into()));
        }
    }
    split(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text)).map_err(|error| on_line(error, 1))
}

fn on_line(error: Error, first_line: usize) -> Error {
    match error {
        Error::Tokens(Unfit { row, cause }) => Error::Invalid(cause).at(format!("line {}", first_line + row)),
        other => other,
    }
}

/// The whole lines that have arrived, each with its ending. It waits for no more than one.
fn read_lines(rest: &mut Vec<u8>) -> Result<Option<Vec<u8>>> {
    let mut chunk = std::mem::take(rest);
    loop {
        let start = chunk.len();
        chunk.resize(start + CHUNK_BYTES, 0);
        let read = io::stdin().read(&mut chunk[start..])?;
        chunk.truncate(start + read);
        match memchr::memrchr(b'\n', &chunk[start..]) {
            Some(at) => *rest = chunk.split_off(start + at + 1),
            None if chunk.len() > LONGEST_LINE => return Err(Error::Invalid("the line is over 64 MiB".into())),
            None if read > 0 => continue,
            None if chunk.is_empty() => return Ok(None),
            None => chunk.push(b'\n'),
        }
        return Ok(Some(chunk));
    }
}

/// An empty line is NULL, which every element gives back as it is.
fn split(text: &[u8]) -> Result<ArrayRef> {
    let (mut values, mut start) = (BinaryBuilder::with_capacity(text.len() / 8, text.len()), 0);
    for end in memchr::memchr_iter(b'\n', text) {
        let line = &text[start..end];
        values.append_option(Some(line.strip_suffix(b"\r").unwrap_or(line)).filter(|line| !line.is_empty()));
        start = end + 1;
    }
    let values = StringArray::try_from_binary(values.finish()).map_err(|_| {
        let row = text.split(|&byte| byte == b'\n').position(|line| str::from_utf8(line).is_err()).unwrap_or(0);
        Unfit { row, cause: "the text is not UTF-8; convert it first, for instance with iconv".into() }
    })?;
    // UTF-16 without a mark is valid UTF-8, with a NUL beside each letter.
    if let Some(at) = memchr::memchr2(0, b'\r', values.value_data()) {
        let row = values.value_offsets().partition_point(|&offset| offset as usize <= at) - 1;
        let cause = "the line has a NUL or a lone carriage return; lines are UTF-8 and end in LF or CRLF";
        return Err(Unfit { row, cause: cause.into() }.into());
    }
    Ok(Arc::new(values))
}

fn join(values: &ArrayRef) -> Result<Vec<u8>> {
    let text = cast(values, &DataType::Utf8)?;
    let text = text.as_string::<i32>();
    if memchr::memchr(b'\n', text.value_data()).is_some()
        && let Some(row) = text.iter().position(|value| value.is_some_and(|value| value.contains('\n')))
    {
        return Err(Unfit {
            row,
            cause: "the value has a line break, so it cannot be one line; use detokenize() in SQL".into(),
        }
        .into());
    }
    let mut lines = Vec::with_capacity(text.value_data().len() + text.len());
    for value in text {
        lines.extend_from_slice(value.unwrap_or_default().as_bytes());
        lines.push(b'\n');
    }
    Ok(lines)
}
