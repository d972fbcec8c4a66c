//! Writes and reads format v3's deletion vectors, many to a Puffin file. The `iceberg` crate has no writer
//! for them, keeps its reader private, and does not say where in a file it has put a blob.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{DataContentType, DataFile, DataFileFormat};
use roaring::{RoaringBitmap, RoaringTreemap};
use serde_json::json;

use super::{Deletion, UNDATED, dated_ending, since_by_name};
use crate::{
    platform::cpu,
    sink::iceberg::{
        files::{Files, Names},
        inventory::Entry,
        write::{self, Partition},
    },
};

const FILE_MAGIC: &[u8] = b"PFA1";
const VECTOR_MAGIC: &[u8] = &[0xD1, 0xD3, 0x39, 0x64];
/// The reserved field `_pos`, which is what a vector is said to be computed for.
const ROW_POSITION_ID: i32 = i32::MAX - 2;
/// A file is read whole for as long as one of its vectors is in use.
const FILE_BYTES: usize = 2 << 20;
const WRITES_AT_ONCE: usize = 4;

/// Every deleted row of one data file.
pub struct Vector {
    pub target: String,
    pub partition: Partition,
    pub rows: Arc<RoaringBitmap>,
    pub since: i64,
}

/// Returns what a manifest is to say of each vector. They must be in the order of their `since`. Only a file's name
/// keeps that, so vectors share a file only if they are of the same `period`.
pub async fn write(
    files: &Files,
    names: &Names,
    vectors: &[Vector],
    period: Duration,
) -> Result<Vec<DataFile>> {
    let period_of = |vector: &Vector| vector.since / period.as_secs().max(1) as i64;
    let mut writes = Vec::new();
    for mut rest in vectors.chunk_by(|a, b| period_of(a) == period_of(b)) {
        while !rest.is_empty() {
            let mut bytes = 0;
            let fitting = rest.iter().take_while(|vector| {
                bytes += vector.rows.serialized_size();
                bytes <= FILE_BYTES
            });
            let (first, others) = rest.split_at(fitting.count().max(1));
            writes.push(write_file(files, names, first));
            rest = others;
        }
    }
    stream::iter(writes).buffered(WRITES_AT_ONCE).try_concat().await
}

/// The blobs go from the shortest to the longest, with a spare byte between two of one length. DuckDB 1.5 extends a
/// read by up to its own length, and takes any other blob that it has fetched that way for the first.
async fn write_file(files: &Files, names: &Names, vectors: &[Vector]) -> Result<Vec<DataFile>> {
    let encoded = vectors.iter().enumerate().map(|(at, vector)| Ok((at, encode(&vector.rows)?)));
    let mut encoded = encoded.collect::<Result<Vec<_>>>()?;
    encoded.sort_by_key(|(_, blob)| blob.len());
    let mut bytes = FILE_MAGIC.to_vec();
    let mut blobs = Vec::new();
    let mut places = vec![(0, 0); vectors.len()];
    let mut last_length = 0;
    for (at, blob) in encoded {
        if std::mem::replace(&mut last_length, blob.len()) == blob.len() {
            bytes.push(0);
        }
        let vector = &vectors[at];
        blobs.push(json!({
            "type": "deletion-vector-v1", "fields": [ROW_POSITION_ID], "snapshot-id": -1, "sequence-number": -1,
            "offset": bytes.len(), "length": blob.len(),
            "properties": {
                "referenced-data-file": vector.target,
                "cardinality": vector.rows.len().to_string(),
            },
        }));
        places[at] = (bytes.len() as i64, blob.len() as i64);
        bytes.extend(blob);
    }
    let creator = concat!("dsql-mirror ", env!("CARGO_PKG_VERSION"));
    let footer = json!({"blobs": blobs, "properties": {"created-by": creator}}).to_string();
    let (footer_length, no_flags) = ((footer.len() as u32).to_le_bytes(), [0; 4]);
    bytes.extend([FILE_MAGIC, footer.as_bytes(), &footer_length, &no_flags, FILE_MAGIC].concat());

    let since = vectors.iter().map(|vector| vector.since).min().unwrap_or(UNDATED);
    let location = names.next("data", &dated_ending(since, "puffin"));
    let size = bytes.len();
    files.put(&location, bytes.into()).await?;
    let described = vectors.iter().zip(places).map(|(vector, (offset, length))| {
        let mut file =
            write::describe(DataContentType::PositionDeletes, location.clone(), size, &vector.partition);
        file.file_format(DataFileFormat::Puffin).record_count(vector.rows.len());
        file.content_offset(Some(offset)).content_size_in_bytes(Some(length));
        Ok(file.referenced_data_file(Some(vector.target.clone())).build()?)
    });
    described.collect()
}

fn encode(rows: &RoaringBitmap) -> Result<Vec<u8>> {
    let mut body = VECTOR_MAGIC.to_vec();
    RoaringTreemap::from_bitmaps([(0, rows.clone())]).serialize_into(&mut body)?;
    Ok([&(body.len() as u32).to_be_bytes()[..], &body, &checksum(&body)].concat())
}

fn decode(blob: &[u8]) -> Result<RoaringBitmap> {
    let (length, rest) = blob.split_first_chunk().context("a vector is cut short")?;
    let (body, sum) = rest.split_last_chunk().context("a vector is cut short")?;
    ensure!(
        u32::from_be_bytes(*length) as usize == body.len() && *sum == checksum(body),
        "a vector does not match its length or its checksum"
    );
    let all = RoaringTreemap::deserialize_from(body.strip_prefix(VECTOR_MAGIC).context("it is no vector")?)?;
    ensure!(all.max().is_none_or(|last| last <= u32::MAX.into()), "a vector names a row past any file's end");
    Ok(all.bitmaps().find(|(high, _)| *high == 0).map(|(_, rows)| rows.clone()).unwrap_or_default())
}

/// CRC-32, and not the CRC-32C of DSQL's chunks.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum().to_be_bytes()
}

/// The entries are all in one file. Each vector comes after the location of its data file.
pub async fn read(files: &Files, entries: Vec<Arc<Entry>>) -> Result<Vec<(String, Deletion)>> {
    let Some(location) = entries.first().map(|entry| entry.file.file_path().to_owned()) else {
        return Ok(Vec::new());
    };
    let bytes = files.get(&location).await?;
    let since = since_by_name(&location).unwrap_or(UNDATED);
    let decoded = cpu::spawn(move || {
        let deletions = entries.into_iter().map(|entry| {
            let file = &entry.file;
            let target = file.referenced_data_file().context("a vector names no data file")?;
            let (offset, length) =
                file.content_offset().zip(file.content_size_in_bytes()).context("a vector has no place")?;
            let blob = bytes.get(offset as usize..).and_then(|rest| rest.get(..length as usize));
            let rows = Arc::new(decode(blob.context("it is cut short")?)?);
            Ok((target, Deletion { entry, rows, since }))
        });
        deletions.collect::<Result<_>>()
    });
    decoded.await.with_context(|| format!("cannot read {location}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vector_comes_back_and_any_damage_to_it_is_an_error() {
        let rows = RoaringBitmap::from_iter([0, 7, 70_000]);
        let blob = encode(&rows).unwrap();
        assert_eq!(decode(&blob).unwrap(), rows);
        for at in 0..blob.len() {
            let mut damaged = blob.clone();
            damaged[at] ^= 1;
            assert!(decode(&damaged).is_err() && decode(&blob[..at]).is_err(), "byte {at}");
        }
    }
}
