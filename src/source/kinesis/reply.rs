//! The records in a reply or an event. The SDK's general decoder would cost more than all else that is done
//! with a record, so `diversion` keeps them from it.

use std::{borrow::Cow, ops::Range};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;

use crate::{
    model::{SequenceNumber, Time},
    normalize::json::{Error, Object, Outline, Scanner, Value},
};

/// Of GetRecords, or one event of a subscription.
#[derive(Default)]
pub struct Reply {
    pub records: Vec<Entry>,
    /// Of all records, end to end.
    pub data: Bytes,
    pub behind_ms: Option<i64>,
    /// The next iterator, or where a subscription continues. None at the shard's end.
    pub next: Option<String>,
    pub children: Vec<String>,
}

pub struct Entry {
    pub sequence: SequenceNumber,
    pub arrived: Option<Time>,
    /// Its part of the reply's.
    pub data: Range<usize>,
}

struct Reading<'a> {
    reply: Reply,
    has_records: bool,
    decoded: Vec<u8>,
    /// As written and as read. Neighbours have often arrived together.
    last_arrival: (&'a str, Option<Time>),
    failure: Option<anyhow::Error>,
}

/// A field of a record.
enum Name {
    Sequence,
    Arrival,
    Data,
    Other,
}

impl Name {
    fn of(name: Cow<str>) -> Self {
        match &*name {
            "SequenceNumber" => Self::Sequence,
            "ApproximateArrivalTimestamp" => Self::Arrival,
            "Data" => Self::Data,
            _ => Self::Other,
        }
    }
}

impl Reply {
    pub fn read(json: &[u8]) -> Result<Self> {
        let text = simdutf8::basic::from_utf8(json).context("Kinesis sent a reply that is not UTF-8")?;
        let mut reading = Reading {
            reply: Self::default(),
            has_records: false,
            decoded: Vec::with_capacity(base64_simd::STANDARD.estimated_decoded_length(json.len())),
            last_arrival: ("", None),
            failure: None,
        };
        let read = Scanner::document(text, |scanner| {
            scanner.object(&mut Outline::default(), |name| name, |scanner, name| reading.field(scanner, name))
        });
        read.map_err(|error| anyhow!("Kinesis sent a reply that {error}"))?;
        ensure!(reading.has_records, "Kinesis sent a reply without a list of records");
        reading.reply.data = reading.decoded.into();
        reading.failure.map_or(Ok(reading.reply), Err)
    }
}

impl<'a> Reading<'a> {
    fn field(&mut self, scanner: &mut Scanner<'a>, name: &str) -> Result<(), Error> {
        match name {
            "Records" => {
                let mut outline = Outline::default();
                self.has_records = scanner.array(|scanner| self.record(scanner, &mut outline))?;
            }
            "ChildShards" => _ = scanner.array(|scanner| self.child(scanner))?,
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

    fn record(&mut self, scanner: &mut Scanner<'a>, outline: &mut Outline<'a, Name>) -> Result<(), Error> {
        let (mut sequence, mut arrived, mut data) = (None, None, None);
        scanner.object(outline, Name::of, |scanner, name| {
            match name {
                Name::Sequence => sequence = scanner.value()?.text(),
                Name::Arrival => arrived = self.arrival(scanner.value()?),
                Name::Data => data = self.data(scanner)?,
                Name::Other => _ = scanner.value()?,
            }
            Ok(())
        })?;
        match sequence.zip(data) {
            Some((sequence, data)) => {
                self.reply.records.push(Entry { sequence: SequenceNumber(sequence.into()), arrived, data });
            }
            None => self.failure = Some(anyhow!("Kinesis sent a record without its number or base64 data")),
        }
        Ok(())
    }

    /// It is most of a reply, and decoding checks each character anyway.
    fn data(&mut self, scanner: &mut Scanner<'a>) -> Result<Option<Range<usize>>, Error> {
        match scanner.unchecked_string(|text| self.decode(text)) {
            Some(data) => Ok(Some(data)),
            None => Ok(scanner.value()?.text().and_then(|unescaped| self.decode(&unescaped))),
        }
    }

    /// Uses `base64_simd` because the `base64` crate needs a zeroed buffer, and is slower on a text's last bytes.
    fn decode(&mut self, base64: &str) -> Option<Range<usize>> {
        let start = self.decoded.len();
        base64_simd::STANDARD.decode_append(base64, &mut self.decoded).ok()?;
        Some(start..self.decoded.len())
    }

    fn arrival(&mut self, seconds: Value<'a>) -> Option<Time> {
        if self.last_arrival.0 != seconds.raw {
            let millis = seconds.raw.parse().ok().map(|seconds: f64| (seconds * 1000.0).round() as i64);
            self.last_arrival = (seconds.raw, millis.and_then(Time::from_timestamp_millis));
        }
        self.last_arrival.1
    }

    fn child(&mut self, scanner: &mut Scanner<'a>) -> Result<(), Error> {
        let mut shard = Object::default();
        scanner.fields(&mut shard)?;
        match shard.get("ShardId").text() {
            Some(id) => self.reply.children.push(id.into()),
            None => self.failure = Some(anyhow!("Kinesis sent a child shard without its id")),
        }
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
            {"SequenceNumber": "8", "EncryptionType": "KMS", "Data": ""}, {"SequenceNumber": "9", "Data":"e30="}]}"#;
        let reply = Reply::read(json.as_bytes()).unwrap();
        assert_eq!(
            Vec::from_iter(reply.records.iter().map(|it| &reply.data[it.data.clone()])),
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
            r#"{"Records": ["secret"]}"#,
            r#"{"Records": [], "ChildShards": ["secret"]}"#,
            r#"{"Records": [{"SequenceNumber": "1", "Data": "e30=\"secret"}]}"#,
            "{\"Records\": [{\"SequenceNumber\": \"1\", \"Data\": \"e3\n0=\"}]}",
            r#"{"Records": [{"SequenceNumber": "1", "Data": "secret!"}]}"#,
        ] {
            assert!(
                Reply::read(broken.as_bytes()).is_err_and(|error| !format!("{error:#}").contains("secret"))
            );
        }
    }

    #[test]
    fn an_escape_or_control_character_is_noticed_anywhere_in_long_data() {
        let read = |data: &str| {
            let records =
                ["e30=", data].map(|data| format!(r#"{{"SequenceNumber": "1", "Data": "{data}"}}"#));
            Reply::read(format!(r#"{{"Records": [{}]}}"#, records.join(",")).as_bytes())
        };
        // Each length is a multiple of four, so only the characters can give it away.
        for groups in 0..25 {
            let (before, after) = ("////".repeat(groups), "////".repeat(24 - groups));
            let reply = read(&format!(r"{before}\/\/\/\/{after}")).unwrap();
            assert_eq!(
                Vec::from_iter(reply.records.iter().map(|it| &reply.data[it.data.clone()])),
                [&b"{}"[..], &[0xff; 75]]
            );
            assert!(read(&format!("{before}//\n/{after}")).is_err());
        }
    }
}
