//! Starts the next scan, takes its rows into the open batch, and records how far it has got.

use std::time::Duration;

use anyhow::Result;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{Running, Scanned, Scans};
use crate::{
    model::{Kind, Origin},
    observe::Trouble,
    pipeline::{Until, batch::bytes_of, session::Session},
    scan::{Advance, Job, Range},
    store::Manifest,
};

const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);

impl Session<'_> {
    pub(super) async fn start_next_scan(&mut self) -> Result<()> {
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
