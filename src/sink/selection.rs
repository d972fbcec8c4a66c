//! Which of a table's rows someone wants, so that a sink need not read the rest.

use arrow_array::{ArrayRef, BooleanArray, RecordBatch, cast::AsArray};
use arrow_select::filter::filter_record_batch;
use hashbrown::HashSet;

use crate::model::{Key, KeySeed, SNAPSHOT, TableSchema, Version, versions_of};

#[derive(Clone, Default)]
pub struct Selection {
    /// The key columns in key order, with a row for each wanted key.
    pub keys: Option<Vec<ArrayRef>>,
    pub versions: Versions,
    /// Places in [`TableSchema::arrow`], among them the key's and the version's. The rest may come as nulls.
    pub columns: Option<Vec<usize>>,
    /// For a history whose op is among the columns.
    pub without_snapshots: bool,
}

#[derive(Clone, Default)]
pub enum Versions {
    #[default]
    All,
    UpTo(Version),
    /// One for each of the keys, if those are given. A key's row at another of these may come too.
    Each(Vec<Version>),
}

/// Picks the selected rows from among more.
pub struct Sieve {
    key: Vec<usize>,
    keys: Option<HashSet<Key>>,
    until: Version,
    /// Where the op is, if snapshots are not wanted.
    op: Option<usize>,
    versions: Option<HashSet<Version>>,
}

impl Sieve {
    pub fn new(table: &TableSchema, selection: &Selection) -> Self {
        let (until, versions) = match &selection.versions {
            Versions::All => (Version(i64::MAX), None),
            Versions::UpTo(until) => (*until, None),
            Versions::Each(versions) => (Version(i64::MAX), Some(versions.iter().copied().collect())),
        };
        let keys =
            selection.keys.as_ref().map(|columns| KeySeed::default().keys(columns).into_iter().collect());
        Self {
            key: table.key.clone(),
            keys,
            until,
            versions,
            op: selection.without_snapshots.then(|| table.op_at()),
        }
    }

    pub fn pick(&self, rows: &RecordBatch) -> RecordBatch {
        let is_wanted =
            |version| version <= self.until && self.versions.iter().all(|all| all.contains(&version));
        let mut rows = kept(rows, versions_of(rows).map(is_wanted));
        if let Some(at) = self.op {
            rows = kept(&rows, rows.column(at).as_string::<i32>().iter().map(|op| op != Some(SNAPSHOT)));
        }
        let Some(keys) = &self.keys else { return rows };
        let found = KeySeed::default().keys(self.key.iter().map(|&at| rows.column(at)));
        kept(&rows, found.iter().map(|key| keys.contains(key)))
    }
}

fn kept(rows: &RecordBatch, mask: impl Iterator<Item = bool>) -> RecordBatch {
    filter_record_batch(rows, &BooleanArray::from(mask.collect::<Vec<_>>())).expect("the mask fits the rows")
}
