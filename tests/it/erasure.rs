//! `erase` leaves nothing of a deleted row, and takes nothing else.

use serde_json::json;

use crate::support::{
    Project, VECTORS, assert_mentions, eventually,
    histories::Subject,
    on_each,
    records::{change, chunked},
    services::{in_java_catalog, in_rest_catalog},
};

const SCHEMA: &str = "CREATE TABLE t (email text, at date, note text, PRIMARY KEY (email, at))";
const KEY: &str = "zz-secret@example.com,2026-01-02";

on_each!(
    [
        sqlite: Subject::iceberg,
        java: |schema| Subject(in_java_catalog(Project::new(schema, ""), None), None),
        vectors: |schema| Subject(Project::new(schema, VECTORS), None),
        postgres: Subject::postgres
    ],
    [a_deleted_rows_past_goes_for_good_and_a_live_one_is_refused]
);

fn image(email: &str, note: &str) -> String {
    json!({"email": format!("{email}@example.com"), "at": 20_455, "note": note}).to_string()
}

fn set(email: &str, version: i64) -> String {
    change("u", "t", version, &image(email, &format!("{email} note {version}")))
}

fn unset(email: &str, version: i64) -> String {
    change("d", "t", version, &image(email, ""))
}

fn a_deleted_rows_past_goes_for_good_and_a_live_one_is_refused(new: fn(&str) -> Subject) {
    let subject = new(SCHEMA);
    let project = &subject.0;
    project.set("table.t.history = true");
    let pieces = |email: &str, version| chunked("t", version, &image(email, &"long ".repeat(40)), 3);
    let (parked, others_parked) = (pieces("zz-secret", 12), pieces("other", 13));
    let from_the_future = |email| set(email, 4_000_000_000_000_000_000);
    project.mirror(&[
        set("zz-secret", 10),
        set("other", 10),
        from_the_future("zz-secret"),
        from_the_future("other"),
    ]);
    project.mirror(&[&parked[..2], &others_parked[..2], &[set("zz-secret", 20)]].concat());
    assert_mentions(&project.exits(3, &format!("erase t {KEY}")), &["nothing was erased", "live"]);
    // It reads the stream first.
    project.feed(&[unset("zz-secret", 30)]);
    assert!(project.everything_stored().contains("zz-secret"));

    let outcome = project.json(&format!("erase t {KEY} --json")).remove(0);
    let counts = ["versions", "dead_letters", "parked_pieces"].map(|name| outcome[name].as_u64().unwrap());
    assert_eq!(counts, [3, 1, 2], "{outcome}");
    assert_eq!(outcome["still_held"] == json!([]), subject.1.is_none(), "{outcome}");
    assert!(!project.everything_stored().contains("zz-secret"));
    assert_eq!(project.letters().len(), 1);

    // Late copies, also once the tombstone has expired and the key has been used again.
    project.set("state.keep_tombstones = '0s'");
    project.mirror(
        &[&parked[2..], &others_parked[2..], &[set("zz-secret", 20), unset("zz-secret", 30)]].concat(),
    );
    project.mirror(&[set("zz-secret", 15), from_the_future("zz-secret")]);
    assert!(!project.everything_stored().contains("zz-secret"));
    project.mirror(&[set("zz-secret", 40), set("zz-secret", 10)]);
    let mut left =
        Vec::from_iter(subject.rows("t_history").iter().map(|row| row["_cdc_ts_ns"].as_i64().unwrap()));
    left.sort();
    assert_eq!((left, subject.rows("t").len()), (vec![10, 13, 40], 2));
}

#[test]
fn a_running_worker_erases_from_a_table_without_a_history_and_says_what_a_tag_keeps() {
    let project = Project::new(SCHEMA, "sink.rewrite_below = 0");
    project.mirror(&[set("zz-secret", 10), set("other", 10)]);
    project.outside("tag", "public.t");
    project.mirror(&[unset("zz-secret", 20)]);
    let worker = project.start();
    worker.await_state("t", "following");
    assert_mentions(&project.exits(0, &format!("erase t {KEY}")), &["Still held", "tags or branches keep 1"]);
    assert!(project.everything_stored().contains("zz-secret"));

    project.outside("untag", "public.t");
    // As a kill in the middle of writing leaves it.
    let written =
        project.files_in("warehouse").into_iter().find(|file| file.extension() == Some("parquet".as_ref()));
    let unfinished = format!("{}#1", written.unwrap().display());
    std::fs::write(unfinished, "zz-secret").unwrap();
    assert_mentions(&project.exits(0, &format!("erase t {KEY}")), &["No file or snapshot"]);
    assert!(!project.everything_stored().contains("zz-secret") && !worker.log().contains("zz-secret"));
    project.feed(&[set("other", 30)]);
    eventually("it goes on", || project.json("show t --json")[0]["_cdc_ts_ns"] == 30);
    worker.stop();
}

#[test]
fn it_says_what_s3_tables_keeps_and_refuses_a_paused_table() {
    let project = in_rest_catalog(Project::new(SCHEMA, ""), "s3tables", None);
    project.mirror(&[set("zz-secret", 10), unset("zz-secret", 20)]);
    assert_mentions(&project.exits(0, &format!("erase t {KEY}")), &["Still held: S3 Tables"]);
    assert_mentions(
        &project.exits(0, "erase t typo,2026-01-02"),
        &["No delete is known of (typo,2026-01-02)"],
    );
    project.exits(0, "pause t");
    assert_mentions(&project.exits(3, &format!("erase t {KEY}")), &["paused"]);
    assert_mentions(&project.exits(2, "erase t someone"), &["(email, at)", "1 values"]);
}
