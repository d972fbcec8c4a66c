//! The source database in SQL that DSQL accepts: one short statement at a time, and no cursors.

use std::{pin::pin, sync::Arc};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures::TryStreamExt;
use tokio_postgres::{Row, types::Type};

use super::{
    KeyText, PAGE_BYTES, Page, Range, SourceDatabase,
    statements::{self, Statement},
};
use crate::{
    config::Config,
    database::{Database, explain, images::Images, quoted_table, sqlstate},
    model::{Lookback, Stop, TableName, TableSchema},
    schema::{self, Catalog},
};

pub struct Sql {
    pub database: Arc<Database>,
    pub config: Arc<Config>,
}

impl Sql {
    /// Adds the statement's rows to the page. Columns after the table's own are the row's place in the order.
    async fn select(
        &self,
        table: &TableSchema,
        statement: &Statement,
        max_bytes: usize,
        page: &mut Page,
    ) -> Result<()> {
        let columns = &table.source_columns();
        let read = self.database.run(|client| async move {
            let (mut images, mut last) = (Images::new(columns), None);
            {
                let typed = statement.parameters.iter().map(|text| (text, Type::TEXT));
                let mut rows = pin!(client.query_typed_raw(&statement.sql, typed).await.map_err(explain)?);
                while images.bytes() < max_bytes
                    && let Some(row) = rows.try_next().await.map_err(explain)?
                {
                    images.push(&row)?;
                    last = Some(row);
                }
            }
            Ok((client, (images, last)))
        });
        let (mut images, last) =
            read.await.with_context(|| format!("cannot read {} from the database", table.name))?;
        if let Some(row) = last {
            page.last = (columns.len()..row.len()).map(|at| row.try_get(at)).collect::<Result<_, _>>()?;
        }
        page.rows += images.rows;
        match page.images.is_empty() {
            true => page.images = images.take()?,
            false => page.images += &images.take()?,
        }
        Ok(())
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

fn watermark_advice(table: &TableName) -> String {
    let name = quoted_table(table);
    format!(
        "As an administrator, run: {}; GRANT SELECT, INSERT, UPDATE ON {name} TO the mirror's role;",
        create_watermarks(table)
    )
}

#[async_trait]
impl SourceDatabase for Sql {
    async fn page(&self, table: &TableSchema, range: &Range, limit: usize) -> Result<Page> {
        let (mut page, max_bytes) = (Page::default(), 4 * PAGE_BYTES);
        for statement in statements::range(table, range)? {
            // A statement that was cut short has rows left, which come before the next one's.
            if page.rows < limit && page.images.len() < max_bytes {
                let statement = statement.limited(limit - page.rows);
                self.select(table, &statement, max_bytes - page.images.len(), &mut page).await?;
            }
        }
        page.is_full = page.rows >= limit || page.images.len() >= max_bytes;
        Ok(page)
    }

    async fn boundaries(
        &self,
        table: &TableSchema,
        range: &Range,
        rows: usize,
        count: usize,
    ) -> Result<Vec<KeyText>> {
        for Statement { sql, parameters } in statements::boundaries(table, range, rows, count)? {
            let found = self.database.query(&sql, &parameters).await;
            let found =
                found.with_context(|| format!("cannot read the keys of {} from the database", table.name))?;
            if !found.is_empty() {
                let place =
                    |row: &Row| Ok((0..row.len()).map(|at| row.try_get(at)).collect::<Result<_, _>>()?);
                return found.iter().map(place).collect();
            }
        }
        Ok(Vec::new())
    }

    async fn lookup(&self, table: &TableSchema, keys: &[KeyText]) -> Result<String> {
        let mut page = Page::default();
        for statement in statements::lookups(table, keys) {
            self.select(table, &statement, usize::MAX, &mut page).await?;
        }
        Ok(page.images)
    }

    async fn highest(&self, table: &TableSchema, lookback: &Lookback) -> Result<Option<String>> {
        let sql = statements::highest(table, lookback)?;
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

    async fn catalog(&self) -> Result<Option<Catalog>> {
        match self.config.schema {
            Some(_) => Ok(None),
            None => schema::read_live(&self.database).await.map(Some),
        }
    }
}
