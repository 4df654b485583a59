//! The catalog holds all shared state: the wrapped keyring, elements, tables, the policy, the use of quotas, the
//! snapshots that readers hold, and the audit log's blocks.

mod credentials;
mod database;
mod directory;
mod home;
mod journal;
mod layout;
mod ledger;
mod pins;
mod principals;
mod state;
mod store;
mod table;
mod usage;

pub use directory::{Fact, Link, Node, NodeKey, Source};
pub use home::{Creation, Home};
pub use layout::{Layout, Protection, key_name};
pub use ledger::{Lines, Verified};
pub use pins::Pin;
pub use state::{
    ApiKey, Change, DEFAULT_QUEUE, ElementDefinition, Fingerprint, Queue, Record, RecordId, SUBJECTS_KEY, State,
};
pub use store::Catalog;
pub use table::{
    AUDIT_TABLE, Attachment, Definition, OverridesFile, PastLoad, Retired, Staged, Storage, StoredFile, Table,
};
