//! Sorts the entries of one part of an index on local disk, with one write and one read of each.
//!
//! Keys are spread evenly, so their first byte cuts them into buckets that fit in memory.

use std::{
    fs::File,
    io::{self, Write},
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
};

use super::{
    Entry,
    index::PARTS,
    stored::{self, Stored},
};
use crate::model::Key;

const BUCKETS: usize = 256 / PARTS;

/// Entries of one part, by their keys' first byte.
#[derive(Default)]
pub struct Buckets([Vec<Stored>; BUCKETS]);

impl Buckets {
    pub fn reserve(&mut self, entries: usize) {
        // A little more than an even share.
        self.0.iter_mut().for_each(|bucket| bucket.reserve_exact(entries / (BUCKETS - 2)));
    }

    #[inline]
    pub fn push(&mut self, item: (Key, Entry)) {
        self.0[(item.0.0 >> 56) as usize % BUCKETS].push(stored::encode(item));
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Vec::is_empty)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, Entry)> {
        self.0.iter().flatten().map(|item| (stored::key(item), stored::entry(item)))
    }
}

pub struct Sorter {
    file: File,
    len: usize,
    /// For each call of `add`, where each bucket's entries are in the file.
    segments: Vec<[Range<usize>; BUCKETS]>,
}

impl Sorter {
    pub fn new(folder: &Path) -> io::Result<Self> {
        Ok(Self { file: tempfile::tempfile_in(folder)?, len: 0, segments: Vec::new() })
    }

    /// Each call costs a read for each bucket later, so it should bring many entries.
    pub fn add(&mut self, Buckets(buckets): Buckets) -> io::Result<()> {
        self.file.write_all(buckets.concat().as_flattened())?;
        self.segments.push(buckets.map(|bucket| {
            self.len += bucket.len();
            self.len - bucket.len()..self.len
        }));
        Ok(())
    }

    /// Hands over every entry in key order, a bucket at a time.
    pub fn finish(self, mut each: impl FnMut(&mut Vec<Stored>) -> io::Result<()>) -> io::Result<()> {
        let (mut read, mut sorted) = (Vec::new(), Vec::new());
        for bucket in 0..BUCKETS {
            let mut filled = 0;
            for range in self.segments.iter().map(|segment| &segment[bucket]) {
                let end = filled + range.len();
                read.resize(end.max(read.len()), Stored::default());
                let offset = range.start * stored::BYTES;
                self.file.read_exact_at(read[filled..end].as_flattened_mut(), offset as u64)?;
                filled = end;
            }
            stored::sort(&read[..filled], &mut sorted);
            each(&mut sorted)?;
        }
        Ok(())
    }
}
