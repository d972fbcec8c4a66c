//! Typed changes, held column-wise, and the tally of what became of them.

use std::{ops::AddAssign, sync::Arc};

use arrow_array::{
    ArrayRef, BooleanArray, Int64Array, RecordBatch, UInt32Array, cast::AsArray, new_null_array,
    types::Int64Type,
};
use arrow_select::filter::{filter, filter_record_batch};
use serde::{Deserialize, Serialize};

use super::{Key, TableId, TableSchema, Version};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Insert,
    Update,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Stream,
    /// Judged like the stream, but its records were counted before: reassembled, replayed, or handed over by a
    /// second lane.
    Recovered,
    /// Read from the database, or a stored tombstone. Passes the floor and the horizon, and wins ties.
    Scan,
}

/// Some changes to one table.
#[derive(Clone, Debug)]
pub struct Changes {
    pub table: TableId,
    pub origin: Origin,
    pub keys: Vec<Key>,
    pub ops: Vec<Op>,
    /// Laid out as [`super::TableSchema::arrow`]. A delete has only its key and version; one
    /// recovered from a tombstone has only its version.
    pub rows: RecordBatch,
    /// For a table that has a history: each record's id if the table has no key, and then its transaction's id.
    /// Empty where there are no records.
    pub labels: Vec<ArrayRef>,
}

/// Of rows that are laid out as [`TableSchema::arrow`].
pub fn versions_of(rows: &RecordBatch) -> impl ExactSizeIterator<Item = Version> {
    let column = rows.column(rows.num_columns() - 2);
    column.as_primitive::<Int64Type>().values().iter().map(|&nanos| Version(nanos))
}

impl Changes {
    /// Deletes that are known only by their tombstones.
    pub fn from_tombstones(schema: &TableSchema, tombstones: &[(Key, Version)]) -> Self {
        let layout = schema.arrow();
        let mut columns: Vec<_> =
            layout.fields().iter().map(|f| new_null_array(f.data_type(), tombstones.len())).collect();
        columns[schema.version_at()] =
            Arc::new(Int64Array::from_iter_values(tombstones.iter().map(|(_, version)| version.0)));
        let rows = RecordBatch::try_new(layout, columns).expect("built from this layout");
        let (keys, ops) = tombstones.iter().map(|(key, _)| (*key, Op::Delete)).unzip();
        Self { table: schema.id, origin: Origin::Scan, keys, ops, rows, labels: Vec::new() }
    }

    /// Some of `rows`, as a scan would write or delete them. Each is given by its place, with the version that it gets.
    pub fn restated(
        schema: &TableSchema,
        op: Op,
        rows: &RecordBatch,
        keys: &[Key],
        chosen: &[(usize, Version)],
    ) -> Self {
        let places = UInt32Array::from_iter_values(chosen.iter().map(|(row, _)| *row as u32));
        let taken = arrow_select::take::take_record_batch(rows, &places).expect("each place is a row's");
        let (layout, mut columns, _) = taken.into_parts();
        columns[schema.version_at()] =
            Arc::new(Int64Array::from_iter_values(chosen.iter().map(|(_, version)| version.0)));
        Self {
            table: schema.id,
            origin: Origin::Scan,
            keys: chosen.iter().map(|(row, _)| keys[*row]).collect(),
            ops: vec![op; chosen.len()],
            rows: RecordBatch::try_new(layout, columns).expect("only the versions differ"),
            labels: Vec::new(),
        }
    }

    pub fn versions(&self) -> impl ExactSizeIterator<Item = Version> {
        versions_of(&self.rows)
    }

    pub fn bytes(&self) -> usize {
        // Merging keeps about this much for each row besides its columns.
        const PER_ROW: usize = 64;
        // What Arrow does not count: the headers of its allocations.
        const PER_COLUMN: usize = 160;
        let labels: usize = self.labels.iter().map(|column| column.get_array_memory_size()).sum();
        self.rows.get_array_memory_size()
            + labels
            + self.rows.num_columns() * PER_COLUMN
            + self.keys.len() * PER_ROW
    }

    /// Joins changes of one table and origin. There must be some.
    pub fn concat(parts: &[Self]) -> Self {
        let rows = arrow_select::concat::concat_batches(
            parts[0].rows.schema_ref(),
            parts.iter().map(|part| &part.rows),
        );
        let label = |at: usize| {
            let columns: Vec<_> = parts.iter().map(|part| &*part.labels[at]).collect();
            arrow_select::concat::concat(&columns).expect("labels are all text")
        };
        Self {
            labels: (0..parts[0].labels.len()).map(label).collect(),
            keys: parts.iter().flat_map(|part| &part.keys).copied().collect(),
            ops: parts.iter().flat_map(|part| &part.ops).copied().collect(),
            rows: rows.expect("one table has one layout"),
            ..parts[0]
        }
    }

    pub fn filter(&self, keep: &[bool]) -> Self {
        fn kept<T: Copy>(items: &[T], keep: &[bool]) -> Vec<T> {
            items.iter().zip(keep).filter_map(|(item, keep)| keep.then_some(*item)).collect()
        }
        const FITS: &str = "the mask has one entry a row";
        let mask = BooleanArray::from(keep.to_vec());
        let rows = filter_record_batch(&self.rows, &mask).expect(FITS);
        let labels = self.labels.iter().map(|column| filter(column, &mask).expect(FITS)).collect();
        Self { keys: kept(&self.keys, keep), ops: kept(&self.ops, keep), rows, labels, ..*self }
    }
}

/// Every record read has exactly one of these outcomes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub applied: u64,
    /// A duplicate, or older than what is known for its key.
    pub superseded: u64,
    pub excluded: u64,
    /// A piece of a chunked record.
    pub parked: u64,
    pub dead_letter: u64,
    /// Its table had stopped. It is read again when that catches up, and is not counted again.
    #[serde(default)]
    pub deferred: u64,
}

impl Counts {
    pub fn by_outcome(&self) -> [(&'static str, u64); 6] {
        [
            ("applied", self.applied),
            ("superseded", self.superseded),
            ("excluded", self.excluded),
            ("parked", self.parked),
            ("dead_letter", self.dead_letter),
            ("deferred", self.deferred),
        ]
    }

    pub fn total(&self) -> u64 {
        self.by_outcome().iter().map(|(_, count)| count).sum()
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.applied += other.applied;
        self.superseded += other.superseded;
        self.excluded += other.excluded;
        self.parked += other.parked;
        self.dead_letter += other.dead_letter;
        self.deferred += other.deferred;
    }
}
