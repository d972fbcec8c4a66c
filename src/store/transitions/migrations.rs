//! What migrations ask of tables, and sink tables that are left over or taken over.

use std::collections::BTreeSet;

use super::Change;
use crate::{
    model::{Lineage, TableName, Time, Version},
    observe::SchemaChange,
    schema::Tables,
    store::{Doubt, HistoryState, TableState},
};

/// They are in every manifest.
const KEPT_CHANGES: usize = 20;

impl TableState {
    /// A scan that is under way goes on, and another follows it.
    fn raise_doubt(&mut self, until: Version, is_ambiguous: bool) {
        let until = self.doubt.map_or(until, |earlier| earlier.until.max(until));
        let readable_after =
            (!is_ambiguous).then(|| self.doubt.map_or(Version::BEFORE_ALL, Doubt::unreadable_until));
        self.doubt = Some(Doubt { until, scanned_at: None, readable_after });
    }

    /// The same, where what a scan has read so far is of no use.
    fn start_over(&mut self, until: Version, is_ambiguous: bool) {
        self.raise_doubt(until, is_ambiguous);
        self.load.want_full_scan(Version::BEFORE_ALL);
        self.load.lookback_cursor = None;
        self.mistyped.clear();
    }
}

impl Change<'_> {
    /// One write both remembers the new shapes, and asks for the scans that they need.
    pub(super) fn follow_migrations(&mut self, tables: &Tables, now: Time) {
        self.0.lineages.clone_from(&tables.lineages);
        for migration in &tables.migrations {
            let mut steps = migration.steps.clone();
            if let Some(until) = migration.doubted_until {
                self.table(&migration.table).start_over(until, migration.is_ambiguous);
                steps.push("a scan will make it exact".into());
            }
            if !migration.holds.is_empty() {
                let state = self.table(&migration.table);
                state.holds.extend(migration.holds.clone());
                state.is_approved = false;
            }
            self.tell(&migration.table, steps.join("; "), now);
        }
    }

    pub(super) fn tell(&mut self, table: &TableName, change: String, at: Time) {
        tracing::info!("{table} has changed: {change}");
        let changes = &mut self.0.schema_changes;
        changes.push(SchemaChange { at, table: table.to_string(), change });
        changes.drain(..changes.len().saturating_sub(KEPT_CHANGES));
    }

    /// Records up to `until` show a migration that the catalog does not. `sign` says how.
    pub fn doubt(mut self, name: &TableName, until: Version, sign: &str, now: Time) {
        let state = self.table(name);
        let is_told = state.doubt.is_some_and(|doubt| doubt.scanned_at.is_none());
        state.raise_doubt(until, true);
        if !is_told {
            self.tell(name, format!("{sign}; a scan will make it exact"), now);
        }
    }

    /// Records up to `until` name a table that the catalog lacks.
    pub fn note_vanished(mut self, name: &TableName, until: Version, now: Time) {
        let gone = || Lineage { gone_at: Some(until), ..Lineage::default() };
        let lineage = self.0.lineages.entry(name.to_string()).or_insert_with(gone);
        lineage.gone_at = lineage.gone_at.map(|_| until);
        self.tell(name, "the database has no table of this name, so its records are passed over".into(), now);
    }

    pub fn note_mistyped(mut self, name: &TableName, column: &str) {
        self.table(name).mistyped.insert(column.into());
    }

    pub fn hold(mut self, name: &TableName, reason: String) {
        self.table(name).holds.push(reason);
    }

    pub fn note_shown(mut self, name: &TableName, losses: impl IntoIterator<Item = String>) {
        self.table(name).shown.extend(losses);
    }

    /// Comes before the sink table is reshaped, in a way that `empties` it or that a scan must fill in.
    pub fn prepare_reshaping(mut self, name: &TableName, empties: bool) {
        let state = self.table(name);
        state.load.want_full_scan(Version::BEFORE_ALL);
        if empties {
            state.digests.clear();
        }
    }

    /// With `scan_after`, scans make the tables right. What their former owner has deleted is not known here,
    /// so earlier records are not applied meanwhile.
    pub fn adopt(mut self, request: String, tables: &[String], scan_after: Option<Version>) {
        for name in tables {
            self.0.paused.remove(name);
            let state = self.table(name);
            state.is_adopting = true;
            state.history.iter_mut().for_each(HistoryState::start_over);
            if let Some(until) = scan_after {
                state.start_over(until, false);
            }
        }
        self.finish(request);
    }

    /// These sink tables have been dropped, or are another mirror's.
    pub fn forget_targets(mut self, targets: &BTreeSet<String>) {
        let gone: BTreeSet<_> = self.0.unmirrored.extract_if(.., |target| targets.contains(target)).collect();
        for state in self.0.tables.values_mut().filter(|state| gone.contains(&state.target)) {
            state.target.clear();
        }
    }
}
