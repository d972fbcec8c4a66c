//! What a sink keeps of each table that is open.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
};

use anyhow::{Context, Result};

use crate::model::TableId;

/// A table is taken out to be worked on, so that no lock is held meanwhile. One that is not put back is closed.
pub struct OpenTables<T>(Mutex<BTreeMap<TableId, T>>);

impl<T> Default for OpenTables<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> OpenTables<T> {
    pub fn take(&self, id: TableId) -> Result<T> {
        self.lock().remove(&id).context("the table must be opened again")
    }

    pub fn put(&self, id: TableId, table: T) {
        self.lock().insert(id, table);
    }

    /// Without those that are taken out.
    pub fn count(&self) -> usize {
        self.lock().len()
    }

    pub fn close_all(&self) {
        self.lock().clear();
    }

    pub fn all(&self) -> Vec<T>
    where
        T: Clone,
    {
        self.lock().values().cloned().collect()
    }

    /// None if it is not open.
    pub fn look_at<R>(&self, id: TableId, look: impl FnOnce(&T) -> R) -> Option<R> {
        self.lock().get(&id).map(look)
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<TableId, T>> {
        self.0.lock().expect("nothing panics while it holds the tables")
    }
}
