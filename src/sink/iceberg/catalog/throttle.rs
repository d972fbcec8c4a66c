//! How many calls the catalog gets at once: half as many when it throttles, and slowly more while it does not.

use std::sync::Mutex;

use crate::platform::{Gate, Turn};

const MOST: f64 = 128.0;
/// So that one call that hangs does not stop all others.
const LEAST: f64 = 2.0;
/// For each call that is answered, which makes a tenth more with each round trip.
const GROWTH: f64 = 0.1;
/// With fewer calls under way, "unavailable" says nothing about their number.
const CROWD: usize = 8;

pub struct Throttle {
    gate: Gate,
    limit: Mutex<Limit>,
}

struct Limit {
    calls: f64,
    cuts: u64,
}

pub struct Slot<'a> {
    throttle: &'a Throttle,
    /// Calls that were sent before a cut are no reason for another.
    cuts: u64,
    _turn: Turn<'a>,
}

impl Throttle {
    pub fn new() -> Self {
        Self { gate: Gate::new(MOST as usize), limit: Mutex::new(Limit { calls: MOST, cuts: 0 }) }
    }

    pub async fn enter(&self) -> Slot<'_> {
        let turn = self.gate.enter(1).await;
        Slot { throttle: self, cuts: self.limit.lock().expect("no panic").cuts, _turn: turn }
    }
}

impl Slot<'_> {
    pub fn note_answered(&self) {
        self.adjust(|limit| limit.calls += GROWTH);
    }

    pub fn note_throttled(&self) {
        self.adjust(|limit| {
            if limit.cuts == self.cuts {
                limit.cuts += 1;
                limit.calls = limit.calls.min(self.throttle.gate.taken() as f64) / 2.0;
            }
        });
    }

    pub fn note_unavailable(&self) {
        if self.throttle.gate.taken() >= CROWD {
            self.note_throttled();
        }
    }

    fn adjust(&self, change: impl FnOnce(&mut Limit)) {
        let mut limit = self.throttle.limit.lock().expect("no panic");
        change(&mut limit);
        limit.calls = limit.calls.clamp(LEAST, MOST);
        self.throttle.gate.resize(limit.calls as usize);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn fill(throttle: &Throttle) -> Vec<Slot<'_>> {
        std::iter::from_fn(|| throttle.enter().now_or_never()).collect()
    }

    #[tokio::test]
    async fn a_burst_of_refusals_halves_the_calls_once_and_answers_bring_them_back() {
        let throttle = Throttle::new();
        fill(&throttle).iter().for_each(Slot::note_throttled);
        assert_eq!(fill(&throttle).len(), 64);
        fill(&throttle).iter().for_each(Slot::note_answered);
        assert_eq!(fill(&throttle).len(), 70);
        throttle.enter().await.note_unavailable();
        assert_eq!(fill(&throttle).len(), 70);
    }
}
