//! Rebuilds a table's index from its live rows and its stored tombstones.
//!
//! Entries go into the hash tables while they fit. Once they do not, all are sorted straight to
//! disk, which costs far less than filling and spilling the tables again and again.

use std::{io, sync::Arc};

use super::{
    Budget, Entry, Found, LiveRows, Slot, TableIndex,
    budget::Loan,
    index::{PARTS, Part, part_of},
    sorter::{self, Buckets, Sorter},
    spill::Spilled,
    stored::{self, DiskEntry},
};
use crate::{
    model::{Key, Version},
    platform::cpu,
};

/// Entries go to each of the sorters' buckets in turn, and a disk is slow to take many small writes.
const MOST_UNSTAGED_BYTES: usize = 48 << 20;
/// Buckets are a little larger than an even share.
const UNSTAGED_ENTRY_BYTES: usize = stored::BYTES + 5;

/// What the sink holds and should not.
#[derive(Default)]
struct Pending {
    /// Tombstones that are newer than a live row: deletes that were remembered but never committed.
    deletes: Vec<(Key, Version)>,
    doubles: Vec<(Key, Entry)>,
}

type Step = fn(&mut PartLoad, &mut Part, &Arc<Budget>) -> io::Result<()>;

#[derive(Default)]
pub struct Loading {
    parts: [PartLoad; PARTS],
    entries: usize,
    /// How many rows the sink has said will come.
    foretold: usize,
    /// How many entries were left when repeats were last dropped.
    distinct: usize,
    is_sorting: bool,
    /// While sorting: how many entries wait to be written, and the memory that they may take.
    unstaged: usize,
    room: Option<Loan>,
}

impl Loading {
    fn has_room_for(&self, count: usize) -> bool {
        self.room.as_ref().is_some_and(|loan| (self.unstaged + count) * UNSTAGED_ENTRY_BYTES <= loan.bytes)
    }

    /// For `count` entries, and while sorting for as many of the later ones as the budget allows.
    fn make_room(&mut self, count: usize, budget: &Arc<Budget>) {
        let wanted = if self.is_sorting { self.foretold.saturating_sub(self.entries) } else { 0 };
        let loan = budget.lend((wanted * UNSTAGED_ENTRY_BYTES).min(MOST_UNSTAGED_BYTES));
        let entries = count.max(loan.bytes / UNSTAGED_ENTRY_BYTES);
        self.parts.iter_mut().for_each(|load| load.items.reserve(entries / PARTS));
        self.room = (entries > count).then_some(loan);
    }
}

#[derive(Default)]
struct PartLoad {
    /// Entries that have yet to find their place.
    items: Buckets,
    sorter: Option<Sorter>,
    pending: Pending,
}

impl TableIndex {
    pub fn load_found(&mut self, found: Found) -> io::Result<()> {
        match found {
            Found::Count(rows) => self.reserve(rows),
            Found::Rows(batches) => self.load(&batches)?,
        }
        Ok(())
    }

    fn reserve(&mut self, rows: usize) {
        self.loading.foretold = rows;
        self.loading.is_sorting = !self.keys.reserve(rows);
    }

    pub(super) fn load(&mut self, batches: &[LiveRows]) -> io::Result<()> {
        let (mut digest, count) = (self.digest, batches.iter().map(|rows| rows.keys.len()).sum());
        let pairs = batches.iter().flat_map(LiveRows::pairs);
        self.add(pairs.inspect(|(key, entry)| digest.add(*key, entry.version)), count)?;
        (self.digest, self.rows) = (digest, self.rows + count as u64);
        let entries = batches.iter().flat_map(|rows| &rows.entries);
        self.future_rows += entries.filter(|entry| entry.version > self.ceiling).count() as u64;
        Ok(())
    }

    pub fn load_tombstones(&mut self, tombstones: &[(Key, Version)]) -> io::Result<()> {
        let entries =
            tombstones.iter().map(|&(key, version)| (key, Entry { version, slot: Slot::TOMBSTONE }));
        self.add(entries, tombstones.len())?;
        // A key may have been stored any number of times, and local disk should not have to hold them all.
        let distinct = self.loading.distinct.max(self.rows as usize);
        if self.loading.is_sorting && self.loading.entries > 3 * distinct {
            self.stage()?;
            self.sort_each_load(PartLoad::drop_repeats)?;
            let left = self.loading.parts.iter().flat_map(|load| &load.sorter).map(Sorter::len).sum();
            (self.loading.entries, self.loading.distinct) = (left, left);
        }
        Ok(())
    }

    fn add(&mut self, entries: impl Iterator<Item = (Key, Entry)>, count: usize) -> io::Result<()> {
        if !self.loading.has_room_for(count) {
            self.stage()?;
            self.loading.make_room(count, &self.keys.budget);
        }
        let parts = &mut self.loading.parts;
        for (key, entry) in entries {
            if entry.version <= self.ceiling {
                self.newest = self.newest.max(entry.version);
            }
            parts[part_of(key)].items.push((key, entry));
        }
        self.loading.entries += count;
        if !self.loading.is_sorting {
            self.for_each_load(count, PARTS, PartLoad::absorb)?;
            self.loading.is_sorting = self.loading.parts.iter().any(|load| !load.items.is_empty());
        }
        if self.loading.is_sorting {
            self.loading.unstaged += count;
        }
        if self.loading.room.is_none() { self.stage() } else { Ok(()) }
    }

    /// Writes the entries that wait.
    fn stage(&mut self) -> io::Result<()> {
        let entries = std::mem::take(&mut self.loading.unstaged);
        if entries > 0 {
            self.for_each_load(entries, PARTS, PartLoad::stage)?;
        }
        self.loading.room = None;
        Ok(())
    }

    /// Until this is called, the index may lack any of what was loaded. Returns the deletes that are pending.
    pub fn finish_loading(&mut self) -> io::Result<Vec<(Key, Version)>> {
        self.stage()?;
        self.sort_each_load(PartLoad::finish)?;
        let mut deletes = Vec::new();
        for load in std::mem::take(&mut self.loading).parts {
            deletes.extend(load.pending.deletes);
            self.doubles.extend(load.pending.doubles);
        }
        Ok(deletes)
    }

    /// Sorts no more parts at once than the budget allows, however many cores there are.
    fn sort_each_load(&mut self, each: Step) -> io::Result<()> {
        let entries = self.loading.entries;
        let at_once = self.keys.budget.free_bytes() / sorter::working_bytes(entries).max(1);
        self.for_each_load(entries, at_once.max(1), each)
    }

    fn for_each_load(&mut self, keys: usize, at_once: usize, each: Step) -> io::Result<()> {
        let mut work: Vec<_> = self.loading.parts.iter_mut().zip(&mut self.keys.parts).collect();
        let budget = &self.keys.budget;
        work.chunks_mut(at_once)
            .try_for_each(|work| {
                cpu::map(work, keys, |(load, part)| each(load, part, budget))
                    .into_iter()
                    .collect::<io::Result<()>>()
            })
            .map_err(|error| budget.explain(error))
    }
}

impl PartLoad {
    /// Moves the items into the hash table, and keeps those that it has no room for.
    fn absorb(&mut self, part: &mut Part, budget: &Arc<Budget>) -> io::Result<()> {
        for (key, entry) in std::mem::take(&mut self.items).iter() {
            if let Some(known) = part.find_mut(key) {
                combine(key, known, entry, &mut self.pending);
            } else if !part.try_insert((key, entry), budget) {
                self.items.push((key, entry));
            }
        }
        Ok(())
    }

    /// Moves the items to disk, with all that the hash table holds.
    fn stage(&mut self, part: &mut Part, budget: &Arc<Budget>) -> io::Result<()> {
        part.take_recent(budget).into_iter().for_each(|item| self.items.push(item));
        let sorter = self.sorter.take().map_or_else(|| Sorter::new(budget.folder()), Ok)?;
        self.sorter.insert(sorter).add(std::mem::take(&mut self.items))
    }

    fn drop_repeats(&mut self, _: &mut Part, _: &Arc<Budget>) -> io::Result<()> {
        let Some(sorter) = &mut self.sorter else { return Ok(()) };
        sorter.thin(|items| combine_repeats(items, &mut self.pending))
    }

    fn finish(&mut self, part: &mut Part, budget: &Arc<Budget>) -> io::Result<()> {
        let Some(sorter) = self.sorter.take() else { return Ok(()) };
        part.spilled = Spilled::of(sorter.finish(budget, |items| combine_repeats(items, &mut self.pending))?);
        Ok(())
    }
}

fn combine_repeats(sorted: &mut Vec<DiskEntry>, pending: &mut Pending) {
    sorted.dedup_by(|other, kept| {
        let (key, mut entry) = (stored::key(kept), stored::entry(kept));
        let is_same = stored::key(other) == key;
        if is_same {
            combine(key, &mut entry, stored::entry(other), pending);
            *kept = stored::encode((key, entry));
        }
        is_same
    });
}

/// A live row stands until its delete is committed; among tombstones the newest does.
fn combine(key: Key, known: &mut Entry, mut other: Entry, pending: &mut Pending) {
    if (other.is_live(), other.version) > (known.is_live(), known.version) {
        std::mem::swap(known, &mut other);
    }
    if other.is_live() {
        pending.doubles.push((key, other));
    } else if other.version > known.version {
        pending.deletes.push((key, other.version));
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, sync::Arc};

    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::{config::Config, model::KeySeed, schema};

    const KEYS: u32 = 60_000;

    fn index(budget: &Arc<Budget>) -> TableIndex {
        let tables = schema::parse("CREATE TABLE t (id int PRIMARY KEY)").unwrap();
        let tables = schema::map(tables, &Config::parse("", "/".as_ref()).unwrap()).unwrap();
        TableIndex::new(tables.mirrored[0].clone(), budget, Version(i64::MAX))
    }

    #[test]
    fn an_index_is_rebuilt_alike_whether_it_fits_at_first_at_last_or_never() {
        let mut rng = SmallRng::seed_from_u64(1);
        // Half of the keys share their prefixes with others.
        let key = |n: u32| match KeySeed(3, 4).hash(&n.to_le_bytes()) {
            Key(first, second) if n.is_multiple_of(2) => Key(first & 0xffc0_0000_ffff_ffff, second),
            key => key,
        };
        let keys: Vec<_> = (0..KEYS).map(key).collect();
        let entry = |n| Entry { version: Version(rng.random_range(1..9)), slot: Slot(n) };
        let live = [LiveRows { keys: keys[..25_000].into(), entries: (0..25_000).map(entry).collect() }];
        let tombstone = |_| (keys[rng.random_range(0..keys.len())], Version(rng.random_range(1..10)));
        let mut tombstones: Vec<_> = (0..KEYS).map(tombstone).collect();
        tombstones.push((keys[0], Version(99)));

        let (mut wanted, mut deletes): (BTreeMap<_, _>, BTreeMap<_, _>) = Default::default();
        for &(key, version) in &tombstones {
            let entry = wanted.entry(key).or_insert(Entry { version, slot: Slot::TOMBSTONE });
            entry.version = entry.version.max(version);
        }
        for (key, row) in live[0].pairs() {
            let newer = wanted.insert(key, row).filter(|tombstone| tombstone.version > row.version);
            deletes.extend(newer.map(|tombstone| (key, tombstone.version)));
        }
        let wanted: Vec<_> = keys.iter().map(|key| wanted.get(key).copied()).collect();

        for (limit, is_foretold, spills) in
            [(99 << 20, true, false), (1_500_000, true, true), (0, true, true), (0, false, true)]
        {
            let budget = Budget::new(limit, std::env::temp_dir());
            let mut index = index(&budget);
            index.reserve(if is_foretold { live[0].keys.len() } else { 0 });
            index.load(&live).unwrap();
            assert_eq!(index.loading.is_sorting, limit == 0);
            tombstones.chunks(25_000).for_each(|file| index.load_tombstones(file).unwrap());
            let mut pending = index.finish_loading().unwrap();
            pending.sort();
            assert_eq!(pending.into_iter().collect::<BTreeMap<_, _>>(), deletes);
            assert_eq!(index.keys.get_all(&keys).unwrap(), wanted);
            assert_eq!((index.rows, index.newest), (25_000, Version(99)));
            assert_eq!(budget.used_bytes() < 200_000, spills, "sorting to disk gives the memory back");
        }
    }

    #[test]
    fn entries_that_wait_to_be_written_count_against_the_budget_and_are_all_found() {
        let keys: Vec<_> = (0..KEYS).map(|n| KeySeed(3, 4).hash(&n.to_le_bytes())).collect();
        let entry = Entry { version: Version(1), slot: Slot(1) };
        let budget = Budget::new(2_000_000, std::env::temp_dir());
        let mut index = index(&budget);
        index.reserve(keys.len());
        let (few, many) = keys.split_at(20_000);
        for some in few.chunks(1000).chain(many.chunks(15_000)) {
            index.load(&[LiveRows { keys: some.into(), entries: vec![entry; some.len()] }]).unwrap();
            assert!(index.loading.unstaged * stored::BYTES <= budget.used_bytes());
        }
        assert!(index.loading.unstaged > 1000);
        index.finish_loading().unwrap();
        assert_eq!(index.keys.get_all(&keys).unwrap(), vec![Some(entry); keys.len()]);
        drop(index);
        assert_eq!(budget.used_bytes(), 0);
    }

    #[test]
    fn local_disk_holds_a_few_entries_for_each_key_however_often_it_was_stored() {
        let keys: Vec<_> = (0..KEYS / 3).map(|n| KeySeed(3, 4).hash(&n.to_le_bytes())).collect();
        let mut index = index(&Budget::new(0, std::env::temp_dir()));
        for version in [3, 12, 5, 1, 2, 4, 6, 7, 8, 9, 10, 11].map(Version) {
            index.load_tombstones(&keys.iter().map(|&key| (key, version)).collect::<Vec<_>>()).unwrap();
            let on_disk = index.loading.parts.iter().flat_map(|load| &load.sorter).map(Sorter::len);
            assert!((keys.len()..4 * keys.len()).contains(&on_disk.sum()));
        }
        assert_eq!(index.finish_loading().unwrap(), []);
        let newest = Some(Entry { version: Version(12), slot: Slot::TOMBSTONE });
        assert_eq!(index.keys.get_all(&keys).unwrap(), vec![newest; keys.len()]);
    }
}
