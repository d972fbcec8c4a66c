//! The steps of `erase`.

use super::Change;
use crate::{
    model::{ChunkId, TableName, Time},
    store::{Erasing, Erasure, ledger::LedgerFile, letters::LetterFile},
};

pub struct ErasureStart {
    pub erasing: Erasing,
    /// With the keys of all earlier erasures.
    pub erased: Option<LedgerFile>,
    /// All that are left.
    pub letters: Vec<LetterFile>,
    /// Sets of pieces that hold an erased row. Their other pieces are dropped when they come.
    pub pieces: Vec<ChunkId>,
    pub so_far: Erasure,
}

impl Change<'_> {
    /// Lets go of what the state store holds of the keys. The table must be opened again before it is written.
    pub fn begin_erasure(mut self, name: &TableName, start: ErasureStart, now: Time) {
        let ErasureStart { erasing, erased, letters, pieces, so_far } = start;
        self.0.letters = letters;
        for reading in self.readings() {
            for chunk in &pieces {
                if reading.parked.remove(chunk).is_some() {
                    reading.completed_chunks.insert(chunk.clone(), now);
                }
            }
        }
        self.0.erasures.insert(erasing.request.clone(), so_far);
        let state = self.table(name);
        state.erased = erased;
        state.erasing = Some(erasing);
        if let Some(history) = &mut state.history {
            history.newest = None;
        }
    }

    /// The sink has removed these many versions, and says what it cannot remove.
    pub fn end_erasure(mut self, name: &TableName, versions: u64, still_held: Vec<String>) {
        let Some(Erasing { request, .. }) = self.table(name).erasing.take() else { return };
        if self.0.finished_requests.contains(&request) {
            return;
        }
        if let Some(erasure) = self.0.erasures.get_mut(&request) {
            erasure.versions = versions;
            erasure.still_held.extend(still_held);
            self.finish(request);
        }
    }

    /// An erasure that has begun still goes on.
    pub fn refuse_erasure(mut self, request: String, outcome: Erasure) {
        self.0.erasures.insert(request.clone(), outcome);
        self.finish(request);
    }
}
