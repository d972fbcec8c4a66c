//! Finds each key's newest row among some rows of a history, in bounded memory. The rows are read twice.

use std::{io, sync::Arc};

use anyhow::Result;
use arrow_array::RecordBatch;
use futures::{Stream, TryStreamExt};
use hashbrown::HashMap;

use super::{Budget, Entry, Index, Slot};
use crate::{
    model::{Key, KeySeed, TableSchema, versions_of},
    platform::cpu,
};

const KEYS_AT_ONCE: usize = 100_000;

pub struct Newest {
    history: Arc<TableSchema>,
    seed: KeySeed,
    /// Each entry's slot is its row's load time, which decides between two rows of one version.
    index: Index,
    has_keyed_rows: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rank {
    Newest,
    Superseded,
    /// See [`TableSchema::lacks_key`].
    Unkeyed,
}

impl Newest {
    /// The columns that it needs of the rows.
    pub fn columns(history: &TableSchema) -> Vec<usize> {
        history.key.iter().copied().chain([history.loaded_at(), history.version_at()]).collect()
    }

    pub async fn among(
        mut batches: impl Stream<Item = Result<RecordBatch>> + Unpin,
        history: &Arc<TableSchema>,
        seed: KeySeed,
        budget: &Arc<Budget>,
    ) -> Result<Self> {
        let mut newest =
            Self { history: history.clone(), seed, index: Index::new(budget), has_keyed_rows: false };
        let mut recent = HashMap::new();
        while let Some(rows) = batches.try_next().await? {
            for (key, entry) in history.keys_of(&rows, seed).into_iter().zip(newest.entries(&rows)) {
                let known = recent.entry(key).or_insert(entry);
                *known = later(*known, entry);
            }
            newest.has_keyed_rows |= (0..rows.num_rows()).any(|row| !history.lacks_key(&rows, row));
            if recent.len() >= KEYS_AT_ONCE {
                cpu::in_place(|| newest.absorb(recent.drain().collect()))?;
            }
        }
        cpu::in_place(|| newest.absorb(recent.drain().collect()))?;
        Ok(newest)
    }

    fn entries(&self, rows: &RecordBatch) -> Vec<Entry> {
        let pairs = versions_of(rows).zip(self.history.load_times(rows));
        pairs.map(|(version, micros)| Entry { version, slot: Slot(micros as u64) }).collect()
    }

    fn absorb(&mut self, entries: Vec<(Key, Entry)>) -> io::Result<()> {
        let known = self.index.get_all(&entries.iter().map(|(key, _)| *key).collect::<Vec<_>>())?;
        let pairs = entries.into_iter().zip(known);
        self.index.put_all(pairs.map(|((key, entry), known)| (key, later(entry, known.unwrap_or(entry)))))
    }

    /// Whether a row of this rank had been superseded by the last of the rows that it was built from.
    pub fn is_superseded(&self, rank: Rank) -> bool {
        rank == Rank::Superseded || (rank == Rank::Unkeyed && self.has_keyed_rows)
    }

    /// Each row's key and rank. A row that it was not built from counts as superseded.
    pub fn rank(&self, rows: &RecordBatch) -> io::Result<(Vec<Key>, Vec<Rank>)> {
        let keys = self.history.keys_of(rows, self.seed);
        let known = cpu::in_place(|| self.index.get_all(&keys))?;
        let rank = |(row, (entry, known)): (usize, (Entry, Option<Entry>))| {
            if self.history.lacks_key(rows, row) {
                Rank::Unkeyed
            } else if known == Some(entry) {
                Rank::Newest
            } else {
                Rank::Superseded
            }
        };
        let ranks = self.entries(rows).into_iter().zip(known).enumerate().map(rank).collect();
        Ok((keys, ranks))
    }
}

fn later(a: Entry, b: Entry) -> Entry {
    std::cmp::max_by_key(a, b, |entry| (entry.version, entry.slot.0))
}
