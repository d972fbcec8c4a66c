//! Keeps back the changes of tables that have an interval of their own. The checkpoint waits behind the oldest,
//! so after a crash they are simply read again.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use tokio::time::Instant;

use super::batch::Batch;
use crate::{
    config::Config,
    model::{Changes, Origin, TableId, Time},
    store::{Ahead, Receipts},
};

#[derive(Default)]
pub struct Waiting {
    tables: BTreeMap<TableId, Schedule>,
    batches: VecDeque<Kept>,
    max_bytes: usize,
    is_hurried: bool,
}

struct Schedule {
    name: String,
    interval: Duration,
    due_at: Instant,
    /// Of the last batch that left none of its changes waiting.
    read_to: Option<Time>,
}

/// What is left of one batch, with the receipts of later ones that have nothing left.
struct Kept {
    changes: Vec<Changes>,
    receipts: Receipts,
    since: Time,
}

impl Waiting {
    pub fn new(config: &Config) -> Self {
        let tables = config.tables.iter().filter_map(|(name, table)| {
            Some((
                name.id(),
                Schedule {
                    name: name.to_string(),
                    interval: table.interval?,
                    due_at: Instant::now(),
                    read_to: None,
                },
            ))
        });
        Self {
            tables: tables.collect(),
            batches: VecDeque::new(),
            max_bytes: config.limits.held_bytes(),
            is_hurried: false,
        }
    }

    /// The next batch takes all that waits.
    pub fn hurry(&mut self) {
        self.is_hurried = true;
    }

    /// When the oldest change that waits was sealed.
    pub fn since(&self) -> Option<Time> {
        self.batches.front().map(|kept| kept.since)
    }

    /// Takes from the batch what must wait, and gives it what has waited enough. Only a table that
    /// `is_following` waits: another's changes are passed over, or decide where it stops.
    pub fn exchange(&mut self, batch: &mut Batch, is_following: impl Fn(TableId) -> bool, now: Time) {
        let kept_bytes: usize = self.batches.iter().flat_map(|kept| &kept.changes).map(Changes::bytes).sum();
        let scanned: BTreeSet<_> =
            batch.changes.iter().filter(|it| it.origin == Origin::Scan).map(|it| it.table).collect();
        let moment = Instant::now();
        let mut early: BTreeSet<_> =
            self.tables.iter().filter(|(_, it)| it.due_at > moment).map(|(id, _)| *id).collect();
        let new = batch.changes.iter().filter(|changes| early.contains(&changes.table));
        // So only positions ever wait, and never a request, a chunked record or a table that is catching up.
        if std::mem::take(&mut self.is_hurried)
            || batch.receipts.is_pressing()
            || kept_bytes + new.map(Changes::bytes).sum::<usize>() > self.max_bytes
        {
            early.clear();
        }
        let with_changes = self.batches.iter().flat_map(|kept| &kept.changes).chain(&batch.changes);
        let with_changes: BTreeSet<_> = with_changes.map(|changes| changes.table).collect();
        early.retain(|id| with_changes.contains(id) && !scanned.contains(id) && is_following(*id));

        let Receipts { read_to, heartbeat, .. } = batch.receipts;
        self.keep(batch, &early, now);
        self.release(batch, &early);
        batch.receipts.heartbeat = heartbeat;
        for (id, schedule) in self.tables.iter_mut().filter(|(id, _)| !early.contains(id)) {
            schedule.read_to = read_to;
            if with_changes.contains(id) {
                schedule.due_at = moment + schedule.interval;
            }
        }
        let except =
            || early.iter().map(|id| (self.tables[id].name.clone(), self.tables[id].read_to)).collect();
        batch.ahead =
            read_to.filter(|_| !early.is_empty()).map(|read_to| Ahead { read_to, except: except() });
    }

    fn keep(&mut self, batch: &mut Batch, early: &BTreeSet<TableId>, now: Time) {
        let changes: Vec<_> =
            batch.changes.extract_if(.., |changes| early.contains(&changes.table)).collect();
        let receipts = std::mem::take(&mut batch.receipts);
        match self.batches.back_mut() {
            Some(last) if changes.is_empty() => last.receipts.add(receipts),
            _ => self.batches.push_back(Kept { changes, receipts, since: now }),
        }
    }

    fn release(&mut self, batch: &mut Batch, early: &BTreeSet<TableId>) {
        for kept in &mut self.batches {
            batch.changes.extend(kept.changes.extract_if(.., |changes| !early.contains(&changes.table)));
        }
        while let Some(kept) = self.batches.pop_front_if(|kept| kept.changes.is_empty()) {
            batch.receipts.add(kept.receipts);
        }
    }
}
