//! `show`: a table's rows as the sink stores them, one row's past, or the table as it was.

use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow_array::{BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use futures::{StreamExt, TryStreamExt, stream};

use super::{
    keys,
    output::{Format, print, print_table},
    parts::Parts,
};
use crate::{
    database::literal::literal,
    model::{Cell, Cells, KeySeed, Kind, Stop, TableName, TableSchema, Version, parse_moment, versions_of},
    normalize::flat,
    sink::{Reader, RowStream, Selection, Versions},
    state::{Budget, Newest, Rank},
};

const DEFAULT_ROWS: usize = 100;
const CELL_CHARS: usize = 40;

#[derive(clap::Args, Default)]
pub struct Args {
    /// As schema.table
    pub table: String,
    /// Only this row. Several columns go as 7,42 or ["a,b","c"]
    #[arg(long, allow_hyphen_values = true)]
    pub key: Option<String>,
    /// Every version in its history, oldest first
    #[arg(long, requires = "key", conflicts_with = "at")]
    pub versions: bool,
    /// As it was then, by its history: 2026-10-01T12:00:00Z, or a _cdc_ts_ns
    #[arg(long, value_name = "TIME", value_parser = moment)]
    pub at: Option<Version>,
    /// The most rows to print [default: 100, or all with --json]
    #[arg(long)]
    pub limit: Option<usize>,
    #[command(flatten)]
    pub format: Format,
}

fn moment(text: &str) -> Result<Version, &'static str> {
    let of_time = || parse_moment(text)?.timestamp_nanos_opt();
    text.parse()
        .ok()
        .or_else(of_time)
        .map(Version)
        .ok_or("expected a time, as 2026-10-01T12:00:00Z, or a _cdc_ts_ns")
}

pub async fn run(args: Args, parts: &Parts) -> Result<()> {
    let tables = parts.tables().await?;
    let table = tables.named(&args.table).map_err(Stop::Usage)?;
    let reader = parts.sink().await?.abilities().reader;
    let reader = reader.ok_or(Stop::Usage("Firehose cannot be read back; query its destination".into()))?;
    let keys = args.key.as_ref().map(|text| keys::whole(table, text)).transpose()?;
    let selection = Selection { keys, ..Selection::default() };
    let history = table.history.as_ref().ok_or_else(|| {
        let name = table.name.to_string();
        Stop::Usage(format!("{name} has no history; set history = true under [table.{name:?}]"))
    });
    let names_history = history.as_ref().is_ok_and(|it| it.target == TableName::parse(&args.table));

    if let Some(at) = args.at {
        let rows =
            as_of(&*reader, table, history?, Selection { versions: Versions::UpTo(at), ..selection }, parts);
        return print_rows(table, rows.await?, &args).await;
    }
    if args.versions {
        let history = history?;
        let batches: Vec<_> = select(&*reader, history, &selection).await?.try_collect().await?;
        return print_rows(history, in_order(history, &batches), &args).await;
    }
    let shown = if names_history || !table.has_key() { history? } else { table };
    print_rows(shown, select(&*reader, shown, &selection).await?, &args).await
}

async fn select(reader: &dyn Reader, table: &Arc<TableSchema>, selection: &Selection) -> Result<RowStream> {
    let missing =
        || Stop::Failed(format!("the sink has no table {} yet; `dsql-mirror run` creates it", table.target));
    Ok(reader.select(table, selection).await?.ok_or_else(missing)?)
}

/// Each key's newest selected version, unless that is a delete.
async fn as_of(
    reader: &dyn Reader,
    table: &Arc<TableSchema>,
    history: &Arc<TableSchema>,
    selection: Selection,
    parts: &Parts,
) -> Result<RowStream> {
    ensure!(
        table.has_key(),
        Stop::Usage(format!("{} has no primary key, so its changes do not add up to rows", table.name))
    );
    if let (Versions::UpTo(at), Some(limit)) = (&selection.versions, history.kept_from(parts.clock.now())) {
        ensure!(
            *at >= limit,
            Stop::Usage(format!("keep_history keeps {} only as far back as {limit}", table.name))
        );
    }
    let budget = Budget::new(parts.config.limits.index_bytes(), parts.config.limits.spill_folder.clone());
    let brief = Selection { columns: Some(Newest::columns(history)), ..selection.clone() };
    let seed = KeySeed(rand::random(), rand::random());
    let newest = Newest::among(select(reader, history, &brief).await?, history, seed, &budget).await?;
    let batches = select(reader, history, &selection).await?;
    let (table, history) = (table.clone(), history.clone());
    let current = batches.map(move |rows| {
        let rows = rows?;
        let ranks = newest.rank(&rows)?.1.into_iter().zip(history.deletes_among(&rows));
        let mask: Vec<_> = ranks.map(|(rank, is_delete)| rank == Rank::Newest && !is_delete).collect();
        Ok(filter_record_batch(&table.without_history_columns(&rows), &BooleanArray::from(mask))?)
    });
    Ok(current.boxed())
}

fn in_order(history: &TableSchema, batches: &[RecordBatch]) -> RowStream {
    let mut rows = Vec::new();
    for batch in batches {
        let times = versions_of(batch).zip(history.load_times(batch));
        rows.extend(times.enumerate().map(|(row, times)| (times, batch.slice(row, 1))));
    }
    rows.sort_by_key(|(times, _)| *times);
    stream::iter(rows.into_iter().map(|(_, row)| Ok(row))).boxed()
}

async fn print_rows(table: &TableSchema, mut batches: RowStream, args: &Args) -> Result<()> {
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
        let order = table.key.iter().copied().filter(|_| table.has_key()).chain([table.version_at()]);
        rows.sort_by_cached_key(|row| {
            order.clone().map(|at| (row[at].parse::<i64>().ok(), row[at].clone())).collect::<Vec<_>>()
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
