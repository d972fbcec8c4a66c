//! `verify`: names the rows that differ from the source, and has them mended if asked.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use async_trait::async_trait;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::{
    output::{Format, print, printable},
    parts::Parts,
};
use crate::{
    model::{KeySeed, Stop, TableName, TableSchema},
    normalize::Normalizer,
    pipeline::Settling,
    platform::Pulse,
    scan::{Difference, IS_BEHIND, KeyText, Scanner, Sharing, Verdict, Witness},
    state::Budget,
    store::Request,
};

#[derive(clap::Args)]
pub struct Args {
    /// As schema.table [default: all]
    tables: Vec<String>,
    /// Then scan the tables that differ, writing only the rows that do
    #[arg(long)]
    repair: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args, parts: Parts) -> Result<()> {
    let (config, store) = (&parts.config, parts.store().await?);
    let sink = parts.sink().await?;
    let reader = sink
        .abilities()
        .reader
        .ok_or(Stop::Usage("Firehose cannot be read back, so it cannot be verified".into()))?;
    let (database, tables) = (parts.source_database()?, parts.tables().await?);
    let names = Parts::choose_keyed(&tables, &args.tables)?;
    let settings = config.database.as_ref().context("there is no [database]")?;
    let scanner = Scanner {
        database,
        reader: Some(reader),
        normalizer: Arc::new(Normalizer::new(tables.clone(), KeySeed(rand::random(), rand::random()), false)),
        budget: Budget::new(config.limits.index_bytes(), config.limits.spill_folder.clone()),
        sharing: Sharing::new(settings),
        pulse: Pulse::default(),
    };
    let mut damaged = Vec::new();
    let mut unreadable = Vec::new();
    let refused = tables.refused.iter().filter(|_| args.tables.is_empty());
    for (name, refusal) in refused {
        print_failure(name, &refusal.reason, args.format)?;
        unreadable.push((name, anyhow!(Stop::Usage(refusal.reason.clone()))));
    }
    let manifest = store.manifest().await?.unwrap_or_default();
    let mut chosen = Vec::new();
    for table in tables.mirrored.iter().filter(|table| names.contains(&table.name.to_string())) {
        if manifest.place_of(&table.name).is_some() {
            print_failure(&table.name, IS_BEHIND, args.format)?;
            unreadable.push((&table.name, anyhow!(IS_BEHIND)));
        } else {
            chosen.push(table);
        }
    }
    let mut loading: BTreeSet<_> = chosen.iter().map(|table| table.name.clone()).collect();
    loading.retain(|name| !manifest.table(name).load.loaded || manifest.awaits_scan(name));
    for name in &loading {
        tracing::warn!("{name} is still loading, so rows that its scan has yet to reach will differ");
    }
    let settling = Settling {
        store: store.clone(),
        clock: parts.clock.clone(),
        time: settings.settle,
        pulse: Pulse::default(),
    };
    let ids: Vec<_> = chosen.iter().map(|table| table.id).collect();
    let verdicts = scanner.verify(&ids, &Terminal::new(settling, loading, args.format)).await;
    for (table, verdict) in chosen.into_iter().zip(verdicts) {
        match verdict {
            Ok(verdict) => damaged.extend((verdict.differences() > 0).then_some(&table.name)),
            // A scan also mends a table that has lost files.
            Err(_) if args.repair && !sink.lost_files(table).await.unwrap_or_default().is_empty() => {
                damaged.push(&table.name);
            }
            Err(error) => unreadable.push((&table.name, error)),
        }
    }
    drop(scanner);
    if !damaged.is_empty() && !args.repair {
        let is_idle = store.manifest().await?.is_none_or(|manifest| store.is_vacant(&manifest));
        let note =
            if is_idle { " No worker is running, so changes may only be waiting in the stream." } else { "" };
        let arguments: Vec<_> = damaged.iter().map(|name| name.as_argument()).collect();
        bail!(Stop::Attention(format!(
            "the mirror differs from its source.{note} To mend it: dsql-mirror verify --repair {}",
            arguments.join(" ")
        )));
    }
    if !damaged.is_empty() {
        let names: Vec<_> = damaged.iter().map(ToString::to_string).collect();
        parts.ask(tables.clone(), Request::Scan { tables: names.clone(), from: None }, names.clone()).await?;
        print(if args.format.json {
            json!({"repaired": names}).to_string()
        } else {
            format!("Repaired {}", names.join(", "))
        })?;
    }
    let count = unreadable.len();
    match unreadable.into_iter().next() {
        Some((name, error)) => {
            Err(error.context(format!("{count} of the tables could not be verified, first {name}")))
        }
        None => Ok(()),
    }
}

/// Prints each difference and verdict, and shows progress if stderr is a terminal.
struct Terminal {
    settling: Settling,
    loading: BTreeSet<TableName>,
    progress: ProgressBar,
    format: Format,
}

impl Terminal {
    fn new(settling: Settling, loading: BTreeSet<TableName>, format: Format) -> Self {
        let style = ProgressStyle::with_template("{spinner} {elapsed}: compared {human_pos} rows{msg}");
        let progress = ProgressBar::new_spinner().with_style(style.expect("the template is valid"));
        progress.enable_steady_tick(Duration::from_millis(200));
        Self { settling, loading, progress: progress.with_finish(ProgressFinish::AndClear), format }
    }
}

#[async_trait]
impl Witness for Terminal {
    async fn settle(&self, tables: Vec<String>) -> Result<Vec<String>> {
        let time = humantime::format_duration(self.settling.time);
        tracing::info!(tables = tables.len(), rows = self.progress.position(), "waiting for late changes");
        self.progress
            .set_message(format!("; waiting {time} for late changes to {} of the tables", tables.len()));
        let outcome = self.settling.settle(tables).await;
        self.progress.set_message("");
        outcome
    }

    fn note_verdict(&self, table: &TableSchema, verdict: &Result<Verdict>) {
        let print = || match verdict {
            Ok(verdict) => {
                print_verdict(&table.name, *verdict, self.loading.contains(&table.name), self.format)
            }
            Err(error) => print_failure(&table.name, &format!("{error:#}"), self.format),
        };
        // If nobody is reading, the exit status still tells.
        self.progress.suspend(print).ok();
    }

    fn note_rows(&self, rows: usize) {
        self.progress.inc(rows as u64);
    }

    fn note_difference(&self, table: &TableSchema, difference: Difference, key: &KeyText) -> Result<()> {
        self.progress.suspend(|| print_difference(&table.name, difference, key, self.format))
    }
}

fn print_difference(table: &TableName, difference: Difference, key: &KeyText, format: Format) -> Result<()> {
    let word = json!(difference);
    Ok(print(match format.json {
        true => json!({"table": table.to_string(), "difference": word, "key": key}).to_string(),
        false => printable(&format!("{} {table} ({})", word.as_str().unwrap_or_default(), key.join(", "))),
    })?)
}

fn print_verdict(table: &TableName, verdict: Verdict, is_loading: bool, format: Format) -> Result<()> {
    if format.json {
        let mut line = json!(verdict);
        line["table"] = table.to_string().into();
        line["loading"] = is_loading.into();
        return Ok(print(line)?);
    }
    let Verdict { rows, missing, extra, differing, changing } = verdict;
    let busy =
        if changing > 0 { format!("; {changing} never stood still to be compared") } else { String::new() };
    let loading = if is_loading { "; it is still loading" } else { "" };
    Ok(print(printable(&format!(
        "{table}: {rows} rows; {missing} missing, {extra} extra, {differing} differing{busy}{loading}"
    )))?)
}

fn print_failure(table: &TableName, error: &str, format: Format) -> Result<()> {
    Ok(print(match format.json {
        true => json!({"table": table.to_string(), "error": error}).to_string(),
        false => printable(&format!("{table}: cannot be verified: {error}")),
    })?)
}
