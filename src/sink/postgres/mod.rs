//! A PostgreSQL copy. One transaction covers every table of a commit and the mirror's control row.

mod commit;
mod control;
mod copy;
mod history;
mod layout;
mod merge;
mod owners;
mod purging;
mod read;

use std::{
    sync::{Arc, Mutex, atomic::AtomicI64},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use arrow_array::{RecordBatch, cast::AsArray, types::Int64Type};
use async_trait::async_trait;
use commit::Connection;
use futures::TryStreamExt;
use history::Trimming;
use merge::Target;
use secrecy::SecretString;
use tokio::time::{Instant, timeout};

use super::{
    Abilities, Claimed, Cuts, Fit, Outcome, Pace, Selection, Sink, Terms, Upkept, Writer, commit_limit,
    open_tables::OpenTables,
};
use crate::{
    database::{Database, explain, quoted_table},
    model::{Cell, Cells, Changes, Kind, TableId, TableName, TableSchema, Version},
    observe::Board,
    platform::aws::Aws,
    state::{Entry, Found, LiveRows, Merge, Slot},
};

/// The idle timeout frees the control row when its holder is paused or cut off. The lock timeout is
/// short, since the other tables wait while one does.
const SESSION: &str = "SET idle_in_transaction_session_timeout = '30s'; SET lock_timeout = '1s';
    SET work_mem = '64MB'; SET temp_buffers = '64MB'; SET client_min_messages = error";

/// So that a table without changes is also seen to have been adopted or dropped.
const LOOK_AT_OWNERS_EVERY: Duration = Duration::from_secs(30);
const LOOK_WITHIN: Duration = Duration::from_secs(5);

pub struct Postgres {
    database: Arc<Database>,
    /// Taken out for each commit, and put back if it ended cleanly.
    connection: Mutex<Option<Connection>>,
    /// The control row's count after our last commit, or 0. If the row has a lower one, commits have been lost.
    last_commit: AtomicI64,
    tables: OpenTables<Arc<Target>>,
    /// For each of them that is a history with a limit.
    trimming: OpenTables<Trimming>,
    owners_seen_at: Mutex<Instant>,
    board: Arc<Board>,
}

impl Postgres {
    pub fn new(url: &SecretString, aws: &Aws, board: Arc<Board>) -> Result<Self> {
        let database = Arc::new(Database::new(url, "sink.url", aws)?.with_session(SESSION.into()));
        Ok(Self {
            database,
            connection: Mutex::default(),
            last_commit: AtomicI64::new(0),
            tables: OpenTables::default(),
            trimming: OpenTables::default(),
            owners_seen_at: Instant::now().into(),
            board,
        })
    }

    /// Removes the scratch table of `check --deep`, and its rows in our own tables.
    pub async fn drop_scratch(&self, table: &TableSchema, mirror: &str) -> Result<()> {
        self.database.query("DELETE FROM dsql_mirror.tables WHERE mirror = $1", &[mirror.into()]).await.ok();
        self.database.query(&format!("DROP TABLE IF EXISTS {}", quoted_table(&table.target)), &[]).await?;
        self.database
            .query("DELETE FROM dsql_mirror.control WHERE mirror = $1", &[mirror.into()])
            .await
            .map(drop)
    }

    /// Whether someone has given the table a constraint or unique index that unordered changes may break.
    pub async fn has_constraints(&self, table: &TableSchema) -> Result<bool> {
        let look = |client| async move {
            let found = layout::has_constraints(&client, table).await?;
            Ok((client, found))
        };
        self.database.run(look).await
    }

    /// Returns the table's columns that the source no longer has.
    async fn claim_and_prepare(
        &self,
        table: &TableSchema,
        terms: &Terms,
        writer: &Writer,
        beat: &mut (dyn FnMut() -> Result<()> + Send),
    ) -> Result<Vec<String>> {
        writer.lease.confirm().await?;
        let claim = |mut client: tokio_postgres::Client| async move {
            let transaction = client.transaction().await.map_err(explain)?;
            control::create_what_is_shared(&transaction, &table.target.schema).await?;
            control::claim(&transaction, writer).await?;
            transaction.commit().await.map_err(explain)?;
            Ok((client, ()))
        };
        self.database.run(claim).await?;

        // Commits wait for the control row, so it is not held while this waits for the table, or rewrites it.
        let mut client = self.database.connect().await?;
        let transaction = client.transaction().await.map_err(explain)?;
        let extra = layout::prepare(&transaction, table, &writer.mirror, terms, beat).await?;
        if table.is_history() {
            history::create_indexes(&transaction, table).await?;
        }
        control::claim(&transaction, writer).await?;
        transaction.commit().await.map_err(explain)?;
        Ok(extra)
    }

    /// Closes the tables that are no longer ours, and forgets those that are dropped.
    async fn look_at_owners(&self, mirror: &str) -> Result<()> {
        let open = self.tables.all();
        let targets = &open.iter().map(|target| &target.table.target).collect::<Vec<_>>();
        let look = |client| async move {
            let lost = owners::lost_among(&client, targets, mirror).await?;
            Ok((client, lost))
        };
        self.database.run(look).await?.into_iter().for_each(|at| self.close(open[at].table.id));
        self.database.query(owners::FORGET_DROPPED, &[]).await.map(drop)
    }
}

#[async_trait]
impl Sink for Postgres {
    fn abilities(&self) -> Abilities {
        Abilities { reader: Some(Arc::new(read::Rows(self.database.clone()))), commits_together: true }
    }

    async fn check(&self, table: &TableSchema, mirror: &str, terms: &Terms) -> Result<Option<Fit>> {
        let look = |client| async move {
            let found = layout::existing(&client, table).await?;
            Ok((client, found))
        };
        let existing = self.database.run(look).await?;
        let Some(existing) = existing else { return Ok(None) };
        Ok(Some(existing.fit(table, mirror, terms, layout::DIALECT)?.fit))
    }

    async fn holds(&self, target: &TableName, mirror: &str) -> Result<bool> {
        let look = |client| async move {
            let ownership = owners::read(&client, target).await?;
            Ok((client, ownership))
        };
        Ok(self.database.run(look).await?.owner.is_some_and(|owner| owner == mirror))
    }

    async fn open(
        &self,
        table: &Arc<TableSchema>,
        terms: &Terms,
        writer: &Writer,
        found: &mut (dyn FnMut(Found) -> Result<()> + Send),
    ) -> Result<Claimed> {
        let mut beat = || found(Found::Rows(Vec::new()));
        let extra = self.claim_and_prepare(table, terms, writer, &mut beat).await?;
        let mut claimed = Claimed::default();
        if table.is_history() {
            claimed = history::open(&self.database, table, &terms.erased, writer.seed, beat).await?;
        } else {
            let mut batches = read::keys(&self.database, table).await?;
            while let Some(mut columns) = batches.try_next().await? {
                let versions = columns.pop().context("there is a version column")?;
                let entry =
                    |nanos: Option<i64>| Entry { version: Version(nanos.unwrap_or(0)), slot: Slot(0) };
                let entries = versions.as_primitive::<Int64Type>().iter().map(entry).collect();
                found(Found::Rows(vec![LiveRows { keys: writer.seed.keys(&columns), entries }]))?;
            }
        }
        if terms.drops_the_past() {
            claimed.still_held.push(format!(
                "PostgreSQL keeps old rows of {} on disk until a VACUUM FULL, and in its WAL and backups",
                table.target
            ));
        }
        if table.keep().is_some() {
            self.trimming.put(table.id, Trimming::default());
        }
        self.tables.put(table.id, Arc::new(Target::new(table.clone(), extra)));
        Ok(claimed)
    }

    async fn recall(&self, history: &Arc<TableSchema>, selection: &Selection) -> Result<Vec<RecordBatch>> {
        Ok(vec![read::recall(&self.database, history, selection).await?])
    }

    fn close(&self, table: TableId) {
        self.tables.take(table).ok();
        self.trimming.take(table).ok();
    }

    fn refusal(&self, table: &TableSchema, changes: &Changes, row: usize) -> Option<String> {
        let at = table
            .key
            .iter()
            .find(|&&at| !fits(&table.columns[at], &Cells::of(changes.rows.column(at)).get(row)))?;
        Some(merge::key_refusal(table, &table.columns[*at]))
    }

    async fn commit(&self, merges: &[Merge], cuts: Cuts, writer: &Writer) -> Result<Vec<Outcome>> {
        for merge in merges {
            if let Ok(mut trimming) = self.trimming.take(merge.table.id) {
                trimming.schedule.note_commit(merge, writer.clock.now());
                self.trimming.put(merge.table.id, trimming);
            }
        }
        let committing = self.commit_together(merges, cuts.every_table, writer);
        timeout(commit_limit(merges), committing)
            .await
            .unwrap_or_else(|_| commit::in_doubt(merges, anyhow!("the commit took too long")))
    }

    /// A commit that finds the database restored closes every table. Those that were not part of it learn so here.
    async fn upkeep(&self, table: TableId, _: Pace, writer: &Writer) -> Upkept {
        if self.owners_seen_at.lock().expect("no panic").elapsed() >= LOOK_AT_OWNERS_EVERY {
            *self.owners_seen_at.lock().expect("no panic") = Instant::now();
            // Each commit looks for itself, and says so if it cannot.
            timeout(LOOK_WITHIN, self.look_at_owners(&writer.mirror)).await.ok();
        }
        let Some(target) = self.tables.look_at(table, Arc::clone) else {
            return Upkept::Stale(commit::restored());
        };
        let Ok(mut trimming) = self.trimming.take(table) else { return Upkept::Settled };
        let upkept = trimming.step(&self.database, &target.table, writer.clock.now()).await;
        self.trimming.put(table, trimming);
        upkept
    }
}

/// Catches the common keys that the server would refuse, which saves a failed transaction.
fn fits(column: &crate::model::Column, cell: &Cell) -> bool {
    let length = || column.sql_type.split(['(', ')']).nth(1).and_then(|length| length.parse::<usize>().ok());
    match (cell, column.kind) {
        (Cell::Int(number), Kind::Int) => column.sql_type != "smallint" || i16::try_from(*number).is_ok(),
        (Cell::Text(text), Kind::Uuid) => uuid::Uuid::try_parse(text).is_ok(),
        (Cell::Text(text), Kind::Text | Kind::Char) => {
            !text.contains('\0') && length().is_none_or(|most| text.chars().count() <= most)
        }
        (Cell::Text(text), _) => !text.contains('\0'),
        _ => true,
    }
}
