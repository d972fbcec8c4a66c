//! The root of the state store. Changing a stored type needs a new `FORMAT` or a default.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{ledger::LedgerFile, letters::LetterFile};
use crate::model::{
    ChunkId, Counts, Digest, Epoch, KeySeed, PieceRole, Position, Positions, Start, Stop, TableSchema, Time,
    Version,
};

/// The newest version of the manifest, of the files that it names, and of requests.
///
/// Format 2 adds places and pauses. It is written only while there are some, since an earlier release
/// would pass over them and lose changes, and may otherwise take over again.
pub const FORMAT: u32 = 2;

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
    /// Where every table stands that has no place of its own.
    #[serde(flatten)]
    pub main: Reading,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub places: Vec<Place>,
    #[serde(default)]
    pub last_place: PlaceId,
    /// By source name, as are all tables here.
    pub tables: BTreeMap<String, TableState>,
    /// By the verb. A table that a fault has paused is tried again at each start.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub paused: BTreeSet<String>,
    pub letters: Vec<LetterFile>,
    pub finished_requests: Vec<String>,
    /// The writer's last report, for `status`, verbs and standbys. What is mirrored never depends on it.
    pub status: serde_json::Value,
}

/// All that it takes to go on reading the source from some point.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reading {
    pub checkpoint: Checkpoint,
    pub parked: BTreeMap<ChunkId, Parked>,
    pub completed_chunks: BTreeMap<ChunkId, Time>,
}

/// Where some tables stopped, while the main checkpoint moved on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub id: PlaceId,
    pub tables: BTreeSet<String>,
    pub reading: Reading,
    /// Why reading again will not find all that they missed, if only the main read could see that.
    pub lost: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PlaceId(pub(super) u64);

/// Which read of the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneId {
    Main,
    Place(PlaceId),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub start: Option<Start>,
    /// Laid over those in the file `older_positions`.
    pub positions: Positions,
    pub older_positions: Option<String>,
    /// The highest commit time seen.
    pub newest: Version,
    /// Everything that reached the source before this is in the tables of this reading.
    pub read_to: Option<Time>,
    /// Every table of this reading holds the transactions up to here.
    pub cut: Option<Version>,
    /// Some tables may hold those up to here.
    pub sealed_cut: Option<Version>,
    pub commits: u64,
    pub committed_at: Option<Time>,
    pub counts: Counts,
    /// No stored version comes from a record that was dated in the future.
    #[serde(default)]
    pub has_only_real_times: bool,
    /// One did, and what lost to it is missing until a reset.
    #[serde(default)]
    pub lost_to_the_future: bool,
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
    /// When the last scheduled `verify` ended, or the first was scheduled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verified_at: Option<Time>,
    /// How many wrong rows it found that no scan has mended since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub differences: Option<u64>,
}

impl TableState {
    /// Whether the sink table may rightly have this digest.
    pub fn expects(&self, digest: Digest) -> bool {
        self.digests.is_empty() || self.digests.contains(&digest)
    }

    /// Why `backfill --skip` or `--from` cannot be used on this table now.
    pub fn refusal_to_pass_over(&self, name: &str) -> Option<String> {
        let has_begun = match &self.load.running {
            Some(scan) => scan.from.is_none(),
            None => self.floor.is_some() && !self.load.loaded,
        };
        has_begun.then(|| {
            format!(
                "a full scan of {name} has begun and has already dropped older changes, so it must finish: \
                 run `dsql-mirror backfill {name}`"
            )
        })
    }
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
    pub(super) fn want_full_scan(&mut self, after: Version) {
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
    pub role: PieceRole,
    pub position: String,
    pub file: String,
    pub bytes: usize,
}

impl Manifest {
    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        check_format(bytes)?;
        Ok(serde_json::from_slice(bytes)?)
    }

    pub(super) fn least_format(&self) -> u32 {
        if self.places.is_empty() && self.paused.is_empty() { 1 } else { FORMAT }
    }

    /// That of a new table, if none is stored.
    pub fn table(&self, name: impl ToString) -> &TableState {
        static NEW: LazyLock<TableState> = LazyLock::new(TableState::default);
        self.tables.get(&name.to_string()).unwrap_or(&NEW)
    }

    /// Whether the table has been written to its target before.
    pub fn is_incumbent(&self, table: &TableSchema) -> bool {
        self.table(&table.name).target == table.target.to_string()
    }

    pub fn place(&self, id: PlaceId) -> Option<&Place> {
        self.places.iter().find(|place| place.id == id)
    }

    pub fn place_of(&self, name: impl ToString) -> Option<&Place> {
        let name = name.to_string();
        self.places.iter().find(|place| place.tables.contains(&name))
    }

    /// None for a place that has been closed.
    pub fn reading(&self, lane: LaneId) -> Option<&Reading> {
        match lane {
            LaneId::Main => Some(&self.main),
            LaneId::Place(id) => self.place(id).map(|place| &place.reading),
        }
    }

    pub fn readings(&self) -> impl Iterator<Item = (LaneId, &Reading)> {
        let places = self.places.iter().map(|place| (LaneId::Place(place.id), &place.reading));
        [(LaneId::Main, &self.main)].into_iter().chain(places)
    }

    pub fn dead_letters(&self) -> usize {
        self.letters.iter().map(|file| file.count).sum()
    }

    pub fn named_files(&self) -> BTreeSet<String> {
        let ledgers = self.tables.values().flat_map(|table| &table.ledger).map(|file| &file.name);
        let letters = self.letters.iter().map(|file| &file.name);
        let of_readings = self.readings().flat_map(|(_, reading)| {
            let pieces = reading.parked.values().flat_map(|set| &set.pieces).map(|piece| &piece.file);
            pieces.chain(&reading.checkpoint.older_positions)
        });
        ledgers.chain(letters).chain(of_readings).cloned().collect()
    }
}

impl Reading {
    /// The oldest record that is still to be read arrived no earlier than this.
    pub fn unread_since(&self) -> Option<Time> {
        let of_shard = |position: &Position| match position {
            Position::Shard(shard) if !shard.ended => Some(shard.read_to),
            _ => None,
        };
        self.checkpoint.read_to.or_else(|| self.checkpoint.positions.values().filter_map(of_shard).min())
    }
}

impl Checkpoint {
    pub(super) fn is_unread(&self) -> bool {
        self.positions.is_empty() && self.older_positions.is_none()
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
