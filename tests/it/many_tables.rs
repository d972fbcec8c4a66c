//! What many tables cost in requests, and how they share the state store and the catalog.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    thread::sleep,
    time::Duration,
};

use serde_json::json;

use crate::support::{
    Project, Worker, assert_mentions, eventually,
    http::{request, serve},
    records::{change, upsert_in, versions},
    services::{bucket, in_faulty_catalog, in_java_catalog, service},
};

const TABLES: i64 = 20;

fn project(settings: &str) -> Project {
    let table = |n| format!("CREATE TABLE t{n} (id integer PRIMARY KEY, note text);");
    Project::new(&(0..TABLES).map(table).collect::<String>(), settings)
}

/// In every table it updates row 0, deletes the row that the last round added, and adds another.
fn round(number: i64) -> Vec<String> {
    let of_table = |n| {
        let table = format!("t{n}");
        let deleted = change("d", &table, 10 * number, &json!({"id": 100 * n + number}).to_string());
        [upsert_in(&table, 0, 10 * number), deleted, upsert_in(&table, 100 * n + number + 1, 10 * number)]
    };
    (0..TABLES).flat_map(of_table).collect()
}

fn commit_round(project: &Project, worker: &Worker, number: i64) {
    project.feed(&round(number));
    eventually("the round is in", || worker.status()["records"]["applied"] == 3 * TABLES * number);
}

/// Changes that only the rounds' tombstones defeat.
fn late_changes(rounds: i64) -> Vec<String> {
    (0..TABLES)
        .flat_map(|n| (1..=rounds).map(move |number| upsert_in(&format!("t{n}"), 100 * n + number, 5)))
        .collect()
}

fn requests(worker: &Worker, service: &str, kind: &str) -> i64 {
    worker.metric(&format!("requests_total{{kind=\"{kind}\",service=\"{service}\"}}")).unwrap_or(0.0) as i64
}

#[test]
fn a_tables_commit_is_three_puts_and_one_catalog_call() {
    let project = in_java_catalog(project(""), None);
    let worker = project.start();
    commit_round(&project, &worker, 1);
    let counts = || {
        [("warehouse", "put"), ("catalog", "commit"), ("catalog", "load")]
            .map(|it| requests(&worker, it.0, it.1))
    };
    let [puts, commits, loads] = counts();
    (2..=4).for_each(|number| commit_round(&project, &worker, number));
    assert_eq!(counts(), [puts + 9 * TABLES, commits + 3 * TABLES, loads]);
    assert_eq!(versions(&project.outside("rows", "public.t7")), [(0, 40), (705, 40)]);
}

#[test]
fn snapshots_expire_in_the_call_that_commits_changes() {
    let together = Arc::new(AtomicU32::new(0));
    let seen = together.clone();
    let project =
        in_faulty_catalog(project("sink.keep_snapshots = '0s'\ntables.include = ['t1']"), move |sent| {
            let body = String::from_utf8_lossy(&sent.body);
            seen.fetch_add(
                (body.contains("add-snapshot") && body.contains("remove-snapshots")).into(),
                SeqCst,
            );
            false
        });
    project.set("commit.max_records = 60");
    project.mirror(&(1..=10).flat_map(round).collect::<Vec<_>>());
    assert!(together.load(SeqCst) > 0);
    assert!(project.outside("history", "public.t1").len() <= 3);
}

#[test]
fn tables_share_tombstone_files_which_are_merged_and_fetched_once() {
    let project = project(&format!("state.url = 's3://{}/state'", bucket()));
    let worker = project.start();
    (1..=12).for_each(|number| commit_round(&project, &worker, number));
    worker.stop();

    project.feed(&late_changes(12));
    let worker = project.start();
    eventually("they are judged", || worker.status()["records"]["superseded"] == 12 * TABLES);
    // The manifest, one merged file, and the batches since.
    assert!((2..10).contains(&requests(&worker, "state", "get")));
    assert_eq!(versions(&project.outside("rows", "public.t7")), [(0, 120), (713, 120)]);
}

#[test]
fn a_damaged_shared_file_is_repaired_without_reviving_a_row() {
    let project = project("");
    project.mirror(&round(1));
    let files = project.files_in("state/files");
    assert_eq!(files.len(), 1);
    fs::write(&files[0], &fs::read(&files[0]).unwrap()[..100]).unwrap();
    assert_mentions(&project.exits(1, "run --until-caught-up"), &["is damaged", "state repair"]);
    assert_mentions(&project.exits(0, "state repair"), &["20 deleted keys of several tables"]);
    project.mirror(&late_changes(1));
    assert_eq!((project.versions("t7"), project.letters().len()), (vec![(0, 10), (702, 10)], 20));
}

#[test]
fn a_catalog_that_throttles_gets_fewer_calls_at_once_and_no_commit_fails() {
    let (under_way, refused) = (AtomicU32::new(0), Arc::new(AtomicU32::new(0)));
    let counted = refused.clone();
    let proxy = serve(move |sent| {
        let reply = if under_way.fetch_add(1, SeqCst) < 4 {
            sleep(Duration::from_millis(50));
            let url = format!("{}{}", service("JAVA"), sent.path);
            request(&sent.method, &url, &[("content-type", "application/json")], sent.body.to_vec())
        } else {
            counted.fetch_add(1, SeqCst);
            (429, String::new())
        };
        under_way.fetch_sub(1, SeqCst);
        reply
    });
    let project = in_java_catalog(project(""), Some(&proxy));
    let worker = project.start();
    commit_round(&project, &worker, 1);
    refused.store(0, SeqCst);
    (2..=6).for_each(|number| commit_round(&project, &worker, number));
    assert!(refused.load(SeqCst) < 30, "{refused:?} were refused, for 100 commits");
    assert_eq!(worker.metric("commit_failures_total"), Some(0.0));
}

#[test]
fn an_idle_holder_and_standby_seldom_list_or_write() {
    let project = project(&format!("state.url = 's3://{}/state'", bucket()));
    let holder = project.start();
    commit_round(&project, &holder, 1);
    let standby = project.start();
    standby.await_log("waiting");
    let dear = || [&holder, &standby].map(|it| requests(it, "state", "put") + requests(it, "state", "list"));
    let before = dear();
    // The standby looks twice a second.
    let looks = requests(&standby, "state", "head");
    eventually("a while has passed", || requests(&standby, "state", "head") >= looks + 30);
    let after = dear();
    assert!(after[0] - before[0] <= 13 && after[1] - before[1] <= 1, "{before:?}, then {after:?}");
}

#[test]
fn dropping_dead_letters_beside_a_merge_of_tombstones_loses_none() {
    let project = project("commit = { interval = '1h', max_records = 60 }");
    project.mirror(&["{broken"]);
    let worker = project.start();
    // The eighth starts a merge, and no commit follows that would name its output.
    (1..=8).for_each(|number| commit_round(&project, &worker, number));
    project.exits(0, "dead-letters drop --all");
    worker.stop();
    project.mirror(&late_changes(8));
    assert_eq!(project.versions("t7"), [(0, 80), (709, 80)]);
}

#[test]
fn a_damaged_shared_file_stops_only_the_tables_that_are_in_it() {
    let project = project("");
    let deletes = |tables: [&str; 2]| tables.map(|table| change("d", table, 10, r#"{"id":1}"#));
    project.mirror(&deletes(["t1", "t2"]));
    let file = project.files_in("state/files").remove(0);
    project.mirror(&deletes(["t2", "t3"]));
    fs::write(file, "").unwrap();
    let worker = project.start();
    worker.await_state("t1", "paused");
    worker.await_state("t2", "paused");
    worker.await_state("t3", "following");
}
