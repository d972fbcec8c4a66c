//! Kinesis for the real SDK, with the faults that no emulator has on demand, and fast enough to benchmark.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::http::serve_with;

const SHARDS_A_PAGE: usize = 3;
/// Where a subscription to a shard with no record yet continues.
const BEFORE_FIRST: &str = "3";

#[derive(Default)]
pub struct Stream {
    pub shards: Vec<Shard>,
    pub created: f64,
    /// Error codes for the next GetRecords or SubscribeToShard calls.
    pub failures: VecDeque<&'static str>,
    pub records_served: usize,
    pub subscriptions: usize,
    /// A subscription then has events of this many records until the shard has no more.
    pub event_records: Option<usize>,
    /// Error codes that the next subscriptions end with.
    pub exceptions: VecDeque<&'static str>,
}

#[derive(Default)]
pub struct Shard {
    /// Each already as a reply has it, with its arrival time.
    records: Vec<(f64, Arc<str>)>,
    pub trimmed: usize,
    /// It closed longer ago than the retention, and is no longer listed.
    pub is_expired: bool,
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
        let address = serve_with(&[], move |request| {
            let call = request.header("x-amz-target").rsplit('.').next().unwrap();
            let (mut stream, request) = (served.lock().unwrap(), request.json());
            let reply = match call {
                "SubscribeToShard" => stream.subscription(&request),
                _ => stream.answer(call, &request).map(String::into_bytes),
            };
            match reply {
                Ok(reply) => (200, reply),
                Err(code) => {
                    (400, json!({"__type": code, "message": "from the stub"}).to_string().into_bytes())
                }
            }
        });
        (stream, address)
    }

    pub fn put(&mut self, shard: usize, record: &str, arrived: f64) {
        let records = &mut self.shards[shard].records;
        let (sequence, data) = (sequence_number(records.len()), STANDARD.encode(record));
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
                let shards: Vec<_> = (first..end)
                    .filter(|&id| !self.shards[id].is_expired)
                    .map(|id| json!({"ShardId": format!("shardId-{id}")}))
                    .collect();
                json!({"Shards": shards, "NextToken": (end < self.shards.len()).then(|| end.to_string())})
            }
            "DescribeStreamConsumer" => json!({"ConsumerDescription": {
                "ConsumerName": "c", "ConsumerARN": "arn:aws:kinesis:us-east-1:000000000000:stream/s/consumer/c:1",
                "ConsumerStatus": "ACTIVE", "ConsumerCreationTimestamp": 1, "StreamARN": text("StreamARN"),
            }}),
            "GetShardIterator" => {
                let start = json!({
                    "Type": text("ShardIteratorType"), "SequenceNumber": text("StartingSequenceNumber"),
                    "Timestamp": request["Timestamp"],
                });
                json!({"ShardIterator": self.iterator(text("ShardId"), &start)?})
            }
            "GetRecords" => {
                return self.records(text("ShardIterator"), request["Limit"].as_u64().unwrap() as usize);
            }
            _ => return Err("UnknownOperationException"),
        };
        Ok(reply.to_string())
    }

    fn iterator(&self, shard: &str, start: &Value) -> Result<String, &'static str> {
        let id: usize = shard["shardId-".len()..].parse().unwrap();
        let records = &self.shards[id].records;
        let at = match (start["Type"].as_str().unwrap(), start["SequenceNumber"].as_str()) {
            ("AFTER_SEQUENCE_NUMBER", Some(BEFORE_FIRST)) => 0,
            ("AFTER_SEQUENCE_NUMBER", Some(sequence)) => sequence[1..].parse::<usize>().unwrap() + 1,
            ("AT_TIMESTAMP", _) => {
                records.partition_point(|(arrived, _)| Some(*arrived) < start["Timestamp"].as_f64())
            }
            _ => 0,
        };
        // Such as a sequence number of the stream before it was recreated.
        if at > records.len() {
            Err("InvalidArgumentException")
        } else {
            Ok(format!("{}/{id}/{at}", self.created))
        }
    }

    /// By default one event of a few records, after which the subscription ends as if its five minutes were up.
    fn subscription(&mut self, request: &Value) -> Result<Vec<u8>, &'static str> {
        let mut iterator =
            self.iterator(request["ShardId"].as_str().unwrap(), &request["StartingPosition"])?;
        let mut frames = frame("event", "initial-response", "{}");
        loop {
            let reply = self.records(&iterator, self.event_records.unwrap_or(5))?;
            let (records, rest) = reply.rsplit_once(r#","NextShardIterator""#).unwrap();
            let rest: Value = serde_json::from_str(&format!(r#"{{"Next"{rest}"#)).unwrap();
            let former = std::mem::replace(&mut iterator, rest["Next"].as_str().unwrap().into());
            let next: usize = iterator.rsplit('/').next().unwrap().parse().unwrap();
            let continuation = next.checked_sub(1).map_or(BEFORE_FIRST.into(), sequence_number);
            let behind = &rest["MillisBehindLatest"];
            let event = format!(
                r#"{records},"ContinuationSequenceNumber":"{continuation}","MillisBehindLatest":{behind}}}"#
            );
            frames.extend(frame("event", "SubscribeToShardEvent", &event));
            if self.event_records.is_none() || iterator == former {
                break;
            }
        }
        if let Some(code) = self.exceptions.pop_front() {
            frames.extend(frame("exception", code, r#"{"message":"from the stub"}"#));
        }
        self.subscriptions += 1;
        Ok(frames)
    }

    fn records(&mut self, iterator: &str, limit: usize) -> Result<String, &'static str> {
        self.failures.pop_front().map_or(Ok(()), Err)?;
        let [created, id, at] = iterator.split('/').collect::<Vec<_>>()[..] else { panic!("{iterator}") };
        if created != self.created.to_string() {
            return Err("ExpiredIteratorException");
        }
        let shard = &self.shards[id.parse::<usize>().unwrap()];
        // As in Kinesis, reading past retention is no error.
        let start = at.parse::<usize>().unwrap().clamp(shard.trimmed, shard.records.len());
        let end = shard.records.len().min(start + limit);
        let records: Vec<_> = shard.records[start..end].iter().map(|(_, text)| &**text).collect();
        let behind = shard.behind_ms.max(u64::from(end < shard.records.len()));
        self.records_served += records.len();
        Ok(format!(
            r#"{{"Records":[{}],"NextShardIterator":"{created}/{id}/{end}","MillisBehindLatest":{behind}}}"#,
            records.join(",")
        ))
    }
}

fn sequence_number(at: usize) -> String {
    format!("4{at:055}")
}

/// A message of AWS's event stream encoding.
fn frame(kind: &str, event: &str, payload: &str) -> Vec<u8> {
    let add_checksum = |bytes: &mut Vec<u8>| {
        let mut crc = flate2::Crc::new();
        crc.update(bytes);
        bytes.extend(crc.sum().to_be_bytes());
    };
    let mut headers = Vec::new();
    for (name, value) in
        [(":message-type", kind), (&format!(":{kind}-type"), event), (":content-type", "application/json")]
    {
        const TEXT: u8 = 7;
        let parts = [
            &[name.len() as u8],
            name.as_bytes(),
            &[TEXT],
            &(value.len() as u16).to_be_bytes(),
            value.as_bytes(),
        ];
        headers.extend(parts.concat());
    }
    let mut message =
        [16 + headers.len() + payload.len(), headers.len()].map(|n| (n as u32).to_be_bytes()).concat();
    add_checksum(&mut message);
    message.extend([&headers, payload.as_bytes()].concat());
    add_checksum(&mut message);
    message
}
