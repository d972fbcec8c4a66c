//! `dead-letters`: list, show, replay and drop.

use std::{collections::BTreeSet, io::Write};

use anyhow::{Result, bail};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{
    output::{Format, print, print_table, printable},
    parts::Parts,
};
use crate::{
    model::Stop,
    store::{
        Request,
        letters::{self, StoredLetter},
    },
};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List them, with position and cause
    List(Format),
    /// Print one's raw records
    Show {
        /// As `list` gives it
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Send them down the ordinary path again; nothing newer is overwritten
    Replay {
        /// As `list` gives them [default: all]
        ids: Vec<String>,
        /// Every one, as when no id is given
        #[arg(long, conflicts_with = "ids")]
        all: bool,
    },
    /// Delete them for good
    Drop {
        /// As `list` gives them
        #[arg(required_unless_present = "all")]
        ids: Vec<String>,
        /// Every one
        #[arg(long, conflicts_with = "ids")]
        all: bool,
    },
}

pub async fn run(verb: Verb, parts: Parts) -> Result<()> {
    match verb {
        Verb::List(Format { json: true }) => {
            Ok(find(&parts, &[], heading).await?.iter().try_for_each(print)?)
        }
        Verb::List(_) => {
            let row = |letter: &StoredLetter| {
                vec![
                    letter.id.clone(),
                    letter.stored_at.format("%F %T").to_string(),
                    letter.position.clone(),
                    letter.cause.clone(),
                ]
            };
            match find(&parts, &[], row).await? {
                rows if rows.is_empty() => Ok(print("There are no dead letters.")?),
                rows => Ok(print_table(["id", "stored (UTC)", "position", "cause"], rows)?),
            }
        }
        Verb::Show { id, format } => {
            find(&parts, &[id], StoredLetter::clone).await?.iter().try_for_each(|letter| show(letter, format))
        }
        Verb::Replay { ids, .. } => {
            let (ids, before) = (find_ids(&parts, &ids).await?, find_ids(&parts, &[]).await?);
            if !ids.is_empty() {
                parts.ask(parts.tables().await?, Request::Replay(ids.clone()), Vec::new()).await?;
            }
            let failed = find_ids(&parts, &[])
                .await?
                .iter()
                .filter(|id| ids.contains(*id) || !before.contains(*id))
                .count();
            Ok(print(match failed {
                0 => format!("Replayed {} dead letters; 0 failed again.", ids.len()),
                _ => format!(
                    "{failed} failed again and still wait, of {} dead letters replayed. `dsql-mirror dead-letters list` \
                     says why. Those of a table that has stopped wait until it follows again.",
                    ids.len()
                ),
            })?)
        }
        Verb::Drop { ids, .. } => {
            let ids = find_ids(&parts, &ids).await?;
            if !ids.is_empty() {
                parts.ask(parts.tables().await?, Request::Drop(ids.clone()), Vec::new()).await?;
            }
            Ok(print(format!("Dropped {} dead letters.", ids.len()))?)
        }
    }
}

fn heading(letter: &StoredLetter) -> Value {
    json!({"id": letter.id, "position": letter.position, "cause": letter.cause, "stored_at": letter.stored_at, "truncated": letter.truncated})
}

fn show(letter: &StoredLetter, format: Format) -> Result<()> {
    let records = letter.records()?;
    if format.json {
        let mut object = heading(letter);
        object["records"] = records.iter().map(|record| String::from_utf8_lossy(record)).collect();
        object["records_base64"] = records.iter().map(|record| STANDARD.encode(record)).collect();
        return Ok(print(object)?);
    }
    // On stderr, so that stdout can be saved, mended and given to a `files` source.
    let cut = if letter.truncated { " (only its start was kept)" } else { "" };
    eprintln!("{}", printable(&format!("{}: {}{cut}", letter.position, letter.cause)));
    Ok(records.iter().try_for_each(|record| std::io::stdout().write_all(record).and_then(|()| print("")))?)
}

async fn find_ids(parts: &Parts, ids: &[String]) -> Result<BTreeSet<String>> {
    Ok(find(parts, ids, |letter| letter.id.clone()).await?.into_iter().collect())
}

/// What `keep` takes from each of these letters, or from all if no id is given.
async fn find<T>(parts: &Parts, ids: &[String], keep: impl Fn(&StoredLetter) -> T) -> Result<Vec<T>> {
    let store = parts.store().await?;
    'again: loop {
        let manifest = store.manifest().await?.unwrap_or_default();
        let (mut found, mut missing) = (Vec::new(), ids.iter().collect::<BTreeSet<_>>());
        for file in &manifest.letters {
            match letters::read(&store, file).await {
                Ok(letters) => found.extend(
                    letters.iter().filter(|letter| missing.remove(&letter.id) || ids.is_empty()).map(&keep),
                ),
                // A running worker has replaced the file.
                Err(_)
                    if store.manifest().await?.is_some_and(|now| !now.named_files().contains(&file.name)) =>
                {
                    continue 'again;
                }
                Err(error) => return Err(error),
            }
        }
        if let Some(id) = missing.first() {
            bail!(Stop::Usage(format!(
                "there is no dead letter {id}; `dsql-mirror dead-letters list` has their ids"
            )));
        }
        return Ok(found);
    }
}
