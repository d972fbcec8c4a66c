//! When a table is looked over, compacted, expired and swept. The slow parts run in the background;
//! what they produce is committed here, between the commits of changes.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    deletes::UNDATED,
    expiry::{self, Purged, Swept},
    losses,
    removal::Positions,
    rewriting::{Inputs, Rewritten},
    table::{Failure, Table},
};
use crate::{
    sink::{Pace, Upkept, Writer, trim_schedule::TrimSchedule},
    state::Moves,
};

/// An idle table is loaded this often, to notice what others have done to it.
const LOOK_EVERY: Duration = Duration::from_secs(30);
/// A few files are looked for this often, in turn.
const PATROL_EVERY: Duration = Duration::from_secs(60);
const FILES_A_PATROL: usize = 4;
/// Requests are paid for, so among many tables each waits longer: this much for every table that is open.
const LOOK_SPACING: Duration = Duration::from_millis(500);
const PATROL_SPACING: Duration = Duration::from_secs(8);
/// Upkeep expires and deletes nothing on an older sight of the table: someone may have tagged it, or forbidden that.
const FRESH: Duration = Duration::from_secs(5);
/// Deleted rows come due with time alone.
const PLAN_EVERY: Duration = Duration::from_secs(30);
/// Small jobs mostly wait for storage, and take one place each. Two large ones never fit, so commits keep a core.
pub const BACKGROUND_PLACES: usize = 16;
const LARGE_JOB_PLACES: usize = BACKGROUND_PLACES / 2 + 1;
const SMALL_JOB_BYTES: u64 = 1 << 20;
const SMALL_JOB_FILES: usize = 1000;
/// The reply to an expiry has all of its table's snapshots, and the next commit waits while it is read.
pub const SNAPSHOTS_AT_ONCE: usize = 20_000;
const REST_AFTER_FAILURE: Duration = Duration::from_secs(30);
const SWEEP_WITHIN: Duration = Duration::from_secs(3600);
/// Time for the compaction that an overdue row has set off.
const ERASURE_GRACE: Duration = Duration::from_secs(30);

pub struct Upkeep {
    compaction: Option<Compaction>,
    /// The pace for which the table, as it is now, was found to need no compaction, and when.
    settled: Option<(Pace, Instant)>,
    /// What the files of the last one that a commit made useless were named for, and when it was dropped.
    pub lost_compaction: Option<(i64, Instant)>,
    /// It finds rows by their places, so it never runs beside a compaction.
    trim: Option<AbortOnDropHandle<Result<Positions>>>,
    pub trim_schedule: TrimSchedule,
    sweep: Option<AbortOnDropHandle<Result<Swept>>>,
    /// What the last sweep has shown.
    pub purged: Option<Purged>,
    /// Snapshots expired since the last sweep, and when the first of them was.
    pub unswept: Option<(usize, Instant)>,
    /// An expiry has failed, so it must succeed by itself before it goes with changes again.
    pub expires_alone: bool,
    /// A step has failed, perhaps in a sweep, and perhaps leaving files to sweep.
    must_sweep: bool,
    /// Why a commit could not read one of the files. The next step reports it.
    pub failed_read: Option<anyhow::Error>,
    rests_until: Instant,
    patrolled_at: Instant,
    patrolled_files: usize,
}

struct Compaction {
    task: AbortOnDropHandle<Result<Vec<Rewritten>>>,
    began: i64,
    sequence: i64,
}

impl Default for Upkeep {
    fn default() -> Self {
        Self {
            compaction: None,
            settled: None,
            lost_compaction: None,
            trim: None,
            trim_schedule: TrimSchedule::default(),
            sweep: None,
            purged: None,
            unswept: None,
            expires_alone: false,
            must_sweep: false,
            failed_read: None,
            rests_until: Instant::now(),
            patrolled_at: Instant::now(),
            patrolled_files: 0,
        }
    }
}

impl Upkeep {
    pub fn abandon_compaction(&mut self) {
        self.compaction = None;
        if self.trim.take().is_some() {
            self.trim_schedule = TrimSchedule::default();
        }
        self.settled = None;
    }

    pub fn table_changed(&mut self) {
        self.settled = None;
    }
}

impl Table {
    pub fn is_busy(&self) -> bool {
        self.upkeep.compaction.is_some() || self.upkeep.trim.is_some() || self.upkeep.sweep.is_some()
    }

    /// `tables` is how many are open.
    pub async fn upkeep(&mut self, pace: Pace, tables: u32, writer: &Writer) -> Upkept {
        if let Some(moves) = self.take_moves(writer) {
            return Upkept::Moved(moves);
        }
        if Instant::now() < self.upkeep.rests_until && pace != Pace::Thorough {
            return Upkept::Resting;
        }
        let failure = match self.step(pace, tables, writer).await {
            Ok(Some(moves)) => return Upkept::Moved(moves),
            Ok(None) if self.is_busy() || self.is_expiry_due() => return Upkept::Busy,
            Ok(None) => return Upkept::Settled,
            Err(failure) => failure,
        };
        self.upkeep = Upkeep {
            rests_until: Instant::now() + REST_AFTER_FAILURE,
            must_sweep: true,
            expires_alone: self.upkeep.expires_alone,
            ..Upkeep::default()
        };
        self.load_at = Some(Instant::now());
        let named = |error: anyhow::Error| error.context(format!("upkeep of {} failed", self.name));
        match failure {
            // A lost file would explain it.
            Failure::Clean(error) => match self.lost_file(0, usize::MAX).await {
                Ok(Some(loss)) => Upkept::Stale(named(loss)),
                _ => Upkept::Failed(named(error)),
            },
            Failure::InDoubt(error) | Failure::Overtaken(error) | Failure::Stale(error) => {
                Upkept::Stale(named(error))
            }
        }
    }

    /// Ends early if rows have moved.
    async fn step(&mut self, pace: Pace, tables: u32, writer: &Writer) -> Result<Option<Moves>, Failure> {
        if let Some(sweep) = self.upkeep.sweep.take_if(|sweep| sweep.is_finished()) {
            self.upkeep.purged = sweep.await.map_err(anyhow::Error::from)??.purged;
        }
        let failed_read = self.upkeep.failed_read.take();
        let is_suspect = failed_read.is_some() || pace == Pace::Thorough || self.patrol(tables).await?;
        let context = self.context.clone();
        let expiry =
            self.is_expiry_due().then(|| context.expiring.try_enter(self.history().snapshots)).flatten();
        let unseen = self.seen_at.elapsed();
        if is_suspect
            || self.is_load_due(writer)
            || unseen >= LOOK_EVERY.max(LOOK_SPACING * tables)
            || (unseen >= FRESH && (expiry.is_some() || self.is_sweep_due()))
        {
            if let Some(moves) = self.refresh(writer).await? {
                return Ok(Some(moves));
            }
            if is_suspect && let Some(loss) = self.lost_file(0, usize::MAX).await? {
                return Err(Failure::Stale(loss));
            }
        }
        if let Some(error) = failed_read {
            return Err(Failure::Clean(error));
        }
        let finished = self.upkeep.compaction.take_if(|compaction| compaction.task.is_finished());
        if let Some(Compaction { task, began, sequence }) = finished {
            let outputs = task.await.map_err(anyhow::Error::from)??;
            if let Some(moves) = self.commit_compaction(outputs, began, sequence, writer).await? {
                return Ok(Some(moves));
            }
        }
        if let Some(trim) = self.upkeep.trim.take_if(|trim| trim.is_finished()) {
            let rest = self.commit_trim(trim.await.map_err(anyhow::Error::from)??, writer).await?;
            if !rest.is_empty() {
                self.upkeep.trim = Some(AbortOnDropHandle::new(tokio::spawn(async { Ok(rest) })));
            }
        }
        if expiry.is_some() && self.is_expiry_due() {
            self.expire(&self.superseded_for(context.config.keep_snapshots)).await?;
        }
        if self.is_sweep_due() {
            self.start_sweep(writer);
        }
        self.start_trim(writer);
        self.start_compaction(writer, pace);
        Ok(None)
    }

    /// Returns whether a file seems lost. Someone may only have compacted the table since we saw it.
    async fn patrol(&mut self, tables: u32) -> Result<bool> {
        let first = self.upkeep.patrolled_files;
        let period = PATROL_EVERY.max(PATROL_SPACING * tables);
        if self.upkeep.patrolled_at.elapsed() < if first == 0 { period / 2 } else { period } {
            return Ok(false);
        }
        self.upkeep.patrolled_at = Instant::now();
        self.upkeep.patrolled_files += FILES_A_PATROL;
        Ok(self.lost_file(first, FILES_A_PATROL).await?.is_some())
    }

    /// Looks for up to `count` of the table's files, from the `first` on and round again.
    async fn lost_file(&self, first: usize, count: usize) -> Result<Option<anyhow::Error>> {
        let list = self.loaded.metadata.current_snapshot().map(|snapshot| snapshot.manifest_list());
        let mut all: Vec<_> = self.inventory.locations().chain(list).collect();
        let first = first % all.len().max(1);
        all.rotate_left(first);
        let chosen = all.into_iter().take(count).map(str::to_owned).collect();
        Ok(losses::among(&self.files, chosen).await?.first().map(|lost| anyhow!("its file {lost} is gone")))
    }

    pub fn is_erasure_overdue(&self) -> bool {
        let deadline = self.context.clock.now() - self.context.config.purge_deleted_after - ERASURE_GRACE;
        let mut deletions = self.inventory.data.values().flat_map(|data| &data.deletes);
        deletions.any(|deletion| deletion.since != UNDATED && deletion.since < deadline.timestamp())
    }

    fn start_trim(&mut self, writer: &Writer) {
        if self.upkeep.compaction.is_some() || self.upkeep.trim.is_some() {
            return;
        }
        let context = self.context.clone();
        let Some(limit) = self.upkeep.trim_schedule.take_due(&self.schema, context.clock.now()) else {
            return;
        };
        let finding = self.find_superseded(limit, writer.seed);
        self.upkeep.trim = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let _turn = context.background.enter(LARGE_JOB_PLACES).await;
            finding.await
        })));
    }

    fn start_compaction(&mut self, writer: &Writer, pace: Pace) {
        let is_settled =
            self.upkeep.settled.is_some_and(|(at, since)| at == pace && since.elapsed() < PLAN_EVERY);
        if self.upkeep.compaction.is_some() || self.upkeep.trim.is_some() || is_settled {
            return;
        }
        let jobs = self.plan_compaction(pace == Pace::Hurried);
        if jobs.is_empty() {
            self.upkeep.settled = Some((pace, Instant::now()));
            return;
        }
        let context = self.context.clone();
        let to = self.destination(self.names(writer));
        let began = context.clock.now().timestamp();
        let sequence = to.names.sequence;
        let is_small = jobs.iter().map(Inputs::bytes).sum::<u64>() <= SMALL_JOB_BYTES;
        let task = tokio::spawn(async move {
            let _turn = context.background.enter(if is_small { 1 } else { LARGE_JOB_PLACES }).await;
            let mut outputs = Vec::new();
            for inputs in jobs {
                outputs.push(inputs.sort(&to, context.spill_folder.clone()).await?);
            }
            Ok(outputs)
        });
        self.upkeep.compaction = Some(Compaction { task: AbortOnDropHandle::new(task), began, sequence });
    }

    /// A sweep lists every file, so it waits until there is a like amount to remove. It never
    /// starts during a compaction, whose inputs and outputs could both look unreferenced.
    fn is_sweep_due(&self) -> bool {
        let kept = self.history().snapshots;
        let patience = SWEEP_WITHIN.min(self.context.config.purge_deleted_after / 20);
        let is_worthwhile = self
            .upkeep
            .unswept
            .is_some_and(|(count, since)| count * 2 >= kept || since.elapsed() >= patience);
        (is_worthwhile || self.upkeep.must_sweep) && kept > 0 && !self.is_busy()
    }

    fn start_sweep(&mut self, writer: &Writer) {
        let context = self.context.clone();
        let files = self.files.clone();
        let metadata = self.loaded.metadata.clone();
        let (history, current, names) = (self.history(), self.inventory.clone(), self.names(writer));
        let now = context.clock.now();
        let is_small = current.data.len() <= SMALL_JOB_FILES;
        self.upkeep.unswept = None;
        self.upkeep.must_sweep = false;
        self.upkeep.sweep = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let _turn = context.background.enter(if is_small { 1 } else { LARGE_JOB_PLACES }).await;
            expiry::sweep(&files, &metadata, &history, current, names, now).await
        })));
    }
}
