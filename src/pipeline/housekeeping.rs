//! Keeps the state store bounded: merges and expires tombstone files, and collects old files.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::{context::Context, progress::Progress, table::Roster};
use crate::{model::Time, store::ledger};

const COLLECT_EVERY: Duration = Duration::from_secs(30);
const CAUGHT_UP_WITHIN: Duration = Duration::from_secs(60);

pub struct Housekeeping {
    collected_at: Instant,
}

/// What was stored before this may expire. Nothing does while we are behind: the records
/// that it guards against may be waiting in the stream.
pub fn expired_before(context: &Context, main: &Progress) -> Option<Time> {
    let caught_up_at = main.caught_up_at().filter(|at| context.clock.since(*at) <= CAUGHT_UP_WITHIN)?;
    Some(caught_up_at - context.config.keep_tombstones)
}

impl Housekeeping {
    pub fn new() -> Self {
        Self { collected_at: Instant::now() }
    }

    /// Runs after a checkpoint.
    pub async fn run(&mut self, context: &Context, roster: &mut Roster, expired: Option<Time>) -> Result<()> {
        let lease = &context.lease;
        // A table that is being opened is reading its files.
        let open: Vec<_> =
            roster.iter().filter(|table| table.index().is_some()).map(|table| table.id()).collect();
        for id in open {
            let table = roster.get_mut(id);
            let files = lease.manifest().table(table.name()).ledger.clone();
            // One that is behind has yet to meet the records that its tombstones guard against.
            let expired = expired.filter(|_| table.is_following() && !table.has_rows_to_remove());
            if let Some(file) =
                files.iter().find(|file| expired.is_some_and(|expired| file.stored_at < expired))
            {
                let tombstones = ledger::read(&lease.store, file).await?;
                table.forget_tombstones(&tombstones)?;
                let newest = tombstones.iter().map(|(_, version)| *version).max();
                lease.change().expire_tombstones(table.name(), file, newest);
            } else if let Some(files) =
                ledger::due_for_merge(&files, context.config.keep_tombstones, context.clock.now())
            {
                let merged = ledger::merge(lease, &files).await?;
                lease.change().replace_tombstones(table.name(), &files, merged);
            }
            context.board.turning.note_turn();
        }
        if let Some(expired) = expired {
            lease.change().forget_chunks_before(expired);
        }
        if self.collected_at.elapsed() >= COLLECT_EVERY {
            self.collected_at = Instant::now();
            lease.collect().await?;
        }
        Ok(())
    }
}
