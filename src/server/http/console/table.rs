//! The start of a result, as text. Numbers are text too, since JavaScript would round the large ones.

use arrow::array::Array;
use arrow::datatypes::{FieldRef, Schema};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use cloakroom_tokens::leaves;
use futures::TryStreamExt;
use serde::Serialize;

use crate::sql::{ELEMENT_KEY, SHOWN_AS_KEY};
use crate::{Outcome, Result, Rows};

const MOST_ROWS: usize = 10_000;
const MOST_BYTES: usize = 16 << 20;
/// Of JSON and of the browser's memory, for a cell with no text.
const CELL_BYTES: usize = 8;

#[derive(Default, Serialize)]
pub struct Table {
    columns: Vec<Column>,
    rows: Vec<Vec<Option<String>>>,
    /// Whether the result goes on.
    is_cut: bool,
    message: Option<String>,
}

#[derive(Serialize)]
struct Column {
    name: String,
    r#type: String,
    element: Option<String>,
    shown_as: String,
}

pub async fn start_of(outcome: Outcome) -> Result<Table> {
    let Rows { schema, mut batches } = match outcome {
        Outcome::Rows(rows) => rows,
        Outcome::Done(done) => return Ok(Table { message: Some(done.message), ..Table::default() }),
    };
    let (mut table, mut bytes) =
        (Table { columns: schema.fields().iter().map(column).collect(), ..Table::default() }, 0);
    let options = FormatOptions::new().with_null("NULL").with_display_error(false);
    while let Some(batch) = batches.try_next().await? {
        let prepare = |values| Ok((ArrayFormatter::try_new(values, &options)?, Array::logical_nulls(values)));
        let columns = batch.columns().iter().map(|values| prepare(&**values)).collect::<Result<Vec<_>>>()?;
        for row in 0..batch.num_rows() {
            if table.rows.len() == MOST_ROWS || bytes > MOST_BYTES {
                return Ok(Table { is_cut: true, ..table });
            }
            let cells = columns.iter().map(|(text, nulls)| {
                Ok(nulls
                    .as_ref()
                    .is_none_or(|nulls| nulls.is_valid(row))
                    .then(|| text.value(row).try_to_string())
                    .transpose()?)
            });
            let cells = cells.collect::<Result<Vec<_>>>()?;
            bytes += cells.iter().map(|cell| CELL_BYTES + cell.as_ref().map_or(0, String::len)).sum::<usize>();
            table.rows.push(cells);
        }
    }
    Ok(table)
}

/// A nested column is marked by the part that is furthest from its value, so that no token passes for one.
fn column(field: &FieldRef) -> Column {
    let leaves = leaves(&Schema::new([field.clone()]));
    let marks =
        leaves.iter().map(|leaf| [SHOWN_AS_KEY, ELEMENT_KEY].map(|key| leaf.field.metadata().get(key).cloned()));
    let rank = |[shown_as, _]: &[Option<String>; 2]| {
        ["clear", "mask", "token"].iter().position(|&form| Some(form) == shown_as.as_deref())
    };
    let [shown_as, element] = marks.max_by_key(rank).unwrap_or_default();
    Column {
        name: field.name().clone(),
        r#type: field.data_type().to_string(),
        element,
        shown_as: shown_as.unwrap_or_else(|| "clear".into()),
    }
}
