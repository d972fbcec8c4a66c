//! Cuts one file into records, in bounded memory whatever the length of its lines.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom},
};

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;

use crate::{
    model::{FilePosition, MAX_RECORD_BYTES, Offset, Record},
    source::PAGE_BYTES,
};

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const TAIL_BYTES: usize = 1024;
/// Few of DSQL's are shorter.
const USUAL_RECORD_BYTES: usize = 400;

/// At least one, each with the position after it.
pub type Pages = Vec<(Vec<Record>, FilePosition)>;

pub enum Input {
    File(File),
    Stream(Box<dyn Read + Send>),
}

pub struct Lines {
    input: Box<dyn BufRead + Send>,
    position: FilePosition,
    is_at_end: bool,
    plain_file: Option<File>,
}

impl Lines {
    /// None if what precedes the position is not what was read there.
    pub fn resume(input: Input, position: FilePosition) -> io::Result<Option<Self>> {
        let (tail_bytes, tail_crc) = position.tail;
        let mut skip = position.offset - u64::from(tail_bytes);
        let mut plain_file = None;
        let mut input: Box<dyn BufRead + Send> = match input {
            Input::Stream(stream) => Box::new(BufReader::new(stream)),
            Input::File(mut file) => {
                file.rewind()?;
                let mut file = BufReader::new(file);
                if !file.fill_buf()?.starts_with(GZIP_MAGIC) {
                    plain_file = Some(file.get_ref().try_clone()?);
                    file.seek(SeekFrom::Start(std::mem::take(&mut skip)))?;
                }
                Box::new(file)
            }
        };
        if input.fill_buf()?.starts_with(GZIP_MAGIC) {
            input = Box::new(BufReader::new(MultiGzDecoder::new(input)));
        }
        let mut tail = vec![0; tail_bytes as usize];
        let read = io::copy(&mut input.by_ref().take(skip), &mut io::sink())
            .and_then(|_| input.read_exact(&mut tail));
        match read {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
            read => read.map(|()| {
                (crc32c::crc32c(&tail) == tail_crc).then_some(Self {
                    input,
                    position,
                    is_at_end: false,
                    plain_file,
                })
            }),
        }
    }

    /// Its input, if that is a local file and not compressed.
    pub fn take_plain_file(&mut self) -> Option<File> {
        self.plain_file.take()
    }

    pub fn is_at_end(&self) -> bool {
        self.is_at_end
    }

    pub fn next_pages(&mut self, max_records: usize, page_bytes: usize) -> io::Result<Pages> {
        let mut buffer = Vec::with_capacity(page_bytes + (16 << 10));
        self.position.unfinished = false;
        let skipped = match self.fill(&mut buffer, page_bytes) {
            // A compressed file that is still being written.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                (self.is_at_end, self.position.unfinished) = (true, true);
                0
            }
            other => other?,
        };
        let whole_lines = memchr::memrchr(b'\n', &buffer).map_or(0, |at| at + 1);
        if self.is_at_end && is_unfinished(&buffer[whole_lines..]) {
            buffer.truncate(whole_lines);
            self.position.unfinished = true;
        }
        Ok(cut(buffer.into(), skipped, max_records, &mut self.position))
    }

    /// Reads a page and the rest of its last line. Returns how much of that line was too long to keep.
    fn fill(&mut self, buffer: &mut Vec<u8>, page_bytes: usize) -> io::Result<u64> {
        const LONGEST: usize = MAX_RECORD_BYTES + 16;
        self.input.by_ref().take(page_bytes as u64).read_to_end(buffer)?;
        let rest = self.input.by_ref().take(LONGEST as u64).read_until(b'\n', buffer)?;
        let skipped =
            if rest == LONGEST && !buffer.ends_with(b"\n") { self.input.skip_until(b'\n')? } else { 0 };
        // Asking the input again could find more text, and split a line that is being written.
        self.is_at_end = skipped == 0 && (rest == 0 || !buffer.ends_with(b"\n"));
        Ok(skipped as u64)
    }
}

/// Cuts the text at `position` into records, and moves that on. Its last line goes on for `skipped` more bytes.
pub fn cut(text: Bytes, skipped: u64, max_records: usize, position: &mut FilePosition) -> Pages {
    let base = position.offset;
    let mut records = Vec::with_capacity((text.len() / USUAL_RECORD_BYTES).min(max_records));
    let (mut pages, mut start) = (Vec::new(), 0);
    while start < text.len() {
        let end = memchr::memchr(b'\n', &text[start..]).map_or(text.len(), |at| start + at + 1);
        let line = content(&text[start..end]);
        if !line.is_empty() {
            if records.len() == max_records {
                advance(position, base, &text[..start]);
                pages.push((std::mem::take(&mut records), position.clone()));
            }
            let is_cut_off = skipped > 0 && end == text.len();
            let data = if is_cut_off { text.slice(start..) } else { text.slice_ref(line) };
            records.push(Record { data, offset: Offset::Line(position.line + 1) });
        }
        position.line += u64::from(text[end - 1] == b'\n' || skipped > 0);
        start = end;
    }
    advance(position, base, &text);
    if skipped > 0 {
        (position.offset, position.tail) = (position.offset + skipped, (0, 0));
    }
    pages.push((records, position.clone()));
    pages
}

fn advance(position: &mut FilePosition, base: u64, read: &[u8]) {
    let tail = &read[read.len().saturating_sub(TAIL_BYTES)..];
    if !tail.is_empty() {
        position.offset = base + read.len() as u64;
        position.tail = (tail.len() as u32, crc32c::crc32c(tail));
    }
}

/// Files that were joined have a byte-order mark on later lines too.
fn content(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii()
}

fn is_unfinished(last_line: &[u8]) -> bool {
    let ends_early = |text: &[u8]| {
        serde_json::from_slice::<serde::de::IgnoredAny>(text).is_err_and(|error| error.is_eof())
    };
    let line = content(last_line);
    // A number that is cut after its sign, point or exponent is otherwise taken for a bad one.
    line.starts_with(b"{") && (ends_early(line) || ends_early(&[line, b"0"].concat()))
}

/// Every record of a finished input, page by page.
pub fn records_of(
    input: impl Read + Send + 'static,
    mut each: impl FnMut(&[Record]) -> io::Result<()>,
) -> io::Result<()> {
    let mut lines = Lines::resume(Input::Stream(Box::new(input)), FilePosition::default())?
        .ok_or(ErrorKind::UnexpectedEof)?;
    while !lines.is_at_end {
        lines.next_pages(usize::MAX, PAGE_BYTES)?.iter().try_for_each(|(records, _)| each(records))?;
    }
    match lines.position {
        FilePosition { unfinished: true, line, .. } => {
            Err(io::Error::other(format!("line {} ends partway through a record", line + 1)))
        }
        _ => Ok(()),
    }
}
