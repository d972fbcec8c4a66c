//! `erase`: removes deleted rows' past from every file that the mirror keeps.

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::{
    keys,
    output::{Format, print, printable},
    parts::Parts,
};
use crate::{
    config::SinkConfig,
    model::Stop,
    store::{Erasure, Request},
};

#[derive(clap::Args)]
pub struct Args {
    /// As schema.table
    table: String,
    /// Of rows that the source has deleted. Several columns go as 7,42 or ["a,b","c"]
    #[arg(required = true, value_name = "KEY", allow_negative_numbers = true)]
    keys: Vec<String>,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args, parts: Parts) -> Result<()> {
    ensure!(
        !matches!(parts.config.sink, SinkConfig::Firehose(_)),
        Stop::Usage(
            "the mirror cannot change what Firehose has delivered; erase the rows in its destination".into()
        )
    );
    let tables = parts.tables().await?;
    let table = tables.named(&args.table).map_err(Stop::Usage)?.clone();
    let typed = args.keys.iter().map(|text| keys::whole(&table, text)).collect::<Result<Vec<_>, _>>()?;
    let store = parts.store().await?;
    let manifest = store.manifest().await?;
    let seed = manifest.ok_or(Stop::Usage("this mirror has never run, so it keeps nothing".into()))?.seed;
    let keys = typed.iter().flat_map(|columns| seed.keys(columns)).collect();

    let name = table.name.to_string();
    let request = parts.ask(tables, Request::Erase { table: name.clone(), keys }, vec![name]).await?;
    let outcome = store.manifest().await?.unwrap_or_default().erasures.remove(&request);
    let erasure = outcome.context("the worker has not said what came of it; erase again")?;
    if let Some(refusal) = &erasure.refusal {
        bail!(Stop::Attention(format!("{} has not been erased from: {refusal}", table.name)));
    }
    let listed = |places: &[usize]| {
        places.iter().map(|&at| format!("({})", args.keys[at])).collect::<Vec<_>>().join(", ")
    };
    ensure!(
        erasure.live_keys.is_empty(),
        Stop::Attention(printable(&format!(
            "nothing was erased, since these keys are live in {}: {}. Delete the rows in the source, and erase again",
            table.name,
            listed(&erasure.live_keys)
        )))
    );
    let Erasure { versions, dead_letters, parked_pieces, still_held, unknown_keys, .. } = erasure;
    if args.format.json {
        return Ok(print(json!({
            "table": table.name.to_string(),
            "keys": args.keys.len(),
            "keys_without_a_delete": unknown_keys.iter().map(|&at| &args.keys[at]).collect::<Vec<_>>(),
            "versions": versions,
            "dead_letters": dead_letters,
            "parked_pieces": parked_pieces,
            "still_held": still_held,
        }))?);
    }
    let targets: Vec<_> = table.in_sink().map(|table| table.target.to_string()).collect();
    print(printable(&format!(
        "Erased {} keys from {}: {versions} versions, {dead_letters} dead letters and {parked_pieces} parked pieces \
         are gone.",
        args.keys.len(),
        targets.join(" and ")
    )))?;
    if !unknown_keys.is_empty() {
        let keys = listed(&unknown_keys);
        print(printable(&format!(
            "No delete is known of {keys}. Either it was long ago, or the key is mistyped."
        )))?;
    }
    if still_held.is_empty() {
        print("No file or snapshot of the sink, and no file of the state store, holds these rows.")?;
    }
    still_held.iter().try_for_each(|what| print(printable(&format!("Still held: {what}."))))?;
    Ok(print("The stream keeps its records until they expire. The mirror will not take them again.")?)
}
