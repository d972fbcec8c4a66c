//! `dsql_mirror.tables`: whose each sink table is, and which source columns it holds. A row names its table by
//! `regclass`, so it follows a dump and a restore.

use anyhow::Result;
use tokio_postgres::{GenericClient, Transaction};

use crate::{
    database::{explain, quoted_table},
    model::TableName,
    sink::fit::Provenance,
};

const CREATE: &str = "CREATE TABLE dsql_mirror.tables (target regclass PRIMARY KEY, mirror text NOT NULL, source text NOT NULL)";
/// Other groups may write to this database under roles of their own.
const GRANTS_LIKE_CONTROL: &str = "
    SELECT format('GRANT %s ON dsql_mirror.tables TO %s', privilege_type,
                  CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
    FROM pg_class, aclexplode(relacl) WHERE oid = 'dsql_mirror.control'::regclass";
/// A dump has such a row's oid as a number, which may be another table's after a restore.
pub const FORGET_DROPPED: &str =
    "DELETE FROM dsql_mirror.tables t WHERE NOT EXISTS (SELECT FROM pg_class c WHERE c.oid = t.target)";
/// Format 1 kept the owner in the table's comment, after this.
const IN_COMMENT: &str = "dsql-mirror ";

#[derive(Default)]
pub struct Ownership {
    pub owner: Option<String>,
    pub provenance: Provenance,
    is_in_comment: bool,
}

async fn exists(client: &(impl GenericClient + Sync)) -> Result<bool> {
    Ok(client
        .query_one("SELECT to_regclass('dsql_mirror.tables') IS NOT NULL", &[])
        .await
        .map_err(explain)?
        .get(0))
}

pub async fn create_if_missing(transaction: &Transaction<'_>) -> Result<()> {
    if !exists(transaction).await? {
        transaction.batch_execute(CREATE).await.map_err(explain)?;
        for grant in transaction.query(GRANTS_LIKE_CONTROL, &[]).await.map_err(explain)? {
            transaction.batch_execute(grant.get(0)).await.map_err(explain)?;
        }
    }
    Ok(())
}

pub async fn read(client: &(impl GenericClient + Sync), target: &TableName) -> Result<Ownership> {
    let name = quoted_table(target);
    let sql = "SELECT mirror, source FROM dsql_mirror.tables WHERE target = to_regclass($1)";
    if exists(client).await?
        && let Some(row) = client.query_opt(sql, &[&name]).await.map_err(explain)?
    {
        return Ok(Ownership {
            owner: row.get(0),
            provenance: Provenance::parse(row.get(1)),
            is_in_comment: false,
        });
    }
    let row = client
        .query_one("SELECT obj_description(to_regclass($1), 'pg_class')", &[&name])
        .await
        .map_err(explain)?;
    let owner = row.get::<_, Option<&str>>(0).and_then(|comment| comment.strip_prefix(IN_COMMENT));
    Ok(Ownership { owner: owner.map(str::to_owned), is_in_comment: owner.is_some(), ..Ownership::default() })
}

/// Waits for a commit of the present owner's, and for anyone else who is opening the table.
pub async fn lock(transaction: &Transaction<'_>, target: &TableName) -> Result<()> {
    let name = quoted_table(target);
    transaction.execute("SELECT pg_advisory_xact_lock(hashtext($1))", &[&name]).await.map_err(explain)?;
    let sql = "SELECT FROM dsql_mirror.tables WHERE target = to_regclass($1) FOR UPDATE";
    transaction.execute(sql, &[&name]).await.map(drop).map_err(explain)
}

pub async fn write(
    transaction: &Transaction<'_>,
    target: &TableName,
    mirror: &str,
    provenance: &Provenance,
) -> Result<()> {
    let name = quoted_table(target);
    if read(transaction, target).await?.is_in_comment {
        transaction.batch_execute(&format!("COMMENT ON TABLE {name} IS NULL")).await.map_err(explain)?;
    }
    let sql = "INSERT INTO dsql_mirror.tables VALUES (to_regclass($1), $2, $3)
               ON CONFLICT (target) DO UPDATE SET mirror = $2, source = $3";
    transaction.execute(sql, &[&name, &mirror, &provenance.to_json()]).await.map(drop).map_err(explain)
}

/// The places of those targets that are not the mirror's. Nobody can adopt the rest until the transaction ends.
pub async fn lost_among(
    client: &(impl GenericClient + Sync),
    targets: &[&TableName],
    mirror: &str,
) -> Result<Vec<usize>> {
    let names: Vec<_> = targets.iter().map(|target| quoted_table(target)).collect();
    let sql = "SELECT n FROM unnest($1::text[]) WITH ORDINALITY u (name, n) JOIN dsql_mirror.tables t
               ON t.target = to_regclass(name) WHERE mirror = $2 FOR SHARE OF t";
    let rows = client.query(sql, &[&names, &mirror]).await.map_err(explain)?;
    let kept: Vec<_> = rows.iter().map(|row| row.get::<_, i64>(0) as usize - 1).collect();
    Ok((0..targets.len()).filter(|at| !kept.contains(at)).collect())
}
