//! Reads a sink table back, in one statement and so in one state.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch};
use async_trait::async_trait;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use crate::{
    database::{
        Database, explain,
        images::{Images, select_list},
        quoted_table, sqlstate,
    },
    model::{Column, ColumnNumber, Identity, Kind, RESCUED_COLUMN, TableSchema, VERSION_COLUMN},
    normalize::columns_of,
    platform::cpu,
    sink::Reader,
};

const BATCH_BYTES: usize = 2 << 20;

pub struct Rows(pub Arc<Database>);

#[async_trait]
impl Reader for Rows {
    async fn rows(
        &self,
        table: &Arc<TableSchema>,
    ) -> Result<Option<BoxStream<'static, Result<RecordBatch>>>> {
        let own = [own_column(VERSION_COLUMN, Kind::Long), own_column(RESCUED_COLUMN, Kind::Text)];
        let layout = table.arrow();
        match select(&self.0, table, table.columns.iter().cloned().chain(own).collect()).await {
            Err(error) if sqlstate(&error) == Some("42P01") => Ok(None),
            batches => Ok(Some(
                batches?.map(move |columns| Ok(RecordBatch::try_new(layout.clone(), columns?)?)).boxed(),
            )),
        }
    }
}

/// The key columns in key order, then the version.
pub async fn keys(
    database: &Database,
    table: &TableSchema,
) -> Result<BoxStream<'static, Result<Vec<ArrayRef>>>> {
    select(
        database,
        table,
        table.key_columns().cloned().chain([own_column(VERSION_COLUMN, Kind::Long)]).collect(),
    )
    .await
}

fn own_column(name: &str, kind: Kind) -> Column {
    Column {
        name: name.into(),
        sink_name: name.into(),
        aliases: Vec::new(),
        number: ColumnNumber::default(),
        sql_type: String::new(),
        kind,
    }
}

async fn select(
    database: &Database,
    table: &TableSchema,
    mut columns: Vec<Column>,
) -> Result<BoxStream<'static, Result<Vec<ArrayRef>>>> {
    for column in &mut columns {
        column.name.clone_from(&column.sink_name);
        column.aliases.clear();
    }
    let client = database.connect().await?;
    let sql = format!("SELECT {} FROM {} t", select_list(&columns), quoted_table(&table.target));
    let rows = Box::pin(client.query_raw(&sql, [0i32; 0]).await.map_err(explain)?.fuse());
    let reading = (client, rows, Images::new(&columns));
    let pages = stream::try_unfold(reading, |(client, mut rows, mut images)| async move {
        while images.bytes() < BATCH_BYTES
            && let Some(row) = rows.try_next().await.map_err(explain)?
        {
            images.push(&row)?;
        }
        let text = images.take()?;
        anyhow::Ok((!text.is_empty()).then_some((text, (client, rows, images))))
    });
    let stored = Arc::new(TableSchema {
        columns,
        key: Vec::new(),
        left_out: Vec::new(),
        identity: Identity::default(),
        ..table.clone()
    });
    let typed = pages.map_ok(move |text| {
        let stored = stored.clone();
        cpu::spawn(move || columns_of(&stored, &text).map_err(anyhow::Error::msg))
    });
    Ok(typed.try_buffered(2).boxed())
}
