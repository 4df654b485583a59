//! The few Kafka requests that reading a topic takes. There is no consumer group, since offsets live in the catalog.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use bytes::{Buf, Bytes};
use kafka_protocol::error::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use kafka_protocol::records::{Record, RecordBatchDecoder};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::network::{self, Stream, failed, within};
use super::settings::{Kafka, Shared};
use crate::Result;
use crate::error::refuse;

const ANSWER_TIME: Duration = Duration::from_secs(15);
const WAIT_MILLISECONDS: i32 = 100;
const FETCH_BYTES: i32 = 1 << 20;
const LARGEST_ANSWER: u32 = 256 << 20;
const READ_COMMITTED: i8 = 1;
const EARLIEST: i64 = -2;

pub struct Broker {
    stream: Box<dyn Stream>,
    /// The topics and partitions that it leads.
    led: Vec<(String, i32)>,
}

/// What one partition gave.
pub struct Fetched {
    pub topic: String,
    /// `topic/partition`.
    pub place: String,
    pub messages: Vec<Record>,
    pub next_offset: i64,
    pub is_behind: bool,
}

pub fn split_address(address: &str) -> Result<(&str, u16)> {
    address
        .rsplit_once(':')
        .and_then(|(host, port)| Some((host, port.parse().ok()?)))
        .map_or_else(|| refuse!("a broker is written as host:port"), Ok)
}

impl Broker {
    /// The leaders of all partitions of the topics.
    pub async fn leaders(settings: &Kafka, shared: &Shared, topics: [&str; 3]) -> Result<Vec<Self>> {
        let mut first = Err(failed("there is no broker"));
        for address in &settings.brokers {
            if first.is_err() {
                let (host, port) = split_address(address)?;
                first = Self::connect(host, port, settings, shared).await;
            }
        }
        let named = topics.map(|topic| MetadataRequestTopic::default().with_name(Some(name_of(topic))));
        let metadata = first?
            .ask(4, &MetadataRequest::default().with_topics(Some(named.into())).with_allow_auto_topic_creation(false))
            .await?;
        let mut led = BTreeMap::<i32, Vec<_>>::new();
        for topic in metadata.topics {
            let name = topic.name.unwrap_or_default().to_string();
            check(topic.error_code, &name)?;
            topic.partitions.iter().for_each(|partition| {
                led.entry(partition.leader_id.0).or_default().push((name.clone(), partition.partition_index))
            });
        }
        let mut leaders = Vec::new();
        for (id, led) in led {
            let broker = metadata
                .brokers
                .iter()
                .find(|broker| broker.node_id.0 == id)
                .ok_or_else(|| failed("a partition has no leader"))?;
            leaders.push(Self { led, ..Self::connect(&broker.host, broker.port as u16, settings, shared).await? });
        }
        Ok(leaders)
    }

    /// Waits a moment for messages, if there are none.
    pub async fn fetch(&mut self, offsets: &BTreeMap<String, i64>) -> Result<Vec<Fetched>> {
        let (mut wanted, mut starts) = (BTreeMap::<String, Vec<_>>::new(), BTreeMap::new());
        for (topic, partition) in self.led.clone() {
            let place = format!("{topic}/{partition}");
            let start = match offsets.get(&place) {
                Some(&offset) => offset,
                None => self.earliest(&topic, partition).await?,
            };
            starts.insert(place, start);
            wanted.entry(topic).or_default().push(
                FetchPartition::default()
                    .with_partition(partition)
                    .with_fetch_offset(start)
                    .with_partition_max_bytes(FETCH_BYTES),
            );
        }
        let topics = wanted
            .into_iter()
            .map(|(topic, partitions)| FetchTopic::default().with_topic(name_of(&topic)).with_partitions(partitions));
        let request = FetchRequest::default()
            .with_max_wait_ms(WAIT_MILLISECONDS)
            .with_min_bytes(1)
            .with_isolation_level(READ_COMMITTED)
            .with_topics(topics.collect());
        let (answer, mut fetched) = (self.ask(11, &request).await?, Vec::new());
        check(answer.error_code, "the fetch")?;
        for (topic, partition) in answer
            .responses
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|partition| (topic.topic.to_string(), partition)))
        {
            let place = format!("{topic}/{}", partition.partition_index);
            if partition.error_code == ResponseError::OffsetOutOfRange.code() {
                refuse!(
                    "{place} no longer has the next message; add the source again, to read its topics from their start"
                );
            }
            check(partition.error_code, &place)?;
            let (messages, next_offset) =
                committed(partition, starts.get(&place).copied().unwrap_or(0)).map_err(|error| error.at(&place))?;
            let end =
                if partition.last_stable_offset < 0 { partition.high_watermark } else { partition.last_stable_offset };
            fetched.push(Fetched {
                topic,
                place,
                messages,
                next_offset,
                is_behind: next_offset < end && partition.records.as_ref().is_some_and(|records| !records.is_empty()),
            });
        }
        Ok(fetched)
    }

    async fn connect(host: &str, port: u16, settings: &Kafka, shared: &Shared) -> Result<Self> {
        let uses_tls = settings.tls == Some(true) || !network::is_loopback(host);
        let mut broker =
            Self { stream: network::connect(host, port, uses_tls, shared.ca_file.as_deref()).await?, led: Vec::new() };
        if let Some(user) = &settings.user {
            check(
                broker.ask(1, &SaslHandshakeRequest::default().with_mechanism("PLAIN".into())).await?.error_code,
                "the login",
            )?;
            let proof =
                SaslAuthenticateRequest::default().with_auth_bytes(format!("\0{user}\0{}", *settings.password).into());
            check(broker.ask(1, &proof).await?.error_code, "the login")?;
        }
        Ok(broker)
    }

    async fn earliest(&mut self, topic: &str, partition: i32) -> Result<i64> {
        let partitions = vec![ListOffsetsPartition::default().with_partition_index(partition).with_timestamp(EARLIEST)];
        let topics = vec![ListOffsetsTopic::default().with_name(name_of(topic)).with_partitions(partitions)];
        let answer =
            self.ask(2, &ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(topics)).await?;
        let found = answer
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .next()
            .ok_or_else(|| failed("the broker gave no offset"))?;
        check(found.error_code, topic).map(|()| found.offset)
    }

    async fn ask<R: Request>(&mut self, version: i16, request: &R) -> Result<R::Response> {
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_client_id(Some("cloakroom".into()));
        let mut message = Vec::new();
        header
            .encode(&mut message, R::header_version(version))
            .and_then(|()| request.encode(&mut message, version))
            .map_err(failed)?;
        let exchange = async {
            self.stream
                .write_all(&[&(message.len() as u32).to_be_bytes()[..], &message].concat())
                .await
                .map_err(failed)?;
            self.stream.flush().await.map_err(failed)?;
            let len = Some(self.stream.read_u32().await.map_err(failed)?).filter(|&len| len <= LARGEST_ANSWER);
            let mut answer =
                vec![0; len.ok_or_else(|| failed("the answer is not Kafka's, or needs `tls = true`"))? as usize];
            self.stream.read_exact(&mut answer).await.map(|_| Bytes::from(answer)).map_err(failed)
        };
        let mut answer = within(ANSWER_TIME, exchange).await?;
        ResponseHeader::decode(&mut answer, R::Response::header_version(version))
            .and_then(|_| R::Response::decode(&mut answer, version))
            .map_err(failed)
    }
}

/// The messages from `start` on, without those of aborted transactions, and the offset after the last whole batch.
fn committed(partition: &PartitionData, start: i64) -> Result<(Vec<Record>, i64)> {
    let (mut batches, mut messages, mut next) = (partition.records.clone().unwrap_or_default(), Vec::new(), start);
    let (mut aborted, mut aborting) = (partition.aborted_transactions.clone().unwrap_or_default(), HashSet::new());
    // A batch starts with its first offset and its length, and has the distance to its last offset at byte 23.
    while let Some(len) =
        batches.get(8..27).map(|mut header| 12 + header.get_u32() as usize).filter(|&len| len <= batches.len())
    {
        next = next.max((&batches[..8]).get_i64() + i64::from((&batches[23..27]).get_i32()) + 1);
        for record in RecordBatchDecoder::decode(&mut batches.split_to(len)).map_err(failed)?.records {
            aborting.extend(
                aborted
                    .extract_if(.., |aborted| aborted.first_offset <= record.offset)
                    .map(|aborted| aborted.producer_id.0),
            );
            if record.control {
                aborting.remove(&record.producer_id);
            } else if record.offset >= start && !(record.transactional && aborting.contains(&record.producer_id)) {
                messages.push(record);
            }
        }
    }
    Ok((messages, next))
}

fn name_of(topic: &str) -> TopicName {
    TopicName(StrBytes::from_string(topic.to_owned()))
}

fn check(code: i16, place: &str) -> Result<()> {
    ResponseError::try_from_code(code).map_or(Ok(()), |error| Err(failed(error).at(place)))
}
