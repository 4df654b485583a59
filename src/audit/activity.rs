use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::Serialize;

use super::Log;
use super::shown::{self, Shown};
use crate::catalog::{Change, Fingerprint, Lines, State};
use crate::error::lock;
use crate::{Fault, Result};

const VALUES_IN_A_RECORD: usize = 1 << 16;

/// One line of the log. Nothing in it may come from the data, or be a literal of the user's.
#[derive(Clone, Default, Serialize)]
pub struct Record {
    /// In microseconds since 1970.
    pub time: i64,
    pub request: String,
    pub user: Option<String>,
    pub credential: Option<String>,
    pub client: Arc<str>,
    pub action: Action,
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub statement: Option<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub tables: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub columns: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub revealed: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub elements: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokenized: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detokenized: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub looked_up: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Login,
    #[default]
    Statement,
    Reveal,
    Change,
    Tokenize,
    Detokenize,
    Load,
    Protect,
    Unprotect,
    Attach,
    FileKey,
    Keys,
    Backup,
    Restore,
    Erase,
    Export,
    Sync,
    Check,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Started,
    Ok,
    Denied,
    Failed,
    Cancelled,
}

/// An action that is under way. Any part of the work can add to its record.
#[derive(Clone)]
pub struct Activity(Arc<Open>);

struct Open {
    log: Arc<Log>,
    /// `None` once it is logged.
    record: Mutex<Option<Record>>,
    /// Values of audited elements that are not yet in the log.
    shown: Mutex<Vec<Shown>>,
    /// Held while they are written, since one thread may have taken another's.
    announcing: tokio::sync::Mutex<()>,
    started: Instant,
}

/// Owns an activity's ending. Dropped before `finish`, it logs the action as cancelled.
pub struct Recording(Activity);

impl Record {
    pub(super) fn write_to(&self, lines: &mut Lines) {
        #[expect(clippy::expect_used, reason = "only a map with keys that are no strings can fail")]
        serde_json::to_writer(&mut *lines, self).expect("plain fields");
        lines.push(b'\n');
    }
}

impl Recording {
    pub fn start(log: &Arc<Log>, record: Record) -> Self {
        let record = Record { time: chrono::Utc::now().timestamp_micros(), request: log.next_request(), ..record };
        Self(Activity(Arc::new(Open {
            log: Arc::clone(log),
            record: Mutex::new(Some(record)),
            shown: Mutex::default(),
            announcing: Default::default(),
            started: Instant::now(),
        })))
    }

    pub fn activity(&self) -> &Activity {
        &self.0
    }

    /// Logs the outcome, without waiting for the disk.
    pub fn finish<T>(self, result: Result<T>) -> Result<T> {
        self.0.close(outcome_of(&result)).inspect(|record| self.0.0.log.add(record));
        result
    }

    /// For a step before the action itself, which is worth a record only if it is refused.
    pub fn finish_if_failed<T>(self, result: Result<T>) -> Result<T> {
        if result.is_ok() {
            lock(&self.0.0.record).take();
        }
        self.finish(result)
    }

    /// Gives the result only once its record is on disk.
    pub async fn finish_durably<T>(self, result: Result<T>) -> Result<T> {
        match self.0.close(outcome_of(&result)) {
            Some(record) => self.0.0.log.add_durably(&record).await.and(result),
            None => result,
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.0.close(Outcome::Cancelled).inspect(|record| self.0.0.log.add(record));
    }
}

impl Activity {
    pub fn note(&self, add: impl FnOnce(&mut Record)) {
        lock(&self.0.record).as_mut().map(add);
    }

    /// A copy that is logged only if it commits, for an action that commits several times.
    pub fn branch(&self) -> Self {
        Self(Arc::new(Open {
            log: Arc::clone(&self.0.log),
            record: Mutex::new(lock(&self.0.record).clone()),
            shown: Mutex::default(),
            announcing: Default::default(),
            started: Instant::now(),
        }))
    }

    /// Puts on disk that values are about to be shown.
    pub async fn announce_reveal(&self) -> Result<()> {
        self.announce(None).await
    }

    pub fn note_values(&self, values: impl IntoIterator<Item = Fingerprint>) {
        lock(&self.0.shown).extend(values.into_iter().map(shown::shorten));
    }

    /// Puts on disk the values that were noted, before any of them leaves.
    pub async fn announce_values(&self) -> Result<()> {
        let _announcing = self.0.announcing.lock().await;
        let mut values = std::mem::take(&mut *lock(&self.0.shown));
        values.sort_unstable();
        values.dedup();
        for values in values.chunks(VALUES_IN_A_RECORD) {
            self.announce(Some(shown::spell(values))).await?;
        }
        Ok(())
    }

    async fn announce(&self, values: Option<String>) -> Result<()> {
        let record = lock(&self.0.record).clone().ok_or_else(|| Fault::Cancelled.error("the action was cancelled"))?;
        self.0.log.add_durably(&Record { action: Action::Reveal, rows: None, values, ..record }).await
    }

    /// Commits changes to the catalog, and this action's record with them.
    pub async fn commit<T>(&self, decide: impl FnOnce(&Arc<State>) -> Result<(Vec<Change>, T)>) -> Result<T> {
        let with_record = |state: &Arc<State>| {
            let (mut changes, outcome) = decide(state)?;
            let record =
                lock(&self.0.record).clone().ok_or_else(|| Fault::Cancelled.error("the action was cancelled"))?;
            let mut lines = Lines::new();
            Record { outcome: Outcome::Ok, ..record }.write_to(&mut lines);
            changes.push(Change::Log(lines));
            Ok((changes, outcome))
        };
        // Records that wait go first, so that the log keeps the order of events.
        self.0.log.flush().await?;
        let committed = self.0.log.catalog().commit(with_record).await?;
        self.close(Outcome::Ok);
        Ok(committed)
    }

    fn close(&self, outcome: Outcome) -> Option<Record> {
        let record = Record { outcome, ..lock(&self.0.record).take()? };
        self.0.log.metrics.count(&record, self.0.started.elapsed());
        Some(record)
    }
}

fn outcome_of<T>(result: &Result<T>) -> Outcome {
    match result.as_ref().map_err(crate::Error::fault) {
        Ok(_) => Outcome::Ok,
        Err(Fault::Denied | Fault::Unauthenticated | Fault::Throttled { .. }) => Outcome::Denied,
        Err(Fault::Cancelled) => Outcome::Cancelled,
        Err(_) => Outcome::Failed,
    }
}
