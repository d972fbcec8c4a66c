//! Creates and extends the sink's tables. Of the source's constraints only the key is copied,
//! because changes arrive in an order that could break any other.

use anyhow::{Result, bail};
use tokio_postgres::{GenericClient, Transaction};

use crate::{
    database::{Database, explain, quoted, quoted_table},
    model::{RESCUED_COLUMN, Stop, TableSchema, VERSION_COLUMN},
    sink::fit::Existing,
};

/// The owner is kept in the table's comment, so that it goes when the table does.
const OWNED_BY: &str = "dsql-mirror ";
const OWN_COLUMNS: [(&str, &str); 2] = [(VERSION_COLUMN, "bigint"), (RESCUED_COLUMN, "text")];

pub async fn existing(client: &(impl GenericClient + Sync), table: &TableSchema) -> Result<Option<Existing>> {
    let sql = "SELECT a.attname::text, format_type(a.atttypid, a.atttypmod), array_position(k.conkey, a.attnum),
                      obj_description(a.attrelid, 'pg_class')
               FROM pg_attribute a LEFT JOIN pg_constraint k ON k.conrelid = a.attrelid AND k.contype = 'p'
               WHERE a.attrelid = to_regclass($1) AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = ''
               ORDER BY 3, a.attnum";
    let name = quoted_table(&table.target);
    let rows = client.query(sql, &[&name]).await.map_err(explain)?;
    let Some(first) = rows.first() else { return Ok(None) };
    let has_rows =
        client.query_one(&format!("SELECT EXISTS (SELECT FROM {name})"), &[]).await.map_err(explain)?.get(0);
    let owner =
        first.get::<_, Option<&str>>(3).and_then(|comment| comment.strip_prefix(OWNED_BY)).map(str::to_owned);
    if owner.is_none() && has_constraints(client, table).await? {
        let (target, advice) = (&table.target, table.new_target_advice());
        bail!(Stop::Usage(format!(
            "sink table {target} has constraints besides its key, which unordered changes would break. {advice}"
        )));
    }
    Ok(Some(Existing {
        columns: rows.iter().map(|row| (row.get(0), row.get(1))).collect(),
        key: Some(
            rows.iter().filter(|row| row.get::<_, Option<i32>>(2).is_some()).map(|row| row.get(0)).collect(),
        ),
        owner,
        has_rows,
    }))
}

pub async fn has_constraints(client: &(impl GenericClient + Sync), table: &TableSchema) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pg_constraint WHERE contype IN ('c', 'f', 'x') AND to_regclass($1) IN (conrelid, confrelid))
                   OR EXISTS (SELECT FROM pg_index WHERE indrelid = to_regclass($1) AND indisunique AND NOT indisprimary)
                   OR EXISTS (SELECT FROM pg_attribute a LEFT JOIN pg_constraint k ON k.conrelid = a.attrelid AND k.contype = 'p'
                              WHERE a.attrelid = to_regclass($1) AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = ''
                                AND a.attnotnull AND array_position(k.conkey, a.attnum) IS NULL)";
    Ok(client.query_one(sql, &[&quoted_table(&table.target)]).await.map_err(explain)?.get(0))
}

/// Whether the constraint is the table's primary key.
pub async fn is_key(database: &Database, table: &TableSchema, constraint: &str) -> Result<bool> {
    let sql =
        "SELECT FROM pg_constraint WHERE conrelid = to_regclass($1) AND contype = 'p' AND conname::text = $2";
    Ok(!database.query(sql, &[quoted_table(&table.target), constraint.into()]).await?.is_empty())
}

pub fn fit(existing: &Existing, table: &TableSchema, mirror: &str) -> Result<Vec<Option<usize>>> {
    Ok(existing.fit(table, mirror, |column| column.sql_type.clone(), str::to_owned)?)
}

/// Returns the table's columns that the source no longer has.
pub async fn prepare(
    transaction: &Transaction<'_>,
    table: &TableSchema,
    mirror: &str,
) -> Result<Vec<String>> {
    let (name, mut statements, mut extra) = (quoted_table(&table.target), Vec::new(), Vec::new());
    let wanted =
        table.columns.iter().map(|column| (&*column.sink_name, &*column.sql_type)).chain(OWN_COLUMNS);
    let existing = existing(transaction, table).await?;
    match &existing {
        None => {
            let columns: Vec<_> = wanted.map(|(name, kind)| format!("{} {kind}", quoted(name))).collect();
            let key: Vec<_> = table.key_columns().map(|column| quoted(&column.sink_name)).collect();
            // Room in each page lets most updates leave the key's index alone.
            statements.push(format!(
                "CREATE TABLE {name} ({}, PRIMARY KEY ({})) WITH (fillfactor = 70)",
                columns.join(", "),
                key.join(", ")
            ));
        }
        Some(existing) => {
            let mut places = fit(existing, table, mirror)?;
            places.extend(
                OWN_COLUMNS.map(|(own, _)| existing.columns.iter().position(|(name, _)| name == own)),
            );
            for ((column, kind), at) in wanted.zip(&places) {
                match at.map(|at| &existing.columns[at].0) {
                    None => {
                        statements.push(format!("ALTER TABLE {name} ADD COLUMN {} {kind}", quoted(column)))
                    }
                    Some(old) if old != column => statements.push(format!(
                        "ALTER TABLE {name} RENAME {} TO {}",
                        quoted(old),
                        quoted(column)
                    )),
                    Some(_) => {}
                }
            }
            let unused = existing.columns.iter().enumerate().filter(|(at, _)| !places.contains(&Some(*at)));
            extra.extend(unused.map(|(_, (name, _))| name.clone()));
        }
    }
    if existing.is_none_or(|existing| existing.owner.is_none()) {
        statements.push(format!("COMMENT ON TABLE {name} IS '{OWNED_BY}{}'", mirror.replace('\'', "''")));
    }
    transaction.batch_execute(&statements.join(";")).await.map_err(explain)?;
    Ok(extra)
}
