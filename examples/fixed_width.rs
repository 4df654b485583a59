//! Adds an input format from outside the crate: text whose columns have fixed widths.
//!
//! The first line names the columns, and where each name starts, its column starts. This program is the whole
//! `cloakroom` command with that format added:
//!
//! ```sh
//! cargo run --example fixed_width -- protect people.fwf --table people
//! ```

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use cloakroom::formats::{
    Batches, Error, Formats, InputFile, InputFormat, ReadOptions, Result, Selection, Source, Split,
};

fn main() -> std::process::ExitCode {
    let mut formats = Formats::default();
    formats.add_input(Arc::new(FixedWidth));
    cloakroom::cli::main_with(formats)
}

struct FixedWidth;

impl InputFormat for FixedWidth {
    fn extensions(&self) -> &'static [&'static str] {
        &["fwf"]
    }

    fn open(&self, source: Arc<dyn Source>, options: &ReadOptions) -> Result<Arc<dyn InputFile>> {
        let start = source.read_some(0, 1 << 16)?;
        let header = start.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
        let width = header.len() as u64;
        if !header.ends_with(b"\n") || !source.size().is_multiple_of(width) {
            return Err(Error::Invalid("its lines are not all as long as the first".into()));
        }
        let starts_name = |&at: &usize| at == 0 || (header[at - 1] == b' ' && !header[at].is_ascii_whitespace());
        let edges: Vec<usize> = (0..header.len()).filter(starts_name).chain([header.len()]).collect();
        let columns: Vec<Range<usize>> = edges.windows(2).map(|pair| pair[0]..pair[1]).collect();
        let field = |column: &Range<usize>| {
            Field::new(String::from_utf8_lossy(&header[column.clone()]).trim(), DataType::Utf8, true)
        };
        let schema = Arc::new(Schema::new(columns.iter().map(field).collect::<Vec<_>>()));

        // Every line is equally long, so the file can be split without reading it.
        let step = options.split_bytes.next_multiple_of(width);
        let split = |(index, start): (usize, u64)| {
            let end = source.size().min(start + step);
            Split { index, bytes: start..end, rows: Some((end - start) / width) }
        };
        let splits = (width..source.size()).step_by(step as usize).enumerate().map(split).collect();
        Ok(Arc::new(FixedWidthFile { source, schema, columns, width: header.len(), splits }))
    }
}

struct FixedWidthFile {
    source: Arc<dyn Source>,
    schema: SchemaRef,
    columns: Vec<Range<usize>>,
    width: usize,
    splits: Vec<Split>,
}

impl InputFile for FixedWidthFile {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn splits(&self) -> &[Split] {
        &self.splits
    }

    fn read(&self, split: &Split, selection: &Selection) -> Result<Batches> {
        let bytes = self.source.read(split.bytes.clone())?;
        let column = |&column: &usize| {
            let cells = bytes.chunks(self.width).zip(split.bytes.start / self.width as u64 + 1..).map(|(row, line)| {
                let cell = str::from_utf8(&row[self.columns[column].clone()]).ok().filter(|_| row.ends_with(b"\n"));
                let cell =
                    cell.ok_or_else(|| Error::AtLine { line, cause: "it does not fit the header's widths".into() })?;
                Ok(Some(cell.trim()).filter(|cell| !cell.is_empty()))
            });
            Ok((self.schema.field(column).name(), Arc::new(cells.collect::<Result<StringArray>>()?) as ArrayRef))
        };
        let batch = RecordBatch::try_from_iter(selection.columns.iter().map(column).collect::<Result<Vec<_>>>()?)?;
        Ok(Box::new(std::iter::once(Ok(batch))))
    }
}

#[test]
fn the_format_passes_the_conformance_suite() {
    use cloakroom::formats::{MemoryFile, conformance};
    let rows = || (0..200).map(|row| (format!("{row:05}"), (row % 3 > 0).then(|| format!("Person {row}"))));
    let lines = rows().map(|(id, name)| format!("{id:6}{:12}\n", name.unwrap_or_default()));
    let text: String = std::iter::once(format!("{:6}{:12}\n", "id", "name")).chain(lines).collect();
    let source: Arc<dyn Source> = Arc::new(MemoryFile { name: "people.fwf".into(), bytes: text.into() });
    let ids: ArrayRef = Arc::new(StringArray::from_iter_values(rows().map(|(id, _)| id)));
    let names: ArrayRef = Arc::new(rows().map(|(_, name)| name).collect::<StringArray>());
    let expected = RecordBatch::try_from_iter([("id", ids), ("name", names)]).unwrap();
    conformance::check_input(&FixedWidth, &source, &ReadOptions::default(), &expected).unwrap();
}
