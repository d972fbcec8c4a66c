//! What every part of the holder needs, and none of them changes.

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{Pipeline, Until, history::Room};
use crate::{
    config::Config,
    model::{Clock, TableName, Version},
    observe::{Board, turning::stalled_after},
    platform::Gate,
    scan::SourceDatabase,
    sink::{Abilities, Sink, Writer},
    source::Source,
    state::Budget,
    store::Lease,
};

/// Of small tables. A large one counts for several.
pub const OPENINGS_AT_ONCE: usize = 64;

pub struct Context {
    pub config: Arc<Config>,
    pub source: Option<Arc<dyn Source>>,
    pub sink: Arc<dyn Sink>,
    pub abilities: Abilities,
    pub database: Option<Arc<dyn SourceDatabase>>,
    pub lease: Arc<Lease>,
    pub writer: Writer,
    /// Memory for all indexes.
    pub budget: Arc<Budget>,
    /// Memory for the versions that histories remember.
    pub recent: Arc<Room>,
    /// Memory for the tables that are being opened.
    pub openings: Gate,
    pub clock: Clock,
    pub board: Arc<Board>,
    pub until: Until,
    pub stop: CancellationToken,
}

impl Context {
    pub fn new(pipeline: &Pipeline, lease: &Arc<Lease>) -> Self {
        let Pipeline { config, source, sink, database, clock, board, until, stop, .. } = pipeline;
        let manifest = lease.manifest();
        Self {
            config: config.clone(),
            source: source.clone(),
            sink: sink.clone(),
            abilities: sink.abilities(),
            database: database.clone(),
            lease: lease.clone(),
            writer: Writer {
                mirror: manifest.mirror.clone(),
                epoch: manifest.epoch,
                seed: manifest.seed,
                clock: clock.clone(),
                lease: lease.clone(),
            },
            budget: Budget::new(config.limits.index_bytes(), config.limits.spill_folder.clone()),
            recent: Room::new(config.limits.recent_bytes()),
            openings: Gate::new(OPENINGS_AT_ONCE),
            clock: clock.clone(),
            board: board.clone(),
            until: until.clone(),
            stop: stop.clone(),
        }
    }

    pub fn can_scan(&self) -> bool {
        self.database.is_some()
    }

    /// Without a database, a scan that was once asked for never comes.
    pub fn awaits_scan(&self, table: &TableName) -> bool {
        self.can_scan() && self.lease.manifest().awaits_scan(table)
    }

    /// Versions above this are no real commit times. It follows the stream's clock too, so that ours may jump back.
    pub fn ceiling(&self, newest_read: Version) -> Version {
        let newest = newest_read.max(self.lease.manifest().main.checkpoint.newest);
        Version::ceiling(self.clock.now().max(newest.time()))
    }

    pub fn stalled_after(&self) -> Duration {
        stalled_after(self.config.commit.interval)
    }

    /// `what` held a commit time in the future, which an earlier release took at face value.
    pub fn note_healing(&self, what: &str) {
        tracing::warn!("{what} held a commit time in the future, and has been healed");
        // A scan cannot replace what Firehose has already delivered.
        if !(self.can_scan() && self.abilities.is_readable()) {
            self.lease.change().note_loss_to_the_future();
        }
    }
}
