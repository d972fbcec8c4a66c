//! A project whose tables have histories, and how an outside reader sees them.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Project, json_lines, services::Postgres};

/// With the database if the sink is PostgreSQL.
pub struct Subject(pub Project, pub Option<Postgres>);

/// A key, a version and an op.
pub type Version = (i64, i64, String);

impl Subject {
    pub fn iceberg(schema: &str) -> Self {
        Self(Project::new(schema, ""), None)
    }

    pub fn postgres(schema: &str) -> Self {
        let database = Postgres::new("");
        Self(Project::new(schema, &database.as_sink()), Some(database))
    }

    pub fn rows(&self, table: &str) -> Vec<Value> {
        match &self.1 {
            Some(database) => json_lines(&database.sql(&format!("SELECT to_json(r) FROM {table} r"))),
            None => self.0.outside("rows", &format!("public.{table}")),
        }
    }

    pub fn history(&self, table: &str) -> Vec<Version> {
        versions_in(&self.rows(&format!("{table}_history")))
    }

    /// Runs what `views` prints, and then the query, on the sink's usual engine.
    pub fn query_views(&self, histories: &[&str], query: &str) -> Vec<Value> {
        let views = String::from_utf8(self.0.output("views").stdout).unwrap();
        let Some(database) = &self.1 else {
            let catalog = self.0.catalog.to_string();
            return self.0.readers(&[&["query", &catalog, &format!("{views}{query}")], histories].concat());
        };
        database.sql(&views);
        json_lines(&database.sql(&format!("SELECT to_json(r) FROM ({query}) r")))
    }
}

pub fn versions_in(rows: &[Value]) -> Vec<Version> {
    let version = |row: &Value| {
        let number = |name: &str| row[name].as_i64().unwrap();
        (number("id"), number("_cdc_ts_ns"), row["_cdc_op"].as_str().unwrap().to_owned())
    };
    let mut all: Vec<_> = rows.iter().map(version).collect();
    all.sort();
    all
}

pub fn expect(versions: &[(i64, i64, &str)]) -> Vec<Version> {
    versions.iter().map(|&(id, version, op)| (id, version, op.to_owned())).collect()
}

/// Each key's newest version must be its row in the table.
#[track_caller]
pub fn assert_agrees(history: &[Value], table: &[Value]) {
    let mut sorted = history.to_vec();
    sorted.sort_by_key(|row| (row["_cdc_ts_ns"].as_i64(), row["_cdc_loaded_at"].to_string()));
    let newest: BTreeMap<_, _> = sorted.iter().map(|row| (row["id"].to_string(), row)).collect();
    let live: Vec<_> = newest.values().filter(|row| row["_cdc_op"] != "delete").collect();
    assert_eq!(live.len(), table.len(), "{live:?} and {table:?}");
    for row in table {
        let version = newest[&row["id"].to_string()];
        assert!(
            row.as_object().unwrap().iter().all(|(name, value)| version[name] == *value),
            "{row} and {version}"
        );
    }
}
