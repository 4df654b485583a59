//! Runs work apart from the threads that serve connections, within limits of memory and time, and only as fast as their results are read.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::execution::disk_manager::DiskManagerBuilder;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::spill::Spills;
use super::workers::{Share, Workers};
use crate::{Error, Fault, Result};

/// As good as none, and safe to add to an instant.
const UNLIMITED: Duration = Duration::from_secs(365 * 24 * 3600);

/// The result is whole only if the stream ends without an error.
pub struct Rows {
    pub schema: SchemaRef,
    pub batches: BoxStream<'static, Result<RecordBatch>>,
}

impl Rows {
    pub fn of(batch: RecordBatch) -> Self {
        Self { schema: batch.schema(), batches: futures::stream::iter([Ok(batch)]).boxed() }
    }
}

#[derive(Clone)]
pub struct Limits {
    /// For the sorts, joins and groupings of all running queries.
    pub memory_bytes: u64,
    pub spill_bytes: u64,
    /// How many jobs run at once.
    pub slots: usize,
    pub statement_time: Duration,
    /// How long a result may lie unread.
    pub stall_time: Duration,
    /// Of bearer tokens, tickets and loads.
    pub token_lifetime: Duration,
    /// Where queries run. A server gives them a runtime apart, so that they cannot starve its connections.
    pub runtime: Option<Handle>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory_bytes: 4 << 30,
            spill_bytes: 100 << 30,
            slots: 8 * std::thread::available_parallelism().map_or(1, usize::from),
            statement_time: UNLIMITED,
            stall_time: UNLIMITED,
            token_lifetime: Duration::from_secs(3600),
            runtime: None,
        }
    }
}

#[derive(Clone)]
pub struct Runner {
    pub limits: Limits,
    pub environment: Arc<RuntimeEnv>,
    pub killed: CancellationToken,
    deadline: Option<Instant>,
    runtime: Handle,
    /// Keeps `runtime` going, if that is a queue's own.
    _workers: Option<Arc<Workers>>,
}

impl Runner {
    pub fn new(limits: Limits) -> Result<Self> {
        let build = || {
            let spills =
                DiskManagerBuilder::default().with_temp_file_factory(Arc::new(Spills::new(limits.spill_bytes)));
            let memory = Arc::new(FairSpillPool::new(limits.memory_bytes as usize));
            let environment =
                RuntimeEnvBuilder::new().with_disk_manager_builder(spills).with_memory_pool(memory).build_arc()?;
            environment.deregister_object_store(ObjectStoreUrl::local_filesystem().as_ref()).map(|_| environment)
        };
        let environment = build().map_err(std::io::Error::other)?;
        Ok(Self {
            runtime: limits.runtime.clone().unwrap_or_else(Handle::current),
            limits,
            environment,
            killed: CancellationToken::new(),
            deadline: None,
            _workers: None,
        })
    }

    pub(super) fn on(self, workers: Option<Arc<Workers>>) -> Self {
        Self {
            runtime: workers.as_ref().map_or(self.runtime, |workers| workers.handle.clone()),
            _workers: workers,
            ..self
        }
    }

    pub(super) fn with_memory_share(&self, percent: u32) -> Result<Self> {
        let mut runner = self.clone();
        if percent < 100 {
            runner.limits.memory_bytes = self.limits.memory_bytes / 100 * u64::from(percent);
            let share =
                Arc::new(Share::new(runner.limits.memory_bytes as usize, Arc::clone(&self.environment.memory_pool)));
            runner.environment = RuntimeEnvBuilder::from_runtime_env(&self.environment)
                .with_memory_pool(share)
                .build_arc()
                .map_err(std::io::Error::other)?;
        }
        Ok(runner)
    }

    /// Its time starts now.
    pub(super) fn for_job(&self, killed: CancellationToken) -> Self {
        Self { killed, deadline: Some(Instant::now() + self.limits.statement_time), ..self.clone() }
    }

    /// Gives up when the time is over, or the job is killed.
    pub async fn within_limits<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        timeout_at(self.deadline(), self.killed.run_until_cancelled(work))
            .await
            .map_err(|_| timed_out())?
            .ok_or_else(killed)?
    }

    fn deadline(&self) -> Instant {
        self.deadline.unwrap_or_else(|| Instant::now() + self.limits.statement_time)
    }

    pub fn memory_in_use(&self) -> usize {
        self.environment.memory_pool.reserved()
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::task::block_in_place(|| self.runtime.block_on(work))
    }

    /// Dropping the handle stops the work.
    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
        AbortOnDropHandle::new(self.runtime.spawn(work))
    }

    /// Does long work on the queries' threads. Dropping the future stops it.
    pub async fn finish<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        self.within_limits(async { self.spawn(work).await.map_err(engine_failed)? }).await
    }

    /// Does work that blocks. It cannot be stopped from outside, so it should watch the token, which is cancelled when
    /// its time is up or the future is dropped.
    pub async fn finish_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(CancellationToken) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let stop = CancellationToken::new();
        let (_on_drop, task) = (stop.clone().drop_guard(), self.runtime.spawn_blocking(move || work(stop)));
        self.within_limits(async { task.await.map_err(engine_failed)? }).await
    }

    /// As `finish`, for work that goes on as its rows are read.
    pub async fn stream(&self, start: impl Future<Output = Result<Rows>> + Send + 'static) -> Result<Rows> {
        let (deadline, stall_time) = (self.deadline(), self.limits.stall_time);
        let ((announce, started), (sender, receiver)) = (oneshot::channel(), mpsc::channel(2));
        let produce = async move {
            let Rows { schema, mut batches } = start.await?;
            let _nobody_listens = announce.send(schema);
            while let Some(batch) = batches.try_next().await? {
                let stalled = |_| Fault::TimedOut.error("the result was left unread for too long");
                timeout(stall_time, sender.send(batch)).await.map_err(stalled)?.map_err(engine_failed)?;
            }
            Ok(())
        };
        let limited = Self { deadline: Some(deadline), ..self.clone() };
        // Both ends watch the clock: the reader may never come back, and the engine may not yield.
        let task = self.spawn(async move { limited.within_limits(produce).await });
        let Ok(schema) = timeout_at(deadline, started).await.map_err(|_| timed_out())? else {
            return task.await.map_err(engine_failed)?.and(Err(engine_failed(())));
        };
        let batches = futures::stream::try_unfold((receiver, task), move |(mut receiver, task)| async move {
            match timeout_at(deadline, receiver.recv()).await.map_err(|_| timed_out())? {
                Some(batch) => Ok(Some((batch, (receiver, task)))),
                None => task.await.map_err(engine_failed)?.map(|()| None),
            }
        });
        Ok(Rows { schema, batches: batches.fuse().boxed() })
    }
}

pub fn killed() -> Error {
    Fault::Cancelled.error("the statement was cancelled, or its job was killed")
}

fn timed_out() -> Error {
    Fault::TimedOut.error("the statement ran past its time limit")
}

/// A panic's message could quote a value.
fn engine_failed<T>(_panic: T) -> Error {
    Error::Sql("the engine failed on this statement".into())
}
