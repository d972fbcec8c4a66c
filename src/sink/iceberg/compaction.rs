//! Rewrites files beside the commits. Rows that are deleted meanwhile are deleted again in the
//! new file when it is committed, so a rewrite never loses to a steady writer.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context as _, Result};
use futures::TryStreamExt;
use iceberg::spec::{DataFile, Operation};

use super::{
    deletes,
    inventory::{Data, FileId},
    policy::{self, Candidate},
    read::{self, Live},
    table::{Table, by_file, identities},
    write::{DataWriter, Destination, Partition},
};
use crate::{
    model::{Key, KeySeed, Version},
    platform::cpu,
    sink::Writer,
    state::{Entry, TableIndex},
};

/// A moved row's key and version wait in memory for the commit.
pub const BYTES_PER_ROW: usize = size_of::<(Key, Version)>();
const MAX_OUTPUTS: usize = 512;

/// Files of one partition, as they were when they were chosen.
pub struct Inputs {
    partition: Partition,
    files: Vec<(FileId, Arc<Data>)>,
}

impl Inputs {
    pub fn rows(&self) -> usize {
        self.files.iter().map(|(_, data)| data.live_rows() as usize).sum()
    }
}

pub struct Rewritten {
    inputs: Inputs,
    /// None if the inputs had no live row.
    file: Option<DataFile>,
    rows: Vec<(Key, Version)>,
}

impl Table {
    /// A file of more than `max_rows` is still rewritten, but only by a job that `is_alone`.
    pub fn plan_compaction(&self, is_behind: bool, max_rows: usize, is_alone: bool) -> Vec<Inputs> {
        let config = &self.context.config;
        // A deleted row is gone only when the last snapshot that held its file has expired.
        let allowed = config
            .purge_deleted_after
            .saturating_sub(config.keep_snapshots)
            .max(config.purge_deleted_after / 10)
            .mul_f64(0.8);
        let overdue_before = (self.context.clock.now() - allowed).timestamp();
        let mut partitions: HashMap<_, Vec<_>> = HashMap::new();
        for (&id, data) in &self.inventory.data {
            let file = &data.entry.file;
            partitions.entry((data.entry.spec_id, file.partition())).or_default().push(Candidate {
                id,
                bytes: file.file_size_in_bytes(),
                rows: file.record_count(),
                live_rows: data.live_rows(),
                is_overdue: data
                    .deletes
                    .iter()
                    .any(|(entry, _)| deletes::since(&entry.file) <= overdue_before),
            });
        }
        let (mut jobs, mut rows) = (Vec::new(), 0);
        for ((spec_id, values), candidates) in partitions {
            let chosen = policy::to_compact(
                &candidates,
                is_behind,
                (self.context.compaction_bytes / BYTES_PER_ROW) as u64,
            );
            let files = chosen.iter().map(|file| (file.id, self.inventory.data[&file.id].clone())).collect();
            let inputs = Inputs { partition: Partition { spec_id, values: values.clone() }, files };
            let fits = rows + inputs.rows() <= max_rows || (is_alone && jobs.is_empty());
            if !chosen.is_empty() && fits && jobs.len() < MAX_OUTPUTS {
                rows += inputs.rows();
                jobs.push(inputs);
            }
        }
        jobs
    }

    /// The caller has just refreshed the table, and found no commit of anyone else's.
    pub async fn commit_compaction(
        &mut self,
        outputs: Vec<Rewritten>,
        began: i64,
        index: &mut TableIndex,
        writer: &Writer,
    ) -> Result<()> {
        let mut draft = self.draft(writer);
        let (mut dead, mut moved) = (Vec::new(), Vec::new());
        for Rewritten { inputs, file, rows } in outputs {
            let id = file.map(|file| draft.add(file, inputs.partition.spec_id)).unwrap_or_default();
            let (mut is_dead, mut first) = (vec![false; rows.len()], 0);
            for (input, then) in &inputs.files {
                match draft.inventory.data.remove(input) {
                    // Our own commits have deleted its every row.
                    None => is_dead[first..][..then.live_rows() as usize].fill(true),
                    Some(now) => {
                        for row in &now.deleted - &then.deleted {
                            is_dead[first + (u64::from(row) - then.deleted.rank(row)) as usize] = true;
                        }
                    }
                }
                first += then.live_rows() as usize;
            }
            dead.extend((0..).zip(&is_dead).filter(|(_, is_dead)| **is_dead).map(|(row, _)| id.slot(row)));
            moved.push((id, rows, is_dead));
        }
        let changed = draft.deleting(by_file(dead.into_iter()), began).await?;
        draft.replace(changed);
        // A new claim must rule out a late landing before a sweep takes the outputs for garbage.
        self.publish(draft, Operation::Replace, self.builder(), writer)
            .await
            .inspect_err(|_| index.is_current = false)?;
        let moved = moved.into_iter().flat_map(|(id, rows, is_dead)| {
            let live = (0..).zip(rows).zip(is_dead).filter(|(_, is_dead)| !is_dead);
            live.map(move |((row, (key, version)), _)| (key, Entry { version, slot: id.slot(row) }))
        });
        Ok(cpu::in_place(|| index.keys.put_all(moved)).inspect_err(|_| index.is_current = false)?)
    }
}

pub async fn rewrite(to: &Destination, seed: KeySeed, inputs: Inputs) -> Result<Rewritten> {
    let Destination { files, layout, .. } = to;
    let key = layout.key.ids.iter().map(|id| layout.all.ids.iter().position(|field| field == id));
    let key: Vec<_> = key.collect::<Option<_>>().context("the table lacks a key column")?;
    let groups =
        read::live_rows(files.clone(), inputs.files.clone(), layout.all.clone(), move |live: Live| {
            let identity = live.rows.project(&key)?;
            let (keys, versions) = identities(&identity, seed);
            Ok((keys.into_iter().zip(versions).collect::<Vec<_>>(), live.rows))
        });
    let (mut groups, mut writer, mut rows) =
        (groups.try_buffered(1), None, Vec::with_capacity(inputs.rows()));
    while let Some(group) = groups.try_next().await? {
        for (identities, batch) in group.into_iter().filter(|(identities, _)| !identities.is_empty()) {
            rows.extend(identities);
            let writer = match &mut writer {
                Some(writer) => writer,
                none => none.insert(DataWriter::new(to, &batch)?),
            };
            writer.write(batch).await?;
        }
    }
    anyhow::ensure!(
        rows.len() == inputs.rows(),
        "a data file does not hold as many rows as its manifest says"
    );
    let file = if let Some(writer) = writer { Some(writer.finish(&inputs.partition).await?) } else { None };
    Ok(Rewritten { inputs, file, rows })
}
