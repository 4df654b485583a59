//! Bulk work: scanning, protecting, unprotecting and attaching files.

mod attach;
mod export;
mod load;
mod rejects;
mod rules;
mod rules_file;
mod scan;
mod shared_keys;

use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::RecordBatch;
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
use crate::jobs::Runner;
use crate::subjects::Erased;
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
    /// Those of erased people, which were left out.
    pub erased_rows: u64,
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
    pub erased_rows: &'a AtomicU64,
}

impl Context<'_> {
    fn leave_out(&self, erased: &Erased, stored: RecordBatch) -> crate::Result<RecordBatch> {
        let all = stored.num_rows();
        erased
            .leave_out(stored)
            .inspect(|kept| _ = self.erased_rows.fetch_add((all - kept.num_rows()) as u64, Ordering::Relaxed))
    }
}
