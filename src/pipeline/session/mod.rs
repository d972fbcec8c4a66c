//! The holder's loop: gather what arrives, seal a batch by time, count or memory, and do the chores.
//! It only passes work between its parts; each of them keeps its own state.

mod catching_up;
mod scanning;
mod serving;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use futures::{FutureExt, future::select_all};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Until,
    catch_up::{self, CatchUp},
    commit::Commit,
    context::Context,
    dead_letters::DeadLetters,
    housekeeping::{Housekeeping, expired_before},
    intake::{Arrival, ParsedPage},
    lane::Lane,
    leftovers::Leftovers,
    report, requests,
    scans::{Scanned, Scans},
    schema_watch::SchemaWatch,
    stalls::Stalls,
    table::{Roster, State, Table},
};
use crate::{
    model::{Position, Stop, Time, Version},
    normalize::Normalizer,
    observe::{Role, Trouble},
    schema::Tables,
    sink::Pace,
    source::Gap,
    store::LaneId,
};

const CHORES_EVERY: Duration = Duration::from_secs(1);
/// Steps of upkeep are begun for this long at a time, and none this close to a commit.
const UPKEEP_SLICE: Duration = Duration::from_millis(25);
const UPKEEP_CLEARANCE: Duration = Duration::from_millis(500);

pub enum End {
    Finished,
    /// A request must be served while nothing is being read.
    Restart,
    /// The same, but its lanes hold pieces that the manifest has let go, and must not commit again.
    Abandoned,
    NewSchema(Box<Tables>),
}

pub struct Session<'r> {
    context: Arc<Context>,
    /// It outlives the session, so that a new schema rebuilds no index that it does not touch.
    roster: &'r mut Roster,
    main: Lane,
    catch_up: Option<CatchUp>,
    letters: DeadLetters,
    scans: Option<Scans>,
    schema_watch: &'r mut SchemaWatch,
    leftovers: Leftovers,
    housekeeping: Housekeeping,
    stalls: Stalls,
    requests_at: Instant,
    /// When each request to erase was first seen.
    erasures_seen: BTreeMap<String, Time>,
    /// Which input is asked first next time, so that none starves the others.
    turn: usize,
}

enum Input {
    Main(Arrival),
    CatchUp(Arrival),
    Scan(Scanned),
}

impl<'r> Session<'r> {
    /// Reading begins while the tables are opened. None if the worker is stopped first.
    pub async fn start(
        context: Arc<Context>,
        roster: &'r mut Roster,
        schema_watch: &'r mut SchemaWatch,
        tables: Tables,
    ) -> Result<Option<Self>> {
        let normalizer = Arc::new(Normalizer::new(
            tables.clone(),
            context.writer.seed,
            context.config.commit.whole_transactions,
        ));
        schema_watch.note_session(tables);
        let mut session = Self {
            letters: DeadLetters::load(context.clone(), &normalizer).await?,
            scans: Scans::new(&context, &normalizer),
            main: Lane::start(context.clone(), LaneId::Main, normalizer).await?,
            catch_up: None,
            schema_watch,
            leftovers: Leftovers::new(),
            housekeeping: Housekeeping::new(),
            stalls: Stalls::new(),
            requests_at: Instant::now(),
            erasures_seen: BTreeMap::new(),
            turn: 0,
            roster,
            context: context.clone(),
        };
        tokio::select! {
            biased;
            () = context.stop.cancelled() => return Ok(None),
            opened = session.open_tables() => opened?,
        }
        Ok(Some(session))
    }

    /// Only a worker's first session waits. Later, tables that are open go on while others are opened.
    async fn open_tables(&mut self) -> Result<()> {
        let context = &self.context;
        let is_first = context.board.status().role == Role::Starting;
        let mut report_at = Instant::now();
        loop {
            self.roster.tend().await?;
            if !is_first || self.roster.has_started() {
                break;
            }
            if Instant::now() >= report_at {
                report_at = Instant::now() + CHORES_EVERY;
                report::post_tables(context, self.roster);
                requests::serve_pauses(context, self.roster).await?;
            }
            tokio::select! {
                biased;
                () = self.roster.opening_ended() => {}
                () = sleep(CHORES_EVERY / 10) => {}
            }
        }
        self.roster.mark_sound();
        context.board.post(|status| status.role = Role::Holder);
        report::store(context, self.roster).await
    }

    pub async fn run(mut self) -> Result<End> {
        let stop = self.context.stop.clone();
        let mut chores_at = Instant::now();
        let mut was_caught_up = false;
        loop {
            self.main.note_version(self.roster.newest());
            if Instant::now() >= chores_at && !stop.is_cancelled() {
                match self.chores().await? {
                    Some(End::Abandoned) => return Ok(End::Abandoned),
                    Some(end) => return self.commit_all().await.map(|()| end),
                    None => {}
                }
                chores_at = Instant::now() + CHORES_EVERY;
            }
            if stop.is_cancelled() && !self.main.is_reading() || self.is_finished() {
                self.drain().await?;
                // A table may have stopped in those last commits.
                if stop.is_cancelled() || self.is_finished() {
                    return self.finish().await;
                }
            }
            self.turn += 1;
            let new_tables = tokio::select! {
                biased;
                () = sleep_until(self.main.seal_at()) => self.commit_on_time().await?,
                () = sleep_until(chores_at), if !stop.is_cancelled() => None,
                () = self.roster.opening_ended() => self.roster.tend().await.map(|_| None)?,
                input = next_input(&mut self.main, &mut self.catch_up, &mut self.scans, self.turn) => {
                    self.accept(input).await?
                }
            };
            if let Some(tables) = new_tables {
                self.commit_all().await?;
                return Ok(End::NewSchema(Box::new(tables)));
            }
            if self.scans.as_mut().is_some_and(|scans| scans.is_newly_answered(self.main.progress())) {
                chores_at = Instant::now();
            }
            // Someone who has just started the mirror should not wait an interval for the first rows.
            if !was_caught_up && self.main.progress().caught_up_at().is_some() {
                was_caught_up = true;
                chores_at = Instant::now();
                self.commit().await?;
            }
        }
    }

    /// First takes what has queued up. After a commit that outlasted the interval, that is the whole batch.
    async fn commit_on_time(&mut self) -> Result<Option<Tables>> {
        let due_at = self.main.seal_at();
        for _ in 0..self.main.queued() {
            let arrival = self.main.next().await;
            let new_tables = self.accept(Input::Main(arrival)).await?;
            let has_committed = self.main.seal_at() != due_at;
            if new_tables.is_some() || has_committed {
                return Ok(new_tables);
            }
        }
        self.commit().await.map(|()| None)
    }

    /// Returns the new tables if a page shows that the schema has changed; it is then read again.
    async fn accept(&mut self, input: Input) -> Result<Option<Tables>> {
        match input {
            Input::Main(Arrival::Page(page)) => {
                if let Some(tables) = self.schema_watch.consider(&page.parsed.misfits).await? {
                    return Ok(Some(tables));
                }
                self.accept_page(*page).await?;
            }
            Input::Main(Arrival::Gap(gap)) => self.meet_gap(gap).await?,
            Input::Main(Arrival::End(outcome)) => outcome?,
            Input::CatchUp(arrival) => self.accept_for_catch_up(arrival).await?,
            Input::Scan(scanned) => {
                if scanned.is_failure()
                    && let Some(tables) = self.schema_watch.after_failed_scan().await?
                {
                    return Ok(Some(tables));
                }
                self.accept_scanned(scanned).await?
            }
        }
        Ok(None)
    }

    async fn accept_page(&mut self, page: ParsedPage) -> Result<()> {
        if self.main.lacks_room_for(&page.parsed) {
            self.commit().await?;
        }
        // What waits from a file that is gone could not be read again, and a place is judged by the checkpoint.
        if self.main.waiting_since().is_some() && page.positions.iter().any(|(_, at)| *at == Position::Gone) {
            self.commit_all().await?;
        }
        catch_up::note_vanished_files(&self.context.lease, &page.positions).await?;
        if let Some(scans) = &mut self.scans {
            let heartbeat = &mut self.main.open_batch().receipts.heartbeat;
            *heartbeat = scans.note_markers(&page.parsed.markers).max(*heartbeat);
        }
        self.main.accept(page);
        if self.main.is_full() { self.commit().await } else { Ok(()) }
    }

    async fn meet_gap(&mut self, gap: Gap) -> Result<()> {
        if !self.context.can_scan() {
            bail!(Stop::Attention(format!(
                "records are lost: {}. Add a [database] and the mirror repairs itself, or accept the loss with \
                 `dsql-mirror checkpoint reset`",
                gap.what
            )));
        }
        tracing::error!("records are lost: {}; scanning every table to repair the mirror", gap.what);
        let lease = &self.context.lease;
        lease.change().want_full_scans(self.roster.iter().map(Table::name), Version::at(gap.until));
        self.main.note_gap(gap.until);
        lease.write().await
    }

    async fn commit(&mut self) -> Result<()> {
        // Boxed, since it is large and awaited in many places.
        Box::pin(self.commit_main(false)).await
    }

    /// With the changes that wait for their tables' intervals.
    async fn commit_all(&mut self) -> Result<()> {
        self.main.end_waiting();
        self.commit().await
    }

    /// `is_last` also releases the transactions that are being held.
    async fn commit_main(&mut self, is_last: bool) -> Result<()> {
        let context = &*self.context;
        let expired = expired_before(context, &self.main);
        let commit =
            Commit::seal(context, self.roster, &mut self.letters, &mut self.main, expired, is_last).await?;
        let aftermath = commit.finish().await?;
        if aftermath.has_seen_migration {
            self.schema_watch.note_outdated();
        }
        if let Some(catch_up) = &mut self.catch_up {
            catch_up.note_passed_over(aftermath.passed_over);
        }
        if let Some(scans) = &mut self.scans {
            scans.stop_unless_following(self.roster);
        }
        self.housekeeping.run(context, self.roster, expired_before(context, &self.main)).await?;
        self.keep_sink_up().await?;
        self.report();
        Ok(())
    }

    async fn keep_sink_up(&mut self) -> Result<()> {
        let is_caught_up = self.main.progress().is_caught_up();
        let pace = |table: &Table| {
            Some(if is_caught_up && table.place().is_none() { Pace::Normal } else { Pace::Hurried })
        };
        self.roster.keep_up(pace, Some(Instant::now() + UPKEEP_SLICE)).await.map(drop)
    }

    async fn chores(&mut self) -> Result<Option<End>> {
        if let Some(end) = self.serve_requests().await? {
            return Ok(Some(end));
        }
        if let Some(tables) = self.schema_watch.tend().await? {
            return Ok(Some(End::NewSchema(Box::new(tables))));
        }
        self.leftovers.tend(&self.context).await;
        self.roster.tend().await?;
        self.roster.mark_sound();
        self.advance_catch_up().await?;
        if let Some(tables) = self.tend_scans().await? {
            return Ok(Some(End::NewSchema(Box::new(tables))));
        }
        self.settle_tables().await?;
        // Someone is waiting for a run that is meant to end, and a joined lane waits for the main one's cut.
        let is_awaited = !self.context.until.is_service()
            && (self.catch_up.as_ref().is_some_and(CatchUp::is_joined) || self.main.is_closing_any());
        let has_removals = !self.main.is_recovering()
            && self
                .roster
                .iter()
                .any(|table| table.has_rows_to_remove() && table.is_writable() && self.main.serves(table));
        if self.main.has_whole_chunks() || is_awaited || has_removals {
            self.commit().await?;
        }
        if Instant::now() + UPKEEP_CLEARANCE < self.main.seal_at() {
            self.keep_sink_up().await?;
        }
        self.report();
        self.stalls.look(&self.context, &self.main, self.catch_up.as_ref(), self.scans.as_ref());
        self.ensure_servable()?;
        Ok(None)
    }

    /// At some time since the session began.
    fn has_read_all(&self) -> bool {
        self.main.progress().caught_up_at().is_some() && !self.main.is_recovering()
    }

    /// Aligns histories and purges. After a kill, a table may be ahead of its history until the stream has been read again.
    async fn settle_tables(&mut self) -> Result<()> {
        if self.has_read_all() && self.roster.iter().any(Table::is_due_to_settle) {
            self.commit_all().await?;
            self.roster.close_to_settle();
            self.roster.tend().await?;
        }
        Ok(())
    }

    fn report(&self) {
        let board = &self.context.board;
        report::post_tables(&self.context, self.roster);
        report::post_scan(board, &self.scans.as_ref().map(Scans::describe).unwrap_or_default());
        board.post(|status| status.shards = self.main.progress().report());
    }

    fn ensure_servable(&self) -> Result<()> {
        let Context { until, lease, board, .. } = &*self.context;
        let Until::Served { tables, .. } = until else { return Ok(()) };
        for table in self.roster.iter().filter(|table| tables.contains(&table.name().to_string())) {
            if let State::Paused(Some(fault)) = table.state() {
                bail!(fault.to_stop());
            }
        }
        let status = board.status();
        until.ensure_servable(&lease.manifest(), &status)
    }

    fn is_finished(&self) -> bool {
        match &self.context.until {
            Until::Stopped => false,
            Until::CaughtUp => {
                let is_done = |table: &Table| {
                    table.state().is_paused()
                        || (*table.state() == State::Sound
                            && table.is_writable()
                            && self.main.serves(table)
                            && table.is_settled())
                };
                self.main.progress().caught_up_at().is_some()
                    && self.letters.replays().is_empty()
                    && self.roster.iter().all(is_done)
                    && !self
                        .scans
                        .as_ref()
                        .is_some_and(|scans| scans.has_work(self.roster, self.main.progress().newest()))
            }
            served => served.is_served(&self.context.lease.manifest()),
        }
    }

    fn is_draining_the_stream(&self) -> bool {
        self.context.until == Until::CaughtUp && !self.context.stop.is_cancelled()
    }

    async fn drain(&mut self) -> Result<()> {
        self.commit_all().await?;
        while self.main.has_whole_chunks() {
            self.commit().await?;
        }
        if self.is_draining_the_stream() {
            self.commit_main(true).await?;
            let expired = expired_before(&self.context, &self.main);
            self.housekeeping.settle(&self.context, self.roster, expired).await?;
            while self.roster.keep_up(|_| Some(Pace::Normal), None).await? && self.is_draining_the_stream() {
                sleep(Duration::from_millis(5)).await;
            }
        }
        Ok(())
    }

    async fn finish(self) -> Result<End> {
        self.report();
        let lease = &self.context.lease;
        lease.collect().await?;
        if !self.is_draining_the_stream() {
            return Ok(End::Finished);
        }
        let waiting = lease.manifest().main.parked.len();
        if waiting > 0 {
            let message = format!("{waiting} chunked records still lack pieces");
            self.context.board.set_trouble(
                "parked",
                Some(Trouble::warning(message, "They are applied when the rest arrive.")),
            );
        }
        self.roster.first_fault().map_or(Ok(End::Finished), |fault| Err(fault.to_stop().into()))
    }
}

async fn next_input(
    main: &mut Lane,
    catch_up: &mut Option<CatchUp>,
    scans: &mut Option<Scans>,
    turn: usize,
) -> Input {
    let mut inputs = vec![main.next().map(Input::Main).boxed()];
    inputs.extend(catch_up.as_mut().map(|catch_up| catch_up.lane().next().map(Input::CatchUp).boxed()));
    inputs.extend(scans.as_mut().map(|scans| scans.next().map(Input::Scan).boxed()));
    let first = turn % inputs.len();
    inputs.rotate_left(first);
    select_all(inputs).await.0
}
