//! One mirrored table: its schema, its state, and its index while it is open.

mod opening;
mod roster;
mod state;

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail};
use opening::{Opened, Opening};
pub use roster::Roster;
pub use state::{Event, State};
use tokio::time::{Instant, timeout};

use super::context::Context;
use crate::{
    model::{Changes, Fault, Key, Next, Stop, TableId, TableName, TableSchema, Version},
    platform::cpu,
    sink::{Pace, STEP_LIMIT, Upkept},
    state::{Merge, Moves, Slots, TableIndex, Thresholds},
    store::PlaceId,
};

const REST_FROM_UPKEEP: Duration = Duration::from_secs(30);

pub struct Table {
    context: Arc<Context>,
    id: TableId,
    name: TableName,
    /// Or why it cannot be mirrored as it is.
    schema: Result<Arc<TableSchema>, String>,
    state: State,
    access: Access,
    /// From the source's commit of its newest change to the sink's.
    freshness: Option<Duration>,
    /// It outlasts a reopening, which upkeep itself may have caused.
    upkeep_failure: Option<UpkeepFailure>,
}

pub struct UpkeepFailure {
    pub fault: Fault,
    /// The step before had failed too.
    pub is_repeated: bool,
    at: Instant,
}

enum Access {
    Closed,
    Opening(Opening),
    Open(Box<Open>),
}

struct Open {
    index: TableIndex,
    /// Stored tombstones that the sink has yet to apply.
    pending_deletes: Option<Changes>,
    has_overdue_erasure: bool,
}

impl Table {
    fn new(context: Arc<Context>, name: TableName, schema: Result<Arc<TableSchema>, String>) -> Self {
        let is_paused = context.lease.manifest().paused.contains(&name.to_string());
        let mut table = Self {
            context,
            id: name.id(),
            name,
            schema,
            state: State::Sound,
            access: Access::Closed,
            freshness: None,
            upkeep_failure: None,
        };
        table.note(if is_paused { Event::Pause } else { Event::Resume });
        table
    }

    pub fn id(&self) -> TableId {
        self.id
    }

    pub fn name(&self) -> &TableName {
        &self.name
    }

    pub fn schema(&self) -> Option<&Arc<TableSchema>> {
        self.schema.as_ref().ok()
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn freshness(&self) -> Option<Duration> {
        self.freshness
    }

    /// Set while it is behind the main checkpoint.
    pub fn place(&self) -> Option<PlaceId> {
        let manifest = self.context.lease.manifest();
        if manifest.places.is_empty() { None } else { manifest.place_of(&self.name).map(|place| place.id) }
    }

    fn open(&self) -> Option<&Open> {
        if let Access::Open(open) = &self.access { Some(open) } else { None }
    }

    fn open_mut(&mut self) -> Result<&mut Open> {
        let Access::Open(open) = &mut self.access else { bail!("{} is not open", self.name) };
        Ok(open)
    }

    pub fn index(&self) -> Option<&TableIndex> {
        self.open().map(|open| &open.index)
    }

    /// For how long its opening has shown no sign of life. None if it is not being opened.
    pub fn opening_silence(&self) -> Option<Duration> {
        if let Access::Opening(opening) = &self.access { Some(opening.silence()) } else { None }
    }

    pub fn is_writable(&self) -> bool {
        self.open().is_some() && self.state.may_try(Instant::now())
    }

    /// Whether it holds all that the main checkpoint has passed, and is in no trouble.
    pub fn is_following(&self) -> bool {
        self.state == State::Sound && self.open().is_some() && self.place().is_none()
    }

    /// Whether it was opened with rows that its next commit must remove.
    pub fn has_rows_to_remove(&self) -> bool {
        self.open().is_some_and(|open| open.pending_deletes.is_some() || !open.index.doubles.is_empty())
    }

    pub fn upkeep_failure(&self) -> Option<&UpkeepFailure> {
        self.upkeep_failure.as_ref()
    }

    pub fn has_overdue_erasure(&self) -> bool {
        self.open().is_some_and(|open| open.has_overdue_erasure)
    }

    pub fn note(&mut self, event: Event) {
        let now = Instant::now();
        self.state = std::mem::replace(&mut self.state, State::Sound).after(event, now);
        if let (Err(refusal), State::Sound) = (&self.schema, &self.state) {
            self.state = State::Paused(Some(Fault::pausing(Stop::Usage(refusal.clone()))));
        }
        if self.state.is_paused() {
            self.upkeep_failure = None;
            self.close();
        }
    }

    /// Fails only if the fault is the worker's.
    pub fn fail(&mut self, fault: Fault) -> Result<()> {
        if fault.next == Next::Exit {
            bail!(fault.cause);
        }
        self.context.board.metrics.commit_failures.inc();
        self.note(Event::Failed { fault, is_behind: self.place().is_some() });
        Ok(())
    }

    /// Drops its index. Unless it is paused, it is opened again.
    pub fn close(&mut self) {
        self.access = Access::Closed;
        self.context.sink.close(self.id);
    }

    fn finish_opening(&mut self, Opened { index, pending_deletes, .. }: Opened) {
        tracing::info!(table = %self.name, target = %index.table.target, rows = index.rows, "opened");
        let pending_deletes =
            (!pending_deletes.is_empty()).then(|| Changes::from_tombstones(&index.table, &pending_deletes));
        let open = Open { index, pending_deletes, has_overdue_erasure: false };
        self.access = Access::Open(Box::new(open));
    }

    /// Judges `changes` against what the sink has acknowledged. `refusal` names the keys that it has refused.
    pub fn merge(
        &self,
        mut changes: Arc<Vec<Changes>>,
        takes_pending_deletes: bool,
        ceiling: Version,
        refusal: impl Fn(&Key) -> Option<String>,
    ) -> Result<Merge> {
        let Open { index, pending_deletes, .. } = self.open().context("only an open table is merged")?;
        if let Some(deletes) = pending_deletes.as_ref().filter(|_| takes_pending_deletes) {
            Arc::make_mut(&mut changes).push(deletes.clone());
        }
        let thresholds = {
            let manifest = self.context.lease.manifest();
            let stored = manifest.table(&self.name);
            Thresholds { floor: stored.drops_until(), horizon: stored.horizon, ceiling }
        };
        let refusal = |changes: &Changes, row: usize| {
            refusal(&changes.keys[row]).or_else(|| self.context.sink.refusal(&index.table, changes, row))
        };
        Ok(Merge::plan(index, changes, thresholds, refusal)?)
    }

    /// Records a merge that the sink has acknowledged.
    pub fn apply(&mut self, merge: &Merge, slots: Slots, took_pending_deletes: bool) -> Result<()> {
        let open = self.open_mut()?;
        cpu::in_place(|| open.index.apply(merge, slots))?;
        open.pending_deletes.take_if(|_| took_pending_deletes);
        if merge.counts.applied > 0 {
            self.freshness = Some(merge.newest.before(Version::at(self.context.clock.now())));
        }
        if merge.changes_rows() {
            self.note(Event::Succeeded);
        }
        Ok(())
    }

    /// If the index cannot follow them, the table fails and is opened again.
    pub async fn follow(&mut self, moves: Moves) -> Result<()> {
        let following = timeout(STEP_LIMIT, self.open_mut()?.index.follow(moves));
        let Err(error) = following.await.context("following moved rows took too long").flatten() else {
            return Ok(());
        };
        self.close();
        self.fail(Fault::of(&error.context(format!("{} will be read again", self.name))))
    }

    pub fn forget_tombstones(&mut self, tombstones: &[(Key, Version)]) -> Result<()> {
        let open = self.open_mut()?;
        Ok(cpu::in_place(|| open.index.forget_tombstones(tombstones))?)
    }

    /// Returns whether the sink has more to do.
    async fn keep_up(&mut self, pace: Pace) -> Result<bool> {
        let context = self.context.clone();
        if let Access::Open(open) = &mut self.access {
            open.has_overdue_erasure = context.sink.is_erasure_overdue(self.id);
        }
        let is_resting =
            |failure: &UpkeepFailure| failure.is_repeated && failure.at.elapsed() < REST_FROM_UPKEEP;
        if pace != Pace::Thorough && self.upkeep_failure.as_ref().is_some_and(is_resting) {
            return Ok(false);
        }
        // A compaction would move the second rows, whose slots the index knows only until they are removed.
        while self.state == State::Sound && self.index().is_some_and(|index| index.doubles.is_empty()) {
            let upkept = context.sink.upkeep(self.id, pace, &context.writer).await;
            match upkept {
                Upkept::Settled => self.upkeep_failure = None,
                Upkept::Busy => return Ok(true),
                Upkept::Resting => {}
                Upkept::Moved(moves) => {
                    self.upkeep_failure = None;
                    self.follow(moves).await?;
                    continue;
                }
                Upkept::Failed(error) if Stop::of(&error).is_none() => self.note_upkeep_failure(&error),
                Upkept::Failed(error) | Upkept::Stale(error) => {
                    self.note_upkeep_failure(&error);
                    self.close();
                    self.fail(Fault::of(&error))?;
                }
            }
            break;
        }
        Ok(false)
    }

    fn note_upkeep_failure(&mut self, error: &anyhow::Error) {
        let is_repeated = self.upkeep_failure.is_some();
        self.upkeep_failure =
            Some(UpkeepFailure { fault: Fault::of(error), is_repeated, at: Instant::now() });
    }
}
