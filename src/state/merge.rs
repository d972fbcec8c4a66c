//! Last writer wins: which of a batch's changes the sink must apply.

use std::{io, sync::Arc};

use arrow_array::RecordBatch;
use hashbrown::{HashTable, hash_table};

use super::{Entry, TableIndex};
use crate::model::{Changes, Counts, Digest, Key, Op, Origin, TableSchema, Version};

/// Versions at or below which a table's stream changes are not taken at face value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Thresholds {
    /// A full scan stands in for everything up to here.
    pub floor: Option<Version>,
    /// Tombstones up to here may have expired.
    pub horizon: Option<Version>,
}

#[derive(Clone, Copy, Debug)]
pub struct Winner {
    pub key: Key,
    pub version: Version,
    pub op: Op,
    pub origin: Origin,
    /// Which of [`Merge::changes`], and which row of it.
    pub at: (u32, u32),
    /// The live row that it takes the place of.
    pub replaces: Option<Entry>,
}

/// One table's part of a batch, judged against acknowledged state.
pub struct Merge {
    pub table: Arc<TableSchema>,
    pub changes: Arc<Vec<Changes>>,
    /// At most one for a key, in the order of arrival.
    pub winners: Vec<Winner>,
    /// Changes that become dead letters, with the cause.
    pub refused: Vec<(Winner, String)>,
    pub counts: Counts,
    /// The table as it will be afterwards.
    pub digest: Digest,
    pub rows: u64,
    pub newest: Version,
}

impl Merge {
    /// `refusal` names what the sink could not take about a row of some changes.
    pub fn plan(
        index: &TableIndex,
        changes: Arc<Vec<Changes>>,
        thresholds: Thresholds,
        refusal: impl Fn(&Changes, usize) -> Option<String>,
    ) -> io::Result<Self> {
        let mut winners = newest_per_key(&changes, thresholds.floor);
        let known = index.keys.get_all(&winners.iter().map(|winner| winner.key).collect::<Vec<_>>())?;
        let (mut digest, mut rows, mut newest) = (index.digest, index.rows, index.newest);
        let (mut known, mut refused) = (known.into_iter(), Vec::new());
        winners.retain_mut(|winner| {
            let known = known.next().flatten();
            if known.is_some_and(|entry| !beats(winner, entry.version)) {
                return false;
            }
            winner.replaces = known.filter(Entry::is_live);
            let cause = unjudgeable(winner, thresholds.horizon);
            if let Some(cause) =
                cause.or_else(|| refusal(&changes[winner.at.0 as usize], winner.at.1 as usize))
            {
                refused.push((*winner, cause));
                return false;
            }
            if let Some(old) = winner.replaces {
                digest.remove(winner.key, old.version);
                rows -= 1;
            }
            if winner.op != Op::Delete {
                digest.add(winner.key, winner.version);
                rows += 1;
            }
            newest = newest.max(winner.version);
            true
        });
        let read: usize = changes.iter().filter(|c| c.origin == Origin::Stream).map(|c| c.keys.len()).sum();
        let applied = winners.iter().filter(|winner| winner.origin == Origin::Stream).count() as u64;
        let dead_letter = refused.iter().filter(|(winner, _)| winner.origin == Origin::Stream).count() as u64;
        let counts = Counts {
            applied,
            dead_letter,
            superseded: read as u64 - applied - dead_letter,
            ..Counts::default()
        };
        Ok(Self { table: index.table.clone(), changes, winners, refused, counts, digest, rows, newest })
    }

    pub fn upserts(&self) -> impl Iterator<Item = &Winner> {
        self.winners.iter().filter(|winner| winner.op != Op::Delete)
    }

    /// Whether a reader would see a difference. A delete of an absent key only leaves a tombstone.
    pub fn changes_rows(&self) -> bool {
        self.winners.iter().any(|winner| winner.op != Op::Delete || winner.replaces.is_some())
    }

    /// The rows of [`Self::upserts`], in their order. Each batch is copied only when it is asked for.
    pub fn upserted_rows(&self) -> impl Iterator<Item = RecordBatch> + Send {
        let parts = self.winners.chunk_by(|a, b| a.at.0 == b.at.0);
        parts.filter_map(|winners| {
            let changes = &self.changes[winners[0].at.0 as usize];
            let mut mask = vec![false; changes.keys.len()];
            winners.iter().for_each(|winner| mask[winner.at.1 as usize] = winner.op != Op::Delete);
            mask.contains(&true).then(|| changes.filter(&mask).rows)
        })
    }
}

fn beats(change: &Winner, known: Version) -> bool {
    change.version > known || (change.version == known && change.origin == Origin::Scan)
}

fn unjudgeable(winner: &Winner, horizon: Option<Version>) -> Option<String> {
    let may_be_deleted =
        winner.op != Op::Delete && winner.origin != Origin::Scan && winner.replaces.is_none();
    (may_be_deleted && Some(winner.version) <= horizon).then(|| {
        "the change is older than tombstones that have expired, so its row may have been deleted since".into()
    })
}

fn newest_per_key(changes: &[Changes], floor: Option<Version>) -> Vec<Winner> {
    let total = changes.iter().map(|changes| changes.keys.len()).sum();
    let mut all: Vec<Winner> = Vec::with_capacity(total);
    let mut beaten = vec![false; total];
    let mut best: HashTable<u32> = HashTable::with_capacity(total);
    for (part, changes) in changes.iter().enumerate() {
        for (row, ((&key, &op), version)) in
            changes.keys.iter().zip(&changes.ops).zip(changes.versions()).enumerate()
        {
            if changes.origin != Origin::Scan && Some(version) <= floor {
                continue;
            }
            let at = (part as u32, row as u32);
            let change = Winner { key, version, op, origin: changes.origin, at, replaces: None };
            match best.entry(key.1, |&n| all[n as usize].key == key, |&n| all[n as usize].key.1) {
                hash_table::Entry::Vacant(vacant) => drop(vacant.insert(all.len() as u32)),
                hash_table::Entry::Occupied(mut rival)
                    if beats(&change, all[*rival.get() as usize].version) =>
                {
                    beaten[std::mem::replace(rival.get_mut(), all.len() as u32) as usize] = true;
                }
                hash_table::Entry::Occupied(_) => continue,
            }
            all.push(change);
        }
    }
    let mut beaten = beaten.into_iter();
    all.retain(|_| beaten.next() == Some(false));
    all
}
