//! Whether a table may be written, as a plain function of what has happened to it.
//!
//! ```text
//! Sound ◀──▶ Failing     tried again by itself, after ever longer rests
//!   ▲ │         │
//!   │ ▼         │
//!  Paused ◀─────┘        by the verb, or by a fault that needs a person
//! ```
//!
//! A sound table is shown as `loading` while it is opened or scanned, and as `catching_up` while it has a place.

use std::time::Duration;

use tokio::time::Instant;

use crate::model::{Fault, Next};

const FIRST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(5);
/// Each attempt of a table that is behind reads the stream again.
const LONGEST_REST_BEHIND: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Sound,
    Failing {
        fault: Fault,
        since: Instant,
        rest: Duration,
        rests_until: Instant,
    },
    /// Without a fault if the verb asked for it.
    Paused(Option<Fault>),
}

#[derive(Clone, Debug)]
pub enum Event {
    Failed {
        fault: Fault,
        is_behind: bool,
    },
    /// Rows were written, or it is open and nothing is left to write.
    Succeeded,
    /// There is reason to try again at once.
    Woken,
    /// A run that is meant to end waits for it no longer.
    GivenUp,
    Pause,
    Resume,
}

impl State {
    pub fn after(self, event: Event, now: Instant) -> Self {
        match (self, event) {
            (_, Event::Pause) => Self::Paused(None),
            (Self::Paused(_), Event::Resume) => Self::Sound,
            (paused @ Self::Paused(_), _) => paused,
            (_, Event::Failed { fault, .. }) if fault.next != Next::Retry => Self::Paused(Some(fault)),
            (Self::Sound, Event::Failed { fault, .. }) => {
                Self::Failing { fault, since: now, rest: FIRST_REST, rests_until: now + FIRST_REST }
            }
            (Self::Failing { since, rest, .. }, Event::Failed { fault, is_behind }) => {
                let rest = (2 * rest).min(if is_behind { LONGEST_REST_BEHIND } else { LONGEST_REST });
                Self::Failing { fault, since, rest, rests_until: now + rest }
            }
            (Self::Failing { fault, since, rest, .. }, Event::Woken | Event::Resume) => {
                Self::Failing { fault, since, rest, rests_until: now }
            }
            (Self::Failing { fault, .. }, Event::GivenUp) => Self::Paused(Some(fault)),
            (Self::Failing { .. }, Event::Succeeded) | (Self::Sound, _) => Self::Sound,
        }
    }

    /// Whether to open it or write to it.
    pub fn may_try(&self, now: Instant) -> bool {
        match self {
            Self::Sound => true,
            Self::Failing { rests_until, .. } => now >= *rests_until,
            Self::Paused(_) => false,
        }
    }

    pub fn is_paused(&self) -> bool {
        matches!(self, Self::Paused(_))
    }

    pub fn fault(&self) -> Option<&Fault> {
        match self {
            Self::Failing { fault, .. } | Self::Paused(Some(fault)) => Some(fault),
            Self::Sound | Self::Paused(None) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Stop;

    fn failure(is_behind: bool) -> Event {
        Event::Failed { fault: Fault::of(&anyhow::anyhow!("no answer")), is_behind }
    }

    fn after(events: impl IntoIterator<Item = Event>, now: Instant) -> State {
        events.into_iter().fold(State::Sound, |state, event| state.after(event, now))
    }

    #[tokio::test]
    async fn rests_grow_to_a_limit_that_is_higher_for_a_table_that_is_behind() {
        let now = Instant::now();
        for (failures, is_behind, millis) in
            [(1, false, 100), (3, false, 400), (20, false, 5000), (20, true, 30_000)]
        {
            let state = after(vec![failure(is_behind); failures], now);
            let end = now + Duration::from_millis(millis);
            assert!(state.may_try(end) && !state.may_try(end - Duration::from_millis(1)), "{state:?}");
        }
    }

    #[tokio::test]
    async fn a_table_counts_as_failing_until_it_has_succeeded() {
        let now = Instant::now();
        let woken = after([failure(false), Event::Woken], now);
        assert!(woken.may_try(now) && woken.fault().is_some());
        assert_eq!(woken.after(Event::Succeeded, now), State::Sound);
    }

    #[tokio::test]
    async fn only_resume_ends_a_pause() {
        let now = Instant::now();
        let fault = Fault::pausing(Stop::Usage("its key has changed".into()));
        let needs_a_person = Event::Failed { fault: fault.clone(), is_behind: false };
        let paused = after([needs_a_person, Event::Succeeded, Event::Woken, failure(true)], now);
        assert_eq!(paused, State::Paused(Some(fault)));
        assert!(!paused.may_try(now + Duration::from_secs(3600)));
        assert_eq!(paused.after(Event::Resume, now), State::Sound);
    }

    #[tokio::test]
    async fn the_verb_sets_a_fault_aside_and_giving_up_keeps_it() {
        let now = Instant::now();
        assert_eq!(after([failure(true), Event::Pause], now), State::Paused(None));
        assert!(matches!(after([failure(true), Event::GivenUp], now), State::Paused(Some(_))));
        assert_eq!(after([Event::GivenUp], now), State::Sound);
    }
}
