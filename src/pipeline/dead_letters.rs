//! Stores, replays and drops the records that could not be applied.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::{batch::Batch, commit::Merges, session::Session};
use crate::{
    model::{DeadLetter, Origin, Place, Record, Stop},
    normalize::flat::Flat,
    store::{Lease, letters},
};

impl Session<'_> {
    /// Part of step 2. Returns whether any were new.
    pub async fn store_letters(&mut self, batch: &mut Batch, merges: &Merges) -> Result<bool> {
        let mut new = std::mem::take(&mut batch.letters);
        for merge in merges.values() {
            new.extend(merge.refused.iter().map(|(change, cause)| {
                let record = Flat::new(&merge.table, &merge.changes[change.at.0 as usize])
                    .record(change.at.1 as usize);
                DeadLetter::new(
                    format!("{} at {}", merge.table.name, change.version.0),
                    cause.clone(),
                    vec![record],
                )
            }));
        }
        new.retain(|letter| {
            // A letter that was replayed and has failed in the same way stays.
            batch.receipts.replayed_letters.remove(&letter.id);
            self.hold.iter_mut().for_each(|hold| hold.keep_letter(&letter.id));
            self.letter_ids.insert(letter.id.clone())
        });
        let Some(first) = new.first() else { return Ok(false) };
        let most = self.pipeline.config.limits.dead_letters;
        ensure!(
            self.letter_ids.len() - batch.receipts.replayed_letters.len().min(self.letter_ids.len()) <= most,
            Stop::Attention(format!(
                "more than {most} dead letters would be waiting (limits.dead_letters). The next is {}: {}. Mend the \
                 cause, then use `dsql-mirror dead-letters replay` or `drop`",
                first.position, first.cause
            ))
        );
        tracing::warn!(
            count = new.len(),
            position = first.position,
            cause = first.cause,
            "storing dead letters"
        );
        let files = letters::add(&self.lease, &new, self.pipeline.clock.now()).await?;
        self.lease.manifest().letters = files;
        Ok(true)
    }

    /// The letters go down the ordinary path, and leave at the checkpoint that follows them.
    pub async fn replay(&mut self, request: String, ids: &BTreeSet<String>) -> Result<()> {
        self.commit().await?;
        // Committing may replace files, so each is found anew by the letters that are left.
        let mut left = ids.clone();
        loop {
            let (files, mut found) = (self.lease.manifest().letters.clone(), Vec::new());
            for file in files {
                found.extend(
                    letters::read(&self.lease.store, &file)
                        .await?
                        .into_iter()
                        .filter(|l| left.remove(&l.id) && !l.truncated),
                );
                if !found.is_empty() {
                    break;
                }
            }
            if found.is_empty() {
                break;
            }
            for letter in found {
                let records: Vec<_> = letter
                    .records()?
                    .into_iter()
                    .map(|data| Record { data: data.into(), place: Place::Whole })
                    .collect();
                self.make_room(records.len(), 0).await?;
                let mut parsed = self.normalizer.parse(&letter.position, &records, Origin::Recovered);
                // Its transaction's other records were counted long ago.
                parsed.marks.clear();
                self.pipeline.board.metrics.rescued_values.inc_by(parsed.rescued);
                self.open.add(parsed, Origin::Recovered);
                self.open.receipts.replayed_letters.insert(letter.id);
            }
        }
        self.open.receipts.finished_requests.push(request.clone());
        self.replays.push(request);
        self.commit().await
    }
}

pub async fn drop_letters(lease: &Lease, request: String, ids: &BTreeSet<String>) -> Result<()> {
    let files = letters::remove(lease, ids).await?;
    lease
        .update(|manifest| {
            manifest.letters = files;
            manifest.finish_request(request);
        })
        .await?;
    lease.collect().await
}
