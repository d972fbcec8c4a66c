//! One shard's reader: where to open it, whether anything was trimmed, and its position.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use aws_sdk_kinesis::{
    Client,
    error::ProvideErrorMetadata,
    primitives::DateTime,
    types::{ShardIteratorType, StartingPosition},
};
use bytes::Bytes;
use chrono::TimeDelta;
use tokio::sync::mpsc::Sender;

use super::reply::Entry;
use crate::{
    model::{Clock, Offset, Position, Record, ShardPosition, Start, Time},
    observe::{Board, Trouble},
    platform::{aws::explain, back_off, backoff},
    source::{Event, Gap, Page, Reach},
};

pub const ACCESS_ADVICE: &str = "The mirror keeps trying. `dsql-mirror check` tries each permission.";

pub struct Shared {
    pub client: Client,
    pub stream_arn: String,
    pub consumer_arn: Option<String>,
    pub retention_hours: AtomicU32,
    pub start: Start,
    pub is_second: bool,
    pub max_page_records: usize,
    pub page_bytes: usize,
    /// Bytes of replies that may be in memory, over all shards. Each reader is a task of its own.
    #[expect(clippy::disallowed_types)]
    pub fetching: tokio::sync::Semaphore,
    pub fetch_bytes: usize,
    pub out: Sender<Event>,
    pub clock: Clock,
    pub board: Arc<Board>,
}

impl Shared {
    /// Records that arrived before this are gone.
    fn horizon(&self, retention_hours: u32) -> Time {
        self.clock.now() - TimeDelta::hours(retention_hours.into())
    }

    pub fn gap(&self, shard: &str, read_to: Time) -> Gap {
        let until = self.horizon(self.retention_hours.load(Relaxed)).max(read_to);
        Gap {
            what: format!(
                "{shard} was read up to {read_to}, and Kinesis has dropped what came before {until}"
            ),
            until,
        }
    }
}

pub enum Ending {
    /// With its children.
    Closed(Vec<String>),
    NotFound,
}

/// Why reading stopped before the shard's end.
pub enum Break {
    /// An iterator or subscription ran out.
    Reopen,
    Throttled,
    NotFound,
    Failed(anyhow::Error),
}

impl Break {
    pub fn of(
        call: &str,
        error: impl ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
    ) -> Self {
        Self::of_code(error.code().unwrap_or_default()).unwrap_or_else(|| Self::Failed(explain(call, error)))
    }

    /// None for a failure.
    pub fn of_code(code: &str) -> Option<Self> {
        match code {
            "ExpiredIteratorException" => Some(Self::Reopen),
            "ProvisionedThroughputExceededException"
            | "KMSThrottlingException"
            | "LimitExceededException"
            | "ResourceInUseException" => Some(Self::Throttled),
            "ResourceNotFoundException" => Some(Self::NotFound),
            _ => None,
        }
    }
}

pub struct Reader {
    pub shared: Arc<Shared>,
    pub id: String,
    pub position: ShardPosition,
    /// Where the last subscription had got to, which moves on an idle shard too.
    pub continuation: Option<String>,
    /// Replies since the last failure.
    replies: u64,
    is_troubled: bool,
}

impl Reader {
    pub fn new(shared: Arc<Shared>, id: String, position: ShardPosition) -> Self {
        Self { shared, id, position, continuation: None, replies: 0, is_troubled: false }
    }

    pub async fn run(mut self) -> Result<(String, ShardPosition, Ending)> {
        let mut delays = backoff();
        loop {
            let outcome = match self.shared.consumer_arn.clone() {
                Some(consumer) => self.subscribe(&consumer).await,
                None => self.poll().await,
            };
            if std::mem::take(&mut self.replies) > 0 {
                delays = backoff();
            }
            match outcome {
                Ok(children) => {
                    self.position.ended = true;
                    return Ok((self.id.clone(), self.position.clone(), Ending::Closed(children)));
                }
                Err(Break::NotFound) => {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    return Ok((self.id.clone(), self.position.clone(), Ending::NotFound));
                }
                Err(Break::Reopen) => {}
                Err(Break::Throttled) => self.shared.board.metrics.source_throttles.inc(),
                Err(Break::Failed(error)) => {
                    self.is_troubled = true;
                    let trouble =
                        Trouble::error(format!("cannot read {}: {error:#}", self.id), ACCESS_ADVICE);
                    self.shared.board.set_trouble(&self.trouble_kind(), Some(trouble));
                }
            }
            back_off(&mut delays).await;
        }
    }

    fn trouble_kind(&self) -> String {
        format!("{}/{}", if self.shared.is_second { "second_read" } else { "source" }, self.id)
    }

    fn end_trouble(&mut self) {
        if std::mem::take(&mut self.is_troubled) {
            self.shared.board.set_trouble(&self.trouble_kind(), None);
        }
    }

    /// The earliest that records may have been trimmed to: retention may have been raised since.
    fn horizon(&self) -> Time {
        self.shared.horizon(self.shared.retention_hours.load(Relaxed).min(self.position.retention_hours))
    }

    pub fn may_be_trimmed(&self) -> bool {
        self.position.read_to < self.horizon()
    }

    /// Reports a gap if there is one, and says where to read from.
    pub async fn opening(&mut self) -> Result<StartingPosition, Break> {
        let at = |kind| StartingPosition::builder().r#type(kind);
        let is_past_retention = self.may_be_trimmed();
        if is_past_retention {
            let trimmed_to = self.horizon();
            self.continuation = None;
            if !self.still_has_our_last_record().await? {
                let gap = Gap { until: trimmed_to, ..self.shared.gap(&self.id, self.position.read_to) };
                self.send(Event::Gap(gap)).await?;
                (self.position.last, self.position.read_to) = (None, self.shared.clock.now());
            }
            self.position.retention_hours = self.shared.retention_hours.load(Relaxed);
        }
        // An expired sequence number can stall a reader, and reading again from the start is safe.
        let soon_trimmed = self.horizon() + TimeDelta::minutes(1);
        let opening = match (&self.position.last, self.shared.start.time()) {
            _ if self.continuation.is_some() => {
                at(ShardIteratorType::AfterSequenceNumber).set_sequence_number(self.continuation.take())
            }
            // Past retention, a last record that we still have was seen just now.
            (Some((sequence, arrived)), _) if is_past_retention || *arrived > soon_trimmed => {
                at(ShardIteratorType::AfterSequenceNumber).sequence_number(&sequence.0)
            }
            (None, Some(start)) if start > soon_trimmed => {
                at(ShardIteratorType::AtTimestamp).timestamp(DateTime::from_millis(start.timestamp_millis()))
            }
            _ => at(ShardIteratorType::TrimHorizon),
        };
        opening.build().map_err(|error| Break::Failed(error.into()))
    }

    /// Kinesis trims lazily, so being past retention is not yet a loss.
    async fn still_has_our_last_record(&self) -> Result<bool, Break> {
        let Some((last, _)) = &self.position.last else { return Ok(false) };
        let oldest = StartingPosition::builder().r#type(ShardIteratorType::TrimHorizon).build();
        let mut iterator = self.iterator(oldest.map_err(|error| Break::Failed(error.into()))?).await?;
        while let Some(current) = iterator {
            let reply = self.get_records(&current, 1).await?;
            if let Some(first) = reply.records.first() {
                return Ok(first.sequence <= *last);
            }
            iterator = reply.next.filter(|_| reply.behind_ms != Some(0));
        }
        Ok(false)
    }

    /// Sends a reply on as pages. `asked_at` is no later than when Kinesis made it.
    pub async fn deliver(
        &mut self,
        records: Vec<Entry>,
        all_data: Bytes,
        behind_ms: Option<i64>,
        asked_at: Time,
    ) -> Result<(), Break> {
        // Kinesis passes over trimmed records without a word. Opening again reports the gap.
        if self.may_be_trimmed() && !self.still_has_our_last_record().await? {
            return Err(Break::Reopen);
        }
        self.replies += 1;
        self.end_trouble();
        let mut records = records.into_iter();
        let page = loop {
            let count = self.page_length(records.as_slice());
            let record = |Entry { sequence, arrived, data }| Record {
                data: all_data.slice(data),
                offset: Offset::Sequence(sequence, arrived.unwrap_or(asked_at)),
            };
            let page: Vec<_> = records.by_ref().take(count).map(record).collect();
            if let Some(Record { offset: Offset::Sequence(sequence, arrived), .. }) = page.last() {
                (self.position.last, self.position.read_to) = (Some((sequence.clone(), *arrived)), *arrived);
            }
            if records.len() == 0 {
                break page;
            }
            self.send_page(page, Reach::Behind(Some(self.position.read_to))).await?;
        };
        let tip = behind_ms.map(|behind| asked_at - TimeDelta::milliseconds(behind));
        self.position.read_to = self.position.read_to.max(tip.unwrap_or_default());
        self.position.retention_hours = self.shared.retention_hours.load(Relaxed);
        let reach = if behind_ms == Some(0) { Reach::CaughtUp(asked_at) } else { Reach::Behind(tip) };
        self.send_page(page, reach).await
    }

    /// How many of these make a page.
    fn page_length(&self, records: &[Entry]) -> usize {
        let mut bytes = 0;
        let last = records.iter().position(|record| {
            bytes += record.data.len();
            bytes >= self.shared.page_bytes
        });
        last.map_or(records.len(), |last| last + 1).min(self.shared.max_page_records)
    }

    async fn send_page(&self, records: Vec<Record>, reach: Reach) -> Result<(), Break> {
        let positions = vec![(self.id.clone(), Position::Shard(self.position.clone()))];
        self.send(Event::Page(Page {
            name: self.id.clone(),
            records,
            positions,
            shards: vec![(self.id.clone(), reach)],
        }))
        .await
    }

    async fn send(&self, event: Event) -> Result<(), Break> {
        // The pipeline has stopped, and is about to drop us.
        self.shared.out.send(event).await.map_err(|_| Break::Reopen)
    }
}

/// A shard's trouble must not outlive its reader, as when the stream is recreated.
impl Drop for Reader {
    fn drop(&mut self) {
        self.end_trouble();
    }
}
