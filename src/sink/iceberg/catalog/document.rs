//! A table's metadata as JSON. Nearly all of it is old snapshots, so only the current one is kept in memory.

use std::collections::BTreeMap;

use anyhow::Result;
use iceberg::spec::{MAIN_BRANCH, SnapshotLog, SnapshotReference, TableMetadata};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::history::{History, Snapshot};

/// The fields that grow with the number of snapshots.
const OF_HISTORY: [&str; 5] = ["snapshots", "snapshot-log", "refs", "statistics", "partition-statistics"];

type Refs = BTreeMap<String, SnapshotReference>;

#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Document<'a>(#[serde(borrow)] BTreeMap<String, &'a RawValue>);

impl<'a> Document<'a> {
    /// The metadata with no snapshot but the current one, and what upkeep needs to know of the others.
    pub fn read(&self) -> Result<(TableMetadata, History)> {
        let snapshots: Vec<Snapshot> = self.field("snapshots")?;
        let current_id: Option<i64> = self.field("current-snapshot-id")?;
        let current = snapshots.iter().find(|snapshot| Some(snapshot.snapshot_id) == current_id);
        let mut refs: Refs = self.field("refs")?;
        let history = History::of(&snapshots, current, refs.values().map(|named| named.snapshot_id));

        refs.retain(|name, _| name == MAIN_BRANCH);
        let (snapshots, refs) = (to_raw_value(current.as_slice())?, to_raw_value(&refs)?);
        let mut trimmed: Document = self.clone().without_history();
        trimmed.0.insert("snapshots".into(), &snapshots);
        if self.0.contains_key("refs") {
            trimmed.0.insert("refs".into(), &refs);
        }
        Ok((serde_json::from_slice(&serde_json::to_vec(&trimmed)?)?, history))
    }

    /// The whole document that follows this one. `next` was built on what [`Self::read`] gave.
    pub fn followed_by(&self, next: &TableMetadata, expired: &[i64]) -> Result<Vec<u8>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "kebab-case")]
        struct Id {
            snapshot_id: i64,
        }
        let next_json = serde_json::to_vec(next)?;
        let next_document: Document = serde_json::from_slice(&next_json)?;

        let mut snapshots = Vec::new();
        let mut ids = Vec::new();
        let old: Vec<&RawValue> = self.field("snapshots")?;
        for snapshot in old.into_iter().chain(next_document.field::<Vec<_>>("snapshots")?) {
            let Id { snapshot_id } = serde_json::from_str(snapshot.get())?;
            let is_repeat = next.snapshot_by_id(snapshot_id).is_some() && ids.contains(&snapshot_id);
            if !is_repeat && !expired.contains(&snapshot_id) {
                ids.push(snapshot_id);
                snapshots.push(snapshot);
            }
        }
        // A log with a gap would send time travel to the wrong snapshot.
        let mut log: Vec<SnapshotLog> = self.field("snapshot-log")?;
        log.drain(
            ..log.iter().rposition(|entry| expired.contains(&entry.snapshot_id)).map_or(0, |at| at + 1),
        );
        log.extend_from_slice(next.history());
        let mut refs: Refs = self.field("refs")?;
        refs.extend(next_document.field::<Refs>("refs")?);

        let history = [
            ("snapshots", to_raw_value(&snapshots)?),
            ("snapshot-log", to_raw_value(&log)?),
            ("refs", to_raw_value(&refs)?),
        ];
        let mut whole: Document = self.clone();
        whole.0.extend(next_document.without_history().0);
        whole.0.extend(history.iter().map(|(name, value)| (name.to_string(), &**value)));
        Ok(serde_json::to_vec(&whole)?)
    }

    fn without_history(mut self) -> Self {
        self.0.retain(|name, _| !OF_HISTORY.contains(&name.as_str()));
        self
    }

    fn field<T: Deserialize<'a> + Default>(&self, name: &str) -> Result<T> {
        let json = self.0.get(name).copied().map_or("null", RawValue::get);
        Ok(serde_json::from_str::<Option<T>>(json)?.unwrap_or_default())
    }
}
