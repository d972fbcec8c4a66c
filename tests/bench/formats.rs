//! What each delete format costs, and what sorting saves a reader.

use crate::{
    ORDERS, ROUNDS, catch_up,
    large::staged,
    prepared,
    process::{Folder, median},
    report,
    workload::{Shape, Workload},
};

const REWRITE: &str = "SINK__DELETES=rewrite";

pub fn rates() {
    let (folder, workload, records) = prepared(ORDERS);
    let formats = ["position", "vector", "rewrite"];
    let mut runs = formats.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (deletes, runs) in formats.iter().zip(&mut runs) {
            runs.push(catch_up(&folder, &workload, &format!("SINK__DELETES={deletes}")));
        }
    }
    for (deletes, runs) in formats.iter().zip(runs) {
        report(&format!("orders, deletes = {deletes}"), records, runs);
    }
}

pub fn sorting() {
    let (folder, workload, records) = prepared(ORDERS);
    for (name, settings) in [("orders", ""), ("orders, sorted", "TABLE__orders__SORT_BY=customer_id")] {
        report(name, records, vec![catch_up(&folder, &workload, settings)]);
        println!("  DuckDB reads {}", folder.peer("bytes"));
    }
}

/// The median time from a file of 1,000 changes to its commit, the CPU time of each with its upkeep, and the rows
/// written for each change.
fn commits(folder: &Folder, workload: &mut Workload, count: usize) -> [f64; 3] {
    let worker = folder.start("run", &format!("{REWRITE} COMMIT__INTERVAL=10ms"));
    worker.await_ready();
    let cpu_before = worker.cpu_seconds();
    let mut seconds = Vec::new();
    for _ in 0..count {
        workload.extend(1000);
        let (committed, spent) = (worker.committed(), worker.metric("commit_duration_seconds_sum"));
        worker.await_committed(committed + folder.feed(workload, usize::MAX));
        seconds.push(worker.metric("commit_duration_seconds_sum") - spent);
    }
    let amplification = worker.metric("table_write_amplification");
    let usage = worker.stop();
    assert_eq!(folder.peer("check")["tally"], workload.tally());
    [median(seconds), (usage.cpu_seconds - cpu_before) / count as f64, amplification]
}

pub fn rewriting() {
    for keys in [100_000, 10_000_000] {
        let shape = Shape { keys, changes: keys, ..ORDERS };
        let (folder, mut workload, ..) = staged(Workload::new(shape).late_by(1000), REWRITE);
        folder.start("run --until-caught-up", REWRITE).finish();
        for (among, count) in [(100_000, 30), (keys, 3)] {
            workload.change_only_the_last(among);
            let [seconds, cpu_seconds, amplification] = commits(&folder, &mut workload, count);
            println!(
                "1,000 changes among the last {among} of {keys} rows: {seconds:.3} s, {cpu_seconds:.3} CPU s, \
                 {amplification:.0} rows written for each"
            );
        }
    }
}
