//! The catalog holds all shared state: the wrapped keyring, elements, tables, the policy, the use of quotas, the
//! snapshots that readers hold, and the audit log's blocks.

mod credentials;
mod database;
mod home;
mod layout;
mod ledger;
mod pins;
mod state;
mod store;
mod table;
mod usage;

pub use home::{Creation, Home};
pub use layout::{Layout, Protection, key_name};
pub use ledger::{Lines, Verified};
pub use pins::Pin;
pub use state::{ApiKey, Change, ElementDefinition, Fingerprint, Record, RecordId, SUBJECTS_KEY, State};
pub use store::Catalog;
pub use table::{
    AUDIT_TABLE, Attachment, Definition, OverridesFile, PastLoad, Retired, Staged, Storage, StoredFile, Table,
};
