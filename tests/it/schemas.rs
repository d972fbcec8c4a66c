//! Names, schema change, and choosing what is mirrored.

use serde_json::json;

use crate::support::{
    Project, SCHEMA, assert_mentions,
    records::{TWO_TABLES, change, chunked, upsert},
};

#[test]
fn awkward_names_need_no_setting_unless_they_collide() {
    let project = Project::new(
        r#"CREATE TABLE "My Schema"."../Größe ""x""" ("Id" int PRIMARY KEY, "a b" text, "a.b" text, "é'""" text)"#,
        "",
    );
    project.mirror(&[change(
        "c",
        "My Schema.../Größe \"x\"",
        1,
        r#"{"Id":1,"a b":"1","a.b":"2","é'\"":"3"}"#,
    )]);
    let expected =
        json!({"id": 1, "a b": "1", "a.b": "2", "é'\"": "3", "_cdc_ts_ns": 1, "_cdc_rescued": null});
    assert_eq!(project.outside("rows", "my schema.../größe \"x\""), [expected]);

    for (schema, setting) in [
        (r#"CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE "T" (id int PRIMARY KEY)"#, "set target"),
        ("CREATE TABLE t (id int PRIMARY KEY, _cdc_ts_ns int)", "renamed = {"),
        (r#"CREATE TABLE t (id int PRIMARY KEY, "ID" int)"#, "renamed = {"),
    ] {
        project.write("schema.sql", schema);
        assert_mentions(&project.exits(2, "run --until-caught-up"), &[setting]);
    }
    project.set("table.t.renamed.ID = 'other'");
    project.mirror(&[change("c", "t", 1, r#"{"ID":2,"id":1}"#)]);
    assert_eq!(project.json("show t --json")[0]["other"], 2);
}

#[test]
fn an_unknown_column_is_rescued_until_the_schema_has_it_and_then_stays() {
    let project = Project::new(SCHEMA, "");
    assert_mentions(&project.mirror(&[change("c", "t", 10, r#"{"id":1,"size":3}"#)]), &["size", "`renamed`"]);
    project.write("schema.sql", format!("{SCHEMA} ALTER TABLE t ADD size integer;"));
    project.mirror(&[change("c", "t", 30, r#"{"id":2,"size":4}"#)]);
    project.mirror(&[upsert(3, 20)]);
    let rows: Vec<_> = project
        .outside("rows", "public.t")
        .iter()
        .map(|row| json!([row["size"], row["_cdc_rescued"]]))
        .collect();
    assert_eq!(rows, [json!([null, "{\"size\":3}"]), json!([4, null]), json!([null, null])]);
    assert_eq!(project.outside("facts", "public.t")[0]["metadata"]["schemas"].as_array().unwrap().len(), 2);
}

#[test]
fn excluded_tables_and_columns_never_reach_the_sink_or_the_store() {
    let project =
        Project::new(TWO_TABLES, "tables.exclude = ['u', 'other.*']\ntable.t.exclude_columns = ['note']");
    let mut records = chunked("u", 10, r#"{"id":1,"note":"private"}"#, 2);
    records.rotate_left(1);
    records.extend([
        change("c", "t", 10, r#"{"id":1,"note":"private","memo":"private"}"#),
        change("c", "other.x", 10, r#"{"id":"bad"}"#),
    ]);
    project.mirror(&records);
    assert_eq!(
        project.outside("rows", "public.t"),
        [json!({"id": 1, "_cdc_ts_ns": 10, "_cdc_rescued": null})]
    );
    assert_eq!(
        project.status()["records"],
        json!({"applied": 1, "superseded": 0, "excluded": 2, "parked": 2, "dead_letter": 0, "deferred": 0})
    );
    assert!(
        project
            .files_in("state")
            .iter()
            .all(|file| !std::fs::read_to_string(file).unwrap().contains("private"))
    );

    for (setting, message) in
        [("exclude_columns = ['nite']", "did you mean note?"), ("exclude_columns = ['id']", "primary key")]
    {
        project.set(&format!("table.t.{setting}"));
        assert_mentions(&project.exits(2, "check --offline"), &["exclude_columns", message]);
    }
}

#[test]
fn a_renamed_table_goes_on_in_its_old_target() {
    let project = Project::new(SCHEMA, "");
    project.mirror(&[upsert(1, 10), crate::support::records::delete(2, 30)]);
    project.write("schema.sql", format!("{SCHEMA} ALTER TABLE t RENAME TO things;"));
    project.set("table.things.target = 'public.t'");
    project.mirror(&[2, 3].map(|id| change("c", "things", 20, &format!(r#"{{"id":{id}}}"#))));
    assert_eq!(project.versions("things"), [(1, 10), (3, 20)]);
}

#[test]
fn a_renamed_table_that_returns_to_its_old_target_late_keeps_its_deletes_and_warns() {
    let project = Project::new(SCHEMA, "");
    project.mirror(&[upsert(1, 10), upsert(2, 10)]);
    project.write("schema.sql", format!("{SCHEMA} ALTER TABLE t RENAME TO things;"));
    project.mirror(&[change("d", "things", 30, r#"{"id":2}"#)]);
    project.set("table.things.target = 'public.t'");
    assert_mentions(&project.run(), &["checkpoint reset"]);
    assert_eq!(project.versions("things"), [(1, 10)]);
}

#[test]
fn changes_that_the_sinks_own_types_would_hide_are_reported() {
    let project = Project::new(SCHEMA, "");
    project.mirror(&[upsert(1, 10)]);
    for (change, status, message) in [
        ("ALTER note TYPE time", 2, "was text"),
        ("RENAME note TO memo", 0, "note was renamed to memo"),
        ("OWNER TO me", 0, "memo was renamed to note"),
        ("DROP note", 0, "note was dropped"),
        ("OWNER TO me", 0, "note of public.t is back"),
    ] {
        project.write("schema.sql", format!("{SCHEMA} ALTER TABLE t {change}"));
        assert_mentions(&project.exits(status, "run --until-caught-up"), &[message]);
    }
    project.set("tables.include = ['t', 'ordres']");
    assert_mentions(&project.exits(0, "check"), &["public.ordres matches no table"]);
    project.set("table.t.exclude_columns = ['note']\ntable.'public.t'.target = 'a.b'");
    assert_mentions(&project.exits(2, "check"), &["two sections"]);
}

#[test]
fn a_rollout_of_a_new_column_may_be_undone_and_done_again() {
    let project = Project::new(SCHEMA, "");
    for statement in ["", "ALTER TABLE t ADD size int", "", "ALTER TABLE t ADD size int"] {
        project.write("schema.sql", format!("{SCHEMA} {statement}"));
        project.run();
    }
}
