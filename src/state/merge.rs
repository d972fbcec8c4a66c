//! Last writer wins: which of a batch's changes the sink must apply.

use std::{io, sync::Arc};

use arrow_array::RecordBatch;
use arrow_select::filter::filter_record_batch;
use hashbrown::{HashTable, hash_table};

use super::{Entry, TableIndex};
use crate::model::{Changes, Counts, Digest, Key, Op, Origin, TableSchema, Version};

/// Versions past which a table's changes and rows are not taken at face value.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    /// A full scan stands in for everything up to here.
    pub floor: Option<Version>,
    /// Tombstones up to here may have expired.
    pub horizon: Option<Version>,
    /// A row above this has no real commit time, and loses to any change.
    pub ceiling: Version,
    /// A tombstone may be of a change that failed an earlier filter, and then yields to that same change.
    pub was_filtered: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Winner {
    pub key: Key,
    pub version: Version,
    pub op: Op,
    pub origin: Origin,
    /// Which of [`Merge::changes`] it is in.
    pub part: u32,
    pub row: u32,
    /// The live row that it takes the place of.
    pub replaces: Option<Entry>,
}

impl Winner {
    /// Each of these changes, before it has met any other. `part` is their place in [`Merge::changes`].
    pub fn each_of(changes: &Changes, part: u32) -> impl Iterator<Item = Self> {
        let rows = changes.keys.iter().zip(&changes.ops).zip(changes.versions()).zip(0..);
        rows.map(move |(((&key, &op), version), row)| Self {
            key,
            version,
            op,
            origin: changes.origin,
            part,
            row,
            replaces: None,
        })
    }
}

/// One table's part of a batch, judged against acknowledged state.
pub struct Merge {
    pub table: Arc<TableSchema>,
    pub changes: Arc<Vec<Changes>>,
    /// At most one for a key, in the order of arrival.
    pub winners: Vec<Winner>,
    /// Changes that become dead letters, with the cause.
    pub refused: Vec<(Winner, String)>,
    /// Rows to remove besides those that winners replace: see [`TableIndex::doubles`].
    pub doubles: Vec<Entry>,
    pub counts: Counts,
    /// The table as it will be afterwards.
    pub digest: Digest,
    pub rows: u64,
    pub future_rows: u64,
    pub newest: Version,
    pub ceiling: Version,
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
        let mut known = known.into_iter();
        let mut refused = Vec::new();
        let TableIndex { mut digest, mut rows, mut newest, mut future_rows, .. } = *index;
        let ceiling = thresholds.ceiling;
        for (key, double) in &index.doubles {
            digest.remove(*key, double.version);
            rows -= 1;
        }
        winners.retain_mut(|winner| {
            let known = known.next().flatten();
            let yields = |entry: Entry| {
                thresholds.was_filtered
                    && !entry.is_live()
                    && winner.op != Op::Delete
                    && entry.version == winner.version
            };
            if known.is_some_and(|it| !beats(winner, it.version) && it.version <= ceiling && !yields(it)) {
                return false;
            }
            winner.replaces = known.filter(Entry::is_live);
            let cause = unjudgeable(winner, thresholds.horizon);
            if let Some(cause) =
                cause.or_else(|| refusal(&changes[winner.part as usize], winner.row as usize))
            {
                refused.push((*winner, cause));
                return false;
            }
            if let Some(old) = winner.replaces {
                digest.remove(winner.key, old.version);
                rows -= 1;
                future_rows = future_rows.saturating_sub((old.version > ceiling).into());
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
        Ok(Self {
            table: index.table.clone(),
            changes,
            winners,
            refused,
            doubles: index.doubles.iter().map(|(_, entry)| *entry).collect(),
            counts,
            digest,
            rows,
            future_rows,
            newest,
            ceiling,
        })
    }

    /// Adds rows to a history. Each winner is an insert that replaces nothing.
    pub fn appending(history: Arc<TableSchema>, changes: Vec<Changes>, winners: Vec<Winner>) -> Self {
        Self {
            table: history,
            changes: Arc::new(changes),
            newest: winners.iter().map(|winner| winner.version).max().unwrap_or_default(),
            winners,
            refused: Vec::new(),
            doubles: Vec::new(),
            counts: Counts::default(),
            digest: Digest::default(),
            rows: 0,
            future_rows: 0,
            ceiling: Version(i64::MAX),
        }
    }

    pub fn upserts(&self) -> impl Iterator<Item = &Winner> {
        self.winners.iter().filter(|winner| winner.op != Op::Delete)
    }

    /// Whether a reader would see a difference. A delete of an absent key only leaves a tombstone.
    pub fn changes_rows(&self) -> bool {
        let is_visible = |winner: &Winner| winner.op != Op::Delete || winner.replaces.is_some();
        self.winners.iter().any(is_visible) || !self.doubles.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.winners.is_empty() && self.doubles.is_empty()
    }

    /// The winners in their order, with the changes that each run of them is in.
    pub fn by_part(&self) -> impl Iterator<Item = (&Changes, &[Winner])> + Send {
        let runs = self.winners.chunk_by(|a, b| a.part == b.part);
        runs.map(|winners| (&self.changes[winners[0].part as usize], winners))
    }

    /// The rows of [`Self::upserts`], in their order. Each batch is copied only when it is asked for.
    pub fn upserted_rows(&self) -> impl Iterator<Item = RecordBatch> + Send {
        self.by_part().filter_map(|(changes, winners)| {
            let mut mask = vec![false; changes.keys.len()];
            winners.iter().for_each(|winner| mask[winner.row as usize] = winner.op != Op::Delete);
            let has_any = mask.contains(&true);
            has_any.then(|| filter_record_batch(&changes.rows, &mask.into()).expect("the mask fits the rows"))
        })
    }
}

fn beats(change: &Winner, known: Version) -> bool {
    change.version > known || (change.version == known && change.origin == Origin::Scan)
}

fn unjudgeable(winner: &Winner, horizon: Option<Version>) -> Option<String> {
    let may_be_deleted =
        winner.op != Op::Delete && winner.origin != Origin::Scan && winner.replaces.is_none();
    (may_be_deleted && horizon.is_some_and(|horizon| winner.version <= horizon)).then(|| {
        "the change is older than tombstones that have expired, so its row may have been deleted since".into()
    })
}

fn newest_per_key(changes: &[Changes], floor: Option<Version>) -> Vec<Winner> {
    let total = changes.iter().map(|changes| changes.keys.len()).sum();
    let mut all: Vec<Winner> = Vec::with_capacity(total);
    let mut beaten = vec![false; total];
    let mut best: HashTable<u32> = HashTable::with_capacity(total);
    for (changes, part) in changes.iter().zip(0..) {
        for change in Winner::each_of(changes, part) {
            if change.origin != Origin::Scan && floor.is_some_and(|floor| change.version <= floor) {
                continue;
            }
            let key = change.key;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::Config,
        model::KeySeed,
        schema,
        state::{Budget, LiveRows, Slot, Slots},
    };

    const OPEN: Thresholds =
        Thresholds { floor: None, horizon: None, ceiling: Version(1000), was_filtered: false };

    fn key(id: u8) -> Key {
        KeySeed(1, 2).hash(&[id])
    }

    /// Each row is an id and a version, and its slot is its place in the list.
    fn index(rows: &[(u8, i64)]) -> TableIndex {
        let tables = schema::parse("CREATE TABLE t (id int PRIMARY KEY)").unwrap();
        let tables = schema::map(tables, &Config::parse("", "/".as_ref()).unwrap()).unwrap();
        let budget = Budget::new(1 << 20, std::env::temp_dir());
        let mut index = TableIndex::new(tables.mirrored[0].clone(), &budget, OPEN.ceiling);
        let entry = |(&(id, version), slot)| (key(id), Entry { version: Version(version), slot: Slot(slot) });
        let (keys, entries) = rows.iter().zip(0..).map(entry).unzip();
        index.load(&[LiveRows { keys, entries }]).unwrap();
        index.finish_loading().unwrap();
        index
    }

    fn plan(index: &TableIndex, origin: Origin, thresholds: Thresholds, changes: &[(Op, u8, i64)]) -> Merge {
        let change = |&(op, id, version): &(Op, u8, i64)| Changes {
            ops: vec![op],
            origin,
            ..Changes::from_tombstones(&index.table, &[(key(id), Version(version))])
        };
        Merge::plan(index, Arc::new(changes.iter().map(change).collect()), thresholds, |_, _| None).unwrap()
    }

    fn winners(merge: &Merge) -> Vec<i64> {
        merge.winners.iter().map(|winner| winner.version.0).collect()
    }

    #[test]
    fn the_newest_change_wins_and_the_digest_follows() {
        let changes = [(Op::Update, 1, 30), (Op::Update, 1, 20), (Op::Delete, 2, 11), (Op::Update, 3, 5)];
        let merge = plan(&index(&[(1, 10), (2, 10), (3, 10)]), Origin::Stream, OPEN, &changes);
        assert_eq!(winners(&merge), [30, 11]);
        assert_eq!((merge.counts.applied, merge.counts.superseded, merge.rows), (2, 2, 2));
        assert_eq!(merge.digest, index(&[(1, 30), (3, 10)]).digest);
    }

    #[test]
    fn a_delete_of_an_absent_key_changes_no_row_and_still_beats_older_changes() {
        let mut index = index(&[]);
        let merge = plan(&index, Origin::Stream, OPEN, &[(Op::Delete, 1, 30)]);
        assert!(!merge.changes_rows() && !merge.is_empty());
        index.apply(&merge, Slots::ByKey).unwrap();
        assert!(plan(&index, Origin::Stream, OPEN, &[(Op::Update, 1, 20)]).is_empty());
    }

    #[test]
    fn only_a_scan_wins_a_tie_and_passes_the_floor() {
        let thresholds = Thresholds { floor: Some(Version(10)), ..OPEN };
        let changes = [(Op::Update, 1, 20), (Op::Update, 2, 10)];
        assert!(plan(&index(&[(1, 20)]), Origin::Stream, thresholds, &changes).is_empty());
        assert_eq!(winners(&plan(&index(&[(1, 20)]), Origin::Scan, thresholds, &changes)), [20, 10]);
    }

    #[test]
    fn below_the_horizon_only_a_key_without_a_row_is_refused() {
        let thresholds = Thresholds { horizon: Some(Version(30)), ..OPEN };
        let changes = [(Op::Update, 1, 20), (Op::Update, 2, 30), (Op::Update, 3, 31)];
        let merge = plan(&index(&[(1, 10)]), Origin::Stream, thresholds, &changes);
        assert_eq!((winners(&merge), merge.refused[0].0.key), (vec![20, 31], key(2)));
    }

    #[test]
    fn the_older_of_two_rows_for_a_key_is_removed() {
        let merge = plan(&index(&[(1, 20), (1, 10), (2, 10)]), Origin::Stream, OPEN, &[]);
        assert_eq!(merge.doubles, [Entry { version: Version(10), slot: Slot(1) }]);
        assert_eq!((merge.rows, merge.digest), (2, index(&[(1, 20), (2, 10)]).digest));
    }
}
