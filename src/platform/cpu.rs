//! Keeps long computations off the threads that renew the lease and answer probes.
//! A single-threaded runtime runs them inline, which lets a simulation replay exactly.

use std::{num::NonZero, sync::LazyLock};

use futures::future::{Either, ready};
use tokio::runtime::{Handle, RuntimeFlavor};

pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));
    *CORES
}

fn threaded() -> bool {
    Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)
}

/// Starts `work` at once, without waiting to be polled.
pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> + Send {
    if !threaded() {
        return Either::Left(ready(work()));
    }
    let task = tokio::task::spawn_blocking(work);
    Either::Right(async {
        match task.await.map_err(|error| error.try_into_panic()) {
            Ok(value) => value,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down.
            Err(Err(_)) => std::future::pending().await,
        }
    })
}

/// For work that borrows. Other futures of the calling task wait meanwhile.
pub fn in_place<T>(work: impl FnOnce() -> T) -> T {
    if threaded() { tokio::task::block_in_place(work) } else { work() }
}
