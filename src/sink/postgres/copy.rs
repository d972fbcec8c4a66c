//! Rows in `COPY`'s binary format. Types whose binary form is intricate travel as text, and are
//! cast by the merge.

use bytes::BufMut;

use crate::{
    database::{images::EPOCH_DAYS, literal::literal},
    model::{Cell, Cells, DAY_MICROS, Kind, TableSchema},
};

pub const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
pub const TRAILER: &[u8] = &[0xff, 0xff];

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Delete,
    Update,
    Insert,
}

pub fn staged_type(kind: Kind) -> &'static str {
    match kind {
        Kind::Int | Kind::Long => "bigint",
        Kind::Float => "real",
        Kind::Double => "double precision",
        Kind::Bool => "boolean",
        Kind::Bytes => "bytea",
        Kind::Date => "date",
        Kind::Timestamp => "timestamp",
        Kind::Timestamptz => "timestamptz",
        Kind::Interval => "interval",
        _ => "text",
    }
}

/// Writes the action, the columns, the version and the rescued values. Returns how many values
/// it had to rescue.
pub fn row(
    table: &TableSchema,
    cells: &[Cells],
    row: usize,
    action: Action,
    version: i64,
    out: &mut Vec<u8>,
) -> u64 {
    out.put_i16(table.columns.len() as i16 + 3);
    field(Kind::Long, &Cell::Int(action as i64), out);
    let (mut rescued, mut count) = (cells[table.rescued_at()].get(row), 0);
    for (column, cells) in table.columns.iter().zip(cells) {
        match cells.get(row) {
            // The one value that would fail the COPY itself.
            Cell::Text(text) if text.contains('\0') => {
                let entry = format!("{}:{}}}", serde_json::json!(column.sink_name), serde_json::json!(text));
                let earlier = if let Cell::Text(object) = &rescued {
                    format!("{},", &object[..object.len() - 1])
                } else {
                    "{".into()
                };
                (rescued, count) = (Cell::Text((earlier + &entry).into()), count + 1);
                field(column.kind, &Cell::Null, out);
            }
            cell => field(column.kind, &cell, out),
        }
    }
    field(Kind::Long, &Cell::Int(version), out);
    field(Kind::Text, &rescued, out);
    count
}

fn field(kind: Kind, cell: &Cell, out: &mut Vec<u8>) {
    let mut put = |bytes: &[u8]| {
        out.put_i32(bytes.len() as i32);
        out.put_slice(bytes);
    };
    match (cell, kind) {
        (Cell::Null, _) => out.put_i32(-1),
        (Cell::Int(days), Kind::Date) => put(&((days - EPOCH_DAYS) as i32).to_be_bytes()),
        (Cell::Int(micros), Kind::Timestamp | Kind::Timestamptz) => {
            put(&(micros - EPOCH_DAYS * DAY_MICROS).to_be_bytes())
        }
        // Microseconds, then no days and no months.
        (Cell::Int(micros), Kind::Interval) => put([micros.to_be_bytes(), [0; 8]].as_flattened()),
        (Cell::Int(number), _) => put(&number.to_be_bytes()),
        (Cell::Float(number), _) => put(&number.to_be_bytes()),
        (Cell::Double(number), _) => put(&number.to_be_bytes()),
        (Cell::Bool(value), _) => put(&[u8::from(*value)]),
        (Cell::Bytes(bytes), _) => put(bytes),
        (Cell::Decimal(_), _) | (_, Kind::Timetz) => put(literal(kind, cell).unwrap_or_default().as_bytes()),
        (Cell::Text(text), _) => put(text.as_bytes()),
    }
}
