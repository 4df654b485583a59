//! Connections to the catalog's database, and all that differs between SQLite and PostgreSQL.

use std::path::Path;

use futures::TryStreamExt;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::{AnyConnection, Connection, Row};
use tokio::sync::{Mutex, MutexGuard};
use zeroize::Zeroizing;

use crate::Result;

struct Dialect {
    settings: &'static str,
    /// Everything that it reads is from one moment.
    begin_read: &'static str,
    /// Takes the one write lock at once, so that what a commit reads cannot change under it.
    begin_write: &'static str,
    any_table: &'static str,
    bytes: &'static str,
}

const SQLITE: Dialect = Dialect {
    settings: "PRAGMA busy_timeout = 60000; PRAGMA synchronous = FULL; PRAGMA trusted_schema = OFF; PRAGMA secure_delete = ON",
    begin_read: "BEGIN",
    begin_write: "BEGIN IMMEDIATE",
    any_table: "SELECT 1 FROM sqlite_master LIMIT 1",
    bytes: "BLOB",
};

const POSTGRES: Dialect = Dialect {
    // The last one frees the write lock of a gateway that froze.
    settings: "SET synchronous_commit = on; SET lock_timeout = '60s'; SET idle_in_transaction_session_timeout = '45s'",
    begin_read: "BEGIN ISOLATION LEVEL REPEATABLE READ",
    begin_write: "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(7164223580174462831)",
    any_table: "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename IN ('head', 'records')",
    bytes: "BYTEA",
};

const TABLES: &str = "\
    CREATE TABLE head (format BIGINT NOT NULL, keyring BYTES NOT NULL, seal BYTES NOT NULL);
    CREATE TABLE records (id TEXT PRIMARY KEY, body BYTES NOT NULL);
    CREATE TABLE journal (number BIGINT PRIMARY KEY, seal_before TEXT NOT NULL, body BYTES NOT NULL);
    CREATE INDEX journal_by_seal ON journal (seal_before);
    CREATE TABLE audit_head (next BIGINT NOT NULL, link BYTES NOT NULL, seal BYTES NOT NULL);
    CREATE TABLE audit (
        first BIGINT PRIMARY KEY, count BIGINT NOT NULL, at BIGINT NOT NULL, body BYTES NOT NULL, link BYTES NOT NULL);
    CREATE TABLE usage (id TEXT PRIMARY KEY, day BIGINT NOT NULL, used BIGINT NOT NULL);
    CREATE TABLE pins (
        holder TEXT, table_id TEXT, version BIGINT, until BIGINT NOT NULL, PRIMARY KEY (holder, table_id, version))";

/// What a backup has, and whether each column is a number, text or bytes.
const COPIED: [(&str, &str); 5] =
    [("head", "nbb"), ("records", "tb"), ("audit_head", "nbb"), ("audit", "nnnbb"), ("usage", "tnn")];

pub struct Database {
    url: Zeroizing<String>,
    dialect: &'static Dialect,
    /// Apart, so that a check of the policy never waits for a commit's sync.
    reader: Mutex<Option<AnyConnection>>,
    writer: Mutex<Option<AnyConnection>>,
}

/// A connection in a transaction. Dropped before `commit`, it is closed, which rolls back; so a cancelled or failed
/// call never leaves a connection in an unknown state.
pub struct Transaction<'a> {
    pub connection: AnyConnection,
    slot: MutexGuard<'a, Option<AnyConnection>>,
}

impl Database {
    pub fn in_file(file: &Path) -> Result<Self> {
        let path = std::path::absolute(file)?;
        let url = format!("sqlite:{}", percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC));
        Ok(Self::new(&url, &SQLITE))
    }

    pub fn in_postgres(url: &str) -> Self {
        Self::new(url, &POSTGRES)
    }

    fn new(url: &str, dialect: &'static Dialect) -> Self {
        sqlx::any::install_default_drivers();
        Self { url: url.to_owned().into(), dialect, reader: Mutex::default(), writer: Mutex::default() }
    }

    pub async fn read(&self) -> Result<Transaction<'_>> {
        self.begin(&self.reader, self.dialect.begin_read).await
    }

    pub async fn write(&self) -> Result<Transaction<'_>> {
        self.begin(&self.writer, self.dialect.begin_write).await
    }

    /// The head's seal, in one round trip. `None` on any failure, which a full read then meets again.
    pub async fn seal(&self) -> Option<Vec<u8>> {
        let mut slot = self.reader.lock().await;
        let mut connection = slot.take()?;
        let mut seals = sqlx::query_scalar("SELECT seal FROM head").fetch_all(&mut connection).await.ok()?;
        *slot = Some(connection);
        seals.pop().filter(|_| seals.is_empty())
    }

    pub async fn has_keyring(&self) -> Result<bool> {
        let mut transaction = self.read().await?;
        let found = self.has_tables(&mut transaction).await?;
        transaction.commit().await.map(|()| found)
    }

    /// A transaction in which the tables are made; `None` if another process got there first.
    pub async fn create(&self) -> Result<Option<Transaction<'_>>> {
        // With a write-ahead log, a commit is one sync, and readers never wait.
        self.on_sqlite("PRAGMA journal_mode = WAL").await?;
        let mut transaction = self.write().await?;
        if self.has_tables(&mut transaction).await? {
            return transaction.commit().await.map(|()| None);
        }
        let tables = sqlx::AssertSqlSafe(TABLES.replace("BYTES", self.dialect.bytes));
        sqlx::raw_sql(tables).execute(&mut transaction.connection).await?;
        Ok(Some(transaction))
    }

    /// Moves SQLite's log into `catalog.db`, so that a copy of that one file has every key, and the log none that was destroyed.
    pub async fn consolidate(&self) -> Result<()> {
        self.on_sqlite("PRAGMA wal_checkpoint(TRUNCATE)").await
    }

    /// Becomes a copy of `source` as it is at one moment, all or nothing. False if it is a catalog already.
    pub async fn copy_from(&self, source: &Self) -> Result<bool> {
        let Some(mut into) = self.create().await? else { return Ok(false) };
        let mut from = source.read().await?;
        for (table, kinds) in COPIED {
            let marks = (1..=kinds.len()).map(|number| format!("${number}")).collect::<Vec<_>>().join(", ");
            let mut rows =
                sqlx::query(sqlx::AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(&mut from.connection);
            while let Some(row) = rows.try_next().await? {
                let mut insert = sqlx::query(sqlx::AssertSqlSafe(format!("INSERT INTO {table} VALUES ({marks})")));
                for (at, kind) in kinds.chars().enumerate() {
                    insert = match kind {
                        'n' => insert.bind(row.try_get::<i64, _>(at)?),
                        't' => insert.bind(row.try_get::<String, _>(at)?),
                        _ => insert.bind(row.try_get::<Vec<u8>, _>(at)?),
                    };
                }
                insert.execute(&mut into.connection).await?;
            }
        }
        from.commit().await?;
        into.commit().await.map(|()| true)
    }

    /// Closes it as one file, which can be read with no others beside it.
    pub async fn close_whole(&self) -> Result<()> {
        self.close().await?;
        self.on_sqlite("PRAGMA journal_mode = DELETE").await?;
        self.close().await
    }

    pub async fn close(&self) -> Result<()> {
        for slot in [&self.reader, &self.writer] {
            if let Some(connection) = slot.lock().await.take() {
                connection.close().await?;
            }
        }
        Ok(())
    }

    async fn has_tables(&self, transaction: &mut Transaction<'_>) -> Result<bool> {
        Ok(!sqlx::query(self.dialect.any_table).fetch_all(&mut transaction.connection).await?.is_empty())
    }

    async fn on_sqlite(&self, pragma: &'static str) -> Result<()> {
        if self.url.starts_with("sqlite:") {
            let Transaction { connection, mut slot } = self.begin(&self.writer, pragma).await?;
            *slot = Some(connection);
        }
        Ok(())
    }

    async fn begin<'a>(&self, slot: &'a Mutex<Option<AnyConnection>>, begin: &'static str) -> Result<Transaction<'a>> {
        let mut slot = slot.lock().await;
        // The server may have restarted since the connection was last used.
        if let Some(mut connection) = slot.take()
            && sqlx::raw_sql(begin).execute(&mut connection).await.is_ok()
        {
            return Ok(Transaction { connection, slot });
        }
        let mut connection = AnyConnection::connect(&self.url).await?;
        sqlx::raw_sql(self.dialect.settings).execute(&mut connection).await?;
        sqlx::raw_sql(begin).execute(&mut connection).await?;
        Ok(Transaction { connection, slot })
    }
}

impl Transaction<'_> {
    pub async fn commit(self) -> Result<()> {
        let Self { mut connection, mut slot } = self;
        sqlx::raw_sql("COMMIT").execute(&mut connection).await?;
        *slot = Some(connection);
        Ok(())
    }
}
