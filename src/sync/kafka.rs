//! The three tables as Kafka topics, in plain JSON, Kafka Connect's, or Debezium's envelope.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::compute::kernels::cast_utils::string_to_datetime;
use kafka_protocol::records::Record;
use serde_json::Value;

use super::kafka_client::{Broker, Fetched, split_address};
use super::merge::{is_news, link_name};
use super::network::is_loopback;
use super::rows::{Row, Table};
use super::settings::{Kafka, Shared};
use super::{Reading, Update};
use crate::Result;
use crate::error::refuse;

/// Partitions that were added are found by connecting anew.
const CONNECTION_LIFE: Duration = Duration::from_secs(60);

pub struct Consumer {
    leaders: Vec<Broker>,
    connected: Instant,
}

pub fn check(settings: &Kafka) -> Result<()> {
    let hosts = settings.brokers.iter().map(|broker| Ok(split_address(broker)?.0)).collect::<Result<Vec<_>>>()?;
    if hosts.is_empty() || settings.user.is_some() == settings.password.is_empty() {
        refuse!("a Kafka source needs brokers, and a password with its user");
    } else if settings.tls == Some(false) && !hosts.into_iter().all(is_loopback) {
        refuse!("tls = false is for loopback only");
    }
    Ok(())
}

impl Consumer {
    pub async fn connect(settings: &Kafka, shared: &Shared) -> Result<Self> {
        let leaders = Broker::leaders(settings, shared, [&settings.roles, &settings.parties, &settings.links]).await?;
        Ok(Self { leaders, connected: Instant::now() })
    }

    /// With no offsets it reads the topics whole, and keeps only the last word on each row, so that no old state is ever
    /// in force.
    pub async fn read(
        &mut self,
        source: &Arc<str>,
        settings: &Kafka,
        shared: &Shared,
        offsets: &BTreeMap<String, i64>,
    ) -> Result<Reading> {
        if self.connected.elapsed() > CONNECTION_LIFE {
            *self = Self::connect(settings, shared).await?;
        }
        if !offsets.is_empty() {
            return self.read_on(source, settings, shared, offsets).await;
        }
        let (mut whole, mut last) = (Reading { is_whole: true, ..Reading::default() }, BTreeMap::<_, Update>::new());
        loop {
            let reading = self.read_on(source, settings, shared, &whole.offsets).await?;
            for mut update in reading.updates {
                let row = match &update {
                    Update::Entry { key, .. } => (Some(key.clone()), None),
                    Update::Link { id, ends, .. } => (
                        ends.as_ref().filter(|_| id.is_none()).map(|(member, _)| member.clone()),
                        link_name(id.as_deref(), ends.as_ref()),
                    ),
                };
                let (known, was_deleted) =
                    last.get_mut(&row).map_or((None, false), |old| (*old.version(), old.is_deletion()));
                if is_news(*update.version(), known, was_deleted) {
                    *update.version() = update.version().or(known);
                    last.insert(row, update);
                }
            }
            whole.offsets.extend(reading.offsets);
            whole.problems.extend(reading.problems);
            if !reading.is_behind {
                return Ok(Reading { updates: last.into_values().collect(), ..whole });
            }
        }
    }

    async fn read_on(
        &mut self,
        source: &Arc<str>,
        settings: &Kafka,
        shared: &Shared,
        offsets: &BTreeMap<String, i64>,
    ) -> Result<Reading> {
        let fetched =
            futures::future::try_join_all(self.leaders.iter_mut().map(|broker| broker.fetch(offsets))).await?;
        let mut reading = Reading::default();
        for Fetched { topic, place, messages, next_offset, is_behind } in fetched.into_iter().flatten() {
            let tables = Table::ALL.into_iter().zip([&settings.roles, &settings.parties, &settings.links]);
            for (table, message) in tables
                .filter(|(_, name)| **name == topic)
                .flat_map(|(table, _)| messages.iter().map(move |message| (table, message)))
            {
                match update(table, source, shared, message) {
                    Ok(update) => reading.updates.push(update),
                    Err(problem) => reading.problems.push(format!("{place}, at offset {}: {problem}", message.offset)),
                }
            }
            reading.is_behind |= is_behind;
            reading.offsets.insert(place, next_offset);
        }
        Ok(reading)
    }
}

fn update(
    table: Table,
    source: &Arc<str>,
    shared: &Shared,
    message: &Record,
) -> std::result::Result<Update, &'static str> {
    let key = message
        .key
        .as_deref()
        .map(|key| json(key).unwrap_or_else(|| String::from_utf8_lossy(key).into()))
        .unwrap_or_default();
    let value = message
        .value
        .as_deref()
        .filter(|value| !value.is_empty())
        .map(json)
        .unwrap_or(Some(Value::Null))
        .ok_or("the message is not JSON")?;
    let is_envelope = value.get("op").is_some() && (value.get("after").is_some() || value.get("before").is_some());
    let (content, is_deleted) = match value["op"].as_str().filter(|_| is_envelope) {
        Some("d") => (&value["before"], true),
        Some("c" | "u" | "r") => (&value["after"], false),
        Some(_) => return Err("a truncation, or another event that is no row, is not followed"),
        None => (&value, value.is_null() || value["__deleted"] == "true"),
    };
    let mut row = match (cells(content), cells(&key), text(&key)) {
        (row, key, _) if !key.is_empty() => {
            if is_deleted {
                key
            } else {
                key.into_iter().chain(row).collect()
            }
        }
        (row, _, Some(id)) => [("id".into(), id)].into_iter().chain(row).collect(),
        (row, ..) => row,
    };
    // A link is known by what its tombstone will name, which is the key.
    if table == Table::Links && key.get("role_id").is_some() && key.get("id").is_none() {
        row.remove("id");
    }
    if !is_deleted
        && !content.as_object().is_some_and(|content| content.keys().any(|name| name.eq_ignore_ascii_case("valid")))
    {
        return Err("the message has no `valid`");
    }
    let version = row
        .get("updated_at")
        .filter(|_| !is_deleted)
        .map(|time| microseconds(time).ok_or("updated_at is no time"))
        .transpose()?;
    table.update(source, shared, &row, is_deleted, version)
}

/// Without Kafka Connect's wrapping.
fn json(bytes: &[u8]) -> Option<Value> {
    let mut value: Value = serde_json::from_slice(bytes).ok()?;
    Some(if value.get("payload").is_some() && (value.get("schema").is_some() || value.as_object()?.len() == 1) {
        value["payload"].take()
    } else {
        value
    })
}

fn cells(value: &Value) -> Row {
    value
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(name, value)| Some((name.to_lowercase(), text(value)?)))
        .collect()
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned).or_else(|| (value.is_number() || value.is_boolean()).then(|| value.to_string()))
}

/// Connectors send seconds, milliseconds, microseconds or nanoseconds, which the size tells apart in our age.
fn microseconds(time: &str) -> Option<i64> {
    match time.parse::<i64>() {
        Ok(seconds @ ..100_000_000_000) => Some(seconds.saturating_mul(1_000_000)),
        Ok(milliseconds @ ..100_000_000_000_000) => Some(milliseconds * 1000),
        Ok(microseconds @ ..100_000_000_000_000_000) => Some(microseconds),
        Ok(nanoseconds) => Some(nanoseconds / 1000),
        Err(_) => string_to_datetime(&chrono::Utc, time).ok().map(|time| time.timestamp_micros()),
    }
}
