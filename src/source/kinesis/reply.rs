//! The records in a reply or an event. The SDK's general decoder would cost more than all else that is done
//! with a record, so `diversion` keeps them from it.

use std::{borrow::Cow, sync::LazyLock};

use anyhow::{Context, Result, anyhow};
use base64::{
    Engine,
    engine::{Simd, general_purpose::PAD},
};
use bytes::Bytes;
use serde::Deserialize;

use crate::model::{SequenceNumber, Time};

static BASE64: LazyLock<Simd> = LazyLock::new(|| Simd::standard(PAD));

/// Of GetRecords, or one event of a subscription.
pub struct Reply {
    pub records: Vec<Entry>,
    pub behind_ms: Option<i64>,
    /// The next iterator, or where a subscription continues. None at the shard's end.
    pub next: Option<String>,
    pub children: Vec<String>,
}

pub struct Entry {
    pub sequence: SequenceNumber,
    pub arrived: Option<Time>,
    pub data: Bytes,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct WireReply<'a> {
    #[serde(borrow)]
    records: Vec<WireRecord<'a>>,
    millis_behind_latest: Option<i64>,
    next_shard_iterator: Option<String>,
    continuation_sequence_number: Option<String>,
    child_shards: Option<Vec<WireChild>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct WireRecord<'a> {
    sequence_number: String,
    approximate_arrival_timestamp: Option<f64>,
    /// As bytes, since base64 needs no check that it is UTF-8.
    #[serde(borrow)]
    data: Cow<'a, [u8]>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct WireChild {
    shard_id: String,
}

impl Reply {
    pub fn read(json: &[u8]) -> Result<Self> {
        // The parser's own message could quote a record.
        let wire: WireReply = serde_json::from_slice(json).map_err(|error| {
            anyhow!("Kinesis sent a reply that cannot be read, at column {}", error.column())
        })?;
        let room = wire.records.iter().map(|record| base64::decoded_len_estimate(record.data.len())).sum();
        let mut all = vec![0; room];
        let mut spans = Vec::with_capacity(wire.records.len());
        let mut start = 0;
        for record in &wire.records {
            let length = BASE64.decode_slice(&record.data, &mut all[start..]).ok();
            let end = start + length.context("Kinesis sent a record that is not base64")?;
            spans.push(start..end);
            start = end;
        }
        let all = Bytes::from(all);
        let time = |seconds: f64| Time::from_timestamp_millis((seconds * 1000.0).round() as i64);
        let records = wire.records.into_iter().zip(spans).map(|(record, span)| Entry {
            sequence: SequenceNumber(record.sequence_number),
            arrived: record.approximate_arrival_timestamp.and_then(time),
            data: all.slice(span),
        });
        Ok(Self {
            records: records.collect(),
            behind_ms: wire.millis_behind_latest,
            next: wire.next_shard_iterator.or(wire.continuation_sequence_number.filter(|it| !it.is_empty())),
            children: wire.child_shards.into_iter().flatten().map(|child| child.shard_id).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_spelling_of_a_reply_is_read_and_a_broken_one_is_not_quoted() {
        let json = r#"{ "ChildShards": null, "New": [1], "NextShardIterator": "a\/b", "Records": [
            {"Data": "\/\/8=", "SequenceNumber": "7", "ApproximateArrivalTimestamp": 1.790000000123E9},
            {"SequenceNumber": "8", "EncryptionType": "KMS", "Data": ""}, {"SequenceNumber": "9", "Data": "e30="}]}"#;
        let reply = Reply::read(json.as_bytes()).unwrap();
        assert_eq!(
            Vec::from_iter(reply.records.iter().map(|it| &it.data[..])),
            [&b"\xff\xff"[..], b"", b"{}"]
        );
        assert_eq!(reply.records[0].arrived, Time::from_timestamp_millis(1_790_000_000_123));
        assert_eq!((reply.next.as_deref(), reply.behind_ms), (Some("a/b"), None));
        // Without records and an iterator, it would pass for a shard's end.
        for broken in
            ["{}", r#"{"Records": "secret"}"#, r#"{"Records": [{"SequenceNumber": "1", "Data": "secret!"}]}"#]
        {
            assert!(
                Reply::read(broken.as_bytes()).is_err_and(|error| !format!("{error:#}").contains("secret"))
            );
        }
    }
}
