//! Keeps long computations off the threads that renew the lease and answer probes.
//! A single-threaded runtime runs them inline, which lets a simulation replay exactly.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::LazyLock,
};

use futures::future::{Either, ready};
use rayon_core::{ThreadPool, ThreadPoolBuilder};
use tokio::runtime::{Handle, RuntimeFlavor};

/// Fewer rows are not worth several threads.
pub const PARALLEL_ROWS: usize = 8192;

/// A pool has a thread for each core and no more, because every thread that allocates keeps memory of its own.
static POOL: LazyLock<ThreadPool> = LazyLock::new(|| pool("pool", 0));
static AHEAD: LazyLock<ThreadPool> = LazyLock::new(|| pool("pool-ahead", 5));

fn pool(name: &'static str, niceness: i32) -> ThreadPool {
    // Only Linux gives each thread a priority of its own.
    let lower = move |_| _ = cfg!(target_os = "linux").then(|| rustix::process::nice(niceness));
    let builder = ThreadPoolBuilder::new().thread_name(move |_| name.into()).start_handler(lower);
    builder.build().expect("threads can be started")
}

pub fn cores() -> usize {
    POOL.current_num_threads()
}

fn threaded() -> bool {
    Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)
}

/// Queues `work` at once, without waiting to be polled.
pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> + Send {
    queue(work, &POOL)
}

/// For work that can run ahead. It yields to the commit, and so fills the time that the commit
/// spends waiting rather than holding it up.
pub fn spawn_ahead<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = T> + Send {
    queue(work, &AHEAD)
}

fn queue<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
    pool: &'static LazyLock<ThreadPool>,
) -> impl Future<Output = T> + Send {
    if !threaded() {
        return Either::Left(ready(work()));
    }
    let (done, outcome) = tokio::sync::oneshot::channel();
    pool.spawn_fifo(move || drop(done.send(catch_unwind(AssertUnwindSafe(work)))));
    Either::Right(async {
        outcome.await.expect("the pool runs every job").unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// For work that borrows. Other futures of the calling task wait meanwhile.
pub fn in_place<T>(work: impl FnOnce() -> T) -> T {
    if threaded() { tokio::task::block_in_place(work) } else { work() }
}

/// Runs `each` on every item, on all cores if they hold enough `rows` to be worth it. It blocks.
pub fn map<Item: Send, T: Send>(
    items: impl IntoIterator<Item = Item>,
    rows: usize,
    each: impl Fn(Item) -> T + Sync,
) -> Vec<T> {
    if rows < PARALLEL_ROWS {
        return items.into_iter().map(each).collect();
    }
    let items: Vec<_> = items.into_iter().collect();
    let mut outcomes: Vec<_> = items.iter().map(|_| None).collect();
    in_place(|| {
        POOL.in_place_scope(|scope| {
            for (item, outcome) in items.into_iter().zip(&mut outcomes) {
                scope.spawn(|_| *outcome = Some(each(item)));
            }
        });
    });
    outcomes.into_iter().flatten().collect()
}
