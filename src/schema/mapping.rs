//! Gives a table and its columns their names in the sink.

use std::{collections::BTreeMap, sync::Arc};

use super::{Refusal, Tables, protection::protect, settings::Rules, types::classify};
use crate::{
    config::{CatalogConfig, Flavor, SinkConfig, TableConfig, nearest},
    model::{
        Column, Kind, KnownColumn, Lineage, Overlap, Privacy, RESCUED_COLUMN, SortKey, TableKind, TableName,
        TableSchema, VERSION_COLUMN,
    },
};

const POSTGRES_NAME_BYTES: usize = 63;

/// Each of them is refused, until [`Tables::favour_incumbents`] finds which had the target first.
pub fn refuse_shared_targets(tables: &mut Tables, sink: &SinkConfig) {
    let mut claims: BTreeMap<String, Vec<String>> = BTreeMap::new();
    if let SinkConfig::Postgres { .. } = sink {
        claims.insert("dsql_mirror.control".into(), vec!["the mirror's own table".into()]);
    }
    for table in tables.mirrored.iter().flat_map(TableSchema::in_sink) {
        claims.entry(as_stored(&table.target, sink).to_string()).or_default().push(claimant(table));
    }
    let clash = |table: &Arc<TableSchema>| {
        let own = claimant(table);
        let stored = as_stored(&table.target, sink);
        let other = claims[&stored.to_string()].iter().find(|other| **other != own)?;
        let why = if stored == table.target { "" } else { ", since PostgreSQL keeps 63 bytes of a name" };
        let (first, second) = (other.min(&own), other.max(&own));
        let setting = if table.is_history() { "history_target" } else { "target" };
        let name = table.name.to_string();
        Some(format!(
            "{first} and {second} would both be {stored}{why}; set {setting} under [table.{name:?}]"
        ))
    };
    tables.mirrored.retain(|table| {
        let Some(reason) = table.in_sink().rev().find_map(clash) else { return true };
        tables.refused.insert(table.name.clone(), Refusal { reason, contender: Some(table.clone()) });
        false
    });
}

fn claimant(table: &TableSchema) -> String {
    if table.is_history() { format!("the history of {}", table.name) } else { table.name.to_string() }
}

/// The error begins with the setting that is at fault.
pub fn map_table(name: &TableName, lineage: &Lineage, rules: &Rules) -> Result<TableSchema, String> {
    let (settings, sink) = (rules.resolve(lineage)?, &rules.config.sink);
    let fold = |name: &str| {
        if let SinkConfig::Postgres { .. } = sink { name.to_owned() } else { name.to_lowercase() }
    };
    let mut columns = Vec::new();
    let mut left_out = Vec::new();
    for known in &lineage.columns {
        let newest = newest_name(&known.name, &settings.renamed)?;
        if known.standing.is_mirrored() {
            columns.push(column_of(known, stored_name(&fold(newest), sink).to_owned(), &settings));
        } else {
            left_out.extend(names_by_setting(&known.name, &settings));
        }
    }
    let mut reserved = vec![VERSION_COLUMN, RESCUED_COLUMN];
    if let SinkConfig::Firehose(_) = sink {
        reserved.extend(["_cdc_op", "_cdc_table", "_cdc_key"]);
    }
    refuse_shared_names(&columns, reserved)?;
    let key = lineage.key.iter().filter_map(|number| lineage.column(*number)).map(|known| {
        let at = columns.iter().position(|column| column.number == known.number);
        at.ok_or(format!("exclude_columns: {} is in the primary key, which cannot be left out", known.name))
    });
    let key = key.collect::<Result<_, _>>()?;
    if let Some(lookback) = &settings.lookback {
        if lineage.key.is_empty() {
            return Err("lookback: needs a primary key to match rows by".into());
        }
        match (columns.iter().find(|column| column.name == lookback.column).map(|c| c.kind), lookback.overlap)
        {
            (Some(Kind::Timestamp | Kind::Timestamptz | Kind::Date), Overlap::Time(_)) => {}
            (Some(Kind::Int | Kind::Long), Overlap::Ids(_)) => {}
            _ => {
                return Err("lookback: needs a mirrored timestamp column and an overlap such as \"10m\", \
                            or an integer column and an overlap such as 1000"
                    .into());
            }
        }
    }
    let in_sink =
        |target: TableName| acceptable(TableName::new(fold(&target.schema), fold(&target.table)), sink);
    let mut table = TableSchema {
        id: name.id(),
        kind: TableKind::Current,
        target: in_sink(settings.target.clone().unwrap_or(name.clone())),
        history: None,
        name: name.clone(),
        identity: lineage.identity(),
        columns,
        key,
        left_out,
        has_column_list: rules.hides_columns(),
        privacy: Privacy::default(),
        partition_by: settings.partition_by.clone(),
        sort_by: Vec::new(),
        deletes: rules.config.deletes_of(name),
        lookback: settings.lookback.clone(),
    };
    table.sort_by = sort_keys(&table, &settings)?;
    protect(&mut table, lineage, rules, &settings)?;
    if settings.history == Some(true) {
        let beside = TableName::new(&table.target.schema, format!("{}_history", table.target.table));
        let history =
            table.history_in(settings.history_target.map_or(beside, in_sink), settings.keep_history);
        let own = history.columns[table.columns.len()..].iter().map(|column| column.sink_name.as_str());
        refuse_shared_names(&table.columns, own.collect())?;
        if !table.has_key() {
            table.target = history.target.clone();
        }
        table.history = Some(Arc::new(history));
    }
    Ok(table)
}

fn sort_keys(table: &TableSchema, settings: &TableConfig) -> Result<Vec<SortKey>, String> {
    let mut keys: Vec<SortKey> = Vec::new();
    for key in &settings.sort_by {
        let Some(column) = table.column_called(&key.column) else {
            let known: Vec<_> = table.columns.iter().map(|column| column.name.clone()).collect();
            let name = &key.column;
            return Err(format!("sort_by: there is no mirrored column {name}{}", hint(name, &known)));
        };
        // A second mention of a column changes no order.
        if keys.iter().all(|earlier| earlier.column != column.sink_name) {
            keys.push(SortKey { column: column.sink_name.clone(), ..*key });
        }
    }
    Ok(keys)
}

pub fn column_of(known: &KnownColumn, sink_name: String, settings: &TableConfig) -> Column {
    let (kind, sql_type) = classify(&known.sql_type);
    Column {
        name: known.name.clone(),
        sink_name,
        number: known.number,
        aliases: names_by_setting(&known.name, settings).split_off(1),
        sql_type,
        kind,
        hashed: None,
    }
}

fn refuse_shared_names(columns: &[Column], reserved: Vec<&str>) -> Result<(), String> {
    let mut taken: BTreeMap<_, _> =
        reserved.into_iter().map(|name| (name, "the mirror's own column")).collect();
    for column in columns {
        if let Some(other) = taken.insert(&column.sink_name, &column.name) {
            return Err(format!(
                "renamed: {} and {other} would both be column {}; give one another name, as renamed = {{ {:?} = \"{}_2\" }}",
                column.name, column.sink_name, column.name, column.sink_name
            ));
        }
    }
    Ok(())
}

/// The name, and then the others that `renamed` makes the same column.
pub fn names_by_setting(name: &str, settings: &TableConfig) -> Vec<String> {
    let renamed = &settings.renamed;
    let newest = newest_name(name, renamed).unwrap_or(name);
    let older = renamed.keys().map(String::as_str).filter(|old| newest_name(old, renamed) == Ok(newest));
    let others = [newest].into_iter().chain(older).filter(|other| *other != name);
    [name].into_iter().chain(others).map(str::to_owned).collect()
}

fn newest_name<'a>(name: &'a str, renamed: &'a BTreeMap<String, String>) -> Result<&'a str, String> {
    let chain = std::iter::successors(Some(name), |name| renamed.get(*name).map(String::as_str));
    let newest = chain.take(renamed.len() + 1).last().unwrap_or(name);
    if renamed.contains_key(newest) {
        Err(format!("renamed: {name} is renamed in a circle"))
    } else {
        Ok(newest)
    }
}

/// PostgreSQL cuts a longer name short without an error.
fn stored_name<'a>(name: &'a str, sink: &SinkConfig) -> &'a str {
    match sink {
        SinkConfig::Postgres { .. } => &name[..name.floor_char_boundary(POSTGRES_NAME_BYTES)],
        _ => name,
    }
}

fn as_stored(target: &TableName, sink: &SinkConfig) -> TableName {
    TableName::new(stored_name(&target.schema, sink), stored_name(&target.table, sink))
}

/// AWS's catalogs take only `[a-z0-9_]`, not starting with `_`, and keep `aws` for themselves.
fn acceptable(name: TableName, sink: &SinkConfig) -> TableName {
    let on_aws = match sink {
        SinkConfig::Iceberg(iceberg) => {
            sink.is_s3_tables()
                || matches!(&iceberg.catalog, CatalogConfig::Rest(r) if r.flavor == Flavor::Glue)
        }
        SinkConfig::Firehose(_) => true,
        SinkConfig::Postgres { .. } => false,
    };
    let plain = |text: &str, reserved: bool| {
        let text = text.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        if reserved || text.starts_with('_') { format!("x{text}") } else { text }
    };
    if on_aws {
        TableName::new(plain(&name.schema, name.schema.starts_with("aws")), plain(&name.table, false))
    } else {
        name
    }
}

pub fn hint(typed: &str, known: &[String]) -> String {
    nearest(typed, known.iter().map(String::as_str))
        .map(|name| format!("; did you mean {name}?"))
        .unwrap_or_default()
}
