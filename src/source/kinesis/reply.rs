//! The records in a reply or an event. The SDK's general decoder would cost more than all else that is done
//! with a record, so `diversion` keeps them from it.

use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, ensure};
use base64::{
    Engine,
    engine::{Simd, general_purpose::PAD},
};
use bytes::{Bytes, BytesMut};

use crate::{
    model::{SequenceNumber, Time},
    normalize::json::{Error, Object, Outline, Scanner, Value},
};

static BASE64: LazyLock<Simd> = LazyLock::new(|| Simd::standard(PAD));

/// Of GetRecords, or one event of a subscription.
#[derive(Default)]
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

struct Reading<'a> {
    reply: Reply,
    has_records: bool,
    /// The record or shard at hand.
    item: Object<'a>,
    /// Room for every record's data.
    decoded: BytesMut,
    /// As written and as read. Neighbours have often arrived together.
    last_arrival: (&'a str, Option<Time>),
    failure: Option<anyhow::Error>,
}

impl Reply {
    pub fn read(json: &[u8]) -> Result<Self> {
        let text = simdutf8::basic::from_utf8(json).context("Kinesis sent a reply that is not UTF-8")?;
        let mut reading = Reading {
            reply: Self::default(),
            has_records: false,
            item: Object::default(),
            decoded: BytesMut::with_capacity(base64::decoded_len_estimate(json.len())),
            last_arrival: ("", None),
            failure: None,
        };
        let read = Scanner::document(text, |scanner| {
            scanner.object(&mut Outline::default(), |name| name, |scanner, name| reading.field(scanner, name))
        });
        read.map_err(|error| anyhow!("Kinesis sent a reply that {error}"))?;
        ensure!(reading.has_records, "Kinesis sent a reply without a list of records");
        reading.failure.map_or(Ok(reading.reply), Err)
    }
}

impl<'a> Reading<'a> {
    fn field(&mut self, scanner: &mut Scanner<'a>, name: &str) -> Result<(), Error> {
        match name {
            "Records" => self.has_records = self.items(scanner, Self::add_record)?,
            "ChildShards" => _ = self.items(scanner, Self::add_child)?,
            "MillisBehindLatest" => self.reply.behind_ms = scanner.value()?.raw.parse().ok(),
            "NextShardIterator" | "ContinuationSequenceNumber" => {
                let value = scanner.value()?;
                let next = value.text().filter(|next| !next.is_empty());
                // The shard would pass for ended.
                if next.is_none() && !value.is_null() && (name == "NextShardIterator" || value.raw != "\"\"")
                {
                    self.failure = Some(anyhow!("Kinesis sent a {name} that is empty or not text"));
                }
                self.reply.next = next.map(String::from).or(self.reply.next.take());
            }
            _ => _ = scanner.value()?,
        }
        Ok(())
    }

    /// Calls `add` with each object of a list in `item`. Returns whether there was a list.
    fn items(&mut self, scanner: &mut Scanner<'a>, add: fn(&mut Self) -> Result<()>) -> Result<bool, Error> {
        scanner.array(|scanner| {
            if !scanner.fields(&mut self.item)? {
                return Err(Error::NotAnObject);
            }
            if let Err(error) = add(self) {
                self.failure = Some(error);
            }
            Ok(())
        })
    }

    fn add_record(&mut self) -> Result<()> {
        let sequence = self.item.get("SequenceNumber").text();
        let (sequence, data) = sequence
            .zip(self.item.get("Data").text())
            .context("Kinesis sent a record without its number or data")?;
        self.decoded.resize(base64::decoded_len_estimate(data.len()), 0);
        // The decoder's own message would quote the record.
        let length = BASE64.decode_slice(&*data, &mut self.decoded).ok();
        self.decoded.truncate(length.context("Kinesis sent a record that is not base64")?);
        let arrived = self.arrival(self.item.get("ApproximateArrivalTimestamp"));
        let data = self.decoded.split().freeze();
        self.reply.records.push(Entry { sequence: SequenceNumber(sequence.into()), arrived, data });
        Ok(())
    }

    fn arrival(&mut self, seconds: Value<'a>) -> Option<Time> {
        if self.last_arrival.0 != seconds.raw {
            let millis = seconds.raw.parse().ok().map(|seconds: f64| (seconds * 1000.0).round() as i64);
            self.last_arrival = (seconds.raw, millis.and_then(Time::from_timestamp_millis));
        }
        self.last_arrival.1
    }

    fn add_child(&mut self) -> Result<()> {
        let id = self.item.get("ShardId").text().context("Kinesis sent a child shard without its id")?;
        self.reply.children.push(id.into());
        Ok(())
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
        for broken in [
            "{}",
            r#"{"Records": [], "NextShardIterator": ["secret"]}"#,
            r#"{"Records": [], "NextShardIterator": ""}"#,
            r#"{"Records": "secret"}"#,
            r#"{"Records": [{"SequenceNumber": "1", "Data": "secret!"}]}"#,
        ] {
            assert!(
                Reply::read(broken.as_bytes()).is_err_and(|error| !format!("{error:#}").contains("secret"))
            );
        }
    }
}
