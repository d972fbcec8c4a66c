//! Looks whether sink tables that are no longer mirrored are still there. They hold rows that the source may
//! have erased, so they are listed until someone drops them.

use std::{collections::BTreeSet, time::Duration};

use futures::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use super::context::Context;
use crate::model::TableName;

const LOOK_EVERY: Duration = Duration::from_secs(30);
/// The loop waits for it.
const LOOK_WITHIN: Duration = Duration::from_secs(2);
const LOOKS_AT_ONCE: usize = 16;

pub struct Leftovers {
    look_at: Instant,
}

impl Leftovers {
    pub fn new() -> Self {
        Self { look_at: Instant::now() }
    }

    pub async fn tend(&mut self, context: &Context) {
        if Instant::now() < self.look_at {
            return;
        }
        self.look_at = Instant::now() + LOOK_EVERY;
        let targets = context.lease.manifest().unmirrored.clone();
        let looks = stream::iter(targets).map(|target| async move {
            let is_there = context.sink.holds(&TableName::parse(&target), &context.writer.mirror).await;
            (target, is_there)
        });
        let mut looks = looks.buffer_unordered(LOOKS_AT_ONCE);
        let deadline = Instant::now() + LOOK_WITHIN;
        let mut gone = BTreeSet::new();
        while let Ok(Some((target, is_there))) = timeout_at(deadline, looks.next()).await {
            gone.extend(matches!(is_there, Ok(false)).then_some(target));
        }
        context.lease.change().forget_targets(&gone);
    }
}
