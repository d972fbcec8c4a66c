//! Index entries in key order on local disk.

use std::{io, ops::Range, sync::Arc};

use super::{
    Budget, Entry,
    bloom::Bloom,
    scratch::{List, Scratch},
    stored::{self, DiskEntry, prefix},
};
use crate::model::Key;

const BLOCK_ENTRIES: usize = 32;
const READ_ENTRIES: usize = 4096;
/// Reading through this many unwanted entries costs less than another system call.
const GAP_ENTRIES: usize = 192;
/// A disk answers many reads at once almost as soon as one.
const READS_AT_ONCE: usize = 128;

pub struct Run {
    scratch: Scratch,
    list: List,
    /// The prefix of each block's first key.
    starts: Vec<u32>,
    filter: Option<Bloom>,
    budget: Arc<Budget>,
}

/// A key to find, its place among the results, and the entries among which it would be.
struct Search {
    key: Key,
    at: usize,
    among: Range<usize>,
}

impl Run {
    /// See [`Budget::take_filter`].
    pub fn new(scratch: Scratch, most_entries: usize, spare_bytes: usize, budget: &Arc<Budget>) -> Self {
        Self {
            scratch,
            list: List::default(),
            starts: Vec::with_capacity(most_entries.div_ceil(BLOCK_ENTRIES)),
            filter: Some(budget.take_filter(most_entries, spare_bytes)),
            budget: budget.clone(),
        }
    }

    pub fn len(&self) -> usize {
        self.list.len()
    }

    pub fn scratch(&mut self) -> &mut Scratch {
        &mut self.scratch
    }

    /// Leaves its memory to the run that is to replace this one.
    pub fn drop_filter(&mut self) {
        if let Some(filter) = self.filter.take() {
            self.budget.refund_filter(&filter);
        }
    }

    /// Each key must be greater than the last.
    pub fn append(&mut self, items: &[DiskEntry]) -> io::Result<()> {
        let firsts = items.iter().skip(self.starts.len() * BLOCK_ENTRIES - self.len()).step_by(BLOCK_ENTRIES);
        self.starts.extend(firsts.map(|item| prefix(stored::key(item))));
        if let Some(filter) = &mut self.filter {
            items.iter().for_each(|item| filter.insert(stored::key(item)));
        }
        self.scratch.append(&mut self.list, items)
    }

    /// Prefixes that are one large read apart.
    pub fn milestones(&self) -> impl Iterator<Item = u32> {
        self.starts.iter().copied().step_by(READ_ENTRIES / BLOCK_ENTRIES)
    }

    pub fn read_up_to<'a>(
        &self,
        first_entry: usize,
        last_prefix: u32,
        buffer: &'a mut Vec<DiskEntry>,
    ) -> io::Result<&'a [DiskEntry]> {
        let blocks = self.starts.partition_point(|&start| start <= last_prefix);
        let read =
            self.scratch.read(&self.list, first_entry..self.len().min(blocks * BLOCK_ENTRIES), buffer)?;
        Ok(&read[..stored::count_up_to(read, last_prefix)])
    }

    /// Fills in `found[at]` for each `(key, at)` that is here. `wanted` is sorted by the keys' prefixes.
    pub fn find(&self, wanted: &[(Key, usize)], found: &mut [Option<Entry>]) -> io::Result<()> {
        let searches = self.searches(wanted);
        let is_near = |a: &Search, b: &Search| {
            b.among.start <= a.among.end + GAP_ENTRIES
                && a.among.start / READ_ENTRIES == b.among.start / READ_ENTRIES
        };
        let reads: Vec<_> = searches.chunk_by(is_near).collect();
        let span = |read: &[Search]| read[0].among.start..read[read.len() - 1].among.end;
        let mut buffer = Vec::new();
        for reads in reads.chunks(READS_AT_ONCE) {
            reads.iter().for_each(|read| self.scratch.foretell(&self.list, span(read)));
            for read in reads {
                let first = span(read).start;
                let entries = self.scratch.read(&self.list, span(read), &mut buffer)?;
                for Search { key, at, among } in *read {
                    let among = &entries[among.start - first..among.end - first];
                    let place = among.binary_search_by_key(key, stored::key);
                    found[*at] = place.ok().map(|n| stored::entry(&among[n]));
                }
            }
        }
        Ok(())
    }

    fn searches(&self, wanted: &[(Key, usize)]) -> Vec<Search> {
        let may_have = |key: Key| self.filter.as_ref().is_none_or(|filter| filter.may_have(key));
        let mut first = 0;
        let search = |&(key, at): &(Key, usize)| {
            // Keys that share a prefix may straddle blocks, so each has a range of them.
            first += self.starts.iter().skip(first + 1).take_while(|&&start| start < prefix(key)).count();
            let more = self.starts.iter().skip(first + 1).take_while(|&&start| start == prefix(key)).count();
            Search {
                key,
                at,
                among: first * BLOCK_ENTRIES..self.len().min((first + 1 + more) * BLOCK_ENTRIES),
            }
        };
        wanted.iter().filter(|(key, _)| may_have(*key)).map(search).collect()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.drop_filter();
    }
}
