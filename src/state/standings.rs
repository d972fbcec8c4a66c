//! Finds each key's newest change in a batch, and what the index has for that key. Each part of the index judges
//! its own keys, so this runs on many cores and its tables stay small.

use std::io;

use hashbrown::{HashTable, hash_table};

use super::{
    Entry, Index, Winner,
    index::{PARTS, Part, part_of},
};
use crate::{
    model::{Changes, Key, Origin, Version},
    platform::cpu,
};

/// Of a stretch, which is what one core takes of a batch at a time.
const STRETCH_ROWS: usize = 16 << 10;

#[derive(Clone, Copy)]
enum Standing {
    Beaten,
    Newest { known: Option<Entry> },
}

#[derive(Clone, Copy)]
struct Contender {
    key: Key,
    version: Version,
    origin: Origin,
}

pub struct Standings<'a> {
    changes: &'a [Changes],
    floor: Option<Version>,
    /// How many of `changes` make a stretch.
    stretch: usize,
    /// For each part of the index, in the order of arrival.
    standings: Vec<Vec<Standing>>,
    /// For each stretch, where its changes begin in each of those.
    starts: Vec<[usize; PARTS]>,
}

impl<'a> Standings<'a> {
    /// Only a scan's changes pass the `floor`.
    pub fn new(index: &Index, changes: &'a [Changes], floor: Option<Version>) -> io::Result<Self> {
        let rows = rows_of(changes);
        let stretch = (changes.len() * STRETCH_ROWS).div_ceil(rows.max(1)).max(1);
        let stretches = cpu::map(changes.chunks(stretch), rows, |changes| contenders(changes, floor));
        let mut ends = [0; PARTS];
        let mut starts = Vec::new();
        for by_part in &stretches {
            starts.push(ends);
            ends.iter_mut().zip(by_part).for_each(|(end, contenders)| *end += contenders.len());
        }
        let judged = cpu::map(index.parts.iter().enumerate(), rows, |(at, part)| {
            judge(part, &Vec::from_iter(stretches.iter().flat_map(|by_part| &by_part[at])))
        });
        let standings =
            judged.into_iter().collect::<Result<_, _>>().map_err(|error| index.budget.explain(error))?;
        Ok(Self { changes, floor, stretch, standings, starts })
    }

    /// Calls `each` with every key's newest change and entry, and returns what it has made of each stretch.
    pub fn fold<T: Send>(
        &self,
        new: impl Fn(usize) -> T + Sync,
        each: impl Fn(&mut T, Winner, Option<Entry>) + Sync,
    ) -> Vec<T> {
        let stretches = self.changes.chunks(self.stretch).zip(self.starts.clone()).enumerate();
        cpu::map(stretches, rows_of(self.changes), |(number, (changes, mut next))| {
            let mut outcome = new(rows_of(changes));
            for (changes, place) in changes.iter().zip(number * self.stretch..) {
                for change in Winner::each_of(changes, place as u32).filter(|it| is_above(it, self.floor)) {
                    let part = part_of(change.key);
                    if let Standing::Newest { known } = self.standings[part][next[part]] {
                        each(&mut outcome, change, known);
                    }
                    next[part] += 1;
                }
            }
            outcome
        })
    }
}

pub fn beats(version: Version, origin: Origin, known: Version) -> bool {
    version > known || (version == known && origin == Origin::Scan)
}

fn rows_of(changes: &[Changes]) -> usize {
    changes.iter().map(|changes| changes.keys.len()).sum()
}

fn is_above(change: &Winner, floor: Option<Version>) -> bool {
    change.origin == Origin::Scan || floor.is_none_or(|floor| change.version > floor)
}

fn contenders(changes: &[Changes], floor: Option<Version>) -> [Vec<Contender>; PARTS] {
    // A little more than an even share.
    let room = rows_of(changes) / (PARTS - 2);
    let mut by_part = std::array::from_fn(|_| Vec::with_capacity(room));
    for changes in changes {
        for Winner { key, version, origin, .. } in
            Winner::each_of(changes, 0).filter(|it| is_above(it, floor))
        {
            by_part[part_of(key)].push(Contender { key, version, origin });
        }
    }
    by_part
}

fn judge(part: &Part, contenders: &[&Contender]) -> io::Result<Vec<Standing>> {
    let mut is_newest = vec![false; contenders.len()];
    let mut best: HashTable<u32> = HashTable::with_capacity(contenders.len());
    let key_at = |at: &u32| contenders[*at as usize].key;
    for (&&Contender { key, version, origin }, at) in contenders.iter().zip(0..) {
        match best.entry(key.1, |other| key_at(other) == key, |other| key_at(other).1) {
            hash_table::Entry::Vacant(vacant) => drop(vacant.insert(at)),
            hash_table::Entry::Occupied(mut rival) => {
                if !beats(version, origin, contenders[*rival.get() as usize].version) {
                    continue;
                }
                is_newest[std::mem::replace(rival.get_mut(), at) as usize] = false;
            }
        }
        is_newest[at as usize] = true;
    }
    let mut keys = Vec::with_capacity(best.len());
    keys.extend(contenders.iter().zip(&is_newest).filter(|(_, is)| **is).map(|(it, _)| it.key));
    let mut known = part.get_all(&keys)?.into_iter();
    let standing = |is_newest| match is_newest {
        true => Standing::Newest { known: known.next().flatten() },
        false => Standing::Beaten,
    };
    Ok(is_newest.into_iter().map(standing).collect())
}
