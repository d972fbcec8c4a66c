//! Scans that are wanted, begun and finished.

use std::time::Duration;

use super::Change;
use crate::{
    model::{Advance, TableName, Time, Version},
    store::{Scan, TableState, Wanted},
};

/// Twice what DSQL allows itself.
const LATEST_RECORD: Duration = Duration::from_secs(14 * 86_400);

pub struct ScanStart {
    pub version: Version,
    /// The version is past a marker, and so past everything that was committed before the scan was wanted.
    pub is_marked: bool,
    pub sets_floor: bool,
    /// The sink table has no rows.
    pub is_first: bool,
}

/// What `backfill` wants done with a table.
#[derive(PartialEq)]
pub enum LoadPlan {
    Full,
    From(Vec<String>),
    Skip,
}

impl Change<'_> {
    pub fn want_full_scans<'n>(mut self, tables: impl IntoIterator<Item = &'n TableName>, after: Version) {
        for name in tables {
            self.table(name).load.want_full_scan(after);
        }
    }

    /// Asks for a first load if `loads` is set, or for the second scan that the stream has become new enough for.
    pub fn want_due_scan(mut self, name: &TableName, loads: bool, newest: Version) {
        let start =
            self.0.main.checkpoint.start.and_then(|start| start.time()).map_or(Version(0), Version::at);
        let TableState { load, doubt, .. } = self.table(name);
        if doubt.is_some_and(|doubt| doubt.is_scan_due(newest)) && !load.is_busy() {
            load.want_full_scan(Version::BEFORE_ALL);
        }
        let again = load.again_after.filter(|after| newest > *after);
        let first = (loads && !load.loaded).then_some(start);
        if let Some(after) = again.or(first).filter(|_| !load.is_busy()) {
            load.want_full_scan(after);
        }
        // Whatever asked for it, a first load stands in for all that came before the start.
        if let Some(wanted) = load.wanted.as_mut().filter(|_| !load.loaded) {
            wanted.after = wanted.after.max(start);
        }
    }

    /// Does nothing if more is wanted by now, since that needs a newer version.
    pub fn begin_scan(mut self, name: &TableName, wanted: Wanted, start: ScanStart) {
        let ScanStart { version, is_marked, sets_floor, is_first } = start;
        let state = self.table(name);
        if state.load.wanted.take_if(|now| *now == wanted).is_none() {
            return;
        }
        // A kill may come between the table's commit and the history's, and a scan does not write a row twice.
        state.unsettle_history();
        if wanted.from.is_none() {
            state.floor = state.floor.max(sets_floor.then_some(version));
            state.load.again_after = (version <= wanted.after).then_some(wanted.after);
            if let Some(doubt) = &mut state.doubt {
                // No record is that late, so this stream is not dated by the database's clock.
                let is_unrelated = doubt.scanned_at.is_some() && version < doubt.until.minus(LATEST_RECORD);
                if is_marked || is_unrelated {
                    doubt.until = doubt.until.min(version);
                }
                doubt.scanned_at = Some(version);
            }
        }
        state.load.running = Some(Scan { version, from: wanted.from, is_first, cursor: None, rows: 0 });
    }

    pub fn plan_loads(mut self, request: String, tables: &[String], plan: &LoadPlan) {
        for name in tables {
            let state = self.table(name);
            let refusal = state.refusal_to_pass_over(name);
            if *plan != LoadPlan::Full && refusal.is_none() {
                state.doubt.take_if(|doubt| doubt.scanned_at.is_none());
            }
            let load = &mut state.load;
            match (plan, refusal) {
                // A full scan that has begun is resumed.
                (LoadPlan::Full, _) if load.running.as_ref().is_some_and(|scan| scan.from.is_none()) => {}
                (LoadPlan::Full, _) => load.want_full_scan(Version::BEFORE_ALL),
                (_, Some(refusal)) => tracing::warn!("{refusal}"),
                (LoadPlan::From(key), None) => {
                    load.wanted = Some(Wanted { after: Version::BEFORE_ALL, from: Some(key.clone()) });
                }
                (LoadPlan::Skip, None) => {
                    load.loaded = true;
                    load.wanted = None;
                    load.running = None;
                    load.again_after = None;
                }
            }
        }
        self.finish(request);
    }

    /// Without `differences`, it only starts the schedule.
    pub fn note_verified(mut self, name: &TableName, at: Time, differences: Option<u64>) {
        let state = self.table(name);
        state.verified_at = Some(at);
        state.differences = differences;
    }

    pub(super) fn note_advance(&mut self, name: &TableName, advance: Advance) {
        let state = self.table(name);
        match (advance, &mut state.load.running) {
            (Advance::Lookback(cursor), _) => state.load.lookback_cursor = Some(cursor),
            (Advance::Page { last, rows }, Some(scan)) => {
                scan.cursor = Some(last);
                scan.rows += rows;
            }
            (Advance::Done, Some(scan)) => {
                tracing::info!(table = %name, rows = scan.rows, "scanned");
                if scan.from.is_none() {
                    state.differences = state.differences.and(Some(0));
                }
                state.load.loaded = true;
                state.load.running = None;
            }
            (_, None) => {}
        }
    }
}
