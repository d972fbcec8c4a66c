//! What is known of each key, and the rule that decides which change wins.

mod bloom;
mod budget;
mod index;
mod loader;
mod merge;
mod moves;
mod newest;
mod run;
mod scratch;
mod sorter;
mod spill;
mod standings;
mod stored;

use std::{io, sync::Arc};

pub use budget::Budget;
pub use index::{Entry, Index, Slot};
pub use merge::{Merge, Thresholds, Winner};
pub use moves::{Moves, Vacated};
pub use newest::{Newest, Rank};

use crate::model::{Digest, Key, Op, TableSchema, Version};

/// One table's keys as of the sink's last acknowledgement.
pub struct TableIndex {
    pub table: Arc<TableSchema>,
    pub keys: Index,
    pub digest: Digest,
    pub rows: u64,
    pub newest: Version,
    /// While loading, versions above this are no real commit times.
    pub ceiling: Version,
    /// Rows that have such a version. Any change replaces one.
    pub future_rows: u64,
    /// Second rows for a key, which only another writer can have added. The next merge removes them.
    pub doubles: Vec<(Key, Entry)>,
    loading: loader::Loading,
}

/// Live rows that a sink read back.
#[derive(Default)]
pub struct LiveRows {
    pub keys: Vec<Key>,
    pub entries: Vec<Entry>,
}

/// What a sink tells of a table as it opens it.
pub enum Found {
    /// How many rows are to come. It only saves time.
    Count(usize),
    Rows(Vec<LiveRows>),
}

/// Where a sink has put a merge's rows.
pub enum Slots {
    /// One for each upsert, in order.
    Each(Vec<Slot>),
    /// The same, and other rows that the sink has moved in that commit.
    EachAndMoved(Vec<Slot>, Vec<LiveRows>),
    /// The sink finds a row by its key.
    ByKey,
    /// The sink cannot be read back, so the index keeps versions alone, as it does for deleted keys.
    Unreadable,
}

impl LiveRows {
    pub fn pairs(&self) -> impl Iterator<Item = (Key, Entry)> {
        self.keys.iter().copied().zip(self.entries.iter().copied())
    }
}

impl TableIndex {
    pub fn new(table: Arc<TableSchema>, budget: &Arc<Budget>, ceiling: Version) -> Self {
        Self {
            table,
            keys: Index::new(budget),
            digest: Digest::default(),
            rows: 0,
            newest: Version(0),
            ceiling,
            future_rows: 0,
            doubles: Vec::new(),
            loading: Default::default(),
        }
    }

    pub fn forget_tombstones(&mut self, tombstones: &[(Key, Version)]) -> io::Result<()> {
        let keys: Vec<_> = tombstones.iter().map(|(key, _)| *key).collect();
        let known = tombstones.iter().zip(self.keys.get_all(&keys)?);
        let expired = known
            .filter(|((_, version), entry)| entry.is_some_and(|e| !e.is_live() && e.version == *version));
        self.keys.put_all(expired.map(|((key, _), _)| (*key, Entry::ABSENT)))
    }

    /// Records a merge that the sink acknowledged.
    pub fn apply(&mut self, merge: &Merge, slots: Slots) -> io::Result<()> {
        let (each, otherwise) = match slots {
            Slots::Each(slots) => (slots, None),
            Slots::EachAndMoved(slots, moved) => {
                self.keys.put_all(moved.iter().flat_map(LiveRows::pairs))?;
                (slots, None)
            }
            Slots::ByKey => (Vec::new(), Some(Slot(0))),
            Slots::Unreadable => (Vec::new(), Some(Slot::TOMBSTONE)),
        };
        let mut each = each.into_iter();
        self.keys.put_all(merge.winners.iter().map(|winner| {
            let slot = match winner.op {
                Op::Delete => Slot::TOMBSTONE,
                Op::Insert | Op::Update => each.next().or(otherwise).expect("a slot for each upsert"),
            };
            (winner.key, Entry { version: winner.version, slot })
        }))?;
        self.digest = merge.digest;
        self.rows = merge.rows;
        self.newest = merge.newest;
        self.future_rows = merge.future_rows;
        self.doubles = Vec::new();
        Ok(())
    }
}
