//! Applies `hash_columns` and `where` to a table. Both follow their columns through renames, and their table too.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    filter,
    mapping::column_of,
    settings::{Rules, partition_column},
};
use crate::{
    config::{Predicate, TableConfig},
    model::{Kind, KnownColumn, Lineage, SourceType, TableSchema},
};

/// `settings` have been resolved. The error begins with the setting that is at fault.
pub fn protect(
    table: &mut TableSchema,
    lineage: &Lineage,
    rules: &Rules,
    settings: &TableConfig,
) -> Result<(), String> {
    hash(table, lineage, rules, settings).map_err(|error| format!("hash_columns: {error}"))?;
    restrict(table, lineage, rules, settings).map_err(|error| format!("where: {error}"))
}

fn hash(
    table: &mut TableSchema,
    lineage: &Lineage,
    rules: &Rules,
    settings: &TableConfig,
) -> Result<(), String> {
    for (at, column) in table.columns.iter_mut().enumerate() {
        if !lineage.column(column.number).is_some_and(|known| rules.hashes(&known.called)) {
            continue;
        }
        let name = &column.name;
        let is_it = |text: &String| {
            [name, &column.sink_name].iter().any(|it| text[partition_column(text)].eq_ignore_ascii_case(it))
        };
        if table.key.contains(&at) {
            return Err(format!(
                "{name} is in the primary key, by whose values scans and `verify` find rows"
            ));
        }
        if settings.partition_by.iter().any(is_it) {
            return Err(format!(
                "{name} is in partition_by, and its hashes would make meaningless partitions"
            ));
        }
        if table.sort_by.iter().any(|key| key.column == column.sink_name) {
            return Err(format!(
                "{name} is in sort_by, and Iceberg could never drop it for another key's hashes"
            ));
        }
        if settings.lookback.as_ref().is_some_and(|lookback| lookback.column == *name) {
            return Err(format!(
                "{name} is the lookback's column, whose highest value the state store keeps"
            ));
        }
        let sql_type = std::mem::replace(&mut column.sql_type, "text".into());
        column.hashed = Some(SourceType { kind: std::mem::replace(&mut column.kind, Kind::Text), sql_type });
        table.privacy.hash_key.clone_from(&rules.config.hash_key);
    }
    Ok(())
}

fn restrict(
    table: &mut TableSchema,
    lineage: &Lineage,
    rules: &Rules,
    settings: &TableConfig,
) -> Result<(), String> {
    let mut conditions: Vec<_> = rules.conditions().cloned().collect();
    let mut predicate = match conditions.len() {
        0 => return Ok(()),
        1 => conditions.remove(0),
        _ => Predicate::All(conditions),
    };
    let mut places = BTreeMap::new();
    for name in predicate.columns_mut() {
        let known = meant_by(name, lineage).ok_or(format!("column {name} is gone"))?;
        let read =
            table.columns.iter().chain(&table.privacy.filter_only).position(|it| it.number == known.number);
        places.insert(name.clone(), read.unwrap_or(table.columns.len() + table.privacy.filter_only.len()));
        if read.is_none() {
            table.privacy.filter_only.push(column_of(known, known.name.clone(), settings));
        }
    }
    let filter =
        filter::compile(&predicate, &table.source_columns(), table.columns.len(), &|name| places[name])?;
    table.privacy.filter = Some(Arc::new(filter));
    Ok(())
}

/// The column that has the name now, or else the one that had it.
fn meant_by<'l>(name: &str, lineage: &'l Lineage) -> Option<&'l KnownColumn> {
    lineage.column_named(name).or_else(|| lineage.columns.iter().find(|column| column.called.contains(name)))
}
