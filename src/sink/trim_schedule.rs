//! When a history is next searched for versions that `keep_history` no longer covers.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    model::{TableSchema, Time, Version},
    state::Merge,
};

const MOST_OFTEN: Duration = Duration::from_secs(1);
/// Each search reads the keys of all that is older than the limit.
const LEAST_OFTEN: Duration = Duration::from_secs(86_400);

pub struct TrimSchedule {
    due_at: Instant,
}

impl Default for TrimSchedule {
    fn default() -> Self {
        Self { due_at: Instant::now() }
    }
}

impl TrimSchedule {
    /// A version from before the limit may have superseded one that was kept.
    pub fn note_commit(&mut self, merge: &Merge, now: Time) {
        let Some(limit) = merge.table.kept_from(now) else { return };
        if merge.winners.iter().any(|winner| winner.version <= limit) {
            self.due_at = Instant::now();
        }
    }

    /// The limit, if a search is to begin now.
    pub fn take_due(&mut self, table: &TableSchema, now: Time) -> Option<Version> {
        let keep = table.keep().filter(|_| Instant::now() >= self.due_at)?;
        self.due_at = Instant::now() + (keep / 20).clamp(MOST_OFTEN, LEAST_OFTEN);
        table.kept_from(now)
    }
}
