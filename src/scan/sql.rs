//! The source database in SQL that DSQL accepts: one short statement at a time, and no cursors.

use std::{pin::pin, sync::Arc};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures::TryStreamExt;
use tokio_postgres::types::Type;

use super::{KeyText, PAGE_BYTES, Page, Range, SourceDatabase};
use crate::{
    config::Config,
    database::{
        Database, explain,
        images::{Images, select_list},
        quoted, quoted_table, sqlstate, unconstrained,
    },
    model::{Column, Lookback, Overlap, Stop, TableName, TableSchema},
    schema::{self, Tables},
};

pub struct Sql {
    pub database: Arc<Database>,
    pub config: Arc<Config>,
}

/// Text parameters, each cast to its column's type.
#[derive(Default)]
struct Parameters(Vec<String>);

impl Parameters {
    fn add(&mut self, column: &Column, value: &str) -> String {
        self.0.push(value.into());
        format!("${}::{}", self.0.len(), unconstrained(&column.sql_type))
    }

    fn row(&mut self, columns: &[&Column], values: &[String]) -> String {
        columns
            .iter()
            .zip(values)
            .map(|(column, value)| self.add(column, value))
            .collect::<Vec<_>>()
            .join(", ")
    }
}

fn names(columns: &[&Column], cast: &str) -> String {
    columns.iter().map(|column| format!("t.{}{cast}", quoted(&column.name))).collect::<Vec<_>>().join(", ")
}

fn lookback_column<'a>(table: &'a TableSchema, lookback: &Lookback) -> Result<&'a Column> {
    table
        .columns
        .iter()
        .find(|column| column.name == lookback.column)
        .context("the lookback's column is not mirrored")
}

impl Sql {
    /// Columns after the table's own are the row's place in the order.
    async fn select(
        &self,
        table: &TableSchema,
        sql: &str,
        parameters: &[String],
        max_bytes: usize,
    ) -> Result<Page> {
        let read = self.database.run(|client| async move {
            let (mut images, mut last) = (Images::new(&table.columns), None);
            {
                let typed = parameters.iter().map(|text| (text, Type::TEXT));
                let mut rows = pin!(client.query_typed_raw(sql, typed).await.map_err(explain)?);
                while images.bytes() < max_bytes
                    && let Some(row) = rows.try_next().await.map_err(explain)?
                {
                    images.push(&row)?;
                    last = Some(row);
                }
            }
            let last = last
                .iter()
                .flat_map(|row| (table.columns.len()..row.len()).map(|at| row.try_get(at)))
                .collect::<Result<_, _>>()?;
            Ok((client, Page { rows: images.rows, images: images.take()?, last }))
        });
        read.await.with_context(|| format!("cannot read {} from the database", table.name))
    }

    fn watermarks(&self) -> Result<&TableName> {
        self.config
            .database
            .as_ref()
            .and_then(|database| database.watermark_table.as_ref())
            .context("there is no watermark table")
    }
}

pub fn create_watermarks(table: &TableName) -> String {
    format!(
        "CREATE TABLE {} (id varchar(64) PRIMARY KEY, type varchar(32), data varchar(2048))",
        quoted_table(table)
    )
}

pub fn watermark_advice(table: &TableName) -> String {
    let name = quoted_table(table);
    format!(
        "As an administrator, run: {}; GRANT SELECT, INSERT, UPDATE ON {name} TO the mirror's role;",
        create_watermarks(table)
    )
}

#[async_trait]
impl SourceDatabase for Sql {
    async fn page(&self, table: &TableSchema, range: &Range, limit: usize) -> Result<Page> {
        let (mut order, mut parameters, mut conditions) =
            (Vec::new(), Parameters::default(), vec!["true".to_owned()]);
        if let Some((lookback, cursor)) = &range.lookback {
            let column = lookback_column(table, lookback)?;
            order.push(column);
            let bound = match lookback.overlap {
                _ if cursor.is_empty() => "IS NOT NULL".into(),
                Overlap::Time(span) => format!(
                    ">= {} - interval '{} microseconds'",
                    parameters.add(column, cursor),
                    span.as_micros()
                ),
                Overlap::Ids(count) => format!(">= {}::bigint - {count}", parameters.add(column, cursor)),
            };
            conditions.push(format!("{} {bound}", names(&order, "")));
        }
        order.extend(table.key_columns());
        for (operator, key) in [(">=", &range.from), (">", &range.after)] {
            if let Some(key) = key {
                let columns = &order[..key.len().min(order.len())];
                conditions.push(format!(
                    "({}) {operator} ({})",
                    names(columns, ""),
                    parameters.row(columns, key)
                ));
            }
        }
        let (columns, place, name) =
            (select_list(&table.columns), names(&order, "::text"), quoted_table(&table.name));
        let sql = format!(
            "SELECT {columns}, {place} FROM {name} t WHERE {} ORDER BY {} LIMIT {limit}",
            conditions.join(" AND "),
            names(&order, "")
        );
        self.select(table, &sql, &parameters.0, 4 * PAGE_BYTES).await
    }

    async fn lookup(&self, table: &TableSchema, keys: &[KeyText]) -> Result<String> {
        let (key, mut parameters) = (table.key_columns().collect::<Vec<_>>(), Parameters::default());
        let rows: Vec<_> = keys.iter().map(|values| format!("({})", parameters.row(&key, values))).collect();
        let (columns, name) = (select_list(&table.columns), quoted_table(&table.name));
        let sql =
            format!("SELECT {columns} FROM {name} t WHERE ({}) IN ({})", names(&key, ""), rows.join(", "));
        Ok(self.select(table, &sql, &parameters.0, usize::MAX).await?.images)
    }

    async fn highest(&self, table: &TableSchema, lookback: &Lookback) -> Result<Option<String>> {
        let column = names(&[lookback_column(table, lookback)?], "");
        // One row dated in the future must not carry the cursor past all that follow.
        let past = if let Overlap::Time(_) = lookback.overlap {
            format!("WHERE {column} <= now()")
        } else {
            String::new()
        };
        let sql = format!("SELECT max({column})::text FROM {} t {past}", quoted_table(&table.name));
        Ok(self.database.query(&sql, &[]).await?.first().and_then(|row| row.get(0)))
    }

    async fn estimate_rows(&self, table: &TableSchema) -> Result<Option<u64>> {
        let sql = "SELECT c.reltuples::bigint FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                   WHERE n.nspname::text = $1 AND c.relname::text = $2";
        let rows = self.database.query(sql, &[table.name.schema.clone(), table.name.table.clone()]).await?;
        Ok(rows.first().and_then(|row| u64::try_from(row.get::<_, i64>(0)).ok()).filter(|&rows| rows > 0))
    }

    async fn mark(&self, id: &str, kind: &str, data: &str) -> Result<()> {
        let (table, values) = (self.watermarks()?, [id, kind, data].map(str::to_owned));
        let sql = format!(
            "INSERT INTO {} (id, type, data) VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET type = $2, data = $3",
            quoted_table(table)
        );
        let mut outcome = self.database.query(&sql, &values).await;
        if outcome.as_ref().is_err_and(|error| sqlstate(error) == Some("42P01")) {
            outcome = self.database.query(&create_watermarks(table), &[]).await;
            if outcome.is_ok() {
                outcome = self.database.query(&sql, &values).await;
            }
        }
        match outcome {
            Err(error) if matches!(sqlstate(&error), Some("42501" | "3F000")) => {
                bail!(Stop::Usage(format!(
                    "database.watermark_table: {error:#}. {}",
                    watermark_advice(table)
                )))
            }
            outcome => outcome.map(drop),
        }
    }

    async fn tables(&self) -> Result<Option<Tables>> {
        match self.config.schema {
            Some(_) => Ok(None),
            None => schema::load(&self.config, Some(&self.database)).await.map(Some),
        }
    }
}
