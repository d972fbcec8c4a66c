//! A map from key to version and slot that stays within a memory budget.
//!
//! It is split by the key's first bits. Each part is a hash table; when one may not grow, it is
//! merged into that part's sorted file on local disk and emptied. It is a cache, so nothing is synced.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use hashbrown::HashTable;

use super::{spill::Run, stored};
use crate::model::{Key, Version};

const PART_BITS: u32 = 4;
pub const PARTS: usize = 1 << PART_BITS;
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
    pub(super) parts: Vec<Part>,
    pub(super) budget: Arc<Budget>,
}

#[derive(Default)]
pub(super) struct Part {
    pub recent: HashTable<(Key, Entry)>,
    pub spilled: Option<Run>,
    charged_bytes: usize,
}

pub(super) fn part_of(key: Key) -> usize {
    (key.0 >> (64 - PART_BITS)) as usize
}

impl Index {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { parts: (0..PARTS).map(|_| Part::default()).collect(), budget: budget.clone() }
    }

    /// Makes room in an empty index for this many keys. Returns false if they will not fit.
    pub(super) fn reserve(&mut self, keys: usize) -> bool {
        let (budget, per_part) = (&self.budget, keys / PARTS);
        if per_part > SMALL_PART && !budget.has_room(keys * LEAST_BYTES_PER_KEY) {
            return false;
        }
        while self.parts[0].recent.capacity() < per_part && budget.has_room(self.charged_bytes()) {
            self.parts.iter_mut().for_each(|part| part.grow(budget));
        }
        true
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
pub(super) fn for_each_part<T: Send>(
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
    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn free_bytes(&self) -> usize {
        self.limit_bytes.saturating_sub(self.used_bytes.load(Relaxed))
    }

    pub(super) fn has_room(&self, bytes: usize) -> bool {
        self.used_bytes.load(Relaxed) + bytes <= self.limit_bytes
    }

    pub(super) fn explain(&self, error: io::Error) -> io::Error {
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
        radsort::sort_by_key(&mut on_disk, |(key, _)| stored::prefix(*key));
        self.spilled.iter().try_for_each(|run| run.find(&on_disk, &mut found))?;
        Ok(found)
    }

    pub fn find_mut(&mut self, key: Key) -> Option<&mut Entry> {
        self.recent.find_mut(key.1, |item| item.0 == key).map(|item| &mut item.1)
    }

    fn put(&mut self, (key, entry): (Key, Entry), budget: &Budget) -> io::Result<()> {
        if let Some(known) = self.find_mut(key) {
            *known = entry;
            return Ok(());
        }
        while !self.try_insert((key, entry), budget) {
            self.spill(budget)?;
        }
        Ok(())
    }

    /// Adds a key that is not in the table, unless that is full and may not grow.
    pub fn try_insert(&mut self, item: (Key, Entry), budget: &Budget) -> bool {
        if self.recent.len() == self.recent.capacity() {
            // A spill rewrites the whole file, so a part that others crowded out still gets a little.
            let worth_spilling = SMALL_PART.max(self.spilled.as_ref().map_or(0, Run::len) / 64);
            if !budget.has_room(self.charged_bytes) && self.recent.len() >= worth_spilling {
                return false;
            }
            self.grow(budget);
        }
        self.recent.insert_unique(item.0.1, item, |item| item.0.1);
        true
    }

    pub fn take_recent(&mut self, budget: &Budget) -> HashTable<(Key, Entry)> {
        budget.used_bytes.fetch_sub(std::mem::take(&mut self.charged_bytes), Relaxed);
        std::mem::take(&mut self.recent)
    }

    /// Doubles the table.
    fn grow(&mut self, budget: &Budget) {
        self.recent.reserve(self.recent.capacity() - self.recent.len() + 1, |item| item.0.1);
        let grown = self.recent.allocation_size() - self.charged_bytes;
        self.charged_bytes += grown;
        budget.used_bytes.fetch_add(grown, Relaxed);
    }

    /// Moves the table's entries into the file.
    #[cold]
    fn spill(&mut self, budget: &Budget) -> io::Result<()> {
        let mut items = Vec::new();
        stored::sort(&self.recent.iter().copied().map(stored::encode).collect::<Vec<_>>(), &mut items);
        self.spilled = Some(Run::merge(self.spilled.as_ref(), &items, &budget.folder)?);
        self.recent.clear();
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
