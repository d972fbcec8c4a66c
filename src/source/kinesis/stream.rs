//! Calls about the stream as a whole.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use aws_sdk_kinesis::{
    Client,
    error::ProvideErrorMetadata,
    primitives::DateTime,
    types::{ConsumerDescription, ConsumerStatus, ShardIteratorType},
};
use backon::Retryable;

use crate::{
    model::{Outage, Stop, Time},
    platform::{
        aws::{Call, explain},
        backoff,
    },
};

const SECONDS_TO_REGISTER: u32 = 120;

pub struct Stream {
    pub(super) client: Client,
    name: Option<String>,
    arn: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Description {
    pub arn: String,
    pub created: Time,
    pub retention_hours: u32,
    pub max_record_kib: Option<i32>,
}

impl Stream {
    pub(super) fn new(client: Client, name_or_arn: String) -> Self {
        match name_or_arn.starts_with("arn:") {
            true => Self { client, name: None, arn: Some(name_or_arn) },
            false => Self { client, name: Some(name_or_arn), arn: None },
        }
    }

    pub async fn describe(&self) -> Result<Description> {
        let request = self
            .client
            .describe_stream_summary()
            .set_stream_name(self.name.clone())
            .set_stream_arn(self.arn.clone());
        let reply = request.send().await.map_err(|error| self.failure("DescribeStreamSummary", error))?;
        let summary =
            reply.stream_description_summary.context("Kinesis sent no description of the stream")?;
        Ok(Description {
            arn: summary.stream_arn,
            created: time(&summary.stream_creation_timestamp),
            retention_hours: summary.retention_period_hours.unsigned_abs(),
            max_record_kib: summary.max_record_size_in_kib,
        })
    }

    /// Each shard's id and parents.
    pub async fn shards(&self) -> Result<Vec<(String, Vec<String>)>> {
        let mut request =
            self.client.list_shards().set_stream_name(self.name.clone()).set_stream_arn(self.arn.clone());
        let mut shards = Vec::new();
        loop {
            let reply = request.send().await.map_err(|error| self.failure("ListShards", error))?;
            shards.extend(reply.shards.into_iter().flatten().map(|shard| {
                (
                    shard.shard_id,
                    shard.parent_shard_id.into_iter().chain(shard.adjacent_parent_shard_id).collect(),
                )
            }));
            // A request with a token must not name the stream.
            let Some(token) = reply.next_token else { return Ok(shards) };
            request = self.client.list_shards().next_token(token);
        }
    }

    /// Reads from one shard, to try the permissions that reading needs.
    pub async fn try_reading(&self, arn: &str, shard: &str) -> Result<()> {
        let request = self.client.get_shard_iterator().stream_arn(arn).shard_id(shard);
        let reply = request.shard_iterator_type(ShardIteratorType::TrimHorizon).send().await;
        let iterator = reply.map_err(|error| self.failure("GetShardIterator", error))?.shard_iterator;
        let reply =
            self.client.get_records().stream_arn(arn).set_shard_iterator(iterator).limit(1).send().await;
        reply.map(drop).map_err(|error| self.failure("GetRecords", error))
    }

    /// None if it is not registered.
    pub async fn consumer(&self, arn: &str, name: &str) -> Result<Option<ConsumerDescription>> {
        let describe = || self.client.describe_stream_consumer().stream_arn(arn).consumer_name(name).send();
        let retrying =
            describe.retry(backoff().take(10)).when(|error| error.code() == Some("LimitExceededException"));
        match retrying.await {
            Ok(reply) => Ok(reply.consumer_description),
            Err(error) if error.code() == Some("ResourceNotFoundException") => Ok(None),
            Err(error) => Err(failure_on(&format!("{arn}/consumer/{name}"), "DescribeStreamConsumer", error)),
        }
    }

    /// Returns the fan-out consumer's ARN once it is active.
    pub async fn register(&self, arn: &str, name: &str) -> Result<String> {
        for _ in 0..SECONDS_TO_REGISTER {
            match self.consumer(arn, name).await? {
                Some(found) if found.consumer_status == ConsumerStatus::Active => {
                    return Ok(found.consumer_arn);
                }
                Some(_) => {}
                None => {
                    let request = self.client.register_stream_consumer().stream_arn(arn).consumer_name(name);
                    // Another worker may have been quicker.
                    if let Err(error) = request.send().await
                        && error.code() != Some("ResourceInUseException")
                    {
                        return Err(self.failure("RegisterStreamConsumer", error));
                    }
                }
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        bail!("consumer {name} of {arn} is still not active after {SECONDS_TO_REGISTER} s")
    }

    pub async fn deregister(&self, consumer_arn: &str) -> Result<()> {
        let reply = self.client.deregister_stream_consumer().consumer_arn(consumer_arn).send().await;
        reply.map(drop).map_err(|error| failure_on(consumer_arn, "DeregisterStreamConsumer", error))
    }

    fn failure(
        &self,
        call: &str,
        error: impl ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
    ) -> anyhow::Error {
        let stream = self.name.as_ref().or(self.arn.as_ref()).map_or("", String::as_str);
        match error.code() {
            Some("ResourceNotFoundException") => Stop::Failed(format!(
                "source.stream: Kinesis has no stream {stream} in this account and region"
            ))
            .into(),
            _ => failure_on(&format!("stream {stream}"), call, error),
        }
    }
}

fn failure_on(
    resource: &str,
    call: &str,
    error: impl ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
) -> anyhow::Error {
    let call_made = match error.code() {
        Some("KMSAccessDeniedException") => Call::new("kms:Decrypt", "the stream's key (source.kms_key)"),
        _ => Call::new(&format!("kinesis:{call}"), resource),
    };
    let is_outage = error.code().is_none_or(|code| {
        ["InternalFailure", "ServiceUnavailable", "LimitExceeded", "Throttling"]
            .iter()
            .any(|kind| code.starts_with(kind))
    });
    let error = explain(call, error);
    if is_outage { Outage(error).into() } else { error }.context(call_made)
}

fn time(time: &DateTime) -> Time {
    Time::from_timestamp_millis((time.as_secs_f64() * 1000.0).round() as i64).unwrap_or_default()
}
