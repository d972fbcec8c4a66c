//! Expires snapshots, and removes the files of ours that no snapshot reaches.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::TableMetadata;
use tokio::time::Instant;

use super::{
    catalog::History,
    deletes,
    files::{Files, Names, file_name},
    inventory::{Inventory, READS_AT_ONCE, manifest, manifest_list},
    table::Table,
};
use crate::{config::IcebergConfig, model::Time};

/// At any usual interval.
const TWO_COMMITS: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
#[error("the catalog accepted a request to expire snapshots, and kept them")]
pub struct KeepsSnapshots;

/// Every row that was deleted before `until` has left all of a table's files.
#[derive(Clone, Copy)]
pub struct Purged {
    pub until: Time,
    /// So has every later one, for as long as this snapshot is the current one.
    pub is_all_of: Option<i64>,
}

pub struct Swept {
    pub purged: Option<Purged>,
    /// How many data files of other writers no snapshot has.
    pub of_others: usize,
}

impl Table {
    pub fn purged_until(&self) -> Option<Time> {
        let Purged { until, is_all_of } = self.upkeep.purged.filter(|_| self.cleans_up())?;
        let is_unchanged = is_all_of.is_some() && is_all_of == self.loaded.metadata.current_snapshot_id();
        Some(if is_unchanged { self.context.clock.now() } else { until })
    }

    /// Empty unless it is for us to clean up.
    pub fn history(&self) -> Arc<History> {
        self.loaded.history.clone().filter(|_| self.cleans_up()).unwrap_or_default()
    }

    pub fn superseded_for(&self, span: Duration) -> Vec<i64> {
        self.history().superseded_before((self.context.clock.now() - span).timestamp_millis())
    }

    /// The snapshots that a commit of changes removes as well, which saves a call. Each was already past its
    /// time when we last saw the table, since someone may have tagged the others.
    pub fn expired_with_commit(&self) -> Vec<i64> {
        if self.upkeep.expires_alone {
            return Vec::new();
        }
        self.superseded_for(self.context.config.keep_snapshots + self.seen_at.elapsed())
    }

    /// Returns whether they are gone. If not, changes no longer take the risk of going with an expiry.
    pub fn note_expiry(&mut self, expired: &[i64], is_accepted: bool) -> bool {
        if expired.is_empty() {
            return true;
        }
        let history = self.history();
        let are_gone = is_accepted && !expired.iter().any(|&id| history.can_expire(id));
        self.upkeep.expires_alone = !are_gone;
        if are_gone {
            self.upkeep.unswept.get_or_insert((0, Instant::now())).0 += expired.len();
        }
        are_gone
    }

    /// Whether expiry needs a call of its own. Waiting until one snapshot is well overdue leaves it to a busy
    /// table's commits, and expires many at once for a quiet one.
    pub fn is_expiry_due(&self) -> bool {
        let IcebergConfig { keep_snapshots: keep, purge_deleted_after, .. } = self.context.config;
        let patience = (keep / 10).max(keep.min(TWO_COMMITS).min(purge_deleted_after / 10));
        !self.superseded_for(keep + patience + Duration::from_secs(1)).is_empty()
    }

    pub async fn expire(&mut self, expired: &[i64]) -> Result<()> {
        let loaded =
            self.context.catalog.swap(&self.name, &self.loaded, self.builder().build()?, expired).await?;
        ensure!(
            loaded.metadata.current_snapshot_id() == self.loaded.metadata.current_snapshot_id(),
            "the table moved"
        );
        self.loaded = loaded;
        ensure!(self.note_expiry(expired, true), KeepsSnapshots);
        Ok(())
    }
}

/// Removes unreachable files that were written for the oldest snapshot or before it. No commit that could name
/// one can still succeed, because the table has moved on from what it was planned on. `now` is no later than `current` was read.
pub async fn sweep(
    files: &Files,
    metadata: &TableMetadata,
    history: &History,
    current: Inventory,
    names: Names,
    now: Time,
) -> Result<Swept> {
    let guarding = history.guarding_lists.iter().map(String::as_str);
    let mut reached: HashSet<String> =
        current.locations().chain(guarding.clone()).map(|location| file_name(location).into()).collect();
    let lists: Vec<_> = guarding.map(|list| manifest_list(files, metadata, list)).collect();
    let (mut lists, mut manifests) = (stream::iter(lists).buffer_unordered(READS_AT_ONCE), Vec::new());
    while let Some(list) = lists.try_next().await? {
        let new = list.into_iter().filter(|file| reached.insert(file_name(&file.manifest_path).into()));
        manifests.extend(new.map(|file| manifest(files, file)));
    }
    let mut manifests = stream::iter(manifests).buffer_unordered(2);
    while let Some(manifest) = manifests.try_next().await? {
        reached.extend(manifest.entries.iter().map(|entry| file_name(entry.file.file_path()).to_owned()));
    }
    let names = Names { sequence: history.oldest_sequence + 1, ..names };
    let mut unreached = files.list(metadata.location()).await?;
    unreached.retain(|file| !reached.contains(file_name(file)));
    let is_anothers = |file: &&String| file.ends_with(".parquet") && !file_name(file).starts_with("m-");
    let of_others = unreached.iter().filter(is_anothers).count();
    unreached.retain(|file| names.is_earlier(file));
    tracing::debug!(files = unreached.len(), "removing unreferenced files");
    files.delete(unreached).await?;
    files.remove_unfinished(&names)?;

    // A row stays in its file while a delete file names it, or a snapshot from before its delete is kept.
    let named_since = reached.iter().filter_map(|name| deletes::since_by_name(name)).min();
    let has_others_deletes =
        current.data.values().flat_map(|data| &data.deletes).any(|it| it.since == deletes::UNDATED);
    let kept_since =
        [named_since.map(|seconds| seconds * 1000), history.first_superseded_ms].into_iter().flatten().min();
    let purged = Purged {
        until: kept_since.and_then(Time::from_timestamp_millis).unwrap_or(now),
        is_all_of: metadata.current_snapshot_id().filter(|_| kept_since.is_none()),
    };
    Ok(Swept { purged: Some(purged).filter(|_| of_others == 0 && !has_others_deletes), of_others })
}
