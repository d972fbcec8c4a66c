//! AWS settings and credentials from the SDK's usual chain.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow};
use aws_config::{BehaviorVersion, SdkConfig, sts::AssumeRoleProvider, timeout::TimeoutConfig};
use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, SharedCredentialsProvider},
};
use aws_sdk_kinesis::error::ProvideErrorMetadata;
use tokio::sync::{Mutex, OnceCell};

use crate::model::Stop;

/// Loads on first use, so that a mirror of local files never looks for AWS.
#[derive(Clone, Debug, Default)]
pub struct Aws {
    role_arn: Option<String>,
    config: Arc<OnceCell<SdkConfig>>,
    credentials: Arc<Mutex<Option<Credentials>>>,
}

impl Aws {
    pub fn assuming(role_arn: Option<String>) -> Self {
        Self { role_arn, ..Self::default() }
    }

    pub async fn config(&self) -> Result<&SdkConfig> {
        let config = self.config.get_or_init(|| self.load()).await;
        anyhow::ensure!(
            config.region().is_some(),
            Stop::Usage("no AWS region is set; set AWS_REGION".into())
        );
        Ok(config)
    }

    async fn load(&self) -> SdkConfig {
        // The SDK would wait for ever on a connection that has gone quiet.
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(Duration::from_secs(5))
            .operation_attempt_timeout(Duration::from_secs(30))
            .build();
        let base = aws_config::defaults(BehaviorVersion::latest()).timeout_config(timeouts).load().await;
        let (Some(role), Some(_)) = (&self.role_arn, base.region()) else { return base };
        let assumed =
            AssumeRoleProvider::builder(role).session_name("dsql-mirror").configure(&base).build().await;
        base.into_builder().credentials_provider(SharedCredentialsProvider::new(assumed)).build()
    }

    pub async fn region(&self) -> Result<String> {
        Ok(self.config().await?.region().map(ToString::to_string).unwrap_or_default())
    }

    /// For requests that the SDK does not send. Renewed five minutes before they expire.
    pub async fn credentials(&self) -> Result<Credentials> {
        let mut cached = self.credentials.lock().await;
        let soon = SystemTime::now() + Duration::from_secs(300);
        if let Some(fresh) = cached.as_ref().filter(|c| c.expiry().is_none_or(|expiry| expiry > soon)) {
            return Ok(fresh.clone());
        }
        let provider = self.config().await?.credentials_provider().context("no AWS credentials")?;
        let renewed = provider.provide_credentials().await.context("cannot get AWS credentials")?;
        Ok(cached.insert(renewed).clone())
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
