use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cloakroom_formats::{PendingFile, storage, sync_folder};
use cloakroom_keys::FileRootKey;
use tokio::task::block_in_place;

use super::Catalog;
use super::database::Database;
use crate::error::refuse;
use crate::{Error, Result};

/// In a place for tables that is not the home's own, a file with the id of the keyring that they belong to.
const MARKER: &str = "keyring-id";

/// Where the catalog and tables are, and where the root key is. It has no `Debug`, since a URL may hold a password.
#[derive(Clone)]
pub struct Home {
    pub folder: PathBuf,
    pub root_key: PathBuf,
    /// A PostgreSQL URL, in place of the folder's `catalog.db`.
    pub catalog: Option<String>,
    /// A folder or an `s3://` prefix, in place of the folder's `tables/`.
    pub tables: Option<PathBuf>,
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
    pub fn local(folder: PathBuf, root_key: PathBuf) -> Self {
        Self { folder, root_key, catalog: None, tables: None }
    }

    /// From the `CLOAKROOM_` variables. The default home and root key are apart, so a copy of one lacks the other.
    pub fn from_environment() -> Result<Self> {
        let given = |variable: &str| std::env::var_os(variable).filter(|value| !value.is_empty());
        let place = |variable: &str, base: Option<PathBuf>, default: &str| match given(variable) {
            Some(value) if value.to_string_lossy().contains("://") => refuse!("{variable} must be a local path"),
            Some(value) => Ok(std::path::absolute(value)?),
            None => base.map(|base| base.join(default)).ok_or_else(|| Error::Invalid(format!("set {variable}"))),
        };
        let catalog = given("CLOAKROOM_CATALOG").map(|url| url.to_string_lossy().into_owned());
        let tables = given("CLOAKROOM_TABLES").map(|tables| storage::absolute(tables.as_ref())).transpose()?;
        match &catalog {
            Some(url) if !url.starts_with("postgres://") && !url.starts_with("postgresql://") => {
                refuse!("CLOAKROOM_CATALOG must be a postgres:// URL")
            }
            Some(_) if tables.is_none() => {
                refuse!("CLOAKROOM_CATALOG needs CLOAKROOM_TABLES, a place that all gateways share")
            }
            _ => {}
        }
        Ok(Self {
            folder: place("CLOAKROOM_HOME", dirs::data_dir(), "cloakroom")?,
            root_key: place("CLOAKROOM_ROOT_KEY", dirs::home_dir(), ".config/cloakroom/root.key")?,
            catalog,
            tables,
        })
    }

    /// Where the catalog is, for messages.
    pub fn name(&self) -> String {
        self.catalog.as_ref().map_or_else(|| self.folder.display().to_string(), |_| "the PostgreSQL catalog".into())
    }

    pub(crate) fn tables(&self) -> PathBuf {
        self.tables.clone().unwrap_or_else(|| self.folder.join("tables"))
    }

    /// Opens the catalog, and tells whether it is new.
    pub(crate) async fn open(&self, creation: Creation) -> Result<(Catalog, bool)> {
        if self.catalog.is_none() && !self.catalog_file().exists() {
            self.check_may_create(creation)?;
            self.make_folder().map_err(Error::at_path(&self.folder))?;
        }
        let database = match &self.catalog {
            Some(url) => Database::in_postgres(url),
            None => Database::in_file(&self.catalog_file())?,
        };
        let (catalog, is_new) = match self.root_key.exists() && database.has_keyring().await? {
            true => (Catalog::open(database, Box::new(FileRootKey::open(&self.root_key)?)).await?, false),
            false => self.create_or_finish(database, creation).await?,
        };
        block_in_place(|| self.check_tables(catalog.last_seen().keyring.id()))?;
        Ok((catalog, is_new))
    }

    /// A new root key gets its name only after the keyring is committed. A crash in between thus never leaves
    /// a root key without a keyring, which would look like a lost home.
    async fn create_or_finish(&self, database: Database, creation: Creation) -> Result<(Catalog, bool)> {
        let (home, key) = (self.name(), self.root_key.display());
        // PostgreSQL has its own lock, and there a second root key simply does not open the keyring.
        let lock = self.catalog.is_none().then(|| File::open(&self.folder)).transpose()?;
        lock.iter().try_for_each(File::lock)?;
        let unnamed = self.root_key.with_added_extension("new");
        let is_new = !database.has_keyring().await?;
        if is_new {
            self.check_may_create(creation)?;
            if !block_in_place(|| storage::list(&self.tables()))?.is_empty() {
                refuse!("{} has tables, but {home} has no keyring; restore the catalog", self.tables().display());
            }
        }
        let path = if self.root_key.exists() { &self.root_key } else { &unnamed };
        let root = match path.exists() {
            true => FileRootKey::open(path)?,
            false if is_new => FileRootKey::create(path)?,
            false => refuse!(
                "the root key {key} is missing, and nothing in {home} opens without it; restore it, or set \
                 CLOAKROOM_ROOT_KEY to where it is"
            ),
        };
        if is_new {
            Catalog::create(&database, &root, |id| block_in_place(|| self.claim_tables(id))).await?;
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
        let (home, key) = (self.name(), self.root_key.display());
        match creation {
            Creation::SharingRootKey => Ok(()),
            _ if self.root_key.exists() => refuse!(
                "there is a root key at {key}, but no keyring in {home}. Set CLOAKROOM_HOME to the home that goes \
                 with the key. \
                 To start a second home under this key, with other tokens, run `cloakroom init --share-root-key`"
            ),
            Creation::Never => {
                refuse!("there is no Cloakroom home in {home}; set CLOAKROOM_HOME, or run `cloakroom init`")
            }
            Creation::IfNew => Ok(()),
        }
    }

    fn claim_tables(&self, keyring_id: &str) -> Result<()> {
        storage::make_folder(&self.tables())?;
        if let Some(tables) = &self.tables {
            let mut marker = PendingFile::create(&tables.join(MARKER))?;
            marker.write_all(keyring_id.as_bytes())?;
            marker.publish(false)?;
        }
        Ok(())
    }

    /// A gateway that wrote to another place would commit files that the others cannot find.
    fn check_tables(&self, keyring_id: &str) -> Result<()> {
        let tables = self.tables();
        let is_ours = match &self.tables {
            Some(_) => storage::read_small(&tables.join(MARKER))?.is_some_and(|id| id == keyring_id.as_bytes()),
            None => tables.is_dir(),
        };
        if !is_ours {
            refuse!(
                "{} is not where this catalog's tables are; set CLOAKROOM_TABLES as it was at `cloakroom init`, or \
                 restore that folder",
                tables.display()
            );
        }
        Ok(())
    }

    fn make_folder(&self) -> std::io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        File::options().create(true).append(true).mode(0o600).open(self.catalog_file())?;
        self.folder.ancestors().take(2).try_for_each(sync_folder)
    }

    fn catalog_file(&self) -> PathBuf {
        self.folder.join("catalog.db")
    }
}
