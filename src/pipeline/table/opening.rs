//! Opens one table in the background: claims it, rebuilds its index, and makes sure that it holds what we left in it.

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::{
    sync::{Notify, oneshot},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    history_opening::{HistoryOpener, OpenedHistory},
    purging,
};
use crate::{
    model::{Column, Digest, Fault, Key, Next, Stop, TableName, TableSchema, Version},
    pipeline::context::{Context, OPENINGS_AT_ONCE},
    platform::{Pulse, Turn, cpu},
    scan::Range,
    schema::classify,
    sink::{Claimed, Fit, Terms},
    state::TableIndex,
    store::{Shelf, ledger},
};

/// An opening may take any time, but not this long without a sign of life.
const SILENCE_LIMIT: Duration = Duration::from_secs(300);
/// An opening that has been silent for this long no longer holds up others.
pub const QUIET: Duration = Duration::from_secs(30);
/// A large table holds several row groups in memory, and so counts for up to this many small ones.
const MOST_WEIGHT: usize = OPENINGS_AT_ONCE / 4;
const KEYS_A_WEIGHT: usize = 20_000;

pub struct Opening {
    outcome: oneshot::Receiver<Result<Opened>>,
    pulse: Pulse,
    _task: AbortOnDropHandle<()>,
}

pub struct Opened {
    pub index: TableIndex,
    pub pending_deletes: Vec<(Key, Version)>,
    /// It has tombstones from the future, which the index lacks. Only the loop may replace their files.
    pub is_poisoned: bool,
    pub history: Option<OpenedHistory>,
    /// As [`crate::store::TableState::erased`].
    pub erased: HashMap<Key, Version>,
    /// What erasing or purging has left of the table itself.
    pub still_held: Vec<String>,
    pub has_purged: bool,
}

/// Why the table is being opened, beyond that it was closed.
#[derive(Clone, Copy)]
pub struct Occasion {
    /// It has failed, so its history may have lost files.
    pub follows_failure: bool,
    /// It has all of the stream and no scan left, so it can be compared with its history, and purged.
    pub settles: bool,
}

impl Opening {
    pub fn start(
        context: Arc<Context>,
        schema: Arc<TableSchema>,
        occasion: Occasion,
        shelf: Arc<Shelf>,
        ended: Arc<Notify>,
    ) -> Self {
        let (sender, outcome) = oneshot::channel();
        let pulse = Pulse::default();
        let opener = Opener { context, schema, occasion, shelf, pulse: pulse.clone() };
        let task = tokio::spawn(async move {
            let outcome = tokio::select! {
                biased;
                outcome = opener.open() => outcome,
                () = opener.pulse.silent_for(SILENCE_LIMIT) => {
                    Err(anyhow!("cannot open {}: no answer for five minutes", opener.schema.target))
                }
            };
            sender.send(outcome).ok();
            ended.notify_one();
        });
        Self { outcome, pulse, _task: AbortOnDropHandle::new(task) }
    }

    pub fn silence(&self) -> Duration {
        self.pulse.silence()
    }

    /// None while it is under way.
    pub fn outcome(&mut self) -> Option<Result<Opened>> {
        match self.outcome.try_recv() {
            Ok(outcome) => Some(outcome),
            Err(oneshot::error::TryRecvError::Empty) => None,
            Err(oneshot::error::TryRecvError::Closed) => {
                Some(Err(anyhow!("opening it stopped unexpectedly")))
            }
        }
    }
}

struct Opener {
    context: Arc<Context>,
    schema: Arc<TableSchema>,
    occasion: Occasion,
    shelf: Arc<Shelf>,
    pulse: Pulse,
}

impl Opener {
    async fn open(&self) -> Result<Opened> {
        let Self { context, schema, .. } = self;
        let stored = context.lease.manifest().table(&schema.name).clone();
        if !stored.holds.is_empty() {
            bail!(held(schema, &stored.holds.join(". ")));
        }
        let mut terms = Terms {
            adopts: stored.is_adopting,
            may_discard: context.config.can_mend(),
            erased: stored.erasing.map(|erasing| erasing.keys).unwrap_or_default(),
            ..Terms::default()
        };
        purging::note_protection(context, schema)?;
        if !schema.has_key() {
            context.lease.change().note_target(schema, true, false);
            purging::prepare(context, schema, &Fit::default(), &terms).await?;
            return self.load(terms).await;
        }
        let fit = context.sink.check(schema, &context.writer.mirror, &terms).await?;
        self.pulse.beat();
        let exists = fit.is_some();
        let fit = fit.unwrap_or(Fit { rows: Some(0), ..Fit::default() });
        context.lease.change().note_target(schema, exists, context.can_scan());
        if !terms.may_discard && !stored.is_approved {
            self.refuse_new_types(&fit)?;
        }
        purging::prepare(context, schema, &fit, &terms).await?;
        self.prepare_reshaping(&fit, stored.is_approved).await?;
        // No scan has been asked for, so nothing may go after all.
        terms.may_discard &= fit.needs_scan;
        context.lease.change().note_columns(schema, &fit.fresh, context.can_scan());
        if !exists && !self.expects(Digest::default()) {
            self.meet_damage("has been dropped").await?;
        }

        let turn = self.wait_for_room(fit.rows).await;
        let mut loading = pin!(self.load(terms));
        tokio::select! {
            biased;
            opened = &mut loading => return opened,
            () = self.pulse.silent_for(QUIET) => drop(turn),
        }
        loading.await
    }

    async fn wait_for_room(&self, rows: Option<usize>) -> Turn<'_> {
        let tombstones: usize = {
            let manifest = self.context.lease.manifest();
            let ids = &manifest.table(&self.schema.name).ledgers;
            let own = manifest
                .ledger
                .iter()
                .filter(|file| file.tables.only().is_some() && file.tables.has_any(ids));
            own.map(|file| file.entries).sum()
        };
        let weight = rows.map_or(MOST_WEIGHT, |rows| 1 + rows.saturating_add(tombstones) / KEYS_A_WEIGHT);
        loop {
            let turn = timeout(QUIET / 6, self.context.openings.enter(weight.min(MOST_WEIGHT))).await;
            // Waiting for others that are at work is no silence.
            self.pulse.beat();
            if let Ok(turn) = turn {
                return turn;
            }
        }
    }

    async fn load(&self, mut terms: Terms) -> Result<Opened> {
        let Self { context, schema, occasion, pulse, .. } = self;
        let opener = HistoryOpener { context, table: schema, occasion: *occasion, pulse };
        let unwanted = if occasion.settles {
            purging::plan(context, schema, pulse, &mut terms).await?
        } else {
            Vec::new()
        };
        let has_purged = terms.purges;
        let mut history = opener.claim(&terms).await?;
        let (index, claimed) = match self.claim(&terms).await {
            Ok(claimed) => claimed,
            Err(error) if Stop::of(&error).is_some() => return Err(error),
            Err(error) => {
                let lost = context.sink.lost_files(schema).await.unwrap_or_default();
                let Some(first) = lost.first() else { return Err(error) };
                // Without digests, it has been accepted as it is.
                if !context.lease.manifest().table(&schema.name).digests.is_empty() {
                    self.meet_damage(&format!("has lost {} of its files, first {first}", lost.len())).await?;
                }
                self.claim(&Terms { without: lost, ..terms }).await?
            }
        };
        if !self.expects(index.digest) {
            self.meet_damage(
                "does not hold the rows that were committed: it was rolled back, recreated or edited",
            )
            .await?;
        }
        context.lease.change().note_opened(&schema.name, index.digest);
        let mut opened = self.add_tombstones(index).await?;
        opened.pending_deletes.extend(unwanted);
        if let Some(history) = &mut history {
            opener.align(history, &opened).await?;
        }
        let erased = context.lease.manifest().table(&schema.name).erased.clone();
        if let Some(file) = erased {
            opened.erased =
                ledger::read(&context.lease.store, &file).await?.into_values().flatten().collect();
        }
        Ok(Opened { history, still_held: claimed.still_held, has_purged, ..opened })
    }

    /// Whatever the sink is about to discard, a scan that brings it back is stored first.
    async fn prepare_reshaping(&self, fit: &Fit, is_approved: bool) -> Result<()> {
        let Self { context, schema, .. } = self;
        let TableSchema { name, target, .. } = &**schema;
        let discards = format!("sink table {target} {}", fit.discards.join(", and "));
        if !fit.discards.is_empty() && context.config.pauses_before_discarding && !is_approved {
            let reason =
                format!("{discards}. Following that discards data, and schema.on_change is \"pause\"");
            context.lease.change().hold(name, reason.clone());
            bail!(held(schema, &reason));
        }
        match (&context.database, &fit.possible_rename) {
            (Some(database), _) if fit.needs_scan => {
                let first_row = database.page(schema, &Range::default(), 1).await;
                first_row.with_context(|| format!("{target} is reshaped only once a scan can fill it"))?;
                context.lease.change().prepare_reshaping(name, fit.empties);
                context.lease.write().await?;
            }
            (None, Some((old, new))) => tracing::warn!(
                "{name} has a new column {new} and no longer has {old}; both are kept. If they are one column, \
                 set `renamed` under [table.\"{name}\"]"
            ),
            _ => {}
        }
        if !fit.discards.is_empty() {
            tracing::info!("{discards}; reshaping it");
        }
        Ok(())
    }

    /// Catches the changes to a column that a sink table's own schema does not show.
    fn refuse_new_types(&self, fit: &Fit) -> Result<()> {
        let manifest = self.context.lease.manifest();
        let stored = &manifest.table(&self.schema.name).columns;
        for Column { sink_name: name, sql_type, .. } in &self.schema.columns {
            let old = stored.get(name).filter(|_| !fit.fresh.contains(name));
            if let Some(old) = old.filter(|old| classify(old).0 != classify(sql_type).0) {
                bail!(Stop::Usage(format!(
                    "column {name} of {} was {old}, and the schema now makes it {sql_type}. {}",
                    self.schema.target,
                    self.schema.new_target_advice()
                )));
            }
        }
        Ok(())
    }

    async fn claim(&self, terms: &Terms) -> Result<(TableIndex, Claimed)> {
        let Self { context, schema, pulse, .. } = self;
        let mut index = TableIndex::new(schema.clone(), &context.budget, context.ceiling(Version::default()));
        if !schema.has_key() {
            return Ok((index, Claimed::default()));
        }
        let mut load = |found| {
            pulse.beat();
            Ok(cpu::in_place(|| index.load_found(found))?)
        };
        let opened = context.sink.open(schema, terms, &context.writer, &mut load).await;
        let claimed = opened.with_context(|| format!("cannot open {}", schema.target))?;
        Ok((index, claimed))
    }

    async fn add_tombstones(&self, mut index: TableIndex) -> Result<Opened> {
        let (ids, files) = self.shelf.borrow_files(&self.schema.name);
        let reads: Vec<_> = files.iter().map(|file| self.shelf.read(file, &ids)).collect();
        let mut reads = stream::iter(reads).buffered(4);
        let mut is_poisoned = false;
        while let Some(sections) = reads.try_next().await? {
            self.pulse.beat();
            for mut tombstones in sections {
                let stored = tombstones.len();
                tombstones.retain(|(_, version)| *version <= index.ceiling);
                is_poisoned |= tombstones.len() < stored;
                cpu::in_place(|| index.load_tombstones(&tombstones))?;
            }
        }
        let pending_deletes = cpu::in_place(|| index.finish_loading())?;
        self.pulse.beat();
        Ok(Opened {
            index,
            pending_deletes,
            is_poisoned,
            history: None,
            erased: HashMap::new(),
            still_held: Vec::new(),
            has_purged: false,
        })
    }

    fn expects(&self, digest: Digest) -> bool {
        !self.context.abilities.is_readable()
            || self.context.lease.manifest().table(&self.schema.name).expects(digest)
    }

    /// Returns only if a scan will repair it.
    async fn meet_damage(&self, what: &str) -> Result<()> {
        let Self { context, schema, .. } = self;
        if !context.can_scan() {
            context.lease.change().note_damage(&schema.name);
            context.lease.write().await?;
            bail!(Stop::Attention(format!(
                "sink table {} {what}. Add a [database] and the mirror repairs it. Or accept the table as it is with \
                 `dsql-mirror checkpoint reset`, which reads again what the stream still has. {}, and then reset",
                schema.target,
                schema.new_target_advice()
            )));
        }
        tracing::error!("sink table {} {what}; scanning the source to repair it", schema.target);
        context.lease.change().repair(&schema.name);
        context.lease.write().await
    }
}

pub fn held(table: &TableSchema, reason: &str) -> Fault {
    let remedy = format!("To go ahead, run `dsql-mirror resume {}`.", table.name.as_argument());
    Fault { cause: Stop::Attention(reason.into()), next: Next::Hold, remedy: Some(remedy) }
}

/// Mends what commit times in the future have left in a table that has just been opened.
pub async fn heal(context: &Context, opened: &Opened) -> Result<()> {
    let Opened { index, is_poisoned, .. } = opened;
    let name = &index.table.name;
    if index.future_rows > 0 {
        tracing::warn!(
            "{} rows of {name} have a commit time in the future; any change replaces them",
            index.future_rows
        );
    }
    if context.can_scan() && (index.future_rows > 0 || *is_poisoned) {
        context.lease.change().want_full_scans([name], Version::at(context.clock.now()));
    }
    if *is_poisoned {
        context.note_healing(&format!("the tombstones of {name}"));
        drop_tombstones_above(context, name, index.ceiling).await?;
    }
    Ok(())
}

async fn drop_tombstones_above(context: &Context, name: &TableName, ceiling: Version) -> Result<()> {
    let lease = &context.lease;
    let ids = lease.manifest().table(name).ledgers.clone();
    let files = lease.manifest().ledger.clone();
    for file in files.into_iter().filter(|file| file.tables.has_any(&ids)) {
        let mut sections = ledger::read(&lease.store, &file).await?;
        for (_, tombstones) in sections.iter_mut().filter(|(id, _)| ids.contains(id)) {
            tombstones.retain(|(_, version)| *version <= ceiling);
        }
        if sections.values().map(Vec::len).sum::<usize>() < file.entries {
            let healed = ledger::write(lease, sections, file.stored_at).await?;
            lease.change().replace_tombstones(&[file], healed);
        }
    }
    Ok(())
}
