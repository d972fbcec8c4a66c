//! Compares a table with its source and writes nothing. A late change and a lost one look alike,
//! so a row is reported only if the mirror has stood still on it while the stream settled.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::{TryStreamExt, future::BoxFuture};
use serde::Serialize;

use super::{
    KeyText, LOOKUP_KEYS, Range, Scanner,
    fingerprints::{DOUBLED, fingerprints, key_text},
    only_passing,
};
use crate::{
    model::{Key, TableId, Version},
    state::{Entry, Slot},
};

/// Suspects held in memory before they are checked again.
const SUSPECTS: usize = 200_000;
const ROUNDS: usize = 3;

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

/// Resolves once everything that the source committed before the call has had time to arrive.
type Settle<'a> = &'a (dyn Fn() -> BoxFuture<'static, Result<()>> + Sync);
type Report<'a> = &'a mut (dyn FnMut(Difference, &KeyText) -> Result<()> + Send);

impl Scanner {
    pub async fn verify(&self, table: TableId, settle: Settle<'_>, report: Report<'_>) -> Result<Verdict> {
        let schema = self.normalizer.table(table);
        let seed = self.normalizer.seed();
        let mut verdict = Verdict::default();
        let mut suspects = BTreeMap::new();
        let mut unmet = self.unmet(table).await?;
        let mut pages = self.pages(table, Range::default(), Version(0));
        while let Some((parsed, ..)) = pages.try_next().await? {
            let parsed = only_passing(parsed);
            verdict.rows +=
                (parsed.letters.len() + parsed.changes.iter().map(|it| it.keys.len()).sum::<usize>()) as u64;
            for letter in &parsed.letters {
                verdict.missing += 1;
                report(Difference::Missing, &vec![letter.cause.clone()])?;
            }
            for changes in &parsed.changes {
                let pairs =
                    unmet.meet(&changes.keys)?.into_iter().zip(fingerprints(schema, &changes.rows, seed));
                for (row, (mirror, read)) in
                    pairs.enumerate().filter(|(_, (mirror, read))| mirror.map(|m| m.slot) != Some(read.slot))
                {
                    suspects.insert(
                        changes.keys[row],
                        Suspect {
                            key: key_text(schema, &changes.rows, row),
                            mirror,
                            source: Some(read.slot),
                        },
                    );
                }
            }
            if suspects.len() >= SUSPECTS {
                self.recheck(table, std::mem::take(&mut suspects), settle, report, &mut verdict).await?;
            }
        }
        if unmet.count > 0 {
            let mut batches = self.stored(table).await?;
            while let Some(stored) = batches.try_next().await? {
                for (row, mirror) in
                    unmet.meet(&stored.keys)?.into_iter().enumerate().filter(|(_, mirror)| mirror.is_some())
                {
                    suspects.insert(
                        stored.keys[row],
                        Suspect { key: key_text(schema, &stored.rows, row), mirror, source: None },
                    );
                }
                if suspects.len() >= SUSPECTS {
                    self.recheck(table, std::mem::take(&mut suspects), settle, report, &mut verdict).await?;
                }
            }
        }
        self.recheck(table, suspects, settle, report, &mut verdict).await?;
        Ok(verdict)
    }

    async fn recheck(
        &self,
        table: TableId,
        mut suspects: BTreeMap<Key, Suspect>,
        settle: Settle<'_>,
        report: Report<'_>,
        verdict: &mut Verdict,
    ) -> Result<()> {
        let mut confirmed = Vec::new();
        for _ in 0..ROUNDS {
            if suspects.is_empty() {
                break;
            }
            settle().await?;
            let mirror = self.mirror_rows(table, &suspects).await?;
            let fingerprint = |key: &Key| mirror.get(key).map(|entry| entry.slot);
            suspects.retain(|key, suspect| fingerprint(key) != suspect.source);
            let source = self.source_rows(table, &suspects).await?;
            for (key, suspect) in std::mem::take(&mut suspects) {
                let now = Suspect {
                    key: suspect.key,
                    mirror: mirror.get(&key).copied(),
                    source: source.get(&key).copied(),
                };
                if fingerprint(&key) == now.source {
                    continue;
                }
                if now.mirror == suspect.mirror {
                    confirmed.push(now)
                } else {
                    drop(suspects.insert(key, now))
                }
            }
        }
        verdict.changing += suspects.len() as u64;
        confirmed.sort_by(|a, b| a.key.cmp(&b.key));
        for suspect in confirmed {
            let (difference, count) = match (suspect.mirror, suspect.source) {
                (None, _) => (Difference::Missing, &mut verdict.missing),
                (_, None) => (Difference::Extra, &mut verdict.extra),
                _ => (Difference::Differs, &mut verdict.differing),
            };
            *count += 1;
            report(difference, &suspect.key)?;
        }
        Ok(())
    }

    async fn mirror_rows(
        &self,
        table: TableId,
        suspects: &BTreeMap<Key, Suspect>,
    ) -> Result<BTreeMap<Key, Entry>> {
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
