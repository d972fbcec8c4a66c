//! Index entries in key order on local disk.

use std::{hint::select_unpredictable, io, path::Path};

use super::{
    Entry,
    scratch::{List, Scratch},
    stored::{self, DiskEntry, is_before, prefix},
};
use crate::model::Key;

const BLOCK_ENTRIES: usize = 16;
const READ_BLOCKS: usize = 256;

/// Reading through this many unwanted blocks costs less than another system call.
const GAP_BLOCKS: usize = 12;

pub struct Run {
    scratch: Scratch,
    list: List,
    /// The prefix of each block's first key.
    starts: Vec<u32>,
}

impl Run {
    pub fn len(&self) -> usize {
        self.list.len()
    }

    pub fn new(scratch: Scratch) -> Self {
        Self { scratch, list: List::default(), starts: Vec::new() }
    }

    pub fn scratch(&mut self) -> &mut Scratch {
        &mut self.scratch
    }

    /// Each key must be greater than the last.
    pub fn append(&mut self, items: &[DiskEntry]) -> io::Result<()> {
        let firsts = items.iter().skip(self.starts.len() * BLOCK_ENTRIES - self.len()).step_by(BLOCK_ENTRIES);
        let firsts = firsts.map(|item| prefix(stored::key(item)));
        self.starts.reserve_exact(firsts.len());
        self.starts.extend(firsts);
        self.scratch.append(&mut self.list, items)
    }

    /// Writes `old` with the sorted `new` entries laid over it.
    pub fn merge(old: Option<&Run>, mut new: &[DiskEntry], folder: &Path) -> io::Result<Run> {
        let (mut run, mut buffer, mut merged) = (Run::new(Scratch::new(folder)?), Vec::new(), Vec::new());
        let is_present = |item: &DiskEntry| stored::entry(item) != Entry::ABSENT;
        if let Some(old) = old {
            run.starts.reserve_exact((old.len() + new.len()).div_ceil(BLOCK_ENTRIES));
            for block in (0..old.starts.len()).step_by(READ_BLOCKS) {
                let mut old = old.read(block, block + READ_BLOCKS - 1, &mut buffer)?;
                while let (Some(a), Some(b)) = (old.first(), new.first()) {
                    // Which comes first is a toss-up, which a branch would often get wrong.
                    let (is_old, is_new) = (is_before(a, b), is_before(b, a));
                    merged.extend(Some(*select_unpredictable(is_old, a, b)).filter(is_present));
                    (old, new) = (&old[usize::from(!is_new)..], &new[usize::from(!is_old)..]);
                }
                merged.extend_from_slice(old);
                run.append(&merged)?;
                merged.clear();
            }
        }
        merged.extend(new.iter().copied().filter(is_present));
        run.append(&merged).map(|()| run)
    }

    /// Fills in `found[at]` for each `(key, at)` that is here. `wanted` is sorted by the keys' prefixes.
    pub fn find(&self, wanted: &[(Key, usize)], found: &mut [Entry]) -> io::Result<()> {
        // Keys that share a prefix may straddle blocks, so each has a range of them.
        let mut first = 0;
        let blocks = wanted.iter().map(|(key, _)| {
            first += self.starts.iter().skip(first + 1).take_while(|&&start| start < prefix(*key)).count();
            (
                first,
                first
                    + self.starts.iter().skip(first + 1).take_while(|&&start| start == prefix(*key)).count(),
            )
        });
        let blocks: Vec<_> = blocks.collect();
        let (mut next, mut buffer) = (0, Vec::new());
        while next < wanted.len() {
            let base = blocks[next].0;
            let near = |pair: &&[(usize, usize)]| {
                pair[1].0 <= pair[0].1 + GAP_BLOCKS && pair[1].1 < base + READ_BLOCKS
            };
            let end = next + 1 + blocks[next..].windows(2).take_while(near).count();
            let read = self.read(base, blocks[end - 1].1, &mut buffer)?;
            for (&(key, at), &(first, last)) in wanted[next..end].iter().zip(&blocks[next..end]) {
                let range =
                    &read[(first - base) * BLOCK_ENTRIES..read.len().min((last + 1 - base) * BLOCK_ENTRIES)];
                if let Ok(n) = range.binary_search_by_key(&key, stored::key) {
                    found[at] = stored::entry(&range[n]);
                }
            }
            next = end;
        }
        Ok(())
    }

    fn read<'a>(
        &self,
        first_block: usize,
        last_block: usize,
        buffer: &'a mut Vec<DiskEntry>,
    ) -> io::Result<&'a [DiskEntry]> {
        let end = self.len().min((last_block + 1) * BLOCK_ENTRIES);
        self.scratch.read(&self.list, first_block * BLOCK_ENTRIES..end, buffer)
    }
}
