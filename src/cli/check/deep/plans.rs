//! Asks the database how it would run a scan's statements. A plan quotes key values, so none is printed.

use anyhow::Result;
use tokio_postgres::types::{ToSql, Type};

use crate::{
    cli::{check::findings::Findings, parts::Parts},
    database::{Database, explain, quoted, quoted_table},
    model::TableSchema,
    scan::{
        PAGE_ROWS, Range, SourceDatabase,
        statements::{self, Statement},
    },
    schema::Tables,
};

pub async fn check(parts: &Parts, tables: &Tables, findings: &mut Findings) {
    let (Some(database), Ok(source)) = (&parts.database, parts.source_database()) else { return };
    let mut sound = 0;
    let keyed = || tables.mirrored.iter().filter(|table| table.has_key());
    for table in keyed() {
        let check = format!("plans of {}", table.name);
        let outcome = full_scans(database, &*source, table).await;
        let Some(Some(found)) = findings.note(&check, outcome, "Check database.url.") else { continue };
        sound += usize::from(found.is_empty());
        for (what, fix) in found {
            findings.warn(&check, format!("{what} would be a full scan of the table"), fix);
        }
    }
    let total = keyed().count();
    findings.ok(
        "plans",
        format!("scans use an index in {sound} of {total} tables; an empty table cannot be judged"),
    );
}

/// Each kind of statement that would read the whole table, with its fix. None for an empty table.
async fn full_scans(
    database: &Database,
    source: &dyn SourceDatabase,
    table: &TableSchema,
) -> Result<Option<Vec<(&'static str, String)>>> {
    let first = source.page(table, &Range::default(), 1).await?;
    if first.rows == 0 {
        return Ok(None);
    }
    let name = quoted_table(&table.name);
    let pages = |range: &Range| {
        statements::range(table, range)
            .map(|all| all.into_iter().map(|one| one.limited(PAGE_ROWS)).collect::<Vec<_>>())
    };
    let by_key = format!("Run ANALYZE {name}. If this stays, report it with this output.");
    let rest = Range { after: Some(first.last.clone()), ..Range::default() };
    let mut kinds = vec![
        ("each page of a scan", pages(&rest)?, by_key.clone()),
        ("each walk over the keys", statements::boundaries(table, &rest, PAGE_ROWS, 1)?, by_key.clone()),
        ("each look-up by key", statements::lookups(table, &[first.last.clone(), first.last]), by_key),
    ];
    if let Some(lookback) = &table.lookback
        && let Some(cursor) = source.highest(table, lookback).await?
    {
        let range = Range { lookback: Some((lookback.clone(), cursor)), ..Range::default() };
        let create = if database.cluster.is_some() { "CREATE INDEX ASYNC" } else { "CREATE INDEX" };
        kinds.push((
            "each lookback",
            pages(&range)?,
            format!("{create} ON {name} ({});", quoted(&lookback.column)),
        ));
    }
    // Reading all of a table that fits in a few pages is the best plan, and shows nothing.
    let is_small = source.estimate_rows(table).await?.is_none_or(|rows| rows < 10 * PAGE_ROWS as u64);
    let mut found = Vec::new();
    for (what, statements, fix) in kinds {
        for statement in &statements {
            if is_full_scan(&plan(database, statement, is_small).await?) {
                found.push((what, fix));
                break;
            }
        }
    }
    Ok(Some(found))
}

async fn plan(database: &Database, statement: &Statement, prefers_indexes: bool) -> Result<String> {
    let setting = if prefers_indexes { "SET enable_seqscan = off" } else { "RESET enable_seqscan" };
    let (sql, parameters) = (&format!("EXPLAIN {}", statement.sql), &statement.parameters);
    let explained = database.run(|client| async move {
        // If DSQL refuses the setting, its plan is still worth judging.
        client.batch_execute(setting).await.ok();
        let typed: Vec<_> = parameters.iter().map(|text| (text as &(dyn ToSql + Sync), Type::TEXT)).collect();
        let lines = client.query_typed(sql, &typed).await.map_err(explain)?;
        Ok((client, lines))
    });
    Ok(explained.await?.iter().map(|line| line.get(0)).collect::<Vec<&str>>().join("\n"))
}

/// In DSQL the key's index is the table, so a scan of it with no condition is a full one too.
fn is_full_scan(plan: &str) -> bool {
    plan.contains("Seq Scan") || plan.contains("Full Scan") || !plan.contains("Index Cond")
}
