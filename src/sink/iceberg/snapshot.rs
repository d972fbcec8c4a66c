//! Builds the next snapshot: its manifests and manifest list.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    future::{join_all, try_join_all},
    stream,
};
use iceberg::{
    io::FileIO,
    spec::{
        DataFile, DataFileBuilder, FormatVersion, ManifestContentType, ManifestListWriter,
        ManifestWriterBuilder, Operation, Schema, Snapshot, TableMetadata, UNASSIGNED_SEQUENCE_NUMBER,
    },
};

use super::{
    files::{Files, Names},
    inventory::{Data, Entry, FileId, Inventory, Manifest},
    policy,
    read::{self, Live, Wanted},
    row_lineage,
    summary::summary,
    write::{self, Destination, Style},
};
use crate::{model::Time, platform::cpu};

/// A manifest is rewritten whenever one of its files goes, so none may grow large.
const MANIFEST_ENTRIES: usize = 1000;

pub struct Draft {
    pub id: i64,
    pub names: Names,
    pub inventory: Inventory,
    pub now: Time,
    /// Entries of the summary that later snapshots do not carry on.
    pub remarks: HashMap<String, String>,
    /// No manifest of its parent is used again.
    pub renews_manifests: bool,
    files: Files,
    base: Arc<TableMetadata>,
}

/// What goes into the manifests of one content type and partition spec.
#[derive(Default)]
struct Group<'a> {
    added: Vec<Arc<Entry>>,
    manifests: Vec<&'a Arc<Manifest>>,
}

impl Draft {
    pub fn new(
        files: Files,
        names: Names,
        base: Arc<TableMetadata>,
        inventory: Inventory,
        now: Time,
    ) -> Self {
        Self {
            id: (rand::random::<u64>() >> 1) as i64,
            names,
            inventory,
            now,
            remarks: HashMap::new(),
            renews_manifests: false,
            files,
            base,
        }
    }

    pub fn entry(&self, file: DataFile, spec_id: i32) -> Arc<Entry> {
        let sequence = self.base.next_sequence_number();
        Arc::new(Entry { file, spec_id, snapshot_id: self.id, sequence, file_sequence: sequence })
    }

    pub fn add(&mut self, file: DataFile, spec_id: i32) -> FileId {
        self.inventory.add(Data::new(self.entry(file, spec_id)))
    }

    /// Replaces a data file with what `each` makes of its live rows.
    pub async fn rewrite(
        &mut self,
        to: &Destination,
        id: FileId,
        data: Arc<Data>,
        wanted: Wanted,
        each: impl Fn(Live) -> Result<RecordBatch> + Clone + Send + Sync + 'static,
    ) -> Result<()> {
        let partition = data.partition();
        let groups = read::live_rows(to.files.clone(), vec![(id, data)], wanted, each);
        let batches = groups.try_buffered(2).map_ok(|group| stream::iter(group).map(Ok)).try_flatten();
        let files = write::data_files(to, &partition, Style::default(), batches).await?;
        self.inventory.data.remove(&id);
        for file in files {
            self.add(file, partition.spec_id);
        }
        Ok(())
    }

    /// Writes the manifests that list the inventory as it now is.
    pub async fn finish(
        &mut self,
        operation: Operation,
        schema: &Arc<Schema>,
        mut notes: HashMap<String, String>,
    ) -> Result<Snapshot> {
        notes.extend(self.remarks.drain());
        let entries = self
            .inventory
            .data
            .values()
            .flat_map(|data| data.deletes.iter().map(|deletion| &deletion.entry).chain([&data.entry]));
        let live: HashMap<_, &Arc<Entry>> = entries.map(|entry| (entry.identity(), entry)).collect();
        let is_live = |entry: &Arc<Entry>| live.contains_key(&entry.identity());
        let mut groups: BTreeMap<(bool, i32), Group> = BTreeMap::new();
        for entry in live.values().filter(|entry| entry.snapshot_id == self.id) {
            groups.entry((entry.is_delete(), entry.spec_id)).or_default().added.push(Arc::clone(entry));
        }
        for manifest in self.inventory.manifests.iter().filter(|manifest| !manifest.entries.is_empty()) {
            let key =
                (manifest.file.content == ManifestContentType::Deletes, manifest.file.partition_spec_id);
            groups.entry(key).or_default().manifests.push(manifest);
        }

        let (mut kept, mut writes, mut removed) = (Vec::new(), Vec::new(), Vec::new());
        for (key, Group { added, manifests }) in groups {
            let (mut intact, mut rewritten): (Vec<_>, Vec<_>) =
                manifests.into_iter().partition(|m| !self.renews_manifests && m.entries.iter().all(is_live));
            intact.sort_by_key(|manifest| std::cmp::Reverse(manifest.entries.len()));
            if !added.is_empty() || !rewritten.is_empty() {
                let sizes: Vec<_> = intact.iter().map(|manifest| manifest.entries.len()).collect();
                rewritten.extend(intact.split_off(policy::manifests_to_keep(&sizes, MANIFEST_ENTRIES)));
            }
            kept.extend(intact.into_iter().cloned());
            let entries = rewritten.iter().flat_map(|manifest| manifest.entries.iter().cloned()).chain(added);
            let mut entries: Vec<_> = entries.map(|entry| (is_live(&entry), entry)).collect();
            // The removed ones go last, since the spec does not say whether they take row ids from those after them.
            entries.sort_by_key(|(is_live, _)| !is_live);
            removed.extend(entries.iter().filter(|(is_live, _)| !is_live).map(|(_, entry)| entry.clone()));
            writes.extend(
                entries
                    .chunks(MANIFEST_ENTRIES)
                    .map(|chunk| self.encode_manifest(key, chunk.to_vec(), schema)),
            );
        }
        let summary = summary(operation, notes, self.id, live.values().copied(), &removed);
        let (mut manifests, encoded): (Vec<_>, Vec<_>) = try_join_all(writes).await?.into_iter().unzip();
        let mut uploads: Vec<_> =
            manifests.iter().map(|it| it.file.manifest_path.clone()).zip(encoded).collect();
        manifests.extend(kept);

        let mut row_range = None;
        if self.is_v3() {
            let first = row_lineage::next_row_id(&self.base);
            row_range = Some((first, row_lineage::assign(&mut manifests, first)?));
            self.take_row_ids(&manifests);
        }
        let location = self.names.next("metadata", ".list.avro");
        let list = self.encode_list(&location, &manifests, row_range.map(|(first, _)| first)).await?;
        uploads.push((location.clone(), list));
        // All of them end before any failure is acted on, so that none lands after the others were discarded.
        let uploads = uploads.iter().map(|(location, bytes)| self.files.put(location, bytes.clone()));
        join_all(uploads).await.into_iter().collect::<Result<()>>()?;
        self.inventory.manifests = manifests;
        let snapshot = Snapshot::builder()
            .with_snapshot_id(self.id)
            .with_parent_snapshot_id(self.base.current_snapshot_id())
            .with_sequence_number(self.base.next_sequence_number())
            .with_timestamp_ms(self.now.timestamp_millis().max(self.base.last_updated_ms()))
            .with_manifest_list(location)
            .with_summary(summary)
            .with_schema_id(schema.schema_id());
        Ok(match row_range {
            Some((first, rows)) => snapshot.with_row_range(first, rows).build(),
            None => snapshot.build(),
        })
    }

    /// In its new data files.
    pub fn rows_written(&self) -> u64 {
        let added = self.inventory.data.values().filter(|data| data.entry.snapshot_id == self.id);
        added.map(|data| data.entry.file.record_count()).sum()
    }

    fn is_v3(&self) -> bool {
        self.base.format_version() == FormatVersion::V3
    }

    /// Gives each data file that has no row ids the entry in which it has got them.
    fn take_row_ids(&mut self, manifests: &[Arc<Manifest>]) {
        let entries = manifests.iter().flat_map(|manifest| &manifest.entries);
        let numbered: HashMap<_, _> = entries.map(|entry| (entry.file.file_path(), entry)).collect();
        for data in self.inventory.data.values_mut().filter(|data| data.entry.file.first_row_id().is_none()) {
            let entry = numbered[data.path()].clone();
            Arc::make_mut(data).entry = entry;
        }
    }

    async fn encode_list(
        &self,
        location: &str,
        manifests: &[Arc<Manifest>],
        first_row_id: Option<u64>,
    ) -> Result<Bytes> {
        let memory = FileIO::new_with_memory();
        let output = memory.new_output(location)?.writer().await?;
        let (parent, sequence) = (self.base.current_snapshot_id(), self.base.next_sequence_number());
        let mut list = match self.is_v3() {
            true => ManifestListWriter::v3(output, self.id, parent, sequence, first_row_id),
            false => ManifestListWriter::v2(output, self.id, parent, sequence),
        };
        list.add_manifests(manifests.iter().map(|manifest| manifest.file.clone()))?;
        list.close().await?;
        Ok(memory.new_input(location)?.read().await?)
    }

    async fn encode_manifest(
        &self,
        (deletes, spec_id): (bool, i32),
        entries: Vec<(bool, Arc<Entry>)>,
        schema: &Arc<Schema>,
    ) -> Result<(Arc<Manifest>, Bytes)> {
        let spec = self.base.partition_spec_by_id(spec_id).context("a file has an unknown partition spec")?;
        let (location, memory) = (self.names.next("metadata", ".avro"), FileIO::new_with_memory());
        let builder = ManifestWriterBuilder::new(
            memory.new_output(&location)?,
            Some(self.id),
            schema.clone(),
            (**spec).clone(),
        );
        let mut writer = match (self.is_v3(), deletes) {
            (false, false) => builder.build_v2_data(),
            (false, true) => builder.build_v2_deletes(),
            (true, false) => builder.build_v3_data(),
            (true, true) => builder.build_v3_deletes(),
        };
        for (is_live, entry) in &entries {
            let (file, file_sequence) = (entry.file.clone(), Some(entry.file_sequence));
            match (is_live, entry.snapshot_id == self.id) {
                (true, true) => writer.add_file(file, UNASSIGNED_SEQUENCE_NUMBER)?,
                (true, false) => {
                    writer.add_existing_file(file, entry.snapshot_id, entry.sequence, file_sequence)?
                }
                (false, _) if deletes => writer.add_delete_file(file, entry.sequence, file_sequence)?,
                (false, _) => {
                    writer.add_delete_file(without_bounds(&file, spec_id)?, entry.sequence, file_sequence)?
                }
            }
        }
        // It only encodes into memory, and never waits.
        let mut file = cpu::spawn(move || futures::executor::block_on(writer.write_manifest_file())).await?;
        file.sequence_number = self.base.next_sequence_number();
        if file.min_sequence_number == UNASSIGNED_SEQUENCE_NUMBER {
            file.min_sequence_number = file.sequence_number;
        }
        let entries = entries.into_iter().filter_map(|(is_live, entry)| is_live.then_some(entry)).collect();
        Ok((Arc::new(Manifest { file, entries }), memory.new_input(&location)?.read().await?))
    }
}

/// A manifest goes on listing a file that it has removed, and the bounds may be values of deleted rows.
fn without_bounds(file: &DataFile, spec_id: i32) -> Result<DataFile> {
    let mut bare = DataFileBuilder::default();
    bare.content(file.content_type()).file_path(file.file_path().into()).file_format(file.file_format());
    bare.partition(file.partition().clone()).partition_spec_id(spec_id).first_row_id(file.first_row_id());
    Ok(bare.record_count(file.record_count()).file_size_in_bytes(file.file_size_in_bytes()).build()?)
}
