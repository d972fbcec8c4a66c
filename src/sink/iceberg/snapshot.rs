//! Builds the next snapshot: its delete files, manifests, manifest list and summary.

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
        DataContentType, DataFile, DataFileBuilder, ManifestContentType, ManifestListWriter,
        ManifestWriterBuilder, Operation, Schema, Snapshot, Summary, TableMetadata,
        UNASSIGNED_SEQUENCE_NUMBER,
    },
};
use roaring::RoaringBitmap;

use super::{
    deletes,
    files::{Files, Names},
    inventory::{Data, Entry, FileId, Inventory, Manifest},
    policy,
    read::{self, Live, Wanted},
    write::{self, Destination, Partition},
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

    fn entry(&self, file: DataFile, spec_id: i32) -> Arc<Entry> {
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
        let partition =
            Partition { spec_id: data.entry.spec_id, values: data.entry.file.partition().clone() };
        let groups = read::live_rows(to.files.clone(), vec![(id, data)], wanted, each);
        let batches = groups.try_buffered(2).map_ok(|group| stream::iter(group).map(Ok)).try_flatten();
        let file = write::data_file(to, &partition, batches).await?;
        self.inventory.data.remove(&id);
        if let Some(file) = file {
            self.add(file, partition.spec_id);
        }
        Ok(())
    }

    /// Writes the delete files for these rows, and returns each data file as it will be. One with
    /// no row left needs no delete file, and is to be dropped.
    pub async fn deleting(
        &self,
        rows: BTreeMap<FileId, RoaringBitmap>,
        since: i64,
    ) -> Result<Vec<(FileId, Data)>> {
        let writes: Vec<_> = rows.into_iter().map(|(id, rows)| self.deleting_from(id, rows, since)).collect();
        stream::iter(writes).buffer_unordered(8).try_collect().await
    }

    async fn deleting_from(
        &self,
        id: FileId,
        mut rows: RoaringBitmap,
        mut since: i64,
    ) -> Result<(FileId, Data)> {
        let mut data =
            Data::clone(self.inventory.data.get(&id).context("the index names a file that the table lacks")?);
        data.deleted |= &rows;
        if data.live_rows() > 0 {
            data.deletes.sort_by_key(|(_, rows)| std::cmp::Reverse(rows.len()));
            let sizes: Vec<_> = data.deletes.iter().map(|(_, rows)| rows.len()).collect();
            for (entry, folded) in data.deletes.split_off(policy::delete_files_to_keep(&sizes, rows.len())) {
                rows |= &*folded;
                since = since.min(deletes::since(&entry.file));
            }
            let partition =
                Partition { spec_id: data.entry.spec_id, values: data.entry.file.partition().clone() };
            let rows = Arc::new(rows);
            let file = deletes::write(&self.files, &self.names, data.path(), &partition, rows.clone(), since)
                .await?;
            data.deletes.push((self.entry(file, partition.spec_id), rows));
        }
        Ok((id, data))
    }

    pub fn replace(&mut self, changed: Vec<(FileId, Data)>) {
        for (id, data) in changed {
            match data.live_rows() {
                0 => self.inventory.data.remove(&id),
                _ => self.inventory.data.insert(id, Arc::new(data)),
            };
        }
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
            .flat_map(|data| data.deletes.iter().map(|(entry, _)| entry).chain([&data.entry]));
        let live: HashMap<&str, &Arc<Entry>> = entries.map(|entry| (entry.file.file_path(), entry)).collect();
        let is_live = |entry: &Arc<Entry>| live.contains_key(entry.file.file_path());
        let mut groups: BTreeMap<(bool, i32), Group> = BTreeMap::new();
        for entry in live.values().filter(|entry| entry.snapshot_id == self.id) {
            groups.entry((is_delete(entry), entry.spec_id)).or_default().added.push(Arc::clone(entry));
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
            let entries: Vec<_> = entries.map(|entry| (is_live(&entry), entry)).collect();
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

        let (location, memory) = (self.names.next("metadata", ".list.avro"), FileIO::new_with_memory());
        let (parent, sequence) = (self.base.current_snapshot_id(), self.base.next_sequence_number());
        let mut list =
            ManifestListWriter::v2(memory.new_output(&location)?.writer().await?, self.id, parent, sequence);
        list.add_manifests(manifests.iter().map(|manifest| manifest.file.clone()))?;
        list.close().await?;
        uploads.push((location.clone(), memory.new_input(&location)?.read().await?));
        // All of them end before any failure is acted on, so that none lands after the others were discarded.
        let uploads = uploads.iter().map(|(location, bytes)| self.files.put(location, bytes.clone()));
        join_all(uploads).await.into_iter().collect::<Result<()>>()?;
        self.inventory.manifests = manifests;
        Ok(Snapshot::builder()
            .with_snapshot_id(self.id)
            .with_parent_snapshot_id(parent)
            .with_sequence_number(sequence)
            .with_timestamp_ms(self.now.timestamp_millis().max(self.base.last_updated_ms()))
            .with_manifest_list(location)
            .with_summary(summary)
            .with_schema_id(schema.schema_id())
            .build())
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
        let mut writer = if deletes { builder.build_v2_deletes() } else { builder.build_v2_data() };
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
    bare.partition(file.partition().clone()).partition_spec_id(spec_id);
    Ok(bare.record_count(file.record_count()).file_size_in_bytes(file.file_size_in_bytes()).build()?)
}

fn is_delete(entry: &Entry) -> bool {
    entry.file.content_type() != DataContentType::Data
}

/// Engines plan from the totals, and count a table without delete files from them alone.
fn summary<'a>(
    operation: Operation,
    mut properties: HashMap<String, String>,
    snapshot_id: i64,
    live: impl Iterator<Item = &'a Arc<Entry>> + Clone,
    removed: &'a [Arc<Entry>],
) -> Summary {
    const ALWAYS: [&str; 6] = [
        "total-data-files",
        "total-records",
        "total-delete-files",
        "total-position-deletes",
        "total-equality-deletes",
        "total-files-size",
    ];
    let mut counts: BTreeMap<&str, u64> = ALWAYS.map(|name| (name, 0)).into();
    let mut tally = |entry: &Entry, data: [&'static str; 2], deletes: [&'static str; 2]| {
        let [files, rows] = if is_delete(entry) { deletes } else { data };
        *counts.entry(files).or_default() += 1;
        *counts.entry(rows).or_default() += entry.file.record_count();
    };
    for entry in live.clone() {
        tally(entry, ["total-data-files", "total-records"], ["total-delete-files", "total-position-deletes"]);
        if entry.snapshot_id == snapshot_id {
            tally(
                entry,
                ["added-data-files", "added-records"],
                ["added-delete-files", "added-position-deletes"],
            );
        }
    }
    for entry in removed {
        tally(
            entry,
            ["deleted-data-files", "deleted-records"],
            ["removed-delete-files", "removed-position-deletes"],
        );
    }
    counts.insert("total-files-size", live.map(|entry| entry.file.file_size_in_bytes()).sum());
    properties.extend(counts.into_iter().map(|(name, count)| (name.to_owned(), count.to_string())));
    Summary { operation, additional_properties: properties }
}
