//! Commit times in the future: new ones are dead letters, and stored ones are healed.

use std::fs;

use serde_json::{Value, json};

use crate::{
    kinesis_faults::stubbed,
    stores::store_tombstone,
    support::{
        Project, SCHEMA, assert_mentions,
        kinesis_stub::now,
        records::{change, chunked, delete, upsert},
        services::Postgres,
        source::{Source, rows},
    },
};

const YEAR_2200: i64 = 7_258_118_400_000_000_000;

#[test]
fn a_commit_time_in_the_future_is_a_dead_letter_and_moves_nothing() {
    let source = Source::new(&rows(1), "commit = { consistency = 'transaction', allowed_lateness = '1ms' }");
    let project = &source.project;
    project.set("state.keep_tombstones = '1ms'");
    source.stream("UPDATE t SET note = 'first'");
    let unfinished = json!({"source": {"ts_ns": YEAR_2200}, "transaction": {"total_records": 2}});
    project.mirror(&[
        upsert(1, YEAR_2200),
        delete(2, YEAR_2200),
        change("c", "unknown", YEAR_2200, "{}"),
        chunked("t", YEAR_2200, r#"{"id":3}"#, 1).remove(0),
        unfinished.to_string(),
    ]);
    project.exits(0, "backfill");
    source.stream("UPDATE t SET note = 'later'; INSERT INTO t VALUES (2, 'new')");
    project.run();
    assert!(source.is_mirrored());
    assert_eq!(project.status()["cut_ts_ns"], 1002);
    let causes: Vec<_> = project.letters().iter().map(|letter| letter["cause"].to_string()).collect();
    assert!(
        causes.len() == 5 && causes.iter().all(|cause| cause.contains("five minutes past")),
        "{causes:?}"
    );
}

#[test]
fn in_kinesis_the_future_is_counted_from_the_records_arrival() {
    let (stream, project) = stubbed(1);
    let arrived = now() - 3600.0;
    for (id, minutes) in [(1, 4.0), (2, 6.0)] {
        stream.lock().unwrap().put(0, &upsert(id, ((arrived + minutes * 60.0) * 1e9) as i64), arrived);
    }
    project.run();
    assert_eq!((project.versions("t")[0].0, project.versions("t").len(), project.letters().len()), (1, 1, 1));
}

/// Edits the newest manifest, to be as an earlier release left it.
fn poison(project: &Project, edit: impl Fn(&mut Value)) {
    let path = project.files_in("state/manifests").into_iter().max().unwrap();
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest["checkpoint"]["newest"] = YEAR_2200.into();
    manifest["checkpoint"].as_object_mut().unwrap().remove("has_only_real_times");
    edit(&mut manifest);
    fs::write(path, manifest.to_string()).unwrap();
}

#[test]
fn a_floor_and_rows_from_the_future_are_healed_by_a_scan() {
    let sink = Postgres::new("");
    let source = Source::new(&rows(3), &sink.as_sink());
    source.project.run();
    sink.sql(&format!("UPDATE t SET _cdc_ts_ns = CASE id WHEN 3 THEN {YEAR_2200} ELSE 100 END"));
    poison(&source.project, |manifest| {
        manifest["tables"]["public.t"]["floor"] = YEAR_2200.into();
        manifest["tables"]["public.t"]["digests"] = json!([]);
    });
    // These were dropped under the floor.
    source.write("UPDATE t SET note = 'lost' WHERE id = 1; DELETE FROM t WHERE id = 2");
    assert_mentions(&source.project.run(), &["in the future", "healed"]);
    assert!(source.is_mirrored());
    assert_eq!(sink.sql("SELECT max(_cdc_ts_ns) FROM t"), "100");
    source.stream("UPDATE t SET note = 'later' WHERE id = 3");
    assert!(!source.project.run().contains("in the future") && source.is_mirrored());
}

#[test]
fn a_cut_a_horizon_and_tombstones_from_the_future_are_healed_without_a_database() {
    let sink = Postgres::new("");
    let project = Project::new(SCHEMA, &(sink.as_sink() + "commit.consistency = 'transaction'"));
    project.mirror(&[upsert(1, 10), delete(4, 10)]);
    store_tombstone(&project, 2, YEAR_2200);
    sink.sql(&format!("UPDATE dsql_mirror.control SET watermark = {YEAR_2200}"));
    poison(&project, |manifest| {
        manifest["checkpoint"]["cut"] = YEAR_2200.into();
        manifest["checkpoint"]["sealed_cut"] = YEAR_2200.into();
        manifest["tables"]["public.t"]["horizon"] = YEAR_2200.into();
    });
    let recent = (now() * 1e9) as i64;
    // The tombstone of 5 may have expired under the false horizon.
    project.mirror(&[upsert(2, recent), upsert(3, recent), upsert(4, 5), upsert(5, 20)]);
    assert_eq!(sink.sql("SELECT watermark FROM dsql_mirror.control"), recent.to_string());
    assert_eq!(
        (project.versions("t"), project.letters().len()),
        (vec![(1, 10), (2, recent), (3, recent)], 1)
    );
    project.run();
    assert_mentions(&project.exits(0, "status"), &["In trouble", "in the future", "checkpoint reset"]);
    project.exits(0, "checkpoint reset");
    project.run();
    assert!(!project.exits(0, "status").contains("in the future"));
}

#[test]
fn a_record_from_the_future_is_not_replayed_once_the_clock_has_passed_it() {
    let (stream, project) = stubbed(1);
    let arrived = now() - 3600.0;
    stream.lock().unwrap().put(0, &upsert(1, ((arrived + 600.0) * 1e9) as i64), arrived);
    project.run();
    project.output("dead-letters replay");
    assert_eq!((project.versions("t").len(), project.letters().len()), (0, 1));
}
