//! `backfill`: asks for a scan, or says that none is needed.

use anyhow::{Context, Result, bail, ensure};

use super::{keys, output::print, parts::Parts};
use crate::{
    model::{Stop, TableSchema},
    scan::Range,
    store::Request,
};

#[derive(clap::Args)]
pub struct Args {
    /// As schema.table [default: all]
    tables: Vec<String>,
    /// Load one table from this key on, and delete nothing. Several columns go as 7,42 or ["a,b","c"]
    #[arg(long, value_name = "KEY", conflicts_with = "skip", allow_hyphen_values = true)]
    from: Option<String>,
    /// Load nothing, and count the tables as loaded
    #[arg(long)]
    skip: bool,
}

pub async fn run(args: Args, parts: Parts) -> Result<()> {
    let (database, tables) = (parts.source_database()?, parts.tables().await?);
    let names = Parts::choose_keyed(&tables, &args.tables)?;
    if args.skip || args.from.is_some() {
        let states = parts.store().await?.manifest().await?.unwrap_or_default().tables;
        if let Some(refusal) = names.iter().find_map(|name| states.get(name)?.refusal_to_pass_over(name)) {
            bail!(Stop::Usage(refusal));
        }
    }
    let mut from = None;
    if let Some(text) = &args.from {
        ensure!(names.len() == 1, Stop::Usage("--from needs exactly one table".into()));
        let table = tables.named(&names[0]).map_err(Stop::Usage)?;
        from = Some(key(table, text)?);
        // A key that the database refuses would otherwise fail in the service, again and again.
        let range = Range { from: from.clone(), ..Range::default() };
        database.page(table, &range, 1).await.context(Stop::Usage("--from cannot be used".into()))?;
    }
    let request = if args.skip {
        Request::Skip { tables: names.clone() }
    } else {
        Request::Scan { tables: names.clone(), from }
    };
    parts.ask(tables, request, if args.skip { Vec::new() } else { names.clone() }).await?;
    Ok(print(format!("{} {}", if args.skip { "Skipped" } else { "Loaded" }, names.join(", ")))?)
}

fn key(table: &TableSchema, text: &str) -> Result<Vec<String>, Stop> {
    let values = keys::values(table, text);
    match values.len() {
        count if (1..=table.key.len()).contains(&count) => Ok(values),
        count => Err(Stop::Usage(format!(
            "--from has {count} values, and the key of {} has {}",
            table.name,
            table.key.len()
        ))),
    }
}
