//! What has been read and not yet committed.

use std::collections::BTreeSet;

use crate::{
    model::{Advance, Changes, Counts, DeadLetter, Origin, TableId},
    normalize::{Mark, Misfits, Parsed, chunks::Piece},
    store::{Ahead, Receipts},
};

const MAX_SMALL_PARTS: usize = 2048;

#[derive(Default)]
pub struct Batch {
    pub changes: Vec<Changes>,
    pub letters: Vec<DeadLetter>,
    pub pieces: Vec<Piece>,
    pub marks: Vec<Mark>,
    pub misfits: Misfits,
    pub receipts: Receipts,
    /// Set if later receipts wait behind changes that are not due.
    pub ahead: Option<Ahead>,
    /// Scans' progress.
    pub advances: Vec<(TableId, Advance)>,
    /// Tables that had records, and no schema to read them by.
    pub refused: BTreeSet<TableId>,
    /// Of records that are not changes.
    pub counts: Counts,
    pub rescued: u64,
    pub records: usize,
    pub bytes: usize,
    /// Small changes that were added since they were last joined.
    small_parts: usize,
}

pub fn bytes_of(parsed: &Parsed) -> usize {
    parsed.changes.iter().map(Changes::bytes).sum::<usize>()
        + parsed.letters.iter().map(DeadLetter::bytes).sum::<usize>()
        + parsed.pieces.iter().map(|piece| piece.data.len() + 256).sum::<usize>()
        + size_of_val(&parsed.marks[..])
}

impl Batch {
    pub fn add(&mut self, parsed: Parsed, origin: Origin) {
        let others = Counts {
            excluded: parsed.excluded,
            superseded: parsed.superseded,
            dead_letter: parsed.letters.len() as u64,
            parked: parsed.pieces.len() as u64,
            deferred: parsed.refused.values().sum(),
            ..Counts::default()
        };
        if origin == Origin::Stream {
            self.counts += others;
        }
        self.records += parsed.changes.iter().map(|changes| changes.keys.len()).sum::<usize>();
        self.records += others.total() as usize;
        self.rescued += parsed.rescued;
        self.bytes += bytes_of(&parsed);
        self.small_parts += parsed.changes.iter().filter(|changes| is_small(changes)).count();
        self.changes.extend(parsed.changes);
        self.letters.extend(parsed.letters);
        self.pieces.extend(parsed.pieces);
        self.refused.extend(parsed.refused.into_keys());
        self.marks.extend(parsed.marks);
        self.misfits.add(parsed.misfits);
        self.receipts.completed_chunks.extend(parsed.unwanted_chunks);
        if self.small_parts >= MAX_SMALL_PARTS {
            self.join_small_parts();
        }
    }

    /// A page of many tables gives each a few rows, whose columns take more room than their values.
    fn join_small_parts(&mut self) {
        let mut parts: Vec<_> = self.changes.extract_if(.., |changes| is_small(changes)).collect();
        parts.sort_by_key(|changes| changes.table);
        for parts in parts.chunk_by(|a, b| a.table == b.table) {
            let joined = Changes::concat(parts);
            self.bytes = self.bytes + joined.bytes() - parts.iter().map(Changes::bytes).sum::<usize>();
            self.changes.push(joined);
        }
        self.small_parts = 0;
    }
}

fn is_small(changes: &Changes) -> bool {
    changes.origin == Origin::Stream && changes.keys.len() < 100 && changes.bytes() < 64 << 10
}
