//! `checkpoint`: show and reset.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    output::{Format, print, print_table},
    parts::Parts,
};
use crate::{
    model::{Position, Start, Stop},
    store::{Request, positions},
};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List how far each shard or file has been committed
    Show(Format),
    /// Forget the positions and read again. Rows and tombstones stay, so this is safe to repeat
    Reset {
        /// "earliest", "latest" or a time [default: source.start]
        #[arg(long, value_name = "START")]
        to: Option<Start>,
    },
}

pub async fn run(verb: Verb, parts: Parts) -> Result<()> {
    match verb {
        Verb::Show(format) => show(format, &parts).await,
        Verb::Reset { to } => {
            let start = to.unwrap_or(parts.config.start).pinned(parts.clock.now());
            ensure!(start.time() <= Some(parts.clock.now()), Stop::Usage("--to is in the future".into()));
            parts.ask(parts.tables().await?, Request::Reset(start), Vec::new()).await?;
            let from = start.time().map_or("the earliest record".into(), |time| time.to_string());
            Ok(print(format!("The checkpoint is reset; reading starts from {from}."))?)
        }
    }
}

async fn show(format: Format, parts: &Parts) -> Result<()> {
    let store = parts.store().await?;
    let checkpoint = store.manifest().await?.unwrap_or_default().checkpoint;
    let rows = positions::read(&store, &checkpoint).await?.into_iter().filter_map(|(name, position)| match position {
        Position::File(file) => {
            let finished = file.read_whole.is_some() && !file.unfinished;
            Some(json!({"name": name, "position": file.line.to_string(), "read_to": null, "finished": finished}))
        }
        Position::Shard(shard) => {
            Some(json!({"name": name, "position": shard.last.map(|(sequence, _)| sequence), "read_to": shard.read_to, "finished": shard.ended}))
        }
        Position::Stream { .. } | Position::Gone => None,
    });
    let rows: Vec<_> = rows.collect();
    if format.json {
        return Ok(rows.iter().try_for_each(print)?);
    }
    if rows.is_empty() {
        return Ok(print("There is no checkpoint yet.")?);
    }
    let text = |value: &Value| {
        if value.is_null() { "-".into() } else { value.as_str().map_or(value.to_string(), str::to_owned) }
    };
    let cells =
        rows.iter().map(|row| ["name", "position", "read_to", "finished"].map(|key| text(&row[key])).into());
    Ok(print_table(["shard or file", "sequence number or lines", "read to", "finished"], cells)?)
}
