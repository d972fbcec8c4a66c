//! Apache Iceberg v2 tables, changed by position deletes so that a commit costs what its batch does.

mod catalog;
mod compaction;
mod deletes;
mod expiry;
mod files;
mod inventory;
mod layout;
mod partition;
mod policy;
mod read;
mod snapshot;
mod statistics;
mod table;
mod upkeep;
mod write;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context as _, Result};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use catalog::Catalog;
use files::Files;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use inventory::Inventory;
use layout::Layout;
use table::Table;
use tokio::sync::Semaphore;

use super::{Reader, Sink, Writer};
use crate::{
    config::{CatalogConfig, Flavor, IcebergConfig},
    model::{Clock, Stop, TableName, TableSchema, Version},
    platform::aws::Aws,
    state::{Merge, TableIndex},
};

pub use layout::check_partitioning;

/// Tables worked on at once; each spends most of its time waiting for storage.
const TABLES_AT_ONCE: usize = 16;

pub struct Iceberg {
    context: Arc<Context>,
    /// By source name.
    tables: BTreeMap<TableName, Table>,
}

/// What all tables share.
struct Context {
    config: IcebergConfig,
    catalog: Box<dyn Catalog>,
    aws: Aws,
    clock: Clock,
    /// S3 Tables expires snapshots and removes files itself, and lets nobody else list or delete.
    cleans_up: bool,

    row_group_bytes: usize,
    /// One background job runs at a time, so that commits keep a core.
    background: Semaphore,
}

impl Iceberg {
    pub async fn new(config: &IcebergConfig, row_group_bytes: usize, clock: Clock) -> Result<Self> {
        if config.keep_snapshots >= config.purge_deleted_after {
            tracing::warn!(
                "sink.keep_snapshots keeps deleted rows for longer than sink.purge_deleted_after allows"
            );
        }
        let aws = Aws::assuming(config.role_arn.clone());
        let context = Context {
            catalog: catalog::open(&config.catalog, &aws).await?,
            cleans_up: !matches!(&config.catalog, CatalogConfig::Rest(rest) if rest.flavor == Flavor::S3Tables),
            config: config.clone(),
            aws,
            clock,
            row_group_bytes,
            background: Semaphore::new(1),
        };
        Ok(Self { context: Arc::new(context), tables: BTreeMap::new() })
    }

    fn pair<T>(&mut self, items: Vec<T>, name: impl Fn(&T) -> &TableName) -> Vec<(&mut Table, T)> {
        let mut items: BTreeMap<_, _> = items.into_iter().map(|item| (name(&item).clone(), item)).collect();
        self.tables.iter_mut().filter_map(|(name, table)| Some((table, items.remove(name)?))).collect()
    }
}

#[async_trait]
impl Sink for Iceberg {
    fn reader(&self) -> Option<Arc<dyn Reader>> {
        Some(self.context.clone())
    }

    async fn check(&self, table: &TableSchema, mirror: &str) -> Result<bool> {
        check_partitioning(table)?;
        let Some(loaded) = self.context.catalog.load(&table.target).await? else { return Ok(false) };
        let files = Files::of(&loaded, &self.context.aws).await?;
        let has_rows = Inventory::has_files(&files, &loaded.metadata).await?;
        layout::evolve(table, &loaded, mirror, has_rows, true)?;
        Ok(true)
    }

    async fn open(&mut self, tables: Vec<&mut TableIndex>, writer: &Writer) -> Result<()> {
        self.tables.retain(|name, _| tables.iter().all(|index| index.table.name != *name));
        let opening = tables.into_iter().map(|index| async {
            let (name, target) = (index.table.name.clone(), index.table.target.clone());
            let table = Table::open(self.context.clone(), index, writer).await;
            Ok((name, table.with_context(|| format!("cannot open {target}"))?))
        });
        // Few at once: each holds several row groups.
        let opened = finish_all(opening.collect(), 4).await?;
        self.tables.extend(opened);
        Ok(())
    }

    async fn commit(
        &mut self,
        work: Vec<(&Merge, &mut TableIndex)>,
        writer: &Writer,
        cut: Option<Version>,
    ) -> Result<()> {
        let commits = self.pair(work, |(merge, _)| &merge.table.name).into_iter().map(
            |(table, (merge, index))| async move {
                table
                    .commit(merge, index, writer, cut)
                    .await
                    .with_context(|| format!("cannot commit to {}", merge.table.target))
            },
        );
        finish_all(commits.collect(), TABLES_AT_ONCE).await.map(drop)
    }

    async fn upkeep(
        &mut self,
        tables: Vec<&mut TableIndex>,
        writer: &Writer,
        is_behind: bool,
    ) -> Result<bool> {
        let mut tables = self.pair(tables, |index| &index.table.name);
        let steps = tables.iter_mut().map(|(table, index)| async {
            let target = index.table.target.clone();
            table.upkeep(index, writer).await.with_context(|| format!("upkeep of {target} failed"))
        });
        let outcome = finish_all(steps.collect(), TABLES_AT_ONCE).await;
        for (table, _) in tables.iter_mut().filter(|(_, index)| index.is_current) {
            table.start_compaction(writer, is_behind);
        }
        outcome?;
        Ok(tables.iter().any(|(table, _)| table.is_busy()))
    }
}

#[async_trait]
impl Reader for Context {
    async fn rows(
        &self,
        table: &Arc<TableSchema>,
    ) -> Result<Option<BoxStream<'static, Result<RecordBatch>>>> {
        let Some(loaded) = self.catalog.load(&table.target).await? else { return Ok(None) };
        let files = Files::of(&loaded, &self.aws).await?;
        let inventory = Inventory::load(&files, &loaded.metadata, &Inventory::default()).await?;
        let wanted = Layout::readable(table, loaded.metadata.current_schema());
        let groups =
            read::live_rows(files, inventory.data.into_iter().collect(), wanted, |live| Ok(live.rows));
        Ok(Some(
            groups
                .try_buffered(read::groups_at_once())
                .map_ok(|batches| stream::iter(batches).map(Ok))
                .try_flatten()
                .boxed(),
        ))
    }
}

/// Lets every task finish, since one that is dropped midway would leave its outcome unknown.
/// An error that stops the worker comes before one that would be retried.
async fn finish_all<T>(tasks: Vec<impl Future<Output = Result<T>>>, at_once: usize) -> Result<Vec<T>> {
    let mut outcomes: Vec<_> = stream::iter(tasks).buffer_unordered(at_once).collect().await;
    outcomes.sort_by_key(|outcome| outcome.as_ref().err().and_then(Stop::of).is_none());
    outcomes.into_iter().collect()
}
