//! ORC. A split is a stripe.
//!
//! `orc-rust` reads. The writer is ours, because that library's has no decimals, nested types, metadata or
//! statistics, and encodes on one thread.

mod read;
mod runs;
mod stripe;
mod tail;
mod write;

pub struct Orc;

const EXTENSIONS: &[&str] = &["orc"];
const MAGIC: &str = "ORC";
