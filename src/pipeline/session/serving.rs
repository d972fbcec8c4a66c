//! Serves what commands have asked of the holder, between its commits.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use tokio::time::Instant;

use super::{End, Session};
use crate::{
    model::{Key, Origin},
    pipeline::{erasure, report, requests, table::Table},
    sink::Pace,
    store::{LoadPlan, Request},
};

/// Each look is a listing that is paid for.
const REMOTE_REQUESTS_EVERY: Duration = Duration::from_secs(5);

impl Session<'_> {
    pub(super) async fn serve_requests(&mut self) -> Result<Option<End>> {
        let context = self.context.clone();
        if Instant::now() < self.requests_at {
            return Ok(None);
        }
        if context.lease.store.is_remote() {
            self.requests_at = Instant::now() + REMOTE_REQUESTS_EVERY;
        }
        for (name, request) in requests::open(&context).await? {
            // A commit for an earlier request serves pauses and resumes while it waits out an outage.
            if context.lease.manifest().finished_requests.contains(&name) {
                continue;
            }
            match request {
                Request::Reset(_) | Request::Adopt { .. } | Request::Repair => return Ok(Some(End::Restart)),
                Request::Drop(ids) => {
                    // Or a kill would have their records read again.
                    self.commit_all().await?;
                    self.letters.drop(name, &ids).await?
                }
                Request::Replay(_) if self.letters.replays().contains(&name) => {}
                Request::Replay(ids) => self.replay(name, ids).await?,
                Request::Scan { tables, from } => {
                    self.plan_load(name, tables, from.map_or(LoadPlan::Full, LoadPlan::From)).await?
                }
                Request::Skip { tables } => self.plan_load(name, tables, LoadPlan::Skip).await?,
                Request::Erase { table, keys } => {
                    if self.erase(name, &table, &keys).await? {
                        return Ok(Some(End::Abandoned));
                    }
                }
                Request::Pause { tables } => requests::pause(&context, self.roster, name, tables).await?,
                Request::Resume { tables } => {
                    // What paused it may have been mended in the database. The next session serves the request.
                    if let Some(new) = self.schema_watch.changed_tables().await? {
                        return Ok(Some(End::NewSchema(Box::new(new))));
                    }
                    requests::resume(&context, self.roster, name, &tables).await?;
                }
            }
        }
        Ok(None)
    }

    /// The letters go down the ordinary path, and leave at the checkpoint that follows them.
    async fn replay(&mut self, request: String, mut ids: BTreeSet<String>) -> Result<()> {
        self.commit().await?;
        while let Some(found) = self.letters.next_to_replay(&mut ids).await? {
            for letter in found {
                let Some(parsed) = self.letters.parse(&letter, self.main.normalizer(), self.roster)? else {
                    continue;
                };
                if self.main.lacks_room_for(&parsed) {
                    self.commit().await?;
                }
                let batch = self.main.open_batch();
                batch.add(parsed, Origin::Recovered);
                batch.receipts.replayed_letters.insert(letter.id);
            }
        }
        self.letters.end_replay(request, self.main.open_batch());
        self.commit().await
    }

    /// Returns whether it has begun.
    async fn erase(&mut self, request: String, table: &str, keys: &[Key]) -> Result<bool> {
        let context = self.context.clone();
        // The delete may have reached the stream only just before the request. A command's own worker started after it.
        let seen_at = *self.erasures_seen.entry(request.clone()).or_insert(context.clock.now());
        let read_from = Some(seen_at).filter(|_| context.until.is_service());
        let can_begin = |session: &Self| {
            let table = session.roster.find(table);
            let has_read_all = session.has_read_all() && session.main.progress().caught_up_at() >= read_from;
            (erasure::can_begin(&context, table, &request) && has_read_all).then(|| table.map(Table::id))?
        };
        if can_begin(self).is_none() {
            return Ok(false);
        }
        self.commit_all().await?;
        let Some(id) = can_begin(self) else { return Ok(false) };
        let has_begun =
            erasure::begin(&context, self.roster.get_mut(id), self.main.normalizer(), request, keys).await?;
        if has_begun {
            self.housekeeping.collect_now(&context.lease, self.roster).await?;
        }
        Ok(has_begun)
    }

    async fn plan_load(&mut self, request: String, tables: Vec<String>, plan: LoadPlan) -> Result<()> {
        if let Some(scans) = self.scans.as_mut().filter(|_| plan != LoadPlan::Full) {
            scans.stop_if_among(&tables);
        }
        self.commit().await?;
        if plan == LoadPlan::Full {
            // It may be a repair, of something that another writer has only just done.
            self.roster
                .keep_up(|table| tables.contains(&table.name().to_string()).then_some(Pace::Thorough), None)
                .await?;
        }
        self.context.lease.change().plan_loads(request, &tables, &plan);
        report::store(&self.context, self.roster).await
    }
}
