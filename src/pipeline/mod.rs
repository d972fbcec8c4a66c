//! The loop: source → normalize → state → sink → checkpoint, over traits only.
//!
//! `session` is the holder's loop. It gathers what a `lane` reads into batches, and `commit` takes each
//! through the protocol of `docs/architecture.md`. Each `table` has a state of its own; one that has
//! stopped is brought back by `catch_up`. The other files are stages or chores of those.

mod batch;
mod catch_up;
mod commit;
mod context;
mod cut;
mod dead_letters;
mod erasure;
mod history;
mod hold;
mod housekeeping;
mod intake;
mod lane;
mod leftovers;
mod parking;
mod patience;
mod progress;
mod report;
mod requests;
mod scans;
mod schema_watch;
mod session;
mod stalls;
mod table;
mod waiting;

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use async_trait::async_trait;
use context::Context;
pub use patience::wait_out;
pub use report::stored_status;
pub use scans::Settling;
use schema_watch::SchemaWatch;
use session::{End, Session};
use table::Roster;
use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    config::Config,
    model::{Clock, Stop},
    observe::{Board, Role, Status, TableCondition, Trouble},
    scan::SourceDatabase,
    schema::Tables,
    sink::{Fence, Sink},
    source::Source,
    store::{Candidate, Lease, Manifest, Standby, Store},
};

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// Together within the 25 s that a stop may take.
const STOP_WITHIN: Duration = Duration::from_secs(19);
const RELEASE_WITHIN: Duration = Duration::from_secs(4);

pub struct Pipeline {
    pub config: Arc<Config>,
    /// The holder reads them again, but for those of a schema file.
    pub tables: Tables,
    /// None for a verb that needs no records from it.
    pub source: Option<Arc<dyn Source>>,
    pub sink: Arc<dyn Sink>,
    pub database: Option<Arc<dyn SourceDatabase>>,
    pub store: Store,
    pub candidate: Candidate,
    pub clock: Clock,
    pub board: Arc<Board>,
    pub until: Until,
    pub stop: CancellationToken,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Until {
    Stopped,
    CaughtUp,
    /// This request is finished, by any worker, and none of these tables has a scan, its adoption, an alignment or a purge left.
    Served {
        request: String,
        tables: Vec<String>,
    },
}

impl Until {
    pub fn is_service(&self) -> bool {
        *self == Self::Stopped
    }

    fn is_served(&self, manifest: &Manifest) -> bool {
        let Self::Served { request, tables } = self else { return false };
        manifest.finished_requests.contains(request)
            && !tables.iter().any(|name| is_unfinished(manifest, name))
    }

    /// A verb does not wait for the scan of a table that is paused.
    fn ensure_servable(&self, manifest: &Manifest, status: &Status) -> Result<()> {
        let Self::Served { request, tables } = self else { return Ok(()) };
        for table in status.tables.iter().filter(|table| table.state == TableCondition::Paused) {
            let is_awaited = tables.contains(&table.name) && is_unfinished(manifest, &table.name);
            if is_awaited && manifest.finished_requests.contains(request) {
                let [reason, remedy] =
                    [&table.reason, &table.remedy].map(|text| text.as_deref().unwrap_or_default());
                bail!(Stop::Attention(format!(
                    "{} is paused, so its scan must wait: {reason}. {remedy}",
                    table.name
                )));
            }
        }
        Ok(())
    }
}

fn is_unfinished(manifest: &Manifest, table: &str) -> bool {
    let state = manifest.table(table);
    manifest.awaits_scan(table) || state.is_adopting || !state.is_settled()
}

impl Pipeline {
    pub async fn run(self) -> Result<()> {
        let stop = self.stop.clone();
        let board = self.board.clone();
        let lease = tokio::select! {
            biased;
            () = stop.cancelled() => None,
            lease = self.wait_for_lease() => lease?,
        };
        let Some(lease) = lease else { return Ok(()) };
        let lease = Arc::new(lease);
        board.post(|status| status.role = Role::Starting);
        let holding = hold_lease(lease.clone(), board.clone(), self.config.commit.interval);
        let mut holding = AbortOnDropHandle::new(tokio::spawn(holding));
        let outcome = tokio::select! {
            biased;
            error = &mut holding => Err(error?),
            outcome = Box::pin(self.work(&lease)) => outcome,
            () = async { stop.cancelled().await; sleep(STOP_WITHIN).await } => {
                tracing::warn!("stopping with records not committed; the next worker reads them again");
                Ok(())
            }
        };
        drop(holding);
        if let Err(error) = &outcome {
            // A successor's work can look like damage to us, as when it has collected a file.
            let confirmed = timeout(RELEASE_WITHIN, lease.confirm()).await;
            if Stop::is_fenced(error) || matches!(&confirmed, Ok(Err(error)) if Stop::is_fenced(error)) {
                bail!(Stop::Fenced);
            }
        }
        let cause = outcome.as_ref().err();
        let cause = cause.map(|error| {
            Trouble::error(format!("{error:#}"), "Mend the cause, then start the mirror again.")
        });
        report::stopped(&board, &lease, cause);
        match timeout(RELEASE_WITHIN, lease.release()).await {
            Ok(released) => outcome.and(released),
            Err(_) if stop.is_cancelled() || outcome.is_err() => outcome,
            Err(_) => lease.release().await,
        }
    }

    /// None if another worker has served our request meanwhile.
    async fn wait_for_lease(&self) -> Result<Option<Lease>> {
        let mut standby = Standby::new(self.store.clone(), self.candidate.clone(), self.clock.clone());
        let mut has_waited = false;
        loop {
            let highest = wait_out(&self.board, self.until.is_service(), || standby.highest()).await?;
            let manifest = standby.look(highest).await?;
            if manifest.is_some_and(|manifest| self.until.is_served(manifest)) {
                return Ok(None);
            }
            let reported = manifest.map(stored_status).unwrap_or_default();
            let servable =
                manifest.map_or(Ok(()), |manifest| self.until.ensure_servable(manifest, &reported));
            if let Some(lease) = standby.try_take_over().await? {
                tracing::info!(epoch = lease.manifest().epoch.0, "holding the lease");
                self.board.post(|status| *status = reported);
                return Ok(Some(lease));
            }
            servable?;
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("another worker holds the lease; waiting");
            }
            self.board.post(|status| *status = Status { role: Role::Standby, ..reported });
            sleep(LOOK_EVERY).await;
        }
    }

    /// A new schema or some requests end a session, and the next one reads on from the checkpoint.
    async fn work(&self, lease: &Arc<Lease>) -> Result<()> {
        let context = Arc::new(Context::new(self, lease));
        if lease.change().heal(self.clock.now(), self.config.keep_tombstones, context.can_scan()) {
            context.note_healing("the state");
        }
        let mut watch = SchemaWatch::new(context.clone(), self.tables.clone());
        let mut roster = Roster::new(context.clone());
        let mut changed = None;
        loop {
            requests::serve_before_reading(&context, &mut roster).await?;
            if self.until.is_served(&lease.manifest()) {
                return lease.collect().await;
            }
            // What was read before the lease was ours may be older than what its last holder has followed.
            let mut tables = match changed.take() {
                Some(tables) => tables,
                None => watch.read().await?,
            };
            roster.match_schema(&mut tables);
            report::store(&context, &roster).await?;
            let Some(session) = Session::start(context.clone(), &mut roster, &mut watch, tables).await?
            else {
                return Ok(());
            };
            match session.run().await? {
                End::Finished => return Ok(()),
                End::Restart | End::Abandoned => {}
                End::NewSchema(tables) => changed = Some(*tables),
            }
        }
    }
}

/// Renews the lease until that fails or the loop is stuck. It is a task of its own, so it runs on if the loop does not.
async fn hold_lease(lease: Arc<Lease>, board: Arc<Board>, interval: Duration) -> anyhow::Error {
    tokio::select! {
        biased;
        error = lease.renew(|| report::to_store(&board.status())) => error,
        error = board.until_stuck(interval) => error,
    }
}

#[async_trait]
impl Fence for Lease {
    async fn confirm(&self) -> Result<()> {
        Lease::confirm(self).await
    }
}
