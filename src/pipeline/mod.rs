//! The loop: source → normalize → state → sink → checkpoint, over traits only.
//!
//! `intake` reads and parses, `session` gathers and seals batches, and `commit` takes each
//! through the protocol of `docs/architecture.md`. The other files are stages or chores of those.

mod batch;
mod commit;
mod cut;
mod dead_letters;
mod hold;
mod housekeeping;
mod intake;
mod opening;
mod parking;
mod progress;
mod report;
mod requests;
mod scans;
mod schema_watch;
mod session;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
pub use report::stored_status;
pub use requests::refusal_to_pass_over;
pub use scans::settled;
use session::{End, Session};
use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    config::Config,
    model::{Clock, Stop},
    observe::{Board, Role, Status, Trouble},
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
    pub tables: Tables,
    /// None for a verb that needs no records from it.
    pub source: Option<Arc<dyn Source>>,
    pub sink: Box<dyn Sink>,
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
    /// This request is finished, by any worker, and none of these tables has a scan left.
    Served {
        request: String,
        tables: Vec<String>,
    },
}

impl Until {
    fn is_served(&self, manifest: &Manifest) -> bool {
        let Self::Served { request, tables } = self else { return false };
        let is_busy = |table: &String| manifest.tables.get(table).is_some_and(|state| state.load.is_busy());
        manifest.finished_requests.contains(request) && !tables.iter().any(is_busy)
    }
}

impl Pipeline {
    pub async fn run(mut self) -> Result<()> {
        let (stop, board) = (self.stop.clone(), self.board.clone());
        let lease = tokio::select! {
            biased;
            () = stop.cancelled() => None,
            lease = self.wait_for_lease() => lease?,
        };
        let Some(lease) = lease.map(Arc::new) else { return Ok(()) };
        board.post(|status| status.role = Role::Starting);
        let mut renewing = AbortOnDropHandle::new(tokio::spawn({
            let (lease, board) = (lease.clone(), board.clone());
            async move { lease.renew(|manifest| report::store_status(manifest, &board)).await }
        }));
        let outcome = tokio::select! {
            biased;
            error = &mut renewing => Err(error?),
            outcome = self.work(&lease) => outcome,
            () = async { stop.cancelled().await; sleep(STOP_WITHIN).await } => {
                tracing::warn!("stopping with records not committed; the next worker reads them again");
                Ok(())
            }
        };
        drop(renewing);
        if let Err(error) = &outcome {
            if matches!(Stop::of(error), Some(Stop::Fenced)) {
                return Err(Stop::Fenced.into());
            }
            report::stopped_by(
                &board,
                Trouble::error(format!("{error:#}"), "Mend the cause, then start the mirror again."),
                &lease,
            );
        } else {
            board.post(|status| status.role = Role::Stopped);
            report::store_status(&mut lease.manifest(), &board);
        }
        match timeout(RELEASE_WITHIN, lease.release()).await {
            Ok(released) => outcome.and(released),
            Err(_) if stop.is_cancelled() => outcome,
            Err(_) => outcome.and(lease.release().await),
        }
    }

    /// None if another worker has served our request meanwhile.
    async fn wait_for_lease(&mut self) -> Result<Option<Lease>> {
        let mut standby = Standby::new(self.store.clone(), self.candidate.clone(), self.clock.clone());
        let mut has_waited = false;
        loop {
            let manifest = standby.look().await?;
            if manifest.is_some_and(|manifest| self.until.is_served(manifest)) {
                return Ok(None);
            }
            let reported = manifest.map(stored_status).unwrap_or_default();
            if let Some(lease) = standby.try_take_over().await? {
                tracing::info!(epoch = lease.manifest().epoch.0, "holding the lease");
                if let Some(database) = self.database.as_ref().filter(|_| has_waited) {
                    self.tables = database.tables().await?.unwrap_or(self.tables.clone());
                }
                self.board.post(|status| *status = reported);
                return Ok(Some(lease));
            }
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("another worker holds the lease; waiting");
            }
            self.board.post(|status| *status = Status { role: Role::Standby, ..reported });
            sleep(LOOK_EVERY).await;
        }
    }

    /// A new schema or a reset ends a session, and the next one starts from the checkpoint.
    async fn work(&mut self, lease: &Arc<Lease>) -> Result<()> {
        loop {
            self.serve_before_opening(lease).await?;
            if self.until.is_served(&lease.manifest()) {
                return lease.collect().await;
            }
            match Session::new(self, lease).await?.run().await? {
                End::Finished => return Ok(()),
                End::Reset => {}
                End::NewSchema(tables) => self.tables = *tables,
            }
        }
    }
}

#[async_trait]
impl Fence for Lease {
    async fn confirm(&self) -> Result<()> {
        Lease::confirm(self).await
    }
}
