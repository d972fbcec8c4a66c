//! Reading a shard by enhanced fan-out, one five-minute subscription at a time.

use std::time::Duration;

use aws_sdk_kinesis::types::SubscribeToShardEventStream;
use tokio::time::{Instant, timeout};

use super::shard::{Break, Reader};

/// Even an idle shard sends an event every few seconds.
const SILENCE: Duration = Duration::from_secs(30);
/// After a longer wait, events that were buffered meanwhile would pass for fresh ones.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

impl Reader {
    /// Reads to the shard's end, and returns its children.
    pub async fn subscribe(&mut self, consumer: &str) -> Result<Vec<String>, Break> {
        let opening = self.opening().await?;
        let request = self.shared.client.subscribe_to_shard().consumer_arn(consumer).shard_id(&self.id);
        let reply = request.starting_position(opening).send().await;
        let mut events = reply.map_err(|error| Break::of("SubscribeToShard", error))?.event_stream;
        loop {
            let asked_at = self.shared.clock.now();
            let event = match timeout(SILENCE, events.recv()).await {
                Ok(Ok(Some(SubscribeToShardEventStream::SubscribeToShardEvent(event)))) => event,
                Ok(Ok(Some(_))) => continue,
                Ok(Err(error)) => return Err(Break::of("SubscribeToShard", error)),
                Ok(Ok(None)) | Err(_) => return Err(Break::Reopen),
            };
            let children: Vec<_> =
                event.child_shards.into_iter().flatten().map(|child| child.shard_id).collect();
            let has_ended = !children.is_empty() || event.continuation_sequence_number.is_empty();
            let began = Instant::now();
            self.deliver(event.records, (!has_ended).then_some(event.millis_behind_latest), asked_at).await?;
            if has_ended {
                return Ok(children);
            }
            self.continuation = Some(event.continuation_sequence_number);
            if began.elapsed() > LONGEST_WAIT {
                return Err(Break::Reopen);
            }
        }
    }
}
