//! A map from key to version and slot that stays within a memory budget.
//!
//! It is split by the key's first bits. Each part is a hash table; when one may not grow, it is
//! spilled to local disk and emptied. It is a cache, so nothing is synced.

use std::{io, sync::Arc};

use hashbrown::HashTable;

use super::{Budget, spill::Spilled, stored};
use crate::{
    model::{Key, Version},
    platform::cpu,
};

pub const PART_BITS: u32 = 4;
pub const PARTS: usize = 1 << PART_BITS;
/// Below this a part grows whatever the budget, since spilling it would free nothing.
const SMALL_PART: usize = 512;
/// In a hash table that is full.
const LEAST_BYTES_PER_KEY: usize = 38;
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

pub struct Index {
    pub(super) parts: Vec<Part>,
    pub(super) budget: Arc<Budget>,
}

#[derive(Default)]
pub(super) struct Part {
    pub recent: HashTable<(Key, Entry)>,
    pub spilled: Spilled,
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
        let mut by_part = [const { Vec::new() }; PARTS];
        keys.iter().for_each(|&key| by_part[part_of(key)].push(key));
        let found = cpu::map(self.parts.iter().zip(by_part), keys.len(), |(part, keys)| {
            part.get_all(&keys).map(Vec::into_iter).map_err(|error| self.budget.explain(error))
        });
        let mut found = found.into_iter().collect::<io::Result<Vec<_>>>()?;
        Ok(keys.iter().map(|&key| found[part_of(key)].next().flatten()).collect())
    }

    pub fn put_all(&mut self, entries: impl IntoIterator<Item = (Key, Entry)>) -> io::Result<()> {
        let (budget, mut entries) = (&self.budget, entries.into_iter().peekable());
        let mut work: Vec<_> = self.parts.iter_mut().map(|part| (part, Vec::new())).collect();
        while entries.peek().is_some() {
            let count =
                entries.by_ref().take(PUT_AT_ONCE).map(|item| work[part_of(item.0)].1.push(item)).count();
            let put = |(part, items): &mut (&mut Part, Vec<_>)| {
                items.drain(..).try_for_each(|item| part.put(item, budget))
            };
            io::Result::<()>::from_iter(cpu::map(&mut work, count, put))
                .map_err(|error| budget.explain(error))?;
        }
        Ok(())
    }
}

impl Part {
    pub fn get_all(&self, keys: &[Key]) -> io::Result<Vec<Option<Entry>>> {
        let recent = |key: &Key| self.recent.find(key.1, |item| item.0 == *key).map(|item| item.1);
        let mut found: Vec<_> = keys.iter().map(recent).collect();
        if !self.spilled.is_empty() {
            let on_disk = keys.iter().copied().zip(0..).filter(|(_, at)| found[*at].is_none()).collect();
            self.spilled.find(on_disk, &mut found)?;
        }
        Ok(found.into_iter().map(|entry| entry.filter(|entry| *entry != Entry::ABSENT)).collect())
    }

    pub fn find_mut(&mut self, key: Key) -> Option<&mut Entry> {
        self.recent.find_mut(key.1, |item| item.0 == key).map(|item| &mut item.1)
    }

    fn put(&mut self, (key, entry): (Key, Entry), budget: &Arc<Budget>) -> io::Result<()> {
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
            // A part that others crowded out still gets a little, which keeps its runs few.
            let worth_spilling = SMALL_PART.max(self.spilled.len() / 256);
            if !budget.has_room(self.charged_bytes) && self.recent.len() >= worth_spilling {
                return false;
            }
            self.grow(budget);
        }
        self.recent.insert_unique(item.0.1, item, |item| item.0.1);
        true
    }

    pub fn take_recent(&mut self, budget: &Budget) -> HashTable<(Key, Entry)> {
        budget.refund_table(std::mem::take(&mut self.charged_bytes));
        std::mem::take(&mut self.recent)
    }

    /// Doubles the table.
    fn grow(&mut self, budget: &Budget) {
        self.recent.reserve(self.recent.capacity() - self.recent.len() + 1, |item| item.0.1);
        let grown = self.recent.allocation_size() - self.charged_bytes;
        self.charged_bytes += grown;
        budget.charge_table(grown);
    }

    /// Moves the table's entries to disk.
    #[cold]
    fn spill(&mut self, budget: &Arc<Budget>) -> io::Result<()> {
        let mut items = Vec::new();
        stored::sort(&self.recent.iter().copied().map(stored::encode).collect::<Vec<_>>(), &mut items);
        self.spilled.add(&items, self.charged_bytes, budget)?;
        match budget.has_room(0) {
            true => self.recent.clear(),
            false => drop(self.take_recent(budget)),
        }
        Ok(())
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        self.budget.refund_table(self.charged_bytes());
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
        // The first has no room for filters.
        [0, 500_000].into_iter().for_each(compare_with_a_map);
    }

    #[test]
    fn filters_take_no_memory_that_another_index_holds() {
        const LIMIT: usize = 2_500_000;
        let budget = Budget::new(LIMIT, std::env::temp_dir());
        let entry = Entry { version: Version(1), slot: Slot(1) };
        let entries = |count: u32| (0..count).map(|n| (KeySeed(3, 4).hash(&n.to_le_bytes()), entry));
        let (mut quiet, mut growing) = (Index::new(&budget), Index::new(&budget));
        quiet.put_all(entries(50_000)).unwrap();
        growing.put_all(entries(400_000)).unwrap();
        // Each part may have a small table whatever the budget.
        assert!(budget.used_bytes() < LIMIT + 300_000, "{}", budget.used_bytes());
    }

    fn compare_with_a_map(limit: usize) {
        let budget = Budget::new(limit, std::env::temp_dir());
        let (mut index, mut model, mut rng) =
            (Index::new(&budget), BTreeMap::new(), SmallRng::seed_from_u64(1));
        // Half of the keys share their prefixes with others.
        let key = |n: u32| match KeySeed(3, 4).hash(&n.to_le_bytes()) {
            Key(first, second) if n.is_multiple_of(2) => Key(first & 0xffc0_0000_ffff_ffff, second),
            key => key,
        };
        let keys: Vec<_> = (0..200_000).map(key).collect();
        for round in 0..30 {
            for _ in 0..10_000 {
                let key = keys[rng.random_range(0..keys.len())];
                let entry =
                    rng.random_bool(0.9).then(|| Entry { version: Version(round), slot: Slot(rng.random()) });
                index.put_all([(key, entry.unwrap_or(Entry::ABSENT))]).unwrap();
                model.insert(key, entry);
            }
            // Both many neighbouring keys and a few scattered ones.
            let asked = &keys[..if round % 5 == 4 { keys.len() } else { 400 }];
            let wanted: Vec<_> = asked.iter().map(|key| model.get(key).copied().flatten()).collect();
            assert_eq!(index.get_all(asked).unwrap(), wanted);
        }
        assert!(index.parts.iter().all(|part| !part.spilled.is_empty()));
        assert!(budget.used_bytes() < 800_000);
        drop(index);
        assert_eq!(budget.used_bytes(), 0);
    }
}
