//! Sorts the entries of one part of an index on local disk, with one write and one read of each.
//!
//! Keys are spread evenly, so their first byte cuts them into buckets that fit in memory.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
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
const WRITE_BYTES: usize = 256 << 10;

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
pub struct Buckets([Vec<Stored>; BUCKETS]);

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

/// Each bucket is a chain of segments in one file, so memory does not grow with their number.
pub struct Sorter {
    file: File,
    len: usize,
    last: [Segment; BUCKETS],
}

/// Some entries of a bucket. In the file, the segment before this one is named after them.
#[derive(Clone, Copy, Default)]
struct Segment {
    start: usize,
    len: usize,
}

impl Segment {
    fn encode(self) -> Stored {
        stored::encode((Key(self.start as u64, self.len as u64), Entry::ABSENT))
    }

    fn decode(link: &Stored) -> Self {
        let Key(start, len) = stored::key(link);
        Self { start: start as usize, len: len as usize }
    }
}

impl Sorter {
    pub fn new(folder: &Path) -> io::Result<Self> {
        Ok(Self { file: tempfile::tempfile_in(folder)?, len: 0, last: Default::default() })
    }

    /// Entries and links.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn add(&mut self, Buckets(buckets): Buckets) -> io::Result<()> {
        self.add_segments(&buckets)
    }

    /// All the entries of a segment must belong to one bucket.
    pub fn add_segments(&mut self, segments: &[Vec<Stored>]) -> io::Result<()> {
        let mut file = BufWriter::with_capacity(WRITE_BYTES, &self.file);
        for items in segments.iter().filter(|items| !items.is_empty()) {
            let last = &mut self.last[bucket_of(stored::key(&items[0]))];
            file.write_all(items.as_flattened())?;
            file.write_all(&last.encode())?;
            *last = Segment { start: self.len, len: items.len() };
            self.len += items.len() + 1;
        }
        file.flush()
    }

    /// Hands over every entry in key order, a bucket at a time.
    pub fn finish(self, mut each: impl FnMut(&mut Vec<Stored>) -> io::Result<()>) -> io::Result<()> {
        let (mut read, mut sorted) = (Vec::new(), Vec::new());
        for mut segment in self.last {
            let mut filled = 0;
            while segment.len > 0 {
                let (link, offset) = (filled + segment.len, segment.start * stored::BYTES);
                read.resize(read.len().max(link + 1), Stored::default());
                self.file.read_exact_at(read[filled..=link].as_flattened_mut(), offset as u64)?;
                (filled, segment) = (link, Segment::decode(&read[link]));
            }
            stored::sort(&read[..filled], &mut sorted);
            each(&mut sorted)?;
        }
        Ok(())
    }
}
