//! Writes and reads position delete files. Each of ours names one data file.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use anyhow::{Context, Result};
use arrow_array::{cast::AsArray, types::Int64Type};
use arrow_schema::{DataType, Field, Schema};
use bytes::Bytes;
use iceberg::spec::{DataContentType, DataFile, Datum};
use parquet::{
    arrow::{
        ArrowWriter, PARQUET_FIELD_ID_META_KEY, ProjectionMask, arrow_reader::ParquetRecordBatchReaderBuilder,
    },
    basic::Encoding,
    column::{
        page::{CompressedPage, Page, PageWriter},
        writer::ColumnCloseResult,
    },
    data_type,
    file::{
        metadata::ColumnChunkMetaData,
        properties::EnabledStatistics,
        writer::{SerializedPageWriter, TrackedWrite},
    },
    schema::types::ColumnDescPtr,
};
use roaring::RoaringBitmap;

use super::dated_ending;
use crate::{
    platform::cpu,
    sink::iceberg::{
        files::{Files, Names},
        inventory::Data,
        read, write,
    },
};

const FILE_PATH_ID: i32 = 2_147_483_546;
const POSITION_ID: i32 = 2_147_483_545;
const ROWS_AT_ONCE: usize = 1024;

pub async fn write(
    files: &Files,
    names: &Names,
    of: &Data,
    rows: Arc<RoaringBitmap>,
    since: i64,
) -> Result<DataFile> {
    let target = of.path();
    let (path, count) = (target.to_owned(), rows.len());
    let bytes = cpu::spawn(move || encode(&path, &rows)).await?;
    let location = names.next("data", &dated_ending(since, "parquet"));
    let mut file =
        write::describe(DataContentType::PositionDeletes, location.clone(), bytes.len(), &of.partition());
    files.put(&location, bytes.into()).await?;
    // Readers match a delete file to its data file by these bounds, so they are never shortened.
    let bounds = HashMap::from([(FILE_PATH_ID, Datum::string(target))]);
    file.record_count(count).lower_bounds(bounds.clone()).upper_bounds(bounds);
    file.value_counts([(FILE_PATH_ID, count)].into()).null_value_counts([(FILE_PATH_ID, 0)].into());
    Ok(file.referenced_data_file(Some(target.into())).build()?)
}

fn encode(target: &str, rows: &RoaringBitmap) -> Result<Vec<u8>> {
    let field = |name, kind, id: i32| {
        Field::new(name, kind, false)
            .with_metadata([(PARQUET_FIELD_ID_META_KEY.into(), id.to_string())].into())
    };
    let fields =
        [field("file_path", DataType::Utf8, FILE_PATH_ID), field("pos", DataType::Int64, POSITION_ID)];
    let schema = Arc::new(Schema::new(fields.to_vec()));
    let properties =
        write::properties().set_statistics_enabled(EnabledStatistics::None).set_dictionary_enabled(false);
    let options = write::options(properties.set_offset_index_disabled(true));
    let (mut file, _) =
        ArrowWriter::try_new_with_options(Vec::new(), schema, options)?.into_serialized_writer()?;
    let path_column = file.schema_descr().column(0);
    let mut rows = rows.iter().map(i64::from);
    while rows.len() > 0 {
        let positions = Vec::from_iter(rows.by_ref().take(write::GROUP_ROWS));
        let mut group = file.next_row_group()?;
        let (paths, description) = repeated(path_column.clone(), target, positions.len() as u32)?;
        group.append_column(&paths, description)?;
        let mut column = group.next_column()?.expect("the schema has positions");
        column.typed::<data_type::Int64Type>().write_batch(&positions, None, None)?;
        column.close()?;
        group.close()?;
    }
    Ok(file.into_inner()?)
}

/// A column that has the same text in every row. Parquet's own writer would look it up for each.
fn repeated(column: ColumnDescPtr, text: &str, rows: u32) -> Result<(Bytes, ColumnCloseResult)> {
    let dictionary = Page::DictionaryPage {
        buf: [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat().into(),
        num_values: 1,
        encoding: Encoding::PLAIN,
        is_sorted: false,
    };
    // Indices of one bit, and then a run: twice its length as a varint, and the index.
    let mut run = vec![1];
    let mut header = rows << 1;
    while header >= 0x80 {
        run.push(header as u8 | 0x80);
        header >>= 7;
    }
    run.extend([header as u8, 0]);
    let indices = Page::DataPage {
        buf: run.into(),
        num_values: rows,
        encoding: Encoding::RLE_DICTIONARY,
        def_level_encoding: Encoding::RLE,
        rep_level_encoding: Encoding::RLE,
        statistics: None,
    };
    let mut bytes = TrackedWrite::new(Vec::new());
    let mut pages = SerializedPageWriter::new(&mut bytes);
    let mut write = |page: Page| {
        let size = page.buffer().len();
        pages.write_page(CompressedPage::new(page, size))
    };
    write(dictionary)?;
    let data_offset = write(indices)?.offset;
    let bytes = Bytes::from(bytes.into_inner()?);
    let metadata = ColumnChunkMetaData::builder(column)
        .set_encodings(vec![Encoding::PLAIN, Encoding::RLE, Encoding::RLE_DICTIONARY])
        .set_num_values(rows.into())
        .set_dictionary_page_offset(Some(0))
        .set_data_page_offset(data_offset as i64)
        .set_total_compressed_size(bytes.len() as i64)
        .set_total_uncompressed_size(bytes.len() as i64)
        .build()?;
    let description = ColumnCloseResult {
        bytes_written: bytes.len() as u64,
        rows_written: rows.into(),
        metadata,
        bloom_filter: None,
        column_index: None,
        offset_index: None,
    };
    Ok((bytes, description))
}

/// The rows that a delete file names, by data file.
pub async fn read(files: &Files, file: &DataFile) -> Result<BTreeMap<String, RoaringBitmap>> {
    let (bytes, target) = (files.get(file.file_path()).await?, file.referenced_data_file());
    let decoded = cpu::spawn(move || decode(bytes, target)).await;
    decoded.with_context(|| format!("cannot read {}", file.file_path()))
}

/// With a `target`, the paths are all that one and need no reading.
fn decode(bytes: Bytes, target: Option<String>) -> Result<BTreeMap<String, RoaringBitmap>> {
    let reader = ParquetRecordBatchReaderBuilder::try_new_with_options(bytes, read::options())?;
    let columns = if target.is_some() { &["pos"][..] } else { &["file_path", "pos"] };
    let columns = ProjectionMask::columns(reader.parquet_schema(), columns.iter().copied());
    let mut by_file: BTreeMap<String, RoaringBitmap> = BTreeMap::new();
    for batch in reader.with_projection(columns).with_batch_size(ROWS_AT_ONCE).build()? {
        let batch = batch?;
        let rows = batch.column_by_name("pos").and_then(|column| column.as_primitive_opt::<Int64Type>());
        let rows = rows.context("it lacks pos")?.values().iter().map(|&row| row as u32);
        if let Some(target) = &target {
            by_file.entry(target.clone()).or_default().extend(rows);
            continue;
        }
        let paths = batch.column_by_name("file_path").and_then(|column| column.as_string_opt::<i32>());
        let pairs: Vec<_> = paths.context("it lacks file_path")?.iter().zip(rows).collect();
        for run in pairs.chunk_by(|a, b| a.0 == b.0) {
            let rows = run.iter().map(|(_, row)| *row);
            by_file.entry(run[0].0.unwrap_or_default().to_owned()).or_default().extend(rows);
        }
    }
    Ok(by_file)
}
