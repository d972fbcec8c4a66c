//! Apache Iceberg tables. The index knows where each row is, so none is searched for to replace it.

#![allow(clippy::disallowed_methods, reason = "an adapter: it names files and snapshots, and signs requests")]

mod carrying;
mod catalog;
mod commit;
mod compaction;
mod deletes;
mod erasure;
mod evolution;
mod expiry;
mod files;
mod forwards;
mod history;
mod inventory;
mod joining;
mod layout;
mod losses;
mod opening;
mod order;
mod partition;
mod policy;
mod purging;
mod read;
mod rehearsal;
mod removal;
mod rewriting;
mod row_lineage;
mod select;
mod snapshot;
mod sorting;
mod spec;
mod statistics;
mod summary;
mod table;
mod upkeep;
mod warehouse;
mod write;

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use anyhow::{Context as _, Result, anyhow};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use carrying::Allowance;
use catalog::{Catalog, Loaded};
use files::Files;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::FormatVersion;
use inventory::Inventory;
use select::Search;
use table::Table;
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Abilities, Claimed, Cuts, Fit, Outcome, Pace, Reader, RowStream, STEP_LIMIT, Selection, Sink, Terms,
    Upkept, Writer, commit_limit, open_tables::OpenTables,
};
use crate::{
    config::{CatalogConfig, IcebergConfig, Limits},
    model::{Clock, Deletes, TableId, TableName, TableSchema, Time, Version},
    observe::Board,
    platform::{Gate, aws::Aws},
    state::{Budget, Found, Merge},
};

pub use expiry::KeepsSnapshots;
pub use layout::check_partitioning;

/// Tables worked on at once. Each mostly waits, and their memory and catalog calls have limits of their own.
const TABLES_AT_ONCE: usize = 128;
/// Each that waits for a local disk takes a thread.
const LOCAL_TABLES_AT_ONCE: usize = 16;

pub struct Iceberg {
    context: Arc<Context>,
    tables: OpenTables<Table>,
}

/// What all tables share.
struct Context {
    config: IcebergConfig,
    catalog: Box<dyn Catalog>,
    aws: Aws,
    clock: Clock,
    board: Arc<Board>,
    spill_folder: PathBuf,
    /// S3 Tables expires snapshots and removes files itself, and lets nobody else list or delete.
    is_s3_tables: bool,
    row_group_bytes: usize,
    /// For the keys of rows that one batch carries over.
    carried_bytes: usize,
    /// Memory for the data files that commits are writing.
    writing: Gate,
    /// The same, for those that they write again without some rows.
    rewriting: Gate,
    background: Gate,
    /// In snapshots, for the tables that upkeep is expiring some of.
    expiring: Gate,
    /// Memory for the keys of a history that is being trimmed.
    trimming: Arc<Budget>,
}

impl Context {
    /// Whether it is for us to expire the table's snapshots and delete its files.
    fn cleans_up(&self, table: &Loaded) -> bool {
        !self.is_s3_tables && table.allows_deleting()
    }
}

impl Iceberg {
    pub async fn new(
        config: &IcebergConfig,
        aws: Aws,
        limits: &Limits,
        clock: Clock,
        board: Arc<Board>,
    ) -> Result<Self> {
        let context = Context {
            catalog: catalog::open(&config.catalog, &aws).await?,
            is_s3_tables: config.catalog.is_s3_tables(),
            config: config.clone(),
            aws,
            clock,
            board,
            spill_folder: limits.spill_folder.clone(),
            row_group_bytes: limits.row_group_bytes(),
            carried_bytes: limits.batch_bytes() * 2 / 3,
            writing: Gate::new(3 * limits.row_group_bytes()),
            rewriting: Gate::new(2 * limits.row_group_bytes()),
            expiring: Gate::new(upkeep::SNAPSHOTS_AT_ONCE),
            trimming: Budget::new(limits.row_group_bytes(), limits.spill_folder.clone()),
            background: Gate::new(upkeep::BACKGROUND_PLACES),
        };
        Ok(Self { context: Arc::new(context), tables: OpenTables::default() })
    }

    async fn commit_table(
        &self,
        merge: &Merge,
        cut: Option<Version>,
        writer: &Writer,
        allowance: &Allowance,
        deadline: Instant,
    ) -> Outcome {
        let mut table = match self.tables.take(merge.table.id) {
            Ok(table) => table,
            Err(error) => return Outcome::Stale(error),
        };
        let Ok(outcome) = timeout_at(deadline, table.commit(merge, writer, cut, allowance)).await else {
            let advice = match table.schema.deletes {
                Deletes::Rewrite => {
                    "; it may be too large for deletes = \"rewrite\", if its changes are scattered"
                }
                Deletes::Position | Deletes::Vector => "",
            };
            return Outcome::Stale(anyhow!("the commit to {} took too long{advice}", table.name));
        };
        self.tables.put(merge.table.id, table);
        outcome
    }
}

#[async_trait]
impl Sink for Iceberg {
    fn abilities(&self) -> Abilities {
        Abilities { reader: Some(self.context.clone()), commits_together: false }
    }

    fn tables_at_once(&self) -> usize {
        match self.context.config.catalog {
            CatalogConfig::Sqlite { .. } => LOCAL_TABLES_AT_ONCE,
            CatalogConfig::Rest(_) => TABLES_AT_ONCE,
        }
    }

    async fn check(&self, table: &TableSchema, mirror: &str, terms: &Terms) -> Result<Option<Fit>> {
        check_partitioning(table)?;
        let Some(loaded) = self.context.catalog.load(&table.target).await? else { return Ok(None) };
        let files = Files::of(&loaded, &self.context.aws).await?;
        let summary = loaded.metadata.current_snapshot().map(|it| &it.summary().additional_properties);
        let rows = summary.map_or(Some(0), |summary| summary.get("total-records")?.parse().ok());
        // One of ours may have lost the file that would tell.
        let has_rows = match evolution::owner(&loaded) {
            Some(_) => rows != Some(0),
            None => Inventory::has_files(&files, &loaded.metadata).await?,
        };
        let evolution = evolution::evolve(table, &loaded, mirror, terms, has_rows)?;
        if !loaded.allows_deleting() {
            tracing::warn!(
                "{} has gc.enabled=false, so its snapshots and old files stay, and deleted rows with them",
                table.target
            );
        }
        if evolution::needs_upgrade(table, &loaded.metadata) {
            tracing::warn!(
                "deletes = \"vector\" upgrades {} to Iceberg v3, which cannot be undone and Athena cannot read",
                table.target
            );
        } else if table.deletes == Deletes::Rewrite && loaded.metadata.format_version() == FormatVersion::V3 {
            tracing::warn!("{} stays Iceberg v3 without its vectors, so Athena cannot read it", table.target);
        }
        if table.deletes == Deletes::Rewrite && self.context.is_s3_tables {
            tracing::warn!(
                "turn off S3 Tables' compaction of {}, which would join the files that deletes = \"rewrite\" keeps small",
                table.target
            );
        }
        Ok(Some(Fit { rows, ..evolution.fit }))
    }

    async fn holds(&self, target: &TableName, mirror: &str) -> Result<bool> {
        Ok(self
            .context
            .catalog
            .load(target)
            .await?
            .is_some_and(|loaded| evolution::owner(&loaded) == Some(mirror)))
    }

    async fn open(
        &self,
        table: &Arc<TableSchema>,
        terms: &Terms,
        writer: &Writer,
        found: &mut (dyn FnMut(Found) -> Result<()> + Send),
    ) -> Result<Claimed> {
        self.close(table.id);
        let (open, claimed) = Table::open(self.context.clone(), table, terms, writer, found).await?;
        self.tables.put(table.id, open);
        Ok(claimed)
    }

    async fn recall(&self, history: &Arc<TableSchema>, selection: &Selection) -> Result<Vec<RecordBatch>> {
        let rows = self.tables.look_at(history.id, |table| table.search(selection).rows(table.files.clone()));
        let rows = rows.context("the table must be opened again")?;
        rows.try_filter(|batch| std::future::ready(batch.num_rows() > 0)).try_collect().await
    }

    async fn lost_files(&self, table: &TableSchema) -> Result<BTreeSet<String>> {
        let Some(loaded) = self.context.catalog.load(&table.target).await? else {
            return Ok(BTreeSet::new());
        };
        losses::find_all(&Files::of(&loaded, &self.context.aws).await?, &loaded.metadata).await
    }

    fn close(&self, table: TableId) {
        self.tables.take(table).ok();
    }

    async fn commit(&self, merges: &[Merge], cuts: Cuts, writer: &Writer) -> Result<Vec<Outcome>> {
        let deadline = Instant::now() + commit_limit(merges);
        let allowance = &Allowance::new(self.context.carried_bytes);
        let mut commits = Vec::new();
        for (at, merge) in merges.iter().enumerate() {
            commits.push(async move {
                (at, self.commit_table(merge, cuts.these_tables, writer, allowance, deadline).await)
            });
        }
        // Unordered, so that a slow table takes up one place and no more.
        let mut outcomes: Vec<_> =
            stream::iter(commits).buffer_unordered(self.tables_at_once()).collect().await;
        outcomes.sort_by_key(|(at, _)| *at);
        Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
    }

    async fn upkeep(&self, id: TableId, pace: Pace, writer: &Writer) -> Upkept {
        let mut table = match self.tables.take(id) {
            Ok(table) => table,
            Err(error) => return Upkept::Stale(error),
        };
        let Ok(upkept) =
            timeout(STEP_LIMIT, table.upkeep(pace, self.tables.count() as u32 + 1, writer)).await
        else {
            return Upkept::Stale(anyhow!("upkeep of {} took too long", table.name));
        };
        self.tables.put(id, table);
        upkept
    }

    fn purged_until(&self, table: TableId) -> Option<Time> {
        self.tables.look_at(table, Table::purged_until).flatten()
    }

    fn is_erasure_overdue(&self, table: TableId) -> bool {
        self.tables.look_at(table, Table::is_erasure_overdue).unwrap_or(false)
    }
}

#[async_trait]
impl Reader for Context {
    async fn select(&self, table: &Arc<TableSchema>, selection: &Selection) -> Result<Option<RowStream>> {
        let Some(loaded) = self.catalog.load(&table.target).await? else { return Ok(None) };
        let files = Files::of(&loaded, &self.aws).await?;
        let inventory =
            Inventory::load(&files, &loaded.metadata, &Inventory::default(), &BTreeSet::new()).await?;
        Ok(Some(Search::new(table, loaded.metadata.current_schema(), &inventory, selection).rows(files)))
    }
}
