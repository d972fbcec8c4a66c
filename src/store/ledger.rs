//! Files of (key, version): a table's tombstones, or all acknowledged versions for a sink that
//! cannot be read back.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use bytes::{Buf, BufMut};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{Lease, Store, damage};
use crate::model::{Key, Time, Version};

const MAGIC: &[u8] = b"DSQLKV01";
const ENTRY_BYTES: usize = 24;
const FAN_IN: usize = 8;
const LARGE_FILE_ENTRIES: usize = 100_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LedgerFile {
    pub name: String,
    pub entries: usize,
    /// Of its newest entry.
    pub stored_at: Time,
}

/// The keys must be distinct.
pub async fn write(lease: &Lease, entries: &[(Key, Version)], stored_at: Time) -> Result<LedgerFile> {
    let mut bytes = Vec::with_capacity(entries.len() * ENTRY_BYTES + 12);
    bytes.put_slice(MAGIC);
    for (key, version) in entries {
        bytes.put_u64_le(key.0);
        bytes.put_u64_le(key.1);
        bytes.put_i64_le(version.0);
    }
    bytes.put_u32_le(crc32c::crc32c(&bytes));
    Ok(LedgerFile { name: lease.put_file("keys", bytes.into()).await?, entries: entries.len(), stored_at })
}

pub async fn read(store: &Store, file: &LedgerFile) -> Result<Vec<(Key, Version)>> {
    let bytes = store.file(&file.name).await?;
    let checked = bytes.split_last_chunk().filter(|(body, crc)| crc32c::crc32c(body).to_le_bytes() == **crc);
    let body = checked.and_then(|(body, _)| body.strip_prefix(MAGIC)).unwrap_or_default();
    ensure!(body.len() == file.entries * ENTRY_BYTES, damage::in_file(&file.name));
    let entry = |mut bytes: &[u8]| (Key(bytes.get_u64_le(), bytes.get_u64_le()), Version(bytes.get_i64_le()));
    Ok(body.chunks(ENTRY_BYTES).map(entry).collect())
}

pub async fn merge(lease: &Lease, files: &[LedgerFile]) -> Result<LedgerFile> {
    let mut entries = try_join_all(files.iter().map(|file| read(&lease.store, file))).await?.concat();
    entries.sort_unstable_by(|a, b| b.cmp(a));
    entries.dedup_by_key(|(key, _)| *key);
    write(lease, &entries, files.iter().map(|file| file.stored_at).max().unwrap_or_default()).await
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
    due.map(|(_, group)| group.into_iter().take(FAN_IN).take_while(fits).collect())
}
