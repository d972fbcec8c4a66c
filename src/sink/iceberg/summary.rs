//! The counts in a snapshot's summary. Engines plan from the totals, and count a table without delete files
//! from them alone.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use iceberg::spec::{Operation, Summary};

use super::{deletes::is_vector, inventory::Entry};

/// The names under which some entries are counted.
struct Names {
    data_files: &'static str,
    records: &'static str,
    delete_files: &'static str,
    deletes: &'static str,
    vectors: Option<&'static str>,
}

const TOTAL: Names = Names {
    data_files: "total-data-files",
    records: "total-records",
    delete_files: "total-delete-files",
    deletes: "total-position-deletes",
    vectors: None,
};
const ADDED: Names = Names {
    data_files: "added-data-files",
    records: "added-records",
    delete_files: "added-delete-files",
    deletes: "added-position-deletes",
    vectors: Some("added-dvs"),
};
const REMOVED: Names = Names {
    data_files: "deleted-data-files",
    records: "deleted-records",
    delete_files: "removed-delete-files",
    deletes: "removed-position-deletes",
    vectors: Some("removed-dvs"),
};

pub fn summary<'a>(
    operation: Operation,
    mut properties: HashMap<String, String>,
    snapshot_id: i64,
    live: impl Iterator<Item = &'a Arc<Entry>>,
    removed: &[Arc<Entry>],
) -> Summary {
    let always =
        [TOTAL.data_files, TOTAL.records, TOTAL.delete_files, TOTAL.deletes, "total-equality-deletes"];
    let mut counts: BTreeMap<&str, u64> = always.map(|name| (name, 0)).into();
    let mut tally = |entry: &Entry, names: &Names| {
        let (files, rows) = match entry.is_delete() {
            true => (names.delete_files, names.deletes),
            false => (names.data_files, names.records),
        };
        *counts.entry(files).or_default() += 1;
        *counts.entry(rows).or_default() += entry.file.record_count();
        if let Some(vectors) = names.vectors.filter(|_| is_vector(entry)) {
            *counts.entry(vectors).or_default() += 1;
        }
    };
    let mut bytes = 0;
    for entry in live {
        tally(entry, &TOTAL);
        if entry.snapshot_id == snapshot_id {
            tally(entry, &ADDED);
        }
        let of_vector = entry.file.content_size_in_bytes().map(i64::unsigned_abs);
        bytes += of_vector.unwrap_or(entry.file.file_size_in_bytes());
    }
    removed.iter().for_each(|entry| tally(entry, &REMOVED));
    counts.insert("total-files-size", bytes);
    properties.extend(counts.into_iter().map(|(name, count)| (name.to_owned(), count.to_string())));
    Summary { operation, additional_properties: properties }
}
