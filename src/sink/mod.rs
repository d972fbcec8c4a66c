//! Where the copy is kept. A sink writes what it is given and reports what happened; the pipeline
//! keeps the indexes and decides what to do next.

pub mod firehose;
mod fit;
pub mod iceberg;
mod open_tables;
pub mod postgres;
mod selection;
mod trim_schedule;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use futures::stream::BoxStream;
pub use selection::{Selection, Sieve, Versions};

use crate::{
    model::{Changes, Clock, Epoch, Judge, Key, KeySeed, TableId, TableName, TableSchema, Time, Version},
    state::{Found, Merge, Moves, Slots},
};

/// The longest that a step of upkeep, or a small commit, may take.
pub const STEP_LIMIT: Duration = Duration::from_secs(90);

/// A destination for merged changes.
///
/// Calls for different tables may overlap: one may be opened while others are committed to. Calls for
/// one table never do. A [`crate::model::Stop`] in a table's error pauses the table, and any other
/// error has it tried again. A [`crate::model::Fault`] brings a remedy of its own.
///
/// A history is a table of its own here. It has many rows for a key, its merges only insert, and reshaping it
/// discards no row. Only a sink that can be read back is given one.
#[async_trait]
pub trait Sink: Send + Sync {
    fn abilities(&self) -> Abilities;

    /// How many tables it can well be asked about at once.
    fn tables_at_once(&self) -> usize {
        4
    }

    /// Says what opening the table would do to it, or None if it does not exist. Refuses one that cannot
    /// take this schema on these terms, or is not `mirror`'s to write. Changes nothing.
    async fn check(&self, table: &TableSchema, mirror: &str, terms: &Terms) -> Result<Option<Fit>>;

    /// Whether a table of this name exists and is `mirror`'s.
    async fn holds(&self, _target: &TableName, _mirror: &str) -> Result<bool> {
        Ok(false)
    }

    /// Creates the table or reshapes it in one commit, and claims it: no earlier attempt to write to it
    /// may succeed from now on, a former owner's included.
    ///
    /// Passes `found` exactly the live rows that it holds as of the claim: each with
    /// its key from `writer.seed`, its version, and a slot of the sink's choosing by which a merge will name it.
    /// It passes no rows of a history, whose length must not matter.
    async fn open(
        &self,
        table: &Arc<TableSchema>,
        terms: &Terms,
        writer: &Writer,
        found: &mut (dyn FnMut(Found) -> Result<()> + Send),
    ) -> Result<Claimed>;

    /// The selected rows of an open history, with all that was committed to it.
    async fn recall(&self, history: &Arc<TableSchema>, _selection: &Selection) -> Result<Vec<RecordBatch>> {
        bail!("this sink cannot hold {}", history.target)
    }

    /// The files that the table names and storage lacks.
    async fn lost_files(&self, _table: &TableSchema) -> Result<BTreeSet<String>> {
        Ok(BTreeSet::new())
    }

    /// Forgets an open table, and ends its background work.
    fn close(&self, _table: TableId) {}

    /// Why the sink could never take this row, which then becomes a dead letter.
    fn refusal(&self, _table: &TableSchema, _changes: &Changes, _row: usize) -> Option<String> {
        None
    }

    /// Applies each merge to its open table, atomically if the sink can be read back. Returns an outcome
    /// for each, in order, within [`commit_limit`].
    ///
    /// An error means that the sink as a whole has failed, and that the same call may be made again: a sink
    /// that can be read back has then applied nothing. If the error is a `Stop`, the worker exits instead.
    async fn commit(&self, merges: &[Merge], cuts: Cuts, writer: &Writer) -> Result<Vec<Outcome>>;

    /// A step of looking after an open table, between commits. It never changes which rows the table holds,
    /// except that a history loses the versions that it is not to keep.
    async fn upkeep(&self, _table: TableId, _pace: Pace, _writer: &Writer) -> Upkept {
        Upkept::Settled
    }

    /// Every row that was deleted from the open table before this has left all of its files. None if that is not known.
    fn purged_until(&self, _table: TableId) -> Option<Time> {
        None
    }

    /// Whether a row is still in the open table's files later after its deletion than the settings allow.
    fn is_erasure_overdue(&self, _table: TableId) -> bool {
        false
    }
}

/// What may be done to a table in opening it.
#[derive(Clone, Default)]
pub struct Terms {
    /// It is taken from whoever owns it.
    pub adopts: bool,
    /// A scan will bring back whatever its new shape costs.
    pub may_discard: bool,
    /// The claim drops these files, which [`Sink::lost_files`] has named.
    pub without: BTreeSet<String>,
    /// Keys that have no live row. A history loses all their versions, and no file is left with any.
    pub erased: BTreeSet<Key>,
    /// No file or snapshot is left with anything but the live rows.
    pub purges: bool,
    /// For a history that is purged: what becomes of each of some rows, which are laid out as [`TableSchema::arrow`].
    pub fates: Option<Fates>,
}

pub type Fates = Arc<dyn Fn(&RecordBatch) -> Result<Vec<Fate>> + Send + Sync>;

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Stays,
    Goes,
    /// Only its key and the history's own columns keep their values.
    BecomesDelete,
}

impl Terms {
    /// No scan could bring a history's values back.
    pub fn for_a_history(&self) -> Self {
        Self { may_discard: false, ..self.clone() }
    }

    pub fn drops_the_past(&self) -> bool {
        self.purges || !self.erased.is_empty()
    }
}

/// What a sink has found and done in opening a table.
#[derive(Default)]
pub struct Claimed {
    /// No row of a history has a higher version or a later load time. Some row has had each.
    pub newest: Option<Version>,
    pub loaded_at: Option<Time>,
    pub erased_versions: u64,
    /// See [`TableSchema::lacks_key`]. It need be set only when erasing.
    pub has_unkeyed_rows: bool,
    /// What may still hold erased or purged rows, in plain words.
    pub still_held: Vec<String>,
}

/// What opening does to a table that exists.
#[derive(Default)]
pub struct Fit {
    /// Names that go to a new or a renamed column.
    pub fresh: Vec<String>,
    /// Why data is discarded. Each goes on from "sink table T".
    pub discards: Vec<String>,
    /// Every row goes, since the key has changed.
    pub empties: bool,
    /// Some values may be missing afterwards.
    pub needs_scan: bool,
    /// Its old snapshots hold values that the settings now hide, and with `removes_rows` it may itself.
    pub purges: bool,
    pub removes_rows: Option<Judge>,
    /// Why a person must agree first. Each goes on from "sink table T".
    pub objections: Vec<String>,
    /// A column that is no longer written, and one that is added, where nothing shows that they are two.
    pub possible_rename: Option<(String, String)>,
    /// About how many rows it will read, if that is known beforehand.
    pub rows: Option<usize>,
}

/// What a sink can do.
#[derive(Clone)]
pub struct Abilities {
    /// None if the sink cannot be read back. The state store then keeps every version that was sent.
    pub reader: Option<Arc<dyn Reader>>,
    /// Readers see all tables of a commit change at once.
    pub commits_together: bool,
}

impl Abilities {
    pub fn is_readable(&self) -> bool {
        self.reader.is_some()
    }
}

/// Up to which commit time tables hold whole transactions after a commit, for the sink to publish.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cuts {
    pub these_tables: Option<Version>,
    /// It is lower while some table is behind.
    pub every_table: Option<Version>,
}

/// What became of one table's merge.
pub enum Outcome {
    /// It is durable.
    Applied(Slots),
    /// Not applied, only because another table's merge was not, or someone changed the table but not its rows.
    Again,
    /// Not applied, because someone has moved rows. The index must follow them first.
    Moved(Moves),
    /// Not applied, because the table cannot have these keys. Each comes with the cause.
    Refused(Vec<(Key, String)>),
    NotApplied(anyhow::Error),
    /// It may have been applied, or may yet be. The same merge may be tried again, and at most one attempt
    /// lands. Before any other merge, the table must be opened again.
    Unknown(anyhow::Error),
    /// The table may not hold what its index says, and must be opened again. It is also for an unknown outcome
    /// where a second attempt could not tell whether the first has landed.
    Stale(anyhow::Error),
}

/// How much upkeep should do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// The mirror is behind, and catching up comes first.
    Hurried,
    Normal,
    /// Someone suspects the table, so look at all of it now.
    Thorough,
}

/// What came of a step of upkeep.
pub enum Upkept {
    /// Nothing is due, and nothing that failed is left to do.
    Settled,
    /// Work is under way in the background.
    Busy,
    /// The index must follow these rows before anything else is done.
    Moved(Moves),
    /// The table can still be written.
    Failed(anyhow::Error),
    /// It waits to try again after a failure.
    Resting,
    /// As [`Outcome::Stale`].
    Stale(anyhow::Error),
}

/// How long a commit may take before its outcome counts as unknown.
pub fn commit_limit(merges: &[Merge]) -> Duration {
    let changes: usize = merges.iter().map(|merge| merge.winners.len()).sum();
    let for_size = Duration::from_millis(10) * changes as u32 + Duration::from_secs(merges.len() as u64);
    (STEP_LIMIT + for_size).min(Duration::from_secs(15 * 60))
}

pub type RowStream = BoxStream<'static, Result<RecordBatch>>;

/// Reads what a sink really stores. Works beside a writer, and in another process.
#[async_trait]
pub trait Reader: Send + Sync {
    /// The selected live rows of one state of the table, laid out as [`TableSchema::arrow`]. None if there
    /// is no such table.
    async fn select(&self, table: &Arc<TableSchema>, selection: &Selection) -> Result<Option<RowStream>>;

    async fn rows(&self, table: &Arc<TableSchema>) -> Result<Option<RowStream>> {
        self.select(table, &Selection::default()).await
    }
}

/// The lease holder, as a sink needs to know it.
#[derive(Clone)]
pub struct Writer {
    pub mirror: String,
    pub epoch: Epoch,
    pub seed: KeySeed,
    pub clock: Clock,
    pub lease: Arc<dyn Fence>,
}

#[async_trait]
pub trait Fence: Send + Sync {
    /// Fails with `Stop::Fenced` if the lease has passed to someone else.
    async fn confirm(&self) -> Result<()>;
}
