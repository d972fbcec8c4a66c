//! One read of the source, with all that it has read and not yet committed.
//!
//! The main lane reads for every table that has no place of its own. A second lane reads from a place, for its tables.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context as _, Result};
use tokio::time::Instant;

use super::{
    batch::{Batch, bytes_of},
    context::Context,
    hold::Hold,
    intake::{Arrival, Intake, ParsedPage},
    parking::Parking,
    progress::Progress,
    table::{Roster, Table},
    waiting::Waiting,
};
use crate::{
    model::{Changes, Origin, Time, Version},
    normalize::{Normalizer, Parsed},
    source::{PAGE_BYTES, Resume},
    store::{LaneId, NewPiece, PlaceId, Receipts, positions},
};

/// A second lane's batches are this many times smaller, so that the main lane never waits long behind one.
const SECOND_LANE_SHARE: usize = 4;
/// Each table in a page gets columns of its own, which cost more than parsing unless they have some dozens of rows.
const PAGE_BYTES_A_TABLE: usize = 32 << 10;

pub struct Lane {
    context: Arc<Context>,
    id: LaneId,
    normalizer: Arc<Normalizer>,
    /// None without a source, and once reading has stopped.
    intake: Option<Intake>,
    open: Batch,
    parking: Parking,
    hold: Option<Hold>,
    waiting: Waiting,
    progress: Progress,
    /// Places whose tables it has taken back. Each stays in the manifest until what came with them is committed.
    closing: BTreeSet<PlaceId>,
    max_records: usize,
    max_bytes: usize,
    started_at: Instant,
    seal_at: Instant,
    has_had_records: bool,
}

impl Lane {
    pub async fn start(context: Arc<Context>, id: LaneId, normalizer: Arc<Normalizer>) -> Result<Self> {
        let Context { config, lease, clock, .. } = &*context;
        let mut reading = lease.manifest().reading(id).context("the lane has no place")?.clone();
        let share = if id == LaneId::Main { 1 } else { SECOND_LANE_SHARE };
        let max_records = config.commit.max_records.div_ceil(share);
        let max_bytes = config.limits.batch_bytes() / share;
        let mut intake = None;
        if let Some(source) = context.source.clone() {
            let start = reading.checkpoint.start.unwrap_or(config.start.pinned(clock.now()));
            if reading.checkpoint.start.replace(start).is_none() && id == LaneId::Main {
                lease.change().begin_reading(start);
                lease.write().await?;
            }
            let positions = positions::read(&lease.store, &reading.checkpoint).await?;
            let page_bytes = (normalizer.table_count() * PAGE_BYTES_A_TABLE)
                .min(max_bytes / 12)
                .clamp(PAGE_BYTES, 8 * PAGE_BYTES);
            let from = Resume {
                positions,
                start,
                max_page_records: max_records,
                page_bytes,
                is_second: id != LaneId::Main,
            };
            intake = Some(Intake::start(&context, source, from, normalizer.clone(), max_bytes));
        }
        let hold =
            || Hold::new(&reading.checkpoint, config.commit.allowed_lateness, config.limits.held_bytes());
        // Someone is waiting for a run that is meant to end, and for tables that are behind.
        let keeps_intervals = id == LaneId::Main && context.until.is_service();
        Ok(Self {
            id,
            normalizer,
            intake,
            open: Batch::default(),
            parking: Parking::new(&reading),
            hold: config.commit.whole_transactions.then(hold),
            waiting: if keeps_intervals { Waiting::new(config) } else { Waiting::default() },
            progress: Progress::new(reading.checkpoint.newest, clock.now()),
            closing: BTreeSet::new(),
            max_records,
            max_bytes,
            started_at: Instant::now(),
            seal_at: Instant::now() + config.commit.interval,
            has_had_records: false,
            context,
        })
    }

    pub fn id(&self) -> LaneId {
        self.id
    }

    pub fn normalizer(&self) -> &Arc<Normalizer> {
        &self.normalizer
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn hold(&self) -> Option<&Hold> {
        self.hold.as_ref()
    }

    /// When the oldest change that waits for its table's interval was sealed.
    pub fn waiting_since(&self) -> Option<Time> {
        self.waiting.since()
    }

    /// Its next batch takes every change that waits for its table's interval.
    pub fn end_waiting(&mut self) {
        self.waiting.hurry();
    }

    pub fn started_at(&self) -> Instant {
        self.started_at
    }

    pub fn seal_at(&self) -> Instant {
        self.seal_at
    }

    pub fn is_reading(&self) -> bool {
        self.intake.is_some()
    }

    pub fn is_recovering(&self) -> bool {
        self.hold.as_ref().is_some_and(Hold::is_recovering)
    }

    pub fn has_whole_chunks(&self) -> bool {
        self.parking.has_ready()
    }

    pub fn is_closing(&self, place: PlaceId) -> bool {
        self.closing.contains(&place)
    }

    pub fn is_closing_any(&self) -> bool {
        !self.closing.is_empty()
    }

    /// Whether it is for this lane to write the table.
    pub fn serves(&self, table: &Table) -> bool {
        table.place().map_or(self.id == LaneId::Main, |place| {
            self.id == LaneId::Place(place) || self.is_closing(place)
        })
    }

    /// How many arrivals [`Self::next`] has ready.
    pub fn queued(&self) -> usize {
        self.intake.as_ref().map_or(0, Intake::queued)
    }

    /// Never resolves once reading has ended.
    pub async fn next(&mut self) -> Arrival {
        let Some(intake) = &mut self.intake else { return std::future::pending().await };
        let arrival = intake.next().await;
        self.intake.take_if(|_| matches!(arrival, Arrival::End(_)));
        arrival
    }

    /// Whether the open batch must be committed before this is added.
    pub fn lacks_room_for(&self, parsed: &Parsed) -> bool {
        let records = parsed.changes.iter().map(|changes| changes.keys.len()).sum::<usize>()
            + parsed.letters.len()
            + parsed.pieces.len()
            + (parsed.excluded + parsed.superseded) as usize;
        self.would_overflow(records, bytes_of(parsed))
    }

    pub fn is_full(&self) -> bool {
        self.would_overflow(1, 0)
    }

    fn would_overflow(&self, records: usize, bytes: usize) -> bool {
        let open = &self.open;
        open.records > 0 && (open.records + records > self.max_records || open.bytes + bytes > self.max_bytes)
    }

    pub fn accept(&mut self, page: ParsedPage) {
        let ParsedPage { parsed, records, first_arrival, positions, shards } = page;
        let Context { config, clock, board, lease, .. } = &*self.context;
        self.has_had_records |= records > 0;
        if let Some((shard, _)) = shards.first().filter(|_| records > 0) {
            let lateness =
                self.progress.note_records(shard, &parsed, config.commit.allowed_lateness, clock.now());
            if self.id == LaneId::Main {
                let metrics = &board.metrics;
                metrics.records_read.inc_by(records as u64);
                metrics.late_arrivals.inc_by(lateness.records);
                metrics
                    .greatest_lateness
                    .set(metrics.greatest_lateness.get().max(lateness.greatest.as_secs_f64()));
            }
        }
        if let Some(((shard, _), arrived)) = shards.first().zip(first_arrival) {
            self.open.receipts.first_arrivals.entry(shard.clone()).or_insert(arrived);
        }
        self.progress.note_reach(shards);
        if self.id == LaneId::Main && !self.has_had_records {
            // A table that stops in the very first batch needs these, to tell later whether records were trimmed.
            lease.change().note_positions(positions.iter().cloned().collect());
        }
        self.open.receipts.positions.extend(positions);
        self.open.add(parsed, Origin::Stream);
    }

    /// For what does not come from the source: scans' rows and replayed letters.
    pub fn open_batch(&mut self) -> &mut Batch {
        &mut self.open
    }

    pub fn note_gap(&mut self, until: Time) {
        self.hold.iter_mut().for_each(|hold| hold.note_missed(Version::at(until)));
    }

    pub fn note_version(&mut self, version: Version) {
        self.progress.note_version(version, self.context.clock.now());
    }

    /// Step 1. Returns the batch, and the cut if only whole transactions are in it. Sets of pieces from before
    /// `expired` become dead letters. `is_last` also releases the transactions that are being held.
    pub async fn seal(
        &mut self,
        roster: &Roster,
        expired: Option<Time>,
        is_last: bool,
    ) -> Result<(Batch, Option<Version>)> {
        self.seal_at = Instant::now() + self.context.config.commit.interval;
        let mut batch = self.take_batch(expired, self.max_bytes).await?;
        let Context { clock, board, lease, .. } = &*self.context;
        board.metrics.rescued_values.inc_by(batch.rescued);
        let Some(hold) = &mut self.hold else {
            self.waiting.exchange(&mut batch, |id| roster.get(id).is_following(), clock.now());
            return Ok((batch, None));
        };
        // A first read begins wherever the stream has been trimmed to.
        if let Some(retention) = board.retention().filter(|_| hold.published().is_none()) {
            hold.note_missed(Version::at(clock.now()).minus(retention));
        }
        let cut = hold.exchange(&mut batch, &self.progress, clock.now(), is_last);
        if let Some(cut) = cut.filter(|cut| cut.is_forced) {
            board.metrics.forced_releases.inc();
            tracing::error!(cut = %cut.version, "released changes whose transactions may not be whole; the rest follow when they arrive");
        }
        let published = lease.manifest().reading(self.id).and_then(|reading| reading.checkpoint.cut);
        Ok((batch, cut.map(|cut| cut.version).or(published)))
    }

    async fn take_batch(&mut self, expired: Option<Time>, max_chunk_bytes: usize) -> Result<Batch> {
        let Context { clock, lease, .. } = &*self.context;
        let mut batch = std::mem::take(&mut self.open);
        batch.receipts.read_to = self.progress.read_to();
        let is_completed = |chunk: &_| {
            lease
                .manifest()
                .reading(self.id)
                .is_some_and(|reading| reading.completed_chunks.contains_key(chunk))
        };
        self.parking.park(&mut batch, &self.normalizer, is_completed, clock.now());
        self.parking.assemble(&mut batch, &lease.store, &self.normalizer, expired, max_chunk_bytes).await?;
        Ok(batch)
    }

    /// Part of step 2.
    pub async fn store_pieces(&mut self, receipts: &Receipts) -> Result<Vec<NewPiece>> {
        self.parking.store(&self.context.lease, receipts).await
    }

    /// Changes the receipts of the sealed batch, and all that wait behind held changes.
    pub fn amend_receipts(&mut self, sealed: &mut Receipts, amend: impl FnMut(&mut Receipts)) {
        self.hold.iter_mut().flat_map(Hold::receipts_mut).chain([sealed]).for_each(amend);
    }

    /// One of the place's tables has stopped again, so all of them go on from there.
    pub fn cancel_closing(&mut self, place: PlaceId, sealed: &mut Receipts) {
        if self.closing.remove(&place) {
            self.amend_receipts(sealed, |receipts| _ = receipts.closed_places.remove(&place));
        }
    }

    /// Part of step 4.
    pub fn settle(&mut self, receipts: &Receipts) {
        self.parking.settle(receipts);
        self.closing.retain(|place| !receipts.closed_places.contains(place));
    }

    /// Takes over the tables of `other`, with all that it has read for them and with `passed_over`.
    pub async fn take_over(
        &mut self,
        mut other: Lane,
        place: PlaceId,
        mut passed_over: Parsed,
    ) -> Result<()> {
        let batch = other.take_batch(None, usize::MAX).await?;
        let held = other.hold.into_iter().flat_map(Hold::into_changes);
        let all = held.chain(batch.changes).chain(passed_over.changes);
        let changes = all.map(|changes| Changes { origin: Origin::Recovered, ..changes }).collect();
        passed_over.misfits.add(batch.misfits);
        self.open.add(Parsed { changes, letters: batch.letters, ..passed_over }, Origin::Recovered);
        self.open.receipts.closed_places.insert(place);
        self.closing.insert(place);
        Ok(())
    }
}
