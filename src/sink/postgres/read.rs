//! Reads a sink table back, in one statement and so in one state.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch, new_null_array};
use async_trait::async_trait;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use super::merge::is_bad_value;
use crate::{
    database::{
        Database, explain,
        images::{Images, select_list},
        literal::literal,
        quoted, quoted_table, sqlstate, unconstrained,
    },
    model::{
        Cells, Column, ColumnNumber, Identity, Kind, OP_COLUMN, Privacy, RESCUED_COLUMN, SNAPSHOT,
        TableSchema, VERSION_COLUMN,
    },
    normalize::columns_of,
    platform::cpu,
    sink::{Reader, RowStream, Selection, Sieve, Versions},
};

const BATCH_BYTES: usize = 2 << 20;

pub struct Rows(pub Arc<Database>);

#[async_trait]
impl Reader for Rows {
    async fn select(&self, table: &Arc<TableSchema>, selection: &Selection) -> Result<Option<RowStream>> {
        let query = Arc::new(Query::new(table, selection));
        match query.stream(&self.0).await {
            Err(error) if sqlstate(&error) == Some("42P01") => Ok(None),
            batches => {
                let table = table.clone();
                Ok(Some(batches?.map(move |columns| query.lay_out(&table, columns?)).boxed()))
            }
        }
    }
}

/// The key columns in key order, then the version.
pub async fn keys(
    database: &Database,
    table: &TableSchema,
) -> Result<BoxStream<'static, Result<Vec<ArrayRef>>>> {
    let columns = Some(table.key.iter().copied().chain([table.version_at()]).collect());
    Query::new(table, &Selection { columns, ..Selection::default() }).stream(database).await
}

/// For a few rows at each commit, so it uses a connection that is kept.
pub async fn recall(database: &Database, table: &TableSchema, selection: &Selection) -> Result<RecordBatch> {
    match Query::new(table, selection).fetch(database, table).await {
        // The server refuses one of the keys, which is then in no row.
        Err(error) if is_bad_value(&error) => {
            let any_key = Query::new(table, &Selection { keys: None, ..selection.clone() });
            Ok(Sieve::new(table, selection).pick(&any_key.fetch(database, table).await?))
        }
        outcome => outcome,
    }
}

struct Query {
    sql: String,
    /// Arrays of text, which the statement casts.
    parameters: Vec<Vec<Option<String>>>,
    /// Where each selected column is in [`TableSchema::arrow`].
    places: Vec<usize>,
    /// It has only the selected columns, under their names in the sink.
    selected: Arc<TableSchema>,
}

impl Query {
    fn new(table: &TableSchema, selection: &Selection) -> Self {
        let own = [own_column(VERSION_COLUMN, Kind::Long), own_column(RESCUED_COLUMN, Kind::Text)];
        let as_stored = |column: &Column| Column {
            name: column.sink_name.clone(),
            aliases: Vec::new(),
            hashed: None,
            ..column.clone()
        };
        let all: Vec<_> = table.columns.iter().map(as_stored).chain(own).collect();
        let places = selection.columns.clone().unwrap_or_else(|| (0..all.len()).collect());
        let columns: Vec<_> = places.iter().map(|&at| all[at].clone()).collect();

        let mut listed = Vec::new();
        let mut parameters = Vec::new();
        for (column, values) in table.key_columns().zip(selection.keys.iter().flatten()) {
            let cells = Cells::of(values);
            listed.push((quoted(&column.sink_name), unconstrained(&column.sql_type)));
            parameters.push((0..values.len()).map(|row| literal(column.kind, &cells.get(row))).collect());
        }
        let mut condition = "true".to_owned();
        match &selection.versions {
            Versions::All => {}
            Versions::UpTo(until) => condition = format!("{VERSION_COLUMN} <= {}", until.0),
            Versions::Each(versions) => {
                listed.push((VERSION_COLUMN.into(), "bigint".into()));
                parameters.push(versions.iter().map(|version| Some(version.0.to_string())).collect());
            }
        }
        if selection.without_snapshots {
            condition += &format!(" AND {OP_COLUMN} <> '{SNAPSHOT}'");
        }
        if !listed.is_empty() {
            condition += &format!(" AND {}", is_listed(&listed));
        }
        Self {
            sql: format!(
                "SELECT {} FROM {} t WHERE {condition}",
                select_list(&columns),
                quoted_table(&table.target)
            ),
            parameters,
            places,
            selected: only_these(table, columns),
        }
    }

    async fn stream(&self, database: &Database) -> Result<BoxStream<'static, Result<Vec<ArrayRef>>>> {
        let client = database.connect().await?;
        let rows = Box::pin(client.query_raw(&self.sql, &self.parameters).await.map_err(explain)?.fuse());
        let reading = (client, rows, Images::new(&self.selected.columns));
        let pages = stream::try_unfold(reading, |(client, mut rows, mut images)| async move {
            while images.bytes() < BATCH_BYTES
                && let Some(row) = rows.try_next().await.map_err(explain)?
            {
                images.push(&row)?;
            }
            let text = images.take()?;
            anyhow::Ok((!text.is_empty()).then_some((text, (client, rows, images))))
        });
        let selected = self.selected.clone();
        let typed = pages.map_ok(move |text| {
            let selected = selected.clone();
            cpu::spawn(move || columns_of(&selected, &text).map_err(anyhow::Error::msg))
        });
        Ok(typed.try_buffered(2).boxed())
    }

    async fn fetch(&self, database: &Database, table: &TableSchema) -> Result<RecordBatch> {
        let read = database.run(|client| async move {
            let mut images = Images::new(&self.selected.columns);
            let mut rows = Box::pin(client.query_raw(&self.sql, &self.parameters).await.map_err(explain)?);
            while let Some(row) = rows.try_next().await.map_err(explain)? {
                images.push(&row)?;
            }
            Ok((client, images.take()?))
        });
        let text = read.await?;
        self.lay_out(table, cpu::in_place(|| columns_of(&self.selected, &text)).map_err(anyhow::Error::msg)?)
    }

    fn lay_out(&self, table: &TableSchema, selected: Vec<ArrayRef>) -> Result<RecordBatch> {
        let layout = table.arrow();
        let column = |(at, field): (usize, &arrow_schema::FieldRef)| {
            let place = self.places.iter().position(|place| *place == at);
            place.map_or_else(
                || new_null_array(field.data_type(), selected[0].len()),
                |it| selected[it].clone(),
            )
        };
        let columns = layout.fields().iter().enumerate().map(column).collect();
        Ok(RecordBatch::try_new(layout, columns)?)
    }
}

/// The condition that these columns, given with their types, are together a row of the parameters.
fn is_listed(columns: &[(String, String)]) -> String {
    let list = |each: &dyn Fn(usize) -> String| (0..columns.len()).map(each).collect::<Vec<_>>().join(", ");
    format!(
        "({}) IN (SELECT {} FROM unnest({}) u ({}))",
        list(&|at| format!("t.{}", columns[at].0)),
        list(&|at| format!("u.c{at}::{}", columns[at].1)),
        list(&|at| format!("${}::text[]", at + 1)),
        list(&|at| format!("c{at}")),
    )
}

/// A schema by which [`columns_of`] reads these columns as they are.
pub fn only_these(table: &TableSchema, columns: Vec<Column>) -> Arc<TableSchema> {
    Arc::new(TableSchema {
        columns,
        key: Vec::new(),
        left_out: Vec::new(),
        identity: Identity::default(),
        history: None,
        privacy: Privacy::default(),
        ..table.clone()
    })
}

pub fn own_column(name: &str, kind: Kind) -> Column {
    Column {
        name: name.into(),
        sink_name: name.into(),
        aliases: Vec::new(),
        number: ColumnNumber::default(),
        sql_type: String::new(),
        kind,
        hashed: None,
    }
}
