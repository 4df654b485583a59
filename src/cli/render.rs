//! Prints query results.

use std::collections::HashSet;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::writer::StreamWriter;
use arrow::json::writer::{JsonArray, WriterBuilder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use arrow::util::pretty::pretty_format_batches;
use cloakroom_formats::{CsvWriter, conform};
use futures::TryStreamExt;

use super::arguments::Rendering;
use crate::{Result, Rows};

/// A longer result is printed as several tables, so that it need not fit in memory.
const TABLE_ROWS: usize = 10_000;

/// After an error nothing more is written, so a JSON array stays unclosed and a stream has no end mark.
pub async fn rows(Rows { schema, mut batches }: Rows, rendering: Rendering) -> Result<()> {
    // A query that fails at once prints nothing, not even a header.
    let mut next = batches.try_next().await?;
    let mut advance = async |next: &mut Option<RecordBatch>| {
        Ok::<_, crate::Error>(if next.is_some() { std::mem::replace(next, batches.try_next().await?) } else { None })
    };
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout());
    match rendering {
        Rendering::Table => {
            let (mut page, mut printed) = (Vec::new(), false);
            while let Some(batch) = advance(&mut next).await? {
                page.push(as_text(&batch)?);
                if page.iter().map(RecordBatch::num_rows).sum::<usize>() >= TABLE_ROWS {
                    writeln!(out, "{}", pretty_format_batches(&std::mem::take(&mut page))?)?;
                    printed = true;
                }
            }
            if !page.is_empty() || !printed {
                page.push(as_text(&RecordBatch::new_empty(schema))?);
                writeln!(out, "{}", pretty_format_batches(&page)?)?;
            }
        }
        Rendering::Csv => {
            let (writer, mut text) = (CsvWriter { delimiter: b',', for_people: true }, Vec::new());
            writer.header(&schema, &mut text);
            while let Some(batch) = advance(&mut next).await? {
                writer.rows(&batch, &mut text)?;
                out.write_all(&text)?;
                text.clear();
            }
            out.write_all(&text)?;
        }
        Rendering::Json => {
            let (mut writer, schema) = (
                WriterBuilder::new().with_explicit_nulls(true).build::<_, JsonArray>(&mut out),
                with_distinct_names(&schema),
            );
            while let Some(batch) = advance(&mut next).await? {
                writer.write(&conform(&batch, &schema)?)?;
            }
            writer.finish()?;
            writeln!(out)?;
        }
        Rendering::Arrow => {
            let mut writer = StreamWriter::try_new(&mut out, &schema)?;
            while let Some(batch) = advance(&mut next).await? {
                writer.write(&batch)?;
            }
            writer.finish()?;
        }
    }
    Ok(out.flush()?)
}

/// Text with its control characters spelled out, so that data cannot drive the terminal.
pub fn printable(text: &str, keep_newlines: bool) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() && !(keep_newlines && letter == '\n') {
            shown.extend(letter.escape_default())
        } else {
            shown.push(letter)
        }
    }
    shown
}

fn as_text(batch: &RecordBatch) -> Result<RecordBatch> {
    let options = FormatOptions::new().with_null("NULL").with_display_error(false);
    let column = |(field, values): (&Arc<arrow::datatypes::Field>, &ArrayRef)| {
        let formatter = ArrayFormatter::try_new(values, &options)?;
        let cells = (0..values.len()).map(|row| Ok(Some(printable(&formatter.value(row).try_to_string()?, true))));
        Ok((printable(field.name(), false), Arc::new(cells.collect::<Result<StringArray>>()?) as ArrayRef))
    };
    Ok(RecordBatch::try_from_iter(
        batch.schema_ref().fields().iter().zip(batch.columns()).map(column).collect::<Result<Vec<_>>>()?,
    )?)
}

/// Readers of JSON keep only one of two keys that are alike.
fn with_distinct_names(schema: &Schema) -> SchemaRef {
    let mut taken = HashSet::new();
    let fields = schema.fields().iter().map(|field| {
        let mut candidates =
            std::iter::once(field.name().clone()).chain((1..).map(|number| format!("{}:{number}", field.name())));
        field.as_ref().clone().with_name(candidates.find(|name| taken.insert(name.clone())).unwrap_or_default())
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}
