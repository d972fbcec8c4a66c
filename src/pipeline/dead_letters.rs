//! Stores, replays and drops the records that could not be applied.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Result, ensure};

use super::{batch::Batch, context::Context, lane::Lane, table::Roster};
use crate::{
    model::{DeadLetter, Offset, Origin, Record, Stop},
    normalize::{Normalizer, Parsed, flat::Flat},
    state::Merge,
    store::{
        Lease, Receipts,
        letters::{self, LetterFile, StoredLetter},
    },
};

pub struct DeadLetters {
    context: Arc<Context>,
    /// Of those that are stored.
    ids: BTreeSet<String>,
    /// Requests whose letters are on their way to the sink.
    replays: Vec<String>,
}

impl DeadLetters {
    /// Those from before a change of the settings lose what is now hidden.
    pub async fn load(context: Arc<Context>, normalizer: &Normalizer) -> Result<Self> {
        let ids = letters::load(&context.lease, |letter| normalizer.redact(letter)).await?;
        Ok(Self { ids, replays: Vec::new(), context })
    }

    /// Part of step 2. If any are new, returns all the files for the caller to name.
    pub async fn store(
        &mut self,
        batch: &mut Batch,
        merges: &[Merge],
        lane: &mut Lane,
    ) -> Result<Option<Vec<LetterFile>>> {
        let mut new = std::mem::take(&mut batch.letters);
        new.extend(merges.iter().flat_map(refused_changes));
        for letter in &mut new {
            if let Some(redacted) = lane.normalizer().redact(letter) {
                *letter = redacted;
            }
        }
        new.retain(|letter| {
            // A letter that was replayed and has failed in the same way stays.
            lane.amend_receipts(&mut batch.receipts, |receipts| {
                _ = receipts.replayed_letters.remove(&letter.id)
            });
            self.ids.insert(letter.id.clone())
        });
        let Some(first) = new.first() else { return Ok(None) };
        let most = self.context.config.limits.dead_letters;
        ensure!(
            self.ids.len().saturating_sub(batch.receipts.replayed_letters.len()) <= most,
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
        letters::add(&self.context.lease, &new, self.context.clock.now()).await.map(Some)
    }

    /// Part of step 4. If any were replayed, returns the files without them.
    pub async fn settle(&mut self, receipts: &Receipts) -> Result<Option<Vec<LetterFile>>> {
        self.replays.retain(|request| !receipts.finished_requests.contains(request));
        let replayed = &receipts.replayed_letters;
        if replayed.is_empty() {
            return Ok(None);
        }
        self.ids.retain(|id| !replayed.contains(id));
        letters::remove(&self.context.lease, replayed).await.map(Some)
    }

    pub async fn drop(&mut self, request: String, ids: &BTreeSet<String>) -> Result<()> {
        self.ids.retain(|id| !ids.contains(id));
        drop_letters(&self.context.lease, request, ids).await
    }

    pub fn replays(&self) -> &[String] {
        &self.replays
    }

    /// Takes from `wanted` the letters of one file. Committing may replace files, so each is found anew.
    pub async fn next_to_replay(&self, wanted: &mut BTreeSet<String>) -> Result<Option<Vec<StoredLetter>>> {
        let lease = &self.context.lease;
        let files = lease.manifest().letters.clone();
        for file in files {
            let mut found = letters::read(&lease.store, &file).await?;
            found.retain(|letter| wanted.remove(&letter.id) && letter.can_be_replayed());
            if !found.is_empty() {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// None if the letter must stay: a table that is not following would not get it.
    pub fn parse(
        &self,
        letter: &StoredLetter,
        normalizer: &Normalizer,
        roster: &Roster,
    ) -> Result<Option<Parsed>> {
        let records = letter.records()?.into_iter();
        let records: Vec<_> =
            records.map(|data| Record { data: data.into(), offset: Offset::Whole }).collect();
        let mut parsed =
            normalizer.parse(&letter.position, &records, Origin::Recovered, self.context.clock.now());
        // Its transaction's other records were counted long ago.
        parsed.marks.clear();
        let would_be_passed_over = !parsed.refused.is_empty()
            || parsed.changes.iter().any(|changes| !roster.get(changes.table).is_following())
            // Which table pieces are for is not known yet.
            || (!parsed.pieces.is_empty() && !roster.iter().all(|table| table.is_following()));
        if would_be_passed_over {
            tracing::warn!(
                id = letter.id,
                "a dead letter stays, because a table has stopped; replay it once that follows again"
            );
        }
        Ok((!would_be_passed_over).then_some(parsed))
    }

    /// All of the request's letters are in this batch or an earlier one.
    pub fn end_replay(&mut self, request: String, batch: &mut Batch) {
        batch.receipts.finished_requests.push(request.clone());
        self.replays.push(request);
    }
}

fn refused_changes(merge: &Merge) -> impl Iterator<Item = DeadLetter> {
    merge.refused.iter().map(|(change, cause)| {
        let record =
            Flat::new(&merge.table, &merge.changes[change.part as usize]).record(change.row as usize);
        DeadLetter::new(format!("{} at {}", merge.table.name, change.version.0), cause.clone(), vec![record])
    })
}

pub async fn drop_letters(lease: &Lease, request: String, ids: &BTreeSet<String>) -> Result<()> {
    let kept = letters::remove(lease, ids).await?;
    lease.change().drop_letters(request, kept);
    lease.write().await
}
