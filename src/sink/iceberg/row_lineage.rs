//! Format v3's row ids. A new row's id follows from its place, and that from numbers which a snapshot gives
//! its manifests and they their files. A row that moves takes its id along, in a column.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, Int64Array, cast::AsArray, types::Int64Type};
use arrow_schema::{DataType, Field};
use iceberg::{
    metadata_columns::{
        RESERVED_COL_NAME_LAST_UPDATED_SEQUENCE_NUMBER, RESERVED_COL_NAME_ROW_ID,
        RESERVED_FIELD_ID_LAST_UPDATED_SEQUENCE_NUMBER as LAST_UPDATED, RESERVED_FIELD_ID_ROW_ID as ROW_ID,
    },
    spec::{DataFile, DataFileBuilder, ManifestContentType, TableMetadata},
};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use super::inventory::{Entry, Manifest};

/// They follow the table's own in a data file.
pub const COLUMNS: [(i32, &str); 2] =
    [(ROW_ID, RESERVED_COL_NAME_ROW_ID), (LAST_UPDATED, RESERVED_COL_NAME_LAST_UPDATED_SEQUENCE_NUMBER)];

pub fn fields() -> [Field; 2] {
    COLUMNS.map(|(id, name)| {
        let metadata = [(PARQUET_FIELD_ID_META_KEY.into(), id.to_string())];
        Field::new(name, DataType::Int64, true).with_metadata(metadata.into())
    })
}

/// It is for the catalog to keep count, but not every one does.
pub fn next_row_id(table: &TableMetadata) -> u64 {
    let last_range = table.current_snapshot().and_then(|snapshot| snapshot.row_range());
    table.next_row_id().max(last_range.map_or(0, |(first, rows)| first + rows))
}

/// Numbers the data manifests that have no number yet, from `first` on. Returns how many ids they have taken.
pub fn assign(manifests: &mut [Arc<Manifest>], first: u64) -> Result<u64> {
    let mut taken = 0;
    for manifest in manifests {
        if manifest.file.content == ManifestContentType::Data && manifest.file.first_row_id.is_none() {
            let mut numbered = Manifest { file: manifest.file.clone(), entries: manifest.entries.clone() };
            numbered.file.first_row_id = Some(first + taken);
            taken += inherit(&mut numbered)?;
            *manifest = Arc::new(numbered);
        }
    }
    Ok(taken)
}

/// Numbers the files that have no number yet, as a reader does. Returns how many ids they have taken.
pub fn inherit(manifest: &mut Manifest) -> Result<u64> {
    let is_data = manifest.file.content == ManifestContentType::Data;
    let Some(first) = manifest.file.first_row_id.filter(|_| is_data) else { return Ok(0) };
    let mut taken = 0;
    for entry in manifest.entries.iter_mut().filter(|entry| entry.file.first_row_id().is_none()) {
        let file = numbered(entry, (first + taken) as i64)?;
        taken += file.record_count();
        *entry = Arc::new(Entry { file, ..**entry });
    }
    Ok(taken)
}

/// The crate has no way to change one field.
fn numbered(entry: &Entry, first_row_id: i64) -> Result<DataFile> {
    let file = &entry.file;
    let mut copy = DataFileBuilder::default();
    copy.content(file.content_type())
        .file_path(file.file_path().into())
        .file_format(file.file_format())
        .partition(file.partition().clone())
        .partition_spec_id(entry.spec_id)
        .record_count(file.record_count())
        .file_size_in_bytes(file.file_size_in_bytes())
        .column_sizes(file.column_sizes().clone())
        .value_counts(file.value_counts().clone())
        .null_value_counts(file.null_value_counts().clone())
        .nan_value_counts(file.nan_value_counts().clone())
        .lower_bounds(file.lower_bounds().clone())
        .upper_bounds(file.upper_bounds().clone())
        .key_metadata(file.key_metadata().map(<[u8]>::to_vec))
        .split_offsets(file.split_offsets().map(<[i64]>::to_vec))
        .first_row_id(Some(first_row_id));
    if let Some(id) = file.sort_order_id() {
        copy.sort_order_id(id);
    }
    Ok(copy.build()?)
}

/// Gives a column of lineage the values that these rows of a file inherit. Any other stays as it is.
pub fn fill(id: i32, column: ArrayRef, entry: &Entry, positions: &[u32]) -> ArrayRef {
    let Some(first) = entry.file.first_row_id().filter(|_| id == ROW_ID || id == LAST_UPDATED) else {
        return column;
    };
    let inherited = |position: u32| if id == ROW_ID { first + i64::from(position) } else { entry.sequence };
    let stored = column.as_primitive::<Int64Type>().iter().zip(positions);
    Arc::new(Int64Array::from_iter_values(stored.map(|(value, &at)| value.unwrap_or(inherited(at)))))
}
