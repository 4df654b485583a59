//! Prints query results.

use std::io::{self, BufWriter, Write};

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream};

use super::arguments::Rendering;
use super::grid;
use crate::wire::{Encoder, Encoding};
use crate::{Result, Rows};

/// A longer result is printed as several tables, so that it need not fit in memory.
const TABLE_ROWS: usize = 10_000;

/// After an error nothing more is written, so a JSON array stays unclosed and a stream has no end mark.
pub async fn rows(Rows { schema, mut batches }: Rows, rendering: Rendering) -> Result<()> {
    // A query that fails at once prints nothing, not even a header.
    let batches = match batches.try_next().await? {
        Some(first) => stream::iter([Ok(first)]).chain(batches).boxed(),
        None => stream::empty().boxed(),
    };
    print(Rows { schema, batches }, rendering, false).await
}

/// For a result that has no end.
pub async fn rows_as_they_come(rows: Rows, rendering: Rendering) -> Result<()> {
    print(rows, rendering, true).await
}

async fn print(Rows { schema, mut batches }: Rows, rendering: Rendering, is_live: bool) -> Result<()> {
    let mut out = BufWriter::with_capacity(if is_live { 0 } else { 1 << 16 }, io::stdout());
    let (encoding, before, after) = match rendering {
        Rendering::Csv => (Encoding::Csv, "", ""),
        Rendering::Json if is_live => (Encoding::JsonLines, "", ""),
        Rendering::Json => (Encoding::Json, "[", "]\n"),
        Rendering::Arrow => (Encoding::Arrow, "", ""),
        Rendering::Table => {
            let (mut page, mut printed) = (Vec::new(), false);
            while let Some(batch) = batches.try_next().await? {
                page.push(batch);
                if page.iter().map(RecordBatch::num_rows).sum::<usize>() >= if is_live { 1 } else { TABLE_ROWS } {
                    grid::write(&schema, &std::mem::take(&mut page), &mut out)?;
                    printed = true;
                }
            }
            if !page.is_empty() || !printed {
                grid::write(&schema, &page, &mut out)?;
            }
            return Ok(out.flush()?);
        }
    };
    let (mut encoder, start) = Encoder::start(encoding, &schema)?;
    out.write_all(&[before.as_bytes(), &start].concat())?;
    while let Some(batch) = batches.try_next().await? {
        out.write_all(&encoder.rows(&batch)?)?;
        out.flush()?;
    }
    out.write_all(&[&encoder.end()?, after.as_bytes()].concat())?;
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
