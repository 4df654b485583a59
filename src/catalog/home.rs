use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cloakroom_formats::sync_folder;
use cloakroom_keys::FileRootKey;

use super::Catalog;
use super::store::Database;
use crate::error::refuse;
use crate::{Error, Result};

/// Where the catalog and tables are, and where the root key is.
#[derive(Clone, Debug)]
pub struct Home {
    pub folder: PathBuf,
    pub root_key: PathBuf,
}

/// What to do where there is no keyring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Creation {
    Never,
    /// Make a root key and a keyring, unless the root key exists.
    IfNew,
    /// Make a keyring, under the root key if it exists.
    SharingRootKey,
}

impl Home {
    /// From `CLOAKROOM_HOME` and `CLOAKROOM_ROOT_KEY`. The defaults are apart, so a copy of one lacks the other.
    pub fn from_environment() -> Result<Self> {
        let place = |variable: &str, base: Option<PathBuf>, default: &str| match std::env::var_os(variable)
            .filter(|value| !value.is_empty())
        {
            Some(value) if value.to_string_lossy().contains("://") => refuse!("{variable} must be a local path"),
            Some(value) => Ok(std::path::absolute(value)?),
            None => base.map(|base| base.join(default)).ok_or_else(|| Error::Invalid(format!("set {variable}"))),
        };
        Ok(Self {
            folder: place("CLOAKROOM_HOME", dirs::data_dir(), "cloakroom")?,
            root_key: place("CLOAKROOM_ROOT_KEY", dirs::home_dir(), ".config/cloakroom/root.key")?,
        })
    }

    pub fn exists(&self) -> bool {
        self.catalog_file().exists()
    }

    pub(crate) fn tables(&self) -> PathBuf {
        self.folder.join("tables")
    }

    /// Opens the catalog, and tells whether it is new.
    ///
    /// A new root key gets its name only after the keyring is committed. A crash in between thus never leaves
    /// a root key without a keyring, which would look like a lost home.
    pub(crate) async fn open(&self, creation: Creation) -> Result<(Catalog, bool)> {
        let (folder, key) = (self.folder.display(), self.root_key.display());
        if !self.exists() {
            self.check_may_create(creation)?;
            self.make_folders().map_err(Error::at_path(&self.folder))?;
        }
        let database = Database::connect(&self.catalog_file()).await?;
        if self.root_key.exists() && database.has_keyring().await? {
            return Ok((Catalog::open(database, Box::new(FileRootKey::open(&self.root_key)?)).await?, false));
        }
        let lock = File::open(&self.folder)?;
        lock.lock()?;
        let mut unnamed = self.root_key.clone().into_os_string();
        unnamed.push(".new");
        let unnamed = PathBuf::from(unnamed);
        let is_new = !database.has_keyring().await?;
        if is_new {
            self.check_may_create(creation)?;
            if fs::read_dir(self.tables()).is_ok_and(|mut tables| tables.next().is_some()) {
                refuse!("{folder} has tables but no keyring; restore its catalog.db");
            }
        }
        let path = if self.root_key.exists() { &self.root_key } else { &unnamed };
        let root = match path.exists() {
            true => FileRootKey::open(path)?,
            false if is_new => FileRootKey::create(path)?,
            false => refuse!(
                "the root key {key} is missing, and nothing in {folder} opens without it; restore it, or set \
                 CLOAKROOM_ROOT_KEY to where it is"
            ),
        };
        if is_new {
            database.create(&root).await?;
        }
        let catalog = Catalog::open(database, Box::new(root)).await?;
        if path == &unnamed {
            fs::hard_link(&unnamed, &self.root_key)
                .and_then(|()| fs::remove_file(&unnamed))
                .map_err(Error::at_path(&self.root_key))?;
            sync_folder(self.root_key.parent().unwrap_or(Path::new("/")))?;
        }
        Ok((catalog, is_new))
    }

    fn check_may_create(&self, creation: Creation) -> Result<()> {
        let (folder, key) = (self.folder.display(), self.root_key.display());
        match creation {
            Creation::SharingRootKey => Ok(()),
            _ if self.root_key.exists() => refuse!(
                "there is a root key at {key}, but no keyring in {folder}. Set CLOAKROOM_HOME to the home that goes \
                 with the key. \
                 To start a second home under this key, with other tokens, run `cloakroom init --share-root-key`"
            ),
            Creation::Never => {
                refuse!("there is no Cloakroom home in {folder}; set CLOAKROOM_HOME, or run `cloakroom init`")
            }
            Creation::IfNew => Ok(()),
        }
    }

    fn make_folders(&self) -> std::io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.tables())?;
        File::options().create(true).append(true).mode(0o600).open(self.catalog_file())?;
        self.folder.ancestors().take(2).try_for_each(sync_folder)
    }

    fn catalog_file(&self) -> PathBuf {
        self.folder.join("catalog.db")
    }
}
