//! `audit`: queries on `audit_log`, and the check of its chain.

use std::io::{self, Write};
use std::time::Duration;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use futures::{StreamExt, TryStreamExt, stream};

use super::arguments::Audit;
use super::backend::Backend;
use super::render;
use crate::error::refuse;
use crate::{Gateway, Outcome, Parameter, Result, Rows, Script, Verified};

/// Following is itself recorded, and would otherwise show itself without end.
const NOT_FOLLOWING: &str =
    "NOT coalesce(outcome = 'ok' AND tables = ['audit_log'] AND statement LIKE '%sequence BETWEEN ? AND ?%', false)";

pub async fn verify(gateway: &Gateway) -> Result<()> {
    let Verified { records, last_link } = gateway.verify_audit().await?;
    Ok(writeln!(io::stdout(), "The audit log is whole: {records} records, and the last link is {last_link}")?)
}

pub async fn search(backend: Backend, audit: Audit) -> Result<()> {
    let (follows, rendering) = (audit.follow, audit.output);
    let end = if follows { newest(&backend, 0).await? } else { i64::MAX };
    let Rows { schema, batches } = matching(&backend, &audit, 1..=end, audit.last).await?;
    if !follows {
        return render::rows(Rows { schema, batches }, rendering).await;
    }
    let later = stream::try_unfold((backend, audit, end), async |(backend, audit, seen)| {
        let mut end = seen;
        // One more is the record of the last query.
        while end <= seen + 1 {
            tokio::time::sleep(Duration::from_millis(if matches!(backend, Backend::Local(..)) { 200 } else { 1000 }))
                .await;
            end = newest(&backend, seen).await?;
        }
        Ok::<_, crate::Error>(Some((
            matching(&backend, &audit, seen + 1..=end, None).await?.batches,
            (backend, audit, end),
        )))
    });
    render::rows_as_they_come(Rows { schema, batches: batches.chain(later.try_flatten()).boxed() }, rendering).await
}

async fn matching(
    backend: &Backend,
    audit: &Audit,
    numbers: std::ops::RangeInclusive<i64>,
    last: Option<u32>,
) -> Result<Rows> {
    let mut conditions = vec![format!("sequence BETWEEN {} AND {}", numbers.start(), numbers.end())];
    let (mut parameters, filters) = (
        Vec::new(),
        [
            ("\"user\" = lower(?)", &audit.user),
            ("action = ?", &audit.action),
            ("outcome = ?", &audit.outcome),
            ("array_has(tables, lower(?))", &audit.table),
            ("time >= CAST(? AS TIMESTAMP(6))", &audit.since),
            ("time < CAST(? AS TIMESTAMP(6))", &audit.until),
        ],
    );
    for (condition, value) in filters.into_iter().filter_map(|(condition, value)| Some((condition, value.clone()?))) {
        conditions.push(condition.into());
        parameters.push(Parameter::Text(value));
    }
    if let Some(element) = &audit.value {
        let Backend::Local(_, session) = backend else { refuse!("--value needs the root key; unset CLOAKROOM_URL") };
        let (numbers, is_audited) = session.records_that_show(element, &super::lines::read_all()?).await?;
        if !is_audited {
            super::note!("The values of {element} are not audited now; see ALTER ELEMENT {element} AUDIT VALUES.");
        }
        conditions
            .push(format!("sequence IN (0{})", numbers.iter().map(|number| format!(", {number}")).collect::<String>()));
    }
    conditions.extend(audit.follow.then(|| NOT_FOLLOWING.into()));
    let newest = last.map(|last| format!("ORDER BY sequence DESC LIMIT {last}")).unwrap_or_default();
    query(
        backend,
        &format!(
            "SELECT * FROM (SELECT * FROM audit_log WHERE {} {newest}) ORDER BY sequence",
            conditions.join(" AND ")
        ),
        &parameters,
    )
    .await
}

/// The number of the newest record, which is at least `seen`.
async fn newest(backend: &Backend, seen: i64) -> Result<i64> {
    if let Backend::Local(gateway, _) = backend {
        return Ok(gateway.0.services.tables.catalog.count_lines().await? as i64);
    }
    let sql = format!("SELECT max(sequence) FROM audit_log WHERE sequence BETWEEN {seen} AND {}", i64::MAX);
    let batches: Vec<_> = query(backend, &sql, &[]).await?.batches.try_collect().await?;
    Ok(batches
        .iter()
        .filter_map(|batch| batch.column(0).as_primitive_opt::<Int64Type>())
        .flatten()
        .flatten()
        .fold(seen, i64::max))
}

async fn query(backend: &Backend, sql: &str, parameters: &[Parameter]) -> Result<Rows> {
    match backend.execute(&Script::split(sql)?.bind(parameters)?[0]).await? {
        Outcome::Rows(rows) => Ok(rows),
        Outcome::Done(_) => refuse!("the gateway gave no rows"),
    }
}
