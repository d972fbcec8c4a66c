//! Memory that all indexes share.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{bloom::Bloom, index::PARTS};

/// Of the limit: for all filters, and for those of one table's oldest runs, which would leave none to later ones.
const FILTERS_PERCENT: usize = 80;
const OLDEST_FILTERS_PERCENT: usize = 55;

pub struct Budget {
    limit_bytes: usize,
    table_bytes: AtomicUsize,
    filter_bytes: AtomicUsize,
    folder: PathBuf,
}

/// A part of the budget, until it is dropped.
pub(super) struct Loan {
    budget: Arc<Budget>,
    pub bytes: usize,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.budget.refund_table(self.bytes);
    }
}

impl Budget {
    pub fn new(limit_bytes: usize, folder: PathBuf) -> Arc<Self> {
        Arc::new(Self { limit_bytes, table_bytes: 0.into(), filter_bytes: 0.into(), folder })
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.table_bytes.load(Relaxed) + self.filter_bytes.load(Relaxed)
    }

    pub(super) fn free_bytes(&self) -> usize {
        self.limit_bytes.saturating_sub(self.used_bytes())
    }

    pub(super) fn has_room(&self, bytes: usize) -> bool {
        self.used_bytes() + bytes <= self.limit_bytes
    }

    pub(super) fn charge_table(&self, bytes: usize) {
        self.table_bytes.fetch_add(bytes, Relaxed);
    }

    pub(super) fn refund_table(&self, bytes: usize) {
        self.table_bytes.fetch_sub(bytes, Relaxed);
    }

    /// Up to so many bytes. It leaves at least as many free.
    pub(super) fn lend(self: &Arc<Self>, most_bytes: usize) -> Loan {
        let bytes = most_bytes.min(self.free_bytes() / 2);
        self.charge_table(bytes);
        Loan { budget: self.clone(), bytes }
    }

    /// For a run of up to so many keys. The caller gives up `spare_bytes` afterwards if the budget is overdrawn.
    pub(super) fn take_filter(&self, keys: usize, spare_bytes: usize) -> Bloom {
        let percent = self.limit_bytes / 100;
        let free = (self.limit_bytes + spare_bytes).saturating_sub(self.used_bytes());
        let for_filters = (percent * FILTERS_PERCENT).saturating_sub(self.filter_bytes.load(Relaxed));
        let filter = Bloom::new(keys, free.min(for_filters).min(percent * OLDEST_FILTERS_PERCENT / PARTS));
        self.filter_bytes.fetch_add(filter.bytes(), Relaxed);
        filter
    }

    pub(super) fn refund_filter(&self, filter: &Bloom) {
        self.filter_bytes.fetch_sub(filter.bytes(), Relaxed);
    }

    pub(super) fn explain(&self, error: io::Error) -> io::Error {
        io::Error::other(format!(
            "cannot keep the index in {} (limits.spill_folder): {error}",
            self.folder.display()
        ))
    }
}
