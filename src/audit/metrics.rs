//! Counts of what the audit log records. They name no user and no table.

use std::fmt::Write;
use std::time::Duration;

use prometheus_client::encoding::{EncodeLabelSet, EncodeLabelValue, LabelValueEncoder};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use serde::Serialize;

use super::Record;
use super::activity::{Action, Outcome};

pub struct Metrics {
    actions: Family<Ending, Counter>,
    seconds: Family<Kind, Histogram, fn() -> Histogram>,
    /// Rows, and values tokenized, detokenized and looked up.
    counts: [Counter; 4],
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Ending {
    action: Named<Action>,
    outcome: Named<Outcome>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Kind {
    action: Named<Action>,
}

/// Spelled as in the log.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Named<T>(T);

impl<T: Serialize> EncodeLabelValue for Named<T> {
    fn encode(&self, encoder: &mut LabelValueEncoder) -> std::fmt::Result {
        encoder.write_str(serde_json::to_string(&self.0).map_err(|_| std::fmt::Error)?.trim_matches('"'))
    }
}

impl Default for Metrics {
    fn default() -> Self {
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.0001, 4.0, 12));
        Self {
            actions: Family::default(),
            seconds: Family::new_with_constructor(histogram),
            counts: Default::default(),
        }
    }
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        registry.register("actions", "Finished actions, as the audit log names them", self.actions.clone());
        registry.register("action_seconds", "How long they took", self.seconds.clone());
        let counts = [
            ("rows", "Rows returned or written"),
            ("tokenized_values", "Values tokenized on request"),
            ("detokenized_values", "Values detokenized on request"),
            ("looked_up_values", "Values given to lookup()"),
        ];
        for ((name, help), counter) in counts.into_iter().zip(&self.counts) {
            registry.register(name, help, counter.clone());
        }
    }

    pub(super) fn count(&self, record: &Record, took: Duration) {
        self.actions.get_or_create(&Ending { action: Named(record.action), outcome: Named(record.outcome) }).inc();
        self.seconds.get_or_create(&Kind { action: Named(record.action) }).observe(took.as_secs_f64());
        for (counter, count) in
            self.counts.iter().zip([record.rows, record.tokenized, record.detokenized, record.looked_up])
        {
            count.map(|count| counter.inc_by(count));
        }
    }
}
