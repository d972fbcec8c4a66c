//! Tables that stop, and where they go on from.

use std::collections::{BTreeMap, BTreeSet};

use chrono::TimeDelta;

use super::Change;
use crate::{
    model::{Position, TableName, Time, Version},
    store::{LaneId, Place, PlaceId},
};

/// A stream is always trimming its oldest records, so `earliest` is not exact. A table may begin this much later
/// than the others without a gap; otherwise one that is behind could never start from there.
const TIME_TO_BEGIN: TimeDelta = TimeDelta::minutes(10);

impl Change<'_> {
    pub fn pause(mut self, request: String, tables: Vec<String>) {
        self.0.paused.extend(tables);
        self.finish(request);
    }

    pub fn resume(mut self, request: String, tables: &[String]) {
        for name in tables {
            // Whoever ends a pause of their own has not been shown the holds that came during it.
            let was_asked_for = self.0.paused.remove(name);
            let Some(state) = self.0.tables.get_mut(name).filter(|_| !was_asked_for) else { continue };
            state.is_approved |= !std::mem::take(&mut state.holds).is_empty();
            state.mistyped.clear();
            state.history.iter_mut().for_each(|history| history.gap = None);
        }
        self.finish(request);
    }

    /// These tables stay where the place is now, and the rest of it can move on.
    pub fn split_place(mut self, id: PlaceId, tables: &[TableName]) {
        self.give_place(LaneId::Place(id), tables);
    }

    pub fn note_loss(mut self, id: PlaceId, what: String) {
        if let Some(place) = self.place(id) {
            place.lost.get_or_insert(what);
        }
    }

    /// Scans at a version past `after` make up for what the place has lost.
    pub fn scan_for_loss(mut self, id: PlaceId, after: Version) {
        let Some(place) = self.place(id) else { return };
        place.lost = None;
        for name in place.tables.clone() {
            self.table(name).load.want_full_scan(after);
        }
    }

    /// Gives the tables a new place, where `lane` stands now.
    pub(super) fn give_place(&mut self, lane: LaneId, tables: &[TableName]) {
        let mut tables: BTreeSet<_> = tables.iter().map(ToString::to_string).collect();
        if lane == LaneId::Main {
            // One that stops while it is rejoining still has its old place.
            tables.retain(|name| self.0.place_of(name).is_none());
        }
        let Some(reading) = self.0.reading(lane).filter(|_| !tables.is_empty()).cloned() else { return };
        let lost = match lane {
            LaneId::Main => None,
            LaneId::Place(id) => self.0.place(id).and_then(|place| place.lost.clone()),
        };
        self.leave_places(|name| tables.contains(name));
        self.0.last_place.0 += 1;
        let id = self.0.last_place;
        self.0.places.push(Place { id, tables, reading, lost });
    }

    /// A shard that is read from its start counts as read up to that moment, though its records may be far older.
    /// For a place that waits, it is their age that says when they leave the stream.
    pub(super) fn date_unread_shards(&mut self, first_arrivals: &BTreeMap<String, Time>, now: Time) {
        for place in &mut self.0.places {
            let checkpoint = &mut place.reading.checkpoint;
            for (id, &arrived) in first_arrivals {
                let Some(Position::Shard(shard)) = checkpoint.positions.get_mut(id) else { continue };
                let oldest = now - TimeDelta::hours(shard.retention_hours.into()) + TIME_TO_BEGIN;
                let since = arrived.max(oldest);
                if shard.last.is_none() && since < shard.read_to {
                    shard.read_to = since;
                    checkpoint.read_to = checkpoint.read_to.map(|read_to| read_to.min(since));
                }
            }
        }
    }

    pub(super) fn leave_places(&mut self, leaves: impl Fn(&String) -> bool) {
        for place in &mut self.0.places {
            place.tables.retain(|name| !leaves(name));
        }
        self.0.places.retain(|place| !place.tables.is_empty());
    }

    pub(super) fn place(&mut self, id: PlaceId) -> Option<&mut Place> {
        self.0.places.iter_mut().find(|place| place.id == id)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::{
        model::{Positions, ShardPosition, Start},
        store::Manifest,
    };

    fn hour(hours: i64) -> Time {
        Time::default() + TimeDelta::hours(hours)
    }

    fn unread_shard(read_to: Time) -> Positions {
        let shard = ShardPosition { last: None, read_to, retention_hours: 24, ended: false };
        Positions::from([("shard".into(), Position::Shard(shard))])
    }

    /// Its table stopped in the first batch, at hour 100.
    fn with_a_place() -> Mutex<Manifest> {
        let manifest = Mutex::default();
        change(&manifest).note_positions(unread_shard(hour(100)));
        change(&manifest).give_place(LaneId::Main, &[TableName::parse("t")]);
        manifest
    }

    fn change(manifest: &Mutex<Manifest>) -> Change<'_> {
        Change(manifest.lock().unwrap())
    }

    fn unread_since(manifest: &Mutex<Manifest>) -> Option<Time> {
        manifest.lock().unwrap().places[0].reading.unread_since()
    }

    #[test]
    fn a_place_at_the_start_of_a_shard_is_as_old_as_its_first_record() {
        for (arrived, expected) in [(hour(80), hour(80)), (hour(70), hour(76) + TIME_TO_BEGIN)] {
            let manifest = with_a_place();
            change(&manifest).date_unread_shards(&[("shard".into(), arrived)].into(), hour(100));
            change(&manifest).date_unread_shards(&[("shard".into(), hour(101))].into(), hour(101));
            assert_eq!(unread_since(&manifest), Some(expected));
        }
    }

    #[test]
    fn a_place_follows_the_main_lanes_first_positions_only_after_a_reset() {
        let manifest = with_a_place();
        change(&manifest).note_positions(unread_shard(hour(105)));
        assert_eq!(unread_since(&manifest), Some(hour(100)));
        change(&manifest).reset("request".into(), Start::Earliest, true, None);
        change(&manifest).note_positions(unread_shard(hour(110)));
        assert_eq!(unread_since(&manifest), Some(hour(110)));
    }
}
