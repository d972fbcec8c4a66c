//! Mishaps are recovered from under the same table names.

use std::{fs, path::PathBuf};

use serde_json::json;

use crate::support::{
    Project, SCHEMA, assert_mentions, eventually,
    mirror::{Mirror, Sink},
    on_each,
    records::{chunked, delete, upsert, upsert_in},
    services::Postgres,
};

const SETUP: &str = "CREATE TABLE t (id int PRIMARY KEY, note text); CREATE TABLE u (LIKE t INCLUDING ALL);
                     INSERT INTO t SELECT n, 'old' FROM generate_series(1, 5) n";

on_each!([sqlite: Sink::Sqlite, java: Sink::Java, postgres: Sink::Postgres], [
    a_lost_state_store_is_recovered_from_by_adopt,
    a_table_moves_between_running_groups,
]);

fn a_lost_state_store_is_recovered_from_by_adopt(sink: Sink) {
    let mirror = Mirror::new(sink, SETUP, "");
    let project = mirror.project();
    mirror.migrate("DELETE FROM t WHERE id = 5");
    let untouched = mirror.rows("public.t").into_iter().find(|row| row["id"] == 3).unwrap();
    fs::remove_dir_all(project.path("state")).unwrap();
    mirror.source.write("DELETE FROM t WHERE id = 1; UPDATE t SET note = 'never sent' WHERE id = 2");
    assert_mentions(&project.exits(2, "run --until-caught-up"), &["dsql-mirror adopt public.t"]);
    assert_mentions(&project.exits(0, "adopt t u"), &["Adopted public.t, public.u"]);
    mirror.migrate("INSERT INTO t VALUES (6, 'new')");
    mirror.assert_exact("public.t");
    assert!(mirror.rows("public.t").contains(&untouched));
}

fn a_table_moves_between_running_groups(sink: Sink) {
    let mirror = Mirror::new(sink, SETUP, "");
    let project = mirror.project();
    project.write("second.toml", project.read("mirror.toml"));
    project.set("tables.exclude = ['cdc.*', 'u']");
    let first = project.start();
    first.await_state("t", "following");
    project.write("second.toml", format!("state.url = 'second'\n{}", project.read("second.toml")));
    let second = project.start_with("run -c second.toml");
    second.await_state("t", "paused");

    let mut adopting = project.start_with("adopt t -c second.toml");
    let mut id = 5;
    eventually("it is adopted", || {
        id += 1;
        mirror
            .source
            .stream(&format!("INSERT INTO t VALUES ({id}, 'new'); DELETE FROM t WHERE id = {}", id - 3));
        assert!(!project.versions("t").is_empty(), "its rows stay readable");
        second.log().contains("scanned\",\"table\":\"public.t")
    });
    mirror.source.stream("UPDATE t SET note = 'last'");
    assert_eq!(adopting.exit_status(), Some(0));
    first.await_log("belongs to another mirror");
    eventually("it is exact", || mirror.source.is_mirrored());
    second.await_state("t", "following");
    mirror.compare("public.t", &mirror.rows("public.t"), &[]).unwrap();
}

#[test]
fn adopting_without_a_database_says_what_it_cannot_know() {
    let project = Project::new(SCHEMA, "sink = { keep_snapshots = '0s', purge_deleted_after = '1s' }");
    assert_mentions(&project.exits(2, "adopt t --accept-loss"), &["no table public.t to adopt"]);
    project.mirror(&[upsert(1, 10), upsert(2, 10)]);
    let former_file = newest_file(&project, "warehouse", ".parquet");
    project.set("state.url = 'another'");
    assert_mentions(&project.exits(3, "adopt t"), &["cannot know", "--accept-loss"]);
    project.exits(0, "adopt t --accept-loss");
    project.feed(&[delete(1, 20)]);
    let _worker = project.start();
    eventually("the former owner's file, with its deleted row, is removed", || !former_file.exists());
    assert_eq!(project.versions("t"), [(2, 10)]);
}

#[test]
fn a_state_store_from_a_backup_is_repaired_or_says_how() {
    let mirror = Mirror::new(Sink::Postgres, SETUP, "");
    let project = mirror.project();
    let copy = |from: &str, to: &str| {
        fs::remove_dir_all(project.path(to)).ok();
        assert!(project.program("cp").args(["-r", from, to]).status().unwrap().success());
    };
    project.run();
    copy("state", "backup");
    (1..=5).for_each(|id| drop(mirror.migrate(&format!("UPDATE t SET note = 'new' WHERE id = {id}"))));
    copy("backup", "state");
    project.run();
    mirror.assert_exact("public.t");

    project.run();
    copy("backup", "state");
    project.write("schema.sql", SETUP);
    project.set("database = false\nschema.file = 'schema.sql'");
    assert_mentions(&project.exits(3, "run --until-caught-up"), &["checkpoint reset"]);
    project.exits(0, "checkpoint reset");
    mirror.migrate("DELETE FROM t WHERE id = 1");
    mirror.assert_exact("public.t");
}

fn newest_file(project: &Project, folder: &str, ending: &str) -> PathBuf {
    project
        .files_in(folder)
        .into_iter()
        .filter(|file| file.to_string_lossy().ends_with(ending))
        .max()
        .unwrap()
}

#[test]
fn check_finds_a_damaged_state_file_and_repair_mends_it() {
    let flip_a_bit: fn(&mut Vec<u8>) = |bytes| bytes[10] ^= 1;
    let cut_short: fn(&mut Vec<u8>) = |bytes| bytes.truncate(bytes.len() / 2);
    for (ending, damage, cost) in [
        (".keys", Some(flip_a_bit), "1 deleted keys of public.t are forgotten"),
        (".letters", None, "1 dead letters are lost"),
        (".piece", Some(cut_short), "chunked record is lost"),
        (".json", Some(cut_short), "Went back past 1 damaged"),
    ] {
        let project = Project::new(SCHEMA, "");
        let piece = chunked("t", 10, r#"{"id":9}"#, 2).remove(1);
        project.mirror(&[upsert(1, 10), delete(2, 30), "{broken".into(), piece]);
        let file = newest_file(&project, "state", ending);
        let mut bytes = fs::read(&file).unwrap();
        fs::remove_file(&file).unwrap();
        if let Some(damage) = damage {
            damage(&mut bytes);
            fs::write(&file, bytes).unwrap();
        }
        assert_mentions(&project.exits(1, "check"), &[ending, "dsql-mirror state repair"]);
        assert_mentions(&project.exits(0, "state repair"), &[cost]);
        project.exits(0, "check");
        project.mirror(&[upsert(2, 20), upsert(3, 40)]);
        assert_eq!(project.versions("t"), [(1, 10), (3, 40)], "{ending}");
        assert_eq!(project.exits(0, "state repair"), "The state store is sound.\n");
    }
}

#[test]
fn a_running_worker_repairs_its_state_and_scans_for_what_is_lost() {
    let mirror = Mirror::new(Sink::Sqlite, SETUP, "");
    let project = mirror.project();
    project.run();
    mirror.migrate("DELETE FROM t WHERE id = 1");
    fs::remove_file(newest_file(project, "state", ".keys")).unwrap();
    let worker = project.start();
    assert_mentions(&worker.await_state("t", "paused").to_string(), &["state repair"]);
    project.exits(0, "state repair");
    worker.await_log("scanned");
    worker.await_state("t", "following");
    mirror.assert_exact("public.t");
}

#[test]
fn one_reset_accepts_all_tables_of_a_lost_warehouse() {
    let names = ["a", "b", "c", "d", "e"];
    let schema = names.map(|name| SCHEMA.replace(" t ", &format!(" {name} "))).concat();
    let project = Project::new(&schema, "");
    project.mirror(&names.map(|name| upsert_in(name, 1, 10)));
    fs::remove_file(newest_file(&project, "warehouse", ".parquet")).unwrap();
    assert_mentions(&project.exits(1, "check"), &["public.e has lost 1 of its files"]);
    fs::remove_dir_all(project.path("warehouse")).unwrap();
    assert_mentions(&project.exits(1, "check"), &["public.e has been dropped"]);
    project.exits(3, "run --until-caught-up");
    project.exits(0, "checkpoint reset");
    project.run();
    assert_eq!(names.map(|name| project.versions(name)), names.map(|_| vec![(1, 10)]));
}

#[test]
fn a_comment_on_a_sink_table_is_harmless() {
    let sink = Postgres::new("");
    let project = Project::new(SCHEMA, &sink.as_sink());
    project.mirror(&[upsert(1, 10)]);
    sink.sql("COMMENT ON TABLE t IS 'ours'");
    project.mirror(&[upsert(2, 10)]);
    assert_eq!(
        json!([project.versions("t"), sink.sql("SELECT obj_description('t'::regclass)")]),
        json!([[[1, 10], [2, 10]], "ours"])
    );
}

#[test]
fn a_new_column_gets_no_values_from_a_dead_one_that_only_the_former_owner_knew() {
    let mirror = Mirror::new(Sink::Postgres, SETUP, "");
    mirror.project().run();
    mirror.migrate("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    fs::remove_dir_all(mirror.project().path("state")).unwrap();
    mirror.project().exits(0, "adopt t u");
    mirror.migrate("ALTER TABLE t ADD note text");
    mirror.assert_exact("public.t");
}

#[test]
fn going_back_past_a_damaged_manifest_accepts_no_edited_table() {
    let mirror = Mirror::new(Sink::Postgres, SETUP, "");
    let project = mirror.project();
    project.run();
    project.run();
    fs::write(newest_file(project, "state", ".json"), "{").unwrap();
    mirror.copy.as_ref().unwrap().sql("DELETE FROM t WHERE id = 1");
    project.exits(0, "state repair");
    project.run();
    mirror.assert_exact("public.t");
}
