//! A table's history, while the table is open. `sifting` finds the changes of a batch that it lacks, and `alignment`
//! makes it agree with the table.
//!
//! The table is committed first, or both at once. So the history is never ahead of the index, and a change that is
//! newer than its key's entry needs no look-up.

mod alignment;
mod departures;
mod lookup;
mod recent;
mod sifting;

use std::sync::{Arc, Mutex};

pub use alignment::Alignment;
use arrow_array::{
    ArrayRef, BooleanArray, RecordBatch, StringArray, TimestampMicrosecondArray, new_null_array,
};
use arrow_schema::DataType;
use arrow_select::nullif::nullif;
use chrono::{DurationRound, TimeDelta};
use hashbrown::HashSet;
use recent::Recent;
pub use recent::Room;
pub use sifting::Sifting;

use crate::{
    model::{Changes, Key, Op, Origin, SNAPSHOT, TableSchema, Time, Version},
    sink::Claimed,
    state::{Merge, Winner},
};

/// Some engines cut timestamps to this.
const CURSOR_STEP: TimeDelta = TimeDelta::milliseconds(1);

pub struct History {
    pub table: Arc<TableSchema>,
    /// None of its rows has a higher version.
    pub newest: Option<Version>,
    pub loaded_at: Option<Time>,
    /// Up to here it may hold versions that are newer than their keys' entries in the index.
    unindexed_until: Option<Version>,
    /// Up to here the table may have changes that it has yet to get.
    table_ahead_until: Option<Version>,
    recent: Recent,
    /// The last answer of [`lookup::Lookup::changed_at`].
    changed_at: Mutex<Option<(Version, Arc<HashSet<Key>>)>>,
}

/// What a commit adds to a history, besides its rows.
#[derive(Clone, Copy)]
pub struct Addition {
    newest: Version,
    loaded_at: Time,
    /// The highest version among those that the table does not take.
    unindexed: Option<Version>,
    /// What [`History::table_ahead_until`] was before the table had this commit.
    table_ahead_until: Option<Version>,
    /// One of those is now its key's newest, and the table has something else.
    pub disagrees: bool,
}

impl History {
    /// `loaded_at` is the last that the manifest knows of.
    pub fn new(table: Arc<TableSchema>, claimed: &Claimed, loaded_at: Option<Time>, room: Arc<Room>) -> Self {
        let newest = claimed.newest;
        Self {
            table,
            newest,
            loaded_at: claimed.loaded_at.max(loaded_at),
            unindexed_until: newest,
            table_ahead_until: None,
            recent: Recent::new(newest, room),
            changed_at: Mutex::default(),
        }
    }

    pub fn note_table_ahead(&mut self, newest: Version) {
        self.table_ahead_until = self.table_ahead_until.max(Some(newest));
    }

    /// For once the sink has acknowledged it.
    pub fn note(&mut self, addition: Addition, merge: &Merge) {
        self.recent.add(&merge.winners);
        self.newest = self.newest.max(Some(addition.newest));
        self.loaded_at = Some(addition.loaded_at);
        self.table_ahead_until = addition.table_ahead_until;
        self.unindexed_until = self.unindexed_until.max(addition.unindexed);
        self.changed_at
            .get_mut()
            .expect("no panic")
            .take_if(|(version, _)| Some(*version) <= addition.unindexed);
    }

    /// The merge that adds the `chosen` of these changes, which must be in their order.
    fn append(&self, parts: &[Changes], mut chosen: Vec<Winner>, now: Time) -> (Merge, Addition) {
        let now = now.duration_trunc(CURSOR_STEP).unwrap_or(now);
        let loaded_at = self.loaded_at.map_or(now, |last| now.max(last + CURSOR_STEP));
        let mut widened = Vec::new();
        for run in chosen.chunk_by_mut(|a, b| a.part == b.part) {
            widened.push(self.widen(&parts[run[0].part as usize], loaded_at));
            for winner in run {
                *winner =
                    Winner { part: widened.len() as u32 - 1, op: Op::Insert, replaces: None, ..*winner };
            }
        }
        let merge = Merge::appending(self.table.clone(), widened, chosen);
        let addition = Addition {
            newest: merge.newest,
            loaded_at,
            unindexed: None,
            table_ahead_until: self.table_ahead_until,
            disagrees: false,
        };
        (merge, addition)
    }

    /// From the table's layout to the history's. The values are shared, and not copied.
    fn widen(&self, changes: &Changes, loaded_at: Time) -> Changes {
        let count = changes.keys.len();
        let (own, version_and_rescued) = changes.rows.columns().split_at(changes.rows.num_columns() - 2);
        let deletes = BooleanArray::from(changes.ops.iter().map(|op| *op == Op::Delete).collect::<Vec<_>>());
        let unless_deleted =
            |column: &ArrayRef| nullif(column, &deletes).expect("there is an op for each row");
        let mut columns = Vec::new();
        for (at, column) in own.iter().enumerate() {
            columns.push(if self.table.key.contains(&at) { column.clone() } else { unless_deleted(column) });
        }
        columns.extend(changes.labels.iter().cloned());
        columns.resize_with(self.table.op_at(), || new_null_array(&DataType::Utf8, count));
        let name = |op: &Op| match (op, changes.origin) {
            (Op::Delete, _) => "delete",
            (_, Origin::Scan) => SNAPSHOT,
            (Op::Insert, _) => "insert",
            (Op::Update, _) => "update",
        };
        let committed_at =
            TimestampMicrosecondArray::from_iter_values(changes.versions().map(|it| it.0 / 1000));
        let loaded_at = TimestampMicrosecondArray::from_value(loaded_at.timestamp_micros(), count);
        columns.push(Arc::new(StringArray::from_iter_values(changes.ops.iter().map(name))));
        columns.push(Arc::new(committed_at.with_timezone_utc()));
        columns.push(Arc::new(loaded_at.with_timezone_utc()));
        columns.push(version_and_rescued[0].clone());
        columns.push(unless_deleted(&version_and_rescued[1]));
        Changes {
            table: self.table.id,
            origin: changes.origin,
            keys: changes.keys.clone(),
            ops: vec![Op::Insert; count],
            rows: RecordBatch::try_new(self.table.arrow(), columns).expect("built from this layout"),
            labels: Vec::new(),
        }
    }
}
