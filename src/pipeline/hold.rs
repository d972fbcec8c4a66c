//! Holds changes back until their transactions are whole. The checkpoint waits behind the oldest
//! held change, so after a crash they are simply read again.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use super::{
    batch::Batch,
    cut::{self, Cut, Facts},
    progress::Progress,
};
use crate::{
    model::{Changes, Origin, Time, Version},
    store::{Checkpoint, Receipts},
};

const TIMEOUT: Duration = Duration::from_secs(300);
/// What counting one transaction takes, roughly.
const TRANSACTION_BYTES: usize = 200;

pub struct Hold {
    batches: VecDeque<Held>,
    /// Transactions past the cut, by commit time and id. Whole ones stay, to absorb duplicates.
    transactions: BTreeMap<(Version, u64), Transaction>,
    sealed_batches: u64,
    published: Option<Version>,
    sealed: Option<Version>,
    /// A transaction up to here may have records that this read will never get.
    missed_until: Option<Version>,
    allowed_lateness: Duration,
    max_bytes: usize,
}

struct Held {
    changes: Vec<Changes>,
    receipts: Receipts,
    since: Time,
    number: u64,
}

struct Transaction {
    total: usize,
    records: BTreeSet<u64>,
    since: Time,
    /// The number of the batch that held its first record.
    first_batch: u64,
}

impl Transaction {
    fn is_whole(&self) -> bool {
        self.records.len() >= self.total
    }
}

impl Hold {
    pub fn new(checkpoint: &Checkpoint, allowed_lateness: Duration, max_bytes: usize) -> Self {
        let (published, sealed) = (checkpoint.cut, checkpoint.sealed_cut);
        let start = checkpoint.start.and_then(|start| start.time()).map(Version::at);
        let was_row_by_row = published.is_none() && checkpoint.counts.applied > 0;
        Self {
            missed_until: start.max(was_row_by_row.then_some(checkpoint.newest)),
            batches: VecDeque::new(),
            transactions: BTreeMap::new(),
            sealed_batches: 0,
            published,
            sealed,
            allowed_lateness,
            max_bytes,
        }
    }

    /// The stream may have dropped records of transactions up to this time.
    pub fn note_missed(&mut self, until: Version) {
        self.missed_until = self.missed_until.max(Some(until));
    }

    /// Whether a commit that a crash cut short has yet to be made again.
    pub fn is_recovering(&self) -> bool {
        self.sealed > self.published
    }

    /// Takes the batch's changes and receipts, and gives back those that can be committed. Scans'
    /// rows belong to no transaction, and pass. `is_last` gives back everything.
    pub fn exchange(
        &mut self,
        batch: &mut Batch,
        progress: &Progress,
        now: Time,
        is_last: bool,
    ) -> Option<Cut> {
        self.take(batch, now);
        let everything = self.newest_held(|_| true).max(Some(progress.newest()));
        let mut facts = self.facts(progress, now);
        if is_last {
            (facts.settled, facts.overdue) = (everything, everything);
        }
        let mut cut =
            cut::decide(facts).map(|cut| Cut { is_forced: cut.is_forced || self.splits(cut), ..cut });
        // A recovery reads much again that is published already, and that need not wait.
        self.release(cut.map(|cut| cut.version).or(self.published), batch);
        // The further a forced cut goes, the more of the slow shards' backlog passes unheld.
        for is_first_try in [true, false] {
            if self.is_over_budget() {
                let overdue = if is_first_try { self.median_held().max(self.sealed) } else { everything };
                cut = cut::decide(Facts { overdue: overdue.max(self.published), ..facts }).or(cut);
                self.release(cut.map(|cut| cut.version), batch);
            }
        }
        cut
    }

    fn take(&mut self, batch: &mut Batch, now: Time) {
        let is_idle = batch.marks.is_empty();
        self.sealed_batches += 1;
        self.count(batch, now);
        let changes: Vec<_> =
            batch.changes.extract_if(.., |changes| changes.origin != Origin::Scan).collect();
        let receipts = std::mem::take(&mut batch.receipts);
        match self.batches.back_mut() {
            Some(last) if is_idle && changes.is_empty() => last.receipts.add(receipts),
            _ => self.batches.push_back(Held { changes, receipts, since: now, number: self.sealed_batches }),
        }
    }

    fn facts(&self, progress: &Progress, now: Time) -> Facts {
        let is_awaited = |((version, _), transaction): &(&(Version, u64), &Transaction)| {
            let may_be_missed = self.missed_until.is_some_and(|until| *version <= until);
            let is_given_up = may_be_missed && transaction.since + self.allowed_lateness <= now;
            !transaction.is_whole() && !is_given_up
        };
        let incomplete = || self.transactions.iter().filter(is_awaited);
        let timed_out = incomplete().filter(|(_, transaction)| transaction.since + TIMEOUT <= now);
        let held_too_long = self.newest_held(|held| held.since + TIMEOUT + self.allowed_lateness <= now);
        Facts {
            slowest: progress.slowest(),
            settled: progress.caught_up_at().and_then(|at| progress.newest_at(at - self.allowed_lateness)),
            first_incomplete: incomplete().next().map(|(id, _)| id.0),
            overdue: timed_out.map(|(id, _)| id.0).max().max(held_too_long),
            sealed: self.sealed,
            published: self.published,
            allowed_lateness: self.allowed_lateness,
        }
    }

    /// Whether the cut passes a transaction that has been given up.
    fn splits(&self, cut: Cut) -> bool {
        self.transactions.range(..=(cut.version, u64::MAX)).any(|(_, transaction)| !transaction.is_whole())
    }

    fn held(&self) -> impl Iterator<Item = &Changes> {
        self.batches.iter().flat_map(|held| &held.changes)
    }

    fn is_over_budget(&self) -> bool {
        let bytes =
            self.held().map(Changes::bytes).sum::<usize>() + self.transactions.len() * TRANSACTION_BYTES;
        // A recovery must gather the batch that was cut short as well, in the room of the one it does not commit.
        bytes > self.max_bytes * if self.is_recovering() { 2 } else { 1 }
    }

    fn median_held(&self) -> Option<Version> {
        let mut versions: Vec<_> = self.held().flat_map(Changes::versions).collect();
        let middle = versions.len().checked_sub(1)? / 2;
        Some(*versions.select_nth_unstable(middle).1)
    }

    /// Those that wait behind held changes.
    pub fn receipts_mut(&mut self) -> impl Iterator<Item = &mut Receipts> {
        self.batches.iter_mut().map(|held| &mut held.receipts)
    }

    pub fn published(&self) -> Option<Version> {
        self.published
    }

    /// The highest cut that any of its tables may have reached.
    pub fn furthest_cut(&self) -> Option<Version> {
        self.published.max(self.sealed)
    }

    /// The commit time of a transaction that has lacked records since before `time`.
    pub fn incomplete_since(&self, time: Time) -> Option<Version> {
        let is_stuck = |transaction: &Transaction| !transaction.is_whole() && transaction.since < time;
        self.transactions
            .iter()
            .find(|(_, transaction)| is_stuck(transaction))
            .map(|((version, _), _)| *version)
    }

    pub fn into_changes(self) -> impl Iterator<Item = Changes> {
        self.batches.into_iter().flat_map(|held| held.changes)
    }

    fn count(&mut self, batch: &mut Batch, now: Time) {
        for mark in
            std::mem::take(&mut batch.marks).into_iter().filter(|mark| Some(mark.version) > self.published)
        {
            let id = (mark.version, mark.transaction);
            // Most transactions are one whole record, and need no entry.
            if mark.total > 1 || mark.is_chunked {
                let (total, first_batch) = (mark.total as usize, self.sealed_batches);
                let new = || Transaction { total, records: BTreeSet::new(), since: now, first_batch };
                self.transactions.entry(id).or_insert_with(new).records.extend(mark.record);
            }
        }
    }

    fn newest_held(&self, counts: impl Fn(&Held) -> bool) -> Option<Version> {
        self.batches
            .iter()
            .filter(|held| counts(held))
            .flat_map(|held| &held.changes)
            .flat_map(Changes::versions)
            .max()
    }

    fn release(&mut self, cut: Option<Version>, batch: &mut Batch) {
        let Some(cut) = cut else { return };
        for held in &mut self.batches {
            for changes in std::mem::take(&mut held.changes) {
                let passes: Vec<_> = changes.versions().map(|version| version <= cut).collect();
                match (passes.contains(&true), passes.contains(&false)) {
                    (_, false) => batch.changes.push(changes),
                    (false, true) => held.changes.push(changes),
                    (true, true) => {
                        batch.changes.push(changes.filter(&passes));
                        held.changes
                            .push(changes.filter(&passes.iter().map(|passes| !passes).collect::<Vec<_>>()));
                    }
                }
            }
        }
        self.transactions = self.transactions.split_off(&(Version(cut.0.saturating_add(1)), 0));
        self.published = Some(cut);
        // A transaction's count is not stored, so the checkpoint may not pass any of its records,
        // not even one that was excluded or bad.
        let first_waiting = self.transactions.values().map(|transaction| transaction.first_batch).min();
        while let Some(held) = self.batches.pop_front_if(|held| {
            held.changes.is_empty() && first_waiting.is_none_or(|first| held.number < first)
        }) {
            batch.receipts.add(held.receipts);
        }
    }
}
