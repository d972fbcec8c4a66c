//! The `files` source, and chunked records.

use std::{fs, io::Write};

use flate2::{Compression, write::GzEncoder};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    records::{History, TWO_TABLES, chunked, upsert},
    services::{bucket, s3},
};

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn append(project: &Project, name: &str, bytes: &[u8]) {
    fs::File::options().create(true).append(true).open(project.path(name)).unwrap().write_all(bytes).unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 12, max_shrink_iters: 0, ..Default::default() })]

    #[test]
    fn any_order_duplication_and_batching_gives_one_table(seed: u64, batch in 5..200usize, runs in 1..4usize) {
        let (project, history) = (Project::new(TWO_TABLES, &format!("commit.max_records = {batch}")), History::new(seed, 150, 12));
        history.records.chunks(history.records.len().div_ceil(runs)).for_each(|records| drop(project.mirror(records)));
        prop_assert!(history.is_in(&project));
    }
}

#[test]
fn pieces_wait_across_restarts_and_later_copies_leave_nothing() {
    let (project, note) = (Project::new(SCHEMA, ""), "größe 🧾 \"q\" ".repeat(50));
    let pieces = chunked("t", 10, &serde_json::json!({"id": 1, "note": note}).to_string(), 3);
    project.feed(&[&pieces[3], &pieces[1]]);
    let worker = project.start();
    eventually("two are parked", || project.status()["parked_pieces"] == 2);
    drop(worker);
    project.mirror(&[&pieces[0], &pieces[2]]);
    assert_eq!(project.outside("rows", "public.t")[0]["note"], note);
    project.mirror(&[&pieces[1]]);
    let status = project.status();
    assert_eq!((&status["parked_pieces"], &status["trouble"]), (&0.into(), &serde_json::json!([])));
    assert!(project.files_in("state/files").is_empty());
}

#[test]
fn parked_pieces_outlive_a_commit_that_fails_after_step_2() {
    let project = Project::new(SCHEMA, "");
    let pieces = chunked("t", 10, r#"{"id":1,"note":"in pieces"}"#, 2);
    project.mirror(&pieces[..2]);
    let worker = project.start();
    worker.await_log("opened");
    // A file where the table's data folder belongs fails step 3.
    let blocked = project.files_in("warehouse/public")[0].ancestors().nth(2).unwrap().join("data");
    fs::write(&blocked, "").unwrap();
    project.feed(&pieces[2..]);
    worker.await_log("cannot commit");
    eventually("it is not ready", || worker.get("/readyz").0 == 503);
    assert_eq!(worker.get("/livez").0, 200);
    drop(worker);
    fs::remove_file(blocked).unwrap();
    project.run();
    assert_eq!(project.versions("t"), [(1, 10)]);
}

#[test]
fn a_late_file_under_an_earlier_name_and_a_replaced_one_are_read() {
    let project = Project::new(SCHEMA, "");
    project.write("stream/b", upsert(1, 10) + "\n");
    project.run();
    project.write("stream/a", upsert(2, 10));
    project.write("stream/b", [upsert(3, 10), upsert(4, 10)].join("\n"));
    project.run();
    assert_eq!(project.versions("t").len(), 4);
}

#[test]
fn files_as_people_save_them_give_the_same_rows() {
    let project = Project::new("", "");
    let utf16 =
        |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    project.write("schema.sql", utf16(&format!("-- größe\r\n{SCHEMA}\r\n")));
    project.write("mirror.toml", format!("\u{feff}{}", project.read("mirror.toml").replace('\n', "\r\n")));
    project
        .write("stream/windows.jsonl", format!("\u{feff}{}\r\n\r\n  \r\n{}", upsert(1, 10), upsert(2, 10)));
    project.write("stream/joined.gz", [gzip(&(upsert(3, 10) + "\n")), gzip(&upsert(4, 10))].concat());
    project.write("stream/spaced", r#" { "source": {"table": "t", "ts_ns": 10, "schema": "public"}, "new": [{}], "after": {"note": null, "id": 5}, "op": "r" }"#);
    project.write("stream/empty", "");
    project.write("stream/.editor.swp", "junk");
    project.run();
    assert_eq!(project.versions("t"), (1..=5).map(|id| (id, 10)).collect::<Vec<_>>());
    assert!(project.letters().is_empty());

    project.write("schema.sql", b"-- gr\xf6\xdfe");
    assert_mentions(&project.exits(2, "run"), &["schema.sql", "UTF-8"]);
}

#[test]
fn a_file_that_is_still_being_written_is_read_as_it_grows() {
    let project = Project::new(SCHEMA, "");
    let text = |ids: std::ops::Range<i64>| ids.map(|id| upsert(id, 10) + "\n").collect::<String>();
    let (plain, packed) = (text(0..20).into_bytes(), gzip(&text(20..3000)));
    for third in 0..3 {
        for (name, bytes) in [("stream/plain", &plain), ("stream/packed.gz", &packed)] {
            append(&project, name, &bytes[bytes.len() * third / 3..bytes.len() * (third + 1) / 3]);
        }
        assert_eq!(project.run().contains("ends partway"), third < 2);
    }
    assert_eq!(
        project.status()["records"],
        serde_json::json!({"applied": 3000, "superseded": 0, "excluded": 0, "parked": 0, "dead_letter": 0, "deferred": 0})
    );
}

#[test]
fn an_archive_on_s3_is_replayed() {
    let (bucket, history) = (bucket(), History::new(7, 300, 20));
    for (at, records) in history.records.chunks(100).enumerate() {
        s3("PUT", &format!("{bucket}/archive/day={at}/part"), &records.join("\n"));
    }
    s3("PUT", &format!("{bucket}/archive-2/other"), &upsert(1, 9999));
    let project = Project::new(TWO_TABLES, &format!("source.path = 's3://{bucket}/archive'"));
    project.run();
    assert!(history.is_in(&project));
}

#[test]
fn start_passes_over_only_the_files_that_are_there_at_first() {
    let project = Project::new(SCHEMA, "source.start = 'latest'");
    project.mirror(&[upsert(1, 10)]);
    project.feed(&[upsert(2, 10)]);
    fs::File::open(project.path("stream/00001.jsonl")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    project.run();
    assert_eq!(project.versions("t"), [(2, 10)]);
}

#[test]
fn a_record_that_is_cut_inside_a_number_waits_for_the_rest() {
    let (project, record) = (Project::new(SCHEMA, ""), upsert(-1, 10));
    let (first, rest) = record.split_at(record.find('-').unwrap() + 1);
    for part in [first, rest] {
        append(&project, "stream/growing", part.as_bytes());
        project.run();
    }
    assert_eq!((project.versions("t"), project.letters().len()), (vec![(-1, 10)], 0));
}
