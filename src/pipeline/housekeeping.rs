//! Keeps the state store bounded: merges and expires tombstone files, and collects old files.
//! The files are read and merged in the background, and the results are taken up between commits.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{context::Context, lane::Lane, table::Roster};
use crate::{
    model::{TableId, Time},
    observe::Trouble,
    store::{
        Lease,
        damage::Damaged,
        ledger::{self, LedgerFile, LedgerId, Sections},
    },
};

const COLLECT_EVERY: Duration = Duration::from_secs(30);
const CAUGHT_UP_WITHIN: Duration = Duration::from_secs(60);
/// More than a commit adds, so that expiry keeps up.
const EXPIRED_AT_ONCE: usize = 4;

pub struct Housekeeping {
    job: Option<AbortOnDropHandle<Result<Done>>>,
    /// After a damaged file.
    rests_until: Instant,
    collected_at: Instant,
    /// The files that the last collection kept, and how many had been written by then.
    collected: Option<(BTreeSet<String>, u64)>,
}

struct Done {
    merged: Vec<LedgerFile>,
    output: Option<LedgerFile>,
    expired: Vec<(LedgerFile, Sections)>,
}

/// What was stored before this may expire. Nothing does while we are behind: the records
/// that it guards against may be waiting in the stream.
pub fn expired_before(context: &Context, main: &Lane) -> Option<Time> {
    let caught_up_at =
        main.progress().caught_up_at().filter(|at| context.clock.since(*at) <= CAUGHT_UP_WITHIN)?;
    Some(caught_up_at.min(main.waiting_since().unwrap_or(caught_up_at)) - context.config.keep_tombstones)
}

impl Housekeeping {
    pub fn new() -> Self {
        Self { job: None, rests_until: Instant::now(), collected_at: Instant::now(), collected: None }
    }

    /// Runs after a checkpoint.
    pub async fn run(&mut self, context: &Context, roster: &mut Roster, expired: Option<Time>) -> Result<()> {
        if let Some(expired) = expired {
            context.lease.change().forget_chunks_before(expired);
        }
        if self.job.as_ref().is_some_and(|job| !job.is_finished()) {
            return Ok(());
        }
        self.finish_job(context, roster, expired).await?;
        if self.collected_at.elapsed() >= COLLECT_EVERY {
            self.collect(&context.lease, roster).await?;
        }
        self.start_job(context, roster, expired);
        Ok(())
    }

    /// Does all that is due. A mirror that is only ever run briefly has no other time for it.
    pub async fn settle(
        &mut self,
        context: &Context,
        roster: &mut Roster,
        expired: Option<Time>,
    ) -> Result<()> {
        while self.job.is_some() && !context.stop.is_cancelled() {
            self.finish_job(context, roster, expired).await?;
            context.board.turning.note_turn();
            self.start_job(context, roster, expired);
        }
        Ok(())
    }

    fn start_job(&mut self, context: &Context, roster: &Roster, expired: Option<Time>) {
        if Instant::now() < self.rests_until {
            return;
        }
        let files = context.lease.manifest().ledger.clone();
        let (old, young): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| Some(file.stored_at) < expired);
        let ready = if old.is_empty() { BTreeMap::new() } else { ready_for_expiry(context, roster) };
        let (mut expiring, staying): (Vec<_>, Vec<_>) =
            old.into_iter().partition(|file| file.tables.iter().any(|id| ready.contains_key(&id)));
        expiring.truncate(EXPIRED_AT_ONCE);
        let merging = ledger::due_for_merge(
            &[young, staying].concat(),
            context.config.keep_tombstones,
            context.clock.now(),
        );
        if merging.is_some() || !expiring.is_empty() {
            let job = work(context.lease.clone(), merging.unwrap_or_default(), expiring);
            self.job = Some(AbortOnDropHandle::new(tokio::spawn(job)));
        }
    }

    async fn finish_job(
        &mut self,
        context: &Context,
        roster: &mut Roster,
        expired: Option<Time>,
    ) -> Result<()> {
        let Some(job) = self.job.take() else { return Ok(()) };
        let done = match job.await? {
            // It stops the tables that need the file when they are next opened, and no others.
            Err(error) if error.is::<Damaged>() => {
                let remedy = "dsql-mirror state repair";
                context.board.set_trouble("ledger", Some(Trouble::error(error.to_string(), remedy)));
                self.rests_until = Instant::now() + COLLECT_EVERY;
                return Ok(());
            }
            done => done?,
        };
        context.board.set_trouble("ledger", None);
        context.lease.change().replace_tombstones(&done.merged, done.output);
        // We may have fallen behind meanwhile.
        for (file, sections) in done.expired.into_iter().filter(|(file, _)| Some(file.stored_at) < expired) {
            expire(context, roster, file, sections).await?;
        }
        Ok(())
    }

    /// For files that must not wait. It gives up any job.
    pub async fn collect_now(&mut self, lease: &Lease, roster: &Roster) -> Result<()> {
        self.job = None;
        self.collect(lease, roster).await
    }

    /// No job may be under way, since nothing names its output yet.
    async fn collect(&mut self, lease: &Lease, roster: &Roster) -> Result<()> {
        self.collected_at = Instant::now();
        let mut kept = lease.manifest().named_files();
        kept.extend(roster.files_in_use());
        let now = (kept, lease.files_written());
        if self.collected.as_ref() != Some(&now) {
            lease.collect_all_but(&now.0).await?;
            self.collected = Some(now);
        }
        Ok(())
    }
}

/// Forgets the sections of those tables that are ready for it. The rest stay, in a new file.
async fn expire(
    context: &Context,
    roster: &mut Roster,
    file: LedgerFile,
    mut sections: Sections,
) -> Result<()> {
    let lease = &context.lease;
    let ready = ready_for_expiry(context, roster);
    let mut newest = Vec::new();
    for (id, tombstones) in sections.extract_if(.., |id, _| ready.contains_key(id)) {
        let table = roster.get_mut(ready[&id]);
        table.forget_tombstones(&tombstones)?;
        newest.extend(
            tombstones.iter().map(|(_, version)| *version).max().map(|it| (table.name().clone(), it)),
        );
    }
    let rest = ledger::write(lease, sections, file.stored_at).await?;
    lease.change().expire_tombstones(file, newest, rest);
    Ok(())
}

async fn work(lease: Arc<Lease>, merged: Vec<LedgerFile>, expiring: Vec<LedgerFile>) -> Result<Done> {
    let output = ledger::merge(&lease, &merged).await?;
    let mut expired = Vec::new();
    for file in expiring {
        let sections = ledger::read(&lease.store, &file).await?;
        expired.push((file, sections));
    }
    Ok(Done { merged, output, expired })
}

/// A table that is behind has yet to meet the records that its tombstones guard against.
fn ready_for_expiry(context: &Context, roster: &Roster) -> BTreeMap<LedgerId, TableId> {
    let mut ready = BTreeMap::new();
    for table in roster.iter().filter(|table| table.is_following() && !table.has_rows_to_remove()) {
        ready.extend(context.lease.manifest().table(table.name()).ledgers.iter().map(|&id| (id, table.id())));
    }
    ready
}
