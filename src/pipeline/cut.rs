//! Decides up to which commit time whole transactions can be published.

use std::time::Duration;

use crate::model::Version;

#[derive(Clone, Copy, Debug, Default)]
pub struct Facts {
    /// The commit time that the slowest shard has reached.
    pub slowest: Option<Version>,
    /// The newest that had been seen the allowed lateness before all shards were last caught up.
    pub settled: Option<Version>,
    pub first_incomplete: Option<Version>,
    /// What may wait no longer, for time or for memory.
    pub overdue: Option<Version>,
    /// What some table may already hold, from a commit that was cut short.
    pub sealed: Option<Version>,
    pub published: Option<Version>,
    pub allowed_lateness: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cut {
    pub version: Version,
    /// It is past what is known to be whole.
    pub is_forced: bool,
}

/// None if there is no cut to publish yet.
pub fn decide(facts: Facts) -> Option<Cut> {
    // A complete transaction says nothing about earlier ones, so time must have passed as well.
    let arrived = facts.slowest.map(|slowest| slowest.minus(facts.allowed_lateness)).max(facts.settled);
    let whole = arrived.map(|cut| facts.first_incomplete.map_or(cut, |first| cut.min(Version(first.0 - 1))));
    let whole = whole.filter(|cut| cut.0 >= 0).max(facts.published);
    if facts.overdue > whole {
        return facts.overdue.max(facts.sealed).map(|version| Cut { version, is_forced: true });
    }
    whole.filter(|_| whole >= facts.sealed).map(|version| Cut { version, is_forced: false })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts() -> Facts {
        Facts { slowest: Some(Version(100)), allowed_lateness: Duration::from_nanos(30), ..Facts::default() }
    }

    fn cut(facts: Facts) -> Option<(i64, bool)> {
        decide(facts).map(|cut| (cut.version.0, cut.is_forced))
    }

    #[test]
    fn the_cut_trails_the_slowest_shard_until_the_stream_is_quiet() {
        assert_eq!(cut(facts()), Some((70, false)));
        assert_eq!(cut(Facts { settled: Some(Version(100)), ..facts() }), Some((100, false)));
        assert_eq!(cut(Facts { published: Some(Version(80)), ..facts() }), Some((80, false)));
    }

    #[test]
    fn an_incomplete_transaction_holds_back_later_ones_until_it_is_overdue() {
        let waiting = Facts { first_incomplete: Some(Version(50)), ..facts() };
        assert_eq!(cut(waiting), Some((49, false)));
        assert_eq!(cut(Facts { overdue: Some(Version(60)), ..waiting }), Some((60, true)));
    }

    #[test]
    fn after_a_crash_the_first_commit_covers_the_sealed_batch() {
        assert_eq!(cut(Facts { sealed: Some(Version(71)), ..facts() }), None);
        assert_eq!(cut(Facts { sealed: Some(Version(70)), ..facts() }), Some((70, false)));
    }
}
