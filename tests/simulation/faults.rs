//! Every call that a worker makes to the outside passes through here, and may be delayed,
//! refused, left unanswered, or the last thing that the worker does.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::Rng;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::world::Shared;

#[derive(Clone)]
pub struct Process {
    pub world: Shared,
    pub killed: CancellationToken,
    paused_until: Arc<Mutex<Instant>>,
}

#[derive(Debug, thiserror::Error)]
#[error("injected failure")]
pub struct Injected;

impl Process {
    pub fn new(world: Shared) -> Self {
        Self { world, killed: CancellationToken::new(), paused_until: Arc::new(Instant::now().into()) }
    }

    /// `per_mille` is how likely each kind of fault is here, before the seed's own scale.
    fn strikes(&self, per_mille: u32) -> bool {
        let mut world = self.world.lock();
        let chance = per_mille * world.fault_scale;
        world.rng.random_range(0..2000) < chance
    }

    fn millis(&self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.world.lock().rng.random_range(range))
    }

    /// A point at which time passes, and the process may be paused or killed.
    pub async fn await_point(&self, per_mille: u32) {
        if self.strikes(per_mille) {
            self.killed.cancel();
        }
        if self.strikes(per_mille) {
            *self.paused_until.lock().unwrap() = Instant::now() + self.millis(1000..30_000);
        }
        sleep(self.millis(1..20)).await;
        let paused_until = *self.paused_until.lock().unwrap();
        if paused_until > Instant::now() {
            sleep_until(paused_until).await;
        }
        if self.killed.is_cancelled() {
            std::future::pending::<()>().await;
        }
    }

    pub async fn read<T>(&self, effect: impl Future<Output = T>) -> Result<T, Injected> {
        self.await_point(1).await;
        let value = effect.await;
        self.await_point(1).await;
        if self.strikes(10) { Err(Injected) } else { Ok(value) }
    }

    /// After an error the write has not happened, has happened, or will happen later.
    pub async fn write<T: Send + 'static>(
        &self,
        effect: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Injected> {
        self.await_point(8).await;
        if self.strikes(20) {
            return Err(Injected);
        }
        if self.strikes(20) {
            let delay = self.millis(1..20_000);
            tokio::spawn(async move {
                sleep(delay).await;
                effect.await
            });
            return Err(Injected);
        }
        let value = effect.await;
        self.await_point(8).await;
        if self.strikes(20) { Err(Injected) } else { Ok(value) }
    }
}
