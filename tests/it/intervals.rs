//! Tables that have a commit interval of their own.

use crate::support::{
    Project, Worker, assert_mentions, eventually,
    records::{TWO_TABLES, upsert, upsert_in},
};

/// `u` has had its first commit, and `(2, 20)` waits for the next.
fn with_a_change_waiting(settings: &str) -> (Project, Worker) {
    let project = Project::new(TWO_TABLES, "table.u.interval = '1h'");
    project.set(settings);
    project.feed(&[upsert_in("u", 1, 10)]);
    let worker = project.start();
    eventually("the first is not kept back", || project.versions("u") == [(1, 10)]);
    project.feed(&[upsert_in("u", 2, 20), upsert(1, 20)]);
    eventually("the other table goes on", || project.versions("t") == [(1, 20)]);
    project.feed(&[upsert(1, 30)]);
    eventually("and on", || project.versions("t") == [(1, 30)]);
    assert_eq!(project.versions("u"), [(1, 10)]);
    (project, worker)
}

#[test]
fn a_change_that_waits_survives_a_kill() {
    let (project, mut worker) = with_a_change_waiting("");
    worker.signal("KILL");
    worker.exit_status();
    project.run();
    assert_eq!(project.versions("u"), [(1, 10), (2, 20)]);
}

#[test]
fn the_lag_shows_the_wait_and_a_stop_ends_it() {
    let (project, worker) = with_a_change_waiting("");
    eventually("only the table that waits lags", || {
        let status = worker.status();
        let [all, t, u] = [&status, &status["tables"][0], &status["tables"][1]]
            .map(|it| it["lag_seconds"].as_f64().unwrap());
        u > t + 3.0 && all == t
    });
    worker.stop();
    assert_eq!(project.versions("u"), [(1, 10), (2, 20)]);
}

#[test]
fn it_is_committed_when_the_interval_is_over() {
    let (project, _worker) = with_a_change_waiting("table.u.interval = '15s'");
    eventually("it is due", || project.versions("u") == [(1, 10), (2, 20)]);
}

#[test]
fn it_is_committed_early_when_too_much_waits() {
    let (project, _worker) = with_a_change_waiting("limits.memory = '64MiB'");
    project.feed(&(3..80_000).map(|id| upsert_in("u", id, 30)).collect::<Vec<_>>());
    eventually("memory has run out", || project.versions("u").contains(&(2, 20)));
}

#[test]
fn it_is_committed_early_when_its_file_is_deleted() {
    let (project, _worker) = with_a_change_waiting("");
    project.files_in("stream").into_iter().for_each(|file| std::fs::remove_file(file).unwrap());
    eventually("it is saved", || project.versions("u") == [(1, 10), (2, 20)]);
}

#[test]
fn it_is_refused_with_whole_transactions_and_beyond_six_hours() {
    let project = Project::new(TWO_TABLES, "table.u.interval = '7h'\ncommit.consistency = 'transaction'");
    assert_mentions(
        &project.exits(2, "check --offline"),
        &["interval", "at most 6h", "moves all tables together"],
    );
}
