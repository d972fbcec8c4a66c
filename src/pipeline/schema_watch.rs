//! Looks at the database's catalog: every 30 s, and at once when a record does not fit.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{context::Context, patience::wait_out};
use crate::{
    model::{Outage, Stop, TableName, Version},
    normalize::{Misfit, Misfits},
    observe::Trouble,
    schema::{self, Catalog, Tables},
};

const LOOK_EVERY: Duration = Duration::from_secs(30);
/// However many values are rescued.
const LEAST_REST: Duration = Duration::from_secs(2);
const READ_WITHIN: Duration = Duration::from_secs(60);
/// The same misfit in old records causes a look, or a warning, only this often.
const RECONSIDER_EVERY: Duration = Duration::from_secs(600);
const MAX_CONSIDERED: usize = 1000;

/// It outlives sessions, each of which reads records by one set of tables.
pub struct SchemaWatch {
    context: Arc<Context>,
    tables: Tables,
    /// The latest that was read in the background.
    seen: watch::Receiver<Option<Catalog>>,
    wake: Arc<Notify>,
    /// Something else has seen that the catalog has changed.
    is_outdated: bool,
    considered: BTreeSet<(TableName, Misfit)>,
    considered_since: Instant,
    _looking: AbortOnDropHandle<()>,
}

impl SchemaWatch {
    pub fn new(context: Arc<Context>, tables: Tables) -> Self {
        let (sender, seen) = watch::channel(None);
        let wake = Arc::new(Notify::new());
        Self {
            _looking: AbortOnDropHandle::new(tokio::spawn(keep_looking(
                context.clone(),
                wake.clone(),
                sender,
            ))),
            context,
            tables,
            seen,
            wake,
            is_outdated: false,
            considered: BTreeSet::new(),
            considered_since: Instant::now(),
        }
    }

    /// The tables as they are now, with the migrations since those that the manifest knows.
    pub async fn read(&mut self) -> Result<Tables> {
        let context = &self.context;
        // Records cannot be read without it, so this waits out an outage.
        let live = wait_out(&context.board, context.until.is_service(), || read_live(context)).await?;
        self.seen.mark_unchanged();
        self.is_outdated = false;
        let catalog = live.map_or_else(|| self.tables.catalog.clone(), Arc::new);
        let now = catalog.read_at().unwrap_or(Version::at(context.clock.now()));
        let manifest = context.lease.manifest();
        let mut tables =
            schema::follow(catalog, &manifest.known(), &context.config, now).map_err(Stop::Usage)?;
        tables.favour_incumbents(|table| manifest.has_its_targets(table));
        Ok(tables)
    }

    /// A session begins with these.
    pub fn note_session(&mut self, tables: Tables) {
        let troubles = tables.keyless.iter().map(|table| {
            let message = format!(
                "{table} has no primary key, so its updates and deletes cannot be matched; it is left out"
            );
            (
                table.to_string(),
                Trouble::warning(
                    message,
                    "Create it with a primary key, or add it to tables.history or tables.exclude.",
                ),
            )
        });
        self.context.board.set_troubles("keyless", troubles);
        self.tables = tables;
    }

    pub fn note_outdated(&mut self) {
        self.is_outdated = true;
    }

    /// The database's tables, if they have changed.
    pub async fn changed_tables(&mut self) -> Result<Option<Tables>> {
        if self.tables.catalog.read_at().is_none() {
            return Ok(None);
        }
        let new = self.read().await?;
        if new.is_same_as(&self.tables) && new.lineages == self.context.lease.manifest().lineages {
            self.tables.catalog = new.catalog;
            return Ok(None);
        }
        Ok(Some(new))
    }

    /// The same, but it asks the database only if there has been a sign of a change.
    pub async fn tend(&mut self) -> Result<Option<Tables>> {
        if self.seen.has_changed().unwrap_or(false) {
            let seen = self.seen.borrow_and_update();
            self.is_outdated |= seen.as_ref().is_some_and(|seen| seen.tables != self.tables.catalog.tables);
        }
        if self.is_outdated { self.changed_tables().await } else { Ok(None) }
    }

    /// A scan reads columns by name, so a migration may be why it has failed. So may an outage, which the
    /// service does not wait out for this.
    pub async fn after_failed_scan(&mut self) -> Result<Option<Tables>> {
        self.wake.notify_one();
        if self.context.until.is_service() { Ok(None) } else { self.changed_tables().await }
    }

    /// The new tables, if records that have just been read show that they have changed.
    pub async fn consider(&mut self, misfits: &Misfits) -> Result<Option<Tables>> {
        if self.considered_since.elapsed() > RECONSIDER_EVERY {
            self.considered.clear();
            self.considered_since = Instant::now();
        }
        let mut unknown_columns = Vec::new();
        for (table, misfit, version) in misfits.iter() {
            let is_new = self.considered.len() < MAX_CONSIDERED
                && self.considered.insert((table.clone(), misfit.clone()));
            let is_since_last_look = self.tables.catalog.read_at().is_some_and(|read_at| version > read_at);
            match misfit {
                _ if !is_new && !is_since_last_look => {}
                // The row is written all the same, so the other tables need not wait for the database.
                Misfit::Value(_) => self.wake.notify_one(),
                _ => self.is_outdated = true,
            }
            if let (true, Misfit::Column(column)) = (is_new, misfit) {
                unknown_columns.push((table, column));
            }
        }
        let changed = if self.is_outdated { self.changed_tables().await? } else { None };
        if changed.is_some() {
            // The same names may mean another change later.
            self.considered.clear();
        } else if !self.tables.passes_over_the_unknown {
            for (table, column) in unknown_columns {
                tracing::warn!(
                    "records of {table} have a column {column:?} that the schema lacks. Add it there or, if it was \
                     renamed, set `renamed` under [table.\"{table}\"]"
                );
            }
        }
        Ok(changed)
    }
}

/// None unless the schema follows the database.
async fn read_live(context: &Context) -> Result<Option<Catalog>> {
    let Some(database) = &context.database else { return Ok(None) };
    let late = |_| Err(Outage(anyhow!("cannot read the database's schema: no answer for a minute")).into());
    timeout(READ_WITHIN, database.catalog()).await.unwrap_or_else(late)
}

/// A migration may never have a record to give it away.
async fn keep_looking(context: Arc<Context>, wake: Arc<Notify>, seen: watch::Sender<Option<Catalog>>) {
    let mut answered_at = Instant::now();
    loop {
        sleep(LEAST_REST).await;
        timeout(LOOK_EVERY - LEAST_REST, wake.notified()).await.ok();
        let trouble = match read_live(&context).await {
            Ok(None) => return,
            Ok(catalog) => {
                answered_at = Instant::now();
                seen.send_replace(catalog);
                None
            }
            Err(error) => {
                let severity = if answered_at.elapsed() >= context.stalled_after() {
                    Trouble::error
                } else {
                    Trouble::warning
                };
                let remedy = "Migrations go unseen until it answers. `dsql-mirror check` tries the database.";
                Some(severity(format!("{error:#}"), remedy))
            }
        };
        context.board.set_trouble("catalog", trouble);
    }
}
