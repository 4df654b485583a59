//! Root keys, the versioned keyring that they wrap, and the derivation of subkeys.

mod key;
mod keyring;
mod root;

pub use key::{Key, fill_random, random_id};
pub use keyring::{KeyVersion, Keyring};
pub use root::{FileRootKey, RootKey};

pub type Result<T> = std::result::Result<T, Error>;

/// No variant holds key material.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the system's random number generator failed: {0}")]
    Random(getrandom::Error),
    #[error("the data was changed, or sealed under another key")]
    NotAuthentic,
    #[error("the data is too large to seal")]
    TooLarge,
    #[error("root key {place}: {cause}")]
    RootKey { place: String, cause: String },
    #[error("the root key {0} does not open this keyring: it belongs to another home, or the catalog was changed")]
    WrongRootKey(String),
    #[error("the keyring is in a format that this release does not know; upgrade Cloakroom")]
    KeyringFormat,
    #[error("the keyring has no key {0}")]
    MissingKey(String),
    #[error("an imported FF1 key is 16, 24 or 32 bytes, written in hexadecimal")]
    ImportedKey,
}
