//! A KEY on the command line: one value, or several as `7,42` or `["a,b","c"]`.

use arrow_array::ArrayRef;
use serde_json::value::RawValue;

use crate::{
    model::{Stop, TableSchema},
    normalize::typed,
};

pub fn values(table: &TableSchema, text: &str) -> Vec<String> {
    match serde_json::from_str::<Vec<&RawValue>>(text) {
        Ok(values) => values
            .iter()
            .map(|value| serde_json::from_str(value.get()).unwrap_or(value.get().to_owned()))
            .collect(),
        Err(_) if table.key.len() == 1 => vec![text.to_owned()],
        Err(_) => text.split(',').map(str::to_owned).collect(),
    }
}

/// One row of the table's key columns.
pub fn whole(table: &TableSchema, text: &str) -> Result<Vec<ArrayRef>, Stop> {
    if !table.has_key() {
        return Err(Stop::Usage(format!("{} has no primary key", table.name)));
    }
    let values = values(table, text);
    if values.len() != table.key.len() {
        let names: Vec<_> = table.key_columns().map(|column| column.name.as_str()).collect();
        return Err(Stop::Usage(format!(
            "the key of {} is ({}), and {} values were given",
            table.name,
            names.join(", "),
            values.len()
        )));
    }
    typed::key(table, &values).map_err(Stop::Usage)
}
