//! The few things that we need of a catalog. The `iceberg` crate's own trait cannot commit
//! position deletes, and retries a commit on a newer snapshot without telling its caller.

mod auth;
mod calls;
mod document;
mod history;
mod rest;
mod sqlite;
mod throttle;
mod transport;

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use async_trait::async_trait;
pub use history::{BEGAN_AT, History, NEWEST};
use iceberg::spec::{FormatVersion, Schema, TableMetadata, TableMetadataBuildResult, UnboundPartitionSpec};

use super::warehouse::Warehouse;
use crate::{config::CatalogConfig, model::TableName, platform::aws::Aws};

#[async_trait]
pub trait Catalog: Send + Sync {
    /// It may leave out [`Loaded::history`], which can be megabytes.
    async fn load(&self, name: &TableName) -> Result<Option<Loaded>>;

    async fn load_with_history(&self, name: &TableName) -> Result<Option<Loaded>> {
        self.load(name).await
    }

    /// It is no error if it exists.
    async fn create_namespace(&self, name: &str) -> Result<()>;

    /// Creates the table and its namespace. It is no error if they exist.
    async fn create(&self, name: &TableName, table: NewTable) -> Result<()>;

    /// Commits `next` and removes the `expired` snapshots, only if the table's rows and schema are still those
    /// of `base`. After an error other than [`NotApplied`] the commit may have happened, or may yet.
    async fn swap(
        &self,
        name: &TableName,
        base: &Loaded,
        next: TableMetadataBuildResult,
        expired: &[i64],
    ) -> Result<Loaded>;

    /// Leaves the files, except on S3 Tables. Only `check --deep` drops a table.
    async fn drop_table(&self, name: &TableName) -> Result<()>;
}

#[derive(Debug, thiserror::Error)]
#[error("the commit was not applied")]
pub struct NotApplied;

/// A cause of [`NotApplied`].
#[derive(Debug, thiserror::Error)]
#[error("someone else has changed or dropped the table")]
pub struct Conflict;

#[derive(Clone)]
pub struct Loaded {
    /// It has no snapshot but the current one.
    pub metadata: Arc<TableMetadata>,
    pub history: Option<Arc<History>>,
    pub location: Option<String>,
    /// `s3.*` settings and credentials that the catalog hands out.
    pub storage: HashMap<String, String>,
    /// Set if the table's files must lie in this folder.
    pub warehouse: Option<Warehouse>,
}

impl Loaded {
    /// Someone sets `gc.enabled=false` when other tables share the files.
    pub fn allows_deleting(&self) -> bool {
        self.metadata.properties().get("gc.enabled").is_none_or(|value| value.eq_ignore_ascii_case("true"))
    }
}

pub struct NewTable {
    pub schema: Schema,
    pub spec: UnboundPartitionSpec,
    pub format: FormatVersion,
    pub properties: HashMap<String, String>,
}

pub async fn open(config: &CatalogConfig, aws: &Aws) -> Result<Box<dyn Catalog>> {
    Ok(match config {
        CatalogConfig::Sqlite { warehouse } => Box::new(sqlite::Sqlite::new(warehouse.clone())),
        CatalogConfig::Rest(rest) => Box::new(rest::Rest::new(rest, aws).await?),
    })
}

/// A folder of its own for each table, whatever its name holds.
fn new_location(root: &str, name: &TableName) -> String {
    let plain = |text: &str| {
        text.chars().take(100).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect::<String>()
    };
    let root = root.trim_end_matches('/');
    format!("{root}/{}/{}-{:08x}", plain(&name.schema), plain(&name.table), rand::random::<u32>())
}
