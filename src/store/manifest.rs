//! The root of the state store. Changing a stored type needs a new `FORMAT` or a default.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{
    Erasure, TableState,
    ledger::{LedgerFile, LedgerId, LedgerIds},
    letters::LetterFile,
};
use crate::model::{
    ChunkId, Counts, Epoch, KeySeed, Lineage, PieceRole, Position, Positions, Start, Stop, TableSchema, Time,
    Version,
};
use crate::observe::SchemaChange;
use crate::schema::{Known, Tables};

/// The newest version of the manifest, of the files that it names, and of requests.
///
/// Format 2 adds places, pauses and what migrations leave behind, format 3 one ledger for all tables, and format 4
/// erasures, hashes and filters. Each is written only while it is needed, since an earlier release would pass over those and lose changes.
pub const FORMAT: u32 = 4;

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
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub lineages: BTreeMap<String, Lineage>,
    /// The latest, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub schema_changes: Vec<SchemaChange>,
    /// Sink tables that were written once, are not any longer, and were still there at the last look.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unmirrored: BTreeSet<String>,
    /// By the verb. A table that a fault has paused is tried again at each start.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub paused: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ledger: Vec<LedgerFile>,
    #[serde(default)]
    pub last_ledger: LedgerId,
    pub letters: Vec<LetterFile>,
    pub finished_requests: Vec<String>,
    /// What has come of each `erase`, by its request.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub erasures: BTreeMap<String, Erasure>,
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
    /// Set while some tables' changes wait for their intervals.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ahead: Option<Ahead>,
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

/// How far most tables are beyond [`Checkpoint::read_to`]. No read begins there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ahead {
    pub read_to: Time,
    /// Each with how far it is itself, if that is known.
    pub except: BTreeMap<String, Option<Time>>,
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
        let mut manifest: Self = serde_json::from_slice(bytes)?;
        manifest.gather_ledger();
        Ok(manifest)
    }

    /// Moves the files that formats 1 and 2 name for each table into the one ledger.
    fn gather_ledger(&mut self) {
        for name in self.tables.keys().cloned().collect::<Vec<_>>() {
            for file in
                self.tables.get_mut(&name).map(|it| std::mem::take(&mut it.own_files)).unwrap_or_default()
            {
                let tables = LedgerIds::of([self.ledger_of(&name)]);
                self.ledger.push(LedgerFile { tables, ..file });
            }
        }
    }

    /// Where the table's new entries go. It is given an id if it has none.
    pub(super) fn ledger_of(&mut self, name: impl ToString) -> LedgerId {
        let ids = &mut self.tables.entry(name.to_string()).or_default().ledgers;
        if ids.is_empty() {
            self.last_ledger.0 += 1;
            ids.push(self.last_ledger);
        }
        ids[0]
    }

    pub(super) fn least_format(&self) -> u32 {
        let is_plain =
            |table: &TableState| table.doubt.is_none() && table.holds.is_empty() && !table.is_adopting;
        let has_migrations =
            self.lineages.values().any(Lineage::has_history) || !self.tables.values().all(is_plain);
        if self.tables.values().any(|table| table.erased.is_some() || table.protection.is_some()) {
            4
        } else if !self.ledger.is_empty() {
            3
        } else if !self.places.is_empty() || !self.paused.is_empty() || has_migrations {
            2
        } else {
            1
        }
    }

    /// What the next migration is told from.
    pub fn known(&self) -> Known {
        let written = self.tables.iter().filter(|(_, table)| !table.target.is_empty());
        let targets = written.map(|(name, table)| (name.clone(), table.target.clone())).collect();
        Known { lineages: self.lineages.clone(), targets }
    }

    /// The sink tables that were written once, and that none of these tables is written to.
    pub fn unmirrored_under(&self, tables: &Tables) -> BTreeSet<String> {
        let mut all = self.unmirrored.clone();
        all.extend(self.known().targets.into_values());
        all.extend(self.tables.values().filter_map(|state| Some(state.history.as_ref()?.target.clone())));
        for table in tables.mirrored.iter().flat_map(TableSchema::in_sink) {
            all.remove(&table.target.to_string());
        }
        for state in tables.refused.keys().map(|name| self.table(name)) {
            all.remove(&state.target);
            state.history.iter().for_each(|history| _ = all.remove(&history.target));
        }
        all
    }

    /// Whether a scan of the table is under way, asked for, or due because of a migration.
    pub fn awaits_scan(&self, name: impl ToString) -> bool {
        let table = self.table(name);
        table.load.is_busy()
            || table.doubt.is_some_and(|doubt| doubt.is_scan_due(self.main.checkpoint.newest))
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

    /// The same, for its history too.
    pub fn has_its_targets(&self, table: &TableSchema) -> bool {
        let stored = self.table(&table.name).history.as_ref().map(|history| &history.target);
        self.is_incumbent(table) && table.history.iter().all(|it| stored == Some(&it.target.to_string()))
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
        let erased = self.tables.values().flat_map(|table| &table.erased);
        let ledgers = self.ledger.iter().chain(erased).map(|file| &file.name);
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
    /// Everything that reached the source before this is in the table.
    pub fn read_to_for(&self, table: &str) -> Option<Time> {
        let of_table = |ahead: &Ahead| ahead.except.get(table).copied().unwrap_or(Some(ahead.read_to));
        self.ahead.as_ref().and_then(of_table).or(self.read_to)
    }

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
