//! What earlier releases stored must keep opening, and what later ones store must be refused.

use std::fs;

use serde_json::json;

use crate::firehose;
use crate::support::{
    Project, SCHEMA, assert_mentions, on_each,
    records::{chunked, upsert, versions},
    services::Postgres,
};

/// Written by format 1 after `d(1,30)`, a broken record, and all but the last piece of row 2.
#[test]
fn a_format_1_state_store_opens_whole() {
    let project = Project::new(SCHEMA, "state.keep_tombstones = '99y'");
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state-1");
    assert!(project.program("cp").args(["-r", fixture, "state"]).status().unwrap().success());
    project.mirror(&[upsert(1, 20), chunked("t", 40, r#"{"id":2,"note":"in pieces"}"#, 2).remove(2)]);
    assert_eq!(project.versions("t"), [(2, 40)]);
    assert_eq!(project.letters().len(), 1);
}

const RELEASED: [u32; 3] = [1, 2, 3];

on_each!([format_1: RELEASED[0], format_2: RELEASED[1], format_3: RELEASED[2]], [
    an_iceberg_warehouse_opens_whole,
    a_postgresql_sink_opens_whole,
    versions_that_firehose_took_open_whole,
]);

/// Copies in what `tests/fixtures/write` had the release of this format store with this sink.
fn restore(project: &Project, format: u32, sink: &str) {
    let fixture = format!("{}/tests/fixtures/format-{format}/{sink}/.", env!("CARGO_MANIFEST_DIR"));
    assert!(project.program("cp").args(["-r", &fixture, "."]).status().unwrap().success());
    project.set("state.keep_tombstones = '99y'");
}

/// Two changes that lose to what is stored, one that wins, and the piece that was missing.
fn go_on(project: &Project, format: u32) {
    if format >= 2 {
        assert_eq!(project.status()["tables"][0]["state"], "paused");
        project.exits(0, "resume t");
    }
    let piece = json!({"type": "fragment", "chunk_id": "c", "index": 1, "data": r#""note":"in pieces"}"#});
    project.mirror(&[upsert(1, 15), upsert(2, 25), upsert(3, 50), piece.to_string()]);
    assert_eq!(project.letters().len(), 1);
}

fn an_iceberg_warehouse_opens_whole(format: u32) {
    let project = Project::new(SCHEMA, "table.t.partition_by = ['truncate(10, id)']");
    restore(&project, format, "iceberg");
    // Its metadata names this place. The lock keeps two runs of the tests apart.
    let place = &format!("/tmp/dsql-mirror-format-{format}");
    let lock = fs::File::create(format!("{place}.lock")).unwrap();
    lock.lock().unwrap();
    fs::remove_file(place).ok();
    std::os::unix::fs::symlink(project.path(""), place).unwrap();
    go_on(&project, format);
    assert_eq!(versions(&project.outside("rows", "public.t")), [(1, 20), (3, 50), (4, 40)]);
    fs::remove_file(place).unwrap();
}

fn a_postgresql_sink_opens_whole(format: u32) {
    let sink = Postgres::new("");
    let project = Project::new(SCHEMA, &sink.as_sink());
    restore(&project, format, "postgres");
    sink.sql(&project.read("dump.sql"));
    go_on(&project, format);
    assert_eq!(sink.sql("TABLE t ORDER BY id"), "1|v20|20|\n3|v50|50|\n4|in pieces|40|");
}

fn versions_that_firehose_took_open_whole(format: u32) {
    let (requests, project) = firehose::stubbed(|_, _| false);
    restore(&project, format, "firehose");
    go_on(&project, format);
    assert_eq!(firehose::sent(&requests).join(", "), "update 3 50, update 4 40");
}

#[test]
fn a_newer_or_damaged_state_store_is_refused() {
    let project = Project::new(SCHEMA, "");
    project.mirror(&[crate::support::records::delete(1, 10)]);
    let tombstones = project.files_in("state/files").remove(0);
    fs::write(&tombstones, &fs::read(&tombstones).unwrap()[1..]).unwrap();
    assert_mentions(&project.exits(1, "run --until-caught-up"), &["is damaged"]);
    project.write("state/manifests/00000000000000009999.json", r#"{"format": 5}"#);
    assert_mentions(&project.exits(1, "run --until-caught-up"), &["format 5", "upgrade"]);
}
