//! `check --schema`: what the mirror would do if the schema became that of a file. For an application's CI.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::{
    cli::{
        output::{Format, print, printable},
        parts::Parts,
    },
    model::{Stop, TableName, Version},
    schema::{self, Known, Tables},
    sink::{Sink, Terms, iceberg::check_partitioning},
    store::Manifest,
};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Nothing,
    Create,
    Follow,
    Scan,
    Pause,
    Leave,
}

#[derive(Serialize)]
struct Prediction {
    table: String,
    action: Action,
    changes: Vec<String>,
    /// Why it would pause.
    reason: Option<String>,
}

pub async fn check(file: &Path, parts: &Parts, is_offline: bool, format: Format) -> Result<()> {
    let config = &parts.config;
    let text = schema::read_file(file)?;
    ensure!(
        !is_offline || config.schema.is_some(),
        Stop::Usage("the present schema comes from the database; run without --offline".into())
    );
    let manifest = match is_offline {
        true => Manifest::default(),
        false => parts.store().await?.manifest().await?.unwrap_or_default(),
    };
    let present = parts.follow(parts.catalog().await?, &manifest)?;
    let in_file = |error| Stop::Usage(format!("{}: {error}", file.display()));
    let catalog = match present.catalog.read_at() {
        Some(_) => schema::propose(&text, &present.catalog, &Vec::from_iter(present.wanted()), config),
        None => schema::parse(&text),
    };
    // As if a worker had taken up the present schema.
    let mut known = Known { lineages: present.lineages.clone(), ..manifest.known() };
    known
        .targets
        .extend(present.mirrored.iter().map(|table| (table.name.to_string(), table.target.to_string())));
    let now = Version::at(parts.clock.now());
    let mut proposed =
        schema::follow(Arc::new(catalog.map_err(in_file)?), &known, config, now).map_err(in_file)?;
    proposed.favour_incumbents(|table| {
        known.targets.get(&table.name.to_string()) == Some(&table.target.to_string())
    });

    let sink = if is_offline { None } else { Some(parts.sink().await?) };
    let names: BTreeSet<_> = present.wanted().chain(proposed.wanted()).chain(&proposed.keyless).collect();
    let mut paused = Vec::new();
    for name in names {
        let mut prediction = predict(name, &present, &proposed);
        if prediction.reason.is_none() {
            prediction.reason = objection(name, &proposed, parts, sink.as_deref(), &manifest.mirror).await?;
        }
        if prediction.reason.is_some() {
            prediction.action = Action::Pause;
            paused.push(name.to_string());
        }
        print(if format.json {
            serde_json::to_string(&prediction)?
        } else {
            printable(&prediction.describe())
        })?;
    }
    ensure!(paused.is_empty(), Stop::Attention(format!("this schema would pause {}", paused.join(", "))));
    Ok(())
}

fn predict(name: &TableName, present: &Tables, proposed: &Tables) -> Prediction {
    let migration = proposed.migrations.iter().find(|migration| migration.table == *name);
    let mut changes = migration.map(|migration| migration.steps.clone()).unwrap_or_default();
    changes.extend(proposed.keyless.contains(name).then(|| "it has no primary key".into()));
    let holds = migration.map(|migration| migration.holds.join(". ")).filter(|holds| !holds.is_empty());
    let action = match migration {
        _ if !proposed.wanted().any(|wanted| wanted == name) => Action::Leave,
        _ if !present.wanted().any(|wanted| wanted == name) => Action::Create,
        Some(migration) if migration.doubted_until.is_some() => Action::Scan,
        Some(_) => Action::Follow,
        None => Action::Nothing,
    };
    let reason = proposed.refused.get(name).map(|refusal| refusal.reason.clone()).or(holds);
    Prediction { table: name.to_string(), action, changes, reason }
}

/// Why the sink would not take the table as proposed.
async fn objection(
    name: &TableName,
    proposed: &Tables,
    parts: &Parts,
    sink: Option<&dyn Sink>,
    mirror: &str,
) -> Result<Option<String>> {
    let Some(table) = proposed.mirrored.iter().find(|table| table.name == *name) else { return Ok(None) };
    let table = table.in_sink().next().unwrap_or(table);
    let terms = Terms { may_discard: parts.config.can_mend(), ..Terms::default() };
    let outcome = match sink {
        Some(sink) => sink.check(table, mirror, &terms).await,
        None => check_partitioning(table).map(|()| None),
    };
    match outcome {
        Err(error) if matches!(Stop::of(&error), Some(Stop::Usage(_))) => Ok(Some(format!("{error:#}"))),
        Err(error) => Err(error),
        Ok(fit) => {
            let mut fit = fit.unwrap_or_default();
            if let Some(why) = fit.objections.pop() {
                return Ok(Some(format!("sink table {} {why}", table.target)));
            }
            let discard = fit.discards.pop().filter(|_| parts.config.pauses_before_discarding);
            Ok(discard
                .map(|why| format!("sink table {} {why}, and schema.on_change is \"pause\"", table.target)))
        }
    }
}

impl Prediction {
    fn describe(&self) -> String {
        let action = match self.action {
            Action::Nothing => "no change",
            Action::Create => "would be added",
            Action::Follow => "would be followed",
            Action::Scan => "would be followed, and scanned",
            Action::Pause => "would pause",
            Action::Leave => "would not be mirrored; any sink table stays",
        };
        match self.reason.clone().unwrap_or(self.changes.join("; ")) {
            detail if detail.is_empty() => format!("{}: {action}", self.table),
            detail => format!("{}: {action}: {detail}", self.table),
        }
    }
}
