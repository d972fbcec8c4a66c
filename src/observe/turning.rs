//! Whether the holder's loop is turning, and the watchdog that ends it if not.

use std::{
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{Board, Trouble, span};

const TICK: Duration = Duration::from_secs(1);
/// Leaves time to give up the lease and exit within five minutes.
const STUCK_AFTER: Duration = Duration::from_secs(270);

/// Work that has not moved for this long is a trouble.
pub fn stalled_after(interval: Duration) -> Duration {
    Duration::from_secs(120).max(6 * interval)
}

#[derive(Default)]
pub struct Turning {
    standstill: Mutex<Standstill>,
    /// Cancelled once the loop is known to be stuck.
    pub stuck: CancellationToken,
}

#[derive(Clone, Default)]
struct Standstill {
    /// Counted in ticks, so that a process that was suspended as a whole is not taken for stuck.
    length: Duration,
    /// What the loop said that it would wait for, and for how long at most.
    awaited: Option<(&'static str, Duration)>,
}

impl Turning {
    fn standstill(&self) -> MutexGuard<'_, Standstill> {
        self.standstill.lock().expect("no panic")
    }

    /// The loop is alive.
    pub fn note_turn(&self) {
        *self.standstill() = Standstill::default();
    }

    /// The loop is about to wait for something that has a time limit of its own.
    pub fn expect_wait(&self, what: &'static str, limit: Duration) {
        *self.standstill() = Standstill { length: Duration::ZERO, awaited: Some((what, limit)) };
    }
}

impl Board {
    /// Names a standstill, and returns once the loop is stuck for no known reason. It needs a task of its own.
    pub async fn until_stuck(&self, interval: Duration) -> anyhow::Error {
        loop {
            sleep(TICK).await;
            self.turning.standstill().length += TICK;
            let Standstill { length, awaited } = self.turning.standstill().clone();
            let (what, limit) = awaited.unwrap_or(("something unknown", Duration::ZERO));
            let is_stuck = length >= STUCK_AFTER.max(limit + Duration::from_secs(30));
            let trouble = (is_stuck || length >= stalled_after(interval)).then(|| {
                Trouble::error(
                    format!("nothing has moved for a while: the worker is waiting for {what}"),
                    "The wait ends by itself, or the worker exits so that another takes over. `dsql-mirror check` \
                     tries each connection.",
                )
            });
            self.set_trouble("stalled", trouble);
            if is_stuck {
                self.turning.stuck.cancel();
                let length = span(length.as_secs_f64());
                return anyhow::anyhow!("the worker has been stuck for {length}, so it gives up the lease");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, timeout};

    use super::*;
    use crate::model::{Clock, Time};

    #[tokio::test(start_paused = true)]
    async fn a_standstill_is_named_after_two_minutes_and_ends_the_worker_within_five() {
        let board = Board::new(Clock::new(Time::default));
        let began = Instant::now();
        let mut watching = Box::pin(board.until_stuck(Duration::from_secs(5)));
        for (seconds, is_healthy) in [(115, true), (10, false)] {
            assert!(timeout(Duration::from_secs(seconds), &mut watching).await.is_err());
            assert_eq!(board.status().healthy, is_healthy);
        }
        watching.await;
        assert!(began.elapsed() < Duration::from_secs(280) && board.turning.stuck.is_cancelled());
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_with_a_limit_of_its_own_is_named_and_seen_out() {
        let board = Board::new(Clock::new(Time::default));
        board.turning.expect_wait("the sink", Duration::from_secs(600));
        let mut watching = Box::pin(board.until_stuck(Duration::from_secs(5)));
        assert!(timeout(Duration::from_secs(600), &mut watching).await.is_err());
        assert!(board.status().trouble[0].message.ends_with("the sink"));
        board.turning.note_turn();
        assert!(timeout(Duration::from_secs(60), &mut watching).await.is_err() && board.status().healthy);
    }
}
