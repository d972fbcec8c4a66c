//! `check --deep`: does all that a worker will do, on scratch objects that no worker uses.

mod plans;
mod scratch_table;
mod sink;
mod stream;

use super::findings::{Findings, POLICY_FIX};
use crate::{cli::parts::Parts, schema::Tables};

/// The IAM policy lets a role drop only tables whose names start so.
pub const SCRATCH_TABLE_PREFIX: &str = "dsql_mirror_check_";

/// What the plain checks found to work. The rest has been reported, and is not tried again.
pub struct Passed<'a> {
    pub tables: Option<&'a Tables>,
    pub source: bool,
    pub database: bool,
}

pub async fn check(parts: &Parts, passed: Passed<'_>, findings: &mut Findings) {
    // Its own for each run, so that runs do not meet.
    let name = format!("{SCRATCH_TABLE_PREFIX}{:08x}", rand::random::<u32>());
    let state = async { parts.store().await?.rehearse(&parts.config.state, &name).await };
    let detail = "a scratch file was written once only, read, listed and deleted";
    findings.report("state writes", state.await.map(|()| detail.into()), POLICY_FIX);

    sink::check(parts, passed.tables, &name, findings).await;
    let tables = passed.tables.filter(|_| passed.database);
    if passed.source {
        stream::check(parts, tables, &name, findings).await;
    }
    if let Some(tables) = tables {
        plans::check(parts, tables, findings).await;
    }
}
