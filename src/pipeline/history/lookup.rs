//! Asks a history what it holds of some changes.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::RecordBatch;
use hashbrown::{HashMap, HashSet};

use super::History;
use crate::{
    model::{Changes, Key, Op, TableSchema, Version, versions_of},
    pipeline::context::Context,
    scan::fingerprints,
    sink::{Selection, Versions},
    state::{Slot, Winner},
};

pub struct Lookup<'a> {
    pub context: &'a Context,
    pub table: &'a TableSchema,
    pub history: &'a History,
    /// What each change that it is asked about is part of.
    pub parts: &'a [Changes],
}

impl Lookup<'_> {
    /// Those of these changes' keys.
    pub async fn versions(&self, changes: &[Winner], versions: Versions) -> Result<Vec<(Key, Version)>> {
        let selection =
            Selection { versions, columns: Some(self.identity().collect()), ..Selection::default() };
        let mut found = Vec::new();
        for rows in self.recall(changes, selection).await? {
            found.extend(self.keys_of(&rows).into_iter().zip(versions_of(&rows)));
        }
        Ok(found)
    }

    /// Every version of these changes' keys, and whether it is a delete.
    pub async fn past_of(&self, changes: &[Winner]) -> Result<Vec<((Key, Version), bool)>> {
        let history = &self.history.table;
        let columns = Some(self.identity().chain([history.op_at()]).collect());
        let mut found = Vec::new();
        for rows in self.recall(changes, Selection { columns, ..Selection::default() }).await? {
            found.extend(
                self.keys_of(&rows).into_iter().zip(versions_of(&rows)).zip(history.deletes_among(&rows)),
            );
        }
        Ok(found)
    }

    /// For each change, whether its key's last row at its version says the same.
    pub async fn says_the_same(&self, changes: &[Winner]) -> Result<Vec<bool>> {
        let (history, seed) = (&self.history.table, self.context.writer.seed);
        let versions = Versions::Each(changes.iter().map(|change| change.version).collect());
        let mut last = HashMap::new();
        for rows in self.recall(changes, Selection { versions, ..Selection::default() }).await? {
            let prints = fingerprints(self.table, &self.table.without_history_columns(&rows), seed);
            let (deletes, load_times) = (history.deletes_among(&rows), history.load_times(&rows));
            for (row, key) in self.keys_of(&rows).into_iter().enumerate() {
                let says = if deletes[row] { Slot::TOMBSTONE } else { prints[row].slot };
                let known = last.entry((key, prints[row].version)).or_insert((load_times[row], says.0));
                *known = (load_times[row], says.0).max(*known);
            }
        }
        let is_same = |change: &Winner| {
            let row = || self.parts[change.part as usize].rows.slice(change.row as usize, 1);
            let says = || {
                if change.op == Op::Delete {
                    Slot::TOMBSTONE
                } else {
                    fingerprints(self.table, &row(), seed)[0].slot
                }
            };
            last.get(&(change.key, change.version)).is_some_and(|(_, held)| *held == says().0)
        };
        Ok(changes.iter().map(is_same).collect())
    }

    /// The keys that have a change of the stream, or a delete, at this version. A scan asks for its own version in each
    /// of its batches, so the answer is kept.
    pub async fn changed_at(&self, version: Version) -> Result<Arc<HashSet<Key>>> {
        let history = &self.history.table;
        let known = self.history.changed_at.lock().expect("no panic").clone();
        if let Some((_, keys)) = known.filter(|(at, _)| *at == version) {
            return Ok(keys);
        }
        let selection = Selection {
            keys: None,
            versions: Versions::Each(vec![version]),
            columns: Some(self.identity().chain([history.op_at()]).collect()),
            without_snapshots: true,
        };
        let batches = self.context.sink.recall(history, &selection).await?;
        let keys: Arc<HashSet<_>> = Arc::new(batches.iter().flat_map(|rows| self.keys_of(rows)).collect());
        *self.history.changed_at.lock().expect("no panic") = Some((version, keys.clone()));
        Ok(keys)
    }

    fn identity(&self) -> impl Iterator<Item = usize> {
        self.history.table.key.iter().copied().chain([self.history.table.version_at()])
    }

    fn keys_of(&self, rows: &RecordBatch) -> Vec<Key> {
        self.history.table.keys_of(rows, self.context.writer.seed)
    }

    /// Narrows the selection to these changes' keys. Without a key, a version is one transaction, and narrow enough.
    async fn recall(&self, changes: &[Winner], mut selection: Selection) -> Result<Vec<RecordBatch>> {
        if changes.is_empty() || self.history.newest.is_none() {
            return Ok(Vec::new());
        }
        let places: Vec<_> =
            changes.iter().map(|change| (change.part as usize, change.row as usize)).collect();
        let gather = |&at: &usize| {
            let columns: Vec<_> = self.parts.iter().map(|part| &**part.rows.column(at)).collect();
            arrow_select::interleave::interleave(&columns, &places)
        };
        if self.table.has_key() {
            selection.keys = Some(self.table.key.iter().map(gather).collect::<Result<_, _>>()?);
        }
        self.context.sink.recall(&self.history.table, &selection).await
    }
}
