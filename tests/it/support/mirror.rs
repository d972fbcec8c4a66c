//! A source database with a sink, and whether the two are equal in the eyes of an outside reader.

use serde_json::{Map, Value};

use super::{
    Project, json_lines,
    services::{Postgres, in_java_catalog},
    source::Source,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Sink {
    Sqlite,
    Java,
    Postgres,
}

pub struct Mirror {
    pub source: Source,
    /// Set if the sink is PostgreSQL.
    pub copy: Option<Postgres>,
}

impl Mirror {
    /// `setup` runs with the stream on, after the table `t` has been dropped. Its records are fed.
    pub fn new(sink: Sink, setup: &str, settings: &str) -> Self {
        let mut source = Source::new("", settings).in_real_time();
        source.project.set("commit.allowed_lateness = '200ms'");
        source.stream(&format!("DROP TABLE t; {setup}"));
        let copy = (sink == Sink::Postgres).then(|| Postgres::new(""));
        copy.iter().for_each(|copy| source.project.set(&copy.as_sink()));
        if sink == Sink::Java {
            source.project = in_java_catalog(source.project, None);
        }
        Self { source, copy }
    }

    pub fn project(&self) -> &Project {
        &self.source.project
    }

    /// Every column of the sink table. `table` is as `schema.table`.
    pub fn rows(&self, table: &str) -> Vec<Value> {
        match &self.copy {
            Some(copy) => json_lines(&copy.sql(&format!("SELECT to_json(r) FROM {table} r"))),
            None => self.project().outside("rows", table),
        }
    }

    /// Says how the sink's rows differ from the source's, in all but the `excluded` columns.
    pub fn compare(&self, table: &str, rows: &[Value], excluded: &[String]) -> Result<(), String> {
        let source = json_lines(&self.source.database.sql(&format!("SELECT to_json(r) FROM {table} r")));
        let names = source.first().into_iter().flat_map(|row| row.as_object().unwrap().keys());
        let names: Vec<_> = names.filter(|name| !excluded.contains(name)).collect();
        let sorted = |rows: &[Value]| {
            let pick = |row: &Value| {
                let cell =
                    |name: &&String| ((*name).clone(), row.get(name).cloned().unwrap_or("absent".into()));
                Value::from(names.iter().map(cell).collect::<Map<_, _>>()).to_string()
            };
            let mut rows: Vec<_> = rows.iter().map(pick).collect();
            rows.sort();
            rows
        };
        let (wanted, found) = (sorted(&source), sorted(rows));
        if wanted == found { Ok(()) } else { Err(format!("{table} is {found:?}\nand should be {wanted:?}")) }
    }

    #[track_caller]
    pub fn assert_exact(&self, table: &str) {
        let rows = self.rows(table);
        self.compare(table, &rows, &[]).unwrap_or_else(|difference| panic!("{difference}"));
        assert!(rows.iter().all(|row| row["_cdc_rescued"].is_null()), "{rows:?}");
        let status = self.project().status();
        assert_eq!((&status["healthy"], &status["dead_letters"]), (&true.into(), &0.into()), "{status}");
    }

    /// Runs the statements, feeds their records, and mirrors them.
    #[track_caller]
    pub fn migrate(&self, sql: &str) -> String {
        self.source.stream(sql);
        self.project().run()
    }
}
