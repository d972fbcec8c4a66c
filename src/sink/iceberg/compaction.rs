//! Rewrites files beside the commits. Rows that are deleted meanwhile are deleted again in the
//! new file when it is committed, so a rewrite never loses to a steady writer. With `deletes = "rewrite"` it can,
//! and the next one then leaves the busy files alone.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use iceberg::spec::{Literal, Operation, PrimitiveLiteral};
use roaring::RoaringBitmap;
use tokio::time::Instant;

use super::{
    catalog::BEGAN_AT,
    inventory::{Data, Inventory},
    policy::{self, Candidate, Growth},
    removal::Positions,
    rewriting::{Inputs, Rewritten},
    table::{Failure, Table},
    write::Partition,
};
use crate::{
    model::{DAY_MICROS, Deletes},
    sink::Writer,
    state::Moves,
};

/// Commits wait while the index follows the rows that were moved, so few move at once.
const MAX_ROWS: u64 = 2 << 20;
const MAX_OUTPUTS: usize = 512;
const SPARE_BUSY_FILES_FOR: Duration = Duration::from_secs(300);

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
        let lost = self.upkeep.lost_compaction.filter(|(_, at)| at.elapsed() < SPARE_BUSY_FILES_FOR);
        let is_at_rest = |data: &Data| lost.is_none_or(|(sequence, _)| data.entry.sequence < sequence);
        for (&id, data) in self.inventory.data.iter().filter(|(_, data)| is_at_rest(data)) {
            let file = &data.entry.file;
            partitions.entry((data.entry.spec_id, file.partition())).or_default().push(Candidate {
                id,
                bytes: file.file_size_in_bytes(),
                rows: file.record_count(),
                live_rows: data.live_rows(),
                is_overdue: data.deletes.iter().any(|deletion| deletion.since <= overdue_before),
                needs_sorting: self.layout.order.is_some()
                    && !self.is_sorted(data)
                    && policy::is_worth_sorting(file.file_size_in_bytes(), config.rewrite_below as u64),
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
            candidates.sort_by_key(|file| self.recency(&self.inventory.data[&file.id]));
            let keeps_files_small = self.schema.deletes == Deletes::Rewrite;
            let chosen = policy::to_compact(&candidates, growth, keeps_files_small, is_behind, MAX_ROWS);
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

    /// Files are joined in this order, so that rows of one age stay together: the row groups of a history keep
    /// narrow bounds, and changes to recent rows touch few files.
    pub fn recency(&self, data: &Data) -> i64 {
        match data.entry.file.upper_bounds().get(&self.layout.recency_id()).map(|bound| bound.literal()) {
            Some(PrimitiveLiteral::Long(newest)) => *newest,
            _ => 0,
        }
    }

    pub fn is_sorted(&self, data: &Data) -> bool {
        self.layout.order.as_ref().is_some_and(|order| data.entry.file.sort_order_id() == Some(order.id))
    }

    /// `began` is when the rewriting did, in seconds, and `sequence` what its files are named for.
    pub async fn commit_compaction(
        &mut self,
        mut outputs: Vec<Rewritten>,
        began: i64,
        sequence: i64,
        writer: &Writer,
    ) -> Result<Option<Moves>, Failure> {
        if self.schema.deletes == Deletes::Rewrite {
            // Taking a replaced input's rows out again would be to write the output anew, while commits wait.
            let is_lost = |output: &mut Rewritten| {
                output.inputs.files.iter().any(|(id, _)| !self.inventory.data.contains_key(id))
            };
            for lost in Vec::from_iter(outputs.extract_if(.., is_lost)) {
                self.count_writes(0, lost.inputs.rows());
                self.upkeep.lost_compaction = Some((sequence, Instant::now()));
            }
            if outputs.is_empty() {
                return Ok(None);
            }
        }
        let mut draft = self.draft(writer);
        draft.remarks.insert(BEGAN_AT.into(), sequence.to_string());
        let mut dead = Positions::new();
        let mut forwarded = Vec::new();
        let mut unindexed = Vec::new();
        for mut output in outputs {
            let gone = output.positions_of(take_out(&output.inputs, &mut draft.inventory));
            let spec_id = output.inputs.partition.spec_id;
            let added = Vec::from_iter(output.files.drain(..).map(|file| draft.add(file, spec_id)));
            dead.extend(added.iter().copied().zip(gone).filter(|(_, gone)| !gone.is_empty()));
            match added[..] {
                // No index knows where its rows are.
                _ if self.schema.is_history() => {}
                [only] if output.keeps_order() && self.forwards.can_stand_for(&output.inputs) => {
                    forwarded.push((output.inputs, only));
                }
                _ => unindexed.extend(added),
            }
        }
        self.removal(&draft, dead, began).await?.apply(&mut draft);
        match self.publish(draft, Operation::Replace, self.builder(), &[]).await {
            Ok(()) => {}
            Err(Failure::Overtaken(_)) => return self.refresh(writer).await,
            // The table is opened again. Its new claim rules out a late landing, before a sweep takes the
            // outputs for garbage.
            Err(failure) => return Err(Failure::Stale(failure.into_error())),
        }
        forwarded.iter().for_each(|(inputs, to)| self.forwards.add(inputs, *to));
        // Even if there are none, which shows the pipeline that upkeep is working.
        Ok(self.moves_into(unindexed, writer))
    }
}

/// Returns which of the inputs' live rows, counted over all of them, have been deleted or moved since.
fn take_out(inputs: &Inputs, inventory: &mut Inventory) -> RoaringBitmap {
    let mut gone = RoaringBitmap::new();
    let mut first = 0;
    for (input, then) in &inputs.files {
        let end = first + then.live_rows() as u32;
        match inventory.data.remove(input) {
            // Our own commits have deleted or moved its every row.
            None => _ = gone.insert_range(first..end),
            Some(now) => {
                let since = &now.deleted - &then.deleted;
                gone.extend(since.iter().map(|row| first + (row - then.deleted.rank(row) as u32)));
            }
        }
        first = end;
    }
    gone
}
