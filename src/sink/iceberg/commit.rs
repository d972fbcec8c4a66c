//! Applies one merge to its table: a data file for each partition, and delete files for the rows that it replaces.

use std::collections::BTreeMap;

use anyhow::Result;
use iceberg::spec::Operation;
use roaring::RoaringBitmap;
use tokio::time::Instant;

use super::{
    carrying::{Allowance, Carrying},
    catalog::NEWEST,
    inventory::FileId,
    snapshot::Draft,
    table::{Failure, Table},
    write,
};
use crate::{
    model::{Changes, Version},
    sink::{Outcome, Writer},
    state::{Merge, Slot, Slots},
};

/// Snapshot summary: the table holds whole transactions up to this commit time.
pub const CUT: &str = "dsql-mirror.cut-ts-ns";
/// What the encoders of even an empty file take.
const WRITER_BYTES: usize = 256 << 10;

impl Table {
    pub async fn commit(
        &mut self,
        merge: &Merge,
        writer: &Writer,
        cut: Option<Version>,
        allowance: &Allowance,
    ) -> Outcome {
        if !merge.changes_rows() {
            return Outcome::Applied(Slots::Each(Vec::new()));
        }
        let outcome = match self.try_commit(merge, writer, cut, allowance).await {
            Err(Failure::Overtaken(error)) => {
                tracing::info!(table = %self.name, "planning the commit again: {error:#}");
                self.refresh(writer).await.map(|moves| moves.map_or(Outcome::Again, Outcome::Moved))
            }
            outcome => outcome,
        };
        outcome.unwrap_or_else(|failure| {
            self.load_at = Some(Instant::now());
            let named =
                |error: anyhow::Error| error.context(format!("cannot commit to {}", merge.table.target));
            match failure {
                Failure::Clean(error) => Outcome::NotApplied(named(error)),
                Failure::InDoubt(error) => Outcome::Unknown(named(error)),
                Failure::Overtaken(error) | Failure::Stale(error) => Outcome::Stale(named(error)),
            }
        })
    }

    async fn try_commit(
        &mut self,
        merge: &Merge,
        writer: &Writer,
        cut: Option<Version>,
        allowance: &Allowance,
    ) -> Result<Outcome, Failure> {
        if self.is_load_due(writer)
            && let Some(moves) = self.refresh(writer).await?
        {
            return Ok(Outcome::Moved(moves));
        }
        let mut draft = self.draft(writer);
        let (operation, slots) = match self.write_files(&mut draft, merge, writer, allowance).await {
            Ok(written) => written,
            Err(error) => return Err(self.discard(&draft, error).await),
        };
        // After a crash the table may be at a later cut than the checkpoint knows of.
        let cut = cut.and(cut.max(self.notes.get(CUT).and_then(|nanos| nanos.parse().ok()).map(Version)));
        let notes = [(NEWEST, Some(merge.newest)), (CUT, cut)].into_iter();
        let notes =
            notes.filter_map(|(name, version)| Some((name.to_owned(), version?.0.to_string()))).collect();
        let former = std::mem::replace(&mut self.notes, notes);
        let expired = self.expired_with_commit();
        let published = self.publish(draft, operation, self.builder(), &expired).await;
        self.note_expiry(&expired, published.is_ok());
        published.inspect_err(|_| self.notes = former)?;
        self.upkeep.trim_schedule.note_commit(merge, self.context.clock.now());
        Ok(Outcome::Applied(slots))
    }

    async fn write_files(
        &mut self,
        draft: &mut Draft,
        merge: &Merge,
        writer: &Writer,
        allowance: &Allowance,
    ) -> Result<(Operation, Slots)> {
        let mut deleted = replaced_rows(merge);
        let carrying = Carrying::choose(self, &deleted, allowance);
        let context = self.context.clone();
        // Large merges are written a row group at a time.
        let new_bytes =
            merge.changes.iter().map(Changes::bytes).sum::<usize>().min(context.row_group_bytes / 2);
        let _turn = context.writing.enter(new_bytes + carrying.bytes() + WRITER_BYTES).await;
        let carried = carrying.read(self).await;
        let operation =
            match (merge.upserts().next().is_none() && carried.rows.is_empty(), deleted.is_empty()) {
                (true, _) => Operation::Delete,
                (_, true) => Operation::Append,
                _ => Operation::Overwrite,
            };
        for id in &carried.files {
            deleted.remove(id);
            draft.inventory.data.remove(id);
        }

        let (to, spec) =
            (self.destination(draft.names.clone()), self.loaded.metadata.default_partition_spec());
        let upserted = merge.upserted_rows().map(|rows| self.layout.widen(&rows));
        let rows = carried.rows.clone().into_iter().map(Ok).chain(upserted);
        let (written, changed) = futures::join!(
            write::data_files(&to, spec, rows),
            draft.deleting(deleted, draft.now.timestamp())
        );
        let written = written?;
        draft.replace(changed?);
        let mut slots = vec![Slot::default(); written.iter().map(|file| file.rows.len()).sum()];
        for write::Written { file, rows } in written {
            let id = draft.add(file, spec.spec_id());
            (0..).zip(rows).for_each(|(position, row)| slots[row as usize] = id.slot(position));
        }
        let mut slots = slots.into_iter();
        let moved = carried.into_moved(&self.layout, &mut slots, writer.seed).await?;
        Ok((operation, Slots::EachAndMoved(slots.collect(), moved)))
    }
}

fn replaced_rows(merge: &Merge) -> BTreeMap<FileId, RoaringBitmap> {
    let replaced =
        merge.winners.iter().filter_map(|winner| winner.replaces).chain(merge.doubles.iter().copied());
    let mut slots: Vec<_> = replaced.map(|entry| entry.slot.0).collect();
    slots.sort_unstable();
    let files = slots.chunk_by(|a, b| FileId::of(Slot(*a)).0 == FileId::of(Slot(*b)).0);
    files
        .map(|run| (FileId::of(Slot(run[0])).0, run.iter().map(|&slot| FileId::of(Slot(slot)).1).collect()))
        .collect()
}
