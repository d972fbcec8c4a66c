//! Sorts rows in bounded memory: sorted runs go to nameless files on local disk, and are merged.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    io::{BufReader, Seek},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, Result};
use arrow_array::{RecordBatch, cast::AsArray};
use arrow_ipc::{reader::StreamReader, writer::StreamWriter};
use arrow_row::{OwnedRow, RowConverter, Rows, SortField};
use arrow_schema::{SchemaRef, SortOptions};
use arrow_select::interleave::interleave_record_batch;

/// A merge holds a batch of each run, so about this many runs fit in the memory of one.
const BATCHES_IN_A_RUN: usize = 128;
/// Row groups and files end only between batches.
const BATCH_ROWS: usize = 2048;

/// Sorted batches, none of them empty.
pub type Run = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// Makes a row's sort columns into bytes that compare as the row does.
struct Keys {
    columns: Vec<usize>,
    converter: RowConverter,
}

impl Keys {
    fn of(&self, batch: &RecordBatch) -> Result<Rows> {
        let columns: Vec<_> = self.columns.iter().map(|&at| batch.column(at).clone()).collect();
        Ok(self.converter.convert_columns(&columns)?)
    }
}

/// Equal rows stay in the order in which they came.
pub struct Sorter {
    schema: SchemaRef,
    keys: Arc<Keys>,
    run_bytes: usize,
    folder: PathBuf,
    unsorted: Vec<RecordBatch>,
    unsorted_bytes: usize,
    spilled: Vec<Run>,
    /// Of the largest batch of each spilled run but the first, which may be one that others were merged into.
    merge_bytes: usize,
}

impl Sorter {
    /// It needs about twice `run_bytes`.
    pub fn new(
        schema: SchemaRef,
        order: &[(usize, SortOptions)],
        run_bytes: usize,
        folder: PathBuf,
    ) -> Result<Self> {
        let field = |&(at, options): &(usize, SortOptions)| {
            SortField::new_with_options(schema.field(at).data_type().clone(), options)
        };
        let converter = RowConverter::new(order.iter().map(field).collect())?;
        let keys = Arc::new(Keys { columns: order.iter().map(|(at, _)| *at).collect(), converter });
        Ok(Self {
            schema,
            keys,
            run_bytes,
            folder,
            unsorted: Vec::new(),
            unsorted_bytes: 0,
            spilled: Vec::new(),
            merge_bytes: 0,
        })
    }

    pub fn push(&mut self, batch: RecordBatch) -> Result<()> {
        self.unsorted_bytes += batch.get_array_memory_size();
        self.unsorted.push(batch);
        if self.unsorted_bytes < self.run_bytes {
            return Ok(());
        }
        let mut run = self.take_run()?;
        if self.merge_bytes >= self.run_bytes {
            self.merge_bytes = 0;
            run = self.merged_with(run)?;
        }
        self.spill(run).with_context(|| {
            format!("cannot sort in {}; set limits.spill_folder to a folder with room", self.folder.display())
        })
    }

    pub fn finish(mut self) -> Result<Run> {
        let last = self.take_run()?;
        self.merged_with(last)
    }

    fn take_run(&mut self) -> Result<Run> {
        let batches = std::mem::take(&mut self.unsorted);
        self.unsorted_bytes = 0;
        let keys = batches.iter().map(|batch| self.keys.of(batch)).collect::<Result<Vec<_>>>()?;
        let mut places = Vec::new();
        for (at, batch) in batches.iter().enumerate() {
            places.extend((0..batch.num_rows()).map(|row| (at, row)));
        }
        places.sort_by_key(|&(at, row)| keys[at].row(row));
        let sizes: Vec<_> = batches.iter().map(row_sizes).collect();
        let batch_bytes = self.batch_bytes();
        let mut first = 0;
        Ok(Box::new(std::iter::from_fn(move || {
            let (mut end, mut bytes) = (first, 0);
            while let Some(&(at, row)) =
                places.get(end).filter(|_| bytes < batch_bytes && end - first < BATCH_ROWS)
            {
                bytes += sizes[at][row];
                end += 1;
            }
            let taken = &places[std::mem::replace(&mut first, end)..end];
            (!taken.is_empty()).then(|| Ok(interleave_record_batch(&Vec::from_iter(&batches), taken)?))
        })))
    }

    /// A batch ends with the row that takes it past this.
    fn batch_bytes(&self) -> usize {
        self.run_bytes.div_ceil(BATCHES_IN_A_RUN)
    }

    fn spill(&mut self, run: Run) -> Result<()> {
        let mut writer = StreamWriter::try_new_buffered(tempfile::tempfile_in(&self.folder)?, &self.schema)?;
        let mut largest = 0;
        for batch in run {
            let batch = batch?;
            largest = largest.max(batch.get_array_memory_size());
            writer.write(&batch)?;
        }
        let mut file = writer.into_inner()?.into_inner()?;
        file.rewind()?;
        let reader = StreamReader::try_new(BufReader::new(file), None)?;
        self.spilled.push(Box::new(reader.map(|batch| Ok(batch?))));
        if self.spilled.len() > 1 {
            self.merge_bytes += largest;
        }
        Ok(())
    }

    fn merged_with(&mut self, last: Run) -> Result<Run> {
        if self.spilled.is_empty() {
            return Ok(last);
        }
        let runs = self.spilled.drain(..).chain([last]).collect();
        let mut merge = Merge::new(runs, self.keys.clone())?;
        let batch_bytes = self.batch_bytes();
        Ok(Box::new(std::iter::from_fn(move || merge.take(batch_bytes).transpose())))
    }
}

/// Roughly. Large rows may well sort together, so an average would not do.
fn row_sizes(batch: &RecordBatch) -> Vec<usize> {
    let mut sizes = vec![8 * batch.num_columns(); batch.num_rows()];
    for column in batch.columns() {
        if let Some(text) = column.as_string_opt::<i32>() {
            sizes.iter_mut().zip(text.offsets().lengths()).for_each(|(size, length)| *size += length);
        } else if let Some(bytes) = column.as_binary_opt::<i64>() {
            sizes.iter_mut().zip(bytes.offsets().lengths()).for_each(|(size, length)| *size += length);
        }
    }
    sizes
}

struct Merge {
    keys: Arc<Keys>,
    runs: Vec<Run>,
    /// For each run.
    cursors: Vec<Cursor>,
    /// The next row of each run that has one, with that run's place.
    heads: BinaryHeap<Reverse<(OwnedRow, usize)>>,
}

struct Cursor {
    batch: RecordBatch,
    keys: Rows,
    sizes: Vec<usize>,
    row: usize,
}

impl Cursor {
    /// At the start of the run's next batch, if it has one.
    fn next_of(run: &mut Run, keys: &Keys) -> Result<Option<Self>> {
        let Some(batch) = run.next().transpose()? else { return Ok(None) };
        Ok(Some(Self { keys: keys.of(&batch)?, sizes: row_sizes(&batch), batch, row: 0 }))
    }
}

impl Merge {
    fn new(runs: Vec<Run>, keys: Arc<Keys>) -> Result<Self> {
        let mut merge = Self { keys, runs: Vec::new(), cursors: Vec::new(), heads: BinaryHeap::new() };
        for mut run in runs {
            let Some(cursor) = Cursor::next_of(&mut run, &merge.keys)? else { continue };
            merge.heads.push(Reverse((cursor.keys.row(0).owned(), merge.runs.len())));
            merge.runs.push(run);
            merge.cursors.push(cursor);
        }
        Ok(merge)
    }

    /// None after the last row.
    fn take(&mut self, most_bytes: usize) -> Result<Option<RecordBatch>> {
        let mut batches: Vec<_> = self.cursors.iter().map(|cursor| cursor.batch.clone()).collect();
        let mut batch_of_cursor = Vec::from_iter(0..batches.len());
        let mut places = Vec::new();
        let mut bytes = 0;
        while bytes < most_bytes
            && places.len() < BATCH_ROWS
            && let Some(Reverse((_, at))) = self.heads.pop()
        {
            let cursor = &mut self.cursors[at];
            places.push((batch_of_cursor[at], cursor.row));
            bytes += cursor.sizes[cursor.row];
            cursor.row += 1;
            if cursor.row == cursor.batch.num_rows() {
                let Some(next) = Cursor::next_of(&mut self.runs[at], &self.keys)? else { continue };
                batch_of_cursor[at] = batches.len();
                batches.push(next.batch.clone());
                *cursor = next;
            }
            self.heads.push(Reverse((cursor.keys.row(cursor.row).owned(), at)));
        }
        if places.is_empty() {
            return Ok(None);
        }
        Ok(Some(interleave_record_batch(&Vec::from_iter(&batches), &places)?))
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::{ArrayRef, Int32Array, StringArray, types::Int32Type};
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    #[test]
    fn large_rows_that_sort_together_still_come_in_small_batches() {
        let batch = |text: &str, rows| {
            let column = Arc::new(StringArray::from(vec![text; rows])) as ArrayRef;
            RecordBatch::try_from_iter([("text", column)]).unwrap()
        };
        let order = [(0, SortOptions::default())];
        let mut sorter = Sorter::new(batch("", 0).schema(), &order, 1 << 20, std::env::temp_dir()).unwrap();
        (0..30).for_each(|_| sorter.push(batch(&"a".repeat(100_000), 1)).unwrap());
        sorter.push(batch("b", 10_000)).unwrap();
        let largest = sorter.finish().unwrap().map(|batch| batch.unwrap().get_array_memory_size()).max();
        assert!(largest < Some(200_000), "{largest:?}");
    }

    #[test]
    fn any_amount_of_memory_gives_the_order_of_a_stable_sort() {
        let mut rng = SmallRng::seed_from_u64(1);
        let mut value = || rng.random_bool(0.9).then(|| rng.random_range(0..500));
        let rows: Vec<(Option<i32>, Option<i32>)> = (0..3000).map(|at| (value(), Some(at))).collect();
        let batch = |rows: &[(Option<i32>, Option<i32>)]| {
            let (values, arrivals): (Vec<_>, Vec<_>) = rows.iter().copied().unzip();
            let column = |values| Arc::new(Int32Array::from(values)) as ArrayRef;
            let columns = [("value", column(values), true), ("arrival", column(arrivals), true)];
            RecordBatch::try_from_iter_with_nullable(columns).unwrap()
        };
        let mut wanted = rows.clone();
        wanted.sort_by_key(|(value, _)| Reverse(*value));

        // Runs that are merged early, runs that are merged once, and one run.
        for run_bytes in [1000, 10_000, 1 << 20] {
            let order = [(0, SortOptions { descending: true, nulls_first: false })];
            let mut sorter =
                Sorter::new(batch(&[]).schema(), &order, run_bytes, std::env::temp_dir()).unwrap();
            rows.chunks(50).for_each(|rows| sorter.push(batch(rows)).unwrap());
            assert!(sorter.merge_bytes <= 2 * run_bytes);
            let mut found = Vec::new();
            for batch in sorter.finish().unwrap().map(Result::unwrap) {
                let column = |at: usize| batch.column(at).as_primitive::<Int32Type>().iter();
                found.extend(column(0).zip(column(1)));
            }
            assert_eq!(found, wanted, "{run_bytes}");
        }
    }
}
