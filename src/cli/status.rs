//! `status`: the lease holder's last report, read from the state store.

use anyhow::Result;

use super::{
    output::{Format, print, print_table, printable},
    parts::Parts,
};
use crate::{
    model::Version,
    observe::{Role, Status, Trouble, span},
    pipeline::stored_status,
};

pub async fn run(format: Format, parts: Parts) -> Result<()> {
    let store = parts.store().await?;
    let manifest = store.manifest().await?;
    let mut status =
        manifest.as_ref().map_or(Status { role: Role::Stopped, ..Status::default() }, stored_status);
    match &manifest {
        None => status.trouble.push(Trouble::warning(
            format!("no worker has used {} yet", parts.config.state),
            "dsql-mirror run",
        )),
        Some(manifest) if !manifest.released && !store.is_attended(manifest, &parts.clock) => {
            status.role = Role::Stopped;
            let message =
                format!("the worker has died or gone silent; it last wrote at {}", manifest.written_at);
            status
                .trouble
                .push(Trouble::error(message, "Read its last logs, and start it again. Nothing is lost."));
        }
        Some(_) => {}
    }
    let status = status.assessed(parts.clock.now());
    if format.json {
        return Ok(print(serde_json::to_string(&status)?)?);
    }
    print(&status.summary)?;
    for trouble in &status.trouble {
        print(format!("\n! {}\n  {}", printable(&trouble.message), printable(&trouble.remedy)))?;
    }
    let outcomes =
        status.records.by_outcome().map(|(outcome, count)| format!("{count} {}", outcome.replace('_', " ")));
    print(format!(
        "\n{} records in {} commits: {}",
        status.records.total(),
        status.commits,
        outcomes.join(", ")
    ))?;
    print(format!("Waiting: {} dead letters, {} parked pieces", status.dead_letters, status.parked_pieces))?;
    if let Some(cut) = status.cut_ts_ns {
        print(format!("Whole transactions up to {} ({cut})", Version(cut)))?;
    }
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let tables = status.tables.into_iter().map(|table| {
        let newest = table.newest_ts_ns.map(|nanos| Version(nanos).to_string());
        let state = table.describe();
        vec![
            table.name,
            table.target,
            or_dash(table.rows.map(|rows| rows.to_string())),
            or_dash(newest),
            or_dash(table.deletes_purged_until.map(|time| time.format("%F %T").to_string())),
            state,
        ]
    });
    print("")?;
    print_table(["table", "target", "rows", "newest change", "deletes purged until", "state"], tables)?;
    print("")?;
    if !status.schema_changes.is_empty() {
        for change in &status.schema_changes {
            print(printable(&format!("{} {}: {}", change.at.format("%F %T"), change.table, change.change)))?;
        }
        print("")?;
    }
    let shards = status.shards.into_iter().map(|shard| vec![shard.id, or_dash(shard.lag_seconds.map(span))]);
    Ok(print_table(["shard", "lag"], shards)?)
}
