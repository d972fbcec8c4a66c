//! What one part of an index keeps on local disk: a few runs, each several times the size of the next.
//! So an entry is written again only a few times, however large the index grows.

use std::{hint::select_unpredictable, io, sync::Arc};

use super::{
    Budget, Entry,
    run::Run,
    scratch::Scratch,
    stored::{self, DiskEntry, is_before, prefix},
};
use crate::model::Key;

/// A run is left alone while it is this many times as large as all that came after it.
const GROWTH: usize = 3;

#[derive(Default)]
pub struct Spilled {
    /// Oldest first. A later run's entry hides an earlier one's.
    runs: Vec<Run>,
}

impl Spilled {
    pub fn of(run: Run) -> Self {
        Self { runs: vec![run] }
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn len(&self) -> usize {
        self.runs.iter().map(Run::len).sum()
    }

    /// Fills in `found[at]` for each `(key, at)` that is here.
    pub fn find(&self, mut wanted: Vec<(Key, usize)>, found: &mut [Option<Entry>]) -> io::Result<()> {
        radsort::sort_by_key(&mut wanted, |(key, _)| prefix(*key));
        for run in self.runs.iter().rev() {
            run.find(&wanted, found)?;
            wanted.retain(|(_, at)| found[*at].is_none());
        }
        Ok(())
    }

    /// `new` is in key order. See [`Budget::take_filter`] for `spare_bytes`.
    pub fn add(&mut self, new: &[DiskEntry], spare_bytes: usize, budget: &Arc<Budget>) -> io::Result<()> {
        let (mut kept, mut entries) = (self.runs.len(), new.len());
        while kept > 0 && self.runs[kept - 1].len() < GROWTH * entries {
            kept -= 1;
            entries += self.runs[kept].len();
        }
        let merged = &mut self.runs[kept..];
        merged.iter_mut().for_each(Run::drop_filter);
        let mut run = Run::new(Scratch::new(budget.folder())?, entries, spare_bytes, budget);
        merge(merged, new, |items| {
            if kept == 0 {
                // Nothing older is left for them to hide.
                items.retain(|item| stored::entry(item) != Entry::ABSENT);
            }
            run.append(items)
        })?;
        self.runs.truncate(kept);
        self.runs.push(run);
        Ok(())
    }
}

/// Gives `take` each key's latest entry, in order and some thousands at a time.
fn merge(
    runs: &[Run],
    mut new: &[DiskEntry],
    mut take: impl FnMut(&mut Vec<DiskEntry>) -> io::Result<()>,
) -> io::Result<()> {
    let mut next_entries = vec![0; runs.len()];
    let (mut later, mut merged, mut buffer) = (Vec::new(), Vec::new(), Vec::new());
    let oldest = runs.first().into_iter().flat_map(Run::milestones);
    for last_prefix in oldest.chain([u32::MAX]) {
        let some;
        (some, new) = new.split_at(stored::count_up_to(new, last_prefix));
        later.clear();
        later.extend_from_slice(some);
        for (run, next) in runs.iter().zip(&mut next_entries).rev() {
            let earlier = run.read_up_to(*next, last_prefix, &mut buffer)?;
            *next += earlier.len();
            overlay(earlier, &later, &mut merged);
            std::mem::swap(&mut later, &mut merged);
        }
        take(&mut later)?;
    }
    Ok(())
}

fn overlay(mut earlier: &[DiskEntry], mut later: &[DiskEntry], merged: &mut Vec<DiskEntry>) {
    merged.clear();
    while let (Some(a), Some(b)) = (earlier.first(), later.first()) {
        // Which comes first is a toss-up, which a branch would often get wrong.
        let (is_earlier, is_later) = (is_before(a, b), is_before(b, a));
        merged.push(*select_unpredictable(is_earlier, a, b));
        (earlier, later) = (&earlier[usize::from(!is_later)..], &later[usize::from(!is_earlier)..]);
    }
    merged.extend_from_slice(earlier);
    merged.extend_from_slice(later);
}
