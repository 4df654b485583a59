//! The audit log's storage: numbered lines in encrypted blocks, where each block's link is a MAC over its content and
//! the link before it. A sealed head names the last link, so a cut is noticed too.

use std::ops::Range;

use cloakroom_keys::Key;
use futures::TryStreamExt;
use sqlx::AnyConnection;

use super::{Catalog, State};
use crate::{Error, Result};

const VERSION: &[u8] = b"cloakroom audit 1";
const FIRST_LINK: [u8; 32] = [0; 32];
/// The lines that `verify` reads in one transaction.
const STRETCH: u64 = 1 << 16;

/// Lines that each end in a line feed.
pub type Lines = Vec<u8>;

pub struct Verified {
    pub records: u64,
    pub last_link: String,
}

pub struct Ledger {
    bodies: Key,
    links: Key,
    head: Key,
}

/// `first`, `count`, `at`, `body` and `link`.
type Block = (i64, i64, i64, Vec<u8>, Vec<u8>);

impl Catalog {
    pub async fn append_lines(&self, lines: &[u8]) -> Result<()> {
        let mut transaction = self.database.write().await?;
        self.ledger.append(&mut transaction.connection, lines).await?;
        transaction.commit().await
    }

    pub async fn count_lines(&self) -> Result<u64> {
        Ok(self.ledger_head().await?.0 - 1)
    }

    /// Gives `visit` exactly the lines of these numbers, which start at 1, each verified and after its number.
    pub async fn read_lines(&self, numbers: Range<u64>, visit: &mut (dyn FnMut(u64, &[u8]) + Send)) -> Result<()> {
        self.read_linked(numbers, visit).await.map(drop)
    }

    pub async fn verify_lines(&self) -> Result<Verified> {
        let ((next, link), mut last) = (self.ledger_head().await?, FIRST_LINK.to_vec());
        for first in (1..next).step_by(STRETCH as usize) {
            last = self.read_linked(first..next.min(first + STRETCH), &mut |_, _| {}).await?;
        }
        let mut transaction = self.database.read().await?;
        let (next_now, _) = self.ledger.read_head(&mut transaction.connection).await?;
        let stray = sqlx::query("SELECT first FROM audit WHERE first < 1 OR first >= $1 LIMIT 1").bind(next_now as i64);
        let has_stray = !stray.fetch_all(&mut transaction.connection).await?.is_empty();
        transaction.commit().await?;
        if last != link || has_stray {
            return Err(damaged_at(next));
        }
        Ok(Verified { records: next - 1, last_link: hex::encode(link) })
    }

    async fn ledger_head(&self) -> Result<(u64, Vec<u8>)> {
        let mut transaction = self.database.read().await?;
        let head = self.ledger.read_head(&mut transaction.connection).await?;
        transaction.commit().await.map(|()| head)
    }

    /// Gives the link of the last block.
    async fn read_linked(&self, numbers: Range<u64>, visit: &mut (dyn FnMut(u64, &[u8]) + Send)) -> Result<Vec<u8>> {
        let mut transaction = self.database.read().await?;
        let before = sqlx::query_as("SELECT first, link FROM audit WHERE first <= $1 ORDER BY first DESC LIMIT 2");
        let before: Vec<(i64, Vec<u8>)> =
            before.bind(numbers.start as i64).fetch_all(&mut transaction.connection).await?;
        let mut next = before.first().map_or(1, |(first, _)| *first);
        let mut last = before.get(1).map_or(FIRST_LINK.to_vec(), |(_, link)| link.clone());
        let blocks = "SELECT first, count, at, body, link FROM audit WHERE first >= $1 AND first < $2 ORDER BY first";
        let mut blocks =
            sqlx::query_as::<_, Block>(blocks).bind(next).bind(numbers.end as i64).fetch(&mut transaction.connection);
        while let Some((first, count, at, body, link)) = blocks.try_next().await? {
            let place = place(first, count, at);
            let is_linked =
                first == next && self.ledger.links.verify(&[&last, &place[..], &body].concat(), &link).is_ok();
            let clear = self.ledger.bodies.open(&place, &body).ok().filter(|_| is_linked);
            let clear = clear.ok_or_else(|| damaged_at(next as u64))?;
            let lines = (first as u64..).zip(clear.split_inclusive(|&byte| byte == b'\n'));
            lines.filter(|(number, _)| numbers.contains(number)).for_each(|(number, line)| visit(number, line));
            (next, last) = (first + count, link);
        }
        drop(blocks);
        transaction.commit().await?;
        if (next as u64) < numbers.end { Err(damaged_at(next as u64)) } else { Ok(last) }
    }
}

impl Ledger {
    pub fn new(state: &State) -> Self {
        let [bodies, links, head] = ["audit bodies", "audit links", "audit head"].map(|purpose| state.subkey(purpose));
        Self { bodies, links, head }
    }

    pub async fn start(&self, connection: &mut AnyConnection) -> Result<()> {
        self.write_head(connection, "INSERT INTO audit_head VALUES ($1, $2, $3)", 1, &FIRST_LINK).await
    }

    /// In a transaction that holds the write lock.
    pub async fn append(&self, connection: &mut AnyConnection, lines: &[u8]) -> Result<()> {
        let (first, last) = self.read_head(connection).await?;
        let (first, count) = (first as i64, memchr::memchr_iter(b'\n', lines).count() as i64);
        let at = chrono::Utc::now().timestamp();
        let place = place(first, count, at);
        let body = self.bodies.seal(&place, lines)?;
        let link = self.links.sign(&[&last, &place[..], &body].concat());
        let insert = sqlx::query("INSERT INTO audit VALUES ($1, $2, $3, $4, $5)").bind(first).bind(count).bind(at);
        insert.bind(body).bind(link.to_vec()).execute(&mut *connection).await?;
        self.write_head(connection, "UPDATE audit_head SET next = $1, link = $2, seal = $3", first + count, &link).await
    }

    async fn read_head(&self, connection: &mut AnyConnection) -> Result<(u64, Vec<u8>)> {
        let heads: Vec<(i64, Vec<u8>, Vec<u8>)> =
            sqlx::query_as("SELECT next, link, seal FROM audit_head").fetch_all(connection).await?;
        match &heads[..] {
            [(next, link, seal)] if self.head.verify(&head(*next, link), seal).is_ok() => {
                Ok((*next as u64, link.clone()))
            }
            _ => Err(Error::Tampered("the head of the audit log".into())),
        }
    }

    async fn write_head(
        &self,
        connection: &mut AnyConnection,
        sql: &'static str,
        next: i64,
        link: &[u8],
    ) -> Result<()> {
        let seal = self.head.sign(&head(next, link)).to_vec();
        sqlx::query(sql).bind(next).bind(link.to_vec()).bind(seal).execute(connection).await?;
        Ok(())
    }
}

fn place(first: i64, count: i64, at: i64) -> Vec<u8> {
    [VERSION, &first.to_be_bytes(), &count.to_be_bytes(), &at.to_be_bytes()].concat()
}

fn head(next: i64, link: &[u8]) -> Vec<u8> {
    [VERSION, &next.to_be_bytes(), link].concat()
}

fn damaged_at(number: u64) -> Error {
    Error::Tampered(format!("the audit log, at record {number},"))
}
