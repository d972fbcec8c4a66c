//! Makes each key's newest version in a history equal its row in the table, by adding to the history. Seeding is the
//! case of an empty one. It is part of opening the table, so nothing else writes either, and it can be repeated.

use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use arrow_array::RecordBatch;
use futures::{StreamExt, TryStreamExt};

use super::{Addition, History};
use crate::{
    model::{Changes, Op, TableSchema, Version, versions_of},
    pipeline::context::Context,
    platform::{Pulse, cpu},
    scan::fingerprints,
    sink::{Cuts, Outcome, RowStream, Selection},
    state::{Entry, Index, Newest, Rank, Slot, TableIndex, Winner},
    store::Agreement,
};

/// Other tables' commits wait for one of these.
const ROWS_A_SHARED_COMMIT: usize = 20_000;
const ATTEMPTS: usize = 3;

pub struct Alignment<'a> {
    context: &'a Context,
    index: &'a TableIndex,
    history: &'a mut History,
    pulse: &'a Pulse,
    /// Set if a finished scan has shown the table to be right as of this version.
    scanned_at: Option<Version>,
    /// Set if rows may have been deleted while the history was not written, so long ago that no tombstone is left.
    horizon: Option<Version>,
    /// Each key's newest version, with a fingerprint of its row or with a tombstone.
    latest: Index,
    unwritten: Vec<Changes>,
    restated: Vec<Changes>,
}

impl<'a> Alignment<'a> {
    pub fn new(
        context: &'a Context,
        index: &'a TableIndex,
        history: &'a mut History,
        pulse: &'a Pulse,
    ) -> Self {
        let manifest = context.lease.manifest();
        let stored = manifest.table(&index.table.name);
        Self {
            context,
            index,
            history,
            pulse,
            scanned_at: stored.floor.filter(|_| !manifest.awaits_scan(&index.table.name)),
            horizon: stored.horizon.filter(|_| stored.agreement() == Agreement::Unseeded),
            latest: Index::new(&context.budget),
            unwritten: Vec::new(),
            restated: Vec::new(),
        }
    }

    /// Returns rows that both must get at the scan's version: the scan found them right, and the history has since
    /// got a version that lies between theirs and the scan's.
    pub async fn run(mut self) -> Result<Vec<Changes>> {
        if self.history.newest.is_some() {
            self.go_through_history().await?;
        }
        if self.index.rows > 0 {
            let mut batches = self.read(&self.index.table, &Selection::default()).await?;
            while let Some(rows) = batches.try_next().await? {
                cpu::in_place(|| self.compare_rows(&rows))?;
                self.write_if_full().await?;
            }
        }
        self.write().await?;
        Ok(self.restated)
    }

    async fn read(&self, table: &Arc<TableSchema>, selection: &Selection) -> Result<RowStream> {
        let reader = self.context.abilities.reader.as_ref().context("this sink cannot be read back")?;
        let batches =
            reader.select(table, selection).await?.with_context(|| format!("{} is gone", table.target))?;
        let pulse = self.pulse.clone();
        Ok(batches.inspect(move |_| pulse.beat()).boxed())
    }

    async fn go_through_history(&mut self) -> Result<()> {
        let Context { writer, budget, .. } = self.context;
        let history = self.history.table.clone();
        let brief = Selection { columns: Some(Newest::columns(&history)), ..Selection::default() };
        let newest = Newest::among(self.read(&history, &brief).await?, &history, writer.seed, budget).await?;
        let mut batches = self.read(&history, &Selection::default()).await?;
        while let Some(rows) = batches.try_next().await? {
            cpu::in_place(|| self.compare_versions(&rows, &newest))?;
            self.write_if_full().await?;
        }
        Ok(())
    }

    /// Notes each key's newest version, and adds a delete for a key that the table no longer has.
    fn compare_versions(&mut self, rows: &RecordBatch, newest: &Newest) -> Result<()> {
        let table = &self.index.table;
        let (keys, ranks) = newest.rank(rows)?;
        let deletes = self.history.table.deletes_among(rows);
        let rows = table.without_history_columns(rows);
        let prints = fingerprints(table, &rows, self.context.writer.seed);
        let indexed = self.index.keys.get_all(&keys)?;
        let mut latest = Vec::new();
        let mut gone = Vec::new();
        for row in (0..keys.len()).filter(|&row| ranks[row] == Rank::Newest) {
            let Entry { version, slot } = prints[row];
            latest.push((
                keys[row],
                Entry { version, slot: if deletes[row] { Slot::TOMBSTONE } else { slot } },
            ));
            if !deletes[row] && indexed[row].is_none_or(|entry| !entry.is_live()) {
                // With none of these, the table has yet to get the row.
                let deleted_by = [indexed[row].map(|entry| entry.version), self.scanned_at, self.horizon];
                gone.extend(deleted_by.into_iter().flatten().find(|by| *by >= version).map(|by| (row, by)));
            }
        }
        self.latest.put_all(latest)?;
        self.unwritten.push(Changes::restated(table, Op::Delete, &rows, &keys, &gone));
        Ok(())
    }

    /// Adds each row of the table that is not its key's newest version.
    fn compare_rows(&mut self, rows: &RecordBatch) -> Result<()> {
        let (table, seed) = (&self.index.table, self.context.writer.seed);
        let keys = table.keys_of(rows, seed);
        let latest = self.latest.get_all(&keys)?;
        let indexed = self.index.keys.get_all(&keys)?;
        let prints =
            if latest.iter().any(Option::is_some) { fingerprints(table, rows, seed) } else { Vec::new() };
        let mut lacking = Vec::new();
        let mut overtaken = Vec::new();
        for (row, version) in versions_of(rows).enumerate() {
            // It is a second row for its key, or has no real commit time.
            if indexed[row].is_none_or(|entry| entry.version != version) || version > self.index.ceiling {
                continue;
            }
            match latest[row] {
                Some(newer) if newer.version > version => {
                    overtaken.extend(self.scanned_at.filter(|at| *at >= newer.version).map(|at| (row, at)));
                }
                Some(entry) if entry == prints[row] => {}
                _ => lacking.push((row, version)),
            }
        }
        self.unwritten.push(Changes::restated(table, Op::Update, rows, &keys, &lacking));
        // Any that are left over are found by the next alignment.
        if !overtaken.is_empty() && bytes_of(&self.restated) < self.room() {
            self.restated.push(Changes::restated(table, Op::Update, rows, &keys, &overtaken));
        }
        Ok(())
    }

    fn room(&self) -> usize {
        self.context.config.limits.batch_bytes() / 4
    }

    async fn write_if_full(&mut self) -> Result<()> {
        self.unwritten.retain(|changes| !changes.keys.is_empty());
        let rows: usize = self.unwritten.iter().map(|changes| changes.keys.len()).sum();
        let is_full = bytes_of(&self.unwritten) >= self.room()
            || (self.context.abilities.commits_together && rows >= ROWS_A_SHARED_COMMIT);
        if is_full { self.write().await } else { Ok(()) }
    }

    async fn write(&mut self) -> Result<()> {
        let Context { sink, writer, clock, lease, board, .. } = self.context;
        let parts = std::mem::take(&mut self.unwritten);
        let all: Vec<_> =
            parts.iter().zip(0..).flat_map(|(changes, part)| Winner::each_of(changes, part)).collect();
        if all.is_empty() {
            return Ok(());
        }
        let (merge, addition) = self.history.append(&parts, all, clock.now());
        let merges = [merge];
        for _ in 0..ATTEMPTS {
            // What is published stays as it is.
            let every_table = lease.manifest().readings().map(|(_, it)| it.checkpoint.cut).min().flatten();
            match sink.commit(&merges, Cuts { these_tables: None, every_table }, writer).await?.remove(0) {
                Outcome::Applied(_) => {
                    self.history.note(Addition { unindexed: Some(addition.newest), ..addition }, &merges[0]);
                    board.metrics.history_versions.inc_by(merges[0].winners.len() as u64);
                    return Ok(());
                }
                Outcome::NotApplied(error) | Outcome::Unknown(error) | Outcome::Stale(error) => {
                    return Err(error);
                }
                Outcome::Again | Outcome::Moved(_) | Outcome::Refused(_) => {}
            }
        }
        bail!("{} would not take the rows of {}", self.history.table.target, self.index.table.target)
    }
}

fn bytes_of(parts: &[Changes]) -> usize {
    parts.iter().map(Changes::bytes).sum()
}
