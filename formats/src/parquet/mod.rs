//! Parquet, with Parquet Modular Encryption. A split is a row group.

mod decrypt;
mod pages;
mod read;
mod write;

pub struct Parquet;

const EXTENSIONS: &[&str] = &["parquet", "parq", "pq"];
const ENCRYPTED_MAGIC: &[u8] = b"PARE";
