use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use zeroize::Zeroizing;

use crate::{FileRootKey, Result, VaultRootKey, VaultSettings};

/// Wraps the keyring. A provider need not ever hand out the key itself. Its calls block.
pub trait RootKey: Send + Sync {
    fn wrap(&self, context: &[u8], secret: &[u8]) -> Result<Vec<u8>>;

    /// Fails unless `wrapped` is unchanged, and was made by this key in the same `context`.
    fn unwrap(&self, context: &[u8], wrapped: &[u8]) -> Result<Zeroizing<Vec<u8>>>;

    /// Adds a version, which wraps from now on. What the older ones wrapped still opens.
    fn rotate(&self) -> Result<()>;
}

/// What wraps the keys of each layer.
#[derive(Clone)]
pub struct Roots {
    pub root: Arc<dyn RootKey>,
    /// In place of `root`, for the keys of tokens.
    pub tokens: Option<Arc<dyn RootKey>>,
}

/// Where a root key is.
#[derive(Clone, PartialEq, Eq)]
pub enum Place {
    File(PathBuf),
    /// The URL of a transit key.
    Vault(String),
}

/// What opens a root key.
#[derive(Clone)]
pub struct Credentials {
    /// Protects a new file, and opens a protected one.
    pub passphrase: Option<Zeroizing<String>>,
    /// For a protected file, where no passphrase is given.
    pub ask: fn(&Path) -> Option<Zeroizing<String>>,
    pub vault: VaultSettings,
}

impl Default for Credentials {
    fn default() -> Self {
        Self { passphrase: None, ask: |_| None, vault: VaultSettings::default() }
    }
}

impl Place {
    pub fn parse(written: &std::ffi::OsStr) -> Result<Self> {
        match written.to_str().filter(|text| text.contains("://")) {
            Some(url) => VaultRootKey::check_url(url).map(|()| Self::Vault(url.to_owned())),
            None => std::path::absolute(written)
                .map(Self::File)
                .map_err(|cause| crate::Error::root_key(written.display(), cause)),
        }
    }

    /// Whether it is a file that has yet to be made.
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::File(path) if !path.exists())
    }

    pub fn open(&self, credentials: &Credentials) -> Result<Arc<dyn RootKey>> {
        Ok(match self {
            Self::File(path) => Arc::new(FileRootKey::open(path, credentials)?),
            Self::Vault(url) => Arc::new(VaultRootKey::open(url, &credentials.vault)?),
        })
    }

    pub fn open_or_create(&self, credentials: &Credentials) -> Result<Arc<dyn RootKey>> {
        match self {
            Self::File(path) if self.is_missing() => Ok(Arc::new(FileRootKey::create(path, credentials)?)),
            _ => self.open(credentials),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Vault(url) => url.fmt(f),
        }
    }
}
