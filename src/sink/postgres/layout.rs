//! Creates and reshapes the sink's tables. Of the source's constraints only the key is copied,
//! because changes arrive in an order that could break any other.

use anyhow::{Result, bail};
use tokio_postgres::{GenericClient, Transaction};

use super::{
    owners::{self, Ownership},
    purging,
};
use crate::{
    database::{Database, explain, quoted, quoted_table},
    model::{RESCUED_COLUMN, Stop, TableSchema, VERSION_COLUMN},
    sink::{
        Terms,
        fit::{Dialect, Existing, Provenance, Reshaping},
    },
};

pub const DIALECT: Dialect = Dialect { type_of: |column| column.sql_type.clone(), fold: str::to_owned };
const OWN_COLUMNS: [(&str, &str); 2] = [(VERSION_COLUMN, "bigint"), (RESCUED_COLUMN, "text")];

pub async fn existing(client: &(impl GenericClient + Sync), table: &TableSchema) -> Result<Option<Existing>> {
    let sql = "SELECT a.attname::text, format_type(a.atttypid, a.atttypmod), array_position(k.conkey, a.attnum)
               FROM pg_attribute a LEFT JOIN pg_constraint k ON k.conrelid = a.attrelid AND k.contype = 'p'
               WHERE a.attrelid = to_regclass($1) AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = ''
               ORDER BY 3, a.attnum";
    let name = quoted_table(&table.target);
    let rows = client.query(sql, &[&name]).await.map_err(explain)?;
    if rows.is_empty() {
        return Ok(None);
    }
    let has_rows =
        client.query_one(&format!("SELECT EXISTS (SELECT FROM {name})"), &[]).await.map_err(explain)?.get(0);
    let Ownership { owner, provenance, .. } = owners::read(client, &table.target).await?;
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
        provenance,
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

/// Returns the table's columns that the source no longer has.
pub async fn prepare(
    transaction: &Transaction<'_>,
    table: &TableSchema,
    mirror: &str,
    terms: &Terms,
    beat: &mut (dyn FnMut() -> Result<()> + Send),
) -> Result<Vec<String>> {
    owners::lock(transaction, &table.target).await?;
    let Some(existing) = existing(transaction, table).await? else {
        transaction.batch_execute(&creation(table)).await.map_err(explain)?;
        owners::write(transaction, &table.target, mirror, &Provenance::of(table)).await?;
        return Ok(Vec::new());
    };
    let mut plan = existing.fit(table, mirror, terms, DIALECT)?;
    plan.places.extend(OWN_COLUMNS.map(|(own, _)| existing.columns.iter().position(|(name, _)| name == own)));
    let name = quoted_table(&table.target);
    let mut statements = Vec::new();
    if plan.fit.empties {
        statements.push(format!("TRUNCATE {name}"));
        let sql =
            "SELECT conname::text FROM pg_constraint WHERE conrelid = to_regclass($1) AND contype = 'p'";
        for row in transaction.query(sql, &[&name]).await.map_err(explain)? {
            statements.push(format!("ALTER TABLE {name} DROP CONSTRAINT {}", quoted(row.get(0))));
        }
        for column in existing.key.iter().flatten() {
            statements.push(format!("ALTER TABLE {name} ALTER {} DROP NOT NULL", quoted(column)));
        }
    }
    statements.extend(column_changes(table, &existing, &plan));
    if plan.fit.empties {
        statements.push(format!("ALTER TABLE {name} ADD {}", primary_key(table)));
    }
    transaction.batch_execute(&statements.join(";")).await.map_err(explain)?;
    if plan.rewrites {
        let in_the_clear: Vec<_> = plan.hashed.iter().map(|&(at, place)| (while_hashed(at), place)).collect();
        purging::hash(transaction, table, &in_the_clear, beat).await?;
        for (column, _) in in_the_clear {
            transaction.batch_execute(&format!("ALTER TABLE {name} DROP {column}")).await.map_err(explain)?;
        }
    }
    owners::write(transaction, &table.target, mirror, &plan.provenance).await?;
    let is_extra = |at: &usize| !plan.places.contains(&Some(*at)) && !plan.dropped.contains(at);
    let present_name = |at: usize| {
        let aside = plan.set_aside.iter().find(|(aside, _)| *aside == at);
        aside.map_or(&existing.columns[at].0, |(_, name)| name).clone()
    };
    let extra: Vec<_> = (0..existing.columns.len()).filter(is_extra).map(present_name).collect();
    if let Some(fates) = terms.fates.as_ref().filter(|_| table.is_history()) {
        purging::apply_fates(transaction, table, &extra, fates, beat).await?;
    }
    Ok(extra)
}

/// The name of an existing column until its values have been hashed.
fn while_hashed(at: usize) -> String {
    format!("_cdc_hashing_{at}")
}

/// Names and types.
fn wanted_columns(table: &TableSchema) -> impl Iterator<Item = (&str, &str)> {
    table.columns.iter().map(|column| (&*column.sink_name, &*column.sql_type)).chain(OWN_COLUMNS)
}

fn primary_key(table: &TableSchema) -> String {
    let key: Vec<_> = table.key_columns().map(|column| quoted(&column.sink_name)).collect();
    format!("PRIMARY KEY ({})", key.join(", "))
}

fn creation(table: &TableSchema) -> String {
    let columns: Vec<_> =
        wanted_columns(table).map(|(name, kind)| format!("{} {kind}", quoted(name))).collect();
    if table.is_history() {
        return format!("CREATE TABLE {} ({})", quoted_table(&table.target), columns.join(", "));
    }
    // Room in each page lets most updates leave the key's index alone.
    format!(
        "CREATE TABLE {} ({}, {}) WITH (fillfactor = 70)",
        quoted_table(&table.target),
        columns.join(", "),
        primary_key(table)
    )
}

fn column_changes(table: &TableSchema, existing: &Existing, plan: &Reshaping) -> Vec<String> {
    let name = quoted_table(&table.target);
    let stored = |at: usize| quoted(&existing.columns[at].0);
    let mut statements = Vec::new();
    for (from, into) in plan.merged.iter().map(|&(from, into)| (stored(from), stored(into))) {
        statements
            .push(format!("UPDATE {name} SET {into} = {from} WHERE {into} IS NULL AND {from} IS NOT NULL"));
    }
    for &at in &plan.dropped {
        statements.push(match plan.hashed.iter().any(|(from, _)| *from == at) {
            true => format!("ALTER TABLE {name} RENAME {} TO {}", stored(at), while_hashed(at)),
            false => format!("ALTER TABLE {name} DROP {}", stored(at)),
        });
    }
    for (at, aside) in &plan.set_aside {
        statements.push(format!("ALTER TABLE {name} RENAME {} TO {}", stored(*at), quoted(aside)));
    }
    // Names are first all set free, since two columns may trade theirs.
    let mut afterwards = Vec::new();
    for ((column, kind), place) in wanted_columns(table).zip(&plan.places) {
        match *place {
            None => afterwards.push(format!("ALTER TABLE {name} ADD {} {kind}", quoted(column))),
            Some(at) if existing.columns[at].0 != column => {
                statements.push(format!("ALTER TABLE {name} RENAME {} TO _cdc_renaming_{at}", stored(at)));
                afterwards
                    .push(format!("ALTER TABLE {name} RENAME _cdc_renaming_{at} TO {}", quoted(column)));
            }
            Some(_) => {}
        }
    }
    [statements, afterwards].concat()
}
