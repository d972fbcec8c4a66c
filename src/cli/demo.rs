//! `demo`: a small stream with everything that makes DSQL's hard to mirror, and its exact copy.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{output::print, parts::Parts, show};
use crate::{config::Config, model::Stop, pipeline::Until};

const CONFIG: &str = include_str!("../../config/local.toml");
const SCHEMA: &str = include_str!("../../config/schema.sql");

#[derive(clap::Args)]
pub struct Args {
    /// Where to write it [default: a new temporary folder]
    dir: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<()> {
    let folder = match args.dir {
        Some(folder) => folder,
        None => tempfile::Builder::new()
            .prefix("dsql-mirror-demo-")
            .tempdir()
            .context("cannot make a temporary folder; name one")?
            .keep(),
    };
    let is_earlier_demo = [("mirror.toml", CONFIG), ("schema.sql", SCHEMA)]
        .iter()
        .all(|(name, text)| fs::read(folder.join(name)).is_ok_and(|found| found == text.as_bytes()))
        && folder.join("stream/demo.jsonl").exists();
    let is_empty = fs::read_dir(&folder).map_or(true, |mut entries| entries.next().is_none());
    ensure!(
        is_empty || is_earlier_demo,
        Stop::Usage(format!("{} is not empty; name a new folder", folder.display()))
    );
    let story = story();
    if is_empty {
        fs::create_dir_all(folder.join("stream"))
            .with_context(|| format!("cannot write to {}", folder.display()))?;
        fs::write(folder.join("mirror.toml"), CONFIG)?;
        fs::write(folder.join("schema.sql"), SCHEMA)?;
        fs::write(
            folder.join("stream/demo.jsonl"),
            story.iter().map(|(_, record)| format!("{record}\n")).collect::<String>(),
        )?;
    }
    let folder = folder.canonicalize()?;
    print("The stream, in the order of its arrival:\n")?;
    story.iter().enumerate().try_for_each(|(at, (what, _))| print(format!("{:4}  {what}", at + 1)))?;

    let parts = Parts::new(Config::parse(CONFIG, &folder)?)?;
    let tables = parts.tables().await?;
    parts.drive(parts.pipeline(tables.clone(), true, Until::CaughtUp).await?).await?;
    for table in &tables.mirrored {
        print(format!("\n{}, read back from Iceberg:\n", table.target))?;
        show::run(show::Args { table: table.name.to_string(), ..show::Args::default() }, &parts).await?;
    }
    print("\nThe history of order 1, with the late change in its place:\n")?;
    let past =
        show::Args { table: "orders".into(), key: Some("1".into()), versions: true, ..show::Args::default() };
    show::run(past, &parts).await?;
    let counts = parts.board.status().records;
    Ok(print(format!(
        "\nOf {} records, {} were applied, {} were filtered out as duplicate or stale,\nand {} were pieces of a chunked row.\n\n\
         Next: dsql-mirror status --config {}",
        counts.total(),
        counts.applied,
        counts.superseded,
        counts.parked,
        folder.join("mirror.toml").display()
    ))?)
}

fn change(op: &str, table: &str, second: i64, image: Value) -> Value {
    let side = if op == "d" { "before" } else { "after" };
    let source = json!({"version": "1.0", "ts_ns": (1_790_000_000 + second) * 1_000_000_000, "txId": format!("tx{second}"), "schema": "public", "table": table});
    json!({"type": "full", "op": op, side: image, "source": source})
}

fn story() -> Vec<(&'static str, Value)> {
    let customer = |op, second, id: u32, name: &str| {
        change(op, "customers", second, json!({"id": id, "name": name, "notes": null}))
    };
    let order = |op, second, id: u32, status: &str, total: &str| {
        let placed_at = (1_790_000_000 + i64::from(id)) * 1_000_000;
        change(
            op,
            "orders",
            second,
            json!({"id": id, "customer_id": 1, "status": status, "total": total, "placed_at": placed_at}),
        )
    };
    let image =
        json!({"id": 2, "name": "Harbour Books", "notes": "A very long note. ".repeat(600)}).to_string();
    let (first, second) = image.split_at(image.len() / 2);
    let fragment = |index: u32, data: &str| json!({"type": "fragment", "chunk_id": "demo", "index": index, "data": data});
    let mut chunked = change("c", "customers", 9, Value::Null);
    chunked["type"] = "chunked".into();
    chunked["chunked"] = json!({"after": {"chunk_id": "demo", "total_fragments": 2, "crc32c": crc32c::crc32c(image.as_bytes()).to_string()}});
    vec![
        ("customer 1 is created", customer("c", 0, 1, "Corner Cafe")),
        ("order 1 is created", order("c", 1, 1, "new", "18.50")),
        ("order 1 is shipped", order("u", 6, 1, "shipped", "18.50")),
        ("order 1 is paid: late, and older than `shipped`", order("u", 4, 1, "paid", "18.50")),
        ("the second half of a row too large for one record", fragment(1, second)),
        ("order 2 is deleted", change("d", "orders", 7, json!({"id": 2}))),
        ("order 2 is created: late, and must not come back", order("c", 2, 2, "new", "7.25")),
        ("order 3 is created", order("c", 3, 3, "new", "120")),
        ("order 3 is created: a duplicate", order("c", 3, 3, "new", "120")),
        ("customer 2 is created: the large row's main record", chunked),
        ("customer 1 is renamed", customer("u", 8, 1, "Corner Cafe & Bakery")),
        ("the first half of the large row", fragment(0, first)),
    ]
}
