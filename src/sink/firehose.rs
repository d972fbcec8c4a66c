//! Sends flat records to Firehose. A batch holds one change for each key and is finished before
//! the next begins, so a resend never follows a newer version.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use arrow_array::cast::AsArray;
use async_trait::async_trait;
use aws_sdk_firehose::{Client, error::ProvideErrorMetadata, primitives::Blob, types::Record};
use backon::RetryableWithContext;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream, FuturesUnordered},
};
use tokio::time::timeout;

use super::{Abilities, Claimed, Cuts, Fit, Outcome, Sink, Terms, Writer, commit_limit};
use crate::{
    config::{FirehoseConfig, FirehoseMode},
    model::{Changes, Key, Stop, TableId, TableSchema, Version},
    normalize::flat::Flat,
    platform::bill::SdkCalls,
    platform::{
        aws::{Aws, Call, explain},
        backoff,
    },
    state::{Found, Merge, Slots, Winner},
};

const RECORD_BYTES: usize = 1_024_000;
const REQUEST_BYTES: usize = 4 << 20;
const REQUEST_RECORDS: usize = 500;
const REQUESTS_AT_ONCE: usize = 4;

/// One change, as it is sent.
struct Line {
    row: (TableId, Key),
    version: Version,
    text: String,
}

pub struct Firehose {
    client: Client,
    stream: String,
    upserts: bool,
    /// Each check is a task of its own, or is awaited at once.
    #[expect(clippy::disallowed_types)]
    exists: tokio::sync::OnceCell<()>,
    /// What Firehose has taken of a batch that is not yet whole: the last version of each row.
    accepted: Mutex<HashMap<(TableId, Key), Version>>,
}

impl Firehose {
    pub async fn new(config: &FirehoseConfig, aws: &Aws) -> Result<Self> {
        let settings = aws_sdk_firehose::config::Builder::from(&*aws.config().await?);
        let client = Client::from_conf(settings.interceptor(SdkCalls("firehose")).build());
        let (stream, upserts) = (config.stream.clone(), config.mode == FirehoseMode::Merge);
        Ok(Self { client, stream, upserts, exists: Default::default(), accepted: Mutex::default() })
    }

    /// Sends an empty batch, since any record would reach a table or the error bucket. Firehose
    /// refuses that as invalid only if it is permitted.
    pub async fn try_sending(&self) -> Result<()> {
        let request = self.client.put_record_batch().delivery_stream_name(&self.stream);
        match request.set_records(Some(Vec::new())).send().await {
            Err(error)
                if !matches!(error.code(), Some("ValidationException" | "InvalidArgumentException")) =>
            {
                Err(self.failure("PutRecordBatch", error))
            }
            _ => Ok(()),
        }
    }

    fn failure(
        &self,
        call: &str,
        error: impl ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
    ) -> anyhow::Error {
        explain(call, error)
            .context(Call::new(&format!("firehose:{call}"), &format!("stream {}", self.stream)))
    }

    /// Resends only the lines that failed.
    async fn send(&self, lines: Vec<Line>) -> Result<()> {
        let attempt = |mut unsent: Vec<Line>| async {
            let outcome = self.put(&mut unsent).await;
            (unsent, outcome)
        };
        let (_, outcome) = attempt.retry(backoff().take(8)).context(lines).await;
        outcome
    }

    /// Leaves in `lines` those that Firehose did not take.
    async fn put(&self, lines: &mut Vec<Line>) -> Result<()> {
        let records =
            lines.iter().map(|line| Record::builder().data(Blob::new(line.text.as_bytes())).build());
        let request = self
            .client
            .put_record_batch()
            .delivery_stream_name(&self.stream)
            .set_records(Some(records.collect::<Result<_, _>>()?));
        let reply = request.send().await.map_err(|error| explain("PutRecordBatch", error))?;
        ensure!(reply.request_responses.len() == lines.len(), "Firehose did not answer for every record");
        let mut first_code = None;
        for (line, answer) in std::mem::take(lines).into_iter().zip(reply.request_responses) {
            match answer.error_code.filter(|code| !code.is_empty()) {
                None => drop(self.accepted().insert(line.row, line.version)),
                Some(code) => {
                    first_code.get_or_insert(code);
                    lines.push(line);
                }
            }
        }
        first_code.map_or(Ok(()), |code| Err(anyhow!("Firehose refused {} records: {code}", lines.len())))
    }

    fn accepted(&self) -> MutexGuard<'_, HashMap<(TableId, Key), Version>> {
        self.accepted.lock().expect("no panic")
    }

    fn unsent(&self, table: &TableSchema, changes: &Changes, winners: &[Winner]) -> Vec<Line> {
        let flat = Flat::new(table, changes);
        let accepted = self.accepted();
        let unsent =
            winners.iter().filter(|winner| accepted.get(&(table.id, winner.key)) != Some(&winner.version));
        let line = |winner: &Winner| Line {
            row: (table.id, winner.key),
            version: winner.version,
            text: flat.line(winner.row as usize, self.upserts),
        };
        unsent.map(line).collect()
    }

    /// Each is made only when it is asked for.
    fn requests<'a>(&'a self, merges: &'a [Merge]) -> BoxStream<'a, Result<Vec<Line>>> {
        let parts = merges.iter().flat_map(|merge| merge.by_part().map(|part| (&merge.table, part)));
        let mut lines =
            parts.flat_map(|(table, (changes, winners))| self.unsent(table, changes, winners)).peekable();
        let requests = std::iter::from_fn(move || {
            let mut request = Vec::new();
            let mut bytes = 0;
            while request.len() < REQUEST_RECORDS
                && let Some(line) = lines.next_if(|line| bytes + line.text.len() <= REQUEST_BYTES)
            {
                bytes += line.text.len();
                request.push(line);
            }
            (!request.is_empty()).then_some(Ok(request))
        });
        Box::pin(stream::iter(requests))
    }
}

#[async_trait]
impl Sink for Firehose {
    fn abilities(&self) -> Abilities {
        Abilities { reader: None, commits_together: false }
    }

    async fn check(&self, _: &TableSchema, _: &str, _: &Terms) -> Result<Option<Fit>> {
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
                outcome => outcome.map(drop).map_err(|error| self.failure("DescribeDeliveryStream", error)),
            }
        };
        self.exists.get_or_try_init(describe).await.map(|()| Some(Fit::default()))
    }

    async fn open(
        &self,
        _: &Arc<TableSchema>,
        _: &Terms,
        _: &Writer,
        _: &mut (dyn FnMut(Found) -> Result<()> + Send),
    ) -> Result<Claimed> {
        Ok(Claimed::default())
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

    /// All tables share the stream, so any failure is the whole sink's.
    async fn commit(&self, merges: &[Merge], _: Cuts, writer: &Writer) -> Result<Vec<Outcome>> {
        // Firehose cannot be fenced; this only keeps the window short.
        writer.lease.confirm().await?;
        let sending = async {
            let mut requests = self.requests(merges);
            let mut sending = FuturesUnordered::new();
            let mut outcome = Ok(());
            loop {
                // After a failure those under way are seen out, so that what they deliver is not sent again.
                while outcome.is_ok()
                    && sending.len() < REQUESTS_AT_ONCE
                    && let Some(lines) = requests.try_next().await?
                {
                    sending.push(self.send(lines));
                }
                let Some(sent) = sending.next().await else { return outcome };
                outcome = outcome.and(sent);
            }
        };
        let outcome = timeout(commit_limit(merges), sending).await.context("it took too long");
        outcome.flatten().with_context(|| format!("cannot send to {}", self.stream))?;
        *self.accepted() = HashMap::new();
        Ok(merges.iter().map(|_| Outcome::Applied(Slots::Unreadable)).collect())
    }
}
