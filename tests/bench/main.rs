//! The benchmark behind `docs/performance.md`. `tests/bench/run [NAME…]` runs it. Every result
//! is checked by DuckDB, PyIceberg or PostgreSQL against the generator's own tally.

#![allow(clippy::disallowed_methods, reason = "it measures real time")]

mod chunks;
mod cloud;
mod database;
mod formats;
mod history;
#[expect(dead_code, reason = "shared with the integration tests")]
#[path = "../it/support/http.rs"]
mod http;
#[path = "../it/support/kinesis_stub.rs"]
mod kinesis_stub;
mod large;
mod process;
mod workload;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use process::{Folder, Usage, median};
use workload::{Shape, Workload};

const ORDERS: Shape = Shape { keys: 1_000_000, changes: 5_000_000, tables: 1, extra_columns: 0 };
const FILE_RECORDS: usize = 250_000;
const ROUNDS: usize = 3;

fn main() {
    let all: [(&str, fn()); _] = [
        ("orders", orders),
        ("cores", cores),
        ("shapes", shapes),
        ("kinesis", kinesis),
        ("freshness", freshness),
        ("large", large::tenfold),
        ("capped", large::capped),
        ("history", history::rate),
        ("history-length", history::length),
        ("privacy", privacy),
        ("deletes", formats::rates),
        ("rewrite", formats::rewriting),
        ("sorting", formats::sorting),
        ("postgres", database::sink),
        ("scan", database::scan),
        ("connections", database::connections),
        ("verify", database::busy_tables),
        ("cloud", cloud::sizes),
        ("cloud-1000", cloud::thousand_tables),
        ("cloud-history", cloud::long_histories),
        ("chunks", chunks::huge_rows),
        ("peers", slow_peers),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    assert!(
        wanted.iter().all(|name| all.iter().any(|(known, _)| known == name)),
        "choose from {:?}",
        all.map(|(name, _)| name)
    );
    all.iter()
        .filter(|(name, _)| (wanted.is_empty() && *name != "capped") || wanted.iter().any(|w| w == name))
        .for_each(|(_, run)| run());
}

fn report(name: &str, records: usize, runs: Vec<Usage>) -> Usage {
    let usage = Usage::median(runs);
    println!("{name:34} {:9.0} records/s  {usage}", records as f64 / usage.seconds);
    usage
}

fn prepared(shape: Shape) -> (Folder, Workload, usize) {
    let (folder, mut workload) = (Folder::new(&shape.schema()), Workload::new(shape));
    let records = folder.feed(&mut workload, usize::MAX);
    (folder, workload, records)
}

/// From empty to caught up, with start-up and the final upkeep.
fn catch_up(folder: &Folder, workload: &Workload, settings: &str) -> Usage {
    folder.clear();
    let usage = folder.start("run --until-caught-up", settings).finish();
    assert_eq!(folder.peer("check")["tally"], workload.tally());
    usage
}

fn peer(folder: &Folder, workload: &Workload, name: &str) -> f64 {
    let result = folder.peer(name);
    assert_eq!(result["tally"], workload.tally());
    result["seconds"].as_f64().unwrap()
}

fn orders() {
    let (folder, workload, records) = prepared(ORDERS);
    let (mut rows, mut whole, mut duckdb) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        whole.push(catch_up(&folder, &workload, "COMMIT__CONSISTENCY=transaction"));
        rows.push(catch_up(&folder, &workload, ""));
        duckdb.push(peer(&folder, &workload, "duckdb"));
    }
    let (rows, whole, duckdb) = (
        report("orders", records, rows),
        report("orders, whole transactions", records, whole),
        median(duckdb),
    );
    println!("  DuckDB MERGE takes {duckdb:.1} s, {:.2} times as long", duckdb / rows.seconds);
    println!("  whole transactions run at {:.0}% of the rate", 100.0 * rows.seconds / whole.seconds);
    println!(
        "  a DuckDB scan takes {} times that of the same rows freshly written",
        folder.peer("scan")["ratio"]
    );
}

/// The loop's thread is serial. The threads for input and output overlap with it and with each other, but a commit
/// waits for most of their work, so the derived rates count them as serial too.
fn cores() {
    let (folder, workload, records) = prepared(ORDERS);
    let (mut runs, mut of_loop, mut outside_pools) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        folder.clear();
        let worker = folder.start("run --until-caught-up", "");
        let (loop_seconds, pool_seconds) = worker.thread_seconds();
        let usage = worker.finish();
        assert_eq!(folder.peer("check")["tally"], workload.tally());
        of_loop.push(loop_seconds / usage.cpu_seconds);
        outside_pools.push(1.0 - pool_seconds / usage.cpu_seconds);
        runs.push(usage);
    }
    let on_one_core = records as f64 / report("orders", records, runs).cpu_seconds;
    let serial = median(outside_pools);
    println!(
        "  {:.1}% of the CPU time is the loop's, {:.1}% outside the pools",
        100.0 * median(of_loop),
        100.0 * serial
    );
    for cores in [2.0, 4.0, 16.0, 64.0] {
        println!(
            "  derived for {cores} cores: {:.0} records/s",
            on_one_core / (serial + (1.0 - serial) / cores)
        );
    }
}

/// The condition admits every row, so as many are hashed and written as without it.
fn privacy() {
    const PROTECTED: &str = "PRIVACY__HASH_KEY=0123456789abcdef0123456789abcdef TABLE__orders__HASH_COLUMNS=customer_id \
        TABLE__orders__WHERE=status<>'lost'";
    let (folder, workload, records) = prepared(ORDERS);
    let (plain, protected) = (0..ROUNDS)
        .map(|_| (catch_up(&folder, &workload, ""), catch_up(&folder, &workload, PROTECTED)))
        .unzip();
    let (plain, protected) =
        (report("orders", records, plain), report("orders, hashed and filtered", records, protected));
    println!("  {:.0}% of the rate", 100.0 * plain.seconds / protected.seconds);
}

fn slow_peers() {
    let (folder, workload, records) = prepared(ORDERS);
    let ours = report("orders", records, vec![catch_up(&folder, &workload, "")]).seconds;
    for name in ["pyiceberg", "spark"] {
        let seconds = peer(&folder, &workload, name);
        println!("  {name} takes {seconds:.1} s, {:.1} times as long", seconds / ours);
    }
}

fn shapes() {
    for (name, shape) in [
        ("hot keys (1,000)", Shape { keys: 1000, changes: 2_000_000, ..ORDERS }),
        ("100 columns", Shape { keys: 100_000, changes: 500_000, extra_columns: 92, ..ORDERS }),
        ("200 tables", Shape { keys: 400_000, changes: 2_000_000, tables: 200, ..ORDERS }),
    ] {
        let (folder, workload, records) = prepared(shape);
        report(name, records, (0..ROUNDS).map(|_| catch_up(&folder, &workload, "")).collect());
    }
}

fn kinesis() {
    let shape = Shape { keys: 300_000, changes: 1_500_000, ..ORDERS };
    let ((folder, workload, records), (stream, address)) = (prepared(shape), kinesis_stub::Stream::start(64));
    for (at, record) in Workload::new(shape).enumerate() {
        stream.lock().unwrap().put(at % 64, &record, kinesis_stub::now());
    }
    let settings = format!("SOURCE__KIND=kinesis SOURCE__STREAM=s AWS_ENDPOINT_URL={address}");
    stream.lock().unwrap().event_records = Some(1000);
    let cases = [
        ("files", String::new()),
        ("Kinesis, 64 shards, polling", settings.clone()),
        ("Kinesis, 64 shards, fan-out", format!("{settings} SOURCE__CONSUMER=c")),
    ];
    let mut runs = [(); 3].map(|()| Vec::new());
    for _ in 0..ROUNDS {
        for ((_, settings), runs) in cases.iter().zip(&mut runs) {
            runs.push(catch_up(&folder, &workload, settings));
        }
    }
    let mut of_files = None;
    for ((name, _), runs) in cases.iter().zip(runs) {
        let cpu_seconds = report(name, records, runs).cpu_seconds;
        let share = *of_files.get_or_insert(cpu_seconds) / cpu_seconds;
        println!("  {:.0}% as many records from a CPU second as from files", 100.0 * share);
    }
}

fn freshness() {
    const STEP: Duration = Duration::from_millis(100);
    let (folder, mut workload) = (Folder::new(&ORDERS.schema()), Workload::new(ORDERS));
    let base = folder.feed(&mut workload, 1_000_000);
    let worker = folder.start("run", "COMMIT__INTERVAL=1s");
    worker.await_committed(base);
    let (began, mut arrivals, mut delays) = (Instant::now(), Vec::new(), Vec::new());
    while delays.len() < 400 {
        if began.elapsed() >= STEP * arrivals.len() as u32 && arrivals.len() < 400 {
            folder.feed(&mut workload, 2000);
            arrivals.push(Instant::now());
        }
        let committed = (worker.committed() - base) / 2000;
        delays.extend(arrivals[delays.len()..committed].iter().map(|at| at.elapsed().as_secs_f64()));
        sleep(Duration::from_millis(20));
    }
    folder.feed(&mut workload.draining(), usize::MAX);
    worker.stop();
    let compactions = folder.peer("check")["compactions"].clone();
    folder.start("run --until-caught-up", "").finish();
    assert_eq!(folder.peer("check")["tally"], workload.tally());
    delays.sort_by(f64::total_cmp);
    println!(
        "20,000 records/s: readable after {:.2} s (median), {:.2} s (99%); {compactions} compactions",
        delays[200], delays[396]
    );
}
