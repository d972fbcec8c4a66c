//! A PostgreSQL copy. One transaction covers every table and the mirror's control row.

mod copy;
mod layout;
mod merge;
mod read;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, bail};
use arrow_array::cast::AsArray;
use async_trait::async_trait;
use futures::TryStreamExt;
use merge::Target;
use secrecy::SecretString;
use tokio_postgres::{Client, Transaction};

use super::{Reader, Sink, Writer};
use crate::{
    database::{Database, explain, sqlstate},
    model::{Cell, Cells, Changes, Kind, Stop, TableName, TableSchema, Version},
    observe::Board,
    platform::aws::Aws,
    state::{Entry, LiveRows, Merge, Slot, TableIndex},
};

const CONTROL: &str = "
    CREATE SCHEMA IF NOT EXISTS dsql_mirror;
    CREATE TABLE IF NOT EXISTS dsql_mirror.control (
        mirror text PRIMARY KEY, format integer NOT NULL, epoch bigint NOT NULL,
        commit bigint NOT NULL DEFAULT 0, committed_at timestamptz, watermark bigint)";
const FORMAT: i32 = 1;
/// The timeout frees the control row when its holder is paused or cut off.
const SESSION: &str = "SET idle_in_transaction_session_timeout = '30s'; SET work_mem = '64MB';
    SET temp_buffers = '64MB'; SET client_min_messages = error";

pub struct Postgres {
    database: Arc<Database>,
    client: Option<Client>,
    /// By source name.
    tables: BTreeMap<TableName, Target>,
    /// The control row's watermark, as last written.
    watermark: Option<Version>,
    board: Arc<Board>,
}

impl Postgres {
    pub fn new(url: &SecretString, board: Arc<Board>) -> Result<Self> {
        let database = Arc::new(Database::new(url, "sink.url", &Aws::default())?);
        Ok(Self { database, client: None, tables: BTreeMap::new(), watermark: None, board })
    }

    /// The caller puts it back if all went well.
    async fn take_client(&mut self) -> Result<Client> {
        if let Some(client) = self.client.take().filter(|client| !client.is_closed()) {
            return Ok(client);
        }
        let client = self.database.connect().await?;
        client.batch_execute(SESSION).await.map_err(explain)?;
        self.tables.values_mut().for_each(|target| target.is_staged = false);
        Ok(client)
    }

    /// Returns the transaction, ready to commit, or None if the tables do not hold what the index says.
    async fn apply<'c>(
        &mut self,
        transaction: Transaction<'c>,
        work: &[(&Merge, &mut TableIndex)],
        writer: &Writer,
        cut: Option<Version>,
    ) -> Result<Option<Transaction<'c>>> {
        let merges = || work.iter().map(|(merge, _)| *merge).filter(|merge| merge.changes_rows());
        // Copied before the control row is locked: the idle timeout does not cover a paused COPY.
        for merge in merges() {
            let target = self.tables.get_mut(&merge.table.name).context("the table is not open")?;
            let rescued = target.stage(&transaction, &self.database, merge, writer.seed).await?;
            self.board.metrics.rescued_values.inc_by(rescued);
        }
        // After a crash the tables may be at a later cut than the checkpoint knows of.
        let sql = "UPDATE dsql_mirror.control SET commit = commit + 1, committed_at = now(),
                       watermark = CASE WHEN $3::bigint IS NOT NULL THEN greatest(watermark, $3) END
                   WHERE mirror = $1 AND epoch = $2";
        let (epoch, watermark) = (writer.epoch.0 as i64, cut.map(|cut| cut.0));
        if transaction.execute(sql, &[&writer.mirror, &epoch, &watermark]).await.map_err(explain)? == 0 {
            writer.lease.confirm().await?;
            return Ok(None);
        }
        for merge in merges() {
            if !self.tables[&merge.table.name].merge(&transaction, merge, &self.board).await? {
                return Ok(None);
            }
        }
        Ok(Some(transaction))
    }
}

#[async_trait]
impl Sink for Postgres {
    fn reader(&self) -> Option<Arc<dyn Reader>> {
        Some(Arc::new(read::Rows(self.database.clone())))
    }

    async fn check(&self, table: &TableSchema, mirror: &str) -> Result<bool> {
        let look = |client| async move {
            let found = layout::existing(&client, table).await?;
            Ok((client, found))
        };
        let existing = self.database.run(look).await?;
        let Some(existing) = existing else { return Ok(false) };
        existing.warn_of_possible_rename(table, &layout::fit(&existing, table, mirror)?);
        Ok(true)
    }

    async fn open(&mut self, mut tables: Vec<&mut TableIndex>, writer: &Writer) -> Result<()> {
        // Staging tables of an earlier schema go with their connection.
        self.client = None;
        let mut client = self.take_client().await?;
        writer.lease.confirm().await?;
        let transaction = client.transaction().await.map_err(explain)?;
        claim(&transaction, writer).await?;
        for index in &tables {
            let table = &index.table;
            let extra = layout::prepare(&transaction, table, &writer.mirror).await;
            let target = Target::new(
                table.clone(),
                extra.with_context(|| format!("cannot prepare {}", table.target))?,
            );
            self.tables.insert(table.name.clone(), target);
        }
        transaction.commit().await.map_err(explain)?;
        for index in &mut tables {
            let mut batches = read::keys(&self.database, &index.table).await?;
            while let Some(mut columns) = batches.try_next().await? {
                let versions = columns.pop().context("there is a version column")?;
                let versions = versions.as_primitive::<arrow_array::types::Int64Type>().iter();
                let entries = versions
                    .map(|nanos| Entry { version: Version(nanos.unwrap_or(0)), slot: Slot(0) })
                    .collect();
                index.load(&[LiveRows { keys: writer.seed.keys(&columns), entries }])?;
            }
        }
        self.client = Some(client);
        Ok(())
    }

    fn refusal(&self, table: &TableSchema, changes: &Changes, row: usize) -> Option<String> {
        let at = table
            .key
            .iter()
            .find(|&&at| !fits(&table.columns[at], &Cells::of(changes.rows.column(at)).get(row)))?;
        Some(format!(
            "key column {} of {} holds what PostgreSQL refuses as {}",
            table.columns[*at].name, table.name, table.columns[*at].sql_type
        ))
    }

    async fn commit(
        &mut self,
        mut work: Vec<(&Merge, &mut TableIndex)>,
        writer: &Writer,
        cut: Option<Version>,
    ) -> Result<()> {
        if cut != self.watermark || work.iter().any(|(merge, _)| merge.changes_rows()) {
            let mut client = self.take_client().await?;
            let transaction = client.transaction().await.map_err(explain)?;
            let outcome = match self.apply(transaction, &work, writer, cut).await {
                Ok(Some(transaction)) => transaction.commit().await.map_err(explain),
                Ok(None) => {
                    Err(anyhow::anyhow!("someone else has changed the tables, which will be read again"))
                }
                // A table or column is gone, or a row is there that should not be.
                Err(error) if matches!(sqlstate(&error), Some("42P01" | "42703" | "23505")) => Err(error),
                Err(error) => return Err(error),
            };
            outcome.inspect_err(|_| work.iter_mut().for_each(|(_, index)| index.is_current = false))?;
            (self.client, self.watermark) = (Some(client), cut);
        }
        Ok(work.into_iter().try_for_each(|(merge, index)| index.apply(merge, std::iter::repeat(Slot(0))))?)
    }
}

/// Waits for any transaction of an earlier writer to end, and makes its next one fail.
async fn claim(transaction: &Transaction<'_>, writer: &Writer) -> Result<()> {
    // Asking first lets a role that may not create schemas use one made for it.
    let is_absent = transaction.query_one("SELECT to_regclass('dsql_mirror.control') IS NULL", &[]).await;
    if is_absent.map_err(explain)?.get(0) {
        transaction.batch_execute(CONTROL).await.map_err(explain)?;
    }
    let sql = "INSERT INTO dsql_mirror.control AS c (mirror, epoch, format) VALUES ($1, $2, $3)
               ON CONFLICT (mirror) DO UPDATE SET epoch = $2 WHERE c.epoch <= $2 RETURNING format";
    let claimed = transaction.query_opt(sql, &[&writer.mirror, &(writer.epoch.0 as i64), &FORMAT]).await;
    match claimed.map_err(explain)?.map(|row| row.get::<_, i32>(0)) {
        None => bail!(Stop::Fenced),
        Some(format) if format > FORMAT => {
            bail!(Stop::Failed("the sink was written by a newer release; upgrade dsql-mirror".into()))
        }
        Some(_) => Ok(()),
    }
}

/// Another column's value can be rescued once the server refuses it; a key's must be caught first.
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
