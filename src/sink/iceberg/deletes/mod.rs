//! The files that name a data file's deleted rows.

pub mod positions;
pub mod vectors;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use iceberg::spec::DataFileFormat;
use roaring::RoaringBitmap;

use super::{files::Files, inventory::Entry};

/// The `since` of another engine's deletes, which counts as long ago.
pub const UNDATED: i64 = 0;

/// A delete file, or a vector in one, as it bears on one data file.
#[derive(Clone)]
pub struct Deletion {
    pub entry: Arc<Entry>,
    pub rows: Arc<RoaringBitmap>,
    /// When the first of these rows was deleted, in seconds.
    pub since: i64,
}

/// Reads the file that all of these entries are in. Each deletion comes after the location of its data file.
pub async fn read(files: &Files, entries: Vec<Arc<Entry>>) -> Result<Vec<(String, Deletion)>> {
    if entries.iter().all(|entry| is_vector(entry)) {
        return vectors::read(files, entries).await;
    }
    let mut deletions = Vec::new();
    for entry in entries {
        let since = since_by_name(entry.file.file_path()).unwrap_or(UNDATED);
        let by_file: BTreeMap<_, _> = positions::read(files, &entry.file).await?;
        for (target, rows) in by_file {
            deletions.push((target, Deletion { entry: entry.clone(), rows: Arc::new(rows), since }));
        }
    }
    Ok(deletions)
}

pub fn is_vector(entry: &Entry) -> bool {
    entry.file.file_format() == DataFileFormat::Puffin
}

/// A file's name has the earliest `since` of its rows, so that a sweep need not read it.
fn dated_ending(since: i64, extension: &str) -> String {
    format!("-since{since}.deletes.{extension}")
}

/// None for any file but a delete file of ours.
pub fn since_by_name(name: &str) -> Option<i64> {
    name.rsplit_once(".deletes.")?.0.rsplit_once("-since")?.1.parse().ok()
}
