//! What Kinesis does and no emulator does on demand.

use std::{
    fs,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde_json::{Value, json};

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    http::serve,
    kinesis_stub::{Stream, now},
    records::upsert,
    services::Postgres,
};

const DAY: f64 = 86_400.0;

pub fn stubbed(shards: usize) -> (Arc<Mutex<Stream>>, Project) {
    let (stream, address) = Stream::start(shards);
    (
        stream,
        Project::new(SCHEMA, "source = { kind = 'kinesis', stream = 's' }").env("AWS_ENDPOINT_URL", &address),
    )
}

/// Makes it seem that the mirror last read two days ago.
fn sleep_through_retention(project: &Project) {
    let path = project.files_in("state/manifests").into_iter().max().unwrap();
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    for position in manifest["checkpoint"]["positions"]
        .as_object_mut()
        .unwrap()
        .values_mut()
        .filter_map(|p| p.get_mut("shard"))
    {
        position["read_to"] = json!(chrono::Utc::now() - Duration::from_secs(2 * 86_400));
    }
    fs::write(path, manifest.to_string()).unwrap();
}

#[test]
fn throttling_expired_iterators_and_paged_shards_lose_nothing() {
    let (stream, project) = stubbed(8);
    (0..3000).for_each(|id| stream.lock().unwrap().put(id as usize % 2 * 7, &upsert(id, 10), now()));
    let failures = [
        "ProvisionedThroughputExceededException",
        "KMSThrottlingException",
        "ExpiredIteratorException",
        "InternalFailure",
    ];
    stream.lock().unwrap().failures = failures.repeat(6).into();
    project.run();
    assert_eq!(project.status()["records"]["applied"], 3000);
    assert_eq!(project.status()["records"]["superseded"], 0);
}

#[test]
fn an_empty_reply_is_not_caught_up_and_long_lag_warns_of_retention() {
    let (stream, project) = stubbed(1);
    stream.lock().unwrap().shards[0].behind_ms = 20 * 3_600_000;
    let mut worker = project.start_with("run --until-caught-up");
    worker.await_log("half of the stream's retention");
    stream.lock().unwrap().put(0, &upsert(1, 10), now());
    stream.lock().unwrap().shards[0].behind_ms = 0;
    assert_eq!(worker.exit_status(), Some(0));
    assert_eq!(project.versions("t"), [(1, 10)]);
}

#[test]
fn reading_waits_while_the_sink_is_down_and_resumes_where_it_was() {
    let (stream, project) = stubbed(64);
    // How many pages are parsed ahead depends on the cores.
    let project = project.env("RAYON_NUM_THREADS", "2");
    project.set("commit.max_records = 2000\nlimits.memory = '96MiB'");
    let worker = project.start();
    worker.await_log("opened");
    let blocked = project.files_in("warehouse/public")[0].ancestors().nth(2).unwrap().join("data");
    fs::write(&blocked, "").unwrap();
    let mut full = stream.lock().unwrap();
    (0..64_000).for_each(|id| full.put(id as usize % 64, &upsert(id, 10), now()));
    drop(full);
    eventually("it has failed for a while", || worker.metric("commit_failures_total") >= Some(6.0));
    assert!(stream.lock().unwrap().records_served < 32_000, "it read on without bound");
    stream.lock().unwrap().failures = ["ExpiredIteratorException"; 64].into();
    fs::remove_file(blocked).unwrap();
    eventually("it has drained", || worker.status()["records"]["applied"] == 64_000);
    assert!(worker.status()["commits"].as_u64() >= Some(32));
    assert_eq!(worker.status()["records"]["superseded"], 0);
}

#[test]
fn a_shard_that_was_idle_past_retention_raises_no_alarm() {
    let (stream, project) = stubbed(1);
    stream.lock().unwrap().put(0, &upsert(1, 10), now() - 3.0 * DAY);
    project.run();
    stream.lock().unwrap().shards[0].trimmed = 1;
    stream.lock().unwrap().put(0, &upsert(2, 10), now());
    project.run();
    assert_eq!(project.versions("t").len(), 2);
}

#[test]
fn trimmed_records_are_a_gap_that_a_database_repairs() {
    let (stream, project) = stubbed(1);
    let source = Postgres::new(&format!("{SCHEMA} INSERT INTO t VALUES (2, 'lost')"));
    stream.lock().unwrap().put(0, &upsert(1, 10), now());
    project.run();
    sleep_through_retention(&project);
    // Past retention, but Kinesis has not got round to trimming.
    project.run();
    sleep_through_retention(&project);
    stream.lock().unwrap().put(0, &upsert(2, 20), now());
    stream.lock().unwrap().shards[0].trimmed = 2;
    for _ in 0..2 {
        assert_mentions(
            &project.exits(3, "run --until-caught-up"),
            &["records are lost", "shardId-0", "checkpoint reset"],
        );
    }
    project.set(&format!("database.url = '{}'", source.0));
    project.exits(0, "backfill --skip");
    assert_mentions(&project.run(), &["records are lost"]);
    assert_eq!(project.versions("t"), [(2, 10)]);
}

#[test]
fn records_trimmed_under_a_reader_that_is_past_retention_are_a_gap() {
    let (stream, project) = stubbed(1);
    stream.lock().unwrap().shards[0].behind_ms = 2 * 86_400_000;
    stream.lock().unwrap().put(0, &upsert(1, 10), now() - 2.0 * DAY);
    let mut worker = project.start_with("run --until-caught-up");
    eventually("it has looked whether its record is gone", || stream.lock().unwrap().records_served >= 3);
    stream.lock().unwrap().failures = ["ExpiredIteratorException"].into();
    let served = stream.lock().unwrap().records_served;
    eventually("it has opened the shard again", || stream.lock().unwrap().records_served >= served + 3);
    assert_eq!(worker.metric("records_read_total"), Some(1.0), "it went back to the shard's start");
    let mut trimming = stream.lock().unwrap();
    (2..4).for_each(|id| trimming.put(0, &upsert(id, 10), now() - 2.0 * DAY));
    (trimming.shards[0].trimmed, trimming.shards[0].behind_ms) = (2, 0);
    drop(trimming);
    assert_eq!(worker.exit_status(), Some(3));
    assert_mentions(&worker.log(), &["records are lost"]);
}

#[test]
fn a_recreated_stream_is_refused_until_the_checkpoint_is_reset() {
    let (stream, project) = stubbed(1);
    stream.lock().unwrap().put(0, &upsert(1, 10), now());
    project.run();
    *stream.lock().unwrap() =
        Stream { shards: vec![Default::default()], created: now(), ..Stream::default() };
    stream.lock().unwrap().put(0, &upsert(2, 20), now());
    assert_mentions(&project.exits(3, "run --until-caught-up"), &["deleted and recreated"]);
    project.exits(0, "checkpoint reset");
    project.run();
    assert_eq!(project.versions("t").len(), 2);
}

#[test]
fn an_impaired_dsql_stream_does_not_pass_for_caught_up() {
    let dsql = serve(|request| {
        assert_eq!(request.path, "/stream/c1/s1");
        (200, json!({"status": "IMPAIRED", "statusReason": {"error": "KINESIS_THROUGHPUT_EXCEEDED", "updatedAt": 0}}).to_string())
    });
    let project = Project::new(SCHEMA, "source = { dsql_cluster = 'c1', dsql_stream = 's1' }")
        .env("AWS_ENDPOINT_URL", &dsql);
    let worker = project.start();
    eventually("it is reported", || worker.status()["healthy"] == false);
    assert_eq!(worker.metric("upstream_active{stream=\"s1\"}"), Some(0.0));
    assert_mentions(&project.exits(1, "check"), &["IMPAIRED", "KINESIS_THROUGHPUT_EXCEEDED"]);
}

#[test]
fn fan_out_subscribes_again_from_where_each_subscription_ended() {
    let (stream, project) = stubbed(2);
    project.set("source.consumer = 'c'");
    stream.lock().unwrap().failures = ["ResourceInUseException", "LimitExceededException"].into();
    let worker = project.start();
    eventually("idle shards have been subscribed to again", || stream.lock().unwrap().subscriptions >= 4);
    (0..42).for_each(|id| stream.lock().unwrap().put(id as usize % 2, &upsert(id, 10), now()));
    eventually("all is in", || worker.status()["records"]["applied"] == 42);
    assert_eq!(worker.metric("records_read_total"), Some(42.0), "a record was read twice");
    assert_eq!(worker.status()["trouble"], json!([]));
}

#[test]
fn a_shard_that_expired_before_it_was_read_to_its_end_is_a_gap() {
    let (stream, project) = stubbed(2);
    stream.lock().unwrap().put(1, &upsert(1, 10), now());
    project.run();
    stream.lock().unwrap().shards[1].is_expired = true;
    assert_mentions(&project.exits(3, "run --until-caught-up"), &["records are lost", "shardId-1"]);
}

#[test]
fn records_trimmed_before_a_shards_first_was_read_are_a_gap() {
    let (stream, project) = stubbed(1);
    project.run();
    sleep_through_retention(&project);
    stream.lock().unwrap().put(0, &upsert(1, 10), now() - 1.5 * DAY);
    stream.lock().unwrap().put(0, &upsert(2, 10), now());
    stream.lock().unwrap().shards[0].trimmed = 1;
    assert_mentions(&project.exits(3, "run --until-caught-up"), &["records are lost", "shardId-0"]);
}

#[test]
fn a_stream_recreated_under_a_worker_is_read_anew_and_the_loss_repaired() {
    let (stream, project) = stubbed(1);
    let source = Postgres::new(SCHEMA);
    project.set(&format!("database.url = '{}'", source.0));
    project.exits(0, "backfill --skip");
    (1..4).for_each(|id| stream.lock().unwrap().put(0, &upsert(id, 10), now()));
    let worker = project.start();
    eventually("the rows are in", || project.versions("t").len() == 3);
    source.sql("INSERT INTO t VALUES (1, 'v10'), (7, 'lost'), (8, 'v20')");
    let mut recreated = Stream { shards: vec![Default::default()], created: now(), ..Stream::default() };
    recreated.put(0, &upsert(8, 20), now());
    *stream.lock().unwrap() = recreated;
    worker.await_log("deleted and recreated");
    eventually("it is repaired", || project.versions("t") == [(1, 10), (7, 20), (8, 20)]);
    eventually("the old stream's trouble is over", || worker.status()["healthy"] == true);
}

#[test]
fn an_exception_within_a_subscription_is_named_or_counted_and_loses_nothing() {
    let (stream, project) = stubbed(1);
    project.set("source.consumer = 'c'");
    let mut stream = stream.lock().unwrap();
    (0..3000).for_each(|id| stream.put(0, &upsert(id, 10), now()));
    stream.shards[0].behind_ms = 1;
    stream.event_records = Some(700);
    stream.exceptions = ["KMSAccessDeniedException", "ResourceInUseException"].into();
    drop(stream);
    let worker = project.start();
    worker.await_log("KMSAccessDeniedException: from the stub");
    eventually("the other is a throttle", || worker.metric("source_throttles_total") == Some(1.0));
    eventually("all is in", || worker.status()["records"]["applied"] == 3000);
    assert_eq!(worker.status()["records"]["superseded"], 0);
}
