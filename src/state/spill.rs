//! Index entries in key order, in a file that has no name and so cannot outlive the process.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use super::{Entry, Slot};
use crate::model::{Key, Version};

const ENTRY_BYTES: usize = 32;
const BLOCK_ENTRIES: usize = 16;
const READ_BLOCKS: usize = 256;
/// Reading through this many unwanted blocks costs less than another system call.
const GAP_BLOCKS: usize = 2;

type Stored = [u8; ENTRY_BYTES];

pub struct Run {
    file: File,
    len: usize,
    /// The prefix of each block's first key.
    starts: Vec<u32>,
}

impl Run {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Writes `old` with the sorted `new` entries laid over it.
    pub fn merge(old: Option<&Run>, new: &[(Key, Entry)], folder: &Path) -> io::Result<Run> {
        let mut out = BufWriter::with_capacity(256 << 10, tempfile::tempfile_in(folder)?);
        let most = old.map_or(0, Run::len) + new.len();
        let (mut len, mut starts) = (0, Vec::with_capacity(most.div_ceil(BLOCK_ENTRIES)));
        let mut write = |(key, entry): (Key, Entry)| {
            if entry == Entry::ABSENT {
                return Ok(());
            }
            if len % BLOCK_ENTRIES == 0 {
                starts.push(prefix(key));
            }
            len += 1;
            out.write_all(
                [key.0, key.1, entry.version.0 as u64, entry.slot.0].map(u64::to_ne_bytes).as_flattened(),
            )
        };
        let (mut new, mut buffer) = (new.iter().copied().peekable(), Vec::new());
        if let Some(old) = old {
            for block in (0..old.starts.len()).step_by(READ_BLOCKS) {
                for item in old.read(block, block + READ_BLOCKS - 1, &mut buffer)?.iter().map(decode) {
                    while let Some(earlier) = new.next_if(|next| next.0 < item.0) {
                        write(earlier)?;
                    }
                    write(new.next_if(|next| next.0 == item.0).unwrap_or(item))?;
                }
            }
        }
        new.try_for_each(&mut write)?;
        Ok(Run { file: out.into_inner()?, len, starts })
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
            let stored = self.read(base, blocks[end - 1].1, &mut buffer)?;
            for (&(key, at), &(first, last)) in wanted[next..end].iter().zip(&blocks[next..end]) {
                let range = &stored
                    [(first - base) * BLOCK_ENTRIES..stored.len().min((last + 1 - base) * BLOCK_ENTRIES)];
                if let Ok(n) = range.binary_search_by_key(&key, |item| decode(item).0) {
                    found[at] = decode(&range[n]).1;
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
        buffer: &'a mut Vec<Stored>,
    ) -> io::Result<&'a [Stored]> {
        let start = first_block * BLOCK_ENTRIES;
        let count = self.len.min((last_block + 1) * BLOCK_ENTRIES) - start;
        buffer.resize(count.max(buffer.len()), [0; ENTRY_BYTES]);
        self.file.read_exact_at(buffer[..count].as_flattened_mut(), (start * ENTRY_BYTES) as u64)?;
        Ok(&buffer[..count])
    }
}

pub fn prefix(key: Key) -> u32 {
    (key.0 >> 32) as u32
}

#[inline]
fn decode(stored: &Stored) -> (Key, Entry) {
    let word = |at: usize| u64::from_ne_bytes(stored.as_chunks().0[at]);
    (Key(word(0), word(1)), Entry { version: Version(word(2) as i64), slot: Slot(word(3)) })
}
