//! The catalog in a database.
//!
//! Each record is encrypted, under an id that says nothing. The head row seals a digest of all records and of
//! the keyring, so a record that was edited, added, removed or put back from an older copy is noticed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cloakroom_formats::DataKey;
use cloakroom_keys::{Key, Keyring, Roots};
use cloakroom_tokens::{BUILT_IN_ELEMENTS, Scheme};
use sqlx::{AnyConnection, AssertSqlSafe, Row};
use tokio::task::block_in_place;

use super::database::Database;
use super::ledger::Ledger;
use super::state::{CATALOG_KEY, SHIFT_KEY, SUBJECTS_KEY};
use super::{Change, Record, RecordId, State, journal};
use crate::error::{lock, refuse};
use crate::{Error, Result};

const ROWS_IN_A_STATEMENT: usize = 100;
const FORMAT: i64 = 1;

pub struct Catalog {
    pub(super) database: Database,
    pub(super) ledger: Ledger,
    roots: Mutex<Roots>,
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
        roots: &Roots,
        prepare: impl FnOnce(&str) -> Result<()>,
    ) -> Result<()> {
        let mut keyring = Keyring::new()?;
        for name in [CATALOG_KEY, DataKey::WRAPPING_KEY, SHIFT_KEY, SUBJECTS_KEY] {
            keyring.add(name, None)?;
        }
        let (mut draft, mut changes) = (State::new(keyring.clone().into())?, Vec::new());
        for (name, scheme) in BUILT_IN_ELEMENTS {
            changes.extend(draft.define(name, Scheme::new(scheme, [])?, None)?);
        }
        let Some(mut transaction) = database.create().await? else { return Ok(()) };
        prepare(keyring.id())?;
        let state = Arc::new(State::new(keyring.into())?);
        let ledger = Ledger::new(&state);
        ledger.start(&mut transaction.connection).await?;
        let empty = Loaded { state, wrapped_keyring: Vec::new(), seal: Vec::new(), digest: [0; 32] };
        write(&mut transaction.connection, roots, &empty, changes).await?;
        transaction.commit().await?;
        database.consolidate().await
    }

    pub(super) async fn open(database: Database, roots: Roots) -> Result<Self> {
        let mut transaction = database.read().await?;
        let loaded = load(&mut transaction.connection, &roots, None).await?;
        transaction.commit().await?;
        let (ledger, checked) = (Ledger::new(&loaded.state), (0, Arc::clone(&loaded.state)).into());
        Ok(Self {
            database,
            ledger,
            roots: roots.into(),
            latest: Mutex::new(loaded),
            checks_begun: AtomicU64::new(0),
            checked,
        })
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
                loaded = load(&mut transaction.connection, &self.roots(), Some(loaded)).await?;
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

    pub fn roots(&self) -> Roots {
        lock(&self.roots).clone()
    }

    pub(super) fn use_roots(&self, roots: Roots) {
        *lock(&self.roots) = roots;
    }

    /// For a backup's catalog.
    pub async fn close_whole(&self) -> Result<()> {
        self.database.close_whole().await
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
        let mut loaded = load(&mut transaction.connection, &self.roots(), Some(known)).await?;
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
        let (changes_keys, new_roots) = (changes.iter().any(Change::is_to_keyring), new_roots(&changes).cloned());
        if !changes.is_empty() {
            loaded = write(&mut transaction.connection, &self.roots(), &loaded, changes).await?;
        }
        transaction.commit().await?;
        *lock(&self.latest) = loaded;
        new_roots.into_iter().for_each(|roots| self.use_roots(roots));
        if changes_keys {
            // The commit is durable already, so a failure here must not be reported as its own.
            let _ = self.database.consolidate().await;
        }
        Ok(outcome)
    }
}

async fn load(connection: &mut AnyConnection, roots: &Roots, known: Option<Arc<Loaded>>) -> Result<Arc<Loaded>> {
    let tampered = || Error::Tampered("the catalog".into());
    let heads = sqlx::query("SELECT format, keyring, seal FROM head").fetch_all(&mut *connection).await?;
    let [head] = &heads[..] else { return Err(tampered()) };
    if head.try_get::<i64, _>(0)? != FORMAT {
        refuse!("the catalog is in a format that this release does not know; upgrade Cloakroom");
    }
    let (wrapped_keyring, seal): (Vec<u8>, Vec<u8>) = (head.try_get(1)?, head.try_get(2)?);
    if let Some(known) = known.as_ref().filter(|known| known.seal == seal) {
        return Ok(Arc::clone(known));
    }
    if let Some(known) = known.as_ref().filter(|known| known.wrapped_keyring == wrapped_keyring)
        && let Some(caught_up) =
            known.after(&journal::since(connection, &known.seal).await?).filter(|after| after.seal == seal)
    {
        return Ok(Arc::new(caught_up));
    }
    // The seal vouches for keys that are known already, so their provider may be out of reach.
    let known = known.map(|known| Arc::clone(&known.state.keyring)).filter(|keyring| keyring.is_in(&wrapped_keyring));
    let mut state = State::new(
        known.map_or_else(|| block_in_place(|| Keyring::unwrap(roots, &wrapped_keyring)).map(Arc::new), Ok)?,
    )?;
    let (keys, mut digest) = (Keys::of(&state), [0; 32]);
    for row in sqlx::query("SELECT id, body FROM records").fetch_all(connection).await? {
        let (id, body): (String, Vec<u8>) = (row.try_get(0)?, row.try_get(1)?);
        keys.toggle(&mut digest, &body);
        let json = keys
            .records
            .open(id.as_bytes(), &body)
            .map_err(|_| Error::Tampered(format!("the catalog, at its record {id:.32},")))?;
        let unknown =
            |_| Error::Invalid("the catalog has a record that this release does not know; upgrade Cloakroom".into());
        state.apply(Change::Put(serde_json::from_slice(&json).map_err(unknown)?))?;
    }
    keys.head.verify(&[&digest[..], &wrapped_keyring].concat(), &seal).map_err(|_| tampered())?;
    Ok(Arc::new(Loaded { state: Arc::new(state), wrapped_keyring, seal, digest }))
}

/// Returns the bodies that these ids had.
async fn replace_rows(connection: &mut AnyConnection, rows: &[(String, Option<Vec<u8>>)]) -> Result<Vec<Vec<u8>>> {
    let ids = Vec::from_iter((1..=rows.len()).map(|number| format!("${number}"))).join(", ");
    let delete = sqlx::query_scalar(AssertSqlSafe(format!("DELETE FROM records WHERE id IN ({ids}) RETURNING body")));
    let old = rows.iter().fold(delete, |delete, (id, _)| delete.bind(id)).fetch_all(&mut *connection).await?;
    let new = Vec::from_iter(rows.iter().filter_map(|(id, body)| Some((id, body.as_ref()?))));
    if !new.is_empty() {
        let pairs = Vec::from_iter((1..=new.len()).map(|row| format!("(${}, ${})", 2 * row - 1, 2 * row))).join(", ");
        let insert = sqlx::query(AssertSqlSafe(format!("INSERT INTO records VALUES {pairs}")));
        new.into_iter().fold(insert, |insert, (id, body)| insert.bind(id).bind(body)).execute(connection).await?;
    }
    Ok(old)
}

async fn write(
    connection: &mut AnyConnection,
    roots: &Roots,
    loaded: &Loaded,
    changes: Vec<Change>,
) -> Result<Arc<Loaded>> {
    let (mut state, mut digest) = (State::clone(&loaded.state), loaded.digest);
    let (keys, changes_keys) = (Keys::of(&state), changes.iter().any(Change::is_to_keyring));
    let wrapping = new_roots(&changes).unwrap_or(roots).clone();
    let (mut journaled, mut bodies) = (Vec::new(), BTreeMap::new());
    for change in changes {
        match &change {
            Change::Put(record) => {
                let id = keys.id(&record.id())?;
                let body = keys.seal(&id, record)?;
                bodies.insert(id, Some(body));
                journaled.push(Ok(record.clone()));
            }
            Change::Remove(id) => {
                bodies.insert(keys.id(id)?, None);
                journaled.push(Err(id.clone()));
            }
            _ => {}
        }
        state.apply(change)?;
    }
    for rows in Vec::from_iter(bodies).chunks(ROWS_IN_A_STATEMENT) {
        let old = replace_rows(connection, rows).await?;
        old.iter().chain(rows.iter().flat_map(|(_, body)| body)).for_each(|body| keys.toggle(&mut digest, body));
    }
    if !changes_keys {
        journal::append(connection, &keys.journal, &loaded.seal, &journal::Entry { changes: journaled, digest })
            .await?;
    }
    let rewrap = || {
        // A process that missed a move to another provider must not undo it.
        if !loaded.wrapped_keyring.is_empty() {
            Keyring::unwrap(roots, &loaded.wrapped_keyring)?;
        }
        state.keyring.wrap(&wrapping)
    };
    let wrapped_keyring = if changes_keys { block_in_place(rewrap)? } else { loaded.wrapped_keyring.clone() };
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

impl Loaded {
    /// `None` unless each of the journal's entries follows from the one before.
    fn after(&self, entries: &[Vec<u8>]) -> Option<Self> {
        let (keys, mut state, mut seal, mut digest) =
            (Keys::of(&self.state), State::clone(&self.state), self.seal.clone(), self.digest);
        for sealed in entries {
            let entry = journal::open(&keys.journal, &seal, sealed)?;
            entry
                .changes
                .into_iter()
                .try_for_each(|change| state.apply(change.map_or_else(Change::Remove, Change::Put)))
                .ok()?;
            (digest, seal) =
                (entry.digest, keys.head.sign(&[&entry.digest[..], &self.wrapped_keyring].concat()).to_vec());
        }
        Some(Self { state: Arc::new(state), wrapped_keyring: self.wrapped_keyring.clone(), seal, digest })
    }
}

fn new_roots(changes: &[Change]) -> Option<&Roots> {
    changes.iter().find_map(|change| if let Change::Rewrap(roots) = change { Some(roots) } else { None })
}

impl Change {
    fn is_to_keyring(&self) -> bool {
        matches!(self, Self::AddKey { .. } | Self::DestroyKey(..) | Self::Rewrap(_))
    }
}

struct Keys {
    records: Key,
    ids: Key,
    digest: Key,
    head: Key,
    journal: Key,
}

impl Keys {
    fn of(state: &State) -> Self {
        let [records, ids, digest, head, journal] =
            ["records", "ids", "digest", "head", "journal"].map(|purpose| state.subkey(purpose));
        Self { records, ids, digest, head, journal }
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
