//! Finds files that a table names and storage lacks. Commits never read old files, so without this a
//! table that no engine can read would pass for sound.

use std::collections::BTreeSet;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::TableMetadata;

use super::{
    files::Files,
    inventory::{READS_AT_ONCE, manifest, manifest_list},
};

/// Those of `locations` that storage says it does not have.
pub async fn among(files: &Files, locations: Vec<String>) -> Result<BTreeSet<String>> {
    let looks = stream::iter(locations)
        .map(|location| async move { anyhow::Ok((!files.exists(&location).await?).then_some(location)) });
    looks.buffer_unordered(READS_AT_ONCE).try_filter_map(|lost| async { Ok(lost) }).try_collect().await
}

/// Of the current snapshot. What a lost manifest listed cannot be known, and goes with it.
pub async fn find_all(files: &Files, metadata: &TableMetadata) -> Result<BTreeSet<String>> {
    let Some(snapshot) = metadata.current_snapshot() else { return Ok(BTreeSet::new()) };
    let mut lost = among(files, vec![snapshot.manifest_list().into()]).await?;
    if !lost.is_empty() {
        return Ok(lost);
    }
    for file in manifest_list(files, metadata, snapshot.manifest_list()).await? {
        if files.exists(&file.manifest_path).await? {
            let entries = manifest(files, file).await?.entries;
            let locations = entries.iter().map(|entry| entry.file.file_path().to_owned()).collect();
            lost.extend(among(files, locations).await?);
        } else {
            lost.insert(file.manifest_path);
        }
    }
    Ok(lost)
}
