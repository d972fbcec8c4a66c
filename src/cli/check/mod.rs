//! `check`: tries everything that can be tried without changing it, and reports all problems at once.

mod database;
mod deep;
mod findings;
mod source;

use anyhow::Result;
pub use deep::SCRATCH_TABLE_PREFIX;
use findings::{Findings, POLICY_FIX};
use secrecy::SecretString;

use super::{output::Format, parts::Parts};
use crate::{
    config::SinkConfig,
    model::Stop,
    pipeline::stored_status,
    schema::Tables,
    sink::{iceberg::check_partitioning, postgres::Postgres},
    store::Manifest,
};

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
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args, parts: Parts) -> Result<()> {
    let mut findings = Findings::default();
    findings.ok("settings", "valid");
    for (detail, fix) in parts.config.warnings() {
        findings.warn("settings", detail, fix);
    }
    let is_connected = !args.offline && database::connect(&parts, &mut findings).await;
    let is_live = parts.config.schema.is_none() && parts.database.is_some();
    let tables = if is_live && !is_connected {
        let fix = if args.offline { "Run without --offline." } else { "Mend the connection first." };
        findings.warn("schema", "it comes from the database, so it was not read", fix);
        None
    } else {
        findings.note(
            "schema",
            parts.tables().await,
            "Check database.url, and that this machine can reach it.",
        )
    };
    tables.iter().for_each(|tables| list(tables, &parts, &mut findings));
    if !args.offline {
        let has_source = source::check(&parts, &mut findings).await;
        state_and_sink(&parts, tables.as_ref(), &mut findings).await;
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
        let detail =
            format!("key ({}), {} columns, written to {}", key.join(", "), table.columns.len(), table.target);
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
            "Give it a key, or add it to tables.exclude.",
        );
    }
}

async fn state_and_sink(parts: &Parts, tables: Option<&Tables>, findings: &mut Findings) {
    let manifest = findings.note("state", async { parts.store().await?.manifest().await }.await, POLICY_FIX);
    if let Some(manifest) = &manifest {
        let history = manifest
            .as_ref()
            .map_or("is new".into(), |manifest| format!("has {} commits", manifest.main.checkpoint.commits));
        findings.ok("state", format!("{} {history}", parts.config.state));
        manifest.iter().for_each(|manifest| stopped_tables(manifest, findings));
    }
    let Some(sink) = findings.note("sink", parts.sink().await, SINK_FIX) else { return };
    let Some(tables) = tables else { return };
    let has_state = manifest.is_some();
    let mirror = manifest.flatten().unwrap_or_default().mirror;
    let (mut existing, mut refused) = (0, 0);
    for table in &tables.mirrored {
        let outcome = sink.check(table, &mirror).await;
        let is_unreachable =
            outcome.as_ref().is_err_and(|error| !matches!(Stop::of(error), Some(Stop::Usage(_))));
        // Without the state, every table would seem to be another mirror's.
        if !has_state && !is_unreachable {
            return;
        }
        match findings.note("sink", outcome, SINK_FIX) {
            Some(exists) => existing += usize::from(exists),
            None if is_unreachable => return,
            None => refused += 1,
        }
    }
    if let SinkConfig::Postgres { url } = &parts.config.sink {
        let outcome = constraints(parts, url, tables, findings).await;
        findings.note("sink", outcome, SINK_FIX);
    }
    if refused == 0 {
        let new = tables.mirrored.len() - existing;
        findings.ok("sink", format!("{existing} tables are ready and {new} will be created"));
    }
}

/// As the last worker reported them. The cause may have been mended since, so these are warnings.
fn stopped_tables(manifest: &Manifest, findings: &mut Findings) {
    for table in stored_status(manifest).tables {
        if let Some((reason, remedy)) = table.reason.zip(table.remedy) {
            findings.warn(
                &format!("table {}", table.name),
                format!("it is {}: {reason}", table.state.name()),
                remedy,
            );
        }
    }
}

/// They do no harm until a row breaks one, and then stop the table.
async fn constraints(
    parts: &Parts,
    url: &SecretString,
    tables: &Tables,
    findings: &mut Findings,
) -> Result<()> {
    let sink = Postgres::new(url, &parts.aws, parts.board.clone())?;
    for table in &tables.mirrored {
        if sink.has_constraints(table).await? {
            findings.warn(
                &format!("table {}", table.name),
                format!("sink table {} has a constraint or unique index besides its key", table.target),
                "Drop it. Changes arrive in an order that can break it, and the table then stops.",
            );
        }
    }
    Ok(())
}
