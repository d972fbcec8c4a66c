//! Goes on without state files that are damaged.

use super::Change;
use crate::{
    model::{Time, Version},
    store::damage::Content,
};

impl Change<'_> {
    /// With `can_scan`, a scan follows for each table that may have lost something.
    pub fn forget_files(mut self, request: String, lost: &[Content], can_scan: bool, now: Time) {
        let newest = self.0.main.checkpoint.newest;
        let mut wronged = Vec::new();
        for content in lost {
            match content {
                Content::Tombstones { tables, file } => {
                    // As if they had expired: a change that they would have beaten becomes a dead letter.
                    self.0.ledger.retain(|other| other != file);
                    for table in tables {
                        let state = self.table(table);
                        state.horizon =
                            state.horizon.max(Some(newest.min(Version::latest_for(file.stored_at))));
                    }
                    wronged.extend(tables.iter().cloned());
                }
                Content::Erased { table, .. } => self.table(table).erased = None,
                Content::Letters(file) => {
                    self.0.letters.retain(|other| other.name != file.name);
                    wronged.extend(self.0.tables.keys().cloned());
                }
                Content::Piece { chunk, .. } => {
                    self.readings().for_each(|reading| _ = reading.parked.remove(chunk));
                    wronged.extend(self.0.tables.keys().cloned());
                }
                Content::Positions(file) => {
                    for reading in self.readings() {
                        reading.checkpoint.older_positions.take_if(|name| name == file);
                    }
                    // They were the only evidence of a gap, if there was one.
                    wronged.extend(self.0.tables.keys().cloned());
                }
            }
        }
        for name in wronged.into_iter().filter(|_| can_scan) {
            self.table(name).load.want_full_scan(Version::at(now));
        }
        self.finish(request);
    }
}
