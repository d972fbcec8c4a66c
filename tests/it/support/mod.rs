pub mod histories;
pub mod http;
pub mod kinesis_stub;
pub mod mirror;
mod project;
pub mod records;
pub mod relay;
pub mod services;
pub mod source;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

pub use project::{Project, REWRITE, SCHEMA, VECTORS, Worker, json_lines};

/// Makes a module for each subject, with a test for each function, which takes the subject.
macro_rules! on_each {
    ([$($module:ident: $subject:expr),*], $tests:tt) => { $(on_each!($module, $subject, $tests);)* };
    ($module:ident, $subject:expr, [$($test:ident),* $(,)?]) => {
        mod $module {
            #[allow(unused_imports, reason = "a subject may name nothing")]
            use super::*;
            $(#[test] fn $test() { super::$test($subject) })*
        }
    };
}
pub(crate) use on_each;

/// Turns a fault on and off, from any thread.
#[derive(Clone, Default)]
pub struct Switch(Arc<AtomicBool>);

impl Switch {
    pub fn set(&self, is_on: bool) {
        self.0.store(is_on, SeqCst);
    }

    pub fn is_on(&self) -> bool {
        self.0.load(SeqCst)
    }
}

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
