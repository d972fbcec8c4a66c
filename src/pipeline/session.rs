//! The holder's loop: gather what arrives, seal a batch by time, count or memory, and do the chores.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Pipeline, Until,
    batch::{Batch, bytes_of},
    hold::Hold,
    intake::{Arrival, Intake, ParsedPage},
    parking::Parking,
    progress::Progress,
    scans::Scans,
    schema_watch::SchemaWatch,
};
use crate::{
    model::{Changes, Origin, Stop, Version},
    normalize::Normalizer,
    observe::{Role, Trouble},
    schema::Tables,
    sink::Writer,
    source::{Gap, Resume},
    state::{Budget, TableIndex},
    store::{Lease, letters, positions},
};

const CHORES_EVERY: Duration = Duration::from_secs(1);

pub enum End {
    Finished,
    Reset,
    NewSchema(Box<Tables>),
}

pub struct Session<'p> {
    pub pipeline: &'p mut Pipeline,
    pub lease: Arc<Lease>,
    pub writer: Writer,
    pub normalizer: Arc<Normalizer>,
    pub indexes: Vec<TableIndex>,
    /// Stored tombstones that the sink has yet to apply.
    pub pending_deletes: Vec<Changes>,
    pub open: Batch,
    pub parking: Parking,
    pub hold: Option<Hold>,
    pub progress: Progress,
    pub letter_ids: BTreeSet<String>,
    /// Requests whose letters are in the pipeline.
    pub replays: Vec<String>,
    pub scans: Option<Scans>,
    pub seal_at: Instant,
    pub collected_at: Instant,
    pub schema_watch: SchemaWatch,
}

impl<'p> Session<'p> {
    pub async fn new(pipeline: &'p mut Pipeline, lease: &Arc<Lease>) -> Result<Self> {
        let (config, now, manifest) =
            (pipeline.config.clone(), pipeline.clock.now(), lease.manifest().clone());
        let (commit, limits) = (&config.commit, &config.limits);
        let budget = Budget::new(limits.index_bytes(), limits.spill_folder.clone());
        let normalizer =
            Arc::new(Normalizer::new(pipeline.tables.clone(), manifest.seed, commit.whole_transactions));
        Ok(Self {
            lease: lease.clone(),
            writer: Writer {
                mirror: manifest.mirror.clone(),
                epoch: manifest.epoch,
                seed: manifest.seed,
                lease: lease.clone(),
            },
            indexes: normalizer
                .tables()
                .iter()
                .map(|table| TableIndex::new(table.clone(), &budget))
                .collect(),
            pending_deletes: Vec::new(),
            open: Batch::default(),
            parking: Parking::new(&manifest),
            hold: commit
                .whole_transactions
                .then(|| Hold::new(&manifest.checkpoint, commit.allowed_lateness, limits.held_bytes())),
            progress: Progress::new(manifest.checkpoint.newest, now),
            letter_ids: letters::ids(lease).await?,
            replays: Vec::new(),
            scans: Scans::new(pipeline, &normalizer, budget, &manifest.mirror),
            seal_at: Instant::now() + commit.interval,
            collected_at: Instant::now(),
            schema_watch: SchemaWatch::default(),
            normalizer,
            pipeline,
        })
    }

    pub async fn run(mut self) -> Result<End> {
        let mut intake = self.start_reading().await?;
        let stop = self.pipeline.stop.clone();
        tokio::select! {
            biased;
            () = stop.cancelled() => return Ok(End::Finished),
            opened = self.open_tables(4) => drop(opened?),
        }
        self.pipeline.board.post(|status| status.role = Role::Holder);
        let (mut chores_at, mut was_caught_up) = (Instant::now(), false);
        loop {
            if Instant::now() >= chores_at && !stop.is_cancelled() {
                if let Some(end) = self.chores().await? {
                    return Ok(end);
                }
                chores_at = Instant::now() + CHORES_EVERY;
            }
            if self.is_finished() || (stop.is_cancelled() && intake.is_none()) {
                return self.finish().await;
            }
            tokio::select! {
                biased;
                () = sleep_until(self.seal_at) => self.commit().await?,
                () = sleep_until(chores_at), if !stop.is_cancelled() => {}
                arrival = or_never(intake.as_mut().map(Intake::next)) => match arrival {
                    Arrival::Page(page) => {
                        if let Some(tables) = self.accept(*page).await? {
                            self.commit().await?;
                            return Ok(End::NewSchema(Box::new(tables)));
                        }
                    }
                    Arrival::Gap(gap) => self.meet_gap(gap).await?,
                    Arrival::End(outcome) => intake = outcome.map(|()| None)?,
                },
                scanned = or_never(self.scans.as_mut().map(Scans::next)) => self.accept_scanned(scanned).await?,
            }
            // Someone who has just started the mirror should not wait an interval for the first rows.
            if !was_caught_up && self.progress.caught_up_at().is_some() {
                (was_caught_up, chores_at) = (true, Instant::now());
                self.commit().await?;
            }
        }
    }

    async fn start_reading(&mut self) -> Result<Option<Intake>> {
        let Pipeline { source: Some(source), config, clock, stop, .. } = &self.pipeline else {
            return Ok(None);
        };
        let mut checkpoint = self.lease.manifest().checkpoint.clone();
        let start = checkpoint.start.unwrap_or(config.start.pinned(clock.now()));
        if checkpoint.start.replace(start).is_none() {
            self.lease.update(|manifest| manifest.checkpoint.start = Some(start)).await?;
        }
        let positions = positions::read(&self.lease.store, &checkpoint).await?;
        let from = Resume { positions, start, max_page_records: config.commit.max_records };
        Ok(Some(Intake::start(
            source.clone(),
            from,
            self.normalizer.clone(),
            config.limits.batch_bytes(),
            stop.clone(),
        )))
    }

    /// Returns the new tables if the page shows that the schema has changed; it is then read again.
    async fn accept(&mut self, page: ParsedPage) -> Result<Option<Tables>> {
        let ParsedPage { mut parsed, records, positions, shards } = page;
        self.schema_watch.note(&mut parsed.unknown);
        if let Some(tables) = self.schema_watch.reconsider(self.pipeline).await? {
            return Ok(Some(tables));
        }
        self.make_room(records, bytes_of(&parsed)).await?;
        let Pipeline { config, clock, board, .. } = &self.pipeline;
        if let Some((shard, _)) = shards.first().filter(|_| records > 0) {
            self.progress.note_records(
                shard,
                &parsed,
                config.commit.allowed_lateness,
                clock.now(),
                &board.metrics,
            );
        }
        self.progress.note_reach(shards);
        if let Some(scans) = &mut self.scans {
            self.open.receipts.heartbeat =
                scans.note_markers(&parsed.markers).max(self.open.receipts.heartbeat);
        }
        board.metrics.records_read.inc_by(records as u64);
        board.metrics.rescued_values.inc_by(parsed.rescued);
        self.open.receipts.positions.extend(positions);
        self.open.add(parsed, Origin::Stream);
        self.make_room(1, 0).await.map(|()| None)
    }

    /// Commits the open batch if this much more would take it past a limit.
    pub async fn make_room(&mut self, records: usize, bytes: usize) -> Result<()> {
        let (config, open) = (&self.pipeline.config, &self.open);
        let overflows = open.records + records > config.commit.max_records
            || open.bytes + bytes > config.limits.batch_bytes();
        if overflows && open.records > 0 { self.commit().await } else { Ok(()) }
    }

    async fn meet_gap(&mut self, gap: Gap) -> Result<()> {
        if self.scans.is_none() {
            bail!(Stop::Attention(format!(
                "records are lost: {}. Add a [database] and the mirror repairs itself, or accept the loss with \
                 `dsql-mirror checkpoint reset`",
                gap.what
            )));
        }
        tracing::error!("records are lost: {}; scanning every table to repair the mirror", gap.what);
        self.want_full_scans((0..self.indexes.len()).collect(), Version::at(gap.until)).await
    }

    async fn chores(&mut self) -> Result<Option<End>> {
        if self.serve_requests().await? {
            self.commit().await?;
            return Ok(Some(End::Reset));
        }
        self.tend_scans().await?;
        if self.parking.has_ready() {
            self.commit().await?;
        }
        self.keep_sink_up(!self.progress.is_caught_up()).await?;
        self.report();
        Ok(None)
    }

    /// Returns whether the sink has more to do.
    pub async fn keep_sink_up(&mut self, is_behind: bool) -> Result<bool> {
        let outcome =
            self.pipeline.sink.upkeep(self.indexes.iter_mut().collect(), &self.writer, is_behind).await;
        match outcome {
            Err(error) if Stop::of(&error).is_some() => return Err(error),
            Err(ref error) => tracing::warn!("{error:#}; it will be tried again"),
            Ok(_) => {}
        }
        self.open_tables(usize::MAX).await?;
        Ok(outcome.unwrap_or(false))
    }

    fn is_finished(&self) -> bool {
        match &self.pipeline.until {
            Until::Stopped => false,
            Until::CaughtUp => {
                self.progress.caught_up_at().is_some() && !self.has_scans_left() && self.replays.is_empty()
            }
            served => served.is_served(&self.lease.manifest()),
        }
    }

    async fn finish(mut self) -> Result<End> {
        let is_drained = self.pipeline.until == Until::CaughtUp && !self.pipeline.stop.is_cancelled();
        while {
            self.commit().await?;
            self.parking.has_ready()
        } {}
        if is_drained {
            self.commit_everything().await?;
            while self.keep_sink_up(false).await? && !self.pipeline.stop.is_cancelled() {
                sleep(Duration::from_millis(5)).await;
            }
        }
        self.report();
        self.lease.collect().await?;
        let waiting = self.lease.manifest().parked.len();
        let unfinished = (waiting > 0 && is_drained).then(|| {
            Trouble::warning(
                format!("{waiting} chunked records still lack pieces"),
                "They are applied when the rest arrive.",
            )
        });
        self.pipeline.board.set_trouble("parked", unfinished);
        Ok(End::Finished)
    }
}

async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    if let Some(future) = future { future.await } else { std::future::pending().await }
}
