//! A typed value as text that PostgreSQL reads back exactly, and that people can read.

use chrono::{DateTime, Datelike};

use crate::model::{Cell, DAY_MICROS, Kind, decimal_text};

/// None for a null.
pub fn literal(kind: Kind, cell: &Cell) -> Option<String> {
    Some(match (cell, kind) {
        (Cell::Null, _) => return None,
        (Cell::Int(days), Kind::Date) => moment(days.saturating_mul(DAY_MICROS), ""),
        (Cell::Int(micros), Kind::Timestamp) => moment(*micros, " %H:%M:%S%.f"),
        (Cell::Int(micros), Kind::Timestamptz) => moment(*micros, " %H:%M:%S%.f+00"),
        (Cell::Int(micros), Kind::Interval) => format!("{micros} microseconds"),
        (Cell::Int(number), _) => number.to_string(),
        (Cell::Float(number), _) => format!("{number:?}"),
        (Cell::Double(number), _) => format!("{number:?}"),
        (Cell::Decimal(number), Kind::Decimal { scale, .. }) => decimal_text(*number, scale),
        (Cell::Decimal(number), _) => number.to_string(),
        (Cell::Bool(value), _) => value.to_string(),
        (Cell::Bytes(bytes), _) => {
            bytes.iter().fold("\\x".into(), |text, byte| text + &format!("{byte:02x}"))
        }
        (Cell::Text(time), Kind::Timetz) => format!("{time}+00"),
        (Cell::Text(text), _) => text.to_string(),
    })
}

fn moment(micros: i64, time_format: &str) -> String {
    let Some(moment) = DateTime::from_timestamp_micros(micros) else { return micros.to_string() };
    let (is_ad, year) = moment.year_ce();
    format!(
        "{year:04}{}{}{}",
        moment.format("-%m-%d"),
        moment.format(time_format),
        if is_ad { "" } else { " BC" }
    )
}
