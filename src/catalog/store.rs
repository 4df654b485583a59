//! The catalog in a database.
//!
//! Each record is encrypted, under an id that says nothing. The head row seals a digest of all records and of
//! the keyring, so a record that was edited, added, removed or put back from an older copy is noticed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cloakroom_formats::DataKey;
use cloakroom_keys::{Key, Keyring, RootKey};
use cloakroom_tokens::{BUILT_IN_ELEMENTS, Scheme};
use sqlx::{AnyConnection, Row};

use super::database::Database;
use super::ledger::Ledger;
use super::state::{CATALOG_KEY, SHIFT_KEY};
use super::{Change, Record, RecordId, State};
use crate::error::{lock, refuse};
use crate::{Error, Result};

const FORMAT: i64 = 1;

pub struct Catalog {
    pub(super) database: Database,
    pub(super) ledger: Ledger,
    root: Box<dyn RootKey>,
    latest: Mutex<Arc<Loaded>>,
    checks_begun: AtomicU64,
    /// The number of the last check that succeeded, and what it found.
    checked: tokio::sync::Mutex<(u64, Arc<State>)>,
}

struct Loaded {
    state: Arc<State>,
    wrapped_keyring: Vec<u8>,
    seal: Vec<u8>,
    /// The XOR of each record's MAC, which a commit can update without reading the rest.
    digest: [u8; 32],
}

impl Catalog {
    /// Commits a new keyring, with the built-in elements. `prepare` is told its id first.
    pub(super) async fn create(
        database: &Database,
        root: &dyn RootKey,
        prepare: impl FnOnce(&str) -> Result<()>,
    ) -> Result<()> {
        let mut keyring = Keyring::new()?;
        for name in [CATALOG_KEY, DataKey::WRAPPING_KEY, SHIFT_KEY] {
            keyring.add(name, None)?;
        }
        let (mut draft, mut changes) = (State::new(keyring.clone())?, Vec::new());
        for (name, scheme) in BUILT_IN_ELEMENTS {
            changes.extend(draft.define(name, Scheme::new(scheme, [])?, None)?);
        }
        let Some(mut transaction) = database.create().await? else { return Ok(()) };
        prepare(keyring.id())?;
        let state = Arc::new(State::new(keyring)?);
        let ledger = Ledger::new(&state);
        ledger.start(&mut transaction.connection).await?;
        let empty = Loaded { state, wrapped_keyring: Vec::new(), seal: Vec::new(), digest: [0; 32] };
        write(&mut transaction.connection, root, &empty, changes).await?;
        transaction.commit().await?;
        database.consolidate().await
    }

    pub(super) async fn open(database: Database, root: Box<dyn RootKey>) -> Result<Self> {
        let mut transaction = database.read().await?;
        let loaded = load(&mut transaction.connection, &*root, None).await?;
        transaction.commit().await?;
        let (ledger, checked) = (Ledger::new(&loaded.state), (0, Arc::clone(&loaded.state)).into());
        Ok(Self { database, ledger, root, latest: Mutex::new(loaded), checks_begun: AtomicU64::new(0), checked })
    }

    /// The catalog as it is now, verified. Callers that wait together share a check that began after they asked.
    pub async fn state(&self) -> Result<Arc<State>> {
        let begun_before = self.checks_begun.load(Ordering::SeqCst);
        let mut checked = self.checked.lock().await;
        if checked.0 <= begun_before {
            let number = self.checks_begun.fetch_add(1, Ordering::SeqCst) + 1;
            let (seal, mut loaded) = (self.database.seal().await, Arc::clone(&lock(&self.latest)));
            if seal.as_ref() != Some(&loaded.seal) {
                let mut transaction = self.database.read().await?;
                loaded = load(&mut transaction.connection, &*self.root, Some(loaded)).await?;
                transaction.commit().await?;
                *lock(&self.latest) = Arc::clone(&loaded);
            }
            *checked = (number, Arc::clone(&loaded.state));
        }
        Ok(Arc::clone(&checked.1))
    }

    /// The catalog as it was last seen. Never a basis for allowing anything.
    pub fn last_seen(&self) -> Arc<State> {
        Arc::clone(&lock(&self.latest).state)
    }

    /// Decides on changes from the current state and commits them, all or none, with no writer in between.
    pub async fn commit<T>(&self, decide: impl FnOnce(&Arc<State>) -> Result<(Vec<Change>, T)>) -> Result<T> {
        self.commit_seeing_pins(false, |state, _| decide(state)).await
    }

    pub async fn close(&self) -> Result<()> {
        self.database.close().await
    }

    pub(super) async fn commit_seeing_pins<T>(
        &self,
        wants_pins: bool,
        decide: impl FnOnce(&Arc<State>, Vec<super::Pin>) -> Result<(Vec<Change>, T)>,
    ) -> Result<T> {
        let mut transaction = self.database.write().await?;
        let known = Arc::clone(&lock(&self.latest));
        let mut loaded = load(&mut transaction.connection, &*self.root, Some(known)).await?;
        let pins = if wants_pins { super::pins::live(&mut transaction.connection).await? } else { Vec::new() };
        let (all, outcome) = match decide(&loaded.state, pins) {
            Ok(decided) => decided,
            Err(refusal) => return transaction.commit().await.and(Err(refusal)),
        };
        let mut changes = Vec::new();
        for change in all {
            match change {
                Change::Log(lines) => self.ledger.append(&mut transaction.connection, &lines).await?,
                other => changes.push(other),
            }
        }
        let adds_keys = changes.iter().any(|change| matches!(change, Change::AddKey { .. }));
        if !changes.is_empty() {
            loaded = write(&mut transaction.connection, &*self.root, &loaded, changes).await?;
        }
        transaction.commit().await?;
        *lock(&self.latest) = loaded;
        if adds_keys {
            // The commit is durable already, so a failure here must not be reported as its own.
            let _ = self.database.consolidate().await;
        }
        Ok(outcome)
    }
}

async fn load(connection: &mut AnyConnection, root: &dyn RootKey, known: Option<Arc<Loaded>>) -> Result<Arc<Loaded>> {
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
    let mut state = State::new(Keyring::unwrap(root, &wrapped_keyring)?)?;
    let (keys, mut digest) = (Keys::of(&state), [0; 32]);
    for row in sqlx::query("SELECT id, body FROM records").fetch_all(connection).await? {
        let (id, body): (String, Vec<u8>) = (row.try_get(0)?, row.try_get(1)?);
        keys.toggle(&mut digest, &body);
        let json = keys.records.open(id.as_bytes(), &body).map_err(|_| tampered())?;
        let unknown =
            |_| Error::Invalid("the catalog has a record that this release does not know; upgrade Cloakroom".into());
        state.apply(Change::Put(serde_json::from_slice(&json).map_err(unknown)?))?;
    }
    keys.head.verify(&[&digest[..], &wrapped_keyring].concat(), &seal).map_err(|_| tampered())?;
    Ok(Arc::new(Loaded { state: Arc::new(state), wrapped_keyring, seal, digest }))
}

async fn write(
    connection: &mut AnyConnection,
    root: &dyn RootKey,
    loaded: &Loaded,
    changes: Vec<Change>,
) -> Result<Arc<Loaded>> {
    let (mut state, mut digest) = (State::clone(&loaded.state), loaded.digest);
    let (keys, mut new_keys) = (Keys::of(&state), false);
    for change in changes {
        let (id, record) = match &change {
            Change::Put(record) => (Some(keys.id(&record.id())?), Some(record)),
            Change::Remove(id) => (Some(keys.id(id)?), None),
            Change::AddKey { .. } | Change::Log(_) => (None, None),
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
    let wrapped_keyring = if new_keys { state.keyring.wrap(root)? } else { loaded.wrapped_keyring.clone() };
    let seal = keys.head.sign(&[&digest[..], &wrapped_keyring].concat()).to_vec();
    sqlx::query("DELETE FROM head").execute(&mut *connection).await?;
    sqlx::query("INSERT INTO head VALUES ($1, $2, $3)")
        .bind(FORMAT)
        .bind(&wrapped_keyring)
        .bind(&seal)
        .execute(connection)
        .await?;
    Ok(Arc::new(Loaded { state: Arc::new(state), wrapped_keyring, seal, digest }))
}

struct Keys {
    records: Key,
    ids: Key,
    digest: Key,
    head: Key,
}

impl Keys {
    fn of(state: &State) -> Self {
        let [records, ids, digest, head] = ["records", "ids", "digest", "head"].map(|purpose| state.subkey(purpose));
        Self { records, ids, digest, head }
    }

    fn id(&self, id: &RecordId) -> Result<String> {
        Ok(hex::encode(&self.ids.sign(&serde_json::to_vec(id)?)[..16]))
    }

    fn seal(&self, id: &str, record: &Record) -> Result<Vec<u8>> {
        Ok(self.records.seal(id.as_bytes(), &serde_json::to_vec(record)?)?)
    }

    /// Adds a record to the digest, or takes it out.
    fn toggle(&self, digest: &mut [u8; 32], body: &[u8]) {
        digest.iter_mut().zip(self.digest.sign(body)).for_each(|(sum, byte)| *sum ^= byte);
    }
}
