//! The transaction of one commit, and whose fault it is if it fails.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Result, anyhow};
use tokio_postgres::{Client, Transaction};

use super::{
    Postgres, control, layout,
    merge::{Target, is_bad_value, refused_keys},
    owners,
};
use crate::{
    database::{Refusal, explain, sqlstate},
    model::{Fault, TableId, TableName, TableSchema, Version},
    sink::{Outcome, Writer, commit_limit},
    state::{Merge, Slots},
};

pub struct Connection {
    client: Client,
    /// The tables for which it has a staging table, as they were when that was made.
    staged: BTreeMap<TableId, Arc<Target>>,
    /// The control row's watermark, as it last wrote it.
    watermark: Option<Version>,
    has_committed: bool,
}

/// A transaction that is ready to be committed.
struct Prepared {
    number: i64,
    rescued_values: u64,
}

/// Why the transaction was not committed.
enum Failure {
    /// With the merge's place in the commit.
    Table(usize, anyhow::Error),
    /// The table lacks a row that the index has, or has a newer one, or is no longer ours.
    Changed(usize),
    /// The control row is gone, or is not as we left it.
    Unclaimed,
    Sink(anyhow::Error),
}

impl Postgres {
    pub(super) async fn commit_together(
        &self,
        merges: &[Merge],
        cut: Option<Version>,
        writer: &Writer,
    ) -> Result<Vec<Outcome>> {
        let applied = || merges.iter().map(|_| Outcome::Applied(Slots::ByKey)).collect();
        let mut connection = self.take_connection().await?;
        // A restore or a failover ends every connection, so a new one looks at the control row even when idle.
        let may_be_restored = !connection.has_committed && self.last_commit.load(Ordering::Relaxed) > 0;
        if !may_be_restored && cut == connection.watermark && !merges.iter().any(Merge::changes_rows) {
            self.put_connection(connection);
            return Ok(applied());
        }
        let transaction = connection.client.transaction().await.map_err(explain)?;
        let (at, outcome) = match self.apply(&transaction, &mut connection.staged, merges, cut, writer).await
        {
            Ok(prepared) => match transaction.commit().await.map_err(explain) {
                Ok(()) => {
                    self.board.metrics.rescued_values.inc_by(prepared.rescued_values);
                    self.last_commit.fetch_max(prepared.number, Ordering::Relaxed);
                    connection.has_committed = true;
                    connection.watermark = cut;
                    self.put_connection(connection);
                    return Ok(applied());
                }
                Err(error) => match deferred_culprit(merges, &error) {
                    Some(at) => (at, Outcome::NotApplied(fault(&merges[at].table, error))),
                    None => return in_doubt(merges, error),
                },
            },
            Err(Failure::Sink(error)) => return Err(error),
            Err(Failure::Unclaimed) => {
                writer.lease.confirm().await?;
                drop(transaction);
                return self.claim_again(connection, merges, writer).await;
            }
            Err(Failure::Changed(at)) => {
                let error = anyhow!("someone else has changed the table, which will be read again");
                (at, Outcome::Stale(fault(&merges[at].table, error)))
            }
            Err(Failure::Table(at, error)) => {
                drop(transaction);
                drop(connection);
                (at, self.judge(&merges[at], error).await?)
            }
        };
        let mut outcomes: Vec<_> = merges.iter().map(|_| Outcome::Again).collect();
        outcomes[at] = outcome;
        Ok(outcomes)
    }

    async fn take_connection(&self) -> Result<Connection> {
        let kept = self.connection.lock().expect("no panic").take();
        match kept.filter(|connection| !connection.client.is_closed()) {
            Some(connection) => Ok(connection),
            None => Ok(Connection {
                client: self.database.connect().await?,
                staged: BTreeMap::new(),
                watermark: None,
                has_committed: false,
            }),
        }
    }

    fn put_connection(&self, connection: Connection) {
        *self.connection.lock().expect("no panic") = Some(connection);
    }

    async fn apply(
        &self,
        transaction: &Transaction<'_>,
        staged: &mut BTreeMap<TableId, Arc<Target>>,
        merges: &[Merge],
        cut: Option<Version>,
        writer: &Writer,
    ) -> Result<Prepared, Failure> {
        // A history that is being seeded holds the control row for each of its own commits.
        let limits = format!(
            "SET LOCAL statement_timeout = {}; SET LOCAL lock_timeout = '10s'",
            statement_limit(merges).as_millis()
        );
        transaction.batch_execute(&limits).await.map_err(|error| Failure::Sink(explain(error)))?;
        let mut targets = Vec::new();
        let mut rescued = 0;
        // Copied before the control row is locked: the idle timeout does not cover a paused COPY.
        for (at, merge) in merges.iter().enumerate().filter(|(_, merge)| merge.changes_rows()) {
            let target = self.tables.look_at(merge.table.id, Arc::clone).ok_or(Failure::Changed(at))?;
            let earlier = staged.insert(merge.table.id, target.clone());
            let has_staging = earlier.is_some_and(|earlier| Arc::ptr_eq(&earlier, &target));
            let staging = target.stage(transaction, has_staging, &self.database, merge, writer.seed);
            rescued += staging.await.map_err(|error| Failure::Table(at, error))?;
            targets.push((at, target));
        }
        let number = match control::advance(transaction, writer, cut).await {
            Ok(Some(number)) if number > self.last_commit.load(Ordering::Relaxed) => number,
            Ok(_) => return Err(Failure::Unclaimed),
            Err(error) if sqlstate(&error) == Some("42P01") => return Err(Failure::Unclaimed),
            Err(error) => return Err(Failure::Sink(error.context("cannot update dsql_mirror.control"))),
        };
        let impatient = transaction.batch_execute("SET LOCAL lock_timeout = '1s'").await;
        impatient.map_err(|error| Failure::Sink(explain(error)))?;
        let names: Vec<_> = targets.iter().map(|(at, _)| &merges[*at].table.target).collect();
        match owners::lost_among(transaction, &names, &writer.mirror).await.as_deref() {
            Ok([]) => {}
            Ok([first, ..]) => return Err(Failure::Changed(targets[*first].0)),
            Err(error) if sqlstate(error) == Some("42P01") => return Err(Failure::Unclaimed),
            Err(error) => return Err(Failure::Sink(anyhow!("cannot read dsql_mirror.tables: {error:#}"))),
        }
        for (at, target) in targets {
            let merged =
                target.merge(transaction, &merges[at]).await.map_err(|error| Failure::Table(at, error))?;
            rescued += merged.ok_or(Failure::Changed(at))?;
        }
        Ok(Prepared { number, rescued_values: rescued })
    }

    /// The database may have been restored, so no table's index is to be trusted.
    async fn claim_again(
        &self,
        mut connection: Connection,
        merges: &[Merge],
        writer: &Writer,
    ) -> Result<Vec<Outcome>> {
        self.tables.close_all();
        self.last_commit.store(0, Ordering::Relaxed);
        let transaction = connection.client.transaction().await.map_err(explain)?;
        control::create_what_is_shared(&transaction, "dsql_mirror").await?;
        control::claim(&transaction, writer).await?;
        transaction.commit().await.map_err(explain)?;
        in_doubt(merges, restored())
    }

    /// An error that came while one table was being written.
    async fn judge(&self, merge: &Merge, error: anyhow::Error) -> Result<Outcome> {
        let table = &merge.table;
        let Some(code) = sqlstate(&error) else { return Err(error) };
        // The connection, the server's resources, or a shutdown.
        if ["08", "53", "57P"].iter().any(|class| code.starts_with(class)) {
            return Err(error);
        }
        if is_bad_value(&error) {
            let keys = refused_keys(&self.database, merge).await?;
            if !keys.is_empty() {
                return Ok(Outcome::Refused(keys));
            }
        }
        let is_stale = match (code, broken(&error)) {
            // The table or a column is gone.
            ("42P01" | "42703", _) => true,
            ("23505", Some((_, constraint))) => layout::is_key(&self.database, table, constraint).await?,
            _ => false,
        };
        Ok(if is_stale {
            Outcome::Stale(fault(table, error))
        } else {
            Outcome::NotApplied(fault(table, error))
        })
    }
}

pub fn restored() -> anyhow::Error {
    anyhow!("someone else has changed the tables, which will be read again")
}

/// Well within the commit's own limit, so that a slow table is named and fails alone.
fn statement_limit(merges: &[Merge]) -> Duration {
    let largest = merges.iter().map(|merge| merge.winners.len()).max().unwrap_or(0);
    (Duration::from_secs(20) + Duration::from_millis(5) * largest as u32).min(commit_limit(merges) * 2 / 3)
}

/// A transaction that may have been committed leaves nothing behind to tell by, so each table is read again.
pub fn in_doubt(merges: &[Merge], error: anyhow::Error) -> Result<Vec<Outcome>> {
    if merges.is_empty() {
        return Err(error);
    }
    Ok(merges.iter().map(|_| Outcome::Stale(anyhow!("{error:#}"))).collect())
}

fn broken(error: &anyhow::Error) -> Option<&(TableName, String)> {
    error.downcast_ref::<Refusal>()?.broken.as_ref()
}

/// The merge that has broken a constraint which is checked only at the commit.
fn deferred_culprit(merges: &[Merge], error: &anyhow::Error) -> Option<usize> {
    let (name, _) = broken(error)?;
    // A foreign key is reported under the table that has it, whichever side was changed.
    merges
        .iter()
        .position(|merge| merge.table.target == *name)
        .or_else(|| merges.iter().position(Merge::changes_rows))
}

fn fault(table: &TableSchema, error: anyhow::Error) -> anyhow::Error {
    let target = &table.target;
    let remedy = match sqlstate(&error) {
        Some("55P03") => Some(format!(
            "Another session holds a lock on {target} or its rows. Find it in pg_locks and end its transaction; the \
             table then catches up by itself."
        )),
        Some(code) if code.starts_with("23") => Some(format!(
            "Drop that constraint or index from {target}, since changes arrive in an order that can break it. The \
             table then catches up by itself."
        )),
        _ => None,
    };
    Fault { remedy, ..Fault::of(&error.context(format!("cannot commit to {target}"))) }.into()
}
