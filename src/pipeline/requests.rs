//! Serves what verbs have asked for.

use anyhow::Result;

use super::{Pipeline, dead_letters::drop_letters, session::Session};
use crate::{
    model::{Start, Version},
    store::{Checkpoint, Lease, Manifest, Request, TableState, Wanted},
};

/// What `backfill` wants done with a table.
#[derive(PartialEq)]
enum Plan {
    Full,
    From(Vec<String>),
    Skip,
}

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
                Request::Scan { tables, from: None } => self.plan_load(name, tables, Plan::Full).await?,
                Request::Scan { tables, from: Some(key) } => {
                    self.plan_load(name, tables, Plan::From(key)).await?
                }
                Request::Skip { tables } => self.plan_load(name, tables, Plan::Skip).await?,
            }
        }
        Ok(false)
    }

    async fn plan_load(&mut self, request: String, tables: Vec<String>, plan: Plan) -> Result<()> {
        self.interrupt_scans(|name| tables.contains(&name.to_owned()) && plan != Plan::Full).await?;
        self.lease
            .update(|manifest| {
                for (name, state) in manifest.tables.iter_mut().filter(|(name, _)| tables.contains(name)) {
                    match (&plan, refusal_to_pass_over(name, state)) {
                        // A full scan that has begun is resumed.
                        (Plan::Full, _)
                            if state.load.running.as_ref().is_some_and(|scan| scan.from.is_none()) => {}
                        (Plan::Full, _) => state.load.want_full_scan(Version::BEFORE_ALL),
                        (_, Some(refusal)) => tracing::warn!("{refusal}"),
                        (Plan::From(key), None) => {
                            state.load.wanted =
                                Some(Wanted { after: Version::BEFORE_ALL, from: Some(key.clone()) })
                        }
                        (Plan::Skip, None) => {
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
