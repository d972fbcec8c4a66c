//! Takes rows out of a draft, in the way that the setting `deletes` asks for.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::DataFile;
use roaring::RoaringBitmap;

use super::{
    deletes::{self, Deletion, positions, vectors},
    inventory::{Data, FileId},
    policy,
    rewriting::Inputs,
    snapshot::Draft,
    table::Table,
    write::WRITER_BYTES,
};
use crate::model::Deletes;

const WRITES_AT_ONCE: usize = 8;
/// A guess at how much larger a file's rows are in memory.
const INFLATION: u64 = 8;

pub type Positions = BTreeMap<FileId, RoaringBitmap>;

/// Files that have been written, and what they are to change.
#[derive(Default)]
pub struct Removal {
    gone: Vec<FileId>,
    /// Data files with new deletes.
    changed: Vec<(FileId, Data)>,
    /// They hold the rows that stay, of files that are gone. Each comes with its partition spec.
    rewritten: Vec<(DataFile, i32)>,
}

/// A data file that keeps some of its rows. It already counts `rows` as deleted.
struct Touched {
    id: FileId,
    data: Data,
    rows: RoaringBitmap,
}

impl Removal {
    /// Returns the files that rows have moved to.
    pub fn apply(self, draft: &mut Draft) -> Vec<FileId> {
        for id in &self.gone {
            draft.inventory.data.remove(id);
        }
        draft.inventory.data.extend(self.changed.into_iter().map(|(id, data)| (id, Arc::new(data))));
        self.rewritten.into_iter().map(|(file, spec_id)| draft.add(file, spec_id)).collect()
    }
}

impl Table {
    /// `since` is when the first of the rows was deleted, in seconds.
    pub async fn removal(&self, draft: &Draft, rows: Positions, since: i64) -> Result<Removal> {
        let mut removal = Removal::default();
        let mut touched = Vec::new();
        for (id, rows) in rows {
            let data =
                draft.inventory.data.get(&id).context("the index names a file that the table lacks")?;
            let mut data = Data::clone(data);
            data.deleted |= &rows;
            match data.live_rows() {
                0 => removal.gone.push(id),
                _ => touched.push(Touched { id, data, rows }),
            }
        }
        match self.schema.deletes {
            Deletes::Position => {
                let writes: Vec<_> =
                    touched.into_iter().map(|file| self.add_delete_file(draft, file, since)).collect();
                removal.changed = stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).try_collect().await?;
            }
            Deletes::Vector => removal.changed = self.replace_vectors(draft, touched, since).await?,
            Deletes::Rewrite => {
                removal.gone.extend(touched.iter().map(|file| file.id));
                removal.rewritten = self.rewrite_the_rest(draft, touched).await?;
            }
        }
        Ok(removal)
    }

    /// Replaces the files that an earlier setting or another engine has left, and that do not suit this setting.
    /// Returns whether there were any. `beat` is called as the work goes on.
    pub async fn convert_files(
        &self,
        draft: &mut Draft,
        mut beat: impl FnMut() -> Result<()>,
    ) -> Result<bool> {
        let suits = |data: &Data| match (self.schema.deletes, &data.deletes[..]) {
            (Deletes::Position, _) | (Deletes::Vector, []) => true,
            (Deletes::Vector, [only]) => deletes::is_vector(&only.entry),
            // A commit might not have the time to split them all.
            (Deletes::Rewrite, []) => data.entry.file.record_count() <= policy::SMALL_FILE_ROWS,
            _ => false,
        };
        let unsuited = draft.inventory.data.iter().filter(|(_, data)| !suits(data));
        let unsuited: Vec<_> = unsuited.map(|(id, _)| *id).collect();
        let at_once = if self.schema.deletes == Deletes::Rewrite { 2 } else { 1024 };
        for files in unsuited.chunks(at_once) {
            let no_more_rows = files.iter().map(|id| (*id, RoaringBitmap::new())).collect();
            self.removal(draft, no_more_rows, draft.now.timestamp()).await?.apply(draft);
            beat()?;
        }
        Ok(!unsuited.is_empty())
    }

    async fn add_delete_file(&self, draft: &Draft, file: Touched, mut since: i64) -> Result<(FileId, Data)> {
        let Touched { id, mut data, mut rows } = file;
        data.deletes.sort_by_key(|deletion| std::cmp::Reverse(deletion.rows.len()));
        let sizes: Vec<_> = data.deletes.iter().map(|deletion| deletion.rows.len()).collect();
        for folded in data.deletes.split_off(policy::delete_files_to_keep(&sizes, rows.len())) {
            rows |= &*folded.rows;
            since = since.min(folded.since);
        }
        let rows = Arc::new(rows);
        let file = positions::write(&self.files, &draft.names, &data, rows.clone(), since).await?;
        data.deletes.push(Deletion { entry: draft.entry(file, data.entry.spec_id), rows, since });
        Ok((id, data))
    }

    /// A data file may have only one vector, and nothing beside it.
    async fn replace_vectors(
        &self,
        draft: &Draft,
        mut touched: Vec<Touched>,
        since: i64,
    ) -> Result<Vec<(FileId, Data)>> {
        let since = |data: &Data| data.deletes.iter().map(|deletion| deletion.since).fold(since, i64::min);
        touched.sort_by_key(|file| since(&file.data));
        let vector = |Touched { data, .. }: &Touched| vectors::Vector {
            target: data.path().to_owned(),
            partition: data.partition(),
            rows: Arc::new(data.deleted.clone()),
            since: since(data),
        };
        let all: Vec<_> = touched.iter().map(vector).collect();
        // A row may then be purged this much early, or be known as purged this much late.
        let period = self.context.config.purge_deleted_after / 10;
        let written = vectors::write(&self.files, &draft.names, &all, period).await?;
        let mut changed = Vec::new();
        for ((Touched { id, mut data, .. }, vector), file) in touched.into_iter().zip(all).zip(written) {
            let entry = draft.entry(file, data.entry.spec_id);
            data.deletes = vec![Deletion { entry, rows: vector.rows, since: vector.since }];
            changed.push((id, data));
        }
        Ok(changed)
    }

    /// The rows that stay are not mixed with the commit's own, which are likelier to change again.
    async fn rewrite_the_rest(
        &self,
        draft: &Draft,
        mut touched: Vec<Touched>,
    ) -> Result<Vec<(DataFile, i32)>> {
        touched.sort_by_key(|file| self.recency(&file.data));
        let mut jobs: Vec<Inputs> = Vec::new();
        for Touched { id, data, .. } in touched {
            let partition = data.partition();
            let joins = |job: &&mut Inputs| {
                let bytes = job.bytes() + data.entry.file.file_size_in_bytes();
                policy::fits_a_small_file(job.rows() + data.live_rows(), bytes)
            };
            match jobs.iter_mut().rfind(|job| job.partition == partition).filter(joins) {
                Some(job) => job.files.push((id, Arc::new(data))),
                None => jobs.push(Inputs { partition, files: vec![(id, Arc::new(data))] }),
            }
        }
        let to = &self.destination(draft.names.clone());
        let mut writes = Vec::new();
        for inputs in jobs {
            writes.push(async move {
                let bytes = ((inputs.bytes() * INFLATION) as usize + WRITER_BYTES).min(to.group_bytes);
                let _turn = self.context.rewriting.enter(bytes).await;
                let spec_id = inputs.partition.spec_id;
                // A compaction would never get to sort a file that every commit replaces.
                let files = match policy::fits_a_small_file(inputs.rows(), inputs.bytes()) {
                    true => inputs.sort(to, self.context.spill_folder.clone()).await?.files,
                    false => inputs.copy(to).await?.files,
                };
                anyhow::Ok(files.into_iter().map(|file| (file, spec_id)).collect::<Vec<_>>())
            });
        }
        stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).try_concat().await
    }
}
