//! Rows as a grid of text. Arrow's own printer takes ten times as long as the query on a large result.

use std::io::Write;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use unicode_width::UnicodeWidthStr;

use super::render::printable;
use crate::Result;

/// Its cells' text, end to end. The first cell is the column's name.
#[derive(Default)]
struct Column {
    text: String,
    ends: Vec<usize>,
    width: usize,
}

pub fn write(schema: &Schema, batches: &[RecordBatch], out: &mut impl Write) -> Result<()> {
    let column = |at: usize| {
        let (mut column, mut cell) = (Column::default(), String::new());
        column.push(&printable(schema.field(at).name(), false));
        let options = FormatOptions::new().with_null("NULL").with_display_error(false);
        for values in batches.iter().map(|batch| batch.column(at)) {
            let formatter = ArrayFormatter::try_new(values, &options)?;
            for row in 0..values.len() {
                cell.clear();
                formatter.value(row).write(&mut cell)?;
                column.push(&cell);
            }
        }
        Ok(column)
    };
    let columns = (0..schema.fields().len()).map(column).collect::<Result<Vec<_>>>()?;
    let rule = columns.iter().fold(String::from("+"), |rule, column| rule + &"-".repeat(column.width + 2) + "+") + "\n";
    let mut text = rule.clone();
    for row in 0..columns.first().map_or(0, |column| column.ends.len()) {
        write_row(&columns, row, &mut text);
        text += if row == 0 { &rule } else { "" };
    }
    Ok(out.write_all((text + &rule).as_bytes())?)
}

/// A cell with line breaks makes its row higher.
fn write_row(columns: &[Column], row: usize, text: &mut String) {
    let mut rests: Vec<Option<&str>> = columns.iter().map(|column| Some(column.cell(row))).collect();
    while rests.iter().any(Option::is_some) {
        for (column, rest) in columns.iter().zip(&mut rests) {
            let cell = rest.take().unwrap_or_default();
            let end = cell.bytes().position(|byte| byte == b'\n').unwrap_or(cell.len());
            *rest = cell.get(end + 1..);
            text.extend(["| ", &cell[..end]]);
            text.extend(std::iter::repeat_n(' ', column.width + 1 - width(&cell[..end])));
        }
        text.push_str("|\n");
    }
}

fn width(line: &str) -> usize {
    if line.is_ascii() { line.len() } else { line.width() }
}

impl Column {
    fn push(&mut self, cell: &str) {
        if cell.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
            self.width = self.width.max(cell.len());
            self.text.push_str(cell);
        } else {
            let shown = printable(cell, true);
            self.width = shown.split('\n').map(width).fold(self.width, usize::max);
            self.text.push_str(&shown);
        }
        self.ends.push(self.text.len());
    }

    fn cell(&self, row: usize) -> &str {
        &self.text[row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]]
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Int32Array, StringArray};
    use arrow::util::pretty::pretty_format_batches;

    use super::*;

    #[test]
    fn it_prints_what_arrow_does() {
        let texts = StringArray::from(vec!["Zoë", "测试", "", "two\nlines\n", "e\u{301} 🙂"]);
        let columns = [("名", Arc::new(texts) as ArrayRef), ("number", Arc::new(Int32Array::from_iter_values(8..13)))];
        let all = RecordBatch::try_from_iter(columns).unwrap();
        for batches in [vec![all.slice(0, 0)], vec![all.slice(0, 2), all.slice(2, 3)]] {
            let mut ours = Vec::new();
            write(&all.schema(), &batches, &mut ours).unwrap();
            assert_eq!(String::from_utf8(ours).unwrap(), format!("{}\n", pretty_format_batches(&batches).unwrap()));
        }
    }
}
