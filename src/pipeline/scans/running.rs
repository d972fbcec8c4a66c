//! Runs one scan at a time, as a task whose steps the loop takes into the open batch.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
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
    running: Option<Running>,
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
        Self { context, scanner, running: None, failed: None }
    }

    pub fn table(&self) -> Option<&TableSchema> {
        self.running.as_ref().map(|running| &*running.table)
    }

    pub fn stop_if(&mut self, matches: impl Fn(&TableSchema) -> bool) {
        self.running.take_if(|running| matches(&running.table));
    }

    pub async fn next(&mut self) -> Scanned {
        let Some(running) = &mut self.running else { return std::future::pending().await };
        if let Some(step) = running.steps.recv().await {
            running.pulse.beat();
            return Scanned::Step(Box::new(step));
        }
        let outcome = (&mut running.task).await.unwrap_or_else(|error| Err(error.into()));
        let ended = Ended { table: running.table.id, was_lookback: running.is_lookback, outcome };
        self.running = None;
        Scanned::End(ended)
    }

    pub async fn start_next(
        &mut self,
        mut tables: Vec<&Table>,
        lookbacks: &BTreeMap<TableId, Version>,
        newest: Version,
    ) {
        let is_resting = self.failed.as_ref().is_some_and(|(_, at)| at.elapsed() < REST_AFTER_FAILURE);
        if self.running.is_some() || is_resting {
            return;
        }
        // Starting after the one that failed keeps it from holding up the others.
        tables.sort_by_key(|table| self.failed.as_ref().is_some_and(|(failed, _)| table.name() <= failed));
        let mut schemas = tables.into_iter().filter_map(Table::schema);
        let next = schemas.find_map(|table| {
            Some((table.clone(), self.job(table, lookbacks.get(&table.id).copied(), newest)?))
        });
        let Some((table, job)) = next else { return };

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
        self.running = Some(Running {
            table,
            is_lookback,
            began: Instant::now(),
            earlier_rows,
            estimate,
            pulse,
            steps,
            task,
        });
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
                Range { lookback: None, from: scan.from, after: scan.cursor.filter(|_| !starts_over) };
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

    pub fn describe(&self) -> Option<(String, String)> {
        let running = self.running.as_ref()?;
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

    pub fn silent_for(&self, limit: Duration) -> Option<&TableName> {
        self.running
            .as_ref()
            .filter(|running| running.pulse.silence() >= limit)
            .map(|running| &running.table.name)
    }
}
