//! Changes to what the settings hide, and how far deleted rows have left the files.

use super::Change;
use crate::{
    model::{TableName, Time, Version},
    store::{Purge, letters::LetterFile},
};

impl Change<'_> {
    /// With `wants_scan`, every row is to be written again under it.
    pub fn note_protection(mut self, name: &TableName, protection: Option<String>, wants_scan: bool) {
        let state = self.table(name);
        state.protection = protection.or(state.protection.as_ref().map(|_| String::new()));
        if wants_scan {
            state.load.want_full_scan(Version::BEFORE_ALL);
        }
    }

    /// Comes before the sink table records the new settings, after which nothing else would show that this is owed.
    pub fn begin_purge(mut self, name: &TableName, purge: Purge) {
        self.table(name).purge = Some(purge);
    }

    /// `still_held` is what the sink could not remove.
    pub fn end_purge(mut self, name: &TableName, still_held: &[String], now: Time) {
        self.table(name).purge = None;
        let done = "what the settings now hide has been purged from its files";
        let change = if still_held.is_empty() {
            done.into()
        } else {
            format!("{done}, but {}", still_held.join("; "))
        };
        self.tell(name, change, now);
    }

    pub fn note_purged(mut self, name: &TableName, until: Time) {
        let state = self.table(name);
        state.purged_until = state.purged_until.max(Some(until));
    }

    pub fn replace_letters(mut self, letters: Vec<LetterFile>) {
        self.0.letters = letters;
    }
}
