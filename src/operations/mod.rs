//! The operator's work on a whole home: keys, backups, checks and erasure. Each goes on beside running gateways.

mod backup;
mod erase;
mod keys;
mod rotate;
mod verify;

pub(crate) use backup::{back_up, backup_in, restore};
use cloakroom_keys::Place;
pub use erase::Erasure;
pub(crate) use erase::{count_rows, erase, fingerprints, readmit};
pub(crate) use keys::{KeyUse, destroy, key_use, rotate_roots};
pub(crate) use rotate::{rotate_element, rotate_files};
pub use verify::Findings;
pub(crate) use verify::verify;

/// Which key to rotate.
pub enum Rotation {
    /// The root key and the token key, where they are.
    Roots,
    /// To other providers. `Some(None)` does without a token key.
    Move {
        root_key: Option<Place>,
        token_key: Option<Option<Place>>,
    },
    Files,
    Element(String),
}
