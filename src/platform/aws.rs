//! AWS settings and credentials from the SDK's usual chain.

#![allow(clippy::disallowed_methods, reason = "an adapter: credentials expire by the real clock")]

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, ensure};
use aws_config::{
    BehaviorVersion, Region, SdkConfig, identity::IdentityCache, sts::AssumeRoleProvider,
    timeout::TimeoutConfig,
};
use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, SharedCredentialsProvider, error::CredentialsError, future},
};
use aws_sdk_kinesis::error::ProvideErrorMetadata;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};

use super::renewing::{Issued, Renewing};
use crate::model::Stop;

/// One identity in AWS. Its clones share their credentials.
#[derive(Clone)]
pub struct Aws {
    /// Loaded on first use, so that a mirror of local files never looks for AWS. Whoever waits for
    /// it drives it, so unlike a lock it cannot be held by a future that is no longer polled.
    config: Shared<BoxFuture<'static, Arc<SdkConfig>>>,
}

impl Default for Aws {
    fn default() -> Self {
        // The SDK would wait for ever on a connection that has gone quiet.
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(Duration::from_secs(5))
            .operation_attempt_timeout(Duration::from_secs(30))
            .build();
        Self::loading(async {
            let config =
                aws_config::defaults(BehaviorVersion::latest()).timeout_config(timeouts).load().await;
            let Some(chain) = config.credentials_provider() else { return config };
            renewed_from(&config, chain, "cannot get AWS credentials".into())
        })
    }
}

impl Aws {
    fn loading(config: impl Future<Output = SdkConfig> + Send + 'static) -> Self {
        Self { config: config.map(Arc::new).boxed().shared() }
    }

    /// This identity itself if no role is given.
    pub fn assuming(&self, role_arn: Option<&str>) -> Self {
        let Some(role) = role_arn.map(str::to_owned) else { return self.clone() };
        Self::loading(self.config.clone().then(|base| async move {
            if base.region().is_none() {
                return SdkConfig::clone(&base);
            }
            let assumed = AssumeRoleProvider::builder(&role).session_name("dsql-mirror").configure(&base);
            let failure = format!("sts:AssumeRole on {role} failed");
            renewed_from(&base, SharedCredentialsProvider::new(assumed.build().await), failure)
        }))
    }

    /// The same identity in another Region, if one is given.
    pub fn in_region(&self, region: Option<&str>) -> Self {
        let Some(region) = region.map(|name| Region::new(name.to_owned())) else { return self.clone() };
        Self::loading(self.config.clone().map(|base| base.to_builder().region(region).build()))
    }

    pub async fn config(&self) -> Result<Arc<SdkConfig>> {
        let config = self.config.clone().await;
        ensure!(config.region().is_some(), Stop::Usage("no AWS region is set; set AWS_REGION".into()));
        Ok(config)
    }

    pub async fn region(&self) -> Result<String> {
        Ok(self.config().await?.region().map(ToString::to_string).unwrap_or_default())
    }

    /// For requests that the SDK does not send.
    pub async fn credentials(&self) -> Result<Credentials> {
        let provider = self.config().await?.credentials_provider().context("no AWS credentials")?;
        Ok(provider.provide_credentials().await?)
    }
}

impl fmt::Debug for Aws {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Aws")
    }
}

/// Every client of the result shares one renewal, in place of a cache of its own.
fn renewed_from(config: &SdkConfig, source: SharedCredentialsProvider, failure: String) -> SdkConfig {
    let provider = RenewingProvider { source, failure, renewing: OnceLock::new() };
    let builder = config.to_builder().credentials_provider(SharedCredentialsProvider::new(provider));
    builder.identity_cache(IdentityCache::no_cache()).build()
}

struct RenewingProvider {
    source: SharedCredentialsProvider,
    /// Begins the message of an error.
    failure: String,
    /// Started by the first call, since a catalog may vend all the credentials that are needed.
    renewing: OnceLock<Renewing<Credentials>>,
}

impl RenewingProvider {
    async fn credentials(&self) -> Result<Credentials> {
        let start = || {
            let source = self.source.clone();
            Renewing::start(move || fetch(source.clone()))
        };
        self.renewing.get_or_init(start).get().await.with_context(|| self.failure.clone())
    }
}

async fn fetch(source: SharedCredentialsProvider) -> Result<Issued<Credentials>> {
    let value = source.provide_credentials().await?;
    let lifetime = value.expiry().map(|expiry| expiry.duration_since(SystemTime::now()).unwrap_or_default());
    Ok(Issued { value, lifetime })
}

impl ProvideCredentials for RenewingProvider {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            self.credentials().await.map_err(CredentialsError::provider_error)
        })
    }
}

impl fmt::Debug for RenewingProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RenewingProvider")
    }
}

/// The SDK's own message says only "service error".
pub fn explain(
    call: &str,
    error: impl ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
) -> anyhow::Error {
    match error.code() {
        Some(code) => anyhow!("{call}: {code}: {}", error.message().unwrap_or_default()),
        None => anyhow::Error::new(error).context(call.to_owned()),
    }
}

/// The context of an error: which call failed, as a policy would name it.
#[derive(Debug, thiserror::Error)]
#[error("{action} on {resource}")]
pub struct Call {
    pub action: String,
    pub resource: String,
}

impl Call {
    pub fn new(action: &str, resource: &str) -> Self {
        Self { action: action.into(), resource: resource.into() }
    }

    /// A local file has no IAM action.
    pub fn to_storage(action: &str, location: &str) -> Self {
        Self::new(if location.starts_with("s3") { action } else { "file access" }, location)
    }

    pub fn is_to_aws(&self) -> bool {
        self.action.contains(':')
    }
}
