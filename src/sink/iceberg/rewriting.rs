//! Writes the live rows of some data files again, in their order or in the table's.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Result, ensure};
use arrow_array::{RecordBatch, UInt32Array, cast::AsArray, types::UInt32Type};
use arrow_schema::{DataType, Field, Schema};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use iceberg::spec::DataFile;
use roaring::RoaringBitmap;

use super::{
    inventory::{Data, FileId},
    order::Order,
    read,
    sorting::{Run, Sorter},
    write::{self, Destination, GROUP_ROWS, Partition, Style},
};
use crate::platform::cpu;

/// A reader of one value then needs about this share of a sorted file.
const GROUPS_IN_A_SORTED_FILE: usize = 32;
const LEAST_GROUP_ROWS: usize = 2048;
/// A reader fetches a smaller file as soon as its filter.
const FILTERED_FROM_ROWS: u64 = 8192;

/// Files of one partition, as they were when they were chosen.
pub struct Inputs {
    pub partition: Partition,
    pub files: Vec<(FileId, Arc<Data>)>,
}

pub struct Rewritten {
    pub inputs: Inputs,
    pub files: Vec<DataFile>,
    /// If the rows were sorted: for each that was written, its place among the inputs' live rows.
    origins: Option<Vec<u32>>,
}

impl Inputs {
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, data)| data.entry.file.file_size_in_bytes()).sum()
    }

    pub fn rows(&self) -> u64 {
        self.files.iter().map(|(_, data)| data.live_rows()).sum()
    }

    /// Keeps the rows in the order that they have.
    pub async fn copy(self, to: &Destination) -> Result<Rewritten> {
        let style = self.style(to.layout.order.as_ref().filter(|order| self.is_in(order)));
        let files = write::data_files(to, &self.partition, style, self.batches(to)).await?;
        self.rewritten_as(files, None)
    }

    /// Puts the rows in the table's order, if it has one.
    pub async fn sort(self, to: &Destination, spill_folder: PathBuf) -> Result<Rewritten> {
        let Some(order) = to.layout.order.as_ref().filter(|order| !self.is_in(order)) else {
            return self.copy(to).await;
        };
        let sorted = self.sorted(to, order, spill_folder).await?;
        let mut origins = Vec::with_capacity(self.rows() as usize);
        let batches = on_the_pool(sorted).map_ok(|mut batch| {
            let origin = batch.remove_column(batch.num_columns() - 1);
            origins.extend_from_slice(origin.as_primitive::<UInt32Type>().values());
            batch
        });
        let files = write::data_files(to, &self.partition, self.style(Some(order)), batches).await?;
        self.rewritten_as(files, Some(origins))
    }

    fn is_in(&self, order: &Order) -> bool {
        matches!(&self.files[..], [(_, only)] if only.entry.file.sort_order_id() == Some(order.id))
    }

    fn style(&self, order: Option<&Order>) -> Style {
        let sorted_rows =
            (self.rows() as usize / GROUPS_IN_A_SORTED_FILE).clamp(LEAST_GROUP_ROWS, GROUP_ROWS);
        Style {
            group_rows: if order.is_some() { sorted_rows } else { GROUP_ROWS },
            sort_order_id: order.map(|order| order.id),
            has_filters: self.rows() >= FILTERED_FROM_ROWS,
        }
    }

    fn batches(&self, to: &Destination) -> impl Stream<Item = Result<RecordBatch>> + use<> {
        let wanted = to.layout.all.clone();
        let groups = read::live_rows(to.files.clone(), self.files.clone(), wanted, |live| Ok(live.rows));
        groups.try_buffered(2).map_ok(|group| stream::iter(group).map(Ok)).try_flatten()
    }

    /// Each row has its origin as one more column.
    async fn sorted(&self, to: &Destination, order: &Order, spill_folder: PathBuf) -> Result<Run> {
        let mut fields = to.layout.arrow().fields().to_vec();
        fields.push(Arc::new(Field::new("", DataType::UInt32, false)));
        let schema = Arc::new(Schema::new(fields));
        let mut sorter = Sorter::new(schema.clone(), &order.columns, to.group_bytes, spill_folder)?;
        let mut batches = self.batches(to);
        let mut first = 0;
        while let Some(batch) = batches.try_next().await? {
            let end = first + batch.num_rows() as u32;
            let mut columns = batch.columns().to_vec();
            columns.push(Arc::new(UInt32Array::from_iter_values(first..end)));
            let batch = RecordBatch::try_new(schema.clone(), columns)?;
            sorter = cpu::spawn(move || sorter.push(batch).map(|()| sorter)).await?;
            first = end;
        }
        cpu::spawn(move || sorter.finish()).await
    }

    fn rewritten_as(self, files: Vec<DataFile>, origins: Option<Vec<u32>>) -> Result<Rewritten> {
        ensure!(
            files.iter().map(DataFile::record_count).sum::<u64>() == self.rows(),
            "a data file does not hold as many rows as its manifest says"
        );
        Ok(Rewritten { inputs: self, files, origins })
    }
}

impl Rewritten {
    pub fn keeps_order(&self) -> bool {
        self.origins.is_none()
    }

    /// Where some of the inputs' live rows have gone: their positions in each new file.
    pub fn positions_of(&self, origins: RoaringBitmap) -> Vec<RoaringBitmap> {
        let written: RoaringBitmap = match &self.origins {
            Some(all) if !origins.is_empty() => {
                (0..).zip(all).filter(|(_, origin)| origins.contains(**origin)).map(|(at, _)| at).collect()
            }
            _ => origins,
        };
        let mut end = 0;
        let in_each = self.files.iter().map(|file| {
            let first = end;
            end += file.record_count() as u32;
            written.range(first..end).map(|at| at - first).collect()
        });
        in_each.collect()
    }
}

fn on_the_pool(run: Run) -> impl Stream<Item = Result<RecordBatch>> {
    stream::unfold(run, |mut run| cpu::spawn(move || run.next().map(|batch| (batch, run))))
}
