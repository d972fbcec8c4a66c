//! Kinesis for the real SDK, with the faults that no emulator has on demand, and fast enough to benchmark.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::http::serve;

const SHARDS_A_PAGE: usize = 3;

#[derive(Default)]
pub struct Stream {
    pub shards: Vec<Shard>,
    pub created: f64,
    /// Error codes for the next GetRecords calls.
    pub failures: VecDeque<&'static str>,
    pub records_served: usize,
}

#[derive(Default)]
pub struct Shard {
    /// Each already as a reply has it, with its arrival time.
    records: Vec<(f64, Arc<str>)>,
    pub trimmed: usize,
    /// How far behind its tip every reply claims to be.
    pub behind_ms: u64,
}

pub fn now() -> f64 {
    chrono::Utc::now().timestamp_millis() as f64 / 1000.0
}

impl Stream {
    pub fn start(shards: usize) -> (Arc<Mutex<Self>>, String) {
        let stream =
            Self { shards: (0..shards).map(|_| Shard::default()).collect(), created: 1e9, ..Self::default() };
        let stream = Arc::new(Mutex::new(stream));
        let served = stream.clone();
        let address = serve(move |request| {
            let call = request.header("x-amz-target").rsplit('.').next().unwrap();
            match served.lock().unwrap().answer(call, &request.json()) {
                Ok(reply) => (200, reply),
                Err(code) => (400, json!({"__type": code, "message": "from the stub"}).to_string()),
            }
        });
        (stream, address)
    }

    pub fn put(&mut self, shard: usize, record: &str, arrived: f64) {
        let records = &mut self.shards[shard].records;
        let (sequence, data) = (format!("4{:055}", records.len()), STANDARD.encode(record));
        let text = format!(
            r#"{{"SequenceNumber":"{sequence}","ApproximateArrivalTimestamp":{arrived},"Data":"{data}","PartitionKey":"k"}}"#
        );
        records.push((arrived, text.into()));
    }

    fn answer(&mut self, call: &str, request: &Value) -> Result<String, &'static str> {
        let text = |name: &str| request[name].as_str().unwrap_or_default();
        let reply = match call {
            "DescribeStreamSummary" => json!({"StreamDescriptionSummary": {
                "StreamName": "s", "StreamARN": "arn:aws:kinesis:us-east-1:000000000000:stream/s", "StreamStatus": "ACTIVE",
                "RetentionPeriodHours": 24, "StreamCreationTimestamp": self.created, "EnhancedMonitoring": [], "OpenShardCount": 1,
            }}),
            "ListShards" if !text("NextToken").is_empty() && !text("StreamName").is_empty() => {
                return Err("InvalidArgumentException");
            }
            "ListShards" => {
                let first: usize = text("NextToken").parse().unwrap_or(0);
                let end = self.shards.len().min(first + SHARDS_A_PAGE);
                let shards: Vec<_> =
                    (first..end).map(|id| json!({"ShardId": format!("shardId-{id}")})).collect();
                json!({"Shards": shards, "NextToken": (end < self.shards.len()).then(|| end.to_string())})
            }
            "GetShardIterator" => {
                let id: usize = text("ShardId")["shardId-".len()..].parse().unwrap();
                let at = match text("ShardIteratorType") {
                    "AFTER_SEQUENCE_NUMBER" => {
                        text("StartingSequenceNumber")[1..].parse::<usize>().unwrap() + 1
                    }
                    "AT_TIMESTAMP" => self.shards[id]
                        .records
                        .partition_point(|(arrived, _)| Some(*arrived) < request["Timestamp"].as_f64()),
                    _ => 0,
                };
                json!({"ShardIterator": format!("{id}/{at}")})
            }
            "GetRecords" => {
                return self.records(text("ShardIterator"), request["Limit"].as_u64().unwrap() as usize);
            }
            _ => return Err("UnknownOperationException"),
        };
        Ok(reply.to_string())
    }

    fn records(&mut self, iterator: &str, limit: usize) -> Result<String, &'static str> {
        self.failures.pop_front().map_or(Ok(()), Err)?;
        let (id, at) = iterator.split_once('/').unwrap();
        let shard = &self.shards[id.parse::<usize>().unwrap()];
        // As in Kinesis, reading past retention is no error.
        let start = at.parse::<usize>().unwrap().clamp(shard.trimmed, shard.records.len());
        let end = shard.records.len().min(start + limit);
        let records: Vec<_> = shard.records[start..end].iter().map(|(_, text)| &**text).collect();
        let behind = shard.behind_ms.max(u64::from(end < shard.records.len()));
        self.records_served += records.len();
        Ok(format!(
            r#"{{"Records":[{}],"NextShardIterator":"{id}/{end}","MillisBehindLatest":{behind}}}"#,
            records.join(",")
        ))
    }
}
