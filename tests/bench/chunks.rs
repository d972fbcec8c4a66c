//! Rows so large that DSQL sends them in pieces.

use rand::{
    SeedableRng,
    distr::{Alphanumeric, SampleString},
    rngs::SmallRng,
};
use serde_json::json;

use crate::process::Folder;

const ROWS: u64 = 3;
const ROW_BYTES: usize = 100_000_000;
const FRAGMENT_BYTES: usize = 9_000_000;

fn pieces(id: u64) -> Vec<String> {
    let note = Alphanumeric.sample_string(&mut SmallRng::seed_from_u64(id), ROW_BYTES);
    let image = json!({"id": id, "quantity": 1, "note": note}).to_string();
    let fragments = image.as_bytes().chunks(FRAGMENT_BYTES).map(|part| str::from_utf8(part).unwrap());
    let chunk = format!("c{id}");
    let checksum = crc32c::crc32c(image.as_bytes()).to_string();
    let chunked =
        json!({"after": {"chunk_id": chunk, "total_fragments": fragments.len(), "crc32c": checksum}});
    let source = json!({"ts_ns": 1, "schema": "public", "table": "t"});
    let main = json!({"type": "chunked", "op": "c", "chunked": chunked, "source": source});
    let fragment =
        |(index, data)| json!({"type": "fragment", "chunk_id": chunk, "index": index, "data": data});
    [main].into_iter().chain(fragments.enumerate().map(fragment)).map(|record| record.to_string()).collect()
}

pub fn huge_rows() {
    let folder = Folder::new("CREATE TABLE t (id bigint PRIMARY KEY, quantity integer, note text)");
    folder.feed(&mut (0..ROWS).flat_map(pieces), usize::MAX);
    println!("three chunked rows of 100 MB: {}", folder.start("run --until-caught-up", "").finish());
    assert_eq!(folder.peer("check")["tally"], json!([ROWS, ROWS, ROWS]));
}
