//! A history holds each version once, and agrees with its table.

use std::{collections::BTreeSet, thread::sleep, time::Duration};

use chrono::{TimeDelta, Utc};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use serde_json::{Value, json};

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    histories::{Subject, assert_agrees, expect, versions_in},
    json_lines,
    mirror::{Mirror, Sink},
    on_each,
    records::{History, TWO_TABLES, change, chunked, delete, upsert, versions},
    services::{in_java_catalog, in_rest_catalog},
};

const ON: &str = "tables.history = ['public.*']";

on_each!(
    [
        sqlite: Subject::iceberg,
        java: |schema| Subject(in_java_catalog(Project::new(schema, ""), None), None),
        s3tables: |schema| Subject(in_rest_catalog(Project::new(schema, ""), "s3tables", None), None),
        postgres: Subject::postgres
    ],
    [
        late_superseded_and_chunked_changes_are_each_there_once,
        kills_and_a_second_reading_leave_each_version_once_and_a_cursor_sees_it_once,
        keep_history_keeps_the_version_that_was_current_at_its_limit,
    ]
);

on_each!(
    [local: Subject::iceberg, database: Subject::postgres],
    [
        turning_it_on_seeds_it_and_turning_it_on_again_fills_in_what_it_missed,
        a_table_without_a_key_has_only_a_history,
        the_views_and_show_give_the_table_as_it_was,
        a_dropped_history_pauses_its_table_until_someone_agrees,
    ]
);

on_each!(
    [scanned_into_iceberg: Sink::Sqlite, scanned_into_postgres: Sink::Postgres],
    [
        it_agrees_after_a_load_a_repair_and_changes_below_the_floor,
        it_follows_migrations_and_outlives_its_table,
        a_narrower_key_does_not_join_old_rows,
        a_lookback_adds_only_rows_that_have_changed,
    ]
);

type New = fn(&str) -> Subject;

fn with_history(new: New, schema: &str) -> Subject {
    let subject = new(schema);
    subject.0.set(ON);
    subject
}

fn late_superseded_and_chunked_changes_are_each_there_once(new: New) {
    let subject = with_history(new, SCHEMA);
    let project = &subject.0;
    let in_pieces = chunked("t", 15, r#"{"id":1,"note":"in pieces"}"#, 2);
    // The second delete has more than its key, as a trigger would send it.
    let full_delete = change("d", "t", 50, r#"{"id":2,"note":"v40"}"#);
    project.mirror(&[upsert(1, 30), upsert(1, 10), upsert(1, 10), upsert(2, 40), in_pieces[1].clone()]);
    project.mirror(&[upsert(1, 20), upsert(1, 30), upsert(1, 10), full_delete, delete(3, 7)]);
    project.mirror(&[&in_pieces[0], &in_pieces[2], &upsert(3, 6), &upsert(2, 40)]);
    let wanted = expect(&[
        (1, 10, "update"),
        (1, 15, "insert"),
        (1, 20, "update"),
        (1, 30, "update"),
        (2, 40, "update"),
        (2, 50, "delete"),
        (3, 6, "update"),
        (3, 7, "delete"),
    ]);
    let rows = subject.rows("t_history");
    assert_eq!(versions_in(&rows), wanted);
    for row in &rows {
        assert_eq!(row["_cdc_tx_id"], row["_cdc_ts_ns"].to_string());
        assert_eq!(row["note"].is_null(), row["_cdc_op"] == "delete", "{row}");
    }
    assert_agrees(&rows, &subject.rows("t"));

    project.exits(0, "checkpoint reset --to earliest");
    project.run();
    assert_eq!(subject.history("t"), wanted);
    assert_eq!(project.status()["tables"][0]["history_target"], "public.t_history");
    assert_mentions(&project.exits(0, "check"), &["written to public.t and public.t_history"]);
}

/// The key and version of each whole record for the table.
fn distinct(records: &[String], table: &str) -> Vec<i64> {
    let records = json_lines(&records.join("\n"));
    let own = records.iter().filter(|record| record["source"]["table"] == table);
    Vec::from_iter(own.map(|record| record["source"]["ts_ns"].as_i64().unwrap()).collect::<BTreeSet<_>>())
}

fn kills_and_a_second_reading_leave_each_version_once_and_a_cursor_sees_it_once(new: New) {
    let subject = with_history(new, TWO_TABLES);
    let project = &subject.0;
    project.set("commit = { max_records = 40, interval = '50ms' }");
    let (stream, mut rng) = (History::new(7, 1500, 60), SmallRng::seed_from_u64(7));
    let (mut seen, mut cursor) = (Vec::new(), String::new());
    let mut poll = || {
        let rows = json_lines(&String::from_utf8(project.output("show t_history --json").stdout).unwrap());
        let loaded_at = |row: &Value| row["_cdc_loaded_at"].as_str().unwrap().to_owned();
        let new: Vec<_> = rows.iter().filter(|row| loaded_at(row) > cursor).collect();
        seen.extend(new.iter().map(|row| row["_cdc_ts_ns"].as_i64().unwrap()));
        cursor = new.into_iter().map(loaded_at).max().unwrap_or(cursor.clone());
    };
    for records in stream.records.chunks(stream.records.len().div_ceil(8)) {
        project.feed(records);
        let worker = project.start();
        worker.await_log("opened");
        sleep(Duration::from_millis(rng.random_range(0..400)));
        drop(worker);
        poll();
    }
    project.exits(0, "checkpoint reset --to earliest");
    project.run();
    poll();

    seen.sort();
    assert_eq!(seen, distinct(&stream.records, "t"));
    for table in ["t", "u"] {
        let rows = subject.rows(&format!("{table}_history"));
        let mut found: Vec<_> = versions(&rows).into_iter().map(|(_, version)| version).collect();
        found.sort();
        assert_eq!(found, distinct(&stream.records, table));
        assert!(rows.iter().all(|row| row["_cdc_op"] != "snapshot"));
        assert_agrees(&rows, &subject.rows(table));
    }
}

fn days_ago(days: i64) -> i64 {
    (Utc::now() - TimeDelta::days(days)).timestamp() * 1_000_000_000
}

fn keep_history_keeps_the_version_that_was_current_at_its_limit(new: New) {
    let subject = with_history(new, SCHEMA);
    let project = &subject.0;
    let [oldest, older, old, young] = [90, 60, 40, 5].map(days_ago);
    project.mirror(&[
        upsert(1, oldest),
        upsert(1, older),
        upsert(1, young),
        upsert(2, oldest),
        upsert(3, oldest),
    ]);
    project.mirror(&[delete(3, older)]);
    project.set("table.t.keep_history = '30d'");
    project.run();
    let kept = [(1, older, "update"), (1, young, "update"), (2, oldest, "update"), (3, older, "delete")];
    assert_eq!(subject.history("t"), expect(&kept));

    // One that is late and was current at the limit takes the other's place, and none comes back.
    project.mirror(&[upsert(1, old)]);
    project.exits(0, "checkpoint reset --to earliest");
    let worker = project.start();
    eventually("it has read all again", || worker.metric("records_read_total") == Some(7.0));
    assert_eq!(worker.metric("history_versions_total"), Some(0.0));
    worker.stop();
    assert_eq!(subject.history("t"), expect(&[&[(1, old, "update")], &kept[1..]].concat()));
    assert_mentions(&project.exits(2, &format!("show t --at {older}")), &["keep_history"]);
}

fn turning_it_on_seeds_it_and_turning_it_on_again_fills_in_what_it_missed(new: New) {
    let subject = new(SCHEMA);
    let project = &subject.0;
    project.mirror(&[
        upsert(1, 10),
        upsert(1, 20),
        upsert(2, 10),
        upsert(3, 10),
        upsert(4, 10),
        delete(4, 11),
    ]);
    project.set("table.t.history = true");
    // The late version of row 4 must not pass for its present one.
    project.mirror(&[upsert(1, 30), upsert(1, 20), upsert(4, 9)]);
    let mut wanted = vec![(1, 20, "snapshot"), (1, 30, "update"), (2, 10, "snapshot"), (3, 10, "snapshot")];
    wanted.extend([(4, 9, "update"), (4, 11, "delete")]);
    assert_eq!(subject.history("t"), expect(&wanted));

    project.set("table.t.history = false");
    project.mirror(&[upsert(2, 40), delete(3, 41)]);
    assert_eq!(project.status()["unmirrored"], json!(["public.t_history"]));
    project.set("table.t.history = true");
    project.run();
    wanted.extend([(2, 40, "snapshot"), (3, 41, "delete")]);
    wanted.sort();
    assert_eq!(subject.history("t"), expect(&wanted));
    assert_eq!(project.status()["unmirrored"], json!([]));
}

fn a_table_without_a_key_has_only_a_history(new: New) {
    let subject = with_history(new, "CREATE TABLE log (id integer, note text)");
    let project = &subject.0;
    let without_id =
        |version: i64, note: &str| change("c", "log", version, &json!({"id": 1, "note": note}).to_string());
    let record = |op: &str, version: i64, id: &str| {
        let image = if op == "d" { "null" } else { r#"{"id":1,"note":"the same"}"# };
        let mut record: Value = serde_json::from_str(&change(op, "log", version, image)).unwrap();
        record["transaction"] = json!({"total_records": 2, "record_id": id});
        record.to_string()
    };
    project.mirror(&[record("c", 10, "a"), record("c", 20, "a"), without_id(5, "x"), without_id(5, "x")]);
    project.mirror(&[record("c", 10, "b"), record("c", 10, "a"), record("d", 30, "a"), without_id(5, "y")]);
    project.exits(0, "checkpoint reset --to earliest");
    project.run();
    let rows = subject.rows("log_history");
    let mut found: Vec<_> =
        rows.iter().map(|row| (row["_cdc_ts_ns"].as_i64().unwrap(), row["note"].as_str())).collect();
    found.sort();
    let same = Some("the same");
    assert_eq!(found, [(5, Some("x")), (5, Some("y")), (10, same), (10, same), (20, same), (30, None)]);
    assert_eq!(project.json("show log --json").len(), 6);
    let status = project.status();
    assert_eq!((&status["healthy"], &status["records"]["applied"]), (&json!(true), &json!(6)), "{status}");
    assert_mentions(&project.exits(2, "erase log 1"), &["no primary key"]);
}

fn the_views_and_show_give_the_table_as_it_was(new: New) {
    let schema = r#"CREATE TABLE t (id integer PRIMARY KEY, note text, "an ""odd"" `name`" integer)"#;
    let subject = with_history(new, schema);
    let project = &subject.0;
    let second = |count: i64| (1_790_000_000 + count) * 1_000_000_000;
    let changes = [upsert(1, second(1)), upsert(1, second(3)), delete(1, second(5)), upsert(2, second(2))];
    project.mirror(&[&changes[2], &changes[3], &delete(3, second(1))]);
    project.mirror(&[&changes[1], &changes[0]]);
    let states = [
        vec![],
        vec![(1, 1)],
        vec![(1, 1), (2, 2)],
        vec![(1, 3), (2, 2)],
        vec![(1, 3), (2, 2)],
        vec![(2, 2)],
    ];
    for (at, state) in (0..).zip(&states) {
        let wanted: Vec<_> = state.iter().map(|&(id, count)| (id, second(count))).collect();
        let time = format!("2026-09-21T14:13:{}Z", 20 + at);
        assert_eq!(versions(&project.json(&format!("show t --at {time} --json"))), wanted, "{time}");
        if at % 2 == 1 {
            let query = format!(
                "SELECT * FROM public.t_history_versions \
                 WHERE _cdc_valid_from <= '{time}' AND (_cdc_is_current OR _cdc_valid_to > '{time}')"
            );
            assert_eq!(versions(&subject.query_views(&["public.t_history"], &query)), wanted, "{time}");
        }
    }
    let query = "SELECT id, note, _cdc_is_deleted FROM public.t_history_soft_delete ORDER BY id";
    let row = |id: i64, note: Option<i64>, is_deleted: bool| json!({"id": id, "note": note.map(|it| format!("v{}", second(it))), "_cdc_is_deleted": is_deleted});
    let wanted = [row(1, Some(3), true), row(2, Some(2), false), row(3, None, true)];
    assert_eq!(subject.query_views(&["public.t_history"], query), wanted);

    let past = project.json("show t --key 1 --versions --json");
    assert_eq!(
        Vec::from_iter(past.iter().map(|row| row["_cdc_ts_ns"].as_i64().unwrap())),
        [1, 3, 5].map(second)
    );
    assert_eq!(versions(&project.json("show t --key 2 --json")), [(2, second(2))]);
    assert_eq!(
        versions(&project.json(&format!("show t --key 1 --at {} --json", second(2)))),
        [(1, second(1))]
    );
    assert_mentions(&project.exits(2, "show t --key x"), &["key column id", "integer"]);
}

fn a_dropped_history_pauses_its_table_until_someone_agrees(new: New) {
    let subject = with_history(new, SCHEMA);
    let project = &subject.0;
    project.mirror(&[upsert(1, 10), upsert(1, 20)]);
    match &subject.1 {
        Some(database) => drop(database.sql("TRUNCATE t_history")),
        None => drop(project.outside("drop", "public.t_history")),
    }
    assert_mentions(
        &project.exits(3, "run --until-caught-up"),
        &["history table public.t_history", "Restore it"],
    );
    assert_eq!(project.status()["healthy"], false);
    project.exits(0, "resume t");
    project.run();
    project.exits(0, "checkpoint reset --to earliest");
    project.run();
    assert_eq!(subject.history("t"), expect(&[(1, 10, "update"), (1, 20, "snapshot")]));
}

fn assert_mirror_agrees(mirror: &Mirror) {
    mirror.assert_exact("public.t");
    assert_agrees(&mirror.rows("public.t_history"), &mirror.rows("public.t"));
}

fn notes(mirror: &Mirror, column: &str) -> Vec<String> {
    let mut rows = mirror.rows("public.t_history");
    rows.sort_by_key(|row| {
        (row["_cdc_ts_ns"].as_i64(), row["_cdc_loaded_at"].to_string(), row["id"].to_string())
    });
    rows.iter().filter_map(|row| Some(row[column].as_str()?.to_owned())).collect()
}

fn it_agrees_after_a_load_a_repair_and_changes_below_the_floor(sink: Sink) {
    let mirror =
        Mirror::new(sink, &format!("{SCHEMA} INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')"), ON);
    let (source, project) = (&mirror.source, mirror.project());
    project.run();
    // Each second record is lost, and each first one comes only after a scan that finds nothing to do for its key.
    let late = [
        source.write("UPDATE t SET note = 'brief' WHERE id = 1"),
        source.write("INSERT INTO t VALUES (9, 'gone')"),
    ];
    source.write("UPDATE t SET note = 'a' WHERE id = 1; DELETE FROM t WHERE id = 9");
    source.write("UPDATE t SET note = 'lost' WHERE id = 2; DELETE FROM t WHERE id = 3");
    mirror.migrate("INSERT INTO t VALUES (4, 'd')");
    project.exits(0, "backfill");
    assert_mirror_agrees(&mirror);
    project.mirror(&late.concat());
    assert_mirror_agrees(&mirror);
    let all = notes(&mirror, "note");
    assert!(all.contains(&"brief".into()) && all.contains(&"gone".into()), "{all:?}");

    // On a quiet stream each scan has the same version.
    source.write("UPDATE t SET note = 'lost again' WHERE id = 2");
    project.exits(0, "backfill");
    assert_mirror_agrees(&mirror);
    project.exits(0, "backfill t --from 1");
    let count = mirror.rows("public.t_history").len();
    project.exits(0, "backfill t --from 1");
    assert_eq!(mirror.rows("public.t_history").len(), count);
    assert_mirror_agrees(&mirror);
}

fn it_follows_migrations_and_outlives_its_table(sink: Sink) {
    let mirror = Mirror::new(sink, &format!("{SCHEMA} INSERT INTO t VALUES (1, 'first')"), ON);
    mirror.project().run();
    mirror.migrate("ALTER TABLE t RENAME note TO remark; UPDATE t SET remark = 'second'");
    mirror.migrate("ALTER TABLE t ADD extra integer; INSERT INTO t VALUES (2, 'third', 3)");
    assert_eq!(notes(&mirror, "remark"), ["first", "second", "third"]);
    assert_mirror_agrees(&mirror);

    mirror.migrate(
        "DROP TABLE t; CREATE TABLE t (id integer PRIMARY KEY, remark integer); INSERT INTO t VALUES (2, 7)",
    );
    mirror.assert_exact("public.t");
    assert_eq!(notes(&mirror, "remark_former_1"), ["first", "second", "third"]);
    assert_agrees(&mirror.rows("public.t_history"), &mirror.rows("public.t"));

    // A new table's first changes are history too, though a scan stands in for them in the table.
    mirror.migrate("CREATE TABLE u (id integer PRIMARY KEY); INSERT INTO u VALUES (1); DELETE FROM u");
    assert_eq!(mirror.rows("public.u_history").len(), 2);
    // The scan has the version of the last change, and must not add that again.
    mirror.migrate("CREATE TABLE w (id integer PRIMARY KEY); INSERT INTO w VALUES (1)");
    assert_eq!(mirror.rows("public.w_history").len(), 1);
}

fn a_narrower_key_does_not_join_old_rows(sink: Sink) {
    let old = "CREATE TABLE t (tenant integer, id integer, PRIMARY KEY (tenant, id)); INSERT INTO t VALUES (1, 5), (2, 5)";
    let mirror = Mirror::new(sink, old, ON);
    mirror.project().run();
    mirror.migrate("DROP TABLE t; CREATE TABLE t (id integer PRIMARY KEY); INSERT INTO t VALUES (5)");
    let trouble = mirror.project().status()["trouble"].to_string();
    assert_mentions(&trouble, &["the history of public.t lacks changes"]);
    mirror.migrate("DELETE FROM t");
    assert_mentions(&mirror.project().exits(0, "erase t 5"), &["2 versions", "from before its key changed"]);
    assert_eq!(Vec::from_iter(mirror.rows("public.t_history").iter().map(|row| &row["id_former_1"])), [5, 5]);
}

fn a_lookback_adds_only_rows_that_have_changed(sink: Sink) {
    let setup = format!("{SCHEMA} INSERT INTO t VALUES (1, 'a'), (2, 'b')");
    let mirror =
        Mirror::new(sink, &setup, &format!("{ON}\ntable.t.lookback = {{ column = 'id', overlap = 9 }}"));
    mirror.project().run();
    mirror.source.write("UPDATE t SET note = 'lost' WHERE id = 2");
    mirror.migrate("INSERT INTO t VALUES (3, 'c')");
    mirror.migrate("INSERT INTO t VALUES (4, 'd')");
    assert_eq!(notes(&mirror, "note"), ["a", "b", "c", "lost", "d"]);
    assert_mirror_agrees(&mirror);
}

#[test]
fn the_cursor_rises_though_an_earlier_worker_was_ahead() {
    let subject = with_history(Subject::postgres, SCHEMA);
    let (project, database) = (&subject.0, subject.1.as_ref().unwrap());
    project.mirror(&[upsert(1, 10)]);
    database.sql("UPDATE t_history SET _cdc_loaded_at = '2100-01-01Z'");
    project.mirror(&[upsert(1, 20), delete(1, 21)]);
    // The rows that show it are gone, and the state store still knows.
    project.exits(0, "erase t 1");
    project.mirror(&[upsert(2, 30)]);
    assert_eq!(database.sql("SELECT _cdc_loaded_at = '2100-01-01 00:00:00.002Z' FROM t_history"), "t");
}

#[test]
fn small_files_are_compacted_and_a_look_up_reads_only_the_files_that_it_needs() {
    let subject = with_history(Subject::iceberg, SCHEMA);
    let project = &subject.0;
    project.set("commit.max_records = 1");
    project.mirror(&Vec::from_iter((1..=30).map(|version| upsert(version % 3, version))));
    let facts = project.outside("facts", "public.t_history").remove(0);
    assert!(facts["data_files"].as_u64().unwrap() < 10, "{facts}");
    assert_eq!(facts["metadata"]["partition-specs"][0]["fields"][0]["transform"], "day");

    let before = project.files_in("warehouse");
    project.mirror(&[upsert(100, 100)]);
    let is_new_data =
        |file: &std::path::PathBuf| !before.contains(file) && file.extension() == Some("parquet".as_ref());
    project
        .files_in("warehouse")
        .into_iter()
        .filter(is_new_data)
        .for_each(|it| std::fs::write(it, "x").unwrap());
    assert_eq!(project.json("show t --key 1 --versions --json").len(), 10);
    assert_eq!(versions(&project.json("show t --at 2 --json")), [(1, 1), (2, 2)]);
    project.exits(1, "show t --key 100 --versions");
}

#[test]
fn settings_that_cannot_give_a_history_are_refused_with_the_reason() {
    let firehose = Project::new(SCHEMA, &format!("{ON}\nsink = {{ kind = 'firehose', stream = 's' }}"));
    assert_mentions(&firehose.exits(2, "check --offline"), &["tables.history", "append"]);
    let unasked = Project::new(SCHEMA, "table.t.keep_history = '30d'");
    assert_mentions(&unasked.exits(2, "check --offline"), &["keep_history", "needs history = true"]);
    assert_mentions(&Project::new(SCHEMA, "").exits(2, "views"), &["no table has a history"]);
    let column = Project::new("CREATE TABLE t (id integer PRIMARY KEY, _cdc_op text)", ON);
    assert_mentions(&column.exits(2, "check --offline"), &["_cdc_op", "renamed"]);

    // The table that had the name first keeps it.
    let project = Project::new(&format!("{SCHEMA} CREATE TABLE t_history (LIKE t INCLUDING ALL)"), "");
    project.mirror(&[upsert(1, 10)]);
    project.set("table.t.history = true");
    project.feed(&[change("u", "t_history", 5, r#"{"id":7}"#)]);
    assert_mentions(
        &project.exits(2, "run --until-caught-up"),
        &["the history of public.t", "history_target"],
    );
    assert_eq!(project.versions("t_history"), [(7, 5)]);
    project.set("tables.exclude = ['t_history']");
    assert_mentions(&project.exits(2, "run --until-caught-up"), &["is no history table", "history_target"]);
}
