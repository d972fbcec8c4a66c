//! `where` keeps exactly the rows that PostgreSQL's WHERE does, in any order of their changes.

use std::{collections::BTreeMap, path::Path};

use dsql_mirror::{
    config::Config,
    model::{KeySeed, Op, Version},
    normalize::Normalizer,
    schema,
};
use rand::{
    Rng, SeedableRng,
    rngs::SmallRng,
    seq::{IndexedRandom, SliceRandom},
};
use serde_json::json;

use crate::support::{
    Project, assert_mentions,
    histories::{Subject, assert_agrees},
    on_each,
    records::{change, versions},
    services::Postgres,
};

struct Column {
    name: &'static str,
    sql_type: &'static str,
    /// Columns of one family can be compared with each other.
    family: &'static str,
    /// Each can be stored in it, and is a literal too.
    values: &'static [&'static str],
    /// Only literals.
    others: &'static [&'static str],
    /// What DSQL would send for `c`.
    wire: &'static str,
}

const TEXTS: &[&str] = &[
    "''", "'a'", "'A'", "'ab'", "'a b'", "'a '", "'é'", "'z'", "'a%'", "'a_b'", "'a\\b'", "'it''s'", "'\n'",
];
const PATTERNS: &[&str] = &[
    "'%'",
    "''",
    "'a%'",
    "'_'",
    "'a_'",
    "'%b'",
    "'a\\%'",
    "'a\\_b'",
    "'%\\\\%'",
    "'____'",
    "'.'",
    "NULL",
    "'a!%' ESCAPE '!'",
    "'a\\b' ESCAPE ''",
];
const FRACTIONS: &[&str] =
    &["0.1", "-0.0", "1.5", "1", "'NaN'", "'Infinity'", "'-Infinity'", "16777217", "1e20"];
const MOMENTS: &[&str] =
    &["'2026-01-02'", "'2026-01-02 03:04:05.000001'", "'1969-12-31 23:59:59'", "'infinity'", "'-infinity'"];
const FLOAT: &str = "CASE WHEN c::text ~ '[0-9]' THEN c::text::json ELSE to_json(c::text) END";
const MICROS: &str =
    "CASE c WHEN 'infinity' THEN 9223372036825200000 WHEN '-infinity' THEN -9223372036832400000
    ELSE (extract(epoch FROM c) * 1000000)::bigint END";
const DAYS: &str =
    "CASE c WHEN 'infinity' THEN 2147483647 WHEN '-infinity' THEN -2147483648 ELSE c - '1970-01-01' END";

#[rustfmt::skip]
const COLUMNS: &[Column] = &[
    Column { name: "i", sql_type: "integer", family: "number", values: &["0", "1", "-1", "16777217", "'2'"], others: &["1.0", "0.5", "1e0", "3000000000"], wire: "c" },
    Column { name: "l", sql_type: "bigint", family: "number", values: &["1", "9007199254740993", "9007199254740992"], others: &["9007199254740992.5", "99999999999999999999"], wire: "c" },
    Column { name: "n", sql_type: "numeric(12,2)", family: "number", values: &["0.1", "1", "1.50", "-1.5", "'NaN'"], others: &["1.505", "'1.5'", "0.10000000000000000001"], wire: "c::text" },
    Column { name: "w", sql_type: "numeric(60,3)", family: "number", values: &["1", "1e20", "1e45", "0.1", "'NaN'"], others: &["100000000000000000000.001"], wire: "c::text" },
    Column { name: "r", sql_type: "real", family: "number", values: FRACTIONS, others: &["'0.1'", "0"], wire: FLOAT },
    Column { name: "d", sql_type: "double precision", family: "number", values: FRACTIONS, others: &["'0.1'", "0"], wire: FLOAT },
    Column { name: "t", sql_type: "text COLLATE \"C\"", family: "text", values: TEXTS, others: &["'a'::text"], wire: "c" },
    Column { name: "v", sql_type: "varchar(4) COLLATE \"C\"", family: "text", values: TEXTS, others: &["'far too long'"], wire: "c" },
    Column { name: "h", sql_type: "char(4) COLLATE \"C\"", family: "char", values: TEXTS, others: &["'a      '"], wire: "c::text" },
    Column { name: "b", sql_type: "boolean", family: "boolean", values: &["true", "FALSE", "'t'"], others: &[], wire: "c" },
    Column { name: "u", sql_type: "uuid", family: "uuid", values: &["'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'", "'90eebc999c0b4ef8bb6d6bb9bd380a11'"], others: &[], wire: "c" },
    Column { name: "y", sql_type: "bytea", family: "bytea", values: &["'\\x'", "'\\x00'", "'\\xff01'"], others: &[], wire: "encode(c, 'base64')" },
    Column { name: "a", sql_type: "date", family: "date", values: &["'2026-01-02'", "DATE '1969-12-31'", "'infinity'", "'-infinity'"], others: &[], wire: DAYS },
    Column { name: "s", sql_type: "timestamp", family: "timestamp", values: MOMENTS, others: &["TIMESTAMP '2026-01-02 00:00:00'"], wire: MICROS },
    Column { name: "z", sql_type: "timestamptz", family: "timestamptz", values: MOMENTS, others: &["'2026-01-02T02:00:00+02:00'"], wire: MICROS },
    Column { name: "m", sql_type: "time", family: "time", values: &["'00:00:00'", "'03:04'", "'23:59:59.999999'"], others: &[], wire: "(extract(epoch FROM c) * 1000000)::bigint" },
];

fn condition(rng: &mut SmallRng, depth: u32) -> String {
    if depth > 0 && rng.random_bool(0.7) {
        let (left, right) = (condition(rng, depth - 1), condition(rng, depth - 1));
        let shapes = [
            format!("{left} AND {right}"),
            format!("{left} OR {right}"),
            format!("({left} or {right})"),
            format!("NOT {left}"),
            format!("NOT ({left})"),
        ];
        return shapes.choose(rng).unwrap().clone();
    }
    let column = COLUMNS.choose(rng).unwrap();
    let name = column.name;
    let literals = [column.values, column.others, &["NULL"]].concat();
    let [one, two, three] = [(); 3].map(|()| *literals.choose(rng).unwrap());
    let operator = ["=", "<>", "!=", "<", "<=", ">", ">="].choose(rng).unwrap();
    let not = ["", "NOT "].choose(rng).unwrap();
    let alike: Vec<_> = COLUMNS.iter().filter(|other| other.family == column.family).collect();
    match rng.random_range(0..10) {
        0 => format!("{name} IS {not}NULL"),
        1 => format!("{name} {not}IN ({one})"),
        2 => format!("{name} {not}IN ({one}, {two}, {three})"),
        3 => format!("{name} {operator} {}", alike.choose(rng).unwrap().name.to_uppercase()),
        4 => format!("{one} {operator} \"{name}\""),
        5..8 if ["text", "char"].contains(&column.family) => {
            format!("{name} {not}LIKE {}", PATTERNS.choose(rng).unwrap())
        }
        5 if column.family == "boolean" => name.into(),
        _ => format!("{name} {operator} {one}"),
    }
}

#[test]
fn random_conditions_keep_what_postgresql_keeps() {
    let mut rng = SmallRng::seed_from_u64(1);
    let columns: String =
        COLUMNS.iter().map(|column| format!(", {} {}", column.name, column.sql_type)).collect();
    let table = format!("CREATE TABLE t (id integer PRIMARY KEY{columns})");
    let mut sql = format!("SET TimeZone = 'UTC'; {table};");
    for id in 0..120 {
        let value =
            |column: &Column| format!(", {}", [column.values, &["NULL"]].concat().choose(&mut rng).unwrap());
        sql += &format!("INSERT INTO t VALUES ({id}{});", COLUMNS.iter().map(value).collect::<String>());
    }
    let database = Postgres::new(&sql);
    let field = |it: &Column| format!(", '{0}', (SELECT {1} FROM (SELECT {0} AS c) r)", it.name, it.wire);
    let fields: String = COLUMNS.iter().map(field).collect();
    let images = database.sql(&format!("SELECT json_build_object('id', id{fields}) FROM t ORDER BY id"));

    let conditions: Vec<_> = (0..3000).map(|at| condition(&mut rng, at % 4)).collect();
    let select =
        |condition: &String| format!("SELECT ARRAY(SELECT id FROM t WHERE {condition} ORDER BY id);");
    let answers =
        database.sql(&format!("SET TimeZone = 'UTC'; {}", conditions.iter().map(select).collect::<String>()));
    assert_eq!(answers.lines().count(), conditions.len());
    for (condition, answer) in conditions.iter().zip(answers.lines()) {
        let settings =
            toml::to_string(&json!({"table": {"t": {"where": condition, "include_columns": ["i"]}}}))
                .unwrap();
        let config = Config::parse(&settings, Path::new("/")).unwrap();
        let tables =
            schema::map(schema::parse(&table).unwrap(), &config).unwrap().without_refusals().unwrap();
        let id = tables.mirrored[0].id;
        let parsed = Normalizer::new(tables, KeySeed::default(), false).scanned(id, &images, Version(1));
        let kept = parsed.changes[0].ops.iter().enumerate().filter(|(_, op)| **op != Op::Delete);
        let kept: Vec<_> = kept.map(|(id, _)| id.to_string()).collect();
        assert_eq!(format!("{{{}}}", kept.join(",")), answer, "{condition}");
    }
}

on_each!([iceberg: Subject::iceberg, postgres: Subject::postgres], [rows_that_move_in_and_out_end_right_in_any_order]);

const REGIONS: &str = "CREATE TABLE t (id integer PRIMARY KEY, region text, at timestamp, doc jsonb)";

fn rows_that_move_in_and_out_end_right_in_any_order(new: fn(&str) -> Subject) {
    let subject = new(REGIONS);
    subject.0.set("table.t = { history = true, where = \"region = 'eu'\" }\ncommit.max_records = 400");
    let mut rng = SmallRng::seed_from_u64(2);
    let mut records = Vec::new();
    let mut wanted = BTreeMap::new();
    let mut matching = Vec::new();
    for version in 1..=2500 {
        let id = rng.random_range(0..600);
        let (op, region) = *[("u", "eu"), ("u", "us"), ("u", "us"), ("d", "")].choose(&mut rng).unwrap();
        let record = change(op, "t", version, &json!({"id": id, "region": region}).to_string());
        records.extend(vec![record; rng.random_range(1..3)]);
        wanted.remove(&id);
        if region == "eu" {
            wanted.insert(id, version);
            matching.push((id, version));
        }
    }
    records.shuffle(&mut rng);
    records.chunks(1500).for_each(|records| drop(subject.0.mirror(records)));
    let (rows, history) = (subject.rows("t"), subject.rows("t_history"));
    assert_eq!(versions(&rows), Vec::from_iter(wanted));
    assert_agrees(&history, &rows);
    let (deletes, others): (Vec<_>, Vec<_>) = history.into_iter().partition(|row| row["_cdc_op"] == "delete");
    matching.sort();
    assert_eq!(versions(&others), matching);
    let follows_a_match =
        |(id, version): &(i64, i64)| matching.iter().any(|it| it.0 == *id && it.1 < *version);
    assert!(versions(&deletes).iter().all(follows_a_match));
}

#[test]
fn a_record_whose_filter_column_may_have_been_renamed_deletes_nothing() {
    let project = Project::new(REGIONS, "table.t.where = \"region = 'eu'\"");
    project.mirror(&[
        change("u", "t", 10, r#"{"id":1,"region":"eu"}"#),
        change("u", "t", 20, r#"{"id":1,"zone":"eu"}"#),
    ]);
    assert_eq!(project.versions("t"), [(1, 10)]);
    assert_mentions(project.letters()[0]["cause"].as_str().unwrap(), &["lacks region", "`renamed`"]);
    project.set("table.t.renamed = { zone = 'region' }");
    project.exits(0, "dead-letters replay");
    assert_eq!(project.versions("t"), [(1, 20)]);
}

#[test]
fn a_column_that_the_sink_has_never_had_is_not_taken_for_null() {
    let project = Project::new(REGIONS, "table.t.exclude_columns = ['region']");
    project.mirror(&[change("u", "t", 10, r#"{"id":1,"region":"eu"}"#)]);
    project.set("table.t = { exclude_columns = false, where = \"region = 'eu'\" }");
    assert_mentions(&project.exits(2, "run --until-caught-up"), &["cannot tell which", "[database]"]);
    assert_eq!(project.versions("t"), [(1, 10)]);
}

#[test]
fn a_dead_letter_that_could_not_be_judged_does_not_replay_as_a_delete() {
    let project = Project::new(
        "CREATE TABLE t (id integer PRIMARY KEY, region text, tier text)",
        "table.t = { exclude_columns = ['tier'], where = \"region = 'eu' AND tier = 'a'\" }",
    );
    project.mirror(&[
        change("u", "t", 10, r#"{"id":1,"region":"eu","tier":"a"}"#),
        change("u", "t", 20, r#"{"id":1,"zone":"eu","tier":"a"}"#),
    ]);
    project.set("table.t.renamed = { zone = 'region' }");
    project.exits(0, "dead-letters replay");
    assert_mentions(project.letters()[0]["cause"].as_str().unwrap(), &["no longer has tier"]);
    assert_eq!(project.versions("t"), [(1, 10)]);
}

#[test]
fn any_other_sql_is_refused_and_named() {
    let deep = format!("{}id = 1{}", "(".repeat(5000), ")".repeat(5000));
    for (condition, part) in [
        ("lower(region) = 'eu'", "`lower(region)` is not supported"),
        ("id = 1 AND region ILIKE 'e%'", "`region ILIKE 'e%'`"),
        ("id % 2 = 0", "`id % 2`"),
        ("id IN (SELECT 1)", "SELECT 1"),
        ("at > now()", "`now()`"),
        ("id BETWEEN 1 AND 2", "BETWEEN"),
        ("region = 5", "region (text) cannot be compared with 5"),
        ("id = 'x'", "id (integer) cannot be compared with 'x'"),
        ("at > '2026-01-02 03:04:05+02'", "cannot be compared"),
        ("doc = '{}'", "IS NULL"),
        ("id LIKE '1%'", "LIKE needs text"),
        ("region LIKE 'e\\'", "ends with its escape"),
        ("regoin = 'eu'", "did you mean region"),
        ("region = \"eu\"", "there is no column eu"),
        ("region = 'eu'; DROP TABLE t", "goes on with `;`"),
        ("WHERE region = 'eu'", "without the word WHERE"),
        ("region = 'eu", "is no SQL condition"),
        (&deep, "is no SQL condition"),
    ] {
        let project =
            Project::new(REGIONS, &toml::to_string(&json!({"table": {"t": {"where": condition}}})).unwrap());
        assert_mentions(&project.exits(2, "check --offline"), &["where", part]);
    }
}
