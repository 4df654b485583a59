//! SQL: administration, and queries behind the policy.
//!
//! A query's path: `spelling` settles the case of names, `engine` plans it over the `view` of each table that
//! the caller may see, `guard` checks how it uses tokens, `late_reveal` leaves them tokens for as long as it can,
//! and the `barrier` reads only the rows and columns that the policy lets through.

mod admin;
mod bounds;
mod converter;
mod engine;
mod export;
mod functions;
mod guard;
mod late_reveal;
mod lineage;
mod materialized;
mod mend;
mod parts;
mod presentation;
mod query;
mod scan;
mod source;
mod system;
mod text;
mod view;
mod write;

use std::sync::Arc;

pub use admin::{choose_queue, damaged_grants};
use arrow::datatypes::SchemaRef;
pub use converter::{Converter, Direction};
pub use engine::{CATALOG, SCHEMA};
pub use export::pseudonymized;
pub use parts::{Part, divide};
pub use presentation::{ELEMENT_KEY, KEY_VERSION_KEY, SHOWN_AS_KEY, token_as_text};
pub use query::QueryOptions;
pub use system::{REPORTED_SETTINGS, postgres_type, setting, visible_tables};
pub use text::parameter_types::parameter_types;
pub use text::parameters::Parameter;
pub use text::redact::note_statement;
pub use text::script::{Script, quoted_name};
use text::statement::Kind;
pub use text::statement::Statement;
pub use write::{LoadMode, LoadRequest, SealedLoad, elements_lacked, write_file};

use crate::Result;
use crate::caller::{Caller, Request};
pub use crate::jobs::Rows;
use crate::tables::retrying;

pub enum Outcome {
    Rows(Rows),
    Done(Done),
}

/// What a statement with no result did.
pub struct Done {
    pub message: String,
    /// For a statement that writes rows, how many.
    pub rows: Option<u64>,
}

impl From<String> for Outcome {
    fn from(message: String) -> Self {
        Self::Done(Done { message, rows: None })
    }
}

pub async fn execute(statement: &Statement, request: &Request, options: &QueryOptions) -> Result<Outcome> {
    match &statement.kind {
        Kind::Query(query) if options.part.is_some() => {
            query::run(query, request.caller().await?, options).await.map(Outcome::Rows)
        }
        // A writer may delete a snapshot's files in the moment before the reader has said that it needs them.
        Kind::Query(query) => {
            retrying(|| async { query::run(query, request.caller().await?, options).await }).await.map(Outcome::Rows)
        }
        Kind::Show(show) => admin::show(show, &request.caller().await?).map(Outcome::Rows),
        Kind::Change(change) => admin::change(change, request).await,
        Kind::Control(control) => admin::control(control, request).await,
        Kind::Write(write) => write::execute(write, request).await.map(Outcome::Done),
    }
}

/// The columns that a statement would give, if any. Nothing is read, counted or changed.
pub async fn describe(statement: &Statement, caller: Arc<Caller>, options: &QueryOptions) -> Result<Option<SchemaRef>> {
    match &statement.kind {
        Kind::Query(query) => query::describe(query, caller, options).await.map(Some),
        Kind::Show(show) => Ok(Some(admin::show(show, &caller)?.schema)),
        Kind::Change(change) => admin::describe(change),
        Kind::Write(_) | Kind::Control(_) => Ok(None),
    }
}
