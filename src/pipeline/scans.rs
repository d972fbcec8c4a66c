//! When scans begin, at which version, and which runs next. One table is read at a time.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use futures::FutureExt;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Pipeline, Until,
    batch::bytes_of,
    session::Session,
    watermarks::{Watermarks, settled},
};
use crate::{
    model::{Kind, Origin, Start, Time, Version},
    normalize::Normalizer,
    observe::Trouble,
    scan::{Advance, Job, Range, Scanner, Step},
    state::Budget,
    store::{Load, Manifest, Scan, Wanted},
};

const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);
const LONG_WAIT: Duration = Duration::from_secs(120);

pub struct Scans {
    scanner: Scanner,
    watermarks: Option<Watermarks>,
    /// A version is needed that is newer than this moment.
    asked_at: Option<Time>,
    pub running: Option<Running>,
    /// When each table's lookback is next due.
    lookbacks: BTreeMap<usize, Instant>,
    /// Lookbacks that are due and have their version.
    ready: BTreeMap<usize, Version>,
    /// The table whose scan last failed, and when.
    failed: Option<(usize, Instant)>,
    _verifying: Option<AbortOnDropHandle<()>>,
}

pub struct Running {
    pub table: usize,
    pub began: (Instant, u64),
    pub estimate: Option<u64>,
    steps: mpsc::Receiver<Step>,
    task: AbortOnDropHandle<Result<()>>,
}

pub enum Scanned {
    Step(Box<Step>),
    End(Result<()>),
}

impl Scans {
    pub fn new(
        pipeline: &Pipeline,
        normalizer: &Arc<Normalizer>,
        budget: Arc<Budget>,
        mirror: &str,
    ) -> Option<Self> {
        let (database, config) = (pipeline.database.clone()?, pipeline.config.database.as_ref()?);
        let (reader, rows_per_second) = (pipeline.sink.reader(), config.rows_per_second);
        let scanner = Scanner {
            database: database.clone(),
            reader,
            normalizer: normalizer.clone(),
            budget,
            rows_per_second,
        };
        let is_verb = matches!(pipeline.until, Until::Served { .. });
        let with_lookback =
            normalizer.tables().iter().enumerate().filter(|(_, table)| table.lookback.is_some() && !is_verb);
        let verify_every =
            config.verify_every.filter(|_| pipeline.until == Until::Stopped && scanner.reader.is_some());
        Some(Self {
            watermarks: config
                .watermark_table
                .as_ref()
                .map(|_| Watermarks::start(pipeline, database, mirror.into())),
            asked_at: None,
            running: None,
            lookbacks: with_lookback.map(|(table, _)| (table, Instant::now())).collect(),
            ready: BTreeMap::new(),
            failed: None,
            _verifying: verify_every
                .map(|every| verify_regularly(pipeline, scanner.clone(), every, config.settle)),
            scanner,
        })
    }

    pub async fn next(&mut self) -> Scanned {
        let Some(running) = &mut self.running else { return std::future::pending().await };
        match running.steps.recv().await {
            Some(step) => Scanned::Step(Box::new(step)),
            None => Scanned::End((&mut running.task).await.unwrap_or_else(|error| Err(error.into()))),
        }
    }

    pub fn note_markers(&mut self, rows: &[(String, Version)]) -> Option<Version> {
        self.watermarks.as_mut()?.note(rows)
    }
}

impl Session<'_> {
    pub fn load_of(&self, table: usize) -> Load {
        self.lease.manifest().table(&self.indexes[table].table.name).load.clone()
    }

    /// A verb scans only the tables that it named.
    fn tables_to_scan(&self) -> Vec<usize> {
        let is_ours = |table: &usize| match &self.pipeline.until {
            Until::Served { tables, .. } => tables.contains(&self.indexes[*table].table.name.to_string()),
            _ => true,
        };
        (0..self.indexes.len()).filter(is_ours).collect()
    }

    pub fn has_scans_left(&self) -> bool {
        let Some(scans) = &self.scans else { return false };
        let is_unfinished = |load: Load| {
            load.is_busy()
                || !load.loaded
                || load.again_after.is_some_and(|after| self.progress.newest > after)
        };
        let has_lookback_left = !scans.ready.is_empty() || !scans.lookbacks.is_empty();
        scans.running.is_some()
            || has_lookback_left
            || (0..self.indexes.len()).any(|table| is_unfinished(self.load_of(table)))
    }

    pub async fn want_full_scans(&mut self, tables: Vec<usize>, after: Version) -> Result<()> {
        self.scans.iter_mut().for_each(|scans| scans.asked_at = None);
        let want = |manifest: &mut Manifest| {
            tables
                .into_iter()
                .for_each(|table| manifest.table(&self.indexes[table].table.name).load.want_full_scan(after));
        };
        self.lease.update(want).await
    }

    /// Stops the scan of a table that `matches`, and commits what it has read, so that its plan can change.
    pub async fn interrupt_scans(&mut self, matches: impl Fn(&str) -> bool) -> Result<()> {
        let Some(scans) = &mut self.scans else { return Ok(()) };
        scans.asked_at = None;
        scans.running.take_if(|running| matches(&self.indexes[running.table].table.name.to_string()));
        self.commit().await
    }

    pub async fn tend_scans(&mut self) -> Result<()> {
        let Some(scans) = &mut self.scans else { return Ok(()) };
        if let Some(watermarks) = &mut scans.watermarks {
            watermarks.check().await?;
        }
        if self.hold.as_ref().is_some_and(|hold| hold.is_recovering()) {
            return Ok(());
        }
        self.want_first_loads();
        if let Some(version) = self.version_if_needed() {
            self.begin_scans(version).await?;
        }
        self.start_next_scan().await
    }

    fn want_first_loads(&mut self) {
        let tables = self.tables_to_scan();
        let mut manifest = self.lease.manifest();
        let start = manifest.checkpoint.start.and_then(Start::time).map_or(Version(0), Version::at);
        for table in tables {
            let load = &mut manifest.table(&self.indexes[table].table.name).load;
            let is_first = !load.loaded && !matches!(self.pipeline.until, Until::Served { .. });
            let again = load.again_after.filter(|after| self.progress.newest > *after);
            if let Some(after) = again.or(is_first.then_some(start)).filter(|_| !load.is_busy()) {
                load.want_full_scan(after);
                self.scans.iter_mut().for_each(|scans| scans.asked_at = None);
            }
            // Whatever asked for it, a first load stands in for all that came before the start.
            if let Some(wanted) = load.wanted.as_mut().filter(|_| !load.loaded) {
                wanted.after = wanted.after.max(start);
            }
        }
    }

    /// A commit time seen on the stream that is as new as everything committed before it was asked for.
    fn version_if_needed(&mut self) -> Option<Version> {
        let is_wanted = self.tables_to_scan().into_iter().any(|table| self.load_of(table).wanted.is_some());
        let (scans, Pipeline { clock, board, .. }) = (self.scans.as_mut()?, &self.pipeline);
        if !is_wanted && scans.lookbacks.values().all(|due| *due > Instant::now()) {
            return None;
        }
        let asked_at = *scans.asked_at.get_or_insert_with(|| {
            scans.watermarks.iter().for_each(Watermarks::write_now);
            clock.now()
        });
        let is_caught_up = self.progress.caught_up_at() >= Some(asked_at);
        let version = match &scans.watermarks {
            Some(watermarks) => {
                watermarks.written_since(asked_at).map(|marker| marker.max(self.progress.newest))
            }
            None => is_caught_up.then_some(self.progress.newest),
        };
        let is_overdue = version.is_none() && is_caught_up && clock.since(asked_at) > LONG_WAIT;
        let remedy =
            "Check that the DSQL stream is ACTIVE and feeds this source, or unset database.watermark_table.";
        board.set_trouble(
            "marker",
            is_overdue.then(|| {
                Trouble::error("a row written to the watermark table has not come back on the stream", remedy)
            }),
        );
        version
    }

    async fn begin_scans(&mut self, version: Version) -> Result<()> {
        let wanted =
            self.tables_to_scan().into_iter().filter_map(|table| Some((table, self.load_of(table).wanted?)));
        let wanted: Vec<(usize, Wanted)> = wanted.collect();
        let names: Vec<_> =
            wanted.iter().map(|(table, _)| self.indexes[*table].table.name.to_string()).collect();
        self.interrupt_scans(|name| names.iter().any(|wanted| wanted == name)).await?;
        // Firehose cannot be read back, so its scans set no floor and delete nothing.
        let is_readable = self.pipeline.sink.reader().is_some();
        let begin = |manifest: &mut Manifest| {
            for (table, wanted) in wanted {
                let state = manifest.table(&self.indexes[table].table.name);
                // That commit may have found more to repair, which needs a newer version.
                if state.load.wanted.take_if(|now| *now == wanted).is_none() {
                    continue;
                }
                if wanted.from.is_none() {
                    state.floor = state.floor.max(is_readable.then_some(version));
                    state.load.again_after = (version <= wanted.after).then_some(wanted.after);
                }
                let is_first = self.indexes[table].rows == 0;
                state.load.running =
                    Some(Scan { version, from: wanted.from, is_first, cursor: None, rows: 0 });
            }
        };
        self.lease.update(begin).await?;
        if let Some(scans) = &mut self.scans {
            let due = scans.lookbacks.extract_if(.., |_, due| *due <= Instant::now());
            scans.ready.extend(due.map(|(table, _)| (table, version)));
        }
        Ok(())
    }

    async fn start_next_scan(&mut self) -> Result<()> {
        let Some(Scans { running: None, failed, .. }) = &self.scans else { return Ok(()) };
        let failed = *failed;
        if failed.is_some_and(|(_, at)| at.elapsed() < REST_AFTER_FAILURE) {
            return Ok(());
        }
        // Starting after the one that failed keeps it from holding up the others.
        let mut tables = self.tables_to_scan();
        tables.sort_by_key(|table| failed.is_some_and(|(failed, _)| *table <= failed));
        let Some((job, rows)) = tables.into_iter().find_map(|table| self.job(table)) else { return Ok(()) };
        // The scan must compare against a table that has no delete pending.
        if !self.pending_deletes.is_empty() {
            self.commit().await?;
        }
        let Some(scans) = &mut self.scans else { return Ok(()) };
        let (table, scanner, (out, steps)) = (job.table, scans.scanner.clone(), mpsc::channel(1));
        let (schema, mut estimate) = (&self.indexes[table].table, None);
        if job.range.lookback.is_none() {
            let asking = tokio::time::timeout(Duration::from_secs(2), scanner.database.estimate_rows(schema));
            estimate = asking.await.ok().and_then(|estimate| estimate.ok()?);
            tracing::info!(table = %schema.name, version = job.version.0, rows_done = rows, estimate, "scanning");
        }
        let task = AbortOnDropHandle::new(tokio::spawn(async move { scanner.load(job, &out).await }));
        scans.running = Some(Running { table, began: (Instant::now(), rows), estimate, steps, task });
        Ok(())
    }

    /// With the rows that it has already committed.
    fn job(&self, table: usize) -> Option<(Job, u64)> {
        let (load, schema, scans) = (self.load_of(table), &self.indexes[table].table, self.scans.as_ref()?);
        let sets_lookback = schema.lookback.is_some() && load.lookback_cursor.is_none();
        if let Some(scan) = load.running.filter(|_| load.wanted.is_none()) {
            let compares = scan.from.is_none() && !scan.is_first && scans.scanner.reader.is_some();
            // The sink keeps too little of these to look a row up by, so every row must be met.
            let starts_over = compares
                && schema.key_columns().any(|column| matches!(column.kind, Kind::Timetz | Kind::Interval));
            let range =
                Range { lookback: None, from: scan.from, after: scan.cursor.filter(|_| !starts_over) };
            return Some((Job { table, version: scan.version, range, compares, sets_lookback }, scan.rows));
        }
        let version = *scans.ready.get(&table).filter(|_| load.wanted.is_none())?;
        let range = Range {
            lookback: Some((schema.lookback.clone()?, load.lookback_cursor.unwrap_or_default())),
            ..Range::default()
        };
        // A scan since then may have raised the floor.
        let version = version.max(self.lease.manifest().table(&schema.name).floor.unwrap_or(version));
        Some((Job { table, version, range, compares: false, sets_lookback }, 0))
    }

    pub async fn accept_scanned(&mut self, scanned: Scanned) -> Result<()> {
        let outcome = match scanned {
            Scanned::End(outcome) => outcome,
            Scanned::Step(step) => {
                let rows = step.parsed.changes.iter().map(|changes| changes.keys.len()).sum();
                self.make_room(rows, bytes_of(&step.parsed)).await?;
                self.pipeline.board.metrics.rescued_values.inc_by(step.parsed.rescued);
                self.open.add(step.parsed, Origin::Scan);
                self.open.advances.extend(step.advance.map(|advance| (step.table, advance)));
                return Ok(());
            }
        };
        let Some(table) = self.scans.as_mut().and_then(|scans| Some(scans.running.take()?.table)) else {
            return Ok(());
        };
        let was_lookback = self.load_of(table).running.is_none();
        self.commit().await?;
        let (Some(scans), schema) = (&mut self.scans, &self.indexes[table].table) else { return Ok(()) };
        let is_service = self.pipeline.until == Until::Stopped;
        let trouble = match outcome {
            Ok(()) => {
                if was_lookback && scans.ready.remove(&table).is_some() && is_service {
                    scans.lookbacks.extend(
                        schema.lookback.as_ref().map(|lookback| (table, Instant::now() + lookback.every)),
                    );
                }
                None
            }
            Err(error) if !is_service => return Err(error),
            Err(error) => {
                scans.failed = Some((table, Instant::now()));
                Some(Trouble::error(
                    format!("{error:#}"),
                    "The scan resumes by itself. `dsql-mirror check` tries the database.",
                ))
            }
        };
        self.pipeline.board.set_trouble(&format!("scan/{}", schema.name), trouble);
        self.start_next_scan().await
    }

    /// Step 4.
    pub fn note_advance(&self, manifest: &mut Manifest, table: usize, advance: Advance) {
        let name = &self.indexes[table].table.name;
        let load = &mut manifest.table(name).load;
        match (advance, &mut load.running) {
            (Advance::Lookback(cursor), _) => load.lookback_cursor = Some(cursor),
            (Advance::Page { last, rows }, Some(scan)) => {
                (scan.cursor, scan.rows) = (Some(last), scan.rows + rows);
                self.pipeline.board.metrics.scanned_rows.inc_by(rows);
            }
            (Advance::Done, Some(scan)) => {
                tracing::info!(table = %name, rows = scan.rows, "scanned");
                (load.loaded, load.running) = (true, None);
            }
            (_, None) => {}
        }
    }
}

fn verify_regularly(
    pipeline: &Pipeline,
    scanner: Scanner,
    every: Duration,
    settle: Duration,
) -> AbortOnDropHandle<()> {
    let (store, clock, board) = (pipeline.store.clone(), pipeline.clock.clone(), pipeline.board.clone());
    AbortOnDropHandle::new(tokio::spawn(async move {
        let wait = || settled(store.clone(), clock.clone(), settle).boxed();
        loop {
            tokio::time::sleep(every).await;
            for (table, schema) in scanner.normalizer.tables().iter().enumerate() {
                let name = schema.name.to_string();
                if board.status().tables.iter().any(|table| table.name == name && !table.complete) {
                    continue;
                }
                match scanner
                    .verify(table, &wait, &mut |_, _| Ok(()))
                    .await
                    .map(|verdict| verdict.differences())
                {
                    Ok(wrong) => {
                        board.metrics.verify_differences.with_label_values(&[&name]).set(wrong as f64);
                        let trouble = Trouble::error(
                            format!("{wrong} rows of {name} differ from the source"),
                            format!("dsql-mirror verify --repair {name}"),
                        );
                        board.set_trouble(&format!("verify/{name}"), (wrong > 0).then_some(trouble));
                    }
                    Err(error) => tracing::warn!("cannot verify {name}: {error:#}"),
                }
            }
        }
    }))
}
