//! Counters of what each quota has given out today.

use super::Catalog;
use crate::Result;

impl Catalog {
    /// Moves a counter, with no writer in between. `decide` gets its value for `day`, and gives the new one.
    pub async fn update_usage<T>(&self, counter: &str, day: i64, decide: impl FnOnce(u64) -> (u64, T)) -> Result<T> {
        let id = hex::encode(&self.last_seen().subkey("usage").sign(counter.as_bytes())[..16]);
        let mut transaction = self.database.write().await?;
        // A gateway whose clock is behind counts against the later day, and does not start it anew.
        let stored = sqlx::query_as("SELECT day, used FROM usage WHERE id = $1 AND day >= $2").bind(&id).bind(day);
        let (day, used): (i64, i64) = stored.fetch_all(&mut transaction.connection).await?.pop().unwrap_or((day, 0));
        let (used, outcome) = decide(used as u64);
        sqlx::query("INSERT INTO usage VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET day = $2, used = $3")
            .bind(&id)
            .bind(day)
            .bind(used as i64)
            .execute(&mut transaction.connection)
            .await?;
        transaction.commit().await.map(|()| outcome)
    }
}
