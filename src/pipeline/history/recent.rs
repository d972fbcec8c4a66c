//! The versions that a history's last commits have added. Most duplicates and late records are among those, and need
//! no look-up then.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use crate::{model::Version, state::Winner};

const MOST_COMMITS: usize = 32;

/// Half of a key is plenty to tell the rows of one transaction apart.
type Identity = (Version, u64);

/// How many more versions all histories together may remember.
pub struct Room(AtomicUsize);

impl Room {
    pub fn new(bytes: usize) -> Arc<Self> {
        Arc::new(Self(AtomicUsize::new(bytes / size_of::<Identity>())))
    }
}

pub struct Recent {
    /// Each is sorted, and the oldest comes first.
    commits: VecDeque<Vec<Identity>>,
    /// Every version of the history above this is in them.
    above: Option<Version>,
    room: Arc<Room>,
}

impl Recent {
    pub fn new(above: Option<Version>, room: Arc<Room>) -> Self {
        Self { commits: VecDeque::new(), above, room }
    }

    /// Whether the history has this change. None if it is too old to say.
    pub fn holds(&self, change: &Winner) -> Option<bool> {
        let has_it = |commit: &Vec<Identity>| commit.binary_search(&(change.version, change.key.0)).is_ok();
        (Some(change.version) > self.above).then(|| self.commits.iter().any(has_it))
    }

    pub fn add(&mut self, added: &[Winner]) {
        if self.commits.len() == MOST_COMMITS {
            self.forget_oldest();
        }
        while self.room.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(added.len())).is_err() {
            if !self.forget_oldest() {
                self.above = self.above.max(added.iter().map(|change| change.version).max());
                return;
            }
        }
        let mut commit: Vec<_> = added.iter().map(|change| (change.version, change.key.0)).collect();
        commit.sort_unstable();
        self.commits.push_back(commit);
    }

    /// Returns whether there was one.
    fn forget_oldest(&mut self) -> bool {
        let Some(commit) = self.commits.pop_front() else { return false };
        self.above = self.above.max(commit.last().map(|(version, _)| *version));
        self.room.0.fetch_add(commit.len(), Relaxed);
        true
    }
}

impl Drop for Recent {
    fn drop(&mut self) {
        while self.forget_oldest() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Key, Op, Origin};

    fn change(key: u64, version: i64) -> Winner {
        let (key, version) = (Key(key, 0), Version(version));
        Winner { key, version, op: Op::Update, origin: Origin::Stream, part: 0, row: 0, replaces: None }
    }

    #[test]
    fn it_answers_only_above_all_that_it_has_forgotten_and_gives_its_room_back() {
        let room = Room::new(3 * size_of::<Identity>());
        let mut recent = Recent::new(Some(Version(5)), room.clone());
        recent.add(&[change(1, 20), change(1, 10)]);
        let answers = [change(1, 5), change(1, 10), change(2, 10)].map(|it| recent.holds(&it));
        assert_eq!(answers, [None, Some(true), Some(false)]);
        recent.add(&[change(1, 15), change(1, 30)]);
        assert_eq!([change(1, 15), change(1, 30)].map(|it| recent.holds(&it)), [None, Some(true)]);
        recent.add(&[40, 41, 42, 43].map(|version| change(1, version)));
        assert_eq!([change(1, 43), change(1, 44)].map(|it| recent.holds(&it)), [None, Some(false)]);
        recent.add(&[change(1, 50)]);
        drop(recent);
        assert_eq!(room.0.load(Relaxed), 3);
    }
}
