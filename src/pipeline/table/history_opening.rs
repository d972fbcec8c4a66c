//! The part of opening a table that concerns its history: claims that, makes sure that it has lost nothing, and
//! aligns it with the table when that is due.

use std::sync::Arc;

use anyhow::{Context as _, Result, bail};

use super::opening::{Occasion, Opened, held};
use crate::{
    model::{Changes, TableSchema},
    pipeline::{
        context::Context,
        history::{Alignment, History},
    },
    platform::Pulse,
    sink::{Claimed, Terms},
    store::Agreement,
};

pub struct HistoryOpener<'a> {
    pub context: &'a Context,
    pub table: &'a Arc<TableSchema>,
    pub occasion: Occasion,
    pub pulse: &'a Pulse,
}

pub struct OpenedHistory {
    pub history: History,
    pub claimed: Claimed,
    /// Set if it has been aligned.
    pub agreement: Option<Agreement>,
    /// What the next commit must write for that: see [`Alignment::run`].
    pub restated: Vec<Changes>,
}

impl HistoryOpener<'_> {
    /// None if the table has no history.
    pub async fn claim(&self, terms: &Terms) -> Result<Option<OpenedHistory>> {
        let Self { context, table, pulse, .. } = *self;
        let Context { sink, lease, writer, clock, .. } = context;
        let Some(history) = &table.history else { return Ok(None) };
        let mut terms = terms.for_a_history();
        let exists = sink.check(history, &writer.mirror, &terms).await?.is_some();
        lease.change().note_history_target(&table.name, &history.target);
        let stored = lease.manifest().table(&table.name).history.clone().unwrap_or_default();
        if !exists && stored.newest.is_some() {
            self.meet_loss(history, "has been dropped")?;
        }
        if self.occasion.follows_failure || lease.manifest().table(&table.name).is_approved {
            terms.without = sink.lost_files(history).await?;
            if let Some(first) = terms.without.first() {
                self.meet_loss(
                    history,
                    &format!("has lost {} of its files, first {first}", terms.without.len()),
                )?;
            }
        }
        let mut beat = |_| {
            pulse.beat();
            Ok(())
        };
        let opened = sink.open(history, &terms, writer, &mut beat).await;
        let claimed = opened.with_context(|| format!("cannot open {}", history.target))?;
        // Without a key, the newest version goes too once it is old enough.
        let trimmed = history.kept_from(clock.now()).filter(|_| !history.has_key());
        if stored.newest > claimed.newest.max(trimmed) {
            self.meet_loss(
                history,
                "lacks versions that were committed: it was rolled back, recreated or edited",
            )?;
        }
        let history = History::new(history.clone(), &claimed, stored.loaded_at, context.recent.clone());
        Ok(Some(OpenedHistory { history, claimed, agreement: None, restated: Vec::new() }))
    }

    /// No scan can bring versions back, so it returns only once a person has said to go on.
    fn meet_loss(&self, history: &TableSchema, what: &str) -> Result<()> {
        let (lease, name) = (&self.context.lease, &self.table.name);
        let loss = format!("versions of {}", history.target);
        if lease.manifest().table(name).approves(&loss) {
            lease.change().accept_lost_history(name);
            return Ok(());
        }
        let reason = format!(
            "history table {} {what}. Restore it if you can. Otherwise it is seeded from the current rows, and \
             `dsql-mirror checkpoint reset` then adds the versions that the stream still has",
            history.target
        );
        lease.change().note_shown(name, [loss]);
        lease.change().hold(name, reason.clone());
        bail!(held(self.table, &reason))
    }

    pub async fn align(&self, opened: &mut OpenedHistory, table: &Opened) -> Result<()> {
        let Self { context, occasion, pulse, .. } = *self;
        let name = &self.table.name;
        let is_unseeded = context.lease.manifest().table(name).agreement() == Agreement::Unseeded;
        if !is_unseeded && !occasion.settles {
            return Ok(());
        }
        let was_empty = opened.history.newest.is_none();
        if self.table.has_key() {
            tracing::info!(table = %name, "{} its history", if was_empty { "seeding" } else { "aligning" });
            let alignment = Alignment::new(context, &table.index, &mut opened.history, pulse);
            let restated = alignment.run().await;
            opened.restated =
                restated.with_context(|| format!("cannot seed {}", opened.history.table.target))?;
        }
        let is_left =
            !opened.restated.is_empty() || !table.pending_deletes.is_empty() || context.awaits_scan(name);
        opened.agreement = Some(if is_left { Agreement::Unsure } else { Agreement::Sure });
        Ok(())
    }
}
