//! When a table is looked over, compacted, expired and swept. The slow parts run in the background;
//! what they produce is committed here, between the commits of changes.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    compaction::{Rewritten, rewrite},
    deletes, expiry, losses,
    table::{Failure, Table},
};
use crate::{
    sink::{Pace, Upkept, Writer},
    state::Moves,
};

/// An idle table is loaded this often, to notice others' commits and renew credentials.
const LOOK_EVERY: Duration = Duration::from_secs(30);
/// A few files are looked for this often, in turn. Each look is a request that is paid for.
const PATROL_EVERY: Duration = Duration::from_secs(60);
const FILES_A_PATROL: usize = 4;
const REST_AFTER_FAILURE: Duration = Duration::from_secs(30);
const SWEEP_WITHIN: Duration = Duration::from_secs(3600);
/// Time for the compaction that an overdue row has set off.
const ERASURE_GRACE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("the catalog accepted a request to expire snapshots, and kept them")]
pub struct KeepsSnapshots;

pub struct Upkeep {
    compaction: Option<Compaction>,
    /// The pace for which the table, as it is now, was found to need no compaction.
    settled: Option<Pace>,
    sweep: Option<AbortOnDropHandle<Result<()>>>,
    /// Snapshots expired since the last sweep, and when the first of them was.
    unswept: Option<(usize, Instant)>,
    /// A step has failed, perhaps in a sweep, and perhaps leaving files to sweep.
    must_sweep: bool,
    rests_until: Instant,
    patrol_at: Instant,
    patrolled_files: usize,
}

struct Compaction {
    task: AbortOnDropHandle<Result<Vec<Rewritten>>>,
    began: i64,
}

impl Default for Upkeep {
    fn default() -> Self {
        Self {
            compaction: None,
            settled: None,
            sweep: None,
            unswept: None,
            must_sweep: false,
            rests_until: Instant::now(),
            patrol_at: Instant::now() + LOOK_EVERY,
            patrolled_files: 0,
        }
    }
}

impl Upkeep {
    pub fn abandon_compaction(&mut self) {
        self.compaction = None;
        self.settled = None;
    }

    pub fn table_changed(&mut self) {
        self.settled = None;
    }
}

impl Table {
    pub fn is_busy(&self) -> bool {
        self.upkeep.compaction.is_some() || self.upkeep.sweep.is_some()
    }

    pub async fn upkeep(&mut self, pace: Pace, writer: &Writer) -> Upkept {
        if Instant::now() < self.upkeep.rests_until && pace != Pace::Thorough {
            return Upkept::Resting;
        }
        let failure = match self.step(pace, writer).await {
            Ok(Some(moves)) => return Upkept::Moved(moves),
            Ok(None) if self.is_busy() => return Upkept::Busy,
            Ok(None) => return Upkept::Settled,
            Err(failure) => failure,
        };
        self.upkeep = Upkeep {
            rests_until: Instant::now() + REST_AFTER_FAILURE,
            must_sweep: true,
            ..Upkeep::default()
        };
        let named = |error: anyhow::Error| error.context(format!("upkeep of {} failed", self.name));
        match failure {
            // A lost file would explain it.
            Failure::Clean(error) => match self.look_for_files(0, usize::MAX).await {
                Err(Failure::Stale(loss)) => Upkept::Stale(named(loss)),
                _ => Upkept::Failed(named(error)),
            },
            Failure::InDoubt(error) | Failure::Stale(error) => Upkept::Stale(named(error)),
        }
    }

    /// Ends early if rows have moved.
    async fn step(&mut self, pace: Pace, writer: &Writer) -> Result<Option<Moves>, Failure> {
        let now = Instant::now();
        let is_thorough = pace == Pace::Thorough;
        let patrols = is_thorough || now >= self.upkeep.patrol_at;
        let has_compacted =
            self.upkeep.compaction.as_ref().is_some_and(|compaction| compaction.task.is_finished());
        let expires = self.is_expiry_due()?;
        if let Some(sweep) = self.upkeep.sweep.take_if(|sweep| sweep.is_finished()) {
            sweep.await.map_err(anyhow::Error::from)??;
        }
        let sweeps = self.is_sweep_due();

        // Each of them acts on the table as it is now: someone may have compacted it, or forbidden deleting.
        if patrols || has_compacted || expires || sweeps || now >= self.loaded_at + LOOK_EVERY {
            if let Some(moves) = self.refresh(writer).await? {
                return Ok(Some(moves));
            }
            // Deleted rows come due with time alone.
            self.upkeep.settled = None;
        }
        if patrols {
            self.upkeep.patrol_at = now + PATROL_EVERY;
            let first = self.upkeep.patrolled_files;
            self.upkeep.patrolled_files += FILES_A_PATROL;
            self.look_for_files(first, if is_thorough { usize::MAX } else { FILES_A_PATROL }).await?;
        }
        if let Some(Compaction { task, began }) = self.upkeep.compaction.take_if(|_| has_compacted) {
            let outputs = task.await.map_err(anyhow::Error::from)??;
            return self.commit_compaction(outputs, began, writer).await.map(Some);
        }
        if expires && self.cleans_up() {
            self.expire(writer).await?;
        }
        if (sweeps || expires) && self.is_sweep_due() {
            self.start_sweep(writer);
        }
        self.start_compaction(writer, pace);
        Ok(None)
    }

    /// Looks for up to `count` of the table's files, from the `first` on and round again.
    async fn look_for_files(&self, first: usize, count: usize) -> Result<(), Failure> {
        let list = self.loaded.metadata.current_snapshot().map(|snapshot| snapshot.manifest_list());
        let mut all: Vec<_> = self.inventory.locations().chain(list).collect();
        let first = first % all.len().max(1);
        all.rotate_left(first);
        let chosen = all.into_iter().take(count).map(str::to_owned).collect();
        match losses::among(&self.files, chosen).await?.first() {
            Some(lost) => Err(Failure::Stale(anyhow!("its file {lost} is gone"))),
            None => Ok(()),
        }
    }

    pub fn is_erasure_overdue(&self) -> bool {
        let deadline = self.context.clock.now() - self.context.config.purge_deleted_after - ERASURE_GRACE;
        let mut deletions = self.inventory.data.values().flat_map(|data| &data.deletes);
        // Another engine's delete files have no date.
        deletions.any(|(entry, _)| (1..deadline.timestamp()).contains(&deletes::since(&entry.file)))
    }

    fn start_compaction(&mut self, writer: &Writer, pace: Pace) {
        if self.upkeep.compaction.is_some() || self.upkeep.settled == Some(pace) {
            return;
        }
        let jobs = self.plan_compaction(pace == Pace::Hurried);
        if jobs.is_empty() {
            self.upkeep.settled = Some(pace);
            return;
        }
        let context = self.context.clone();
        let to = self.destination(self.names(writer));
        let began = context.clock.now().timestamp();
        let task = tokio::spawn(async move {
            let _turn = context.background.acquire().await?;
            let mut outputs = Vec::new();
            for inputs in jobs {
                outputs.push(rewrite(&to, inputs).await?);
            }
            Ok(outputs)
        });
        self.upkeep.compaction = Some(Compaction { task: AbortOnDropHandle::new(task), began });
    }

    /// Waiting until one snapshot is well overdue expires many in one commit.
    fn is_expiry_due(&self) -> Result<bool> {
        let well_past = self.context.config.keep_snapshots.mul_f64(1.1) + Duration::from_secs(1);
        let before = (self.context.clock.now() - well_past).timestamp_millis();
        Ok(self.cleans_up() && !expiry::superseded(&self.loaded.metadata, before)?.is_empty())
    }

    async fn expire(&mut self, writer: &Writer) -> Result<()> {
        let before = (self.context.clock.now() - self.context.config.keep_snapshots).timestamp_millis();
        let expired = expiry::superseded(&self.loaded.metadata, before)?;
        writer.lease.confirm().await?;
        let loaded = self.context.catalog.expire(&self.name, &self.loaded, &expired).await?;
        ensure!(
            loaded.metadata.current_snapshot_id() == self.loaded.metadata.current_snapshot_id(),
            "the table moved"
        );
        self.loaded = loaded;
        let is_kept = expired.iter().any(|id| self.loaded.metadata.snapshot_by_id(*id).is_some());
        ensure!(!is_kept, KeepsSnapshots);
        let (count, _) = self.upkeep.unswept.get_or_insert((0, Instant::now()));
        *count += expired.len();
        Ok(())
    }

    /// A sweep reads every snapshot, so it waits until there is a like amount to remove. It never
    /// starts during a compaction, whose inputs and outputs could both look unreferenced.
    fn is_sweep_due(&self) -> bool {
        let kept = self.loaded.metadata.snapshots().len();
        let patience = SWEEP_WITHIN.min(self.context.config.purge_deleted_after / 20);
        let is_worthwhile = self
            .upkeep
            .unswept
            .is_some_and(|(count, since)| count * 2 >= kept || since.elapsed() >= patience);
        (is_worthwhile || self.upkeep.must_sweep) && self.cleans_up() && !self.is_busy()
    }

    fn start_sweep(&mut self, writer: &Writer) {
        let context = self.context.clone();
        let files = self.files.clone();
        let metadata = self.loaded.metadata.clone();
        let names = self.names(writer);
        self.upkeep.unswept = None;
        self.upkeep.must_sweep = false;
        self.upkeep.sweep = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let _turn = context.background.acquire().await?;
            expiry::sweep(&files, &metadata, &names).await
        })));
    }
}
