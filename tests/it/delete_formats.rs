//! What is particular to deletion vectors and to rewriting, and changes from one format to another.

use std::{collections::BTreeSet, thread::sleep, time::Duration};

use serde_json::{Value, json};

use crate::support::{
    Project, REWRITE, SCHEMA, VECTORS, assert_mentions, eventually,
    http::request,
    on_each,
    records::{History, TWO_TABLES, change, delete, upsert, versions},
    services::{in_java_catalog, in_rest_catalog},
};

on_each!(
    [
        sqlite: |project| project,
        java: |project| in_java_catalog(project, None),
        ministack: |project| in_rest_catalog(project, "rest", None)
    ],
    [a_table_goes_from_positions_to_vectors_to_rewriting_and_never_back_to_v2]
);

on_each!(
    [
        in_java: |project| in_java_catalog(project, None),
        in_ministack: |project| in_rest_catalog(project, "rest", None)
    ],
    [a_table_that_someone_else_upgrades_pauses_until_the_settings_agree]
);

type Catalog = fn(Project) -> Project;

fn facts(project: &Project) -> Value {
    project.outside("facts", "public.t").remove(0)
}

/// The endings of the table's delete files.
fn delete_formats(facts: &Value) -> BTreeSet<&str> {
    let paths = facts["files"].as_array().unwrap().iter().map(|file| file["path"].as_str().unwrap());
    paths.filter_map(|path| Some(path.rsplit_once(".deletes.")?.1)).collect()
}

fn rows(project: &Project) -> Vec<(i64, i64)> {
    versions(&project.outside("rows", "public.t"))
}

fn a_table_goes_from_positions_to_vectors_to_rewriting_and_never_back_to_v2(catalog: Catalog) {
    let project =
        catalog(Project::new(SCHEMA, "sink.rewrite_below = 0\ntable.t.partition_by = ['bucket(2, id)']"));
    project.mirror(&Vec::from_iter((0..20).map(|id| upsert(id, 10))));
    project.mirror(&Vec::from_iter((0..6).map(|id| delete(id, 20))));
    let from = |first: i64| Vec::from_iter((first..20).map(|id| (id, 10)));
    assert_eq!(delete_formats(&facts(&project)), ["parquet"].into());

    project.set("table.t.deletes = 'vector'");
    assert_mentions(&project.exits(0, "check"), &["cannot be undone"]);
    assert_eq!(facts(&project)["metadata"]["format-version"], 2);
    project.run();
    let upgraded = facts(&project);
    assert_eq!(
        (&upgraded["metadata"]["format-version"], delete_formats(&upgraded)),
        (&json!(3), ["puffin"].into())
    );
    assert_eq!(rows(&project), from(6));
    project.mirror(&[delete(6, 30), delete(7, 30)]);
    assert_eq!((rows(&project), &facts(&project)["delete_files"]), (from(8), &json!(2)), "one for each file");

    project.set("table.t.deletes = 'position'");
    assert_mentions(&project.exits(2, "run --until-caught-up"), &["cannot go back to v2", "target ="]);
    project.set("table.t.deletes = 'rewrite'");
    project.run();
    assert_eq!((rows(&project), &facts(&project)["delete_files"]), (from(8), &json!(0)));
}

fn a_table_that_someone_else_upgrades_pauses_until_the_settings_agree(catalog: Catalog) {
    let project = catalog(Project::new(SCHEMA, "sink.rewrite_below = 0"));
    project.feed(&Vec::from_iter((0..10).map(|id| upsert(id, 10))));
    let mut worker = project.start();
    eventually("the rows are in", || worker.status()["records"]["applied"] == 10);
    let [uri, warehouse] = ["uri", "warehouse"].map(|name| project.catalog[name].as_str().unwrap());
    let prefix: String = url::form_urlencoded::byte_serialize(warehouse.as_bytes()).collect();
    let upgrade =
        json!({"requirements": [], "updates": [{"action": "upgrade-format-version", "format-version": 3}]});
    let url = format!("{uri}/v1/{prefix}/namespaces/public/tables/t");
    let (status, reply) =
        request("POST", &url, &[("content-type", "application/json")], upgrade.to_string().into());
    assert_eq!(status, 200, "{reply}");

    // A lenient catalog takes the first commit, whose reply then shows the upgrade.
    let mut deleted = 0;
    while !worker.has_exited() && deleted < 9 {
        project.feed(&[delete(deleted, 20)]);
        deleted += 1;
        sleep(Duration::from_secs(1));
    }
    assert_eq!(worker.exit_status(), Some(2));
    assert_mentions(&worker.log(), &["is Iceberg v3", "vector"]);
    project.set("sink.deletes = 'vector'");
    project.run();
    assert_eq!(rows(&project), Vec::from_iter((deleted..10).map(|id| (id, 10))));
    assert_eq!(delete_formats(&facts(&project)), ["puffin"].into());
}

#[test]
fn a_row_keeps_its_lineage_wherever_it_is_moved_and_no_two_share_an_id() {
    let project = Project::new(SCHEMA, "commit.max_records = 10\nsink.rewrite_below = 0");
    project.mirror(&Vec::from_iter((0..30).map(|id| upsert(id, 10))));
    // The first rows get their ids in the upgrade, and the others as they come.
    project.set(VECTORS);
    project.mirror(&Vec::from_iter((30..60).map(|id| upsert(id, 10))));
    let lineage = || {
        let rows = project.outside("lineage", "public.t");
        let ids: BTreeSet<_> = rows.iter().map(|row| row["_row_id"].as_i64().unwrap()).collect();
        assert_eq!(ids.len(), rows.len());
        rows
    };
    let mut wanted = lineage();
    let moves = [
        ("a compaction", "sink = { purge_deleted_after = '0s', keep_snapshots = '0s' }"),
        ("carrying", "sink = { purge_deleted_after = false, rewrite_below = '1MiB' }"),
        ("a rewrite", REWRITE),
    ];
    for (first, (what, settings)) in (1..).zip(moves) {
        let changed = [first, first + 30];
        project.set(settings);
        project.mirror(&[delete(changed[0], 20), upsert(changed[1], 20)]);
        assert_eq!(facts(&project)["delete_files"], 0, "{what}");
        let is_unchanged = |row: &&Value| !changed.contains(&row["id"].as_i64().unwrap());
        let found = lineage();
        assert!(
            found.iter().filter(is_unchanged).eq(wanted.iter().filter(is_unchanged)),
            "{what}: {found:?}"
        );
        wanted = found;
    }
    assert_eq!(wanted.len(), 57);
}

#[test]
fn duckdb_tells_apart_the_vectors_in_one_file_whatever_their_lengths() {
    let project =
        Project::new(SCHEMA, "table.t.partition_by = ['truncate(100, id)']\ncommit.interval = '1h'");
    project.set(VECTORS);
    project.mirror(&Vec::from_iter((0..4000).map(|id| upsert(id, 10))));
    let is_deleted = |id: &i64| (id + id / 100) % 100 < [90, 3, 3, 40, 3][(id / 100 % 5) as usize];
    project.mirror(&Vec::from_iter((0..4000).filter(is_deleted).map(|id| delete(id, 20))));
    assert_eq!(rows(&project), Vec::from_iter((0..4000).filter(|id| !is_deleted(id)).map(|id| (id, 10))));
}

#[test]
fn a_vector_keeps_its_own_date_beside_an_older_one() {
    let project = Project::new(
        SCHEMA,
        "commit.max_records = 10\nsink = { purge_deleted_after = '190s', keep_snapshots = '0s' }",
    );
    project.set(VECTORS);
    project.mirror(&Vec::from_iter((0..20).map(|id| upsert(id, 10))));
    project.mirror(&[delete(0, 20)]);
    sleep(Duration::from_secs(20));
    project.mirror(&[delete(1, 20), delete(10, 20)]);
    project.set("sink.purge_deleted_after = '24s'");
    project.run();
    assert_eq!((rows(&project).len(), &facts(&project)["delete_files"]), (17, &json!(1)));
}

#[test]
fn rewriting_leaves_no_delete_file_in_any_snapshot_of_a_table_or_its_history() {
    let history = History::new(3, 1500, 300);
    let project = Project::new(TWO_TABLES, "commit.max_records = 40\ntables.history = ['t']");
    project.set(REWRITE);
    project.mirror(&history.records);
    project.set("table.t.keep_history = '1d'");
    project.run();
    assert_eq!(rows(&project), history.expected["t"]);
    for table in ["public.t", "public.t_history"] {
        let facts = project.outside("facts", table).remove(0);
        let snapshots = facts["metadata"]["snapshots"].as_array().unwrap();
        assert!(snapshots.iter().any(|it| it["summary"]["operation"] == "overwrite"), "{table}");
        assert!(snapshots.iter().all(|it| it["summary"]["total-delete-files"] == "0"), "{table}");
    }
}

#[test]
fn rewriting_trims_a_history_of_more_files_than_one_step_takes() {
    let project = Project::new(SCHEMA, "table.t.history = true\ncommit.interval = '1h'");
    project.set(REWRITE);
    // Files are merged only when there are eight of like size.
    for (first, rows) in (0..10).map(|round| (round * 100_000, if round < 7 { 2 } else { 20_000 })) {
        let noise = |id| json!({"id": id, "note": format!("{:x}", rand::random::<u128>())}).to_string();
        let others = (first + 1..first + rows).map(|id| change("u", "t", 10, &noise(id)));
        project.mirror(&Vec::from_iter(others.chain([upsert(first, 10), upsert(first, 20)])));
    }
    assert_eq!(project.outside("facts", "public.t_history")[0]["data_files"], 10);
    project.set("table.t.keep_history = '1d'");
    project.run();
    let query = "SELECT count(*) - count(DISTINCT id) AS old, count(*) AS all FROM public.t_history";
    let found = project.readers(&["query", &project.catalog.to_string(), query, "public.t_history"]);
    assert_eq!(found, [json!({"old": 0, "all": 60_014})]);
}

#[test]
fn rewriting_splits_a_large_file_and_then_writes_only_the_part_that_changes() {
    const ROWS: i64 = 280_000;
    let project = Project::new(SCHEMA, "commit.interval = '1h'\nlimits.memory = '2GiB'");
    project.mirror(&Vec::from_iter((0..ROWS).map(|id| upsert(id, 10))));
    assert_eq!(facts(&project)["data_files"], 1);
    project.set(REWRITE);
    project.run();
    assert_eq!(facts(&project)["data_files"], 3);
    project.mirror(&[delete(0, 20)]);

    project.set("commit.interval = '200ms'");
    let worker = project.start();
    for id in 1..=2 {
        project.feed(&[upsert(ROWS - id, 20)]);
        eventually("it is in", || worker.status()["records"]["applied"] == ROWS + 1 + id);
    }
    let amplification = worker.metric(r#"table_write_amplification{table="public.t"}"#).unwrap();
    assert!((10_000.0..40_000.0).contains(&amplification), "{amplification}");
    worker.stop();
    let query =
        "SELECT count(*) AS rows, count(DISTINCT id) AS ids, sum(_cdc_ts_ns)::bigint AS sum FROM public.t";
    let found = project.readers(&["query", &project.catalog.to_string(), query, "public.t"]);
    assert_eq!(found, [json!({"rows": ROWS - 1, "ids": ROWS - 1, "sum": 10 * (ROWS + 1)})]);
}

#[test]
fn a_column_cannot_have_the_name_of_a_row_id() {
    let project = Project::new("CREATE TABLE t (id int PRIMARY KEY, _row_id bigint)", "");
    project.run();
    project.set(VECTORS);
    assert_mentions(&project.exits(2, "run --until-caught-up"), &["_row_id", "`renamed`"]);
    assert_eq!(facts(&project)["metadata"]["format-version"], 2);
    project.set("table.t.renamed = { _row_id = 'row_id' }");
    project.run();
}

#[test]
fn init_picks_the_format_that_suits_every_reader() {
    for (readers, deletes) in [
        ("--reader athena --reader snowflake", "position"),
        ("--reader Databricks --reader snowflake", "vector"),
        ("--reader databricks,athena", "rewrite"),
    ] {
        let project = Project::new(SCHEMA, "");
        project.exits(0, &format!("init --config new.toml {readers}"));
        assert_mentions(&project.read("new.toml"), &[&format!("deletes = \"{deletes}\"")]);
        project.exits(0, "check --deep --config new.toml");
    }
    let project = Project::new(SCHEMA, "sink.deletes = 'vectors'");
    assert_mentions(&project.exits(2, "check --offline"), &["sink.deletes", "\"vector\""]);
    let refusal = project.exits(2, "init --config new.toml --reader athena --sink-stream s");
    assert_mentions(&refusal, &["only to an Iceberg sink"]);
}
