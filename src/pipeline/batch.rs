//! What has been read and not yet committed.

use std::collections::BTreeSet;

use crate::{
    model::{Changes, Counts, DeadLetter, Origin, Positions, Time, Version},
    normalize::{
        Mark, Parsed, Unknown,
        chunks::{ChunkId, Piece},
    },
    scan::Advance,
};

const MAX_SCRAPS: usize = 2048;

#[derive(Default)]
pub struct Batch {
    pub changes: Vec<Changes>,
    pub letters: Vec<DeadLetter>,
    pub pieces: Vec<Piece>,
    pub marks: Vec<Mark>,
    pub unknown: Unknown,
    pub receipts: Receipts,
    /// Scans' progress, by table.
    pub advances: Vec<(usize, Advance)>,
    /// Of records that are not changes.
    pub counts: Counts,
    pub records: usize,
    pub bytes: usize,
    /// Small changes that were added since they were last joined.
    scraps: usize,
}

/// What the checkpoint may record once every change read up to here is in the sink.
#[derive(Default)]
pub struct Receipts {
    pub positions: Positions,
    pub read_to: Option<Time>,
    pub heartbeat: Option<Version>,
    /// Sets of pieces that are used up; later copies of them are dropped.
    pub completed_chunks: BTreeSet<ChunkId>,
    /// Sets that became dead letters, and may be tried again.
    pub failed_chunks: BTreeSet<ChunkId>,
    pub replayed_letters: BTreeSet<String>,
    pub finished_requests: Vec<String>,
}

impl Receipts {
    pub fn add(&mut self, later: Self) {
        self.positions.extend(later.positions);
        self.read_to = later.read_to.or(self.read_to);
        self.heartbeat = self.heartbeat.max(later.heartbeat);
        self.completed_chunks.extend(later.completed_chunks);
        self.failed_chunks.extend(later.failed_chunks);
        self.replayed_letters.extend(later.replayed_letters);
        self.finished_requests.extend(later.finished_requests);
    }

    /// Whether there is more than positions, which can wait for the lease's next renewal.
    pub fn is_pressing(&self) -> bool {
        !(self.completed_chunks.is_empty()
            && self.failed_chunks.is_empty()
            && self.replayed_letters.is_empty()
            && self.finished_requests.is_empty())
    }
}

pub fn bytes_of(parsed: &Parsed) -> usize {
    parsed.changes.iter().map(Changes::bytes).sum::<usize>()
        + parsed.letters.iter().map(DeadLetter::bytes).sum::<usize>()
        + parsed.pieces.iter().map(|piece| piece.data.len() + 256).sum::<usize>()
        + size_of_val(&parsed.marks[..])
}

impl Batch {
    pub fn add(&mut self, parsed: Parsed, origin: Origin) {
        let (dead_letter, parked) = (parsed.letters.len() as u64, parsed.pieces.len() as u64);
        if origin == Origin::Stream {
            self.counts += Counts { excluded: parsed.excluded, dead_letter, parked, ..Counts::default() };
        }
        self.records += parsed.changes.iter().map(|changes| changes.keys.len()).sum::<usize>();
        self.records += (dead_letter + parked + parsed.excluded) as usize;
        self.bytes += bytes_of(&parsed);
        self.scraps += parsed.changes.iter().filter(|changes| is_scrap(changes)).count();
        self.changes.extend(parsed.changes);
        self.letters.extend(parsed.letters);
        self.pieces.extend(parsed.pieces);
        self.marks.extend(parsed.marks);
        self.unknown.extend(parsed.unknown);
        self.receipts.completed_chunks.extend(parsed.unwanted_chunks);
        if self.scraps >= MAX_SCRAPS {
            self.join_scraps();
        }
    }

    /// A page of many tables gives each a few rows, whose columns take more room than their values.
    fn join_scraps(&mut self) {
        let mut scraps: Vec<_> = self.changes.extract_if(.., |changes| is_scrap(changes)).collect();
        scraps.sort_by_key(|changes| changes.table);
        for scraps in scraps.chunk_by(|a, b| a.table == b.table) {
            let joined = Changes::concat(scraps);
            self.bytes = self.bytes + joined.bytes() - scraps.iter().map(Changes::bytes).sum::<usize>();
            self.changes.push(joined);
        }
        self.scraps = 0;
    }
}

fn is_scrap(changes: &Changes) -> bool {
    changes.origin == Origin::Stream && changes.keys.len() < 100 && changes.bytes() < 64 << 10
}
