//! What only a history table needs: its highest values, and the removal of versions that it is not to keep.

use anyhow::Result;
use futures::TryStreamExt;
use iceberg::spec::{DataFile, Operation, PrimitiveLiteral};

use super::{
    read,
    removal::Positions,
    select::Search,
    table::{Failure, Table},
};
use crate::{
    model::{Cell, Cells, Deletes, KeySeed, Version, versions_of},
    sink::{Selection, Versions, Writer, trim_schedule::TrimSchedule},
    state::Newest,
};

/// Commits wait while these files are written.
const REWRITTEN_IN_A_STEP: usize = 8;

impl Table {
    /// Of a column of integers or timestamps. Only a file that has no bounds is read.
    pub async fn highest(&self, column: usize) -> Result<Option<i64>> {
        let columns = Some(vec![column, self.schema.version_at()]);
        let mut search = self.search(&Selection { columns, ..Selection::default() });
        let id = search.wanted.ids[column];
        let mut highest = None;
        search.data.retain(|(_, data)| {
            let bound = data.entry.file.upper_bounds().get(&id).map(|bound| bound.literal());
            let Some(PrimitiveLiteral::Long(bound)) = bound else { return true };
            highest = highest.max(Some(*bound));
            false
        });
        let mut batches = search.rows(self.files.clone());
        while let Some(rows) = batches.try_next().await? {
            let cells = Cells::of(rows.column(column));
            let number = |row| if let Cell::Int(number) = cells.get(row) { Some(number) } else { None };
            highest = highest.max((0..rows.num_rows()).filter_map(number).max());
        }
        Ok(highest)
    }

    /// Whether any file may have a row that lacks a column of the key.
    pub fn may_lack_keys(&self) -> bool {
        let key = &self.layout.key.ids[..self.schema.key.len()];
        let nulls = |file: &DataFile| key.iter().any(|id| file.null_value_counts().get(id) != Some(&0));
        self.inventory.data.values().any(|data| nulls(&data.entry.file))
    }

    /// Finds the rows that were superseded at or before `limit`. Without a key, those are all up to it.
    pub fn find_superseded(
        &self,
        limit: Version,
        seed: KeySeed,
    ) -> impl Future<Output = Result<Positions>> + use<> {
        let (schema, files, budget) =
            (self.schema.clone(), self.files.clone(), self.context.trimming.clone());
        let columns = Some(Newest::columns(&schema));
        let search =
            self.search(&Selection { versions: Versions::UpTo(limit), columns, ..Selection::default() });
        async move {
            let mut newest = None;
            if schema.has_key() {
                newest =
                    Some(Newest::among(search.clone().rows(files.clone()), &schema, seed, &budget).await?);
            }
            let Search { data, wanted, .. } = search;
            let mut groups = read::live_rows(files, data, wanted, Ok).try_buffered(2);
            let mut found = Positions::new();
            while let Some(group) = groups.try_next().await? {
                for live in group {
                    let ranks = newest.as_ref().map(|newest| newest.rank(&live.rows)).transpose()?;
                    for (row, version) in versions_of(&live.rows).enumerate() {
                        let mut judged = newest.iter().zip(&ranks);
                        if version <= limit
                            && judged.all(|(newest, (_, ranks))| newest.is_superseded(ranks[row]))
                        {
                            found.entry(live.file).or_default().insert(live.positions[row]);
                        }
                    }
                }
            }
            Ok(found)
        }
    }

    /// They leave the files as any deleted row does. Returns those that it has left for a later step.
    pub async fn commit_trim(
        &mut self,
        mut superseded: Positions,
        writer: &Writer,
    ) -> Result<Positions, Failure> {
        if superseded.is_empty() {
            return Ok(superseded);
        }
        let rewrites = self.schema.deletes == Deletes::Rewrite;
        let first_left = superseded.keys().nth(REWRITTEN_IN_A_STEP).copied().filter(|_| rewrites);
        let rest = first_left.map(|id| superseded.split_off(&id)).unwrap_or_default();
        let mut draft = self.draft(writer);
        let moved = self.removal(&draft, superseded, draft.now.timestamp()).await?.apply(&mut draft);
        let operation = if moved.is_empty() { Operation::Delete } else { Operation::Overwrite };
        match self.publish(draft, operation, self.builder(), &[]).await {
            Err(Failure::Overtaken(_)) => {
                self.upkeep.trim_schedule = TrimSchedule::default();
                self.refresh(writer).await.map(|_| Positions::new())
            }
            Err(Failure::InDoubt(error)) => Err(Failure::Stale(error)),
            outcome => outcome.map(|()| rest),
        }
    }
}
