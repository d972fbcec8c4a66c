//! What is known of each history table.

use super::Change;
use crate::{
    model::{TableName, Time, Version},
    schema::Tables,
    store::{Agreement, HistoryState},
};

impl HistoryState {
    /// It is taken as it is found, and seeded with what it lacks.
    pub(super) fn start_over(&mut self) {
        self.agreement = Agreement::Unseeded;
        self.newest = None;
    }
}

impl Change<'_> {
    /// A history that is no longer written misses changes, so it is seeded again if it comes back.
    pub(super) fn forget_unwanted_histories(&mut self, tables: &Tables) {
        let kept = tables.mirrored.iter().filter(|table| table.history.is_some()).map(|table| &table.name);
        let kept: Vec<_> = kept.chain(tables.refused.keys()).map(ToString::to_string).collect();
        for (name, state) in &mut self.0.tables {
            state.history.take_if(|_| !kept.contains(name));
        }
    }

    /// The sink has accepted `target` for the table's history.
    pub fn note_history_target(mut self, name: &TableName, target: &TableName) {
        let target = target.to_string();
        let history = &mut self.table(name).history;
        history.take_if(|history| history.target != target);
        history.get_or_insert(HistoryState { target, ..HistoryState::default() });
    }

    /// Someone has agreed to go on without the versions that it has lost.
    pub fn accept_lost_history(mut self, name: &TableName) {
        self.table(name).history.iter_mut().for_each(HistoryState::start_over);
    }

    /// For what the sink has acknowledged.
    pub fn note_history(mut self, name: &TableName, newest: Option<Version>, loaded_at: Option<Time>) {
        if let Some(history) = &mut self.table(name).history {
            history.newest = newest;
            history.loaded_at = loaded_at;
        }
    }

    pub fn unsettle_history(mut self, name: &TableName) {
        self.table(name).unsettle_history();
    }

    pub fn note_agreement(mut self, name: &TableName, agreement: Agreement, aligned_at: Version) {
        if let Some(history) = &mut self.table(name).history {
            history.agreement = agreement;
            history.aligned_at = history.aligned_at.max(Some(aligned_at));
        }
    }

    pub fn note_history_gap(mut self, name: &TableName, first: Version, last: Version) {
        if let Some(HistoryState { gap, .. }) = &mut self.table(name).history {
            *gap = Some(gap.map_or((first, last), |earlier| (earlier.0.min(first), earlier.1.max(last))));
        }
    }
}
