//! How far each shard has been read, in wall time and in commit time.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use chrono::TimeDelta;

use crate::{
    model::{Time, Version},
    normalize::Parsed,
    observe::{Metrics, ShardStatus},
    source::Reach,
};

/// `newest` is remembered at this grain, and for this many changes of it.
const GRAIN: TimeDelta = TimeDelta::milliseconds(20);
const HISTORY: usize = 30_000;

pub struct Progress {
    shards: BTreeMap<String, Shard>,
    /// The highest commit time seen on any shard.
    pub newest: Version,
    /// What `newest` was, and by when.
    history: VecDeque<(Time, Version)>,
}

#[derive(Default)]
struct Shard {
    read_to: Option<Time>,
    is_caught_up: bool,
    caught_up_at: Option<Time>,
    newest: Version,
}

impl Progress {
    pub fn new(newest: Version, now: Time) -> Self {
        Self { shards: BTreeMap::new(), newest, history: [(now, newest)].into() }
    }

    pub fn note_reach(&mut self, shards: Vec<(String, Reach)>) {
        for (id, reach) in shards {
            match reach {
                Reach::Ended => drop(self.shards.remove(&id)),
                Reach::Behind(read_to) => {
                    let shard = self.shards.entry(id).or_default();
                    (shard.read_to, shard.is_caught_up) = (read_to.or(shard.read_to), false);
                }
                Reach::CaughtUp(at) => {
                    let shard = self.shards.entry(id).or_default();
                    (shard.read_to, shard.caught_up_at, shard.is_caught_up) = (Some(at), Some(at), true);
                }
            }
        }
    }

    pub fn note_records(
        &mut self,
        shard: &str,
        parsed: &Parsed,
        allowed: Duration,
        now: Time,
        metrics: &Metrics,
    ) {
        let shard = self.shards.entry(shard.into()).or_default();
        let (mut late, mut greatest) = (0, 0);
        for changes in &parsed.changes {
            let mut newest = shard.newest;
            for version in changes.versions() {
                newest = newest.max(version);
                late += u64::from(version < newest.minus(allowed));
                greatest = greatest.max(newest.0 - version.0);
            }
        }
        metrics.late_arrivals.inc_by(late);
        metrics.greatest_lateness.set(metrics.greatest_lateness.get().max(greatest as f64 / 1e9));
        shard.newest = shard.newest.max(parsed.newest);
        if parsed.newest > self.newest {
            self.newest = parsed.newest;
            match self.history.back_mut() {
                Some((by, newest)) if *by > now => *newest = self.newest,
                _ => self.history.push_back((now + GRAIN, self.newest)),
            }
            if self.history.len() > HISTORY {
                self.history.pop_front();
            }
        }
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
