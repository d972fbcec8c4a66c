//! What must exist before Firehose can deliver: the tables, their keys, the routing and the views.

use serde_json::json;

use crate::{
    config::FirehoseMode,
    database::{quoted, quoted_table},
    model::{Kind, RESCUED_COLUMN, TableName, TableSchema, VERSION_COLUMN},
    schema::Tables,
};

/// Each file's name and text.
pub fn files(tables: &Tables, mode: FirehoseMode) -> Vec<(&'static str, String)> {
    let each = |text: &dyn Fn(&TableSchema) -> String| {
        tables.mirrored.iter().map(|table| text(table)).collect::<Vec<_>>().join("\n")
    };
    let keys = tables.mirrored.iter().map(|table| {
        let key: Vec<_> = table.key_columns().map(|column| &column.sink_name).collect();
        json!({"database": table.target.schema, "table": table.target.table, "unique_keys": key})
    });
    let operation = if mode == FirehoseMode::Merge { "._cdc_op" } else { "\"insert\"" };
    let routing = format!(
        "{{destinationDatabaseName: (._cdc_table | split(\".\")[0]), destinationTableName: (._cdc_table | split(\".\")[1]), operation: {operation}}}"
    );
    let mode_name = if mode == FirehoseMode::Merge { "merge" } else { "append" };
    let variables = json!({"mode": mode_name, "routing_query": routing, "tables": keys.collect::<Vec<_>>()});
    let heading = "-- For Athena, one statement at a time. Put your own bucket in each LOCATION.\n\n";
    let mut files = vec![
        ("tables.sql", heading.to_owned() + &each(&|table| create_table(table, mode))),
        ("routing.auto.tfvars.json", format!("{variables:#}\n")),
    ];
    if mode == FirehoseMode::Append {
        files.push(("views.sql", each(&latest_per_key)));
    }
    files
}

fn create_table(table: &TableSchema, mode: FirehoseMode) -> String {
    let quoted = |name: &str| format!("`{}`", name.replace('`', "``"));
    let columns = table.columns.iter().map(|column| (&*column.sink_name, athena_type(column.kind)));
    let own = [(VERSION_COLUMN, "bigint"), (RESCUED_COLUMN, "string")]
        .into_iter()
        .chain((mode == FirehoseMode::Append).then_some(("_cdc_op", "string")));
    let lines: Vec<_> = columns
        .chain(own.map(|(name, kind)| (name, kind.into())))
        .map(|(name, kind)| format!("    {} {kind}", quoted(name)))
        .collect();
    let TableName { schema, table } = &table.target;
    format!(
        "CREATE DATABASE IF NOT EXISTS `{schema}`;\nCREATE TABLE `{schema}`.`{table}` (\n{}\n)\n\
         LOCATION 's3://BUCKET/{schema}/{table}'\nTBLPROPERTIES ('table_type' = 'ICEBERG');\n",
        lines.join(",\n")
    )
}

fn athena_type(kind: Kind) -> String {
    match kind {
        Kind::Decimal { precision, scale } => return format!("decimal({precision},{scale})"),
        Kind::Int => "int",
        Kind::Long | Kind::Interval => "bigint",
        Kind::Float => "float",
        Kind::Double => "double",
        Kind::Bool => "boolean",
        Kind::Bytes => "binary",
        Kind::Date => "date",
        Kind::Timestamp | Kind::Timestamptz => "timestamp",
        _ => "string",
    }
    .into()
}

fn latest_per_key(table: &TableSchema) -> String {
    let list = |names: Vec<&str>| names.into_iter().map(quoted).collect::<Vec<_>>().join(", ");
    let columns = list(
        table
            .columns
            .iter()
            .map(|column| &*column.sink_name)
            .chain([VERSION_COLUMN, RESCUED_COLUMN])
            .collect(),
    );
    let key = list(table.key_columns().map(|column| &*column.sink_name).collect());
    let view = TableName::new(&table.target.schema, format!("{}_latest", table.target.table));
    format!(
        "CREATE OR REPLACE VIEW {} AS\nSELECT {columns}\nFROM (\n    \
         SELECT *, row_number() OVER (PARTITION BY {key} ORDER BY \"{VERSION_COLUMN}\" DESC) AS \"_cdc_rank\"\n    FROM {}\n) AS ranked\n\
         WHERE \"_cdc_rank\" = 1 AND \"_cdc_op\" <> 'delete';\n",
        quoted_table(&view),
        quoted_table(&table.target)
    )
}
