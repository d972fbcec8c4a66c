//! Typed rows back to JSON: the flat line that Firehose gets, and a change record that can be replayed.

use std::fmt::Write;

use arrow_array::{Array, ArrayRef, RecordBatch, cast::AsArray};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    hashing::marked,
    json::{Object, read_object},
    layout::PASSED,
};
use crate::model::{
    Cell, Cells, Changes, Kind, Op, RESCUED_COLUMN, TableName, TableSchema, VERSION_COLUMN, Version,
    decimal_text, float_json,
};

/// Some changes, ready to be written row by row.
pub struct Flat<'a> {
    table: &'a TableSchema,
    ops: &'a [Op],
    cells: Vec<Cells<'a>>,
    labels: &'a [ArrayRef],
}

impl<'a> Flat<'a> {
    pub fn new(table: &'a TableSchema, changes: &'a Changes) -> Self {
        Self { table, ops: &changes.ops, cells: Cells::all(&changes.rows), labels: &changes.labels }
    }

    /// Only for [`Self::image`].
    pub fn of_rows(table: &'a TableSchema, rows: &'a RecordBatch) -> Self {
        Self { table, ops: &[], cells: Cells::all(rows), labels: &[] }
    }

    /// Firehose keeps a repeated `insert` as a second row, so `upserts` sends it as `update`.
    pub fn operation(&self, row: usize, upserts: bool) -> &'static str {
        match self.ops[row] {
            Op::Insert if !upserts => "insert",
            Op::Insert | Op::Update => "update",
            Op::Delete => "delete",
        }
    }

    /// One JSON object and a newline.
    pub fn line(&self, row: usize, upserts: bool) -> String {
        let table = self.table;
        let column = |at: usize| {
            (&*table.columns[at].sink_name, value(table.columns[at].kind, &self.cells[at].get(row)))
        };
        let mut fields = vec![
            ("_cdc_op", json!(self.operation(row, upserts)).to_string()),
            ("_cdc_table", json!(table.target.to_string()).to_string()),
            ("_cdc_key", object(table.key.iter().map(|&at| column(at)))),
            (VERSION_COLUMN, self.version(row).0.to_string()),
        ];
        fields.extend(self.present(row).map(column));
        fields.extend(self.rescued(row).map(|text| (RESCUED_COLUMN, json!(text).to_string())));
        object(fields) + "\n"
    }

    /// These columns of a row as DSQL would have sent them, with the rescued values that are of no column.
    pub fn image(&self, row: usize, columns: impl Iterator<Item = usize>) -> String {
        let rescued = self.rescued(row).unwrap_or_default();
        let mut originals = Object::default();
        read_object(&rescued, &mut originals).ok();
        let mut originals = originals.fields().to_vec();
        let mut fields = Vec::new();
        for (at, column) in columns.map(|at| (at, &self.table.columns[at])) {
            let original = originals.iter().position(|(name, _)| *name == column.sink_name);
            let hash_key = self.table.privacy.hash_key.as_ref().filter(|_| column.hashed.is_some());
            let wire = match (original, column.kind, self.cells[at].get(row), hash_key) {
                (Some(found), ..) => originals.remove(found).1.raw.to_owned(),
                (None, _, Cell::Text(hash), Some(key)) => marked(key, &hash),
                (None, Kind::Time | Kind::Timetz, Cell::Text(time), _) => micros_of_day(&time).to_string(),
                (None, kind, cell, _) => value(kind, &cell),
            };
            fields.push((&*column.name, wire));
        }
        fields.extend(originals.iter().map(|(name, value)| (&**name, value.raw.to_owned())));
        object(fields)
    }

    /// The change as DSQL would have sent it.
    pub fn record(&self, row: usize) -> Bytes {
        let mut image = self.image(row, self.present(row));
        if let Some(filter) = self.table.privacy.filter.as_ref().filter(|_| self.ops[row] != Op::Delete) {
            image.insert_str(image.len() - 1, &format!(r#","{PASSED}":"{}""#, filter.id));
        }
        let labels =
            self.labels.iter().map(|label| label.is_valid(row).then(|| label.as_string::<i32>().value(row)));
        envelope(&self.table.name, self.ops[row], self.version(row), &image, &labels.collect::<Vec<_>>())
    }

    fn present(&self, row: usize) -> impl Iterator<Item = usize> {
        (0..self.table.columns.len())
            .filter(move |at| self.ops[row] != Op::Delete || self.table.key.contains(at))
    }

    fn version(&self, row: usize) -> Version {
        let Cell::Int(nanos) = self.cells[self.table.version_at()].get(row) else { return Version(0) };
        Version(nanos)
    }

    fn rescued(&self, row: usize) -> Option<std::borrow::Cow<'a, str>> {
        if let Cell::Text(text) = self.cells[self.table.rescued_at()].get(row) { Some(text) } else { None }
    }
}

/// `labels` are one row of [`Changes::labels`].
pub fn envelope(table: &TableName, op: Op, version: Version, image: &str, labels: &[Option<&str>]) -> Bytes {
    let (op, side) = match op {
        Op::Insert => ("c", "after"),
        Op::Update => ("u", "after"),
        Op::Delete => ("d", "before"),
    };
    let mut source = json!({"ts_ns": version.0, "schema": table.schema, "table": table.table});
    if let Some(Some(id)) = labels.last() {
        source["txId"] = json!(id);
    }
    let transaction = match labels {
        [record, _] => format!(r#","transaction":{}"#, json!({"record_id": record})),
        _ => String::new(),
    };
    format!(r#"{{"type":"full","op":"{op}","{side}":{image},"source":{source}{transaction}}}"#).into()
}

/// Joins names and JSON texts.
pub fn object<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let mut text = String::from("{");
    for (name, value) in fields {
        let comma = if text.len() > 1 { "," } else { "" };
        write!(text, "{comma}{}:{value}", Value::from(name)).expect("a string takes any text");
    }
    text + "}"
}

/// JSON text in the forms that both DSQL and Firehose use.
pub fn value(kind: Kind, cell: &Cell) -> String {
    match (cell, kind) {
        (Cell::Null, _) => "null".into(),
        (Cell::Int(v), _) => v.to_string(),
        (Cell::Float(v), _) => float_json(*v),
        (Cell::Double(v), _) => float_json(*v),
        (Cell::Decimal(v), Kind::Decimal { scale, .. }) => format!("\"{}\"", decimal_text(*v, scale)),
        (Cell::Decimal(v), _) => format!("\"{v}\""),
        (Cell::Bool(v), _) => v.to_string(),
        (Cell::Bytes(v), _) => format!("\"{}\"", STANDARD.encode(v)),
        (Cell::Text(v), _) => json!(v).to_string(),
    }
}

fn micros_of_day(time: &str) -> i64 {
    let parts = time.split([':', '.']).map(|part| part.parse::<i64>().unwrap_or(0));
    parts.zip([3_600_000_000, 60_000_000, 1_000_000, 1]).map(|(count, unit)| count * unit).sum()
}
