//! What the manifest holds for each table. Changing a stored type needs a new format or a default.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Not,
};

use serde::{Deserialize, Serialize};

use super::ledger::{LedgerFile, LedgerId};
use crate::model::{Digest, Judge, Key, Time, Version};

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
    /// Where formats 1 and 2 name its files. It is empty once the manifest has been read.
    #[serde(rename = "ledger")]
    pub(super) own_files: Vec<LedgerFile>,
    /// Its sections of the ledger's files. It has several if a rename has joined two tables' states.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ledgers: Vec<LedgerId>,
    pub load: Load,
    /// When the last scheduled `verify` ended, or the first was scheduled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verified_at: Option<Time>,
    /// How many wrong rows it found that no scan has mended since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub differences: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub doubt: Option<Doubt>,
    /// Why it is not opened until `resume`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holds: Vec<String>,
    /// `resume` has lifted them, so the next opening may discard data.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_approved: bool,
    /// What they have warned of that no scan can undo. `resume` approves only what has been shown.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub shown: BTreeSet<String>,
    /// The next opening takes the sink table from whoever owns it.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_adopting: bool,
    /// Columns that have had values of another type than the schema's, which were rescued.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub mistyped: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<HistoryState>,
    /// Each key that has been erased, and the version up to which its changes are dropped. They never expire.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub erased: Option<LedgerFile>,
    /// The next opening removes these keys' past from the sink.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub erasing: Option<Erasing>,
    /// Stands for its `hash_columns`, hash key and `where` as they last were. It stays set once they are gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protection: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub purge: Option<Purge>,
    /// Every row that was deleted before this has left all of the sink table's files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub purged_until: Option<Time>,
}

/// The sink holds something that the settings now hide. It goes once the table has caught up and has no scan left.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Purge {
    /// Set if the table may have whole rows to lose.
    pub rows: Option<Judge>,
    /// The same for its history.
    pub versions: Option<Judge>,
}

impl Purge {
    pub fn and(self, other: Self) -> Self {
        Self { rows: self.rows.max(other.rows), versions: self.versions.max(other.versions) }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HistoryState {
    pub target: String,
    pub agreement: Agreement,
    /// The history holds this version or a newer one, unless someone has dropped it or rolled it back.
    pub newest: Option<Version>,
    /// The last `_cdc_loaded_at`. It is kept here too, since its rows may go.
    pub loaded_at: Option<Time>,
    /// The table's newest version when they were last aligned. Its tombstones up to here may not be in the history.
    pub aligned_at: Option<Version>,
    /// The first and last of the changes that a migration has kept out of it, until someone dismisses that.
    pub gap: Option<(Version, Version)>,
}

/// Whether each key's newest version in the history is its row in the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Agreement {
    /// The table's rows have yet to be copied, and it is not written until they are.
    #[default]
    Unseeded,
    /// They are compared once the table has caught up and has no scan left.
    Unsure,
    Sure,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Erasing {
    pub request: String,
    pub keys: BTreeSet<Key>,
}

/// Records up to some time cannot be read by their names, since nobody knows when a migration took place.
/// They are dropped, and a scan stands in for them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Doubt {
    pub until: Version,
    /// The version of the last full scan that has begun since.
    pub scanned_at: Option<Version>,
    /// Nothing shows that records after this mean other things by their names, so a history still takes them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readable_after: Option<Version>,
}

impl Doubt {
    pub fn unreadable_until(self) -> Version {
        self.readable_after.map_or(self.until, |after| after.min(self.until))
    }

    /// A scan covers only the records up to its version. On a quiet stream that is below `until`, so more may come.
    pub fn is_scan_due(self, newest: Version) -> bool {
        self.scanned_at.is_none_or(|scanned_at| scanned_at < self.until.min(newest))
    }
}

impl TableState {
    pub fn approves(&self, loss: &str) -> bool {
        self.is_approved && self.shown.contains(loss)
    }

    /// Whether the sink table may rightly have this digest.
    pub fn expects(&self, digest: Digest) -> bool {
        self.digests.is_empty() || self.digests.contains(&digest)
    }

    /// The stream's changes up to here are dropped.
    pub fn drops_until(&self) -> Option<Version> {
        self.floor.max(self.doubt.map(|doubt| doubt.until))
    }

    pub fn agreement(&self) -> Agreement {
        self.history.as_ref().map_or(Agreement::Sure, |history| history.agreement)
    }

    /// Whether nothing is left that needs the table to be opened again.
    pub fn is_settled(&self) -> bool {
        self.agreement() == Agreement::Sure && self.purge.is_none()
    }

    pub(super) fn unsettle_history(&mut self) {
        if let Some(history) = self.history.as_mut().filter(|history| history.agreement == Agreement::Sure) {
            history.agreement = Agreement::Unsure;
        }
    }

    /// Why `backfill --skip` or `--from` cannot be used on this table now.
    pub fn refusal_to_pass_over(&self, name: &str) -> Option<String> {
        if self.purge.is_some_and(|purge| purge.rows.or(purge.versions).is_some()) {
            return Some(format!(
                "`where` of {name} has changed, so its scan must finish: run `dsql-mirror backfill {name}`"
            ));
        }
        let has_begun = match &self.load.running {
            _ if self.load.loaded && self.doubt.is_some_and(|doubt| doubt.scanned_at.is_none()) => true,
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
