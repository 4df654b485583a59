//! SQL: administration, and queries behind the policy.
//!
//! A query's path: `spelling` settles the case of names, `engine` plans it over the `view` of each table that
//! the caller may see, `guard` checks how it uses tokens, and the `barrier` reads only the rows and columns
//! that the policy lets through.

mod admin;
mod barrier;
mod caller;
mod engine;
mod errors;
mod functions;
mod guard;
mod pruning;
mod query;
mod row_filter;
mod spelling;
mod statement;
mod unsound;
mod view;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
pub use caller::Caller;
use cloakroom_formats::Formats;
use futures::stream::BoxStream;
use statement::Kind;
pub use statement::Statement;

use crate::Result;
use crate::catalog::{Catalog, Home};

pub enum Outcome {
    Rows(Rows),
    /// What a statement with no rows did.
    Done(String),
}

/// The result is whole only if the stream ends without an error.
pub struct Rows {
    pub schema: SchemaRef,
    pub batches: BoxStream<'static, Result<RecordBatch>>,
}

/// Where tables' files are, and how to read them.
#[derive(Clone)]
pub struct Storage {
    pub home: Arc<Home>,
    pub formats: Arc<Formats>,
}

/// Runs a statement as `user`, or as the operator.
pub async fn execute(
    statement: &Statement,
    user: Option<&str>,
    catalog: &Catalog,
    storage: Storage,
) -> Result<Outcome> {
    let caller = async || Caller::new(catalog.state().await?, user).map(Arc::new);
    match &statement.kind {
        Kind::Query(query) => query::run(query, caller().await?, storage).await.map(Outcome::Rows),
        Kind::Show(show) => admin::show(show, &*caller().await?).map(Outcome::Rows),
        Kind::Change(change) => admin::change(change, user, catalog, &storage).await.map(Outcome::Done),
    }
}
