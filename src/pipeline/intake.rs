//! Reads the source and parses its pages on every core, in order, while a batch is committed.
//! It stops reading when a batch's worth is waiting.

use std::sync::Arc;

use anyhow::Result;
use backon::Retryable;
use futures::{StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::{batch::bytes_of, context::Context, patience::through_outage};
use crate::{
    model::{Origin, Position, Time},
    normalize::{Normalizer, Parsed},
    platform::{backoff, cpu},
    source::{Event, Gap, Reach, Resume, Source},
};

/// Of pages that are being parsed. This many are parsed faster than any sink commits.
const PARSING_BYTES: usize = 16 << 20;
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
    /// When its first record reached the stream.
    pub first_arrival: Option<Time>,
    pub positions: Vec<(String, Position)>,
    pub shards: Vec<(String, Reach)>,
}

pub struct Intake {
    arrivals: mpsc::UnboundedReceiver<(Arrival, Option<OwnedSemaphorePermit>)>,
    _task: AbortOnDropHandle<()>,
}

impl Intake {
    /// At most `batch_bytes` wait to be taken.
    pub fn start(
        context: &Context,
        source: Arc<dyn Source>,
        from: Resume,
        normalizer: Arc<Normalizer>,
        batch_bytes: usize,
    ) -> Self {
        let clock = context.clock.clone();
        let stop = context.stop.clone();
        let is_service = context.until.is_service();
        let (queue, arrivals) = mpsc::unbounded_channel();
        let task = tokio::spawn(async move {
            let (out, mut events) = mpsc::channel(2);
            // Only this task waits for it.
            #[expect(clippy::disallowed_types)]
            let room = Arc::new(tokio::sync::Semaphore::new(SHARES));
            let batch_records = from.max_page_records;
            let pages_at_once = (2 * cpu::cores()).min(PARSING_BYTES / from.page_bytes).max(2);
            let reading = AbortOnDropHandle::new(tokio::spawn(async move {
                let attempt = || source.read(from.clone(), out.clone());
                tokio::select! {
                    biased;
                    () = stop.cancelled() => Ok(()),
                    outcome = attempt.retry(backoff()).when(through_outage(is_service)) => outcome,
                }
            }));
            let parsing = stream::poll_fn(|context| events.poll_recv(context))
                .map(|event| parse(event, &normalizer, clock.now()));
            let mut parsed = parsing.buffered(pages_at_once);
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

    pub fn queued(&self) -> usize {
        self.arrivals.len()
    }

    pub async fn next(&mut self) -> Arrival {
        let failed = || Arrival::End(Err(anyhow::anyhow!("reading the source stopped unexpectedly")));
        self.arrivals.recv().await.map_or_else(failed, |(arrival, _room)| arrival)
    }
}

fn parse(event: Event, normalizer: &Arc<Normalizer>, now: Time) -> impl Future<Output = Arrival> + use<> {
    let normalizer = normalizer.clone();
    cpu::spawn_ahead(move || match event {
        Event::Gap(gap) => Arrival::Gap(gap),
        Event::Page(page) => Arrival::Page(Box::new(ParsedPage {
            parsed: normalizer.parse(&page.name, &page.records, Origin::Stream, now),
            records: page.records.len(),
            first_arrival: page.records.first().and_then(|record| record.offset.arrival()),
            positions: page.positions,
            shards: page.shards,
        })),
    })
}
