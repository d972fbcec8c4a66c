//! Decides which tables and columns are mirrored, and under which names.

use std::{collections::BTreeMap, sync::Arc};

use super::{Refusal, SourceTable, Tables, types::classify};
use crate::{
    config::{CatalogConfig, Config, Flavor, SinkConfig, TableConfig, nearest},
    model::{Column, Kind, Overlap, RESCUED_COLUMN, TableName, TableSchema, VERSION_COLUMN},
};

const POSTGRES_NAME_BYTES: usize = 63;

/// Fails only for what concerns no single table. A table that cannot be mirrored is refused alone.
pub fn map(source: Vec<SourceTable>, config: &Config) -> Result<Tables, String> {
    let known: Vec<_> = source.iter().map(|table| table.name.to_string()).collect();
    // A mistyped name would leave its column list unapplied.
    if let Some(name) = config.tables.keys().map(ToString::to_string).find(|name| !known.contains(name)) {
        return Err(format!("table.{name:?}: the schema has no such table{}", hint(&name, &known)));
    }
    for pattern in config.filter.unmatched(&known) {
        tracing::warn!("tables.include: {pattern} matches no table{}", hint(pattern, &known));
    }
    let watermarks = config.database.as_ref().and_then(|database| database.watermark_table.clone());
    let wanted =
        source.into_iter().filter(|t| config.filter.admits(&t.name) && Some(&t.name) != watermarks.as_ref());
    let (keyless, keyed): (Vec<_>, Vec<_>) = wanted.partition(|table| table.key.is_empty());
    if keyed.is_empty() && config.schema.is_some() {
        return Err(match (known.is_empty(), keyless.is_empty()) {
            (true, _) => "the schema has no CREATE TABLE statement".into(),
            (_, true) => "tables.include and tables.exclude leave no table to mirror".into(),
            _ => "no table has a primary key, so there is nothing to mirror".into(),
        });
    }
    let mut tables = Tables {
        mirrored: Vec::new(),
        refused: BTreeMap::new(),
        keyless: keyless.into_iter().map(|table| table.name).collect(),
        watermarks,
        filter: config.filter.clone(),
    };
    for table in keyed {
        let name = table.name.clone();
        let settings = config.tables.get(&name).cloned().unwrap_or_default();
        match map_table(table, settings, &config.sink) {
            Ok(table) => tables.mirrored.push(Arc::new(table)),
            Err(error) => {
                let reason = format!("table.{:?}.{error}", name.to_string());
                tables.refused.insert(name, Refusal { reason, contender: None });
            }
        }
    }
    refuse_shared_targets(&mut tables, &config.sink);
    Ok(tables)
}

/// Each of them is refused, until [`Tables::favour_incumbents`] finds which had the target first.
fn refuse_shared_targets(tables: &mut Tables, sink: &SinkConfig) {
    let mut claims: BTreeMap<String, Vec<String>> = BTreeMap::new();
    if let SinkConfig::Postgres { .. } = sink {
        claims.insert("dsql_mirror.control".into(), vec!["the mirror's own table".into()]);
    }
    for table in &tables.mirrored {
        claims.entry(as_stored(&table.target, sink).to_string()).or_default().push(table.name.to_string());
    }
    tables.mirrored.retain(|table| {
        let name = table.name.to_string();
        let stored = as_stored(&table.target, sink);
        let Some(other) = claims[&stored.to_string()].iter().find(|other| **other != name) else {
            return true;
        };
        let why = if stored == table.target { "" } else { ", since PostgreSQL keeps 63 bytes of a name" };
        let (first, second) = (other.min(&name), other.max(&name));
        let reason =
            format!("{first} and {second} would both be {stored}{why}; set target under [table.{name:?}]");
        tables.refused.insert(table.name.clone(), Refusal { reason, contender: Some(table.clone()) });
        false
    });
}

fn map_table(source: SourceTable, settings: TableConfig, sink: &SinkConfig) -> Result<TableSchema, String> {
    let fold = |name: &str| {
        if let SinkConfig::Postgres { .. } = sink { name.to_owned() } else { name.to_lowercase() }
    };
    let mut columns = Vec::new();
    for (name, declared) in &source.columns {
        let newest = newest_name(name, &settings.renamed)?;
        let mut aliases = vec![newest.to_owned()];
        aliases.extend(
            settings.renamed.keys().filter(|old| newest_name(old, &settings.renamed) == Ok(newest)).cloned(),
        );
        aliases.retain(|alias| alias != name);
        let (kind, sql_type) = classify(declared);
        let formerly =
            source.renames.iter().filter(|(_, new)| new == name).map(|(old, _)| old.clone()).collect();
        columns.push(Column {
            name: name.clone(),
            sink_name: stored_name(&fold(newest), sink).to_owned(),
            aliases,
            formerly,
            sql_type,
            kind,
        });
    }
    let names_of = |column: &Column| [column.name.clone()].into_iter().chain(column.aliases.clone());
    let known: Vec<_> = columns.iter().flat_map(names_of).collect();
    let listed = settings.include_columns.as_ref().or(settings.exclude_columns.as_ref());
    let list_key = if settings.include_columns.is_some() { "include_columns" } else { "exclude_columns" };
    let mentioned = listed.into_iter().flatten().map(|name| (list_key, name));
    for (key, name) in mentioned.chain(settings.renamed.keys().map(|name| ("renamed", name))) {
        if !known.contains(name) {
            return Err(format!("{key}: there is no column {name}{}", hint(name, &known)));
        }
    }

    let is_listed =
        |column: &Column| listed.is_some_and(|list| names_of(column).any(|name| list.contains(&name)));
    let (columns, left_out): (Vec<_>, Vec<_>) =
        columns.into_iter().partition(|column| match settings.include_columns {
            Some(_) => is_listed(column) || source.key.contains(&column.name),
            None => !is_listed(column),
        });
    let mut taken =
        BTreeMap::from([VERSION_COLUMN, RESCUED_COLUMN].map(|name| (name, "the mirror's own column")));
    if let SinkConfig::Firehose(_) = sink {
        taken.extend(["_cdc_op", "_cdc_table", "_cdc_key"].map(|name| (name, "the mirror's own field")));
    }
    for column in &columns {
        if let Some(other) = taken.insert(&column.sink_name, &column.name) {
            return Err(format!(
                "renamed: {} and {other} would both be column {}; give one another name, as renamed = {{ {:?} = \"{}_2\" }}",
                column.name, column.sink_name, column.name, column.sink_name
            ));
        }
    }
    let key = source.key.iter().map(|name| {
        let at = columns.iter().position(|column| column.name == *name);
        at.ok_or(format!("exclude_columns: {name} is in the primary key, which cannot be left out"))
    });
    let key = key.collect::<Result<_, _>>()?;
    if let Some(lookback) = &settings.lookback {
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
    let target = settings.target.unwrap_or(source.name.clone());
    Ok(TableSchema {
        id: source.name.id(),
        target: acceptable(TableName::new(fold(&target.schema), fold(&target.table)), sink),
        name: source.name,
        columns,
        key,
        left_out: left_out.iter().flat_map(names_of).collect(),
        has_column_list: listed.is_some(),
        partition_by: settings.partition_by,
        lookback: settings.lookback,
    })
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

pub(super) fn hint(typed: &str, known: &[String]) -> String {
    nearest(typed, known.iter().map(String::as_str))
        .map(|name| format!("; did you mean {name}?"))
        .unwrap_or_default()
}
