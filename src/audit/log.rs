//! Group commit: one task writes all the records that are waiting as one block.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::Record;
use super::metrics::Metrics;
use crate::catalog::{Catalog, Lines};
use crate::error::lock;
use crate::{Error, Result};

/// How long a record that nobody waits for may wait for company.
const GATHERING: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(250);
/// With this much waiting, the disk has stalled.
const MOST_WAITING_BYTES: usize = 64 << 20;

pub struct Log {
    pub metrics: Metrics,
    shared: Arc<Shared>,
    process: String,
    requests: AtomicU64,
    _writer: AbortOnDropHandle<()>,
}

struct Shared {
    catalog: Arc<Catalog>,
    queue: Mutex<Queue>,
    arrived: Notify,
    awaited: Notify,
}

#[derive(Default)]
struct Queue {
    lines: Lines,
    waiters: Vec<oneshot::Sender<Result<()>>>,
    is_writing: bool,
    /// Why the last write failed.
    failure: Option<Error>,
}

impl Log {
    pub fn start(catalog: Arc<Catalog>) -> Result<Self> {
        let (queue, arrived, awaited) = Default::default();
        let shared = Arc::new(Shared { catalog, queue, arrived, awaited });
        let _writer = AbortOnDropHandle::new(tokio::spawn(write_blocks(Arc::clone(&shared))));
        let process = cloakroom_keys::random_id()?.split_off(20);
        Ok(Self { metrics: Metrics::default(), shared, process, requests: AtomicU64::new(1), _writer })
    }

    /// Work that cannot be recorded must not start.
    pub fn check(&self) -> Result<()> {
        let queue = lock(&self.shared.queue);
        match &queue.failure {
            Some(failure) => Err(failure.copy()),
            None if queue.lines.len() > MOST_WAITING_BYTES => {
                Err(crate::Fault::Unavailable.error("the audit log is stalled"))
            }
            None => Ok(()),
        }
    }

    /// Waits until every record so far is on disk.
    pub async fn flush(&self) -> Result<()> {
        let is_idle = |queue: &Queue| queue.lines.is_empty() && !queue.is_writing;
        if is_idle(&lock(&self.shared.queue)) { Ok(()) } else { self.wait(None).await }
    }

    pub(super) fn add(&self, record: &Record) {
        record.write_to(&mut lock(&self.shared.queue).lines);
        self.shared.arrived.notify_one();
    }

    pub(super) async fn add_durably(&self, record: &Record) -> Result<()> {
        self.wait(Some(record)).await
    }

    pub(super) fn next_request(&self) -> String {
        format!("{}-{}", self.process, self.requests.fetch_add(1, Ordering::Relaxed))
    }

    pub(super) fn catalog(&self) -> &Catalog {
        &self.shared.catalog
    }

    async fn wait(&self, record: Option<&Record>) -> Result<()> {
        let (waiter, written) = oneshot::channel();
        {
            let mut queue = lock(&self.shared.queue);
            record.inspect(|record| record.write_to(&mut queue.lines));
            queue.waiters.push(waiter);
        }
        self.shared.awaited.notify_one();
        written.await.unwrap_or_else(|_| Err(crate::Fault::Unavailable.error("the audit log is closed")))
    }
}

async fn write_blocks(shared: Arc<Shared>) {
    loop {
        let gathered = async {
            shared.arrived.notified().await;
            tokio::time::sleep(GATHERING).await;
        };
        tokio::select! {
            () = shared.awaited.notified() => {}
            () = gathered => {}
        }
        let (mut lines, waiters) = {
            let mut queue = lock(&shared.queue);
            queue.is_writing = !queue.lines.is_empty();
            (std::mem::take(&mut queue.lines), std::mem::take(&mut queue.waiters))
        };
        let written = if lines.is_empty() { Ok(()) } else { shared.catalog.append_lines(&lines).await };
        let written = written.map_err(|error| error.at("the audit log cannot be written"));
        {
            let mut queue = lock(&shared.queue);
            (queue.is_writing, queue.failure) = (false, written.as_ref().err().map(Error::copy));
            if written.is_err() {
                lines.append(&mut queue.lines);
                queue.lines = lines;
            }
        }
        for waiter in waiters {
            let _gave_up = waiter.send(written.as_ref().map_err(Error::copy).copied());
        }
        if written.is_err() {
            tokio::time::sleep(RETRY).await;
            shared.awaited.notify_one();
        }
    }
}
