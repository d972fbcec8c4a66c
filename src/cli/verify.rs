//! `verify`: names the rows that differ from the source, and has them mended if asked.

use std::sync::Arc;

use anyhow::{Result, bail};
use futures::FutureExt;
use serde_json::json;

use super::{
    output::{Format, print, printable},
    parts::Parts,
};
use crate::{
    model::{KeySeed, Stop},
    normalize::Normalizer,
    pipeline::settled,
    scan::{Difference, KeyText, Scanner},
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
    let reader = parts
        .sink()
        .await?
        .reader()
        .ok_or(Stop::Usage("Firehose cannot be read back, so it cannot be verified".into()))?;
    let (database, tables) = (parts.source_database()?, parts.tables().await?);
    let names = Parts::choose(&tables, &args.tables)?;
    let scanner = Scanner {
        database,
        reader: Some(reader),
        normalizer: Arc::new(Normalizer::new(tables.clone(), KeySeed(rand::random(), rand::random()), false)),
        budget: Budget::new(config.limits.index_bytes(), config.limits.spill_folder.clone()),
        rows_per_second: config.database.as_ref().and_then(|database| database.rows_per_second),
    };
    let settle = config.database.as_ref().map(|database| database.settle).unwrap_or_default();
    let wait = || settled(store.clone(), parts.clock.clone(), settle).boxed();
    let mut damaged = Vec::new();
    for (at, name) in tables
        .mirrored
        .iter()
        .map(|table| table.name.to_string())
        .enumerate()
        .filter(|(_, name)| names.contains(name))
    {
        let mut report = |difference: Difference, key: &KeyText| match (args.format.json, json!(difference)) {
            (true, difference) => Ok(print(json!({"table": name, "difference": difference, "key": key}))?),
            (false, word) => Ok(print(printable(&format!(
                "{} {name} ({})",
                word.as_str().unwrap_or_default(),
                key.join(", ")
            )))?),
        };
        let verdict = scanner.verify(at, &wait, &mut report).await?;
        let mut line = json!(verdict);
        line["table"] = name.clone().into();
        let busy = if verdict.changing > 0 {
            format!("; {} never stood still to be compared", verdict.changing)
        } else {
            String::new()
        };
        let text = format!(
            "{name}: {} rows; {} missing, {} extra, {} differing{busy}",
            verdict.rows, verdict.missing, verdict.extra, verdict.differing
        );
        print(if args.format.json { line.to_string() } else { printable(&text) })?;
        damaged.extend((verdict.differences() > 0).then_some(name));
    }
    if damaged.is_empty() {
        return Ok(());
    }
    if !args.repair {
        let is_idle = store.manifest().await?.is_none_or(|manifest| store.is_vacant(&manifest));
        let note =
            if is_idle { " No worker is running, so changes may only be waiting in the stream." } else { "" };
        bail!(Stop::Attention(format!(
            "the mirror differs from its source.{note} To mend it: dsql-mirror verify --repair {}",
            damaged.join(" ")
        )));
    }
    drop(scanner);
    parts.ask(tables, Request::Scan { tables: damaged.clone(), from: None }, damaged.clone()).await?;
    Ok(print(if args.format.json {
        json!({"repaired": damaged}).to_string()
    } else {
        format!("Repaired {}", damaged.join(", "))
    })?)
}
