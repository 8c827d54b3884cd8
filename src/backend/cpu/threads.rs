//! Sharing a job among the threads of a rayon pool.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

/// A caller outside the pool has to wake it and be woken again, which only this many parts repay.
const LEAST_PARTS_FROM_OUTSIDE: u64 = 64;
/// Threads differ in speed and start at different times, so there are more parts than threads.
const PARTS_A_THREAD: u64 = 8;

/// Work on a range of some units.
type Work<'a> = &'a (dyn Fn(Range<u64>) + Sync);

#[derive(Clone, Copy)]
pub(crate) struct Sharing {
    /// The least work, in bytes read and written, that is worth handing to another thread.
    pub(super) least_part: u64,
    /// From this many on, a job's output would have left the caches before it is read.
    pub(super) beyond_caches: u64,
}

impl Default for Sharing {
    fn default() -> Self {
        Self { least_part: 64 << 10, beyond_caches: 48 << 20 }
    }
}

impl Sharing {
    /// Calls `work` on ranges that together are `0..units`, which move `bytes` in all.
    #[inline]
    pub(crate) fn run(self, units: u64, bytes: u64, work: Work<'_>) {
        if bytes < 2 * self.least_part {
            return work(0..units);
        }
        share(units, bytes / self.least_part, work);
    }
}

fn share(units: u64, most_parts: u64, work: Work<'_>) {
    let in_current_pool = || match rayon_core::current_num_threads() as u64 {
        1 => work(0..units),
        threads => halve(0..units, most_parts.min(threads * PARTS_A_THREAD).min(units), work),
    };
    if rayon_core::current_thread_index().is_some() {
        return in_current_pool();
    }
    // Asking for the number of threads starts a pool, so that comes last.
    let threads = THREADS.load(Relaxed);
    if most_parts < LEAST_PARTS_FROM_OUTSIDE || threads == 1 || cfg!(target_arch = "wasm32") {
        return work(0..units);
    }
    // A forked child inherits a pool without its threads, and would wait for them for ever.
    static FIRST_PROCESS: OnceLock<u32> = OnceLock::new();
    if threads == 0 && *FIRST_PROCESS.get_or_init(std::process::id) == std::process::id() {
        return in_current_pool();
    }
    match own_pool(threads) {
        Some(pool) => pool.install(in_current_pool),
        None => work(0..units),
    }
}

/// The threads for a caller that is in no pool. 0 leaves the number to rayon.
pub(crate) static THREADS: AtomicUsize = AtomicUsize::new(0);

/// This process's pool of so many threads, unless the system refuses to start them.
fn own_pool(threads: usize) -> Option<Arc<ThreadPool>> {
    static POOL: Mutex<Option<(u32, usize, Arc<ThreadPool>)>> = Mutex::new(None);
    let (mut latest, process) =
        (POOL.lock().unwrap_or_else(PoisonError::into_inner), std::process::id());
    // Dropping a parent's pool would take locks that its threads may have held at the fork.
    std::mem::forget(latest.take_if(|(owner, ..)| *owner != process));
    if latest.as_ref().is_none_or(|(_, count, _)| *count != threads) {
        let builder = ThreadPoolBuilder::new().thread_name(|index| format!("kvrope-{index}"));
        *latest = Some((process, threads, Arc::new(builder.num_threads(threads).build().ok()?)));
    }
    latest.as_ref().map(|(.., pool)| Arc::clone(pool))
}

fn halve(range: Range<u64>, parts: u64, work: Work<'_>) {
    if parts < 2 {
        return work(range);
    }
    let middle = range.start.midpoint(range.end);
    rayon_core::join(
        || halve(range.start..middle, parts / 2, work),
        || halve(middle..range.end, parts / 2, work),
    );
}
