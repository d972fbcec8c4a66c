//! One table's part of a commit: a binary `COPY` into a staging table, then statements guarded by version.

use std::{collections::HashMap, pin::pin, sync::Arc};

use anyhow::Result;
use arrow_array::new_null_array;
use bytes::Bytes;
use futures::{SinkExt, TryStreamExt};
use tokio_postgres::Transaction;

use super::{
    copy::{self, Action},
    read,
};
use crate::{
    database::{Database, explain, literal::literal, quoted, quoted_table, sqlstate, unconstrained},
    model::{Cells, Column, Key, KeySeed, Op, RESCUED_COLUMN, TableSchema, VERSION_COLUMN},
    state::{Merge, Winner},
};

const SEND_BYTES: usize = 256 << 10;
/// With statistics the planner joins a batch this large by hashing, which is faster.
const LARGE_BATCH: usize = 10_000;

pub struct Target {
    pub table: Arc<TableSchema>,
    /// Columns that the source no longer has. A changed row has no value for them.
    extra: Vec<String>,
    staging: String,
}

fn action(winner: &Winner) -> Option<Action> {
    match (winner.op, winner.replaces) {
        (Op::Delete, None) => None,
        (Op::Delete, Some(_)) => Some(Action::Delete),
        (_, Some(_)) => Some(Action::Update),
        (_, None) => Some(Action::Insert),
    }
}

impl Target {
    pub fn new(table: Arc<TableSchema>, extra: Vec<String>) -> Self {
        let staging =
            format!("pg_temp.staged_{:x}", KeySeed::default().hash(quoted_table(&table.target).as_bytes()).0);
        Self { table, extra, staging }
    }

    /// Returns how many values were rescued.
    pub async fn stage(
        &self,
        transaction: &Transaction<'_>,
        has_staging: bool,
        database: &Database,
        merge: &Merge,
        seed: KeySeed,
    ) -> Result<u64> {
        let (table, staging) = (&*self.table, &self.staging);
        let columns = table
            .columns
            .iter()
            .enumerate()
            .map(|(at, column)| format!("c{at} {}, ", copy::staged_type(column.kind)));
        let prepare = match has_staging {
            true => format!("TRUNCATE {staging}"),
            false => format!(
                "DROP TABLE IF EXISTS {staging}; CREATE TABLE {staging} (action bigint, {} version bigint, rescued text)",
                columns.collect::<String>()
            ),
        };
        transaction.batch_execute(&prepare).await.map_err(explain)?;

        let mut sink = pin!(
            transaction
                .copy_in::<_, Bytes>(&format!("COPY {staging} FROM STDIN BINARY"))
                .await
                .map_err(explain)?
        );
        let (mut buffer, mut rescued, mut keyless) = (copy::HEADER.to_vec(), 0, HashMap::new());
        for (changes, winners) in merge.by_part() {
            let rows = &changes.rows;
            let cells = Cells::all(rows);
            for (winner, action) in winners.iter().filter_map(|winner| Some((winner, action(winner)?))) {
                if rows.column(table.key[0]).is_null(winner.row as usize) {
                    keyless.insert(winner.key, winner.version);
                } else {
                    rescued +=
                        copy::row(table, &cells, winner.row as usize, action, winner.version.0, &mut buffer);
                }
                if buffer.len() >= SEND_BYTES {
                    sink.send(std::mem::take(&mut buffer).into()).await.map_err(explain)?;
                }
            }
        }
        // A tombstone has only the hash of its key; the table has the values.
        if !keyless.is_empty() {
            let (mut batches, layout) = (read::keys(database, &self.table).await?, table.arrow());
            while let Some(found) = batches.try_next().await? {
                let mut columns: Vec<_> =
                    layout.fields().iter().map(|f| new_null_array(f.data_type(), found[0].len())).collect();
                table.key.iter().zip(&found).for_each(|(&at, column)| columns[at] = column.clone());
                let cells: Vec<_> = columns.iter().map(|column| Cells::of(column)).collect();
                for (row, key) in seed.keys(&found[..table.key.len()]).iter().enumerate() {
                    if let Some(version) = keyless.get(key) {
                        copy::row(table, &cells, row, Action::Delete, version.0, &mut buffer);
                    }
                }
            }
        }
        buffer.extend_from_slice(copy::TRAILER);
        sink.send(buffer.into()).await.map_err(explain)?;
        if sink.as_mut().finish().await.map_err(explain)? >= LARGE_BATCH as u64 {
            transaction.batch_execute(&format!("ANALYZE {staging} (action)")).await.map_err(explain)?;
        }
        Ok(rescued)
    }

    /// Returns how many values were rescued, or None if the table lacks a row that the index has, or has a newer one.
    pub async fn merge(&self, transaction: &Transaction<'_>, merge: &Merge) -> Result<Option<u64>> {
        transaction.batch_execute("SAVEPOINT merging").await.map_err(explain)?;
        let mut rescued = 0;
        let is_as_expected = match self.apply(transaction, merge).await {
            Err(error) if is_bad_value(&error) => {
                transaction.batch_execute("ROLLBACK TO merging").await.map_err(explain)?;
                rescued = self.rescue(transaction).await?;
                self.apply(transaction, merge).await?
            }
            outcome => outcome?,
        };
        transaction.batch_execute("RELEASE merging").await.map_err(explain)?;
        Ok(is_as_expected.then_some(rescued))
    }

    async fn apply(&self, transaction: &Transaction<'_>, merge: &Merge) -> Result<bool> {
        let (table, name, staging) = (&*self.table, quoted_table(&self.table.target), &self.staging);
        let pair = |at: usize| {
            (
                quoted(&table.columns[at].sink_name),
                format!("s.c{at}::{}", unconstrained(&table.columns[at].sql_type)),
            )
        };
        let own = [(VERSION_COLUMN, "s.version"), (RESCUED_COLUMN, "s.rescued")]
            .map(|(name, value)| (name.to_owned(), value.to_owned()));
        let same_row: String = table
            .key
            .iter()
            .map(|&at| pair(at))
            .map(|(name, value)| format!("t.{name} = {value} AND "))
            .collect();
        let ceiling = merge.ceiling.0;
        let guard = format!("{same_row} (t.{VERSION_COLUMN} <= s.version OR t.{VERSION_COLUMN} > {ceiling})");
        let (names, values): (Vec<_>, Vec<_>) = (0..table.columns.len()).map(pair).chain(own.clone()).unzip();
        let changed = (0..table.columns.len()).filter(|at| !table.key.contains(at)).map(pair).chain(own);
        let changed = changed.chain(self.extra.iter().map(|name| (quoted(name), "NULL".into())));
        let assignments: Vec<_> = changed.map(|(name, value)| format!("{name} = {value}")).collect();
        for (wanted, sql) in [
            (Action::Delete, format!("DELETE FROM {name} t USING {staging} s WHERE {guard} AND")),
            (
                Action::Update,
                format!("UPDATE {name} t SET {} FROM {staging} s WHERE {guard} AND", assignments.join(", ")),
            ),
            (
                Action::Insert,
                format!(
                    "INSERT INTO {name} ({}) SELECT {} FROM {staging} s WHERE",
                    names.join(", "),
                    values.join(", ")
                ),
            ),
        ] {
            let expected =
                merge.winners.iter().filter(|winner| action(winner) == Some(wanted)).count() as u64;
            let sql = format!("{sql} s.action = {}", wanted as u8);
            if expected > 0 && transaction.execute(&sql, &[]).await.map_err(explain)? != expected {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Moves each staged value that its column refuses into the row's rescued values.
    async fn rescue(&self, transaction: &Transaction<'_>) -> Result<u64> {
        let mut rescued = 0;
        for (at, column) in
            self.table.columns.iter().enumerate().filter(|(at, _)| !self.table.key.contains(at))
        {
            transaction.batch_execute(&define_fits(column)).await.map_err(explain)?;
            let sql = format!(
                "UPDATE {} SET c{at} = NULL,
                     rescued = coalesce(left(rescued, -1) || ',', '{{') || to_json($1::text) || ':' || to_json(c{at}) || '}}'
                 WHERE NOT pg_temp.fits(c{at}::text)",
                self.staging
            );
            rescued += transaction.execute(&sql, &[&column.sink_name]).await.map_err(explain)?;
        }
        Ok(rescued)
    }
}

pub fn is_bad_value(error: &anyhow::Error) -> bool {
    sqlstate(error).is_some_and(|code| code.starts_with("22") || code == "54001")
}

/// Defines `pg_temp.fits`, which says whether the column takes a text.
fn define_fits(column: &Column) -> String {
    format!(
        "CREATE OR REPLACE FUNCTION pg_temp.fits(given text) RETURNS boolean LANGUAGE plpgsql STRICT AS $$
         DECLARE held {}; BEGIN held := given; RETURN true;
         EXCEPTION WHEN data_exception OR program_limit_exceeded THEN RETURN false; END $$",
        column.sql_type
    )
}

/// Asks the server which of the merge's keys it refuses. A key's value cannot be rescued as others are.
pub async fn refused_keys(database: &Database, merge: &Merge) -> Result<Vec<(Key, String)>> {
    let client = database.connect().await?;
    let mut refused = Vec::new();
    for &at in &merge.table.key {
        let column = &merge.table.columns[at];
        client.batch_execute(&define_fits(column)).await.map_err(explain)?;
        for (changes, winners) in merge.by_part() {
            let cells = Cells::of(changes.rows.column(at));
            let texts: Vec<_> =
                winners.iter().map(|winner| literal(column.kind, &cells.get(winner.row as usize))).collect();
            let sql =
                "SELECT n FROM unnest($1::text[]) WITH ORDINALITY u (given, n) WHERE NOT pg_temp.fits(given)";
            for row in client.query(sql, &[&texts]).await.map_err(explain)? {
                let winner = &winners[row.get::<_, i64>(0) as usize - 1];
                refused.push((winner.key, key_refusal(&merge.table, column)));
            }
        }
    }
    Ok(refused)
}

pub fn key_refusal(table: &TableSchema, column: &Column) -> String {
    format!(
        "key column {} of {} holds what PostgreSQL refuses as {}",
        column.name, table.name, column.sql_type
    )
}
