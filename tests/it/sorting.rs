//! `sort_by`, and the bloom filters that compaction writes.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use serde_json::{Value, json};

use crate::support::{
    Project, Switch, assert_mentions, eventually,
    mirror::{Mirror, Sink},
    on_each,
    records::{change, delete, versions},
    relay::relay,
    services::{in_java_catalog, service},
};

const SCHEMA: &str = r#"CREATE TABLE t (id int PRIMARY KEY, "Customer" int, note text)"#;

on_each!([position: "position", vector: "vector", rewrite: "rewrite"], [
    rows_that_change_during_a_sort_are_found_in_their_new_places,
]);

fn row(id: i64, version: i64) -> String {
    let customer = (id % 11 != 0).then_some(id * 7919 % 1000);
    let note = format!("{:032x}", (id as u128 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835));
    change("u", "t", version, &json!({"id": id, "Customer": customer, "note": note}).to_string())
}

fn facts(project: &Project) -> Value {
    project.outside("facts", "public.t").remove(0)
}

#[test]
fn compaction_sorts_more_rows_than_fit_in_memory_and_filters_a_scattered_key() {
    const ROWS: i64 = 60_000;
    let project = Project::new(SCHEMA, "commit.interval = '1h'");
    project.mirror(&Vec::from_iter((0..ROWS).map(|id| row(id, 10))));
    project.set("table.t.sort_by = ['customer DESC', 'note']\nlimits.memory = '64MiB'");
    project.run();
    let facts = facts(&project);
    assert_eq!((&facts["data_files"], &facts["files"][0]["sort_order"]), (&json!(1), &json!(1)));
    assert_eq!(facts["metadata"]["default-sort-order-id"], 1);

    let file = facts["files"][0]["path"].as_str().unwrap().trim_start_matches("file://");
    let query = format!(
        "SELECT count(*) AS rows, bool_and(file_row_number = place) AS is_sorted,
            (SELECT count(*) > 20 AND bool_and(bloom_filter_length > 0)
             FROM parquet_metadata('{file}') WHERE path_in_schema = 'id') AS has_small_filtered_groups
         FROM (SELECT file_row_number, row_number() OVER (ORDER BY customer DESC NULLS LAST, note) - 1 AS place
               FROM read_parquet('{file}', file_row_number = true))"
    );
    let wanted = json!({"rows": ROWS, "is_sorted": true, "has_small_filtered_groups": true});
    assert_eq!(project.readers(&["sql", &query]), [wanted]);

    project.set("table.t.sort_by = ['custommer']");
    assert_mentions(&project.exits(2, "check --offline"), &["sort_by", "did you mean Customer"]);
}

fn rows_that_change_during_a_sort_are_found_in_their_new_places(deletes: &str) {
    let (holds, has_begun) = (Switch::default(), Arc::new(AtomicBool::new(false)));
    let (holding, begun) = (holds.clone(), has_begun.clone());
    // With only new rows so far, the first to read a data file is the compaction.
    let storage = relay(service("MINISTACK"), None, move |sent| {
        if sent.starts_with("GET") && sent.contains(".parquet") && !begun.swap(true, SeqCst) {
            eventually("the commit is done", || !holding.is_on());
        }
    });
    let settings = format!(
        "commit.max_records = 5\ntable.t.sort_by = ['Customer']\nsink = {{ deletes = '{deletes}', rewrite_below = 0 }}"
    );
    let project = in_java_catalog(Project::new(SCHEMA, &settings), None).env("AWS_ENDPOINT_URL", &storage);
    holds.set(true);
    project.feed(&Vec::from_iter((0..40).map(|id| row(id, 10))));
    let worker = project.start();
    eventually("a compaction has begun", || has_begun.load(SeqCst));
    project.feed(&[delete(3, 20), row(17, 20)]);
    eventually("the commit is done", || worker.status()["records"]["applied"] == 42);
    holds.set(false);
    // With `rewrite` it has lost to the commit, whose own rewriting has sorted what it touched.
    eventually("a file is sorted", || facts(&project)["files"].to_string().contains(r#""sort_order":1"#));
    project.feed(&[delete(39, 30)]);
    eventually("the index has followed", || worker.status()["records"]["applied"] == 43);
    let wanted = (0..39).filter(|id| *id != 3).map(|id| (id, if id == 17 { 20 } else { 10 }));
    assert_eq!(versions(&project.outside("rows", "public.t")), Vec::from_iter(wanted));
    assert_eq!(facts(&project)["metadata"].to_string().contains("\"replace\""), deletes != "rewrite");
    assert_eq!(worker.log().matches("\"opened\"").count(), 1, "the index was not rebuilt");
}

#[test]
fn an_order_follows_its_column_and_may_go_back_to_an_earlier_one() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, a int, b int); INSERT INTO t VALUES (1, 2, 3)";
    let mirror = Mirror::new(Sink::Java, setup, "");
    let project = mirror.project();
    for (columns, order_id) in [("'a', 'b'", 1), ("'b'", 2), ("'a', 'b'", 1)] {
        project.set(&format!("table.t.sort_by = [{columns}]"));
        project.run();
        assert_eq!(facts(project)["metadata"]["default-sort-order-id"], order_id);
    }
    mirror.migrate("ALTER TABLE t RENAME b TO c; INSERT INTO t VALUES (2, 3, 4)");
    assert_eq!(facts(project)["metadata"]["default-sort-order-id"], 1);
    mirror.migrate("ALTER TABLE t DROP a; INSERT INTO t VALUES (3, 4)");
    assert_eq!(facts(project)["metadata"]["default-sort-order-id"], 2);
    mirror.assert_exact("public.t");
}
