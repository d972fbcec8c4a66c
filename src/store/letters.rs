//! Files of dead letters, one JSON object a line.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};

use super::{Lease, Store, damage};
use crate::model::{DeadLetter, Time};

/// New letters join the last file while it is smaller than this, which keeps the files few.
const SMALL_FILE_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LetterFile {
    pub name: String,
    pub count: usize,
    pub bytes: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredLetter {
    pub id: String,
    pub position: String,
    pub cause: String,
    pub stored_at: Time,
    pub truncated: bool,
    /// Base64, since a bad record need not be text.
    records: Vec<String>,
}

impl StoredLetter {
    fn new(letter: &DeadLetter, stored_at: Time) -> Self {
        Self {
            id: letter.id.clone(),
            position: letter.position.clone(),
            cause: letter.cause.clone(),
            stored_at,
            truncated: letter.truncated,
            records: letter.records.iter().map(|record| STANDARD.encode(record)).collect(),
        }
    }

    fn decoded(&self) -> Result<DeadLetter> {
        let Self { id, position, cause, truncated, .. } = self.clone();
        Ok(DeadLetter {
            id,
            position,
            cause,
            truncated,
            records: self.records()?.into_iter().map(Into::into).collect(),
        })
    }

    /// A false commit time stays false when the clock has passed it.
    pub fn can_be_replayed(&self) -> bool {
        !self.truncated && !self.cause.ends_with(DeadLetter::FROM_THE_FUTURE)
    }

    pub fn records(&self) -> Result<Vec<Vec<u8>>> {
        self.records.iter().map(|text| STANDARD.decode(text).context("a dead letter is damaged")).collect()
    }
}

pub async fn read(store: &Store, file: &LetterFile) -> Result<Vec<StoredLetter>> {
    let bytes = store.file(&file.name).await?;
    let letters = serde_json::Deserializer::from_slice(&bytes).into_iter().collect::<Result<Vec<_>, _>>();
    letters.ok().filter(|letters| letters.len() == file.count).ok_or_else(|| damage::in_file(&file.name))
}

/// Returns the list of files with `letters` added.
pub async fn add(lease: &Lease, letters: &[DeadLetter], now: Time) -> Result<Vec<LetterFile>> {
    let mut files = lease.manifest().letters.clone();
    let mut all = match files.pop_if(|last| last.bytes < SMALL_FILE_BYTES) {
        Some(last) => read(&lease.store, &last).await?,
        None => Vec::new(),
    };
    all.extend(letters.iter().map(|letter| StoredLetter::new(letter, now)));
    files.push(write(lease, &all).await?);
    Ok(files)
}

/// Returns the list of files with these letters removed.
pub async fn remove(lease: &Lease, ids: &BTreeSet<String>) -> Result<Vec<LetterFile>> {
    let (before, mut after) = (lease.manifest().letters.clone(), Vec::new());
    for file in before {
        let mut letters = read(&lease.store, &file).await?;
        letters.retain(|letter| !ids.contains(&letter.id));
        match letters.len() {
            0 => {}
            count if count == file.count => after.push(file),
            _ => after.push(write(lease, &letters).await?),
        }
    }
    Ok(after)
}

/// Returns every letter's id, once each has been replaced by what `redact` makes of it.
pub async fn load(
    lease: &Lease,
    redact: impl Fn(&DeadLetter) -> Option<DeadLetter>,
) -> Result<BTreeSet<String>> {
    let (mut files, mut ids) = (lease.manifest().letters.clone(), BTreeSet::new());
    for file in &mut files {
        let mut letters = read(&lease.store, file).await?;
        let mut has_changed = false;
        for letter in &mut letters {
            if let Some(redacted) = redact(&letter.decoded()?) {
                // A request may name it already.
                let id = letter.id.clone();
                *letter = StoredLetter::new(&DeadLetter { id, ..redacted }, letter.stored_at);
                has_changed = true;
            }
            ids.insert(letter.id.clone());
        }
        if has_changed {
            *file = write(lease, &letters).await?;
        }
    }
    lease.change().replace_letters(files);
    Ok(ids)
}

async fn write(lease: &Lease, letters: &[StoredLetter]) -> Result<LetterFile> {
    let mut bytes = Vec::new();
    for letter in letters {
        serde_json::to_writer(&mut bytes, letter)?;
        bytes.push(b'\n');
    }
    Ok(LetterFile {
        count: letters.len(),
        bytes: bytes.len(),
        name: lease.put_file("letters", bytes.into()).await?,
    })
}
