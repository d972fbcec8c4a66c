//! Takes a scratch table through a table's whole life.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

use super::scratch_table::ScratchTable;
use crate::{
    cli::{
        check::{SINK_FIX, findings::Findings},
        parts::Parts,
    },
    config::{IcebergConfig, SinkConfig},
    model::{
        Deletes,
        Op::{Delete, Insert, Update},
        TableName,
    },
    schema::Tables,
    sink::{
        Sink,
        firehose::Firehose,
        iceberg::{Iceberg, KeepsSnapshots},
        postgres::Postgres,
    },
};

const UPKEEP_WITHIN: Duration = Duration::from_secs(120);
const DROP_FIX: &str = "Drop it yourself. A worker never drops a table, so it runs without this.";

pub async fn check(parts: &Parts, tables: Option<&Tables>, name: &str, findings: &mut Findings) {
    // Beside a mirrored table, since permissions are often given by namespace.
    let first = tables.and_then(|tables| tables.mirrored.first());
    let target = TableName::new(first.map_or("public", |table| &table.target.schema), name);
    let outcome = match &parts.config.sink {
        SinkConfig::Iceberg(config) => iceberg(parts, config, target, findings).await,
        SinkConfig::Postgres { url } => match Postgres::new(url, &parts.aws, parts.board.clone()) {
            Ok(sink) => postgres(parts, sink, target, findings).await,
            Err(error) => Err(error),
        },
        SinkConfig::Firehose(config) => {
            let sent = async { Firehose::new(config, &parts.sink_aws).await?.try_sending().await };
            sent.await.map(|()| "an empty batch was not denied; no record was sent".into())
        }
    };
    findings.report("sink writes", outcome, SINK_FIX);
}

async fn insert_and_change(table: &mut ScratchTable, sink: &dyn Sink) -> Result<()> {
    table.open(sink, &["day(at)"]).await.context("cannot open it")?;
    table.commit(sink, &[1, 2, 3, 4].map(|id| (Insert, id))).await.context("cannot insert rows")?;
    table.commit(sink, &[(Update, 1), (Delete, 2)]).await.context("cannot update and delete rows")?;
    table.read_back(sink, &[(1, 2), (3, 1), (4, 1)]).await.context("cannot read it back")
}

async fn postgres(
    parts: &Parts,
    sink: Postgres,
    target: TableName,
    findings: &mut Findings,
) -> Result<String> {
    let mut table = ScratchTable::new(target.clone(), Deletes::default(), parts.clock.clone())?;
    let outcome = insert_and_change(&mut table, &sink).await;
    let dropped = sink.drop_scratch(&table.schema(), &target.table).await;
    outcome.with_context(|| format!("scratch table {target}"))?;
    findings.warn_of("cleaning up", &format!("scratch table {target} is left"), dropped, DROP_FIX);
    Ok(format!("scratch table {target} was created, committed to, updated and read back"))
}

async fn iceberg(
    parts: &Parts,
    config: &IcebergConfig,
    target: TableName,
    findings: &mut Findings,
) -> Result<String> {
    // With these, even a tiny table gets delete files, and compaction and expiry are due at once.
    let eager = IcebergConfig {
        rewrite_below: 0,
        keep_snapshots: Duration::ZERO,
        purge_deleted_after: Duration::ZERO,
        ..config.clone()
    };
    let sink = parts.iceberg(&eager).await?;
    // Vectors ask the most of a catalog.
    let has_vectors = parts.config.tables.values().any(|table| table.deletes == Some(Deletes::Vector));
    let deletes = if has_vectors { Deletes::Vector } else { config.deletes };
    let mut table = ScratchTable::new(target.clone(), deletes, parts.clock.clone())?;
    let created = sink.create_scratch(&table.schema(), &target.table).await;
    created.with_context(|| format!("cannot create scratch table {target}"))?;
    findings.warn_of(
        "sink writes",
        "a table in a new schema could not be mirrored",
        sink.try_creating_namespace(&target.schema).await,
        "Let the role create namespaces, or create each one yourself.",
    );
    let outcome = live_and_age(&mut table, &sink, findings).await;
    let dropped = sink.drop_scratch(&table.schema()).await;
    findings.warn_of(
        "cleaning up",
        &format!("scratch table {target} is not wholly removed"),
        dropped,
        DROP_FIX,
    );
    let steps = outcome.with_context(|| format!("scratch table {target}"))?;
    Ok(format!("scratch table {target} was {steps} and read back"))
}

/// Returns the steps that were taken.
async fn live_and_age(table: &mut ScratchTable, sink: &Iceberg, findings: &mut Findings) -> Result<String> {
    let schema = table.schema();
    let mut steps = String::from("created, committed to, updated, repartitioned, compacted");
    sink.try_storage(&schema.target).await?;
    insert_and_change(table, sink).await?;
    table.open(sink, &["day(at)", "bucket(2, id)"]).await.context("cannot repartition it")?;
    table.commit(sink, &[(Update, 3)]).await.context("cannot commit after repartitioning")?;

    let upkeep = async {
        while !sink.is_compacted(schema.id) || sink.is_expired(schema.id) == Some(false) {
            table.upkeep(sink).await?;
            sleep(Duration::from_millis(50)).await;
        }
        anyhow::Ok(())
    };
    match timeout(UPKEEP_WITHIN, upkeep).await.context("compaction and expiry did not end in two minutes")? {
        Err(error) if error.is::<KeepsSnapshots>() => findings.warn(
            "expiry",
            KeepsSnapshots.to_string(),
            "Expire the tables' snapshots by other means, or their metadata and deleted rows stay for good.",
        ),
        Err(error) => return Err(error.context("cannot compact it or expire its snapshots")),
        Ok(()) if sink.is_expired(schema.id).is_some() => steps += ", expired",
        Ok(()) => {}
    }
    table.read_back(sink, &[(1, 2), (3, 3), (4, 1)]).await.context("cannot read it back after upkeep")?;
    Ok(steps)
}
