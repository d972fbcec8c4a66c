//! Keeps long computations off the threads that renew the lease and answer probes.
//! A single-threaded runtime runs them inline, which lets a simulation replay exactly.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use futures::future::{Either, ready};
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
    if !threaded() {
        return Either::Left(ready(work()));
    }
    let (done, outcome) = tokio::sync::oneshot::channel();
    rayon_core::spawn_fifo(move || drop(done.send(catch_unwind(AssertUnwindSafe(work)))));
    Either::Right(async {
        outcome.await.expect("the pool runs every job").unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// For work that borrows. Other futures of the calling task wait meanwhile.
pub fn in_place<T>(work: impl FnOnce() -> T) -> T {
    if threaded() { tokio::task::block_in_place(work) } else { work() }
}
