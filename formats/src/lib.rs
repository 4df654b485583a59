//! Reading and writing data files, plain or encrypted, behind two traits: [`InputFormat`] and
//! [`OutputFormat`]. A new format is one module and one call on [`Formats`].

mod avro;
pub mod conformance;
mod encryption;
mod error;
mod input;
mod orc;
mod output;
mod parallel;
mod parquet;
mod registry;
mod source;
pub mod storage;
mod text;
mod types;

pub use encryption::{DataKey, ForeignKeys, ScratchFile, Spool, own_keyring};
pub use error::{Error, Result, scrub};
pub use input::{BATCH_ROWS, Batches, ColumnStats, InputFile, InputFormat, ReadOptions, Selection, Split, read_split};
pub use output::{Codec, OutputFormat, Part, Parts, Sink, WriteSpec, write_file};
pub use parallel::{Pace, in_order};
pub use registry::{Formats, Identified};
pub use source::{LocalFile, MemoryFile, Source, SourceReader};
pub use storage::{PendingFile, sync_folder};
pub use text::{CsvWriter, RejectedRow, Rejects, TextOptions, declared_field, is_declared, was_inferred};
pub use types::{conform, map_leaves};

/// The key under which a format that has metadata keeps the descriptor.
pub const DESCRIPTOR_KEY: &str = "cloakroom.descriptor";
