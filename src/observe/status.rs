//! The report behind `status`, `/status` and the page. Its JSON is a public interface. It holds
//! names and counts, never row values or secrets.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{Counts, Time};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub healthy: bool,
    pub summary: String,
    pub role: Role,
    pub updated_at: Time,
    /// Everything that reached the source before this is in the sink.
    pub read_to: Option<Time>,
    pub lag_seconds: Option<f64>,
    pub commit_interval_seconds: f64,
    /// Every table holds whole transactions up to this commit time.
    pub cut_ts_ns: Option<i64>,
    /// The commit time of the last heartbeat row that came back through the stream.
    pub heartbeat_at: Option<Time>,
    pub commits: u64,
    pub committed_at: Option<Time>,
    pub records: Counts,
    pub dead_letters: usize,
    pub parked_pieces: usize,
    pub tables: Vec<TableStatus>,
    pub shards: Vec<ShardStatus>,
    pub trouble: Vec<Trouble>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Starting,
    Holder,
    Standby,
    Stopped,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TableStatus {
    pub name: String,
    pub target: String,
    /// None for a sink that cannot be read back.
    pub rows: Option<u64>,
    pub newest_ts_ns: Option<i64>,
    /// From the source's commit of its newest change to the sink's.
    pub freshness_seconds: Option<f64>,
    /// False while it waits for a scan or is being scanned.
    pub complete: bool,
    pub scan: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ShardStatus {
    pub id: String,
    pub read_to: Option<Time>,
    pub lag_seconds: Option<f64>,
    pub caught_up: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trouble {
    pub severity: Severity,
    pub message: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Error,
    Warning,
}

impl Trouble {
    pub fn error(message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { severity: Severity::Error, message: message.into(), remedy: remedy.into() }
    }

    pub fn warning(message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::error(message, remedy) }
    }
}

impl Status {
    /// Fills in what depends on the time, and the verdict.
    pub fn assessed(mut self, now: Time) -> Self {
        let behind = |time: Option<Time>| time.map(|time| (now - time).as_seconds_f64().max(0.0));
        self.lag_seconds = behind(self.read_to);
        self.shards.iter_mut().for_each(|shard| shard.lag_seconds = behind(shard.read_to));
        self.trouble.sort_by_key(|trouble| trouble.severity);
        self.healthy = self.trouble.iter().all(|trouble| trouble.severity != Severity::Error);
        let incomplete = self.tables.iter().filter(|table| !table.complete).count();
        let state = match (self.role, self.lag_seconds) {
            _ if !self.healthy => "In trouble".into(),
            (Role::Starting, _) => "Starting".into(),
            (Role::Stopped, _) => "Stopped".into(),
            _ if incomplete > 0 => format!("Healthy, loading {incomplete} of {} tables", self.tables.len()),
            _ if self.is_fresh() => "Healthy and fresh".into(),
            _ => "Healthy, catching up".to_owned(),
        };
        self.summary = match self.lag_seconds {
            Some(lag) => format!("{state}: {} behind the stream", span(lag)),
            None => state,
        };
        self
    }

    pub fn is_fresh(&self) -> bool {
        self.lag_seconds.is_some_and(|lag| lag <= 30.0 + 3.0 * self.commit_interval_seconds)
    }
}

/// A length of time in its two largest units.
pub fn span(seconds: f64) -> String {
    if seconds < 10.0 {
        return format!("{seconds:.1}s");
    }
    let text = humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}
