use proptest::{prelude::*, test_runner::RngSeed};

use super::parse;

fn shapes(script: &str) -> Vec<String> {
    let tables = parse(script).unwrap().tables.into_iter();
    tables
        .map(|table| {
            let columns: Vec<_> =
                table.columns.iter().map(|c| format!("{} {}", c.name, c.sql_type)).collect();
            format!("{} ({}) key {}", table.name, columns.join(", "), table.key.join(","))
        })
        .collect()
}

#[test]
fn a_migration_history_gives_every_table_with_its_key() {
    let script = r#"
        -- CreateTable; it's generated
        BEGIN;
        CREATE EXTENSION IF NOT EXISTS "uuid-ossp";
        CREATE TYPE "Role" AS ENUM ('a;', 'b');
        CREATE DOMAIN price AS numeric(12,2) CHECK (VALUE > 0);
        CREATE TABLE IF NOT EXISTS "User" (
            "id" SERIAL NOT NULL, role "Role" DEFAULT 'a;', exclude bool, old TEXT, /* x; */
            cost price, twice int GENERATED ALWAYS AS (id * 2) STORED, tags text[] DEFAULT ARRAY['a', 'b'],
            CONSTRAINT "User_pkey" PRIMARY KEY ("id") INCLUDE (old), UNIQUE (role)
        );
        CREATE INDEX ASYNC by_role ON "User" (role);
        CREATE FUNCTION f() RETURNS void AS $$ BEGIN
            CREATE TABLE hidden (id int);
        END; $$ LANGUAGE plpgsql;
        ALTER TABLE "User" DROP COLUMN old, ADD COLUMN IF NOT EXISTS born DATE, ALTER COLUMN role SET NOT NULL;
        ALTER TABLE "User" RENAME COLUMN id TO user_id;
        DO $$ BEGIN
            ALTER TABLE "User" ADD COLUMN at timestamptz(3);
        EXCEPTION WHEN duplicate_column THEN null;
        END $$;
        CREATE TABLE gone (id int); DROP TABLE IF EXISTS gone, never CASCADE;
        SET search_path TO shop, public;
        CREATE TABLE Draft (a int CONSTRAINT pk PRIMARY KEY, b numeric(5,-2));
        ALTER TABLE draft DROP CONSTRAINT pk, ADD PRIMARY KEY (b, a);
        ALTER TABLE draft RENAME TO lines;
        COPY lines (a) FROM stdin;
it's data;
\.
        COMMIT"#;
    assert_eq!(
        shapes(script),
        [
            "public.User (user_id integer, role text, exclude boolean, cost numeric(12,2), twice integer, \
             tags text, born date, at timestamp(3) with time zone) key user_id",
            "shop.lines (a integer, b numeric(5,-2)) key b,a",
        ]
    );
}

#[test]
fn a_statement_that_shapes_a_table_and_cannot_be_read_is_an_error_with_its_line() {
    for (script, message) in [
        (
            "SELECT 1;\n\nCREATE TABLE t (id int name text);",
            "line 3: cannot read CREATE TABLE public.t: column id",
        ),
        ("CREATE TABLE t (id int,\nPRIMARY KEY (other));", "no column other for the primary key"),
        ("CREATE TABLE t (a int, b int PRIMARY KEY (a));", "a comma is missing"),
        ("CREATE TABLE t (id int)\nCREATE TABLE u (id int);", "a semicolon is missing"),
        ("CREATE SCHEMA s\nCREATE TABLE u (id int);", "a semicolon is missing"),
        ("SELECT 1;\nCREATE\u{a0}TABLE t (id int);", "line 2: it has a no-break space"),
        ("CREATE TABLE t (id int", "never closed"),
        ("CREATE TABLE t AS SELECT 1;", "come from a query"),
        ("\nALTER TABLE t ADD PRIMARY KEY (id);", "line 2: table public.t has not been created"),
        ("SELECT 1;\nSELECT 'open;\n", "line 2: Unterminated"),
    ] {
        let error = parse(script).unwrap_err();
        assert!(error.contains(message), "{script}: {error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    #[test]
    fn arbitrary_scripts_never_panic(script in
        "((CREATE TABLE|ALTER TABLE|DROP|ADD|RENAME|DO|PRIMARY KEY|CONSTRAINT|LIKE|t|int|numeric|[(),;.'\"\\[\\]\n]|\\$\\$|\\PC) ?){0,30}"
    ) {
        if let Ok(catalog) = parse(&script) {
            prop_assert!(catalog.tables.iter().all(|t| t.key.iter().all(|key| t.columns.iter().any(|c| c.name == *key))));
        }
    }
}

#[test]
fn migration_tools_habits_lose_no_table_or_column() {
    let script = "
        -- +goose Up
        CREATE TABLE o (id int PRIMARY KEY, a int);
        -- +goose Down
        DROP TABLE o;
        -- migrate:up
        BEGIN; SET LOCAL search_path TO app, public;
        ALTER TABLE o RENAME TO t; ALTER INDEX o_pkey RENAME TO t_pkey;
        COMMIT;
        DO $$ BEGIN IF NOT EXISTS (SELECT 1) THEN ALTER TABLE t ADD COLUMN a int; END IF; END $$;
        ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (a);
        CREATE TEMP TABLE x AS SELECT 1; ALTER TABLE x ADD y int;
        CREATE TABLE u (id int);";
    assert_eq!(shapes(script), ["public.t (id integer, a integer) key a", "public.u (id integer) key "]);
    assert!(parse("DO $$ BEGIN EXECUTE 'ALTER TABLE t ADD b int'; END $$").unwrap_err().contains("EXECUTE"));
}
