//! `verify` on a schedule, and the wait that tells a late change from a lost one.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    model::{Clock, TableId, TableName},
    observe::Trouble,
    pipeline::{
        context::Context,
        table::{Roster, Table},
    },
    platform::Pulse,
    scan::{Scanner, Witness},
    store::Store,
};

const REST_AFTER_FAILURE: Duration = Duration::from_secs(60);

/// The manifest says when each table was last verified, so a restart does not put it off.
pub struct Verifier {
    context: Arc<Context>,
    scanner: Scanner,
    every: Duration,
    settle: Duration,
    running: Option<Running>,
    /// When each table's last attempt failed.
    failed: BTreeMap<TableId, Instant>,
}

struct Running {
    table: TableName,
    pulse: Pulse,
    /// Gives the number of wrong rows.
    task: AbortOnDropHandle<Result<u64>>,
}

impl Verifier {
    pub fn new(context: Arc<Context>, scanner: Scanner, every: Duration, settle: Duration) -> Self {
        Self { context, scanner, every, settle, running: None, failed: BTreeMap::new() }
    }

    pub async fn tend(&mut self, roster: &Roster) {
        // Its differences would only be what it has yet to get.
        let is_overtaken =
            self.running.as_ref().is_some_and(|running| !self.is_at_rest(roster.get(running.table.id())));
        self.running.take_if(|_| is_overtaken);
        if let Some(Running { table, task, .. }) = self.running.take_if(|running| running.task.is_finished())
        {
            self.note_end(&table, task.await.unwrap_or_else(|error| Err(error.into())));
        }
        if self.running.is_none() {
            self.running = self.most_overdue(roster).map(|table| self.start(table));
        }
    }

    fn is_at_rest(&self, table: &Table) -> bool {
        let is_following = table.is_following();
        let manifest = self.context.lease.manifest();
        is_following && manifest.table(table.name()).load.loaded && !manifest.awaits_scan(table.name())
    }

    fn most_overdue<'r>(&self, roster: &'r Roster) -> Option<&'r Table> {
        let Context { lease, clock, .. } = &*self.context;
        let rest = REST_AFTER_FAILURE.min(self.every);
        let mut due = Vec::new();
        let has_key = |table: &Table| table.schema().is_some_and(|schema| schema.has_key());
        for table in roster.iter().filter(|table| self.is_at_rest(table) && has_key(table)) {
            let verified_at = lease.manifest().table(table.name()).verified_at;
            let is_resting = self.failed.get(&table.id()).is_some_and(|at| at.elapsed() < rest);
            match verified_at {
                None => lease.change().note_verified(table.name(), clock.now(), None),
                Some(at) if clock.since(at) >= self.every && !is_resting => due.push((at, table)),
                Some(_) => {}
            }
        }
        due.into_iter().min_by_key(|(at, _)| *at).map(|(_, table)| table)
    }

    fn start(&self, table: &Table) -> Running {
        let pulse = Pulse::default();
        let scanner = Scanner { pulse: pulse.clone(), ..self.scanner.clone() };
        let Context { lease, clock, .. } = &*self.context;
        let settling = Settling {
            store: lease.store.clone(),
            clock: clock.clone(),
            time: self.settle,
            pulse: pulse.clone(),
        };
        let id = table.id();
        let task =
            tokio::spawn(async move { Ok(scanner.verify(&[id], &settling).await.remove(0)?.differences()) });
        Running { table: table.name().clone(), pulse, task: AbortOnDropHandle::new(task) }
    }

    fn note_end(&mut self, table: &TableName, outcome: Result<u64>) {
        let Context { lease, clock, board, .. } = &*self.context;
        let trouble = match outcome {
            Ok(wrong) => {
                lease.change().note_verified(table, clock.now(), Some(wrong));
                None
            }
            Err(error) => {
                self.failed.insert(table.id(), Instant::now());
                let remedy = format!(
                    "It is tried again by itself. `dsql-mirror verify {}` tries it now.",
                    table.as_argument()
                );
                Some(Trouble::error(format!("cannot verify {table}: {error:#}"), remedy))
            }
        };
        board.set_trouble(&format!("verify/{table}"), trouble);
    }

    pub fn silent_for(&self, limit: Duration) -> Option<&TableName> {
        self.running.as_ref().filter(|running| running.pulse.silence() >= limit).map(|running| &running.table)
    }
}

/// Waits until tables hold all that reaches the stream within `time` from now. With no worker running
/// nothing more will come, so there is nothing to wait for.
pub struct Settling {
    pub store: Store,
    pub clock: Clock,
    pub time: Duration,
    pub pulse: Pulse,
}

#[async_trait]
impl Witness for Settling {
    async fn settle(&self, mut tables: Vec<String>) -> Result<Vec<String>> {
        let wanted = self.clock.now() + self.time;
        loop {
            self.pulse.beat();
            let Some(manifest) = self.store.manifest().await? else { return Ok(Vec::new()) };
            let has_all =
                |table: &String| manifest.main.checkpoint.read_to_for(table).is_some_and(|at| at >= wanted);
            if tables.iter().all(has_all) || !self.store.is_attended(&manifest, &self.clock) {
                tables.retain(|table| manifest.place_of(table).is_some());
                return Ok(tables);
            }
            sleep(Duration::from_millis(500)).await;
        }
    }
}
