//! Root keys, the versioned keyring that they wrap, and the derivation of subkeys.

mod file;
mod key;
mod keyring;
mod root;
mod vault;
mod wrapping;

pub use file::FileRootKey;
pub use key::{Key, fill_random, random_id};
pub use keyring::{KeyVersion, Keyring, Slot};
pub use root::{Credentials, Place, RootKey, Roots};
pub use vault::{VaultRootKey, VaultSettings, is_loopback};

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
    #[error("the keyring is damaged, or in a format that this release does not know")]
    KeyringFormat,
    #[error("the keyring has no key {0}")]
    MissingKey(String),
    #[error("the key {0} was destroyed")]
    DestroyedKey(String),
    #[error("this keyring has a token key as well as a root key; set CLOAKROOM_TOKEN_KEY")]
    NoTokenKey,
    #[error(
        "CLOAKROOM_TOKEN_KEY is set, but this keyring has none; unset it, and see `keys rotate --root --token-key-to`"
    )]
    UnusedTokenKey,
    #[error("an imported FF1 key is 16, 24 or 32 bytes, written in hexadecimal")]
    ImportedKey,
}

impl Error {
    fn root_key(place: impl ToString, cause: impl ToString) -> Self {
        Self::RootKey { place: place.to_string(), cause: cause.to_string() }
    }
}
