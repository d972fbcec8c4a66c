//! Files of (key, version): tombstones, or all acknowledged versions for a sink that cannot be read back.
//! One file has a section for each table, so that a batch costs the same however many it changes.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use bytes::{Buf, BufMut, Bytes};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{Lease, Store, damage};
use crate::model::{Key, Time, Version};

const MAGIC_OF_ONE: &[u8] = b"DSQLKV01";
const MAGIC_OF_MANY: &[u8] = b"DSQLKV02";
const ENTRY_BYTES: usize = 24;
const FAN_IN: usize = 8;
/// Earlier releases left a set of files for each table, which should soon be few.
const MOST_INPUTS: usize = 256;
const LARGE_FILE_ENTRIES: usize = 100_000;

/// Stands for a table in the files. It stays with the table when that is renamed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LedgerId(pub(super) u32);

/// The keys of one section are distinct.
pub type Sections = BTreeMap<LedgerId, Vec<(Key, Version)>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LedgerFile {
    pub name: String,
    pub entries: usize,
    /// Of its newest entry.
    pub stored_at: Time,
    /// Whose sections it has. Formats 1 and 2 name a file under its one table instead.
    #[serde(default)]
    pub tables: LedgerIds,
}

/// A set, as hex digits. The lowest bit of the first stands for id 0, that of the second for id 4, and so on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LedgerIds(String);

impl LedgerIds {
    pub(super) fn of(ids: impl IntoIterator<Item = LedgerId>) -> Self {
        let mut digits: Vec<u32> = Vec::new();
        for LedgerId(id) in ids {
            let at = id as usize / 4;
            digits.resize(digits.len().max(at + 1), 0);
            digits[at] |= 1 << (id % 4);
        }
        Self(digits.into_iter().filter_map(|digit| char::from_digit(digit, 16)).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = LedgerId> {
        (0..4 * self.0.len() as u32).map(LedgerId).filter(|id| self.has(*id))
    }

    fn has(&self, LedgerId(id): LedgerId) -> bool {
        let digit = self.0.as_bytes().get(id as usize / 4).and_then(|&digit| char::from(digit).to_digit(16));
        digit.is_some_and(|digit| digit >> (id % 4) & 1 == 1)
    }

    pub fn has_any(&self, ids: &[LedgerId]) -> bool {
        ids.iter().any(|id| self.has(*id))
    }

    /// A file with one section has no header for it.
    pub fn only(&self) -> Option<LedgerId> {
        let mut ids = self.iter();
        ids.next().filter(|_| ids.next().is_none())
    }
}

/// None if there are no entries.
pub async fn write(lease: &Lease, mut sections: Sections, stored_at: Time) -> Result<Option<LedgerFile>> {
    sections.retain(|_, section| !section.is_empty());
    let entries: usize = sections.values().map(Vec::len).sum();
    if entries == 0 {
        return Ok(None);
    }
    let tables = LedgerIds::of(sections.keys().copied());
    let only = tables.only();
    let mut bytes = Vec::with_capacity(entries * ENTRY_BYTES + sections.len() * 8 + 12);
    bytes.put_slice(if only.is_some() { MAGIC_OF_ONE } else { MAGIC_OF_MANY });
    for (id, section) in sections {
        if only.is_none() {
            bytes.put_u32_le(id.0);
            bytes.put_u32_le(section.len().try_into()?);
        }
        for (key, version) in section {
            bytes.put_u64_le(key.0);
            bytes.put_u64_le(key.1);
            bytes.put_i64_le(version.0);
        }
    }
    bytes.put_u32_le(crc32c::crc32c(&bytes));
    Ok(Some(LedgerFile { name: lease.put_file("keys", bytes.into()).await?, entries, stored_at, tables }))
}

pub async fn read(store: &Store, file: &LedgerFile) -> Result<Sections> {
    Ok(read_encoded(store, file).await?.into_iter().map(|(id, bytes)| (id, decode(&bytes))).collect())
}

pub(super) async fn read_encoded(store: &Store, file: &LedgerFile) -> Result<Vec<(LedgerId, Bytes)>> {
    let bytes = store.file(&file.name).await?;
    let is_whole = |sections: &Vec<(_, Bytes)>| {
        sections.iter().map(|(_, section)| section.len()).sum::<usize>() == file.entries * ENTRY_BYTES
    };
    split(&bytes, file.tables.only()).filter(is_whole).ok_or_else(|| damage::in_file(&file.name))
}

/// None if the file is damaged.
fn split(bytes: &Bytes, only: Option<LedgerId>) -> Option<Vec<(LedgerId, Bytes)>> {
    let (body, _) =
        bytes.split_last_chunk().filter(|(body, crc)| crc32c::crc32c(body).to_le_bytes() == **crc)?;
    if let Some(id) = only {
        return Some(vec![(id, bytes.slice_ref(body.strip_prefix(MAGIC_OF_ONE)?))]);
    }
    let mut rest = body.strip_prefix(MAGIC_OF_MANY)?;
    let mut sections = Vec::new();
    while !rest.is_empty() {
        let id = LedgerId(rest.try_get_u32_le().ok()?);
        let entries = rest.try_get_u32_le().ok()? as usize;
        sections.push((id, bytes.slice_ref(rest.split_off(..entries * ENTRY_BYTES)?)));
    }
    Some(sections)
}

pub(super) fn decode(section: &[u8]) -> Vec<(Key, Version)> {
    let entry = |mut bytes: &[u8]| (Key(bytes.get_u64_le(), bytes.get_u64_le()), Version(bytes.get_i64_le()));
    section.chunks(ENTRY_BYTES).map(entry).collect()
}

pub async fn merge(lease: &Lease, files: &[LedgerFile]) -> Result<Option<LedgerFile>> {
    let mut merged = Sections::new();
    for (id, section) in
        try_join_all(files.iter().map(|file| read(&lease.store, file))).await?.into_iter().flatten()
    {
        merged.entry(id).or_default().extend(section);
    }
    for section in merged.values_mut() {
        section.sort_unstable_by(|a, b| b.cmp(a));
        section.dedup_by_key(|(key, _)| *key);
    }
    write(lease, merged, files.iter().map(|file| file.stored_at).max().unwrap_or_default()).await
}

/// Files to merge now, if any. Only those of one period are merged, so that old entries are
/// not kept alive by new ones: files of like size while the period lasts, and then the rest.
pub fn due_for_merge(files: &[LedgerFile], keep: Duration, now: Time) -> Option<Vec<LedgerFile>> {
    let period = |time: Time| time.timestamp() / (keep.as_secs() as i64 / 14).max(1);
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for file in files.iter().filter(|file| file.entries < LARGE_FILE_ENTRIES) {
        let tier = (period(file.stored_at) == period(now)).then(|| (file.entries / 512 + 1).ilog(FAN_IN));
        groups.entry((period(file.stored_at), tier)).or_default().push(file.clone());
    }
    let due =
        groups.into_iter().find(|((_, tier), group)| group.len() >= if tier.is_some() { FAN_IN } else { 2 });
    // A merge holds its entries in memory, twice.
    let mut entries = 0;
    let fits = |file: &LedgerFile| {
        entries += file.entries;
        entries <= 2 * LARGE_FILE_ENTRIES
    };
    due.map(|(_, group)| group.into_iter().take(MOST_INPUTS).take_while(fits).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_of_ids_keeps_its_stored_form() {
        let ids = [1, 3, 12].map(LedgerId);
        let set = LedgerIds::of(ids);
        assert_eq!((set.0.as_str(), Vec::from_iter(set.iter()), set.only()), ("a001", ids.to_vec(), None));
        assert!(!set.has_any(&[2, 4, 99].map(LedgerId)));
        assert_eq!(LedgerIds::of([LedgerId(7)]).only(), Some(LedgerId(7)));
    }
}
