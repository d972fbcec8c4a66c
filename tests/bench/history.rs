//! What a history costs, and that its length does not matter.

use crate::{
    ORDERS, ROUNDS, catch_up, prepared,
    process::{Folder, median},
    report, staged,
    workload::{Shape, Workload},
};

const ON: &str = "TABLES__HISTORY=*";

fn assert_each_change_once(folder: &Folder, changes: usize) {
    assert_eq!(folder.peer("history")["versions"], serde_json::json!([changes, changes]));
}

pub fn rate_and_length() {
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
    drop(folder);

    // The same keys and the same lateness, so that only the history grows.
    for times in [1, 10] {
        let shape = Shape { changes: times * ORDERS.changes, ..ORDERS };
        let (folder, _, records, usage) = staged(Workload::new(shape).late_by(ORDERS.changes / 5), ON);
        assert_each_change_once(&folder, shape.changes);
        report(&format!("a history of {} versions", shape.changes), records, vec![usage]);
        folder.start("run --until-caught-up", ON).finish();
        let restarts = (0..2 * ROUNDS + 1).map(|_| folder.start("run", ON).seconds_until_ready()).collect();
        println!("  a restart takes {:.2} s", median(restarts));
    }
}
