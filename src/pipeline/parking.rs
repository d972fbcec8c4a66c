//! Keeps the pieces of chunked records until each set is whole. A piece is in memory only until
//! its batch is committed; after that it waits in the state store.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use bytes::Bytes;

use super::batch::{Batch, Receipts};
use crate::{
    model::{DeadLetter, Origin, Time},
    normalize::{
        Normalizer,
        chunks::{self, ChunkId, MAX_IMAGE_BYTES, Role},
    },
    observe::Metrics,
    platform::cpu,
    store::{Lease, Manifest, Parked, StoredPiece},
};

/// Both are kept in the manifest, which must stay small.
const MAX_SETS: usize = 5_000;
const MAX_COMPLETED: usize = 10_000;

pub struct Parking {
    sets: BTreeMap<ChunkId, Set>,
}

struct Set {
    since: Time,
    pieces: BTreeMap<Role, Part>,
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

    async fn read(&self, lease: &Lease) -> Result<(String, Bytes)> {
        Ok(match self {
            Self::Fresh { position, data } => (position.clone(), data.clone()),
            Self::Stored(piece) => (piece.position.clone(), lease.store.file(&piece.file).await?),
        })
    }
}

impl Set {
    fn bytes(&self) -> usize {
        self.pieces.values().map(Part::bytes).sum()
    }

    /// Escaping makes a fragment larger than its text, but not by this much.
    fn is_too_large(&self) -> bool {
        self.bytes() > MAX_IMAGE_BYTES + MAX_IMAGE_BYTES / 8
    }

    fn is_ready(&self) -> bool {
        self.outcome.is_none()
            && (self.is_too_large() || chunks::complete(self.pieces.keys().copied()).is_some())
    }
}

impl Parking {
    pub fn new(manifest: &Manifest) -> Self {
        let set = |parked: &Parked| {
            let pieces =
                parked.pieces.iter().map(|piece| (piece.role, Part::Stored(piece.clone()))).collect();
            Set { since: parked.since, pieces, outcome: None }
        };
        Self { sets: manifest.parked.iter().map(|(id, parked)| (id.clone(), set(parked))).collect() }
    }

    pub fn has_ready(&self) -> bool {
        self.sets.values().any(Set::is_ready)
    }

    pub fn park(&mut self, batch: &mut Batch, manifest: &Manifest, now: Time) {
        for piece in std::mem::take(&mut batch.pieces) {
            if manifest.completed_chunks.contains_key(&piece.chunk)
                || batch.receipts.completed_chunks.contains(&piece.chunk)
            {
                continue;
            }
            let is_full = self.sets.len() >= MAX_SETS && !self.sets.contains_key(&piece.chunk);
            if is_full {
                let cause = format!("{MAX_SETS} chunked records are already waiting for their other pieces");
                batch.letters.push(DeadLetter::new(piece.position, cause, vec![piece.data]));
                continue;
            }
            let set = self.sets.entry(piece.chunk).or_insert(Set {
                since: now,
                pieces: BTreeMap::new(),
                outcome: None,
            });
            if set.outcome == Some(Outcome::Failed) {
                let cause = "the other pieces of this chunked record have just become a dead letter".into();
                batch.letters.push(DeadLetter::new(piece.position, cause, vec![piece.data]));
                continue;
            }
            let is_second_main =
                |role: &Role| matches!((role, piece.role), (Role::Main { .. }, Role::Main { .. }));
            if !set.pieces.keys().next().is_some_and(is_second_main) {
                set.pieces
                    .entry(piece.role)
                    .or_insert(Part::Fresh { position: piece.position, data: piece.data });
            }
        }
    }

    /// Turns whole sets into changes, and those from before `expired` into dead letters, until
    /// `max_bytes` have been read. The rest wait for the next batch.
    pub async fn spend(
        &mut self,
        batch: &mut Batch,
        lease: &Lease,
        normalizer: &Arc<Normalizer>,
        expired: Option<Time>,
        max_bytes: usize,
        metrics: &Metrics,
    ) -> Result<()> {
        let mut bytes = 0;
        for (id, set) in &mut self.sets {
            if bytes > max_bytes || !(set.is_ready() || (set.outcome.is_none() && Some(set.since) < expired))
            {
                continue;
            }
            bytes += set.bytes();
            let (mut position, mut records) = (None, Vec::new());
            for part in set.pieces.values().take(if set.is_too_large() { 1 } else { usize::MAX }) {
                let (at, data) = part.read(lease).await?;
                position.get_or_insert(at);
                records.push(data);
            }
            let position = position.unwrap_or_default();
            let outcome = match chunks::complete(set.pieces.keys().copied()) {
                _ if set.is_too_large() => {
                    let cause = "the chunked image is larger than the limit of 256 MiB".into();
                    batch.letters.push(DeadLetter::truncated(position.clone(), cause, &records[0]));
                    Ok(())
                }
                Some(total) => {
                    let (parsed, outcome) =
                        cpu::in_place(|| normalizer.assemble(&records[0], &records[1..=total]));
                    metrics.rescued_values.inc_by(parsed.rescued);
                    batch.add(parsed, Origin::Recovered);
                    outcome
                }
                None => Err("the other pieces of this chunked record never came".into()),
            };
            set.outcome = Some(if outcome.is_ok() { Outcome::Completed } else { Outcome::Failed });
            match outcome {
                Ok(()) => batch.receipts.completed_chunks.insert(id.clone()),
                Err(cause) => {
                    batch.letters.push(DeadLetter::new(position, cause, records));
                    batch.receipts.failed_chunks.insert(id.clone())
                }
            };
        }
        Ok(())
    }

    /// Step 2: stores the pieces that this checkpoint will pass without using up. Returns whether there were any.
    pub async fn store(&mut self, lease: &Lease, receipts: &Receipts) -> Result<bool> {
        let mut has_stored = false;
        for (id, set) in &mut self.sets {
            if receipts.completed_chunks.contains(id) || receipts.failed_chunks.contains(id) {
                continue;
            }
            for (&role, part) in &mut set.pieces {
                let Part::Fresh { position, data } = part else { continue };
                let file = lease.put_file("piece", data.clone()).await?;
                let piece = StoredPiece { role, position: position.clone(), file, bytes: data.len() };
                let empty = Parked { since: set.since, pieces: Vec::new() };
                lease.manifest().parked.entry(id.clone()).or_insert(empty).pieces.push(piece.clone());
                (*part, has_stored) = (Part::Stored(piece), true);
            }
        }
        Ok(has_stored)
    }

    /// Step 4.
    pub fn settle(&mut self, manifest: &mut Manifest, receipts: &Receipts, now: Time) {
        for id in receipts.completed_chunks.iter().chain(&receipts.failed_chunks) {
            self.sets.remove(id);
            manifest.parked.remove(id);
        }
        let completed = &mut manifest.completed_chunks;
        completed.extend(receipts.completed_chunks.iter().map(|id| (id.clone(), now)));
        // A copy of a forgotten set is only parked, and in the end a dead letter.
        if completed.len() > MAX_COMPLETED {
            let mut by_age: Vec<_> = completed.iter().map(|(id, at)| (*at, id.clone())).collect();
            by_age.sort();
            by_age[..by_age.len() - MAX_COMPLETED].iter().for_each(|(_, id)| _ = completed.remove(id));
        }
    }
}
