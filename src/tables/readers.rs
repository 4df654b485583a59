//! Which snapshots this process is reading. It counts its own readers in memory, and tells other processes through
//! pins in the catalog, which outlive a crash by two minutes at most.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use chrono::Utc;

use super::Tables;
use crate::catalog::{Pin, Storage, Table};
use crate::error::lock;
use crate::{Error, Result};

const PIN_SECONDS: i64 = 120;
/// Tickets are redeemed by any gateway, so their pins belong to none.
const TICKETS: &str = "tickets";

pub struct Readers {
    holder: String,
    /// By table id and version.
    held: Mutex<HashMap<(String, u64), Held>>,
    /// Held while pins are written, so that a removal cannot overtake a renewal.
    writing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Held {
    hold: Hold,
    until: i64,
    tickets_until: i64,
    was_used: bool,
}

/// Keeps a snapshot's files until it is dropped.
#[derive(Clone, Default)]
pub struct Hold(Arc<()>);

impl Held {
    fn is_read(&self) -> bool {
        Arc::strong_count(&self.hold.0) > 1
    }
}

impl Readers {
    pub fn new() -> Result<Self> {
        Ok(Self { holder: cloakroom_keys::random_id()?, held: Mutex::default(), writing: Default::default() })
    }

    /// Whether a reader in any process holds a version of a table before this one.
    pub fn needs(&self, pins: &[Pin], table: &Table, before: u64) -> bool {
        let concerns = |id: &str, version: &u64| id == table.id && *version < before;
        // A ticket for a version that can no longer be read holds nothing.
        let counts = |pin: &Pin| {
            pin.holder != self.holder && !(pin.holder.starts_with(TICKETS) && pin.version < table.oldest_version)
        };
        pins.iter().any(|pin| counts(pin) && concerns(&pin.table_id, &pin.version))
            || lock(&self.held).iter().any(|((id, version), held)| held.is_read() && concerns(id, version))
    }
}

impl Tables {
    /// Fails with a conflict if the snapshot's files are gone already.
    pub async fn hold(&self, table: &Table) -> Result<Hold> {
        if !matches!(table.storage, Storage::Stored(_)) {
            return Ok(Hold::default());
        }
        let (key, now) = ((table.id.clone(), table.version), Utc::now().timestamp());
        let enter = || {
            let mut held = lock(&self.readers.held);
            let held = held.entry(key.clone()).or_default();
            held.was_used = true;
            (held.hold.clone(), held.until > now + PIN_SECONDS / 4)
        };
        let (hold, is_pinned) = enter();
        let mut state = self.catalog.last_seen();
        if !is_pinned {
            let _writing = self.readers.writing.lock().await;
            if !enter().1 {
                self.catalog.put_pins(&[pin(&self.readers.holder, &key, now + PIN_SECONDS)]).await?;
                lock(&self.readers.held).entry(key).or_default().until = now + PIN_SECONDS;
            }
            state = self.catalog.state().await?;
        }
        let is_kept = |now: &Arc<Table>| now.id == table.id && now.oldest_version <= table.version;
        match state.tables.get(&table.name).is_some_and(is_kept) {
            true => Ok(hold),
            false => Err(Error::Conflict(format!("the table {}", table.name))),
        }
    }

    /// Keeps a snapshot that the caller holds for tickets, which last until `until`.
    pub async fn hold_for_tickets(&self, table: &Table, until: i64) -> Result<()> {
        let key = (table.id.clone(), table.version);
        if lock(&self.readers.held).get(&key).is_some_and(|held| held.tickets_until < until) {
            let (holder, until) = (format!("{TICKETS} {}", self.readers.holder), until + PIN_SECONDS);
            self.catalog.put_pins(&[pin(&holder, &key, until)]).await?;
            lock(&self.readers.held).entry(key).or_default().tickets_until = until;
        }
        Ok(())
    }

    /// Renews the pins of long readers, and removes those that nobody used since the last call, or all idle ones.
    pub async fn tend_pins(&self, release_all: bool) -> Result<()> {
        let (_writing, now, mut pins) = (self.readers.writing.lock().await, Utc::now().timestamp(), Vec::new());
        lock(&self.readers.held).retain(|key, held| {
            let stays = !release_all && (std::mem::take(&mut held.was_used) || held.is_read());
            if held.until > 0 && (!stays || held.until < now + PIN_SECONDS / 2) {
                pins.push(pin(&self.readers.holder, key, if stays { now + PIN_SECONDS } else { 0 }));
            }
            stays
        });
        if !pins.is_empty() {
            self.catalog.put_pins(&pins).await?;
        }
        for Pin { table_id, version, until, .. } in pins.into_iter().filter(|pin| pin.until > 0) {
            lock(&self.readers.held).entry((table_id, version)).or_default().until = until;
        }
        Ok(())
    }
}

fn pin(holder: &str, (table_id, version): &(String, u64), until: i64) -> Pin {
    Pin { holder: holder.to_owned(), table_id: table_id.clone(), version: *version, until }
}
