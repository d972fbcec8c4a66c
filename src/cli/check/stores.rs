//! Checks the state store and the sink, and that they agree.

use anyhow::{Result, ensure};
use secrecy::SecretString;

use super::{
    SINK_FIX,
    findings::{Findings, POLICY_FIX},
};
use crate::{
    cli::parts::Parts,
    config::SinkConfig,
    model::{Digest, Stop, TableName, TableSchema},
    pipeline::stored_status,
    schema::Tables,
    sink::{Sink, Terms, postgres::Postgres},
    store::Manifest,
};

/// None if it cannot be read.
pub async fn state(parts: &Parts, findings: &mut Findings) -> Option<Manifest> {
    let store = findings.note("state", parts.store().await, POLICY_FIX)?;
    let Some(manifest) = findings.note("state", store.manifest().await, POLICY_FIX)? else {
        findings.ok("state", format!("{} is new", parts.config.state));
        return Some(Manifest::default());
    };
    match findings.note("state", store.damaged_files(&manifest).await, POLICY_FIX).as_deref() {
        None => {}
        Some([]) => findings
            .ok("state", format!("{} has {} commits", parts.config.state, manifest.main.checkpoint.commits)),
        Some(damaged) => {
            damaged
                .iter()
                .for_each(|(file, _)| findings.fail("state", file.to_string(), "dsql-mirror state repair"));
        }
    }
    // As the last worker reported them. The cause may have been mended since, so these are warnings.
    for table in stored_status(&manifest).tables {
        if let Some((reason, remedy)) = table.reason.zip(table.remedy) {
            findings.warn(
                &format!("table {}", table.name),
                format!("it is {}: {reason}", table.state.name()),
                remedy,
            );
        }
    }
    Some(manifest)
}

pub async fn sink(
    parts: &Parts,
    tables: Option<&Tables>,
    manifest: Option<&Manifest>,
    findings: &mut Findings,
) {
    let Some(sink) = findings.note("sink", parts.sink().await, SINK_FIX) else { return };
    let Some(tables) = tables else { return };
    let mirror = manifest.map_or("", |manifest| &manifest.mirror);
    let terms = Terms { may_discard: parts.config.can_mend(), ..Terms::default() };
    let mut existing = 0;
    let mut refused = 0;
    let in_sink: Vec<_> = tables.mirrored.iter().flat_map(TableSchema::in_sink).collect();
    for &table in &in_sink {
        let outcome = sink.check(table, mirror, &terms).await;
        let is_unreachable =
            outcome.as_ref().is_err_and(|error| !matches!(Stop::of(error), Some(Stop::Usage(_))));
        if is_unreachable {
            findings.note("sink", outcome, SINK_FIX);
            return;
        }
        // Without the state, every table would seem to be another mirror's.
        let Some(manifest) = manifest else { return };
        let Some(fit) = findings.note("sink", outcome, SINK_FIX) else {
            refused += 1;
            continue;
        };
        existing += usize::from(fit.is_some());
        let whole = is_whole(&*sink, table, fit.is_some(), manifest).await;
        let fix = "With a [database], a worker repairs it. Otherwise `dsql-mirror checkpoint reset` accepts it once a worker has reported it.";
        refused += usize::from(findings.note(&format!("table {}", table.name), whole, fix).is_none());
    }
    if let SinkConfig::Postgres { url } = &parts.config.sink {
        let outcome = constraints(parts, url, tables, findings).await;
        findings.note("sink", outcome, SINK_FIX);
    }
    if let Some(manifest) = manifest {
        let outcome = leftovers(&*sink, tables, manifest, findings).await;
        findings.note("sink", outcome, SINK_FIX);
    }
    if refused == 0 {
        let new = in_sink.len() - existing;
        findings.ok("sink", format!("{existing} tables are ready and {new} will be created"));
    }
}

/// Reads the table's metadata, and looks for each file that it names.
async fn is_whole(sink: &dyn Sink, table: &TableSchema, exists: bool, manifest: &Manifest) -> Result<()> {
    let stored = manifest.table(&table.name);
    let may_be_empty = match &stored.history {
        Some(history) if table.is_history() => {
            history.target != table.target.to_string() || history.newest.is_none()
        }
        _ => table.is_history() || !manifest.is_incumbent(table) || stored.expects(Digest::default()),
    };
    ensure!(exists || may_be_empty, "sink table {} has been dropped", table.target);
    let mut lost = sink.lost_files(table).await?;
    if !lost.is_empty() {
        // A worker may have replaced and removed them meanwhile.
        lost = &lost & &sink.lost_files(table).await?;
    }
    let first = lost.first().map_or("", String::as_str);
    ensure!(
        lost.is_empty(),
        "sink table {} has lost {} of its files, first {first}",
        table.target,
        lost.len()
    );
    Ok(())
}

async fn leftovers(
    sink: &dyn Sink,
    tables: &Tables,
    manifest: &Manifest,
    findings: &mut Findings,
) -> Result<()> {
    for target in manifest.unmirrored_under(tables) {
        if sink.holds(&TableName::parse(&target), &manifest.mirror).await? {
            findings.warn(
                &format!("sink table {target}"),
                "it is no longer mirrored, and may hold rows that the source has erased",
                "Drop it from the sink once nobody needs it.",
            );
        }
    }
    Ok(())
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
