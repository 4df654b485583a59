//! Bulk work: scanning, protecting, unprotecting and attaching files.

mod attach;
mod copy;
mod export;
mod load;
mod output;
mod parts;
mod rejects;
mod rules;
mod rules_file;
mod scan;
mod shared_keys;
mod table_file;

use std::sync::Arc;

pub(crate) use attach::attach;
use cloakroom_formats::Formats;
pub(crate) use export::{protect_to_file, unprotect};
pub(crate) use load::protect_to_table;
pub use output::{Destination, Output};
pub use parts::{LoadMode, LoadRequest};
pub(crate) use parts::{Sealed as SealedLoad, begin as begin_load};
pub use rules::{Decision, Rules};
pub use scan::{ScanReport, scan};

use crate::audit::Activity;
use crate::catalog::Catalog;
use crate::tables::Tables;

/// Where protected rows go.
pub enum Target {
    NewTable(String),
    /// An existing table, under its own rules.
    Append(String),
    File {
        output: Output,
        encrypt: bool,
    },
}

/// Is told the bytes read so far, and their total.
pub type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

/// What a bulk command did.
#[derive(Default)]
pub struct Report {
    pub rows: u64,
    pub files: usize,
    pub decisions: Vec<Decision>,
    pub rejected_rows: usize,
}

/// What bulk work needs of the gateway.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub catalog: &'a Catalog,
    pub tables: &'a Tables,
    pub activity: &'a Activity,
    pub formats: &'a Formats,
    pub progress: &'a Progress,
    /// Where malformed rows of text files go, instead of being errors.
    pub rejects: Option<&'a Output>,
}
