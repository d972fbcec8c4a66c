//! Undoes what a commit time in the future did to the manifest.
//!
//! Such a record is a dead letter now, but earlier releases took it at face value. It could then
//! become a floor, a horizon, a cut or a tombstone, and everything after it lost to that.

use std::time::Duration;

use super::Change;
use crate::{
    model::{Time, Version},
    store::Load,
};

impl Change<'_> {
    /// Returns whether anything was in the future. Each table that lost changes to it is scanned.
    ///
    /// This happens once. From then on the stored times are real ones, and it is our clock that may be wrong.
    pub fn heal(mut self, now: Time, keep_tombstones: Duration, can_scan: bool) -> bool {
        let checkpoint = &mut self.0.main.checkpoint;
        if std::mem::replace(&mut checkpoint.has_only_real_times, true) {
            return false;
        }
        let ceiling = Version::ceiling(now.max(checkpoint.committed_at.unwrap_or(now)));
        let forget = |version: &mut Option<Version>| version.take_if(|version| *version > ceiling).is_some();
        let mut was_poisoned = checkpoint.newest > ceiling;
        if was_poisoned {
            // Opening the tables raises it to the newest real version that they hold.
            checkpoint.newest = Version(0);
        }
        was_poisoned |= forget(&mut checkpoint.cut) | forget(&mut checkpoint.sealed_cut);
        for state in self.0.tables.values_mut() {
            let Load { wanted, running, again_after, .. } = &mut state.load;
            let had_future_scan = wanted.take_if(|wanted| wanted.after > ceiling).is_some()
                | running.take_if(|scan| scan.version > ceiling).is_some()
                | forget(again_after);
            let had_future_horizon = forget(&mut state.horizon);
            if had_future_horizon {
                // Real tombstones have expired under it too.
                state.horizon = Some(Version::at(now).minus(keep_tombstones));
            }
            if had_future_scan | had_future_horizon | forget(&mut state.floor) {
                was_poisoned = true;
                if can_scan {
                    state.load.want_full_scan(Version::at(now));
                }
            }
        }
        was_poisoned
    }

    pub fn note_loss_to_the_future(mut self) {
        self.0.main.checkpoint.lost_to_the_future = true;
    }
}
