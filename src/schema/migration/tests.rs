use std::{path::Path, sync::Arc};

use super::{Known, follow};
use crate::{
    config::Config,
    model::Version,
    schema::{CatalogOrigin, Tables, parse},
};

const START: &str = "CREATE TABLE t (id int PRIMARY KEY, a int, b int);";
const LIVE: &str = "database.url = 'postgres://nowhere'\n";
const FILE: &str = "schema.sql = 'unused'\n";

/// Looks at the catalog before the first of `steps`, and after each. Returns the tables at the last look.
fn after(settings: &str, steps: &[&str]) -> Tables {
    let config = Config::parse(settings, Path::new("/")).unwrap();
    let mut script = String::from(START);
    let mut known = Known::default();
    let mut last = None;
    for (look, step) in (1..).zip([""].iter().chain(steps)) {
        script += &format!("{step};");
        let mut catalog = parse(&script).unwrap();
        if config.schema.is_none() {
            catalog.origin = CatalogOrigin::Live { read_at: Version(look) };
            catalog.tables.iter_mut().for_each(|table| table.namings.clear());
        }
        let catalog = Arc::new(catalog);
        let tables = follow(catalog.clone(), &known, &config, Version(look)).unwrap();
        known.lineages = tables.lineages.clone();
        known.targets.extend(tables.mirrored.iter().map(|it| (it.name.to_string(), it.target.to_string())));
        let again = follow(catalog, &known, &config, Version(look + 100)).unwrap();
        assert!(again.migrations.is_empty() && again.is_same_as(&tables), "a second look finds more: {step}");
        assert_eq!(again.lineages, tables.lineages);
        last = Some(tables);
    }
    last.unwrap()
}

fn scans(tables: &Tables) -> bool {
    tables.migrations.iter().any(|migration| migration.doubted_until.is_some())
}

fn holds(tables: &Tables) -> bool {
    tables.migrations.iter().any(|migration| !migration.holds.is_empty())
}

fn columns(tables: &Tables, table: &str) -> Vec<String> {
    tables.named(table).unwrap().columns.iter().map(|column| column.name.clone()).collect()
}

const SWAP: &str = "ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME x TO b";

#[test]
fn only_what_could_confuse_a_record_is_scanned_and_only_what_discards_is_held() {
    let settings = format!("{LIVE}schema.on_change = 'pause'");
    for (steps, is_scanned, is_held) in [
        (&["ALTER TABLE t ADD c int"][..], false, false),
        (&["ALTER TABLE t ADD c int, ADD d int, DROP a"], false, false),
        (&["ALTER TABLE t DROP a, DROP b"], false, false),
        (&["ALTER TABLE t RENAME a TO c"], false, false),
        (&["ALTER TABLE t RENAME id TO c", "ALTER TABLE t RENAME c TO id"], false, false),
        (&["ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME b TO d"], true, false),
        (&[SWAP], true, false),
        (&["ALTER TABLE t RENAME a TO c", "ALTER TABLE t ADD a int"], true, false),
        (&["ALTER TABLE t DROP a", "ALTER TABLE t ADD a int"], true, true),
        (&["ALTER TABLE t DROP a; ALTER TABLE t RENAME b TO a"], true, true),
        (&["DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, a int, b int)"], true, true),
        (&["DROP TABLE t", "CREATE TABLE t (id int PRIMARY KEY)"], true, true),
        (&["ALTER TABLE t RENAME TO u"], true, false),
    ] {
        let tables = after(&settings, steps);
        assert_eq!((scans(&tables), holds(&tables)), (is_scanned, is_held), "{steps:?}");
    }
}

#[test]
fn a_file_alone_follows_renames_and_refuses_what_needs_a_scan() {
    for (step, is_refused) in [
        ("ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME b TO d; ALTER TABLE t ADD e int", false),
        ("ALTER TABLE t RENAME TO u", false),
        (SWAP, true),
        (&format!("{SWAP}; {SWAP}"), true),
        ("ALTER TABLE t DROP a, ADD a int", true),
        ("ALTER TABLE t ALTER a TYPE text", true),
        ("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, a int, b int)", true),
    ] {
        assert_eq!(after(FILE, &[step, ""]).refused.len(), usize::from(is_refused), "{step}");
    }
}

#[test]
fn an_excluded_column_stays_excluded_under_any_name() {
    let settings = format!("{LIVE}table.t.exclude_columns = ['a']");
    let rename = "ALTER TABLE t RENAME a TO c";
    for (steps, table, expected) in [
        (&[rename, "ALTER TABLE t RENAME c TO d"][..], "t", &["id", "b"][..]),
        (&["ALTER TABLE t DROP b; ALTER TABLE t RENAME a TO b"], "t", &["id"]),
        (&[SWAP], "t", &["id"]),
        (&["ALTER TABLE t DROP a"], "t", &["id", "b"]),
        (&[rename, "DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, c int, e int)"], "t", &["id", "e"]),
        (
            &["ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME TO u", "ALTER TABLE u RENAME TO v"],
            "v",
            &["id", "b"],
        ),
    ] {
        assert_eq!(columns(&after(&settings, steps), table), expected, "{steps:?}");
    }
}

#[test]
fn an_included_column_stays_and_another_that_takes_its_name_waits_for_a_person() {
    let settings = format!("{LIVE}table.t.include_columns = ['a']");
    assert_eq!(columns(&after(&settings, &["ALTER TABLE t RENAME a TO c", ""]), "t"), ["id", "c"]);
    assert!(holds(&after(&settings, &["ALTER TABLE t DROP a; ALTER TABLE t RENAME b TO a"])));
}

#[test]
fn partitions_and_lookbacks_follow_their_columns() {
    let settings = format!(
        "{LIVE}table.t = {{ partition_by = ['bucket(4, a)', 'b'], lookback = {{ column = 'a', overlap = 5 }} }}"
    );
    let tables = after(&settings, &["ALTER TABLE t RENAME a TO c", "ALTER TABLE t DROP b"]);
    assert_eq!(tables.mirrored[0].partition_by, ["bucket(4, c)"]);
    assert_eq!(tables.mirrored[0].lookback.as_ref().unwrap().column, "c");
}

#[test]
fn firehose_waits_at_a_rename_unless_the_settings_keep_the_name() {
    let settings = format!("{LIVE}sink = {{ kind = 'firehose', stream = 'f' }}\n");
    let rename = ["ALTER TABLE t RENAME a TO c"];
    assert!(holds(&after(&settings, &rename)) && holds(&after(&settings, &[SWAP])));
    assert!(!holds(&after(&settings, &["ALTER TABLE t ADD c int"])));
    assert!(!holds(&after(&format!("{settings}table.t.renamed.a = 'c'"), &rename)));
}

#[test]
fn a_new_column_in_place_of_an_excluded_one_waits_for_a_person_where_only_names_can_be_compared() {
    let settings = format!("{LIVE}table.t.exclude_columns = ['a']");
    assert!(holds(&after(&settings, &["DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, c int, b int)"])));
    assert!(!holds(&after(&settings, &["DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, a int, c int)"])));
}

#[test]
fn a_section_for_a_table_that_is_not_mirrored_outlasts_it() {
    let settings = format!("{LIVE}tables.exclude = ['t']\ntable.t.target = 'a.b'");
    assert_eq!(after(&settings, &["DROP TABLE t"]).mirrored, []);
}

#[test]
fn a_restored_cluster_that_gives_a_table_anothers_oid_moves_no_column_list() {
    let settings = format!("{LIVE}table.t.exclude_columns = ['a']");
    // The first table ends with the second's name and columns, and the other way round.
    let restore = "ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME b TO y; ALTER TABLE u RENAME x TO a;
                   ALTER TABLE u RENAME y TO b; ALTER TABLE t RENAME TO v; ALTER TABLE u RENAME TO t; ALTER TABLE v RENAME TO u";
    let tables = after(&settings, &["CREATE TABLE u (id int PRIMARY KEY, x int, y int)", restore]);
    assert_eq!([columns(&tables, "t"), columns(&tables, "u")], [&["id", "b"][..], &["id", "x", "y"]]);
}
