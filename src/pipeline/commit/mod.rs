//! The commit protocol: seal, remember, commit, checkpoint. A kill between any two writes here
//! leaves a state from which reading again gives the same tables.
//!
//! This file has the steps. `screening` comes before them, and `retrying` decides when step 3 is tried again and
//! when a table is left behind.

mod retrying;
mod screening;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::Result;
use futures::{StreamExt, stream};
use tokio::time::Instant;

use super::{
    batch::Batch,
    context::Context,
    dead_letters::DeadLetters,
    erasure::drop_letters_of_the_erased,
    history::Addition,
    lane::Lane,
    report,
    table::{Event, Roster},
};
use crate::{
    model::{Advance, Changes, Counts, Digest, Fault, Key, Op, Origin, Stop, TableId, Time, Version},
    normalize::Parsed,
    platform::cpu,
    sink::{Cuts, Outcome, STEP_LIMIT, commit_limit},
    state::{Merge, Slots},
    store::{
        Committed, LaneId, Receipts, Remembered, TableRecord,
        ledger::{self, LedgerFile, Sections},
        positions,
    },
};

/// A sealed batch on its way into the sink.
pub struct Commit<'a> {
    context: &'a Context,
    roster: &'a mut Roster,
    letters: &'a mut DeadLetters,
    lane: &'a mut Lane,
    /// Its changes have been moved into `owed`.
    batch: Batch,
    cut: Option<Version>,
    began: Instant,
    /// What tables have yet to get.
    owed: BTreeMap<TableId, Owed>,
    /// Each table that has had all of it, with its merge.
    applied: Vec<Merge>,
    /// The sink has taken some rows.
    has_written: bool,
    /// Tables that this commit leaves behind.
    stopped: BTreeSet<TableId>,
    passed_over: Vec<Changes>,
}

#[derive(Default)]
struct Owed {
    changes: Arc<Vec<Changes>>,
    refused_keys: HashMap<Key, String>,
    /// A second attempt may find its own changes applied, so the first one's counts stand.
    counts: Option<Counts>,
    /// The digests before and after, as step 2 has stored them.
    remembered: Option<[Digest; 2]>,
    failures: u32,
    /// An attempt may yet land.
    is_in_doubt: bool,
    /// What this attempt adds to the table's history.
    addition: Option<Addition>,
    /// The table has this, and waits for its history.
    applied: Option<Merge>,
}

/// What a commit leaves for the rest of the session.
pub struct Aftermath {
    /// Changes from the source to tables that are behind, and the misfits that may be among them.
    pub passed_over: Parsed,
    pub has_seen_migration: bool,
}

impl<'a> Commit<'a> {
    /// Step 1. See [`Lane::seal`].
    pub async fn seal(
        context: &'a Context,
        roster: &'a mut Roster,
        letters: &'a mut DeadLetters,
        lane: &'a mut Lane,
        expired: Option<Time>,
        is_last: bool,
    ) -> Result<Self> {
        let began = Instant::now();
        let (mut batch, cut) = lane.seal(roster, expired, is_last).await?;
        let mut owed = BTreeMap::<_, Owed>::new();
        for changes in batch.changes.drain(..) {
            Arc::make_mut(&mut owed.entry(changes.table).or_default().changes).push(changes);
        }
        let stopped = std::mem::take(&mut batch.refused);
        let applied = Vec::new();
        Ok(Self {
            context,
            roster,
            letters,
            lane,
            batch,
            cut,
            began,
            owed,
            applied,
            has_written: false,
            stopped,
            passed_over: Vec::new(),
        })
    }

    /// Steps 2 to 4.
    pub async fn finish(mut self) -> Result<Aftermath> {
        let of_others: Vec<_> =
            self.owed.keys().copied().filter(|&id| !self.lane.serves(self.roster.get(id))).collect();
        of_others.into_iter().for_each(|id| self.pass_over(id));
        let has_seen_migration = self.confirm_columns().await?;
        self.note_misfits();
        retrying::write_all(&mut self).await?;
        let misfits = std::mem::take(&mut self.batch.misfits);
        self.checkpoint().await?;
        let passed_over = Parsed { changes: self.passed_over, misfits, ..Parsed::default() };
        Ok(Aftermath { passed_over, has_seen_migration })
    }

    /// A table may be opened in the middle of a commit, with deletes that a crash interrupted.
    fn owe_removals(&mut self) {
        for table in self.roster.iter().filter(|table| table.has_rows_to_remove()) {
            let id = table.id();
            if !self.lane.is_recovering()
                && table.is_writable()
                && self.lane.serves(table)
                && !self.stopped.contains(&id)
            {
                self.owed.entry(id).or_default();
            }
        }
    }

    /// Steps 2 and 3 for these tables. The inner error is the whole sink's, and changes nothing.
    async fn attempt(&mut self, tables: &[TableId]) -> Result<Result<()>> {
        let mut merges =
            cpu::in_place(|| tables.iter().map(|&id| self.merge(id)).collect::<Result<Vec<_>>>())?;
        let Some(histories) = self.sift(&mut merges).await? else { return self.remember(&[]).await.map(Ok) };
        self.remember(&merges).await?;
        let cuts = self.cuts(tables.len() == self.owed.len() && self.stopped.is_empty());
        for keyless in merges.extract_if(.., |merge| !merge.table.has_key()).collect::<Vec<_>>() {
            self.note_outcome(keyless, Outcome::Applied(Slots::ByKey)).await?;
        }
        if self.context.abilities.commits_together {
            merges.extend(histories);
            return self.write(merges, cuts).await;
        }
        if let Err(error) = self.write(merges, cuts).await? {
            return Ok(Err(error));
        }
        let is_due = |history: &Merge| self.owed[&history.table.name.id()].applied.is_some();
        let due: Vec<_> = histories.into_iter().filter(is_due).collect();
        if due.is_empty() { Ok(Ok(())) } else { self.write(due, cuts).await }
    }

    async fn write(&mut self, merges: Vec<Merge>, cuts: Cuts) -> Result<Result<()>> {
        let Context { sink, writer, board, .. } = self.context;
        board.turning.expect_wait("a commit to the sink", commit_limit(&merges));
        let outcomes = match sink.commit(&merges, cuts, writer).await {
            Ok(outcomes) => outcomes,
            Err(error) if Stop::of(&error).is_some() => return Err(error),
            Err(error) => return Ok(Err(error)),
        };
        for (merge, outcome) in merges.into_iter().zip(outcomes) {
            board.turning.note_turn();
            self.note_outcome(merge, outcome).await?;
        }
        Ok(Ok(()))
    }

    fn merge(&self, id: TableId) -> Result<Merge> {
        let Owed { changes, refused_keys, .. } = &self.owed[&id];
        let ceiling = self.context.ceiling(self.lane.progress().newest());
        // A recovery's deletes belong to the cut that it has yet to reach.
        let takes_pending = !self.lane.is_recovering();
        self.roster.get(id).merge(changes.clone(), takes_pending, ceiling, refused_keys)
    }

    /// The merges for these tables' histories. None if any table has failed in that.
    async fn sift(&mut self, merges: &mut [Merge]) -> Result<Option<Vec<Merge>>> {
        let Context { sink, board, .. } = self.context;
        let (roster, owed) = (&*self.roster, &self.owed);
        let mut sifts = Vec::new();
        for merge in merges.iter_mut().filter(|merge| merge.table.history.is_some()) {
            let id = merge.table.id;
            sifts.push(async move {
                board.turning.expect_wait("a look-up in a history", STEP_LIMIT);
                (id, roster.get(id).sift(merge, &owed[&id].refused_keys).await)
            });
        }
        let sifted: Vec<_> = stream::iter(sifts).buffered(sink.tables_at_once()).collect().await;
        let mut histories = Vec::new();
        let mut has_failed = false;
        for (id, sifted) in sifted {
            let owed = self.owed.entry(id).or_default();
            owed.applied = None;
            match sifted {
                Ok(sifted) => {
                    let (history, addition) = sifted.unzip();
                    owed.addition = addition;
                    histories.extend(history);
                }
                Err(error) => {
                    has_failed = true;
                    owed.failures += 1;
                    let table = self.roster.get_mut(id);
                    table.close();
                    table.fail(Fault::of(&error))?;
                }
            }
        }
        Ok((!has_failed).then_some(histories))
    }

    /// Step 2: stores what the sink cannot. This only adds.
    async fn remember(&mut self, merges: &[Merge]) -> Result<()> {
        let Context { lease, abilities, .. } = self.context;
        drop_letters_of_the_erased(self.context, &mut self.batch.letters, self.lane.normalizer()).await?;
        let letters = self.letters.store(&mut self.batch, merges, self.lane).await?;
        let pieces = self.lane.store_pieces(&self.batch.receipts).await?;
        let mut changed = Vec::new();
        for merge in merges.iter().filter(|merge| abilities.is_readable() && !merge.is_empty()) {
            let id = merge.table.id;
            let digests =
                [self.roster.get(id).index().expect("it has just been merged").digest, merge.digest];
            let is_new = self.owed.entry(id).or_default().remembered.replace(digests) != Some(digests);
            // Opening the table again has left it only the digest that it was found with.
            if is_new || lease.manifest().table(&merge.table.name).digests != digests {
                changed.push((merge, digests.to_vec()));
            }
        }
        let (tables, ledger) = self.records(changed, |op| op == Op::Delete).await?;
        let mut has_news = letters.is_some() || !pieces.is_empty() || !tables.is_empty();
        for merge in
            merges.iter().filter(|merge| self.owed[&merge.table.id].addition.is_some_and(|it| it.disagrees))
        {
            lease.change().unsettle_history(&merge.table.name);
            has_news = true;
        }
        let cut = self.cut.filter(|_| abilities.is_readable());
        let newest = self.lane.progress().newest();
        lease.change().remember(Remembered {
            lane: self.lane.id(),
            cut,
            newest,
            tables,
            ledger,
            pieces,
            letters,
        });
        if has_news { lease.write().await } else { Ok(()) }
    }

    /// What the manifest is to say of each merge's table. The versions of the winners that `kept` picks go into one file.
    async fn records(
        &self,
        merges: Vec<(&Merge, Vec<Digest>)>,
        kept: impl Fn(Op) -> bool,
    ) -> Result<(Vec<TableRecord>, Option<LedgerFile>)> {
        let Context { lease, clock, .. } = self.context;
        let mut records = Vec::new();
        let mut sections = Sections::new();
        for (merge, digests) in merges {
            let winners = merge.winners.iter().filter(|winner| kept(winner.op));
            let entries: Vec<_> = winners.map(|winner| (winner.key, winner.version)).collect();
            if !entries.is_empty() {
                sections.insert(lease.change().ledger_of(&merge.table.name), entries);
            }
            records.push(TableRecord { name: merge.table.name.clone(), digests });
        }
        Ok((records, ledger::write(lease, sections, clock.now()).await?))
    }

    /// `completes` says that every table of this lane will then be at its cut.
    fn cuts(&self, completes: bool) -> Cuts {
        let manifest = self.context.lease.manifest();
        let closed = &self.batch.receipts.closed_places;
        let reached = manifest.readings().map(|(lane, reading)| {
            let is_ours =
                lane == self.lane.id() || matches!(lane, LaneId::Place(place) if closed.contains(&place));
            if is_ours && completes { self.cut } else { reading.checkpoint.cut }
        });
        Cuts { these_tables: self.cut, every_table: reached.min().flatten().filter(|_| self.cut.is_some()) }
    }

    /// `merge` is a table's or its history's.
    async fn note_outcome(&mut self, merge: Merge, outcome: Outcome) -> Result<()> {
        let id = merge.table.name.id();
        let is_history = merge.table.is_history();
        let table = self.roster.get_mut(id);
        let owed = self.owed.entry(id).or_default();
        if !is_history {
            owed.counts.get_or_insert(merge.counts);
        }
        owed.failures += u32::from(!matches!(
            outcome,
            Outcome::Applied(_) | Outcome::Again | Outcome::Refused(_) | Outcome::Moved(_)
        ));
        match outcome {
            Outcome::Applied(slots) => {
                let has_written = merge.changes_rows();
                self.has_written |= has_written;
                if let Some(addition) = owed.addition.take_if(|_| is_history) {
                    table.note_addition(addition, &merge)?;
                    self.context.board.metrics.history_versions.inc_by(merge.winners.len() as u64);
                } else {
                    table.apply(&merge, slots, !self.lane.is_recovering(), owed.addition.is_some())?;
                    owed.applied = Some(merge);
                }
                if owed.addition.is_none() {
                    self.settle(id, has_written);
                }
            }
            Outcome::Again => {}
            Outcome::Moved(moves) => table.follow(moves).await?,
            Outcome::Refused(keys) => {
                owed.refused_keys.extend(keys);
                owed.counts = None;
            }
            Outcome::NotApplied(error) => table.fail(Fault::of(&error))?,
            // A history's merge is planned anew for each attempt, so it is not the same one.
            Outcome::Unknown(error) if !is_history => {
                owed.is_in_doubt = true;
                table.fail(Fault::of(&error))?;
            }
            Outcome::Unknown(error) | Outcome::Stale(error) => {
                table.close();
                table.fail(Fault::of(&error))?;
            }
        }
        Ok(())
    }

    /// The table and its history have all that they were owed.
    fn settle(&mut self, id: TableId, has_written: bool) {
        let Some(Owed { counts, applied: Some(merge), .. }) = self.owed.remove(&id) else { return };
        if has_written {
            self.roster.get_mut(id).note(Event::Succeeded);
        }
        self.batch.counts += counts.unwrap_or_default();
        self.count_late_changes(&merge);
        self.applied.push(merge);
    }

    fn count_late_changes(&self, merge: &Merge) {
        if self.lane.hold().is_none() || self.roster.get(merge.table.id).place().is_some() {
            return;
        }
        let Some(published) = self.context.lease.manifest().main.checkpoint.cut else { return };
        let late = merge
            .winners
            .iter()
            .filter(|winner| winner.origin != Origin::Scan && winner.version <= published)
            .count();
        if late > 0 {
            self.context.board.metrics.late_changes.inc_by(late as u64);
            tracing::warn!(changes = late, "applied changes that came later than commit.allowed_lateness");
        }
    }

    /// The checkpoint will keep the table's place, and what it is owed is read again from there.
    fn leave_behind(&mut self, id: TableId) {
        let table = self.roster.get_mut(id);
        if self.owed[&id].is_in_doubt {
            table.close();
        }
        if let Some(place) = table.place() {
            self.lane.cancel_closing(place, &mut self.batch.receipts);
        }
        self.stopped.insert(id);
        self.pass_over(id);
    }

    fn pass_over(&mut self, id: TableId) {
        let Some(owed) = self.owed.remove(&id) else { return };
        // Its scan goes on from the last rows that were committed.
        self.batch.advances.retain(|(table, _)| *table != id);
        for changes in Arc::unwrap_or_clone(owed.changes) {
            match changes.origin {
                Origin::Scan => continue,
                Origin::Stream => self.batch.counts.deferred += changes.keys.len() as u64,
                // They may be from replayed letters, which the stream does not have.
                Origin::Recovered => {
                    self.lane.amend_receipts(&mut self.batch.receipts, Receipts::keep_letters)
                }
            }
            self.passed_over.push(changes);
        }
    }

    /// Step 4. If the batch held nothing, the lease's next renewal stores it.
    async fn checkpoint(&mut self) -> Result<()> {
        let Context { lease, abilities, clock, board, .. } = self.context;
        let applied = self.applied.iter().map(|merge| (merge, vec![merge.digest])).collect();
        // A sink that cannot be read back needs every version kept, and only once it has them.
        let (tables, ledger) = self.records(applied, |_| !abilities.is_readable()).await?;
        let Batch { receipts, ahead, advances, counts, records, .. } = std::mem::take(&mut self.batch);
        let is_empty = records == 0
            && tables.is_empty()
            && advances.is_empty()
            && self.stopped.is_empty()
            && !receipts.is_pressing();
        // A second lane's records were counted when the main lane passed over them.
        let counts = if self.lane.id() == LaneId::Main { counts } else { Counts::default() };
        let heartbeat = receipts.heartbeat;
        for (_, advance) in &advances {
            if let Advance::Page { rows, .. } = advance {
                board.metrics.scanned_rows.inc_by(*rows);
            }
        }
        let letters = self.letters.settle(&receipts).await?;
        self.lane.settle(&receipts);
        let name = |id| self.roster.get(id).name().clone();
        lease.change().checkpoint(Committed {
            lane: self.lane.id(),
            cut: self.cut,
            newest: self.lane.progress().newest(),
            tables,
            ledger,
            stopped: self.stopped.iter().copied().map(name).collect(),
            receipts,
            ahead,
            advances: advances.into_iter().map(|(id, advance)| (name(id), advance)).collect(),
            letters,
            counts,
            is_empty,
            at: clock.now(),
        });
        positions::move_out_old(lease, self.lane.id()).await?;
        self.roster.mark_sound();
        if !is_empty {
            report::store(self.context, self.roster).await?;
            board.metrics.commit_seconds.observe(self.began.elapsed().as_secs_f64());
            tracing::debug!(records, applied = counts.applied, superseded = counts.superseded, "committed");
        }
        board.metrics.count(counts);
        board.post(|status| status.heartbeat_at = heartbeat.map(Version::time).or(status.heartbeat_at));
        Ok(())
    }
}
