//! The latest commits' changes, by which a process catches up without reading the whole catalog. Each entry is sealed
//! to the head's seal before it, so entries that were edited, dropped or reordered only cause a full read.

use cloakroom_keys::Key;
use serde::{Deserialize, Serialize};
use sqlx::AnyConnection;

use super::{Record, RecordId};
use crate::Result;

const ENTRIES_KEPT: i64 = 256;
const LARGEST_ENTRY: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// A record that was put, or the id of one that was removed.
    pub changes: Vec<std::result::Result<Record, RecordId>>,
    /// Of all records, after these changes.
    pub digest: [u8; 32],
}

pub async fn append(connection: &mut AnyConnection, key: &Key, seal_before: &[u8], entry: &Entry) -> Result<()> {
    let json = serde_json::to_vec(entry)?;
    // Older entries would keep a source's secrets, or traces of an erased person's rows.
    if entry.changes.iter().any(|change| matches!(change, Err(RecordId::Source(_)) | Ok(Record::Erased(..)))) {
        sqlx::query("DELETE FROM journal").execute(connection).await?;
    } else if json.len() <= LARGEST_ENTRY {
        let insert = "INSERT INTO journal SELECT coalesce(max(number), 0) + 1, $1, $2 FROM journal";
        sqlx::query(insert)
            .bind(hex::encode(seal_before))
            .bind(key.seal(seal_before, &json)?)
            .execute(&mut *connection)
            .await?;
        let trim = sqlx::query("DELETE FROM journal WHERE number <= (SELECT max(number) FROM journal) - $1");
        trim.bind(ENTRIES_KEPT).execute(connection).await?;
    }
    Ok(())
}

/// What was written since the head had this seal, still sealed.
pub async fn since(connection: &mut AnyConnection, seal: &[u8]) -> Result<Vec<Vec<u8>>> {
    let later = "SELECT body FROM journal WHERE number >= (SELECT max(number) FROM journal WHERE seal_before = $1) ORDER BY number";
    Ok(sqlx::query_scalar(later).bind(hex::encode(seal)).fetch_all(connection).await?)
}

pub fn open(key: &Key, seal_before: &[u8], sealed: &[u8]) -> Option<Entry> {
    serde_json::from_slice(&key.open(seal_before, sealed).ok()?).ok()
}
