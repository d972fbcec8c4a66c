//! Reads the source and parses its pages on every core, in order, while a batch is committed.
//! It stops reading when a batch's worth is waiting.

use std::sync::Arc;

use anyhow::Result;
use futures::{StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::batch::bytes_of;
use crate::{
    model::{Origin, Position},
    normalize::{Normalizer, Parsed},
    platform::cpu,
    source::{Event, Gap, Reach, Resume, Source},
};

/// Each takes memory, and this many are parsed faster than any sink commits.
const MAX_PAGES_AT_ONCE: usize = 16;
/// A whole batch, in permits.
const SHARES: usize = 1 << 20;
/// Keeps idle shards' empty pages from piling up.
const LEAST_SHARE: usize = SHARES / 4096;

pub enum Arrival {
    Page(Box<ParsedPage>),
    Gap(Gap),
    /// The source has failed, or was told to stop.
    End(Result<()>),
}

pub struct ParsedPage {
    pub parsed: Parsed,
    pub records: usize,
    pub positions: Vec<(String, Position)>,
    pub shards: Vec<(String, Reach)>,
}

pub struct Intake {
    arrivals: mpsc::UnboundedReceiver<(Arrival, Option<OwnedSemaphorePermit>)>,
    _task: AbortOnDropHandle<()>,
}

impl Intake {
    pub fn start(
        source: Arc<dyn Source>,
        from: Resume,
        normalizer: Arc<Normalizer>,
        batch_bytes: usize,
        stop: CancellationToken,
    ) -> Self {
        let (queue, arrivals) = mpsc::unbounded_channel();
        let task = tokio::spawn(async move {
            let (out, mut events) = mpsc::channel(2);
            let (room, batch_records) = (Arc::new(Semaphore::new(SHARES)), from.max_page_records);
            let reading = AbortOnDropHandle::new(tokio::spawn(async move {
                tokio::select! {
                    biased;
                    () = stop.cancelled() => Ok(()),
                    outcome = source.read(from, out) => outcome,
                }
            }));
            let parsing =
                stream::poll_fn(|context| events.poll_recv(context)).map(|event| parse(event, &normalizer));
            let mut parsed = parsing.buffered((2 * cpu::cores()).min(MAX_PAGES_AT_ONCE));
            while let Some(arrival) = parsed.next().await {
                let share = match &arrival {
                    Arrival::Page(page) => (bytes_of(&page.parsed) * SHARES / batch_bytes)
                        .max(page.records * SHARES / batch_records),
                    _ => 0,
                };
                let permit =
                    room.clone().acquire_many_owned(share.clamp(LEAST_SHARE, SHARES) as u32).await.ok();
                queue.send((arrival, permit)).ok();
            }
            queue.send((Arrival::End(reading.await.unwrap_or_else(|error| Err(error.into()))), None)).ok();
        });
        Self { arrivals, _task: AbortOnDropHandle::new(task) }
    }

    pub async fn next(&mut self) -> Arrival {
        let failed = || Arrival::End(Err(anyhow::anyhow!("reading the source stopped unexpectedly")));
        self.arrivals.recv().await.map_or_else(failed, |(arrival, _room)| arrival)
    }
}

fn parse(event: Event, normalizer: &Arc<Normalizer>) -> impl Future<Output = Arrival> + use<> {
    let normalizer = normalizer.clone();
    cpu::spawn_ahead(move || match event {
        Event::Gap(gap) => Arrival::Gap(gap),
        Event::Page(page) => Arrival::Page(Box::new(ParsedPage {
            parsed: normalizer.parse(&page.name, &page.records, Origin::Stream),
            records: page.records.len(),
            positions: page.positions,
            shards: page.shards,
        })),
    })
}
