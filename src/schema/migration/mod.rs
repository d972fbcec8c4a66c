//! Compares the catalog with what was known of it, and decides what each migration calls for.
//!
//! `tracer` finds which known table each one is, and `columns` what has become of its columns.

mod columns;
#[cfg(test)]
mod tests;
mod tracer;

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Catalog, Refusal, SourceTable, Tables,
    mapping::{hint, map_table, refuse_shared_targets},
};
use crate::{
    config::{Config, SinkConfig},
    model::{Lineage, TableName, TableSchema, Version},
};
use tracer::Tracer;

/// What the state store remembers, by source name.
#[derive(Clone, Default)]
pub struct Known {
    pub lineages: BTreeMap<String, Lineage>,
    /// The sink table that each has been written to.
    pub targets: BTreeMap<String, String>,
}

/// What has happened to one table, and what the mirror does about it.
#[derive(Clone, Debug, PartialEq)]
pub struct Migration {
    pub table: TableName,
    /// In plain words.
    pub steps: Vec<String>,
    /// Records up to this time may mean other things by their names, so a scan must stand in for them.
    pub doubted_until: Option<Version>,
    /// There is a sign that they do. Otherwise the scan only fills in what they may lack.
    pub is_ambiguous: bool,
    /// Why the table must wait for `resume`.
    pub holds: Vec<String>,
}

/// What a comparison has found, whatever the sink and the settings.
#[derive(Default)]
struct Findings {
    steps: Vec<String>,
    /// Why only a scan can make the table right.
    ambiguities: Vec<String>,
    /// A scan would fill in something, but the table is usable without.
    wants_scan: bool,
    /// Following it takes data from the sink.
    discards: bool,
    /// A mirrored column has a new name that `renamed` does not cover.
    renames: bool,
    /// Why an excluded column might reach the sink.
    leaks: Vec<String>,
}

/// For a verb that has no state store.
pub fn map(catalog: Catalog, config: &Config) -> Result<Tables, String> {
    let tables = follow(Arc::new(catalog), &Known::default(), config, Version::default())?;
    Ok(Tables { passes_over_the_unknown: false, ..tables })
}

/// Fails only for what concerns no single table. A table that cannot be mirrored is refused alone.
/// Every migration that the catalog shows took place before `now`.
pub fn follow(catalog: Arc<Catalog>, known: &Known, config: &Config, now: Version) -> Result<Tables, String> {
    let watermarks = config.database.as_ref().and_then(|database| database.watermark_table.clone());
    let is_admitted =
        |table: &SourceTable| config.filter.admits(&table.name) && Some(&table.name) != watermarks.as_ref();
    check_names(&catalog, known, config, is_admitted)?;
    let mut tables = Tables {
        mirrored: Vec::new(),
        refused: BTreeMap::new(),
        keyless: Default::default(),
        watermarks: watermarks.clone(),
        filter: config.filter.clone(),
        catalog: catalog.clone(),
        lineages: BTreeMap::new(),
        migrations: Vec::new(),
        former_names: BTreeMap::new(),
        passes_over_the_unknown: catalog.read_at().is_some() && config.can_mend(),
        doubted_until: BTreeMap::new(),
    };
    let tracer = Tracer { catalog: &catalog, known, config, now };
    for table in &catalog.tables {
        if is_admitted(table) && can_be_mirrored(table, config) {
            add_wanted(&mut tables, &tracer, table);
            continue;
        }
        tables.keyless.extend(is_admitted(table).then(|| table.name.clone()));
        // Its column lists must follow it to a name that is mirrored, and its section must stay valid once it is gone.
        let (lineage, ..) = tracer.trace(table);
        if !lineage.sections.is_empty() || config.tables.contains_key(&table.name) {
            tables.lineages.insert(table.name.to_string(), lineage);
        }
    }
    add_departed(&mut tables, &tracer);
    refuse_shared_targets(&mut tables, &config.sink);
    Ok(tables)
}

fn can_be_mirrored(table: &SourceTable, config: &Config) -> bool {
    !table.key.is_empty() || config.has_history(&table.name)
}

fn check_names(
    catalog: &Catalog,
    known: &Known,
    config: &Config,
    is_admitted: impl Fn(&SourceTable) -> bool,
) -> Result<(), String> {
    let names: Vec<_> = catalog.tables.iter().map(|table| table.name.to_string()).collect();
    // A mistyped name would leave its column list unapplied.
    let was_never_a_table = |name: &String| !names.contains(name) && !known.lineages.contains_key(name);
    if let Some(name) = config.tables.keys().map(ToString::to_string).find(was_never_a_table) {
        return Err(format!("table.{name:?}: the schema has no such table{}", hint(&name, &names)));
    }
    for (setting, pattern) in config.filter.unmatched(&names) {
        tracing::warn!("tables.{setting}: {pattern} matches no table{}", hint(pattern, &names));
    }
    let admitted: Vec<_> = catalog.tables.iter().filter(|table| is_admitted(table)).collect();
    if !admitted.iter().any(|table| can_be_mirrored(table, config)) && config.schema.is_some() {
        return Err(match (names.is_empty(), admitted.is_empty()) {
            (true, _) => "the schema has no CREATE TABLE statement".into(),
            (_, true) => "tables.include and tables.exclude leave no table to mirror".into(),
            _ => "no table has a primary key, so there is nothing to mirror; without one, a table can only have a history (tables.history)".into(),
        });
    }
    Ok(())
}

fn add_wanted(tables: &mut Tables, tracer: &Tracer, table: &SourceTable) {
    let Tracer { known, config, now, .. } = *tracer;
    let name = table.name.to_string();
    let (lineage, rules, findings) = tracer.trace(table);
    let schema = map_table(&table.name, &lineage, &rules);
    let is_in_the_sink = match &schema {
        Ok(schema) => known.targets.values().any(|target| *target == schema.target.to_string()),
        Err(_) => known.targets.contains_key(&name),
    };
    let is_firehose = matches!(config.sink, SinkConfig::Firehose(_));
    let is_ambiguous = !findings.ambiguities.is_empty();
    if is_in_the_sink && is_ambiguous && config.database.is_none() && !is_firehose && !table.key.is_empty() {
        let reason =
            schema.map_or_else(|error| in_section(&name, &error), |schema| unmendable(&schema, &findings));
        tables.refused.insert(table.name.clone(), Refusal { reason, contender: None });
        // What was known stays, so that it is refused until a scan or a new target makes it right.
        tables.lineages.extend(known.lineages.get(&name).map(|old| (name, old.clone())));
        return;
    }
    match schema {
        Ok(schema) => tables.mirrored.push(Arc::new(schema)),
        Err(error) => {
            let reason = in_section(&name, &error);
            tables.refused.insert(table.name.clone(), Refusal { reason, contender: None });
        }
    }
    tables.lineages.insert(name, lineage);

    let scans = match is_firehose {
        true => is_ambiguous && is_in_the_sink && config.database.is_some(),
        false => (is_ambiguous || findings.wants_scan) && config.can_mend(),
    };
    let mut holds = findings.leaks.clone();
    holds.extend(hold_for_the_sink(&findings, config).filter(|_| is_in_the_sink));
    if !findings.steps.is_empty() || scans || !holds.is_empty() {
        let doubted_until = scans.then_some(now);
        tables.migrations.push(Migration {
            table: table.name.clone(),
            steps: findings.steps,
            doubted_until,
            is_ambiguous,
            holds,
        });
    }
}

fn in_section(table: &str, error: &str) -> String {
    format!("table.{table:?}.{error}")
}

fn unmendable(table: &TableSchema, findings: &Findings) -> String {
    format!(
        "only a scan could make sink table {} right, since {}. Add a [database], and the mirror does that. If a column \
         was only renamed, set `renamed`. {}, and run `dsql-mirror checkpoint reset`",
        table.target,
        findings.ambiguities.join(", and "),
        table.new_target_advice()
    )
}

fn hold_for_the_sink(findings: &Findings, config: &Config) -> Option<String> {
    let what = findings.steps.join("; ");
    let advice = match &config.sink {
        SinkConfig::Firehose(_) if !findings.ambiguities.is_empty() => {
            "The mirror cannot change the table that Firehose fills. Give that table the source's present columns and \
             key, and delete its rows. With a [database], every row is then sent again"
        }
        SinkConfig::Firehose(_) if findings.renames => {
            "The mirror cannot change the table that Firehose fills. Rename the columns there too, and in the \
             stream's unique keys"
        }
        SinkConfig::Firehose(_) => return None,
        _ if findings.discards && config.pauses_before_discarding => {
            "Following that discards data in the sink, and schema.on_change is \"pause\""
        }
        _ => return None,
    };
    Some(format!("{what}. {advice}"))
}

/// Tables that were known, and whose names no longer mean a mirrored table.
fn add_departed(tables: &mut Tables, tracer: &Tracer) {
    let Tracer { catalog, known, config, now } = *tracer;
    for (name, old) in &known.lineages {
        if tables.lineages.contains_key(name) {
            continue;
        }
        let table = TableName::parse(name);
        let gone_at = old.gone_at.unwrap_or(now);
        let is_of_use = known.targets.contains_key(name)
            || config.tables.contains_key(&table)
            || !old.sections.is_empty();
        if !is_of_use && gone_at < now.minus(config.keep_tombstones) {
            continue;
        }
        tables.lineages.insert(name.clone(), Lineage { gone_at: Some(gone_at), ..old.clone() });

        let is_shown = catalog.continues(old) && catalog.table(&table).is_none();
        let successor = catalog.tables.iter().find(|table| is_shown && table.could_follow(old));
        if is_shown && catalog.read_at().is_none() {
            tables.former_names.insert(table.clone(), successor.map(|table| table.name.clone()));
        }
        if old.gone_at.is_none() && known.targets.contains_key(name) {
            let step = match successor {
                Some(successor) => format!("it was renamed to {}", successor.name),
                None if is_shown => "it was dropped".into(),
                None => "it is no longer mirrored".into(),
            };
            tables.migrations.push(Migration {
                table,
                steps: vec![step],
                doubted_until: None,
                is_ambiguous: false,
                holds: Vec::new(),
            });
        }
    }
}
