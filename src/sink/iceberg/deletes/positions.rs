//! Writes and reads position delete files. Each of ours names one data file.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray, cast::AsArray, types::Int64Type};
use arrow_schema::{DataType, Field, Schema};
use bytes::Bytes;
use iceberg::spec::{DataContentType, DataFile, Datum};
use parquet::{
    arrow::{
        ArrowWriter, PARQUET_FIELD_ID_META_KEY, ProjectionMask, arrow_reader::ParquetRecordBatchReaderBuilder,
    },
    file::properties::EnabledStatistics,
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
    let properties = write::properties()
        .set_statistics_enabled(EnabledStatistics::None)
        .set_column_dictionary_enabled("pos".into(), false);
    let mut writer =
        ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), write::options(properties))?;
    let paths =
        StringArray::from_iter_values(std::iter::repeat_n(target, ROWS_AT_ONCE.min(rows.len() as usize)));
    let mut rows = rows.iter().map(i64::from).peekable();
    while rows.peek().is_some() {
        let positions = Int64Array::from(rows.by_ref().take(ROWS_AT_ONCE).collect::<Vec<_>>());
        let columns: Vec<ArrayRef> = vec![Arc::new(paths.slice(0, positions.len())), Arc::new(positions)];
        writer.write(&RecordBatch::try_new(schema.clone(), columns)?)?;
    }
    Ok(writer.into_inner()?)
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
