//! "Healthy" means right and moving, and what the mirror says of its work is true.

use std::{fs, path::PathBuf};

use crate::support::{
    Project, SCHEMA, Switch, assert_mentions, eventually,
    records::{TWO_TABLES, change, upsert, versions},
    services::in_faulty_catalog,
    source::{Source, rows},
};

fn data_file(project: &Project, table: &str) -> PathBuf {
    let is_its = |path: &PathBuf| {
        path.extension().is_some_and(|it| it == "parquet")
            && path.to_string_lossy().contains(&format!("/public/{table}-"))
    };
    project.files_in("warehouse").into_iter().find(is_its).unwrap()
}

#[test]
fn a_data_file_that_vanishes_under_a_worker_makes_it_unhealthy() {
    let project = Project::new(crate::support::records::TWO_TABLES, "");
    project.mirror(&[upsert(1, 10)]);
    let worker = project.start();
    worker.await_state("t", "following");
    fs::remove_file(data_file(&project, "t")).unwrap();
    assert_mentions(
        &worker.await_state("t", "paused").to_string(),
        &["has lost 1 of its files", "checkpoint reset"],
    );
    assert_eq!(worker.status()["healthy"], false);

    project.exits(0, "checkpoint reset");
    worker.await_state("t", "following");
    eventually("the row is read again", || project.versions("t") == [(1, 10)]);
}

#[test]
fn with_a_database_a_vanished_data_file_is_repaired() {
    let source = Source::new(&rows(20), "");
    let worker = source.project.start();
    eventually("it is loaded", || source.is_mirrored());
    fs::remove_file(data_file(&source.project, "t")).unwrap();
    worker.await_log("has lost 1 of its files");
    eventually("it is repaired", || source.is_mirrored());
    assert_eq!(source.project.outside("rows", "public.t").len(), 20);
    eventually("it is healthy", || worker.status()["healthy"] == true);
}

#[test]
fn verify_goes_on_past_a_table_that_it_cannot_read() {
    let source = Source::new(
        &format!("{}; CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)", rows(3)),
        "",
    );
    source.project.run();
    fs::remove_file(data_file(&source.project, "t")).unwrap();
    let output = source.project.output("verify");
    assert!(!output.status.success());
    assert_mentions(&String::from_utf8_lossy(&output.stdout), &["public.t", "public.u"]);
    source.project.exits(0, "verify --repair");
    assert!(source.is_mirrored());
}

#[test]
fn repair_removes_a_second_copy_of_a_row() {
    let source = Source::new(&rows(3), "");
    let project = &source.project;
    project.run();
    for has_worker in [false, true] {
        let worker = has_worker.then(|| project.start());
        worker.iter().for_each(|worker| drop(worker.await_state("t", "following")));
        project.outside("copy_row", "public.t");
        project.exits(0, "verify --repair");
        let ids: Vec<_> = versions(&project.outside("rows", "public.t")).iter().map(|(id, _)| *id).collect();
        assert_eq!(ids, [1, 2, 3]);
    }
}

#[test]
fn the_headline_is_not_fresh_while_commits_fail_and_it_mentions_warnings() {
    let broken = Switch::default();
    let seen = broken.clone();
    let project = in_faulty_catalog(Project::new(SCHEMA, ""), move |_| seen.is_on());
    project.feed(&["junk"]);
    let worker = project.start();
    let headline = || worker.status()["summary"].as_str().unwrap().to_owned();
    eventually("it is fresh", || {
        headline().starts_with("Healthy and fresh") && headline().ends_with("1 warning")
    });
    broken.set(true);
    project.feed(&[upsert(1, 10)]);
    worker.await_state("t", "failing");
    assert!(headline().starts_with("In trouble"), "{}", headline());
    broken.set(false);
    eventually("it is fresh again", || headline().starts_with("Healthy and fresh"));
    assert_eq!(project.versions("t"), [(1, 10)]);
}

#[test]
fn upkeep_that_fails_is_a_trouble() {
    let broken = Switch::default();
    broken.set(true);
    let seen = broken.clone();
    let settings = "sink = { purge_deleted_after = '1s', rewrite_below = 0 }";
    let project = in_faulty_catalog(Project::new(SCHEMA, settings), move |sent| {
        seen.is_on() && String::from_utf8_lossy(&sent.body).contains(r#""operation":"replace""#)
    });
    project.feed(&[upsert(1, 10), upsert(2, 10)]);
    let worker = project.start();
    eventually("the rows are in", || worker.status()["records"]["applied"] == 2);
    project.feed(&[change("d", "t", 20, r#"{"id":1}"#)]);
    eventually("both troubles are named", || {
        let status = worker.status();
        let troubles = status["trouble"].to_string();
        status["healthy"] == false
            && troubles.contains("503")
            && troubles.contains("sink.purge_deleted_after")
    });
    broken.set(false);
    eventually("it is healthy", || worker.status()["healthy"] == true);
}

#[test]
fn a_replay_says_first_what_failed() {
    let project = Project::new(SCHEMA, "");
    project.mirror(&["one", "two", "three"]);
    assert!(project.exits(0, "dead-letters replay").starts_with("3 failed again"));
}

#[test]
fn a_table_without_a_key_that_is_created_under_a_worker_is_listed() {
    let source = Source::new("", "");
    let worker = source.project.start();
    worker.await_state("t", "following");
    source.database.sql("CREATE TABLE keyless (note text)");
    eventually("status lists it", || {
        source.project.exits(0, "status").contains("public.keyless has no primary key")
    });
}

#[test]
fn a_file_that_is_deleted_before_a_paused_table_has_it_is_a_trouble_at_once() {
    let project = Project::new(TWO_TABLES, "");
    project.exits(0, "pause t");
    project.mirror(&[upsert(1, 10)]);
    assert_eq!(project.status()["healthy"], true);
    fs::remove_file(project.path("stream/00000.jsonl")).unwrap();
    let worker = project.start();
    eventually("it is named", || {
        worker.status()["trouble"].to_string().contains("00000.jsonl left the source")
    });
    assert_eq!(worker.status()["healthy"], false);
}

#[test]
fn pausing_a_table_ends_the_trouble_of_its_verification() {
    let source = Source::new(&rows(3), "database = { verify_every = '1s', settle = '100ms' }");
    source.project.run();
    let worker = source.project.start();
    worker.await_state("t", "following");
    source.write("ALTER TABLE t DROP COLUMN note");
    eventually("it is named", || worker.status()["trouble"].to_string().contains("cannot verify public.t"));
    source.project.exits(0, "pause t");
    eventually("it is over", || !worker.status()["trouble"].to_string().contains("cannot verify"));
}
