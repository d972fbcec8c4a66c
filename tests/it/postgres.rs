//! What is particular to the PostgreSQL sink.

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    records::{TWO_TABLES, change, upsert, upsert_in},
    services::Postgres,
};

#[test]
fn key_only_tables_work_and_no_other_constraint_is_copied() {
    let sink = Postgres::new("");
    let schema = r#"CREATE TABLE "A; B"."Links" (a int, "B" text, PRIMARY KEY (a, "B")); CREATE TABLE t (id int PRIMARY KEY, note text UNIQUE NOT NULL)"#;
    let project = Project::new(schema, &(sink.as_sink() + "commit.max_records = 1"));
    let link = |op, version, a: i32| change(op, "A; B.Links", version, &format!(r#"{{"a":{a},"B":"x"}}"#));
    let note = |version, id: i32, note: &str| {
        change("u", "t", version, &format!(r#"{{"id":{id},"note":"{note}"}}"#))
    };
    project.mirror(&[
        link("c", 1, 1),
        link("c", 1, 2),
        link("u", 2, 1),
        link("d", 2, 2),
        note(1, 1, "moves"),
        note(3, 2, "moves"),
        note(2, 1, "other"),
    ]);
    assert_eq!(
        sink.sql(r#"TABLE "A; B"."Links"; SELECT id, note FROM t ORDER BY id"#),
        "1|x|2|\n1|other\n2|moves"
    );
}

#[test]
fn values_that_postgresql_refuses_are_rescued_and_such_keys_are_dead_letters() {
    let sink = Postgres::new("");
    let project = Project::new(
        "CREATE TABLE t (id varchar(3) PRIMARY KEY, a text, b varchar(2), c jsonb, d smallint, e inet)",
        &sink.as_sink(),
    );
    project.mirror(&[
        change("c", "t", 1, r#"{"id":"bad","a":"x\u0000y","b":"long","c":"{","d":70000,"e":"nowhere"}"#),
        change("c", "t", 1, r#"{"id":"ok","a":"x","b":"ab","c":"{}","d":7,"e":"::1"}"#),
        change("c", "t", 1, r#"{"id":"\u0000"}"#),
        change("c", "t", 1, r#"{"id":"okay"}"#),
    ]);
    let rescued = r#"{"a":"x\u0000y","b":"long","c":"{","d":70000,"e":"nowhere"}"#;
    assert_eq!(
        sink.sql("SELECT * FROM t ORDER BY id"),
        format!("bad||||||1|{rescued}\nok|x|ab|{{}}|7|::1|1|")
    );
    assert_eq!(project.letters().len(), 2);
}

#[test]
fn it_reconnects_and_notices_an_edit() {
    let sink = Postgres::new("");
    let project = Project::new(SCHEMA, &sink.as_sink());
    let mut worker = project.start();
    for id in 1..=2 {
        project.feed(&[upsert(id, 10)]);
        eventually("the row is in", || worker.status()["records"]["applied"] == id);
        sink.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()");
    }
    sink.sql("DELETE FROM t WHERE id = 1");
    project.feed(&[upsert(1, 20)]);
    assert_eq!(worker.exit_status(), Some(3));
    assert_mentions(&worker.log(), &["edited"]);
}

#[test]
fn a_restore_under_a_worker_is_noticed_in_a_table_that_gets_no_change() {
    for is_idle in [false, true] {
        let sink = Postgres::new("");
        let project = Project::new(TWO_TABLES, &sink.as_sink());
        let worker = project.start();
        for id in 1..=2 {
            project.feed(&[upsert_in("u", id, 10)]);
            eventually("the row is in", || worker.status()["records"]["applied"] == id);
        }
        sink.sql("BEGIN; DELETE FROM u; UPDATE dsql_mirror.control SET commit = 0; COMMIT");
        if is_idle {
            sink.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()");
        } else {
            project.feed(&[upsert(1, 20)]);
        }
        assert_mentions(&worker.await_state("u", "paused")["reason"].to_string(), &["edited"]);
        worker.await_state("t", "following");
        assert_eq!(worker.status()["healthy"], false);
    }
}

#[test]
fn an_empty_table_is_adopted_only_without_constraints() {
    for (column, status) in [("note text", 0), ("note text UNIQUE", 2), ("note text NOT NULL", 2)] {
        let sink = Postgres::new(&format!("CREATE TABLE t (id integer PRIMARY KEY, {column})"));
        Project::new(SCHEMA, &sink.as_sink()).exits(status, "run --until-caught-up");
    }
}

#[test]
fn names_that_differ_only_past_what_postgresql_keeps_are_refused() {
    let (sink, long) = (Postgres::new(""), "é".repeat(32));
    let project = Project::new(crate::support::records::TWO_TABLES, &sink.as_sink());
    for (t, u) in
        [(format!("public.{long}1"), format!("public.{long}2")), (format!("{long}1.x"), format!("{long}2.x"))]
    {
        project.set(&format!("table.t.target = '{t}'\ntable.u.target = '{u}'"));
        assert_mentions(&project.exits(2, "run --until-caught-up"), &["public.t and public.u", "63 bytes"]);
    }
    project.set("table.u.target = 'dsql_mirror.control'");
    assert_mentions(&project.exits(2, "run --until-caught-up"), &["the mirror's own table"]);
    project.set(&format!("table.u.target = false\ntable.t.renamed = {{ id = '{long}1', note = '{long}2' }}"));
    assert_mentions(&project.exits(2, "run --until-caught-up"), &["would both be column"]);
    // One long name alone is only cut short, at every start.
    project.set("table.t.renamed.id = false");
    for id in 1..=2 {
        project.mirror(&[upsert(id, 10)]);
    }
    assert_eq!(project.versions("t").len(), 2);
}
