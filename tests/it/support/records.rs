//! Change records, and histories of them with the tables that they must give.

use std::collections::BTreeMap;

use rand::{Rng, SeedableRng, rngs::SmallRng, seq::SliceRandom};
use serde_json::{Value, json};

/// `image` is JSON text, so that numbers keep their spelling.
pub fn change(op: &str, table: &str, version: i64, image: &str) -> String {
    let (schema, table) = table.split_once('.').unwrap_or(("public", table));
    let (before, after) = if op == "d" { (image, "null") } else { ("null", image) };
    let source = json!({"version": "1.0", "ts_ns": version, "txId": version.to_string(), "schema": schema, "table": table});
    format!(r#"{{"type":"full","op":"{op}","before":{before},"after":{after},"source":{source},"ts_ns":1}}"#)
}

pub fn upsert(id: i64, version: i64) -> String {
    upsert_in("t", id, version)
}

/// For a table shaped like `t`.
pub fn upsert_in(table: &str, id: i64, version: i64) -> String {
    change("u", table, version, &json!({"id": id, "note": format!("v{version}")}).to_string())
}

pub fn delete(id: i64, version: i64) -> String {
    change("d", "t", version, &json!({"id": id}).to_string())
}

/// The main record, then the fragments.
pub fn chunked(table: &str, version: i64, image: &str, fragments: usize) -> Vec<String> {
    let (id, characters) = (format!("chunk-{table}-{version}"), image.chars().collect::<Vec<_>>());
    let parts: Vec<String> =
        characters.chunks(characters.len().div_ceil(fragments)).map(String::from_iter).collect();
    let mut main: Value = serde_json::from_str(&change("c", table, version, "null")).unwrap();
    main["type"] = "chunked".into();
    main["chunked"] = json!({"after": {"chunk_id": id, "total_fragments": parts.len(), "crc32c": crc32c::crc32c(image.as_bytes()).to_string()}});
    let fragments = parts
        .iter()
        .enumerate()
        .map(|(index, data)| json!({"type": "fragment", "chunk_id": id, "index": index, "data": data}));
    [main].into_iter().chain(fragments).map(|record| record.to_string()).collect()
}

pub fn versions(rows: &[Value]) -> Vec<(i64, i64)> {
    let mut pairs: Vec<_> =
        rows.iter().map(|row| (row["id"].as_i64().unwrap(), row["_cdc_ts_ns"].as_i64().unwrap())).collect();
    pairs.sort();
    pairs
}

/// For tables shaped like `t`: shuffled, with duplicates, deletes and chunked rows.
pub struct History {
    pub records: Vec<String>,
    pub expected: BTreeMap<&'static str, Vec<(i64, i64)>>,
}

pub const TWO_TABLES: &str =
    "CREATE TABLE t (id integer PRIMARY KEY, note text); CREATE TABLE u (LIKE t INCLUDING ALL);";

impl History {
    pub fn new(seed: u64, changes: i64, keys: i64) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let (mut records, mut tables) = (Vec::new(), [("t", BTreeMap::new()), ("u", BTreeMap::new())]);
        for version in 1..=changes {
            let ((table, rows), id) = (&mut tables[rng.random_range(0..2)], rng.random_range(0..keys));
            let image = json!({"id": id, "note": format!("v{version}")}).to_string();
            let sent = match rng.random_range(0..100) {
                0..25 => vec![change("d", table, version, &image)],
                25 => chunked(table, version, &image, 3),
                _ => vec![change("u", table, version, &image)],
            };
            if sent[0].contains(r#""op":"d""#) {
                rows.remove(&id)
            } else {
                rows.insert(id, version)
            };
            records.extend(sent.iter().chain(sent.iter().filter(|_| rng.random_bool(0.1))).cloned());
        }
        records.shuffle(&mut rng);
        Self { records, expected: tables.map(|(name, rows)| (name, rows.into_iter().collect())).into() }
    }

    pub fn is_in(&self, project: &super::Project) -> bool {
        self.expected.iter().all(|(table, rows)| project.versions(table) == *rows)
    }
}
