//! The transitions of the commit protocol.

use std::collections::{BTreeMap, BTreeSet};

use super::Change;
use crate::{
    model::{Advance, ChunkId, Counts, Digest, Positions, Start, TableName, Time, Version},
    store::{Ahead, LaneId, Parked, PlaceId, Reading, StoredPiece, ledger::LedgerFile, letters::LetterFile},
};

/// The manifest must stay small. A copy of a forgotten set is only parked, and in the end a dead letter.
const MAX_COMPLETED_CHUNKS: usize = 10_000;

/// What the checkpoint may record once every change that was read before it is in the sink.
#[derive(Default)]
pub struct Receipts {
    pub positions: Positions,
    pub read_to: Option<Time>,
    /// When each shard's first record in the batch reached the stream.
    pub first_arrivals: BTreeMap<String, Time>,
    pub heartbeat: Option<Version>,
    /// Sets of pieces that are used up; later copies of them are dropped.
    pub completed_chunks: BTreeSet<ChunkId>,
    /// Sets that became dead letters, and may be tried again.
    pub failed_chunks: BTreeSet<ChunkId>,
    pub replayed_letters: BTreeSet<String>,
    pub finished_requests: Vec<String>,
    /// Their tables have caught up.
    pub closed_places: BTreeSet<PlaceId>,
}

impl Receipts {
    pub fn add(&mut self, later: Self) {
        self.positions.extend(later.positions);
        self.read_to = later.read_to.or(self.read_to);
        for (shard, arrived) in later.first_arrivals {
            self.first_arrivals.entry(shard).or_insert(arrived);
        }
        self.heartbeat = self.heartbeat.max(later.heartbeat);
        self.completed_chunks.extend(later.completed_chunks);
        self.failed_chunks.extend(later.failed_chunks);
        self.replayed_letters.extend(later.replayed_letters);
        self.finished_requests.extend(later.finished_requests);
        self.closed_places.extend(later.closed_places);
    }

    /// Whether there is more than positions, which can wait for the lease's next renewal.
    pub fn is_pressing(&self) -> bool {
        !(self.completed_chunks.is_empty()
            && self.failed_chunks.is_empty()
            && self.replayed_letters.is_empty()
            && self.finished_requests.is_empty()
            && self.closed_places.is_empty())
    }

    /// The replayed letters stay after all, so their pieces must be welcome again.
    pub fn keep_letters(&mut self) {
        if !std::mem::take(&mut self.replayed_letters).is_empty() {
            self.failed_chunks.append(&mut self.completed_chunks);
        }
    }

    pub fn used_chunks(&self) -> impl Iterator<Item = &ChunkId> {
        self.completed_chunks.iter().chain(&self.failed_chunks)
    }
}

/// One table's part of a step.
pub struct TableRecord {
    pub name: TableName,
    pub digests: Vec<Digest>,
}

pub struct NewPiece {
    pub chunk: ChunkId,
    /// When the first piece of its set came.
    pub since: Time,
    pub piece: StoredPiece,
}

/// What step 2 has stored, and the manifest must now name.
pub struct Remembered {
    pub lane: LaneId,
    pub cut: Option<Version>,
    pub newest: Version,
    pub tables: Vec<TableRecord>,
    pub ledger: Option<LedgerFile>,
    pub pieces: Vec<NewPiece>,
    /// All of them, if there are new ones.
    pub letters: Option<Vec<LetterFile>>,
}

/// What step 4 records.
pub struct Committed {
    pub lane: LaneId,
    pub cut: Option<Version>,
    pub newest: Version,
    pub tables: Vec<TableRecord>,
    pub ledger: Option<LedgerFile>,
    /// Tables that did not get their part of the batch.
    pub stopped: Vec<TableName>,
    pub receipts: Receipts,
    pub ahead: Option<Ahead>,
    pub advances: Vec<(TableName, Advance)>,
    /// All that are left, if some were replayed.
    pub letters: Option<Vec<LetterFile>>,
    pub counts: Counts,
    pub is_empty: bool,
    pub at: Time,
}

impl Change<'_> {
    pub fn begin_reading(mut self, start: Start) {
        self.0.main.checkpoint.start = Some(start);
    }

    /// For positions that no record has come before.
    pub fn note_positions(mut self, positions: Positions) {
        // After a reset, places start where the main lane does. Without positions they could not tell a gap.
        if self.0.main.checkpoint.is_unread() {
            for place in self.0.places.iter_mut().filter(|place| place.reading.checkpoint.is_unread()) {
                place.reading.checkpoint.positions = positions.clone();
            }
        }
        self.0.main.checkpoint.positions.extend(positions);
    }

    /// Step 2. Tombstones are never named without the cut that they belong to.
    pub fn remember(mut self, remembered: Remembered) {
        let Remembered { lane, cut, newest, tables, ledger, pieces, letters } = remembered;
        // A table that is rejoining the main lane would start from its place again after a kill.
        let places = tables.iter().filter_map(|table| Some(LaneId::Place(self.0.place_of(&table.name)?.id)));
        for lane in places.chain([lane]).collect::<Vec<_>>() {
            if let Some(Reading { checkpoint, .. }) = self.reading(lane) {
                checkpoint.sealed_cut = checkpoint.sealed_cut.max(cut);
                checkpoint.newest = checkpoint.newest.max(newest);
            }
        }
        if let Some(reading) = self.reading(lane) {
            for NewPiece { chunk, since, piece } in pieces {
                reading
                    .parked
                    .entry(chunk)
                    .or_insert(Parked { since, pieces: Vec::new() })
                    .pieces
                    .push(piece);
            }
        }
        self.record(tables, ledger, letters);
    }

    /// Step 4. The write that moves the checkpoint also keeps the place of each table that it leaves behind.
    pub fn checkpoint(mut self, committed: Committed) {
        let Committed { lane, cut, newest, receipts, at, .. } = committed;
        self.give_place(lane, &committed.stopped);
        self.date_unread_shards(&receipts.first_arrivals, at);
        self.0.places.retain(|place| !receipts.closed_places.contains(&place.id));
        if let Some(reading) = self.reading(lane) {
            settle_chunks(reading, &receipts, at);
            let checkpoint = &mut reading.checkpoint;
            checkpoint.positions.extend(receipts.positions);
            checkpoint.read_to = receipts.read_to.or(checkpoint.read_to);
            checkpoint.ahead = committed.ahead;
            checkpoint.newest = newest;
            checkpoint.cut = cut;
        }
        self.record(committed.tables, committed.ledger, committed.letters);
        for request in receipts.finished_requests {
            self.finish(request);
        }
        for (name, advance) in committed.advances {
            self.note_advance(&name, advance);
        }
        let totals = &mut self.0.main.checkpoint;
        totals.counts += committed.counts;
        if !committed.is_empty {
            totals.commits += 1;
            totals.committed_at = Some(at);
        }
    }

    pub fn forget_chunks_before(mut self, time: Time) {
        self.0.main.completed_chunks.retain(|_, completed_at| *completed_at >= time);
    }

    /// `file` holds all of the lane's positions.
    pub(in crate::store) fn move_out_positions(mut self, lane: LaneId, file: String) {
        if let Some(Reading { checkpoint, .. }) = self.reading(lane) {
            checkpoint.positions.clear();
            checkpoint.older_positions = Some(file);
        }
    }

    fn record(
        &mut self,
        tables: Vec<TableRecord>,
        ledger: Option<LedgerFile>,
        letters: Option<Vec<LetterFile>>,
    ) {
        for TableRecord { name, digests } in tables {
            self.table(name).digests = digests;
        }
        self.0.ledger.extend(ledger);
        if let Some(letters) = letters {
            self.0.letters = letters;
        }
    }
}

fn settle_chunks(reading: &mut Reading, receipts: &Receipts, now: Time) {
    for id in receipts.used_chunks() {
        reading.parked.remove(id);
    }
    let completed = &mut reading.completed_chunks;
    completed.extend(receipts.completed_chunks.iter().map(|id| (id.clone(), now)));
    if completed.len() > MAX_COMPLETED_CHUNKS {
        let mut by_age: Vec<_> = completed.iter().map(|(id, at)| (*at, id.clone())).collect();
        by_age.sort();
        for (_, id) in &by_age[..by_age.len() - MAX_COMPLETED_CHUNKS] {
            completed.remove(id);
        }
    }
}
