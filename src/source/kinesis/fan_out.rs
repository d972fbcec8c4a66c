//! Reading a shard by enhanced fan-out, one five-minute subscription at a time.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{
    diversion::Diversion,
    events::Events,
    shard::{Break, Reader},
};

/// Even an idle shard sends an event every few seconds.
const SILENCE: Duration = Duration::from_secs(30);
/// After a longer wait, events that were buffered meanwhile would pass for fresh ones.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

impl Reader {
    /// Reads to the shard's end, and returns its children.
    pub async fn subscribe(&mut self, consumer: &str) -> Result<Vec<String>, Break> {
        let opening = self.opening().await?;
        let request = self.shared.client.subscribe_to_shard().consumer_arn(consumer).shard_id(&self.id);
        let body = Diversion::<Events>::new();
        let sent = request.starting_position(opening).customize().interceptor(body.clone()).send().await;
        sent.map_err(|error| Break::of("SubscribeToShard", error))?;
        let mut events = body.take().ok_or(Break::Reopen)?;
        loop {
            let asked_at = self.shared.clock.now();
            let event = timeout(SILENCE, events.next()).await.unwrap_or(Ok(None))?.ok_or(Break::Reopen)?;
            let has_ended = !event.children.is_empty() || event.next.is_none();
            let began = Instant::now();
            self.deliver(event.records, event.data, event.behind_ms.filter(|_| !has_ended), asked_at).await?;
            if has_ended {
                return Ok(event.children);
            }
            self.continuation = event.next;
            if began.elapsed() > LONGEST_WAIT {
                return Err(Break::Reopen);
            }
        }
    }
}
