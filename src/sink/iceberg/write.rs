//! Writes data files, a column to a core, and position delete files.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Result, anyhow};
use arrow_array::{DictionaryArray, Int32Array, Int64Array, RecordBatch, StringArray};
use arrow_schema::{DataType, Field};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use iceberg::spec::{
    DataContentType, DataFile, DataFileBuilder, DataFileFormat, Datum, PartitionSpec, Struct,
};
use object_store::buffered::BufWriter;
use parquet::{
    arrow::{
        ArrowWriter, PARQUET_FIELD_ID_META_KEY,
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
};
use roaring::RoaringBitmap;
use tokio::io::AsyncWriteExt;

use super::{
    files::{Files, Names},
    layout::Layout,
    partition::by_partition,
    statistics,
};
use crate::platform::cpu;

const GROUP_ROWS: usize = 128 << 10;
const GROUP_BYTES: usize = 24 << 20;
/// Fewer rows are not worth a thread for each column.
const PARALLEL_ROWS: usize = 8192;
const PART_BYTES: usize = 8 << 20;
const FILE_PATH_ID: i32 = 2_147_483_546;
const POSITION_ID: i32 = 2_147_483_545;

/// Where a file belongs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Partition {
    pub spec_id: i32,
    pub values: Struct,
}

fn properties() -> WriterPropertiesBuilder {
    WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default()))
}

fn options(properties: WriterPropertiesBuilder) -> ArrowWriterOptions {
    ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true)
}

pub struct DataWriter {
    layout: Arc<Layout>,
    location: String,
    upload: BufWriter,
    file: SerializedFileWriter<Vec<u8>>,
    columns: ArrowRowGroupWriterFactory,
    pending: Vec<RecordBatch>,
    pending_size: (usize, usize),
    nan_counts: HashMap<i32, u64>,
    uploaded_bytes: usize,
}

impl DataWriter {
    /// `sample` is typical of the rows to come.
    pub fn new(files: &Files, names: &Names, layout: &Arc<Layout>, sample: &RecordBatch) -> Result<Self> {
        let mut properties =
            properties().set_statistics_enabled(EnabledStatistics::Chunk).set_offset_index_disabled(true);
        for (field, column) in layout.arrow().fields().iter().zip(sample.columns()) {
            properties = properties.set_column_dictionary_enabled(
                vec![field.name().clone()].into(),
                statistics::repeats(column),
            );
        }
        let writer =
            ArrowWriter::try_new_with_options(Vec::new(), layout.arrow().clone(), options(properties))?;
        let (file, columns) = writer.into_serialized_writer()?;
        let location = names.next("data", ".parquet");
        let upload = BufWriter::with_capacity(files.store.clone(), files.path(&location)?, PART_BYTES)
            .with_max_concurrency(2);
        let (layout, pending, nan_counts) = (layout.clone(), Vec::new(), HashMap::new());
        Ok(Self {
            layout,
            location,
            upload,
            file,
            columns,
            pending,
            pending_size: (0, 0),
            nan_counts,
            uploaded_bytes: 0,
        })
    }

    pub async fn write(&mut self, rows: RecordBatch) -> Result<()> {
        statistics::count_nans(&self.layout.all.ids, &rows, &mut self.nan_counts);
        self.pending_size =
            (self.pending_size.0 + rows.num_rows(), self.pending_size.1 + rows.get_array_memory_size());
        self.pending.push(rows);
        if self.pending_size.0 >= GROUP_ROWS || self.pending_size.1 >= GROUP_BYTES {
            self.write_group().await
        } else {
            Ok(())
        }
    }

    async fn write_group(&mut self) -> Result<()> {
        let (batches, (rows, _)) =
            (Arc::new(std::mem::take(&mut self.pending)), std::mem::take(&mut self.pending_size));
        if rows == 0 {
            return Ok(());
        }
        let writers = self.columns.create_column_writers(self.file.flushed_row_groups().len())?;
        let per_task = if rows < PARALLEL_ROWS { writers.len() } else { 1 };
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
        let chunks = try_join_all(encoding.collect::<Vec<_>>()).await?;
        let mut group = self.file.next_row_group()?;
        chunks.into_iter().flatten().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
        group.close()?;
        self.upload().await
    }

    async fn upload(&mut self) -> Result<()> {
        let bytes = std::mem::take(self.file.inner_mut());
        self.uploaded_bytes += bytes.len();
        self.upload.put(bytes.into()).await.map_err(|error| anyhow!("cannot write a data file: {error}"))
    }

    pub async fn finish(mut self, partition: &Partition) -> Result<DataFile> {
        self.write_group().await?;
        let footer = self.file.finish()?;
        self.upload().await?;
        self.upload.shutdown().await.map_err(|error| anyhow!("cannot write a data file: {error}"))?;
        let mut file = describe(DataContentType::Data, self.location, self.uploaded_bytes, partition);
        statistics::fill(&mut file, &self.layout.schema, &footer);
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

fn describe(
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

/// A new data file, and which of the rows given are in it, counted over all their batches.
pub struct Written {
    pub file: DataFile,
    pub rows: Vec<u32>,
}

/// Writes a file for each partition, few at a time however many there are.
pub async fn data_files(
    files: &Files,
    names: &Names,
    layout: &Arc<Layout>,
    spec: &PartitionSpec,
    batches: Vec<RecordBatch>,
) -> Result<Vec<Written>> {
    let write = async |batches: Vec<RecordBatch>, values: Struct, rows: Vec<u32>| {
        let mut writer = DataWriter::new(files, names, layout, &batches[0])?;
        for batch in batches {
            writer.write(batch).await?;
        }
        anyhow::Ok(Written {
            file: writer.finish(&Partition { spec_id: spec.spec_id(), values }).await?,
            rows,
        })
    };
    if batches.is_empty() {
        return Ok(Vec::new());
    }
    if spec.is_unpartitioned() {
        let rows = (0..batches.iter().map(RecordBatch::num_rows).sum::<usize>() as u32).collect();
        return Ok(vec![write(batches, spec.fields().iter().map(|_| None).collect(), rows).await?]);
    }
    let partitions = cpu::in_place(|| by_partition(layout, spec, &batches))?;
    let batches: Vec<_> = batches.iter().collect();
    let mut writing = Vec::new();
    for (values, (rows, places)) in partitions {
        let (write, batches) = (&write, &batches);
        writing.push(async move {
            write(vec![arrow_select::interleave::interleave_record_batch(batches, &places)?], values, rows)
                .await
        });
    }
    stream::iter(writing).buffer_unordered(8).try_collect().await
}

/// `since` is when the first of these rows was deleted, in seconds. It is kept in the file's name.
pub async fn delete_file(
    files: &Files,
    names: &Names,
    target: &str,
    partition: &Partition,
    rows: Arc<RoaringBitmap>,
    since: i64,
) -> Result<DataFile> {
    let (path, count) = (target.to_owned(), rows.len());
    let bytes = cpu::spawn(move || {
        let field = |name, kind, id: i32| {
            Field::new(name, kind, false)
                .with_metadata([(PARQUET_FIELD_ID_META_KEY.into(), id.to_string())].into())
        };
        let one_path = DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8));
        let fields =
            vec![field("file_path", one_path, FILE_PATH_ID), field("pos", DataType::Int64, POSITION_ID)];
        let paths = DictionaryArray::new(
            Int32Array::from_value(0, count as usize),
            Arc::new(StringArray::from(vec![path])),
        );
        let positions = Int64Array::from_iter_values(rows.iter().map(i64::from));
        let batch = RecordBatch::try_new(
            Arc::new(arrow_schema::Schema::new(fields)),
            vec![Arc::new(paths), Arc::new(positions)],
        )?;
        let properties = properties()
            .set_statistics_enabled(EnabledStatistics::None)
            .set_column_dictionary_enabled("pos".into(), false);
        let mut writer = ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options(properties))?;
        writer.write(&batch)?;
        anyhow::Ok(writer.into_inner()?)
    })
    .await?;
    let location = names.next("data", &format!("-since{since}.deletes.parquet"));
    let mut file = describe(DataContentType::PositionDeletes, location.clone(), bytes.len(), partition);
    files.put(&location, bytes.into()).await?;
    // Readers match a delete file to its data file by these bounds, so they are never shortened.
    let bounds = HashMap::from([(FILE_PATH_ID, Datum::string(target))]);
    file.record_count(count)
        .lower_bounds(bounds.clone())
        .upper_bounds(bounds)
        .referenced_data_file(Some(target.into()));
    Ok(file
        .value_counts([(FILE_PATH_ID, count)].into())
        .null_value_counts([(FILE_PATH_ID, 0)].into())
        .build()?)
}

/// When the first row in a delete file was deleted. Another engine's counts as long ago.
pub fn deleted_since(file: &DataFile) -> i64 {
    let seconds =
        file.file_path().strip_suffix(".deletes.parquet").and_then(|stem| stem.rsplit_once("-since"));
    seconds.and_then(|(_, seconds)| seconds.parse().ok()).unwrap_or(0)
}
