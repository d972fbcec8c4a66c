//! A map from key to version and slot that stays within a memory budget.
//!
//! It is split by the key's first bits. Each part is a hash table; when one may not grow, it is
//! merged into that part's sorted file on local disk and emptied. It is a cache, so nothing is synced.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use hashbrown::HashTable;

use super::spill::{Run, prefix};
use crate::model::{Key, Version};

const PART_BITS: u32 = 4;
/// Below this a part grows whatever the budget, since spilling it would free nothing.
const SMALL_PART: usize = 512;
/// In a hash table that is full.
const LEAST_BYTES_PER_KEY: usize = 38;
const PARALLEL_KEYS: usize = 20_000;
const PUT_AT_ONCE: usize = 128 << 10;

/// Where a row is. Only the sink interprets it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot(pub u64);

impl Slot {
    pub const TOMBSTONE: Self = Self(u64::MAX);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub version: Version,
    pub slot: Slot,
}

impl Entry {
    /// Stored to remove a key, since it must also hide the key's entry on disk.
    pub const ABSENT: Self = Self { version: Version(i64::MIN), slot: Slot::TOMBSTONE };

    pub fn is_live(&self) -> bool {
        self.slot != Slot::TOMBSTONE
    }
}

/// Memory that all indexes share.
pub struct Budget {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
    folder: PathBuf,
}

impl Budget {
    pub fn new(limit_bytes: usize, folder: PathBuf) -> Arc<Self> {
        Arc::new(Self { limit_bytes, used_bytes: AtomicUsize::new(0), folder })
    }
}

pub struct Index {
    parts: Vec<Part>,
    budget: Arc<Budget>,
}

#[derive(Default)]
struct Part {
    recent: HashTable<(Key, Entry)>,
    spilled: Option<Run>,
    charged_bytes: usize,
}

/// Entries on their way to disk, by part.
pub struct Staging {
    parts: Vec<Vec<(Key, Entry)>>,
    charged_bytes: usize,
    budget: Arc<Budget>,
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.budget.used_bytes.fetch_sub(self.charged_bytes, Relaxed);
    }
}

fn part_of(key: Key) -> usize {
    (key.0 >> (64 - PART_BITS)) as usize
}

impl Index {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { parts: (0..1 << PART_BITS).map(|_| Part::default()).collect(), budget: budget.clone() }
    }

    pub fn budget(&self) -> Arc<Budget> {
        self.budget.clone()
    }

    /// Makes room in an empty index for this many keys, or else returns where to stage them.
    pub fn reserve(&mut self, keys: usize) -> Option<Staging> {
        let (budget, per_part) = (&self.budget, keys >> PART_BITS);
        if per_part > SMALL_PART && !budget.has_room(keys * LEAST_BYTES_PER_KEY) {
            let free = budget.limit_bytes.saturating_sub(budget.used_bytes.load(Relaxed));
            // As for a spill, a table that others crowded out still gets a little.
            let room = ((free / size_of::<(Key, Entry)>()) >> PART_BITS).max(per_part / 64).max(SMALL_PART);
            let parts: Vec<_> = self.parts.iter().map(|_| Vec::with_capacity(room)).collect();
            let charged_bytes = (room << PART_BITS) * size_of::<(Key, Entry)>();
            budget.used_bytes.fetch_add(charged_bytes, Relaxed);
            return Some(Staging { parts, charged_bytes, budget: budget.clone() });
        }
        while self.parts[0].recent.capacity() < per_part && budget.has_room(self.charged_bytes()) {
            self.parts.iter_mut().for_each(|part| part.grow(budget));
        }
        None
    }

    pub fn stage(
        &mut self,
        staging: &mut Staging,
        entries: impl Iterator<Item = (Key, Entry)>,
    ) -> io::Result<()> {
        for item in entries {
            let part = &mut staging.parts[part_of(item.0)];
            part.push(item);
            if part.len() == part.capacity() {
                self.spill_staged(staging)?;
            }
        }
        Ok(())
    }

    pub fn spill_staged(&mut self, staging: &mut Staging) -> io::Result<()> {
        let budget = &*self.budget;
        let mut work: Vec<_> = self.parts.iter_mut().zip(&mut staging.parts).collect();
        let outcome = for_each_part(&mut work, PARALLEL_KEYS, |(part, items)| part.spill(items, budget));
        outcome.map_err(|error| budget.explain(error))
    }

    fn charged_bytes(&self) -> usize {
        self.parts.iter().map(|part| part.charged_bytes).sum()
    }

    pub fn get_all(&self, keys: &[Key]) -> io::Result<Vec<Option<Entry>>> {
        let mut work: Vec<_> = self.parts.iter().map(|part| (part, Vec::new(), Vec::new())).collect();
        keys.iter().for_each(|&key| work[part_of(key)].1.push(key));
        let outcome = for_each_part(&mut work, keys.len(), |(part, keys, found)| {
            part.get_all(keys).map(|all| *found = all)
        });
        outcome.map_err(|error| self.budget.explain(error))?;
        let mut found: Vec<_> = work.into_iter().map(|(_, _, found)| found.into_iter()).collect();
        Ok(keys
            .iter()
            .map(|&key| found[part_of(key)].next().filter(|entry| *entry != Entry::ABSENT))
            .collect())
    }

    pub fn put_all(&mut self, entries: impl IntoIterator<Item = (Key, Entry)>) -> io::Result<()> {
        let (budget, mut entries) = (&*self.budget, entries.into_iter().peekable());
        let mut work: Vec<_> = self.parts.iter_mut().map(|part| (part, Vec::new())).collect();
        while entries.peek().is_some() {
            let count =
                entries.by_ref().take(PUT_AT_ONCE).map(|item| work[part_of(item.0)].1.push(item)).count();
            let put = |(part, items): &mut (&mut Part, Vec<_>)| {
                items.drain(..).try_for_each(|item| part.put(item, budget))
            };
            for_each_part(&mut work, count, put).map_err(|error| budget.explain(error))?;
        }
        Ok(())
    }
}

/// On all cores if there are enough `keys` to be worth it.
fn for_each_part<T: Send>(
    work: &mut [T],
    keys: usize,
    each: impl Fn(&mut T) -> io::Result<()> + Sync,
) -> io::Result<()> {
    if keys < PARALLEL_KEYS {
        return work.iter_mut().try_for_each(each);
    }
    let (mut outcomes, each) = (work.iter().map(|_| Ok(())).collect::<Vec<_>>(), &each);
    rayon_core::scope(|scope| {
        work.iter_mut()
            .zip(&mut outcomes)
            .for_each(|(item, outcome)| scope.spawn(move |_| *outcome = each(item)))
    });
    outcomes.into_iter().collect()
}

impl Budget {
    fn has_room(&self, bytes: usize) -> bool {
        self.used_bytes.load(Relaxed) + bytes <= self.limit_bytes
    }

    fn explain(&self, error: io::Error) -> io::Error {
        io::Error::other(format!(
            "cannot keep the index in {} (limits.spill_folder): {error}",
            self.folder.display()
        ))
    }
}

impl Part {
    fn get_all(&self, keys: &[Key]) -> io::Result<Vec<Entry>> {
        let (mut found, mut on_disk) = (Vec::with_capacity(keys.len()), Vec::new());
        for (at, &key) in keys.iter().enumerate() {
            let recent = self.recent.find(key.1, |item| item.0 == key);
            found.push(recent.map_or(Entry::ABSENT, |item| item.1));
            if recent.is_none() && self.spilled.is_some() {
                on_disk.push((key, at));
            }
        }
        on_disk.sort_unstable_by_key(|(key, _)| prefix(*key));
        self.spilled.iter().try_for_each(|run| run.find(&on_disk, &mut found))?;
        Ok(found)
    }

    fn put(&mut self, (key, entry): (Key, Entry), budget: &Budget) -> io::Result<()> {
        if let Some(item) = self.recent.find_mut(key.1, |item| item.0 == key) {
            item.1 = entry;
            return Ok(());
        }
        if self.recent.len() == self.recent.capacity() {
            self.make_room(budget)?;
        }
        self.recent.insert_unique(key.1, (key, entry), |item| item.0.1);
        Ok(())
    }

    /// Doubles the table.
    fn grow(&mut self, budget: &Budget) {
        self.recent.reserve(self.recent.capacity() - self.recent.len() + 1, |item| item.0.1);
        let grown = self.recent.allocation_size() - self.charged_bytes;
        self.charged_bytes += grown;
        budget.used_bytes.fetch_add(grown, Relaxed);
    }

    #[cold]
    fn make_room(&mut self, budget: &Budget) -> io::Result<()> {
        // A spill rewrites the whole file, so a part that others crowded out still gets a little.
        let worth_spilling = SMALL_PART.max(self.spilled.as_ref().map_or(0, Run::len) / 64);
        if budget.has_room(self.charged_bytes) || self.recent.len() < worth_spilling {
            self.grow(budget);
        } else {
            self.spill(&mut self.recent.iter().copied().collect(), budget)?;
            self.recent.clear();
        }
        Ok(())
    }

    /// Moves these entries into the file.
    fn spill(&mut self, items: &mut Vec<(Key, Entry)>, budget: &Budget) -> io::Result<()> {
        // Keys are spread evenly, so their next 16 bits leave only a few to compare.
        let bucket = |key: Key| (key.0 >> (48 - PART_BITS)) as u16;
        radsort::sort_by_key(items, |(key, _)| bucket(*key));
        for near in items.chunk_by_mut(|a, b| bucket(a.0) == bucket(b.0)) {
            near.sort_unstable_by_key(|(key, _)| *key);
        }
        // Someone else may have put a key into the table twice.
        items.dedup_by_key(|(key, _)| *key);
        self.spilled = Some(Run::merge(self.spilled.as_ref(), items, &budget.folder)?);
        items.clear();
        Ok(())
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        self.budget.used_bytes.fetch_sub(self.charged_bytes(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::model::KeySeed;

    #[test]
    fn staged_keys_are_all_found_and_give_their_memory_back() {
        let budget = Budget::new(400_000, std::env::temp_dir());
        let mut index = Index::new(&budget);
        let keys: Vec<_> = (0..60_000u32).map(|n| KeySeed(3, 4).hash(&n.to_le_bytes())).collect();
        let entries = || (0..60_000).map(|n| Entry { version: Version(n), slot: Slot(n as u64) });
        let mut staging = index.reserve(keys.len()).expect("they do not fit");
        index.stage(&mut staging, keys.iter().copied().zip(entries())).unwrap();
        index.spill_staged(&mut staging).unwrap();
        drop(staging);
        assert_eq!(index.get_all(&keys).unwrap(), entries().map(Some).collect::<Vec<_>>());
        assert_eq!(budget.used_bytes.load(Relaxed), 0);
    }

    #[test]
    fn a_key_that_was_staged_twice_takes_its_next_entry() {
        let mut index = Index::new(&Budget::new(0, std::env::temp_dir()));
        let (key, entry) = (Key(1, 2), |n| Entry { version: Version(n), slot: Slot(0) });
        let mut staging = index.reserve(60_000).expect("they do not fit");
        for entries in [&[(key, entry(1)), (key, entry(1))][..], &[(key, entry(2))]] {
            index.stage(&mut staging, entries.iter().copied()).unwrap();
            index.spill_staged(&mut staging).unwrap();
        }
        assert_eq!(index.get_all(&[key]).unwrap(), [Some(entry(2))]);
    }

    #[test]
    fn a_spilled_index_answers_as_a_map_does_and_keeps_its_budget() {
        let budget = Budget::new(0, std::env::temp_dir());
        let (mut index, mut model, mut rng) =
            (Index::new(&budget), BTreeMap::new(), SmallRng::seed_from_u64(1));
        let keys: Vec<_> = (0..60_000u32).map(|n| KeySeed(3, 4).hash(&n.to_le_bytes())).collect();
        for round in 0..12 {
            for _ in 0..10_000 {
                let key = keys[rng.random_range(0..keys.len())];
                let entry =
                    rng.random_bool(0.9).then(|| Entry { version: Version(round), slot: Slot(rng.random()) });
                index.put_all([(key, entry.unwrap_or(Entry::ABSENT))]).unwrap();
                model.insert(key, entry);
            }
            // Both many neighbouring keys and a few scattered ones.
            let asked = &keys[..if round % 2 == 0 { keys.len() } else { 40 }];
            let wanted: Vec<_> = asked.iter().map(|key| model.get(key).copied().flatten()).collect();
            assert_eq!(index.get_all(asked).unwrap(), wanted);
        }
        assert!(index.parts.iter().all(|part| part.spilled.is_some()));
        assert!(budget.used_bytes.load(Relaxed) < 600_000);
    }
}
