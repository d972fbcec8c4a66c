//! Compares tables with their source and writes nothing. A late change and a lost one look alike,
//! so a row is reported only if the mirror has stood still on it while the stream settled.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream, stream::FuturesUnordered};
use serde::Serialize;

use super::{
    KeyText, LOOKUP_KEYS, Range, Scanner,
    fingerprints::{DOUBLED, fingerprints, key_text},
    only_passing,
    pages::Pages,
};
use crate::{
    model::{Key, TableId, TableSchema, Version},
    state::{Entry, Slot},
};

/// Suspects held in memory before they are checked again.
const SUSPECTS: usize = 200_000;
const ROUNDS: usize = 3;
/// Changes that it has yet to get would pass for differences.
pub const IS_BEHIND: &str =
    "it is behind the other tables. `dsql-mirror status` says why; verify it once it follows";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Difference {
    Missing,
    Extra,
    Differs,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Verdict {
    pub rows: u64,
    pub missing: u64,
    pub extra: u64,
    pub differing: u64,
    /// Rows that changed in the mirror in every round, and so were never at rest to compare.
    pub changing: u64,
}

impl Verdict {
    pub fn differences(&self) -> u64 {
        self.missing + self.extra + self.differing
    }
}

/// The mirror's row, and the source's fingerprint as read after it.
struct Suspect {
    key: KeyText,
    mirror: Option<Entry>,
    source: Option<Slot>,
}

/// Whoever has asked for a verification.
#[async_trait]
pub trait Witness: Sync {
    /// Resolves once everything that the source committed before the call has had time to reach these tables.
    /// Returns those that have stopped, which it has not reached.
    async fn settle(&self, tables: Vec<String>) -> Result<Vec<String>>;

    /// Called in the tables' order, as soon as each is known.
    fn note_verdict(&self, _table: &TableSchema, _verdict: &Result<Verdict>) {}

    /// So many more rows of the source have been compared.
    fn note_rows(&self, _rows: usize) {}

    fn note_difference(&self, _table: &TableSchema, _difference: Difference, _key: &KeyText) -> Result<()> {
        Ok(())
    }
}

/// One table's, while it goes on.
struct Comparison {
    table: TableId,
    verdict: Verdict,
    suspects: BTreeMap<Key, Suspect>,
    confirmed: Vec<Suspect>,
    failure: Option<anyhow::Error>,
}

impl Comparison {
    fn is_open(&self) -> bool {
        self.failure.is_none() && !self.suspects.is_empty()
    }
}

impl Scanner {
    /// Gives a verdict for each table, in their order. They wait for the stream together, unless they have too
    /// many suspects to keep.
    pub async fn verify(&self, tables: &[TableId], witness: &dyn Witness) -> Vec<Result<Verdict>> {
        let mut unread = tables.iter();
        let mut verdicts = Vec::new();
        let mut out_of_turn = BTreeMap::new();
        let mut end = |comparison: Comparison| {
            out_of_turn.insert(comparison.table, comparison.failure.map_or(Ok(comparison.verdict), Err));
            while let Some((table, verdict)) =
                tables.get(verdicts.len()).and_then(|next| out_of_turn.remove_entry(next))
            {
                witness.note_verdict(self.normalizer.table(table), &verdict);
                verdicts.push(verdict);
            }
        };
        // How many a table may have before it waits by itself.
        let most_suspects = AtomicUsize::new(SUSPECTS);
        while unread.len() > 0 {
            let mut waiting: Vec<Comparison> = Vec::new();
            let mut comparing = FuturesUnordered::new();
            loop {
                let has_room = waiting.iter().map(|it| it.suspects.len()).sum::<usize>() < SUSPECTS;
                let free = if has_room { self.sharing.connections - comparing.len() } else { 0 };
                for &table in unread.by_ref().take(free) {
                    comparing.push(self.compare(table, &most_suspects, witness));
                }
                most_suspects.store(SUSPECTS / comparing.len().max(1), Relaxed);
                match comparing.next().await {
                    Some(comparison) if comparison.is_open() => waiting.push(comparison),
                    Some(comparison) => end(comparison),
                    None => break,
                }
            }
            self.recheck(&mut waiting, witness).await;
            waiting.into_iter().for_each(&mut end);
        }
        verdicts
    }

    async fn compare(
        &self,
        table: TableId,
        most_suspects: &AtomicUsize,
        witness: &dyn Witness,
    ) -> Comparison {
        let mut comparison = Comparison {
            table,
            verdict: Verdict::default(),
            suspects: BTreeMap::new(),
            confirmed: Vec::new(),
            failure: None,
        };
        comparison.failure = self.find_suspects(&mut comparison, most_suspects, witness).await.err();
        comparison
    }

    async fn find_suspects(
        &self,
        comparison: &mut Comparison,
        most: &AtomicUsize,
        witness: &dyn Witness,
    ) -> Result<()> {
        let table = comparison.table;
        let (schema, seed) = (self.normalizer.table(table), self.normalizer.seed());
        let mut unmet = self.unmet(table).await?;
        let mut pages = Pages::new(self, table, Range::default(), Version(0));
        while let Some(page) = pages.next().await? {
            witness.note_rows(page.rows);
            let parsed = only_passing(page.parsed);
            comparison.verdict.rows +=
                (parsed.letters.len() + parsed.changes.iter().map(|it| it.keys.len()).sum::<usize>()) as u64;
            for letter in &parsed.letters {
                comparison.verdict.missing += 1;
                witness.note_difference(schema, Difference::Missing, &vec![letter.cause.clone()])?;
            }
            for changes in &parsed.changes {
                let pairs =
                    unmet.meet(&changes.keys)?.into_iter().zip(fingerprints(schema, &changes.rows, seed));
                for (row, (mirror, read)) in pairs.enumerate() {
                    if mirror.map(|entry| entry.slot) != Some(read.slot) {
                        let key = key_text(schema, &changes.rows, row);
                        comparison
                            .suspects
                            .insert(changes.keys[row], Suspect { key, mirror, source: Some(read.slot) });
                    }
                }
            }
            self.make_room(comparison, most, witness).await?;
        }
        drop(pages);
        if unmet.count == 0 {
            return Ok(());
        }
        let mut batches = self.stored(table).await?;
        while let Some(stored) = batches.try_next().await? {
            for (row, mirror) in unmet.meet(&stored.keys)?.into_iter().enumerate() {
                if mirror.is_some() {
                    let key = key_text(schema, &stored.rows, row);
                    comparison.suspects.insert(stored.keys[row], Suspect { key, mirror, source: None });
                }
            }
            self.make_room(comparison, most, witness).await?;
        }
        Ok(())
    }

    async fn make_room(
        &self,
        comparison: &mut Comparison,
        most: &AtomicUsize,
        witness: &dyn Witness,
    ) -> Result<()> {
        if comparison.suspects.len() >= most.load(Relaxed) {
            self.recheck(std::slice::from_mut(comparison), witness).await;
        }
        comparison.failure.take().map_or(Ok(()), Err)
    }

    /// Leaves none with a suspect, unless it has failed.
    async fn recheck(&self, comparisons: &mut [Comparison], witness: &dyn Witness) {
        for _ in 0..ROUNDS {
            let open: Vec<_> = comparisons.iter_mut().filter(|it| it.is_open()).collect();
            if open.is_empty() {
                break;
            }
            let name = |comparison: &Comparison| self.normalizer.table(comparison.table).name.to_string();
            let settled = &witness.settle(open.iter().map(|it| name(it)).collect()).await;
            let mut looks = Vec::new();
            for comparison in open {
                looks.push(async move {
                    comparison.failure = match settled {
                        Ok(stopped) if stopped.contains(&name(comparison)) => Some(anyhow!(IS_BEHIND)),
                        Ok(_) => self.look_again(comparison).await.err(),
                        Err(error) => Some(anyhow!("{error:#}")),
                    };
                });
            }
            stream::iter(looks).buffer_unordered(self.sharing.connections).collect::<()>().await;
        }
        for comparison in comparisons.iter_mut().filter(|it| it.failure.is_none()) {
            comparison.failure = self.conclude(comparison, witness).err();
        }
    }

    /// Clears each suspect that is right by now, and confirms each that the mirror has stood still on.
    async fn look_again(&self, comparison: &mut Comparison) -> Result<()> {
        let Comparison { table, suspects, confirmed, .. } = comparison;
        let mirror = self.mirror_rows(*table, suspects).await?;
        let fingerprint = |key: &Key| mirror.get(key).map(|entry| entry.slot);
        suspects.retain(|key, suspect| fingerprint(key) != suspect.source);
        let source = self.source_rows(*table, suspects).await?;
        for (key, suspect) in std::mem::take(suspects) {
            let now = Suspect {
                key: suspect.key,
                mirror: mirror.get(&key).copied(),
                source: source.get(&key).copied(),
            };
            if fingerprint(&key) == now.source {
                continue;
            }
            if now.mirror == suspect.mirror {
                confirmed.push(now);
            } else {
                suspects.insert(key, now);
            }
        }
        Ok(())
    }

    fn conclude(&self, comparison: &mut Comparison, witness: &dyn Witness) -> Result<()> {
        let Comparison { table, verdict, suspects, confirmed, .. } = comparison;
        verdict.changing += std::mem::take(suspects).len() as u64;
        confirmed.sort_by(|a, b| a.key.cmp(&b.key));
        for suspect in confirmed.drain(..) {
            let (difference, count) = match (suspect.mirror, suspect.source) {
                (None, _) => (Difference::Missing, &mut verdict.missing),
                (_, None) => (Difference::Extra, &mut verdict.extra),
                _ => (Difference::Differs, &mut verdict.differing),
            };
            *count += 1;
            witness.note_difference(self.normalizer.table(*table), difference, &suspect.key)?;
        }
        Ok(())
    }

    async fn mirror_rows(
        &self,
        table: TableId,
        suspects: &BTreeMap<Key, Suspect>,
    ) -> Result<BTreeMap<Key, Entry>> {
        let _turn = self.pulse.beating_during(self.sharing.sink_reads.enter(1)).await;
        let mut found = BTreeMap::<Key, Entry>::new();
        let mut batches = self.stored(table).await?;
        while let Some(stored) = batches.try_next().await? {
            for (key, entry) in
                stored.keys.into_iter().zip(stored.entries).filter(|(key, _)| suspects.contains_key(key))
            {
                found
                    .entry(key)
                    .and_modify(|first| *first = Entry { slot: DOUBLED, ..entry })
                    .or_insert(entry);
            }
        }
        Ok(found)
    }

    async fn source_rows(
        &self,
        table: TableId,
        suspects: &BTreeMap<Key, Suspect>,
    ) -> Result<BTreeMap<Key, Slot>> {
        let (keys, mut found) =
            (suspects.values().map(|suspect| suspect.key.clone()).collect::<Vec<_>>(), BTreeMap::new());
        for keys in keys.chunks(LOOKUP_KEYS) {
            for changes in self.look_up(table, keys, Version(0)).await?.changes {
                let read = fingerprints(self.normalizer.table(table), &changes.rows, self.normalizer.seed());
                found.extend(changes.keys.into_iter().zip(read.into_iter().map(|entry| entry.slot)));
            }
        }
        Ok(found)
    }
}
