//! Tables that join, open and leave, and their tombstones.

use std::collections::BTreeSet;

use super::Change;
use crate::{
    model::{Digest, TableName, TableSchema, Time, Version},
    schema::{Tables, classify},
    store::{Load, TableState},
};

impl Change<'_> {
    /// Brings the stored tables into line with those that are wanted.
    pub fn match_tables(mut self, tables: &Tables, can_scan: bool, now: Time) {
        let wanted: BTreeSet<_> = tables.wanted().map(ToString::to_string).collect();
        for table in &tables.mirrored {
            let target = table.target.to_string();
            let is_former =
                |(name, state): &(&String, &TableState)| state.target == target && !wanted.contains(*name);
            if let Some(former) = self.0.tables.iter().find(is_former).map(|(name, _)| name.clone()) {
                self.follow_rename(&former, table, can_scan);
            }
        }
        // The changes of the rest pass unread meanwhile, so each needs a scan if it comes back.
        for (_, state) in self.0.tables.iter_mut().filter(|(name, _)| !wanted.contains(*name)) {
            state.load = Load::default();
        }
        self.0.paused.retain(|name| wanted.contains(name));
        self.leave_places(|name| !wanted.contains(name));
        self.0.unmirrored = self.0.unmirrored_under(tables);
        self.forget_unwanted_histories(tables);
        self.follow_migrations(tables, now);
    }

    /// A renamed source table that keeps its target keeps its state.
    fn follow_rename(&mut self, former: &str, table: &TableSchema, can_scan: bool) {
        let name = table.name.to_string();
        let mut state = self.0.tables.remove(former).unwrap_or_default();
        if let Some(detour) = self.0.tables.remove(&name) {
            // It went to another target meanwhile. Its deletes from then still count.
            state.ledgers.extend(detour.ledgers);
            state.horizon = state.horizon.max(detour.horizon);
            state.holds.extend(detour.holds);
            state.doubt = detour.doubt.or(state.doubt);
            state.erased = state.erased.or(detour.erased);
            if can_scan {
                state.load.want_full_scan(Version::BEFORE_ALL);
            }
            self.warn_of_missed_changes(table, can_scan);
        }
        self.0.tables.insert(name.clone(), state);
        if self.0.paused.remove(former) {
            self.0.paused.insert(name.clone());
        }
        if let Some(id) = self.0.place_of(former).map(|place| place.id) {
            self.leave_places(|other| *other == name);
            let place = self.place(id).expect("it still has the former name");
            place.lost = Some(format!("{former} became {name} while it was behind"));
            place.tables.insert(name);
        }
    }

    /// The sink has accepted the table's target, where a table `exists` or not.
    pub fn note_target(mut self, table: &TableSchema, exists: bool, can_scan: bool) {
        if !self.0.is_incumbent(table) {
            self.warn_of_missed_changes(table, can_scan);
            // These are facts about the source, or what has been asked for. The rest belonged to the old sink table.
            let state = self.table(&table.name);
            let TableState {
                ledgers,
                horizon,
                doubt,
                holds,
                is_approved,
                shown,
                is_adopting,
                history,
                erased,
                erasing,
                protection,
                purge,
                ..
            } = std::mem::take(state);
            let target = table.target.to_string();
            *state = TableState {
                target,
                digests: vec![Digest::default()],
                ledgers,
                horizon,
                doubt,
                holds,
                is_approved,
                shown,
                is_adopting,
                history,
                erased,
                erasing,
                protection,
                purge,
                ..TableState::default()
            };
            state.unsettle_history();
        }
        let state = self.table(&table.name);
        if state.is_adopting {
            state.digests.clear();
            state.columns.clear();
            state.retired.clear();
        }
        if !exists {
            state.columns.clear();
            state.retired.clear();
            // The floor stood in for tombstones, so another must take its place.
            if state.floor.take().is_some() && can_scan {
                state.load.want_full_scan(Version::BEFORE_ALL);
            }
        }
    }

    fn warn_of_missed_changes(&self, table: &TableSchema, can_scan: bool) {
        if self.0.main.checkpoint.counts.total() > 0 && !can_scan {
            tracing::warn!(
                "{} gets only changes from now on; `dsql-mirror checkpoint reset` reads the earlier ones that the \
                 stream still has",
                table.target
            );
        }
    }

    /// Keeps what a sink table's own schema does not show: source types, and which columns went unwritten.
    /// `fresh` are those that the sink adds or renames now, whatever had their names before.
    pub fn note_columns(mut self, table: &TableSchema, fresh: &[String], can_scan: bool) {
        let state = self.table(&table.name);
        for name in fresh {
            state.columns.remove(name);
            state.retired.remove(name);
        }
        for column in &table.columns {
            let name = &column.sink_name;
            let former_type = state.columns.insert(name.clone(), column.sql_type.clone());
            let is_retyped = former_type.is_some_and(|former| classify(&former).0 != column.kind);
            let is_back = state.retired.contains(name);
            if (is_back || is_retyped) && can_scan {
                state.load.want_full_scan(Version::BEFORE_ALL);
            } else if is_back {
                tracing::warn!(
                    "column {name} of {} is back; rows that have not changed since it left still show its old values",
                    table.name
                );
            }
        }
        let is_retired = |name: &&String| table.columns.iter().all(|column| column.sink_name != **name);
        state.retired = state.columns.keys().filter(is_retired).cloned().collect();
    }

    /// It has been reported, so a reset may accept the sink table as it is.
    pub fn note_damage(mut self, name: &TableName) {
        self.table(name).damaged = true;
    }

    /// Accepts the sink table as it is, and asks for the scan that mends it.
    pub fn repair(mut self, name: &TableName) {
        let after = Version(self.0.main.checkpoint.newest.0 - 1);
        let state = self.table(name);
        state.load.want_full_scan(after);
        state.digests.clear();
    }

    pub fn note_opened(mut self, name: &TableName, digest: Digest) {
        let state = self.table(name);
        state.digests = vec![digest];
        state.damaged = false;
        state.is_approved = false;
        state.shown.clear();
        state.is_adopting = false;
    }
}
