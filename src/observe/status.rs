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
    /// Everything that reached the source before this is in the sink, in every table.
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
    /// The latest, oldest first.
    pub schema_changes: Vec<SchemaChange>,
    /// Sink tables that are no longer written, and have not been dropped.
    pub unmirrored: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchemaChange {
    /// When the mirror saw it.
    pub at: Time,
    pub table: String,
    pub change: String,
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
    pub history_target: Option<String>,
    /// False until its history has been compared with it, after a scan or a reset.
    pub history_agrees: Option<bool>,
    pub state: TableCondition,
    /// Why it is failing or paused.
    pub reason: Option<String>,
    pub remedy: Option<String>,
    /// Everything that reached the source before this is in this table.
    pub read_to: Option<Time>,
    pub lag_seconds: Option<f64>,
    pub cut_ts_ns: Option<i64>,
    /// While it is behind the others: when the first records that it lacks leave the stream.
    pub records_expire_at: Option<Time>,
    pub seconds_left: Option<f64>,
    /// None for a sink that cannot be read back, and for a table that is not open.
    pub rows: Option<u64>,
    pub newest_ts_ns: Option<i64>,
    /// From the source's commit of its newest change to the sink's.
    pub freshness_seconds: Option<f64>,
    /// Its files still hold something that a change of the settings has hidden.
    pub purging: bool,
    /// Every row that the mirror deleted before this has left all of its files.
    pub deletes_purged_until: Option<Time>,
    /// False while it waits for a scan or is being scanned.
    pub complete: bool,
    pub scan: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TableCondition {
    #[default]
    Following,
    /// Being opened or scanned.
    Loading,
    CatchingUp,
    Failing,
    Paused,
}

impl TableCondition {
    pub const ALL: [Self; 5] =
        [Self::Following, Self::Loading, Self::CatchingUp, Self::Failing, Self::Paused];

    pub fn name(self) -> &'static str {
        match self {
            Self::Following => "following",
            Self::Loading => "loading",
            Self::CatchingUp => "catching_up",
            Self::Failing => "failing",
            Self::Paused => "paused",
        }
    }
}

impl TableStatus {
    /// Its state, for people.
    pub fn describe(&self) -> String {
        let state = match (self.state, &self.scan) {
            (TableCondition::Following | TableCondition::Loading, Some(scan)) => return scan.clone(),
            (TableCondition::Following, None) => return "following".into(),
            (TableCondition::Loading, None) => return "opening".into(),
            (other, _) => other.name().replace('_', " "),
        };
        let lag = self.lag_seconds.map(|lag| format!(", {} behind", span(lag)));
        let left = self.seconds_left.map(|left| match left {
            0.0 => "; its records are leaving the stream".into(),
            _ => format!("; its records leave the stream in {}", span(left)),
        });
        state + &lag.unwrap_or_default() + &left.unwrap_or_default()
    }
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
        for table in &mut self.tables {
            table.lag_seconds = behind(table.read_to);
            table.seconds_left = table.records_expire_at.map(|at| (at - now).as_seconds_f64().max(0.0));
        }
        self.trouble.sort_by_key(|trouble| trouble.severity);
        self.healthy = self.trouble.iter().all(|trouble| trouble.severity != Severity::Error);
        self.summary = self.verdict();
        if let Some(lag) = self.lag_seconds {
            self.summary += &format!(": {} behind the stream", span(lag));
        }
        match self.trouble.iter().filter(|trouble| trouble.severity == Severity::Warning).count() {
            0 => {}
            1 => self.summary += "; 1 warning",
            count => self.summary += &format!("; {count} warnings"),
        }
        self
    }

    fn verdict(&self) -> String {
        let all = self.tables.len();
        let [failing, paused, catching_up] =
            [TableCondition::Failing, TableCondition::Paused, TableCondition::CatchingUp]
                .map(|state| self.count(state));
        let is_loading = |table: &&TableStatus| !table.complete || table.state == TableCondition::Loading;
        let loading = self.tables.iter().filter(is_loading).count();
        match self.role {
            _ if !self.healthy && failing + paused > 0 => {
                format!("In trouble, {} of {all} tables stopped", failing + paused)
            }
            _ if !self.healthy => "In trouble".into(),
            Role::Starting => "Starting".into(),
            Role::Stopped => "Stopped".into(),
            _ if paused > 0 => format!("Healthy, {paused} of {all} tables paused"),
            _ if catching_up > 0 => format!("Healthy, {catching_up} of {all} tables catching up"),
            _ if loading > 0 => format!("Healthy, loading {loading} of {all} tables"),
            _ if self.is_fresh() => "Healthy and fresh".into(),
            _ => "Healthy, catching up".into(),
        }
    }

    pub fn count(&self, state: TableCondition) -> usize {
        self.tables.iter().filter(|table| table.state == state).count()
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
