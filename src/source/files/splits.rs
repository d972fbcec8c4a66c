//! Reads a local file on several cores. Each takes the lines that begin in one stretch of it.
//!
//! This covers only plain text with lines of a usual length. `lines` goes on from wherever it stops, and always reads the end.

use std::{fs::File, future::ready, io, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use rustix::buffer::spare_capacity;

use super::lines::{self, Pages};
use crate::{
    model::{FilePosition, Offset},
    platform::cpu,
};

/// How far past its stretch a split looks for the end of its last line.
const OVERHANG: usize = 16 << 10;
/// Of splits that are being read.
const MOST_BYTES: usize = 8 << 20;
/// Shorter lines are no records, and each would take many times its size.
const SHORTEST_LINES: usize = 32;

struct Split {
    start: u64,
    /// Their lines are counted from `start`.
    pages: Pages,
}

/// The pages that follow `from`, which is the end of a line of this file.
pub fn read(
    file: File,
    size: u64,
    mut from: FilePosition,
    max_records: usize,
    page_bytes: usize,
) -> BoxStream<'static, io::Result<Pages>> {
    let last_start = size.saturating_sub((page_bytes + OVERHANG) as u64);
    let file = Arc::new(file);
    let reads = stream::iter((from.offset..last_start).step_by(page_bytes)).map(move |start| {
        let file = file.clone();
        cpu::spawn_ahead(move || Split::read(&file, start, page_bytes, max_records))
    });
    let joined = reads
        .buffered(cpu::cores().min(MOST_BYTES / page_bytes).max(1))
        .map_ok(move |split| split.and_then(|split| split.join(&mut from)));
    joined.scan((), |(), pages| ready(pages.transpose())).boxed()
}

impl Split {
    /// None if its lines are too long or too short.
    fn read(file: &File, start: u64, length: usize, max_records: usize) -> io::Result<Option<Self>> {
        // The byte before says whether a line begins at `start`.
        let before = start - 1;
        let mut text = Vec::with_capacity(length + OVERHANG);
        rustix::io::retry_on_intr(|| rustix::io::pread(file, spare_capacity(&mut text), before))?;
        let line_after = |at: usize| Some(at + memchr::memchr(b'\n', text.get(at..)?)? + 1);
        let Some((first, end)) = line_after(0).zip(line_after(length)).filter(|(first, end)| first < end)
        else {
            return Ok(None);
        };
        if memchr::memchr_iter(b'\n', &text[length..]).count() > OVERHANG / SHORTEST_LINES {
            return Ok(None);
        }
        let start = before + first as u64;
        let mut position = FilePosition { offset: start, ..FilePosition::default() };
        let pages = lines::cut(Bytes::from(text).slice(first..end), 0, max_records, &mut position);
        Ok(Some(Self { start, pages }))
    }

    /// Moves `position` past it. None if it does not begin there, because the file has changed.
    fn join(mut self, position: &mut FilePosition) -> Option<Pages> {
        if self.start != position.offset {
            return None;
        }
        for (records, after) in &mut self.pages {
            after.line += position.line;
            for record in records {
                if let Offset::Line(line) = &mut record.offset {
                    *line += position.line;
                }
            }
        }
        *position = self.pages.last()?.1.clone();
        Some(self.pages)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::{
        lines::{Input, Lines},
        *,
    };

    fn rest(path: &std::path::Path, from: FilePosition) -> Pages {
        let mut lines = Lines::resume(Input::File(File::open(path).unwrap()), from).unwrap().unwrap();
        let mut pages = Pages::new();
        while !lines.is_at_end() {
            pages.extend(lines.next_pages(7, 1000).unwrap());
        }
        pages
    }

    fn records(pages: &[(Vec<crate::model::Record>, FilePosition)]) -> Vec<(String, Bytes)> {
        pages.iter().flat_map(|page| &page.0).map(|it| (it.offset.to_string(), it.data.clone())).collect()
    }

    #[tokio::test]
    async fn splits_give_the_same_lines_and_positions_and_stop_at_a_long_line() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        for n in 0..4000 {
            let padding = " ".repeat(if n == 3000 { 2 * OVERHANG } else { n % 90 });
            write!(file, "{{{n}}}{padding}{}", ["\n", "\r\n", "\n\n"][n % 3]).unwrap();
        }
        let all = rest(file.path(), FilePosition::default());
        let size = file.as_file().metadata().unwrap().len();
        for page_bytes in [200, 999, 4096] {
            let splits = read(file.reopen().unwrap(), size, all[0].1.clone(), 7, page_bytes);
            let pages: Pages = splits.try_concat().await.unwrap();
            assert!((2800..3000).contains(&records(&pages).len()));
            for at in [0, 1, 50, pages.len() - 1] {
                let both = [&all[..1], &pages[..=at], &rest(file.path(), pages[at].1.clone())].concat();
                assert_eq!(records(&both), records(&all));
            }
        }
    }
}
