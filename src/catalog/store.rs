//! The catalog in a database.
//!
//! Each record is encrypted, under an id that says nothing. The head row seals a digest of all records and of
//! the keyring, so a record that was edited, added, removed or put back from an older copy is noticed.

use std::path::Path;
use std::sync::Arc;

use cloakroom_formats::DataKey;
use cloakroom_keys::{Key, Keyring, RootKey};
use cloakroom_tokens::{BUILT_IN_ELEMENTS, Scheme};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::{AnyConnection, Connection, Row};
use tokio::sync::Mutex;

use super::state::SHIFT_KEY;
use super::{Change, Record, RecordId, State};
use crate::error::refuse;
use crate::{Error, Result};

const FORMAT: i64 = 1;
const CATALOG_KEY: &str = "catalog";

const SETTINGS: &str = "PRAGMA busy_timeout = 60000; PRAGMA synchronous = EXTRA; PRAGMA trusted_schema = OFF";
const TABLES: &str = "CREATE TABLE head (format BIGINT NOT NULL, keyring BLOB NOT NULL, seal BLOB NOT NULL);
                      CREATE TABLE records (id TEXT PRIMARY KEY, body BLOB NOT NULL)";
/// Takes the write lock at once, so that what a commit reads cannot change under it.
const BEGIN_WRITE: &str = "BEGIN IMMEDIATE";

pub struct Database(Mutex<AnyConnection>);

pub struct Catalog {
    database: Database,
    root: Box<dyn RootKey>,
    /// Locked only while the database is.
    latest: Mutex<Option<Loaded>>,
}

struct Loaded {
    state: Arc<State>,
    wrapped_keyring: Vec<u8>,
    seal: Vec<u8>,
    /// The XOR of each record's MAC, which a commit can update without reading the rest.
    digest: [u8; 32],
}

impl Database {
    pub async fn connect(file: &Path) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let path = std::path::absolute(file)?;
        let url = format!("sqlite:{}", percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC));
        let mut connection = AnyConnection::connect(&url).await?;
        sqlx::raw_sql(SETTINGS).execute(&mut connection).await?;
        Ok(Self(Mutex::new(connection)))
    }

    pub async fn has_keyring(&self) -> Result<bool> {
        Ok(sqlx::query("SELECT 1 FROM sqlite_master LIMIT 1")
            .fetch_optional(&mut *self.0.lock().await)
            .await?
            .is_some())
    }

    /// Commits a new keyring, with the built-in elements.
    pub async fn create(&self, root: &dyn RootKey) -> Result<()> {
        let mut keyring = Keyring::new()?;
        for name in [CATALOG_KEY, DataKey::WRAPPING_KEY, SHIFT_KEY] {
            keyring.add(name, None)?;
        }
        let (mut draft, mut changes) = (State::new(keyring.clone()), Vec::new());
        for (name, scheme) in BUILT_IN_ELEMENTS {
            changes.extend(draft.define(name, Scheme::new(scheme, [])?, None)?);
        }
        let mut connection = self.0.lock().await;
        let mut transaction = connection.begin_with(BEGIN_WRITE).await?;
        sqlx::raw_sql(TABLES).execute(&mut *transaction).await?;
        let empty = Loaded {
            state: Arc::new(State::new(keyring)),
            wrapped_keyring: Vec::new(),
            seal: Vec::new(),
            digest: [0; 32],
        };
        write(&mut transaction, root, empty, changes).await?;
        Ok(transaction.commit().await?)
    }
}

impl Catalog {
    pub async fn open(database: Database, root: Box<dyn RootKey>) -> Result<Self> {
        let catalog = Self { database, root, latest: Mutex::default() };
        catalog.state().await?;
        Ok(catalog)
    }

    /// The catalog as it is now, verified.
    pub async fn state(&self) -> Result<Arc<State>> {
        let (mut connection, mut latest) = (self.database.0.lock().await, self.latest.lock().await);
        let mut transaction = connection.begin().await?;
        let loaded = load(&mut transaction, &*self.root, latest.take()).await?;
        transaction.commit().await?;
        Ok(Arc::clone(&latest.insert(loaded).state))
    }

    /// Decides on changes from the current state and commits them, all or none, with no writer in between.
    pub async fn commit<T>(&self, decide: impl FnOnce(&Arc<State>) -> Result<(Vec<Change>, T)>) -> Result<T> {
        let (mut connection, mut latest) = (self.database.0.lock().await, self.latest.lock().await);
        let mut transaction = connection.begin_with(BEGIN_WRITE).await?;
        let mut loaded = load(&mut transaction, &*self.root, latest.take()).await?;
        let (changes, outcome) = decide(&loaded.state)?;
        if !changes.is_empty() {
            loaded = write(&mut transaction, &*self.root, loaded, changes).await?;
        }
        transaction.commit().await?;
        *latest = Some(loaded);
        Ok(outcome)
    }
}

async fn load(connection: &mut AnyConnection, root: &dyn RootKey, known: Option<Loaded>) -> Result<Loaded> {
    let tampered = || Error::Tampered("the catalog".into());
    let heads = sqlx::query("SELECT format, keyring, seal FROM head").fetch_all(&mut *connection).await?;
    let [head] = &heads[..] else { return Err(tampered()) };
    if head.try_get::<i64, _>(0)? != FORMAT {
        refuse!("the catalog is in a format that this release does not know; upgrade Cloakroom");
    }
    let (wrapped_keyring, seal): (Vec<u8>, Vec<u8>) = (head.try_get(1)?, head.try_get(2)?);
    if let Some(known) = known.filter(|known| known.seal == seal) {
        return Ok(known);
    }
    let mut state = State::new(Keyring::unwrap(root, &wrapped_keyring)?);
    let (keys, mut digest) = (Keys::of(&state.keyring)?, [0; 32]);
    for row in sqlx::query("SELECT id, body FROM records").fetch_all(connection).await? {
        let (id, body): (String, Vec<u8>) = (row.try_get(0)?, row.try_get(1)?);
        keys.toggle(&mut digest, &body);
        let json = keys.records.open(id.as_bytes(), &body).map_err(|_| tampered())?;
        let unknown =
            |_| Error::Invalid("the catalog has a record that this release does not know; upgrade Cloakroom".into());
        state.apply(Change::Put(serde_json::from_slice(&json).map_err(unknown)?))?;
    }
    keys.head.verify(&[&digest[..], &wrapped_keyring].concat(), &seal).map_err(|_| tampered())?;
    Ok(Loaded { state: Arc::new(state), wrapped_keyring, seal, digest })
}

async fn write(
    connection: &mut AnyConnection,
    root: &dyn RootKey,
    loaded: Loaded,
    changes: Vec<Change>,
) -> Result<Loaded> {
    let Loaded { state, mut wrapped_keyring, mut digest, .. } = loaded;
    let mut state = Arc::unwrap_or_clone(state);
    let (keys, mut new_keys) = (Keys::of(&state.keyring)?, false);
    for change in changes {
        let (id, record) = match &change {
            Change::Put(record) => (Some(keys.id(&record.id())?), Some(record)),
            Change::Remove(id) => (Some(keys.id(id)?), None),
            Change::AddKey { .. } => (None, None),
        };
        new_keys |= id.is_none();
        if let Some(id) = id {
            let old = sqlx::query("DELETE FROM records WHERE id = $1 RETURNING body")
                .bind(&id)
                .fetch_all(&mut *connection)
                .await?;
            old.iter().try_for_each(|row| row.try_get(0).map(|body: Vec<u8>| keys.toggle(&mut digest, &body)))?;
            if let Some(body) = record.map(|record| keys.seal(&id, record)).transpose()? {
                keys.toggle(&mut digest, &body);
                sqlx::query("INSERT INTO records VALUES ($1, $2)")
                    .bind(&id)
                    .bind(body)
                    .execute(&mut *connection)
                    .await?;
            }
        }
        state.apply(change)?;
    }
    if new_keys {
        wrapped_keyring = state.keyring.wrap(root)?;
    }
    let seal = keys.head.sign(&[&digest[..], &wrapped_keyring].concat()).to_vec();
    sqlx::query("DELETE FROM head").execute(&mut *connection).await?;
    sqlx::query("INSERT INTO head VALUES ($1, $2, $3)")
        .bind(FORMAT)
        .bind(&wrapped_keyring)
        .bind(&seal)
        .execute(connection)
        .await?;
    Ok(Loaded { state: Arc::new(state), wrapped_keyring, seal, digest })
}

struct Keys {
    records: Key,
    ids: Key,
    digest: Key,
    head: Key,
}

impl Keys {
    fn of(keyring: &Keyring) -> Result<Self> {
        let key = &keyring.get(CATALOG_KEY, 1)?.key;
        Ok(Self {
            records: key.derive("records"),
            ids: key.derive("ids"),
            digest: key.derive("digest"),
            head: key.derive("head"),
        })
    }

    fn id(&self, id: &RecordId) -> Result<String> {
        Ok(hex::encode(&self.ids.sign(&serde_json::to_vec(id).map_err(std::io::Error::from)?)[..16]))
    }

    fn seal(&self, id: &str, record: &Record) -> Result<Vec<u8>> {
        Ok(self.records.seal(id.as_bytes(), &serde_json::to_vec(record).map_err(std::io::Error::from)?)?)
    }

    /// Adds a record to the digest, or takes it out.
    fn toggle(&self, digest: &mut [u8; 32], body: &[u8]) {
        digest.iter_mut().zip(self.digest.sign(body)).for_each(|(sum, byte)| *sum ^= byte);
    }
}
