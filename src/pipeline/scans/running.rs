//! Runs as many scans as there are connections, each as a task whose steps the loop takes into the open batch.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use futures::{
    FutureExt,
    future::{join_all, select_all},
};
use indicatif::HumanCount;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    model::{Fault, Kind, Next, TableId, TableName, TableSchema, Version},
    observe::{Trouble, span},
    pipeline::{context::Context, table::Table},
    platform::Pulse,
    scan::{Job, Range, Scanner, Step},
};

const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);
const ESTIMATE_WITHIN: Duration = Duration::from_secs(2);

pub struct Runner {
    context: Arc<Context>,
    scanner: Scanner,
    running: Vec<Running>,
    /// The table whose scan last failed, and when.
    failed: Option<(TableName, Instant)>,
}

struct Running {
    table: Arc<TableSchema>,
    is_lookback: bool,
    began: Instant,
    /// How many had been committed when it began.
    earlier_rows: u64,
    estimate: Option<u64>,
    pulse: Pulse,
    steps: mpsc::Receiver<Step>,
    task: AbortOnDropHandle<Result<()>>,
}

impl Running {
    async fn next(&mut self) -> Scanned {
        if let Some(step) = self.steps.recv().await {
            self.pulse.beat();
            return Scanned::Step(Box::new(step));
        }
        let outcome = (&mut self.task).await.unwrap_or_else(|error| Err(error.into()));
        Scanned::End(Ended { table: self.table.id, was_lookback: self.is_lookback, outcome })
    }
}

pub enum Scanned {
    Step(Box<Step>),
    End(Ended),
}

impl Scanned {
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::End(Ended { outcome: Err(_), .. }))
    }
}

pub struct Ended {
    pub(super) table: TableId,
    pub(super) was_lookback: bool,
    pub(super) outcome: Result<()>,
}

impl Runner {
    pub fn new(context: Arc<Context>, scanner: Scanner) -> Self {
        Self { context, scanner, running: Vec::new(), failed: None }
    }

    pub fn is_busy(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn is_running(&self, table: TableId) -> bool {
        self.running.iter().any(|running| running.table.id == table)
    }

    pub fn stop_if(&mut self, matches: impl Fn(&TableSchema) -> bool) {
        self.running.retain(|running| !matches(&running.table));
    }

    pub async fn next(&mut self) -> Scanned {
        if self.running.is_empty() {
            return std::future::pending().await;
        }
        let (scanned, at, _) =
            select_all(self.running.iter_mut().map(|running| running.next().boxed())).await;
        // The first that is ready wins, so this one goes to the back.
        let running = self.running.remove(at);
        if let Scanned::Step(_) = scanned {
            self.running.push(running);
        }
        scanned
    }

    pub async fn start_next(
        &mut self,
        mut tables: Vec<&Table>,
        lookbacks: &BTreeMap<TableId, Version>,
        newest: Version,
    ) {
        if self.failed.as_ref().is_some_and(|(_, at)| at.elapsed() < REST_AFTER_FAILURE) {
            return;
        }
        // Starting after the one that failed keeps it from holding up the others.
        tables.sort_by_key(|table| self.failed.as_ref().is_some_and(|(failed, _)| table.name() <= failed));
        let idle = tables.into_iter().filter_map(Table::schema).filter(|table| !self.is_running(table.id));
        let jobs = idle.filter_map(|table| {
            Some((table.clone(), self.job(table, lookbacks.get(&table.id).copied(), newest)?))
        });
        let free = self.scanner.sharing.connections - self.running.len();
        let starting: Vec<_> = jobs.take(free).map(|(table, job)| self.start(table, job)).collect();
        let started = join_all(starting).await;
        self.running.extend(started);
    }

    async fn start(&self, table: Arc<TableSchema>, job: Job) -> Running {
        let is_lookback = job.range.lookback.is_some();
        let earlier_rows = self.committed_rows(&table.name).unwrap_or(0);
        let mut estimate = None;
        if !is_lookback {
            let asking = timeout(ESTIMATE_WITHIN, self.scanner.database.estimate_rows(&table));
            estimate = asking.await.ok().and_then(|estimate| estimate.ok()?);
            tracing::info!(table = %table.name, version = job.version.0, rows_done = earlier_rows, estimate, "scanning");
        }
        let pulse = Pulse::default();
        let scanner = Scanner { pulse: pulse.clone(), ..self.scanner.clone() };
        let (out, steps) = mpsc::channel(1);
        let task = AbortOnDropHandle::new(tokio::spawn(async move { scanner.load(job, &out).await }));
        Running { table, is_lookback, began: Instant::now(), earlier_rows, estimate, pulse, steps, task }
    }

    /// `lookback` is the version of one that is due.
    fn job(&self, table: &TableSchema, lookback: Option<Version>, newest: Version) -> Option<Job> {
        let ceiling = self.context.ceiling(newest);
        let manifest = self.context.lease.manifest();
        let stored = manifest.table(&table.name);
        let load = stored.load.clone();
        if load.wanted.is_some() {
            return None;
        }
        let sets_lookback = table.lookback.is_some() && load.lookback_cursor.is_none();
        if let Some(scan) = load.running {
            let compares = scan.from.is_none() && !scan.is_first && self.scanner.reader.is_some();
            // The sink keeps too little of these to look a row up by, so every row must be met.
            let starts_over = compares
                && table.key_columns().any(|column| matches!(column.kind, Kind::Timetz | Kind::Interval));
            let range =
                Range { from: scan.from, after: scan.cursor.filter(|_| !starts_over), ..Range::default() };
            return Some(Job {
                table: table.id,
                version: scan.version,
                ceiling,
                range,
                compares,
                sets_lookback,
            });
        }
        // A scan since then may have raised the floor.
        let version = lookback?.max(stored.floor.unwrap_or(Version::BEFORE_ALL));
        let range = Range {
            lookback: Some((table.lookback.clone()?, load.lookback_cursor.unwrap_or_default())),
            ..Range::default()
        };
        Some(Job { table: table.id, version, ceiling, range, compares: false, sets_lookback })
    }

    fn committed_rows(&self, table: &TableName) -> Option<u64> {
        self.context.lease.manifest().table(table).load.running.as_ref().map(|scan| scan.rows)
    }

    pub fn note_end(&mut self, ended: Ended, table: &mut Table) -> Result<()> {
        let trouble = match ended.outcome {
            Ok(()) => None,
            Err(error) if !self.context.until.is_service() => {
                return table.fail(Fault { next: Next::Pause, ..Fault::of(&error) });
            }
            Err(error) => {
                self.failed = Some((table.name().clone(), Instant::now()));
                let remedy = "The scan resumes by itself. `dsql-mirror check` tries the database.";
                Some(Trouble::error(format!("{error:#}"), remedy))
            }
        };
        self.context.board.set_trouble(&format!("scan/{}", table.name()), trouble);
        Ok(())
    }

    pub fn describe(&self) -> BTreeMap<String, String> {
        self.running.iter().filter_map(|running| self.progress_of(running)).collect()
    }

    fn progress_of(&self, running: &Running) -> Option<(String, String)> {
        let rows = self.committed_rows(&running.table.name)?;
        let rate = rows.saturating_sub(running.earlier_rows) as f64 / running.began.elapsed().as_secs_f64();
        let rest = running.estimate.filter(|&estimate| estimate > rows && rate > 0.0).map(|estimate| {
            format!(" of about {}, {} left", HumanCount(estimate), span((estimate - rows) as f64 / rate))
        });
        Some((
            running.table.name.to_string(),
            format!("scanned {} rows{}", HumanCount(rows), rest.unwrap_or_default()),
        ))
    }

    pub fn silent_for(&self, limit: Duration) -> impl Iterator<Item = &TableName> {
        let silent = self.running.iter().filter(move |running| running.pulse.silence() >= limit);
        silent.map(|running| &running.table.name)
    }
}
