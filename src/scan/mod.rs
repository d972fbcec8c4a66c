//! Reads the source database: first loads, repairs, lookbacks and `verify`. What it finds goes
//! down the same path as the stream's changes.

mod fingerprints;
mod load;
pub(crate) mod sql;
pub(crate) mod statements;
mod verify;

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
pub use fingerprints::fingerprints;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
pub use load::{Job, Step};
use tokio::time::{Duration, Instant};
pub use verify::{Difference, Verdict};

use crate::{
    model::{Lookback, Op, TableId, TableSchema, Version},
    normalize::{Normalizer, Parsed},
    platform::{Pulse, cpu},
    schema::Catalog,
    sink::Reader,
    state::Budget,
};

/// Key values as PostgreSQL writes them, in key order.
pub type KeyText = Vec<String>;

const PAGE_BYTES: usize = 2 << 20;
pub const PAGE_ROWS: usize = 20_000;

/// Each call sees every transaction that committed before it began.
#[async_trait]
pub trait SourceDatabase: Send + Sync {
    /// The first rows of the range, in its order. Fewer than `limit` need not be the last.
    async fn page(&self, table: &TableSchema, range: &Range, limit: usize) -> Result<Page>;

    /// The images of those of these rows that exist.
    async fn lookup(&self, table: &TableSchema, keys: &[KeyText]) -> Result<String>;

    /// Where a lookback would now end.
    async fn highest(&self, table: &TableSchema, lookback: &Lookback) -> Result<Option<String>>;

    async fn estimate_rows(&self, table: &TableSchema) -> Result<Option<u64>>;

    /// Writes a row of the watermark table.
    async fn mark(&self, id: &str, kind: &str, data: &str) -> Result<()>;

    /// The tables as they are now; None if a schema file says what they are.
    async fn catalog(&self) -> Result<Option<Catalog>>;
}

/// Rows in key order, or in the order of a lookback's column and then the key.
#[derive(Clone, Debug, Default)]
pub struct Range {
    /// With its cursor; an empty one is the beginning.
    pub lookback: Option<(Lookback, String)>,
    pub from: Option<KeyText>,
    pub after: Option<KeyText>,
}

#[derive(Default)]
pub struct Page {
    /// JSON images, one a line.
    pub images: String,
    pub rows: usize,
    /// The last row's place in the order.
    pub last: KeyText,
}

#[derive(Clone)]
pub struct Scanner {
    pub database: Arc<dyn SourceDatabase>,
    pub reader: Option<Arc<dyn Reader>>,
    pub normalizer: Arc<Normalizer>,
    pub budget: Arc<Budget>,
    pub rows_per_second: Option<u64>,
    /// Beats with each answer from the database or the sink.
    pub pulse: Pulse,
}

impl Scanner {
    /// Each page's rows at `version`, with its last place and its size. The next is read meanwhile.
    fn pages(
        &self,
        table: TableId,
        range: Range,
        version: Version,
    ) -> BoxStream<'static, Result<(Parsed, KeyText, usize)>> {
        let most = self.rows_per_second.map_or(PAGE_ROWS, |rate| (rate as usize).min(PAGE_ROWS));
        let reading = (self.clone(), range, most.min(100), Instant::now());
        let pages = stream::try_unfold(reading, move |(scanner, mut range, limit, not_before)| async move {
            tokio::time::sleep_until(not_before).await;
            let began = Instant::now();
            let page = scanner.database.page(scanner.normalizer.table(table), &range, limit).await?;
            scanner.pulse.beat();
            if page.rows == 0 {
                return anyhow::Ok(None);
            }
            range.after = Some(page.last.clone());
            let limit = (PAGE_BYTES * page.rows / page.images.len()).clamp(1, most);
            let pause = scanner.rows_per_second.map_or(0.0, |rate| page.rows as f64 / rate as f64);
            Ok(Some((page, (scanner, range, limit, began + Duration::from_secs_f64(pause)))))
        });
        let normalizer = self.normalizer.clone();
        let parsed = pages.map_ok(move |page: Page| {
            let normalizer = normalizer.clone();
            cpu::spawn(move || Ok((normalizer.scanned(table, &page.images, version), page.last, page.rows)))
        });
        parsed.try_buffered(2).boxed()
    }

    async fn look_up(&self, table: TableId, keys: &[KeyText], version: Version) -> Result<Parsed> {
        let images = self.database.lookup(self.normalizer.table(table), keys).await?;
        self.pulse.beat();
        if let Some(rate) = self.rows_per_second {
            tokio::time::sleep(Duration::from_secs_f64(keys.len() as f64 / rate as f64)).await;
        }
        Ok(only_passing(self.normalizer.scanned(table, &images, version)))
    }
}

/// A row that fails its table's filter is read as a delete. Where the sink's rows are compared or a floor is set, it
/// counts as absent instead, which stores nothing.
fn only_passing(mut parsed: Parsed) -> Parsed {
    for changes in parsed.changes.iter_mut().filter(|changes| changes.ops.contains(&Op::Delete)) {
        *changes = changes.filter(&changes.ops.iter().map(|op| *op != Op::Delete).collect::<Vec<_>>());
    }
    parsed.changes.retain(|changes| !changes.keys.is_empty());
    parsed
}

/// Keys looked up in one query.
const LOOKUP_KEYS: usize = 200;
