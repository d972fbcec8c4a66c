//! `show`: a table's rows, as the sink stores them.

use anyhow::Result;
use futures::TryStreamExt;

use super::{
    output::{Format, print, print_table},
    parts::Parts,
};
use crate::{
    database::literal::literal,
    model::{Cell, Cells, Kind, Stop},
    normalize::flat,
};

const DEFAULT_ROWS: usize = 100;
const CELL_CHARS: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    /// As schema.table
    pub table: String,
    /// The most rows to print [default: 100, or all with --json]
    #[arg(long)]
    pub limit: Option<usize>,
    #[command(flatten)]
    pub format: Format,
}

pub async fn run(args: Args, parts: &Parts) -> Result<()> {
    let tables = parts.tables().await?;
    let table = tables.named(&args.table).map_err(Stop::Usage)?;
    let reader = parts
        .sink()
        .await?
        .abilities()
        .reader
        .ok_or(Stop::Usage("Firehose cannot be read back; query its destination".into()))?;
    let missing =
        || Stop::Failed(format!("the sink has no table {} yet; `dsql-mirror run` creates it", table.target));
    let mut batches = reader.rows(table).await?.ok_or_else(missing)?;
    let layout = table.arrow();
    let names = || layout.fields().iter().map(|field| field.name().as_str());
    let kinds: Vec<_> =
        table.columns.iter().map(|column| column.kind).chain([Kind::Long, Kind::Text]).collect();
    let limit = args.limit.unwrap_or(if args.format.json { usize::MAX } else { DEFAULT_ROWS });
    let (mut rows, mut seen) = (Vec::new(), 0);
    while seen <= limit
        && let Some(batch) = batches.try_next().await?
    {
        let cells = Cells::all(&batch);
        for row in 0..batch.num_rows().min(limit - seen) {
            let values = kinds.iter().zip(&cells).map(|(&kind, cells)| (kind, cells.get(row)));
            match args.format.json {
                true => print(flat::object(names().zip(values.map(|(kind, cell)| json(kind, &cell)))))?,
                false => rows.push(
                    values
                        .map(|(kind, cell)| shortened(literal(kind, &cell).unwrap_or_default()))
                        .collect::<Vec<_>>(),
                ),
            }
        }
        seen += batch.num_rows();
    }
    if !args.format.json {
        rows.sort_by_cached_key(|row| {
            table.key.iter().map(|&at| (row[at].parse::<i64>().ok(), row[at].clone())).collect::<Vec<_>>()
        });
        print_table(names(), rows)?;
        if seen > limit {
            print("There are more rows; use --limit or --json.")?;
        }
    }
    Ok(())
}

fn json(kind: Kind, cell: &Cell) -> String {
    match kind {
        Kind::Date | Kind::Timestamp | Kind::Timestamptz => {
            serde_json::json!(literal(kind, cell)).to_string()
        }
        _ => flat::value(kind, cell),
    }
}

fn shortened(text: String) -> String {
    text.char_indices().nth(CELL_CHARS).map_or(text.clone(), |(at, _)| format!("{}…", &text[..at]))
}
