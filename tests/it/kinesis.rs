//! Kinesis, on LocalStack.

use serde_json::json;

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    records::{History, TWO_TABLES, chunked, upsert, versions},
    services::{Kinesis, bucket, service},
};

#[test]
fn every_record_arrives_through_a_split_a_merge_and_restarts() {
    let (stream, history) = (Kinesis::new(4), History::new(11, 1500, 80));
    let project = Project::new(TWO_TABLES, &stream.settings());
    let mut parts = history.records.chunks(history.records.len().div_ceil(4));
    stream.put(parts.next().unwrap());
    let worker = project.start();
    eventually("it is reading", || worker.metric("records_read_total") > Some(0.0));
    stream.change(
        "SplitShard",
        json!({"ShardToSplit": "shardId-000000000000", "NewStartingHashKey": (1u128 << 125).to_string()}),
    );
    // Both children close without ever having held a record.
    stream.change(
        "MergeShards",
        json!({"ShardToMerge": "shardId-000000000004", "AdjacentShardToMerge": "shardId-000000000005"}),
    );
    stream.put(parts.next().unwrap());
    eventually("it follows the children", || worker.status()["shards"].to_string().contains("000000000006"));
    drop(worker);
    stream.put(parts.next().unwrap());
    stream.change(
        "MergeShards",
        json!({"ShardToMerge": "shardId-000000000002", "AdjacentShardToMerge": "shardId-000000000003"}),
    );
    stream.put(parts.next().unwrap());
    project.run();
    for (table, rows) in &history.expected {
        assert_eq!(versions(&project.outside("rows", &format!("public.{table}"))), *rows);
    }
    let _worker = project.start();
    eventually("the closed shards are finished", || {
        project.json("checkpoint show --json").iter().filter(|shard| shard["finished"] == true).count() == 5
    });
}

#[test]
fn a_large_row_is_joined_across_shards_and_a_restart() {
    let stream = Kinesis::new(4);
    let (project, note) = (Project::new(SCHEMA, &stream.settings()), "注文 ".repeat(300_000));
    let pieces = chunked("t", 10, &json!({"id": 1, "note": note}).to_string(), 3);
    for pieces in [&pieces[2..], &pieces[..2]] {
        stream.put(pieces);
        project.run();
    }
    assert_eq!(project.outside("rows", "public.t")[0]["note"], note);
}

#[test]
fn a_record_put_after_an_idle_start_at_latest_is_read() {
    let stream = Kinesis::new(2);
    let project = Project::new(SCHEMA, &stream.settings());
    project.set("source.start = 'latest'");
    stream.put(&[upsert(1, 10)]);
    // The emulator compares whole seconds.
    std::thread::sleep(std::time::Duration::from_millis(1100));
    project.run();
    std::thread::sleep(std::time::Duration::from_millis(1100));
    stream.put(&[upsert(2, 10)]);
    project.run();
    assert_eq!(project.versions("t"), [(2, 10)]);
    // A plain reset skips nothing, whatever the start was.
    project.exits(0, "checkpoint reset");
    project.run();
    assert_eq!(project.versions("t"), [(1, 10), (2, 10)]);
}

#[test]
fn two_table_groups_share_a_stream_each_with_its_own_consumer_and_role() {
    let (stream, history, bucket) = (Kinesis::new(2), History::new(12, 400, 30), bucket());
    let groups = ["t", "u"].map(|table| {
        let project = Project::new(TWO_TABLES, &stream.settings());
        project.set(&format!(
            "source = {{ consumer = '{table}', role_arn = 'arn:aws:iam::000000000000:role/reader' }}
             tables.include = ['{table}']\nstate.url = 's3://{bucket}/{table}'"
        ));
        (table, project.start(), project)
    });
    stream.put(&history.records);
    for (table, worker, project) in groups {
        eventually("its table is exact", || project.versions(table) == history.expected[table]);
        eventually("the others are counted", || {
            worker.metric("records_total{outcome=\"excluded\"}") > Some(100.0)
        });
        worker.stop();
    }
}

#[test]
fn fan_out_follows_a_split() {
    // LocalStack never tells a subscriber that its shard has ended.
    let (stream, history) = (Kinesis::on("MINISTACK", 1), History::new(13, 300, 30));
    let project = Project::new(TWO_TABLES, &stream.settings()).env("AWS_ENDPOINT_URL", &service("MINISTACK"));
    project.set("source.consumer = 'mirror'");
    let (before, after) = history.records.split_at(history.records.len() / 2);
    stream.put(before);
    let worker = project.start();
    eventually("it is reading", || worker.metric("records_read_total") > Some(0.0));
    stream.change(
        "SplitShard",
        json!({"ShardToSplit": "shardId-000000000000", "NewStartingHashKey": (1u128 << 127).to_string()}),
    );
    stream.put(after);
    eventually("all is in", || history.is_in(&project));
    // This emulator drops the parent at once. Had its end gone unseen, that would be a gap.
    eventually("the parent is forgotten", || project.json("checkpoint show --json").len() == 2);
    worker.stop();
}

#[test]
fn check_reports_every_problem_at_once_and_changes_nothing() {
    let stream = Kinesis::new(1);
    let project = Project::new(SCHEMA, &stream.settings());
    assert_mentions(&project.exits(0, "check"), &["kept for 24 hours", "update-max-record-size", "key (id)"]);
    assert!(!project.path("state").exists() && !project.path("warehouse").exists());
    project.set("source.stream = 'absent'\nstate.url = 's3://absent'\ndatabase.url = 'postgres://me:hunter2@127.0.0.1:9/x'");
    let report = project.exits(1, "check");
    assert_mentions(&report, &["no stream absent", "failed  state", "cannot connect to database.url"]);
    assert!(!report.contains("hunter2"));
}
