//! Iceberg tables over time: partitions, upkeep and other writers.

use std::{collections::BTreeSet, path::PathBuf, thread::sleep, time::Duration};

use serde_json::json;

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    records::{History, TWO_TABLES, change, delete, upsert, versions},
};

#[test]
fn a_row_moves_between_awkward_partitions_and_its_delete_lands() {
    let project = Project::new(
        r#"CREATE TABLE t (id int PRIMARY KEY, "2nd day" text, at timestamptz, price numeric(9,2))"#,
        r#"table.t.partition_by = ["2nd day", "day(at)", "bucket(4, id)", "truncate(100, price)"]"#,
    );
    let places = [json!("x/y"), json!("x#y"), json!("50%"), json!(""), json!(null)];
    let row = |id: usize, version: i64, place: usize| {
        change(
            "u",
            "t",
            version,
            &json!({"id": id, "2nd day": places[place], "at": place * 90_000_000_000, "price": "1.5"})
                .to_string(),
        )
    };
    project.mirror(&(0..7).map(|id| row(id, 10, id % 5)).collect::<Vec<_>>());
    project.set("table.t.partition_by = ['2nd day', 'month(at)']");
    project.mirror(&[row(5, 20, 1), delete(6, 20)]);
    let found: Vec<_> =
        project.outside("rows", "public.t").iter().map(|row| row["2nd day"].clone()).collect();
    assert_eq!(found, [&places[..], &places[1..2]].concat());
    let specs = project.outside("facts", "public.t")[0]["metadata"]["partition-specs"].to_string();
    assert_eq!(specs.matches("\"field-id\":1001").count(), 1, "an id means one thing: {specs}");
    project.set("table.t.partition_by = ['hour(id)']");
    assert_mentions(&project.exits(2, "check --offline"), &["partition_by", "hour(id)"]);
}

#[test]
fn one_batch_may_touch_thousands_of_partitions() {
    let project = Project::new(
        SCHEMA,
        "table.t.partition_by = ['id']\nlimits.memory = '96MiB'\ncommit.interval = '1h'",
    );
    project.mirror(&(0..5000).map(|id| upsert(id, 10)).collect::<Vec<_>>());
    project.mirror(&[delete(0, 20), upsert(4999, 20)]);
    let rows = project.versions("t");
    assert_eq!((rows.len(), rows[0], rows[4998]), (4999, (1, 10), (4999, 20)));
}

#[test]
fn outside_compaction_and_expiry_are_followed_running_or_stopped() {
    let project = Project::new(SCHEMA, "commit.max_records = 2");
    project.mirror(&[upsert(1, 10), upsert(2, 10), upsert(3, 10), upsert(1, 11)]);
    project.outside("rewrite", "public.t");
    project.outside("expire", "public.t");
    let worker = project.start();
    project.feed(&[upsert(2, 20)]);
    eventually("it has resumed", || project.versions("t") == [(1, 11), (2, 20), (3, 10)]);
    project.outside("rewrite", "public.t");
    project.feed(&[delete(3, 30), upsert(1, 30)]);
    eventually("it has followed", || project.versions("t") == [(1, 30), (2, 20)]);
    assert_eq!(worker.log().matches("\"opened\"").count(), 1, "the index was not rebuilt");
    assert_eq!(versions(&project.outside("rows", "public.t")), [(1, 30), (2, 20)]);
}

#[test]
fn idle_time_commits_nothing_and_small_commits_level_off() {
    let (project, history) = (
        Project::new(
            TWO_TABLES,
            "commit = { interval = '1ms', max_records = 4 }\nsink = { keep_snapshots = '0s', rewrite_below = 0 }",
        ),
        History::new(6, 800, 100),
    );
    let worker = project.start();
    worker.await_log("opened");
    sleep(Duration::from_secs(2));
    assert_eq!(
        project.outside("facts", "public.t")[0]["metadata"]["last-sequence-number"],
        1,
        "only the claim"
    );
    project.feed(&history.records);
    eventually("all is in", || history.is_in(&project));
    eventually("old files are gone", || project.files_in("warehouse").len() < 130);
    worker.stop();
    // A stop abandons the compaction that is under way.
    project.run();
    let facts = &project.outside("facts", "public.t")[0];
    assert!(facts["data_files"].as_u64() < Some(17) && facts["manifests"].as_u64() < Some(10), "{facts}");
    assert!(facts["metadata"]["snapshots"].as_array().unwrap().len() < 20);
    assert!(facts["summary"]["dsql-mirror.newest-ts-ns"].as_str().unwrap().parse::<i64>().unwrap() > 790);
    assert_eq!(versions(&project.outside("rows", "public.t")), history.expected["t"]);
}

#[test]
fn a_small_table_is_rewritten_whole_and_a_larger_one_gets_delete_files() {
    let history = History::new(4, 4000, 1500);
    for (limit, is_small) in [("512KiB", true), ("4KiB", false)] {
        let settings = format!("commit.max_records = 40\nsink.rewrite_below = '{limit}'");
        let project = Project::new(TWO_TABLES, &settings);
        project.mirror(&history.records);
        let (first, rest) = history.expected["t"].split_first().unwrap();
        project.mirror(&[delete(first.0, 5000)]);
        let facts = &project.outside("facts", "public.t")[0];
        assert_eq!(facts["data_files"] == 1 && facts["delete_files"] == 0, is_small, "{facts}");
        assert_eq!(versions(&project.outside("rows", "public.t")), rest);
    }
    let project = Project::new(SCHEMA, "sink.rewrite_below = '1GB'");
    assert_mentions(&project.exits(2, "check --offline"), &["sink.rewrite_below", "at most 4MiB"]);
}

#[test]
fn a_small_file_that_is_lost_does_not_block_commits_and_is_reported() {
    let project = Project::new(SCHEMA, "");
    project.feed(&[upsert(1, 10), upsert(2, 10)]);
    let mut worker = project.start();
    eventually("the rows are in", || worker.status()["records"]["applied"] == 2);
    let is_data = |file: &PathBuf| file.extension().unwrap() == "parquet";
    std::fs::remove_file(project.files_in("warehouse/public").into_iter().find(is_data).unwrap()).unwrap();
    project.feed(&[upsert(1, 20)]);
    assert_eq!(worker.exit_status(), Some(3));
    assert_mentions(&worker.log(), &["without rewriting small files", "has lost 1 of its files"]);
}

#[test]
fn a_small_file_that_cannot_be_read_is_a_trouble() {
    let project = Project::new(SCHEMA, "");
    project.feed(&[upsert(1, 10), upsert(2, 10)]);
    let worker = project.start();
    eventually("the rows are in", || worker.status()["records"]["applied"] == 2);
    let is_data = |file: &PathBuf| file.extension().unwrap() == "parquet";
    std::fs::write(project.files_in("warehouse/public").into_iter().find(is_data).unwrap(), "cut off")
        .unwrap();
    project.feed(&[upsert(1, 20)]);
    eventually("it is named", || worker.status()["trouble"].to_string().contains("cannot read"));
}

#[test]
fn a_sweep_spares_every_file_of_a_kept_or_tagged_snapshot() {
    for rewrite_below in [0, 100_000] {
        let settings = format!("sink = {{ keep_snapshots = '2s', rewrite_below = {rewrite_below} }}");
        let project = Project::new(SCHEMA, &settings);
        project.mirror(&(0..50).map(|id| upsert(id, 10)).collect::<Vec<_>>());
        project.outside("tag", "public.t");
        let worker = project.start();
        let mut ever = BTreeSet::new();
        for round in 1..=40 {
            project.feed(&[upsert(round, 10 + round), upsert(100 + round, 10)]);
            eventually("it is in", || worker.status()["records"]["applied"] == 50 + 2 * round);
            ever.extend(project.files_in("warehouse/public"));
        }
        worker.stop();
        let is_swept_data = |file: &&PathBuf| file.extension().unwrap() == "parquet" && !file.exists();
        assert!(ever.iter().filter(is_swept_data).count() > 5, "files were swept");
        // Reading a snapshot fails if one of its files is gone.
        let history = project.outside("history", "public.t");
        assert!((3..30).contains(&history.len()), "{} snapshots", history.len());
        assert_eq!(history[0]["rows"].as_array().unwrap().len(), 50, "the tagged one");
    }
}

#[test]
fn deleting_every_row_leaves_no_file() {
    let project = Project::new(SCHEMA, "commit.max_records = 3");
    project.mirror(
        &(0..20)
            .map(|id| upsert(id, 10))
            .chain((0..20).map(|id| delete(id * 7 % 20, 20)))
            .collect::<Vec<_>>(),
    );
    let facts = &project.outside("facts", "public.t")[0];
    assert_eq!((&facts["data_files"], &facts["delete_files"]), (&json!(0), &json!(0)));
}

#[test]
fn a_deleted_row_leaves_the_files_in_time() {
    let project = Project::new(
        SCHEMA,
        "sink = { keep_snapshots = '0s', purge_deleted_after = '1s', rewrite_below = 0 }",
    );
    project.mirror(&(0..100).map(|id| upsert(id, 10)).collect::<Vec<_>>());
    let original = project
        .files_in("warehouse")
        .into_iter()
        .find(|file| file.extension().unwrap() == "parquet")
        .unwrap();
    let foreign = original.with_file_name("someone-elses.parquet");
    std::fs::write(&foreign, "").unwrap();
    project.feed(&[delete(7, 20)]);
    let _worker = project.start();
    eventually("the file that held it is gone", || !original.exists());
    assert!(foreign.exists());
    assert_eq!(project.versions("t").len(), 99);
}

#[test]
fn a_table_that_was_changed_behind_us_is_reported_with_its_remedy() {
    for (action, message) in [("roll_back", "rolled back"), ("append", "edited"), ("drop", "dropped")] {
        let project = Project::new(SCHEMA, "");
        project.feed(&[upsert(1, 10)]);
        let mut worker = project.start();
        eventually("the row is in", || project.status()["records"]["applied"] == 1);
        project.outside(action, "public.t");
        project.feed(&[upsert(2, 20)]);
        assert_eq!(worker.exit_status(), Some(3));
        assert_mentions(
            &project.exits(3, "run --until-caught-up"),
            &[message, "target =", "checkpoint reset"],
        );
        project.set("table.t.target = 'public.t2'");
        project.exits(0, "checkpoint reset");
        project.run();
        assert_eq!(project.versions("t"), [(1, 10), (2, 20)]);
    }
}

#[test]
fn an_empty_table_is_adopted_and_one_with_others_rows_is_not() {
    let mut project = Project::new(TWO_TABLES, "");
    std::fs::create_dir(project.path("warehouse")).unwrap();
    project.catalog["warehouse"] = format!("file://{}", project.path("warehouse").display()).into();
    project.outside("create", "public.t");
    project.outside("create", "public.u");
    project.outside("append", "public.u");
    assert_mentions(&project.exits(2, "run --until-caught-up"), &["public.u already holds rows", "target ="]);
    project.set("tables.exclude = ['u']");
    project.mirror(&[upsert(1, 10)]);
    assert_eq!(versions(&project.outside("rows", "public.t")), [(1, 10)]);
}

#[test]
fn a_commit_that_is_refused_again_and_again_leaves_no_files() {
    let project = Project::new(
        "CREATE TABLE t (id int PRIMARY KEY, b bytea)",
        "table.t.partition_by = ['truncate(1, b)']",
    );
    let worker = project.start();
    worker.await_log("opened");
    let catalog = rusqlite::Connection::open(project.path("warehouse/catalog.db")).unwrap();
    catalog
        .execute_batch(
            "CREATE TRIGGER no BEFORE UPDATE ON iceberg_tables BEGIN SELECT raise(FAIL, 'no'); END",
        )
        .unwrap();
    project.feed(&[change("c", "t", 10, r#"{"id":1,"b":"AP8="}"#)]);
    eventually("it has tried a few times", || worker.metric("commit_failures_total") >= Some(3.0));
    catalog.execute_batch("DROP TRIGGER no").unwrap();
    eventually("it gets through", || project.versions("t") == [(1, 10)]);
    assert_eq!(
        project.files_in("warehouse").iter().filter(|file| file.extension().unwrap() == "parquet").count(),
        1
    );
}

#[test]
fn a_reader_that_keeps_the_catalog_open_holds_up_no_commit() {
    let project = Project::new(SCHEMA, "");
    project.run();
    let reader = rusqlite::Connection::open(project.path("warehouse/catalog.db")).unwrap();
    reader.execute_batch("BEGIN").unwrap();
    assert_eq!(reader.query_row("SELECT count(*) FROM iceberg_tables", [], |row| row.get(0)), Ok(1));
    project.mirror(&[upsert(1, 10)]);
    assert_eq!(project.versions("t"), [(1, 10)]);
}

#[test]
fn an_index_past_its_memory_is_exact_across_restarts_under_a_low_limit_on_open_files() {
    let project = Project::new(TWO_TABLES, "limits.memory = '64MiB'\ncommit.interval = '1h'");
    let history = History::new(9, 240_000, 150_000);
    // Shuffled throughout, so the last part has changes that lose to rows and tombstones on disk.
    let (most, rest) = history.records.split_at(history.records.len() * 9 / 10);
    for records in [most, rest] {
        project.feed(records);
        let script = "ulimit -Sn 32 && exec \"$0\" run --until-caught-up";
        let output = project
            .program("timeout")
            .args(["240", "sh", "-c", script, env!("CARGO_BIN_EXE_dsql-mirror")])
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    for (table, rows) in &history.expected {
        assert!(versions(&project.outside("rows", &format!("public.{table}"))) == *rows, "{table} differs");
    }
    project.set("limits.spill_folder = 'schema.sql'");
    assert_mentions(
        &project.exits(1, "run --until-caught-up"),
        &["cannot keep the index", "limits.spill_folder"],
    );
}

#[test]
fn a_copied_or_moved_warehouse_is_refused_and_the_original_is_untouched() {
    let project = Project::new(SCHEMA, "commit.max_records = 1");
    project.mirror(&[upsert(1, 10), upsert(1, 11)]);
    project.feed(&[upsert(1, 12)]);
    project.set("sink.keep_snapshots = '0s'");
    let shell =
        |script: &str| assert!(project.program("sh").args(["-c", script]).status().unwrap().success());
    shell("mkdir copy && cp -r mirror.toml schema.sql stream state warehouse copy");
    let before = project.files_in("warehouse/public");
    for verb in ["run --until-caught-up", "check", "show t"] {
        let refusal = project.exits(2, &format!("{verb} --config copy/mirror.toml"));
        assert_mentions(&refusal, &["cannot be copied or moved", "symbolic link"]);
    }
    assert_eq!(project.files_in("warehouse/public"), before);

    shell("mv warehouse moved");
    project.set("sink.warehouse = 'moved'");
    assert_mentions(&project.exits(2, "run --until-caught-up"), &["cannot be copied or moved"]);
    shell("ln -s moved warehouse");
    project.run();
    assert_eq!(versions(&project.outside("rows", "public.t")), [(1, 12)]);

    shell("rm -r copy/warehouse copy/state");
    project.exits(0, "run --until-caught-up --config copy/mirror.toml");
}
