//! Reading a shard with GetRecords.

use std::time::Duration;

use aws_sdk_kinesis::types::StartingPosition;
use backon::Retryable;
use bytes::Bytes;
use tokio::time::Instant;

use super::{
    diversion::Diversion,
    reply::Reply,
    shard::{Break, Reader, Shared},
};
use crate::platform::backoff;

/// A shard allows five calls a second, shared by all its pollers.
const BUSY_PACE: Duration = Duration::from_millis(220);
const IDLE_PACE: Duration = Duration::from_millis(500);
/// A shard serves 2 MiB a second, so larger replies would only cost memory.
const REPLY_BYTES: usize = 1 << 20;
const LARGEST_REPLY_BYTES: usize = 10 << 20;
/// A reply is in memory as base64 and decoded at once.
const MEMORY_PER_BYTE: usize = 3;

impl Reader {
    /// Reads to the shard's end, and returns its children.
    pub async fn poll(&mut self) -> Result<Vec<String>, Break> {
        let opening = self.opening().await?;
        let Some(mut iterator) = self.iterator(opening).await? else { return Ok(Vec::new()) };
        let (shared, mut limit, mut expected_bytes) = (self.shared.clone(), 1000, LARGEST_REPLY_BYTES);
        loop {
            let reserve = (expected_bytes * MEMORY_PER_BYTE).min(shared.fetch_bytes);
            let memory = shared.fetching.acquire_many(reserve as u32).await;
            let (asked_at, began) = (shared.clock.now(), Instant::now());
            let reply = self.get_records(&iterator, limit).await?;
            let (count, bytes) = (reply.records.len(), reply.data.len());
            if let Some(fitting) = (REPLY_BYTES * count).checked_div(bytes) {
                limit = fitting.clamp(10, 10_000) as i32;
            }
            expected_bytes = bytes.max(REPLY_BYTES);
            // A closed shard is not caught up: its children hold what follows.
            let behind = reply.behind_ms.filter(|_| reply.next.is_some());
            self.deliver(reply.records, reply.data, behind, asked_at).await?;
            drop(memory);
            let Some(next) = reply.next else { return Ok(reply.children) };
            iterator = next;
            // Past retention each reply costs a second call, which looks for a gap.
            let is_slow = (count == 0 && behind == Some(0)) || self.may_be_trimmed() || shared.is_second;
            tokio::time::sleep_until(began + if is_slow { IDLE_PACE } else { BUSY_PACE }).await;
        }
    }

    pub async fn iterator(&self, at: StartingPosition) -> Result<Option<String>, Break> {
        let request =
            self.shared.client.get_shard_iterator().stream_arn(&self.shared.stream_arn).shard_id(&self.id);
        let request = request.shard_iterator_type(at.r#type).set_starting_sequence_number(at.sequence_number);
        let reply = request.set_timestamp(at.timestamp).send().await;
        Ok(reply.map_err(|error| Break::of("GetShardIterator", error))?.shard_iterator)
    }

    pub async fn get_records(&self, iterator: &str, limit: i32) -> Result<Reply, Break> {
        let Shared { client, stream_arn, board, .. } = &*self.shared;
        let attempt = || async {
            let request = client.get_records().stream_arn(stream_arn).shard_iterator(iterator).limit(limit);
            let body = Diversion::<Bytes>::new();
            let sent = request.customize().interceptor(body.clone()).send().await;
            sent.map_err(|error| Break::of("GetRecords", error))?;
            Reply::read(&body.take().unwrap_or_default()).map_err(Break::Failed)
        };
        let retrying = attempt.retry(backoff()).when(|error| matches!(error, Break::Throttled));
        retrying.notify(|_, _| board.metrics.source_throttles.inc()).await
    }
}
