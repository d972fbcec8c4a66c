//! Carries the rows of small files over into a commit's own data file. That saves their delete files, the
//! manifest of those, and the compaction that would come later.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Result, ensure};
use arrow_array::RecordBatch;
use roaring::RoaringBitmap;

use super::{
    inventory::{Data, FileId},
    layout::Layout,
    policy, read,
    table::{Table, live_rows},
};
use crate::{
    model::KeySeed,
    platform::cpu,
    state::{LiveRows, Slot},
};

/// A file that is small only because it compresses well is left where it is.
const MOST_DECODED_BYTES: u64 = 8 << 20;
/// A guess at one decoded value, until the table's files have shown more.
const VALUE_BYTES: u64 = 16;
const SPARE_BYTES: u64 = 128 << 10;

/// How many more rows one batch may carry. Their keys are in memory until the last table has committed.
pub struct Allowance(AtomicU64);

impl Allowance {
    pub fn new(bytes: usize) -> Self {
        Self(AtomicU64::new(bytes as u64 / 32))
    }

    fn take(&self, rows: u64) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(rows)).is_ok()
    }
}

/// The chosen files, without the rows that this commit deletes.
#[derive(Default)]
pub struct Carrying {
    files: Vec<(FileId, Arc<Data>)>,
    row_bytes: u64,
}

#[derive(Default)]
pub struct Carried {
    pub files: Vec<FileId>,
    pub rows: Vec<RecordBatch>,
}

impl Carrying {
    pub fn choose(table: &Table, deleted: &BTreeMap<FileId, RoaringBitmap>, allowance: &Allowance) -> Self {
        // An append stays one, for incremental readers. With partitions, more files would be written and not fewer.
        if deleted.is_empty() || !table.loaded.metadata.default_partition_spec().is_unpartitioned() {
            return Self::default();
        }
        let all = &table.inventory.data;
        let sizes = all.iter().map(|(id, data)| (data.entry.file.file_size_in_bytes(), *id)).collect();
        let mut files = Vec::new();
        for id in policy::to_carry(sizes, table.context.config.rewrite_below as u64) {
            let mut data = Data::clone(&all[&id]);
            deleted.get(&id).into_iter().for_each(|rows| data.deleted |= rows);
            files.extend((data.live_rows() > 0).then(|| (id, Arc::new(data))));
        }
        let row_bytes = table.decoded_row_bytes.max(table.layout.all.ids.len() as u64 * VALUE_BYTES);
        let chosen = Self { files, row_bytes };
        if chosen.bytes() as u64 <= MOST_DECODED_BYTES && allowance.take(chosen.rows()) {
            chosen
        } else {
            Self::default()
        }
    }

    fn rows(&self) -> u64 {
        self.files.iter().map(|(_, data)| data.live_rows()).sum()
    }

    /// With the deleted ones, which are decoded too.
    fn stored_rows(&self) -> u64 {
        self.files.iter().map(|(_, data)| data.entry.file.record_count()).sum()
    }

    /// Roughly what its files will take in memory.
    pub fn bytes(&self) -> usize {
        (self.stored_rows() * self.row_bytes) as usize
    }

    /// Nothing is carried if the files cannot be read, or need much more memory than was set aside.
    pub async fn read(self, table: &mut Table) -> Carried {
        self.try_read(table).await.unwrap_or_else(|error| {
            tracing::warn!(table = %table.name, "committing without rewriting small files: {error:#}");
            table.upkeep.failed_read = Some(error);
            Carried::default()
        })
    }

    async fn try_read(self, table: &mut Table) -> Result<Carried> {
        if self.files.is_empty() {
            return Ok(Carried::default());
        }
        let fetched = read::Fetched::new(&table.files, &self.files, &table.layout.all).await?;
        table.decoded_row_bytes = fetched.decoded_bytes() / self.stored_rows();
        if fetched.decoded_bytes() > 2 * self.bytes() as u64 + SPARE_BYTES {
            return Ok(Carried::default());
        }
        let rows = fetched.live_rows().await?;
        ensure!(
            rows.iter().map(|batch| batch.num_rows() as u64).sum::<u64>() == self.rows(),
            "a data file does not hold as many rows as its manifest says"
        );
        Ok(Carried { files: self.files.into_iter().map(|(id, _)| id).collect(), rows })
    }
}

impl Carried {
    /// Gives each row the next of `slots`.
    pub async fn into_moved(
        self,
        layout: &Layout,
        slots: &mut (impl Iterator<Item = Slot> + Send),
        seed: KeySeed,
    ) -> Result<Vec<LiveRows>> {
        if self.rows.is_empty() {
            return Ok(Vec::new());
        }
        let mut placed = Vec::new();
        for rows in self.rows {
            placed.push((layout.key_of(&rows)?, slots.take(rows.num_rows()).collect::<Vec<_>>()));
        }
        let moved = move || {
            placed.into_iter().map(|(keys, slots)| live_rows(&keys, slots.into_iter(), seed)).collect()
        };
        Ok(cpu::spawn(moved).await)
    }
}
