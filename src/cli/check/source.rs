//! Checks the Kinesis stream or the folder of files, and DSQL's stream behind it.

use anyhow::Result;

use super::findings::{Findings, POLICY_FIX};
use crate::{
    cli::parts::Parts,
    config::{KinesisConfig, SourceConfig},
    observe::{Severity, upstream},
    platform::objects::Location,
    source::files::Files,
};

const WEEK_HOURS: u32 = 7 * 24;
const RECORD_KIB: i32 = 10_240;

/// Returns whether the source can be read.
pub async fn check(parts: &Parts, findings: &mut Findings) -> bool {
    let outcome = match &parts.config.source {
        SourceConfig::Kinesis(config) => kinesis(parts, config, findings).await,
        SourceConfig::Files(location) => files(parts, location).await,
    };
    let is_readable = findings.report("source", outcome, POLICY_FIX);
    if let Some((cluster, stream)) = &parts.config.upstream {
        match findings.note(
            "upstream",
            upstream::trouble(&parts.source_aws, cluster, stream).await,
            POLICY_FIX,
        ) {
            Some(Some(trouble)) if trouble.severity == Severity::Error => {
                findings.fail("upstream", trouble.message, trouble.remedy);
            }
            Some(Some(trouble)) => findings.warn("upstream", trouble.message, trouble.remedy),
            Some(None) => findings.ok("upstream", "the DSQL stream is ACTIVE"),
            None => {}
        }
    }
    is_readable
}

async fn files(parts: &Parts, location: &Location) -> Result<String> {
    let source = Files::open(location, &parts.aws, parts.clock.clone(), parts.board.clone()).await?;
    Ok(format!("{} files in {location}", source.try_reading(location).await?))
}

async fn kinesis(parts: &Parts, config: &KinesisConfig, findings: &mut Findings) -> Result<String> {
    let stream = parts.kinesis(config).await?.stream;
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
    if let Some(name) = &config.consumer {
        stream.consumer(&found.arn, name).await?;
    }
    Ok(format!("{} has {} shards and can be read", found.arn, shards.len()))
}
