//! Finds the state store's damaged files, and gets past a manifest that cannot be read.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};

use super::{Manifest, Store, decode, ledger, letters, manifest_path, positions};
use crate::model::{ChunkId, Stop, Version};

const READS_AT_ONCE: usize = 8;

/// Marks the error for such a file.
#[derive(Debug, thiserror::Error)]
#[error("state file {path} is {fault}")]
pub struct Damaged {
    path: String,
    fault: &'static str,
}

pub(super) fn error(path: String, fault: &'static str) -> anyhow::Error {
    anyhow!(Stop::Failed("`dsql-mirror state repair` mends that".into())).context(Damaged { path, fault })
}

pub(super) fn in_file(name: &str) -> anyhow::Error {
    error(format!("files/{name}"), "damaged")
}

/// What a damaged file held.
#[derive(Clone, Debug)]
pub enum Content {
    /// With the tables that had entries in it.
    Tombstones {
        tables: Vec<String>,
        file: ledger::LedgerFile,
    },
    Erased {
        table: String,
        file: ledger::LedgerFile,
    },
    Letters(letters::LetterFile),
    Piece {
        chunk: ChunkId,
        file: String,
        bytes: usize,
    },
    Positions(String),
}

impl Content {
    fn all_of(manifest: &Manifest) -> BTreeMap<String, Self> {
        let mut all = BTreeMap::new();
        for file in &manifest.ledger {
            let tables = manifest.tables.iter().filter(|(_, state)| file.tables.has_any(&state.ledgers));
            let tables = tables.map(|(name, _)| name.clone()).collect();
            all.insert(file.name.clone(), Self::Tombstones { tables, file: file.clone() });
        }
        for (table, state) in &manifest.tables {
            let erased = state.erased.iter();
            all.extend(
                erased.map(|it| (it.name.clone(), Self::Erased { table: table.clone(), file: it.clone() })),
            );
        }
        all.extend(manifest.letters.iter().map(|file| (file.name.clone(), Self::Letters(file.clone()))));
        for (_, reading) in manifest.readings() {
            for (chunk, parked) in &reading.parked {
                for piece in &parked.pieces {
                    let content =
                        Self::Piece { chunk: chunk.clone(), file: piece.file.clone(), bytes: piece.bytes };
                    all.insert(piece.file.clone(), content);
                }
            }
            all.extend(
                reading
                    .checkpoint
                    .older_positions
                    .iter()
                    .map(|name| (name.clone(), Self::Positions(name.clone()))),
            );
        }
        all
    }

    async fn read(&self, store: &Store) -> Result<()> {
        match self {
            Self::Tombstones { file, .. } | Self::Erased { file, .. } => {
                ledger::read(store, file).await.map(drop)
            }
            Self::Letters(file) => letters::read(store, file).await.map(drop),
            Self::Piece { file, bytes, .. } => {
                ensure!(store.file(file).await?.len() == *bytes, in_file(file));
                Ok(())
            }
            Self::Positions(name) => positions::read_file(store, name).await.map(drop),
        }
    }
}

impl Store {
    /// Reads every file that the manifest names. It is safe beside a worker.
    pub async fn damaged_files(&self, manifest: &Manifest) -> Result<Vec<(Damaged, Content)>> {
        let reads = stream::iter(Content::all_of(manifest)).map(|(name, content)| async move {
            match content.read(self).await {
                Ok(()) => Ok(None),
                Err(error) => error.downcast::<Damaged>().map(|damaged| Some((name, damaged, content))),
            }
        });
        let found: Vec<_> = reads.buffered(READS_AT_ONCE).try_collect().await?;
        // The worker may have replaced and collected a file meanwhile.
        let named = self.manifest().await?.unwrap_or_default().named_files();
        let lasting = found.into_iter().flatten().filter(|(name, ..)| named.contains(name));
        Ok(lasting.map(|(_, damaged, content)| (damaged, content)).collect())
    }

    /// If the newest manifest is damaged, puts a copy of the last sound one after it. That fences any writer.
    /// Returns how many were passed over.
    pub async fn pass_over_damaged_manifests(&self, can_scan: bool) -> Result<u64> {
        let numbers = self.manifest_numbers().await?;
        for (&number, passed) in numbers.iter().rev().zip(0..) {
            let Some(bytes) = self.get(&manifest_path(number)).await? else { continue };
            let mut manifest = match decode(number, &bytes) {
                Err(error) if error.is::<Damaged>() => continue,
                other => other?,
            };
            if passed > 0 {
                manifest.stand_in_for(numbers[numbers.len() - 1], can_scan);
                let is_new = self
                    .create(&manifest_path(manifest.number), serde_json::to_vec(&manifest)?.into())
                    .await?;
                ensure!(is_new, "a worker has written meanwhile; run this again");
            }
            return Ok(passed);
        }
        if !numbers.is_empty() {
            bail!(Stop::Attention(
                "no manifest of the state store can be read. Point state.url at an empty place, and take the sink's \
                 tables over with `dsql-mirror adopt`"
                    .into()
            ));
        }
        Ok(0)
    }
}

impl Manifest {
    fn stand_in_for(&mut self, highest: u64, can_scan: bool) {
        // Each of the lost ones may have been a new holder's, and may have let a commit go ahead.
        self.epoch.0 += highest - self.number;
        for table in self.tables.values_mut() {
            table.digests.clear();
            table.unsettle_history();
            if can_scan {
                table.load.want_full_scan(Version::BEFORE_ALL);
            }
        }
        self.format = self.least_format();
        self.number = highest + 1;
        self.writer = "repair".into();
        self.released = true;
    }
}
