//! The file layer: data keys, and the envelope for formats that have no encryption of their own.

mod data_key;
mod envelope;
mod foreign;
mod scratch;
mod spool;
mod stream;

pub use data_key::{DataKey, own_keyring};
pub use envelope::Envelope;
pub use foreign::ForeignKeys;
pub use scratch::ScratchFile;
pub use spool::Spool;
