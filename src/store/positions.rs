//! The checkpoint's positions. An archive can have a million files, so only recent positions
//! are in the manifest and the rest are in a file of their own.

use anyhow::{Context, Result};

use super::{Checkpoint, Lease, Store};
use crate::model::{Position, Positions};

const IN_MANIFEST: usize = 256;

pub async fn read(store: &Store, checkpoint: &Checkpoint) -> Result<Positions> {
    let mut all: Positions = match &checkpoint.older_positions {
        Some(name) => serde_json::from_slice(&store.file(name).await?)
            .with_context(|| format!("state file files/{name} is damaged"))?,
        None => Positions::new(),
    };
    all.extend(checkpoint.positions.clone());
    all.retain(|_, position| *position != Position::Gone);
    Ok(all)
}

/// Moves the positions out of the manifest if too many are at rest there.
pub async fn shelve(lease: &Lease) -> Result<()> {
    let is_at_rest = |position: &&Position| !matches!(position, Position::Shard(shard) if !shard.ended);
    if lease.manifest().checkpoint.positions.values().filter(is_at_rest).count() <= IN_MANIFEST {
        return Ok(());
    }
    let checkpoint = lease.manifest().checkpoint.clone();
    let all = serde_json::to_vec(&read(&lease.store, &checkpoint).await?)?;
    let name = lease.put_file("positions", all.into()).await?;
    let checkpoint = &mut lease.manifest().checkpoint;
    checkpoint.positions.clear();
    checkpoint.older_positions = Some(name);
    Ok(())
}
