//! One table's trouble is that table's alone: it stops, keeps its place, and catches up exactly.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::support::{
    Project, Switch, assert_mentions, eventually,
    http::serve,
    on_each,
    records::{History, TWO_TABLES, chunked, delete, upsert, upsert_in},
    services::{Kinesis, Postgres, in_faulty_catalog},
    source::Source,
};

/// A project, and how to break and mend its sink table `u`.
struct Subject {
    project: Project,
    set_broken: Box<dyn Fn(bool)>,
}

fn in_iceberg() -> Subject {
    let broken = Switch::default();
    let seen = broken.clone();
    let project = in_faulty_catalog(Project::new(TWO_TABLES, ""), move |sent| {
        seen.is_on() && sent.path.ends_with("/u")
    });
    Subject { project, set_broken: Box::new(move |is_broken| broken.set(is_broken)) }
}

fn in_postgres() -> Subject {
    let sink = Postgres::new("");
    let project = Project::new(TWO_TABLES, &sink.as_sink());
    let set_broken = move |is_broken| {
        sink.sql(match is_broken {
            true => "ALTER TABLE u ADD CONSTRAINT never CHECK (false) NOT VALID",
            false => "ALTER TABLE u DROP CONSTRAINT never",
        });
    };
    Subject { project, set_broken: Box::new(set_broken) }
}

on_each!([iceberg: in_iceberg(), postgres: in_postgres()], [
    a_failing_table_stops_alone_and_catches_up_through_kills,
    a_paused_table_stays_paused_through_a_restart_and_misses_nothing,
    the_cut_waits_for_a_table_that_has_stopped,
]);

fn a_failing_table_stops_alone_and_catches_up_through_kills(Subject { project, set_broken }: Subject) {
    let history = History::new(3, 900, 30);
    let parts: Vec<_> = history.records.chunks(history.records.len().div_ceil(3)).collect();
    project.mirror(parts[0]);
    set_broken(true);
    for part in &parts[1..] {
        let worker = project.start();
        project.feed(part);
        let table = worker.await_state("u", "failing");
        assert!(table["reason"].is_string() && table["remedy"].is_string(), "{table}");
        worker.await_state("t", "following");
    }
    let worker = project.start();
    eventually("the sound table is exact", || project.versions("t") == history.expected["t"]);
    eventually("status names the other", || {
        project.exits(0, "status").starts_with("In trouble, 1 of 2 tables stopped")
    });
    worker.await_state("u", "failing");
    assert_eq!(worker.metric(r#"table_state{state="failing",table="public.u"}"#), Some(1.0));
    assert_mentions(&worker.get("/").1, &["public.u is failing"]);

    set_broken(false);
    eventually("both are exact", || history.is_in(&project));
    worker.await_state("u", "following");
    eventually("it is healthy", || worker.status()["healthy"] == true);
    assert_eq!(project.letters(), [] as [Value; 0]);
}

fn a_paused_table_stays_paused_through_a_restart_and_misses_nothing(Subject { project, .. }: Subject) {
    let pieces = chunked("t", 30, r#"{"id":3,"note":"in pieces"}"#, 2);
    project.mirror(&[upsert(1, 10), upsert(2, 10), pieces[0].clone()]);
    let worker = project.start();
    project.exits(0, "pause t");
    project.feed(&[delete(1, 20), upsert_in("u", 1, 20), pieces[1].clone(), pieces[2].clone()]);
    eventually("the other table goes on", || project.versions("u") == [(1, 20)]);
    assert_eq!(worker.await_state("t", "paused")["remedy"], "dsql-mirror resume public.t");
    assert!(worker.status()["summary"].as_str().unwrap().starts_with("Healthy, 1 of 2 tables paused"));
    drop(worker);

    project.mirror(&[upsert(1, 15), upsert(2, 25)]);
    assert_eq!(project.versions("t"), [(1, 10), (2, 10)]);
    project.exits(0, "resume t");
    project.run();
    assert_eq!(project.versions("t"), [(2, 25), (3, 30)]);
    assert_mentions(&project.exits(2, "pause tt"), &["public.t"]);
}

fn the_cut_waits_for_a_table_that_has_stopped(Subject { project, set_broken }: Subject) {
    project.set("commit = { consistency = 'transaction', allowed_lateness = '100ms' }");
    project.mirror(&[upsert(1, 10), upsert_in("u", 1, 10)]);
    let before = project.status()["cut_ts_ns"].clone();
    set_broken(true);
    let worker = project.start();
    project.feed(&[upsert(1, 20), upsert_in("u", 1, 20)]);
    eventually("the sound table's cut moves", || {
        worker.status()["tables"][0]["cut_ts_ns"].as_i64() >= Some(20)
    });
    let status = worker.status();
    assert_eq!([&status["cut_ts_ns"], &status["tables"][1]["cut_ts_ns"]], [&before; 2]);
    set_broken(false);
    eventually("the cut moves", || worker.status()["cut_ts_ns"].as_i64() >= Some(20));
    assert_eq!(project.versions("u"), [(1, 20)]);
}

#[test]
fn a_unique_index_in_the_sink_fails_its_table_and_check_names_it() {
    let sink = Postgres::new("");
    let project = Project::new(TWO_TABLES, &sink.as_sink());
    project.mirror(&[upsert(1, 10)]);
    sink.sql("CREATE UNIQUE INDEX once ON t (note)");
    project.feed(&[upsert(2, 10), upsert_in("u", 1, 10)]);
    assert_mentions(&project.exits(1, "run --until-caught-up"), &["public.t", "once"]);
    assert_eq!(project.versions("u"), [(1, 10)]);
    assert_mentions(&project.exits(0, "check"), &["warning table public.t", "once", "unique index"]);
    sink.sql("DROP INDEX once");
    project.run();
    assert_eq!(project.versions("t"), [(1, 10), (2, 10)]);
}

#[test]
fn a_lock_on_one_sink_table_is_named_while_the_others_flow() {
    let sink = Postgres::new("");
    let project = Project::new(TWO_TABLES, &sink.as_sink());
    project.mirror(&[upsert(1, 10)]);
    let worker = project.start();
    worker.await_state("t", "following");
    let mut session =
        Command::new("psql").args([&sink.0, "-Xqo/dev/null"]).stdin(Stdio::piped()).spawn().unwrap();
    session.stdin.as_mut().unwrap().write_all(b"BEGIN; SELECT * FROM t FOR SHARE;\n").unwrap();
    eventually("the lock is held", || sink.sql("SELECT xmax <> 0 FROM t") == "t");

    project.feed(&[upsert(1, 20), upsert_in("u", 1, 20)]);
    assert_mentions(&worker.await_state("t", "failing").to_string(), &["lock", "pg_locks"]);
    project.feed(&[upsert_in("u", 1, 30)]);
    eventually("the other table flows", || project.versions("u") == [(1, 30)]);
    assert_eq!(worker.status()["healthy"], false);
    session.wait().unwrap();
    eventually("it catches up", || project.versions("t") == [(1, 20)]);
}

#[test]
fn a_new_table_that_wants_anothers_target_pauses_alone() {
    let source = Source::new("INSERT INTO t VALUES (1, 'a')", "");
    let worker = source.project.start();
    worker.await_state("t", "following");
    source.database.sql(r#"CREATE TABLE "T" (id int PRIMARY KEY)"#);
    source.capture(r#""T""#);
    source.stream(r#"INSERT INTO "T" VALUES (7); INSERT INTO t VALUES (2, 'b')"#);
    assert_mentions(&worker.await_state("T", "paused").to_string(), &["target"]);
    eventually("the sound table goes on", || source.is_mirrored());
    assert_eq!(worker.log().matches(r#""opened""#).count(), 1, "its index was not rebuilt");
    worker.stop();

    source.stream("INSERT INTO t VALUES (3, 'c')");
    assert_mentions(&source.project.exits(2, "run --until-caught-up"), &["public.T"]);
    assert!(source.is_mirrored());
    source.project.set("table.'public.T'.target = 'public.big_t'");
    source.project.run();
    assert_eq!(source.project.json("show T --json")[0]["id"], 7);
}

#[test]
fn renaming_an_excluded_column_stops_no_table_and_leaks_nothing() {
    let source = Source::new(
        "CREATE TABLE u (id int PRIMARY KEY, secret text)",
        "table.u.exclude_columns = ['secret']",
    );
    source.capture("u");
    let worker = source.project.start();
    worker.await_state("u", "following");
    source.stream(
        "ALTER TABLE u RENAME secret TO hidden; INSERT INTO u VALUES (1, 's'); INSERT INTO t VALUES (1, 'a')",
    );
    eventually("both go on", || source.is_mirrored() && source.project.versions("u").len() == 1);
    worker.stop();
    let rows = source.project.outside("rows", "public.u");
    assert_eq!((rows.len(), rows[0].get("hidden"), &rows[0]["_cdc_rescued"]), (1, None, &Value::Null));

    source.project.set("table.u.exclude_columns = ['hiden']");
    source.stream("INSERT INTO t VALUES (2, 'b')");
    assert_mentions(&source.project.exits(2, "run --until-caught-up"), &["did you mean hidden?"]);
    assert!(source.is_mirrored());
    assert_mentions(&source.project.exits(2, "resume u"), &["exclude_columns"]);
}

#[test]
fn status_says_how_long_the_stream_keeps_what_a_paused_table_lacks() {
    let stream = Kinesis::new(2);
    let project = Project::new(TWO_TABLES, &stream.settings());
    let worker = project.start();
    worker.await_state("t", "following");
    project.exits(0, "pause t");
    let history = History::new(4, 300, 20);
    stream.put(&history.records);
    eventually("the other table is exact", || project.versions("u") == history.expected["u"]);
    eventually("status has the time", || project.exits(0, "status").contains("leave the stream in 23h"));
    assert!(worker.metric(r#"table_retention_left_seconds{table="public.t"}"#) > Some(80_000.0));
    project.exits(0, "resume t");
    eventually("both are exact", || history.is_in(&project));
    assert_eq!(worker.await_state("t", "following")["seconds_left"], Value::Null);
}

#[test]
fn a_paused_table_whose_records_are_gone_is_scanned_or_says_so() {
    let source = Source::new("CREATE TABLE u (LIKE t INCLUDING ALL)", "schema.file = 'schema.sql'");
    let project = &source.project;
    project.write("schema.sql", TWO_TABLES);
    project.run();
    project.exits(0, "pause t");
    source.stream("INSERT INTO t VALUES (1, 'missed')");
    project.run();
    std::fs::remove_file(project.path("stream/00000.jsonl")).unwrap();
    project.run();
    project.exits(0, "resume t");

    let with_database = project.read("mirror.toml");
    project.set("database = false");
    assert_mentions(&project.exits(3, "run --until-caught-up"), &["records are lost"]);
    project.write("mirror.toml", with_database);
    project.run();
    assert!(source.is_mirrored());
}

#[test]
fn firehose_gets_each_change_of_a_paused_table_once_it_is_resumed() {
    let (sender, delivered) = std::sync::mpsc::channel();
    let firehose = serve(move |request| {
        let answer = |record: &Value| {
            sender.send(crate::firehose::decoded(&record["Data"])["_cdc_table"].clone()).unwrap();
            json!({"RecordId": "r"})
        };
        let results: Vec<_> =
            request.json()["Records"].as_array().into_iter().flatten().map(answer).collect();
        (200, json!({"FailedPutCount": 0, "RequestResponses": results}).to_string())
    });
    let project = Project::new(TWO_TABLES, "sink = { kind = 'firehose', stream = 'f' }")
        .env("AWS_ENDPOINT_URL", &firehose);
    project.exits(0, "pause u");
    project.mirror(&[upsert(1, 10), upsert_in("u", 1, 10)]);
    project.mirror(&[upsert(2, 10)]);
    project.exits(0, "resume u");
    project.run();
    assert_eq!(delivered.try_iter().collect::<Vec<_>>(), ["public.t", "public.t", "public.u"]);
}

#[test]
fn a_table_can_be_paused_while_the_whole_sink_is_down() {
    let firehose = serve(|request| match request.json().get("Records") {
        Some(_) => (500, json!({"__type": "ServiceUnavailableException"}).to_string()),
        None => (200, "{}".into()),
    });
    let project = Project::new(TWO_TABLES, "sink = { kind = 'firehose', stream = 'f' }")
        .env("AWS_ENDPOINT_URL", &firehose);
    project.feed(&[upsert(1, 10)]);
    let worker = project.start();
    eventually("commits fail", || worker.metric("commit_failures_total") >= Some(1.0));
    project.exits(0, "pause t");
    eventually("nothing waits for the sink", || worker.status()["healthy"] == true);
    assert_eq!(worker.status()["records"]["deferred"], 1);
}

#[test]
fn catching_up_brings_back_no_letter_that_was_dropped() {
    let project = Project::new(TWO_TABLES, "");
    project.exits(0, "pause u");
    project.mirror(&["{broken".into(), upsert_in("u", 1, 10)]);
    project.exits(0, &format!("dead-letters drop {}", project.letters()[0]["id"].as_str().unwrap()));
    project.exits(0, "resume u");
    project.run();
    assert_eq!((project.versions("u"), project.letters()), (vec![(1, 10)], vec![]));
}

#[test]
fn a_slow_trigger_fails_its_table_alone() {
    let sink = Postgres::new("");
    let project = Project::new(TWO_TABLES, &sink.as_sink());
    project.run();
    sink.sql(
        "CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(600); RETURN NEW; END';
         CREATE TRIGGER slow BEFORE INSERT ON u FOR EACH ROW EXECUTE FUNCTION dawdle()",
    );
    project.feed(&[upsert(1, 10), upsert_in("u", 1, 10)]);
    let worker = project.start();
    assert_mentions(&worker.await_state("u", "failing").to_string(), &["statement timeout"]);
    eventually("the other table has its row", || project.versions("t") == [(1, 10)]);
}

#[test]
fn a_pause_that_was_served_during_an_outage_does_not_undo_a_later_resume() {
    let down = Switch::default();
    let seen = down.clone();
    let project =
        in_faulty_catalog(Project::new(TWO_TABLES, "commit.interval = '10s'"), move |_| seen.is_on());
    let worker = project.start();
    worker.await_state("t", "following");
    worker.await_state("u", "following");
    down.set(true);
    project.feed(&[upsert(1, 10), upsert_in("u", 1, 10)]);
    eventually("it has read them", || worker.metric("records_read_total") == Some(2.0));
    // The worker must list both at once. It commits before it drops letters, and the outage holds that up.
    std::fs::create_dir(project.path("requests")).unwrap();
    for (name, request) in [("1", json!({"drop": []})), ("2", json!({"pause": {"tables": ["public.t"]}}))] {
        project.write(&format!("requests/{name}.json"), json!({"format": 2, "request": request}).to_string());
    }
    std::fs::rename(project.path("requests"), project.path("state/requests")).unwrap();
    worker.await_log("pausing");
    project.exits(0, "resume t");
    down.set(false);
    eventually("all are served", || project.files_in("state/requests").is_empty());
    assert_eq!(worker.log().matches("\"pausing\"").count(), 1);
    eventually("it has caught up", || project.versions("t") == [(1, 10)]);
}
