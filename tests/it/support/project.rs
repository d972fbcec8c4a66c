//! A folder with a configuration, and the binary run in it.

use std::{
    cell::Cell,
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command, Output},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{eventually, http};

pub const SCHEMA: &str = "CREATE TABLE t (id integer PRIMARY KEY, note text);";
/// Without `rewrite_below`, a small table would be carried whole in every format.
pub const VECTORS: &str = "sink = { deletes = 'vector', rewrite_below = 0 }";
pub const REWRITE: &str = "sink = { deletes = 'rewrite', rewrite_below = 0 }";

pub struct Project {
    folder: TempDir,
    files: Cell<u32>,
    pub environment: Vec<(String, String)>,
    /// PyIceberg's properties for the catalog.
    pub catalog: Value,
}

pub struct Worker {
    child: Child,
    log: PathBuf,
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}")))
        .collect()
}

impl Project {
    pub fn new(schema: &str, settings: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let catalog = json!({"uri": format!("sqlite:///{}/warehouse/catalog.db", folder.path().display())});
        let project = Self { folder, files: 0.into(), environment: Vec::new(), catalog };
        fs::create_dir(project.path("stream")).unwrap();
        project.write("schema.sql", schema);
        project.write(
            "mirror.toml",
            "schema.file = 'schema.sql'\nhttp.listen = '127.0.0.1:0'\ncommit.interval = '200ms'",
        );
        project.set(settings);
        project
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Lays settings over the present ones. `false` removes one.
    pub fn set(&self, settings: &str) {
        fn overlay(base: &mut toml::Table, new: toml::Table) {
            for (key, value) in new {
                match (base.get_mut(&key), value) {
                    (Some(toml::Value::Table(base)), toml::Value::Table(new)) => overlay(base, new),
                    (_, toml::Value::Boolean(false)) => drop(base.remove(&key)),
                    (_, value) => drop(base.insert(key, value)),
                }
            }
        }
        let mut all = self.read("mirror.toml").parse().unwrap();
        overlay(&mut all, settings.parse().unwrap());
        self.write("mirror.toml", all.to_string());
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Every file below a folder.
    pub fn files_in(&self, folder: &str) -> Vec<PathBuf> {
        let (mut found, mut folders) = (Vec::new(), vec![self.path(folder)]);
        while let Some(folder) = folders.pop() {
            for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
                if path.is_dir() { folders.push(path) } else { found.push(path) }
            }
        }
        found
    }

    /// Adds a file to the stream.
    pub fn feed(&self, records: &[impl AsRef<[u8]>]) {
        self.write(
            ".next",
            records.iter().flat_map(|record| [record.as_ref(), b"\n"].concat()).collect::<Vec<_>>(),
        );
        let name = format!("stream/{:05}.jsonl", self.files.replace(self.files.get() + 1));
        fs::rename(self.path(".next"), self.path(&name)).unwrap();
    }

    pub fn mirror(&self, records: &[impl AsRef<[u8]>]) -> String {
        self.feed(records);
        self.run()
    }

    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.folder.path())
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("AWS_REGION", "us-east-1");
        command.env("AWS_ACCESS_KEY_ID", "test").env("AWS_SECRET_ACCESS_KEY", "test");
        command
            .env("AWS_ENDPOINT_URL", std::env::var("TEST_LOCALSTACK").unwrap_or("http://127.0.0.1:9".into()));
        command.envs(self.environment.clone());
        command
    }

    pub fn output(&self, arguments: &str) -> Output {
        let mut command = self.program("timeout");
        command
            .args(["-s", "KILL", "240", env!("CARGO_BIN_EXE_dsql-mirror")])
            .args(arguments.split(' '))
            .output()
            .unwrap()
    }

    /// Returns stdout, then stderr.
    #[track_caller]
    pub fn exits(&self, status: i32, arguments: &str) -> String {
        let output = self.output(arguments);
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert_eq!(output.status.code(), Some(status), "{arguments}:\n{text}");
        text
    }

    #[track_caller]
    pub fn run(&self) -> String {
        self.exits(0, "run --until-caught-up")
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Vec<Value> {
        let output = self.output(arguments);
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        json_lines(&String::from_utf8(output.stdout).unwrap())
    }

    pub fn status(&self) -> Value {
        self.json("status --json").remove(0)
    }

    pub fn letters(&self) -> Vec<Value> {
        self.json("dead-letters list --json")
    }

    /// Each row's id and version, as the mirror itself reads them; nothing if it cannot yet.
    pub fn versions(&self, table: &str) -> Vec<(i64, i64)> {
        super::records::versions(&json_lines(
            &String::from_utf8(self.output(&format!("show {table} --json")).stdout).unwrap(),
        ))
    }

    #[track_caller]
    pub fn readers(&self, arguments: &[&str]) -> Vec<Value> {
        let output = self
            .program("python")
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/readers.py"))
            .args(arguments)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        json_lines(&String::from_utf8(output.stdout).unwrap())
    }

    /// An action of `tests/readers.py` on an Iceberg table.
    #[track_caller]
    pub fn outside(&self, action: &str, table: &str) -> Vec<Value> {
        self.readers(&[action, &self.catalog.to_string(), table])
    }

    /// All that the warehouse and the state store hold, decoded.
    pub fn everything_stored(&self) -> String {
        let mut text = String::new();
        if self.path("warehouse").exists() {
            text = Value::from(self.readers(&["decode", "warehouse"])).to_string();
        }
        for file in self.files_in("state") {
            let content = String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
            let decoded = content.split('"').filter_map(|part| STANDARD.decode(part).ok());
            text.extend(decoded.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()));
            text += &content;
        }
        text
    }

    pub fn start(&self) -> Worker {
        self.start_with("run")
    }

    pub fn start_with(&self, arguments: &str) -> Worker {
        let log = self.path(&format!("worker-{}.log", rand::random::<u32>()));
        let mut command = self.program(env!("CARGO_BIN_EXE_dsql-mirror"));
        Worker {
            child: command.args(arguments.split(' ')).stderr(File::create(&log).unwrap()).spawn().unwrap(),
            log,
        }
    }
}

impl Worker {
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        eventually(&format!("the worker logged {text:?}"), || self.log().contains(text));
    }

    pub fn address(&self) -> String {
        self.await_log("serving HTTP");
        json_lines(self.log().lines().find(|line| line.contains("serving HTTP")).unwrap())[0]["address"]
            .as_str()
            .unwrap()
            .into()
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        http::request("GET", &format!("http://{}{path}", self.address()), &[], Vec::new())
    }

    pub fn status(&self) -> Value {
        json_lines(&self.get("/status").1).remove(0)
    }

    /// Waits until a table of the schema `public` is in this state, and returns its part of the status.
    #[track_caller]
    pub fn await_state(&self, table: &str, state: &str) -> Value {
        let mut found = None;
        eventually(&format!("{table} is {state}"), || {
            let tables = self.status()["tables"].as_array().unwrap().clone();
            found =
                tables.into_iter().find(|it| it["name"] == format!("public.{table}") && it["state"] == state);
            found.is_some()
        });
        found.unwrap()
    }

    /// `name` includes any labels.
    pub fn metric(&self, name: &str) -> Option<f64> {
        self.get("/metrics")
            .1
            .lines()
            .find_map(|line| line.strip_prefix(&format!("dsql_mirror_{name} "))?.parse().ok())
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {}", self.child.id())])
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn exit_status(&mut self) -> Option<i32> {
        eventually("the worker exited", || self.has_exited());
        self.child.wait().unwrap().code()
    }

    #[track_caller]
    pub fn stop(mut self) {
        self.signal("TERM");
        assert_eq!(self.exit_status(), Some(0));
    }
}

/// Dropping a worker is a SIGKILL.
impl Drop for Worker {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(&self.log).unwrap_or_default());
        }
    }
}
