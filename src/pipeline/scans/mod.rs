//! Scans as the loop sees them. `planning` gives each its version, `running` reads tables
//! into the open batch, and `verifying` compares tables on a schedule.
//!
//! Only a table that is following is scanned. One that stops goes on from its cursor when it follows again.

mod planning;
mod running;
mod verifying;
mod watermarks;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use planning::{Plan, Planner};
pub use running::Scanned;
use running::{Ended, Runner};
pub use verifying::Settling;
use verifying::Verifier;

use super::{
    Until,
    context::Context,
    progress::Progress,
    table::{Roster, Table},
};
use crate::{
    model::{TableId, TableName, Version},
    normalize::Normalizer,
    platform::Pulse,
    scan::{Scanner, Sharing},
    store::TableState,
};

pub struct Scans {
    context: Arc<Context>,
    planner: Planner,
    runner: Runner,
    verifier: Option<Verifier>,
}

impl Scans {
    /// None without a database.
    pub fn new(context: &Arc<Context>, normalizer: &Arc<Normalizer>) -> Option<Self> {
        let config = context.config.database.as_ref()?;
        let scanner = Scanner {
            database: context.database.clone()?,
            reader: context.abilities.reader.clone(),
            normalizer: normalizer.clone(),
            budget: context.budget.clone(),
            sharing: Sharing::new(config),
            pulse: Pulse::default(),
        };
        let verify_every =
            config.verify_every.filter(|_| context.until.is_service() && scanner.reader.is_some());
        Some(Self {
            context: context.clone(),
            planner: Planner::new(context.clone(), &scanner, config.watermark_table.is_some()),
            verifier: verify_every
                .map(|every| Verifier::new(context.clone(), scanner.clone(), every, config.settle)),
            runner: Runner::new(context.clone(), scanner),
        })
    }

    /// Never resolves while no scan is running.
    pub async fn next(&mut self) -> Scanned {
        self.runner.next().await
    }

    /// Returns the newest commit time among our own rows of the watermark table.
    pub fn note_markers(&mut self, rows: &[(String, Version)]) -> Option<Version> {
        self.planner.note_markers(rows)
    }

    /// A verb scans only the tables that it named.
    fn candidates<'r>(&self, roster: &'r Roster) -> Vec<&'r Table> {
        let is_ours = |table: &&Table| match &self.context.until {
            Until::Served { tables, .. } => tables.contains(&table.name().to_string()),
            _ => true,
        };
        roster.iter().filter(|table| table.is_following()).filter(is_ours).collect()
    }

    pub async fn tend(&mut self, roster: &Roster) -> Result<()> {
        self.stop_unless_following(roster);
        self.clear_troubles_of_those_left_alone(roster);
        if let Some(verifier) = &mut self.verifier {
            verifier.tend(roster).await;
        }
        self.planner.check_watermarks().await
    }

    /// A table that is paused or no longer mirrored gets no further attempt, whose success would clear them.
    fn clear_troubles_of_those_left_alone(&self, roster: &Roster) {
        let board = &self.context.board;
        for family in ["scan", "verify"] {
            for name in board.troubles_in(family) {
                let table = roster.iter().find(|table| table.name().to_string() == name);
                if table.is_none_or(|table| table.state().is_paused()) {
                    board.set_trouble(&format!("{family}/{name}"), None);
                }
            }
        }
    }

    /// Whether [`Self::plan`] has just got what it was waiting for.
    pub fn is_newly_answered(&mut self, progress: &Progress) -> bool {
        self.planner.is_newly_answered(progress)
    }

    /// The caller commits the open batch, and then passes the plan to [`Self::begin`].
    pub fn plan(&mut self, roster: &Roster, progress: &Progress) -> Option<Plan> {
        let plan = self.planner.plan(&self.candidates(roster), progress)?;
        self.runner.stop_if(|running| plan.replaces_scan_of(running.id));
        Some(plan)
    }

    pub async fn begin(&mut self, plan: Plan, roster: &Roster) -> Result<()> {
        self.planner.begin(plan, roster).await
    }

    pub async fn start_next(&mut self, roster: &Roster, newest: Version) {
        // A scan must compare against a table that has nothing left to remove.
        let mut tables = self.candidates(roster);
        tables.retain(|table| !table.has_rows_to_remove());
        self.runner.start_next(tables, self.planner.ready_lookbacks(), newest).await;
    }

    /// For once its last rows have been committed, or passed over.
    pub fn note_end(&mut self, ended: Ended, roster: &mut Roster) -> Result<()> {
        let table = roster.get_mut(ended.table);
        if ended.was_lookback && ended.outcome.is_ok() && table.is_following() {
            self.planner.note_lookback(table);
        }
        self.runner.note_end(ended, table)
    }

    pub fn is_running(&self, table: TableId) -> bool {
        self.runner.is_running(table)
    }

    pub fn stop_unless_following(&mut self, roster: &Roster) {
        self.runner.stop_if(|running| !roster.get(running.id).is_following());
    }

    pub fn stop_if_among(&mut self, names: &[String]) {
        self.runner.stop_if(|running| names.contains(&running.name.to_string()));
    }

    /// Whether any table that is not paused has a scan to come.
    pub fn has_work(&self, roster: &Roster, newest: Version) -> bool {
        let is_unfinished = |table: &Table| {
            let manifest = self.context.lease.manifest();
            let TableState { load, doubt, .. } = manifest.table(table.name());
            let is_due_again = load.again_after.is_some_and(|after| newest > after)
                || doubt.is_some_and(|doubt| doubt.is_scan_due(newest));
            load.is_busy() || !load.loaded || is_due_again || self.planner.has_lookback(table.id())
        };
        self.runner.is_busy() || roster.iter().filter(|table| !table.state().is_paused()).any(is_unfinished)
    }

    /// How far each table that is being scanned has got, by its name.
    pub fn describe(&self) -> BTreeMap<String, String> {
        self.runner.describe()
    }

    /// What has had no answer for this long, and for which table.
    pub fn silent_for(&self, limit: Duration) -> impl Iterator<Item = (&'static str, &TableName)> {
        let scan = self.runner.silent_for(limit).map(|name| ("scan", name));
        let verification = self.verifier.as_ref().and_then(|verifier| verifier.silent_for(limit));
        scan.chain(verification.map(|name| ("verification", name)))
    }
}
