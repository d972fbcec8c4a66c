//! A table's storage, addressed by the full locations that Iceberg's metadata uses.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, anyhow, bail};
use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{CredentialProvider, ObjectStore, ObjectStoreExt, aws::AwsCredential, path::Path};

use super::{catalog::Loaded, warehouse::Warehouse};
use crate::{
    model::{Epoch, Stop},
    platform::{aws::Aws, objects},
};

#[derive(Clone)]
pub struct Files {
    pub store: Arc<dyn ObjectStore>,
    bucket: Option<String>,
    warehouse: Option<Warehouse>,
    vended: Arc<Vended>,
}

impl Files {
    pub fn local(warehouse: Option<Warehouse>) -> Self {
        Self { store: Arc::new(objects::local()), bucket: None, warehouse, vended: Arc::default() }
    }

    pub async fn of(table: &Loaded, aws: &Aws) -> Result<Self> {
        let Some(bucket) = split(table.metadata.location())?.0 else {
            let files = Self::local(table.warehouse.clone());
            return files.path(table.metadata.location()).map(|_| files);
        };
        let setting = |key: &str| table.storage.get(key).map(String::as_str);
        let region = match setting("s3.region").or(setting("client.region")) {
            Some(region) => region.to_owned(),
            None => aws.region().await?,
        };
        let vended = Arc::new(Vended { from_catalog: Mutex::default(), own: aws.clone() });
        let store = objects::bucket(bucket, &region, setting("s3.endpoint"), "warehouse")
            .with_credentials(vended.clone())
            .build()?;
        let files = Self { store: Arc::new(store), bucket: Some(bucket.into()), warehouse: None, vended };
        files.renew(&table.storage);
        Ok(files)
    }

    /// Takes over the credentials that came with a fresh load of the table.
    pub fn renew(&self, storage: &HashMap<String, String>) {
        let pair = storage.get("s3.access-key-id").cloned().zip(storage.get("s3.secret-access-key").cloned());
        let token = storage.get("s3.session-token").cloned();
        *self.vended.from_catalog.lock().expect("no panic") =
            pair.map(|(key_id, secret_key)| Arc::new(AwsCredential { key_id, secret_key, token }));
    }

    pub fn path(&self, location: &str) -> Result<Path> {
        match split(location)? {
            (bucket, path) if bucket == self.bucket.as_deref() => {
                let path = Path::parse(path)?;
                if let Some(warehouse) = &self.warehouse {
                    warehouse.admit(format!("/{path}").as_ref())?;
                }
                Ok(path)
            }
            _ => bail!(Stop::Failed(format!(
                "{location} is outside its table's bucket, which is not supported"
            ))),
        }
    }

    pub async fn get(&self, location: &str) -> Result<Bytes> {
        let path = self.path(location)?;
        async { self.store.get(&path).await?.bytes().await }
            .await
            .map_err(|error| anyhow!("cannot read {location}: {error}"))
    }

    pub async fn exists(&self, location: &str) -> Result<bool> {
        match self.store.head(&self.path(location)?).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(error) => bail!("cannot read {location}: {error}"),
        }
    }

    pub async fn put(&self, location: &str, bytes: Bytes) -> Result<()> {
        let outcome = self.store.put(&self.path(location)?, bytes.into()).await;
        outcome.map(drop).map_err(|error| anyhow!("cannot write {location}: {error}"))
    }

    pub async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let (prefix, root) =
            (self.path(folder)?, self.bucket.as_ref().map_or("file://".into(), |b| format!("s3://{b}")));
        let files = self.store.list(Some(&prefix)).map_ok(|file| format!("{root}/{}", file.location));
        files.try_collect().await.with_context(|| format!("cannot list {folder}"))
    }

    /// Those that an earlier commit was writing to a local disk when it was killed.
    pub fn remove_unfinished(&self, names: &Names) -> Result<()> {
        for folder in ["data", "metadata"].iter().filter(|_| self.bucket.is_none()) {
            let folder = format!("/{}/{folder}", self.path(&names.table_location)?);
            objects::remove_unfinished(folder.as_ref(), |name| names.is_earlier(name))?;
        }
        Ok(())
    }

    pub async fn delete(&self, locations: Vec<String>) -> Result<()> {
        let paths = locations.iter().map(|location| self.path(location)).collect::<Result<Vec<_>>>()?;
        let outcomes: Vec<_> = self.store.delete_stream(stream::iter(paths).map(Ok).boxed()).collect().await;
        let mut errors = outcomes.into_iter().filter_map(Result::err);
        errors
            .find(|error| !matches!(error, object_store::Error::NotFound { .. }))
            .map_or(Ok(()), |error| Err(error.into()))
    }
}

/// The bucket, if any, and the path.
fn split(location: &str) -> Result<(Option<&str>, &str)> {
    match location.split_once(':') {
        _ if location.starts_with('/') => Ok((None, location)),
        Some(("file", path)) => Ok((None, path.trim_start_matches('/'))),
        Some(("s3" | "s3a", rest)) => {
            let rest = rest.trim_start_matches('/');
            let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
            Ok((Some(bucket), path))
        }
        _ => bail!(Stop::Usage(format!(
            "the catalog keeps the table at {location}; only S3 and local files are supported"
        ))),
    }
}

#[derive(Debug, Default)]
struct Vended {
    from_catalog: Mutex<Option<Arc<AwsCredential>>>,
    own: Aws,
}

#[async_trait]
impl CredentialProvider for Vended {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let vended = self.from_catalog.lock().expect("no panic").clone();
        if let Some(credential) = vended { Ok(credential) } else { self.own.get_credential().await }
    }
}

/// Names new files `m-MIRRORTABLE-EPOCH-SEQUENCE-…`: by whom they were written, and for which commit.
/// That tells our files from others', and one that is abandoned from one not yet committed.
#[derive(Clone)]
pub struct Names {
    pub table_location: String,
    pub mirror: String,
    /// Stands for the table, since one that was renamed away may have left its files in the same folder.
    pub table: String,
    pub epoch: Epoch,
    pub sequence: i64,
    pub issued: Arc<Mutex<Vec<String>>>,
}

impl Names {
    pub fn next(&self, folder: &str, ending: &str) -> String {
        let Self { mirror, table, epoch, sequence, .. } = self;
        let root = self.table_location.trim_end_matches('/');
        let unique = rand::random::<u64>() >> 16;
        let location =
            format!("{root}/{folder}/m-{mirror}{table}-{}-{sequence}-{unique:012x}{ending}", epoch.0);
        self.issued.lock().expect("no panic").push(location.clone());
        location
    }

    pub fn take_issued(&self) -> Vec<String> {
        std::mem::take(&mut self.issued.lock().expect("no panic"))
    }

    /// Whether a mirror wrote this file for an earlier commit to this table. That may have been a former owner.
    pub fn is_earlier(&self, location: &str) -> bool {
        let parts: Vec<_> = file_name(location).split('-').collect();
        let ["m", writer, _epoch, sequence, ..] = parts[..] else { return false };
        writer.ends_with(&self.table) && sequence.parse().is_ok_and(|sequence: i64| sequence < self.sequence)
    }
}

pub fn file_name(location: &str) -> &str {
    location.rsplit('/').next().unwrap_or(location)
}
