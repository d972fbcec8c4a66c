//! Loading, verifying and repairing from a real PostgreSQL, directly and under DSQL's rules.

use crate::support::{
    assert_mentions, eventually, on_each,
    records::{change, delete, upsert},
    services::{Postgres, service},
    source::{MARKS, Source, rows},
};

type New = fn(&str, &str) -> Source;

on_each!([postgres: Source::new, dsql: Source::under_dsql_rules], [
    a_first_load_resumes_after_a_kill_and_a_row_deleted_meanwhile_stays_gone,
    verify_names_withheld_changes_and_repair_writes_only_those,
    a_lookback_rereads_its_overlap_across_rows_that_share_a_time,
    a_table_that_is_included_again_is_scanned_and_ignores_older_changes,
    after_a_repair_a_late_insert_does_not_bring_back_a_lost_delete,
    a_repair_that_is_killed_halfway_still_removes_the_ghosts_in_both_halves,
    any_key_pages_and_matches_its_spelling_on_the_stream,
    from_and_skip_pass_over_what_is_already_loaded,
    the_live_schema_is_read_again_when_a_table_or_column_appears,
    a_rolled_back_table_repairs_itself_and_a_scheduled_verify_raises_the_alarm,
    a_composite_key_is_paged_and_looked_up_without_comparing_rows,
    no_start_waits_for_a_heartbeat_before_its_first_scan,
    several_connections_read_each_row_once_whatever_the_key,
]);

fn a_first_load_resumes_after_a_kill_and_a_row_deleted_meanwhile_stays_gone(new: New) {
    let source = new(&rows(200), "");
    source.stream("UPDATE t SET note = 'new' WHERE id = 150");
    source.kill_scan_after("run", 20);
    assert_mentions(&source.project.exits(2, "backfill --skip"), &["has begun"]);
    source.project.exits(2, "backfill t --from 5");
    source.stream("DELETE FROM t WHERE id IN (1, 30, 199)");
    assert!(!source.project.run().contains("\"rows_done\":0,"), "it started over");
    assert!(source.is_mirrored());
    assert!(!source.project.run().contains("scanning"));
}

fn verify_names_withheld_changes_and_repair_writes_only_those(new: New) {
    let sink = Postgres::new("");
    for settings in [String::new(), sink.as_sink()] {
        let source = new(&rows(50), &settings);
        source.stream("UPDATE t SET note = 'first' WHERE id = 1");
        let worker = source.project.start();
        eventually("it is loaded", || source.is_mirrored());
        worker.await_log("\"scanned\"");
        source.write("INSERT INTO t VALUES (51, 'x'); UPDATE t SET note = 'x' WHERE id = 2; DELETE FROM t WHERE id = 3");
        source.stream("UPDATE t SET note = 'x' WHERE id = 4");
        // Late, but within the settling time.
        let late = source.write("UPDATE t SET note = 'x' WHERE id = 5");
        source.project.set("database.settle = '5s'");
        let mut verifying = source.project.program(env!("CARGO_BIN_EXE_dsql-mirror"));
        let verifying = verifying.arg("verify").stdout(std::process::Stdio::piped()).spawn().unwrap();
        std::thread::sleep(std::time::Duration::from_millis(1000));
        source.project.feed(&late);
        let output = verifying.wait_with_output().unwrap();
        let expected = "differs public.t (2)\nextra public.t (3)\nmissing public.t (51)\npublic.t: 50 rows; 1 missing, 1 extra, 1 differing\n";
        assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stdout)), (Some(3), expected));

        let before = source.project.versions("t");
        source.project.set("database.settle = '100ms'");
        source.project.exits(0, "verify --repair");
        assert!(source.is_mirrored());
        assert_eq!(source.project.versions("t").iter().filter(|row| !before.contains(row)).count(), 2);
        source.project.exits(0, "verify");
        worker.stop();
    }
}

fn a_lookback_rereads_its_overlap_across_rows_that_share_a_time(new: New) {
    let setup = "ALTER TABLE t ADD at timestamptz DEFAULT '2020-01-01 12:00'";
    let source = new(setup, "table.t.lookback = { column = 'at', overlap = '10m', every = '200ms' }");
    source.project.run();
    let _worker = source.project.start();
    source.write(&rows(350));
    eventually("all are read", || source.is_mirrored());
    source.write("INSERT INTO t VALUES (400, 'late', '2020-01-01 11:55'), (401, 'far ahead', '2999-01-01')");
    eventually("the late one is read", || source.is_mirrored());
    source.write("INSERT INTO t VALUES (402, 'next', '2020-01-01 12:01')");
    eventually("the cursor has not run ahead", || source.is_mirrored());
}

fn a_table_that_is_included_again_is_scanned_and_ignores_older_changes(new: New) {
    let source = new("CREATE TABLE other (id int PRIMARY KEY)", "");
    source.stream(&rows(1));
    source.project.run();
    source.project.set("tables.exclude = ['cdc.*', 't']");
    let late = source.write("UPDATE t SET note = '20'");
    source.stream("UPDATE t SET note = '30'");
    source.project.run();
    source.project.set("tables.exclude = ['cdc.*']");
    source.project.run();
    source.project.mirror(&late);
    assert!(source.is_mirrored());
}

fn after_a_repair_a_late_insert_does_not_bring_back_a_lost_delete(new: New) {
    let source = new(MARKS, "database.watermark_table = 'marks'");
    source.capture("marks");
    let with_stream = |arguments: &str| {
        let mut worker = source.project.start_with(arguments);
        let done = || worker.log().contains("\"scanned\"");
        eventually("its marker has come back", || (source.stream("SELECT"), done()).1);
        assert_eq!(worker.exit_status(), Some(0));
    };
    with_stream("run --until-caught-up");
    let late = source.write(&rows(1));
    source.write("DELETE FROM t");
    with_stream("backfill");
    source.project.mirror(&late);
    assert!(source.is_mirrored() && source.project.letters().is_empty());
    source.project.exits(2, "show marks");
}

fn a_repair_that_is_killed_halfway_still_removes_the_ghosts_in_both_halves(new: New) {
    let source = new(&rows(200), "");
    source.project.run();
    source.write("DELETE FROM t WHERE id IN (5, 195)");
    source.kill_scan_after("backfill", 20);
    assert_eq!(source.project.status()["tables"][0]["complete"], false);
    source.project.run();
    assert!(source.is_mirrored());
}

fn any_key_pages_and_matches_its_spelling_on_the_stream(new: New) {
    let source = new(
        r"CREATE TABLE k (n numeric(9,2), d date, s timestamptz, b bytea, f real, w text, PRIMARY KEY (w, n, d, s, b, f));
          INSERT INTO k SELECT n / 2.0, '0044-03-15 BC', '1970-01-01 00:00:00.000001+00', '\x00', 0.1, 'it''s' FROM generate_series(1, 250) n",
        "",
    );
    source.project.run();
    source.project.mirror(&[change(
        "d",
        "k",
        5,
        r#"{"n":"1","d":-735160,"s":1,"b":"AA==","f":0.1,"w":"it's"}"#,
    )]);
    assert_eq!(
        source.project.json("show k --json").len(),
        250,
        "the stream has moved, so the table is scanned again"
    );
    source.database.sql("DELETE FROM k WHERE n IN (1, 2)");
    assert_mentions(&source.project.exits(0, "verify k --repair"), &["0 missing, 2 extra"]);
    assert_eq!(source.project.json("show k --json").len(), 248);
    source.project.mirror(&[change(
        "d",
        "k",
        6,
        r#"{"n":"3.0","d":-735160,"s":1,"b":"AA==","f":0.1,"w":"it's"}"#,
    )]);
    assert_mentions(&source.project.exits(3, "verify k"), &["1 missing, 0 extra"]);
}

fn from_and_skip_pass_over_what_is_already_loaded(new: New) {
    let source = new(&rows(10), "");
    source.project.exits(2, "backfill t --from x");
    source.project.exits(0, "backfill t --from 8");
    source.project.run();
    assert_eq!(source.project.versions("t"), [(8, 0), (9, 0), (10, 0)]);
    let skipping = new(&rows(10), "");
    skipping.project.exits(0, "backfill --skip");
    skipping.project.mirror(&[upsert(1, 10), delete(2, 10)]);
    assert_eq!(skipping.project.versions("t"), [(1, 10)]);
}

fn the_live_schema_is_read_again_when_a_table_or_column_appears(new: New) {
    let source = new(&rows(2), "");
    let worker = source.project.start();
    eventually("it is loaded", || source.is_mirrored());
    source.database.sql(
        "CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1); ALTER TABLE t ADD size int",
    );
    source.capture("later");
    source.stream("INSERT INTO later VALUES (2); UPDATE t SET size = 7");
    eventually("the new table is whole", || source.project.versions("later").len() == 2);
    worker.stop();
    assert_eq!(source.project.outside("rows", "public.t")[0]["size"], 7);
    assert!(source.project.letters().is_empty());
}

fn a_rolled_back_table_repairs_itself_and_a_scheduled_verify_raises_the_alarm(new: New) {
    let source = new(&rows(20), "database.verify_every = '1s'");
    source.project.run();
    source.project.outside("roll_back", "public.t");
    let worker = source.project.start();
    eventually("it is repaired", || source.is_mirrored());
    source.write("DELETE FROM t WHERE id < 4");
    eventually("the damage is seen", || worker.metric("verify_differences{table=\"public.t\"}") == Some(3.0));
    assert_mentions(&worker.get("/").1, &["verify --repair public.t"]);
}

#[test]
fn the_watermark_table_is_created_if_permitted_and_explained_if_not() {
    let role = crate::support::services::unique();
    let source = Source::new(
        &format!("CREATE ROLE {role} LOGIN; GRANT SELECT ON t TO {role}"),
        "database.watermark_table = 'marks'",
    );
    source
        .project
        .set(&format!("database.url = '{}'", source.database.0.replace("postgres@", &format!("{role}@"))));
    assert_mentions(&source.project.exits(2, "run"), &["CREATE TABLE", "varchar(2048)", "GRANT"]);
    source.project.set(&format!("database.url = '{}'", source.database.0));
    let _worker = source.project.start();
    eventually("it is there", || source.database.sql("SELECT to_regclass('marks')") == "marks");
}

#[test]
fn sslmode_means_what_it_does_to_libpq() {
    let (source, root) = (Source::new("SELECT", ""), format!("sslrootcert={}/root.pem", service("TLS")));
    for (host, options, status) in [
        ("127.0.0.1", "sslmode=require".to_owned(), 0),
        ("127.0.0.1", "sslmode=verify-full".to_owned(), 1),
        ("127.0.0.1", format!("sslmode=verify-full&{root}"), 0),
        ("localhost", format!("sslmode=verify-full&{root}"), 1),
        ("localhost", format!("sslmode=verify-ca&{root}"), 0),
        ("127.0.0.1", "sslmode=sometimes".to_owned(), 2),
    ] {
        source
            .project
            .set(&format!("database.url = '{}?{options}'", source.database.0.replace("127.0.0.1", host)));
        source.project.exits(status, "check");
    }
}

fn a_composite_key_is_paged_and_looked_up_without_comparing_rows(new: New) {
    // Pages of 100 rows end in the middle of each key column's runs.
    let source = new(
        "CREATE TABLE k (a int, b text, c int, PRIMARY KEY (a, b, c));
         INSERT INTO k SELECT n / 70, n / 9 % 8, n FROM generate_series(0, 499) n",
        "database.rows_per_second = 100",
    );
    source.project.exits(0, "backfill k --from 2,3");
    let count = || source.project.json("show k --json").len().to_string();
    assert_eq!(count(), source.database.sql("SELECT count(*) FROM k WHERE (a, b) >= (2, '3')"));
    source.project.set("database.rows_per_second = false");
    source.project.exits(0, "backfill k");
    source.database.sql("DELETE FROM k WHERE c % 4 = 0");
    assert_mentions(&source.project.exits(0, "verify k --repair"), &["375 rows; 0 missing, 125 extra"]);
    assert_eq!(count(), "375");
}

fn no_start_waits_for_a_heartbeat_before_its_first_scan(new: New) {
    for _ in 0..8 {
        let source = new(MARKS, "database.watermark_table = 'marks'");
        source.capture("marks");
        let (worker, mut written) = (source.project.start(), Vec::new());
        eventually("it has scanned", || {
            let records = source.write("SELECT");
            source.project.feed(&records);
            written.extend(records.into_iter().filter(|record| !record.is_empty()));
            worker.log().contains("\"scanned\"")
        });
        // A heartbeat at the start and the marker. The next heartbeat would come after 30 s.
        assert!(written.len() <= 2, "{written:#?}");
    }
}

#[test]
fn check_gives_every_missing_grant_as_one_block_that_covers_later_tables() {
    let role = crate::support::services::unique();
    let source = Source::new(
        &format!(
            r#"CREATE ROLE {role} LOGIN; CREATE SCHEMA "Sales"; CREATE TABLE "Sales".o (id int PRIMARY KEY);
               CREATE TABLE fine (id int PRIMARY KEY); GRANT SELECT (id) ON fine TO {role}"#
        ),
        "database.watermark_table = 'marks'",
    );
    source
        .project
        .set(&format!("database.url = '{}'", source.database.0.replace("postgres@", &format!("{role}@"))));
    let report = source.project.exits(1, "check");
    let after_heading = report.lines().skip_while(|line| !line.starts_with("failed  grants")).skip(1);
    let block: String = after_heading.take_while(|line| line.starts_with(' ')).collect();
    assert_mentions(&block, &[r#"GRANT USAGE ON SCHEMA "Sales""#, "CREATE TABLE"]);
    assert!(!block.contains("fine"), "{block}");
    source.database.sql(&block);
    source.database.sql(r#"CREATE TABLE "Sales".later (id int PRIMARY KEY)"#);
    assert_mentions(&source.project.exits(0, "check"), &["Sales.later", "marks can be written"]);
}

fn several_connections_read_each_row_once_whatever_the_key(new: New) {
    // Rows this wide make pages of about 100, which end within each key column's runs. One numeric has two spellings.
    let source = new(
        "CREATE TABLE wide AS SELECT n, repeat('x', 20000) AS pad FROM generate_series(1, 700) n;
         CREATE TABLE a (id uuid PRIMARY KEY, pad text); INSERT INTO a SELECT md5(n::text)::uuid, pad FROM wide;
         CREATE TABLE b (x int, y text, n int, pad text, PRIMARY KEY (x, y, n));
         INSERT INTO b SELECT n / 330, n / 40 % 9, n, pad FROM wide;
         CREATE TABLE c (x numeric, n int, pad text, PRIMARY KEY (x, n));
         INSERT INTO c SELECT round(n / 250, n % 2), n, pad FROM wide; DROP TABLE wide",
        "database.connections = 8\ntables.include = ['a', 'b', 'c']",
    );
    assert_eq!(source.project.run().matches(r#""rows":700"#).count(), 3);
    for tables in ["a", "b", "c", "a b c"] {
        for verdict in source.project.json(&format!("verify {tables} --json")) {
            assert_eq!((&verdict["rows"], &verdict["loading"]), (&700.into(), &false.into()), "{verdict}");
        }
    }
}

#[test]
fn verify_waits_once_for_all_tables_and_says_which_is_still_loading() {
    let setup = (0..9).map(|n| format!("CREATE TABLE t{n} (id int PRIMARY KEY);")).collect::<String>();
    let source = Source::new(&setup, "");
    source.project.run();
    source.database.sql(&(0..9).map(|n| format!("INSERT INTO t{n} VALUES (1);")).collect::<String>());
    source.database.sql("CREATE TABLE z (id int PRIMARY KEY)");
    let report = source.project.env("RUST_LOG", "info").exits(3, "verify");
    assert_eq!((report.matches("waiting for late").count(), report.matches("1 missing").count()), (1, 9));
    assert_eq!(report.matches("; it is still loading").count(), 1);
    assert_mentions(&report, &["public.z is still loading"]);
}
