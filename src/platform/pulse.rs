//! A sign of life from work that may be long, so that slow can be told from stuck.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout};

/// Its clones are the same pulse. It starts with a beat.
#[derive(Clone)]
pub struct Pulse(Arc<Mutex<Instant>>);

impl Default for Pulse {
    fn default() -> Self {
        Self(Arc::new(Instant::now().into()))
    }
}

impl Pulse {
    pub fn beat(&self) {
        *self.0.lock().expect("no panic") = Instant::now();
    }

    /// For a wait behind other work, which has a pulse of its own.
    pub async fn beating_during<T>(&self, waiting: impl Future<Output = T>) -> T {
        let mut waiting = std::pin::pin!(waiting);
        loop {
            if let Ok(value) = timeout(Duration::from_secs(1), &mut waiting).await {
                return value;
            }
            self.beat();
        }
    }

    pub fn silence(&self) -> Duration {
        self.0.lock().expect("no panic").elapsed()
    }

    /// Resolves once there has been no beat for this long.
    pub async fn silent_for(&self, limit: Duration) {
        while self.silence() < limit {
            sleep(limit.saturating_sub(self.silence())).await;
        }
    }
}
