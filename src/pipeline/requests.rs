//! Serves what verbs have asked for.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{Pipeline, session::Session};
use crate::{
    model::{Origin, Place, Record, Start, Version},
    store::{Checkpoint, Lease, Manifest, Request, TableState, Wanted, letters},
};

/// Why `backfill --skip` or `--from` cannot be used on this table now.
pub fn refusal_to_pass_over(name: &str, state: &TableState) -> Option<String> {
    let has_begun = state
        .load
        .running
        .as_ref()
        .map_or(state.floor.is_some() && !state.load.loaded, |scan| scan.from.is_none());
    has_begun.then(|| format!("a full scan of {name} has begun and has already dropped older changes, so it must finish: run `dsql-mirror backfill {name}`"))
}

impl Pipeline {
    /// These need neither the source nor the sink, which may be why they were asked for.
    pub(super) async fn serve_before_opening(&self, lease: &Lease) -> Result<()> {
        for (name, request) in lease.requests().await? {
            match request {
                Request::Drop(ids) => drop_letters(lease, name, &ids).await?,
                Request::Reset(start) => {
                    tracing::warn!(?start, "resetting the checkpoint");
                    lease.update(|manifest| self.reset(manifest, start, name)).await?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn reset(&self, manifest: &mut Manifest, start: Start, request: String) {
        let checkpoint = std::mem::take(&mut manifest.checkpoint);
        manifest.checkpoint = Checkpoint {
            start: Some(start),
            positions: Default::default(),
            older_positions: None,
            read_to: None,
            ..checkpoint
        };
        manifest.completed_chunks.clear();
        for state in manifest.tables.values_mut() {
            if std::mem::take(&mut state.damaged) {
                state.digests.clear();
            }
            // Versions that were sent would filter out the replay.
            if self.sink.reader().is_none() {
                (state.ledger, state.horizon) = (Vec::new(), None);
            }
            // The positions were the only evidence of a gap, if there was one.
            if self.database.is_some() {
                state.load.want_full_scan(Version::at(self.clock.now()));
            }
        }
        manifest.finish_request(request);
    }
}

async fn drop_letters(lease: &Lease, request: String, ids: &BTreeSet<String>) -> Result<()> {
    let files = letters::remove(lease, ids).await?;
    lease
        .update(|manifest| {
            manifest.letters = files;
            manifest.finish_request(request);
        })
        .await?;
    lease.collect().await
}

impl Session<'_> {
    /// Returns whether the session must end for a reset.
    pub async fn serve_requests(&mut self) -> Result<bool> {
        for (name, request) in self.lease.requests().await? {
            match request {
                Request::Reset(_) => return Ok(true),
                Request::Drop(ids) => {
                    drop_letters(&self.lease, name, &ids).await?;
                    self.letter_ids.retain(|id| !ids.contains(id));
                }
                Request::Replay(_) if self.replays.contains(&name) => {}
                Request::Replay(ids) => self.replay(name, &ids).await?,
                Request::Scan { tables, from } => self.plan_load(name, tables, Some(from)).await?,
                Request::Skip { tables } => self.plan_load(name, tables, None).await?,
            }
        }
        Ok(false)
    }

    /// The letters go down the ordinary path, and leave at the checkpoint that follows them.
    async fn replay(&mut self, request: String, ids: &BTreeSet<String>) -> Result<()> {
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

    /// `scan` is None to skip the load, and otherwise holds the key to start from, if any.
    async fn plan_load(
        &mut self,
        request: String,
        tables: Vec<String>,
        scan: Option<Option<Vec<String>>>,
    ) -> Result<()> {
        self.interrupt_scans(|name| tables.contains(&name.to_owned()) && scan != Some(None)).await?;
        self.lease
            .update(|manifest| {
                for (name, state) in manifest.tables.iter_mut().filter(|(name, _)| tables.contains(name)) {
                    match (&scan, refusal_to_pass_over(name, state)) {
                        // A full scan that has begun is resumed.
                        (Some(None), _)
                            if state.load.running.as_ref().is_some_and(|scan| scan.from.is_none()) => {}
                        (Some(None), _) => state.load.want_full_scan(Version(-1)),
                        (_, Some(refusal)) => tracing::warn!("{refusal}"),
                        (Some(from), None) => {
                            state.load.wanted = Some(Wanted { after: Version(-1), from: from.clone() })
                        }
                        (None, None) => {
                            let load = &mut state.load;
                            (load.loaded, load.wanted, load.running, load.again_after) =
                                (true, None, None, None);
                        }
                    }
                }
                manifest.finish_request(request);
            })
            .await
    }
}
