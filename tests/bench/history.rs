//! What a history costs, and that its length does not matter.

use crate::{
    ORDERS, ROUNDS, catch_up,
    large::staged,
    prepared,
    process::{Folder, median},
    report,
    workload::{Shape, Workload},
};

const ON: &str = "TABLES__HISTORY=*";

fn assert_each_change_once(folder: &Folder, changes: usize) {
    assert_eq!(folder.peer("history")["versions"], serde_json::json!([changes, changes]));
}

pub fn rate() {
    let (folder, workload, records) = prepared(ORDERS);
    let (mut without, mut with) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        without.push(catch_up(&folder, &workload, ""));
        with.push(catch_up(&folder, &workload, ON));
        assert_each_change_once(&folder, ORDERS.changes);
    }
    let (without, with) =
        (report("orders", records, without), report("orders with a history", records, with));
    println!("  {:.0}% of the rate", 100.0 * without.seconds / with.seconds);
}

/// The same keys, lateness and deletes, since a restart reads the tombstones with or without a history.
pub fn length() {
    let folders = [1, 10].map(|times| {
        let shape = Shape { changes: times * ORDERS.changes, ..ORDERS };
        let workload = Workload::new(shape).late_by(ORDERS.changes / 5).deleting_until(ORDERS.changes);
        let (folder, _, records, usage) = staged(workload, ON);
        assert_each_change_once(&folder, shape.changes);
        report(&format!("a history of {} versions", shape.changes), records, vec![usage]);
        folder.start("run --until-caught-up", ON).finish();
        folder
    });
    for (name, settings) in [("with", ON), ("without", "")] {
        let restart = |folder: &Folder| folder.start("run", settings).seconds_until_ready();
        let (short, long) = (0..5 * ROUNDS).map(|_| (restart(&folders[0]), restart(&folders[1]))).unzip();
        println!("  restarts {name} the history take {:.2} s and {:.2} s", median(short), median(long));
    }
}
