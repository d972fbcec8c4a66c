//! The commit protocol: seal, remember, commit, checkpoint. A kill between any two writes here
//! leaves a state from which reading again gives the same tables.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use tokio::time::Instant;

use super::{Pipeline, batch::Batch, session::Session};
use crate::{
    model::{Changes, Counts, Op, Origin, Stop, TableName, Version},
    observe::Trouble,
    platform::{back_off, backoff, cpu},
    state::{Merge, Thresholds},
    store::{
        Manifest,
        ledger::{self, LedgerFile},
        letters, positions,
    },
};

/// By table.
pub type Merges = BTreeMap<usize, Merge>;

impl Session<'_> {
    pub async fn commit(&mut self) -> Result<()> {
        self.commit_batch(false).await
    }

    /// Also releases the transactions that are being held.
    pub async fn commit_everything(&mut self) -> Result<()> {
        self.commit_batch(true).await
    }

    async fn commit_batch(&mut self, is_last: bool) -> Result<()> {
        let (began, board) = (Instant::now(), self.pipeline.board.clone());
        self.seal_at = began + self.pipeline.config.commit.interval;
        let (mut batch, cut) = self.seal(is_last).await?;
        let mut changes = BTreeMap::<usize, Arc<Vec<Changes>>>::new();
        // A second attempt finds its own changes applied, so the first one's counts stand.
        let mut first_counts = None;
        let mut delays = backoff();
        let merges = loop {
            let has_reopened = self.open_tables(usize::MAX).await?;
            if !self.hold.as_ref().is_some_and(|hold| hold.is_recovering()) {
                batch.changes.append(&mut self.pending_deletes);
            }
            for part in batch.changes.drain(..) {
                Arc::make_mut(changes.entry(part.table).or_default()).push(part);
            }
            let merges = self.merge(&changes)?;
            if first_counts.is_none() || has_reopened {
                self.remember(&mut batch, &merges, cut).await?;
            }
            first_counts.get_or_insert_with(|| self.count(&merges));
            let indexes = self.indexes.iter_mut().enumerate();
            let work = indexes.filter_map(|(table, index)| {
                Some((merges.get(&table).filter(|m| !m.winners.is_empty())?, index))
            });
            match self.pipeline.sink.commit(work.collect(), &self.writer, cut).await {
                Ok(()) => break merges,
                Err(error) if Stop::of(&error).is_some() => return Err(error),
                Err(error) => self.sink_failed(&error),
            }
            back_off(&mut delays).await;
        };
        board.set_trouble("sink", None);
        batch.counts += first_counts.unwrap_or_default();
        if self.checkpoint(batch, &merges, cut).await? {
            board.metrics.commit_seconds.observe(began.elapsed().as_secs_f64());
        }
        self.report_freshness(&merges);
        drop((merges, changes));
        self.keep_house().await?;
        self.keep_sink_up(!self.progress.is_caught_up()).await?;
        self.report();
        Ok(())
    }

    pub fn sink_failed(&self, error: &anyhow::Error) {
        let (board, remedy) = (
            &self.pipeline.board,
            "The mirror keeps trying and loses nothing. `dsql-mirror check` tries the sink.",
        );
        board.metrics.commit_failures.inc();
        board.set_trouble("sink", Some(Trouble::error(format!("{error:#}"), remedy)));
        self.report();
    }

    /// Step 1. Returns the batch, and the cut if only whole transactions are in it.
    async fn seal(&mut self, is_last: bool) -> Result<(Batch, Option<Version>)> {
        let (mut batch, expired) = (std::mem::take(&mut self.open), self.expired_before());
        let Pipeline { clock, config, board, .. } = &self.pipeline;
        batch.receipts.read_to = self.progress.read_to();
        self.parking.park(&mut batch, &self.lease.manifest(), clock.now());
        self.parking
            .spend(
                &mut batch,
                &self.lease,
                &self.normalizer,
                expired,
                config.limits.batch_bytes(),
                &board.metrics,
            )
            .await?;
        self.schema_watch.note(&mut batch.unknown);
        let Some(hold) = &mut self.hold else { return Ok((batch, None)) };
        let cut = hold.exchange(&mut batch, &self.progress, clock.now(), is_last);
        if let Some(cut) = cut.filter(|cut| cut.is_forced) {
            board.metrics.forced_releases.inc();
            tracing::error!(cut = %cut.version, "released changes whose transactions may not be whole; the rest follow when they arrive");
        }
        Ok((batch, cut.map(|cut| cut.version).or(self.lease.manifest().checkpoint.cut)))
    }

    fn merge(&self, changes: &BTreeMap<usize, Arc<Vec<Changes>>>) -> Result<Merges> {
        let plan = |(&table, changes): (&usize, &Arc<Vec<Changes>>)| {
            let index = &self.indexes[table];
            let thresholds = self
                .lease
                .manifest()
                .tables
                .get(&index.table.name.to_string())
                .map(|t| Thresholds { floor: t.floor, horizon: t.horizon });
            let refusal =
                |changes: &Changes, row: usize| self.pipeline.sink.refusal(&index.table, changes, row);
            Ok((table, Merge::plan(index, changes.clone(), thresholds.unwrap_or_default(), refusal)?))
        };
        cpu::in_place(|| changes.iter().map(plan).collect())
    }

    fn count(&self, merges: &Merges) -> Counts {
        let (mut counts, published) = (Counts::default(), self.lease.manifest().checkpoint.cut);
        merges.values().for_each(|merge| counts += merge.counts);
        if self.hold.is_some() {
            let winners = merges.values().flat_map(|merge| &merge.winners);
            let late = winners
                .filter(|winner| winner.origin != Origin::Scan && Some(winner.version) <= published)
                .count();
            self.pipeline.board.metrics.late_changes.inc_by(late as u64);
            if late > 0 {
                tracing::warn!(
                    changes = late,
                    "applied changes that came later than commit.allowed_lateness"
                );
            }
        }
        counts
    }

    /// Step 2: stores what the sink cannot. This only adds.
    async fn remember(&mut self, batch: &mut Batch, merges: &Merges, cut: Option<Version>) -> Result<()> {
        let has_letters = self.store_letters(batch, merges).await?;
        let has_pieces = self.parking.store(&self.lease, &batch.receipts).await?;
        let is_readable = self.pipeline.sink.reader().is_some();
        if is_readable {
            let files = self.store_ledgers(merges, |op| op == Op::Delete).await?;
            // Together, so that no manifest has tombstones without the cut that they belong to.
            let manifest = &mut *self.lease.manifest();
            name_ledgers(manifest, files);
            manifest.checkpoint.sealed_cut = cut.max(manifest.checkpoint.sealed_cut);
            manifest.checkpoint.newest = self.progress.newest;
        }
        let changed: Vec<_> =
            merges.iter().filter(|(_, merge)| is_readable && !merge.winners.is_empty()).collect();
        if changed.is_empty() && !has_letters && !has_pieces {
            return Ok(());
        }
        self.lease
            .update(|manifest| {
                for (&table, merge) in changed {
                    manifest.table(&merge.table.name).digests =
                        vec![self.indexes[table].digest, merge.digest];
                }
            })
            .await
    }

    /// Stores the versions of the winners that `wanted` picks, for the caller to name in the manifest.
    async fn store_ledgers<'m>(
        &self,
        merges: &'m Merges,
        wanted: impl Fn(Op) -> bool,
    ) -> Result<Vec<(&'m TableName, LedgerFile)>> {
        let (mut writes, now) = (Vec::new(), self.pipeline.clock.now());
        for merge in merges.values() {
            let entries: Vec<_> =
                merge.winners.iter().filter(|winner| wanted(winner.op)).map(|w| (w.key, w.version)).collect();
            if !entries.is_empty() {
                writes.push(async move {
                    anyhow::Ok((&merge.table.name, ledger::write(&self.lease, &entries, now).await?))
                });
            }
        }
        futures::future::try_join_all(writes).await
    }

    /// Step 4. Returns whether the batch held anything; if not, the lease's next renewal stores it.
    async fn checkpoint(&mut self, batch: Batch, merges: &Merges, cut: Option<Version>) -> Result<bool> {
        let Batch { receipts, advances, counts, records, .. } = batch;
        let is_pressing = records > 0 || !merges.is_empty() || !advances.is_empty() || receipts.is_pressing();
        if self.pipeline.sink.reader().is_none() {
            let files = self.store_ledgers(merges, |_| true).await?;
            name_ledgers(&mut self.lease.manifest(), files);
        }
        let replayed = &receipts.replayed_letters;
        let kept_letters =
            if replayed.is_empty() { None } else { Some(letters::remove(&self.lease, replayed).await?) };
        self.letter_ids.retain(|id| !replayed.contains(id));
        self.replays.retain(|request| !receipts.finished_requests.contains(request));
        let now = self.pipeline.clock.now();
        {
            let manifest = &mut *self.lease.manifest();
            self.parking.settle(manifest, &receipts, now);
            manifest.letters = kept_letters.unwrap_or(std::mem::take(&mut manifest.letters));
            receipts.finished_requests.into_iter().for_each(|name| manifest.finish_request(name));
            for &table in merges.keys() {
                manifest.table(&self.indexes[table].table.name).digests = vec![self.indexes[table].digest];
            }
            for (table, advance) in advances {
                self.note_advance(manifest, table, advance);
            }
            let checkpoint = &mut manifest.checkpoint;
            checkpoint.positions.extend(receipts.positions);
            checkpoint.read_to = receipts.read_to.or(checkpoint.read_to);
            (checkpoint.newest, checkpoint.cut) = (self.progress.newest, cut);
            checkpoint.counts += counts;
            if is_pressing {
                (checkpoint.commits, checkpoint.committed_at) = (checkpoint.commits + 1, Some(now));
            }
        }
        positions::shelve(&self.lease).await?;
        if is_pressing {
            self.report();
            super::report::store_status(&mut self.lease.manifest(), &self.pipeline.board);
            self.lease.write().await?;
            tracing::debug!(records, applied = counts.applied, superseded = counts.superseded, "committed");
        }
        self.pipeline.board.metrics.count(counts);
        self.pipeline.board.post(|status| {
            status.heartbeat_at = receipts.heartbeat.map(Version::time).or(status.heartbeat_at)
        });
        Ok(is_pressing)
    }
}

fn name_ledgers(manifest: &mut Manifest, files: Vec<(&TableName, LedgerFile)>) {
    files.into_iter().for_each(|(table, file)| manifest.table(table).ledger.push(file));
}
