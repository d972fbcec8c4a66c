//! What `hash_columns`, `where` and the column lists hide is stored nowhere, also after they are changed.

use serde_json::{Value, json};

use crate::{
    firehose,
    support::{
        Project, assert_mentions, eventually,
        histories::{Subject, assert_agrees, expect},
        json_lines,
        mirror::{Mirror, Sink},
        on_each,
        records::{change, chunked, versions},
        services::Postgres,
    },
};

const KEY: &str = "0123456789abcdef0123456789abcdef";
const PEOPLE: &str =
    "CREATE TABLE t (id integer PRIMARY KEY, email text, age integer, ssn text, region text, note text)";
const PROTECTED: &str = "privacy.hash_key = '0123456789abcdef0123456789abcdef'
    table.t = { history = true, hash_columns = ['email', 'age'], exclude_columns = ['ssn', 'region'], where = \"region = 'eu'\" }";

on_each!(
    [iceberg: Subject::iceberg, postgres: Subject::postgres],
    [
        no_hidden_value_is_stored_and_dead_letters_replay_to_the_right_rows,
        without_a_database_the_sinks_own_rows_are_hashed_and_filtered,
    ]
);

on_each!(
    [scanned_into_iceberg: Sink::Sqlite, scanned_into_postgres: Sink::Postgres],
    [
        scans_and_verify_apply_both_settings_and_follow_renames,
        a_changed_setting_or_key_scans_the_table_and_purges_it,
    ]
);

/// By Python's own HMAC.
fn hash(project: &Project, key: &str, text: &str) -> String {
    let script =
        "import hmac, sys; print(hmac.new(sys.argv[1].encode(), sys.argv[2].encode(), 'sha256').hexdigest())";
    let output = project.program("python").args(["-c", script, key, text]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().into()
}

fn person(id: Value, region: &str, note: &str) -> Value {
    json!({"id": id, "email": "MARK-email", "age": 40, "ssn": "MARK-ssn", "region": region, "note": note})
}

/// All that the mirror has stored anywhere.
fn stored(project: &Project, database: Option<&Postgres>) -> String {
    let dump = "SELECT query_to_xml(format('TABLE %I.%I', schemaname, tablename), false, false, '')
                FROM pg_tables WHERE schemaname IN ('public', 'dsql_mirror')";
    project.everything_stored() + &database.map(|database| database.sql(dump)).unwrap_or_default()
}

#[track_caller]
fn assert_lacks(text: &str, marker: &str) {
    if let Some(at) = text.find(marker) {
        panic!(
            "{marker} is in {}",
            &text[text.floor_char_boundary(at.saturating_sub(300))..at + marker.len()]
        );
    }
}

fn no_hidden_value_is_stored_and_dead_letters_replay_to_the_right_rows(new: fn(&str) -> Subject) {
    let subject = new(PEOPLE);
    let project = &subject.0;
    project.set(PROTECTED);
    let with = |mut row: Value, name: &str, value: Value| {
        row[name] = value;
        row
    };
    let rekeyed = |mut row: Value| {
        row["uid"] = row.as_object_mut().unwrap().remove("id").unwrap();
        row.to_string()
    };
    let (eu, us) =
        (|id: i64| person(id.into(), "eu", "fine"), |id: i64| person(id.into(), "MARK-us", "MARK-note"));
    let whole = [
        eu(1),
        us(2),
        with(eu(3), "age", "MARK-mistyped".into()),
        with(eu(4), "email", Value::Null),
        with(eu(5), "renamed_ssn", "MARK-unknown".into()),
        with(us(6), "age", "MARK-mistyped".into()),
        person("no number".into(), "eu", "fine"),
        person("no number".into(), "MARK-us", "MARK-note"),
    ];
    let mut records: Vec<_> = whole.iter().map(|row| change("u", "t", 10, &row.to_string())).collect();
    records.extend([rekeyed(eu(7)), rekeyed(us(1))].map(|row| change("u", "t", 20, &row)));
    records.push(change("u", "t", 4_000_000_000_000_000_000, &eu(8).to_string()));
    records.extend(chunked("t", 30, &eu(9).to_string(), 3));
    records.extend(chunked("t", 31, &us(10).to_string(), 3));
    records.extend(chunked("t", 32, &rekeyed(eu(11)), 3));
    records.extend(
        chunked("t", 33, &eu(12).to_string(), 2).into_iter().map(|piece| piece.replace("fine", "torn")),
    );
    let mut log = project.mirror(&records);
    log += &project.exits(0, "status");
    assert_eq!(project.letters().len(), 7);
    assert_lacks(&(stored(project, subject.1.as_ref()) + &log), "MARK");

    // Those that fail again stay as they are, and are not hashed a second time.
    assert_mentions(&project.exits(0, "dead-letters replay"), &["7 failed again"]);
    project.set("table.t.renamed = { uid = 'id' }");
    log = project.exits(0, "dead-letters replay");
    assert_lacks(&(stored(project, subject.1.as_ref()) + &log), "MARK");
    assert_lacks(&stored(project, subject.1.as_ref()), KEY);
    let mut rows = subject.rows("t");
    rows.sort_by_key(|row| row["id"].as_i64());
    assert_eq!(versions(&rows), [(3, 10), (4, 10), (5, 10), (7, 20), (9, 30), (11, 32)]);
    let (email, age) = (hash(project, KEY, "MARK-email"), hash(project, KEY, "40"));
    for row in &rows {
        assert_eq!(row["email"], if row["id"] == 4 { Value::Null } else { email.as_str().into() });
        assert_eq!(row["age"] == age, row["id"] != 3);
        assert!(row["_cdc_rescued"].is_null() && row.get("region").is_none(), "{row}");
    }
    let history = subject.history("t");
    assert_eq!(history[..2], expect(&[(1, 10, "update"), (1, 20, "delete")]));
    assert_eq!(history.len(), 2 + rows.len());
}

fn without_a_database_the_sinks_own_rows_are_hashed_and_filtered(new: fn(&str) -> Subject) {
    let subject = new(PEOPLE);
    let project = &subject.0;
    project
        .set("table.t = { history = true, exclude_columns = ['ssn'], where = \"region IN ('eu', 'uk')\" }");
    let row = |id: i64, version, region: &str| {
        change("u", "t", version, &person(id.into(), region, &format!("of-{region}")).to_string())
    };
    let mistyped = change("u", "t", 10, r#"{"id":4,"age":"MARK-age","region":"eu"}"#);
    project.mirror(&[row(1, 10, "eu"), row(2, 10, "uk"), row(3, 10, "eu"), mistyped, row(5, 10, "us")]);
    project.mirror(&[row(3, 20, "uk"), change("u", "t", 5, &person("x".into(), "eu", "").to_string())]);
    assert!(stored(project, subject.1.as_ref()).contains("MARK-email"));

    project.set(&format!("privacy.hash_key = '{KEY}'\ntable.t = {{ hash_columns = ['email', 'age'], where = \"region = 'eu'\" }}"));
    project.mirror(&[row(3, 15, "eu")]);
    let everything = stored(project, subject.1.as_ref());
    ["MARK", "of-uk"].into_iter().for_each(|marker| assert_lacks(&everything, marker));
    let (rows, history) = (subject.rows("t"), subject.rows("t_history"));
    assert_eq!(versions(&rows), [(1, 10), (4, 10)]);
    assert!(rows.iter().any(|row| row["age"] == hash(project, KEY, "40")), "{rows:?}");
    assert_agrees(&history, &rows);
    let left =
        [(1, 10, "update"), (3, 10, "update"), (3, 15, "update"), (3, 20, "delete"), (4, 10, "update")];
    assert_eq!(subject.history("t"), expect(&left));
    let status = project.status();
    assert_eq!(status["tables"][0]["purging"], false);
    assert_mentions(&status["schema_changes"].to_string(), &["has been purged"]);

    for (settings, status, why) in [
        ("privacy.hash_key = 'another key, which is just as long'", 2, "another privacy.hash_key"),
        ("table.t.hash_columns = ['email']", 2, "only a scan can fill it"),
        ("table.t.where = \"region = 'eu' AND ssn IS NULL\"", 2, "cannot tell which"),
        ("table.t.where = \"region IN ('eu', 'us')\"", 3, "may lack rows"),
    ] {
        let before = project.read("mirror.toml");
        project.set(settings);
        assert_mentions(&project.exits(status, "run --until-caught-up"), &[why]);
        if status == 2 {
            project.write("mirror.toml", before);
        }
    }
    project.exits(0, "resume t");
    project.exits(0, "checkpoint reset");
    project.run();
    assert_eq!(project.versions("t"), [(1, 10), (4, 10), (5, 10)]);
}

const THREE_PEOPLE: &str = "INSERT INTO t VALUES (1, 'MARK-a', 30, 'MARK-ssn', 'eu', 'x'),
    (2, 'MARK-b', 40, 'MARK-ssn', 'us', 'MARK-note'), (3, NULL, 50, 'MARK-ssn', 'eu', 'z')";

fn ids(mirror: &Mirror, table: &str) -> Vec<i64> {
    let mut ids: Vec<_> = versions(&mirror.rows(table)).into_iter().map(|(id, _)| id).collect();
    ids.dedup();
    ids
}

fn scans_and_verify_apply_both_settings_and_follow_renames(sink: Sink) {
    let mirror = Mirror::new(sink, PEOPLE, PROTECTED);
    let (source, project) = (&mirror.source, mirror.project());
    source.write(THREE_PEOPLE);
    let mut log = project.run();
    assert_mentions(&project.exits(0, "verify"), &["2 rows; 0 missing, 0 extra, 0 differing"]);
    log += &mirror
        .migrate("ALTER TABLE t RENAME email TO mail; INSERT INTO t VALUES (4, 'MARK-a', 1, '', 'eu', '')");
    log += &mirror.migrate(
        "ALTER TABLE t RENAME region TO zone; UPDATE t SET zone = 'us' WHERE id = 3; UPDATE t SET age = 2",
    );
    assert_eq!(ids(&mirror, "public.t"), [1, 4]);
    assert!(mirror.rows("public.t").iter().all(|row| row["mail"] == hash(project, KEY, "MARK-a")));

    source.write("UPDATE t SET mail = 'MARK-c' WHERE id = 1; UPDATE t SET zone = 'us' WHERE id = 4");
    log += &project.exits(3, "verify");
    assert_mentions(&log, &["differs public.t (1)", "extra public.t (4)"]);
    log += &project.exits(0, "verify --repair");
    project.exits(0, "verify");
    assert_eq!(ids(&mirror, "public.t_history"), [1, 3, 4]);
    assert_lacks(&(stored(project, mirror.copy.as_ref()) + &log), "MARK");

    source.stream("ALTER TABLE t DROP zone");
    assert_mentions(&project.exits(2, "run --until-caught-up"), &["where: column region is gone"]);
}

#[test]
fn a_purge_that_is_declined_leaves_the_history_of_deleted_rows() {
    let condition = "table.t.where = \"region = 'eu'\"";
    let mirror = Mirror::new(
        Sink::Sqlite,
        &format!("{PEOPLE}; {THREE_PEOPLE}"),
        "table.t = { history = true, exclude_columns = ['ssn'], where = \"region = 'eu'\" }",
    );
    let project = mirror.project();
    project.run();
    mirror.migrate("DELETE FROM t WHERE id = 3");
    project.set("table.t.where = \"region = 'eu' AND ssn IS NOT NULL\"");
    assert_mentions(&project.exits(3, "run --until-caught-up"), &["every key that is not live"]);
    project.set(condition);
    project.exits(0, "resume t");
    project.run();
    assert_eq!([ids(&mirror, "public.t"), ids(&mirror, "public.t_history")], [vec![1], vec![1, 3]]);
}

fn a_changed_setting_or_key_scans_the_table_and_purges_it(sink: Sink) {
    let mirror = Mirror::new(
        sink,
        &format!("{PEOPLE}; {THREE_PEOPLE}"),
        "table.t = { history = true, exclude_columns = ['ssn'] }",
    );
    let project = mirror.project();
    project.run();
    mirror.migrate("UPDATE t SET email = 'MARK-later' WHERE id = 1");
    project.set(&format!(
        "privacy.hash_key = '{KEY}'\ntable.t = {{ hash_columns = ['email'], where = \"region = 'eu'\" }}"
    ));
    let worker = project.start();
    worker.await_log("has been purged");
    eventually("it says so", || worker.status()["tables"][0]["purging"] == false);
    worker.stop();
    assert_lacks(&stored(project, mirror.copy.as_ref()), "MARK");
    let first = hash(project, KEY, "MARK-a");
    assert!(mirror.rows("public.t_history").iter().any(|row| row["email"] == first));
    assert_eq!([ids(&mirror, "public.t"), ids(&mirror, "public.t_history")], [[1, 3], [1, 3]]);
    project.exits(0, "verify");

    let other = "another key, which is just as long";
    project.set(&format!("privacy.hash_key = '{other}'\ntable.t.where = false"));
    assert_mentions(
        &project.exits(3, "run --until-caught-up"),
        &["another privacy.hash_key", "t_history", "resume"],
    );
    assert!(stored(project, mirror.copy.as_ref()).contains(&first));
    project.exits(0, "resume t");
    project.run();
    let everything = stored(project, mirror.copy.as_ref());
    [first, hash(project, KEY, "MARK-later")].iter().for_each(|old| assert_lacks(&everything, old));
    assert_mentions(&project.exits(0, "verify"), &["3 rows"]);
    assert_agrees(&mirror.rows("public.t_history"), &mirror.rows("public.t"));

    project.set("table.t.where = \"ssn <> 'MARK-ssn' OR id < 3\"");
    assert_mentions(
        &project.exits(3, "run --until-caught-up"),
        &["the history of every key that is not live"],
    );
    project.exits(0, "resume t");
    project.run();
    assert_eq!([ids(&mirror, "public.t"), ids(&mirror, "public.t_history")], [[1, 2], [1, 2]]);
}

/// Each is a type, a value, and the SQL that the manual gives for its text.
const TEXTS: [(&str, &str, &str); 19] = [
    ("smallint", "-7", "c::text"),
    ("bigint", "9007199254740993", "c::text"),
    ("numeric(12,4)", "18.5", "trim_scale(c)::text"),
    ("numeric(12,2)", "100", "trim_scale(c)::text"),
    ("numeric(12,2)", "'NaN'", "trim_scale(c)::text"),
    ("numeric(60,3)", "-0.12", "trim_scale(c)::text"),
    ("real", "0.1", "c::text::numeric::text"),
    ("double precision", "1e21", "c::text::numeric::text"),
    ("boolean", "true", "c::text"),
    ("char(8)", "'a.b0'", "c::text"),
    ("text", "'größe 1.0 '", "c::text"),
    ("uuid", "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'", "c::text"),
    ("bytea", "'\\x00ff'", "c::text"),
    ("date", "'0044-03-15 BC'", "c::text"),
    ("timestamp", "'2026-01-02 03:04:05.25'", "c::text"),
    ("timestamptz", "'2026-01-02 03:04:00+02'", "c::text"),
    ("timestamptz", "'infinity'", "c::text"),
    ("time", "'03:04:10.5'", "c::text"),
    ("interval", "'90 minutes'", "(extract(epoch FROM c) * 1000000)::bigint::text"),
];

#[test]
fn each_type_is_hashed_by_the_text_that_the_manual_gives() {
    let columns: String = TEXTS.iter().zip(0..).map(|((kind, ..), at)| format!(", c{at} {kind}")).collect();
    let names: Vec<_> = (0..TEXTS.len()).map(|at| format!("c{at}")).collect();
    let settings = format!("privacy.hash_key = '{KEY}'\ntable.t.hash_columns = {names:?}");
    let mirror =
        Mirror::new(Sink::Sqlite, &format!("CREATE TABLE t (id integer PRIMARY KEY{columns})"), &settings);
    let values: String = TEXTS.iter().map(|(_, value, _)| format!(", {value}")).collect();
    mirror.source.write(&format!("INSERT INTO t VALUES (1{values})"));
    mirror.project().run();
    let row = mirror.rows("public.t").remove(0);
    for ((kind, _, sql), name) in TEXTS.iter().zip(&names) {
        let query = format!("SET TimeZone = 'UTC'; SELECT to_json({sql}) FROM (SELECT {name} AS c FROM t) r");
        let text = json_lines(&mirror.source.database.sql(&query)).remove(0);
        assert_eq!(row[name], hash(mirror.project(), KEY, text.as_str().unwrap()), "{kind}: {text}");
    }
}

#[test]
fn firehose_and_transform_get_hashes_and_a_change_waits_for_a_person() {
    let (requests, project) = firehose::stubbed(|_, _| false);
    project.write("schema.sql", PEOPLE);
    project.set(PROTECTED);
    project.set("table.t.history = false");
    let rows = [person(1.into(), "eu", ""), person(2.into(), "us", "MARK-note")];
    project.mirror(&rows.map(|row| change("u", "t", 10, &row.to_string())));
    assert_eq!(firehose::sent(&requests).join(", "), "update 1 10, delete 2 10");
    let lines = project.json("transform stream/00000.jsonl");
    assert_eq!(lines[0]["email"], hash(&project, KEY, "MARK-email"));
    assert_lacks(&format!("{lines:?} {:?}", requests.lock().unwrap()), "MARK");
    project.set("privacy.hash_key = 'another key, which is just as long'");
    assert_mentions(
        &project.exits(3, "run --until-caught-up"),
        &["cannot change what Firehose has delivered"],
    );
}

#[test]
fn what_cannot_be_hashed_is_refused_with_the_reason_and_without_the_key() {
    for (settings, why) in [
        ("table.t.hash_columns = ['id']", "in the primary key"),
        ("table.t = { hash_columns = ['age'], partition_by = ['bucket(4, age)'] }", "in partition_by"),
        ("table.t = { hash_columns = ['age'], sort_by = ['age'] }", "in sort_by"),
        (
            "table.t = { hash_columns = ['age'], lookback = { column = 'age', overlap = 5 } }",
            "lookback's column",
        ),
        ("table.t.hash_columns = ['emial']", "did you mean email"),
        ("table.t.hash_columns = ['email']\nprivacy = false", "hash_key: is missing"),
        ("privacy.hash_key = '0123456789abcdef'", "at least 32 bytes"),
        ("privacy.hash_key = \"0123456789abcdef0123456789abcdef\\n\"", "line break"),
    ] {
        let project = Project::new(
            PEOPLE,
            &format!("privacy.hash_key = '{KEY}'\ndatabase.url = 'postgres://u@127.0.0.1:9/d'"),
        );
        project.set(settings);
        let message = project.exits(2, "check --offline");
        assert_mentions(&message, &[why]);
        assert_lacks(&message, "0123456789abcdef");
    }
}

#[test]
fn status_says_when_a_deleted_row_has_left_every_file() {
    let project = Project::new(PEOPLE, "sink = { rewrite_below = 0, keep_snapshots = '1s' }");
    let row = |id: i64, note| change("u", "t", 10, &person(id.into(), "eu", note).to_string());
    project.mirror(&[row(1, "GONE"), row(2, "")]);
    let before = chrono::Utc::now();
    project.mirror(&[change("d", "t", 20, r#"{"id":1}"#)]);
    let after = chrono::Utc::now();
    let until = |status: Value| {
        status["tables"][0]["deletes_purged_until"]
            .as_str()
            .unwrap()
            .parse::<chrono::DateTime<chrono::Utc>>()
            .unwrap()
    };

    // Its snapshots expire, and a delete file still hides the row.
    let worker = project.start();
    let first = until(project.status());
    worker.await_state("t", "following");
    eventually("its old snapshots are gone", || project.outside("history", "public.t").len() == 1);
    assert!(first < before && until(worker.status()) < after && project.everything_stored().contains("GONE"));
    worker.stop();

    project.set("sink.purge_deleted_after = '2s'");
    let worker = project.start();
    worker.await_state("t", "following");
    eventually("it has passed the delete", || until(worker.status()) > after);
    assert_lacks(&project.everything_stored(), "GONE");
    let metric = worker.metric("table_deletes_purged_timestamp_seconds{table=\"public.t\"}").unwrap();
    assert!(metric >= after.timestamp() as f64);
}
