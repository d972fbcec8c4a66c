//! Takes rows out of every file of a table: out of its data files, its manifests' bounds and its old snapshots.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use iceberg::spec::Operation;
use roaring::RoaringBitmap;

use super::{
    KeepsSnapshots,
    expiry::{self, Swept},
    inventory::{Data, FileId},
    read,
    snapshot::Draft,
    table::{Failure, Table},
};
use crate::{
    model::{Key, KeySeed},
    sink::Writer,
    state::LiveRows,
};

impl Table {
    /// Writes each file anew that has a row of these keys, even a deleted one. Returns how many live rows that removes,
    /// which only a history has. `beat` is called as the work goes on.
    pub async fn rewrite_without(
        &self,
        draft: &mut Draft,
        keys: &BTreeSet<Key>,
        seed: KeySeed,
        mut beat: impl FnMut() -> Result<()>,
    ) -> Result<u64> {
        let undeleted =
            draft.inventory.data.iter().map(|(id, it)| (*id, Arc::new(Data::new(it.entry.clone()))));
        let mut groups = self.keys_of(undeleted.collect(), seed, read::groups_at_once());
        let mut holders = BTreeMap::<FileId, RoaringBitmap>::new();
        while let Some(group) = groups.try_next().await? {
            for (_, entry) in group.iter().flat_map(LiveRows::pairs).filter(|(key, _)| keys.contains(key)) {
                let (file, row) = FileId::of(entry.slot);
                holders.entry(file).or_default().insert(row);
            }
            beat()?;
        }
        let to = self.destination(draft.names.clone());
        let rows_before = draft.inventory.live_rows();
        for (id, rows) in holders {
            let mut data = Data::clone(&draft.inventory.data[&id]);
            if self.schema.is_history() {
                data.deleted |= rows;
            }
            draft.rewrite(&to, id, data.into(), to.layout.all.clone(), |live| Ok(live.rows)).await?;
            beat()?;
        }
        Ok(rows_before - draft.inventory.live_rows())
    }

    /// Leaves only the files of the present rows. Returns what it had to leave besides, in plain words.
    pub async fn drop_the_past(&mut self, writer: &Writer) -> Result<Vec<String>> {
        // Another writer's manifest may list a file that it has removed, with its bounds.
        let mut draft = self.draft(writer);
        draft.renews_manifests = true;
        self.publish(draft, Operation::Replace, self.builder(), &[]).await.map_err(Failure::into_error)?;

        let name = self.name.clone();
        if self.context.is_s3_tables {
            return Ok(vec![format!(
                "S3 Tables keeps the old snapshots and files of {name} until its own maintenance removes them, \
                 which by default takes 18 days"
            )]);
        }
        if !self.cleans_up() {
            return Ok(vec![format!("{name} has gc.enabled=false, so its old snapshots and files stay")]);
        }
        if self.loaded.history.is_none() {
            self.refresh(writer).await.map_err(Failure::into_error)?;
        }
        loop {
            let superseded = self.history().superseded_before(i64::MAX);
            if superseded.is_empty() {
                break;
            }
            match self.expire(&superseded).await {
                Err(error) if error.is::<KeepsSnapshots>() => {
                    return Ok(vec![format!("the catalog would not expire the old snapshots of {name}")]);
                }
                outcome => outcome?,
            }
        }
        let history =
            self.loaded.history.clone().context("the catalog has not listed the table's snapshots")?;
        let names = self.names(writer);
        let (metadata, now) = (&self.loaded.metadata, self.context.clock.now());
        let Swept { purged, of_others } =
            expiry::sweep(&self.files, metadata, &history, self.inventory.clone(), names, now).await?;
        self.upkeep.purged = purged;
        let mut kept = Vec::new();
        if history.snapshots > 1 {
            kept.push(format!(
                "tags or branches keep {} old snapshots of {name}; once you drop those, upkeep removes their files",
                history.snapshots - 1
            ));
        }
        if of_others > 0 {
            kept.push(format!(
                "another engine has left {of_others} files that {name} no longer uses; remove them as orphans"
            ));
        }
        Ok(kept)
    }
}
