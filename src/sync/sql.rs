//! Polls three queries on PostgreSQL or MariaDB. What a query gives is the truth at that moment, so no versions are needed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sqlx::{AssertSqlSafe, Column, ColumnIndex, Connection, Decode, MySqlConnection, PgConnection};
use url::Url;

use super::Reading;
use super::network::{CONNECT_TIME, failed, is_loopback, within};
use super::rows::{Row, Table};
use super::settings::{Shared, Sql};
use crate::Result;
use crate::error::refuse;

/// A transaction that commits later than this after its rows' `updated_at` waits for the next full read.
const OVERLAP_SECONDS: u64 = 5;
const QUERY_TIME: Duration = Duration::from_secs(60);

pub struct Poller {
    database: Database,
    /// For each table, the newest `updated_at` so far.
    newest: [Option<String>; 3],
    /// When the last read began, and the last full one.
    began: Option<(Instant, Instant)>,
    /// Both as they were before the last read.
    earlier: Progress,
}

type Progress = ([Option<String>; 3], Option<(Instant, Instant)>);

enum Database {
    Postgres(PgConnection),
    Maria(MySqlConnection),
}

pub fn check(settings: &Sql) -> Result<()> {
    parse_url(settings).map(drop)
}

fn parse_url(settings: &Sql) -> Result<Url> {
    let url = Url::parse(&settings.url)
        .ok()
        .filter(|url| ["postgres", "postgresql", "mysql", "mariadb"].contains(&url.scheme()));
    let Some(url) = url else { refuse!("the url must start with postgres://, mysql:// or mariadb://") };
    let is_verified = url
        .query_pairs()
        .filter(|(name, _)| ["sslmode", "ssl-mode"].contains(&&**name))
        .last()
        .is_some_and(|(_, mode)| ["verify-full", "verify_identity"].contains(&mode.to_lowercase().as_str()));
    let mut hosts = url
        .query_pairs()
        .filter(|(name, _)| name.starts_with("host"))
        .map(|(_, host)| host)
        .chain(url.host_str().map(Into::into));
    if !is_verified && !hosts.all(|host| is_loopback(&host) || host.starts_with(['/', '%'])) {
        refuse!(
            "a database that is not on loopback needs sslmode=verify-full, or ssl-mode=verify_identity for MariaDB"
        );
    }
    Ok(url)
}

impl Poller {
    pub async fn connect(settings: &Sql, shared: &Shared) -> Result<Self> {
        let mut url = parse_url(settings)?;
        let is_postgres = url.scheme().starts_with("postgres");
        if let Some(path) = &shared.ca_file {
            url.query_pairs_mut()
                .append_pair(if is_postgres { "sslrootcert" } else { "ssl-ca" }, &path.to_string_lossy());
        }
        let connect = async {
            match is_postgres {
                true => PgConnection::connect(url.as_str()).await.map(Database::Postgres),
                false => MySqlConnection::connect(url.as_str()).await.map(Database::Maria),
            }
            .map_err(failed)
        };
        Ok(Self {
            database: within(CONNECT_TIME, connect).await?,
            newest: Default::default(),
            began: None,
            earlier: Default::default(),
        })
    }

    /// For a read that was not applied, so that the next one covers it.
    pub fn take_back(&mut self) {
        (self.newest, self.began) = self.earlier.clone();
    }

    pub async fn read(&mut self, source: &Arc<str>, settings: &Sql, shared: &Shared) -> Result<Reading> {
        let (now, recent) = (Instant::now(), self.began.filter(|(_, in_full)| in_full.elapsed() < settings.reconcile));
        self.earlier = (self.newest.clone(), self.began);
        let mut reading = Reading { is_whole: recent.is_none(), ..Reading::default() };
        let queries = [("roles", &settings.roles), ("parties", &settings.parties), ("links", &settings.links)];
        for ((table, (name, query)), newest) in Table::ALL.into_iter().zip(queries).zip(&mut self.newest) {
            // The database's clock covers commits that are a little late, and a row that is dated in the future. The
            // newest time covers writers whose clock or zone is not the database's.
            let condition = recent.zip(newest.as_ref()).map_or("1 = 1".into(), |((last, _), newest)| {
                let seconds = last.elapsed().as_secs() + OVERLAP_SECONDS;
                format!("updated_at > '{newest}' OR updated_at >= CURRENT_TIMESTAMP - INTERVAL '{seconds}' SECOND")
            });
            let sql = format!(
                "SELECT * FROM ({}\n) AS q WHERE {condition} ORDER BY updated_at",
                query.trim().trim_end_matches(';')
            );
            let rows = within(QUERY_TIME, self.database.query(sql))
                .await
                .map_err(|error| error.at(format!("the query of {name}")))?;
            let required = if table == Table::Links { &["role_id", "valid"][..] } else { &["id", "name", "valid"] };
            let attributes = shared.attributes.iter().filter(|_| table == Table::Parties).map(String::as_str);
            if let Some(missing) = required
                .iter()
                .copied()
                .chain(attributes)
                .find(|column| !rows.columns.is_empty() && !rows.columns.contains(&column.to_lowercase()))
            {
                refuse!("the query of {name} has no column {missing}");
            }
            let is_a_time = |text: &&String| text.bytes().all(|byte| byte.is_ascii_digit() || b" -+:.".contains(&byte));
            if let Some(last) = rows.rows.iter().rev().find_map(|row| row.get("updated_at").filter(is_a_time)) {
                *newest = Some(last.clone());
            }
            for row in &rows.rows {
                match table.update(source, shared, row, false, None) {
                    Ok(update) => reading.updates.push(update),
                    Err(problem) => reading.problems.push(format!("{name}: {problem}")),
                }
            }
        }
        self.began = Some((now, recent.map_or(now, |(_, in_full)| in_full)));
        Ok(reading)
    }
}

struct Rows {
    /// Empty if there are no rows.
    columns: Vec<String>,
    rows: Vec<Row>,
}

impl Database {
    /// With no parameters, both send every type as text.
    async fn query(&mut self, sql: String) -> Result<Rows> {
        let query = sqlx::raw_sql(AssertSqlSafe(sql));
        Ok(match self {
            Self::Postgres(connection) => as_text(&query.fetch_all(connection).await.map_err(failed)?),
            Self::Maria(connection) => as_text(&query.fetch_all(connection).await.map_err(failed)?),
        })
    }
}

fn as_text<R: sqlx::Row>(rows: &[R]) -> Rows
where
    usize: ColumnIndex<R>,
    for<'r> Option<&'r str>: Decode<'r, R::Database>,
{
    let columns: Vec<String> =
        rows.iter().take(1).flat_map(R::columns).map(|column| column.name().to_lowercase()).collect();
    let cells = |row: &R| {
        let cell = |(at, name): (usize, &String)| {
            Some((name.clone(), row.try_get_unchecked::<Option<&str>, _>(at).ok()??.to_owned()))
        };
        columns.iter().enumerate().filter_map(cell).collect()
    };
    Rows { rows: rows.iter().map(cells).collect(), columns }
}
