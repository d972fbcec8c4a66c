//! What every sink and catalog that can be read back must do.

use std::{thread::sleep, time::Duration};

use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::{
    Project, REWRITE, SCHEMA, VECTORS, assert_mentions, eventually,
    histories::Subject,
    on_each,
    records::{History, TWO_TABLES, change, delete, upsert, versions},
    services::{in_java_catalog, in_rest_catalog},
};

on_each!(
    [
        sqlite: Subject::iceberg,
        java: |schema| Subject(in_java_catalog(Project::new(schema, ""), None), None),
        delete_files: |schema| Subject(Project::new(schema, "sink.rewrite_below = 0"), None),
        vectors: |schema| Subject(Project::new(schema, VECTORS), None),
        java_vectors: |schema| Subject(in_java_catalog(Project::new(schema, VECTORS), None), None),
        rewrite: |schema| Subject(Project::new(schema, REWRITE), None),
        s3tables: |schema| Subject(in_rest_catalog(Project::new(schema, ""), "s3tables", None), None),
        postgres: Subject::postgres
    ],
    [
        every_order_and_every_split_into_commits_gives_the_newest,
        a_late_update_does_not_revive_a_row_after_a_restart,
        kills_at_any_moment_leave_an_exact_mirror,
        a_stored_tombstone_is_applied_though_its_record_is_never_read_again,
        added_renamed_and_dropped_columns_keep_their_values,
        a_paused_holder_changes_nothing_and_stops,
        a_paused_holder_cannot_make_a_tables_first_commit,
        a_changed_type_or_key_and_another_mirrors_table_are_refused,
    ]
);

type New = fn(&str) -> Subject;

fn every_order_and_every_split_into_commits_gives_the_newest(new: New) {
    let subject = new(SCHEMA);
    // A key for each of the 6 orders and 4 splits.
    let mut commits = [Vec::new(), Vec::new(), Vec::new()];
    let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
    let splits = [[0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 2]];
    for (id, (order, split)) in
        (0..).zip(orders.iter().flat_map(|order| splits.iter().map(move |split| (order, split))))
    {
        let changes = [upsert(id, 10), delete(id, 11), upsert(id, 12)];
        order
            .iter()
            .zip(split)
            .for_each(|(&change, &commit): (&usize, &usize)| commits[commit].push(changes[change].clone()));
    }
    commits.iter().for_each(|records| drop(subject.0.mirror(records)));
    assert_eq!(versions(&subject.rows("t")), (0..24).map(|id| (id, 12)).collect::<Vec<_>>());
}

fn a_late_update_does_not_revive_a_row_after_a_restart(new: New) {
    let subject = new(SCHEMA);
    subject.0.set("commit.max_records = 1");
    // Enough commits for a compaction.
    subject
        .0
        .mirror(&(1..12).map(|id| upsert(id, 10)).chain([delete(1, 30), delete(50, 30)]).collect::<Vec<_>>());
    subject.0.mirror(&[upsert(1, 20), upsert(50, 20), upsert(2, 40)]);
    assert_eq!(versions(&subject.rows("t"))[..2], [(2, 40), (3, 10)]);
    assert_eq!(subject.0.versions("t").len(), 10);
}

fn kills_at_any_moment_leave_an_exact_mirror(new: New) {
    let (subject, history, mut rng) =
        (new(TWO_TABLES), History::new(4, 1200, 60), SmallRng::seed_from_u64(4));
    subject.0.set("commit.max_records = 40");
    for records in history.records.chunks(150) {
        subject.0.feed(records);
        let worker = subject.0.start();
        worker.await_log("opened");
        sleep(Duration::from_millis(rng.random_range(0..300)));
    }
    subject.0.run();
    for (table, rows) in &history.expected {
        assert_eq!(versions(&subject.rows(table)), *rows);
    }
    assert_eq!(
        subject.0.status()["records"].as_object().unwrap().values().map(|n| n.as_u64().unwrap()).sum::<u64>(),
        history.records.len() as u64
    );
}

fn a_stored_tombstone_is_applied_though_its_record_is_never_read_again(new: New) {
    let subject = new(SCHEMA);
    subject.0.mirror(&[upsert(1, 10), upsert(2, 10)]);
    // What a kill after step 2 leaves: the tombstone stored, and the sink as it was.
    crate::stores::store_tombstone(&subject.0, 1, 30);
    subject.0.exits(0, "checkpoint reset --to latest");
    subject.0.run();
    assert_eq!(versions(&subject.rows("t")), [(2, 10)]);
}

fn added_renamed_and_dropped_columns_keep_their_values(new: New) {
    let subject = new("CREATE TABLE t (code integer PRIMARY KEY, cost integer, old text)");
    let project = &subject.0;
    project.mirror(
        &[1, 2].map(|code| change("c", "t", 10, &format!(r#"{{"code":{code},"cost":5,"old":"kept"}}"#))),
    );
    project.write("schema.sql", "CREATE TABLE t (id integer PRIMARY KEY, net integer, fresh text)");
    assert_mentions(&project.exits(2, "run --until-caught-up"), &["`renamed`", "target ="]);
    project.set("table.t.renamed = { code = 'id', cost = 'net' }");
    project.mirror(&[
        change("u", "t", 20, r#"{"code":2,"cost":6}"#),
        change("c", "t", 30, r#"{"id":3,"net":7,"fresh":"x"}"#),
    ]);
    let mut rows: Vec<_> = subject
        .rows("t")
        .iter()
        .map(|row| ["id", "net", "old", "fresh"].map(|name| row[name].to_string()).join(" "))
        .collect();
    rows.sort();
    assert_eq!(rows, [r#"1 5 "kept" null"#, "2 6 null null", r#"3 7 null "x""#]);
}

/// After `first` is committed, a holder is paused with `u(1,20)` in hand and its successor sees `d(1,30)`.
fn rows_after_a_paused_holder(new: New, first: String) -> Vec<(i64, i64)> {
    let subject = new(SCHEMA);
    subject.0.set("commit.interval = '1h'");
    subject.0.feed(&[first]);
    let mut paused = subject.0.start();
    eventually("it has caught up", || paused.status()["records"]["applied"] == 1);
    subject.0.feed(&[upsert(1, 20)]);
    eventually("it holds the update", || paused.metric("records_read_total") == Some(2.0));
    paused.signal("STOP");
    subject.0.mirror(&[delete(1, 30)]);
    // A stop makes it commit what it holds.
    paused.signal("TERM");
    paused.signal("CONT");
    assert_eq!(paused.exit_status(), Some(1));
    assert_mentions(&paused.log(), &["taken over"]);
    versions(&subject.rows("t"))
}

fn a_paused_holder_changes_nothing_and_stops(new: New) {
    assert_eq!(rows_after_a_paused_holder(new, upsert(2, 10)), [(2, 10)]);
}

/// A table is created when it is opened, so the nearest case is one that has never had a row.
fn a_paused_holder_cannot_make_a_tables_first_commit(new: New) {
    assert_eq!(rows_after_a_paused_holder(new, delete(2, 10)), []);
}

fn a_changed_type_or_key_and_another_mirrors_table_are_refused(new: New) {
    let subject = new(SCHEMA);
    let project = &subject.0;
    project.mirror(&[upsert(1, 10)]);
    for schema in [
        "CREATE TABLE t (id integer PRIMARY KEY, note boolean);",
        "CREATE TABLE t (id integer, note text, PRIMARY KEY (id, note));",
    ] {
        project.write("schema.sql", format!("CREATE TABLE a (id integer PRIMARY KEY); {schema}"));
        assert_mentions(&project.exits(2, "run --until-caught-up"), &["public.t", "target ="]);
        project.exits(0, "show a");
    }
    project.write("schema.sql", SCHEMA);
    project.set("state.url = 'another'");
    assert_mentions(&project.exits(2, "run --until-caught-up"), &["another mirror", "target ="]);
    project.set("table.t.target = 'public.t2'");
    project.run();
    assert_eq!(versions(&subject.rows("t2")), [(1, 10)]);
}
