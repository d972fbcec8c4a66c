//! Watches the lease, and takes it when its holder has stopped, died or gone silent.

use std::{
    fs::{self, File},
    io::ErrorKind,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::time::Instant;

use super::{Lease, Manifest, Store};
use crate::model::{Clock, KeySeed, Stop};

const SILENCE: Duration = Duration::from_secs(15);
/// Longer than a holder goes without writing.
const LIST_AFTER: Duration = Duration::from_secs(7);

/// A worker's random draws. The seed is used only by the first worker of a new mirror.
#[derive(Clone)]
pub struct Candidate {
    pub id: String,
    pub seed: KeySeed,
}

pub struct Standby {
    store: Store,
    candidate: Candidate,
    clock: Clock,
    /// The newest manifest, and when it was first seen.
    seen: Option<(Manifest, Instant)>,
}

impl Standby {
    pub fn new(store: Store, candidate: Candidate, clock: Clock) -> Self {
        Self { store, candidate, clock, seen: None }
    }

    /// The newest manifest's number. Asking for the next costs a twelfth of a listing, but fails to see past one
    /// that has been collected. So a silence is checked by listing, long before it is acted on.
    pub async fn highest(&self) -> Result<Option<u64>> {
        let recent =
            self.seen.as_ref().filter(|(_, since)| self.store.is_remote() && since.elapsed() < LIST_AFTER);
        let Some((last, _)) = recent else { return self.store.highest_manifest().await };
        let mut number = last.number;
        while self.store.has_manifest(number + 1).await? {
            number += 1;
        }
        Ok(Some(number))
    }

    /// `highest` is what [`Self::highest`] has just given.
    pub async fn look(&mut self, highest: Option<u64>) -> Result<Option<&Manifest>> {
        if highest != self.seen.as_ref().map(|(manifest, _)| manifest.number) {
            let newest = match self.store.manifest_numbered(highest.unwrap_or_default()).await? {
                None => self.store.manifest().await?,
                found => found,
            };
            self.seen = newest.map(|manifest| (manifest, Instant::now()));
        }
        Ok(self.seen.as_ref().map(|(manifest, _)| manifest))
    }

    /// Acts on the last [`Self::look`].
    pub async fn try_take_over(&mut self) -> Result<Option<Lease>> {
        let mut manifest = match &self.seen {
            None => Manifest {
                mirror: self.candidate.id.clone(),
                seed: self.candidate.seed,
                ..Manifest::default()
            },
            Some((last, since)) if since.elapsed() >= SILENCE || self.store.is_vacant(last) => last.clone(),
            Some(_) => return Ok(None),
        };
        let former = std::mem::replace(&mut manifest.writer, self.candidate.id.clone());
        manifest.released = false;
        manifest.epoch.0 += 1;
        let alive =
            self.store.lock(&self.candidate.id).context("cannot write to the state folder (state.url)")?;
        let lease = Lease::new(self.store.clone(), self.clock.clone(), manifest, alive);
        match lease.write().await {
            Err(error) if Stop::is_fenced(&error) => {
                self.store.remove_lock(&self.candidate.id);
                // Our manifest may have taken a collected number, and must not be followed.
                self.seen = None;
                Ok(None)
            }
            outcome => {
                self.store.remove_lock(&former);
                outcome.map(|()| Some(lease))
            }
        }
    }
}

impl Store {
    /// Whether the manifest's writer is known to be gone.
    pub fn is_vacant(&self, manifest: &Manifest) -> bool {
        let is_dead =
            |folder: &std::path::PathBuf| match File::open(folder.join("locks").join(&manifest.writer)) {
                Ok(file) => file.try_lock_shared().is_ok(),
                Err(error) => error.kind() == ErrorKind::NotFound,
            };
        manifest.released || self.folder.as_ref().is_some_and(is_dead)
    }

    /// Whether the manifest's writer seems to be at work. Unlike a takeover, this compares clocks, and so allows longer.
    pub fn is_attended(&self, manifest: &Manifest, clock: &Clock) -> bool {
        !self.is_vacant(manifest) && clock.since(manifest.written_at) <= 2 * SILENCE
    }

    /// The operating system frees this lock when its process dies, however that happens.
    fn lock(&self, worker: &str) -> std::io::Result<Option<File>> {
        let Some(folder) = &self.folder else { return Ok(None) };
        fs::create_dir_all(folder.join("locks"))?;
        let file = File::create(folder.join("locks").join(worker))?;
        file.lock()?;
        Ok(Some(file))
    }

    fn remove_lock(&self, worker: &str) {
        if let Some(folder) =
            self.folder.as_ref().filter(|_| worker.chars().all(|c| c.is_ascii_alphanumeric()))
        {
            fs::remove_file(folder.join("locks").join(worker)).ok();
        }
    }
}
