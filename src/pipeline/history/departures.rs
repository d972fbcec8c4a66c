//! In a filtered table, most deletes are of rows that never matched, and the history must not have their keys. It takes
//! only a delete that follows a version which matched.

use std::collections::BTreeMap;

use anyhow::Result;
use hashbrown::{HashMap, HashSet};

use super::lookup::Lookup;
use crate::{
    model::{Changes, Key, Op, Origin, Version},
    state::{Entry, Winner},
};

/// Drops the other deletes from `changes`, which the history lacks. `entries` are those of their keys.
///
/// A delete that came before its row's late version has been dropped by then. Returns one for each such row, at the
/// version of its tombstone.
pub async fn keep_only_departures(
    lookup: &Lookup<'_>,
    changes: &mut Vec<Winner>,
    entries: Vec<Option<Entry>>,
    blind_until: Option<Version>,
) -> Result<Vec<Changes>> {
    let matching: HashSet<Key> = changes.iter().filter(|it| it.op != Op::Delete).map(|it| it.key).collect();
    let mut known = HashMap::new();
    let mut to_look_up = Vec::new();
    for (change, entry) in changes.iter().zip(entries) {
        let is_live = entry.is_some_and(|entry| entry.is_live());
        let is_late = Some(change.version) <= entry.map(|entry| entry.version).max(blind_until);
        let matters = match change.op {
            // The table may have had it without the history, and then has only its tombstone.
            Op::Delete if is_late && Some(change.version) <= lookup.history.table_ahead_until => true,
            Op::Delete => is_live || matching.contains(&change.key),
            Op::Insert | Op::Update => entry.is_some_and(|it| !is_live && it.version > change.version),
        };
        if matters {
            known.insert(change.key, entry);
            to_look_up.extend(is_late.then_some(*change));
        }
    }

    // Whether each version of those keys is a delete.
    let mut past: BTreeMap<(Key, Version), bool> = BTreeMap::new();
    past.extend(
        known.iter().filter_map(|(key, entry)| Some(((*key, entry.filter(Entry::is_live)?.version), false))),
    );
    past.extend(lookup.past_of(&to_look_up).await?);
    let of_those = changes.iter().filter(|change| known.contains_key(&change.key));
    past.extend(of_those.map(|change| ((change.key, change.version), change.op == Op::Delete)));
    let last_before =
        |key: Key, version: Version| past.range((key, Version(i64::MIN))..(key, version)).next_back();

    changes.retain(|change| {
        let follows_a_match =
            || last_before(change.key, change.version).is_some_and(|(_, is_delete)| !is_delete);
        change.op != Op::Delete || change.origin == Origin::Scan || follows_a_match()
    });
    let mut late_rows = BTreeMap::<u32, Vec<_>>::new();
    for change in changes.iter().filter(|change| change.op != Op::Delete) {
        let tombstone = known
            .get(&change.key)
            .copied()
            .flatten()
            .filter(|it| !it.is_live() && it.version > change.version);
        let is_last = || {
            last_before(change.key, Version(i64::MAX)).is_some_and(|((_, last), _)| *last == change.version)
        };
        if let Some(tombstone) = tombstone.filter(|_| is_last()) {
            late_rows.entry(change.part).or_default().push((change.row as usize, tombstone.version));
        }
    }
    let deletes = late_rows.into_iter().map(|(part, rows)| {
        let changes = &lookup.parts[part as usize];
        Changes::restated(lookup.table, Op::Delete, &changes.rows, &changes.keys, &rows)
    });
    Ok(deletes.collect())
}
