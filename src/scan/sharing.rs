//! What all the scans of a process share: the connections, and the rows that a second allows.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use tokio::time::{Instant, sleep_until};

use crate::{
    config::DatabaseConfig,
    platform::{Gate, Pulse},
};

/// Each has a few row groups in memory.
const SINK_READS_AT_ONCE: usize = 2;

pub struct Sharing {
    pub connections: usize,
    pub rows_per_second: Option<u64>,
    /// For reading a whole sink table.
    pub sink_reads: Gate,
    queries: Gate,
    /// The rows that have been asked for use up the time until then.
    throttled_until: Mutex<Instant>,
    tables: AtomicUsize,
}

/// Counts a table as being read, until it is dropped.
pub struct Share(Arc<Sharing>);

impl Sharing {
    pub fn new(config: &DatabaseConfig) -> Arc<Self> {
        Arc::new(Self {
            connections: config.connections,
            rows_per_second: config.rows_per_second,
            sink_reads: Gate::new(SINK_READS_AT_ONCE),
            queries: Gate::new(config.connections),
            throttled_until: Mutex::new(Instant::now()),
            tables: AtomicUsize::new(0),
        })
    }

    pub fn share(self: &Arc<Self>) -> Share {
        self.tables.fetch_add(1, Relaxed);
        Share(self.clone())
    }

    /// Runs a query for up to `rows` rows, once the throttle and the connections allow.
    pub async fn query<T>(
        &self,
        pulse: &Pulse,
        rows: usize,
        query: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let start = {
            let mut until = self.throttled_until.lock().expect("no panic");
            let start = Instant::now().max(*until);
            *until = start + self.time_for(rows);
            start
        };
        if self.rows_per_second.is_some() && rows > 0 {
            sleep_until(start).await;
        }
        let _turn = self.queries.enter(1).await;
        query.await.inspect(|_| pulse.beat())
    }

    /// Whether rows have come faster than the throttle allows, so that more connections would gain nothing.
    pub fn is_throttling(&self) -> bool {
        *self.throttled_until.lock().expect("no panic") > Instant::now()
    }

    /// For rows that were asked for and did not come.
    pub fn give_back(&self, rows: usize) {
        *self.throttled_until.lock().expect("no panic") -= self.time_for(rows);
    }

    fn time_for(&self, rows: usize) -> Duration {
        Duration::from_secs_f64(self.rows_per_second.map_or(0.0, |rate| rows as f64 / rate as f64))
    }
}

impl Share {
    /// How many pages of its table may be read at once.
    pub fn pages(&self) -> usize {
        self.0.connections.div_ceil(self.0.tables.load(Relaxed))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.tables.fetch_sub(1, Relaxed);
    }
}
