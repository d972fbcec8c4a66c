//! Keeps the pieces of chunked records until each set is whole. A piece is in memory only until
//! its batch is committed; after that it waits in the state store.

use std::collections::BTreeMap;

use anyhow::Result;
use bytes::Bytes;

use super::batch::Batch;
use crate::{
    model::{ChunkId, DeadLetter, Origin, PieceRole, Time},
    normalize::{
        Normalizer,
        chunks::{MAX_IMAGE_BYTES, Pieces},
    },
    platform::cpu,
    store::{Lease, NewPiece, Reading, Receipts, Store, StoredPiece},
};

/// They are named in the manifest, which must stay small.
const MAX_SETS: usize = 5_000;

pub struct Parking {
    sets: BTreeMap<ChunkId, Set>,
}

struct Set {
    since: Time,
    pieces: Pieces<Part>,
    /// Once it has one, it only waits for a checkpoint to leave.
    outcome: Option<Outcome>,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Completed,
    Failed,
}

enum Part {
    Fresh { position: String, data: Bytes },
    Stored(StoredPiece),
}

impl Part {
    fn bytes(&self) -> usize {
        match self {
            Self::Fresh { data, .. } => data.len(),
            Self::Stored(piece) => piece.bytes,
        }
    }

    fn position(&self) -> &str {
        match self {
            Self::Fresh { position, .. } | Self::Stored(StoredPiece { position, .. }) => position,
        }
    }

    async fn read(&self, store: &Store) -> Result<Bytes> {
        match self {
            Self::Fresh { data, .. } => Ok(data.clone()),
            Self::Stored(piece) => store.file(&piece.file).await,
        }
    }
}

impl Set {
    fn new(since: Time) -> Self {
        Self { since, pieces: Pieces::default(), outcome: None }
    }

    fn bytes(&self) -> usize {
        self.pieces.in_order().map(Part::bytes).sum()
    }

    /// Escaping makes a fragment larger than its text, but not by this much.
    fn is_too_large(&self) -> bool {
        self.bytes() > MAX_IMAGE_BYTES + MAX_IMAGE_BYTES / 8
    }

    fn is_ready(&self) -> bool {
        self.outcome.is_none() && (self.is_too_large() || self.pieces.whole().is_some())
    }

    /// Adds its change or its dead letter to the batch.
    async fn assemble(&self, batch: &mut Batch, store: &Store, normalizer: &Normalizer) -> Result<Outcome> {
        let first = self.pieces.in_order().next().expect("a set has a piece");
        let position = first.position().to_owned();
        if self.is_too_large() {
            let cause = "the chunked image is larger than the limit of 256 MiB".into();
            // It is the main record, if that has come.
            let record = first.read(store).await?;
            batch.marks.extend(normalizer.mark_of(&record));
            batch.letters.push(DeadLetter::truncated(position, cause, &record));
            return Ok(Outcome::Completed);
        }
        let outcome = match self.pieces.whole() {
            Some(count) => {
                let records = self.records(store, count).await?;
                let (parsed, outcome) = cpu::in_place(|| normalizer.assemble(records));
                batch.add(parsed, Origin::Recovered);
                outcome
            }
            None => Err("the other pieces of this chunked record never came".into()),
        };
        let Err(cause) = outcome else { return Ok(Outcome::Completed) };
        batch.letters.push(DeadLetter::new(position, cause, self.records(store, usize::MAX).await?));
        Ok(Outcome::Failed)
    }

    async fn records(&self, store: &Store, most: usize) -> Result<Vec<Bytes>> {
        let mut records = Vec::new();
        for part in self.pieces.in_order().take(most) {
            records.push(part.read(store).await?);
        }
        Ok(records)
    }
}

impl Parking {
    pub fn new(reading: &Reading) -> Self {
        let mut sets = BTreeMap::new();
        for (id, parked) in &reading.parked {
            let mut set = Set::new(parked.since);
            parked.pieces.iter().for_each(|piece| set.pieces.add(piece.role, Part::Stored(piece.clone())));
            sets.insert(id.clone(), set);
        }
        Self { sets }
    }

    pub fn has_ready(&self) -> bool {
        self.sets.values().any(Set::is_ready)
    }

    /// Takes the batch's pieces, and drops those of sets that an earlier checkpoint has `completed`.
    pub fn park(
        &mut self,
        batch: &mut Batch,
        normalizer: &Normalizer,
        completed: impl Fn(&ChunkId) -> bool,
        now: Time,
    ) {
        for piece in std::mem::take(&mut batch.pieces) {
            let is_completed =
                completed(&piece.chunk) || batch.receipts.completed_chunks.contains(&piece.chunk);
            let can_be_joined = match self.sets.get(&piece.chunk) {
                Some(set) => set.outcome.is_none(),
                None => !is_completed && self.sets.len() < MAX_SETS,
            };
            if !can_be_joined && matches!(piece.role, PieceRole::Main { .. }) {
                batch.marks.extend(normalizer.mark_of(&piece.data));
            }
            if is_completed {
                continue;
            }
            let refusal = match self.sets.get(&piece.chunk) {
                None if self.sets.len() >= MAX_SETS => {
                    format!("{MAX_SETS} chunked records are already waiting for their other pieces")
                }
                Some(set) if set.outcome == Some(Outcome::Failed) => {
                    "the other pieces of this chunked record have just become a dead letter".into()
                }
                _ => {
                    let set = self.sets.entry(piece.chunk).or_insert(Set::new(now));
                    set.pieces.add(piece.role, Part::Fresh { position: piece.position, data: piece.data });
                    continue;
                }
            };
            batch.letters.push(DeadLetter::new(piece.position, refusal, vec![piece.data]));
        }
    }

    /// Turns whole sets into changes, and those from before `expired` into dead letters, until
    /// `max_bytes` have been read. The rest wait for the next batch.
    pub async fn assemble(
        &mut self,
        batch: &mut Batch,
        store: &Store,
        normalizer: &Normalizer,
        expired: Option<Time>,
        max_bytes: usize,
    ) -> Result<()> {
        let mut bytes = 0;
        for (id, set) in &mut self.sets {
            let has_expired = set.outcome.is_none() && expired.is_some_and(|expired| set.since < expired);
            if bytes > max_bytes || !(set.is_ready() || has_expired) {
                continue;
            }
            bytes += set.bytes();
            let outcome = set.assemble(batch, store, normalizer).await?;
            set.outcome = Some(outcome);
            match outcome {
                Outcome::Completed => batch.receipts.completed_chunks.insert(id.clone()),
                Outcome::Failed => batch.receipts.failed_chunks.insert(id.clone()),
            };
        }
        Ok(())
    }

    /// Step 2: stores the pieces that this checkpoint will pass without using up, for the caller to name.
    pub async fn store(&mut self, lease: &Lease, receipts: &Receipts) -> Result<Vec<NewPiece>> {
        let mut stored = Vec::new();
        for (id, set) in &mut self.sets {
            if receipts.completed_chunks.contains(id) || receipts.failed_chunks.contains(id) {
                continue;
            }
            for (role, part) in set.pieces.iter_mut() {
                let Part::Fresh { position, data } = part else { continue };
                let file = lease.put_file("piece", data.clone()).await?;
                let piece = StoredPiece { role, position: position.clone(), file, bytes: data.len() };
                stored.push(NewPiece { chunk: id.clone(), since: set.since, piece: piece.clone() });
                *part = Part::Stored(piece);
            }
        }
        Ok(stored)
    }

    /// Step 4.
    pub fn settle(&mut self, receipts: &Receipts) {
        for id in receipts.used_chunks() {
            self.sets.remove(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use chrono::TimeDelta;
    use object_store::memory::InMemory;
    use serde_json::json;

    use super::*;
    use crate::{
        config::Config,
        model::{KeySeed, Offset, Record},
        schema,
    };

    /// The main record and two fragments of one row.
    fn pieces(crc32c: u32) -> [String; 3] {
        let chunked = json!({"after": {"chunk_id": "c", "total_fragments": 2, "crc32c": crc32c.to_string()}});
        let source = json!({"ts_ns": 7, "txId": "x", "schema": "public", "table": "t"});
        let main = json!({"type": "chunked", "op": "c", "after": null, "chunked": chunked, "source": source, "transaction": {"total_records": 1, "record_id": "a"}});
        let fragment = |index: u32, data: &str| json!({"type": "fragment", "chunk_id": "c", "index": index, "data": data});
        [main, fragment(0, "{\"id\""), fragment(1, ":1}")].map(|record| record.to_string())
    }

    /// Seals a batch of these records at minute `now`; sets expire after ten.
    async fn seal(parking: &mut Parking, records: &[&String], now: i64) -> Batch {
        let tables = schema::parse("CREATE TABLE t (id int PRIMARY KEY)").unwrap();
        let tables = schema::map(tables, &Config::parse("", "/".as_ref()).unwrap()).unwrap();
        let normalizer = Normalizer::new(tables, KeySeed::default(), true);
        let now = Time::default() + TimeDelta::minutes(now);
        let records: Vec<_> = records
            .iter()
            .map(|text| Record { data: text.to_string().into(), offset: Offset::Whole })
            .collect();
        let mut batch = Batch::default();
        batch.add(normalizer.parse("shard", &records, Origin::Stream, now), Origin::Stream);
        parking.park(&mut batch, &normalizer, |_| false, now);
        let store = Store::over(Arc::new(InMemory::new()));
        let expired = Some(now - TimeDelta::minutes(10));
        parking.assemble(&mut batch, &store, &normalizer, expired, usize::MAX).await.unwrap();
        batch
    }

    #[tokio::test]
    async fn a_set_becomes_one_change_when_its_last_piece_comes_however_often_they_do() {
        let [main, first, second] = &pieces(crc32c::crc32c(b"{\"id\":1}"));
        let mut parking = Parking::new(&Reading::default());
        assert_eq!(seal(&mut parking, &[second, main, second], 0).await.changes.len(), 0);
        let whole = seal(&mut parking, &[first, first], 1).await;
        assert_eq!(
            (whole.changes.len(), whole.letters.len(), whole.receipts.completed_chunks.len()),
            (1, 0, 1)
        );
        assert_eq!(seal(&mut parking, &[main, first, second], 2).await.changes.len(), 0);
        parking.settle(&whole.receipts);
        assert!(parking.sets.is_empty());
    }

    #[tokio::test]
    async fn an_oversized_set_counts_for_its_transaction_whenever_its_main_record_comes() {
        let [main, first, _] = &pieces(5);
        let is_counted = |batch: Batch| batch.marks.iter().any(|mark| mark.record.is_some());
        for (before, after) in [(vec![main, first], vec![]), (vec![first], vec![main])] {
            let mut parking = Parking::new(&Reading::default());
            assert!(!is_counted(seal(&mut parking, &before, 0).await));
            let huge = Part::Fresh { position: String::new(), data: vec![0; 2 * MAX_IMAGE_BYTES].into() };
            parking.sets.values_mut().next().unwrap().pieces.add(PieceRole::Fragment(1), huge);
            let refused = seal(&mut parking, &[], 1).await;
            assert!(refused.letters[0].truncated);
            assert!(is_counted(refused) || is_counted(seal(&mut parking, &after, 2).await));
        }
    }

    #[tokio::test]
    async fn a_set_that_fails_its_checksum_or_expires_is_one_letter_with_all_its_pieces() {
        let [main, first, second] = &pieces(5);
        let wrong = seal(&mut Parking::new(&Reading::default()), &[main, first, second], 0).await;
        assert!(wrong.letters[0].cause.contains("crc32c") && wrong.letters[0].records.len() == 3);

        let mut parking = Parking::new(&Reading::default());
        seal(&mut parking, &[main, first], 0).await;
        assert_eq!(seal(&mut parking, &[], 10).await.letters, []);
        let expired = seal(&mut parking, &[], 11).await;
        assert_eq!((expired.letters[0].records.len(), expired.receipts.failed_chunks.len()), (2, 1));
    }
}
