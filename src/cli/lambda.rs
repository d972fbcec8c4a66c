//! `lambda`: the normalizer as a Firehose transform.

use std::path::Path;

use anyhow::{Result, anyhow};
use base64::{Engine, engine::general_purpose::STANDARD};
use lambda_runtime::{LambdaEvent, service_fn};
use serde::Deserialize;
use serde_json::{Value, json};

use super::parts::Parts;
use crate::{
    config::{Config, FirehoseConfig, FirehoseMode, SinkConfig},
    model::{KeySeed, Offset, Origin, Record, Stop, Time},
    normalize::{Normalizer, flat::Flat},
};

const REPLY_BYTES: usize = 6_000_000;

#[derive(Deserialize)]
struct Event {
    records: Vec<Input>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Input {
    record_id: String,
    data: String,
}

pub async fn run(file: Option<&Path>) -> Result<()> {
    let needed =
        Stop::Usage("this verb runs only inside AWS Lambda, which sets AWS_LAMBDA_RUNTIME_API".into());
    anyhow::ensure!(std::env::var_os("AWS_LAMBDA_RUNTIME_API").is_some(), needed);
    // Firehose calls us, so there is no stream to name.
    let implied = [("DSQL_MIRROR__SINK__KIND", "firehose"), ("DSQL_MIRROR__SINK__STREAM", "caller")];
    let parts = Parts::new(Config::load_over(file, &implied)?)?;
    let upserts =
        !matches!(parts.config.sink, SinkConfig::Firehose(FirehoseConfig { mode: FirehoseMode::Append, .. }));
    let normalizer = &Normalizer::new(parts.all_tables().await?, KeySeed::default(), false);
    let clock = &parts.clock;
    let handler = service_fn(|event: LambdaEvent<Event>| async move {
        Ok::<_, lambda_runtime::Error>(reply(&event.payload, normalizer, upserts, clock.now()))
    });
    lambda_runtime::run(handler).await.map_err(|error| anyhow!(error))
}

fn reply(event: &Event, normalizer: &Normalizer, upserts: bool, now: Time) -> Value {
    let bare =
        |input: &Input, result: &str| json!({"recordId": input.record_id, "result": result, "data": ""});
    // Every record must be answered, so room for the shortest answers is set aside first.
    let shortest = |input: &Input| bare(input, "ProcessingFailed").to_string().len() + 1;
    let mut room = REPLY_BYTES.saturating_sub(event.records.iter().map(shortest).sum());
    let answer = |input: &Input| {
        let outcome = transform(input, normalizer, upserts, now).and_then(|answer| {
            let Some(answer) = answer else { return Ok(bare(input, "Dropped")) };
            let left = (room + shortest(input)).checked_sub(answer.to_string().len() + 1);
            room =
                left.ok_or("the reply would pass Lambda's limit of 6 MB; lower the processor's buffer size")?;
            Ok(answer)
        });
        outcome.unwrap_or_else(|cause| {
            tracing::warn!(record_id = input.record_id, cause, "the record goes to Firehose's error output");
            bare(input, "ProcessingFailed")
        })
    };
    json!({"records": event.records.iter().map(answer).collect::<Vec<_>>()})
}

/// None for a record of an excluded table.
fn transform(
    input: &Input,
    normalizer: &Normalizer,
    upserts: bool,
    now: Time,
) -> Result<Option<Value>, String> {
    let data = STANDARD.decode(&input.data).map_err(|_| "the record's data is not base64")?;
    let mut parsed =
        normalizer.parse("", &[Record { data: data.into(), offset: Offset::Whole }], Origin::Stream, now);
    if let Some(letter) = parsed.letters.pop() {
        return Err(letter.cause);
    }
    if !parsed.pieces.is_empty() {
        return Err("a chunked record cannot be reassembled in a Lambda; `dsql-mirror run` can".into());
    }
    Ok(parsed.changes.first().map(|changes| {
        let table = normalizer.table(changes.table);
        let flat = Flat::new(table, changes);
        let route = json!({
            "destinationDatabaseName": table.target.schema,
            "destinationTableName": table.target.table,
            "operation": if upserts { flat.operation(0, true) } else { "insert" },
        });
        json!({"recordId": input.record_id, "result": "Ok", "data": STANDARD.encode(flat.line(0, upserts)), "metadata": {"otfMetadata": route}})
    }))
}
