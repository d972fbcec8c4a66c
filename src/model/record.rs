//! Raw records, and those that could not be applied.

use std::fmt;

use bytes::Bytes;

use super::{KeySeed, SequenceNumber, Time};

pub const MAX_RECORD_BYTES: usize = 10 << 20;

#[derive(Clone, Debug)]
pub struct Record {
    /// A source may cut this off anywhere past [`MAX_RECORD_BYTES`].
    pub data: Bytes,
    pub offset: Offset,
}

/// Where a record stands within its file or shard.
#[derive(Clone, Debug)]
pub enum Offset {
    Line(u64),
    /// With its arrival in the stream.
    Sequence(SequenceNumber, Time),
    /// The file or shard says it all.
    Whole,
}

impl Offset {
    pub fn arrival(&self) -> Option<Time> {
        if let Self::Sequence(_, arrived) = self { Some(*arrived) } else { None }
    }
}

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(f, ":{line}"),
            Self::Sequence(sequence, _) => write!(f, ":{}", sequence.0),
            Self::Whole => Ok(()),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeadLetter {
    /// Drawn from the rest, so a record that is read again makes no second letter.
    pub id: String,
    pub position: String,
    /// Holds names, never row values.
    pub cause: String,
    /// One record, or the pieces of a chunked one.
    pub records: Vec<Bytes>,
    /// Only the start was kept, so it cannot be replayed.
    pub truncated: bool,
}

impl DeadLetter {
    /// How the cause ends for a record that is dated in the future.
    pub const FROM_THE_FUTURE: &str = "is more than five minutes past its arrival";

    pub fn new(position: String, cause: String, records: Vec<Bytes>) -> Self {
        let seed = [position.as_bytes(), cause.as_bytes()]
            .into_iter()
            .chain(records.iter().map(|record| &record[..]))
            .fold(KeySeed::default(), |seed, bytes| {
                let key = seed.hash(bytes);
                KeySeed(key.0, key.1)
            });
        Self { id: format!("{:016x}", seed.0), position, cause, records, truncated: false }
    }

    pub fn truncated(position: String, cause: String, record: &[u8]) -> Self {
        let start = Bytes::copy_from_slice(&record[..record.len().min(64 << 10)]);
        Self { truncated: true, ..Self::new(position, cause, vec![start]) }
    }

    pub fn bytes(&self) -> usize {
        256 + self.records.iter().map(Bytes::len).sum::<usize>()
    }
}
