//! Sends one call to a REST catalog: signed, repeated while its trouble may pass, and no faster than it takes them.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use reqwest::{Client, Request, Response, StatusCode, Url};
use serde_json::Value;

use super::{NotApplied, auth::Auth, calls::Operation, throttle::Throttle};
use crate::{
    config::RestConfig,
    platform::{
        Gate, Turn,
        aws::{Aws, Call},
        backoff, bill, cpu,
    },
};

const RETRIES: usize = 3;
const WHILE_THROTTLED: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(2))
    .with_max_times(12)
    .with_jitter();
/// Replies that are in memory at once. One with all of a table's snapshots can be 5 MB.
const REPLY_BYTES: usize = 16 << 20;
const UNSTATED_REPLY_BYTES: usize = REPLY_BYTES / 8;

pub struct Transport {
    config: RestConfig,
    client: Client,
    auth: Auth,
    throttle: Throttle,
    replies: Gate,
}

#[derive(Debug, thiserror::Error)]
#[error("{status}")]
struct Refused {
    status: StatusCode,
    is_throttling: bool,
}

impl Transport {
    pub fn new(config: &RestConfig, aws: &Aws, token_url: Url) -> Result<Self> {
        let client = Client::builder()
            .connect_timeout(Duration::from_secs(5))
            .timeout(Duration::from_secs(60))
            .build()?;
        let auth = Auth::new(config, aws, &client, token_url);
        Ok(Self {
            config: config.clone(),
            client,
            auth,
            throttle: Throttle::new(),
            replies: Gate::new(REPLY_BYTES),
        })
    }

    /// None for 404. Every call may be repeated: a commit asserts the snapshot that it was planned on.
    pub async fn call<T: Send + 'static>(
        &self,
        operation: Operation,
        url: Url,
        body: Option<Value>,
        read: fn(&[u8]) -> Result<T>,
    ) -> Result<Option<T>> {
        let what = format!("{} {}", operation.method(), url.path());
        let mut request = self.client.request(operation.method(), url);
        if self.config.vended_credentials {
            request = request.header("X-Iceberg-Access-Delegation", "vended-credentials");
        }
        let request = body.iter().fold(request, |request, body| request.json(body)).build()?;
        let mut is_repeat = false;
        let patiently =
            || (|| self.send(operation, &request, &what)).retry(WHILE_THROTTLED).when(is_throttling);
        let outcome = patiently
            .retry(backoff().take(RETRIES))
            .when(is_passing)
            .notify(|error, _| {
                is_repeat = true;
                tracing::warn!("{error:#}; trying again");
            })
            .await;
        match outcome {
            Ok((bytes, _turn)) => {
                let value = cpu::spawn(move || read(&bytes)).await;
                value.map(Some).with_context(|| format!("cannot read the reply to {what}"))
            }
            Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => Ok(None),
            Err(mut error)
                if matches!(status_of(&error), Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) =>
            {
                // An earlier attempt may have got through. So may one that is answered 409, by a proxy's retry.
                if matches!(operation, Operation::UpdateTable) && !is_repeat {
                    error = error.context(NotApplied);
                }
                let warehouse = self.config.warehouse.as_deref().unwrap_or_default();
                Err(match operation.iam_actions(&self.config) {
                    Some(actions) => error.context(Call::new(actions, &format!("catalog {warehouse}"))),
                    None => error,
                })
            }
            Err(error) => Err(error),
        }
    }

    /// The reply, and its room in memory.
    async fn send(&self, operation: Operation, request: &Request, what: &str) -> Result<(Bytes, Turn<'_>)> {
        let slot = self.throttle.enter().await;
        let reply = self.execute(operation, request, what).await?;
        let status = reply.status();
        let turn =
            self.replies.enter(reply.content_length().map_or(UNSTATED_REPLY_BYTES, |it| it as usize)).await;
        let bytes = reply.bytes().await.map_err(reqwest::Error::without_url);
        let bytes = bytes.context("the catalog's reply was cut off")?;
        if status.is_success() {
            slot.note_answered();
            return Ok((bytes, turn));
        }
        let error = self.refusal(status, &bytes, what);
        if is_throttling(&error) {
            slot.note_throttled();
        } else if status == StatusCode::SERVICE_UNAVAILABLE {
            slot.note_unavailable();
        }
        Err(error)
    }

    async fn execute(&self, operation: Operation, request: &Request, what: &str) -> Result<Response> {
        let mut has_new_token = false;
        loop {
            let mut attempt = request.try_clone().context("the request is in memory")?;
            self.auth.sign(&mut attempt).await?;
            let sent = attempt.headers().clone();
            bill::count("catalog", operation.kind());
            let reply = self.client.execute(attempt).await.map_err(reqwest::Error::without_url);
            let reply = reply.with_context(|| format!("cannot reach the catalog for {what}"))?;
            // 419 is the protocol's own "token expired".
            if !matches!(reply.status().as_u16(), 401 | 419) || has_new_token {
                return Ok(reply);
            }
            self.auth.replace_token(&sent);
            has_new_token = true;
        }
    }

    fn refusal(&self, status: StatusCode, body: &[u8], what: &str) -> anyhow::Error {
        let reply: Value = serde_json::from_slice(body).unwrap_or_default();
        let message = reply["error"]["message"].as_str().or(reply["message"].as_str()).unwrap_or_default();
        // After its first line, AWS's answer to a bad signature quotes the request's session token.
        let message = message.lines().next().unwrap_or_default();
        let is_bad =
            |words: &str| status == StatusCode::BAD_REQUEST && message.to_lowercase().contains(words);
        let advice = match is_bad("credential") && self.config.vended_credentials {
            true => " (if it cannot vend credentials, set sink.vended_credentials = false)",
            false => "",
        };
        // Glue throttles with a 400.
        let is_throttling = status == StatusCode::TOO_MANY_REQUESTS || is_bad("rate exceeded");
        anyhow!(Refused { status, is_throttling })
            .context(format!("the catalog refused {what}: {message}{advice}"))
    }
}

pub fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refused>().map(|refused| refused.status)
}

fn is_throttling(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Refused>().is_some_and(|refused| refused.is_throttling)
}

fn is_passing(error: &anyhow::Error) -> bool {
    match status_of(error) {
        Some(status) => matches!(status.as_u16(), 408 | 500 | 502..=504),
        None => error.is::<reqwest::Error>(),
    }
}
