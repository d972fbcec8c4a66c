//! Values as people type them, and as PostgreSQL prints them.

use std::sync::Arc;

use arrow_array::{
    ArrayRef,
    timezone::Tz,
    types::{Date32Type, Time64MicrosecondType},
};
use arrow_cast::parse::{Parser, string_to_datetime};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use super::{columns_of, flat};
use crate::model::{Kind, TableSchema, Time};

/// A time without a zone is in UTC.
pub fn moment(text: &str) -> Option<Time> {
    let utc: Tz = "+00:00".parse().expect("it is an offset");
    string_to_datetime(&utc, text.trim()).ok().map(|time| time.to_utc())
}

/// The JSON that DSQL would send for this text.
fn on_the_wire(kind: Kind, text: &str) -> Option<String> {
    let trimmed = text.trim();
    let value = match kind {
        Kind::Int | Kind::Long => json!(trimmed.parse::<i64>().ok()?),
        Kind::Interval => json!(trimmed.strip_suffix(" microseconds")?.parse::<i64>().ok()?),
        Kind::Float | Kind::Double => match trimmed.parse::<f64>().ok()? {
            number if number.is_finite() => json!(number),
            number => return Some(crate::model::float_json(number)),
        },
        Kind::Bool => match &*trimmed.to_lowercase() {
            "t" | "true" => json!(true),
            "f" | "false" => json!(false),
            _ => return None,
        },
        Kind::Bytes => json!(STANDARD.encode(hex::decode(trimmed.strip_prefix("\\x")?).ok()?)),
        Kind::Date => json!(Date32Type::parse(trimmed)?),
        Kind::Timestamp | Kind::Timestamptz => json!(moment(trimmed)?.timestamp_micros()),
        Kind::Time | Kind::Timetz => json!(Time64MicrosecondType::parse(trimmed.trim_end_matches("+00"))?),
        Kind::Uuid => json!(uuid::Uuid::try_parse(trimmed).ok()?.to_string()),
        Kind::Decimal { .. } | Kind::WideNumeric { .. } => json!(trimmed),
        Kind::Char | Kind::Text | Kind::Json | Kind::Jsonb | Kind::Other => json!(text),
    };
    Some(value.to_string())
}

/// One row of the table's key columns, in key order.
pub fn key(table: &Arc<TableSchema>, values: &[String]) -> Result<Vec<ArrayRef>, String> {
    let mut fields = Vec::new();
    for (column, text) in table.key_columns().zip(values) {
        let wire = on_the_wire(column.kind, text);
        let wire =
            wire.ok_or(format!("key column {} of {} needs a {}", column.name, table.name, column.sql_type))?;
        fields.push((column.name.as_str(), wire));
    }
    let columns = columns_of(table, &flat::object(fields))?;
    Ok(table.key.iter().map(|&at| columns[at].clone()).collect())
}
