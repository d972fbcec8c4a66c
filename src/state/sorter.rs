//! Sorts the entries of one part of an index on local disk, in the space that they already take.
//!
//! Keys are spread evenly, so their first byte cuts them into buckets that fit in memory.

use std::{io, path::Path, sync::Arc};

use super::{
    Budget, Entry,
    index::PARTS,
    run::Run,
    scratch::{List, Scratch},
    stored::{self, DiskEntry},
};
use crate::model::Key;

const BUCKETS: usize = 256 / PARTS;

/// The memory that one part needs while it is sorted, in an index of this many entries.
pub fn working_bytes(entries: usize) -> usize {
    // A bucket as read, as sorted, and its order.
    entries / (PARTS * BUCKETS) * (2 * stored::BYTES + 16)
}

#[inline]
fn bucket_of(key: Key) -> usize {
    (key.0 >> 56) as usize % BUCKETS
}

/// Entries of one part, by their keys' first byte.
#[derive(Default)]
pub struct Buckets([Vec<DiskEntry>; BUCKETS]);

impl Buckets {
    pub fn reserve(&mut self, entries: usize) {
        // A little more than an even share.
        self.0.iter_mut().for_each(|bucket| bucket.reserve_exact(entries / (BUCKETS - 2)));
    }

    #[inline]
    pub fn push(&mut self, item: (Key, Entry)) {
        self.0[bucket_of(item.0)].push(stored::encode(item));
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Vec::is_empty)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, Entry)> {
        self.0.iter().flatten().map(|item| (stored::key(item), stored::entry(item)))
    }
}

pub struct Sorter {
    scratch: Scratch,
    buckets: [List; BUCKETS],
}

impl Sorter {
    pub fn new(folder: &Path) -> io::Result<Self> {
        Ok(Self { scratch: Scratch::new(folder)?, buckets: Default::default() })
    }

    pub fn len(&self) -> usize {
        self.buckets.iter().map(List::len).sum()
    }

    pub fn add(&mut self, Buckets(buckets): Buckets) -> io::Result<()> {
        self.buckets.iter_mut().zip(buckets).try_for_each(|(list, items)| self.scratch.append(list, &items))
    }

    /// Keeps what `thin` leaves of each bucket, which it gets in key order.
    pub fn thin(&mut self, mut thin: impl FnMut(&mut Vec<DiskEntry>)) -> io::Result<()> {
        let mut buffers = Buffers::default();
        self.buckets.iter_mut().try_for_each(|list| {
            let items = buffers.take_sorted(&mut self.scratch, std::mem::take(list))?;
            thin(items);
            self.scratch.append(list, items)
        })
    }

    /// `thin` must leave one entry for each key.
    pub fn finish(self, budget: &Arc<Budget>, mut thin: impl FnMut(&mut Vec<DiskEntry>)) -> io::Result<Run> {
        let entries = self.len();
        let mut run = Run::new(self.scratch, entries, 0, budget);
        let mut buffers = Buffers::default();
        for list in self.buckets {
            let items = buffers.take_sorted(run.scratch(), list)?;
            thin(items);
            run.append(items)?;
        }
        Ok(run)
    }
}

#[derive(Default)]
struct Buffers {
    read: Vec<DiskEntry>,
    sorted: Vec<DiskEntry>,
}

impl Buffers {
    fn take_sorted(&mut self, scratch: &mut Scratch, list: List) -> io::Result<&mut Vec<DiskEntry>> {
        scratch.foretell(&list, 0..list.len());
        stored::sort(scratch.read(&list, 0..list.len(), &mut self.read)?, &mut self.sorted);
        scratch.release(list);
        Ok(&mut self.sorted)
    }
}
