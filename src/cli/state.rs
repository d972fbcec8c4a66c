//! `state repair`: recovers a damaged state store, and says what that costs.

use anyhow::Result;

use super::{
    output::{print, printable},
    parts::Parts,
};
use crate::store::{Request, damage::Content};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Go on without the files that are damaged or missing. With a [database], scans make up for them
    Repair,
}

pub async fn run(Verb::Repair: Verb, parts: Parts) -> Result<()> {
    let store = parts.store().await?;
    let passed_over = store.pass_over_damaged_manifests(parts.database.is_some()).await?;
    if passed_over > 0 {
        let tables = if parts.database.is_some() { "scanned" } else { "taken as they are" };
        print(format!(
            "Went back past {passed_over} damaged manifests. What came after is read again, and the tables are {tables}."
        ))?;
    }
    let damaged = store.damaged_files(&store.manifest().await?.unwrap_or_default()).await?;
    if damaged.is_empty() {
        return Ok(print("The state store is sound.")?);
    }
    for (file, content) in &damaged {
        print(printable(&format!("The {file}. {}.", cost(content))))?;
    }
    parts.ask(parts.tables().await?, Request::Repair, Vec::new()).await?;
    Ok(print(match parts.database {
        Some(_) => "Repaired. The worker scans the tables that may have lost something.",
        None => "Repaired. `dsql-mirror checkpoint reset` reads again what the stream still has of that.",
    })?)
}

fn cost(content: &Content) -> String {
    match content {
        Content::Tombstones { tables, file } => format!(
            "{} deleted keys of {} are forgotten, so an older change for a key that has no row becomes a dead letter",
            file.entries,
            if let [table] = &tables[..] { table } else { "several tables" }
        ),
        Content::Erased { table, file } => format!(
            "{} erased keys of {table} are forgotten, so a late record may bring their past back; erase them again",
            file.entries
        ),
        Content::Letters(file) => format!("{} dead letters are lost", file.count),
        Content::Piece { .. } => "A chunked record is lost".into(),
        Content::Positions(_) => "Files or shards that were finished are read again".into(),
    }
}
