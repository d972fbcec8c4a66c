//! A row above 9 MiB arrives as a main record and fragments, on any shards and in any order.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::envelope::Envelope;
use crate::model::KeySeed;

pub const MAX_FRAGMENTS: u32 = 1024;
pub const MAX_IMAGE_BYTES: usize = 256 << 20;

/// A hash of DSQL's `chunk_id`, which may be any text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ChunkId(String);

impl ChunkId {
    pub fn of(text: &str) -> Self {
        let key = KeySeed::default().hash(text.as_bytes());
        Self(format!("{:016x}{:016x}", key.0, key.1))
    }
}

/// What a main record says of its image.
pub struct Claim {
    pub chunk: ChunkId,
    pub total: u32,
    pub crc32c: u32,
}

#[derive(Clone, Debug)]
pub struct Piece {
    pub chunk: ChunkId,
    pub role: Role,
    pub position: String,
    /// The whole record.
    pub data: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Main { total: u32 },
    Fragment(u32),
}

/// Whether these roles, sorted and distinct, are a main record and all its fragments. If so,
/// how many fragments that is.
pub fn complete(mut roles: impl Iterator<Item = Role>) -> Option<usize> {
    let Role::Main { total } = roles.next()? else { return None };
    (0..total).all(|index| roles.next() == Some(Role::Fragment(index))).then_some(total as usize)
}

/// Joins fragment records, given in order, and checks the result.
pub(super) fn join(claim: &Claim, fragments: &[Bytes]) -> Result<String, String> {
    let mut text = String::with_capacity(fragments.iter().map(Bytes::len).sum());
    for record in fragments {
        let mut envelope = Envelope::default();
        envelope.read(record)?;
        let data = envelope.fragment()?.and_then(|fragment| fragment.data.text());
        text.push_str(&data.ok_or("a fragment's data is not valid Unicode")?);
    }
    match crc32c::crc32c(text.as_bytes()) {
        found if found == claim.crc32c => Ok(text),
        found => {
            Err(format!("the fragments' crc32c checksum is {found}, and their record says {}", claim.crc32c))
        }
    }
}
