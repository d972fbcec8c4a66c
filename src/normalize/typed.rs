//! A key as people type it, and as PostgreSQL prints it.

use std::sync::Arc;

use arrow_array::ArrayRef;
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use super::{columns_of, flat};
use crate::model::{Kind, Privacy, Scalar, TableSchema, float_json};

/// The JSON that DSQL would send for this text.
fn on_the_wire(kind: Kind, text: &str) -> Option<String> {
    let value = match (kind, Scalar::parse(kind, text)?) {
        (Kind::Decimal { .. } | Kind::WideNumeric { .. }, _) => json!(text.trim()),
        (Kind::Bool, Scalar::Int(truth)) => json!(truth == 1),
        (_, Scalar::Int(number)) => json!(number),
        (_, Scalar::Float(number)) => return Some(float_json(number)),
        (_, Scalar::Text(text)) => json!(text),
        (_, Scalar::Bytes(bytes)) => json!(STANDARD.encode(bytes)),
        (_, Scalar::Null | Scalar::Number(_)) => return None,
    };
    Some(value.to_string())
}

/// One row of the table's key columns, in key order.
pub fn key(table: &TableSchema, values: &[String]) -> Result<Vec<ArrayRef>, String> {
    let mut fields = Vec::new();
    for (column, text) in table.key_columns().zip(values) {
        let wire = on_the_wire(column.kind, text);
        let wire =
            wire.ok_or(format!("key column {} of {} needs a {}", column.name, table.name, column.sql_type))?;
        fields.push((column.name.as_str(), wire));
    }
    let columns = columns_of(
        &Arc::new(TableSchema { privacy: Privacy::default(), ..table.clone() }),
        &flat::object(fields),
    )?;
    Ok(table.key.iter().map(|&at| columns[at].clone()).collect())
}
