//! Lets work in while there is room for it.

use std::sync::{Mutex, MutexGuard};

use tokio::sync::Notify;

/// It is not fair, so a future that waits unpolled holds nobody up.
pub struct Gate {
    room: Mutex<Room>,
    freed: Notify,
}

struct Room {
    size: usize,
    taken: usize,
}

/// Gives its room back when it is dropped.
pub struct Turn<'a> {
    gate: &'a Gate,
    weight: usize,
}

impl Gate {
    pub fn new(size: usize) -> Self {
        Self { room: Mutex::new(Room { size, taken: 0 }), freed: Notify::new() }
    }

    /// Work that is larger than the gate goes in alone.
    pub async fn enter(&self, weight: usize) -> Turn<'_> {
        loop {
            let freed = self.freed.notified();
            if let Some(turn) = self.try_enter(weight) {
                return turn;
            }
            freed.await;
        }
    }

    pub fn try_enter(&self, weight: usize) -> Option<Turn<'_>> {
        let mut room = self.lock();
        if room.taken > 0 && room.taken + weight > room.size {
            return None;
        }
        room.taken += weight;
        Some(Turn { gate: self, weight })
    }

    pub fn taken(&self) -> usize {
        self.lock().taken
    }

    /// Those that wait see the new size when the next turn ends.
    pub fn resize(&self, size: usize) {
        self.lock().size = size;
    }

    fn lock(&self) -> MutexGuard<'_, Room> {
        self.room.lock().expect("nothing panics while it holds the gate")
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.gate.lock().taken -= self.weight;
        self.gate.freed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_waiter_that_is_not_polled_holds_no_room() {
        let gate = Gate::new(3);
        let oversized = gate.enter(5).await;
        let mut waiter = Box::pin(gate.enter(2));
        assert!(waiter.as_mut().now_or_never().is_none());
        drop(oversized);
        let passer = gate.enter(2).now_or_never().expect("the gate is empty");
        assert!(waiter.as_mut().now_or_never().is_none());
        drop(passer);
        assert!(waiter.now_or_never().is_some());
    }
}
