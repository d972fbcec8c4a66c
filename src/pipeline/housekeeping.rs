//! Keeps the state store bounded: merges and expires tombstone files, and collects old files.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::session::Session;
use crate::{
    model::Time,
    platform::cpu,
    store::ledger::{self, LedgerFile},
};

const COLLECT_EVERY: Duration = Duration::from_secs(30);
const CAUGHT_UP_WITHIN: Duration = Duration::from_secs(60);

impl Session<'_> {
    /// What was stored before this may expire. Nothing does while we are behind: the records
    /// that it guards against may be waiting in the stream.
    pub fn expired_before(&self) -> Option<Time> {
        let caught_up_at =
            self.progress.caught_up_at().filter(|at| self.pipeline.clock.since(*at) <= CAUGHT_UP_WITHIN)?;
        Some(caught_up_at - self.pipeline.config.keep_tombstones)
    }

    /// Runs after a checkpoint.
    pub async fn keep_house(&mut self) -> Result<()> {
        let (keep, now) = (self.pipeline.config.keep_tombstones, self.pipeline.clock.now());
        let expired = self.expired_before().filter(|_| self.pending_deletes.is_empty());
        let ledgers: Vec<_> = self
            .lease
            .manifest()
            .tables
            .iter()
            .map(|(name, state)| (name.clone(), state.ledger.clone()))
            .collect();
        for (table, files) in ledgers {
            if let Some(file) = files.iter().find(|file| Some(file.stored_at) < expired) {
                self.expire(&table, file).await?;
            } else if let Some(files) = ledger::due_for_merge(&files, keep, now) {
                let merged = ledger::merge(&self.lease, &files).await?;
                let mut manifest = self.lease.manifest();
                manifest.table(&table).ledger.retain(|file| !files.contains(file));
                manifest.table(&table).ledger.push(merged);
            }
        }
        self.lease.manifest().completed_chunks.retain(|_, completed_at| Some(*completed_at) >= expired);
        if self.collected_at.elapsed() >= COLLECT_EVERY {
            self.collected_at = Instant::now();
            self.lease.collect().await?;
        }
        Ok(())
    }

    async fn expire(&mut self, table: &str, file: &LedgerFile) -> Result<()> {
        let index = self.indexes.iter_mut().find(|index| index.table.name.to_string() == table);
        // A table that is not mirrored now may have deletes pending, and so keeps its tombstones.
        let Some(index) = index else { return Ok(()) };
        let tombstones = ledger::read(&self.lease.store, file).await?;
        cpu::in_place(|| index.forget_tombstones(&tombstones))?;
        // One write both drops them and raises the horizon.
        let mut manifest = self.lease.manifest();
        let state = manifest.table(table);
        state.ledger.retain(|other| other != file);
        state.horizon = state.horizon.max(tombstones.iter().map(|(_, version)| *version).max());
        Ok(())
    }
}
