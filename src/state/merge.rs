//! Last writer wins: which of a batch's changes the sink must apply.

use std::{io, sync::Arc};

use arrow_array::RecordBatch;
use arrow_select::filter::filter_record_batch;

use super::{
    Entry, TableIndex,
    standings::{Standings, beats},
};
use crate::{
    model::{Changes, Counts, Digest, Key, Op, Origin, TableSchema, Version},
    platform::cpu,
};

const PARTS_COPIED_AT_ONCE: usize = 16;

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

/// What some of a batch's changes do to their table.
#[derive(Default)]
struct Effect {
    winners: Vec<Winner>,
    refused: Vec<(Winner, String)>,
    /// Winners from the stream.
    applied: u64,
    digest: Digest,
    added_rows: u64,
    removed_rows: u64,
    removed_future_rows: u64,
    newest: Version,
}

impl Effect {
    fn add(&mut self, winner: Winner, ceiling: Version) {
        if let Some(old) = winner.replaces {
            self.digest.remove(winner.key, old.version);
            self.removed_rows += 1;
            self.removed_future_rows += u64::from(old.version > ceiling);
        }
        if winner.op != Op::Delete {
            self.digest.add(winner.key, winner.version);
            self.added_rows += 1;
        }
        self.applied += u64::from(winner.origin == Origin::Stream);
        self.newest = self.newest.max(winner.version);
        self.winners.push(winner);
    }
}

impl Merge {
    /// `refusal` names what the sink could not take about a row of some changes.
    pub fn plan(
        index: &TableIndex,
        changes: Arc<Vec<Changes>>,
        thresholds: Thresholds,
        refusal: impl Fn(&Changes, usize) -> Option<String> + Sync,
    ) -> io::Result<Self> {
        let effects = Standings::new(&index.keys, &changes, thresholds.floor)?.fold(
            |rows| Effect { winners: Vec::with_capacity(rows), ..Effect::default() },
            |effect, mut winner, known| {
                if known.is_some_and(|known| stands(known, &winner, thresholds)) {
                    return;
                }
                winner.replaces = known.filter(Entry::is_live);
                let cause = unjudgeable(&winner, thresholds.horizon);
                match cause.or_else(|| refusal(&changes[winner.part as usize], winner.row as usize)) {
                    Some(cause) => effect.refused.push((winner, cause)),
                    None => effect.add(winner, thresholds.ceiling),
                }
            },
        );
        let read: usize = changes.iter().filter(|c| c.origin == Origin::Stream).map(|c| c.keys.len()).sum();
        let mut merge = Self {
            table: index.table.clone(),
            changes,
            winners: Vec::with_capacity(effects.iter().map(|effect| effect.winners.len()).sum()),
            refused: Vec::new(),
            doubles: index.doubles.iter().map(|(_, entry)| *entry).collect(),
            counts: Counts::default(),
            digest: index.digest,
            rows: index.rows - index.doubles.len() as u64,
            future_rows: index.future_rows,
            newest: index.newest,
            ceiling: thresholds.ceiling,
        };
        index.doubles.iter().for_each(|(key, double)| merge.digest.remove(*key, double.version));
        effects.into_iter().for_each(|effect| merge.take_in(effect));
        merge.counts.superseded = read as u64 - merge.counts.total();
        Ok(merge)
    }

    fn take_in(&mut self, effect: Effect) {
        let letters = effect.refused.iter().filter(|(winner, _)| winner.origin == Origin::Stream).count();
        self.counts += Counts { applied: effect.applied, dead_letter: letters as u64, ..Counts::default() };
        self.winners.extend(effect.winners);
        self.refused.extend(effect.refused);
        self.digest.add_all(effect.digest);
        self.rows = self.rows + effect.added_rows - effect.removed_rows;
        self.future_rows = self.future_rows.saturating_sub(effect.removed_future_rows);
        self.newest = self.newest.max(effect.newest);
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

    /// The rows of [`Self::upserts`], in their order. Batches are copied a few at a time, as they are asked for.
    pub fn upserted_rows(&self) -> impl Iterator<Item = RecordBatch> + Send {
        let mut parts = self.by_part();
        let copies = std::iter::from_fn(move || {
            let some: Vec<_> = parts.by_ref().take(PARTS_COPIED_AT_ONCE).collect();
            let rows = some.iter().map(|(_, winners)| winners.len()).sum();
            (rows > 0).then(|| cpu::map(some, rows, |(changes, winners)| upserted(changes, winners)))
        });
        copies.flatten().flatten()
    }
}

fn upserted(changes: &Changes, winners: &[Winner]) -> Option<RecordBatch> {
    let mut mask = vec![false; changes.keys.len()];
    winners.iter().for_each(|winner| mask[winner.row as usize] = winner.op != Op::Delete);
    let has_any = mask.contains(&true);
    has_any.then(|| filter_record_batch(&changes.rows, &mask.into()).expect("the mask fits the rows"))
}

/// Whether the index's entry for a key holds against this change.
fn stands(known: Entry, change: &Winner, thresholds: Thresholds) -> bool {
    let yields = thresholds.was_filtered
        && !known.is_live()
        && change.op != Op::Delete
        && known.version == change.version;
    !beats(change.version, change.origin, known.version) && known.version <= thresholds.ceiling && !yields
}

fn unjudgeable(winner: &Winner, horizon: Option<Version>) -> Option<String> {
    let may_be_deleted =
        winner.op != Op::Delete && winner.origin != Origin::Scan && winner.replaces.is_none();
    (may_be_deleted && horizon.is_some_and(|horizon| winner.version <= horizon)).then(|| {
        "the change is older than tombstones that have expired, so its row may have been deleted since".into()
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::{
        config::Config,
        model::{KeySeed, versions_of},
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
    fn a_batch_that_is_judged_on_many_cores_gives_each_keys_newest_change_in_the_order_of_arrival() {
        let mut index = index(&[]);
        let mut rng = SmallRng::seed_from_u64(1);
        let mut model = BTreeMap::new();
        for _ in 0..3 {
            let all: Vec<_> = (0..60_000)
                .map(|_| {
                    (
                        KeySeed(1, 2).hash(&rng.random_range(0..50_000u32).to_le_bytes()),
                        Version(rng.random_range(1..9)),
                    )
                })
                .collect();
            let mut wanted = BTreeMap::new();
            for (at, &(key, version)) in all.iter().enumerate().filter(|(_, (_, version))| version.0 > 2) {
                if model.get(&key).is_none_or(|known| version > *known) {
                    model.insert(key, version);
                    wanted.insert(key, at);
                }
            }
            let mut wanted = Vec::from_iter(wanted.into_values());
            wanted.sort();
            let updates = |some: &[(Key, Version)]| Changes {
                ops: vec![Op::Update; some.len()],
                origin: Origin::Stream,
                ..Changes::from_tombstones(&index.table, some)
            };
            let changes = Arc::new(all.chunks(700).map(updates).collect());
            let thresholds = Thresholds { floor: Some(Version(2)), ..OPEN };
            let merge = Merge::plan(&index, changes, thresholds, |_, _| None).unwrap();
            assert_eq!(
                Vec::from_iter(merge.winners.iter().map(|it| (it.part * 700 + it.row) as usize)),
                wanted
            );
            let written = merge.upserted_rows().flat_map(|rows| Vec::from_iter(versions_of(&rows)));
            assert!(written.eq(wanted.iter().map(|&at| all[at].1)));
            let mut digest = Digest::default();
            model.iter().for_each(|(key, version)| digest.add(*key, *version));
            assert_eq!((merge.rows, merge.digest), (model.len() as u64, digest));
            index.apply(&merge, Slots::ByKey).unwrap();
        }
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
