//! The catalog holds all shared state: the wrapped keyring, elements, tables and the policy.

mod home;
mod layout;
mod state;
mod store;
mod table;

pub use home::{Creation, Home};
pub use layout::{Layout, Protection};
pub use state::{Change, ElementDefinition, Record, RecordId, State};
pub use store::Catalog;
pub use table::{Attachment, Storage, StoredFile, Table};
