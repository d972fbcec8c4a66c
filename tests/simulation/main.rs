//! The real pipeline, store and state, run on one thread against stand-ins that fail by a seed.
//!
//! `SEEDS=0..100000 cargo test --release --test simulation` runs more; `SEEDS=42..43` replays one.

mod checker;
mod faults;
mod history;
mod sink;
mod store;
mod story;
mod upstream;
mod worker;
mod world;

use std::{panic::catch_unwind, sync::Mutex};

/// As in the binary. A fifth of the time went to the C library's.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn simulate(seed: u64) -> Result<u64, String> {
    // With RUST_LOG, a seed that is replayed tells its story.
    tracing_subscriber::fmt()
        .with_env_filter(std::env::var("RUST_LOG").unwrap_or("off".into()))
        .without_time()
        .try_init()
        .ok();
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(story::run(seed))
}

#[test]
fn every_visible_state_keeps_the_guarantees() {
    let range = std::env::var("SEEDS").unwrap_or("0..300".into());
    let (first, end) = range.split_once("..").expect("SEEDS is FIRST..END");
    let seeds = Mutex::new(first.parse::<u64>().unwrap()..end.parse().unwrap());
    let failures = Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                let next = || seeds.lock().unwrap().next().filter(|_| failures.lock().unwrap().len() < 5);
                while let Some(seed) = next() {
                    if let Err(violation) = catch_unwind(|| simulate(seed)).unwrap_or(Err("a panic".into())) {
                        failures.lock().unwrap().push(format!("seed {seed}: {violation}"));
                    }
                }
            });
        }
    });
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        assert_eq!(simulate(seed), simulate(seed));
    }
    assert_ne!(simulate(0), simulate(1));
}
