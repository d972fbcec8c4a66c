//! Keeps long computations off the threads that renew the lease and answer probes.
//! A single-threaded runtime runs them inline, which lets a simulation replay exactly.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::LazyLock,
};

use futures::future::{Either, ready};
use rayon_core::{ThreadPool, ThreadPoolBuilder};
use tokio::runtime::{Handle, RuntimeFlavor};

pub fn cores() -> usize {
    rayon_core::current_num_threads()
}

fn threaded() -> bool {
    Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)
}

/// Queues `work` at once, without waiting to be polled. The pool has a thread for each core and no
/// more, because every thread that allocates keeps memory of its own.
pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> + Send {
    queue(work, rayon_core::spawn_fifo)
}

/// For work that can run ahead. It yields to the commit, and so fills the time that the commit
/// spends waiting rather than holding it up.
pub fn spawn_ahead<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = T> + Send {
    static POOL: LazyLock<ThreadPool> = LazyLock::new(|| {
        // Only Linux gives each thread a priority of its own.
        let lower = |_| _ = cfg!(target_os = "linux").then(|| rustix::process::nice(5));
        ThreadPoolBuilder::new().start_handler(lower).build().expect("threads can be started")
    });
    queue(work, |job| POOL.spawn_fifo(job))
}

fn queue<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
    submit: fn(Box<dyn FnOnce() + Send>),
) -> impl Future<Output = T> + Send {
    if !threaded() {
        return Either::Left(ready(work()));
    }
    let (done, outcome) = tokio::sync::oneshot::channel();
    submit(Box::new(move || drop(done.send(catch_unwind(AssertUnwindSafe(work))))));
    Either::Right(async {
        outcome.await.expect("the pool runs every job").unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// For work that borrows. Other futures of the calling task wait meanwhile.
pub fn in_place<T>(work: impl FnOnce() -> T) -> T {
    if threaded() { tokio::task::block_in_place(work) } else { work() }
}
