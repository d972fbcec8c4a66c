//! Tables whose index does not fit in memory.

use std::{thread::sleep, time::Duration};

use crate::{
    FILE_RECORDS, ORDERS, ROUNDS, prepared,
    process::{Folder, Usage, Worker, median},
    report,
    workload::{Shape, Workload},
};

/// The stream would not fit in the page cache, so it is written in stages while the worker is
/// paused, and the clock with it. `read` counts the records so far, and this goes on to `most` or the end.
fn feed_in_stages(
    folder: &Folder,
    worker: &mut Worker,
    workload: &mut Workload,
    read: &mut usize,
    most: usize,
) {
    loop {
        let written = worker.paused(|| {
            folder.clear_stream();
            folder.feed(workload, (21 * FILE_RECORDS).min(most - *read))
        });
        if written == 0 {
            return;
        }
        *read += written;
        while worker.metric("records_read_total") < *read as f64 {
            sleep(Duration::from_millis(20));
        }
    }
}

pub fn staged(mut workload: Workload, settings: &str) -> (Folder, Workload, usize, Usage) {
    let folder = Folder::new(&workload.schema());
    let (mut worker, mut records) = (folder.start("run", settings), 0);
    feed_in_stages(&folder, &mut worker, &mut workload, &mut records, usize::MAX);
    let usage = worker.stop();
    assert_eq!(folder.peer("check")["tally"], workload.tally());
    (folder, workload, records, usage)
}

fn compare_restarts(folder: &Folder, settings: &str, rounds: usize) {
    let restart = |_| {
        (
            folder.start("run", settings).seconds_until_ready(),
            folder.peer("keys")["seconds"].as_f64().unwrap(),
        )
    };
    let (ours, duckdb) = (0..rounds).map(restart).unzip();
    println!(
        "  a restart takes {:.2} s; DuckDB reads the keys and versions in {:.2} s",
        median(ours),
        median(duckdb)
    );
}

/// A hundred million keys, where the kernel allows 512 MiB for the worker and its page cache together.
pub fn capped() {
    const SETTINGS: &str = "LIMITS__MEMORY=410MiB";
    let (_, _, records, usage) = staged(Workload::new(ORDERS), "");
    let base = records as f64 / report("orders", records, vec![usage]).seconds;

    let shape = Shape { keys: 100 * ORDERS.keys, changes: 103 * ORDERS.keys, ..ORDERS };
    let mut workload = Workload::new(shape).late_by(ORDERS.changes / 5);
    let folder = Folder::new(&shape.schema()).capped(512);
    let (mut worker, mut records) = (folder.start("run", SETTINGS), 0);
    for (phase, most) in [("inserts", shape.keys), ("then changes all over", usize::MAX)] {
        let (records_before, seconds_before) = (records, worker.seconds());
        feed_in_stages(&folder, &mut worker, &mut workload, &mut records, most);
        let rate = (records - records_before) as f64 / (worker.seconds() - seconds_before);
        println!("  {phase}: {rate:.0} records/s, {:.0}% of the rate of orders", 100.0 * rate / base);
    }
    let seconds = report("100 million keys", records, vec![worker.stop()]).seconds;
    println!("  {:.0}% of the rate of orders", 100.0 * records as f64 / seconds / base);
    compare_restarts(&folder, SETTINGS, 1);
    assert_eq!(folder.peer("check")["tally"], workload.tally());
}

/// The mean time of a commit of 1,000 changes.
fn commit_seconds(folder: &Folder, workload: &mut Workload) -> f64 {
    const COMMITS: usize = 30;
    folder.start("run --until-caught-up", "").finish();
    let worker = folder.start("run", "COMMIT__MAX_RECORDS=1000");
    workload.extend(COMMITS * 1000);
    let records = folder.feed(workload, COMMITS * 1000);
    worker.await_committed(records);
    worker.metric("commit_duration_seconds_sum") / worker.metric("commit_duration_seconds_count")
}

pub fn tenfold() {
    // Each takes several minutes.
    let rounds = std::env::var("LARGE_ROUNDS").map_or(ROUNDS, |rounds| rounds.parse().unwrap());
    let tenfold = Shape { keys: 10 * ORDERS.keys, changes: 10 * ORDERS.changes, ..ORDERS };
    let cases = [(ORDERS, "512MiB"), (tenfold, "192MiB"), (tenfold, "512MiB")];
    let (mut runs, mut last) = (cases.map(|_| (0, Vec::new())), None);
    for _ in 0..rounds {
        for ((shape, memory), (records, usages)) in cases.iter().zip(&mut runs) {
            let (folder, workload, read, usage) =
                staged(Workload::new(*shape), &format!("LIMITS__MEMORY={memory}"));
            eprintln!("  {} keys in {memory}: {usage}", shape.keys);
            usages.push(usage);
            (*records, last) = (read, Some((folder, workload)));
        }
    }
    let mut base = None;
    for ((shape, memory), (records, usages)) in cases.iter().zip(runs) {
        let rate =
            records as f64 / report(&format!("{} keys, {memory}", shape.keys), records, usages).seconds;
        println!("  {:.0}% of the rate", 100.0 * rate / *base.get_or_insert(rate));
    }
    let (folder, mut workload) = last.unwrap();
    let (small, mut small_workload, _) = prepared(Shape { keys: 100_000, changes: 100_000, ..ORDERS });
    let (small, large) =
        (commit_seconds(&small, &mut small_workload), commit_seconds(&folder, &mut workload));
    println!(
        "  a commit of 1,000 changes: {:.0} ms on 100,000 keys, {:.0} ms on 10 million",
        small * 1e3,
        large * 1e3
    );
    compare_restarts(&folder, "", ROUNDS);
}
