//! Applies one merge to its table: data files for its rows, and the removal of those that it replaces.

use anyhow::Result;
use iceberg::spec::Operation;
use roaring::RoaringBitmap;
use tokio::time::Instant;

use super::{
    carrying::{Allowance, Carrying},
    catalog::NEWEST,
    inventory::FileId,
    removal::Positions,
    snapshot::Draft,
    table::{Failure, Table},
    write::{self, WRITER_BYTES},
};
use crate::{
    model::{Changes, Version},
    platform::cpu,
    sink::{Outcome, Writer},
    state::{Merge, Slot, Slots},
};

/// Snapshot summary: the table holds whole transactions up to this commit time.
pub const CUT: &str = "dsql-mirror.cut-ts-ns";

/// What the files of a commit mean for it, and for the index.
struct Prepared {
    operation: Operation,
    slots: Slots,
    unindexed: Vec<FileId>,
}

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
        if let Some(moves) = self.take_moves(writer) {
            return Outcome::Moved(moves);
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
        let Prepared { operation, slots, unindexed } =
            match self.write_files(&mut draft, merge, writer, allowance).await {
                Ok(prepared) => prepared,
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
        self.unindexed = unindexed;
        self.count_writes(merge.winners.len() as u64, 0);
        self.upkeep.trim_schedule.note_commit(merge, self.context.clock.now());
        Ok(Outcome::Applied(slots))
    }

    async fn write_files(
        &mut self,
        draft: &mut Draft,
        merge: &Merge,
        writer: &Writer,
        allowance: &Allowance,
    ) -> Result<Prepared> {
        let mut deleted = self.forwards.resolve(replaced_rows(merge))?;
        let carrying = Carrying::choose(self, &deleted, allowance);
        let context = self.context.clone();
        // Large merges are written a row group at a time.
        let new_bytes =
            merge.changes.iter().map(Changes::bytes).sum::<usize>().min(context.row_group_bytes / 2);
        let _turn = context.writing.enter(new_bytes + carrying.bytes() + WRITER_BYTES).await;
        let carried = carrying.read(self).await;
        let deletes = !deleted.is_empty();
        for id in &carried.files {
            deleted.remove(id);
            draft.inventory.data.remove(id);
        }

        let (to, spec) =
            (self.destination(draft.names.clone()), self.loaded.metadata.default_partition_spec());
        let upserted = merge.upserted_rows().map(|rows| match carried.rows.is_empty() {
            true => self.layout.without_lineage(self.layout.widen(&rows)?),
            false => self.layout.widen(&rows),
        });
        let rows = carried.rows.clone().into_iter().map(Ok).chain(upserted);
        let (written, removal) = futures::join!(
            write::partitioned(&to, spec, rows),
            self.removal(draft, deleted, draft.now.timestamp())
        );
        let written = written?;
        let unindexed = removal?.apply(draft);
        let mut slots = vec![Slot::default(); written.iter().map(|partition| partition.rows.len()).sum()];
        for write::Written { files, rows } in written {
            let mut rows = rows.into_iter();
            for file in files {
                let positions = 0..file.record_count() as u32;
                let id = draft.add(file, spec.spec_id());
                positions.zip(&mut rows).for_each(|(position, row)| slots[row as usize] = id.slot(position));
            }
        }
        let operation = match (slots.is_empty() && unindexed.is_empty(), deletes) {
            (true, _) => Operation::Delete,
            (false, false) => Operation::Append,
            (false, true) => Operation::Overwrite,
        };
        let mut slots = slots.into_iter();
        let moved = carried.into_moved(&self.layout, &mut slots, writer.seed).await?;
        Ok(Prepared { operation, slots: Slots::EachAndMoved(slots.collect(), moved), unindexed })
    }
}

fn replaced_rows(merge: &Merge) -> Positions {
    let replaced =
        merge.winners.iter().filter_map(|winner| winner.replaces).chain(merge.doubles.iter().copied());
    let mut by_file = hashbrown::HashMap::<_, Vec<_>>::new();
    for (file, position) in replaced.map(|entry| FileId::of(entry.slot)) {
        by_file.entry(file).or_default().push(position);
    }
    let rows = by_file.values().map(Vec::len).sum();
    let bitmaps = cpu::map(by_file, rows, |(file, mut positions)| {
        radsort::sort(&mut positions);
        positions.dedup();
        (file, RoaringBitmap::from_sorted_iter(positions).expect("they are sorted"))
    });
    bitmaps.into_iter().collect()
}
