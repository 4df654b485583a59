use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};

use super::cells::{self, Guess, Syntax};
use super::content::{self, Content, Text};
use super::dialect::{Dialect, gives_totals, gives_units};
use super::records::{Fault, Marks, Record, Span};
use crate::input::batch_of;
use crate::*;

/// Cells in a batch. Few enough that their text is still in the cache when each column is built.
const BATCH_CELLS: usize = 1 << 16;

/// The header must be within this much of the start.
const HEAD_BYTES: u64 = 1 << 20;

pub struct Csv {
    /// The delimiter to write, and to prefer when reading.
    pub(super) delimiter: u8,
    pub(super) extensions: &'static [&'static str],
}

impl Csv {
    pub const COMMAS: Self = Self { delimiter: b',', extensions: &["csv", "txt"] };
    pub const TABS: Self = Self { delimiter: b'\t', extensions: &["tsv", "tab"] };

    fn layout(&self, source: &Arc<dyn Source>, file_number: usize, options: &ReadOptions) -> Result<Layout> {
        let (source, start) = content::decode(source, options)?;
        let dialect = match &options.written_from {
            Some(schema) => {
                let marks = Marks { delimiter: self.delimiter, newline: b'\n', quote: b'"', padded: false };
                let mut header = Vec::new();
                CsvWriter { delimiter: self.delimiter, for_people: false }.header(schema, &mut header);
                let names = schema.fields().iter().map(|field| field.name().clone()).collect();
                let body = (header.len() as u64 - start, 1 + content::count(b'\n', &header));
                Dialect { marks, names, body, quotes_everything: false, ends_in_delimiter: false }
            }
            None => {
                let head = source.read_some(start, HEAD_BYTES)?;
                Dialect::detect(&head, start + head.len() as u64 == source.size(), self.delimiter, &options.text)?
            }
        };
        let (marks, body) = (dialect.marks, (start + dialect.body.0, dialect.body.1));
        let content =
            Content::cut(source, body, marks.newline, |bytes| marks.whole_records(bytes), file_number, options)?;
        let ours = options.written_from.is_some();
        Ok(Layout {
            content: Arc::new(content),
            dialect,
            nulls: if ours { Vec::new() } else { options.text.nulls.clone() },
            ours,
            expects_remarks: !ours && options.text.header_line.is_none(),
        })
    }
}

impl InputFormat for Csv {
    fn extensions(&self) -> &'static [&'static str] {
        self.extensions
    }

    fn open(&self, source: Arc<dyn Source>, options: &ReadOptions) -> Result<Arc<dyn InputFile>> {
        Ok(self.open_all(&[source], options)?.swap_remove(0))
    }

    fn open_all(&self, sources: &[Arc<dyn Source>], options: &ReadOptions) -> Result<Vec<Arc<dyn InputFile>>> {
        let layout = |(number, source): (usize, &Arc<dyn Source>)| {
            self.layout(source, number, options).map(Arc::new).map_err(|error| error.in_file(source.name()))
        };
        let layouts: Vec<Arc<Layout>> = sources.iter().enumerate().map(layout).collect::<Result<_>>()?;
        if let Some(schema) = &options.written_from {
            let (schema, guessed) = (self.stored_schema(schema)?, vec![false; schema.fields().len()]);
            let file =
                |layout| Arc::new(CsvFile { layout, schema: Arc::clone(&schema), guessed: guessed.clone() }) as _;
            return Ok(layouts.into_iter().map(file).collect());
        }
        let decimal_commas = layouts.iter().any(|layout| layout.dialect.marks.delimiter == b';');
        let mut guesses = guess(&layouts, options.thorough, &options.text)?;
        if !options.thorough && guesses.values().any(|guess| guess.is_unsettled(decimal_commas)) {
            guesses = guess(&layouts, true, &options.text)?;
        }
        let file = |layout: Arc<Layout>| {
            let field = |name: &String| match options.text.known_field(name) {
                Some(known) => Ok((known, false)),
                None => Ok((guesses.get(name).cloned().unwrap_or_default().field(name, decimal_commas)?, true)),
            };
            let fields = layout.dialect.names.iter().map(field).collect::<Result<(Vec<Field>, Vec<bool>)>>();
            let (fields, guessed) = fields.map_err(|error| error.in_file(layout.content.source.name()))?;
            Ok(Arc::new(CsvFile { layout, schema: Arc::new(Schema::new(fields)), guessed }) as _)
        };
        layouts.into_iter().map(file).collect()
    }
}

/// A guess for each column whose type is not known, by name.
fn guess(layouts: &[Arc<Layout>], thorough: bool, options: &TextOptions) -> Result<HashMap<String, Guess>> {
    let mut guesses: HashMap<String, Guess> =
        layouts.iter().flat_map(|layout| &layout.dialect.names).map(|name| (name.clone(), Guess::default())).collect();
    guesses.retain(|name, _| options.known_field(name).is_none());
    if guesses.is_empty() {
        return Ok(guesses);
    }
    let look = |file: usize, text: &Text, most_rows: usize| {
        let layout = &layouts[file];
        let (mut rows, mut seen, mut count) = (Rows::default(), vec![Guess::default(); layout.dialect.names.len()], 0);
        while count < most_rows && layout.next_rows(text, &mut rows, most_rows)? {
            count += rows.starts.len();
            for (column, guess) in seen.iter_mut().enumerate() {
                layout
                    .cells(text, &rows, column)
                    .flatten()
                    .filter(|cell| !cell.is_empty())
                    .for_each(|cell| guess.observe(cell, Syntax::Open));
            }
        }
        Ok(seen)
    };
    let contents: Vec<_> = layouts.iter().map(|layout| &layout.content).collect();
    content::survey(&contents, thorough, look, |file, seen| {
        for (name, seen) in layouts[file].dialect.names.iter().zip(seen) {
            guesses.get_mut(name).into_iter().for_each(|guess| guess.merge(seen.clone()));
        }
    })?;
    Ok(guesses)
}

struct Layout {
    content: Arc<Content>,
    dialect: Dialect,
    nulls: Vec<String>,
    /// Whether we wrote the file, so that a row of NULLs is a row.
    ours: bool,
    /// Whether rows of units or totals are refused. Naming the header's line says that someone has looked.
    expects_remarks: bool,
}

/// One batch of a split.
#[derive(Default)]
struct Rows {
    next: usize,
    starts: Vec<usize>,
    spans: Vec<Span>,
    /// The fields that had doubled quotes, without them. Their spans point here.
    unquoted: String,
}

impl Layout {
    /// Moves `rows` on to the next batch. False at the end.
    fn next_rows(&self, text: &Text, rows: &mut Rows, most: usize) -> Result<bool> {
        let (bytes, width) = (text.text.as_bytes(), self.dialect.names.len());
        rows.starts.clear();
        rows.spans.clear();
        rows.unquoted.clear();
        while rows.next < bytes.len() && rows.starts.len() < most.min(BATCH_ROWS).min((BATCH_CELLS / width).max(256)) {
            let first = rows.spans.len();
            let record = self.dialect.marks.record(bytes, rows.next, &mut rows.spans);
            rows.next = record.bytes.end;
            if self.dialect.ends_in_delimiter && rows.spans.len() == first + width + 1 {
                rows.spans.pop_if(|last| last.is_empty());
            }
            if record.fault == Some(Fault::UnclosedQuote) {
                let line = text.line_at(record.bytes.start);
                return Err(Error::AtLine { line, cause: "a quote is never closed".into() });
            }
            let fields = &rows.spans[first..];
            let blank = |field: &Span| {
                (!field.quoted || self.dialect.quotes_everything) && bytes[field.range()].trim_ascii().is_empty()
            };
            // With one column, an empty line is how NULL is written.
            if !self.ours && width > 1 && fields.iter().all(blank) {
                rows.spans.truncate(first);
            } else if let Some(cause) = self.objection(text, &record, fields) {
                rows.spans.truncate(first);
                text.reject(record.bytes, cause)?;
            } else {
                rows.starts.push(record.bytes.start);
            }
        }
        for span in rows.spans.iter_mut().filter(|span| span.doubled_quotes) {
            let start = rows.unquoted.len() as u32;
            rows.unquoted.push_str(&span.text(&text.text));
            (span.start, span.end) = (start, rows.unquoted.len() as u32);
        }
        Ok(!rows.starts.is_empty())
    }

    /// Why a record is no row of the table, if it is not.
    #[inline]
    fn objection(&self, text: &Text, record: &Record, fields: &[Span]) -> Option<String> {
        const NO_QUOTES: &str = "(--no-quotes reads quotes as text)";
        const AS_DATA: &str = "(with --header-line, it is read as data)";
        let (bytes, width) = (text.text.as_bytes(), self.dialect.names.len());
        let cells = || fields.iter().map(|field| text.text[field.range()].trim());
        let is_last = || text.ends_file && bytes[record.bytes.end..].trim_ascii_start().is_empty();
        if record.fault.is_some() {
            Some(format!("a quoted field goes on after its closing quote {NO_QUOTES}"))
        } else if fields.len() != width {
            Some(format!("the row has {} fields, and the header has {width}", fields.len()))
        } else if !self.ours && record.has_quotes && self.swallows_rows(&bytes[record.bytes.clone()]) {
            Some(format!("a quoted field runs over lines that each look like a whole row {NO_QUOTES}"))
        } else if self.expects_remarks && text.starts_file && record.bytes.start == 0 && gives_units(cells()) {
            Some(format!("the row under the header looks like units {AS_DATA}"))
        } else if self.expects_remarks && is_last() && gives_totals(cells()) {
            Some(format!("the last row looks like totals, which sums would count twice {AS_DATA}"))
        } else {
            None
        }
    }

    /// Two stray quotes join the rows between them into one, with their values in some other column.
    fn swallows_rows(&self, record: &[u8]) -> bool {
        let (Marks { delimiter, newline, .. }, width) = (self.dialect.marks, self.dialect.names.len() as u64);
        let record = record.strip_suffix(&[newline]).unwrap_or(record);
        width > 1
            && memchr::memchr(newline, record).is_some()
            && record.split(|&byte| byte == newline).all(|line| content::count(delimiter, line) + 1 == width)
    }

    fn cells<'a>(
        &'a self,
        text: &'a Text,
        rows: &'a Rows,
        column: usize,
    ) -> impl ExactSizeIterator<Item = Option<&'a str>> + Clone {
        let (text, unquoted, nulls, quotes_count) =
            (text.text.as_str(), rows.unquoted.as_str(), &self.nulls[..], !self.dialect.quotes_everything);
        rows.spans.chunks_exact(self.dialect.names.len()).map(
            #[inline(always)]
            move |row| {
                let span = row[column];
                let cell = &(if span.doubled_quotes { unquoted } else { text })[span.range()];
                let is_null = cell.is_empty() || (!nulls.is_empty() && nulls.iter().any(|null| null == cell));
                (!is_null || (span.quoted && quotes_count)).then_some(cell)
            },
        )
    }
}

struct CsvFile {
    layout: Arc<Layout>,
    schema: SchemaRef,
    guessed: Vec<bool>,
}

impl InputFile for CsvFile {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn splits(&self) -> &[Split] {
        &self.layout.content.splits
    }

    fn guessed_header(&self) -> bool {
        !self.layout.ours
    }

    fn read(&self, split: &Split, selection: &Selection) -> Result<Batches> {
        let (layout, text) = (Arc::clone(&self.layout), self.layout.content.load(split)?);
        let schema = cells::as_wanted(&self.schema, selection);
        let columns: Vec<(usize, bool)> =
            selection.columns.iter().map(|&column| (column, self.guessed[column])).collect();
        let mut rows = Rows::default();
        let mut next = move || -> Result<Option<RecordBatch>> {
            if !layout.next_rows(&text, &mut rows, usize::MAX)? {
                return Ok(None);
            }
            let build = |(&(column, guessed), field): (&(usize, bool), &Arc<Field>)| {
                let built = cells::build(field, guessed, layout.cells(&text, &rows, column));
                built.map_err(|row| cells::misfit(field, guessed, text.line_at(rows.starts[row])))
            };
            let arrays = columns.iter().zip(schema.fields()).map(build).collect::<Result<_>>()?;
            batch_of(Arc::clone(&schema), arrays, rows.starts.len()).map(Some)
        };
        Ok(Box::new(std::iter::from_fn(move || next().transpose())))
    }
}
