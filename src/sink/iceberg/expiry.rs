//! Expires snapshots, and removes the files of ours that no snapshot reaches.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{SnapshotReference, TableMetadata};
use serde::Deserialize;

use super::{
    files::{Files, Names, file_name},
    inventory::{READS_AT_ONCE, manifest, manifest_list},
};

/// Snapshots that had been superseded by `before_ms`. A reader that began on one has had that
/// long to finish.
pub fn superseded(metadata: &TableMetadata, before_ms: i64) -> Result<Vec<i64>> {
    let successors: HashMap<_, _> =
        metadata.snapshots().filter_map(|s| Some((s.parent_snapshot_id()?, s.timestamp_ms()))).collect();
    let mut old: Vec<_> = metadata
        .snapshots()
        .filter(|s| Some(s.snapshot_id()) != metadata.current_snapshot_id())
        .filter(|s| successors.get(&s.snapshot_id()).copied().unwrap_or(s.timestamp_ms()) < before_ms)
        .map(|s| s.snapshot_id())
        .collect();
    if !old.is_empty() {
        // The crate has no other way to list tags and branches.
        #[derive(Deserialize)]
        struct Refs {
            #[serde(default)]
            refs: BTreeMap<String, SnapshotReference>,
        }
        let Refs { refs } = serde_json::from_slice(&serde_json::to_vec(metadata)?)?;
        old.retain(|id| refs.values().all(|named| named.snapshot_id != *id));
    }
    Ok(old)
}

/// Removes unreachable files that were written for commits before that of `names`. No commit that could name
/// one can still succeed, because the table has moved on from what it was planned on.
pub async fn sweep(files: &Files, metadata: &TableMetadata, names: &Names) -> Result<()> {
    let mut reached: HashSet<String> =
        metadata.snapshots().map(|s| file_name(s.manifest_list()).into()).collect();
    let lists: Vec<_> =
        metadata.snapshots().map(|snapshot| manifest_list(files, metadata, snapshot)).collect();
    let (mut lists, mut manifests) = (stream::iter(lists).buffer_unordered(READS_AT_ONCE), Vec::new());
    while let Some(list) = lists.try_next().await? {
        let new = list.into_iter().filter(|file| reached.insert(file_name(&file.manifest_path).into()));
        manifests.extend(new.map(|file| manifest(files, file)));
    }
    let mut manifests = stream::iter(manifests).buffer_unordered(2);
    while let Some(manifest) = manifests.try_next().await? {
        reached.extend(manifest.entries.iter().map(|entry| file_name(entry.file.file_path()).to_owned()));
    }
    let mut garbage = files.list(metadata.location()).await?;
    garbage.retain(|file| names.is_earlier(file) && !reached.contains(file_name(file)));
    tracing::debug!(files = garbage.len(), "removing unreferenced files");
    files.delete(garbage).await
}
