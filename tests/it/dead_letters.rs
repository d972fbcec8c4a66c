//! Bad records, and the limits.

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    records::{TWO_TABLES, change, chunked, upsert},
};

fn causes(project: &Project) -> String {
    project.letters().iter().map(|letter| format!("{} {}\n", letter["position"], letter["cause"])).collect()
}

#[test]
fn bad_records_are_stored_once_and_the_good_ones_flow_on() {
    let project = Project::new(SCHEMA, "");
    let mut records =
        vec![upsert(1, 10).into_bytes(), b"{\"secret\": oops".to_vec(), b"{\"op\":\"\xff\"}".to_vec()];
    records.extend(
        chunked("t", 10, r#"{"id":2,"note":"secret"}"#, 1)
            .iter()
            .map(|piece| piece.replace("secret", "secreT").into_bytes()),
    );
    records.push(upsert(3, 10).into_bytes());
    assert!(!project.mirror(&records).contains("secre"), "row values stay out of the log");
    assert_mentions(
        &causes(&project),
        &[":2\" \"the record is not valid JSON", ":3\" \"the record is not UTF-8", "crc32c"],
    );
    let before = project.letters();
    project.exits(0, "checkpoint reset");
    project.run();
    assert_mentions(&project.exits(0, "dead-letters replay"), &["3 failed again"]);
    assert_eq!((project.letters(), before.len()), (before, 3));
    assert_eq!(project.versions("t"), [(1, 10), (3, 10)]);
    project.exits(2, "dead-letters drop");
    project.exits(2, "dead-letters drop nothing");
    project.exits(0, "dead-letters drop --all");
    assert!(project.letters().is_empty() && project.files_in("state/files").is_empty());
}

#[test]
fn replay_under_a_running_worker_overwrites_nothing_newer() {
    let project = Project::new(SCHEMA, "");
    let row = |id: i64, version| change("u", "u", version, &format!(r#"{{"id":{id}}}"#));
    project.mirror(&[vec![row(1, 10), row(2, 10), row(3, 10)], chunked("u", 10, r#"{"id":4}"#, 2)].concat());
    assert_mentions(&causes(&project), &["public.u is not in the schema"]);
    project.write("schema.sql", TWO_TABLES);
    project.feed(&[row(1, 20), change("d", "u", 20, r#"{"id":2}"#)]);
    let worker = project.start();
    eventually("the newer changes are in", || project.versions("u") == [(1, 20)]);
    assert_mentions(&project.exits(0, "dead-letters replay"), &["Replayed 4 dead letters; 0 failed"]);
    assert_eq!(project.versions("u"), [(1, 20), (3, 10), (4, 10)]);
    worker.stop();
}

#[test]
fn records_past_the_limits_are_dead_letters() {
    let project = Project::new(SCHEMA, "");
    let claim = chunked("t", 10, r#"{"id":9}"#, 1)
        .remove(0)
        .replace(r#""total_fragments":1"#, r#""total_fragments":4000000000"#);
    project.mirror(&[
        upsert(1, 10),
        "x".repeat(25 << 20),
        upsert(2, 10),
        "[".repeat(1_000_000),
        claim,
        upsert(3, 10),
    ]);
    assert_mentions(
        &causes(&project),
        &[
            ":2\" \"the record is larger than the limit of 10 MiB",
            ":4\" \"the record is JSON nested",
            "1,024",
        ],
    );
    assert_eq!((project.letters().len(), project.versions("t").len()), (3, 3));
}

#[test]
fn too_many_dead_letters_stop_the_mirror_before_the_checkpoint_moves() {
    let project = Project::new(SCHEMA, "limits.dead_letters = 2");
    project.feed(&["a".into(), "b".into(), "c".into(), upsert(1, 10)]);
    assert_mentions(&project.exits(3, "run --until-caught-up"), &["limits.dead_letters"]);
    assert!(project.json("checkpoint show --json").is_empty());
    assert_eq!(project.status()["healthy"], false);
    project.set("limits.dead_letters = 3");
    project.run();
    assert_eq!((project.letters().len(), project.versions("t")), (3, vec![(1, 10)]));
}

#[test]
fn pieces_that_never_complete_expire_into_a_dead_letter() {
    let project = Project::new(SCHEMA, "");
    project.mirror(&chunked("t", 10, r#"{"id":1}"#, 2)[..2]);
    project.set("state.keep_tombstones = '1ms'");
    project.run();
    assert_mentions(&causes(&project), &["never came"]);
    assert_eq!(project.status()["parked_pieces"], 0);
}

#[test]
fn a_record_of_a_million_tiny_fields_is_a_letter_and_a_value_may_have_as_many() {
    let project = Project::new("CREATE TABLE t (id int PRIMARY KEY, note jsonb)", "");
    let fields = r#""a":0,"#.repeat(1_000_000);
    project.mirror(&[
        change("c", "t", 10, &format!(r#"{{{fields}"id":1}}"#)),
        change("c", "t", 10, &format!(r#"{{"id":2,"note":{{{fields}"b":1}}}}"#)),
    ]);
    assert_eq!(project.versions("t"), [(2, 10)]);
    assert_mentions(project.letters()[0]["cause"].as_str().unwrap(), &["more fields than the limit"]);
}
