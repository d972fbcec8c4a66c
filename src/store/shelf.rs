//! Hands out tombstones to the tables that are being opened. A file that many of them share is fetched once.

use std::{
    collections::BTreeMap,
    io::{Read, Seek, SeekFrom, Write},
    ops::Range,
    path::Path,
    sync::{Arc, Mutex, OnceLock},
};

use anyhow::{Context, Result};
use tempfile::SpooledTempFile;

use super::{
    Lease,
    ledger::{self, LedgerFile, LedgerId},
};
use crate::{
    model::{Key, TableName, Version},
    platform::Gate,
};

const IN_MEMORY_BYTES: usize = 16 << 20;

pub struct Shelf {
    lease: Arc<Lease>,
    /// Every file that some table has been told of, by name.
    files: Mutex<BTreeMap<String, Arc<Shelved>>>,
    copies: Mutex<SpooledTempFile>,
}

struct Shelved {
    fetching: Gate,
    /// Where its sections are among the copies.
    sections: OnceLock<BTreeMap<LedgerId, Range<u64>>>,
}

impl Shelf {
    pub fn new(lease: Arc<Lease>, spill_folder: &Path) -> Self {
        let copies = Mutex::new(tempfile::spooled_tempfile_in(IN_MEMORY_BYTES, spill_folder));
        Self { lease, files: Mutex::default(), copies }
    }

    /// The table's ids, and the files that have its entries. They are among [`Self::lent`] from now on.
    pub fn borrow_files(&self, table: &TableName) -> (Vec<LedgerId>, Vec<LedgerFile>) {
        // Held throughout, so that no file is replaced and collected before it has been noted.
        let manifest = self.lease.manifest();
        let ids = manifest.table(table).ledgers.clone();
        let files: Vec<_> =
            manifest.ledger.iter().filter(|file| file.tables.has_any(&ids)).cloned().collect();
        let mut shelved = self.files.lock().expect("no panic");
        for file in &files {
            let new = || Arc::new(Shelved { fetching: Gate::new(1), sections: OnceLock::new() });
            shelved.entry(file.name.clone()).or_insert_with(new);
        }
        (ids, files)
    }

    /// Files that must not be collected, though a merge may have replaced them.
    pub fn lent(&self) -> Vec<String> {
        self.files.lock().expect("no panic").keys().cloned().collect()
    }

    /// Those sections of a borrowed file that have one of these ids.
    pub async fn read(&self, file: &LedgerFile, ids: &[LedgerId]) -> Result<Vec<Vec<(Key, Version)>>> {
        if file.tables.only().is_some() {
            return Ok(ledger::read(&self.lease.store, file).await?.into_values().collect());
        }
        let shelved = self.files.lock().expect("no panic")[&file.name].clone();
        let _turn = shelved.fetching.enter(1).await;
        let sections = match shelved.sections.get() {
            Some(sections) => sections,
            None => {
                let fetched = ledger::read_encoded(&self.lease.store, file).await?;
                let kept = fetched.iter().map(|(id, bytes)| Ok((*id, self.keep(bytes)?)));
                let kept = kept.collect::<Result<_>>().context("cannot write to limits.spill_folder")?;
                shelved.sections.get_or_init(|| kept)
            }
        };
        ids.iter().filter_map(|id| sections.get(id)).map(|place| self.read_copy(place)).collect()
    }

    fn keep(&self, section: &[u8]) -> Result<Range<u64>> {
        let mut copies = self.copies.lock().expect("no panic");
        let start = copies.seek(SeekFrom::End(0))?;
        copies.write_all(section)?;
        Ok(start..start + section.len() as u64)
    }

    fn read_copy(&self, place: &Range<u64>) -> Result<Vec<(Key, Version)>> {
        let mut section = vec![0; (place.end - place.start) as usize];
        let mut copies = self.copies.lock().expect("no panic");
        copies.seek(SeekFrom::Start(place.start))?;
        copies.read_exact(&mut section)?;
        Ok(ledger::decode(&section))
    }
}
