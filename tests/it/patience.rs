//! Trouble that passes is waited out, and trouble that stays stops no more than it must.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use crate::support::{
    Project, SCHEMA, Switch, assert_mentions, eventually,
    records::{change, upsert, upsert_in},
    services::{Postgres, in_faulty_catalog, service},
    source::{Source, rows},
};

#[test]
fn two_hundred_tables_start_with_one_claim_each_while_calls_fail() {
    let schema: String =
        (0..200).map(|n| format!("CREATE TABLE t{n} (id int PRIMARY KEY, note text);")).collect();
    let calls = AtomicU32::new(0);
    let snapshots = Arc::new(AtomicU32::new(0));
    let counted = snapshots.clone();
    let project = in_faulty_catalog(Project::new(&schema, ""), move |sent| {
        let is_refused = calls.fetch_add(1, SeqCst).is_multiple_of(97);
        if !is_refused && String::from_utf8_lossy(&sent.body).contains("add-snapshot") {
            counted.fetch_add(1, SeqCst);
        }
        is_refused
    });
    project.mirror(&[upsert_in("t199", 1, 10)]);
    assert_eq!(project.versions("t199"), [(1, 10)]);
    assert_eq!(snapshots.load(SeqCst), 200 + 1);
}

#[test]
fn a_start_waits_out_a_catalog_that_is_down() {
    let down = Switch::default();
    down.set(true);
    let seen = down.clone();
    let project = in_faulty_catalog(Project::new(SCHEMA, ""), move |_| seen.is_on());
    project.feed(&[upsert(1, 10)]);
    let worker = project.start();
    eventually("it says what it waits for", || {
        let status = worker.status();
        status["healthy"] == false && status["trouble"].to_string().contains("503")
    });
    down.set(false);
    eventually("the row is in", || project.versions("t") == [(1, 10)]);
    eventually("it is healthy", || worker.status()["healthy"] == true);
}

#[test]
fn a_database_that_is_down_when_its_schema_is_read_is_waited_for() {
    let source = Source::new(&rows(1), "");
    let name = source.database.0.rsplit('/').next().unwrap();
    let server = Postgres(format!("{}/postgres", service("POSTGRES")));
    let set_up = |is_up: bool| {
        server.sql(&format!(
            "ALTER DATABASE {name} ALLOW_CONNECTIONS {is_up};
             SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}' AND NOT {is_up}"
        ))
    };
    set_up(false);
    let worker = source.project.start();
    eventually("a start waits", || worker.status()["healthy"] == false);
    set_up(true);
    worker.await_state("t", "following");

    let records = source.write("ALTER TABLE t ADD extra int; UPDATE t SET extra = 5");
    set_up(false);
    source.project.feed(&records);
    eventually("a running worker waits", || worker.status()["healthy"] == false);
    set_up(true);
    eventually("the column is mirrored", || source.project.json("show t --json")[0]["extra"] == 5);
}

#[test]
fn a_request_that_cannot_be_read_is_set_aside() {
    let project = Project::new(SCHEMA, "");
    project.run();
    std::fs::create_dir_all(project.path("state/requests")).unwrap();
    project.write("state/requests/1-newer.json", r#"{"format":9,"request":{"adopt":[]}}"#);
    project.write("state/requests/2-torn.json", r#"{"form"#);
    let worker = project.start();
    project.feed(&[upsert(1, 10)]);
    eventually("the row is in", || project.versions("t") == [(1, 10)]);
    assert_mentions(&worker.status()["trouble"].to_string(), &["1-newer.json", "format 9", "2-torn.json"]);
    project.exits(0, "pause t");
    assert!(project.path("state/requests/1-newer.json").exists(), "a newer release may yet serve it");
}

#[test]
fn a_key_that_only_postgresql_can_judge_becomes_a_dead_letter() {
    let sink = Postgres::new("");
    let project = Project::new("CREATE TABLE t (id inet PRIMARY KEY)", &sink.as_sink());
    project.mirror(&["nowhere", "::1"].map(|id| change("c", "t", 1, &format!(r#"{{"id":"{id}"}}"#))));
    assert_eq!(sink.sql("SELECT id FROM t"), "::1");
    let letters = project.letters();
    assert!(letters.len() == 1 && !letters[0]["cause"].to_string().contains("nowhere"), "{letters:?}");
}

#[test]
fn a_scheduled_verify_runs_although_restarts_come_more_often() {
    let source = Source::new(&rows(3), "database = { verify_every = '20s', settle = '100ms' }");
    source.project.run();
    source.write("DELETE FROM t WHERE id = 1");
    eventually("the difference is found", || {
        let worker = source.project.start();
        std::thread::sleep(std::time::Duration::from_secs(12));
        let troubles = worker.status()["trouble"].to_string();
        worker.stop();
        troubles.contains("differ from the source")
    });
}
