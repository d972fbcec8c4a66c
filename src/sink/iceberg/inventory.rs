//! The files of one snapshot, and which rows of each are deleted.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{
    self, DataContentType, DataFile, DataFileFormat, ManifestFile, ManifestList, TableMetadata,
};
use roaring::RoaringBitmap;

use super::{
    deletes::{self, Deletion},
    files::Files,
    row_lineage,
    write::Partition,
};
use crate::{model::Stop, platform::cpu, state::Slot};

pub const READS_AT_ONCE: usize = 16;

/// Stands for a data file in the index, for as long as its table is open.
#[derive(Clone, Copy, Debug, Hash, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId(u32);

impl FileId {
    pub fn slot(self, row: u32) -> Slot {
        Slot(u64::from(self.0) << 32 | u64::from(row))
    }

    pub fn of(slot: Slot) -> (Self, u32) {
        (Self((slot.0 >> 32) as u32), slot.0 as u32)
    }
}

/// A live entry of a manifest.
pub struct Entry {
    pub file: DataFile,
    pub spec_id: i32,
    pub snapshot_id: i64,
    pub sequence: i64,
    pub file_sequence: i64,
}

impl Entry {
    pub fn is_delete(&self) -> bool {
        self.file.content_type() != DataContentType::Data
    }

    /// Many vectors share a file, so its location alone does not tell them apart.
    pub fn identity(&self) -> (&str, Option<i64>) {
        (self.file.file_path(), self.file.content_offset())
    }
}

pub struct Manifest {
    pub file: ManifestFile,
    pub entries: Vec<Arc<Entry>>,
}

#[derive(Clone)]
pub struct Data {
    pub entry: Arc<Entry>,
    pub deleted: RoaringBitmap,
    pub deletes: Vec<Deletion>,
}

impl Data {
    pub fn new(entry: Arc<Entry>) -> Self {
        Self { entry, deleted: RoaringBitmap::new(), deletes: Vec::new() }
    }

    pub fn path(&self) -> &str {
        self.entry.file.file_path()
    }

    pub fn partition(&self) -> Partition {
        Partition { spec_id: self.entry.spec_id, values: self.entry.file.partition().clone() }
    }

    pub fn live_rows(&self) -> u64 {
        self.entry.file.record_count() - self.deleted.len()
    }
}

#[derive(Clone, Default)]
pub struct Inventory {
    pub manifests: Vec<Arc<Manifest>>,
    pub data: BTreeMap<FileId, Arc<Data>>,
    next_id: u32,
}

impl Inventory {
    pub fn add(&mut self, data: Data) -> FileId {
        let id = FileId(self.next_id);
        // Small files are compacted long before the numbers come round.
        self.next_id = (self.next_id + 1) % u32::MAX;
        self.data.insert(id, Arc::new(data));
        id
    }

    /// Files that are also in `previous` keep their ids. Those in `without` are left out.
    pub async fn load(
        files: &Files,
        metadata: &TableMetadata,
        previous: &Self,
        without: &BTreeSet<String>,
    ) -> Result<Self> {
        let snapshot =
            metadata.current_snapshot().filter(|snapshot| !without.contains(snapshot.manifest_list()));
        let Some(snapshot) = snapshot else { return Ok(Self::default()) };
        let reads: Vec<_> = manifest_list(files, metadata, snapshot.manifest_list())
            .await?
            .into_iter()
            .filter(|file| !without.contains(&file.manifest_path))
            .map(|file| manifest(files, file))
            .collect();
        let manifests: Vec<_> =
            stream::iter(reads).buffered(READS_AT_ONCE).map_ok(Arc::new).try_collect().await?;
        let mut data = BTreeMap::new();
        let mut delete_files: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for entry in manifests.iter().flat_map(|manifest| &manifest.entries) {
            let (file, path) = (&entry.file, entry.file.file_path());
            match (file.content_type(), file.file_format()) {
                _ if without.contains(path) => {}
                (DataContentType::Data, DataFileFormat::Parquet) if file.record_count() < u32::MAX.into() => {
                    data.insert(path, Data::new(entry.clone()));
                }
                (DataContentType::PositionDeletes, DataFileFormat::Parquet | DataFileFormat::Puffin) => {
                    delete_files.entry(path).or_default().push(entry.clone());
                }
                _ => bail!(Stop::Attention(format!(
                    "another engine added {path}, which is not Parquet data or position deletes. \
                     Roll the table back, or set a new `target`"
                ))),
            }
        }
        let reads: Vec<_> = delete_files.into_values().map(|entries| deletes::read(files, entries)).collect();
        let mut reads = stream::iter(reads).buffered(READS_AT_ONCE);
        while let Some(deletions) = reads.try_next().await? {
            for (path, deletion) in deletions {
                let applies = |data: &&mut Data| data.entry.sequence <= deletion.entry.sequence;
                let Some(data) = data.get_mut(path.as_str()).filter(applies) else { continue };
                ensure!(
                    deletion.rows.max().map(u64::from) < Some(data.entry.file.record_count()),
                    "{path} has deletes past its end"
                );
                data.deleted |= &*deletion.rows;
                data.deletes.push(deletion);
            }
        }
        let known: HashMap<_, _> = previous.data.iter().map(|(id, data)| (data.path(), *id)).collect();
        let mut inventory = Self { next_id: previous.next_id, ..Self::default() };
        for (path, data) in data {
            match known.get(path) {
                Some(id) => drop(inventory.data.insert(*id, Arc::new(data))),
                None => drop(inventory.add(data)),
            }
        }
        Ok(Self { manifests, ..inventory })
    }

    pub fn live_rows(&self) -> u64 {
        self.data.values().map(|data| data.live_rows()).sum()
    }

    /// Of its manifests, data files and delete files.
    pub fn locations(&self) -> impl Iterator<Item = &str> {
        self.manifests.iter().flat_map(|manifest| {
            let listed = manifest.entries.iter().map(|entry| entry.file.file_path());
            listed.chain([manifest.file.manifest_path.as_str()])
        })
    }

    pub async fn has_files(files: &Files, metadata: &TableMetadata) -> Result<bool> {
        let Some(snapshot) = metadata.current_snapshot() else { return Ok(false) };
        Ok(manifest_list(files, metadata, snapshot.manifest_list())
            .await?
            .iter()
            .any(|m| m.has_added_files() || m.has_existing_files()))
    }
}

pub async fn manifest_list(
    files: &Files,
    metadata: &TableMetadata,
    location: &str,
) -> Result<Vec<ManifestFile>> {
    let list = ManifestList::parse_with_version(&files.get(location).await?, metadata.format_version());
    Ok(list.with_context(|| format!("cannot read {location}"))?.consume_entries().into_iter().collect())
}

pub async fn manifest(files: &Files, file: ManifestFile) -> Result<Manifest> {
    let bytes = files.get(&file.manifest_path).await?;
    let parsed = cpu::spawn(move || spec::Manifest::parse_avro(&bytes)).await;
    let (entries, _) = parsed.with_context(|| format!("cannot read {}", file.manifest_path))?.into_parts();
    // A new entry leaves these out, and inherits them from its manifest.
    let entries =
        entries.into_iter().filter(|entry| entry.is_alive()).map(Arc::unwrap_or_clone).map(|entry| Entry {
            spec_id: file.partition_spec_id,
            snapshot_id: entry.snapshot_id.unwrap_or(file.added_snapshot_id),
            sequence: entry.sequence_number.unwrap_or(file.sequence_number),
            file_sequence: entry.file_sequence_number.unwrap_or(file.sequence_number),
            file: entry.data_file,
        });
    let mut manifest = Manifest { entries: entries.map(Arc::new).collect(), file };
    row_lineage::inherit(&mut manifest)?;
    Ok(manifest)
}
