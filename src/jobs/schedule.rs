//! Which waiting job starts next.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::Runner;
use super::workers::Workers;
use crate::catalog::Queue;

/// A result that lies unread for this long frees its job's slot.
pub const IDLE_TIME: Duration = Duration::from_millis(100);
/// A queue that was idle is owed no more than this, or it would then keep all others waiting.
const MOST_OWED_SECONDS: f64 = 0.5;
/// Each job counts for this much besides its processor time, which not every system tells.
const JOB_SECONDS: f64 = 0.0002;

#[derive(Default)]
pub struct Schedule {
    pub lanes: BTreeMap<String, Lane>,
    pub jobs: BTreeMap<u64, Entry>,
    pub last_id: u64,
}

/// A queue on this gateway.
pub struct Lane {
    pub queue: Queue,
    pub runner: Runner,
    pub workers: Option<Arc<Workers>>,
    /// Processor seconds for each unit of weight.
    pub served: f64,
}

pub struct Entry {
    pub job: Job,
    pub killed: CancellationToken,
    /// `None` once it runs.
    pub start: Option<oneshot::Sender<()>>,
    pub unread_since: Option<Instant>,
}

#[derive(Clone)]
pub struct Job {
    pub id: u64,
    pub queue: String,
    pub user: String,
    /// Without its literals.
    pub statement: String,
    pub priority: i8,
    pub submitted: Instant,
    pub is_waiting: bool,
    /// Of a scan in parts. Its client may be waiting for another part, so while unread it must not keep that one out.
    pub is_part: bool,
}

#[derive(Default)]
struct Load {
    running: u32,
    in_slots: usize,
    /// The next to start is last.
    waiting: Vec<(i8, Reverse<u64>)>,
}

impl Schedule {
    pub fn start_jobs(&mut self, slots: usize) {
        if !self.jobs.values().any(|entry| entry.job.is_waiting) {
            return;
        }
        let mut loads = BTreeMap::<String, Load>::new();
        for Entry { job, unread_since, .. } in self.jobs.values() {
            let load = if let Some(load) = loads.get_mut(&job.queue) {
                load
            } else {
                loads.entry(job.queue.clone()).or_default()
            };
            match job.is_waiting {
                true => load.waiting.push((job.priority, Reverse(job.id))),
                false => {
                    let is_busy = unread_since.is_none_or(|since| since.elapsed() < IDLE_TIME);
                    load.running += u32::from(is_busy || !job.is_part);
                    load.in_slots += usize::from(is_busy);
                }
            }
        }
        loads.values_mut().for_each(|load| load.waiting.sort_unstable());
        if loads.len() > 1 && self.jobs.len() > slots {
            self.measure();
        }
        while let Some(name) = self.next_queue(&loads, slots)
            && let Some((load, lane)) = loads.get_mut(&name).zip(self.lanes.get_mut(&name))
            && let Some(entry) = load.waiting.pop().and_then(|(_, Reverse(id))| self.jobs.get_mut(&id))
        {
            (load.running, load.in_slots, entry.job.is_waiting) = (load.running + 1, load.in_slots + 1, false);
            lane.served += JOB_SECONDS / f64::from(lane.queue.weight);
            let _gave_up = entry.start.take().map(|start| start.send(()));
        }
    }

    fn next_queue(&self, loads: &BTreeMap<String, Load>, slots: usize) -> Option<String> {
        let lanes = || loads.iter().filter_map(|(name, load)| Some((self.lanes.get(name)?, load)));
        let has_free_slot = loads.values().map(|load| load.in_slots).sum::<usize>() < slots;
        let most_served =
            lanes().filter(|(_, load)| load.in_slots > 0).map(|(lane, _)| lane.served).fold(0.0, f64::max);
        let may_start = |(lane, load): &(&Lane, &Load)| {
            let is_owed = load.in_slots == 0 && lane.served <= most_served;
            !load.waiting.is_empty()
                && lane.queue.concurrency.is_none_or(|most| load.running < most)
                && (has_free_slot || is_owed)
        };
        lanes()
            .filter(may_start)
            .min_by(|(a, _), (b, _)| a.served.total_cmp(&b.served))
            .map(|(lane, _)| lane.queue.name.clone())
    }

    fn measure(&mut self) {
        for lane in self.lanes.values_mut() {
            let used = lane.workers.as_ref().map_or(0.0, |workers| workers.seconds_used());
            lane.served += used / f64::from(lane.queue.weight);
        }
        let least = self.lanes.values().map(|lane| lane.served).fold(0.0, f64::max) - MOST_OWED_SECONDS;
        self.lanes.values_mut().for_each(|lane| lane.served = lane.served.max(least));
    }
}
