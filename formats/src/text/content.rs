//! A text file as UTF-8, cut into splits of whole rows.

use std::io::{self, BufRead, Write};
use std::sync::Arc;

use encoding_rs::{DecoderResult, Encoding};

use crate::source::SourceReader;
use crate::{Error, Pace, ReadOptions, RejectedRow, Rejects, Result, Source, Split, in_order};

const LONGEST_ROW: u64 = 64 << 20;
const BOM: &[u8] = b"\xef\xbb\xbf";
/// How much text a guess at types looks at, unless it is thorough.
const SAMPLE_SPLITS: usize = 16;
const SAMPLE_ROWS: usize = 1000;

pub struct Content {
    pub source: Arc<dyn Source>,
    pub splits: Vec<Split>,
    first_lines: Vec<u64>,
    newline: u8,
    file_number: usize,
    rejects: Option<Arc<Rejects>>,
}

/// The file in UTF-8, uncompressed, and where its text starts.
pub fn decode(source: &Arc<dyn Source>, options: &ReadOptions) -> Result<(Arc<dyn Source>, u64)> {
    let start = source.read_some(0, 4)?;
    let whole = || SourceReader::whole(source);
    let unpack = |mut packed: Box<dyn io::Read>| {
        options.spool.store(source.name(), |spool| {
            io::copy(&mut packed, spool).map(drop).map_err(|error| match error.raw_os_error() {
                Some(_) => error.into(),
                None => Error::unreadable(error),
            })
        })
    };
    let mut source = match start[..] {
        [0x1f, 0x8b, ..] => unpack(Box::new(flate2::bufread::MultiGzDecoder::new(whole())))?,
        [0x28, 0xb5, 0x2f, 0xfd] => unpack(Box::new(zstd::Decoder::with_buffer(whole())?))?,
        _ => Arc::clone(source),
    };
    if let Some(label) = options.text.encoding.as_ref().filter(|_| options.written_from.is_none()) {
        let encoding =
            Encoding::for_label(label.as_bytes()).or_else(|| Encoding::for_label(label.replace('-', "").as_bytes()));
        let encoding = encoding.ok_or_else(|| Error::Invalid(format!("there is no encoding {label:?}")))?;
        source =
            options.spool.store(source.name(), |spool| transcode(encoding, SourceReader::whole(&source), spool))?;
    }
    let text_start = if source.read_some(0, 3)? == BOM { 3 } else { 0 };
    Ok((source, text_start))
}

fn transcode(encoding: &'static Encoding, mut input: impl BufRead, out: &mut dyn Write) -> Result<()> {
    let (mut decoder, mut text, mut line) = (encoding.new_decoder(), vec![0; 1 << 16], 1);
    loop {
        let bytes = input.fill_buf()?;
        let last = bytes.is_empty();
        let (result, read, written) = decoder.decode_to_utf8_without_replacement(bytes, &mut text, last);
        input.consume(read);
        out.write_all(&text[..written])?;
        line += count(b'\n', &text[..written]);
        match result {
            DecoderResult::Malformed(..) => {
                return Err(Error::AtLine { line, cause: format!("the text is not {}", encoding.name()) });
            }
            DecoderResult::InputEmpty if last => return Ok(()),
            _ => {}
        }
    }
}

pub fn count(byte: u8, bytes: &[u8]) -> u64 {
    memchr::memchr_iter(byte, bytes).count() as u64
}

pub fn not_utf8(line: u64) -> Error {
    Error::AtLine {
        line,
        cause: "the text is not UTF-8; give its encoding, as in --encoding windows-1252 or --encoding utf-16".into(),
    }
}

impl Content {
    /// Cuts the text from `start`, which is on line `line`. Given bytes that start at a row, `whole_rows` says
    /// how many of them make whole rows.
    pub fn cut(
        source: Arc<dyn Source>,
        (mut start, mut line): (u64, u64),
        newline: u8,
        whole_rows: impl Fn(&[u8]) -> usize,
        file_number: usize,
        options: &ReadOptions,
    ) -> Result<Self> {
        let (mut splits, mut first_lines) = (Vec::new(), Vec::new());
        let mut window = options.split_bytes.max(1);
        while start < source.size() {
            let (len, lines) = match start + window >= source.size() {
                true => (source.size() - start, 0),
                false => {
                    let bytes = source.read(start..start + window)?;
                    let len = whole_rows(&bytes);
                    (len as u64, count(newline, &bytes[..len]))
                }
            };
            if len == 0 && window >= LONGEST_ROW {
                return Err(Error::AtLine { line, cause: "the row is over 64 MiB, or a quote is never closed".into() });
            } else if len == 0 {
                window = LONGEST_ROW.min(2 * window);
                continue;
            }
            splits.push(Split { index: splits.len(), bytes: start..start + len, rows: None });
            first_lines.push(line);
            (start, line, window) = (start + len, line + lines, options.split_bytes.max(1));
        }
        Ok(Self { source, splits, first_lines, newline, file_number, rejects: options.text.rejects.clone() })
    }

    pub fn load(self: &Arc<Self>, split: &Split) -> Result<Text> {
        let bytes = self.source.read(split.bytes.clone())?;
        let first_line = self.first_lines[split.index];
        let text = String::from_utf8(Vec::from(bytes)).map_err(|error| {
            not_utf8(first_line + count(self.newline, &error.as_bytes()[..error.utf8_error().valid_up_to()]))
        })?;
        Ok(Text {
            content: Arc::clone(self),
            text,
            counted: (0, first_line).into(),
            first_line,
            starts_file: split.index == 0,
            ends_file: split.index + 1 == self.splits.len(),
        })
    }
}

/// The text of one split.
pub struct Text {
    content: Arc<Content>,
    pub text: String,
    pub starts_file: bool,
    pub ends_file: bool,
    first_line: u64,
    /// The last offset whose line was asked for, and that line, so that many bad rows cost one pass.
    counted: std::cell::Cell<(usize, u64)>,
}

impl Text {
    pub fn line_at(&self, offset: usize) -> u64 {
        let (from, line) = Some(self.counted.get()).filter(|&(from, _)| from <= offset).unwrap_or((0, self.first_line));
        let line = line + count(self.content.newline, &self.text.as_bytes()[from..offset]);
        self.counted.set((offset, line));
        line
    }

    /// Sets a malformed row aside if that was asked for. Otherwise it is an error.
    pub fn reject(&self, row: std::ops::Range<usize>, cause: String) -> Result<()> {
        let (line, Content { source, file_number, rejects, .. }) = (self.line_at(row.start), &*self.content);
        let Some(rejects) = rejects else {
            return Err(Error::AtLine {
                line,
                cause: format!("{cause}; fix it, or set such rows aside with `protect --rejects FILE`"),
            });
        };
        let text = self.text[row].trim_end_matches(['\r', '\n']).to_owned();
        rejects.add(*file_number, RejectedRow { file: source.name().to_owned(), line, cause, text })
    }
}

/// Shows `look` the splits of some files: the first rows of a few that are spread over them, or else all
/// rows of all. It gets the file's place, the text, and the most rows to look at.
pub fn survey<T: Send>(
    files: &[&Arc<Content>],
    thorough: bool,
    look: impl Fn(usize, &Text, usize) -> Result<T> + Send + Sync,
    mut gather: impl FnMut(usize, T),
) -> Result<()> {
    let all: Vec<(usize, &Split)> =
        files.iter().enumerate().flat_map(|(at, file)| file.splits.iter().map(move |split| (at, split))).collect();
    let thorough = thorough || is_small(files);
    let (step, rows) = if thorough { (1, usize::MAX) } else { (all.len().div_ceil(SAMPLE_SPLITS).max(1), SAMPLE_ROWS) };
    let work = |(at, split): (usize, &Split)| {
        let seen = files[at].load(split).and_then(|text| look(at, &text, rows));
        Ok([seen.map(|seen| (at, seen)).map_err(|error| error.in_file(files[at].source.name()))])
    };
    std::thread::scope(|scope| {
        in_order(scope, all.into_iter().step_by(step), Pace::default(), work)
            .try_for_each(|seen| seen.map(|(at, seen)| gather(at, seen)))
    })
}

/// Small input is cheaper to survey whole than to read twice after a wrong guess.
fn is_small(files: &[&Arc<Content>]) -> bool {
    files.iter().map(|file| file.source.size()).sum::<u64>() <= 4 << 20
}
