//! Values and keys, as outside readers and PostgreSQL see them.

use serde_json::{Value, json};

use crate::support::{Project, assert_mentions, records::change, services::Postgres};

/// A type, a value in SQL, the same on the wire, and what DuckDB reads from Iceberg.
pub const TYPES: &[(&str, &str, &str, &str)] = &[
    ("smallint", "-32768", "-32768", "-32768"),
    ("bigint", "9007199254740993", "9007199254740993", "9007199254740993"),
    ("oid", "4294967295", "4294967295", "4294967295"),
    ("real", "0.1", "0.1", "0.1"),
    ("real", "'NaN'", r#""NaN""#, "nan"),
    ("double precision", "'-Infinity'", r#""-Infinity""#, "-inf"),
    ("double precision", "1e-300", "1e-300", "1e-300"),
    ("numeric(5,2)", "-0.5", r#""-0.5""#, "-0.50"),
    ("numeric", "999999999999.000001", r#""999999999999.000001""#, "999999999999.000001"),
    (
        "numeric(38,1)",
        "-9999999999999999999999999999999999999.9",
        r#""-9999999999999999999999999999999999999.9""#,
        "-9999999999999999999999999999999999999.9",
    ),
    ("numeric(50,3)", "1.5", r#""1.5""#, "1.500"),
    ("numeric(5,-2)", "1200", r#""1200""#, "1200"),
    ("numeric(5,2)", "'NaN'", r#""NaN""#, "null"),
    ("boolean", "true", "true", "true"),
    ("bytea", r"'\x00ff'", r#""AP8=""#, r"\x00\xFF"),
    ("date", "'0001-01-01'", "-719162", "0001-01-01"),
    ("date", "'1582-10-10'", "-141432", "1582-10-10"),
    ("date", "'0044-03-15 BC'", "-735160", "0044-03-15 (BC)"),
    ("date", "'12000-01-01'", "3663382", "12000-01-01"),
    ("timestamp", "'1969-12-31 23:59:59.999999'", "-1", "1969-12-31 23:59:59.999999"),
    ("timestamptz", "'infinity'", "9223372036825200000", "9999-12-31 23:59:59.999999+00"),
    ("timestamp", "'-infinity'", "-9223372036832400000", "0001-01-01 00:00:00"),
    ("time", "'24:00:00'", "86400000000", "24:00:00.000000"),
    ("timetz", "'01:00:00.5+02'", "82800500000", "23:00:00.500000"),
    ("interval", "'1 month -1 day 1 microsecond'", "2543400000001", "2543400000001"),
    (
        "uuid",
        "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'",
        r#""a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11""#,
        "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
    ),
    ("char(5)", "'ab'", r#""ab""#, "ab"),
    ("varchar(9)", r#"E'"🧾\n\\ '"#, r#""\"\ud83e\uddfe\n\\ ""#, "\"🧾\n\\ "),
    ("text DEFAULT 'unused'", "NULL", "null", "null"),
    ("json", r#"'{"a": 1.0}'"#, r#""{\"a\": 1.0}""#, r#"{"a": 1.0}"#),
    ("jsonb", r#"'{"n": 9007199254740993}'"#, r#"{"n": 9007199254740993}"#, r#"{"n": 9007199254740993}"#),
    ("integer[]", "'{1,2}'", r#""{1,2}""#, "{1,2}"),
    ("inet", "'10.0.0.1'", r#""10.0.0.1""#, "10.0.0.1"),
    ("cidr", "'10.0.0.0/8'", r#""10.0.0.0/8""#, "10.0.0.0/8"),
    ("macaddr", "'08:00:2b:01:02:03'", r#""08:00:2b:01:02:03""#, "08:00:2b:01:02:03"),
];

/// The table, its one row as SQL, and the same row as a record.
pub fn every_type() -> (String, String, String) {
    let list = |item: &dyn Fn(usize) -> String| (0..TYPES.len()).map(item).collect::<Vec<_>>().join(", ");
    (
        format!("CREATE TABLE t (id integer PRIMARY KEY, {});", list(&|at| format!("c{at} {}", TYPES[at].0))),
        format!("INSERT INTO t VALUES (1, {});", list(&|at| TYPES[at].1.into())),
        change(
            "c",
            "t",
            10,
            &format!(r#"{{"id":1, {}}}"#, list(&|at| format!(r#""c{at}":{}"#, TYPES[at].2))),
        ),
    )
}

fn assert_every_type(row: &Value) {
    for (at, (kind, _, _, expected)) in TYPES.iter().enumerate() {
        let value = &row[format!("c{at}")];
        assert_eq!(value.as_str().map_or(value.to_string(), str::to_owned), *expected, "{kind}");
    }
    assert_eq!(row["_cdc_rescued"], r#"{"c12":"NaN","c20":9223372036825200000,"c21":-9223372036832400000}"#);
}

#[test]
fn every_type_is_exact_or_rescued_with_an_unedited_dump_as_the_schema() {
    let (table, _, record) = every_type();
    let database = Postgres::new(&format!(
        "{table} CREATE SCHEMA \"Sales\"; CREATE DOMAIN price AS numeric(9,2) CHECK (VALUE > 0); CREATE TYPE mood AS ENUM ('a');
         CREATE TABLE \"Sales\".\"Lines\" (n bigint GENERATED ALWAYS AS IDENTITY, s serial, t int REFERENCES t, p price, m mood[],
             twice int GENERATED ALWAYS AS (s * 2) STORED, PRIMARY KEY (s, n) INCLUDE (p));
         CREATE TABLE log (line text); CREATE VIEW v AS SELECT id FROM t; COMMENT ON TABLE t IS 'a; b'; CREATE INDEX ON t (c1);
         CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NEW; END; $$;
         CREATE TRIGGER g BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION f(); GRANT ALL ON t TO PUBLIC;"
    ));
    let project = Project::new("", "");
    project
        .write("schema.sql", project.program("pg_dump").args(["-s", &database.0]).output().unwrap().stdout);
    let listed = project.exits(0, "check --offline");
    assert_mentions(
        &listed,
        &["Sales.Lines: key (s, n), 6 columns, written to sales.lines", "public.log: it has no primary key"],
    );
    project.mirror(&[record]);
    assert_every_type(&project.outside("rows", "public.t")[0]);
}

#[test]
fn a_scan_stores_what_the_stream_does_in_both_sinks() {
    let (table, insert, record) = every_type();
    let (source, sink) = (Postgres::new(&(table.clone() + &insert)), Postgres::new(""));
    let scanned = Project::new("", &format!("schema = false\ndatabase.url = '{}'", source.0));
    scanned.run();
    assert_every_type(&scanned.outside("rows", "public.t")[0]);
    for sink in [String::new(), sink.as_sink()] {
        let streamed = Project::new(&table, &sink);
        streamed.mirror(&[&record]);
        streamed.set(&format!("database.url = '{}'", source.0));
        assert_mentions(&streamed.exits(0, "verify"), &["1 rows; 0 missing, 0 extra, 0 differing"]);
    }
    let query = "SELECT c1, c3, c7, c9, c14, c17, c19, c22, c25, c26, c27, c30, c32, pg_typeof(c30) FROM t";
    assert_eq!(sink.sql(query), source.sql(query));
}

#[test]
fn keys_compare_by_typed_value_in_key_order() {
    let project = Project::new(
        "CREATE TABLE spelled (n numeric(5,2), w numeric(60,2), u uuid, c char(3), note text, PRIMARY KEY (n, w, u, c) INCLUDE (note));
         CREATE TABLE turned (x int, y int, PRIMARY KEY (y, x)); CREATE TABLE joined (a text, b text, PRIMARY KEY (a, b));
         CREATE TABLE floating (f float8 PRIMARY KEY);",
        "",
    );
    let id = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    let spelled = |n: &str, id: &str, c: &str, note: &str| {
        json!({"n": n, "w": n, "u": id, "c": c, "note": note}).to_string()
    };
    let mut records = vec![change("c", "spelled", 1, &spelled("1.0", id, "a", "old"))];
    records.extend(
        [(3, 4), (4, 3)].map(|(x, y)| change("c", "turned", 1, &json!({"x": x, "y": y}).to_string())),
    );
    records.extend(
        [("ab", "c"), ("a", "bc"), ("a,b", "c"), ("a", "b,c")]
            .map(|(a, b)| change("c", "joined", 1, &json!({"a": a, "b": b}).to_string())),
    );
    records.extend(["\"NaN\"", "0", "1.5"].map(|f| change("c", "floating", 1, &format!(r#"{{"f":{f}}}"#))));
    project.mirror(&records);
    project.mirror(&[
        change("u", "spelled", 2, &spelled("01.00", &id.to_uppercase(), "a  ", "new")),
        change("d", "turned", 2, r#"{"y":4,"x":3}"#),
        change("u", "floating", 2, r#"{"f":"NaN"}"#),
        change("d", "floating", 2, r#"{"f":-0.0}"#),
    ]);
    let column = |table: &str, name: &str| {
        project.outside("rows", table).iter().map(|row| row[name].clone()).collect::<Vec<_>>()
    };
    assert_eq!(column("public.spelled", "note"), ["new"]);
    assert_eq!(column("public.turned", "x"), [4]);
    assert_eq!(column("public.joined", "a").len(), 4);
    assert_eq!(column("public.floating", "f"), ["1.5", "nan"]);
    project.mirror(&[change("d", "spelled", 3, &json!({"n": 1, "w": "1", "u": id, "c": "a"}).to_string())]);
    assert!(project.json("show spelled --json").is_empty());
}
