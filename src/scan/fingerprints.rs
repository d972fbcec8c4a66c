//! A hash of each row that the sink holds, so that a table can be compared in bounded memory.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};

use super::{KeyText, Scanner};
use crate::{
    database::literal::literal,
    model::{Cell, Cells, Key, KeySeed, Kind, TableId, TableSchema, Version},
    normalize::{
        hashing::without_spacing,
        json::{Object, read_object},
    },
    platform::cpu,
    state::{Entry, Index, Slot},
};

/// The fingerprint of a key that the sink holds twice, which matches no row.
pub const DOUBLED: Slot = Slot(0);
const KEYS_AT_ONCE: usize = 100_000;

/// The sink's rows that the source has not been seen to have. Each entry's slot is a fingerprint.
pub struct Unmet {
    index: Index,
    pub count: u64,
}

/// Rows of the sink, with their keys and fingerprints.
pub struct SinkRows {
    pub rows: RecordBatch,
    pub keys: Vec<Key>,
    pub entries: Vec<Entry>,
}

impl Scanner {
    pub(super) async fn stored(&self, table: TableId) -> Result<BoxStream<'static, Result<SinkRows>>> {
        let schema = self.normalizer.table(table).clone();
        let seed = self.normalizer.seed();
        let batches = self.reader.as_ref().context("this sink cannot be read back")?.rows(&schema).await?;
        let pulse = self.pulse.clone();
        let hashed = futures::stream::iter(batches).flatten().map_ok(move |rows| {
            pulse.beat();
            let schema: Arc<TableSchema> = schema.clone();
            cpu::spawn(move || {
                let keys = schema.keys_of(&rows, seed);
                Ok(SinkRows { entries: fingerprints(&schema, &rows, seed), keys, rows })
            })
        });
        Ok(hashed.try_buffered(cpu::cores()).boxed())
    }

    pub(super) async fn unmet(&self, table: TableId) -> Result<Unmet> {
        let _turn = self.pulse.beating_during(self.sharing.sink_reads.enter(1)).await;
        let (mut unmet, mut batches) =
            (Unmet { index: Index::new(&self.budget), count: 0 }, self.stored(table).await?);
        let mut keys = Vec::new();
        let mut entries = Vec::new();
        loop {
            let batch = batches.try_next().await?;
            let is_last =
                batch.map(|batch| (keys.extend(batch.keys), entries.extend(batch.entries))).is_none();
            if is_last || keys.len() >= KEYS_AT_ONCE {
                cpu::in_place(|| unmet.add(&std::mem::take(&mut keys), std::mem::take(&mut entries)))?;
            }
            if is_last {
                return Ok(unmet);
            }
        }
    }
}

impl Unmet {
    fn add(&mut self, keys: &[Key], mut entries: Vec<Entry>) -> Result<()> {
        let mut seen = HashSet::with_capacity_and_hasher(keys.len(), foldhash::fast::FixedState::default());
        for ((key, entry), earlier) in keys.iter().zip(&mut entries).zip(self.index.get_all(keys)?) {
            match seen.insert(key) && earlier.is_none() {
                true => self.count += 1,
                false => entry.slot = DOUBLED,
            }
        }
        Ok(self.index.put_all(keys.iter().copied().zip(entries))?)
    }

    pub fn get_all(&self, keys: &[Key]) -> Result<Vec<Option<Entry>>> {
        Ok(cpu::in_place(|| self.index.get_all(keys))?)
    }

    /// Returns what the sink held for these keys, which no longer count as unmet.
    pub fn meet(&mut self, keys: &[Key]) -> Result<Vec<Option<Entry>>> {
        let found = self.get_all(keys)?;
        let met = keys
            .iter()
            .zip(&found)
            .filter(|(_, entry)| entry.is_some())
            .map(|(key, _)| (*key, Entry::ABSENT));
        cpu::in_place(|| self.index.put_all(met.inspect(|_| self.count = self.count.saturating_sub(1))))?;
        Ok(found)
    }
}

/// Each row's version, and a hash of its values.
pub fn fingerprints(table: &TableSchema, rows: &RecordBatch, seed: KeySeed) -> Vec<Entry> {
    let cells = Cells::all(rows);
    let mut bytes = Vec::new();
    let entry = |row: usize| {
        bytes.clear();
        let rescued =
            if let Cell::Text(text) = cells[table.rescued_at()].get(row) { text } else { "".into() };
        let mut originals = Object::default();
        if !rescued.is_empty() {
            read_object(&rescued, &mut originals).ok();
        }
        for (column, cells) in table.columns.iter().zip(&cells) {
            let cell = cells.get(row);
            match (&cell, column.kind) {
                (Cell::Text(json), Kind::Jsonb) => {
                    Cell::Text(without_spacing(json).into()).encode(&mut bytes)
                }
                _ => cell.encode(&mut bytes),
            }
            if let Some((_, original)) = originals.fields().iter().find(|(name, _)| *name == column.sink_name)
            {
                // A clamped infinity has no one spelling.
                Cell::Text(if cell == Cell::Null { original.raw } else { "" }.into()).encode(&mut bytes);
            }
        }
        let version = if let Cell::Int(nanos) = cells[table.version_at()].get(row) {
            Version(nanos)
        } else {
            Version(0)
        };
        Entry { version, slot: Slot(seed.hash(&bytes).0 >> 1 | 1) }
    };
    (0..rows.num_rows()).map(entry).collect()
}

pub fn key_text(table: &TableSchema, rows: &RecordBatch, row: usize) -> KeyText {
    let text = |&at: &usize| {
        literal(table.columns[at].kind, &Cells::of(rows.column(at)).get(row)).unwrap_or_default()
    };
    table.key.iter().map(text).collect()
}
