//! Reads the stream as a worker would, and times a marker from the database back through it.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    cli::{
        check::findings::{Findings, POLICY_FIX},
        parts::Parts,
    },
    config::{KinesisConfig, SourceConfig},
    model::{KeySeed, Origin, Positions, Start},
    normalize::Normalizer,
    observe::{Severity, span},
    schema::Tables,
    source::{Event, PAGE_BYTES, Page, Reach, Resume, Source},
};

const ANSWER_WITHIN: Duration = Duration::from_secs(60);
/// Kinesis refuses a starting time that is ahead of its own clock.
const START_BEFORE_NOW: Duration = Duration::from_secs(10);
/// Every check reuses this row of the watermark table, from which the role may not delete.
const MARKER_ID: &str = "check";
const MARKER_FIX: &str =
    "Check that the DSQL stream is ACTIVE, and that source.stream is the one that it writes to.";

/// `tables` is given if the database may be used.
pub async fn check(parts: &Parts, tables: Option<&Tables>, name: &str, findings: &mut Findings) {
    let outcome = match &parts.config.source {
        SourceConfig::Kinesis(config) if config.consumer.is_some() => {
            by_fan_out(parts, config, tables, name, findings).await
        }
        _ => match parts.source().await {
            Ok(source) => read(parts, source, POLICY_FIX, tables, name, findings).await,
            Err(error) => Err(error),
        },
    };
    findings.note("reading", outcome, POLICY_FIX);
}

async fn by_fan_out(
    parts: &Parts,
    config: &KinesisConfig,
    tables: Option<&Tables>,
    name: &str,
    findings: &mut Findings,
) -> Result<()> {
    let scratch = config.scratch_consumer().unwrap_or_default();
    let source =
        Arc::new(parts.kinesis(&KinesisConfig { consumer: Some(scratch.clone()), ..config.clone() }).await?);
    let consumer = source.stream.register(&source.stream.describe().await?.arn, &scratch).await?;
    let fix = format!("Allow kinesis:SubscribeToShard on {consumer}. {POLICY_FIX}");
    let outcome = read(parts, source.clone(), &fix, tables, name, findings).await;
    findings.warn_of(
        "cleaning up",
        &format!("consumer {scratch} is still registered"),
        source.stream.deregister(&consumer).await,
        &format!("aws kinesis deregister-stream-consumer --consumer-arn {consumer}"),
    );
    outcome
}

async fn read(
    parts: &Parts,
    source: Arc<dyn Source>,
    fix: &str,
    tables: Option<&Tables>,
    name: &str,
    findings: &mut Findings,
) -> Result<()> {
    let mut reading = Reading::start(parts, source);
    let is_from_a_shard = |page: &Page| {
        !page.records.is_empty() || page.shards.iter().any(|(_, reach)| matches!(reach, Reach::CaughtUp(_)))
    };
    let detail = match &parts.config.source {
        SourceConfig::Kinesis(config) if config.consumer.is_some() => {
            "a scratch consumer subscribed by fan-out"
        }
        _ => "the source was read up to its end",
    };
    let answered = reading.until(is_from_a_shard).await.context("no shard was read");
    if !findings.report("reading", answered.map(|()| detail.into()), fix) {
        return Ok(());
    }
    let Some(tables) = tables else { return Ok(()) };
    let Some(watermarks) = &tables.watermarks else {
        let detail = "it was not timed, since there is no table to write one to";
        findings.warn("marker", detail, "Set database.watermark_table.");
        return Ok(());
    };
    let normalizer = Normalizer::new(tables.clone(), KeySeed::default(), false);
    let has_marker = |page: &Page| {
        let parsed = normalizer.parse(&page.name, &page.records, Origin::Stream, parts.clock.now());
        parsed.markers.iter().any(|(data, _)| data == name)
    };
    let began = Instant::now();
    let written = parts.source_database()?.mark(MARKER_ID, "marker", name).await;
    let written = written.with_context(|| format!("cannot write to {watermarks}"));
    if findings.note("marker", written, "Check the role's grants.").is_some() {
        let seen = reading.until(has_marker).await;
        let took = span(began.elapsed().as_secs_f64());
        let seen =
            seen.with_context(|| format!("a row written to {watermarks} did not come back on the stream"));
        findings.report(
            "marker",
            seen.map(|()| format!("a row of {watermarks} came back in {took}")),
            MARKER_FIX,
        );
    }
    Ok(())
}

struct Reading<'a> {
    parts: &'a Parts,
    events: mpsc::Receiver<Event>,
    task: AbortOnDropHandle<Result<()>>,
}

impl<'a> Reading<'a> {
    fn start(parts: &'a Parts, source: Arc<dyn Source>) -> Self {
        let start = Start::At(parts.clock.now() - START_BEFORE_NOW);
        let from = Resume {
            positions: Positions::new(),
            start,
            max_page_records: 10_000,
            page_bytes: PAGE_BYTES,
            is_second: false,
        };
        let (out, events) = mpsc::channel(2);
        let task = AbortOnDropHandle::new(tokio::spawn(async move { source.read(from, out).await }));
        Self { parts, events, task }
    }

    async fn until(&mut self, is_wanted: impl Fn(&Page) -> bool) -> Result<()> {
        let deadline = Instant::now() + ANSWER_WITHIN;
        while Instant::now() < deadline {
            match timeout(Duration::from_millis(200), self.events.recv()).await {
                Ok(Some(Event::Page(page))) if is_wanted(&page) => return Ok(()),
                Ok(None) => return (&mut self.task).await?.and(Err(anyhow::anyhow!("reading stopped"))),
                _ => {}
            }
            // A source keeps trying by itself, and only posts what is wrong.
            let trouble = self.parts.board.status().trouble;
            if let Some(trouble) = trouble.iter().find(|trouble| trouble.severity == Severity::Error) {
                bail!("{}", trouble.message);
            }
        }
        bail!("nothing came in {} s", ANSWER_WITHIN.as_secs())
    }
}
