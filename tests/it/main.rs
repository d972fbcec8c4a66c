//! The real binary against real services. `tests/run` starts them; without them these tests fail.

mod catalogs;
mod dead_letters;
mod files;
mod firehose;
mod formats;
mod kinesis;
mod kinesis_faults;
mod postgres;
mod scans;
mod schemas;
mod service;
mod sinks;
mod stores;
mod support;
mod tables;
mod transactions;
mod values;
