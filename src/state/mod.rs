//! What is known of each key, and the rule that decides which change wins.

mod index;
mod loader;
mod merge;
mod scratch;
mod sorter;
mod spill;
mod stored;

use std::{io, sync::Arc};

pub use index::{Budget, Entry, Index, Slot};
pub use merge::{Merge, Thresholds, Winner};

use crate::model::{Digest, Key, Op, TableSchema, Version};

/// One table's keys as of the sink's last acknowledgement.
pub struct TableIndex {
    pub table: Arc<TableSchema>,
    pub keys: Index,
    pub digest: Digest,
    pub rows: u64,
    pub newest: Version,
    /// False until loaded, and again once the sink may hold something else.
    pub is_current: bool,
    loading: loader::Loading,
}

/// Live rows that a sink read back.
#[derive(Default)]
pub struct LiveRows {
    pub keys: Vec<Key>,
    pub entries: Vec<Entry>,
}

impl LiveRows {
    pub fn pairs(&self) -> impl Iterator<Item = (Key, Entry)> {
        self.keys.iter().copied().zip(self.entries.iter().copied())
    }
}

impl TableIndex {
    pub fn new(table: Arc<TableSchema>, budget: &Arc<Budget>) -> Self {
        let keys = Index::new(budget);
        Self {
            table,
            keys,
            digest: Digest::default(),
            rows: 0,
            newest: Version(0),
            is_current: false,
            loading: Default::default(),
        }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.table.clone(), &self.keys.budget);
    }

    pub fn forget_tombstones(&mut self, tombstones: &[(Key, Version)]) -> io::Result<()> {
        let keys: Vec<_> = tombstones.iter().map(|(key, _)| *key).collect();
        let known = tombstones.iter().zip(self.keys.get_all(&keys)?);
        let expired = known
            .filter(|((_, version), entry)| entry.is_some_and(|e| !e.is_live() && e.version == *version));
        self.keys.put_all(expired.map(|((key, _), _)| (*key, Entry::ABSENT)))
    }

    /// Records a merge that the sink acknowledged. `slots` has one for each upsert, in order.
    pub fn apply(&mut self, merge: &Merge, mut slots: impl Iterator<Item = Slot>) -> io::Result<()> {
        let was_current = std::mem::take(&mut self.is_current);
        self.keys.put_all(merge.winners.iter().map(|winner| {
            let slot = if winner.op == Op::Delete {
                Slot::TOMBSTONE
            } else {
                slots.next().expect("a slot per upsert")
            };
            (winner.key, Entry { version: winner.version, slot })
        }))?;
        (self.digest, self.rows, self.newest) = (merge.digest, merge.rows, merge.newest);
        self.is_current = was_current;
        Ok(())
    }
}
