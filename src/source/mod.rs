//! Where records come from.

pub mod files;
pub mod kinesis;

use anyhow::Result;
use async_trait::async_trait;
use tokio::sync::mpsc::Sender;

use crate::model::{Position, Positions, Record, Start, Time};

/// Pages are about this size, so that a large read is parsed on several cores.
pub const PAGE_BYTES: usize = 1 << 20;

#[async_trait]
pub trait Source: Send + Sync {
    /// Sends every record after `from.positions` at least once, until dropped.
    ///
    /// Records may come in any order and more than once. A page's positions promise that reading
    /// from them yields every record that is in neither that page nor an earlier one. A shard is
    /// named before, or in, the page that reports the last known one caught up or ended. Records
    /// that can no longer be read are reported by a [`Gap`] before any position past them.
    /// Passing failures are retried here. One that keeps it from starting may be returned as a
    /// [`crate::model::Outage`], and it is then called again. Any other error ends the worker.
    async fn read(&self, from: Resume, out: Sender<Event>) -> Result<()>;
}

#[derive(Clone, Debug)]
pub struct Resume {
    pub positions: Positions,
    /// For a shard that has no position. Never `Latest`.
    pub start: Start,
    pub max_page_records: usize,
    /// A page ends with the record that takes it past this.
    pub page_bytes: usize,
    /// Another read is under way, and this one must not get in its way.
    pub is_second: bool,
}

#[derive(Debug)]
pub enum Event {
    Page(Page),
    Gap(Gap),
}

#[derive(Debug, Default)]
pub struct Page {
    /// The shard or file that the records are from.
    pub name: String,
    pub records: Vec<Record>,
    pub positions: Vec<(String, Position)>,
    /// If there are records, the first entry is their shard's.
    pub shards: Vec<(String, Reach)>,
}

/// How far a shard has been read, with the time before which nothing in it is unread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Behind(Option<Time>),
    CaughtUp(Time),
    Ended,
}

#[derive(Clone, Debug)]
pub struct Gap {
    /// Which shards and times.
    pub what: String,
    /// Nothing that was lost is newer than this.
    pub until: Time,
}
