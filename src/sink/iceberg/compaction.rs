//! Rewrites files beside the commits. Rows that are deleted meanwhile are deleted again in the
//! new file when it is committed, so a rewrite never loses to a steady writer.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{DataFile, Literal, Operation, PrimitiveLiteral};
use roaring::RoaringBitmap;

use super::{
    catalog::BEGAN_AT,
    deletes,
    inventory::{Data, FileId},
    policy::{self, Candidate, Growth},
    read,
    table::{Failure, Table},
    write::{self, Destination, Partition},
};
use crate::{model::DAY_MICROS, sink::Writer, state::Moves};

/// Commits wait while the index follows the rows that were moved, so few move at once.
const MAX_ROWS: u64 = 2 << 20;
const MAX_OUTPUTS: usize = 512;

/// Files of one partition, as they were when they were chosen.
pub struct Inputs {
    partition: Partition,
    files: Vec<(FileId, Arc<Data>)>,
}

impl Inputs {
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, data)| data.entry.file.file_size_in_bytes()).sum()
    }

    fn rows(&self) -> u64 {
        self.files.iter().map(|(_, data)| data.live_rows()).sum()
    }
}

pub struct Rewritten {
    inputs: Inputs,
    /// None if the inputs had no live row.
    file: Option<DataFile>,
}

impl Table {
    pub fn plan_compaction(&self, is_behind: bool) -> Vec<Inputs> {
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
        let today = self.context.clock.now().timestamp_micros().div_euclid(DAY_MICROS) as i32;
        for ((spec_id, values), mut candidates) in partitions {
            let growth = match values.fields() {
                _ if !self.schema.is_history() => Growth::Changing,
                [Some(Literal::Primitive(PrimitiveLiteral::Int(day)))] if *day < today => Growth::Ended,
                _ => Growth::Appending,
            };
            // In the order of their rows, so that the row groups of a history keep narrow bounds.
            candidates.sort_by_key(|file| self.inventory.data[&file.id].entry.sequence);
            let chosen = policy::to_compact(&candidates, growth, is_behind, MAX_ROWS);
            let files = chosen.iter().map(|file| (file.id, self.inventory.data[&file.id].clone())).collect();
            let inputs = Inputs { partition: Partition { spec_id, values: values.clone() }, files };
            let fits = rows + inputs.rows() <= MAX_ROWS || jobs.is_empty();
            if !chosen.is_empty() && fits && jobs.len() < MAX_OUTPUTS {
                rows += inputs.rows();
                jobs.push(inputs);
            }
        }
        jobs
    }

    /// `began` is when the rewriting did, in seconds, and `sequence` what its files are named for.
    pub async fn commit_compaction(
        &mut self,
        outputs: Vec<Rewritten>,
        began: i64,
        sequence: i64,
        writer: &Writer,
    ) -> Result<Option<Moves>, Failure> {
        let mut draft = self.draft(writer);
        draft.remarks.insert(BEGAN_AT.into(), sequence.to_string());
        let (mut dead, mut added) = (BTreeMap::new(), Vec::new());
        for Rewritten { inputs, file } in outputs {
            let (mut gone, mut first) = (RoaringBitmap::new(), 0);
            for (input, then) in &inputs.files {
                let end = first + then.live_rows() as u32;
                match draft.inventory.data.remove(input) {
                    // Our own commits have deleted its every row.
                    None => _ = gone.insert_range(first..end),
                    Some(now) => {
                        let since = &now.deleted - &then.deleted;
                        gone.extend(since.iter().map(|row| first + (row - then.deleted.rank(row) as u32)));
                    }
                }
                first = end;
            }
            let Some(file) = file else { continue };
            let id = draft.add(file, inputs.partition.spec_id);
            added.push(id);
            dead.extend((!gone.is_empty()).then_some((id, gone)));
        }
        let changed = draft.deleting(dead, began).await?;
        draft.replace(changed);
        match self.publish(draft, Operation::Replace, self.builder(), &[]).await {
            Ok(()) => {}
            Err(Failure::Overtaken(_)) => return self.refresh(writer).await,
            // The table is opened again. Its new claim rules out a late landing, before a sweep takes the
            // outputs for garbage.
            Err(failure) => return Err(Failure::Stale(failure.into_error())),
        }
        if self.schema.is_history() {
            return Ok(None);
        }
        // Reading the keys back costs less than the memory to keep them would.
        let moved = added.into_iter().filter_map(|id| Some((id, self.inventory.data.get(&id)?.clone())));
        Ok(Some(Moves { rows: self.keys_of(moved.collect(), writer.seed, 2), vacated: None }))
    }
}

pub async fn rewrite(to: &Destination, inputs: Inputs) -> Result<Rewritten> {
    let groups =
        read::live_rows(to.files.clone(), inputs.files.clone(), to.layout.all.clone(), |live| Ok(live.rows));
    let batches = groups.try_buffered(2).map_ok(|group| stream::iter(group).map(Ok)).try_flatten();
    let file = write::data_file(to, &inputs.partition, batches).await?;
    ensure!(
        file.as_ref().map_or(0, DataFile::record_count) == inputs.rows(),
        "a data file does not hold as many rows as its manifest says"
    );
    Ok(Rewritten { inputs, file })
}
