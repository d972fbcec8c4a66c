//! `check`: tries everything that can be tried without changing it, and reports all problems at once.

use anyhow::{Result, bail};
use serde::Serialize;

use super::{
    output::{Format, print, printable},
    parts::Parts,
};
use crate::{
    config::{KinesisConfig, SinkConfig, SourceConfig},
    database::quoted_table,
    model::{Stop, TableSchema},
    observe::{Severity, upstream},
    scan::{Range, sql::watermark_advice},
    schema::Tables,
    sink::iceberg::check_partitioning,
    source::{files::Files, kinesis::Kinesis},
};

const POLICY_FIX: &str =
    "Compare the role's permissions with the iam-policy.json that `dsql-mirror init` writes.";
const WEEK_HOURS: u32 = 7 * 24;
const RECORD_KIB: i32 = 10_240;

#[derive(clap::Args)]
pub struct Args {
    /// Check only the settings and the schema file
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    result: &'static str,
    detail: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Findings {
    all: Vec<Finding>,
    has_bad_settings: bool,
}

impl Findings {
    fn add(&mut self, check: &str, result: &'static str, detail: String, fix: Option<String>) {
        self.all.push(Finding { check: check.into(), result, detail, fix });
    }

    fn warn(&mut self, check: &str, detail: String, fix: String) {
        self.add(check, "warning", detail, Some(fix));
    }

    /// An error that stops the mirror says what to do; any other gets `fix`.
    fn note<T>(&mut self, check: &str, outcome: Result<T>, fix: &str) -> Option<T> {
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        self.has_bad_settings |= matches!(Stop::of(&error), Some(Stop::Usage(_)));
        self.add(check, "failed", format!("{error:#}"), Stop::of(&error).is_none().then(|| fix.into()));
        None
    }

    fn report(&mut self, check: &str, outcome: Result<String>, fix: &str) {
        if let Some(detail) = self.note(check, outcome, fix) {
            self.add(check, "ok", detail, None);
        }
    }
}

pub async fn run(args: Args, parts: Parts) -> Result<()> {
    let mut findings = Findings::default();
    findings.add("settings", "ok", "valid".into(), None);
    let tables = if args.offline && parts.config.schema.is_none() && parts.database.is_some() {
        findings.warn(
            "schema",
            "it comes from the database, so it was not read".into(),
            "Run without --offline.".into(),
        );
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
        source(&parts, &mut findings).await;
        state_and_sink(&parts, tables.as_ref(), &mut findings).await;
        database(&parts, tables.as_ref(), &mut findings).await;
    }
    for finding in &findings.all {
        let fix = finding.fix.as_ref().map(|fix| format!("\n{:8}{}", "", printable(fix))).unwrap_or_default();
        let text = format!(
            "{:8}{}{fix}",
            finding.result,
            printable(&format!("{}: {}", finding.check, finding.detail))
        );
        print(if args.format.json { serde_json::to_string(finding)? } else { text })?;
    }
    let failed: Vec<_> = findings.all.iter().filter(|finding| finding.result == "failed").collect();
    let Some(first) = failed.first() else { return Ok(()) };
    let message = format!("{} of the checks failed, first {}: {}", failed.len(), first.check, first.detail);
    bail!(if findings.has_bad_settings { Stop::Usage(message) } else { Stop::Failed(message) })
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
    for table in &tables.keyless {
        let detail = "it has no primary key, so it is left out".into();
        findings.warn(
            &format!("table {table}"),
            detail,
            "Give it a key, or add it to tables.exclude.".into(),
        );
    }
}

async fn source(parts: &Parts, findings: &mut Findings) {
    let outcome = match &parts.config.source {
        SourceConfig::Kinesis(config) => kinesis(parts, config, findings).await,
        SourceConfig::Files(location) => {
            let listing = async {
                Files::open(location, &parts.aws, parts.clock.clone(), parts.board.clone())
                    .await?
                    .list()
                    .await
            };
            listing.await.map(|files| format!("{} files in {location}", files.len()))
        }
    };
    findings.report("source", outcome, POLICY_FIX);
    if let Some((cluster, stream)) = &parts.config.upstream {
        match findings.note("upstream", upstream::trouble(&parts.aws, cluster, stream).await, POLICY_FIX) {
            Some(Some(trouble)) => {
                let result = if trouble.severity == Severity::Error { "failed" } else { "warning" };
                findings.add("upstream", result, trouble.message, Some(trouble.remedy));
            }
            Some(None) => findings.add("upstream", "ok", "the DSQL stream is ACTIVE".into(), None),
            None => {}
        }
    }
}

async fn kinesis(parts: &Parts, config: &KinesisConfig, findings: &mut Findings) -> Result<String> {
    let stream = Kinesis::open(config, 0, parts.clock.clone(), parts.board.clone()).await?.stream;
    let (found, shards) = (stream.describe().await?, stream.shards().await?);
    if found.retention_hours < WEEK_HOURS {
        let detail =
            format!("records are kept for {} hours, and a longer outage loses them", found.retention_hours);
        let fix = format!(
            "aws kinesis increase-stream-retention-period --stream-arn {} --retention-period-hours {WEEK_HOURS}",
            found.arn
        );
        findings.warn("retention", detail, fix);
    }
    if found.max_record_kib < Some(RECORD_KIB) {
        let detail = format!(
            "the limit is {} KiB, and DSQL stalls on a larger record",
            found.max_record_kib.unwrap_or(1024)
        );
        let fix = format!(
            "aws kinesis update-max-record-size --stream-arn {} --max-record-size-in-ki-b {RECORD_KIB}",
            found.arn
        );
        findings.warn("record size", detail, fix);
    }
    if let Some((shard, _)) = shards.last() {
        stream.try_reading(&found.arn, shard).await?;
    }
    Ok(format!("{} has {} shards and can be read", found.arn, shards.len()))
}

async fn state_and_sink(parts: &Parts, tables: Option<&Tables>, findings: &mut Findings) {
    let manifest = findings.note("state", async { parts.store().await?.manifest().await }.await, POLICY_FIX);
    if let Some(manifest) = &manifest {
        let history = manifest
            .as_ref()
            .map_or("is new".into(), |manifest| format!("has {} commits", manifest.checkpoint.commits));
        findings.add("state", "ok", format!("{} {history}", parts.config.state), None);
    }
    let mirror = manifest.flatten().unwrap_or_default().mirror;
    let fix = "Check the [sink] settings, that this machine can reach it, and the role's permissions.";
    let (Some(sink), Some(tables)) = (findings.note("sink", parts.sink().await, fix), tables) else { return };
    let (mut existing, before) = (0, findings.all.len());
    for table in &tables.mirrored {
        let outcome = sink.check(table, &mirror).await;
        let is_unreachable =
            outcome.as_ref().is_err_and(|error| !matches!(Stop::of(error), Some(Stop::Usage(_))));
        existing += usize::from(findings.note("sink", outcome, fix) == Some(true));
        if is_unreachable {
            break;
        }
    }
    if findings.all.len() == before {
        findings.add(
            "sink",
            "ok",
            format!("{existing} tables are ready and {} will be created", tables.mirrored.len() - existing),
            None,
        );
    }
}

async fn database(parts: &Parts, tables: Option<&Tables>, findings: &mut Findings) {
    let (Some(database), Ok(source), Some(tables)) = (&parts.database, parts.source_database(), tables)
    else {
        return;
    };
    let connected = database.connect().await.map(|_| "connected".into());
    let is_connected = connected.is_ok();
    findings.report(
        "database",
        connected,
        "Check database.url; for DSQL the role also needs dsql:DbConnect and an AWS IAM GRANT.",
    );
    for table in tables.mirrored.iter().filter(|_| is_connected) {
        let fix = |table: &TableSchema| {
            format!(
                "Check that it matches the schema, and GRANT SELECT ON {} to the mirror's role.",
                quoted_table(&table.name)
            )
        };
        findings.note("database", source.page(table, &Range::default(), 1).await, &fix(table));
    }
    if let Some(table) = tables.watermarks.as_ref().filter(|_| is_connected) {
        let sql = "SELECT has_table_privilege($1, 'INSERT') AND has_table_privilege($1, 'UPDATE')";
        match database.query(sql, &[quoted_table(table)]).await.map(|rows| rows[0].get(0)) {
            Ok(true) => findings.add("watermarks", "ok", format!("{table} can be written"), None),
            Ok(false) => findings.add(
                "watermarks",
                "failed",
                format!("{table} cannot be written"),
                Some(watermark_advice(table)),
            ),
            Err(error) => findings.warn(
                "watermarks",
                format!("{error:#}; `run` creates the table if it may"),
                watermark_advice(table),
            ),
        }
    }
}
