//! Finds a CSV file's delimiter and header from its first rows.
//!
//! A row taken for the header becomes column names, which are never tokenized. So doubt is an error.

use std::collections::{HashMap, HashSet};

use super::content::{count, not_utf8};
use super::records::{Marks, NO_QUOTE, Span};
use super::spelling::Spelling;
use crate::{Error, Result, TextOptions};

const DELIMITERS: [u8; 4] = *b",;\t|";
const ROWS_SEEN: usize = 200;
pub const MOST_COLUMNS: usize = 20_000;

pub struct Dialect {
    pub marks: Marks,
    pub names: Vec<String>,
    /// The offset and line of the first row.
    pub body: (u64, u64),
    /// Where every field is quoted, `""` is the only way to write NULL.
    pub quotes_everything: bool,
    /// Whether each line has a delimiter after its last field.
    pub ends_in_delimiter: bool,
}

struct Row {
    start: usize,
    end: usize,
    fields: Vec<Span>,
    sound: bool,
}

impl Row {
    fn filled(&self, text: &str) -> usize {
        self.fields.iter().filter(|field| !text[field.range()].trim().is_empty()).count()
    }
}

impl Dialect {
    /// `head` is the start of the text, and `complete` tells whether it is all of it.
    pub fn detect(head: &[u8], complete: bool, usual_delimiter: u8, options: &TextOptions) -> Result<Self> {
        let newline = if head.contains(&b'\n') || !head.contains(&b'\r') { b'\n' } else { b'\r' };
        let whole = if complete { head.len() } else { memchr::memrchr(newline, head).map_or(0, |at| at + 1) };
        let text = str::from_utf8(&head[..whole])
            .map_err(|error| not_utf8(1 + count(newline, &head[..error.valid_up_to()])))?;
        let line_of = |offset: usize| 1 + count(newline, &head[..offset]);
        if text.lines().next().is_some_and(|first| first.contains('\0')) {
            return Err(not_utf8(1));
        }
        let mut lines = text.split_inclusive(char::from(newline));
        // Excel's way to name the delimiter.
        let named = lines.clone().next().and_then(|line| {
            Some((line.len(), line.trim_end_matches(['\r', '\n']).strip_prefix("sep=")?.parse().ok()?))
        });
        let start = match options.header_line {
            Some(line @ 1..) => lines.by_ref().take(line as usize - 1).map(str::len).sum(),
            _ => named.map_or(0, |(len, _)| len),
        };
        let quote = if options.no_quotes { NO_QUOTE } else { b'"' };
        let rows_with = |delimiter| {
            read_rows(
                text,
                start,
                Marks { delimiter, newline, quote, padded: is_padded(&text[start..], delimiter) },
                complete,
            )
        };
        let delimiter = match options.delimiter.or(named.map(|(_, delimiter)| delimiter)) {
            Some(given) if given.is_ascii() && !matches!(given, '"' | '\r' | '\n') => given as u8,
            Some(_) => {
                return Err(Error::Invalid(
                    "the delimiter must be one ASCII character, and no quote or line ending".into(),
                ));
            }
            None => likeliest_delimiter(text, usual_delimiter, rows_with),
        };
        let rows = rows_with(delimiter);
        let header = match options.header_line {
            Some(_) => rows.iter().position(|row| row.filled(text) > 0),
            None => find_header(text, &rows).map_err(|(row, cause)| Error::AtLine {
                line: line_of(rows[row].start),
                cause: format!("{cause}; give --header-line with the header's line, or --no-header"),
            })?,
        };
        let missing = if complete { "it has no header and no rows" } else { "it has no header in its first MiB" };
        let rows = &rows[header.ok_or_else(|| Error::Invalid(missing.into()))?..];
        let headless = options.header_line == Some(0);
        let mut names =
            names(text, &rows[0], headless).map_err(|cause| Error::AtLine { line: line_of(rows[0].start), cause })?;
        let body = if headless { rows[0].start } else { rows[0].end };
        let quotes_everything =
            rows.iter().filter(|row| row.filled(text) > 0).all(|row| row.fields.iter().all(|field| field.quoted));
        let ends_empty = |row: &Row| row.fields.len() != names.len() || row.fields.last().is_some_and(Span::is_empty);
        let ends_in_delimiter = names.len() > 1 && !headless && rows.iter().all(ends_empty);
        names.truncate(names.len() - usize::from(ends_in_delimiter));
        Ok(Self {
            marks: Marks { delimiter, newline, quote, padded: is_padded(&text[start..], delimiter) },
            ends_in_delimiter,
            names,
            body: (body as u64, line_of(body)),
            quotes_everything,
        })
    }
}

/// Whether a space follows every delimiter in the first lines, as in `a, b, c`.
fn is_padded(text: &str, delimiter: u8) -> bool {
    let mut after = text.lines().take(ROWS_SEEN).flat_map(|line| line.split(char::from(delimiter)).skip(1)).peekable();
    after.peek().is_some_and(|first| !first.is_empty()) && after.all(|rest| rest.starts_with(' ') || rest.is_empty())
}

/// Only dashes or words in brackets, and nothing under the first column.
pub fn gives_units<'a>(mut cells: impl Iterator<Item = &'a str>) -> bool {
    let is_unit =
        |cell: &str| cell.starts_with(['(', '[']) && cell.ends_with([')', ']']) && !cell.contains(char::is_numeric);
    cells.next() == Some("")
        && cells.filter(|cell| !cell.is_empty()).map(|cell| cell == "-" || is_unit(cell)).reduce(|a, b| a && b)
            == Some(true)
}

/// A word such as `Total`, and then only numbers.
pub fn gives_totals<'a>(mut cells: impl Iterator<Item = &'a str>) -> bool {
    let label = cells.next().unwrap_or_default().trim_end_matches(':').to_lowercase();
    ["total", "totals", "grand total", "sum"].contains(&label.as_str())
        && cells.all(|cell| !cell.contains(char::is_alphabetic))
}

fn read_rows(text: &str, mut start: usize, marks: Marks, complete: bool) -> Vec<Row> {
    let mut rows = Vec::new();
    while start < text.len() && rows.len() < ROWS_SEEN {
        let mut fields = Vec::new();
        let record = marks.record(text.as_bytes(), start, &mut fields);
        if record.ended || complete {
            rows.push(Row { start, end: record.bytes.end, fields, sound: record.fault.is_none() });
        }
        start = record.bytes.end;
    }
    rows
}

/// The commonest number of fields in a row, and how many rows have it.
fn usual_width(text: &str, rows: &[Row]) -> (usize, usize) {
    let mut counts: HashMap<usize, (usize, usize)> = HashMap::new();
    for (at, row) in rows.iter().enumerate().filter(|(_, row)| row.sound && row.filled(text) > 0) {
        counts.entry(row.fields.len()).or_insert((0, at)).0 += 1;
    }
    let best = counts.into_iter().max_by_key(|&(width, (count, first))| (count, width > 1, std::cmp::Reverse(first)));
    best.map_or((1, 0), |(width, (count, _))| (width, count))
}

/// The one under which the most rows agree on a width above one. Decimal commas can agree too, but the
/// header does not agree with them.
fn likeliest_delimiter(text: &str, usual: u8, rows_with: impl Fn(u8) -> Vec<Row>) -> u8 {
    let score = |delimiter: &u8| {
        let rows = rows_with(*delimiter);
        let (width, agreeing) = usual_width(text, &rows);
        (if width > 1 { (agreeing, width) } else { (0, 0) }, *delimiter == usual)
    };
    DELIMITERS.into_iter().max_by_key(score).unwrap_or(usual)
}

/// Skips empty rows and titles. The error is a row and what is wrong with it.
fn find_header(text: &str, rows: &[Row]) -> std::result::Result<Option<usize>, (usize, &'static str)> {
    let width = usual_width(text, rows).0;
    let filled = |at: &usize| rows.get(*at).is_some_and(|row| row.filled(text) > 0);
    // A row of several cells is a title only above an empty row. Otherwise it is a header that is too narrow.
    let is_title = |at: usize| {
        let (row, set_apart) = (&rows[at], (at..at + 4).any(|below| below < rows.len() && !filled(&below)));
        width > 1
            && ((set_apart && 2 * row.fields.len() <= width) || (row.filled(text) == 1 && !row.fields[0].is_empty()))
    };
    let Some(first) = (0..rows.len()).find(filled) else { return Ok(None) };
    let header = (first..rows.len()).filter(filled).find(|&at| !is_title(at)).unwrap_or(first);
    // `name`, then `Smith, Jo`: one column with stray commas looks just like a title above two.
    if header > first && width == 2 && filled(&(header - 1)) {
        return Err((first, "this could be the header, or a title above it"));
    }
    let cells: Vec<_> = rows[header].fields.iter().map(|field| field.text(text)).collect();
    let below = rows.get(header + 1).filter(|row| row.filled(text) == cells.len() && row.fields.len() == cells.len());
    let is_wordy = |row: &Row| !row.fields.iter().any(|field| looks_like_data(field.text(text).trim()));
    if cells[1..].iter().any(|cell| cell.trim().is_empty()) && below.is_some_and(is_wordy) {
        return Err((header, "this row has gaps, so the header could be the next one"));
    }
    let numbered = cells.iter().zip(0..).all(|(cell, at): (_, u32)| *cell == at.to_string());
    match !numbered && cells.iter().any(|cell| looks_like_data(cell.trim())) {
        true => Err((header, "this row looks like data, not like a header")),
        false => Ok(Some(header)),
    }
}

pub fn looks_like_data(cell: &str) -> bool {
    let is_year = |digits: &str| digits.parse().is_ok_and(|year: u32| (1900..2100).contains(&year));
    let digits = cell.bytes().filter(u8::is_ascii_digit).count();
    let is_period = digits <= 6
        && cell.len() <= 7
        && cell.get(..4).is_some_and(is_year)
        && !cell[4..].starts_with(|next: char| next.is_ascii_digit());
    let is_email = cell.split_once('@').is_some_and(|(local, domain)| !local.is_empty() && domain.contains('.'));
    let is_value = Spelling::all_for(cell).iter().any(|spelling| !matches!(spelling, Spelling::Truth(_)));
    let is_code = (digits >= 5 && !cell.contains(char::is_alphabetic)) || (digits >= 7 && !cell.contains([' ', '_']));
    is_email || (!is_period && (is_value || is_code))
}

fn names(text: &str, header: &Row, headless: bool) -> std::result::Result<Vec<String>, String> {
    if !header.sound {
        return Err("a quote is out of place".into());
    } else if header.fields.len() > MOST_COLUMNS {
        return Err("there are over 20,000 columns".into());
    }
    let name = |(field, number): (&Span, usize)| match field.text(text).trim() {
        name if name.is_empty() || headless => format!("c{number}"),
        name => name.to_owned(),
    };
    let names: Vec<String> = header.fields.iter().zip(1..).map(name).collect();
    let mut seen = HashSet::new();
    match names.iter().position(|name| !seen.insert(name)) {
        Some(at) => Err(format!("column {} has the name of an earlier one", at + 1)),
        None => Ok(names),
    }
}
