//! A catalog in `WAREHOUSE/catalog.db`, laid out as Iceberg's JDBC catalog so that PyIceberg and
//! Spark can open it.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use bytes::Bytes;
use iceberg::spec::{SortOrder, TableMetadata, TableMetadataBuildResult, TableMetadataBuilder};
use rusqlite::{Connection, ErrorCode, OptionalExtension, params};

use super::{Catalog, Conflict, Loaded, NewTable, NotApplied, document::Document, new_location};
use crate::{
    model::TableName,
    platform::cpu,
    sink::iceberg::{files::Files, warehouse::Warehouse},
};

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS iceberg_namespace_properties (
        catalog_name VARCHAR(255) NOT NULL, namespace VARCHAR(255) NOT NULL,
        property_key VARCHAR(255) NOT NULL, property_value VARCHAR(1000),
        PRIMARY KEY (catalog_name, namespace, property_key));
    CREATE TABLE IF NOT EXISTS iceberg_tables (
        catalog_name VARCHAR(255) NOT NULL, table_namespace VARCHAR(255) NOT NULL, table_name VARCHAR(255) NOT NULL,
        metadata_location VARCHAR(1000), previous_metadata_location VARCHAR(1000), iceberg_type VARCHAR(5),
        PRIMARY KEY (catalog_name, table_namespace, table_name));";
const THIS_TABLE: &str = "catalog_name = 'default' AND table_namespace = ?1 AND table_name = ?2";

pub struct Sqlite {
    warehouse: PathBuf,
    files: Files,
    connection: Arc<Mutex<Option<Connection>>>,
    /// Metadata files never change, so the last one of each table need not be parsed again.
    cache: Mutex<HashMap<TableName, Loaded>>,
}

impl Sqlite {
    pub fn new(warehouse: PathBuf) -> Self {
        let files = Files::local(Some(Warehouse(warehouse.clone())));
        Self { warehouse, files, connection: Arc::default(), cache: Mutex::default() }
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (shared, path) = (self.connection.clone(), self.warehouse.join("catalog.db"));
        tokio::task::spawn_blocking(move || {
            let mut slot = shared.lock().expect("no query panics");
            let connect = || {
                let connection = Connection::open(&path)?;
                connection.busy_timeout(Duration::from_secs(10))?;
                // With a write-ahead log, a reader that keeps a query open, as Spark does, holds up no commit.
                connection.execute_batch(&format!(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {TABLES}"
                ))?;
                Ok(connection)
            };
            // A connection that failed is not kept: its file may have been replaced.
            let outcome = slot
                .take()
                .map_or_else(connect, Ok)
                .and_then(|connection| work(&connection).inspect(|_| *slot = Some(connection)));
            outcome.with_context(|| format!("catalog {}", path.display()))
        })
        .await?
    }

    async fn write_metadata(&self, metadata: &TableMetadata, version: u64, json: Bytes) -> Result<String> {
        let location =
            format!("{}/metadata/{version:05}-{}.metadata.json", metadata.location(), uuid::Uuid::new_v4());
        self.files.put(&location, json).await?;
        Ok(location)
    }

    /// Writes the file that follows the one at `old`, and returns where it is and what it holds.
    async fn write_next(&self, old: &str, next: TableMetadata, expired: &[i64]) -> Result<(String, Bytes)> {
        let (old_json, expired) = (self.files.get(old).await?, expired.to_vec());
        let (json, next) = cpu::spawn(move || {
            let json = serde_json::from_slice::<Document>(&old_json)?.followed_by(&next, &expired)?;
            anyhow::Ok((Bytes::from(json), next))
        })
        .await?;
        let version = old.rsplit('/').next().and_then(|file| file.split('-').next()?.parse::<u64>().ok());
        let location =
            self.write_metadata(&next, version.map_or(0, |version| version + 1), json.clone()).await?;
        Ok((location, json))
    }

    async fn remember(&self, name: &TableName, json: Bytes, location: String) -> Result<Loaded> {
        let read = cpu::spawn(move || serde_json::from_slice::<Document>(&json)?.read());
        let (metadata, history) = read.await.context(location.clone())?;
        let loaded = Loaded {
            metadata: Arc::new(metadata),
            history: Some(Arc::new(history)),
            location: Some(location),
            storage: HashMap::new(),
            warehouse: Some(Warehouse(self.warehouse.clone())),
        };
        self.cache.lock().expect("no panic").insert(name.clone(), loaded.clone());
        Ok(loaded)
    }
}

#[async_trait]
impl Catalog for Sqlite {
    async fn load(&self, name: &TableName) -> Result<Option<Loaded>> {
        if !self.warehouse.join("catalog.db").exists() {
            *self.connection.lock().expect("no query panics") = None;
            return Ok(None);
        }
        let TableName { schema, table } = name.clone();
        let sql = format!("SELECT metadata_location FROM iceberg_tables WHERE {THIS_TABLE}");
        let found = self
            .with(move |db| db.prepare_cached(&sql)?.query_row([schema, table], |row| row.get(0)).optional());
        let Some(location): Option<String> = found.await? else { return Ok(None) };
        let cached = self.cache.lock().expect("no panic").get(name).cloned();
        if let Some(cached) = cached.filter(|cached| cached.location.as_ref() == Some(&location)) {
            return Ok(Some(cached));
        }
        self.remember(name, self.files.get(&location).await?, location).await.map(Some)
    }

    /// A namespace is only a row, which comes with its first table.
    async fn create_namespace(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn create(&self, name: &TableName, new: NewTable) -> Result<()> {
        let folder = new_location(&format!("file://{}", self.warehouse.display()), name);
        let order = SortOrder::unsorted_order();
        let builder =
            TableMetadataBuilder::new(new.schema, new.spec, order, folder, new.format, new.properties)?;
        let metadata = builder.build()?.metadata;
        let location = self.write_metadata(&metadata, 0, serde_json::to_vec(&metadata)?.into()).await?;
        let TableName { schema, table } = name.clone();
        self.with(move |db| {
            db.execute("INSERT OR IGNORE INTO iceberg_namespace_properties VALUES ('default', ?1, 'exists', 'true')", [&schema])?;
            db.execute(
                "INSERT OR IGNORE INTO iceberg_tables (catalog_name, table_namespace, table_name, metadata_location)
                 VALUES ('default', ?1, ?2, ?3)",
                [schema, table, location],
            )
        })
        .await
        .map(drop)
    }

    async fn swap(
        &self,
        name: &TableName,
        base: &Loaded,
        next: TableMetadataBuildResult,
        expired: &[i64],
    ) -> Result<Loaded> {
        // The update alone would succeed in a catalog file that has been deleted.
        if self.load(name).await.context(NotApplied)?.and_then(|now| now.location) != base.location {
            return Err(anyhow!(Conflict).context(NotApplied));
        }
        let old = base.location.clone().unwrap_or_default();
        let (location, json) = self.write_next(&old, next.metadata, expired).await.context(NotApplied)?;
        let (TableName { schema, table }, new) = (name.clone(), location.clone());
        let sql = format!(
            "UPDATE iceberg_tables SET metadata_location = ?3, previous_metadata_location = ?4
             WHERE {THIS_TABLE} AND metadata_location = ?4"
        );
        let updated =
            self.with(move |db| db.prepare_cached(&sql)?.execute(params![schema, table, new, old])).await;
        let is_refusal = |error: &anyhow::Error| {
            let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
            matches!(
                code,
                Some(ErrorCode::DatabaseBusy | ErrorCode::ReadOnly | ErrorCode::ConstraintViolation)
            )
        };
        let refusal = match updated {
            Ok(1) => None,
            Ok(_) => Some(anyhow!(Conflict)),
            Err(error) if is_refusal(&error) => Some(error),
            Err(error) => return Err(error),
        };
        if let Some(refusal) = refusal {
            self.files.delete(vec![location]).await.ok();
            return Err(refusal.context(NotApplied));
        }
        if base.allows_deleting() {
            let expired = next.expired_metadata_logs.into_iter().map(|log| log.metadata_file);
            self.files.delete(expired.collect()).await.ok();
        }
        self.remember(name, json, location).await
    }

    async fn drop_table(&self, name: &TableName) -> Result<()> {
        let TableName { schema, table } = name.clone();
        let sql = format!("DELETE FROM iceberg_tables WHERE {THIS_TABLE}");
        self.with(move |db| db.execute(&sql, [schema, table])).await.map(drop)
    }
}
