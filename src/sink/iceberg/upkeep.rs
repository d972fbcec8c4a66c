//! When a table is compacted, expired and swept. The slow parts run in the background; what
//! they produce is committed here, between the commits of changes.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    compaction::{Rewritten, rewrite},
    expiry,
    table::Table,
};
use crate::{sink::Writer, state::TableIndex};

/// An idle table is loaded this often, to notice others' commits and renew credentials.
const LOOK_EVERY: Duration = Duration::from_secs(30);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(30);
const SWEEP_WITHIN: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Upkeep {
    compaction: Option<Compaction>,
    /// The pace for which the table, as it is now, was found to need no compaction.
    settled: Option<bool>,
    sweep: Option<AbortOnDropHandle<Result<()>>>,
    /// Snapshots expired since the last sweep, and when the first of them was.
    unswept: Option<(usize, Instant)>,
    rests_until: Option<Instant>,
}

struct Compaction {
    task: AbortOnDropHandle<Result<Vec<Rewritten>>>,
    began: i64,
}

impl Upkeep {
    pub fn abandon_compaction(&mut self) {
        (self.compaction, self.settled) = (None, None);
    }

    pub fn table_changed(&mut self) {
        self.settled = None;
    }

    fn is_resting(&self) -> bool {
        self.rests_until.is_some_and(|until| Instant::now() < until)
    }
}

impl Table {
    pub fn is_busy(&self) -> bool {
        self.upkeep.compaction.is_some() || self.upkeep.sweep.is_some()
    }

    pub async fn upkeep(&mut self, index: &mut TableIndex, writer: &Writer) -> Result<()> {
        if !index.is_current || self.upkeep.is_resting() {
            return Ok(());
        }
        let outcome = self.step(index, writer).await;
        if outcome.is_err() {
            self.upkeep = Upkeep {
                rests_until: Some(Instant::now() + REST_AFTER_FAILURE),
                // What failed may have been a sweep, or have left files to sweep.
                unswept: self.upkeep.unswept.or(Some((0, Instant::now()))),
                ..Upkeep::default()
            };
        }
        outcome
    }

    async fn step(&mut self, index: &mut TableIndex, writer: &Writer) -> Result<()> {
        if self.loaded_at.elapsed() >= LOOK_EVERY {
            self.refresh(index, writer).await?;
            // Deleted rows come due with time alone.
            self.upkeep.settled = None;
        }
        if let Some(done) = self.upkeep.compaction.take_if(|compaction| compaction.task.is_finished())
            && !self.refresh(index, writer).await?
        {
            self.commit_compaction(done.task.await??, done.began, index, writer).await?;
        }
        if let Some(sweep) = self.upkeep.sweep.take_if(|sweep| sweep.is_finished()) {
            sweep.await??;
        }
        if self.context.cleans_up {
            self.expire(index, writer).await?;
            self.start_sweep(writer);
        }
        Ok(())
    }

    pub fn start_compaction(&mut self, writer: &Writer, is_behind: bool) {
        if self.upkeep.compaction.is_some()
            || self.upkeep.settled == Some(is_behind)
            || self.upkeep.is_resting()
        {
            return;
        }
        let jobs = self.plan_compaction(is_behind);
        if jobs.is_empty() {
            self.upkeep.settled = Some(is_behind);
            return;
        }
        let (context, to) = (self.context.clone(), self.destination(self.names(writer)));
        let began = context.clock.now().timestamp();
        let task = tokio::spawn(async move {
            let (_turn, mut outputs) = (context.background.acquire().await?, Vec::new());
            for inputs in jobs {
                outputs.push(rewrite(&to, inputs).await?);
            }
            Ok(outputs)
        });
        self.upkeep.compaction = Some(Compaction { task: AbortOnDropHandle::new(task), began });
    }

    async fn expire(&mut self, index: &mut TableIndex, writer: &Writer) -> Result<()> {
        let (keep, now) = (self.context.config.keep_snapshots, self.context.clock.now());
        // Waiting until one is well overdue expires many in one commit.
        let overdue = (now - keep.mul_f64(1.1) - Duration::from_secs(1)).timestamp_millis();
        if expiry::superseded(&self.loaded.metadata, overdue)?.is_empty() {
            return Ok(());
        }
        self.refresh(index, writer).await?;
        let expired = expiry::superseded(&self.loaded.metadata, (now - keep).timestamp_millis())?;
        let next = self.builder().remove_snapshots(&expired).build()?;
        writer.lease.confirm().await?;
        let loaded = self.context.catalog.swap(&self.name, &self.loaded, next).await?;
        anyhow::ensure!(
            loaded.metadata.current_snapshot_id() == self.loaded.metadata.current_snapshot_id(),
            "the table moved"
        );
        self.loaded = loaded;
        let is_kept = expired.iter().any(|id| self.loaded.metadata.snapshot_by_id(*id).is_some());
        anyhow::ensure!(!is_kept, "the catalog does not expire snapshots");
        self.upkeep.unswept.get_or_insert((0, Instant::now())).0 += expired.len();
        Ok(())
    }

    /// A sweep reads every snapshot, so it waits until there is a like amount to remove. It never
    /// starts during a compaction, whose inputs and outputs could both look unreferenced.
    fn start_sweep(&mut self, writer: &Writer) {
        let (kept, patience) = (
            self.loaded.metadata.snapshots().len(),
            SWEEP_WITHIN.min(self.context.config.purge_deleted_after / 20),
        );
        let is_due =
            |(count, since): &mut (usize, Instant)| *count * 2 >= kept || since.elapsed() >= patience;
        if self.is_busy() || self.upkeep.unswept.take_if(is_due).is_none() {
            return;
        }
        let (context, files, metadata, names) =
            (self.context.clone(), self.files.clone(), self.loaded.metadata.clone(), self.names(writer));
        self.upkeep.sweep = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let _turn = context.background.acquire().await?;
            expiry::sweep(&files, &metadata, &names).await
        })));
    }
}
