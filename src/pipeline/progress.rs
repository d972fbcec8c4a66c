//! How far each shard has been read, in wall time and in commit time.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use chrono::TimeDelta;
use tokio::time::Instant;

use crate::{
    model::{Time, Version},
    normalize::Parsed,
    observe::ShardStatus,
    source::Reach,
};

/// `newest` is remembered at this grain, and for this many changes of it.
const GRAIN: TimeDelta = TimeDelta::milliseconds(20);
const HISTORY: usize = 30_000;

pub struct Progress {
    shards: BTreeMap<String, Shard>,
    /// The highest commit time seen on any shard.
    newest: Version,
    /// What `newest` was, and by when.
    history: VecDeque<(Time, Version)>,
}

#[derive(Default)]
struct Shard {
    read_to: Option<Time>,
    is_caught_up: bool,
    caught_up_at: Option<Time>,
    newest: Version,
    heard_at: Option<Instant>,
}

/// How much later than newer ones of their shard some records came.
#[derive(Default)]
pub struct Lateness {
    /// Those past the allowed lateness.
    pub records: u64,
    pub greatest: Duration,
}

impl Progress {
    pub fn new(newest: Version, now: Time) -> Self {
        Self { shards: BTreeMap::new(), newest, history: [(now, newest)].into() }
    }

    pub fn newest(&self) -> Version {
        self.newest
    }

    pub fn note_reach(&mut self, shards: Vec<(String, Reach)>) {
        for (id, reach) in shards {
            if reach == Reach::Ended {
                self.shards.remove(&id);
                continue;
            }
            let shard = self.shards.entry(id).or_default();
            shard.heard_at = Some(Instant::now());
            shard.is_caught_up = matches!(reach, Reach::CaughtUp(_));
            if let Reach::CaughtUp(at) | Reach::Behind(Some(at)) = reach {
                shard.read_to = Some(at);
            }
            if shard.is_caught_up {
                shard.caught_up_at = shard.read_to;
            }
        }
    }

    pub fn note_records(&mut self, shard: &str, parsed: &Parsed, allowed: Duration, now: Time) -> Lateness {
        let shard = self.shards.entry(shard.into()).or_default();
        let mut late = 0;
        let mut greatest = 0;
        for changes in &parsed.changes {
            let mut newest = shard.newest;
            for version in changes.versions() {
                newest = newest.max(version);
                late += u64::from(version < newest.minus(allowed));
                greatest = greatest.max(newest.0 - version.0);
            }
        }
        shard.newest = shard.newest.max(parsed.newest);
        self.note_version(parsed.newest, now);
        Lateness { records: late, greatest: Duration::from_nanos(greatest as u64) }
    }

    /// The source has had this commit time by now.
    pub fn note_version(&mut self, version: Version, now: Time) {
        if version <= self.newest {
            return;
        }
        self.newest = version;
        match self.history.back_mut() {
            Some((by, newest)) if *by > now => *newest = version,
            _ => self.history.push_back((now + GRAIN, version)),
        }
        if self.history.len() > HISTORY {
            self.history.pop_front();
        }
    }

    /// A shard that has sent nothing, not even an empty page, since this moment.
    pub fn silent_since(&self, moment: Instant) -> Option<&str> {
        if self.shards.is_empty() {
            return Some("the source");
        }
        self.shards.iter().find(|(_, shard)| shard.heard_at < Some(moment)).map(|(id, _)| id.as_str())
    }

    /// Nothing that reached the source before this is unread.
    pub fn read_to(&self) -> Option<Time> {
        self.shards.values().map(|shard| shard.read_to).min()?
    }

    /// Every shard has been caught up at this time or since.
    pub fn caught_up_at(&self) -> Option<Time> {
        self.shards.values().map(|shard| shard.caught_up_at).min()?
    }

    pub fn is_caught_up(&self) -> bool {
        !self.shards.is_empty() && self.shards.values().all(|shard| shard.is_caught_up)
    }

    pub fn newest_at(&self, time: Time) -> Option<Version> {
        let known = self.history.partition_point(|(by, _)| *by <= time);
        Some(self.history[known.checked_sub(1)?].1)
    }

    /// The commit time that the slowest shard has reached. A shard that was caught up had
    /// reached whatever any shard had shown by then.
    pub fn slowest(&self) -> Option<Version> {
        let reached = |shard: &Shard| {
            shard.newest.max(shard.caught_up_at.and_then(|at| self.newest_at(at)).unwrap_or_default())
        };
        self.shards.values().map(reached).min()
    }

    pub fn report(&self) -> Vec<ShardStatus> {
        let status = |(id, shard): (&String, &Shard)| ShardStatus {
            id: id.clone(),
            read_to: shard.read_to,
            lag_seconds: None,
            caught_up: shard.is_caught_up,
        };
        self.shards.iter().map(status).collect()
    }
}
