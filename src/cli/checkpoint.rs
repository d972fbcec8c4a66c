//! `checkpoint`: show and reset.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::{
    output::{Format, print, print_table},
    parts::Parts,
};
use crate::{
    model::{Position, Start, Stop, Time},
    store::{Request, positions},
};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List how far each shard or file has been committed
    Show(Format),
    /// Forget the positions and read again; with a [database], scan every table too. Rows and
    /// tombstones stay, so this is safe to repeat
    Reset {
        /// "earliest", "latest" or a time. Unread records from before it are skipped
        #[arg(long, value_name = "START", default_value = "earliest")]
        to: Start,
    },
}

#[derive(Serialize)]
struct Row {
    name: String,
    position: Option<String>,
    read_to: Option<Time>,
    finished: bool,
}

impl Row {
    fn of((name, position): (String, Position)) -> Option<Self> {
        let (position, read_to, finished) = match position {
            Position::File(file) => {
                (Some(file.line.to_string()), None, file.read_whole.is_some() && !file.unfinished)
            }
            Position::Shard(shard) => {
                (shard.last.map(|(sequence, _)| sequence.0), Some(shard.read_to), shard.ended)
            }
            Position::Stream { .. } | Position::Gone => return None,
        };
        Some(Self { name, position, read_to, finished })
    }

    fn cells(self) -> Vec<String> {
        let or_dash = |text: Option<String>| text.unwrap_or("-".into());
        let read_to = self.read_to.map(|time| time.to_string());
        vec![self.name, or_dash(self.position), or_dash(read_to), self.finished.to_string()]
    }
}

pub async fn run(verb: Verb, parts: Parts) -> Result<()> {
    match verb {
        Verb::Show(format) => show(format, &parts).await,
        Verb::Reset { to } => {
            let start = to.pinned(parts.clock.now());
            ensure!(start.time() <= Some(parts.clock.now()), Stop::Usage("--to is in the future".into()));
            parts.ask(parts.tables().await?, Request::Reset(start), Vec::new()).await?;
            let from = start.time().map_or("the earliest record".into(), |time| time.to_string());
            Ok(print(format!("The checkpoint is reset; reading starts from {from}."))?)
        }
    }
}

async fn show(format: Format, parts: &Parts) -> Result<()> {
    let store = parts.store().await?;
    let checkpoint = store.manifest().await?.unwrap_or_default().main.checkpoint;
    let rows: Vec<_> = positions::read(&store, &checkpoint).await?.into_iter().filter_map(Row::of).collect();
    if format.json {
        return rows.iter().try_for_each(|row| Ok(print(serde_json::to_string(row)?)?));
    }
    if rows.is_empty() {
        return Ok(print("There is no checkpoint yet.")?);
    }
    let heading = ["shard or file", "sequence number or lines", "read to", "finished"];
    Ok(print_table(heading, rows.into_iter().map(Row::cells))?)
}
