//! Serves `erase`. This clears the state store and closes the table; opening it again clears the sink.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;

use super::{context::Context, table::Table};
use crate::{
    model::{ChunkId, DeadLetter, Key, PieceRole, TableId, Time, Version},
    normalize::{Normalizer, Subject},
    state::Entry,
    store::{
        Erasing, Erasure, ErasureStart,
        ledger::{self, LedgerId, Sections},
        letters,
    },
};

/// A row's key is nearly always in its first fragment.
const PIECES_TO_READ: usize = 3;

/// Whether the request can begin now, for a lane that has read the whole stream. If it never can, it is refused.
pub fn can_begin(context: &Context, table: Option<&Table>, request: &str) -> bool {
    let refusal = match table {
        None => "the table is not mirrored".to_owned(),
        Some(table) if table.state().is_paused() => {
            let reason = table.state().fault().map_or(String::new(), |fault| format!(" ({fault})"));
            format!("the table is paused{reason}; resume it, and erase again")
        }
        Some(table) => return table.is_complete(),
    };
    context
        .lease
        .change()
        .refuse_erasure(request.into(), Erasure { refusal: Some(refusal), ..Erasure::default() });
    false
}

/// The table must be open and have all that was read. If this begins the erasure, it closes the table and returns true;
/// each lane must then start again, since it may have let go of their pieces.
pub async fn begin(
    context: &Context,
    table: &mut Table,
    normalizer: &Normalizer,
    request: String,
    keys: &[Key],
) -> Result<bool> {
    let Context { lease, clock, .. } = context;
    let (Some(index), Some(earlier)) = (table.index(), table.erased()) else { return Ok(false) };
    let entries = index.keys.get_all(keys)?;
    let live_keys: Vec<_> =
        (0..keys.len()).filter(|&at| entries[at].is_some_and(|it| it.is_live())).collect();
    if !live_keys.is_empty() {
        lease.change().refuse_erasure(request, Erasure { live_keys, ..Erasure::default() });
        return lease.write().await.map(|()| false);
    }
    let unknown_keys = (0..keys.len()).filter(|&at| entries[at].is_none()).collect();
    let deleted =
        keys.iter().zip(&entries).filter(|(_, entry)| entry.is_some()).map(|(key, _)| *key).collect();
    let stored = lease.manifest().table(table.name()).clone();
    // A key that has no tombstone was deleted no later than this.
    let least = stored.horizon.max(stored.drops_until()).unwrap_or(Version::BEFORE_ALL);
    let until = |(key, entry): (&Key, Option<Entry>)| {
        let known = entry.map(|entry| entry.version).max(earlier.get(key).copied());
        (*key, known.unwrap_or(least).max(least))
    };
    let search = Search {
        context,
        normalizer,
        table: table.id(),
        deleted,
        keys: keys.iter().zip(entries).map(until).collect(),
    };

    let mut so_far = Erasure { unknown_keys, ..Erasure::default() };
    let ids = search.letters(&mut so_far).await?;
    let pieces = search.pieces(&mut so_far).await?;
    for target in lease.manifest().unmirrored.iter() {
        so_far.still_held.push(format!("sink table {target} is no longer mirrored, and was not searched"));
    }
    let mut all: BTreeMap<_, _> = earlier.clone().into_iter().collect();
    all.extend(&search.keys);
    let sections = Sections::from([(LedgerId::default(), all.into_iter().collect())]);
    let start = ErasureStart {
        erasing: Erasing { request, keys: search.keys.into_keys().collect() },
        erased: ledger::write(lease, sections, clock.now()).await?,
        letters: letters::remove(lease, &ids).await?,
        pieces,
        so_far,
    };
    tracing::info!(table = %table.name(), keys = keys.len(), "erasing");
    table.close();
    lease.change().begin_erasure(table.name(), start, clock.now());
    lease.write().await.map(|()| true)
}

/// Finds what the state store holds of some keys.
struct Search<'a> {
    context: &'a Context,
    normalizer: &'a Normalizer,
    table: TableId,
    /// Each with the version up to which it is erased.
    keys: BTreeMap<Key, Version>,
    /// Those that have a tombstone. What is newer than that is of a row that has been created again.
    deleted: BTreeSet<Key>,
}

impl Search<'_> {
    fn is_of_a_new_row(&self, key: Key, version: Option<Version>) -> bool {
        self.deleted.contains(&key) && version > Some(self.keys[&key])
    }

    async fn letters(&self, erasure: &mut Erasure) -> Result<BTreeSet<String>> {
        let lease = &self.context.lease;
        let files = lease.manifest().letters.clone();
        let mut ids = BTreeSet::new();
        let mut unknown = 0;
        let mut newer = 0;
        for file in files {
            for letter in letters::read(&lease.store, &file).await? {
                match self.normalizer.subject(self.table, &letter.records()?) {
                    Subject::Row(key, version)
                        if self.is_of_a_new_row(key, version) && letter.can_be_replayed() =>
                    {
                        newer += 1
                    }
                    Subject::Row(key, _) if self.keys.contains_key(&key) => _ = ids.insert(letter.id),
                    Subject::Row(..) | Subject::AnotherTable => {}
                    Subject::Unknown => unknown += 1,
                }
            }
        }
        erasure.dead_letters = ids.len();
        if unknown > 0 {
            erasure.still_held.push(format!(
                "{unknown} dead letters do not show whose row they are; look at them with `dsql-mirror dead-letters`"
            ));
        }
        if newer > 0 {
            erasure.still_held.push(format!(
                "{newer} dead letters are of these keys, but newer than their deletes; replay or drop them"
            ));
        }
        Ok(ids)
    }

    async fn pieces(&self, erasure: &mut Erasure) -> Result<Vec<ChunkId>> {
        let lease = &self.context.lease;
        let mut sets = BTreeMap::<_, (Time, BTreeMap<PieceRole, String>)>::new();
        for (chunk, parked) in lease.manifest().readings().flat_map(|(_, reading)| &reading.parked) {
            let (_, files) = sets.entry(chunk.clone()).or_insert((parked.since, BTreeMap::new()));
            files.extend(parked.pieces.iter().map(|piece| (piece.role, piece.file.clone())));
        }
        let mut found = Vec::new();
        let mut unknown = 0;
        for (chunk, (since, files)) in sets {
            let mut records = Vec::new();
            for file in files.values().take(PIECES_TO_READ) {
                records.push(lease.store.file(file).await?);
            }
            match self.normalizer.subject(self.table, &records) {
                Subject::Row(key, version) if self.keys.contains_key(&key) => {
                    // Without its main record, it is known only to have been committed before it came.
                    if version.unwrap_or(Version::at(since)) <= self.keys[&key] {
                        erasure.parked_pieces += files.len();
                        found.push(chunk);
                    } else {
                        unknown += 1;
                    }
                }
                Subject::Row(..) | Subject::AnotherTable => {}
                Subject::Unknown => unknown += 1,
            }
        }
        if unknown > 0 {
            erasure.still_held.push(format!(
                "{unknown} chunked records lack pieces, and may be of these rows or of others; an erased one goes once it is whole"
            ));
        }
        Ok(found)
    }
}

/// A record that is sent or read again must not bring an erased row back as a dead letter.
pub async fn drop_letters_of_the_erased(
    context: &Context,
    letters: &mut Vec<DeadLetter>,
    normalizer: &Normalizer,
) -> Result<()> {
    for table in normalizer.tables() {
        if letters.is_empty() {
            break;
        }
        // It is read, since the table may not be open.
        let Some(file) = context.lease.manifest().table(&table.name).erased.clone() else { continue };
        let erased: HashMap<_, _> =
            ledger::read(&context.lease.store, &file).await?.into_values().flatten().collect();
        letters.retain(|letter| {
            let Subject::Row(key, Some(version)) = normalizer.subject(table.id, &letter.records) else {
                return true;
            };
            erased
                .get(&key)
                .is_none_or(|until| version > *until && !letter.cause.ends_with(DeadLetter::FROM_THE_FUTURE))
        });
    }
    Ok(())
}
