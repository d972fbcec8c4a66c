//! What a manifest says of a data file's columns. The `iceberg` crate's own writer passes over
//! a row group whose bound Parquet has shortened, and filtered scans would then lose its rows.

use std::collections::HashMap;

use arrow_array::{
    ArrayRef, RecordBatch,
    cast::AsArray,
    types::{Float32Type, Float64Type},
};
use arrow_schema::DataType;
use hashbrown::HashSet;
use iceberg::spec::{DataFileBuilder, Datum, PrimitiveType, Schema};
use parquet::file::{
    metadata::{ColumnChunkMetaData, ParquetMetaData},
    statistics::Statistics,
};

use crate::model::{Cell, Cells};

/// So many rows of a column are looked at to choose how it is written.
const SAMPLE: usize = 512;

pub fn fill(file: &mut DataFileBuilder, schema: &Schema, footer: &ParquetMetaData) {
    let [mut sizes, mut values, mut nulls] = [(); 3].map(|()| HashMap::new());
    let (mut lower, mut upper) = (HashMap::new(), HashMap::new());
    let null_count = |chunk: &ColumnChunkMetaData| chunk.statistics().and_then(Statistics::null_count_opt);
    for (at, field) in schema.as_struct().fields().iter().enumerate() {
        let chunks = || footer.row_groups().iter().map(|group| group.column(at));
        sizes.insert(field.id, chunks().map(|chunk| chunk.compressed_size() as u64).sum());
        values.insert(field.id, chunks().map(|chunk| chunk.num_values() as u64).sum());
        nulls.extend(chunks().map(null_count).sum::<Option<u64>>().map(|count| (field.id, count)));
        let with_values = chunks().filter(|chunk| null_count(chunk) != Some(chunk.num_values() as u64));
        let bounds =
            with_values.map(|chunk| bounds(chunk.statistics()?, field.field_type.as_primitive_type()?));
        // One row group without bounds leaves the file without them.
        let (lows, highs): (Vec<_>, Vec<_>) = bounds.collect::<Option<_>>().unwrap_or_default();
        lower.extend(lows.into_iter().reduce(|a, b| if b < a { b } else { a }).map(|low| (field.id, low)));
        upper.extend(highs.into_iter().reduce(|a, b| if b > a { b } else { a }).map(|high| (field.id, high)));
    }
    file.record_count(footer.file_metadata().num_rows() as u64).column_sizes(sizes).value_counts(values);
    file.null_value_counts(nulls).lower_bounds(lower).upper_bounds(upper);
    file.split_offsets(footer.row_groups().iter().map(|group| group.file_offset()).collect());
}

/// Parquet shortens long text to bounds that still hold, which is all that Iceberg asks.
pub fn bounds(statistics: &Statistics, kind: &PrimitiveType) -> Option<(Datum, Datum)> {
    let datum = |bytes: &[u8]| {
        // Parquet keeps a small decimal as a little-endian integer; Iceberg's are big-endian.
        let is_reversed = matches!(
            (kind, statistics),
            (PrimitiveType::Decimal { .. }, Statistics::Int32(_) | Statistics::Int64(_))
        );
        let bytes: Vec<_> = if is_reversed { bytes.iter().rev().copied().collect() } else { bytes.to_vec() };
        Datum::try_from_bytes(&bytes, kind.clone()).ok().filter(|datum| !datum.is_nan() && bytes.len() <= 256)
    };
    datum(statistics.min_bytes_opt()?).zip(datum(statistics.max_bytes_opt()?))
}

pub fn count_nans(ids: &[i32], rows: &RecordBatch, counts: &mut HashMap<i32, u64>) {
    for (id, column) in ids.iter().zip(rows.columns()) {
        let nans = match column.data_type() {
            DataType::Float32 => {
                column.as_primitive::<Float32Type>().iter().flatten().filter(|v| v.is_nan()).count()
            }
            DataType::Float64 => {
                column.as_primitive::<Float64Type>().iter().flatten().filter(|v| v.is_nan()).count()
            }
            _ => continue,
        };
        *counts.entry(*id).or_default() += nans as u64;
    }
}

/// Whether a dictionary is worth building for a column that starts like this.
pub fn repeats(column: &ArrayRef) -> bool {
    if !matches!(column.data_type(), DataType::Utf8 | DataType::Int32 | DataType::Int64 | DataType::Date32) {
        return false;
    }
    let (cells, mut seen, mut values) = (Cells::of(column), HashSet::with_capacity(SAMPLE), 0);
    for row in 0..column.len().min(SAMPLE) {
        match cells.get(row) {
            Cell::Int(number) => seen.insert((number, "".into())),
            Cell::Text(text) if text.len() < 1024 => seen.insert((0, text)),
            _ => continue,
        };
        values += 1;
    }
    seen.len() * 4 <= values * 3
}

/// Whether a column that starts like this holds text or integers in no order.
pub fn is_scattered(column: &ArrayRef) -> bool {
    let cells = Cells::of(column);
    let falls = (1..column.len().min(SAMPLE)).filter(|&row| match (cells.get(row - 1), cells.get(row)) {
        (Cell::Int(before), Cell::Int(after)) => after < before,
        (Cell::Text(before), Cell::Text(after)) => after < before,
        _ => false,
    });
    falls.count() * 4 > column.len().min(SAMPLE)
}
