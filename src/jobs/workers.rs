//! A queue's own threads, and its share of the memory. With threads of its own, the operating system takes the processors
//! from a long job at once, where the engine would give them up only between batches.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use datafusion::execution::memory_pool::{FairSpillPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation};
use tokio::runtime::{Builder, Handle, Runtime};

use crate::error::lock;

/// The engine and the guard recurse over a statement's tree. Untouched stack costs no memory.
pub const STACK_BYTES: usize = 256 << 20;

pub struct Workers {
    pub handle: Handle,
    pub niceness: i32,
    runtime: Option<Runtime>,
    /// Where Linux keeps each thread's processor time, and the nanoseconds that were last read there.
    clocks: Arc<Mutex<Vec<(PathBuf, u64)>>>,
}

/// Each step of niceness takes a fifth off a thread's weight.
pub fn niceness(weight: u32, heaviest: u32) -> i32 {
    (f64::from(heaviest) / f64::from(weight)).log(1.25).round().min(19.0) as i32
}

impl Workers {
    pub fn start(niceness: i32) -> std::io::Result<Self> {
        let clocks: Arc<Mutex<Vec<_>>> = Arc::default();
        let shared = Arc::clone(&clocks);
        let enlist = move || {
            if let Ok(thread) = std::fs::canonicalize("/proc/thread-self") {
                lock(&shared).push((thread.join("schedstat"), 0));
                lower_priority(niceness);
            }
        };
        let runtime =
            Builder::new_multi_thread().thread_stack_size(STACK_BYTES).on_thread_start(enlist).enable_all().build()?;
        Ok(Self { handle: runtime.handle().clone(), niceness, runtime: Some(runtime), clocks })
    }

    /// The processor time that its threads have used since the last call.
    pub fn seconds_used(&self) -> f64 {
        let mut used = 0;
        lock(&self.clocks).retain_mut(|(clock, before)| {
            let now =
                std::fs::read_to_string(clock).ok().and_then(|times| times.split(' ').next()?.parse::<u64>().ok());
            now.map(|now| used += now.saturating_sub(std::mem::replace(before, now))).is_some()
        });
        used as f64 / 1e9
    }
}

/// On Linux this concerns the calling thread alone. One that a nicer thread started cannot rise, and stays as it is.
#[expect(unsafe_code, reason = "the standard library has no call for it, and this one takes no pointer")]
fn lower_priority(niceness: i32) {
    if cfg!(target_os = "linux") && niceness > 0 {
        unsafe {
            libc::setpriority(
                libc::PRIO_PROCESS,
                0,
                (libc::getpriority(libc::PRIO_PROCESS, std::process::id()) + niceness).min(19),
            )
        };
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Takes from a queue's share and from the gateway's whole at once.
#[derive(Debug)]
pub struct Share {
    own: FairSpillPool,
    bytes: usize,
    whole: Arc<dyn MemoryPool>,
}

impl Share {
    pub fn new(bytes: usize, whole: Arc<dyn MemoryPool>) -> Self {
        Self { own: FairSpillPool::new(bytes), bytes, whole }
    }

    fn both(&self) -> [&dyn MemoryPool; 2] {
        [&self.own, &*self.whole]
    }
}

impl MemoryPool for Share {
    fn name(&self) -> &str {
        "queue"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.both().iter().for_each(|pool| pool.register(consumer));
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.both().iter().for_each(|pool| pool.unregister(consumer));
    }

    fn grow(&self, reservation: &MemoryReservation, more: usize) {
        self.both().iter().for_each(|pool| pool.grow(reservation, more));
    }

    fn shrink(&self, reservation: &MemoryReservation, less: usize) {
        self.both().iter().for_each(|pool| pool.shrink(reservation, less));
    }

    fn try_grow(&self, reservation: &MemoryReservation, more: usize) -> datafusion::common::Result<()> {
        self.own.try_grow(reservation, more)?;
        self.whole.try_grow(reservation, more).inspect_err(|_| self.own.shrink(reservation, more))
    }

    fn reserved(&self) -> usize {
        self.own.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.bytes)
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.own.fmt(f)
    }
}
