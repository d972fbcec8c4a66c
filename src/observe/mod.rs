//! What operators see: metrics, health, the status page and logs.

pub mod http;
pub mod logs;
mod metrics;
mod page;
mod status;
pub mod turning;
pub mod upstream;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

pub use metrics::Metrics;
pub use status::{
    Role, SchemaChange, Severity, ShardStatus, Status, TableCondition, TableStatus, Trouble, span,
};
use turning::Turning;

use crate::model::Clock;

const SAMPLE_EVERY: Duration = Duration::from_secs(5);
const SAMPLES: usize = 120;

/// Where the parts of the mirror post how they are doing.
pub struct Board {
    pub metrics: Metrics,
    pub turning: Turning,
    clock: Clock,
    posted: Mutex<Posted>,
}

struct Posted {
    status: Status,
    trouble: BTreeMap<String, Trouble>,
    retention: Option<Duration>,
    history: VecDeque<Sample>,
}

#[derive(Clone, Copy)]
struct Sample {
    records_per_second: f64,
    lag_seconds: f64,
}

impl Board {
    pub fn new(clock: Clock) -> Arc<Self> {
        let posted = Posted {
            status: Status::default(),
            trouble: BTreeMap::new(),
            retention: None,
            history: VecDeque::new(),
        };
        Arc::new(Self { metrics: Metrics::new(), turning: Turning::default(), clock, posted: posted.into() })
    }

    fn posted(&self) -> MutexGuard<'_, Posted> {
        self.posted.lock().expect("nothing panics while it posts")
    }

    /// Also shows that the loop is turning.
    pub fn post(&self, change: impl FnOnce(&mut Status)) {
        change(&mut self.posted().status);
        self.turning.note_turn();
    }

    /// Raises or clears one kind of trouble, and logs it when that is news.
    pub fn set_trouble(&self, kind: &str, trouble: Option<Trouble>) {
        let all = &mut self.posted().trouble;
        match trouble {
            Some(trouble) if all.get(kind) != Some(&trouble) => {
                match trouble.severity {
                    Severity::Error => tracing::error!(kind, remedy = trouble.remedy, "{}", trouble.message),
                    Severity::Warning => tracing::warn!(kind, remedy = trouble.remedy, "{}", trouble.message),
                }
                all.insert(kind.into(), trouble);
            }
            None if all.remove(kind).is_some() => tracing::info!(kind, "the trouble is over"),
            _ => {}
        }
    }

    /// Replaces all trouble whose kind is `family/…`. Each comes with the rest of its kind.
    pub fn set_troubles(&self, family: &str, troubles: impl IntoIterator<Item = (String, Trouble)>) {
        let mut all: BTreeMap<_, _> = self.troubles_in(family).into_iter().map(|name| (name, None)).collect();
        all.extend(troubles.into_iter().map(|(name, trouble)| (name, Some(trouble))));
        for (name, trouble) in all {
            self.set_trouble(&format!("{family}/{name}"), trouble);
        }
    }

    /// The rest of each raised kind that is `family/…`.
    pub fn troubles_in(&self, family: &str) -> Vec<String> {
        let prefix = format!("{family}/");
        self.posted().trouble.keys().filter_map(|kind| kind.strip_prefix(&prefix)).map(String::from).collect()
    }

    /// How long the source keeps records.
    pub fn set_retention(&self, retention: Duration) {
        self.posted().retention = Some(retention);
        self.metrics.retention.set(retention.as_secs_f64());
    }

    pub fn retention(&self) -> Option<Duration> {
        self.posted().retention
    }

    pub fn status(&self) -> Status {
        let posted = self.posted();
        let mut status = posted.status.clone();
        // A standby shows the holder's report, with the trouble that came in it.
        if status.role != Role::Standby {
            (status.trouble, status.updated_at) = (Vec::new(), self.clock.now());
        }
        status.trouble.extend(posted.trouble.values().cloned());
        status.assessed(self.clock.now())
    }

    /// Keeps the charts' history, warns of retention, and logs a line a minute for alarms that read logs.
    pub async fn watch(&self) {
        let mut last_read = 0;
        for round in 0u64.. {
            tokio::time::sleep(SAMPLE_EVERY).await;
            let (status, read) = (self.status(), self.metrics.records_read.get());
            let lag_seconds = status.lag_seconds.unwrap_or(0.0);
            let records_per_second =
                (read - std::mem::replace(&mut last_read, read)) as f64 / SAMPLE_EVERY.as_secs_f64();
            let retention = {
                let mut posted = self.posted();
                if posted.history.len() == SAMPLES {
                    posted.history.pop_front();
                }
                posted.history.push_back(Sample { records_per_second, lag_seconds });
                posted.retention
            };
            let is_close = retention.is_some_and(|retention| lag_seconds > retention.as_secs_f64() / 2.0);
            let warning = || {
                Trouble::warning(
                    "the mirror is behind by more than half of the stream's retention",
                    "Raise it before records are lost: aws kinesis increase-stream-retention-period --stream-name NAME \
                     --retention-period-hours HOURS",
                )
            };
            self.set_trouble("retention", is_close.then(warning));
            if round % 12 == 0 && status.role == Role::Holder {
                tracing::info!(
                    unhealthy = u8::from(!status.healthy),
                    lag_seconds,
                    dead_letters = status.dead_letters,
                    records_per_second,
                    failing_tables = status.count(TableCondition::Failing),
                    paused_tables = status.count(TableCondition::Paused),
                    catching_up_tables = status.count(TableCondition::CatchingUp),
                    "health"
                );
            }
        }
    }
}
