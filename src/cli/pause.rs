//! `pause` and `resume`: stop and restart writing to some tables, while the others go on.

use anyhow::Result;

use super::{
    output::{print, printable},
    parts::Parts,
};
use crate::{model::Stop, schema::Tables, store::Request};

#[derive(clap::Args)]
pub struct Args {
    /// As schema.table
    #[arg(required = true)]
    tables: Vec<String>,
}

pub async fn pause(args: Args, parts: Parts) -> Result<()> {
    let (tables, names) = find(&args, &parts).await?;
    parts.ask(tables, Request::Pause { tables: names.clone() }, Vec::new()).await?;
    let note = "`dsql-mirror status` says how long the stream keeps what is missed";
    Ok(print(printable(&format!("Paused {}. {note}.", names.join(", "))))?)
}

pub async fn resume(args: Args, parts: Parts) -> Result<()> {
    let (tables, names) = find(&args, &parts).await?;
    // The worker would only pause it again.
    for name in &names {
        tables.named(name).map_err(|refusal| Stop::Usage(format!("{name} cannot be resumed: {refusal}")))?;
    }
    parts.ask(tables, Request::Resume { tables: names.clone() }, Vec::new()).await?;
    Ok(print(printable(&format!(
        "Resumed {}. `dsql-mirror status` shows the catching up.",
        names.join(", ")
    )))?)
}

/// All tables, and the source names of those given.
async fn find(args: &Args, parts: &Parts) -> Result<(Tables, Vec<String>)> {
    let tables = parts.tables().await?;
    let names = args.tables.iter().map(|text| tables.find(text).map(ToString::to_string));
    let names = names.collect::<Result<_, _>>().map_err(Stop::Usage)?;
    Ok((tables, names))
}
