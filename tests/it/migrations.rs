//! Migrations are followed unaided, and never leave a wrong table that passes for a right one.

use serde_json::{Value, json};

use crate::{
    firehose,
    support::{
        Project, assert_mentions, eventually,
        mirror::{Mirror, Sink},
        on_each,
        records::change,
        services::Postgres,
        source::Source,
    },
};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, a int, b int)";
const ROWS: &str = "INSERT INTO t VALUES (1, 10, 100), (2, 20, 200), (3, 30, 300)";
const SWAP: &str = "ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME x TO b";
const WIDEN: &str =
    "ALTER TABLE t ADD m bigint; UPDATE t SET m = a; ALTER TABLE t DROP a; ALTER TABLE t RENAME m TO a;
                     UPDATE t SET a = 5000000000 WHERE id = 1";

fn mirrored(sink: Sink, settings: &str) -> Mirror {
    let mirror = Mirror::new(sink, &format!("{TABLE}; {ROWS}"), settings);
    mirror.project().run();
    mirror
}

on_each!([sqlite: Sink::Sqlite, java: Sink::Java, postgres: Sink::Postgres], [
    a_type_that_is_changed_by_copy_and_rename_is_followed_step_by_step_or_at_once,
    a_name_that_goes_to_another_column_takes_its_values_along_whatever_comes_late,
    a_renamed_column_keeps_its_values_without_a_scan,
    a_table_that_is_created_again_has_only_its_new_rows,
    a_table_that_takes_anothers_name_takes_its_sink_table,
    a_sink_table_that_is_no_longer_mirrored_is_listed_until_it_is_dropped,
    renamed_may_come_late,
]);

fn a_type_that_is_changed_by_copy_and_rename_is_followed_step_by_step_or_at_once(sink: Sink) {
    for steps in [vec![WIDEN], WIDEN.split(';').collect()] {
        let mirror = mirrored(sink, "");
        steps.iter().for_each(|step| drop(mirror.migrate(step)));
        mirror.assert_exact("public.t");
        assert_mentions(&mirror.project().exits(0, "status"), &["the name a has gone to another column"]);
    }
}

fn a_name_that_goes_to_another_column_takes_its_values_along_whatever_comes_late(sink: Sink) {
    for migration in [
        "ALTER TABLE t DROP a; ALTER TABLE t RENAME b TO a",
        SWAP,
        "ALTER TABLE t RENAME a TO c; ALTER TABLE t ADD a int",
        "ALTER TABLE t DROP a; ALTER TABLE t ADD a int",
        "ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME id TO a; ALTER TABLE t RENAME x TO id",
    ] {
        let mirror = mirrored(sink, "");
        let late = mirror.source.write("UPDATE t SET a = 11 WHERE id = 1");
        mirror.migrate(migration);
        mirror.project().mirror(&late);
        mirror.assert_exact("public.t");
    }
}

fn a_renamed_column_keeps_its_values_without_a_scan(sink: Sink) {
    let mirror = mirrored(sink, "");
    let late = mirror.source.write("UPDATE t SET a = 11 WHERE id = 1");
    let mut log = mirror.migrate("ALTER TABLE t RENAME a TO c; UPDATE t SET c = 21 WHERE id = 2");
    log += &mirror.migrate("ALTER TABLE t RENAME id TO code");
    log += &mirror.project().mirror(&late);
    mirror.assert_exact("public.t");
    assert_eq!(
        (log.matches("column a was renamed to c").count(), log.contains("scanning")),
        (1, false),
        "{log}"
    );
    assert_eq!(mirror.rows("public.t")[0].get("a"), None);
}

fn a_table_that_is_created_again_has_only_its_new_rows(sink: Sink) {
    let mirror = mirrored(sink, "");
    for (key, value) in
        [("id int", "7"), ("id text", "'seven'"), ("id uuid", "gen_random_uuid()"), ("code bigint", "7")]
    {
        let late = mirror.source.write("UPDATE t SET a = a + 1");
        mirror.migrate(&format!(
            "DROP TABLE t; CREATE TABLE t ({key} PRIMARY KEY, a int); INSERT INTO t VALUES ({value}, 1)"
        ));
        mirror.project().mirror(&late);
        mirror.assert_exact("public.t");
    }
}

fn a_table_that_takes_anothers_name_takes_its_sink_table(sink: Sink) {
    let mirror = mirrored(sink, "");
    mirror.migrate(
        "CREATE TABLE t_new (id int PRIMARY KEY, a text); INSERT INTO t_new VALUES (3, 'new'), (4, 'new');
         DROP TABLE t; ALTER TABLE t_new RENAME TO t",
    );
    mirror.assert_exact("public.t");
    mirror.migrate("CREATE SCHEMA old; ALTER TABLE t SET SCHEMA old; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (9)");
    mirror.assert_exact("public.t");
    mirror.assert_exact("old.t");
}

fn a_sink_table_that_is_no_longer_mirrored_is_listed_until_it_is_dropped(sink: Sink) {
    let mirror = mirrored(sink, "");
    let project = mirror.project();
    mirror.migrate("ALTER TABLE t RENAME TO u; DELETE FROM u WHERE id = 1");
    mirror.assert_exact("public.u");
    project.set("table.u.target = 'public.v'");
    assert_mentions(
        &project.exits(0, "check"),
        &["public.t: it is no longer mirrored", "public.u: it is no longer"],
    );
    project.run();
    assert_eq!(project.status()["unmirrored"], json!(["public.t", "public.u"]));
    assert_mentions(&project.exits(0, "status"), &["no longer mirrored", "public.t, public.u"]);

    match &mirror.copy {
        Some(copy) => drop(copy.sql("DROP TABLE t")),
        None => drop(project.outside("drop", "public.t")),
    }
    assert!(!project.exits(0, "check").contains("public.t:"));
    project.run();
    assert_eq!(project.status()["unmirrored"], json!(["public.u"]));
}

fn renamed_may_come_late(sink: Sink) {
    let mirror = mirrored(sink, "");
    let project = mirror.project();
    project.set("database = false\nschema.file = 'schema.sql'");
    project.write("schema.sql", TABLE);
    project.run();
    // A dump shows no rename.
    project.write("schema.sql", TABLE.replace(" a ", " c "));
    let log = mirror
        .migrate("ALTER TABLE t RENAME a TO c; UPDATE t SET c = 11 WHERE id = 1; DELETE FROM t WHERE id = 3");
    assert_mentions(&log, &["set `renamed`"]);
    project.set("table.t.renamed.a = 'c'");
    project.run();
    mirror.migrate("UPDATE t SET b = 0 WHERE id = 1");
    mirror.assert_exact("public.t");
    assert_eq!(mirror.rows("public.t")[0].get("a"), None);
}

#[test]
fn partition_columns_are_followed_too() {
    for sink in [Sink::Sqlite, Sink::Java] {
        let mirror = mirrored(sink, "table.t.partition_by = ['a', 'bucket(2, b)']");
        for migration in [WIDEN, SWAP, "ALTER TABLE t RENAME a TO c", "ALTER TABLE t DROP b"] {
            mirror.migrate(&format!("{migration}; INSERT INTO t SELECT max(id) + 1 FROM t"));
            mirror.assert_exact("public.t");
        }
    }
}

#[test]
fn a_partition_that_has_its_columns_name_keeps_it_through_a_swap() {
    let mirror = Mirror::new(
        Sink::Java,
        &format!("{TABLE}; {ROWS}"),
        "schema.file = 'schema.sql'\ntable.t.partition_by = ['a']",
    );
    mirror.project().write("schema.sql", TABLE);
    mirror.project().run();
    mirror.project().write("schema.sql", format!("{TABLE}; {SWAP}"));
    mirror.migrate(SWAP);
    mirror.assert_exact("public.t");
}

#[test]
fn a_running_worker_sees_a_migration_that_has_no_records() {
    let mirror = mirrored(Sink::Postgres, "");
    let worker = mirror.project().start();
    worker.await_state("t", "following");
    mirror.source.database.sql(SWAP);
    worker.await_log("has gone to another column");
    worker.await_state("t", "following");
    mirror.assert_exact("public.t");
    assert_mentions(&worker.get("/").1, &["column a was renamed to b"]);
}

#[test]
fn a_name_that_came_and_went_between_two_looks_is_noticed_by_its_records() {
    for migration in [
        "ALTER TABLE t RENAME a TO x; UPDATE t SET x = 0; ALTER TABLE t RENAME x TO a",
        "ALTER TABLE t RENAME id TO x; DELETE FROM t WHERE x = 1; ALTER TABLE t RENAME x TO code",
        "ALTER TABLE t RENAME TO x; UPDATE x SET a = 0; ALTER TABLE x RENAME TO t",
        "ALTER TABLE t ADD d int; UPDATE t SET d = id; ALTER TABLE t RENAME d TO c; ALTER TABLE t ADD d int",
    ] {
        let mirror = mirrored(Sink::Postgres, "");
        mirror.migrate(migration);
        mirror.assert_exact("public.t");
    }
}

#[test]
fn a_restored_cluster_is_matched_by_name_and_scanned() {
    let mirror = mirrored(Sink::Postgres, "table.t.exclude_columns = ['a']");
    mirror.migrate("ALTER TABLE t RENAME a TO secret");
    let restored = Postgres::new(
        "CREATE TABLE t (b int, secret int, id int PRIMARY KEY); INSERT INTO t VALUES (100, 10, 1), (5, 20, 2)",
    );
    mirror.project().set(&format!("database.url = '{}'", restored.0));
    mirror.project().run();
    assert_eq!(
        mirror.copy.unwrap().sql("SELECT to_jsonb(t) - '_cdc_ts_ns' - '_cdc_rescued' FROM t ORDER BY id"),
        "{\"b\": 100, \"id\": 1}\n{\"b\": 5, \"id\": 2}"
    );
}

#[test]
fn an_excluded_column_that_takes_a_mirrored_name_under_a_running_worker_never_reaches_the_sink() {
    let mirror = mirrored(Sink::Sqlite, "table.t.exclude_columns = ['b']");
    let worker = mirror.project().start();
    worker.await_state("t", "following");
    mirror.source.stream(&format!("{SWAP}; INSERT INTO t (id, a, b) VALUES (4, 400, 40)"));
    eventually("the row is there", || mirror.project().versions("t").len() == 4);
    worker.stop();
    for snapshot in mirror.project().outside("history", "public.t") {
        let values = snapshot["rows"].as_array().unwrap().iter().flat_map(|row| [&row["a"], &row["b"]]);
        assert!(values.filter_map(Value::as_i64).all(|value| value < 100), "{snapshot}");
    }
}

#[test]
fn on_change_pause_holds_back_what_discards_until_resume() {
    let mirror = mirrored(Sink::Postgres, "schema.on_change = 'pause'");
    let project = mirror.project();
    mirror.migrate("ALTER TABLE t RENAME b TO c");
    let before = mirror.rows("public.t");
    project.exits(0, "pause t");
    mirror
        .source
        .stream("DROP TABLE t; CREATE TABLE t (id text PRIMARY KEY); INSERT INTO t VALUES ('seven')");
    project.run();
    project.exits(0, "resume t");
    assert_mentions(&project.exits(3, "run --until-caught-up"), &["another table", "on_change"]);
    let worker = project.start();
    assert_mentions(&worker.await_state("t", "paused").to_string(), &["dsql-mirror resume public.t"]);
    assert_eq!(mirror.rows("public.t"), before);
    project.exits(0, "resume t");
    worker.await_state("t", "following");
    mirror.assert_exact("public.t");
}

#[test]
fn firehose_pauses_and_says_what_to_change() {
    let (requests, stubbed) = firehose::stubbed(|_, _| false);
    let mut source = Source::new("", "sink = { kind = 'firehose', stream = 'f' }");
    source.project.environment = stubbed.environment.clone();
    source.project.run();
    source.stream("ALTER TABLE t RENAME note TO memo; INSERT INTO t VALUES (1, 'a')");
    assert_mentions(
        &source.project.exits(3, "run --until-caught-up"),
        &["note was renamed to memo", "Rename the columns there"],
    );
    assert_eq!(firehose::sent(&requests), [] as [String; 0]);
    source.project.exits(0, "resume t");
    source.project.run();
    assert_eq!(firehose::sent(&requests)[0], "update 1 1000");
}

#[test]
fn a_file_alone_is_followed_as_far_as_it_shows_and_then_pauses_the_table() {
    let project = Project::new(
        &format!("{TABLE}; CREATE TABLE other (id int PRIMARY KEY);"),
        "table.t.exclude_columns = ['b']",
    );
    let migrate = |statements: &str| {
        project.write("schema.sql", format!("{}\n{statements};", project.read("schema.sql")))
    };
    project.mirror(&[change("c", "t", 10, r#"{"id":1,"a":10,"b":100}"#)]);
    migrate("ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME b TO d");
    project.mirror(&[
        change("c", "t", 20, r#"{"id":2,"a":20,"b":200}"#),
        change("c", "t", 30, r#"{"id":3,"c":30,"d":300}"#),
    ]);
    let expected =
        [1, 2, 3].map(|id| json!({"id": id, "c": id * 10, "_cdc_ts_ns": id * 10, "_cdc_rescued": null}));
    assert_eq!(project.outside("rows", "public.t"), expected);

    migrate("ALTER TABLE t DROP c; ALTER TABLE t ADD c bigint");
    project.feed(&[change("c", "other", 40, r#"{"id":1}"#)]);
    for _ in 0..2 {
        assert_mentions(
            &project.exits(2, "run --until-caught-up"),
            &["the name c has gone", "[database]", "target ="],
        );
    }
    assert_eq!(
        (project.versions("other"), project.outside("rows", "public.t")),
        (vec![(1, 40)], expected.into())
    );
    project.set("table.t.target = 'public.t2'");
    project.run();
}

#[test]
fn a_value_that_is_rescued_for_its_type_stays_a_warning() {
    let project = Project::new("CREATE TABLE t (id int PRIMARY KEY, n int, price numeric(5,2))", "");
    project.mirror(&[change("c", "t", 10, r#"{"id":1,"price":"NaN"}"#)]);
    assert_eq!(project.status()["trouble"], json!([]));
    project.mirror(&[change("c", "t", 20, r#"{"id":1,"n":5000000000}"#)]);
    project.run();
    assert_mentions(&project.exits(0, "status"), &["do not fit the type of column n,"]);
    project.exits(0, "resume t");
    project.run();
    assert_eq!(project.status()["trouble"], json!([]));
}

#[test]
fn check_says_what_a_schema_would_do_and_changes_nothing() {
    let mirror = mirrored(Sink::Postgres, "");
    let project = mirror.project();
    let state = project.files_in("state");
    let actions = |schema: &str| {
        project.write("next.sql", schema);
        let lines = project.json("check --schema next.sql --json");
        lines
            .iter()
            .map(|line| format!("{} {}", line["table"], line["action"]).replace('"', ""))
            .collect::<Vec<_>>()
    };
    assert_eq!(actions(TABLE), ["public.t nothing"]);
    assert_eq!(actions(&format!("{TABLE}; ALTER TABLE t RENAME a TO c")), ["public.t follow"]);
    assert_eq!(
        actions(&format!("{TABLE}; ALTER TABLE t RENAME TO u")),
        ["public.t leave", "public.u create"]
    );
    assert_eq!(actions(&format!("{TABLE}; {WIDEN}")), ["public.t scan"]);
    assert_eq!(actions(&TABLE.replace("a int", "a text")), ["public.t scan"]);

    project.set("schema.on_change = 'pause'");
    assert_mentions(
        &project.exits(3, "check --schema next.sql"),
        &["public.t: would pause", "was integer and is now text"],
    );
    assert_eq!(project.files_in("state"), state);

    let offline = Project::new(TABLE, "");
    offline.write("next.sql", format!("{TABLE}; {SWAP}"));
    assert_mentions(&offline.exits(3, "check --offline --schema next.sql"), &["would pause", "[database]"]);
    offline.write("next.sql", "CREATE TABLE t (");
    assert_mentions(&offline.exits(2, "check --schema next.sql"), &["next.sql: line 1"]);
}

#[test]
fn a_scratch_table_that_came_and_went_sets_off_no_scan_of_tables_that_it_is_unlike() {
    let mirror = mirrored(Sink::Sqlite, "");
    let log = mirror.migrate("CREATE TABLE s (id int PRIMARY KEY, z int); INSERT INTO s VALUES (1, 1); DELETE FROM s; DROP TABLE s");
    assert!(log.contains("no table of this name") && !log.contains("scanning"), "{log}");
    mirror.assert_exact("public.t");
}

#[test]
fn check_takes_no_deployed_migration_for_a_new_one() {
    let history = format!("{TABLE}; ALTER TABLE t DROP b; ALTER TABLE t ADD b int");
    let mirror = Mirror::new(Sink::Sqlite, &history, "schema.on_change = 'pause'");
    mirror.project().write("next.sql", &history);
    assert_eq!(mirror.project().exits(0, "check --schema next.sql"), "public.t: no change\n");
}

#[test]
fn a_table_that_is_given_a_departed_ones_target_is_scanned() {
    let mirror = mirrored(Sink::Postgres, "");
    mirror.migrate("CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (7, 70, 700)");
    mirror.project().set("table.u.target = 'public.t'");
    mirror.migrate("DROP TABLE t");
    mirror.compare("public.u", &mirror.rows("public.t"), &[]).unwrap();
}
