//! One mirrored table: its schema, its state, and its index while it is open.

mod history_opening;
mod opening;
mod purging;
mod roster;
mod state;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail};
use history_opening::OpenedHistory;
use opening::{Occasion, Opened, Opening};
pub use roster::Roster;
pub use state::{Event, State};
use tokio::time::{Instant, timeout};

use super::{
    context::Context,
    history::{Addition, History, Sifting},
};
use crate::{
    model::{Changes, Fault, Key, Next, Origin, Stop, TableId, TableName, TableSchema, Version},
    platform::cpu,
    sink::{Pace, STEP_LIMIT, Upkept},
    state::{Merge, Moves, Slots, TableIndex, Thresholds},
    store::PlaceId,
};

const REST_FROM_UPKEEP: Duration = Duration::from_secs(30);
/// Times as long as the opening took.
const REST_FROM_ALIGNMENT: u32 = 4;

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
    /// It was closed so that its next opening aligns its history, or purges it.
    is_settling: bool,
    opening_began: Instant,
    /// Late records may call for one alignment after another, which must leave time to follow the stream.
    settles_again_at: Instant,
}

pub struct UpkeepFailure {
    pub fault: Fault,
    /// The step before had failed too.
    pub is_repeated: bool,
    /// The table itself, or its history.
    of: TableId,
    at: Instant,
}

enum Access {
    Closed,
    Opening(Opening),
    Open(Box<Open>),
}

struct Open {
    index: TableIndex,
    /// What its opening has left for its next commit: stored tombstones that the sink has yet to apply, and rows that
    /// make it agree with its history.
    pending: Vec<Changes>,
    history: Option<History>,
    /// Changes to these keys are dropped up to each one's version.
    erased: HashMap<Key, Version>,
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
            is_settling: false,
            opening_began: Instant::now(),
            settles_again_at: Instant::now(),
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

    /// Whether it was opened with rows that its next commit must remove or write again.
    pub fn has_rows_to_remove(&self) -> bool {
        self.open().is_some_and(|open| !open.pending.is_empty() || !open.index.doubles.is_empty())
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
        self.in_sink().into_iter().for_each(|id| self.context.sink.close(id));
    }

    fn in_sink(&self) -> Vec<TableId> {
        self.schema.iter().flat_map(TableSchema::in_sink).map(|table| table.id).collect()
    }

    pub fn is_settled(&self) -> bool {
        self.context.lease.manifest().table(&self.name).is_settled()
    }

    /// It must also have all that was read, when it is closed for that.
    pub fn is_due_to_settle(&self) -> bool {
        let is_rested = Instant::now() >= self.settles_again_at || !self.context.until.is_service();
        !self.is_settled() && is_rested && self.is_complete()
    }

    /// Whether it is following, with no scan and nothing from its opening left to do.
    pub fn is_complete(&self) -> bool {
        self.is_following() && !self.has_rows_to_remove() && !self.context.awaits_scan(&self.name)
    }

    fn occasion(&self) -> Occasion {
        Occasion { follows_failure: self.state != State::Sound, settles: self.is_settling }
    }

    fn begin_opening(&mut self, opening: Opening) {
        self.opening_began = Instant::now();
        self.access = Access::Opening(opening);
    }

    fn finish_opening(&mut self, opened: Opened) {
        let Opened { index, pending_deletes, history, erased, mut still_held, has_purged, .. } = opened;
        let lease = &self.context.lease;
        tracing::info!(table = %self.name, target = %index.table.target, rows = index.rows, "opened");
        let mut open = Open { index, pending: Vec::new(), history: None, erased, has_overdue_erasure: false };
        if !pending_deletes.is_empty() {
            open.pending.push(Changes::from_tombstones(&open.index.table, &pending_deletes));
        }
        let mut erased_versions = 0;
        let mut unkeyed = None;
        if let Some(OpenedHistory { mut history, claimed, agreement, restated }) = history {
            lease.change().note_history(&self.name, history.newest, history.loaded_at);
            agreement.into_iter().for_each(|agreement| {
                lease.change().note_agreement(&self.name, agreement, open.index.newest)
            });
            history.note_table_ahead(open.index.newest);
            erased_versions = claimed.erased_versions;
            still_held.extend(claimed.still_held);
            unkeyed = claimed.has_unkeyed_rows.then(|| {
                format!(
                    "{} has versions from before its key changed, which no key finds",
                    history.table.target
                )
            });
            open.pending.extend(restated);
            open.history = Some(history);
        }
        if has_purged {
            lease.change().end_purge(&self.name, &still_held, self.context.clock.now());
        }
        still_held.extend(unkeyed);
        lease.change().end_erasure(&self.name, erased_versions, still_held);
        if std::mem::take(&mut self.is_settling) {
            self.settles_again_at = Instant::now() + self.opening_began.elapsed() * REST_FROM_ALIGNMENT;
        }
        self.access = Access::Open(Box::new(open));
    }

    /// Every key that has been erased, with the version up to which its changes are dropped.
    pub fn erased(&self) -> Option<&HashMap<Key, Version>> {
        self.open().map(|open| &open.erased)
    }

    fn thresholds(&self, ceiling: Version) -> Thresholds {
        let manifest = self.context.lease.manifest();
        let stored = manifest.table(&self.name);
        let has_key = self.schema().is_some_and(|schema| schema.has_key());
        // Without a key, every change is for the history alone.
        let floor = if has_key { stored.drops_until() } else { Some(Version(i64::MAX)) };
        // A sink that cannot be read back has a tombstone for each row that it was sent.
        let was_filtered = stored.protection.is_some() && self.context.abilities.is_readable();
        Thresholds { floor, horizon: stored.horizon, ceiling, was_filtered }
    }

    /// Judges `changes` against what the sink has acknowledged. `refused` are the keys that it has refused.
    pub fn merge(
        &self,
        mut changes: Arc<Vec<Changes>>,
        takes_pending: bool,
        ceiling: Version,
        refused: &HashMap<Key, String>,
    ) -> Result<Merge> {
        let Open { index, pending, erased, .. } = self.open().context("only an open table is merged")?;
        let erased_records = drop_erased(&mut changes, erased);
        if takes_pending && !pending.is_empty() {
            Arc::make_mut(&mut changes).extend(pending.iter().cloned());
        }
        let sink = &self.context.sink;
        let refusal = |changes: &Changes, row: usize| {
            refused.get(&changes.keys[row]).cloned().or_else(|| sink.refusal(&index.table, changes, row))
        };
        let mut merge = Merge::plan(index, changes, self.thresholds(ceiling), refusal)?;
        merge.counts.superseded += erased_records;
        Ok(merge)
    }

    /// None without a history.
    fn sifting<'s>(&'s self, ceiling: Version, refused: &'s HashMap<Key, String>) -> Option<Sifting<'s>> {
        let Open { index, history, .. } = self.open()?;
        let doubt = self.context.lease.manifest().table(&self.name).doubt;
        // No scan stands in for the records of a table without a key, so only the risk of a leak drops them.
        let doubt = doubt.filter(|_| {
            index.table.has_key() || index.table.has_column_list || index.table.privacy.filter.is_some()
        });
        Some(Sifting {
            context: &self.context,
            history: history.as_ref()?,
            index,
            thresholds: self.thresholds(ceiling),
            unreadable_until: doubt.map(|doubt| doubt.unreadable_until()),
            refused,
        })
    }

    /// What its history lacks of the changes of a merge that has yet to be applied. That merge is planned again if
    /// it has rows of a lookback that are no news.
    pub async fn sift(
        &self,
        merge: &mut Merge,
        refused: &HashMap<Key, String>,
    ) -> Result<Option<(Merge, Addition)>> {
        let Some(sifting) = self.sifting(merge.ceiling, refused) else { return Ok(None) };
        let is_lookback = merge.table.lookback.is_some()
            && !self.has_rows_to_remove()
            && self.context.lease.manifest().table(&self.name).load.running.is_none();
        let sifted = async {
            if is_lookback && let Some(changed) = sifting.without_unchanged(&merge.changes).await? {
                *merge = Merge {
                    counts: merge.counts,
                    ..self.merge(changed.into(), false, merge.ceiling, refused)?
                };
            }
            sifting.run(merge).await
        };
        let sifted = timeout(STEP_LIMIT, sifted).await.context("no answer").flatten();
        sifted.with_context(|| format!("cannot look up versions in {}", sifting.history.table.target))
    }

    /// Records a merge that the sink has acknowledged.
    pub fn apply(
        &mut self,
        merge: &Merge,
        slots: Slots,
        took_pending: bool,
        is_history_to_follow: bool,
    ) -> Result<()> {
        let open = self.open_mut()?;
        cpu::in_place(|| open.index.apply(merge, slots))?;
        if let Some(history) = open.history.as_mut().filter(|_| is_history_to_follow) {
            history.note_table_ahead(merge.newest);
        }
        if took_pending {
            open.pending.clear();
        }
        if merge.counts.applied > 0 {
            self.freshness = Some(merge.newest.before(Version::at(self.context.clock.now())));
        }
        Ok(())
    }

    /// The same, for its history.
    pub fn note_addition(&mut self, addition: Addition, merge: &Merge) -> Result<()> {
        let history = self.open_mut()?.history.as_mut().context("the table has no history")?;
        cpu::in_place(|| history.note(addition, merge));
        let (newest, loaded_at) = (history.newest, history.loaded_at);
        self.context.lease.change().note_history(&self.name, newest, loaded_at);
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
        let in_sink = self.in_sink();
        if let Access::Open(open) = &mut self.access {
            open.has_overdue_erasure = in_sink.iter().any(|id| self.context.sink.is_erasure_overdue(*id));
        }
        let is_resting =
            |failure: &UpkeepFailure| failure.is_repeated && failure.at.elapsed() < REST_FROM_UPKEEP;
        if pace != Pace::Thorough && self.upkeep_failure.as_ref().is_some_and(is_resting) {
            return Ok(false);
        }
        let mut is_busy = false;
        for id in in_sink {
            is_busy |= self.keep_up_in_sink(id, pace).await?;
        }
        if let Some(until) = self.context.sink.purged_until(self.id) {
            self.context.lease.change().note_purged(&self.name, until);
        }
        Ok(is_busy)
    }

    /// For the table itself, or for its history.
    async fn keep_up_in_sink(&mut self, id: TableId, pace: Pace) -> Result<bool> {
        let context = self.context.clone();
        // A compaction would move the second rows, whose slots the index knows only until they are removed.
        while self.state == State::Sound && self.index().is_some_and(|index| index.doubles.is_empty()) {
            let upkept = context.sink.upkeep(id, pace, &context.writer).await;
            if matches!(upkept, Upkept::Settled | Upkept::Moved(_)) {
                self.upkeep_failure.take_if(|failure| failure.of == id);
            }
            match upkept {
                Upkept::Settled | Upkept::Resting => {}
                Upkept::Busy => return Ok(true),
                Upkept::Moved(moves) => {
                    self.follow(moves).await?;
                    continue;
                }
                Upkept::Failed(error) if Stop::of(&error).is_none() => self.note_upkeep_failure(id, &error),
                Upkept::Failed(error) | Upkept::Stale(error) => {
                    self.note_upkeep_failure(id, &error);
                    self.close();
                    self.fail(Fault::of(&error))?;
                }
            }
            break;
        }
        Ok(false)
    }

    fn note_upkeep_failure(&mut self, of: TableId, error: &anyhow::Error) {
        let is_repeated = self.upkeep_failure.is_some();
        self.upkeep_failure =
            Some(UpkeepFailure { fault: Fault::of(error), is_repeated, of, at: Instant::now() });
    }
}

/// Returns how many of the stream's records it has dropped.
fn drop_erased(changes: &mut Arc<Vec<Changes>>, erased: &HashMap<Key, Version>) -> u64 {
    if erased.is_empty() {
        return 0;
    }
    let mut dropped = 0;
    for part in Arc::make_mut(changes).iter_mut().filter(|part| part.origin != Origin::Scan) {
        let stays = |(key, version)| erased.get(key).is_none_or(|until| version > *until);
        let stay: Vec<_> = part.keys.iter().zip(part.versions()).map(stays).collect();
        if stay.contains(&false) {
            *part = part.filter(&stay);
            dropped += if part.origin == Origin::Stream { stay.len() - part.keys.len() } else { 0 };
        }
    }
    dropped as u64
}
