//! Scans that write. Their rows carry a version that was seen on the stream before they were
//! read, so they beat every change that they reflect and lose to every later one.

use std::collections::BTreeSet;

use anyhow::Result;
use futures::TryStreamExt;
use tokio::sync::mpsc::Sender;

use super::{
    LOOKUP_KEYS, Range, Scanner,
    fingerprints::{SinkRows, Unmet, fingerprints, key_text},
    only_passing,
    pages::{Pages, ScannedPage},
};
use crate::{
    model::{Advance, Changes, Op, TableId, Version},
    normalize::Parsed,
};

pub struct Job {
    pub table: TableId,
    pub version: Version,
    /// A row of the sink above this has no real commit time, and is written again.
    pub ceiling: Version,
    pub range: Range,
    /// Writes only rows that differ from the sink's, and deletes those that the source lacks.
    pub compares: bool,
    /// The table has a lookback that has no cursor yet.
    pub sets_lookback: bool,
}

pub struct Step {
    pub table: TableId,
    pub parsed: Parsed,
    /// To be stored once the rows are committed.
    pub advance: Option<Advance>,
}

impl Scanner {
    pub async fn load(&self, mut job: Job, out: &Sender<Step>) -> Result<()> {
        let table = job.table;
        let schema = self.normalizer.table(job.table);
        let send = |parsed, advance| out.send(Step { table, parsed, advance });
        if !schema.has_key() {
            // Its rows could not be told from those that the stream brings.
            return Ok(send(Parsed::default(), Some(Advance::Done)).await?);
        }
        let mut highest = None;
        if let Some(lookback) =
            schema.lookback.as_ref().filter(|_| job.sets_lookback || job.range.lookback.is_some())
        {
            highest = Some(self.database.highest(schema, lookback).await?.unwrap_or_default());
        }
        if let Some(cursor) = highest.clone().filter(|_| job.sets_lookback) {
            job.range.lookback.iter_mut().for_each(|(_, from)| from.clone_from(&cursor));
            send(Parsed::default(), Some(Advance::Lookback(cursor))).await?;
        }

        let is_lookback = job.range.lookback.is_some();
        let mut unmet = if job.compares { Some(self.unmet(table).await?) } else { None };
        let mut pages = Pages::new(self, table, job.range.clone(), job.version);
        while let Some(ScannedPage { mut parsed, last, rows }) = pages.next().await? {
            if !is_lookback && job.range.from.is_none() {
                parsed = only_passing(parsed);
            }
            unmet.iter_mut().try_for_each(|unmet| self.drop_equal(&mut parsed, unmet, job.ceiling))?;
            send(parsed, (!is_lookback).then_some(Advance::Page { last, rows: rows as u64 })).await?;
        }
        drop(pages);
        if let Some(mut unmet) = unmet.filter(|unmet| unmet.count > 0) {
            let _turn = self.pulse.beating_during(self.sharing.sink_reads.enter(1)).await;
            let mut batches = self.stored(table).await?;
            while let Some(stored) = batches.try_next().await? {
                let found = unmet.get_all(&stored.keys)?;
                let is_newer = |version| version > job.version && version <= job.ceiling;
                let suspects: Vec<_> = (0..found.len())
                    .filter(|&row| found[row].is_some() && !is_newer(stored.entries[row].version))
                    .collect();
                for rows in suspects.chunks(LOOKUP_KEYS) {
                    send(self.settle(&job, &stored, rows, &mut unmet).await?, None).await?;
                }
            }
        }
        let advance = if is_lookback { highest.map(Advance::Lookback) } else { Some(Advance::Done) };
        Ok(send(Parsed::default(), advance).await?)
    }

    fn drop_equal(&self, parsed: &mut Parsed, unmet: &mut Unmet, ceiling: Version) -> Result<()> {
        for changes in &mut parsed.changes {
            let read =
                fingerprints(self.normalizer.table(changes.table), &changes.rows, self.normalizer.seed());
            let pairs = unmet.meet(&changes.keys)?.into_iter().zip(read);
            let differs: Vec<_> = pairs
                .map(|(stored, read)| {
                    stored.is_none_or(|stored| stored.slot != read.slot || stored.version > ceiling)
                })
                .collect();
            *changes = changes.filter(&differs);
        }
        parsed.changes.retain(|changes| !changes.keys.is_empty());
        Ok(())
    }

    /// Looks up rows that the scan did not meet, which a resumed one has many of, and deletes those that are gone.
    async fn settle(
        &self,
        job: &Job,
        stored: &SinkRows,
        rows: &[usize],
        unmet: &mut Unmet,
    ) -> Result<Parsed> {
        let Job { table, version, ceiling, .. } = *job;
        let schema = self.normalizer.table(table);
        let keys: Vec<_> = rows.iter().map(|&row| key_text(schema, &stored.rows, row)).collect();
        let mut parsed = self.look_up(table, &keys, version).await?;
        let present: BTreeSet<_> = parsed.changes.iter().flat_map(|changes| changes.keys.clone()).collect();
        self.drop_equal(&mut parsed, unmet, ceiling)?;
        let gone = rows.iter().filter(|&&row| !present.contains(&stored.keys[row]));
        let gone: Vec<_> = gone.map(|&row| (row, version)).collect();
        if !gone.is_empty() {
            parsed.changes.push(Changes::restated(schema, Op::Delete, &stored.rows, &stored.keys, &gone));
        }
        Ok(parsed)
    }
}
