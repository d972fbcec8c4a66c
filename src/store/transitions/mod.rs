//! Every way in which the manifest may change.
//!
//! A renewal of the lease may store the manifest at any moment. So each transition is applied whole,
//! under the lock, and leaves a manifest that a successor could start from. One that must be durable
//! before the next step is followed by [`super::Lease::write`].

mod batches;
mod erasures;
mod healing;
mod histories;
mod migrations;
mod places;
mod purges;
mod repairs;
mod scans;
mod tables;
mod tombstones;

use std::sync::MutexGuard;

pub use batches::{Committed, NewPiece, Receipts, Remembered, TableRecord};
pub use erasures::ErasureStart;
pub use scans::{LoadPlan, ScanStart};

use super::{Checkpoint, LaneId, Manifest, Reading, TableState, letters::LetterFile};
use crate::model::{Start, Time, Version};

/// Enough for a verb to see that its own was served.
const FINISHED_REQUESTS: usize = 32;

/// The right to make one transition.
pub struct Change<'a>(pub(super) MutexGuard<'a, Manifest>);

impl Change<'_> {
    pub fn report(mut self, status: serde_json::Value) {
        self.0.status = status;
    }

    pub fn drop_letters(mut self, request: String, kept: Vec<LetterFile>) {
        self.0.letters = kept;
        self.finish(request);
    }

    /// Every lane reads again from `start`.
    pub fn reset(mut self, request: String, start: Start, sink_is_readable: bool, scan_after: Option<Time>) {
        for reading in self.readings() {
            reading.checkpoint = Checkpoint {
                start: Some(start),
                positions: Default::default(),
                older_positions: None,
                read_to: None,
                ahead: None,
                lost_to_the_future: false,
                ..reading.checkpoint.clone()
            };
            reading.completed_chunks.clear();
        }
        for place in &mut self.0.places {
            place.lost = None;
        }
        // Versions that were sent would filter out the replay.
        if !sink_is_readable {
            self.0.ledger.clear();
        }
        for state in self.0.tables.values_mut() {
            if std::mem::take(&mut state.damaged) {
                state.digests.clear();
            }
            state.unsettle_history();
            if !sink_is_readable {
                state.horizon = None;
            }
            // The positions were the only evidence of a gap, if there was one.
            if let Some(now) = scan_after {
                state.load.want_full_scan(Version::at(now));
            } else {
                // Without a database no scan can stand in for the records, so they are read after all.
                state.doubt = None;
            }
        }
        self.finish(request);
    }

    fn finish(&mut self, request: String) {
        let Manifest { finished_requests: finished, erasures, .. } = &mut *self.0;
        finished.push(request);
        for request in finished.drain(..finished.len().saturating_sub(FINISHED_REQUESTS)) {
            erasures.remove(&request);
        }
    }

    fn table(&mut self, name: impl ToString) -> &mut TableState {
        self.0.tables.entry(name.to_string()).or_default()
    }

    fn reading(&mut self, lane: LaneId) -> Option<&mut Reading> {
        match lane {
            LaneId::Main => Some(&mut self.0.main),
            LaneId::Place(id) => self.place(id).map(|place| &mut place.reading),
        }
    }

    fn readings(&mut self) -> impl Iterator<Item = &mut Reading> {
        let Manifest { main, places, .. } = &mut *self.0;
        places.iter_mut().map(|place| &mut place.reading).chain([main])
    }
}
