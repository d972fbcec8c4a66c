//! The root of the state store. Changing a stored type needs a new `FORMAT` or a default.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{ledger::LedgerFile, letters::LetterFile};
use crate::{
    model::{Counts, Digest, Epoch, KeySeed, Positions, Start, Stop, Time, Version},
    normalize::chunks::{ChunkId, Role},
};

/// The version of the manifest, of every file that it names, and of requests.
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub number: u64,
    pub writer: String,
    pub written_at: Time,
    /// The writer has stopped, and anyone may take over.
    pub released: bool,
    pub epoch: Epoch,
    /// What sink tables record as their owner.
    pub mirror: String,
    pub seed: KeySeed,
    pub checkpoint: Checkpoint,
    /// By source name.
    pub tables: BTreeMap<String, TableState>,
    pub parked: BTreeMap<ChunkId, Parked>,
    pub completed_chunks: BTreeMap<ChunkId, Time>,
    pub letters: Vec<LetterFile>,
    pub finished_requests: Vec<String>,
    /// The writer's last report, for `status`. Nothing depends on it.
    pub status: serde_json::Value,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub start: Option<Start>,
    /// Laid over those in the file `older_positions`.
    pub positions: Positions,
    pub older_positions: Option<String>,
    /// The highest commit time seen.
    pub newest: Version,
    /// Everything that reached the source before this is in the sink.
    pub read_to: Option<Time>,
    /// Every table holds the transactions up to here.
    pub cut: Option<Version>,
    /// Some tables may hold those up to here.
    pub sealed_cut: Option<Version>,
    pub commits: u64,
    pub committed_at: Option<Time>,
    pub counts: Counts,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TableState {
    pub target: String,
    /// Every column that it has had, by its name in the sink, with its source type.
    #[serde(default)]
    pub columns: BTreeMap<String, String>,
    /// Those that are not being written now.
    #[serde(default)]
    pub retired: BTreeSet<String>,
    /// What the sink table may hold: one, or two while a batch is in flight.
    pub digests: Vec<Digest>,
    /// A mismatch was reported, so `checkpoint reset` accepts the table as it is.
    pub damaged: bool,
    pub floor: Option<Version>,
    pub horizon: Option<Version>,
    pub ledger: Vec<LedgerFile>,
    pub load: Load,
}

/// Where a table stands with reading the database.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Load {
    pub loaded: bool,
    pub wanted: Option<Wanted>,
    pub running: Option<Scan>,
    /// The last scan's version was not past this; scan again once the stream is.
    pub again_after: Option<Version>,
    pub lookback_cursor: Option<String>,
}

impl Load {
    pub fn is_busy(&self) -> bool {
        self.wanted.is_some() || self.running.is_some()
    }

    /// Asks for a full scan at a version past `after`, in place of any other.
    pub fn want_full_scan(&mut self, after: Version) {
        let earlier = self.wanted.as_ref().map(|wanted| wanted.after).max(self.again_after);
        let after = after.max(earlier.unwrap_or(after));
        self.wanted = Some(Wanted { after, from: None });
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wanted {
    /// Changes up to here may have been missed.
    pub after: Version,
    /// The first key of a partial scan.
    pub from: Option<Vec<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scan {
    pub version: Version,
    pub from: Option<Vec<String>>,
    /// The sink table had no rows when the scan began.
    pub is_first: bool,
    /// The last key committed.
    pub cursor: Option<Vec<String>>,
    pub rows: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parked {
    pub since: Time,
    pub pieces: Vec<StoredPiece>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredPiece {
    pub role: Role,
    pub position: String,
    pub file: String,
    pub bytes: usize,
}

impl Manifest {
    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        check_format(bytes)?;
        Ok(serde_json::from_slice(bytes)?)
    }

    pub fn table(&mut self, name: impl ToString) -> &mut TableState {
        self.tables.entry(name.to_string()).or_default()
    }

    pub fn dead_letters(&self) -> usize {
        self.letters.iter().map(|file| file.count).sum()
    }

    pub fn named_files(&self) -> BTreeSet<String> {
        let ledgers = self.tables.values().flat_map(|table| &table.ledger).map(|file| &file.name);
        let pieces = self.parked.values().flat_map(|set| &set.pieces).map(|piece| &piece.file);
        let letters = self.letters.iter().map(|file| &file.name);
        ledgers.chain(pieces).chain(letters).chain(&self.checkpoint.older_positions).cloned().collect()
    }
}

pub(super) fn check_format(json: &[u8]) -> Result<()> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let Header { format } = serde_json::from_slice(json)?;
    ensure!(
        format <= FORMAT,
        Stop::Failed(format!(
            "it has format {format}, and this release reads up to {FORMAT}; upgrade dsql-mirror"
        ))
    );
    Ok(())
}
