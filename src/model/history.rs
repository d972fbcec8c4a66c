//! A history table: a second sink table, which is only appended to, with a row for each version of each row.

use std::{sync::Arc, time::Duration};

use arrow_array::{RecordBatch, cast::AsArray, types::TimestampMicrosecondType};

use super::{Column, ColumnNumber, Kind, TableName, TableSchema, Time, Version};

pub const OP_COLUMN: &str = "_cdc_op";
pub const COMMITTED_AT_COLUMN: &str = "_cdc_committed_at";
pub const LOADED_AT_COLUMN: &str = "_cdc_loaded_at";
/// The op of a row that a scan or the seeding wrote.
pub const SNAPSHOT: &str = "snapshot";
/// A history's last columns, in order. No source column has a number that is this low.
const COLUMNS: [(&str, i32, Kind); 5] = [
    ("_cdc_record_id", -1005, Kind::Text),
    ("_cdc_tx_id", -1004, Kind::Text),
    (OP_COLUMN, -1003, Kind::Text),
    (COMMITTED_AT_COLUMN, -1002, Kind::Timestamptz),
    (LOADED_AT_COLUMN, -1001, Kind::Timestamptz),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TableKind {
    /// One row for each key.
    Current,
    History {
        /// For how long a superseded version stays.
        keep: Option<Duration>,
        /// Whether the source table has one. If not, [`TableSchema::key`] names the ids of each record.
        has_key: bool,
    },
}

impl TableSchema {
    /// The schema of its history: its own columns, then its [`super::Changes::labels`], then the rest of ours.
    pub fn history_in(&self, target: TableName, keep: Option<Duration>) -> Self {
        let has_key = self.has_key();
        let own = COLUMNS.iter().skip(usize::from(has_key)).map(|&(name, number, kind)| Column {
            name: name.into(),
            sink_name: name.into(),
            number: ColumnNumber(number),
            aliases: Vec::new(),
            sql_type: if kind == Kind::Text { "text" } else { "timestamp with time zone" }.into(),
            kind,
            hashed: None,
        });
        let first_own = self.columns.len();
        Self {
            id: self.id.of_history(),
            kind: TableKind::History { keep, has_key },
            target,
            columns: self.columns.iter().cloned().chain(own).collect(),
            key: if has_key { self.key.clone() } else { vec![first_own, first_own + 1] },
            // A commit then writes one file, however late its changes are.
            partition_by: vec![format!("day({LOADED_AT_COLUMN})")],
            sort_by: Vec::new(),
            lookback: None,
            history: None,
            ..self.clone()
        }
    }

    /// A source table without one has a history and no current table.
    pub fn has_key(&self) -> bool {
        match self.kind {
            TableKind::Current => !self.key.is_empty(),
            TableKind::History { has_key, .. } => has_key,
        }
    }

    pub fn is_history(&self) -> bool {
        self.kind != TableKind::Current
    }

    /// The tables that a source table has in the sink.
    pub fn in_sink(self: &Arc<Self>) -> impl DoubleEndedIterator<Item = &Arc<Self>> {
        self.has_key().then_some(self).into_iter().chain(&self.history)
    }

    pub fn keep(&self) -> Option<Duration> {
        if let TableKind::History { keep, .. } = self.kind { keep } else { None }
    }

    /// A history does not keep the versions that were superseded at or before this.
    pub fn kept_from(&self, now: Time) -> Option<Version> {
        self.keep().map(|keep| Version::at(now).minus(keep))
    }

    /// Of a history, as is the next.
    pub fn op_at(&self) -> usize {
        self.columns.len() - 3
    }

    pub fn loaded_at(&self) -> usize {
        self.columns.len() - 1
    }

    /// The places of the columns that have values in a delete, of a history whose table has a key.
    pub fn kept_by_a_delete(&self) -> impl Iterator<Item = usize> {
        self.key.iter().copied().chain(self.op_at() - 1..=self.version_at())
    }

    /// Whether a history's row is from before its table was created anew with another key.
    pub fn lacks_key(&self, rows: &RecordBatch, row: usize) -> bool {
        self.key.iter().any(|&at| rows.column(at).is_null(row))
    }

    /// Whether each of a history's rows is a delete.
    pub fn deletes_among(&self, rows: &RecordBatch) -> Vec<bool> {
        rows.column(self.op_at()).as_string::<i32>().iter().map(|op| op == Some("delete")).collect()
    }

    /// When each of a history's rows was loaded, in microseconds.
    pub fn load_times(&self, rows: &RecordBatch) -> Vec<i64> {
        let times = rows.column(self.loaded_at()).as_primitive::<TimestampMicrosecondType>();
        times.iter().map(Option::unwrap_or_default).collect()
    }

    /// Rows of its history, without the columns that only a history has.
    pub fn without_history_columns(&self, rows: &RecordBatch) -> RecordBatch {
        let (own, version_and_rescued) = (..self.columns.len(), rows.num_columns() - 2..);
        let columns = [&rows.columns()[own], &rows.columns()[version_and_rescued]].concat();
        RecordBatch::try_new(self.arrow(), columns).expect("a history begins with its table's columns")
    }
}
