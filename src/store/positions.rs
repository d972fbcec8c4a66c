//! The checkpoint's positions. An archive can have a million files, so only recent positions
//! are in the manifest and the rest are in a file of their own.

use anyhow::Result;

use super::{Checkpoint, LaneId, Lease, Store, damage};
use crate::model::{Position, Positions};

const IN_MANIFEST: usize = 256;

pub async fn read(store: &Store, checkpoint: &Checkpoint) -> Result<Positions> {
    let mut all: Positions = match &checkpoint.older_positions {
        Some(name) => read_file(store, name).await?,
        None => Positions::new(),
    };
    all.extend(checkpoint.positions.clone());
    all.retain(|_, position| *position != Position::Gone);
    Ok(all)
}

pub(super) async fn read_file(store: &Store, name: &str) -> Result<Positions> {
    serde_json::from_slice(&store.file(name).await?).map_err(|_| damage::in_file(name))
}

/// Moves the positions out of the manifest if too many are at rest there.
pub async fn move_out_old(lease: &Lease, lane: LaneId) -> Result<()> {
    let is_at_rest = |position: &&Position| !matches!(position, Position::Shard(shard) if !shard.ended);
    let is_crowded =
        |checkpoint: &&Checkpoint| checkpoint.positions.values().filter(is_at_rest).count() > IN_MANIFEST;
    let crowded =
        lease.manifest().reading(lane).map(|reading| &reading.checkpoint).filter(is_crowded).cloned();
    let Some(checkpoint) = crowded else { return Ok(()) };
    let all = serde_json::to_vec(&read(&lease.store, &checkpoint).await?)?;
    let file = lease.put_file("positions", all.into()).await?;
    lease.change().move_out_positions(lane, file);
    Ok(())
}
