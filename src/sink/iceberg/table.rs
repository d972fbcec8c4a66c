//! One open table. A commit swaps on the snapshot that we last saw, and the table is loaded only if that may
//! have changed. The lease is confirmed after each load that shows a snapshot which is not ours.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use arrow_array::{RecordBatch, cast::AsArray, types::Int64Type};
use futures::{TryStreamExt, stream::BoxStream};
use iceberg::spec::{FormatVersion, MAIN_BRANCH, Operation, TableMetadata, TableMetadataBuilder};
use tokio::time::Instant;

use super::{
    Context,
    catalog::{Conflict, Loaded, NotApplied},
    evolution,
    files::{Files, Names},
    forwards::Forwards,
    inventory::{Data, FileId, Inventory},
    layout::Layout,
    read::{self, Live},
    select::Search,
    snapshot::Draft,
    upkeep::Upkeep,
    write::Destination,
};
use crate::{
    model::{Deletes, KeySeed, TableName, TableSchema, Time, Version},
    sink::{Selection, Writer},
    state::{Entry, LiveRows, Moves, Slot, Vacated},
};

/// Vended credentials are renewed this often, or halfway through a shorter life.
const RENEW_WITHIN: Duration = Duration::from_secs(300);

pub struct Table {
    pub context: Arc<Context>,
    pub name: TableName,
    pub schema: Arc<TableSchema>,
    pub loaded: Loaded,
    /// When the catalog last showed it, in reply to a load or a commit.
    pub seen_at: Instant,
    /// From then on it is loaded before it is used: for new credentials, or after a failure.
    pub load_at: Option<Instant>,
    pub files: Files,
    pub layout: Arc<Layout>,
    pub inventory: Inventory,
    pub forwards: Forwards,
    /// Files that our last commit has moved rows to. The index must follow them before anything else is done.
    pub unindexed: Vec<FileId>,
    pub upkeep: Upkeep,
    /// What a row took when small files were last carried over.
    pub decoded_row_bytes: u64,
    /// Our entries of the last summary, which claims and compactions carry on.
    pub notes: HashMap<String, String>,
}

/// Why something was not done to a table, by what that leaves us knowing of it.
pub enum Failure {
    /// It is as it was.
    Clean(anyhow::Error),
    /// Our commit may have landed, or may yet.
    InDoubt(anyhow::Error),
    /// Someone else has committed, so our commit can no longer land. A refresh shows what they did.
    Overtaken(anyhow::Error),
    /// It is not as we know it.
    Stale(anyhow::Error),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Clean(error)
    }
}

impl Failure {
    pub fn into_error(self) -> anyhow::Error {
        let (Self::Clean(error) | Self::InDoubt(error) | Self::Overtaken(error) | Self::Stale(error)) = self;
        error
    }
}

impl Table {
    pub fn keys_of(
        &self,
        data: Vec<(FileId, Arc<Data>)>,
        seed: KeySeed,
        groups_at_once: usize,
    ) -> BoxStream<'static, Result<Vec<LiveRows>>> {
        let groups = read::live_rows(self.files.clone(), data, self.layout.key.clone(), move |live: Live| {
            Ok(live_rows(&live.rows, live.positions.iter().map(|&row| live.file.slot(row)), seed))
        });
        Box::pin(groups.try_buffered(groups_at_once))
    }

    pub fn take_moves(&mut self, writer: &Writer) -> Option<Moves> {
        let files = std::mem::take(&mut self.unindexed);
        if files.is_empty() { None } else { self.moves_into(files, writer) }
    }

    /// Reading the keys back costs less than the memory to keep them would.
    pub fn moves_into(&self, files: Vec<FileId>, writer: &Writer) -> Option<Moves> {
        // No index knows where the rows of a history are.
        if self.schema.is_history() {
            return None;
        }
        let files = files.into_iter().filter_map(|id| Some((id, self.inventory.data.get(&id)?.clone())));
        Some(Moves { rows: self.keys_of(files.collect(), writer.seed, 2), vacated: None })
    }

    pub fn search(&self, selection: &Selection) -> Search {
        Search::new(&self.schema, &self.layout.schema, &self.inventory, selection)
    }

    pub fn is_load_due(&self, writer: &Writer) -> bool {
        self.load_at.is_some_and(|at| at <= Instant::now())
            || evolution::owner(&self.loaded) != Some(&writer.mirror)
    }

    /// Fetches the history only if we need it and it may have changed.
    pub async fn load(&self) -> Result<Option<Loaded>> {
        let catalog = &self.context.catalog;
        let Some(loaded) = catalog.load(&self.name).await? else { return Ok(None) };
        if loaded.history.is_some() || !self.context.cleans_up(&loaded) {
            return Ok(Some(loaded));
        }
        if loaded.location.is_some() && loaded.location == self.loaded.location {
            return Ok(Some(Loaded { history: self.loaded.history.clone(), ..loaded }));
        }
        catalog.load_with_history(&self.name).await
    }

    /// Loads the table. If someone else has committed, returns the rows that they seem to have moved.
    pub async fn refresh(&mut self, writer: &Writer) -> Result<Option<Moves>, Failure> {
        let loaded = self.load().await?;
        let Some(loaded) = loaded.filter(|loaded| shape(&loaded.metadata) == shape(&self.loaded.metadata))
        else {
            return Err(Failure::Stale(anyhow!("the table was dropped or altered, and will be read again")));
        };
        if evolution::owner(&loaded) != Some(&writer.mirror) {
            return Err(Failure::Stale(anyhow!("another mirror has adopted the table")));
        }
        self.files.renew(&loaded.storage);
        let mut moves = None;
        if loaded.metadata.current_snapshot_id() != self.loaded.metadata.current_snapshot_id() {
            writer.lease.confirm().await?;
            self.upkeep.abandon_compaction();
            let inventory =
                Inventory::load(&self.files, &loaded.metadata, &self.inventory, &BTreeSet::new()).await;
            let inventory = inventory.map_err(Failure::Stale)?;
            moves = self.moves_to(&inventory, writer.seed).map_err(Failure::Stale)?;
            tracing::info!(table = %self.name, "following another writer's commit");
            self.inventory = inventory;
            self.forwards.keep_those_into(&self.inventory);
        }
        self.load_at = renewal_time(&loaded, self.context.clock.now());
        self.loaded = loaded;
        self.seen_at = Instant::now();
        Ok(moves)
    }

    fn moves_to(&self, next: &Inventory, seed: KeySeed) -> Result<Option<Moves>> {
        const CHANGED: &str = "a commit that this worker did not expect has changed the table";
        if self.schema.is_history() {
            // No index knows where its rows are.
            ensure!(next.live_rows() == self.inventory.live_rows(), CHANGED);
            return Ok(None);
        }
        let mut removed = BTreeSet::new();
        let mut rows = 0;
        for (id, data) in &self.inventory.data {
            match next.data.get(id) {
                Some(now) if now.deleted == data.deleted => {}
                Some(_) => bail!(CHANGED),
                None => {
                    removed.insert(*id);
                    removed.extend(self.forwards.aliases_of(*id));
                    rows += data.live_rows();
                }
            }
        }
        let added = next.data.clone().into_iter().filter(|(id, _)| !self.inventory.data.contains_key(id));
        let includes = Box::new(move |slot| removed.contains(&FileId::of(slot).0));
        Ok(Some(Moves {
            rows: self.keys_of(added.collect(), seed, 2),
            vacated: Some(Vacated { rows, includes }),
        }))
    }

    pub fn names(&self, writer: &Writer) -> Names {
        let metadata = &self.loaded.metadata;
        Names {
            table_location: metadata.location().into(),
            mirror: writer.mirror.clone(),
            table: format!("{:08x}", metadata.uuid().as_u128() as u32),
            epoch: writer.epoch,
            sequence: metadata.next_sequence_number(),
            issued: Arc::default(),
        }
    }

    pub fn destination(&self, names: Names) -> Destination {
        let (files, layout) = (self.files.clone(), self.layout.clone());
        let keeps_files_small = self.schema.deletes == Deletes::Rewrite;
        Destination { files, names, layout, group_bytes: self.context.row_group_bytes, keeps_files_small }
    }

    pub fn draft(&self, writer: &Writer) -> Draft {
        let (base, now) = (self.loaded.metadata.clone(), self.context.clock.now());
        Draft::new(self.files.clone(), self.names(writer), base, self.inventory.clone(), now)
    }

    pub fn builder(&self) -> TableMetadataBuilder {
        TableMetadata::clone(&self.loaded.metadata).into_builder(self.loaded.location.clone())
    }

    pub fn cleans_up(&self) -> bool {
        self.context.cleans_up(&self.loaded)
    }

    /// Removes the files of a commit that certainly did not happen, or each retry would leave a copy.
    pub async fn discard(&self, draft: &Draft, error: anyhow::Error) -> Failure {
        if self.cleans_up() {
            self.files.delete(draft.names.take_issued()).await.ok();
        }
        Failure::Clean(error)
    }

    /// Writes the draft's manifests and commits it. The `expired` snapshots go in the same call.
    pub async fn publish(
        &mut self,
        mut draft: Draft,
        operation: Operation,
        builder: TableMetadataBuilder,
        expired: &[i64],
    ) -> Result<(), Failure> {
        // No commit can assert the format, so the reply to the last one may have been the first to show it.
        if self.loaded.metadata.format_version() != self.layout.format {
            let error = self.discard(&draft, anyhow!("the table was upgraded, and will be read again")).await;
            return Err(Failure::Stale(error.into_error()));
        }
        let prepared = async {
            let snapshot = draft.finish(operation, &self.layout.schema, self.notes.clone()).await?;
            Ok(builder.set_branch_snapshot(snapshot, MAIN_BRANCH)?.build()?)
        };
        let next = match prepared.await {
            Ok(next) => next,
            Err(error) => return Err(self.discard(&draft, error).await),
        };
        let is_ours = |loaded: &Loaded| loaded.metadata.current_snapshot_id() == Some(draft.id);
        self.loaded = match self.context.catalog.swap(&self.name, &self.loaded, next, expired).await {
            Ok(loaded) if is_ours(&loaded) => loaded,
            Ok(_) => {
                return Err(Failure::InDoubt(anyhow!(
                    "the catalog accepted the commit, and then showed another"
                )));
            }
            Err(error) if error.is::<Conflict>() => {
                return Err(Failure::Overtaken(self.discard(&draft, error).await.into_error()));
            }
            Err(error) if error.is::<NotApplied>() => return Err(self.discard(&draft, error).await),
            // Perhaps only the reply was lost. If it lands later, the next refresh finds it, so its files stay.
            Err(error) => match self.load().await {
                Ok(Some(loaded)) if is_ours(&loaded) => loaded,
                Ok(Some(loaded)) if !self.has_moved_on(&loaded) => return Err(Failure::InDoubt(error)),
                Ok(_) => return Err(Failure::Overtaken(error)),
                Err(_) => return Err(Failure::InDoubt(error)),
            },
        };
        self.seen_at = Instant::now();
        self.count_writes(0, draft.rows_written());
        self.inventory = draft.inventory;
        self.forwards.keep_those_into(&self.inventory);
        self.upkeep.table_changed();
        Ok(())
    }

    pub fn count_writes(&self, changes: u64, rows: u64) {
        if !self.schema.is_history() {
            self.context.board.metrics.count_writes(&self.schema.name.to_string(), changes, rows);
        }
    }

    fn has_moved_on(&self, loaded: &Loaded) -> bool {
        let (now, known) = (&loaded.metadata, &self.loaded.metadata);
        shape(now) != shape(known) || now.current_snapshot_id() != known.current_snapshot_id()
    }
}

fn shape(table: &TableMetadata) -> (uuid::Uuid, i32, FormatVersion) {
    (table.uuid(), table.current_schema_id(), table.format_version())
}

/// None if the catalog has vended no credentials with this load.
pub fn renewal_time(loaded: &Loaded, now: Time) -> Option<Instant> {
    loaded.storage.get("s3.access-key-id")?;
    let expiry_ms =
        loaded.storage.get("s3.session-token-expires-at-ms").and_then(|it| it.parse::<u64>().ok());
    let life = expiry_ms.map(|ms| Duration::from_millis(ms.saturating_sub(now.timestamp_millis() as u64)));
    Some(
        Instant::now()
            + life.map_or(RENEW_WITHIN, |life| (life / 2).clamp(Duration::from_secs(1), RENEW_WITHIN)),
    )
}

/// For the index. `rows` hold the key columns and then the version.
pub fn live_rows(rows: &RecordBatch, slots: impl Iterator<Item = Slot>, seed: KeySeed) -> LiveRows {
    let (versions, key) = rows.columns().split_last().expect("there is a version column");
    let versions = versions.as_primitive::<Int64Type>().iter().map(|nanos| Version(nanos.unwrap_or(0)));
    let entries = versions.zip(slots).map(|(version, slot)| Entry { version, slot });
    LiveRows { keys: seed.keys(key), entries: entries.collect() }
}
