//! `consistency = "transaction"`.

use std::{thread::sleep, time::Duration};

use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::{Value, json};

use crate::{
    kinesis_faults::stubbed,
    support::{Project, assert_mentions, eventually, kinesis_stub::now, records::change, services::Postgres},
};

const ACCOUNTS: &str = "CREATE TABLE t (id integer PRIMARY KEY, balance bigint)";
const MILLISECOND: i64 = 1_000_000;

/// Both records of a transfer, at `time` in milliseconds.
fn transfer(time: i64, balances: [(i64, i64); 2]) -> [String; 2] {
    balances.map(|(id, balance)| {
        let mut record: Value = serde_json::from_str(&change(
            "u",
            "t",
            time * MILLISECOND,
            &json!({"id": id, "balance": balance}).to_string(),
        ))
        .unwrap();
        record["transaction"] = json!({"total_records": 2, "record_id": id.to_string()});
        record.to_string()
    })
}

fn whole(settings: &str) -> Project {
    let project =
        Project::new(ACCOUNTS, "commit = { consistency = 'transaction', allowed_lateness = '300ms' }");
    project.set(settings);
    project
}

fn assert_every_snapshot_balances(project: &Project) -> usize {
    let history = project.outside("history", "public.t");
    for snapshot in &history {
        let rows = snapshot["rows"].as_array().unwrap();
        assert_eq!(rows.iter().map(|row| row["balance"].as_i64().unwrap()).sum::<i64>(), 0, "{snapshot}");
        let cut = snapshot["summary"]["dsql-mirror.cut-ts-ns"].as_str().and_then(|cut| cut.parse().ok());
        assert!(rows.iter().all(|row| row["_cdc_ts_ns"].as_i64() <= cut));
    }
    history.len()
}

#[test]
fn a_complete_transaction_waits_for_an_earlier_one_that_is_wholly_unseen() {
    let project = whole("commit.max_records = 1");
    let [first, unseen, complete] =
        [transfer(10, [(1, 5), (2, -5)]), transfer(20, [(2, -7), (3, 2)]), transfer(30, [(3, 3), (1, 4)])];
    let later = transfer(5000, [(4, 1), (5, -1)]);
    project.mirror(&[&first[..], &complete, &unseen, &later[..1], &first[..1], &later[1..]].concat());
    assert_every_snapshot_balances(&project);
    assert_eq!(project.versions("t").len(), 5);
    assert_eq!(project.status()["cut_ts_ns"], 5000 * MILLISECOND);
}

#[test]
fn every_snapshot_balances_through_kills_and_one_very_late_record() {
    let (project, mut rng) = (whole("commit.max_records = 25"), SmallRng::seed_from_u64(3));
    let (mut balances, mut records) = ([0; 6], Vec::new());
    for time in (1..=400).map(|n| n * 20) {
        let (from, amount) = (rng.random_range(0..6), rng.random_range(1..100));
        let to = (from + rng.random_range(1..6)) % 6;
        (balances[from], balances[to]) = (balances[from] - amount, balances[to] + amount);
        records.extend(
            transfer(time, [from, to].map(|id| (id as i64, balances[id])))
                .map(|record| (time + rng.random_range(0..250), record)),
        );
    }
    records[300].0 += 2000;
    records.sort();
    project.feed(&records.into_iter().map(|(_, record)| record).collect::<Vec<_>>());
    for _ in 0..6 {
        let worker = project.start();
        worker.await_log("opened");
        sleep(Duration::from_millis(rng.random_range(0..60)));
    }
    assert!(!project.run().contains("may not be whole"));
    assert!(assert_every_snapshot_balances(&project) > 20);
    assert_eq!(
        project
            .outside("rows", "public.t")
            .iter()
            .map(|row| row["balance"].as_i64().unwrap())
            .collect::<Vec<_>>(),
        balances
    );
}

#[test]
fn the_memory_limit_forces_out_only_the_older_changes() {
    let project = whole("limits.memory = '64MiB'\ncommit = { allowed_lateness = '1h', max_records = 2000 }");
    let records: Vec<_> = (1..=20_000).flat_map(|n| transfer(n, [(2 * n, 1), (2 * n + 1, -1)])).collect();
    project.feed(&records);
    let worker = project.start();
    eventually("all is read", || worker.metric("records_read_total") == Some(40_000.0));
    assert!(worker.metric("forced_releases_total") > Some(0.0));
    worker.stop();
    let cut = project.status()["cut_ts_ns"].as_i64().unwrap() / MILLISECOND;
    assert!(cut < 19_000, "{cut}");
    assert_eq!(project.status()["records"]["applied"], 2 * cut);
}

#[test]
fn the_cut_is_published_and_late_or_incomplete_changes_are_counted_not_dropped() {
    let sink = Postgres::new("");
    let project = whole(&sink.as_sink());
    let worker = project.start();
    let [half, _] = transfer(2000, [(5, 1), (6, -1)]);
    project.feed(&[&transfer(1000, [(1, 5), (2, -5)])[..], &[half]].concat());
    eventually("the cut stops short of the half", || worker.status()["cut_ts_ns"] == 2000 * MILLISECOND - 1);
    assert_eq!(
        sink.sql("SELECT count(*) FROM t; SELECT watermark FROM dsql_mirror.control"),
        format!("2\n{}", 2000 * MILLISECOND - 1)
    );
    project.feed(&transfer(500, [(3, 1), (4, -1)]));
    eventually("the late ones are counted", || worker.metric("late_changes_total") == Some(2.0));
    worker.stop();
    assert_eq!(sink.sql("SELECT count(*) FROM t"), "4");
    assert_mentions(&project.run(), &["may not be whole"]);
    assert_eq!(sink.sql("SELECT count(*) FROM t"), "5");
}

#[test]
fn a_chunked_row_that_was_held_at_a_stop_does_not_stall_the_next_worker() {
    let project = whole("commit.allowed_lateness = '1h'");
    let mut pieces = crate::support::records::chunked("t", 1000 * MILLISECOND, r#"{"id":1,"balance":0}"#, 1);
    pieces[0] = pieces[0].replacen('{', r#"{"transaction":{"total_records":1,"record_id":"a"},"#, 1);
    project.feed(&pieces);
    let worker = project.start();
    eventually("it is held", || worker.status()["parked_pieces"] == 2);
    worker.stop();
    project.set("commit.allowed_lateness = '300ms'");
    let _worker = project.start();
    eventually("it is released", || project.versions("t").len() == 1);
}

#[test]
fn a_piece_that_comes_after_its_set_has_failed_is_kept() {
    let project = whole("commit.allowed_lateness = '1h'");
    let pieces = crate::support::records::chunked("t", 2000 * MILLISECOND, "no image", 1);
    project.feed(&[&transfer(1000, [(1, 5), (2, -5)])[..], &pieces].concat());
    let worker = project.start();
    eventually("the set has failed", || worker.status()["dead_letters"] == 1);
    project.feed(&pieces[1..]);
    eventually("the piece is a letter too", || worker.status()["dead_letters"] == 2);
}

#[test]
fn a_replayed_letter_that_fails_again_stays_though_newer_changes_are_held() {
    let project = whole("state.keep_tombstones = '1ms'");
    project.mirror(&[change("d", "t", 30, r#"{"id":1}"#)]);
    project.run();
    project.mirror(&[change("u", "t", 20, r#"{"id":1}"#)]);
    project.set("commit.allowed_lateness = '4s'");
    project.feed(&transfer(1000, [(2, 1), (3, -1)]));
    let worker = project.start();
    eventually("they are held", || worker.metric("records_read_total") == Some(2.0));
    assert_mentions(&project.exits(0, "dead-letters replay"), &["1 failed again"]);
}

#[test]
fn a_start_in_mid_transaction_does_not_hold_up_the_cut() {
    const WHOLE: &str = "commit = { consistency = 'transaction', allowed_lateness = '300ms' }";
    let start = chrono::DateTime::from_timestamp(now() as i64 - 60, 0).unwrap();
    // The first record has left the stream, came before the start, or was applied row by row.
    for (age_seconds, settings) in [
        (2.0 * 86_400.0, String::new()),
        (3600.0, format!("source.start = '{start:?}'")),
        (1.0, String::new()),
    ] {
        let (stream, project) = stubbed(1);
        project.write("schema.sql", ACCOUNTS);
        project.set(&settings);
        let [first, second] = transfer(((now() - age_seconds) * 1000.0) as i64, [(1, 5), (2, -5)]);
        if age_seconds == 1.0 {
            stream.lock().unwrap().put(0, &first, now());
            project.run();
        }
        let time = (now() * 1000.0) as i64;
        let [half, _] = transfer(time + 1, [(5, 1), (6, -1)]);
        for record in [&[second, half][..], &transfer(time, [(3, 1), (4, -1)])].concat() {
            stream.lock().unwrap().put(0, &record, now());
        }
        project.set(WHOLE);
        let worker = project.start();
        eventually("only the later half holds the cut", || {
            worker.status()["cut_ts_ns"] == (time + 1) * MILLISECOND - 1
        });
        assert_eq!(project.versions("t").last().unwrap().0, 4);
        assert_eq!(worker.metric("forced_releases_total"), Some(1.0));
    }
}
