//! `pg_catalog` and `information_schema`, as far as clients need them to list tables and columns.
//!
//! A query on these reads nothing else. It is in PostgreSQL's dialect, which `rewrite` turns into the engine's.

mod rewrite;
mod settings;
mod tables;
mod types;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use datafusion::catalog::TableProvider;
use datafusion::logical_expr::ScalarUDF;
use datafusion::sql::sqlparser::ast;
pub use rewrite::column_name;
pub use settings::{REPORTED_SETTINGS, setting};
pub use tables::visible_tables;
pub use types::postgres_type;

use super::functions::{self, Function, Role};
use super::text::statement::{self, Query};
use crate::Result;
use crate::caller::Caller;

/// What clients are told, and so which queries they send.
pub const POSTGRES_VERSION: &str = "15.0";

pub fn is_relation(name: &str) -> bool {
    ["pg_catalog", "information_schema"].contains(&name) || tables::exists(name) || tables::is_always_empty(name)
}

pub(super) fn is_on_catalog(query: &Query, caller: &Caller) -> bool {
    let words = || statement::words(&query.tokens);
    let is_bare = |name: &String| name.starts_with("pg_") && is_relation(name) && caller.table(name).is_err();
    let asks_about_server = |word: String| rewrite::constant(&word).is_some() || word == "current_setting";
    words().any(|word| word == "pg_catalog" || word == "information_schema")
        || query.relations.iter().any(is_bare)
        || (query.relations.is_empty() && words().any(asks_about_server))
}

/// Rewrites the query, and makes the tables that it then names.
pub(super) fn adapt(query: &mut ast::Query, caller: &Arc<Caller>) -> Result<Vec<(String, Arc<dyn TableProvider>)>> {
    let catalog = tables::Catalog::new(caller);
    rewrite::to_engine_dialect(query, &catalog)?;
    super::query::relations(query)
        .into_iter()
        .filter_map(|name| Some(catalog.table(&name)?.map(|table| (name, table))))
        .collect()
}

pub(super) fn functions(caller: &Arc<Caller>) -> Vec<Arc<ScalarUDF>> {
    let format_type = |arguments: &[ArrayRef], _| {
        let [ids, modifiers] = [0, 1].map(|at| cast(&arguments[at], &DataType::Int64));
        let (ids, modifiers) = (ids?, modifiers?);
        let pairs = ids.as_primitive::<Int64Type>().iter().zip(modifiers.as_primitive::<Int64Type>());
        Ok(Arc::new(pairs.map(|(id, modifier)| types::spell(id?, modifier.unwrap_or(-1))).collect::<StringArray>())
            as ArrayRef)
    };
    let to_regtype = |arguments: &[ArrayRef], _| {
        let names = cast(&arguments[0], &DataType::Utf8)?;
        Ok(Arc::new(names.as_string::<i32>().iter().map(|name| types::id_of(name?)).collect::<Int64Array>())
            as ArrayRef)
    };
    let current_setting = |arguments: &[ArrayRef], _| {
        let names = cast(&arguments[0], &DataType::Utf8)?;
        Ok(Arc::new(names.as_string::<i32>().iter().map(|name| Some(setting(name?)?.1)).collect::<StringArray>())
            as ArrayRef)
    };
    let mut functions = functions::identity(caller);
    functions.push(Function::pure("current_setting", Role::Ordinary, 1, DataType::Utf8, current_setting));
    functions.push(Function::pure("format_type", Role::Ordinary, 2, DataType::Utf8, format_type));
    functions.push(Function::pure("to_regtype", Role::Ordinary, 1, DataType::Int64, to_regtype));
    functions
}
