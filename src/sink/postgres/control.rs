//! The mirror's row in `dsql_mirror.control`: it fences earlier writers, and publishes the cut.

use anyhow::{Result, bail};
use tokio_postgres::Transaction;

use super::owners;
use crate::{
    database::{explain, quoted},
    model::{Stop, Version},
    sink::Writer,
};

const CREATE: &str = "
    CREATE SCHEMA IF NOT EXISTS dsql_mirror;
    CREATE TABLE IF NOT EXISTS dsql_mirror.control (
        mirror text PRIMARY KEY, format integer NOT NULL, epoch bigint NOT NULL,
        commit bigint NOT NULL DEFAULT 0, committed_at timestamptz, watermark bigint)";
/// Format 2 keeps owners in `dsql_mirror.tables`.
const FORMAT: i32 = 2;
/// Outlasts the idle timeout of an earlier writer that was paused with the row locked.
const WAIT_FOR_THE_ROW: &str = "SET LOCAL lock_timeout = '40s'";

/// Creates our own tables and the `schema`, which other tables may be creating at this moment too.
pub async fn create_what_is_shared(transaction: &Transaction<'_>, schema: &str) -> Result<()> {
    let take_turns = format!("{WAIT_FOR_THE_ROW}; SELECT pg_advisory_xact_lock(hashtext('dsql_mirror'))");
    transaction.batch_execute(&take_turns).await.map_err(explain)?;
    // Asking first lets a role that may not create schemas use those made for it.
    let lacks_control = transaction.query_one("SELECT to_regclass('dsql_mirror.control') IS NULL", &[]).await;
    if lacks_control.map_err(explain)?.get(0) {
        transaction.batch_execute(CREATE).await.map_err(explain)?;
    }
    owners::create_if_missing(transaction).await?;
    let schema = quoted(schema);
    let lacks_schema = transaction.query_one("SELECT to_regnamespace($1) IS NULL", &[&schema]).await;
    if lacks_schema.map_err(explain)?.get(0) {
        transaction.batch_execute(&format!("CREATE SCHEMA IF NOT EXISTS {schema}")).await.map_err(explain)?;
    }
    Ok(())
}

/// Waits for any transaction of an earlier writer to end, and makes its next one fail.
pub async fn claim(transaction: &Transaction<'_>, writer: &Writer) -> Result<()> {
    transaction.batch_execute(WAIT_FOR_THE_ROW).await.map_err(explain)?;
    let epoch = writer.epoch.0 as i64;
    let sql = "INSERT INTO dsql_mirror.control AS c (mirror, epoch, format) VALUES ($1, $2, $3)
               ON CONFLICT (mirror) DO UPDATE SET format = greatest(c.format, $3) RETURNING epoch, format";
    let row = transaction.query_one(sql, &[&writer.mirror, &epoch, &FORMAT]).await.map_err(explain)?;
    if row.get::<_, i32>(1) > FORMAT {
        bail!(Stop::Failed("the sink was written by a newer release; upgrade dsql-mirror".into()));
    }
    let stored: i64 = row.get(0);
    if stored > epoch {
        // It is a successor's, unless the state store has been restored from a backup. The row is locked, so
        // a successor that comes after this look also claims after us.
        writer.lease.confirm().await?;
    }
    if stored != epoch {
        let sql = "UPDATE dsql_mirror.control SET epoch = $2 WHERE mirror = $1";
        transaction.execute(sql, &[&writer.mirror, &epoch]).await.map_err(explain)?;
    }
    Ok(())
}

/// Locks the row for this commit, and returns the commit's number. None if the row does not have the writer's epoch.
pub async fn advance(
    transaction: &Transaction<'_>,
    writer: &Writer,
    cut: Option<Version>,
) -> Result<Option<i64>> {
    // After a crash the tables may be at a later cut than the checkpoint knows of.
    let sql = "UPDATE dsql_mirror.control SET commit = commit + 1, committed_at = now(),
                   watermark = CASE WHEN $3::bigint IS NOT NULL THEN greatest(CASE WHEN watermark <= $4 THEN watermark END, $3) END
               WHERE mirror = $1 AND epoch = $2 RETURNING commit";
    let epoch = writer.epoch.0 as i64;
    let watermark = cut.map(|cut| cut.0);
    let ceiling = Version::ceiling(writer.clock.now().max(cut.unwrap_or_default().time())).0;
    let row = transaction.query_opt(sql, &[&writer.mirror, &epoch, &watermark, &ceiling]).await;
    Ok(row.map_err(explain)?.map(|row| row.get(0)))
}
