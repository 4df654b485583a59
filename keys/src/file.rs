//! A root key in a local file that only its owner can read: a line for each version, the newest first. With a
//! passphrase, those lines are sealed into one.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use argon2::{Algorithm, Argon2, Params, Version};
use zeroize::Zeroizing;

use crate::{Credentials, Error, Key, Result, RootKey, fill_random};

const VERSION_START: &str = "cloakroom-root-key-1:";
const SEALED_START: &str = "cloakroom-sealed-root-key-1:";
const STRETCH_KIBIBYTES: u32 = 64 << 10;
const STRETCH_PASSES: u32 = 3;

/// The file is read at each use, since another process may have rotated it.
pub struct FileRootKey {
    path: PathBuf,
    lock: Option<Lock>,
}

struct Lock {
    salt: Vec<u8>,
    key: Key,
}

impl FileRootKey {
    /// Makes a key, which is on disk when this returns. Never replaces a file.
    pub fn create(path: &Path, credentials: &Credentials) -> Result<Self> {
        let mut salt = vec![0; 16];
        fill_random(&mut salt)?;
        let lock = credentials.passphrase.as_ref().map(|passphrase| Lock::new(passphrase, salt, path)).transpose()?;
        let new = Self { path: path.to_owned(), lock };
        new.write(&[Key::random()?], false).map(|()| new)
    }

    pub fn open(path: &Path, credentials: &Credentials) -> Result<Self> {
        let mut opened = Self { path: path.to_owned(), lock: None };
        if let Some((salt, _)) = sealed_parts(&opened.read()?) {
            let passphrase = credentials.passphrase.clone().or_else(|| (credentials.ask)(path));
            let passphrase = passphrase.ok_or_else(|| {
                opened.problem("it has a passphrase; set CLOAKROOM_PASSPHRASE or CLOAKROOM_PASSPHRASE_FILE")
            })?;
            opened.lock = Some(Lock::new(&passphrase, salt, path)?);
        }
        opened.versions().map(|_| opened)
    }

    fn read(&self) -> Result<Zeroizing<String>> {
        if fs::metadata(&self.path).map_err(|cause| self.problem(cause))?.permissions().mode() & 0o077 != 0 {
            return Err(self.problem("other users can read or change it; run `chmod 600` on it"));
        }
        fs::read_to_string(&self.path).map(Zeroizing::new).map_err(|cause| self.problem(cause))
    }

    fn versions(&self) -> Result<Vec<Key>> {
        let (text, damaged) = (self.read()?, || self.problem("it is damaged, or not a Cloakroom root key"));
        let opened = match (&self.lock, sealed_parts(&text)) {
            (Some(lock), Some((_, sealed))) => {
                let opened = lock.key.open(SEALED_START.as_bytes(), &sealed);
                opened.map_err(|_| self.problem("the passphrase is wrong, or the file is damaged"))?
            }
            _ => Zeroizing::new(text.as_bytes().to_vec()),
        };
        let lines = str::from_utf8(&opened).map_err(|_| damaged())?.split_whitespace();
        let versions: Option<Vec<Key>> = lines.map(|line| Key::from_hex(line.strip_prefix(VERSION_START)?)).collect();
        versions.filter(|versions| !versions.is_empty()).ok_or_else(damaged)
    }

    fn write(&self, versions: &[Key], replaces: bool) -> Result<()> {
        let mut text = Zeroizing::new(String::with_capacity(100 * versions.len()));
        for key in versions {
            text.extend([VERSION_START, &Zeroizing::new(hex::encode(key.expose_secret())), "\n"]);
        }
        if let Some(Lock { salt, key }) = &self.lock {
            let sealed = key.seal(SEALED_START.as_bytes(), text.as_bytes())?;
            text = format!("{SEALED_START}{}:{}\n", hex::encode(salt), hex::encode(sealed)).into();
        }
        write_durably(&self.path, &text, replaces).map_err(|cause| self.problem(cause))
    }

    fn problem(&self, cause: impl ToString) -> Error {
        Error::root_key(self.path.display(), cause)
    }
}

impl RootKey for FileRootKey {
    fn wrap(&self, context: &[u8], secret: &[u8]) -> Result<Vec<u8>> {
        self.versions()?[0].derive("root wrapping").seal(context, secret)
    }

    fn unwrap(&self, context: &[u8], wrapped: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        let opened = self.versions()?.iter().find_map(|key| key.derive("root wrapping").open(context, wrapped).ok());
        opened.ok_or_else(|| Error::WrongRootKey(self.path.display().to_string()))
    }

    fn rotate(&self) -> Result<()> {
        // Two rotations at once could each drop the other's version.
        let lock_folder = || {
            let folder = File::open(fs::canonicalize(&self.path)?.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
            folder.lock().map(|()| folder)
        };
        let _locked = lock_folder().map_err(|cause| self.problem(cause))?;
        self.write(&[Key::random()?].into_iter().chain(self.versions()?).collect::<Vec<_>>(), true)
    }
}

impl Lock {
    fn new(passphrase: &str, salt: Vec<u8>, path: &Path) -> Result<Self> {
        let mut stretched = Zeroizing::new([0; 32]);
        Params::new(STRETCH_KIBIBYTES, STRETCH_PASSES, 1, None)
            .and_then(|cost| {
                Argon2::new(Algorithm::Argon2id, Version::V0x13, cost).hash_password_into(
                    passphrase.as_bytes(),
                    &salt,
                    &mut *stretched,
                )
            })
            .map_err(|cause| Error::root_key(path.display(), cause))?;
        Ok(Self { salt, key: Key::from_bytes(&*stretched).ok_or(Error::NotAuthentic)? })
    }
}

/// The salt, and the sealed lines.
fn sealed_parts(text: &str) -> Option<(Vec<u8>, Vec<u8>)> {
    let (salt, sealed) = text.trim().strip_prefix(SEALED_START)?.split_once(':')?;
    hex::decode(salt).ok().zip(hex::decode(sealed).ok())
}

fn write_durably(path: &Path, text: &str, replaces: bool) -> io::Result<()> {
    let path = if replaces { fs::canonicalize(path) } else { std::path::absolute(path) }?;
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // A temporary file starts with mode 0600.
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    if replaces { file.persist(&path) } else { file.persist_noclobber(&path) }?;
    // The folders may be new too. One that cannot be opened is not ours, and so is not new.
    folder.ancestors().filter_map(|folder| File::open(folder).ok()).take(3).try_for_each(|folder| folder.sync_all())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_file_is_private_and_never_replaced_and_keeps_its_versions() {
        for passphrase in [None, Some("open sesame".to_owned().into())] {
            let (folder, credentials) =
                (tempfile::tempdir().unwrap(), Credentials { passphrase, ..Credentials::default() });
            let path = folder.path().join("keys/root.key");
            let key = FileRootKey::create(&path, &credentials).unwrap();
            let wrapped = key.wrap(b"", b"ring").unwrap();
            key.rotate().unwrap();
            assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
            assert!(FileRootKey::create(&path, &credentials).is_err());
            assert_eq!(*FileRootKey::open(&path, &credentials).unwrap().unwrap(b"", &wrapped).unwrap(), b"ring");
            assert_eq!(FileRootKey::open(&path, &Credentials::default()).is_ok(), credentials.passphrase.is_none());

            fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
            assert!(FileRootKey::open(&path, &credentials).err().unwrap().to_string().contains("chmod 600"));
        }
    }
}
