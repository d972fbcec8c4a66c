//! Holds each history table to its guarantees. As `checker`, it knows nothing of how the mirror works.

use std::collections::{BTreeMap, BTreeSet};

use crate::checker::{Checker, Image, Row, images_since};

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub id: i64,
    pub version: i64,
    /// None for a delete.
    pub image: Option<Image>,
    /// None for what a scan or the seeding wrote.
    pub transaction: Option<String>,
    pub loaded_at: i64,
}

/// What has happened to one history table.
#[derive(Default)]
pub struct Past {
    /// That of a reader who has polled after every commit.
    cursor: i64,
    /// The newest version that was erased of each key, and the newest that the source had by then.
    erased: BTreeMap<i64, (i64, i64)>,
    /// It was turned on while the mirror ran.
    pub is_late: bool,
}

impl Checker {
    pub fn history_gains(&mut self, table: usize, before: &[Entry], added: &[Entry]) {
        if let Err(violation) = self.judge_additions(table, before, added) {
            self.fail(format!("the history of table {table}: {violation}"));
        }
    }

    pub fn history_loses(&mut self, table: usize, entry: &Entry) {
        let newest = *self.history[table][&entry.id].keys().next_back().unwrap();
        let erased = self.pasts[table].erased.entry(entry.id).or_default();
        *erased = (erased.0.max(entry.version), newest.max(entry.version));
    }

    /// The mirror drops this key's late records from now on, even if its history has none of them yet.
    pub fn key_is_erased(&mut self, table: usize, id: i64) {
        let newest = self.history[table].get(&id).and_then(|changes| changes.keys().next_back());
        let erased = self.pasts[table].erased.entry(id).or_default();
        erased.1 = erased.1.max(newest.copied().unwrap_or(0));
    }

    fn judge_additions(&mut self, table: usize, before: &[Entry], added: &[Entry]) -> Result<(), String> {
        let Some(loaded_at) = added.iter().map(|entry| entry.loaded_at).min() else { return Ok(()) };
        let past = &mut self.pasts[table];
        if loaded_at <= past.cursor {
            return Err(format!("a reader at {} misses {added:?}", past.cursor));
        }
        past.cursor = added.iter().map(|entry| entry.loaded_at).max().unwrap();
        for (at, entry) in added.iter().enumerate() {
            let is_same = |other: &&Entry| (other.id, other.version) == (entry.id, entry.version);
            if let Some(other) = before.iter().chain(&added[..at]).rfind(is_same) {
                let corrects = other.loaded_at < entry.loaded_at && other.image != entry.image;
                if !(self.has_scans && entry.transaction.is_none() && corrects) {
                    return Err(format!("it has both {other:?} and {entry:?}"));
                }
            }
            let erased_until = self.pasts[table].erased.get(&entry.id).map_or(0, |erased| erased.0);
            if entry.transaction.is_some() && entry.version <= erased_until {
                return Err(format!("{entry:?} has come back after it was erased"));
            }
            let has_matched = self.history[table][&entry.id].values().any(Option::is_some);
            if !self.was_real(table, entry) || (self.filters(table) && !has_matched) {
                return Err(format!("the source never had {entry:?}"));
            }
        }
        let is_whole = self.whole_transactions && !self.has_scans && !self.pasts[table].is_late;
        let all = [before, added].concat();
        match self.first_lacking(table, &all, added.iter().map(|entry| entry.version).max().unwrap()) {
            Some(change) if is_whole => Err(format!("it has {added:?} without {change:?}")),
            _ => Ok(()),
        }
    }

    fn was_real(&self, table: usize, entry: &Entry) -> bool {
        let changes = &self.history[table][&entry.id];
        if entry.transaction.is_some() || !self.has_scans {
            let has_its_id = entry.transaction.as_ref().is_none_or(|id| *id == entry.version.to_string());
            // Once a tombstone has expired, only the time by which the row was gone is known.
            let was_gone =
                entry.transaction.is_none() && images_since(changes, entry.version).next() == Some(None);
            return has_its_id
                && (changes.get(&entry.version) == Some(&entry.image)
                    || (was_gone && entry.image.is_none()));
        }
        let value = |image: Option<Image>| image.map(|image| image.value);
        images_since(changes, entry.version).any(|image| value(image) == value(entry.image))
    }

    /// A change of the stream up to `until`, as its key and version.
    fn first_lacking(&self, table: usize, entries: &[Entry], until: i64) -> Option<(i64, i64)> {
        let held: BTreeSet<_> = entries.iter().map(|entry| (entry.id, entry.version)).collect();
        let all =
            self.history[table].iter().flat_map(|(&id, changes)| changes.keys().map(move |&it| (id, it)));
        all.filter(|(_, version)| (self.first_streamed..=until).contains(version))
            .filter(|(id, version)| self.pasts[table].erased.get(id).is_none_or(|erased| *version > erased.1))
            // Of a filtered table's deletes, only those that end a row are history.
            .filter(|(id, version)| !self.filters(table) || self.history[table][id][version].is_some())
            .find(|change| !held.contains(change))
    }

    /// For once the mirror is at rest. `rows` are the table's.
    pub fn judge_history(&self, table: usize, entries: &[Entry], rows: &[Row]) -> Result<(), String> {
        let is_complete = !self.has_lost_records && !self.pasts[table].is_late;
        if let Some(change) = self.first_lacking(table, entries, i64::MAX).filter(|_| is_complete) {
            return Err(format!("the history of table {table} lacks {change:?}"));
        }
        if is_complete
            && !self.has_scans
            && let Some(entry) = entries
                .iter()
                .find(|it| it.transaction.is_none() && (it.image.is_some() || !self.filters(table)))
        {
            return Err(format!("the history of table {table} has {entry:?} in place of a record"));
        }
        let mut sorted = entries.to_vec();
        sorted.sort_by_key(|entry| (entry.version, entry.loaded_at));
        let newest: BTreeMap<_, _> = sorted.iter().map(|entry| (entry.id, entry)).collect();
        let live =
            newest.values().filter_map(|it| Some(Row { id: it.id, version: it.version, image: it.image? }));
        let live: Vec<_> = live.collect();
        if live == rows {
            Ok(())
        } else {
            Err(format!("table {table} is {rows:?}, and by its history {live:?}"))
        }
    }
}
