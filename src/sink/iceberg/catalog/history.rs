//! What we keep of a table's old snapshots. Its size does not grow with their number.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::sink::iceberg::files::file_name;

/// Snapshot summary: the newest commit time that the table holds.
pub const NEWEST: &str = "dsql-mirror.newest-ts-ns";
/// Snapshot summary of a compaction: the sequence number in the names of its data files.
pub const BEGAN_AT: &str = "dsql-mirror.began-at-sequence";
/// The most that one commit expires. Its reply tells of the next ones.
const EXPIRED_AT_ONCE: usize = 256;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Snapshot<'a> {
    pub snapshot_id: i64,
    parent_snapshot_id: Option<i64>,
    #[serde(default)]
    sequence_number: i64,
    timestamp_ms: i64,
    #[serde(borrow, default)]
    manifest_list: Cow<'a, str>,
    #[serde(borrow)]
    summary: Option<&'a RawValue>,
    schema_id: Option<i32>,
}

impl Snapshot<'_> {
    /// Its summary, if that has this text. Looking first is much quicker than parsing each.
    fn summary_with(&self, text: &str) -> Option<HashMap<String, String>> {
        serde_json::from_str(self.summary.map(RawValue::get).filter(|json| json.contains(text))?).ok()
    }

    /// Whether it may have added files that are named for `sequence` or earlier, though it came later.
    fn has_files_from(&self, sequence: i64) -> bool {
        if !file_name(&self.manifest_list).starts_with("m-") {
            // Another engine has cherry-picked it, perhaps from one of ours.
            return self.summary_with("source-snapshot-id").is_some();
        }
        let summary = self.summary_with("\"replace\"");
        // Earlier releases did not say when it began.
        summary.is_some_and(|summary| summary.get(BEGAN_AT).and_then(|it| it.parse().ok()) <= Some(sequence))
    }
}

#[derive(Default)]
pub struct History {
    pub snapshots: usize,
    /// When each was superseded, and its id; the earliest first. None is a tag or a branch's head.
    superseded: Vec<(i64, i64)>,
    /// No later than the first of them, tagged or not, was superseded. None if there is only the current one.
    pub first_superseded_ms: Option<i64>,
    /// That of the oldest snapshot, apart from those that only a tag or a branch keeps.
    pub oldest_sequence: i64,
    /// Manifest lists that between them reach every file of ours that is named for `oldest_sequence` or earlier,
    /// if any snapshot does.
    pub guarding_lists: Vec<String>,
    /// Of the nearest ancestor that has [`NEWEST`].
    pub last_summary: HashMap<String, String>,
}

impl History {
    pub(super) fn of(all: &[Snapshot], current: Option<&Snapshot>, named: impl Iterator<Item = i64>) -> Self {
        let Some(current) = current else { return Self::default() };
        let named: HashSet<_> = named.chain([current.snapshot_id]).collect();
        let by_id: HashMap<_, _> = all.iter().map(|snapshot| (snapshot.snapshot_id, snapshot)).collect();
        let parent = |snapshot: &Snapshot| by_id.get(&snapshot.parent_snapshot_id?).copied();
        let unnamed = || all.iter().filter(|snapshot| !named.contains(&snapshot.snapshot_id));

        let successors: HashMap<_, _> =
            all.iter().filter_map(|it| Some((it.parent_snapshot_id?, it.timestamp_ms))).collect();
        let ended = |it: &Snapshot| successors.get(&it.snapshot_id).copied().unwrap_or(it.timestamp_ms);
        let mut superseded: Vec<_> = unnamed().map(|it| (ended(it), it.snapshot_id)).collect();
        superseded.sort_unstable();
        superseded.truncate(EXPIRED_AT_ONCE);
        superseded.shrink_to_fit();

        // A snapshot has an old file only if its parent has it too, or it has added the file itself.
        let oldest_sequence = unnamed().map(|it| it.sequence_number).fold(current.sequence_number, i64::min);
        let guards = all.iter().filter(|it| {
            it.sequence_number <= oldest_sequence
                || parent(it).is_none()
                || it.has_files_from(oldest_sequence)
        });
        let mut ancestors = std::iter::successors(Some(current), |it| parent(it)).take(all.len());
        Self {
            snapshots: all.len(),
            superseded,
            first_superseded_ms: all
                .iter()
                .filter(|it| it.snapshot_id != current.snapshot_id)
                .map(ended)
                .min(),
            oldest_sequence,
            guarding_lists: guards.map(|it| it.manifest_list.to_string()).collect(),
            last_summary: ancestors.find_map(|it| it.summary_with(NEWEST)).unwrap_or_default(),
        }
    }

    /// A reader that began on one of them has had since `before_ms` to finish.
    pub fn superseded_before(&self, before_ms: i64) -> Vec<i64> {
        self.superseded.iter().take_while(|(at, _)| *at < before_ms).map(|(_, id)| *id).collect()
    }

    pub fn can_expire(&self, id: i64) -> bool {
        self.superseded.iter().any(|(_, other)| *other == id)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Each snapshot's id is its sequence number and its time, and its parent is the number before.
    fn history(snapshots: &[(i64, Value)], tags: &[i64]) -> History {
        let snapshot = |(id, summary): &(i64, Value)| {
            json!({"snapshot-id": id, "parent-snapshot-id": id - 1, "sequence-number": id, "timestamp-ms": id,
                "manifest-list": format!("m-{id}"), "summary": summary})
        };
        let text = Value::from_iter(snapshots.iter().map(snapshot)).to_string();
        let all: Vec<Snapshot> = serde_json::from_str(&text).unwrap();
        History::of(&all, all.last(), tags.iter().copied())
    }

    #[test]
    fn old_files_are_guarded_by_tags_gaps_the_oldest_snapshot_and_slow_compactions() {
        let plain = |id| (id, json!({"operation": "overwrite"}));
        let compaction = |id, began: &str| (id, json!({"operation": "replace", BEGAN_AT: began}));
        let undated = (14, json!({"operation": "replace"}));
        let all =
            [plain(2), plain(3), plain(10), plain(11), compaction(12, "10"), compaction(13, "11"), undated];
        let history = history(&[&all[..], &[plain(15), plain(17), plain(18)]].concat(), &[2, 3]);
        assert_eq!(history.oldest_sequence, 10);
        assert_eq!(history.guarding_lists, ["m-2", "m-3", "m-10", "m-12", "m-14", "m-17"]);
        assert_eq!(history.superseded_before(13), [10, 11]);
    }

    #[test]
    fn our_last_summary_is_found_behind_another_writers() {
        let history = history(&[(1, json!({NEWEST: "5"})), (2, json!({NEWEST: "6"})), (3, json!({}))], &[]);
        assert_eq!(history.last_summary[NEWEST], "6");
    }
}
