//! Sends flat records to Firehose. A batch holds one change for each key and is finished before
//! the next begins, so a resend never follows a newer version.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Context, Result, anyhow, bail};
use arrow_array::cast::AsArray;
use async_trait::async_trait;
use aws_sdk_firehose::{Client, error::ProvideErrorMetadata, primitives::Blob, types::Record};
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::sync::OnceCell;

use super::{Reader, Sink, Writer};
use crate::{
    config::{FirehoseConfig, FirehoseMode},
    model::{Changes, Key, Stop, TableSchema, Version},
    normalize::flat::Flat,
    platform::{
        aws::{Aws, explain},
        backoff,
    },
    state::{Merge, Slot, TableIndex},
};

const RECORD_BYTES: usize = 1_024_000;
const REQUEST_BYTES: usize = 4 << 20;
const REQUEST_RECORDS: usize = 500;
const REQUESTS_AT_ONCE: usize = 4;

/// A table's number, a key and a version.
type ChangeId = (usize, Key, Version);

pub struct Firehose {
    client: Client,
    stream: String,
    upserts: bool,
    exists: OnceCell<()>,
    /// What Firehose has taken of a batch that is not yet whole.
    accepted: HashSet<ChangeId>,
}

impl Firehose {
    pub async fn new(config: &FirehoseConfig) -> Result<Self> {
        let client = Client::new(Aws::assuming(config.role_arn.clone()).config().await?);
        let (stream, upserts) = (config.stream.clone(), config.mode == FirehoseMode::Merge);
        Ok(Self { client, stream, upserts, exists: OnceCell::new(), accepted: HashSet::new() })
    }

    /// Resends only the entries that failed. Returns those accepted, and the error if it gave up.
    async fn send(&self, mut unsent: Vec<(ChangeId, String)>) -> (Vec<ChangeId>, Result<()>) {
        let (mut accepted, mut delays) = (Vec::new(), backoff().take(8));
        loop {
            let error = match self.put(&unsent).await {
                Ok(codes) => {
                    let (taken, failed): (Vec<_>, Vec<_>) =
                        unsent.into_iter().zip(codes).partition(|(_, code)| code.is_none());
                    accepted.extend(taken.into_iter().map(|((id, _), _)| id));
                    let Some((_, Some(code))) = failed.first() else { return (accepted, Ok(())) };
                    let error = anyhow!("Firehose refused {} records: {code}", failed.len());
                    unsent = failed.into_iter().map(|(entry, _)| entry).collect();
                    error
                }
                Err(error) => error,
            };
            let Some(delay) = delays.next() else { return (accepted, Err(error)) };
            tokio::time::sleep(delay).await;
        }
    }

    /// Each entry's error code.
    async fn put(&self, entries: &[(ChangeId, String)]) -> Result<Vec<Option<String>>> {
        let records =
            entries.iter().map(|(_, line)| Record::builder().data(Blob::new(line.as_bytes())).build());
        let request = self
            .client
            .put_record_batch()
            .delivery_stream_name(&self.stream)
            .set_records(Some(records.collect::<Result<_, _>>()?));
        let reply = request.send().await.map_err(|error| explain("PutRecordBatch", error))?;
        let codes: Vec<_> = reply
            .request_responses
            .into_iter()
            .map(|entry| entry.error_code.filter(|code| !code.is_empty()))
            .collect();
        anyhow::ensure!(codes.len() == entries.len(), "Firehose did not answer for every record");
        Ok(codes)
    }

    fn unsent<'a>(&'a self, merge: &'a Merge) -> impl Iterator<Item = (ChangeId, String)> + Send {
        merge.winners.chunk_by(|a, b| a.at.0 == b.at.0).flat_map(move |winners| {
            let changes = &merge.changes[winners[0].at.0 as usize];
            let flat = Flat::new(&merge.table, changes);
            let ids = winners
                .iter()
                .map(|winner| ((changes.table, winner.key, winner.version), winner.at.1 as usize));
            ids.filter(|(id, _)| !self.accepted.contains(id))
                .map(|(id, row)| (id, flat.line(row, self.upserts)))
                .collect::<Vec<_>>()
        })
    }
}

#[async_trait]
impl Sink for Firehose {
    fn reader(&self) -> Option<Arc<dyn Reader>> {
        None
    }

    async fn check(&self, _: &TableSchema, _: &str) -> Result<bool> {
        let describe = || async {
            match self.client.describe_delivery_stream().delivery_stream_name(&self.stream).send().await {
                Err(error) if error.code() == Some("ResourceNotFoundException") => {
                    bail!(Stop::Failed(format!(
                        "sink.stream: Firehose has no stream {} in this account and region",
                        self.stream
                    )))
                }
                // The stream exists, even if the SDK cannot read all of its description.
                Err(error) if error.raw_response().is_some_and(|reply| reply.status().is_success()) => Ok(()),
                outcome => outcome.map(drop).map_err(|error| explain("DescribeDeliveryStream", error)),
            }
        };
        self.exists.get_or_try_init(describe).await.map(|()| true)
    }

    async fn open(&mut self, _: Vec<&mut TableIndex>, _: &Writer) -> Result<()> {
        Ok(())
    }

    fn refusal(&self, table: &TableSchema, changes: &Changes, row: usize) -> Option<String> {
        let length = |column: &arrow_array::ArrayRef| match column.as_string_opt::<i32>() {
            Some(text) => text.value(row).len(),
            None => column.as_binary_opt::<i64>().map_or(0, |bytes| bytes.value(row).len()),
        };
        // No byte takes more than six in JSON, and a key's are written twice.
        let at_most: usize = changes.rows.columns().iter().map(|column| 12 * length(column) + 512).sum();
        (at_most > RECORD_BYTES && Flat::new(table, changes).line(row, self.upserts).len() > RECORD_BYTES)
            .then(|| format!("the row of {} is larger than Firehose's limit of 1,024,000 bytes", table.name))
    }

    async fn commit(
        &mut self,
        work: Vec<(&Merge, &mut TableIndex)>,
        writer: &Writer,
        _: Option<Version>,
    ) -> Result<()> {
        // Firehose cannot be fenced; this only keeps the window short.
        writer.lease.confirm().await?;
        let (mut accepted, mut outcome, mut sending) = (Vec::new(), Ok(()), FuturesUnordered::new());
        let lines: Vec<_> = work.iter().map(|(merge, _)| self.unsent(merge)).collect();
        let mut lines = (Box::new(lines.into_iter().flatten())
            as Box<dyn Iterator<Item = (ChangeId, String)> + Send>)
            .peekable();
        loop {
            while outcome.is_ok() && sending.len() < REQUESTS_AT_ONCE && lines.peek().is_some() {
                let (mut request, mut bytes) = (Vec::new(), 0);
                while let Some(entry) = lines.next_if(|(_, line)| {
                    request.len() < REQUEST_RECORDS && bytes + line.len() <= REQUEST_BYTES
                }) {
                    bytes += entry.1.len();
                    request.push(entry);
                }
                sending.push(self.send(request));
            }
            let Some((taken, result)) = sending.next().await else { break };
            accepted.extend(taken);
            outcome = outcome.and(result);
        }
        drop((lines, sending));
        outcome
            .inspect_err(|_| self.accepted.extend(accepted))
            .with_context(|| format!("cannot send to {}", self.stream))?;
        self.accepted.clear();
        Ok(work
            .into_iter()
            .try_for_each(|(merge, index)| index.apply(merge, std::iter::repeat(Slot::TOMBSTONE)))?)
    }
}
