//! Fills an empty index with a table's live rows.

use std::io;

use super::{LiveRows, TableIndex, index::Staging};

pub struct Loader<'i> {
    index: &'i mut TableIndex,
    /// Set if the rows will not fit in memory. Sorting them straight to disk then costs far less
    /// than the scattered writes of hash tables that would only be spilled.
    staging: Option<Staging>,
}

impl TableIndex {
    pub fn loader(&mut self, rows: usize) -> Loader<'_> {
        Loader { staging: self.keys.reserve(rows), index: self }
    }
}

impl Loader<'_> {
    pub fn add(&mut self, batches: &[LiveRows]) -> io::Result<()> {
        let TableIndex { keys, digest, rows, newest, .. } = &mut *self.index;
        let pairs = batches.iter().flat_map(LiveRows::pairs).inspect(|(key, entry)| {
            digest.add(*key, entry.version);
            (*newest, *rows) = (entry.version.max(*newest), *rows + 1);
        });
        match &mut self.staging {
            Some(staging) => keys.stage(staging, pairs),
            None => keys.put_all(pairs),
        }
    }

    /// Until this is called, the index may lack some of the rows.
    pub fn finish(self) -> io::Result<()> {
        self.staging.map_or(Ok(()), |mut staging| self.index.keys.spill_staged(&mut staging))
    }
}
