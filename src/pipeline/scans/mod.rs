//! Scans as the loop sees them. `planning` gives each its version, and `running` reads one table at
//! a time into the open batch.

mod planning;
mod running;
mod verifying;
mod watermarks;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;
pub use verifying::settled;
use verifying::verify_regularly;
use watermarks::Watermarks;

use super::{Pipeline, Until, session::Session};
use crate::{
    model::{Time, Version},
    normalize::Normalizer,
    scan::{Scanner, Step},
    state::Budget,
    store::{Load, Manifest},
};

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
        if let Some(scans) = &mut self.scans {
            scans.asked_at = None;
        }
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
}
