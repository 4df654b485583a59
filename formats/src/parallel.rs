use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::Scope;

use crate::Result;
use crate::error::without_panic;

/// More threads than this would outrun a disk, and each holds a part in memory.
const MOST_WORKERS: usize = 8;

/// How much work `in_order` has open at once, which bounds its memory.
#[derive(Clone, Copy)]
pub struct Pace {
    pub threads: usize,
    /// The outputs by which a job can run ahead of the reader.
    pub ahead: usize,
}

impl Default for Pace {
    fn default() -> Self {
        Self { threads: std::thread::available_parallelism().map_or(1, usize::from).min(MOST_WORKERS), ahead: 1 }
    }
}

/// Runs jobs on several threads and yields their outputs in the jobs' order. Dropping the iterator stops the work.
pub fn in_order<'scope, Job, Outputs, T>(
    scope: &'scope Scope<'scope, '_>,
    jobs: impl Iterator<Item = Job> + Send + 'scope,
    Pace { threads, ahead }: Pace,
    work: impl Fn(Job) -> Result<Outputs> + Send + Sync + 'scope,
) -> impl Iterator<Item = Result<T>> + Send + 'scope
where
    Outputs: IntoIterator<Item = Result<T>>,
    T: Send + 'scope,
{
    let (queue, queued) = sync_channel::<Receiver<Result<T>>>(threads);
    let shared = Arc::new((Mutex::new((jobs.fuse(), queue)), work));
    for _ in 0..threads {
        let shared = Arc::clone(&shared);
        scope.spawn(move || {
            let (intake, work) = &*shared;
            let take_job = || {
                // Held until the job is queued, which is what keeps the order.
                let mut intake = intake.lock().ok()?;
                let job = intake.0.next()?;
                let (sender, receiver) = sync_channel(ahead);
                intake.1.send(receiver).ok().map(|()| (job, sender))
            };
            while let Some((job, sender)) = take_job() {
                let run = || Ok(work(job)?.into_iter().try_for_each(|output| sender.send(output)).is_ok());
                if !without_panic(run).unwrap_or_else(|error| sender.send(Err(error)).is_ok()) {
                    break;
                }
            }
        });
    }
    queued.into_iter().flatten()
}
