//! Claims sink tables and rebuilds their indexes, and makes sure that each holds what we left in it.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};

use super::session::Session;
use crate::{
    model::{Changes, Column, Digest, Stop, TableSchema, Version},
    platform::{backoff, cpu},
    schema::classify,
    store::{Load, Manifest, TableState, ledger},
};

impl Session<'_> {
    /// Opens the tables whose index is not current, and returns whether there were any.
    pub async fn open_tables(&mut self, attempts: usize) -> Result<bool> {
        let stale: Vec<_> =
            (0..self.indexes.len()).filter(|&table| !self.indexes[table].is_current).collect();
        if stale.is_empty() {
            return Ok(false);
        }
        let mut delays = backoff().take(attempts - 1);
        while let Err(error) = self.open_in_sink(&stale).await {
            let Some(delay) = delays.next().filter(|_| Stop::of(&error).is_none()) else { return Err(error) };
            self.sink_failed(&error);
            tokio::time::sleep(delay).await;
        }
        self.pipeline.board.set_trouble("sink", None);
        for table in stale {
            self.finish_opening(table).await?;
        }
        self.lease.write().await.map(|()| true)
    }

    async fn open_in_sink(&mut self, tables: &[usize]) -> Result<()> {
        // Every table is checked before any is written, so that a refusal changes nothing.
        let checks: Vec<_> = tables
            .iter()
            .map(|&t| self.pipeline.sink.check(&self.indexes[t].table, &self.writer.mirror))
            .collect();
        let exists: Vec<_> = stream::iter(checks).buffered(8).try_collect().await?;
        reconcile(&mut self.lease.manifest(), self.normalizer.tables(), self.scans.is_some());
        for (&table, exists) in tables.iter().zip(exists) {
            if !exists {
                self.forget_sink_table(table);
            }
            self.note_columns(table)?;
            if !exists && !self.expects(table, Digest::default()) {
                self.meet_damage(table, "has been dropped", Digest::default()).await?;
            }
            self.indexes[table].clear();
        }
        let indexes = self
            .indexes
            .iter_mut()
            .enumerate()
            .filter_map(|(table, index)| tables.contains(&table).then_some(index));
        self.pipeline.sink.open(indexes.collect(), &self.writer).await
    }

    fn forget_sink_table(&self, table: usize) {
        let mut manifest = self.lease.manifest();
        let state = manifest.table(&self.indexes[table].table.name);
        (state.columns, state.retired) = Default::default();
        // The floor stood in for tombstones, so another must take its place.
        if state.floor.take().is_some() && self.scans.is_some() {
            state.load.want_full_scan(Version::BEFORE_ALL);
        }
    }

    /// Catches the changes to a column that a sink table's own schema does not show.
    fn note_columns(&self, table: usize) -> Result<()> {
        let (schema, mut manifest) = (&self.indexes[table].table, self.lease.manifest());
        let state = manifest.table(&schema.name);
        for Column { sink_name: name, sql_type, .. } in &schema.columns {
            let old = state.columns.entry(name.clone()).or_insert(sql_type.clone());
            if classify(old).0 != classify(sql_type).0 {
                let (target, advice) = (&schema.target, schema.new_target_advice());
                bail!(Stop::Usage(format!(
                    "column {name} of {target} was {old}, and the schema now makes it {sql_type}. {advice}"
                )));
            }
            if state.retired.contains(name) && self.scans.is_some() {
                state.load.want_full_scan(Version::BEFORE_ALL);
            } else if state.retired.contains(name) {
                tracing::warn!(
                    "column {name} of {} is back; rows that have not changed since it left still show its old values",
                    schema.name
                );
            }
        }
        state.retired = state
            .columns
            .keys()
            .filter(|name| schema.columns.iter().all(|c| c.sink_name != **name))
            .cloned()
            .collect();
        Ok(())
    }

    async fn finish_opening(&mut self, table: usize) -> Result<()> {
        let (schema, digest) = (self.indexes[table].table.clone(), self.indexes[table].digest);
        if !self.expects(table, digest) {
            self.meet_damage(
                table,
                "does not hold the rows that were committed: it was rolled back, recreated or edited",
                digest,
            )
            .await?;
        }
        let files = {
            let mut manifest = self.lease.manifest();
            let state = manifest.table(&schema.name);
            (state.digests, state.damaged) = (vec![digest], false);
            state.ledger.clone()
        };
        self.pending_deletes.retain(|changes| changes.table != table);
        let reads: Vec<_> = files.iter().map(|file| ledger::read(&self.lease.store, file)).collect();
        let (mut reads, index) = (stream::iter(reads).buffered(4), &mut self.indexes[table]);
        while let Some(tombstones) = reads.try_next().await? {
            cpu::in_place(|| index.load_tombstones(&tombstones))?;
        }
        let pending = cpu::in_place(|| index.finish_loading())?;
        if !pending.is_empty() {
            self.pending_deletes.push(Changes::from_tombstones(table, &schema, &pending));
        }
        index.is_current = true;
        tracing::info!(table = %schema.name, target = %schema.target, rows = index.rows, "opened");
        Ok(())
    }

    fn expects(&self, table: usize, digest: Digest) -> bool {
        let mut manifest = self.lease.manifest();
        let digests = &manifest.table(&self.indexes[table].table.name).digests;
        self.pipeline.sink.reader().is_none() || digests.is_empty() || digests.contains(&digest)
    }

    async fn meet_damage(&mut self, table: usize, what: &str, found: Digest) -> Result<()> {
        let schema = self.indexes[table].table.clone();
        if self.scans.is_none() {
            self.lease.update(|manifest| manifest.table(&schema.name).damaged = true).await?;
            bail!(Stop::Attention(format!(
                "sink table {} {what}. Add a [database] and the mirror repairs it. Or accept the table as it is with \
                 `dsql-mirror checkpoint reset`, which reads again what the stream still has. {}, and then reset",
                schema.target,
                schema.new_target_advice()
            )));
        }
        tracing::error!("sink table {} {what}; scanning the source to repair it", schema.target);
        self.want_full_scans(vec![table], Version(self.progress.newest.0 - 1)).await?;
        self.lease.manifest().table(&schema.name).digests = vec![found];
        Ok(())
    }
}

/// Brings the manifest's tables into line with those that are mirrored now.
fn reconcile(manifest: &mut Manifest, tables: &[std::sync::Arc<TableSchema>], can_scan: bool) {
    let mirrored: BTreeSet<_> = tables.iter().map(|table| table.name.to_string()).collect();
    let has_read = !manifest.checkpoint.positions.is_empty() || manifest.checkpoint.older_positions.is_some();
    for table in tables {
        let (name, target) = (table.name.to_string(), table.target.to_string());
        // A renamed source table that keeps its target keeps its state.
        let former =
            manifest.tables.iter().find(|(name, state)| state.target == target && !mirrored.contains(*name));
        let former = former.map(|(name, _)| name.clone());
        let mut has_missed = false;
        if let Some(former) = former.and_then(|former| manifest.tables.remove(&former))
            && let Some(detour) = manifest.tables.insert(name.clone(), former)
        {
            // It went to another target meanwhile. Its deletes from then still count.
            let state = manifest.table(&name);
            state.ledger.extend(detour.ledger);
            (state.horizon, has_missed) = (state.horizon.max(detour.horizon), true);
        }
        let state = manifest.table(&name);
        if (has_missed || state.target != target) && has_read && !can_scan {
            tracing::warn!(
                "{target} gets only changes from now on; `dsql-mirror checkpoint reset` reads the earlier ones that the stream still has"
            );
        }
        if state.target != target {
            // Tombstones are facts about the source. The rest belonged to the old sink table.
            let TableState { ledger, horizon, .. } = std::mem::take(state);
            *state = TableState {
                target,
                digests: vec![Digest::default()],
                ledger,
                horizon,
                ..TableState::default()
            };
        }
    }
    // Its changes pass unread meanwhile, so it needs a scan if it comes back.
    for (_, state) in manifest.tables.iter_mut().filter(|(name, _)| !mirrored.contains(*name)) {
        state.load = Load::default();
    }
}
