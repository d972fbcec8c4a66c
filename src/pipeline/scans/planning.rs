//! Which tables need a scan, and the version at which each begins.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::time::Instant;

use super::watermarks::Watermarks;
use crate::{
    model::{TableId, Time, Version},
    observe::Trouble,
    pipeline::{
        Until,
        context::Context,
        progress::Progress,
        table::{Roster, Table},
    },
    scan::Scanner,
    store::{Doubt, ScanStart, Wanted},
};

const LONG_WAIT: Duration = Duration::from_secs(120);

pub struct Planner {
    context: Arc<Context>,
    watermarks: Option<Watermarks>,
    /// These scans need a version that is newer than this moment.
    asked: Option<(Time, BTreeMap<TableId, Wanted>)>,
    /// The last of those moments that [`Self::is_newly_answered`] has told of.
    answered: Option<Time>,
    /// When each table's lookback is next due.
    lookbacks: BTreeMap<TableId, Instant>,
    /// Lookbacks that are due and have their version.
    ready: BTreeMap<TableId, Version>,
}

/// Scans that have their version.
pub struct Plan {
    version: Version,
    wanted: BTreeMap<TableId, Wanted>,
    lookbacks: Vec<TableId>,
}

impl Plan {
    pub fn replaces_scan_of(&self, table: TableId) -> bool {
        self.wanted.contains_key(&table)
    }
}

impl Planner {
    pub fn new(context: Arc<Context>, scanner: &Scanner, has_watermark_table: bool) -> Self {
        let is_verb = matches!(context.until, Until::Served { .. });
        let with_lookback =
            scanner.normalizer.tables().iter().filter(|table| table.lookback.is_some() && !is_verb);
        let watermarks = has_watermark_table.then(|| {
            let database = scanner.database.clone();
            let mirror = context.writer.mirror.clone();
            let write = move |kind, data: String| {
                let database = database.clone();
                let mirror = mirror.clone();
                async move { database.mark(&mirror, kind, &data).await }
            };
            let worker = context.lease.manifest().writer.clone();
            Watermarks::start(worker, context.clock.clone(), context.board.clone(), write)
        });
        let lookbacks = with_lookback.map(|table| (table.id, Instant::now())).collect();
        Self { context, watermarks, asked: None, answered: None, lookbacks, ready: BTreeMap::new() }
    }

    pub fn note_markers(&mut self, rows: &[(String, Version)]) -> Option<Version> {
        self.watermarks.as_mut()?.note(rows)
    }

    /// Fails if the watermark table can never be written.
    pub async fn check_watermarks(&mut self) -> Result<()> {
        if let Some(watermarks) = &mut self.watermarks { watermarks.check().await } else { Ok(()) }
    }

    /// None until some of `tables` need a scan, and the stream has given a version for it.
    pub fn plan(&mut self, tables: &[&Table], progress: &Progress) -> Option<Plan> {
        let Context { lease, until, .. } = &*self.context;
        let mut wanted = BTreeMap::new();
        let mut lookbacks = Vec::new();
        for table in tables {
            lease.change().want_due_scan(
                table.name(),
                !matches!(until, Until::Served { .. }),
                progress.newest(),
            );
            wanted.extend(
                lease.manifest().table(table.name()).load.wanted.clone().map(|scan| (table.id(), scan)),
            );
            if self.lookbacks.get(&table.id()).is_some_and(|due| *due <= Instant::now()) {
                lookbacks.push(table.id());
            }
        }
        if wanted.is_empty() && lookbacks.is_empty() {
            self.asked = None;
            self.context.board.set_trouble("marker", None);
            return None;
        }
        let version = self.version_for(&wanted, progress)?;
        let is_too_early =
            |table: &&Table| wanted.contains_key(&table.id()) && self.is_too_early(table, version);
        if tables.iter().any(is_too_early) {
            return None;
        }
        self.asked = None;
        Some(Plan { version, wanted, lookbacks })
    }

    /// A busy stream is past a migration within moments. Waiting for that saves a second scan.
    fn is_too_early(&self, table: &Table, version: Version) -> bool {
        let Context { config, lease, clock, until, .. } = &*self.context;
        let is_fresh = |doubt: Doubt| {
            doubt.scanned_at.is_none()
                && version < doubt.until
                && clock.since(doubt.until.time()) < config.commit.allowed_lateness
        };
        until.is_service()
            && self.watermarks.is_none()
            && lease.manifest().table(table.name()).doubt.is_some_and(is_fresh)
    }

    /// A commit time seen on the stream that is as new as everything committed before it was asked for.
    fn version_for(&mut self, wanted: &BTreeMap<TableId, Wanted>, progress: &Progress) -> Option<Version> {
        let Context { clock, board, .. } = &*self.context;
        self.asked.take_if(|(_, asked)| wanted.iter().any(|(id, scan)| asked.get(id) != Some(scan)));
        let ask = || (self.watermarks.as_ref().map_or_else(|| clock.now(), Watermarks::ask), wanted.clone());
        let &mut (asked_at, _) = self.asked.get_or_insert_with(ask);
        let is_caught_up = progress.caught_up_at().is_some_and(|at| at >= asked_at);
        let version = self.version_since(asked_at, progress);
        let is_overdue = version.is_none() && is_caught_up && clock.since(asked_at) > LONG_WAIT;
        let trouble = Trouble::error(
            "a row written to the watermark table has not come back on the stream",
            "Check that the DSQL stream is ACTIVE and feeds this source, or unset database.watermark_table.",
        );
        board.set_trouble("marker", is_overdue.then_some(trouble));
        version
    }

    fn version_since(&self, asked_at: Time, progress: &Progress) -> Option<Version> {
        match &self.watermarks {
            Some(watermarks) => {
                watermarks.written_since(asked_at).map(|marker| marker.max(progress.newest()))
            }
            None => progress.caught_up_at().filter(|at| *at >= asked_at).map(|_| progress.newest()),
        }
    }

    /// True once, when the stream has given the version that scans are waiting for.
    pub fn is_newly_answered(&mut self, progress: &Progress) -> bool {
        let Some((asked_at, _)) = self.asked else { return false };
        self.version_since(asked_at, progress).is_some() && self.answered.replace(asked_at) != Some(asked_at)
    }

    pub async fn begin(&mut self, Plan { version, wanted, lookbacks }: Plan, roster: &Roster) -> Result<()> {
        let Context { lease, abilities, .. } = &*self.context;
        for (id, wanted) in wanted {
            let table = roster.get(id);
            let Some(index) = table.index().filter(|_| table.is_following()) else { continue };
            // Firehose cannot be read back, so its scans set no floor and delete nothing.
            let sets_floor = abilities.is_readable();
            let start = ScanStart {
                version,
                is_marked: self.watermarks.is_some(),
                sets_floor,
                is_first: index.rows == 0,
            };
            lease.change().begin_scan(table.name(), wanted, start);
        }
        lease.write().await?;
        for id in lookbacks {
            self.lookbacks.remove(&id);
            self.ready.insert(id, version);
        }
        Ok(())
    }

    pub fn ready_lookbacks(&self) -> &BTreeMap<TableId, Version> {
        &self.ready
    }

    pub fn has_lookback(&self, table: TableId) -> bool {
        self.ready.contains_key(&table) || self.lookbacks.contains_key(&table)
    }

    /// Its lookback is done. Only the service makes another.
    pub fn note_lookback(&mut self, table: &Table) {
        self.ready.remove(&table.id());
        let lookback = table.schema().and_then(|schema| schema.lookback.as_ref());
        if let Some(lookback) = lookback.filter(|_| self.context.until.is_service()) {
            self.lookbacks.insert(table.id(), Instant::now() + lookback.every);
        }
    }
}
