use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cloakroom_formats::{PendingFile, storage, sync_folder};
use cloakroom_keys::{Credentials, FileRootKey, Place, RootKey, Roots};
use tokio::task::block_in_place;

use super::database::Database;
use super::{Catalog, credentials};
use crate::error::refuse;
use crate::{Error, Result};

/// In a place for tables that is not the home's own, a file with the id of the keyring that they belong to.
const MARKER: &str = "keyring-id";

/// Where the catalog and tables are, and where the root key is. It has no `Debug`, since a URL may hold a password.
#[derive(Clone)]
pub struct Home {
    pub folder: PathBuf,
    pub root_key: Place,
    pub token_key: Option<Place>,
    pub credentials: Credentials,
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
    /// The same, also under a key in Vault, where nothing tells whether it had a keyring before.
    Asked,
    /// Make a keyring, under the root key if it exists.
    SharingRootKey,
}

impl Home {
    pub fn local(folder: PathBuf, root_key: PathBuf) -> Self {
        Self {
            folder,
            root_key: Place::File(root_key),
            token_key: None,
            credentials: Credentials::default(),
            catalog: None,
            tables: None,
        }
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
            root_key: match given("CLOAKROOM_ROOT_KEY") {
                Some(written) => Place::parse(&written)?,
                None => Place::File(place("CLOAKROOM_ROOT_KEY", dirs::home_dir(), ".config/cloakroom/root.key")?),
            },
            token_key: given("CLOAKROOM_TOKEN_KEY").map(|written| Place::parse(&written)).transpose()?,
            credentials: credentials::from_environment()?,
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
        let database = self.database()?;
        let (catalog, is_new) = match !self.root_key.is_missing() && database.has_keyring().await? {
            true => (Catalog::open(database, self.roots(self.root_key.open(&self.credentials)?, false)?).await?, false),
            false => self.create_or_finish(database, creation).await?,
        };
        block_in_place(|| self.check_tables(catalog.last_seen().keyring.id()))?;
        Ok((catalog, is_new))
    }

    /// Makes this home a copy of another's catalog as it is now. `add_files` runs first, so that a crash leaves no catalog.
    pub(crate) async fn copy_of(&self, source: &Catalog, add_files: impl FnOnce() -> Result<()>) -> Result<Catalog> {
        if self.catalog.is_none() {
            self.make_folder().map_err(Error::at_path(&self.folder))?;
        }
        let (database, keyring) = (self.database()?, Arc::clone(&source.last_seen().keyring));
        let is_free = !database.has_keyring().await?;
        if is_free {
            block_in_place(|| {
                self.check_tables(keyring.id()).or_else(|_| self.claim_tables(keyring.id())).and_then(|()| add_files())
            })?;
        }
        if !is_free || !database.copy_from(&source.database).await? {
            refuse!("there is a catalog in {} already, and it is never replaced; name a new home", self.name());
        }
        database.consolidate().await?;
        Catalog::open(database, source.roots()).await
    }

    /// A local home in another folder, under the same keys.
    pub(crate) fn elsewhere(&self, folder: &Path) -> Self {
        Self { folder: folder.to_owned(), catalog: None, tables: None, ..self.clone() }
    }

    fn database(&self) -> Result<Database> {
        self.catalog
            .as_ref()
            .map_or_else(|| Database::in_file(&self.catalog_file()), |url| Ok(Database::in_postgres(url)))
    }

    fn roots(&self, root: Arc<dyn RootKey>, is_new: bool) -> Result<Roots> {
        let open = if is_new { Place::open_or_create } else { Place::open };
        Ok(Roots { root, tokens: self.token_key.as_ref().map(|place| open(place, &self.credentials)).transpose()? })
    }

    /// A new root key gets its name only after the keyring is committed. A crash in between thus never leaves
    /// a root key without a keyring, which would look like a lost home.
    async fn create_or_finish(&self, database: Database, creation: Creation) -> Result<(Catalog, bool)> {
        let (home, key) = (self.name(), &self.root_key);
        // PostgreSQL has its own lock, and there a second root key simply does not open the keyring.
        let lock = self.catalog.is_none().then(|| File::open(&self.folder)).transpose()?;
        lock.iter().try_for_each(File::lock)?;
        let is_new = !database.has_keyring().await?;
        if is_new {
            self.check_may_create(creation)?;
            if !block_in_place(|| storage::list(&self.tables()))?.is_empty() {
                refuse!("{} has tables, but {home} has no keyring; restore the catalog", self.tables().display());
            }
        }
        let create = async |root| {
            let roots = self.roots(root, is_new)?;
            if is_new {
                Catalog::create(&database, &roots, |id| block_in_place(|| self.claim_tables(id))).await?;
            }
            Ok::<_, Error>(roots)
        };
        let (Place::File(path), true) = (key, key.is_missing()) else {
            let roots = create(key.open(&self.credentials)?).await?;
            return Ok((Catalog::open(database, roots).await?, is_new));
        };
        let unnamed = path.with_added_extension("new");
        if !is_new && !unnamed.exists() {
            refuse!(
                "the root key {key} is missing, and nothing in {home} opens without it; restore it, or set \
                 CLOAKROOM_ROOT_KEY to where it is"
            );
        }
        let roots = create(Place::File(unnamed.clone()).open_or_create(&self.credentials)?).await?;
        let catalog = Catalog::open(database, roots.clone()).await?;
        fs::hard_link(&unnamed, path).and_then(|()| fs::remove_file(&unnamed)).map_err(Error::at_path(path))?;
        sync_folder(path.parent().unwrap_or(Path::new("/")))?;
        catalog.use_roots(Roots { root: Arc::new(FileRootKey::open(path, &self.credentials)?), ..roots });
        Ok((catalog, is_new))
    }

    fn check_may_create(&self, creation: Creation) -> Result<()> {
        let (home, key) = (self.name(), &self.root_key);
        match (creation, key) {
            (Creation::SharingRootKey, _) | (Creation::Asked, Place::Vault(_)) => Ok(()),
            (_, Place::File(path)) if path.exists() => refuse!(
                "there is a root key at {key}, but no keyring in {home}. Set CLOAKROOM_HOME to the home that goes \
                 with the key. \
                 To start a second home under this key, with other tokens, run `cloakroom init --share-root-key`"
            ),
            (Creation::Never, _) | (_, Place::Vault(_)) => {
                refuse!("there is no Cloakroom home in {home}; set CLOAKROOM_HOME, or run `cloakroom init`")
            }
            (Creation::IfNew | Creation::Asked, _) => Ok(()),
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
