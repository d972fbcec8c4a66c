//! The real binary against real services. `tests/run` starts them; without them these tests fail.

#![allow(clippy::disallowed_methods, reason = "these tests run in real time")]

mod catalogs;
mod cloud;
mod compaction;
mod containment;
mod dead_letters;
mod deep_check;
mod delete_formats;
mod dsql;
mod erasure;
mod files;
mod filters;
mod firehose;
mod formats;
mod future;
mod health;
mod history;
mod iam;
mod intervals;
mod kinesis;
mod kinesis_faults;
mod many_tables;
mod migrations;
mod patience;
mod postgres;
mod privacy;
mod random_migrations;
mod recovery;
mod scans;
mod schemas;
mod service;
mod sinks;
mod sorting;
mod stores;
mod structure;
mod support;
mod tables;
mod transactions;
mod values;
