//! A real PostgreSQL as the source database, whose triggers stand in for DSQL's stream.

use super::{
    Project, SCHEMA, eventually, json_lines,
    services::{Postgres, service},
};

pub const MARKS: &str =
    "CREATE TABLE marks (id varchar(64) PRIMARY KEY, type varchar(32), data varchar(2048))";
const CAPTURE: &str = "
    CREATE SCHEMA cdc; CREATE TABLE cdc.log (record text); CREATE SEQUENCE cdc.version START 1000;
    CREATE FUNCTION cdc.version() RETURNS bigint LANGUAGE sql AS $$ SELECT nextval('cdc.version') $$;
    CREATE FUNCTION cdc.capture() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO cdc.log SELECT jsonb_build_object('op', CASE TG_OP WHEN 'DELETE' THEN 'd' ELSE 'u' END, 'before', OLD, 'after', NEW,
            'source', jsonb_build_object('ts_ns', cdc.version(), 'schema', TG_TABLE_SCHEMA, 'table', TG_TABLE_NAME));
        RETURN NULL;
    END $$;";

pub struct Source {
    pub database: Postgres,
    pub project: Project,
}

impl Source {
    /// `setup` runs before the stream begins.
    pub fn new(setup: &str, settings: &str) -> Self {
        let database = Postgres::new(&format!("{SCHEMA} {setup}; {CAPTURE}"));
        let project = Project::new(
            "",
            &format!(
                "schema = false\ntables.exclude = ['cdc.*']\ndatabase = {{ url = '{}', settle = '1s' }}",
                database.0
            ),
        );
        project.set(settings);
        let source = Self { database, project };
        source.capture("t");
        source
    }

    /// The same, reached through a proxy that refuses the SQL that DSQL refuses.
    pub fn under_dsql_rules(setup: &str, settings: &str) -> Self {
        let source = Self::new(setup, settings);
        let url = source.database.0.replace(&service("POSTGRES"), &service("DSQL"));
        source.project.set(&format!("database.url = '{url}'"));
        source
    }

    /// Dates records by the database's clock, as DSQL does, and captures every table that is created from now on.
    pub fn in_real_time(self) -> Self {
        self.database.sql(
            "DROP SEQUENCE cdc.version;
             CREATE OR REPLACE FUNCTION cdc.version() RETURNS bigint LANGUAGE sql
                 AS 'SELECT (extract(epoch FROM clock_timestamp()) * 1e9)::bigint';
             CREATE FUNCTION cdc.follow() RETURNS event_trigger LANGUAGE plpgsql AS $$ DECLARE name text; BEGIN
                 FOR name IN SELECT object_identity FROM pg_event_trigger_ddl_commands() WHERE command_tag = 'CREATE TABLE' LOOP
                     EXECUTE format('CREATE TRIGGER cdc AFTER INSERT OR UPDATE OR DELETE ON %s
                                     FOR EACH ROW EXECUTE FUNCTION cdc.capture()', name);
                 END LOOP;
             END $$;
             CREATE EVENT TRIGGER cdc ON ddl_command_end WHEN TAG IN ('CREATE TABLE') EXECUTE FUNCTION cdc.follow()",
        );
        self
    }

    pub fn capture(&self, table: &str) {
        self.database.sql(&format!("CREATE TRIGGER cdc AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION cdc.capture()"));
    }

    /// Runs statements, and returns their records and any others not yet taken.
    pub fn write(&self, sql: &str) -> Vec<String> {
        self.database
            .sql(&format!("{sql}; DELETE FROM cdc.log RETURNING record"))
            .lines()
            .map(str::to_owned)
            .collect()
    }

    pub fn stream(&self, sql: &str) {
        self.project.feed(&self.write(sql));
    }

    pub fn is_mirrored(&self) -> bool {
        let rows = json_lines(&String::from_utf8(self.project.output("show t --json").stdout).unwrap());
        let mut rows: Vec<_> =
            rows.iter().map(|row| (row["id"].as_i64(), row["note"].as_str().unwrap_or_default())).collect();
        rows.sort();
        let rows: Vec<_> = rows.iter().map(|(id, note)| format!("{}|{note}", id.unwrap())).collect();
        rows.join("\n") == self.database.sql("SELECT id, note FROM t ORDER BY id")
    }

    /// Starts a slow scan, and kills it once it has committed this many rows.
    pub fn kill_scan_after(&self, arguments: &str, rows: u64) {
        self.project.set("database.rows_per_second = 10");
        let _worker = self.project.start_with(arguments);
        let scanned =
            || self.project.status()["tables"][0]["scan"].as_str()?.split(' ').nth(1)?.parse::<u64>().ok();
        eventually("it is partway", || scanned() >= Some(rows));
        self.project.set("database.rows_per_second = false");
    }
}

pub fn rows(count: u32) -> String {
    format!("INSERT INTO t SELECT n, 'old' FROM generate_series(1, {count}) n")
}
