//! Finds the changes of a batch that a history lacks. It keeps nothing for each version: most changes are plainly new,
//! and the rest are looked up in the history, where their commit times say where to look.

use anyhow::Result;
use arrow_array::RecordBatch;
use hashbrown::{HashMap, HashSet, HashTable};

use super::{Addition, History};
use crate::{
    model::{Changes, Key, Op, Origin, Version, versions_of},
    pipeline::context::Context,
    platform::cpu,
    scan::fingerprints,
    sink::{Selection, Versions},
    state::{Entry, Merge, TableIndex, Thresholds, Winner},
};

pub struct Sifting<'a> {
    pub context: &'a Context,
    pub history: &'a History,
    /// As it is before `merge`.
    pub index: &'a TableIndex,
    pub thresholds: Thresholds,
    /// The stream's changes up to here may mean other things by their names.
    pub unreadable_until: Option<Version>,
    /// Keys that the sink has refused, each with the cause.
    pub refused: &'a std::collections::HashMap<Key, String>,
}

impl Sifting<'_> {
    /// None if the history lacks nothing. Its changes that the sink would refuse join those of the table's `merge`.
    pub async fn run(&self, merge: &mut Merge) -> Result<Option<(Merge, Addition)>> {
        let mut changes = cpu::in_place(|| self.distinct(merge));
        self.drop_trimmed(merge, &mut changes).await?;
        self.drop_held(merge, &mut changes).await?;
        self.drop_restated(merge, &mut changes).await?;
        self.drop_refused(merge, &mut changes);
        if !merge.table.has_key() {
            merge.counts.applied =
                changes.iter().filter(|change| change.origin == Origin::Stream).count() as u64;
            merge.counts.superseded -= merge.counts.applied;
            merge.newest = changes.iter().map(|change| change.version).fold(merge.newest, Version::max);
        }
        if changes.is_empty() {
            return Ok(None);
        }
        let (unindexed, disagrees) = self.below_the_floor(&changes)?;
        let now = self.context.clock.now();
        let (merge, addition) = cpu::in_place(|| self.history.append(&merge.changes, changes, now));
        Ok(Some((merge, Addition { unindexed, disagrees, ..addition })))
    }

    /// One for each key and version, in their order: what a scan writes, and every change of the stream.
    fn distinct(&self, merge: &Merge) -> Vec<Winner> {
        let is_written = |winner: &&Winner| {
            // A stored tombstone has no key to write. Its record is read again.
            let has_values = || {
                merge.changes[winner.part as usize]
                    .rows
                    .column(merge.table.key[0])
                    .is_valid(winner.row as usize)
            };
            winner.origin == Origin::Scan
                && (winner.op != Op::Delete || winner.replaces.is_some())
                && has_values()
        };
        let mut all: Vec<Winner> = merge.winners.iter().filter(is_written).copied().collect();
        let has_scanned = !all.is_empty();
        let total = merge.changes.iter().map(|changes| changes.keys.len()).sum();
        all.reserve_exact(total - all.len());
        let hash = |change: &Winner| change.key.1 ^ (change.version.0 as u64).wrapping_mul(change.key.0 | 1);
        let mut seen: HashTable<u32> = HashTable::with_capacity(total);
        for at in 0..all.len() {
            seen.insert_unique(hash(&all[at]), at as u32, |&at| hash(&all[at as usize]));
        }
        for (changes, part) in merge.changes.iter().zip(0..).filter(|(it, _)| it.origin != Origin::Scan) {
            for (((&key, &op), version), row) in
                changes.keys.iter().zip(&changes.ops).zip(changes.versions()).zip(0..)
            {
                let change = Winner { key, version, op, origin: changes.origin, part, row, replaces: None };
                let is_same = |&at: &u32| (all[at as usize].key, all[at as usize].version) == (key, version);
                if Some(version) > self.unreadable_until && seen.find(hash(&change), is_same).is_none() {
                    all.push(change);
                    seen.insert_unique(hash(&change), all.len() as u32 - 1, |&at| hash(&all[at as usize]));
                }
            }
        }
        if has_scanned {
            all.sort_unstable_by_key(|change| (change.part, change.row));
        }
        all
    }

    /// Of a key's versions up to the limit of `keep_history` only the last is kept, so no other may come back.
    async fn drop_trimmed(&self, merge: &Merge, changes: &mut Vec<Winner>) -> Result<()> {
        let Some(limit) = self.history.table.kept_from(self.context.clock.now()) else { return Ok(()) };
        let is_old = |change: &Winner| change.version <= limit && change.origin != Origin::Scan;
        if !merge.table.has_key() {
            changes.retain(|change| !is_old(change));
            return Ok(());
        }
        let old: Vec<_> = changes.iter().copied().filter(is_old).collect();
        let stored = self.stored_versions(merge, &old, Versions::UpTo(limit)).await?;
        let mut last = HashMap::new();
        for (key, version) in old.iter().map(|change| (change.key, change.version)).chain(stored) {
            let known = last.entry(key).or_insert(version);
            *known = version.max(*known);
        }
        changes.retain(|change| !is_old(change) || last[&change.key] == change.version);
        Ok(())
    }

    async fn drop_held(&self, merge: &Merge, changes: &mut Vec<Winner>) -> Result<()> {
        let History { newest, unindexed_until, .. } = *self.history;
        let is_late = |change: &Winner| Some(change.version) <= newest && change.origin != Origin::Scan;
        let mut suspects: Vec<_> = changes.iter().copied().filter(is_late).collect();
        if merge.table.has_key() {
            let blind_until = unindexed_until.max(self.thresholds.horizon);
            let mut entries = self.entries(&suspects)?.into_iter();
            suspects.retain(|change| {
                let indexed = entries.next().flatten().map(|entry| entry.version);
                Some(change.version) <= indexed.max(blind_until)
            });
        }
        let versions = Versions::Each(suspects.iter().map(|change| change.version).collect());
        let held: HashSet<_> = self.stored_versions(merge, &suspects, versions).await?.into_iter().collect();
        changes.retain(|change| !(is_late(change) && held.contains(&(change.key, change.version))));
        Ok(())
    }

    /// A scan may write a row at the version that it has already. That is history only if it says something else.
    async fn drop_restated(&self, merge: &Merge, changes: &mut Vec<Winner>) -> Result<()> {
        let is_tie = |change: &Winner| {
            change.op != Op::Delete && change.replaces.is_some_and(|entry| entry.version == change.version)
        };
        let ties: Vec<_> = changes.iter().copied().filter(is_tie).collect();
        if ties.is_empty() {
            return Ok(());
        }
        let (table, history, seed) = (&merge.table, &self.history.table, self.context.writer.seed);
        let versions = Versions::Each(ties.iter().map(|change| change.version).collect());
        let mut last = HashMap::new();
        for rows in self.recall(merge, &ties, Selection { versions, ..Selection::default() }).await? {
            let facts = history.load_times(&rows).into_iter().zip(history.deletes_among(&rows));
            let entries = fingerprints(table, &table.without_history_columns(&rows), seed);
            for ((key, entry), (loaded_at, is_delete)) in
                history.keys_of(&rows, seed).into_iter().zip(entries).zip(facts)
            {
                let row = (loaded_at, (!is_delete).then_some(entry.slot.0));
                let known = last.entry((key, entry.version)).or_insert(row);
                *known = row.max(*known);
            }
        }
        changes.retain(|change| {
            let held = last.get(&(change.key, change.version)).and_then(|(_, fingerprint)| *fingerprint);
            let row = || merge.changes[change.part as usize].rows.slice(change.row as usize, 1);
            !is_tie(change) || held != Some(fingerprints(table, &row(), seed)[0].slot.0)
        });
        Ok(())
    }

    /// The history takes nothing of a key whose newest change is a dead letter. Each of the others becomes one too,
    /// so that a replay brings them all.
    fn drop_refused(&self, merge: &mut Merge, changes: &mut Vec<Winner>) {
        let letters: HashMap<_, _> =
            merge.refused.iter().map(|(it, cause)| (it.key, (it.version, cause))).collect();
        let mut more = Vec::new();
        changes.retain(|change| {
            let letter = letters.get(&change.key);
            let cause =
                letter.map(|(_, cause)| *cause).or(self.refused.get(&change.key)).cloned().or_else(|| {
                    self.context.sink.refusal(
                        &merge.table,
                        &merge.changes[change.part as usize],
                        change.row as usize,
                    )
                });
            let Some(cause) = cause else { return true };
            if letter.is_none_or(|(version, _)| *version != change.version) {
                more.push((*change, cause));
            }
            false
        });
        drop(letters);
        merge.refused.extend(more);
    }

    /// The highest of the versions that the table drops, and whether any contradicts the table.
    fn below_the_floor(&self, changes: &[Winner]) -> Result<(Option<Version>, bool)> {
        let floor = self.thresholds.floor.filter(|_| self.history.table.has_key());
        let is_dropped = |change: &Winner| Some(change.version) <= floor && change.origin != Origin::Scan;
        let dropped: Vec<_> = changes.iter().copied().filter(is_dropped).collect();
        let contradicts = |(change, entry): (&Winner, Option<Entry>)| {
            entry.is_none_or(|entry| entry.version < change.version)
                && (change.op != Op::Delete || entry.is_some_and(|entry| entry.is_live()))
        };
        let disagrees = dropped.iter().zip(self.entries(&dropped)?).any(contradicts);
        Ok((dropped.iter().map(|change| change.version).max(), disagrees))
    }

    fn entries(&self, changes: &[Winner]) -> Result<Vec<Option<Entry>>> {
        let keys: Vec<_> = changes.iter().map(|change| change.key).collect();
        Ok(cpu::in_place(|| self.index.keys.get_all(&keys))?)
    }

    /// Those of these changes' keys.
    async fn stored_versions(
        &self,
        merge: &Merge,
        changes: &[Winner],
        versions: Versions,
    ) -> Result<Vec<(Key, Version)>> {
        let history = &self.history.table;
        let columns = Some(history.key.iter().copied().chain([history.version_at()]).collect());
        let mut found = Vec::new();
        for rows in self.recall(merge, changes, Selection { keys: None, versions, columns }).await? {
            found
                .extend(history.keys_of(&rows, self.context.writer.seed).into_iter().zip(versions_of(&rows)));
        }
        Ok(found)
    }

    /// Narrows the selection to these changes' keys. Without a key, a version is one transaction, and narrow enough.
    async fn recall(
        &self,
        merge: &Merge,
        changes: &[Winner],
        mut selection: Selection,
    ) -> Result<Vec<RecordBatch>> {
        if changes.is_empty() || self.history.newest.is_none() {
            return Ok(Vec::new());
        }
        let places: Vec<_> =
            changes.iter().map(|change| (change.part as usize, change.row as usize)).collect();
        let gather = |&at: &usize| {
            let columns: Vec<_> =
                merge.changes.iter().map(|part: &Changes| &**part.rows.column(at)).collect();
            arrow_select::interleave::interleave(&columns, &places)
        };
        if merge.table.has_key() {
            selection.keys = Some(merge.table.key.iter().map(gather).collect::<Result<_, _>>()?);
        }
        self.context.sink.recall(&self.history.table, &selection).await
    }
}
