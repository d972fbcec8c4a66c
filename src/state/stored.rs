//! An index entry as it lies on local disk. The files never outlive the process, so this is no format.

use super::{Entry, Slot};
use crate::model::{Key, Version};

pub const BYTES: usize = 32;

pub type DiskEntry = [u8; BYTES];

#[inline]
pub fn encode((key, entry): (Key, Entry)) -> DiskEntry {
    let words = [key.0, key.1, entry.version.0 as u64, entry.slot.0].map(u64::to_ne_bytes);
    words.as_flattened().try_into().expect("four words")
}

#[inline]
pub fn key(stored: &DiskEntry) -> Key {
    Key(word(stored, 0), word(stored, 1))
}

#[inline]
pub fn entry(stored: &DiskEntry) -> Entry {
    Entry { version: Version(word(stored, 2) as i64), slot: Slot(word(stored, 3)) }
}

#[inline]
fn word(stored: &DiskEntry, at: usize) -> u64 {
    u64::from_ne_bytes(stored.as_chunks().0[at])
}

#[inline]
pub fn prefix(key: Key) -> u32 {
    (key.0 >> 32) as u32
}

/// How many of these entries, which are in key order, have a prefix up to this one.
pub fn count_up_to(sorted: &[DiskEntry], last_prefix: u32) -> usize {
    sorted.partition_point(|item| prefix(key(item)) <= last_prefix)
}

/// Replaces `sorted` with the items in key order.
pub fn sort(items: &[DiskEntry], sorted: &mut Vec<DiskEntry>) {
    // Keys are spread evenly, so after their prefixes hardly any are left to compare.
    let mut order: Vec<_> = items.iter().map(|item| prefix(key(item))).zip(0u32..).collect();
    radsort::sort_by_key(&mut order, |(prefix, _)| *prefix);
    sorted.clear();
    sorted.extend(order.iter().map(|&(_, at)| items[at as usize]));
    for mut at in 1..sorted.len() {
        while at > 0 && is_before(&sorted[at], &sorted[at - 1]) {
            sorted.swap(at, at - 1);
            at -= 1;
        }
    }
}

/// Compares keys without a branch.
#[inline]
pub fn is_before(a: &DiskEntry, b: &DiskEntry) -> bool {
    let [a, b] = [key(a), key(b)].map(|key| u128::from(key.0) << 64 | u128::from(key.1));
    a < b
}
