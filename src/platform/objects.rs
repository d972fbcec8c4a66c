//! Opens a local folder or an S3 prefix as an object store.

use std::{fmt, fs, io, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use object_store::{
    CredentialProvider, ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AwsCredential},
    local::LocalFileSystem,
    path::Path,
    prefix::PrefixStore,
};

use super::{aws::Aws, s3_client};

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    /// Absolute.
    Folder(PathBuf),
    S3 {
        bucket: String,
        prefix: String,
    },
}

impl Location {
    /// Requests to S3 are counted under `service`.
    pub async fn open(&self, aws: &Aws, service: &'static str) -> Result<Arc<dyn ObjectStore>> {
        Ok(match self {
            Self::Folder(path) => Arc::new(PrefixStore::new(local(), Path::from_absolute_path(path)?)),
            Self::S3 { bucket, prefix } => Arc::new(PrefixStore::new(
                bucket_from(aws, bucket, service).await?.build()?,
                Path::parse(prefix)?,
            )),
        })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}

/// Syncs each write, since a manifest or a snapshot will name the file next.
pub fn local() -> LocalFileSystem {
    LocalFileSystem::new().with_fsync(true)
}

/// A local file is written under its name and `#1`, and then renamed. A kill leaves that one, and no listing shows it.
pub fn remove_unfinished(folder: &std::path::Path, is_abandoned: impl Fn(&str) -> bool) -> io::Result<()> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries?,
    };
    for entry in entries {
        let entry = entry?;
        if entry.file_name().to_str().is_some_and(|name| name.contains('#') && is_abandoned(name)) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

pub fn bucket(name: &str, region: &str, endpoint: Option<&str>, service: &'static str) -> AmazonS3Builder {
    let retry = RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(30), ..Default::default() };
    let builder = AmazonS3Builder::new().with_bucket_name(name).with_region(region).with_retry(retry);
    let builder = builder.with_http_connector(s3_client::Connector(service));
    let from_environment =
        std::env::var("AWS_ENDPOINT_URL_S3").or_else(|_| std::env::var("AWS_ENDPOINT_URL"));
    match endpoint.or(from_environment.as_deref().ok()) {
        Some(url) => builder.with_endpoint(url).with_allow_http(url.starts_with("http:")),
        None => builder,
    }
}

async fn bucket_from(aws: &Aws, name: &str, service: &'static str) -> Result<AmazonS3Builder> {
    let config = aws.config().await?;
    let builder = bucket(name, &aws.region().await?, config.endpoint_url(), service);
    Ok(builder.with_credentials(Arc::new(aws.clone())))
}

#[async_trait]
impl CredentialProvider for Aws {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let failed =
            |error| object_store::Error::Generic { store: "S3", source: format!("{error:#}").into() };
        let found = self.credentials().await.map_err(failed)?;
        Ok(Arc::new(AwsCredential {
            key_id: found.access_key_id().into(),
            secret_key: found.secret_access_key().into(),
            token: found.session_token().map(Into::into),
        }))
    }
}
