//! What only a history table needs: its indexes, its highest values, and the removal of versions.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use arrow_array::ArrayRef;
use futures::TryStreamExt;
use tokio_postgres::Transaction;
use tokio_util::task::AbortOnDropHandle;

use super::read;
use crate::{
    database::{Database, explain, literal::literal, quoted, quoted_table, unconstrained},
    model::{Cells, Key, KeySeed, LOADED_AT_COLUMN, TableSchema, Time, VERSION_COLUMN, Version},
    sink::{Claimed, Upkept, trim_schedule::TrimSchedule},
};

/// One serves a key's versions, one a range of time and one the cursor. Any index that has the same columns will do.
pub async fn create_indexes(transaction: &Transaction<'_>, history: &TableSchema) -> Result<()> {
    let name = quoted_table(&history.target);
    let mut wanted = vec![vec![VERSION_COLUMN], vec![LOADED_AT_COLUMN]];
    if history.has_key() {
        wanted.push(history.key_columns().map(|column| &*column.sink_name).chain([VERSION_COLUMN]).collect());
    }
    let sql = "SELECT ARRAY(SELECT attname::text FROM unnest(indkey) WITH ORDINALITY k (number, place)
                            JOIN pg_attribute ON attrelid = indrelid AND attnum = number ORDER BY place)
               FROM pg_index WHERE indrelid = to_regclass($1) AND indisvalid AND indpred IS NULL";
    let present = transaction.query(sql, &[&name]).await.map_err(explain)?;
    for columns in wanted {
        if present.iter().all(|index| index.get::<_, Vec<&str>>(0) != columns) {
            let list = columns.into_iter().map(quoted).collect::<Vec<_>>().join(", ");
            transaction.batch_execute(&format!("CREATE INDEX ON {name} ({list})")).await.map_err(explain)?;
        }
    }
    Ok(())
}

/// For a history that has just been claimed. `beat` is called as the work goes on.
pub async fn open(
    database: &Database,
    history: &TableSchema,
    erased: &BTreeSet<Key>,
    seed: KeySeed,
    beat: impl FnMut() -> Result<()>,
) -> Result<Claimed> {
    let mut claimed = Claimed::default();
    if !erased.is_empty() {
        claimed.erased_versions = erase(database, history, erased, seed, beat).await?;
        let sql = format!(
            "SELECT EXISTS (SELECT FROM {} t WHERE {})",
            quoted_table(&history.target),
            lacks_key(history, "t")
        );
        claimed.has_unkeyed_rows = database.query(&sql, &[]).await?[0].get(0);
    }
    let sql = format!(
        "SELECT max({VERSION_COLUMN}), (extract(epoch FROM max({LOADED_AT_COLUMN})) * 1000000)::bigint FROM {}",
        quoted_table(&history.target)
    );
    let row = database.query(&sql, &[]).await?.remove(0);
    claimed.newest = row.get::<_, Option<i64>>(0).map(Version);
    claimed.loaded_at = row.get::<_, Option<i64>>(1).and_then(Time::from_timestamp_micros);
    Ok(claimed)
}

/// Only the keys' hashes are known, so every key is read to find their values.
async fn erase(
    database: &Database,
    history: &TableSchema,
    erased: &BTreeSet<Key>,
    seed: KeySeed,
    mut beat: impl FnMut() -> Result<()>,
) -> Result<u64> {
    let mut found = BTreeSet::new();
    let mut batches = read::keys(database, history).await?;
    while let Some(columns) = batches.try_next().await? {
        let key: &[ArrayRef] = &columns[..history.key.len()];
        let rows = seed.keys(key).into_iter().enumerate().filter(|(_, key)| erased.contains(key));
        for (row, _) in rows {
            let values = history
                .key_columns()
                .zip(key)
                .map(|(it, values)| literal(it.kind, &Cells::of(values).get(row)));
            found.extend(values.collect::<Option<Vec<_>>>());
        }
        beat()?;
    }
    let is_it = history.key_columns().zip(1..).map(|(column, number)| {
        format!("{} = ${number}::{}", quoted(&column.sink_name), unconstrained(&column.sql_type))
    });
    let sql = format!(
        "WITH gone AS (DELETE FROM {} WHERE {} RETURNING 1) SELECT count(*) FROM gone",
        quoted_table(&history.target),
        is_it.collect::<Vec<_>>().join(" AND ")
    );
    let mut versions = 0;
    for values in found {
        versions += database.query(&sql, &values).await?[0].get::<_, i64>(0) as u64;
    }
    Ok(versions)
}

/// Deletes the versions that `keep_history` no longer covers, in the background.
#[derive(Default)]
pub struct Trimming {
    pub schedule: TrimSchedule,
    task: Option<AbortOnDropHandle<Result<()>>>,
}

impl Trimming {
    pub async fn step(&mut self, database: &Arc<Database>, history: &TableSchema, now: Time) -> Upkept {
        if let Some(task) = self.task.take_if(|task| task.is_finished())
            && let Err(error) = task.await.unwrap_or_else(|panic| Err(panic.into()))
        {
            self.schedule = TrimSchedule::default();
            return Upkept::Failed(error.context(format!("upkeep of {} failed", history.target)));
        }
        if self.task.is_none()
            && let Some(limit) = self.schedule.take_due(history, now)
        {
            let (database, sql) = (database.clone(), trim(history, limit));
            let task = async move { database.connect().await?.batch_execute(&sql).await.map_err(explain) };
            self.task = Some(AbortOnDropHandle::new(tokio::spawn(task)));
        }
        if self.task.is_some() { Upkept::Busy } else { Upkept::Settled }
    }
}

fn trim(history: &TableSchema, Version(limit): Version) -> String {
    let name = quoted_table(&history.target);
    let old = format!("DELETE FROM {name} t WHERE t.{VERSION_COLUMN} <= {limit}");
    if !history.has_key() {
        return old;
    }
    let same_key: String = history
        .key_columns()
        .map(|it| quoted(&it.sink_name))
        .map(|it| format!("n.{it} = t.{it} AND "))
        .collect();
    format!(
        "{old} AND EXISTS (SELECT FROM {name} n WHERE {same_key} n.{VERSION_COLUMN} <= {limit}
             AND (n.{VERSION_COLUMN}, n.{LOADED_AT_COLUMN}) > (t.{VERSION_COLUMN}, t.{LOADED_AT_COLUMN}));
         {old} AND {} AND EXISTS (SELECT FROM {name} n WHERE n.{VERSION_COLUMN} <= {limit} AND NOT {})",
        lacks_key(history, "t"),
        lacks_key(history, "n")
    )
}

/// [`TableSchema::lacks_key`] for a row that is called `row`.
fn lacks_key(history: &TableSchema, row: &str) -> String {
    let nulls = history.key_columns().map(|column| format!("{row}.{} IS NULL", quoted(&column.sink_name)));
    format!("({})", nulls.collect::<Vec<_>>().join(" OR "))
}
