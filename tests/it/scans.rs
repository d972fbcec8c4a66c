//! Loading, verifying and repairing from a real PostgreSQL, whose triggers stand in for DSQL's stream.

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually, json_lines,
    records::{change, delete, upsert},
    services::{Postgres, service},
};

const CAPTURE: &str = "
    CREATE SCHEMA cdc; CREATE TABLE cdc.log (record text); CREATE SEQUENCE cdc.version START 1000;
    CREATE FUNCTION cdc.capture() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO cdc.log SELECT jsonb_build_object('op', CASE TG_OP WHEN 'DELETE' THEN 'd' ELSE 'u' END, 'before', OLD, 'after', NEW,
            'source', jsonb_build_object('ts_ns', nextval('cdc.version'), 'schema', TG_TABLE_SCHEMA, 'table', TG_TABLE_NAME));
        RETURN NULL;
    END $$;";

struct Source {
    database: Postgres,
    project: Project,
}

impl Source {
    /// `setup` runs before the stream begins.
    fn new(setup: &str, settings: &str) -> Self {
        let database = Postgres::new(&format!("{SCHEMA} {setup}; {CAPTURE}"));
        let project = Project::new(
            "",
            &format!(
                "schema = false\ntables.exclude = ['cdc.*']\ndatabase = {{ url = '{}', settle = '1s' }}",
                database.0
            ),
        );
        project.set(settings);
        let source = Self { database, project };
        source.capture("t");
        source
    }

    fn capture(&self, table: &str) {
        self.database.sql(&format!("CREATE TRIGGER cdc AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION cdc.capture()"));
    }

    /// Runs statements, and returns their records and any others not yet taken.
    fn write(&self, sql: &str) -> Vec<String> {
        self.database
            .sql(&format!("{sql}; DELETE FROM cdc.log RETURNING record"))
            .lines()
            .map(str::to_owned)
            .collect()
    }

    fn stream(&self, sql: &str) {
        self.project.feed(&self.write(sql));
    }

    fn is_mirrored(&self) -> bool {
        let rows = json_lines(&String::from_utf8(self.project.output("show t --json").stdout).unwrap());
        let mut rows: Vec<_> =
            rows.iter().map(|row| (row["id"].as_i64(), row["note"].as_str().unwrap_or_default())).collect();
        rows.sort();
        let rows: Vec<_> = rows.iter().map(|(id, note)| format!("{}|{note}", id.unwrap())).collect();
        rows.join("\n") == self.database.sql("SELECT id, note FROM t ORDER BY id")
    }

    /// Starts a slow scan, and kills it once it has committed this many rows.
    fn kill_scan_after(&self, arguments: &str, rows: u64) {
        self.project.set("database.rows_per_second = 10");
        let _worker = self.project.start_with(arguments);
        let scanned =
            || self.project.status()["tables"][0]["scan"].as_str()?.split(' ').nth(1)?.parse::<u64>().ok();
        eventually("it is partway", || scanned() >= Some(rows));
        self.project.set("database.rows_per_second = false");
    }
}

fn rows(count: u32) -> String {
    format!("INSERT INTO t SELECT n, 'old' FROM generate_series(1, {count}) n")
}

#[test]
fn e1_a_first_load_resumes_after_a_kill_and_a_row_deleted_meanwhile_stays_gone() {
    let source = Source::new(&rows(200), "");
    source.stream("UPDATE t SET note = 'new' WHERE id = 150");
    source.kill_scan_after("run", 20);
    assert_mentions(&source.project.exits(2, "backfill --skip"), &["has begun"]);
    source.project.exits(2, "backfill t --from 5");
    source.stream("DELETE FROM t WHERE id IN (1, 30, 199)");
    assert!(!source.project.run().contains("\"rows_done\":0,"), "it started over");
    assert!(source.is_mirrored());
    assert!(!source.project.run().contains("scanning"));
}

#[test]
fn e2_verify_names_withheld_changes_and_repair_writes_only_those() {
    let sink = Postgres::new("");
    for settings in [String::new(), sink.as_sink()] {
        let source = Source::new(&rows(50), &settings);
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

#[test]
fn e3_a_lookback_rereads_its_overlap_across_rows_that_share_a_time() {
    let setup = "ALTER TABLE t ADD at timestamptz DEFAULT '2020-01-01 12:00'";
    let source = Source::new(setup, "table.t.lookback = { column = 'at', overlap = '10m', every = '200ms' }");
    source.project.run();
    let _worker = source.project.start();
    source.write(&rows(350));
    eventually("all are read", || source.is_mirrored());
    source.write("INSERT INTO t VALUES (400, 'late', '2020-01-01 11:55'), (401, 'far ahead', '2999-01-01')");
    eventually("the late one is read", || source.is_mirrored());
    source.write("INSERT INTO t VALUES (402, 'next', '2020-01-01 12:01')");
    eventually("the cursor has not run ahead", || source.is_mirrored());
}

#[test]
fn e4_a_table_that_is_included_again_is_scanned_and_ignores_older_changes() {
    let source = Source::new("CREATE TABLE other (id int PRIMARY KEY)", "");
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

#[test]
fn e5_after_a_repair_a_late_insert_does_not_bring_back_a_lost_delete() {
    let source = Source::new(
        "CREATE TABLE marks (id varchar(64) PRIMARY KEY, type varchar(32), data varchar(2048))",
        "database.watermark_table = 'marks'",
    );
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

#[test]
fn e6_a_repair_that_is_killed_halfway_still_removes_the_ghosts_in_both_halves() {
    let source = Source::new(&rows(200), "");
    source.project.run();
    source.write("DELETE FROM t WHERE id IN (5, 195)");
    source.kill_scan_after("backfill", 20);
    assert_eq!(source.project.status()["tables"][0]["complete"], false);
    source.project.run();
    assert!(source.is_mirrored());
}

#[test]
fn b2_any_key_pages_and_matches_its_spelling_on_the_stream() {
    let source = Source::new(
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

#[test]
fn from_and_skip_pass_over_what_is_already_loaded() {
    let source = Source::new(&rows(10), "");
    source.project.exits(2, "backfill t --from x");
    source.project.exits(0, "backfill t --from 8");
    source.project.run();
    assert_eq!(source.project.versions("t"), [(8, 0), (9, 0), (10, 0)]);
    let skipping = Source::new(&rows(10), "");
    skipping.project.exits(0, "backfill --skip");
    skipping.project.mirror(&[upsert(1, 10), delete(2, 10)]);
    assert_eq!(skipping.project.versions("t"), [(1, 10)]);
}

#[test]
fn the_live_schema_is_read_again_when_a_table_or_column_appears() {
    let source = Source::new(&rows(2), "");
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

#[test]
fn a_rolled_back_table_repairs_itself_and_a_scheduled_verify_raises_the_alarm() {
    let source = Source::new(&rows(20), "database.verify_every = '1s'");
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
