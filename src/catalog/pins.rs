//! Notes of which versions of tables are being read, so that no process deletes their files.

use std::sync::Arc;

use sqlx::AnyConnection;

use super::{Catalog, Change, State};
use crate::Result;

pub struct Pin {
    pub holder: String,
    pub table_id: String,
    pub version: u64,
    /// In seconds since 1970. A pin in the past is no pin.
    pub until: i64,
}

impl Catalog {
    /// Adds, extends or, with a time in the past, removes pins.
    pub async fn put_pins(&self, pins: &[Pin]) -> Result<()> {
        let mut transaction = self.database.write().await?;
        for Pin { holder, table_id, version, until } in pins {
            let put = "INSERT INTO pins VALUES ($1, $2, $3, $4) ON CONFLICT (holder, table_id, version) DO UPDATE SET until = $4";
            let put = sqlx::query(put).bind(holder).bind(table_id).bind(*version as i64).bind(until);
            put.execute(&mut transaction.connection).await?;
        }
        let expired = sqlx::query("DELETE FROM pins WHERE until < $1").bind(chrono::Utc::now().timestamp());
        expired.execute(&mut transaction.connection).await?;
        transaction.commit().await
    }

    /// As `commit`, for changes that depend on who is reading.
    pub async fn commit_with_pins<T>(
        &self,
        decide: impl FnOnce(&Arc<State>, Vec<Pin>) -> Result<(Vec<Change>, T)>,
    ) -> Result<T> {
        self.commit_seeing_pins(true, decide).await
    }
}

pub async fn live(connection: &mut AnyConnection) -> Result<Vec<Pin>> {
    let live = sqlx::query_as("SELECT holder, table_id, version, until FROM pins WHERE until >= $1");
    let rows: Vec<(String, String, i64, i64)> = live.bind(chrono::Utc::now().timestamp()).fetch_all(connection).await?;
    let pin =
        |(holder, table_id, version, until): (_, _, i64, _)| Pin { holder, table_id, version: version as u64, until };
    Ok(rows.into_iter().map(pin).collect())
}
