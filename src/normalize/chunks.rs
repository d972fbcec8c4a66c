//! A row above 9 MiB arrives as a main record and fragments, on any shards and in any order.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::envelope::Envelope;
use crate::model::{ChunkId, PieceRole};

pub const MAX_FRAGMENTS: u32 = 1024;
pub const MAX_IMAGE_BYTES: usize = 256 << 20;

/// What a main record says of its image.
pub struct Claim {
    pub chunk: ChunkId,
    pub total: u32,
    pub crc32c: u32,
}

#[derive(Clone, Debug)]
pub struct Piece {
    pub chunk: ChunkId,
    pub role: PieceRole,
    pub position: String,
    /// The whole record.
    pub data: Bytes,
}

/// The pieces of one record that have come so far, in whatever form their keeper has them.
pub struct Pieces<P>(BTreeMap<PieceRole, P>);

impl<P> Default for Pieces<P> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<P> Pieces<P> {
    /// Of two main records, or two fragments with one index, the first stays.
    pub fn add(&mut self, role: PieceRole, piece: P) {
        let is_second_main = matches!(role, PieceRole::Main { .. }) && self.total().is_some();
        if !is_second_main {
            self.0.entry(role).or_insert(piece);
        }
    }

    fn total(&self) -> Option<u32> {
        match self.0.keys().next()? {
            PieceRole::Main { total } => Some(*total),
            PieceRole::Fragment(_) => None,
        }
    }

    /// Once the main record and all its fragments are here, they are this many, and the first in order.
    pub fn whole(&self) -> Option<usize> {
        let total = self.total()?;
        (0..total).all(|index| self.0.contains_key(&PieceRole::Fragment(index))).then_some(1 + total as usize)
    }

    pub fn in_order(&self) -> impl Iterator<Item = &P> {
        self.0.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (PieceRole, &mut P)> {
        self.0.iter_mut().map(|(role, piece)| (*role, piece))
    }
}

/// Joins fragment records, given in order. Each is let go as soon as it has been copied.
pub(super) fn concatenate(fragments: Vec<Bytes>) -> Result<String, String> {
    let mut text = String::with_capacity(fragments.iter().map(Bytes::len).sum());
    for record in fragments {
        let mut envelope = Envelope::default();
        envelope.read(&record)?;
        let data = envelope.fragment()?.and_then(|fragment| fragment.data.text());
        text.push_str(&data.ok_or("a fragment's data is not valid Unicode")?);
    }
    Ok(text)
}

/// The same, and checks the result.
pub(super) fn join(claim: &Claim, fragments: Vec<Bytes>) -> Result<String, String> {
    let text = concatenate(fragments)?;
    match crc32c::crc32c(text.as_bytes()) {
        found if found == claim.crc32c => Ok(text),
        found => {
            Err(format!("the fragments' crc32c checksum is {found}, and their record says {}", claim.crc32c))
        }
    }
}
