//! Writes data files, a column to a core, and as many row groups at once as there is memory for.

use std::{
    collections::{HashMap, VecDeque},
    pin::pin,
    sync::Arc,
};

use anyhow::{Result, anyhow};
use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use arrow_select::interleave::interleave_record_batch;
use futures::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    future::{BoxFuture, ready, try_join_all},
    stream,
};
use iceberg::spec::{DataContentType, DataFile, DataFileBuilder, DataFileFormat, PartitionSpec, Struct};
use object_store::buffered::BufWriter;
use parquet::{
    arrow::{
        ArrowWriter,
        arrow_writer::{
            ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, ArrowWriterOptions,
            compute_leaves,
        },
    },
    basic::{Compression, ZstdLevel},
    file::{
        properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder},
        writer::SerializedFileWriter,
    },
    schema::types::ColumnPath,
};

use tokio::io::AsyncWriteExt;

use super::{
    files::{Files, Names},
    layout::Layout,
    partition::by_partition,
    policy::{SMALL_FILE_BYTES, SMALL_FILE_ROWS},
    statistics,
};
use crate::platform::cpu;

pub const GROUP_ROWS: usize = 128 << 10;
const GROUP_BYTES: usize = 24 << 20;
/// What the encoders of even an empty file take.
pub const WRITER_BYTES: usize = 256 << 10;
/// The least that S3 takes.
const PART_BYTES: usize = 5 << 20;
/// What Parquet's writer may still hold of the row group before.
const BUFFERED_BYTES: usize = 8 << 10;
const ROWS_AT_ONCE: usize = 8192;
/// A batch whose values average this size gets no statistics, dictionary or compression, each of which would
/// make whole copies. A chunked row is a batch of its own.
const HUGE_BYTES: usize = 32 << 20;

/// A look-up reads one row group in a hundred in vain, for 10 bits a key.
const FALSE_MATCHES: f64 = 0.01;

/// Where a file belongs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Partition {
    pub spec_id: i32,
    pub values: Struct,
}

pub fn properties() -> WriterPropertiesBuilder {
    WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default()))
}

pub fn options(properties: WriterPropertiesBuilder) -> ArrowWriterOptions {
    ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true)
}

/// Where and how a table's data files are written.
pub struct Destination {
    pub files: Files,
    pub names: Names,
    pub layout: Arc<Layout>,
    pub group_bytes: usize,
    /// Any change to a file will write it again.
    pub keeps_files_small: bool,
}

/// What differs between the files of one table.
#[derive(Clone, Copy)]
pub struct Style {
    pub group_rows: usize,
    /// The order that the rows come in.
    pub sort_order_id: Option<i32>,
    /// Bloom filters, for the key columns whose bounds would rule out no row group.
    pub has_filters: bool,
}

impl Default for Style {
    fn default() -> Self {
        Self { group_rows: GROUP_ROWS, sort_order_id: None, has_filters: false }
    }
}

/// A row group on the pool.
struct Encoding {
    /// What its rows take.
    bytes: usize,
    chunks: BoxFuture<'static, Result<Vec<Vec<ArrowColumnChunk>>>>,
}

struct DataWriter {
    style: Style,
    /// For all the rows that it holds.
    most_bytes: usize,
    /// Its size decides where it ends, so no row group may wait to be written.
    is_kept_small: bool,
    schema: SchemaRef,
    rows: usize,
    layout: Arc<Layout>,
    location: String,
    upload: BufWriter,
    file: SerializedFileWriter<Vec<u8>>,
    columns: ArrowRowGroupWriterFactory,
    pending: Vec<RecordBatch>,
    pending_size: (usize, usize),
    encoding: VecDeque<Encoding>,
    nan_counts: HashMap<i32, u64>,
    uploaded_bytes: usize,
}

impl DataWriter {
    /// `sample` is typical of the rows to come.
    fn new(to: &Destination, style: Style, sample: &RecordBatch) -> Result<Self> {
        let Destination { files, names, layout, group_bytes, .. } = to;
        let schema = sample.schema();
        let mut properties =
            properties().set_statistics_enabled(EnabledStatistics::Chunk).set_offset_index_disabled(true);
        for ((id, field), column) in layout.all.ids.iter().zip(schema.fields()).zip(sample.columns()) {
            let path = ColumnPath::new(vec![field.name().clone()]);
            let repeats = statistics::repeats(column);
            properties = properties.set_column_dictionary_enabled(path.clone(), repeats);
            if style.has_filters && layout.is_in_key(*id) && !repeats && statistics::is_scattered(column) {
                properties = properties
                    .set_column_bloom_filter_fpp(path.clone(), FALSE_MATCHES)
                    .set_column_bloom_filter_ndv(path, style.group_rows as u64);
            }
        }
        let writer = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options(properties))?;
        let (file, columns) = writer.into_serialized_writer()?;
        let location = names.next("data", ".parquet");
        let upload = BufWriter::with_capacity(files.store.clone(), files.path(&location)?, PART_BYTES)
            .with_max_concurrency(2);
        let (layout, pending, nan_counts) = (layout.clone(), Vec::new(), HashMap::new());
        Ok(Self {
            style,
            schema,
            rows: 0,
            most_bytes: *group_bytes,
            is_kept_small: to.keeps_files_small,
            layout,
            location,
            upload,
            file,
            columns,
            pending,
            pending_size: (0, 0),
            encoding: VecDeque::new(),
            nan_counts,
            uploaded_bytes: 0,
        })
    }

    fn has_room_for(&self, rows: &RecordBatch) -> bool {
        let fits = (self.rows + rows.num_rows()) as u64 <= SMALL_FILE_ROWS;
        !self.is_kept_small || self.rows == 0 || (fits && (self.uploaded_bytes as u64) < SMALL_FILE_BYTES)
    }

    async fn write(&mut self, rows: RecordBatch) -> Result<()> {
        statistics::count_nans(&self.layout.all.ids, &rows, &mut self.nan_counts);
        self.pending_size =
            (self.pending_size.0 + rows.num_rows(), self.pending_size.1 + rows.get_array_memory_size());
        self.rows += rows.num_rows();
        self.pending.push(rows);
        let (rows, bytes) = self.pending_size;
        if rows >= self.style.group_rows || bytes >= GROUP_BYTES.min(self.most_bytes) {
            self.begin_group()?;
            // The next group is likely to be as large.
            let room = if self.is_kept_small { 0 } else { self.most_bytes.saturating_sub(bytes) };
            self.write_groups(room).await?;
        }
        Ok(())
    }

    fn begin_group(&mut self) -> Result<()> {
        let batches = Arc::new(std::mem::take(&mut self.pending));
        let (rows, bytes) = std::mem::take(&mut self.pending_size);
        if rows == 0 {
            return Ok(());
        }
        let writers = self.column_writers(&batches)?;
        let per_task = if rows < cpu::PARALLEL_ROWS { writers.len() } else { 1 };
        let mut writers = writers.into_iter().enumerate();
        let tasks: Vec<Vec<_>> = std::iter::from_fn(|| {
            Some(writers.by_ref().take(per_task).collect::<Vec<_>>()).filter(|t| !t.is_empty())
        })
        .collect();
        let encoding = tasks.into_iter().map(move |task| {
            let batches = batches.clone();
            cpu::spawn(move || {
                task.into_iter().map(|(at, writer)| encode(&batches, at, writer)).collect::<Result<Vec<_>>>()
            })
        });
        self.encoding
            .push_back(Encoding { bytes, chunks: try_join_all(encoding.collect::<Vec<_>>()).boxed() });
        Ok(())
    }

    /// Waits for row groups until those that are left take less than `room`.
    async fn write_groups(&mut self, room: usize) -> Result<()> {
        while self.encoding.iter().map(|group| group.bytes).sum::<usize>() >= room
            && let Some(Encoding { chunks, .. }) = self.encoding.pop_front()
        {
            let chunks = chunks.await?;
            let bytes: u64 = chunks.iter().flatten().map(|chunk| chunk.close().bytes_written).sum();
            self.file.inner_mut().reserve(bytes as usize + BUFFERED_BYTES);
            let mut group = self.file.next_row_group()?;
            chunks.into_iter().flatten().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
            group.close()?;
            self.upload().await?;
        }
        Ok(())
    }

    fn column_writers(&self, batches: &[RecordBatch]) -> Result<Vec<ArrowColumnWriter>> {
        let (schema, group) = (&self.schema, self.file.flushed_row_groups().len() + self.encoding.len());
        let mut writers = self.columns.create_column_writers(group)?;
        for (at, writer) in writers.iter_mut().enumerate() {
            let is_huge =
                |rows: &RecordBatch| rows.column(at).get_buffer_memory_size() / rows.num_rows() > HUGE_BYTES;
            if batches.iter().any(is_huge) {
                let frugal = WriterProperties::builder()
                    .set_statistics_enabled(EnabledStatistics::None)
                    .set_dictionary_enabled(false);
                let options = options(frugal.set_offset_index_disabled(true));
                let (_, columns) = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options)?
                    .into_serialized_writer()?;
                *writer = columns.create_column_writers(group)?.swap_remove(at);
            }
        }
        Ok(writers)
    }

    async fn upload(&mut self) -> Result<()> {
        let bytes = std::mem::take(self.file.inner_mut());
        self.uploaded_bytes += bytes.len();
        self.upload.put(bytes.into()).await.map_err(|error| anyhow!("cannot write a data file: {error}"))
    }

    async fn finish(mut self, partition: &Partition) -> Result<DataFile> {
        self.begin_group()?;
        self.write_groups(0).await?;
        let footer = self.file.finish()?;
        self.upload().await?;
        self.upload.shutdown().await.map_err(|error| anyhow!("cannot write a data file: {error}"))?;
        let mut file = describe(DataContentType::Data, self.location, self.uploaded_bytes, partition);
        statistics::fill(&mut file, &self.layout.schema, &footer);
        if let Some(id) = self.style.sort_order_id {
            file.sort_order_id(id);
        }
        Ok(file.nan_value_counts(self.nan_counts).build()?)
    }
}

fn encode(batches: &[RecordBatch], column: usize, mut writer: ArrowColumnWriter) -> Result<ArrowColumnChunk> {
    for batch in batches {
        for leaf in compute_leaves(batch.schema_ref().field(column), batch.column(column))? {
            writer.write(&leaf)?;
        }
    }
    Ok(writer.close()?)
}

pub fn describe(
    content: DataContentType,
    location: String,
    bytes: usize,
    partition: &Partition,
) -> DataFileBuilder {
    let mut file = DataFileBuilder::default();
    file.content(content)
        .file_path(location)
        .file_format(DataFileFormat::Parquet)
        .file_size_in_bytes(bytes as u64);
    file.partition(partition.values.clone()).partition_spec_id(partition.spec_id);
    file
}

/// The new data files of a partition, and which of the rows given are in them, counted over all their batches.
pub struct Written {
    pub files: Vec<DataFile>,
    pub rows: Vec<u32>,
}

/// Writes the files of each partition, few at a time however many there are.
pub async fn partitioned(
    to: &Destination,
    spec: &PartitionSpec,
    batches: impl Iterator<Item = Result<RecordBatch>>,
) -> Result<Vec<Written>> {
    let partition = |values| Partition { spec_id: spec.spec_id(), values };
    let mut batches = batches.peekable();
    let only = match batches.peek() {
        _ if spec.is_unpartitioned() => Some(spec.fields().iter().map(|_| None).collect()),
        Some(Ok(first)) if to.layout.partitions_by_load_time(spec) => {
            by_partition(&to.layout, spec, &[first.slice(0, 1)])?.into_keys().next()
        }
        _ => None,
    };
    if let Some(values) = only {
        let files = data_files(to, &partition(values), Style::default(), stream::iter(batches)).await?;
        let rows = files.iter().map(DataFile::record_count).sum::<u64>();
        return Ok(vec![Written { files, rows: (0..rows as u32).collect() }]);
    }
    let batches = cpu::in_place(|| batches.collect::<Result<Vec<_>>>())?;
    let partitions = cpu::in_place(|| by_partition(&to.layout, spec, &batches))?;
    let batches: Vec<_> = batches.iter().collect();
    let mut writing = Vec::new();
    for (values, (rows, places)) in partitions {
        let (partition, batches) = (partition(values), &batches);
        writing.push(async move {
            let gathered = stream::iter(gather(batches, &places));
            anyhow::Ok(Written { files: data_files(to, &partition, Style::default(), gathered).await?, rows })
        });
    }
    stream::iter(writing).buffer_unordered(8).try_collect().await
}

fn gather<'a>(
    batches: &'a [&'a RecordBatch],
    places: &'a [(usize, usize)],
) -> impl Iterator<Item = Result<RecordBatch>> + Send + 'a {
    places.chunks(ROWS_AT_ONCE).map(|places| Ok(interleave_record_batch(batches, places)?))
}

/// Writes the rows in their order: as one file, unless there are none or files are kept small. Each batch is
/// asked for only when it is needed.
pub async fn data_files(
    to: &Destination,
    partition: &Partition,
    style: Style,
    batches: impl Stream<Item = Result<RecordBatch>>,
) -> Result<Vec<DataFile>> {
    let mut batches = pin!(batches.try_filter(|batch| ready(batch.num_rows() > 0)));
    let mut files = Vec::new();
    let mut next = batches.try_next().await?;
    while let Some(first) = &next {
        let mut writer = DataWriter::new(to, style, first)?;
        while let Some(batch) = next.take_if(|batch| writer.has_room_for(batch)) {
            writer.write(batch).await?;
            next = batches.try_next().await?;
        }
        files.push(writer.finish(partition).await?);
    }
    Ok(files)
}
