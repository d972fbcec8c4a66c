//! Rows that a compaction has given new slots.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use futures::{TryStreamExt, stream::BoxStream};

use super::{Entry, LiveRows, Slot, TableIndex};
use crate::platform::cpu;

pub struct Moves {
    /// In their new slots.
    pub rows: BoxStream<'static, Result<Vec<LiveRows>>>,
    /// None for the sink's own compaction. Another writer's may have done more than move rows, and is checked.
    pub vacated: Option<Vacated>,
}

/// The slots that no longer exist.
pub struct Vacated {
    pub rows: u64,
    pub includes: Box<dyn Fn(Slot) -> bool + Send + Sync>,
}

impl TableIndex {
    /// After an error the index is of no more use.
    pub async fn follow(&mut self, Moves { mut rows, vacated }: Moves) -> Result<()> {
        const CHANGED: &str = "a commit that this worker did not expect has changed the table";
        let mut placed = 0;
        while let Some(group) = rows.try_next().await? {
            for moved in &group {
                if let Some(vacated) = &vacated {
                    ensure!(self.came_from(moved, vacated)?, CHANGED);
                    cpu::in_place(|| self.keys.put_all(moved.pairs()))?;
                }
                placed += moved.keys.len() as u64;
            }
            if vacated.is_none() {
                cpu::in_place(|| self.keys.put_all(group.iter().flat_map(LiveRows::pairs)))?;
            }
        }
        ensure!(vacated.is_none_or(|vacated| vacated.rows == placed), CHANGED);
        Ok(())
    }

    /// Whether each row was in a vacated slot, at the same version.
    fn came_from(&self, moved: &LiveRows, vacated: &Vacated) -> Result<bool> {
        let is_distinct = moved.keys.iter().collect::<BTreeSet<_>>().len() == moved.keys.len();
        let is_same_row = |(old, new): (Option<Entry>, &Entry)| {
            old.is_some_and(|old| old.version == new.version && old.is_live() && (vacated.includes)(old.slot))
        };
        Ok(is_distinct && self.keys.get_all(&moved.keys)?.into_iter().zip(&moved.entries).all(is_same_row))
    }
}
