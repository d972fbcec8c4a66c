//! Lists of index entries that share a file. It has no name, and so cannot outlive the process.
//!
//! A list is made of chunks, and a chunk that one list gives up serves the next. Writing over pages
//! that the kernel already holds costs far less than having it find new ones.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt, path::Path};

use super::stored::{self, DiskEntry};

const CHUNK_ENTRIES: usize = 8192;

pub struct Scratch {
    file: File,
    chunks: u32,
    free: Vec<u32>,
}

#[derive(Default)]
pub struct List {
    chunks: Vec<u32>,
    len: usize,
}

impl List {
    pub fn len(&self) -> usize {
        self.len
    }

    /// For `count` entries from `start`: each piece's offset in the file, and which of them it holds.
    fn pieces(&self, start: usize, count: usize) -> impl Iterator<Item = (u64, Range<usize>)> {
        let end = start + count;
        (start / CHUNK_ENTRIES..end.div_ceil(CHUNK_ENTRIES)).map(move |n| {
            let (from, to) = (start.max(n * CHUNK_ENTRIES), end.min((n + 1) * CHUNK_ENTRIES));
            let place = self.chunks[n] as usize * CHUNK_ENTRIES + from % CHUNK_ENTRIES;
            ((place * stored::BYTES) as u64, from - start..to - start)
        })
    }
}

impl Scratch {
    pub fn new(folder: &Path) -> io::Result<Self> {
        Ok(Self { file: tempfile::tempfile_in(folder)?, chunks: 0, free: Vec::new() })
    }

    pub fn append(&mut self, list: &mut List, items: &[DiskEntry]) -> io::Result<()> {
        while list.chunks.len() * CHUNK_ENTRIES < list.len + items.len() {
            let chunk = self.free.pop().unwrap_or(self.chunks);
            self.chunks = self.chunks.max(chunk + 1);
            list.chunks.push(chunk);
        }
        for (offset, range) in list.pieces(list.len, items.len()) {
            self.file.write_all_at(items[range].as_flattened(), offset)?;
        }
        list.len += items.len();
        Ok(())
    }

    pub fn read<'a>(
        &self,
        list: &List,
        range: Range<usize>,
        buffer: &'a mut Vec<DiskEntry>,
    ) -> io::Result<&'a [DiskEntry]> {
        buffer.resize(range.len().max(buffer.len()), DiskEntry::default());
        for (offset, range) in list.pieces(range.start, range.len()) {
            self.file.read_exact_at(buffer[range].as_flattened_mut(), offset)?;
        }
        Ok(&buffer[..range.len()])
    }

    /// Has the kernel begin to read what it does not hold.
    pub fn foretell(&self, list: &List, range: Range<usize>) {
        #[cfg(target_os = "linux")]
        for (offset, range) in list.pieces(range.start, range.len()).filter(|(_, range)| !range.is_empty()) {
            let bytes = std::num::NonZero::new((range.len() * stored::BYTES) as u64);
            rustix::fs::fadvise(&self.file, offset, bytes, rustix::fs::Advice::WillNeed).ok();
        }
    }

    pub fn release(&mut self, list: List) {
        self.free.extend(list.chunks.into_iter().rev());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::Key, state::Entry};

    #[test]
    fn a_list_takes_the_space_that_another_gave_up_and_spares_the_rest() {
        let items: Vec<DiskEntry> = (0..20_000).map(|n| stored::encode((Key(n, 0), Entry::ABSENT))).collect();
        let (mut scratch, mut buffer) = (Scratch::new(&std::env::temp_dir()).unwrap(), Vec::new());
        let [mut kept, mut released, mut new] = [(); 3].map(|()| List::default());
        for some in items.chunks(7000) {
            scratch.append(&mut released, some).unwrap();
            scratch.append(&mut kept, some).unwrap();
        }
        let size = scratch.file.metadata().unwrap().len();
        scratch.release(released);
        scratch.append(&mut new, &items[9..]).unwrap();
        assert_eq!(scratch.file.metadata().unwrap().len(), size);
        assert!(scratch.read(&kept, 0..20_000, &mut buffer).unwrap() == items);
        assert!(scratch.read(&new, 8000..19_991, &mut buffer).unwrap() == &items[8009..]);
    }
}
