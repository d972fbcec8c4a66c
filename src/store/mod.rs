//! The state store: immutable files in a folder or under an S3 prefix, rooted in the
//! highest-numbered manifest. `docs/architecture.md` has the formats.

pub mod damage;
mod lease;
pub mod ledger;
pub mod letters;
mod manifest;
pub mod positions;
mod rehearsal;
mod requests;
mod shelf;
mod standby;
mod table_state;
mod transitions;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use backon::Retryable;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
pub use lease::Lease;
pub use manifest::{Ahead, Checkpoint, LaneId, Manifest, Parked, Place, PlaceId, Reading, StoredPiece};
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode, path::Path};
pub use requests::{Erasure, Request, Requests};
pub use shelf::Shelf;
pub use standby::{Candidate, Standby};
pub use table_state::{Agreement, Doubt, Erasing, HistoryState, Load, Purge, Scan, TableState, Wanted};
pub use transitions::{
    Change, Committed, ErasureStart, LoadPlan, NewPiece, Receipts, Remembered, ScanStart, TableRecord,
};

use crate::{
    model::{Outage, Stop},
    platform::{aws::Aws, backoff, objects::Location},
};

#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    /// Set for a local store, where file locks show who is alive.
    folder: Option<PathBuf>,
}

impl Store {
    pub async fn open(location: &Location, aws: &Aws) -> Result<Self> {
        let folder = if let Location::Folder(path) = location { Some(path.clone()) } else { None };
        Ok(Self { objects: location.open(aws, "state").await.context("cannot open state.url")?, folder })
    }

    pub fn over(objects: Arc<dyn ObjectStore>) -> Self {
        Self { objects, folder: None }
    }

    /// Whether requests to it are paid for.
    pub fn is_remote(&self) -> bool {
        self.folder.is_none()
    }

    /// None before the first run.
    pub async fn manifest(&self) -> Result<Option<Manifest>> {
        loop {
            let Some(number) = self.highest_manifest().await? else { return Ok(None) };
            // It may have been collected since it was listed.
            if let Some(manifest) = self.manifest_numbered(number).await? {
                return Ok(Some(manifest));
            }
        }
    }

    async fn manifest_numbered(&self, number: u64) -> Result<Option<Manifest>> {
        self.get(&manifest_path(number)).await?.map(|bytes| decode(number, &bytes)).transpose()
    }

    async fn has_manifest(&self, number: u64) -> Result<bool> {
        let path = Path::from(manifest_path(number));
        patiently(|| async {
            match self.objects.head(&path).await {
                Err(Error::NotFound { .. }) => Ok(false),
                other => other.map(|_| true),
            }
        })
        .await
    }

    pub async fn file(&self, name: &str) -> Result<Bytes> {
        let missing = || damage::error(format!("files/{name}"), "missing");
        self.get(&format!("files/{name}")).await?.ok_or_else(missing)
    }

    pub async fn highest_manifest(&self) -> Result<Option<u64>> {
        Ok(self.manifest_numbers().await?.last().copied())
    }

    async fn manifest_numbers(&self) -> Result<Vec<u64>> {
        let names = self.list("manifests").await?;
        Ok(names.iter().filter_map(|name| name.strip_suffix(".json")?.parse().ok()).collect())
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let prefix = Path::from(folder);
        let found: Vec<_> = patiently(|| self.objects.list(Some(&prefix)).try_collect()).await?;
        let mut names: Vec<_> =
            found.iter().filter_map(|file| Some(file.location.filename()?.to_owned())).collect();
        names.sort();
        Ok(names)
    }

    async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let path = Path::from(path);
        patiently(|| async {
            match self.objects.get(&path).await {
                Err(Error::NotFound { .. }) => Ok(None),
                other => other?.bytes().await.map(Some),
            }
        })
        .await
    }

    async fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        let path = Path::from(path);
        patiently(|| self.objects.put(&path, bytes.clone().into())).await.map(drop)
    }

    /// False if the path is taken, perhaps by an attempt of ours whose reply was lost.
    async fn create(&self, path: &str, bytes: Bytes) -> Result<bool> {
        let path = Path::from(path);
        patiently(|| async {
            match self.objects.put_opts(&path, bytes.clone().into(), PutMode::Create.into()).await {
                Err(Error::AlreadyExists { .. }) => Ok(false),
                other => other.map(|_| true),
            }
        })
        .await
    }

    /// What cannot be deleted now is found again by a later collection.
    async fn delete(&self, paths: Vec<String>) {
        let paths = stream::iter(paths).map(|path| Ok(Path::from(path))).boxed();
        let outcomes: Vec<_> = self.objects.delete_stream(paths).collect().await;
        if let Some(error) =
            outcomes.into_iter().filter_map(Result::err).find(|e| !matches!(e, Error::NotFound { .. }))
        {
            tracing::warn!(%error, "cannot delete old state files");
        }
    }
}

fn decode(number: u64, bytes: &[u8]) -> Result<Manifest> {
    Manifest::decode(bytes).map_err(|error| match Stop::of(&error) {
        Some(_) => error.context(format!("state file {}", manifest_path(number))),
        None => damage::error(manifest_path(number), "damaged"),
    })
}

fn manifest_path(number: u64) -> String {
    format!("manifests/{number:020}.json")
}

/// Rides out a short outage. After a longer one the worker exits, which is always safe.
async fn patiently<T, F: Future<Output = object_store::Result<T>>>(attempt: impl FnMut() -> F) -> Result<T> {
    let is_passing = |error: &Error| matches!(error, Error::Generic { .. } | Error::JoinError { .. });
    attempt.retry(backoff().take(6)).when(is_passing).await.map_err(|error| {
        let failure = anyhow::anyhow!("the state store (state.url) failed: {error}");
        if matches!(error, Error::Generic { store: "S3", .. }) { Outage(failure).into() } else { failure }
    })
}
