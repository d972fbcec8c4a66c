//! Brings tables that stopped back to the main lane, one place at a time.
//!
//! A second lane reads from the place and commits, until it has caught up with the stream. Then it *joins*: from that
//! moment it is given what the main lane passes over for its tables. Once it has caught up again, it has all that was
//! passed over before and since. It hands that to the main lane, which closes the place when it has committed it.

use std::sync::Arc;

use anyhow::Result;
use tokio::time::Instant;

use super::{
    batch::bytes_of,
    context::Context,
    lane::Lane,
    table::{Roster, Table},
};
use crate::{
    model::{Fault, Position, Stop, TableId, Time, Version},
    normalize::Parsed,
    source::Gap,
    store::{LaneId, Lease, PlaceId, positions},
};

pub const REMEDY_FOR_LOSS: &str = "Add a [database] and restart, and the mirror repairs the table. Or accept the \
    loss with `dsql-mirror checkpoint reset`.";

pub struct CatchUp {
    context: Arc<Context>,
    place: PlaceId,
    tables: Vec<TableId>,
    lane: Lane,
    phase: Phase,
}

enum Phase {
    /// It may join once it has been caught up since this time.
    Reading(Time),
    Joined {
        at: Time,
        passed_over: Box<Parsed>,
    },
}

pub enum Due {
    Nothing,
    Commit,
    /// After a commit, so that a table that still fails does so here and not on the main lane.
    Join,
    HandOver,
}

impl CatchUp {
    /// For the oldest place that has a table which can be written.
    pub async fn start(context: &Arc<Context>, roster: &mut Roster, main: &Lane) -> Result<Option<Self>> {
        let lease = &context.lease;
        let places = roster.iter().filter(|table| table.is_writable()).filter_map(Table::place);
        let Some(place) = places.filter(|place| !main.is_closing(*place)).min().filter(|_| main.is_reading())
        else {
            return Ok(None);
        };
        let (ready, others): (Vec<_>, Vec<_>) =
            roster.iter().filter(|table| table.place() == Some(place)).partition(|table| table.is_writable());
        let tables: Vec<_> = ready.into_iter().map(Table::id).collect();
        let others: Vec<_> = others.into_iter().map(|table| table.name().clone()).collect();
        lease.change().split_place(place, &others);

        if let Some(what) = loss_of(lease, place) {
            if !context.can_scan() {
                return pause_for_loss(roster, &tables, &what).map(|()| None);
            }
            tracing::error!("records are lost: {what}; scanning the tables that lack them");
            lease.change().scan_for_loss(place, Version::at(context.clock.now()));
        }
        tracing::info!(tables = tables.len(), first = %roster.get(tables[0]).name(), "catching up");
        let phase = Phase::Reading(context.clock.now());
        let normalizer = Arc::new(main.normalizer().only(&tables));
        let lane = Lane::start(context.clone(), LaneId::Place(place), normalizer).await?;
        Ok(Some(Self { context: context.clone(), place, tables, lane, phase }))
    }

    pub fn lane(&mut self) -> &mut Lane {
        &mut self.lane
    }

    /// A shard that has sent it nothing since this moment.
    pub fn silent_since(&self, moment: Instant) -> Option<&str> {
        self.lane.progress().silent_since(moment).filter(|_| self.lane.started_at() < moment)
    }

    pub fn is_joined(&self) -> bool {
        matches!(self.phase, Phase::Joined { .. })
    }

    /// If not, it is dropped. What it has not committed is read again by the next.
    pub fn can_go_on(&self, roster: &Roster) -> bool {
        let is_ours =
            |&id: &TableId| roster.get(id).is_writable() && roster.get(id).place() == Some(self.place);
        self.lane.is_reading()
            && self.tables.iter().all(is_ours)
            && loss_of(&self.context.lease, self.place).is_none()
    }

    pub fn due(&self, main: &Lane) -> Due {
        let has_caught_up_since =
            |time: &Time| self.lane.progress().caught_up_at().is_some_and(|at| at >= *time);
        // A table must not go back to an earlier cut.
        let has_main_passed = main
            .hold()
            .zip(self.lane.hold())
            .is_none_or(|(main, ours)| main.published() >= ours.furthest_cut());
        match &self.phase {
            _ if self.lane.is_full() => Due::Commit,
            Phase::Joined { at, .. } if has_caught_up_since(at) && has_main_passed => Due::HandOver,
            Phase::Joined { .. } => Due::Nothing,
            Phase::Reading(since) if has_caught_up_since(since) => Due::Join,
            Phase::Reading(_) if self.lane.has_whole_chunks() || Instant::now() >= self.lane.seal_at() => {
                Due::Commit
            }
            Phase::Reading(_) => Due::Nothing,
        }
    }

    pub fn join(&mut self) {
        self.phase = Phase::Joined { at: self.context.clock.now(), passed_over: Box::default() };
    }

    /// Drops what the main lane has passed over. It will read those changes itself.
    pub fn unjoin(&mut self) {
        if self.is_joined() {
            self.phase = Phase::Reading(self.context.clock.now());
        }
    }

    /// `new` is all that the main lane has just passed over.
    pub fn note_passed_over(&mut self, new: Parsed) {
        let Phase::Joined { passed_over, .. } = &mut self.phase else { return };
        passed_over
            .changes
            .extend(new.changes.into_iter().filter(|changes| self.tables.contains(&changes.table)));
        passed_over.misfits.add(new.misfits);
        if bytes_of(passed_over) > self.context.config.limits.batch_bytes() {
            self.unjoin();
        }
    }

    pub async fn hand_over(self, main: &mut Lane) -> Result<()> {
        let Phase::Joined { passed_over, .. } = self.phase else {
            unreachable!("it is due only once joined")
        };
        tracing::info!(tables = self.tables.len(), "caught up");
        main.take_over(self.lane, self.place, *passed_over).await
    }

    pub async fn meet_gap(&self, gap: Gap, roster: &mut Roster) -> Result<()> {
        if !self.context.can_scan() {
            return pause_for_loss(roster, &self.tables, &gap.what);
        }
        tracing::error!("records are lost: {}; scanning the tables that lack them", gap.what);
        let names = self.tables.iter().map(|&id| roster.get(id).name());
        self.context.lease.change().want_full_scans(names, Version::at(gap.until));
        self.context.lease.write().await
    }

    /// Its read of the source has failed.
    pub fn fail(self, error: anyhow::Error, roster: &mut Roster) -> Result<()> {
        let fault = Fault::of(&error.context("cannot read the source again"));
        self.tables.iter().try_for_each(|&id| roster.get_mut(id).fail(fault.clone()))
    }
}

pub fn loss_of(lease: &Lease, place: PlaceId) -> Option<String> {
    lease.manifest().place(place)?.lost.clone()
}

fn pause_for_loss(roster: &mut Roster, tables: &[TableId], what: &str) -> Result<()> {
    let fault =
        Fault::pausing(Stop::Attention(format!("records are lost: {what}"))).with_remedy(REMEDY_FOR_LOSS);
    tables.iter().try_for_each(|&id| roster.get_mut(id).fail(fault.clone()))
}

/// A second read cannot tell that a file which it has never seen is gone, so the main lane notes that for it.
pub async fn note_vanished_files(lease: &Lease, moved: &[(String, Position)]) -> Result<()> {
    let gone: Vec<_> =
        moved.iter().filter(|(_, position)| *position == Position::Gone).map(|(name, _)| name).collect();
    if gone.is_empty() {
        return Ok(());
    }
    let places = lease.manifest().places.clone();
    for place in places {
        let read = positions::read(&lease.store, &place.reading.checkpoint).await?;
        let checkpoint = lease.manifest().main.checkpoint.clone();
        let passed = positions::read(&lease.store, &checkpoint).await?;
        // It finds a shard's gap by itself.
        let is_lost = |name: &&&String| match read.get(**name) {
            Some(Position::Shard(_) | Position::Stream { .. }) => false,
            position => position.is_none() || position != passed.get(**name),
        };
        if let Some(name) = gone.iter().find(is_lost) {
            lease.change().note_loss(place.id, format!("{name} left the source while the table was behind"));
        }
    }
    Ok(())
}
