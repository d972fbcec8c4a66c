//! Random DDL on a real PostgreSQL, mixed with writes, late and doubled records, stops and kills.
//!
//! `MIGRATION_SEEDS=0..500 tests/run --test it random_migrations` runs more.

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader, Write},
    process::{ChildStdin, ChildStdout, Command, Stdio},
    thread::sleep,
    time::Duration,
};

use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use serde_json::{Value, json};
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::support::{
    Project, Worker, eventually,
    http::RUNTIME,
    mirror::{Mirror, Sink},
    source::MARKS,
};

/// In every value of an excluded column, and in no other.
const SECRET: &str = "hush";
const TABLE_NAMES: [&str; 5] = ["public.t", "public.u", "public.v", "other.t", "other.u"];
const COLUMN_NAMES: [&str; 7] = ["id", "a", "b", "c", "d", "e", "secret"];

#[derive(Clone)]
struct Column {
    name: String,
    kind: &'static str,
    is_secret: bool,
    /// A column never gets a name back. If two did that between two looks, nothing could show it.
    had: BTreeSet<String>,
}

#[derive(Clone)]
struct Table {
    name: String,
    /// The first is the key.
    columns: Vec<Column>,
    had: BTreeSet<String>,
}

struct Story {
    rng: SmallRng,
    mirror: Mirror,
    /// A new one for each statement would take most of the time.
    session: Client,
    tables: Vec<Table>,
    /// The settings exclude `secret` of `public.t`. If not, no column is secret.
    has_secrets: bool,
    /// Every name that the secret column has had.
    secret_names: BTreeSet<String>,
    late: Vec<String>,
    worker: Option<Worker>,
    /// For the message of a failure.
    statements: Vec<String>,
}

impl Column {
    fn new(name: &str, kind: &'static str) -> Self {
        Self { name: name.into(), kind, is_secret: false, had: [name.to_owned()].into() }
    }

    fn value(&self, number: u32) -> String {
        match self.kind {
            _ if self.is_secret => format!("'{SECRET}{number}'"),
            "text" => format!("'v{number}'"),
            "bigint" => (5_000_000_000 + u64::from(number)).to_string(),
            _ => number.to_string(),
        }
    }
}

impl Table {
    fn creation(&self) -> String {
        let columns: Vec<_> =
            self.columns.iter().map(|column| format!("{} {}", column.name, column.kind)).collect();
        format!("CREATE TABLE {} ({}, PRIMARY KEY ({}))", self.name, columns.join(", "), self.columns[0].name)
    }
}

impl Story {
    fn new(sink: Sink, seed: u64) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let has_secrets = rng.random_bool(0.5);
        let table = |name: &str| Table {
            name: name.into(),
            columns: vec![Column::new("id", "int"), Column::new("a", "int"), Column::new("b", "text")],
            had: [name.to_owned()].into(),
        };
        let mut tables = vec![table("public.t"), table("public.u")];
        tables[0].columns.push(Column { is_secret: has_secrets, ..Column::new("secret", "text") });
        let setup =
            format!("CREATE SCHEMA other; {MARKS}; {}; {}", tables[0].creation(), tables[1].creation());
        let mirror = Mirror::new(sink, &setup, "tables.exclude = ['cdc.*', 'marks']");
        let project = mirror.project();
        project.run();
        for (applies, setting) in [
            (has_secrets, "table.t.exclude_columns = ['secret']"),
            (rng.random_bool(0.5), "database.watermark_table = 'marks'\ntables.exclude = ['cdc.*']"),
            (sink != Sink::Postgres && rng.random_bool(0.3), "table.u.partition_by = ['a']"),
        ] {
            if applies {
                project.set(setting);
            }
        }
        let (session, connection) =
            RUNTIME.block_on(tokio_postgres::connect(&mirror.source.database.0, NoTls)).unwrap();
        RUNTIME.spawn(connection);
        let mut story = Self {
            session,
            rng,
            mirror,
            tables,
            has_secrets,
            secret_names: BTreeSet::new(),
            late: Vec::new(),
            worker: None,
            statements: Vec::new(),
        };
        story.settle();
        story
    }

    /// Runs the statements, and returns all records that have not been taken.
    fn records_of(&self, statements: &str) -> Vec<String> {
        let sql = format!("{statements}; DELETE FROM cdc.log RETURNING record");
        let replies = RUNTIME.block_on(self.session.simple_query(&sql)).expect(statements);
        let record = |reply| {
            if let SimpleQueryMessage::Row(row) = reply { row.get(0).map(str::to_owned) } else { None }
        };
        replies.into_iter().filter_map(record).collect()
    }

    fn sql(&mut self, statement: String) {
        let mut now = Vec::new();
        for record in self.records_of(&statement) {
            let is_marker = record.contains(r#""marks""#);
            match self.rng.random_range(0..10) {
                0..2 if !is_marker => self.late.push(record),
                2 => {
                    self.late.push(record.clone());
                    now.push(record);
                }
                _ => now.insert(self.rng.random_range(0..=now.len()), record),
            }
        }
        self.mirror.project().feed(&now);
        self.statements.push(statement);
    }

    fn write(&mut self, at: usize) {
        let Table { name, columns, .. } = self.tables[at].clone();
        let mut statements = Vec::new();
        for _ in 0..self.rng.random_range(1..4) {
            let key = columns[0].value(self.rng.random_range(0..6));
            statements.push(format!("DELETE FROM {name} WHERE {} = {key}", columns[0].name));
            let values = columns[1..].iter().map(|column| column.value(self.rng.random_range(0..1000)));
            let values: Vec<_> = [key].into_iter().chain(values).collect();
            let names: Vec<_> = columns.iter().map(|column| column.name.as_str()).collect();
            if self.rng.random_bool(0.8) {
                statements.push(format!(
                    "INSERT INTO {name} ({}) VALUES ({})",
                    names.join(", "),
                    values.join(", ")
                ));
            }
        }
        self.sql(statements.join("; "));
    }

    /// A migration's steps come one at a time, with anything between them.
    fn step(&mut self, at: usize, statement: String) {
        self.sql(statement);
        if self.rng.random_bool(0.6) {
            self.write(at);
        }
        match self.rng.random_range(0..12) {
            0 => self.worker = None,
            1 => self.worker.take().into_iter().for_each(|worker| worker.signal("TERM")),
            2..5 => drop(self.worker.get_or_insert_with(|| self.mirror.project().start())),
            5 => self.mirror.project().feed(&std::mem::take(&mut self.late)),
            _ => {}
        }
        sleep(Duration::from_millis(self.rng.random_range(0..120)));
    }

    fn may_name(&self, at: usize, column: Option<usize>, name: &str) -> bool {
        let has_had = column.is_some_and(|column| self.tables[at].columns[column].had.contains(name));
        // Any other column of that name would be excluded too, and a key cannot be.
        let is_excluded = self.has_secrets && name == "secret";
        !has_had && !is_excluded
    }

    fn free_column_name(&mut self, at: usize, column: Option<usize>) -> String {
        let is_free = |name: &&str| {
            self.tables[at].columns.iter().all(|it| it.name != *name) && self.may_name(at, column, name)
        };
        let free: Vec<_> = COLUMN_NAMES.into_iter().filter(is_free).collect();
        free.choose(&mut self.rng).map_or(format!("c{}", self.statements.len()), |name| name.to_string())
    }

    fn free_table_name(&mut self, had: &BTreeSet<String>) -> String {
        let is_free =
            |name: &&str| self.tables.iter().all(|table| table.name != *name) && !had.contains(*name);
        let free: Vec<_> = TABLE_NAMES.into_iter().filter(is_free).collect();
        free.choose(&mut self.rng)
            .map_or(format!("public.t{}", self.statements.len()), |name| name.to_string())
    }

    fn rename_column(&mut self, at: usize, column: usize, name: String) {
        let table = &mut self.tables[at];
        let old = std::mem::replace(&mut table.columns[column].name, name.clone());
        table.columns[column].had.insert(name.clone());
        self.secret_names.extend(table.columns[column].is_secret.then(|| name.clone()));
        let statement = format!("ALTER TABLE {} RENAME {old} TO {name}", table.name);
        self.step(at, statement);
    }

    fn add_column(&mut self, at: usize) {
        let column = Column::new(
            &self.free_column_name(at, None),
            ["int", "bigint", "text"].choose(&mut self.rng).unwrap(),
        );
        let statement = format!("ALTER TABLE {} ADD {} {}", self.tables[at].name, column.name, column.kind);
        self.tables[at].columns.push(column);
        self.step(at, statement);
    }

    fn drop_column(&mut self, at: usize, column: usize) -> String {
        let name = self.tables[at].columns.remove(column).name;
        self.step(at, format!("ALTER TABLE {} DROP {name}", self.tables[at].name));
        name
    }

    fn rename_table(&mut self, at: usize, name: String) {
        let old = std::mem::replace(&mut self.tables[at].name, name.clone());
        self.tables[at].had.insert(name.clone());
        let ((from, _), (to, table)) = (old.split_once('.').unwrap(), name.split_once('.').unwrap());
        self.step(
            at,
            format!(
                "BEGIN; ALTER TABLE {old} RENAME TO moving; ALTER TABLE {from}.moving SET SCHEMA {to};
             ALTER TABLE {to}.moving RENAME TO {table}; COMMIT"
            ),
        );
    }

    /// Its constraint gets a name of its own, so that tables can move between schemas.
    fn create_table(&mut self, name: String) -> usize {
        let kind = ["int", "bigint", "text"].choose(&mut self.rng).unwrap();
        // A name that the secret has had may still be excluded, and a key cannot be.
        let key = ["id", "c"].choose(&mut self.rng).filter(|name| !self.secret_names.contains(**name));
        let key = key.unwrap_or(&"k");
        let columns = vec![Column::new(key, kind), Column::new("b", "int"), Column::new("a", "text")];
        let table = Table { had: [name.clone()].into(), name, columns };
        let statement =
            table.creation().replace("PRIMARY", &format!("CONSTRAINT k{} PRIMARY", self.statements.len()));
        self.tables.push(table);
        self.step(self.tables.len() - 1, statement);
        self.tables.len() - 1
    }

    fn drop_table(&mut self, at: usize) -> String {
        let name = self.tables.remove(at).name;
        self.sql(format!("DROP TABLE {name}"));
        name
    }

    fn migrate(&mut self) {
        let at = self.rng.random_range(0..self.tables.len());
        let count = self.tables[at].columns.len();
        let any = self.rng.random_range(0..count);
        let plain = (count > 1).then(|| self.rng.random_range(1..count));
        match (self.rng.random_range(0..12), plain) {
            (0, _) => self.add_column(at),
            (1, Some(column)) => drop(self.drop_column(at, column)),
            (2 | 3, _) => {
                let name = self.free_column_name(at, Some(any));
                self.rename_column(at, any, name);
            }
            (4 | 5, Some(other)) => {
                let [first, second] = [any, other].map(|column| self.tables[at].columns[column].name.clone());
                if self.may_name(at, Some(other), &first) && self.may_name(at, Some(any), &second) {
                    self.rename_column(at, any, format!("tmp{}", self.statements.len()));
                    self.rename_column(at, other, first);
                    self.rename_column(at, any, second);
                }
            }
            (6 | 7, Some(column)) => {
                self.add_column(at);
                let name = self.drop_column(at, column);
                // The new column, or one that was there, takes the name.
                let heir = self.rng.random_range(1..count);
                if self.may_name(at, Some(heir), &name) {
                    self.rename_column(at, heir, name);
                }
            }
            (8, _) => {
                let name = self.drop_table(at);
                self.create_table(name);
            }
            (9, _) => {
                let had = [self.tables[at].name.clone()].into();
                let name = self.free_table_name(&had);
                let new = self.create_table(name);
                self.write(new);
                let name = self.drop_table(at);
                self.rename_table(new - 1, name);
            }
            (10, _) => {
                let name = self.free_table_name(&self.tables[at].had.clone());
                self.rename_table(at, name);
            }
            (11, _) => {
                let [first, second] = [0, 1].map(|at| self.tables[at].name.clone());
                if !self.tables[0].had.contains(&second) && !self.tables[1].had.contains(&first) {
                    self.rename_table(0, format!("public.tmp{}", self.statements.len()));
                    self.rename_table(1, first);
                    self.rename_table(0, second);
                }
            }
            _ => self.write(at),
        }
    }

    /// Lets a worker that starts now get to the stream's end, with every scan done.
    fn settle(&mut self) {
        self.worker = None;
        let mut worker = self.mirror.project().start_with("run --until-caught-up");
        eventually("it has caught up", || {
            let markers = self.records_of("");
            if !markers.is_empty() {
                self.mirror.project().feed(&markers);
            }
            worker.has_exited()
        });
        // No new table here has the secret under another name.
        if worker.exit_status() == Some(3) && worker.log().contains("may be the same one") {
            let names: Vec<_> = self.tables.iter().map(|table| table.name.as_str()).collect();
            self.mirror.project().exits(0, &format!("resume {}", names.join(" ")));
            return self.settle();
        }
        assert_eq!(worker.exit_status(), Some(0), "after:\n{}", self.statements.join(";\n"));
    }

    fn check(&self, readers: &mut Readers) -> Result<(), String> {
        let project = self.mirror.project();
        let status = project.status();
        let tables = status["tables"].as_array().unwrap();
        if status["healthy"] != true
            || status["dead_letters"] != 0
            || tables.iter().any(|table| table["complete"] != true)
        {
            return Err(format!("the status is {status}"));
        }
        for table in &self.tables {
            let rows = match &self.mirror.copy {
                Some(_) => self.mirror.rows(&table.name),
                None => readers.read(project, &table.name)["rows"].as_array().unwrap().clone(),
            };
            let excluded =
                table.columns.iter().filter(|column| column.is_secret || self.is_left_out(table, column));
            self.mirror.compare(
                &table.name,
                &rows,
                &excluded.map(|column| column.name.clone()).collect::<Vec<_>>(),
            )?;
        }
        let ever = match &self.mirror.copy {
            Some(copy) => copy.sql("TABLE audit.log"),
            None if self.has_secrets => {
                let unmirrored = status["unmirrored"].as_array().unwrap().iter();
                let all = tables.iter().map(|table| &table["target"]).chain(unmirrored);
                all.map(|name| readers.read(project, name.as_str().unwrap()).to_string()).collect()
            }
            None => String::new(),
        };
        if ever.contains(SECRET) { Err("an excluded value has reached the sink".into()) } else { Ok(()) }
    }

    /// A column that takes the name of an excluded one that is gone is excluded too.
    fn is_left_out(&self, table: &Table, column: &Column) -> bool {
        let shown = || self.mirror.project().json(&format!("show {} --json", table.name));
        !column.had.is_disjoint(&self.secret_names)
            && shown().iter().all(|row| row.get(&column.name).is_none())
    }
}

/// PyIceberg and DuckDB, in one process for all seeds. It ends with its input.
struct Readers {
    questions: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Readers {
    #[expect(clippy::zombie_processes)]
    fn start() -> Self {
        let mut command = Command::new("python");
        command.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/readers.py"), "serve"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { questions: child.stdin.take().unwrap(), answers: BufReader::new(child.stdout.take().unwrap()) }
    }

    fn read(&mut self, project: &Project, table: &str) -> Value {
        writeln!(self.questions, "{}", json!([project.catalog, table])).unwrap();
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("the readers have failed")
    }
}

/// Keeps every row that is ever written to a sink table.
const AUDIT: &str = "
    CREATE SCHEMA audit; CREATE TABLE audit.log (written text);
    CREATE FUNCTION audit.note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO audit.log VALUES (NEW::text); RETURN NULL; END';
    CREATE TRIGGER audit AFTER INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION audit.note();
    CREATE TRIGGER audit AFTER INSERT OR UPDATE ON u FOR EACH ROW EXECUTE FUNCTION audit.note();
    CREATE FUNCTION audit.follow() RETURNS event_trigger LANGUAGE plpgsql AS $$ DECLARE name text; BEGIN
        FOR name IN SELECT object_identity FROM pg_event_trigger_ddl_commands()
                    WHERE command_tag = 'CREATE TABLE' AND schema_name IN ('public', 'other') LOOP
            EXECUTE format('CREATE TRIGGER audit AFTER INSERT OR UPDATE ON %s FOR EACH ROW EXECUTE FUNCTION audit.note()', name);
        END LOOP;
    END $$;
    CREATE EVENT TRIGGER audit ON ddl_command_end WHEN TAG IN ('CREATE TABLE') EXECUTE FUNCTION audit.follow()";

fn run_seeds(sink: Sink) {
    let range = std::env::var("MIGRATION_SEEDS").unwrap_or("0..4".into());
    let (first, end) = range.split_once("..").expect("MIGRATION_SEEDS is FIRST..END");
    let mut readers = Readers::start();
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        println!("seed {seed}");
        let mut story = Story::new(sink, seed);
        story.mirror.copy.iter().for_each(|copy| drop(copy.sql(AUDIT)));
        (0..2).for_each(|at| story.write(at));
        (0..8).for_each(|_| story.migrate());
        if story.rng.random_bool(0.5) {
            story.settle();
        }
        story.mirror.project().feed(&std::mem::take(&mut story.late));
        story.settle();
        if let Err(violation) = story.check(&mut readers) {
            panic!("seed {seed}: {violation}\nafter:\n{}", story.statements.join(";\n"));
        }
    }
}

#[test]
fn iceberg_ends_equal_to_the_source() {
    run_seeds(Sink::Sqlite);
}

#[test]
fn postgresql_ends_equal_to_the_source() {
    run_seeds(Sink::Postgres);
}
