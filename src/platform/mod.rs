//! What several adapters need from the machine and from AWS.

pub mod aws;
pub mod bill;
pub mod cpu;
mod gate;
pub mod objects;
pub mod open_files;
mod pulse;
pub mod renewing;
mod s3_client;

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
pub use gate::{Gate, Turn};
pub use pulse::Pulse;

/// Delays between attempts: 100 ms, doubling to 5 s, without end.
pub fn backoff() -> impl Iterator<Item = Duration> + Send {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(Duration::from_secs(5))
        .without_max_times()
        .build()
}

/// Sleeps for the next delay of a [`backoff`], in a loop that goes on after a success too.
pub async fn back_off(delays: &mut (impl Iterator<Item = Duration> + Send)) {
    tokio::time::sleep(delays.next().unwrap_or_default()).await;
}
