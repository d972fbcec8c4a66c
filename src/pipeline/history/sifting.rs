//! Finds the changes of a batch that a history lacks. Most are plainly new or among the `recent` ones, and the rest are
//! looked up in the history, where their commit times say where to look.

use std::sync::Arc;

use anyhow::Result;
use hashbrown::{HashMap, HashSet, HashTable};

use super::{Addition, History, departures::keep_only_departures, lookup::Lookup};
use crate::{
    model::{Changes, Key, Op, Origin, Version},
    pipeline::context::Context,
    platform::cpu,
    sink::Versions,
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
        self.drop_unreadable(&mut changes);
        self.drop_refused(merge, &mut changes);
        let mut parts = merge.changes.clone();
        if merge.table.privacy.filter.is_some() && merge.table.has_key() {
            let entries = self.entries(&changes)?;
            let lookup = self.lookup(&merge.changes);
            for deletes in keep_only_departures(&lookup, &mut changes, entries, self.blind_until()).await? {
                changes.extend(Winner::each_of(&deletes, parts.len() as u32));
                Arc::make_mut(&mut parts).push(deletes);
            }
        }
        if !merge.table.has_key() {
            merge.counts.applied =
                changes.iter().filter(|change| change.origin == Origin::Stream).count() as u64;
            merge.counts.superseded -= merge.counts.applied;
            merge.newest = changes.iter().map(|change| change.version).fold(merge.newest, Version::max);
        }
        if changes.is_empty() {
            return Ok(None);
        }
        let unindexed =
            changes.iter().filter(|it| self.is_below_the_floor(it)).map(|change| change.version).max();
        let disagrees = self.disagrees(&changes)?;
        let now = self.context.clock.now();
        let (merge, addition) = cpu::in_place(|| self.history.append(&parts, changes, now));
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
            for change in Winner::each_of(changes, part) {
                let is_same = |&at: &u32| {
                    (all[at as usize].key, all[at as usize].version) == (change.key, change.version)
                };
                if seen.find(hash(&change), is_same).is_none() {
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
        let stored = self.lookup(&merge.changes).versions(&old, Versions::UpTo(limit)).await?;
        let mut last = HashMap::new();
        for (key, version) in old.iter().map(|change| (change.key, change.version)).chain(stored) {
            let known = last.entry(key).or_insert(version);
            *known = version.max(*known);
        }
        changes.retain(|change| !is_old(change) || last[&change.key] == change.version);
        Ok(())
    }

    /// Up to here the index does not show that a change is new.
    fn blind_until(&self) -> Option<Version> {
        self.history.unindexed_until.max(self.thresholds.horizon)
    }

    async fn drop_held(&self, merge: &Merge, changes: &mut Vec<Winner>) -> Result<()> {
        let newest = self.history.newest;
        let is_late = |change: &Winner| Some(change.version) <= newest && change.origin != Origin::Scan;
        let mut suspects = Vec::new();
        changes.retain(|change| {
            let is_held = if is_late(change) { self.history.recent.holds(change) } else { Some(false) };
            suspects.extend(is_held.is_none().then_some(*change));
            is_held != Some(true)
        });
        if merge.table.has_key() {
            let blind_until = self.blind_until();
            let mut entries = self.entries(&suspects)?.into_iter();
            suspects.retain(|change| {
                let indexed = entries.next().flatten().map(|entry| entry.version);
                Some(change.version) <= indexed.max(blind_until)
            });
        }
        let versions = Versions::Each(suspects.iter().map(|change| change.version).collect());
        let held: HashSet<_> =
            self.lookup(&merge.changes).versions(&suspects, versions).await?.into_iter().collect();
        changes.retain(|change| !(is_late(change) && held.contains(&(change.key, change.version))));
        Ok(())
    }

    /// A scan may write a row at a version that the history has of it. That is news only if it says something else.
    async fn drop_restated(&self, merge: &Merge, changes: &mut Vec<Winner>) -> Result<()> {
        let lookup = self.lookup(&merge.changes);
        let mut ties = Vec::new();
        let scanned: Vec<_> =
            changes.iter().copied().filter(|change| change.origin == Origin::Scan).collect();
        for run in scanned.chunk_by(|a, b| a.version == b.version) {
            let version = run[0].version;
            let is_blind = Some(version) <= self.history.unindexed_until;
            let unindexed = if is_blind { lookup.changed_at(version).await? } else { Default::default() };
            let is_tie = |change: &&Winner| {
                change.replaces.is_some_and(|entry| entry.version == version)
                    || unindexed.contains(&change.key)
            };
            ties.extend(run.iter().filter(is_tie));
        }
        let same = ties.iter().zip(lookup.says_the_same(&ties).await?).filter(|(_, is_same)| *is_same);
        let same: HashSet<_> = same.map(|(tie, _)| (tie.part, tie.row)).collect();
        changes.retain(|change| !same.contains(&(change.part, change.row)));
        Ok(())
    }

    /// These are lost to the history, so someone is told.
    fn drop_unreadable(&self, changes: &mut Vec<Winner>) {
        let is_unreadable = |change: &mut Winner| {
            Some(change.version) <= self.unreadable_until && change.origin != Origin::Scan
        };
        let versions: Vec<_> = changes.extract_if(.., is_unreadable).map(|change| change.version).collect();
        if let Some((first, last)) = versions.iter().min().zip(versions.iter().max()) {
            self.context.lease.change().note_history_gap(&self.index.table.name, *first, *last);
        }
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

    /// Whether the table does not take this change.
    fn is_below_the_floor(&self, change: &Winner) -> bool {
        self.history.table.has_key()
            && Some(change.version) <= self.thresholds.floor
            && change.origin != Origin::Scan
    }

    /// Whether one of these will be its key's newest version, though the table has something else.
    fn disagrees(&self, changes: &[Winner]) -> Result<bool> {
        let aligned_at = self
            .context
            .lease
            .manifest()
            .table(&self.index.table.name)
            .history
            .as_ref()
            .and_then(|it| it.aligned_at);
        let is_old = |change: &Winner| self.is_below_the_floor(change) || Some(change.version) < aligned_at;
        let old: Vec<_> = changes.iter().copied().filter(is_old).collect();
        let contradicts = |(change, entry): (&Winner, Option<Entry>)| match entry {
            // The history may lack a delete from before its time.
            Some(entry) if entry.version >= change.version => {
                !entry.is_live() && change.op != Op::Delete && Some(entry.version) <= aligned_at
            }
            _ => {
                self.is_below_the_floor(change)
                    && (change.op != Op::Delete || entry.is_some_and(|it| it.is_live()))
            }
        };
        Ok(old.iter().zip(self.entries(&old)?).any(contradicts))
    }

    fn entries(&self, changes: &[Winner]) -> Result<Vec<Option<Entry>>> {
        let keys: Vec<_> = changes.iter().map(|change| change.key).collect();
        Ok(cpu::in_place(|| self.index.keys.get_all(&keys))?)
    }

    fn lookup<'s>(&'s self, parts: &'s [Changes]) -> Lookup<'s> {
        Lookup { context: self.context, table: &self.index.table, history: self.history, parts }
    }

    /// A lookback reads the same rows again and again. Returns the parts without those that have not changed, or None
    /// if there are none.
    pub async fn without_unchanged(&self, parts: &[Changes]) -> Result<Option<Vec<Changes>>> {
        let mut scanned = Vec::new();
        for (changes, part) in parts.iter().zip(0..).filter(|(it, _)| it.origin == Origin::Scan) {
            let entries = self.index.keys.get_all(&changes.keys)?;
            for (change, entry) in Winner::each_of(changes, part).zip(entries) {
                scanned
                    .extend(entry.filter(Entry::is_live).map(|it| Winner { version: it.version, ..change }));
            }
        }
        let are_same = self.lookup(parts).says_the_same(&scanned).await?;
        if !are_same.contains(&true) {
            return Ok(None);
        }
        let mut stay: Vec<_> = parts.iter().map(|changes| vec![true; changes.keys.len()]).collect();
        for (change, is_same) in scanned.iter().zip(are_same) {
            stay[change.part as usize][change.row as usize] = !is_same;
        }
        Ok(Some(parts.iter().zip(stay).map(|(changes, stay)| changes.filter(&stay)).collect()))
    }
}
