//! Where and when work runs: each job waits in a queue for its turn, and then runs on that queue's threads, within
//! limits of memory and time.

mod runner;
mod schedule;
mod sorting;
mod spill;
mod workers;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

pub use runner::{Limits, Rows, Runner, killed};
pub use schedule::Job;
use schedule::{Entry, IDLE_TIME, Lane, Schedule};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
pub use workers::STACK_BYTES;
use workers::{Workers, niceness};

use crate::catalog::Queue;
use crate::error::lock;
use crate::{Fault, Result};

const MOST_JOBS: usize = 10_000;

pub struct Jobs {
    /// For work that is no job.
    pub runner: Arc<Runner>,
    schedule: Mutex<Schedule>,
}

/// A job's place, which it gives up when this is dropped.
pub struct Admitted {
    pub runner: Arc<Runner>,
    jobs: Arc<Jobs>,
    id: u64,
}

impl Jobs {
    pub fn new(limits: Limits) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { runner: Arc::new(Runner::new(limits)?), schedule: Mutex::default() }))
    }

    /// Waits for the job's turn. `queues` are as the catalog has them now, and `killed` is cancelled if the job is.
    pub async fn submit(
        self: &Arc<Self>,
        queues: &BTreeMap<String, Queue>,
        mut job: Job,
        killed: CancellationToken,
    ) -> Result<Admitted> {
        let (start, mut started) = oneshot::channel();
        let admitted = {
            let mut schedule = lock(&self.schedule);
            if schedule.jobs.len() >= MOST_JOBS {
                return Err(Fault::Throttled { wait_seconds: 1 }.error("the gateway has 10,000 jobs already"));
            }
            let runner = Arc::new(self.lane(&mut schedule, queues, &job.queue)?.runner.for_job(killed.clone()));
            schedule.last_id += 1;
            job.id = schedule.last_id;
            let admitted = Admitted { runner, jobs: Arc::clone(self), id: job.id };
            schedule.jobs.insert(job.id, Entry { job, killed: killed.clone(), start: Some(start), unread_since: None });
            schedule.start_jobs(self.runner.limits.slots);
            admitted
        };
        if started.try_recv().is_err() {
            admitted.runner.within_limits(async { started.await.map_err(|_| runner::killed()) }).await?;
        }
        Ok(admitted)
    }

    /// Never ends. Jobs start as others end; this is for slots that fall idle, and for changed queues.
    pub async fn tend(&self, queues: impl Fn() -> BTreeMap<String, Queue>) {
        loop {
            tokio::time::sleep(IDLE_TIME).await;
            let (queues, schedule) = (queues(), &mut *lock(&self.schedule));
            schedule.lanes.retain(|name, _| {
                queues.contains_key(name) || schedule.jobs.values().any(|entry| entry.job.queue == *name)
            });
            for name in Vec::from_iter(schedule.lanes.keys().cloned()) {
                let _met_again_by_the_next_job = self.lane(schedule, &queues, &name);
            }
            schedule.start_jobs(self.runner.limits.slots);
        }
    }

    pub fn list(&self) -> Vec<Job> {
        lock(&self.schedule).jobs.values().map(|entry| entry.job.clone()).collect()
    }

    pub fn kill(&self, id: u64) {
        self.change(|schedule| schedule.jobs.remove(&id).inspect(|entry| entry.killed.cancel()));
    }

    pub fn set_priority(&self, id: u64, priority: i8) {
        self.change(|schedule| schedule.jobs.get_mut(&id).map(|entry| entry.job.priority = priority));
    }

    fn change<T>(&self, change: impl FnOnce(&mut Schedule) -> T) {
        let mut schedule = lock(&self.schedule);
        change(&mut schedule);
        schedule.start_jobs(self.runner.limits.slots);
    }

    /// Made anew where the queue has changed. Jobs that have the old threads or memory keep them.
    fn lane<'s>(&self, schedule: &'s mut Schedule, queues: &BTreeMap<String, Queue>, name: &str) -> Result<&'s Lane> {
        let missing = || crate::Error::Invalid(format!("there is no queue {name:?}"));
        let (queue, old) = (queues.get(name).ok_or_else(missing)?, schedule.lanes.get(name));
        let niceness = niceness(queue.weight, queues.values().map(|queue| queue.weight).max().unwrap_or(1));
        let has_same_threads = |lane: &&Lane| lane.workers.as_ref().is_none_or(|workers| workers.niceness == niceness);
        if old.filter(has_same_threads).is_none_or(|old| old.queue != *queue) {
            let workers = match old.filter(has_same_threads) {
                Some(old) => old.workers.clone(),
                // A command that serves nobody else needs no threads apart.
                None => {
                    self.runner.limits.runtime.as_ref().map(|_| Workers::start(niceness).map(Arc::new)).transpose()?
                }
            };
            let runner = match old.filter(|old| old.queue.memory_percent == queue.memory_percent) {
                Some(old) => old.runner.clone(),
                None => self.runner.with_memory_share(queue.memory_percent)?,
            };
            let lane = Lane {
                queue: queue.clone(),
                runner: runner.on(workers.clone()),
                workers,
                served: old.map_or(0.0, |old| old.served),
            };
            schedule.lanes.insert(name.to_owned(), lane);
        }
        schedule.lanes.get(name).ok_or_else(missing)
    }
}

impl Admitted {
    /// Whether its result is waiting for its reader.
    pub fn set_unread(&self, is_unread: bool) {
        lock(&self.jobs.schedule)
            .jobs
            .entry(self.id)
            .and_modify(|entry| entry.unread_since = is_unread.then(Instant::now));
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        self.jobs.change(|schedule| schedule.jobs.remove(&self.id));
    }
}
