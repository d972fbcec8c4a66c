pub mod http;
pub mod kinesis_stub;
mod project;
pub mod records;
pub mod services;

use std::time::{Duration, Instant};

pub use project::{Project, SCHEMA, json_lines};

/// The limit only ends a test that would otherwise hang.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
