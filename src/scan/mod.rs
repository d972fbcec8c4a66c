//! Reads the source database: first loads, repairs, lookbacks and `verify`. What it finds goes
//! down the same path as the stream's changes.

mod fingerprints;
mod load;
mod pages;
mod sharing;
pub(crate) mod sql;
pub(crate) mod statements;
mod verify;

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
pub use fingerprints::fingerprints;
pub use load::{Job, Step};
pub use sharing::Sharing;
pub use verify::{Difference, IS_BEHIND, Verdict, Witness};

use crate::{
    model::{Lookback, Op, TableId, TableSchema, Version},
    normalize::{Normalizer, Parsed},
    platform::Pulse,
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

    /// Up to `count` places in a range that has no `until`, in its order and at least `rows` rows apart. Each is a
    /// key or the start of one. There may be fewer than the range has room for, and there are none only near its end.
    async fn boundaries(
        &self,
        table: &TableSchema,
        range: &Range,
        rows: usize,
        count: usize,
    ) -> Result<Vec<KeyText>>;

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
    /// The last place that it includes. Only with `after`, and in key order.
    pub until: Option<KeyText>,
}

#[derive(Default)]
pub struct Page {
    /// JSON images, one a line.
    pub images: String,
    pub rows: usize,
    /// The last row's place in the order.
    pub last: KeyText,
    /// It had no room for another row.
    pub is_full: bool,
}

#[derive(Clone)]
pub struct Scanner {
    pub database: Arc<dyn SourceDatabase>,
    pub reader: Option<Arc<dyn Reader>>,
    pub normalizer: Arc<Normalizer>,
    pub budget: Arc<Budget>,
    pub sharing: Arc<Sharing>,
    /// Beats with each answer from the database or the sink.
    pub pulse: Pulse,
}

impl Scanner {
    async fn look_up(&self, table: TableId, keys: &[KeyText], version: Version) -> Result<Parsed> {
        let query = self.database.lookup(self.normalizer.table(table), keys);
        let images = self.sharing.query(&self.pulse, keys.len(), query).await?;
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
