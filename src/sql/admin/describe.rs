//! DESCRIBE: a table's columns, and how the caller is shown each.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::FieldRef;
use cloakroom_policies as policies;

use super::show::{Row, mask_name};
use crate::Result;
use crate::caller::Caller;
use crate::catalog::{Storage, Table};
use crate::sql::source::shown_schema;
use crate::sql::view::{ColumnView, LeafView, TableView};
use crate::sql::{ELEMENT_KEY, SHOWN_AS_KEY};

/// An administrator, who grants columns, is also told of those that they cannot read.
pub fn columns(caller: &Arc<Caller>, name: &str) -> Result<Vec<Row<4>>> {
    let Some(table) = caller.state.tables.get(name).filter(|_| caller.access.is_administrator()) else {
        return readable(caller, &caller.table(name)?.0);
    };
    let own = if caller.table(name).is_ok() { readable(caller, table)? } else { Vec::new() };
    let all = match table.storage {
        Storage::View if !own.is_empty() => return Ok(own),
        Storage::View => table.layout.schema.fields().iter().map(of_view).collect(),
        _ => readable(&caller.acting_for(None)?, table)?,
    };
    let mut own: HashMap<_, _> = own.into_iter().map(|row| (row[0].clone(), row)).collect();
    let row = |[column, data_type, element, _]: Row<4>| {
        own.remove(&column).unwrap_or([column, data_type, element, Some("hidden".into())])
    };
    Ok(all.into_iter().map(row).collect())
}

fn readable(caller: &Arc<Caller>, table: &Table) -> Result<Vec<Row<4>>> {
    Ok(match table.storage {
        Storage::View => shown_schema(caller, &table.name)?.fields().iter().map(of_view).collect(),
        _ => TableView::new(caller, &table.name)?.columns.iter().map(of_table).collect::<Result<Vec<_>>>()?.concat(),
    })
}

fn of_view(field: &FieldRef) -> Row<4> {
    let [element, shown] = [ELEMENT_KEY, SHOWN_AS_KEY].map(|key| field.metadata().get(key).cloned());
    let shown = shown.or_else(|| (!field.data_type().is_nested()).then(|| "clear".into()));
    [Some(field.name().clone()), Some(field.data_type().to_string()), element, shown]
}

pub fn shown_as(leaf: &LeafView) -> String {
    leaf.revealed.as_ref().map_or("token".to_owned(), |revealed| {
        let rows = if revealed.rows == policies::Rows::All { "" } else { ", NULL on some rows" };
        revealed.mask.as_ref().map_or("clear".into(), |mask| format!("mask {}", mask_name(mask))) + rows
    })
}

/// A row for the column, and one for each protected leaf inside it.
fn of_table(column: &ColumnView) -> Result<Vec<Row<4>>> {
    let protection = |leaf: &LeafView| [Some(leaf.step.element.name().to_owned()), Some(shown_as(leaf))];
    let is_whole = |leaf: &&LeafView| leaf.step.leaf.path.len() == 1;
    let [element, shown] = column
        .leaves
        .iter()
        .find(is_whole)
        .map_or([None, column.leaves.is_empty().then(|| "clear".into())], protection);
    let mut rows = vec![[Some(column.stored.name().clone()), Some(column.shown_type()?.to_string()), element, shown]];
    rows.extend(column.leaves.iter().filter(|leaf| !is_whole(leaf)).map(|leaf| {
        let [element, shown] = protection(leaf);
        [Some(leaf.step.leaf.name()), None, element, shown]
    }));
    Ok(rows)
}
