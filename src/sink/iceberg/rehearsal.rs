//! What `check --deep` does to its scratch table beyond the [`crate::sink::Sink`] contract.

use anyhow::{Context, Result, ensure};
use object_store::ObjectStoreExt;

use super::{Iceberg, files::Files, layout};
use crate::{
    model::{TableId, TableName, TableSchema},
    platform::aws::Call,
    sink::Sink,
};

impl Iceberg {
    /// Creating one that exists changes nothing, and still shows whether it is permitted.
    pub async fn try_creating_namespace(&self, name: &str) -> Result<()> {
        self.context.catalog.create_namespace(name).await
    }

    pub async fn create_scratch(&self, table: &TableSchema, owner: &str) -> Result<()> {
        self.context.catalog.create(&table.target, layout::new_table(table, owner)?).await
    }

    /// Makes each kind of call to the table's storage by itself, so that a refusal names its action.
    pub async fn try_storage(&self, target: &TableName) -> Result<()> {
        let (files, folder) = self.storage_of(target).await?;
        let location = format!("{folder}/data/check");
        let path = files.path(&location)?;
        let (put, get) = match self.context.is_s3_tables {
            true => ("s3tables:PutTableData", "s3tables:GetTableData"),
            false => ("s3:PutObject", "s3:GetObject"),
        };
        let call = |action: &str| Call::to_storage(action, &location);
        let in_parts = async {
            let mut upload = files.store.put_multipart(&path).await?;
            upload.put_part("check".into()).await?;
            upload.complete().await
        };
        in_parts.await.with_context(|| call(put))?;
        ensure!(
            files.get(&location).await.with_context(|| call(get))? == "check",
            "{location} came back changed"
        );
        if !self.context.is_s3_tables {
            let abandoned = async { files.store.put_multipart(&path).await?.abort().await };
            abandoned.await.with_context(|| call("s3:AbortMultipartUpload"))?;
            files.list(&folder).await.with_context(|| call("s3:ListBucket"))?;
            files.delete(vec![location.clone()]).await.with_context(|| call("s3:DeleteObject"))?;
        }
        Ok(())
    }

    /// Whether no file of the open table holds a deleted row.
    pub fn is_compacted(&self, table: TableId) -> bool {
        self.tables.look_at(table, |table| table.inventory.data.values().all(|data| data.deleted.is_empty()))
            == Some(true)
    }

    /// Whether the open table has only its current snapshot. None if expiry is not left to us.
    pub fn is_expired(&self, table: TableId) -> Option<bool> {
        self.tables.look_at(table, |table| {
            table.cleans_up().then(|| table.history().snapshots == 1 && !table.is_busy())
        })?
    }

    pub async fn drop_scratch(&self, table: &TableSchema) -> Result<()> {
        self.close(table.id);
        let storage = self.storage_of(&table.target).await;
        self.context.catalog.drop_table(&table.target).await?;
        if self.context.is_s3_tables {
            return Ok(());
        }
        let (files, folder) = storage?;
        // A catalog may have chosen a folder that other tables share.
        ensure!(folder.contains(&table.target.table), "its files are left in {folder}");
        let removal = async { files.delete(files.list(&folder).await?).await };
        removal.await.with_context(|| format!("its files are left in {folder}"))
    }

    async fn storage_of(&self, target: &TableName) -> Result<(Files, String)> {
        let loaded = self.context.catalog.load(target).await?.context("the catalog lacks the table")?;
        let folder = loaded.metadata.location().trim_end_matches('/').to_owned();
        Ok((Files::of(&loaded, &self.context.aws).await?, folder))
    }
}
