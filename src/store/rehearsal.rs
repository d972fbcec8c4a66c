//! The state store's part of `check --deep`. No worker looks in the folder that it uses.

use anyhow::{Context, Result, bail, ensure};
use object_store::{ObjectStoreExt, path::Path};

use super::{Store, patiently};
use crate::{
    model::Stop,
    platform::{aws::Call, objects::Location},
};

const FOLDER: &str = "checks";

impl Store {
    /// Does to a scratch file all that a worker does to a manifest.
    pub async fn rehearse(&self, location: &Location, name: &str) -> Result<()> {
        let path = format!("{FOLDER}/{name}");
        let root = location.to_string();
        let call = |action: &str| Call::to_storage(action, &format!("{}/{path}", root.trim_end_matches('/')));
        self.create(&path, "first".into()).await.with_context(|| call("s3:PutObject"))?;
        let tried = async {
            let is_overwritten =
                self.create(&path, "second".into()).await.with_context(|| call("s3:PutObject"))?;
            let stored = self.get(&path).await.with_context(|| call("s3:GetObject"))?;
            if is_overwritten || stored.is_none_or(|bytes| bytes != "first") {
                bail!(Stop::Failed(format!(
                    "{location} ignores If-None-Match on PutObject, so two workers could both hold the lease. \
                     Keep the state in Amazon S3, or in a store that has conditional writes"
                )));
            }
            let listed = self.list(FOLDER).await.with_context(|| call("s3:ListBucket"))?;
            ensure!(
                listed.iter().any(|file| file == name),
                "{location} does not list a file that it has just taken"
            );
            Ok(())
        };
        let tried = tried.await;
        let file = Path::from(path.as_str());
        let removed = patiently(|| self.objects.delete(&file)).await;
        tried.and(removed.with_context(|| call("s3:DeleteObject")))
    }
}
