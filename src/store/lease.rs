//! The right to write manifests. Each one is created only if its number is free, so a holder
//! that has been replaced finds out the next time it writes.

use std::{
    collections::BTreeSet,
    fs::File,
    ops::Deref,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use tokio::time::Instant;

use super::{Change, Manifest, Store, manifest_path};
use crate::{
    model::{Clock, Stop},
    platform::objects::remove_unfinished,
};

const RENEW_EVERY: Duration = Duration::from_secs(5);
/// Less than the silence that a standby waits for, so a worker that was paused for that long finds out at once.
const CONFIRM_EVERY: Duration = Duration::from_secs(11);
/// A listing of a folder is not atomic, and a standby follows the numbers one by one. Both need spare manifests.
const KEPT_MANIFESTS: usize = 8;

pub struct Lease {
    pub store: Store,
    clock: Clock,
    /// The last manifest written, with any changes staged since.
    manifest: Mutex<Manifest>,
    /// Held during a write. No future that takes it is put in a stream whose reader waits elsewhere.
    #[expect(clippy::disallowed_types)]
    last_write: tokio::sync::Mutex<LastWrite>,
    files_written: AtomicU64,
    _alive: Option<File>,
}

struct LastWrite {
    at: Instant,
    confirmed_at: Instant,
}

impl Lease {
    pub(super) fn new(store: Store, clock: Clock, manifest: Manifest, alive: Option<File>) -> Self {
        let last_write = LastWrite { at: Instant::now(), confirmed_at: Instant::now() }.into();
        Self { store, clock, manifest: manifest.into(), last_write, files_written: 0.into(), _alive: alive }
    }

    /// To be let go before the next await, or [`Self::change`].
    pub fn manifest(&self) -> impl Deref<Target = Manifest> {
        self.lock()
    }

    /// The next write stores the change, and may come at any moment.
    pub fn change(&self) -> Change<'_> {
        Change(self.lock())
    }

    fn lock(&self) -> MutexGuard<'_, Manifest> {
        self.manifest.lock().expect("nothing panics while it holds the manifest")
    }

    pub async fn write(&self) -> Result<()> {
        self.write_and_confirm_after(Duration::ZERO).await
    }

    /// Nothing may depend on the write unless `patience` is zero.
    async fn write_and_confirm_after(&self, patience: Duration) -> Result<()> {
        let mut last_write = self.last_write.lock().await;
        let number = loop {
            let (number, bytes) = self.next_manifest()?;
            let is_new = self.store.create(&manifest_path(number), bytes.clone()).await?;
            let stored =
                if is_new { Some(bytes.clone()) } else { self.store.get(&manifest_path(number)).await? };
            let Some(stored) = stored else { bail!(Stop::Fenced) };
            if stored != bytes && Manifest::decode(&stored)?.writer != self.manifest().writer {
                bail!(Stop::Fenced);
            }
            self.lock().number = number;
            // Otherwise the number went to an earlier write of ours that was given up on.
            if stored == bytes {
                break number;
            }
        };
        if last_write.confirmed_at.elapsed() < patience {
            last_write.at = Instant::now();
            return Ok(());
        }
        // The number may have been free only because a successor has collected it.
        let numbers = self.store.manifest_numbers().await?;
        if numbers.last() != Some(&number) {
            bail!(Stop::Fenced);
        }
        *last_write = LastWrite { at: Instant::now(), confirmed_at: Instant::now() };
        if numbers.len() > 2 * KEPT_MANIFESTS {
            let old = &numbers[..numbers.len() - KEPT_MANIFESTS];
            self.store.delete(old.iter().copied().map(manifest_path).collect()).await;
        }
        Ok(())
    }

    fn next_manifest(&self) -> Result<(u64, Bytes)> {
        let mut manifest = self.lock();
        manifest.format = manifest.least_format();
        manifest.written_at = self.clock.now();
        manifest.number += 1;
        let bytes = serde_json::to_vec(&*manifest);
        manifest.number -= 1;
        Ok((manifest.number + 1, bytes?.into()))
    }

    /// Fails with [`Stop::Fenced`] if anyone has written after us.
    pub async fn confirm(&self) -> Result<()> {
        let highest = self.store.highest_manifest().await?;
        if highest > Some(self.manifest().number) {
            // It may be a write of ours that is still under way.
            let _no_write = self.last_write.lock().await;
            if highest > Some(self.manifest().number) {
                // Or one that was given up on, and has landed all the same.
                let writer = self.store.manifest().await?.map(|newest| newest.writer);
                ensure!(writer.as_ref() == Some(&self.manifest().writer), Stop::Fenced);
            }
        }
        Ok(())
    }

    /// Renews the lease, each time with a new report, until that fails.
    pub async fn renew(&self, report: impl Fn() -> serde_json::Value) -> anyhow::Error {
        loop {
            let due = self.last_write.lock().await.at + RENEW_EVERY;
            if due > Instant::now() {
                tokio::time::sleep_until(due).await;
                continue;
            }
            let status = report();
            self.change().report(status);
            if let Err(error) = self.write_and_confirm_after(CONFIRM_EVERY).await {
                return error;
            }
        }
    }

    pub async fn release(&self) -> Result<()> {
        self.lock().released = true;
        match self.write().await {
            // A standby may take over before our write is confirmed.
            Err(error) if Stop::is_fenced(&error) => Ok(()),
            outcome => outcome,
        }
    }

    pub fn files_written(&self) -> u64 {
        self.files_written.load(Relaxed)
    }

    /// Stores a file for a later manifest to name, and returns its name.
    pub async fn put_file(&self, kind: &str, bytes: Bytes) -> Result<String> {
        let count = self.files_written.fetch_add(1, Relaxed);
        let name = {
            let manifest = self.manifest();
            format!("{:020}-{}-{count}.{kind}", manifest.number + 1, manifest.epoch.0)
        };
        self.store.put(&format!("files/{name}"), bytes).await?;
        Ok(name)
    }

    /// Deletes files that nothing names. The caller has none in hand that it has yet to name.
    pub async fn collect(&self) -> Result<()> {
        let named = self.manifest().named_files();
        self.collect_all_but(&named).await
    }

    /// `named` has at least all that the manifest names.
    pub async fn collect_all_but(&self, named: &BTreeSet<String>) -> Result<()> {
        // What was staged must be stored before the files that it replaced can go.
        self.write().await?;
        // A successor's files are numbered above any manifest of ours.
        let bound = format!("{:020}", self.manifest().number + 1);
        let files = self.store.list("files").await?.into_iter();
        let garbage = files.filter(|name| *name < bound && !named.contains(name));
        self.store.delete(garbage.map(|name| format!("files/{name}")).collect()).await;
        if let Some(folder) = &self.store.folder {
            remove_unfinished(&folder.join("files"), |name| name < bound.as_str()).ok();
        }
        Ok(())
    }
}
