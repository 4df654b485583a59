//! CSV, TSV and JSON Lines. A split is a run of whole rows.
//!
//! Text has no types, so they are inferred, and only where the type loses nothing: `07001` stays text.

mod cells;
mod content;
mod csv;
mod dialect;
mod json;
mod json_tree;
mod options;
mod records;
mod rows;
mod spelling;
mod write;

pub use csv::Csv;
pub use json::JsonLines;
pub use options::{RejectedRow, Rejects, TextOptions, declared_field, is_declared, was_inferred};
pub use write::CsvWriter;
