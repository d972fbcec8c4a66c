//! A project folder, and the binary run in it under measurement. Linux only: it reads `/proc`.

use std::{
    cell::Cell,
    fmt,
    fs::{self, File},
    io::{BufWriter, Write},
    net::TcpListener,
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread::{self, JoinHandle, sleep},
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::TempDir;

use crate::{FILE_RECORDS, http};

pub struct Folder {
    root: TempDir,
    files: Cell<u32>,
    /// The memory control group that workers run in.
    group: Option<PathBuf>,
}

pub struct Worker {
    child: Child,
    address: String,
    began: Instant,
    watcher: Option<JoinHandle<Usage>>,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub seconds: f64,
    pub cpu_seconds: f64,
    resident_mib: f64,
    anonymous_mib: f64,
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// User and system time, from a process's `stat`.
fn cpu_seconds(stat: &str) -> f64 {
    stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}

impl Usage {
    /// The median times, and the highest memory.
    pub fn median(runs: Vec<Self>) -> Self {
        let all = |field: fn(&Self) -> f64| runs.iter().map(field).collect::<Vec<_>>();
        let highest = |field| all(field).into_iter().fold(0.0, f64::max);
        Self {
            seconds: median(all(|run| run.seconds)),
            cpu_seconds: median(all(|run| run.cpu_seconds)),
            resident_mib: highest(|run| run.resident_mib),
            anonymous_mib: highest(|run| run.anonymous_mib),
        }
    }

    /// Samples until the process has exited, and so must be joined before it is reaped.
    fn watch(id: u32) -> Self {
        let mut usage = Self::default();
        while let (Ok(stat), Ok(status)) =
            (fs::read_to_string(format!("/proc/{id}/stat")), fs::read_to_string(format!("/proc/{id}/status")))
        {
            usage.cpu_seconds = cpu_seconds(&stat);
            let mib = |name: &str| {
                status
                    .split(name)
                    .nth(1)
                    .and_then(|rest| rest.split_whitespace().next()?.parse().ok())
                    .unwrap_or(0.0)
                    / 1024.0
            };
            (usage.resident_mib, usage.anonymous_mib) =
                (usage.resident_mib.max(mib("VmHWM:")), usage.anonymous_mib.max(mib("RssAnon:")));
            if stat.split(' ').nth(2) == Some("Z") {
                break;
            }
            sleep(Duration::from_millis(10));
        }
        usage
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seconds, cpu_seconds, resident_mib, anonymous_mib } = self;
        write!(
            f,
            "{seconds:6.2} s  {cpu_seconds:6.1} CPU s  {resident_mib:4.0} MiB ({anonymous_mib:.0} anonymous)"
        )
    }
}

impl Folder {
    pub fn new(schema: &str) -> Self {
        let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let settings = format!(
            "schema.file = 'schema.sql'\ncommit = {{ max_records = {FILE_RECORDS}, interval = '60s' }}"
        );
        fs::write(root.path().join("mirror.toml"), settings).unwrap();
        fs::write(root.path().join("schema.sql"), schema).unwrap();
        fs::create_dir(root.path().join("stream")).unwrap();
        Self { root, files: 0.into(), group: None }
    }

    /// Limits each worker's memory, with the page cache that it uses. `BENCH_CGROUP` names a memory control group
    /// (v1 or v2) that is ours to use.
    pub fn capped(mut self, mib: usize) -> Self {
        let group = PathBuf::from(std::env::var("BENCH_CGROUP").expect("set BENCH_CGROUP"));
        let limit = ["memory.max", "memory.limit_in_bytes"].map(|name| group.join(name));
        let limit = limit.iter().find(|file| file.exists()).expect("BENCH_CGROUP has no memory limit");
        fs::write(limit, (mib << 20).to_string()).unwrap();
        self.group = Some(group);
        self
    }

    /// Writes up to `most` records, and returns how many.
    pub fn feed(&self, records: &mut impl Iterator<Item = String>, most: usize) -> usize {
        let (mut records, mut count, next) =
            (records.take(most).peekable(), 0, self.root.path().join("next"));
        while records.peek().is_some() {
            let mut file = BufWriter::with_capacity(1 << 20, File::create(&next).unwrap());
            count +=
                records.by_ref().take(FILE_RECORDS).map(|record| writeln!(file, "{record}").unwrap()).count();
            // Or the kernel would be writing it out during the measurement.
            file.into_inner().unwrap().sync_all().unwrap();
            fs::rename(
                &next,
                self.root
                    .path()
                    .join(format!("stream/{:06}.jsonl", self.files.replace(self.files.get() + 1))),
            )
            .unwrap();
        }
        count
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.root.path().join(name), text).unwrap();
    }

    /// They are moved aside. After a mass deletion, ext4 is slow to create files for minutes.
    pub fn clear(&self) {
        let aside = tempfile::tempdir_in(self.root.path()).unwrap().keep();
        for name in ["state", "warehouse"] {
            fs::rename(self.root.path().join(name), aside.join(name)).ok();
        }
    }

    pub fn clear_stream(&self) {
        fs::read_dir(self.root.path().join("stream"))
            .unwrap()
            .for_each(|file| fs::remove_file(file.unwrap().path()).unwrap());
    }

    /// `settings` are overrides without their prefix, and `AWS_` variables.
    pub fn start(&self, arguments: &str, settings: &str) -> Worker {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = Command::new(env!("CARGO_BIN_EXE_dsql-mirror"));
        command
            .args(arguments.split(' '))
            .current_dir(self.root.path())
            .stdout(Stdio::null())
            .env("RUST_LOG", "error");
        command.envs([
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", "test"),
        ]);
        command.envs([
            ("AWS_REGION", "us-east-1"),
            ("AWS_ENDPOINT_URL", "http://127.0.0.1:9"),
            ("DSQL_MIRROR__HTTP__LISTEN", &address),
        ]);
        for (name, value) in settings.split(' ').filter_map(|setting| setting.split_once('=')) {
            command.env(
                if name.starts_with("AWS_") { name.into() } else { format!("DSQL_MIRROR__{name}") },
                value,
            );
        }
        let (began, child) = (Instant::now(), command.spawn().unwrap());
        let id = child.id();
        if let Some(group) = &self.group {
            fs::write(group.join("cgroup.procs"), id.to_string()).unwrap();
        }
        Worker { child, address, began, watcher: Some(thread::spawn(move || Usage::watch(id))) }
    }

    pub fn peer(&self, name: &str) -> Value {
        let mut python = Command::new(std::env::var("BENCH_PYTHON").expect("run this with tests/bench/run"));
        let output = python
            .args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bench/peers.py"), name])
            .arg(self.root.path())
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .output()
            .unwrap();
        serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
    }
}

impl Worker {
    pub fn is_running(&self) -> bool {
        self.watcher.as_ref().is_some_and(|watcher| !watcher.is_finished())
    }

    fn get(&self, path: &str) -> (u16, String) {
        while std::net::TcpStream::connect(&self.address).is_err() {
            assert!(self.is_running(), "the worker has exited");
            sleep(Duration::from_millis(5));
        }
        http::request("GET", &format!("http://{}{path}", self.address), &[], Vec::new())
    }

    /// Summed over its labels.
    pub fn metric(&self, name: &str) -> f64 {
        let (text, name) = (self.get("/metrics").1, format!("dsql_mirror_{name}"));
        text.lines()
            .filter(|line| line.starts_with(&name))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    pub fn committed(&self) -> usize {
        self.metric("records_total") as usize
    }

    pub fn await_committed(&self, records: usize) {
        while self.committed() < records {
            sleep(Duration::from_millis(50));
        }
    }

    pub fn cpu_seconds(&self) -> f64 {
        cpu_seconds(&fs::read_to_string(format!("/proc/{}/stat", self.child.id())).unwrap())
    }

    /// Waits for the end, and returns the CPU seconds of the loop's thread and of the pools.
    pub fn thread_seconds(&self) -> (f64, f64) {
        let (mut of_loop, mut of_pools) = (0.0, 0.0);
        while self.is_running() {
            let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
            let stats =
                Vec::from_iter(threads.flat_map(|thread| fs::read_to_string(thread.path().join("stat"))));
            let seconds =
                |name| stats.iter().filter(|stat| stat.contains(name)).map(|stat| cpu_seconds(stat)).sum();
            of_loop = f64::max(of_loop, seconds(" (dsql-mirror)"));
            of_pools = f64::max(of_pools, seconds(" (pool"));
            sleep(Duration::from_millis(10));
        }
        (of_loop, of_pools)
    }

    pub fn await_ready(&self) {
        while self.get("/readyz").0 != 200 {
            sleep(Duration::from_millis(10));
        }
    }

    /// Without the pauses.
    pub fn seconds(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    pub fn seconds_until_ready(self) -> f64 {
        self.await_ready();
        self.seconds()
    }

    fn signal(&self, name: &str) {
        Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]).status().unwrap();
    }

    pub fn paused<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.signal("STOP");
        let (began, value) = (Instant::now(), work());
        self.began += began.elapsed();
        self.signal("CONT");
        value
    }

    pub fn stop(self) -> Usage {
        self.signal("TERM");
        self.finish()
    }

    pub fn finish(mut self) -> Usage {
        let usage = self.watcher.take().unwrap().join().unwrap();
        let seconds = self.began.elapsed().as_secs_f64();
        assert!(self.child.wait().unwrap().success());
        Usage { seconds, ..usage }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
