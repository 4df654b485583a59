use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::Scope;

use crate::Result;
use crate::error::without_panic;

/// More threads than this would outrun a disk, and each holds a part in memory.
const MOST_WORKERS: usize = 8;

pub fn workers() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MOST_WORKERS)
}

/// Runs jobs on several threads and yields their outputs in the jobs' order. A job can run `ahead` outputs
/// ahead of the reader, and only a few jobs are open at once, which bounds memory. Dropping the iterator
/// stops the work.
pub fn in_order<'scope, Job, Outputs, T>(
    scope: &'scope Scope<'scope, '_>,
    jobs: impl Iterator<Item = Job> + Send + 'scope,
    ahead: usize,
    work: impl Fn(Job) -> Result<Outputs> + Send + Sync + 'scope,
) -> impl Iterator<Item = Result<T>> + Send + 'scope
where
    Outputs: IntoIterator<Item = Result<T>>,
    T: Send + 'scope,
{
    let (queue, queued) = sync_channel::<Receiver<Result<T>>>(workers());
    let shared = Arc::new((Mutex::new((jobs.fuse(), queue)), work));
    for _ in 0..workers() {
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
