//! How far a source has been read. These are stored in the manifest.

use std::{cmp::Ordering, collections::BTreeMap, str::FromStr};

use chrono::{DateTime, NaiveDate};
use serde::{Deserialize, Serialize};

use super::Time;

/// By shard id or file name.
pub type Positions = BTreeMap<String, Position>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Position {
    File(FilePosition),
    Shard(ShardPosition),
    /// Which stream the shards belong to: a recreated one reuses its ARN and shard ids.
    Stream {
        arn: String,
        created: Time,
    },
    /// The file or shard no longer exists and can be forgotten.
    Gone,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FilePosition {
    /// Bytes read, after decompression.
    pub offset: u64,
    pub line: u64,
    /// Length and CRC-32C of the bytes before `offset`, to tell a longer file from a different one.
    pub tail: (u32, u32),
    /// Size and modification time, once the end has been reached.
    pub read_whole: Option<(u64, Time)>,
    /// The file ends partway through a record, which is left unread.
    pub unfinished: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShardPosition {
    /// The last record read, and when it arrived in the stream.
    pub last: Option<(SequenceNumber, Time)>,
    /// Everything that arrived before this has been read.
    pub read_to: Time,
    pub retention_hours: u32,
    pub ended: bool,
}

/// A decimal number of up to 129 digits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SequenceNumber(pub String);

impl Ord for SequenceNumber {
    fn cmp(&self, other: &Self) -> Ordering {
        let (a, b) = (self.0.trim_start_matches('0'), other.0.trim_start_matches('0'));
        (a.len(), a).cmp(&(b.len(), b))
    }
}

impl PartialOrd for SequenceNumber {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// How far a scan of the database has got. It is stored once the rows before it are committed.
#[derive(Clone, Debug)]
pub enum Advance {
    Page { last: Vec<String>, rows: u64 },
    Lookback(String),
    Done,
}

/// Where to begin without a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    Earliest,
    Latest,
    At(Time),
}

impl Start {
    /// Fixes `latest` to a moment, so that a restart does not move it.
    pub fn pinned(self, now: Time) -> Self {
        if self == Self::Latest { Self::At(now) } else { self }
    }

    pub fn time(self) -> Option<Time> {
        if let Self::At(time) = self { Some(time) } else { None }
    }
}

impl FromStr for Start {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "earliest" => Ok(Self::Earliest),
            "latest" => Ok(Self::Latest),
            _ => DateTime::parse_from_rfc3339(text)
                .map(|time| time.to_utc())
                .or_else(|_| text.parse::<NaiveDate>().map(|day| day.and_time(Default::default()).and_utc()))
                .map(Self::At)
                .map_err(
                    |_| "expected \"earliest\", \"latest\" or a time with its zone, as 2026-10-01T12:00:00Z",
                ),
        }
    }
}
