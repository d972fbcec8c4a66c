//! Reads tables from a database's catalog, using only the parts that DSQL has.

use std::{
    collections::{BTreeMap, HashMap},
    time::SystemTime,
};

use anyhow::{Context, Result};

use super::{Catalog, CatalogOrigin, SourceColumn, SourceTable, types::classify};
use crate::{
    database::{Database, quoted, quoted_table},
    model::{ColumnNumber, TableName, Version},
};

// The key comes from the constraint: in DSQL the key's index includes every column.
const COLUMNS: &str = "
    SELECT n.nspname::text, c.relname::text, a.attname::text, a.atttypid,
           format_type(a.atttypid, a.atttypmod), a.attnum, k.conkey, c.oid, c.relnatts
    FROM pg_class c
    JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    LEFT JOIN pg_constraint k ON k.conrelid = c.oid AND k.contype = 'p'
    WHERE c.relkind = 'r' AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'sys', 'dsql_mirror')
    ORDER BY c.oid, a.attnum";
const DOMAINS: &str =
    "SELECT oid, typbasetype, format_type(typbasetype, typtypmod) FROM pg_type WHERE typtype = 'd'";

pub async fn read_live(database: &Database) -> Result<Catalog> {
    let read = async {
        let tables = read_tables(database).await?;
        let now: SystemTime =
            database.query("SELECT now()", &[]).await?.first().context("no row")?.try_get(0)?;
        anyhow::Ok(Catalog { tables, origin: CatalogOrigin::Live { read_at: Version::at(now.into()) } })
    };
    read.await.context("cannot read the database's schema")
}

async fn read_tables(database: &Database) -> Result<Vec<SourceTable>> {
    let domains = database.query(DOMAINS, &[]).await?;
    let domains: HashMap<u32, (u32, String)> =
        domains.iter().map(|r| (r.get(0), (r.get(1), r.get(2)))).collect();
    let mut tables = BTreeMap::new();
    for row in database.query(COLUMNS, &[]).await? {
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
            oid: row.get(7),
            last_number: ColumnNumber(row.get::<_, i16>(8).into()),
            namings: Vec::new(),
            key: vec![String::new(); key.len()],
        };
        let table = tables.entry(name.clone()).or_insert_with(empty);
        if let Some(at) = key.iter().position(|&n| n == number) {
            table.key[at].clone_from(&column);
        }
        let number = ColumnNumber(number.into());
        table.last_number = table.last_number.max(number);
        table.columns.push(SourceColumn { number, name: column, sql_type: classify(&sql_type.1).1 });
    }
    Ok(tables.into_values().collect())
}

pub fn to_ddl(table: &SourceTable) -> String {
    let mut lines: Vec<_> =
        table.columns.iter().map(|column| format!("{} {}", quoted(&column.name), column.sql_type)).collect();
    if !table.key.is_empty() {
        let key: Vec<_> = table.key.iter().map(|name| quoted(name)).collect();
        lines.push(format!("PRIMARY KEY ({})", key.join(", ")));
    }
    format!("CREATE TABLE {} (\n    {}\n);\n", quoted_table(&table.name), lines.join(",\n    "))
}
