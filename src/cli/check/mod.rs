//! `check`: tries everything that can be tried without changing it, and reports all problems at once.

mod database;
mod deep;
mod findings;
mod proposal;
mod source;
mod stores;

use std::path::PathBuf;

use anyhow::Result;
pub use deep::SCRATCH_TABLE_PREFIX;
use findings::Findings;

use super::{output::Format, parts::Parts};
use crate::{config::SinkConfig, model::Stop, schema::Tables, sink::iceberg::check_partitioning};

const SINK_FIX: &str =
    "Check the [sink] settings, that this machine can reach it, and the role's permissions.";

#[derive(clap::Args)]
pub struct Args {
    /// Check only the settings and the schema file
    #[arg(long)]
    offline: bool,
    /// Also do all that a worker will do, on scratch objects. Safe beside a running worker
    #[arg(long, conflicts_with = "offline")]
    deep: bool,
    /// Instead, say what the mirror would do if the schema became this. Exits 3 if a table would pause
    #[arg(long, value_name = "FILE", conflicts_with = "deep")]
    schema: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args, parts: Parts) -> Result<()> {
    if let Some(file) = &args.schema {
        return proposal::check(file, &parts, args.offline, args.format).await;
    }
    let mut findings = Findings::default();
    findings.ok("settings", "valid");
    for (detail, fix) in parts.config.warnings() {
        findings.warn("settings", detail, fix);
    }
    let is_connected = !args.offline && database::connect(&parts, &mut findings).await;
    let manifest = if args.offline { None } else { stores::state(&parts, &mut findings).await };
    let is_live = parts.config.schema.is_none() && parts.database.is_some();
    let tables = if is_live && !is_connected {
        let fix = if args.offline { "Run without --offline." } else { "Mend the connection first." };
        findings.warn("schema", "it comes from the database, so it was not read", fix);
        None
    } else {
        findings.note(
            "schema",
            parts
                .catalog()
                .await
                .and_then(|catalog| parts.follow(catalog, &manifest.clone().unwrap_or_default())),
            "Check database.url, and that this machine can reach it.",
        )
    };
    tables.iter().for_each(|tables| list(tables, &parts, &mut findings));
    if !args.offline {
        let has_source = source::check(&parts, &mut findings).await;
        stores::sink(&parts, tables.as_ref(), manifest.as_ref(), &mut findings).await;
        let has_grants = match &tables {
            Some(tables) if is_connected => database::check(&parts, tables, &mut findings).await,
            _ => false,
        };
        if args.deep {
            let passed = deep::Passed { tables: tables.as_ref(), source: has_source, database: has_grants };
            deep::check(&parts, passed, &mut findings).await;
        }
    }
    findings.conclude(args.format)
}

fn list(tables: &Tables, parts: &Parts, findings: &mut Findings) {
    for table in &tables.mirrored {
        let key: Vec<_> = table.key_columns().map(|column| column.name.as_str()).collect();
        let key = if table.has_key() { format!("key ({})", key.join(", ")) } else { "no key".into() };
        let targets: Vec<_> = table.in_sink().map(|table| table.target.to_string()).collect();
        let detail = format!("{key}, {} columns, written to {}", table.columns.len(), targets.join(" and "));
        let partitioning =
            if let SinkConfig::Iceberg(_) = parts.config.sink { check_partitioning(table) } else { Ok(()) };
        findings.report(&format!("table {}", table.name), partitioning.map(|()| detail), "");
    }
    for (name, refusal) in &tables.refused {
        findings.report(&format!("table {name}"), Err(Stop::Usage(refusal.reason.clone()).into()), "");
    }
    for table in &tables.keyless {
        findings.warn(
            &format!("table {table}"),
            "it has no primary key, so it is left out",
            "Give it a key, or add it to tables.history or tables.exclude.",
        );
    }
}
