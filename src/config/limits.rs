//! How `limits.memory` is shared out.

use std::path::PathBuf;

/// Clients, buffers and tables' metadata, which do not shrink with the limit.
const PROGRAM_BYTES: usize = 72 << 20;

// Each user's weight. One that these settings do not have leaves its share to the others.
const INDEX: usize = 32;
const BATCH: usize = 16;
const ROW_GROUP: usize = 3;
const FETCH: usize = 15;
/// No less than a batch, since a recovery takes twice this to hold both.
const HELD: usize = 16;
const RECENT: usize = 6;
/// Memory that is free but that the allocator cannot give back.
const SLACK: usize = 12;

#[derive(Clone, Debug)]
pub struct Limits {
    pub memory: usize,
    pub dead_letters: usize,
    pub spill_folder: PathBuf,
    pub(super) fetches: bool,
    pub(super) holds: bool,
    pub(super) keeps_history: bool,
}

impl Limits {
    fn share(&self, weight: usize) -> usize {
        // One batch is queued, one is committed, and merging or partitioning that one needs room too.
        let batches = BATCH * 5 / 2;
        // A compaction reads two and fills another, while a commit fills a fourth.
        let row_groups = 4 * ROW_GROUP;
        let optional = usize::from(self.fetches) * FETCH
            + usize::from(self.holds) * HELD
            + usize::from(self.keeps_history) * RECENT;
        let total = INDEX + batches + row_groups + optional + SLACK;
        (self.memory - PROGRAM_BYTES.min(self.memory / 4 * 3)) / total * weight
    }

    pub fn index_bytes(&self) -> usize {
        self.share(INDEX)
    }

    pub fn batch_bytes(&self) -> usize {
        self.share(BATCH)
    }

    pub fn row_group_bytes(&self) -> usize {
        self.share(ROW_GROUP)
    }

    /// For the versions that histories have last been given.
    pub fn recent_bytes(&self) -> usize {
        self.share(RECENT)
    }

    /// For replies from Kinesis.
    pub fn fetch_bytes(&self) -> usize {
        self.share(FETCH)
    }

    /// For changes that wait for the rest of their transactions, or for their table's interval.
    pub fn held_bytes(&self) -> usize {
        self.share(HELD)
    }
}
