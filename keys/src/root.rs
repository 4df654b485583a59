use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use crate::{Error, Key, Result};

/// Wraps the keyring. A provider need not ever hand out the key itself.
pub trait RootKey: Send + Sync {
    fn wrap(&self, context: &[u8], secret: &[u8]) -> Result<Vec<u8>>;

    /// Fails unless `wrapped` is unchanged, and was made by this key in the same `context`.
    fn unwrap(&self, context: &[u8], wrapped: &[u8]) -> Result<Zeroizing<Vec<u8>>>;
}

const FILE_PREFIX: &str = "cloakroom-root-key-1:";

/// A root key in a local file that only its owner can read.
pub struct FileRootKey {
    path: PathBuf,
    wrapping: Key,
}

impl FileRootKey {
    /// Makes a key, which is on disk when this returns. Never replaces a file.
    pub fn create(path: &Path) -> Result<Self> {
        let key = Key::random()?;
        write_new(path, &key).map_err(|cause| problem(path, cause))?;
        Ok(Self::new(path, &key))
    }

    pub fn open(path: &Path) -> Result<Self> {
        let mode = fs::metadata(path).map_err(|cause| problem(path, cause))?.permissions().mode();
        if mode & 0o077 != 0 {
            return Err(problem(path, "other users can read or change it; run `chmod 600` on it"));
        }
        let text = Zeroizing::new(fs::read_to_string(path).map_err(|cause| problem(path, cause))?);
        let key = text.trim().strip_prefix(FILE_PREFIX).and_then(Key::from_hex);
        Ok(Self::new(path, &key.ok_or_else(|| problem(path, "it is damaged, or not a Cloakroom root key"))?))
    }

    fn new(path: &Path, key: &Key) -> Self {
        Self { path: path.to_owned(), wrapping: key.derive("root wrapping") }
    }
}

impl RootKey for FileRootKey {
    fn wrap(&self, context: &[u8], secret: &[u8]) -> Result<Vec<u8>> {
        self.wrapping.seal(context, secret)
    }

    fn unwrap(&self, context: &[u8], wrapped: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        self.wrapping.open(context, wrapped).map_err(|_| Error::WrongRootKey(self.path.display().to_string()))
    }
}

fn write_new(path: &Path, key: &Key) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // A temporary file starts with mode 0600.
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{FILE_PREFIX}{}", *Zeroizing::new(hex::encode(key.expose_secret())))?;
    file.as_file().sync_all()?;
    file.persist_noclobber(&path)?;
    // The folders may be new too. One that cannot be opened is not ours, and so is not new.
    folder.ancestors().filter_map(|folder| File::open(folder).ok()).take(3).try_for_each(|folder| folder.sync_all())
}

fn problem(path: &Path, cause: impl ToString) -> Error {
    Error::RootKey { place: path.display().to_string(), cause: cause.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_file_is_private_and_never_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keys/root.key");
        let wrapped = FileRootKey::create(&path).unwrap().wrap(b"", b"ring").unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(FileRootKey::create(&path).is_err());
        assert_eq!(*FileRootKey::open(&path).unwrap().unwrap(b"", &wrapped).unwrap(), b"ring");

        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        assert!(FileRootKey::open(&path).err().unwrap().to_string().contains("chmod 600"));
    }
}
