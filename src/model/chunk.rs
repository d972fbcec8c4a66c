//! What names the pieces of a chunked record. Both types are stored in the manifest.

use serde::{Deserialize, Serialize};

use super::KeySeed;

/// A hash of DSQL's `chunk_id`, which may be any text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ChunkId(String);

impl ChunkId {
    pub fn of(text: &str) -> Self {
        let key = KeySeed::default().hash(text.as_bytes());
        Self(format!("{:016x}{:016x}", key.0, key.1))
    }
}

/// Sorts in the order in which pieces are joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PieceRole {
    Main { total: u32 },
    Fragment(u32),
}
