//! Many tables, with S3 at 30 ms and a catalog at 150 ms. Each table has 1,000 keys, and gets 50 changes a commit.

mod catalog;
mod s3;
mod server;

use std::{
    collections::BTreeMap,
    thread::sleep,
    time::{Duration, Instant},
};

use server::Cloud;

use crate::{
    process::{Folder, Worker, median},
    workload::{Shape, Workload},
};

const KEYS_A_TABLE: usize = 1000;
const CHANGES_A_COMMIT: usize = 50;
const MONTH_SECONDS: f64 = 730.0 * 3600.0;
const IDLE: Duration = Duration::from_secs(90);

#[derive(Clone, Copy)]
struct Case {
    tables: usize,
    interval_seconds: usize,
    /// So many that each commit expires one.
    kept_snapshots: usize,
}

pub fn sizes() {
    for tables in [1, 20, 200] {
        run(Case { tables, interval_seconds: 5, kept_snapshots: 20 });
    }
}

pub fn thousand_tables() {
    run(Case { tables: 1000, interval_seconds: 30, kept_snapshots: 120 });
}

pub fn long_histories() {
    run(Case { tables: 100, interval_seconds: 30, kept_snapshots: 7200 });
}

/// What the stand-in was asked over some time.
struct Bill {
    seconds: f64,
    requests: BTreeMap<String, usize>,
}

impl Bill {
    fn of<T>(cloud: &Cloud, work: impl FnOnce() -> T) -> (Self, T) {
        cloud.lock().requests.clear();
        let (began, value) = (Instant::now(), work());
        (Self { seconds: began.elapsed().as_secs_f64(), requests: cloud.lock().requests.clone() }, value)
    }

    fn count(&self, prefix: &str) -> f64 {
        self.requests
            .iter()
            .filter(|(kind, _)| kind.starts_with(prefix))
            .map(|(_, count)| count)
            .sum::<usize>() as f64
    }

    /// For S3's requests. A bulk delete is priced as a PUT, to be safe.
    fn dollars(&self) -> f64 {
        let price = |kind: &str| if kind.ends_with("GET") || kind.ends_with("HEAD") { 0.0004 } else { 0.005 };
        let of_s3 = self.requests.iter().filter(|(kind, _)| !kind.starts_with("catalog"));
        of_s3.map(|(kind, count)| price(kind) * *count as f64 / 1000.0).sum()
    }
}

struct Run {
    case: Case,
    cloud: Cloud,
    folder: Folder,
    workload: Workload,
}

fn run(case: Case) {
    let Case { tables, interval_seconds, kept_snapshots } = case;
    println!("{tables} tables, {kept_snapshots} snapshots each, a commit every {interval_seconds} s");
    let keys = tables * KEYS_A_TABLE;
    let shape = Shape { keys, changes: keys, tables, extra_columns: 0 };
    let mut run = Run {
        case,
        cloud: Cloud::start(),
        folder: Folder::new(&shape.schema()),
        workload: Workload::new(shape),
    };
    run.fill();
    let idle = run.stay_idle();
    run.age();

    run.feed_a_commit();
    let (began, holder) = (Instant::now(), run.start("run"));
    println!("  from a restart to the first commit: {:.1} s", first_commit(&holder, began));
    let standby = run.start("run");
    run.keep_busy(&holder, &idle);
    println!("  the holder: {}", holder.stop());
    let stopped = Instant::now();
    run.feed_a_commit();
    println!("  from a stop to the standby's first commit: {:.1} s", first_commit(&standby, stopped));
    let last = run.start("run");
    sleep(Duration::from_secs(5));
    drop(standby);
    let killed = Instant::now();
    run.feed_a_commit();
    println!("  from a kill to the standby's first commit: {:.1} s", first_commit(&last, killed));
    last.stop();
    run.check();
}

fn first_commit(worker: &Worker, since: Instant) -> f64 {
    while worker.committed() == 0 {
        sleep(Duration::from_millis(250));
    }
    since.elapsed().as_secs_f64()
}

impl Run {
    fn start(&self, arguments: &str) -> Worker {
        let Case { interval_seconds, kept_snapshots, .. } = self.case;
        let address = &self.cloud.address;
        let settings = format!(
            "AWS_ENDPOINT_URL={address} STATE__URL=s3://state/mirror SINK__CATALOG=rest SINK__URL={address} \
             COMMIT__INTERVAL={interval_seconds}s SINK__KEEP_SNAPSHOTS={}s",
            interval_seconds * kept_snapshots
        );
        self.folder.start(arguments, &settings)
    }

    fn feed(&mut self, changes: usize) {
        self.workload.extend(changes);
        self.folder.feed(&mut self.workload, usize::MAX);
    }

    fn fill(&mut self) {
        self.feed(0);
        println!("  creating and loading them: {}", self.start("run --until-caught-up").finish());
    }

    /// With a standby, and before any snapshot is due to expire.
    fn stay_idle(&self) -> Bill {
        let holder = self.start("run");
        while holder.metric("lease_holder") == 0.0 {
            sleep(Duration::from_millis(250));
        }
        let standby = self.start("run");
        sleep(Duration::from_secs(2));
        let (bill, ()) = Bill::of(&self.cloud, || sleep(IDLE));
        standby.stop();
        holder.stop();
        bill
    }

    fn age(&self) {
        let inside = &mut *self.cloud.lock();
        let Case { interval_seconds, kept_snapshots, .. } = self.case;
        // Half as many again are overdue, so that every table is swept at once.
        inside.catalog.age(
            kept_snapshots as i64 * 3 / 2,
            interval_seconds as i64 * 1000,
            &mut inside.objects,
        );
    }

    fn feed_a_commit(&mut self) {
        self.feed(self.case.tables * CHANGES_A_COMMIT);
    }

    /// Feeds each batch after the commit before it. Returns how long each commit took.
    fn commit_times(&mut self, holder: &Worker) -> Vec<f64> {
        let commits = std::env::var("CLOUD_COMMITS").map_or(30, |count| count.parse().unwrap());
        let mut times = Vec::new();
        let mut sum = holder.metric("commit_duration_seconds_sum");
        while times.len() < commits {
            self.feed_a_commit();
            let before = sum;
            while sum == before {
                sleep(Duration::from_millis(100 * self.case.interval_seconds as u64));
                sum = holder.metric("commit_duration_seconds_sum");
            }
            times.push(sum - before);
        }
        times
    }

    fn keep_busy(&mut self, holder: &Worker, idle: &Bill) {
        let cloud = self.cloud.clone();
        cloud.lock().catalog.table_commits = 0;
        let (busy, times) = Bill::of(&cloud, || self.commit_times(holder));
        let (batches, table_commits) = (times.len() as f64, cloud.lock().catalog.table_commits as f64);
        let snapshots = cloud.lock().catalog.snapshots() / self.case.tables;

        let slowest = times.iter().copied().fold(0.0, f64::max);
        println!(
            "  {batches} commits, {:.1} s apart: median {:.2} s, slowest {slowest:.2} s; {snapshots} snapshots left a table",
            busy.seconds / batches,
            median(times),
        );
        let each = |kind| busy.count(kind) / table_commits;
        println!(
            "  a table's commit: {:.2} PUT, {:.2} GET, {:.2} LIST, {:.2} DELETE, {:.2} catalog calls",
            each("lake PUT"),
            each("lake GET") + each("lake HEAD"),
            each("lake LIST"),
            each("lake DELETE"),
            each("catalog")
        );
        let beyond_idle =
            |of: &dyn Fn(&Bill) -> f64| (of(&busy) - of(idle) * busy.seconds / idle.seconds) / batches;
        println!(
            "  a batch: {:.1} state requests beyond idle polling",
            beyond_idle(&|bill| bill.count("state"))
        );
        let idle_month = idle.dollars() / idle.seconds * MONTH_SECONDS;
        let month = |interval: f64| idle_month + beyond_idle(&Bill::dollars) * MONTH_SECONDS / interval;
        println!(
            "  a month with a standby: ${idle_month:.2} idle; every table every 10 s ${:.0}, 60 s ${:.0}, 5 min ${:.0}",
            month(10.0),
            month(60.0),
            month(300.0)
        );
    }

    fn check(&self) {
        self.cloud.lock().is_near = true;
        self.folder.write("catalog.txt", &self.cloud.address);
        assert_eq!(self.folder.peer("cloud")["tally"], self.workload.tally());
        *self.cloud.lock() = Default::default();
    }
}
