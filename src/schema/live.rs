//! Reads tables from a database's catalog, using only the parts that DSQL has.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};

use super::{SourceTable, types::classify};
use crate::{
    database::{Database, quoted, quoted_table},
    model::TableName,
};

// The key comes from the constraint: in DSQL the key's index includes every column.
const COLUMNS: &str = "
    SELECT n.nspname::text, c.relname::text, a.attname::text, a.atttypid,
           format_type(a.atttypid, a.atttypmod), a.attnum, k.conkey
    FROM pg_class c
    JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    LEFT JOIN pg_constraint k ON k.conrelid = c.oid AND k.contype = 'p'
    WHERE c.relkind = 'r' AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'sys', 'dsql_mirror')
    ORDER BY c.oid, a.attnum";
const DOMAINS: &str =
    "SELECT oid, typbasetype, format_type(typbasetype, typtypmod) FROM pg_type WHERE typtype = 'd'";

pub async fn read_live(database: &Database) -> Result<Vec<SourceTable>> {
    let domains = database.query(DOMAINS, &[]).await.context("cannot read the database's schema")?;
    let domains: HashMap<u32, (u32, String)> =
        domains.iter().map(|r| (r.get(0), (r.get(1), r.get(2)))).collect();
    let mut tables = BTreeMap::new();
    for row in database.query(COLUMNS, &[]).await.context("cannot read the database's schema")? {
        let name = TableName::new(row.get::<_, String>(0), row.get::<_, String>(1));
        let (column, number): (String, i16) = (row.get(2), row.get(5));
        let key = row.get::<_, Option<Vec<i16>>>(6).unwrap_or_default();
        let mut sql_type = &(row.get(3), row.get(4));
        while let Some(base) = domains.get(&sql_type.0) {
            sql_type = base;
        }
        let empty = || SourceTable {
            name: name.clone(),
            columns: Vec::new(),
            renames: Vec::new(),
            key: vec![String::new(); key.len()],
        };
        let table = tables.entry(name.clone()).or_insert_with(empty);
        if let Some(at) = key.iter().position(|&n| n == number) {
            table.key[at].clone_from(&column);
        }
        table.columns.push((column, classify(&sql_type.1).1));
    }
    Ok(tables.into_values().collect())
}

pub fn to_ddl(table: &SourceTable) -> String {
    let mut lines: Vec<_> =
        table.columns.iter().map(|(name, kind)| format!("{} {kind}", quoted(name))).collect();
    if !table.key.is_empty() {
        let key: Vec<_> = table.key.iter().map(|name| quoted(name)).collect();
        lines.push(format!("PRIMARY KEY ({})", key.join(", ")));
    }
    format!("CREATE TABLE {} (\n    {}\n);\n", quoted_table(&table.name), lines.join(",\n    "))
}
