//! One open table. Every commit loads it, confirms the lease, and swaps on the snapshot that it loaded.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::{Context as _, Result, anyhow, bail};
use arrow_array::{RecordBatch, cast::AsArray, types::Int64Type};
use futures::{TryStreamExt, stream::BoxStream};
use iceberg::spec::{MAIN_BRANCH, Operation, TableMetadata, TableMetadataBuilder};
use roaring::RoaringBitmap;
use tokio::time::Instant;

use super::{
    Context,
    catalog::{Loaded, NotApplied},
    evolution::{self, Evolution},
    files::{Files, Names},
    inventory::{Data, FileId, Inventory},
    joining,
    layout::{self, Layout},
    read::{self, Live},
    snapshot::Draft,
    upkeep::Upkeep,
    write::{self, Destination},
};
use crate::{
    model::{Key, KeySeed, TableName, TableSchema, Version},
    platform::cpu,
    sink::{Outcome, Terms, Writer},
    state::{Entry, Found, LiveRows, Merge, Moves, Slot, Slots, Vacated},
};

/// Snapshot summary: the newest commit time that the table holds.
const NEWEST: &str = "dsql-mirror.newest-ts-ns";
/// Snapshot summary: the table holds whole transactions up to this commit time.
const CUT: &str = "dsql-mirror.cut-ts-ns";

pub struct Table {
    pub context: Arc<Context>,
    pub name: TableName,
    pub loaded: Loaded,
    pub loaded_at: Instant,
    pub files: Files,
    pub layout: Arc<Layout>,
    pub inventory: Inventory,
    pub upkeep: Upkeep,
    /// Our entries of the last summary, which claims and compactions carry on.
    notes: HashMap<String, String>,
}

/// Why something was not done to a table, by what that leaves us knowing of it.
pub enum Failure {
    /// It is as it was.
    Clean(anyhow::Error),
    /// Our commit may have landed, or may yet.
    InDoubt(anyhow::Error),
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
        let (Self::Clean(error) | Self::InDoubt(error) | Self::Stale(error)) = self;
        error
    }
}

impl Table {
    pub async fn open(
        context: Arc<Context>,
        schema: &TableSchema,
        terms: &Terms,
        writer: &Writer,
        found: &mut (dyn FnMut(Found) -> Result<()> + Send),
    ) -> Result<Self> {
        let catalog = &context.catalog;
        let loaded = match catalog.load(&schema.target).await? {
            Some(loaded) => loaded,
            None => {
                writer.lease.confirm().await?;
                catalog.create(&schema.target, layout::new_table(schema, &writer.mirror)?).await?;
                catalog
                    .load(&schema.target)
                    .await?
                    .context("the catalog lacks the table that it just created")?
            }
        };
        let files = Files::of(&loaded, &context.aws).await?;
        let inventory =
            Inventory::load(&files, &loaded.metadata, &Inventory::default(), &terms.without).await?;
        let layout = Arc::new(Layout::new(schema, loaded.metadata.current_schema())?);
        let mut table = Self {
            context,
            name: schema.target.clone(),
            notes: last_notes(&loaded.metadata, Version::ceiling(writer.clock.now())),
            loaded,
            loaded_at: Instant::now(),
            files,
            layout,
            inventory,
            upkeep: Upkeep::default(),
        };

        if terms.adopts && terms.without.is_empty() && evolution::owner(&table.loaded) != Some(&writer.mirror)
        {
            // A former owner that is still running would commit again before the keys had been read.
            let ours =
                table.builder().set_properties([(layout::OWNER.into(), writer.mirror.clone())].into())?;
            table
                .publish(table.draft(writer), Operation::Append, ours, writer)
                .await
                .map_err(Failure::into_error)?;
        }
        let has_rows = !table.inventory.data.is_empty();
        let Evolution { builder, merged, fit } =
            evolution::evolve(schema, &table.loaded, &writer.mirror, terms, has_rows)?;
        table.layout = Arc::new(Layout::new(schema, builder.clone().build()?.metadata.current_schema())?);

        let mut draft = table.draft(writer);
        if fit.empties {
            draft.inventory.data.clear();
        } else if !merged.is_empty() {
            let to = table.destination(draft.names.clone());
            joining::rewrite(&mut draft, &to, &merged, || found(Found::Rows(Vec::new()))).await?;
        }
        found(Found::Count(draft.inventory.data.values().map(|data| data.live_rows() as usize).sum()))?;
        let all = draft.inventory.data.clone().into_iter().collect();
        let mut groups = table.keys_of(all, writer.seed, read::groups_at_once());
        while let Some(group) = groups.try_next().await? {
            found(Found::Rows(group))?;
        }

        // The claim: a new snapshot, on which no earlier writer's commit was planned. It comes last, so that
        // an attempt that fails leaves none, and it succeeds only on the snapshot that was read.
        let keeps_files = terms.without.is_empty() && !fit.empties && merged.is_empty();
        let operation = if keeps_files { Operation::Append } else { Operation::Overwrite };
        draft.now = table.context.clock.now();
        table.publish(draft, operation, builder, writer).await.map_err(Failure::into_error)?;
        table.layout = Arc::new(Layout::new(schema, table.loaded.metadata.current_schema())?);
        Ok(table)
    }

    pub fn keys_of(
        &self,
        data: Vec<(FileId, Arc<Data>)>,
        seed: KeySeed,
        groups_at_once: usize,
    ) -> BoxStream<'static, Result<Vec<LiveRows>>> {
        let groups = read::live_rows(self.files.clone(), data, self.layout.key.clone(), move |live: Live| {
            let (keys, versions) = identities(&live.rows, seed);
            let entries = versions
                .zip(&live.positions)
                .map(|(version, &row)| Entry { version, slot: live.file.slot(row) });
            Ok(LiveRows { keys, entries: entries.collect() })
        });
        Box::pin(groups.try_buffered(groups_at_once))
    }

    /// Loads the table. If someone else has committed, returns the rows that they seem to have moved.
    pub async fn refresh(&mut self, writer: &Writer) -> Result<Option<Moves>, Failure> {
        let loaded = self.context.catalog.load(&self.name).await?;
        let shape = |table: &TableMetadata| (table.uuid(), table.current_schema_id());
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
            moves = Some(self.moves_to(&inventory, writer.seed).map_err(Failure::Stale)?);
            tracing::info!(table = %self.name, "following another writer's commit");
            self.inventory = inventory;
        }
        self.loaded = loaded;
        self.loaded_at = Instant::now();
        Ok(moves)
    }

    fn moves_to(&self, next: &Inventory, seed: KeySeed) -> Result<Moves> {
        let mut removed = BTreeSet::new();
        let mut rows = 0;
        for (id, data) in &self.inventory.data {
            match next.data.get(id) {
                Some(now) if now.deleted == data.deleted => {}
                Some(_) => bail!("a commit that this worker did not expect has changed the table"),
                None => {
                    removed.insert(*id);
                    rows += data.live_rows();
                }
            }
        }
        let added = next.data.clone().into_iter().filter(|(id, _)| !self.inventory.data.contains_key(id));
        let includes = Box::new(move |slot| removed.contains(&FileId::of(slot).0));
        Ok(Moves { rows: self.keys_of(added.collect(), seed, 2), vacated: Some(Vacated { rows, includes }) })
    }

    pub async fn commit(&mut self, merge: &Merge, writer: &Writer, cut: Option<Version>) -> Outcome {
        let named = |error: anyhow::Error| error.context(format!("cannot commit to {}", merge.table.target));
        match self.try_commit(merge, writer, cut).await {
            Ok(outcome) => outcome,
            Err(Failure::Clean(error)) => Outcome::NotApplied(named(error)),
            Err(Failure::InDoubt(error)) => Outcome::Unknown(named(error)),
            Err(Failure::Stale(error)) => Outcome::Stale(named(error)),
        }
    }

    async fn try_commit(
        &mut self,
        merge: &Merge,
        writer: &Writer,
        cut: Option<Version>,
    ) -> Result<Outcome, Failure> {
        if !merge.changes_rows() {
            return Ok(Outcome::Applied(Slots::Each(Vec::new())));
        }
        if let Some(moves) = self.refresh(writer).await? {
            return Ok(Outcome::Moved(moves));
        }
        let replaced =
            merge.winners.iter().filter_map(|winner| winner.replaces).chain(merge.doubles.iter().copied());
        let deleted = cpu::in_place(|| by_file(replaced.map(|entry| entry.slot)));
        let (mut draft, spec) = (self.draft(writer), self.loaded.metadata.default_partition_spec().clone());
        let (to, rows) = (
            self.destination(draft.names.clone()),
            merge.upserted_rows().map(|rows| self.layout.widen(&rows)),
        );
        let operation = match (merge.upserts().next().is_none(), deleted.is_empty()) {
            (true, _) => Operation::Delete,
            (_, true) => Operation::Append,
            _ => Operation::Overwrite,
        };
        let (written, changed) = futures::join!(
            write::data_files(&to, &spec, rows),
            draft.deleting(deleted, draft.now.timestamp()),
        );
        let (written, changed) = match written.and_then(|written| Ok((written, changed?))) {
            Ok(both) => both,
            Err(error) => return Err(self.discard(&draft, error).await),
        };
        draft.replace(changed);
        let mut slots = vec![Slot::default(); written.iter().map(|file| file.rows.len()).sum()];
        for write::Written { file, rows } in written {
            let id = draft.add(file, spec.spec_id());
            (0..).zip(rows).for_each(|(position, row)| slots[row as usize] = id.slot(position));
        }
        // After a crash the table may be at a later cut than the checkpoint knows of.
        let cut = cut.and(cut.max(self.notes.get(CUT).and_then(|nanos| nanos.parse().ok()).map(Version)));
        let notes = [(NEWEST, Some(merge.newest)), (CUT, cut)].into_iter();
        let notes =
            notes.filter_map(|(name, version)| Some((name.to_owned(), version?.0.to_string()))).collect();
        let former = std::mem::replace(&mut self.notes, notes);
        self.publish(draft, operation, self.builder(), writer).await.inspect_err(|_| self.notes = former)?;
        Ok(Outcome::Applied(Slots::Each(slots)))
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
        Destination { files, names, layout, group_bytes: self.context.row_group_bytes }
    }

    pub fn draft(&self, writer: &Writer) -> Draft {
        let (base, now) = (self.loaded.metadata.clone(), self.context.clock.now());
        Draft::new(self.files.clone(), self.names(writer), base, self.inventory.clone(), now)
    }

    pub fn builder(&self) -> TableMetadataBuilder {
        TableMetadata::clone(&self.loaded.metadata).into_builder(self.loaded.location.clone())
    }

    /// Whether it is for us to expire snapshots and delete files.
    pub fn cleans_up(&self) -> bool {
        !self.context.is_s3_tables && self.loaded.allows_deleting()
    }

    /// Removes the files of a commit that certainly did not happen, or each retry would leave a copy.
    async fn discard(&self, draft: &Draft, error: anyhow::Error) -> Failure {
        if self.cleans_up() {
            self.files.delete(draft.names.take_issued()).await.ok();
        }
        Failure::Clean(error)
    }

    pub async fn publish(
        &mut self,
        mut draft: Draft,
        operation: Operation,
        builder: TableMetadataBuilder,
        writer: &Writer,
    ) -> Result<(), Failure> {
        let prepared = async {
            let snapshot = draft.finish(operation, &self.layout.schema, self.notes.clone()).await?;
            let next = builder.set_branch_snapshot(snapshot, MAIN_BRANCH)?.build()?;
            writer.lease.confirm().await.map(|()| next)
        };
        let next = match prepared.await {
            Ok(next) => next,
            Err(error) => return Err(self.discard(&draft, error).await),
        };
        let catalog = &self.context.catalog;
        let is_ours = |loaded: &Loaded| loaded.metadata.current_snapshot_id() == Some(draft.id);
        self.loaded = match catalog.swap(&self.name, &self.loaded, next).await {
            Ok(loaded) if is_ours(&loaded) => loaded,
            Ok(_) => {
                return Err(Failure::InDoubt(anyhow!(
                    "the catalog accepted the commit, and then showed another"
                )));
            }
            Err(error) if error.is::<NotApplied>() => return Err(self.discard(&draft, error).await),
            // Perhaps only the reply was lost. If it lands later, the next refresh finds it, so its files stay.
            Err(error) => catalog
                .load(&self.name)
                .await
                .ok()
                .flatten()
                .filter(is_ours)
                .ok_or(Failure::InDoubt(error))?,
        };
        self.inventory = draft.inventory;
        self.upkeep.table_changed();
        Ok(())
    }
}

/// The keys and versions of rows that hold the key columns and then the version.
fn identities(rows: &RecordBatch, seed: KeySeed) -> (Vec<Key>, impl Iterator<Item = Version>) {
    let (versions, key) = rows.columns().split_last().expect("there is a version column");
    (seed.keys(key), versions.as_primitive::<Int64Type>().iter().map(|nanos| Version(nanos.unwrap_or(0))))
}

fn by_file(slots: impl Iterator<Item = Slot>) -> BTreeMap<FileId, RoaringBitmap> {
    let mut slots: Vec<_> = slots.map(|slot| slot.0).collect();
    slots.sort_unstable();
    let files = slots.chunk_by(|a, b| FileId::of(Slot(*a)).0 == FileId::of(Slot(*b)).0);
    files
        .map(|run| (FileId::of(Slot(run[0])).0, run.iter().map(|&slot| FileId::of(Slot(slot)).1).collect()))
        .collect()
}

fn last_notes(metadata: &TableMetadata, ceiling: Version) -> HashMap<String, String> {
    let ancestors = std::iter::successors(metadata.current_snapshot(), |s| {
        metadata.snapshot_by_id(s.parent_snapshot_id()?)
    });
    let mut summaries = ancestors.map(|snapshot| &snapshot.summary().additional_properties);
    let mut notes = summaries.find(|summary| summary.contains_key(NEWEST)).cloned().unwrap_or_default();
    let is_possible = |nanos: &str| nanos.parse().is_ok_and(|nanos| Version(nanos) <= ceiling);
    notes.retain(|name, nanos| [NEWEST, CUT].contains(&name.as_str()) && is_possible(nanos));
    notes
}
