//! The three orders that the mirror relies on: commit time, wall time and lease epochs.

use std::{fmt, sync::Arc, time::Duration};

use chrono::{DateTime, SecondsFormat, Utc};
use serde::{Deserialize, Serialize};

pub const DAY_MICROS: i64 = 86_400_000_000;

const AHEAD_OF_ARRIVAL: Duration = Duration::from_secs(5 * 60);
/// AWS refuses the signature of a clock that is further off.
const CLOCK_SKEW: Duration = Duration::from_secs(15 * 60);

pub type Time = DateTime<Utc>;

/// A transaction's commit time in nanoseconds (`source.ts_ns`). The highest one wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version(pub i64);

impl Version {
    pub const BEFORE_ALL: Self = Self(-1);

    /// The latest commit time that a record can have had if it arrived at `time`.
    pub fn latest_for(time: Time) -> Self {
        // For each record, so without the cost of adding to a date.
        Self(Self::at(time).0.saturating_add(AHEAD_OF_ARRIVAL.as_nanos() as i64))
    }

    /// A stored version above this is no real commit time, even if our clock trails the stream's.
    pub fn ceiling(now: Time) -> Self {
        Self::latest_for(now + CLOCK_SKEW)
    }

    pub fn at(time: Time) -> Self {
        Self(time.timestamp_micros().saturating_mul(1000))
    }

    pub fn time(self) -> Time {
        DateTime::from_timestamp_nanos(self.0)
    }

    pub fn minus(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_nanos().try_into().unwrap_or(i64::MAX)))
    }

    /// How long before `later` this was; zero if it was not.
    pub fn before(self, later: Self) -> Duration {
        Duration::from_nanos(later.0.saturating_sub(self.0).max(0) as u64)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.time().to_rfc3339_opts(SecondsFormat::Millis, true))
    }
}

/// Rises each time the lease changes hands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch(pub u64);

/// Wall time, passed in so that a simulation can own it.
#[derive(Clone)]
pub struct Clock(Arc<dyn Fn() -> Time + Send + Sync>);

impl Clock {
    pub fn new(now: impl Fn() -> Time + Send + Sync + 'static) -> Self {
        Self(Arc::new(now))
    }

    #[expect(clippy::disallowed_methods, reason = "this is the clock that is passed in")]
    pub fn system() -> Self {
        Self::new(Utc::now)
    }

    pub fn now(&self) -> Time {
        (self.0)()
    }

    pub fn since(&self, then: Time) -> Duration {
        (self.now() - then).to_std().unwrap_or_default()
    }
}
