//! Bulk work: scanning, protecting, unprotecting and attaching files.

mod attach;
mod export;
mod load;
mod rejects;
mod rules;
mod rules_file;
mod scan;
mod shared_keys;

pub(crate) use attach::attach;
use cloakroom_formats::Formats;
pub(crate) use export::{protect_to_file, unprotect};
pub(crate) use load::protect_to_table;
pub(crate) use rules::Resolved;
pub use rules::{Decision, Rules};
pub use scan::{ScanReport, scan};

use crate::audit::Activity;
use crate::catalog::Catalog;
use crate::files::{Output, Progress};
use crate::sql::Runner;
use crate::tables::Tables;

/// Where protected rows go.
pub enum Target {
    NewTable(String),
    /// An existing table, under its own rules. A file that it has had already is skipped, unless it is wanted `again`.
    Append {
        table: String,
        again: bool,
    },
    /// In place of a table's rows, or as a new table.
    Replace(String),
    /// In place of the rows that have the same values in these columns.
    Merge {
        table: String,
        on: Vec<String>,
    },
    File {
        output: Output,
        encrypt: bool,
    },
}

/// What a bulk command did.
#[derive(Default)]
pub struct Report {
    pub rows: u64,
    pub files: usize,
    pub decisions: Vec<Decision>,
    pub rejected_rows: usize,
    /// Files that the table has had already.
    pub skipped_files: usize,
}

/// What bulk work needs of the gateway.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub catalog: &'a Catalog,
    pub tables: &'a Tables,
    pub runner: &'a Runner,
    pub activity: &'a Activity,
    pub formats: &'a Formats,
    pub progress: &'a Progress,
    /// Where malformed rows of text files go, instead of being errors.
    pub rejects: Option<&'a Output>,
}
