//! Reads data files, whoever wrote them.

use std::{ops::Range, sync::Arc};

use anyhow::{Context, Result};
use arrow_array::{BooleanArray, RecordBatch, new_null_array};
use arrow_schema::{DataType, Schema, SchemaRef};
use bytes::Bytes;
use futures::{
    FutureExt, StreamExt, TryFutureExt, TryStreamExt,
    future::{self, BoxFuture},
    stream::{self, BoxStream},
};
use object_store::{ObjectStore, ObjectStoreExt, path::Path};
use parquet::{
    arrow::{
        ParquetRecordBatchStreamBuilder, ProjectionMask,
        arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions},
        async_reader::AsyncFileReader,
    },
    errors::ParquetError,
    file::metadata::{ParquetMetaData, ParquetMetaDataReader},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    files::Files,
    inventory::{Data, FileId, READS_AT_ONCE},
    row_lineage,
    select::Demands,
};
use crate::platform::cpu;

/// It is read as nulls.
pub const NO_FIELD: i32 = -1;
const BATCH_ROWS: usize = 8192;
/// Fetched with a file's footer.
const TAIL_BYTES: u64 = 64 << 10;

/// Fields to read, by id, and the types to give them.
#[derive(Clone)]
pub struct Wanted {
    pub ids: Vec<i32>,
    pub arrow: SchemaRef,
    /// A row group that cannot meet them is passed over.
    pub demands: Arc<Demands>,
}

impl Wanted {
    pub fn new(ids: Vec<i32>, arrow: SchemaRef) -> Self {
        Self { ids, arrow, demands: Arc::default() }
    }
}

/// Some rows of a data file that are not deleted.
pub struct Live {
    pub file: FileId,
    pub positions: Vec<u32>,
    pub rows: RecordBatch,
}

/// Enough to keep the cores busy, and on a large machine still within a batch's share of memory.
pub fn groups_at_once() -> usize {
    (cpu::cores() + 1).min(8)
}

/// One future for each row group of the files, in order. Each decodes its group and runs `each` on
/// another thread from when it is taken, so the caller chooses how many cores work by how many it takes.
pub fn live_rows<T: Send + 'static>(
    files: Files,
    data: Vec<(FileId, Arc<Data>)>,
    wanted: Wanted,
    each: impl Fn(Live) -> Result<T> + Clone + Send + Sync + 'static,
) -> BoxStream<'static, Result<BoxFuture<'static, Result<Vec<T>>>>> {
    let open = move |(id, data)| detached(Group::all(files.clone(), id, data, wanted.clone(), TAIL_BYTES));
    let groups =
        stream::iter(data).map(open).buffered(READS_AT_ONCE).map_ok(|groups| stream::iter(groups).map(Ok));
    groups.try_flatten().map_ok(move |group: Group| detached(group.read(each.clone()))).boxed()
}

/// Small files that have been fetched whole, and not yet decoded.
pub struct Fetched(Vec<Group>);

impl Fetched {
    pub async fn new(files: &Files, data: &[(FileId, Arc<Data>)], wanted: &Wanted) -> Result<Self> {
        let all = data
            .iter()
            .map(|(id, data)| Group::all(files.clone(), *id, data.clone(), wanted.clone(), u64::MAX));
        Ok(Self(future::try_join_all(all).await?.into_iter().flatten().collect()))
    }

    /// By their footers.
    pub fn decoded_bytes(&self) -> u64 {
        let groups = self.0.iter().map(|group| group.metadata.metadata().row_group(group.number));
        let columns = groups.flat_map(|group| group.columns());
        columns
            .map(|it| it.uncompressed_size().max(it.unencoded_byte_array_data_bytes().unwrap_or(0)) as u64)
            .sum()
    }

    pub async fn live_rows(self) -> Result<Vec<RecordBatch>> {
        let reads = self.0.into_iter().map(|group| group.read(|live| Ok(live.rows)));
        Ok(future::try_join_all(reads).await?.concat())
    }
}

/// Nothing polls a buffered future while its stream's reader is busy, and its call would time out.
/// As a task it runs on.
fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> BoxFuture<'static, Result<T>> {
    let task = AbortOnDropHandle::new(tokio::spawn(work));
    async { task.await? }.boxed()
}

struct Group {
    source: Source,
    metadata: ArrowReaderMetadata,
    number: usize,
    first_row: u32,
    file: FileId,
    data: Arc<Data>,
    wanted: Wanted,
}

impl Group {
    async fn all(
        files: Files,
        file: FileId,
        data: Arc<Data>,
        wanted: Wanted,
        tail_bytes: u64,
    ) -> Result<Vec<Self>> {
        let size = data.entry.file.file_size_in_bytes();
        let source = Source::open(files.store.clone(), files.path(data.path())?, size, tail_bytes).await;
        let mut source = source.with_context(|| format!("cannot read {}", data.path()))?;
        let metadata = read_metadata(&mut source, &wanted).await;
        let metadata = metadata.with_context(|| format!("cannot read {}", data.path()))?;
        let mut next_row = 0;
        let groups = metadata.metadata().row_groups().iter().enumerate().map(|(number, group)| {
            let first_row = next_row;
            next_row += group.num_rows() as u32;
            let (source, metadata, data, wanted) =
                (source.clone(), metadata.clone(), data.clone(), wanted.clone());
            Self { source, metadata, number, first_row, file, data, wanted }
        });
        let row_groups = metadata.metadata().row_groups();
        Ok(groups.filter(|group| wanted.demands.admit_group(&row_groups[group.number])).collect())
    }

    async fn read<T: Send + 'static>(
        self,
        each: impl Fn(Live) -> Result<T> + Send + 'static,
    ) -> Result<Vec<T>> {
        let Self { source, metadata, number, mut first_row, file, data, wanted } = self;
        let fields =
            metadata.parquet_schema().root_schema().get_fields().iter().map(|field| field.get_basic_info());
        let ids = fields.map(|field| field.has_id().then(|| field.id())).enumerate();
        let (places, stored): (Vec<_>, Vec<_>) =
            ids.filter_map(|(at, id)| Some((at, id.filter(|id| wanted.ids.contains(id))?))).unzip();
        let mask = ProjectionMask::roots(metadata.parquet_schema(), places);
        let builder =
            ParquetRecordBatchStreamBuilder::new_with_metadata(source, metadata).with_projection(mask);
        let mut stream = builder.with_row_groups(vec![number]).with_batch_size(BATCH_ROWS).build()?;
        let batches =
            stream.next_row_group().await.with_context(|| format!("cannot read {}", data.path()))?;
        cpu::spawn(move || {
            let live = batches.into_iter().flatten().map(|batch| {
                let mut batch = batch?;
                let mut positions: Vec<_> = (first_row..first_row + batch.num_rows() as u32).collect();
                let mut keep = vec![true; positions.len()];
                data.deleted
                    .range(first_row..first_row + keep.len() as u32)
                    .for_each(|row| keep[(row - first_row) as usize] = false);
                if keep.contains(&false) {
                    positions.retain(|row| keep[(row - first_row) as usize]);
                    batch =
                        arrow_select::filter::filter_record_batch(&batch, &BooleanArray::from(keep.clone()))?;
                }
                first_row += keep.len() as u32;
                let columns = wanted.ids.iter().zip(wanted.arrow.fields()).map(|(id, field)| {
                    let column = match stored.iter().position(|stored| stored == id) {
                        Some(at) => arrow_cast::cast(batch.column(at), field.data_type())?,
                        None => new_null_array(field.data_type(), positions.len()),
                    };
                    Ok(row_lineage::fill(*id, column, &data.entry, &positions))
                });
                let rows = RecordBatch::try_new(wanted.arrow.clone(), columns.collect::<Result<_>>()?)?;
                each(Live { file, positions, rows })
            });
            live.collect::<Result<_>>().with_context(|| format!("cannot read {}", data.path()))
        })
        .await
    }
}

async fn read_metadata(source: &mut Source, wanted: &Wanted) -> Result<ArrowReaderMetadata, ParquetError> {
    let metadata = ArrowReaderMetadata::load_async(source, options()).await?;
    if wanted.arrow.fields().iter().all(|field| *field.data_type() != DataType::Utf8View) {
        return Ok(metadata);
    }
    let options = options().with_schema(with_text_views(metadata.schema()));
    ArrowReaderMetadata::try_new(metadata.metadata().clone(), options)
}

/// Text that is only looked at need not be copied out of its page.
pub fn with_text_views(schema: &Schema) -> SchemaRef {
    let fields = schema.fields().iter().map(|field| match field.data_type() {
        DataType::Utf8 => Arc::new(field.as_ref().clone().with_data_type(DataType::Utf8View)),
        _ => field.clone(),
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// Another writer's hints could ask for types that the rest of the mirror does not use.
pub fn options() -> ArrowReaderOptions {
    ArrowReaderOptions::new().with_skip_arrow_metadata(true)
}

/// `parquet` has such an adapter, but for an older `object_store`.
#[derive(Clone)]
struct Source {
    store: Arc<dyn ObjectStore>,
    path: Path,
    size: u64,
    tail: Bytes,
}

impl Source {
    async fn open(
        store: Arc<dyn ObjectStore>,
        path: Path,
        size: u64,
        tail_bytes: u64,
    ) -> object_store::Result<Self> {
        let tail = store.get_range(&path, size.saturating_sub(tail_bytes)..size).await?;
        Ok(Self { store, path, size, tail })
    }

    /// None unless the whole range lies in the tail.
    fn in_tail(&self, range: &Range<u64>) -> Option<Bytes> {
        let tail_start = self.size.saturating_sub(self.tail.len() as u64);
        let start = range.start.checked_sub(tail_start)? as usize;
        let end = range.end.checked_sub(tail_start)? as usize;
        self.tail.get(start..end).map(|bytes| self.tail.slice_ref(bytes))
    }
}

fn external(error: object_store::Error) -> ParquetError {
    ParquetError::External(Box::new(error))
}

impl AsyncFileReader for Source {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes, ParquetError>> {
        match self.in_tail(&range) {
            Some(bytes) => future::ok(bytes).boxed(),
            None => self.store.get_range(&self.path, range).map_err(external).boxed(),
        }
    }

    fn get_byte_ranges(
        &mut self,
        ranges: Vec<Range<u64>>,
    ) -> BoxFuture<'_, Result<Vec<Bytes>, ParquetError>> {
        match ranges.iter().map(|range| self.in_tail(range)).collect() {
            Some(parts) => future::ok(parts).boxed(),
            None => async move { self.store.get_ranges(&self.path, &ranges).await.map_err(external) }.boxed(),
        }
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>, ParquetError>> {
        let size = self.size;
        ParquetMetaDataReader::new().load_and_finish(self, size).map_ok(Arc::new).boxed()
    }
}
