//! Step 3, until every table has its part of the batch or has been left behind.
//!
//! A table in trouble is waited for briefly, since most trouble passes. After that it is left behind, but only on
//! evidence that the sink is up. When every table fails the sink is down, and the stream is held back instead.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep, timeout};

use super::Commit;
use crate::{
    model::TableId,
    pipeline::{patience::GIVE_UP_AFTER, report, requests, table::Event},
    platform::{back_off, backoff},
    sink::Terms,
};

const LEAST_PATIENCE: Duration = Duration::from_millis(500);
/// Nobody is kept waiting by this who was not waiting already.
const PATIENCE_AFTER_OUTAGE: Duration = Duration::from_secs(30);
const PROBE_EVERY: Duration = Duration::from_secs(2);
const PROBE_LIMIT: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// The tables that are still owed something.
#[derive(Clone, Default)]
struct Facts {
    /// They can be written, and have not failed in this commit.
    sound: Vec<TableId>,
    /// They have failed, and may be tried again now.
    rested: Vec<TableId>,
    /// They are resting, or being opened.
    absent: usize,
    is_patient: bool,
    /// Readers are promised that tables change together.
    keeps_together: bool,
    /// Known from a write or a probe during this commit.
    is_sink_up: bool,
}

#[derive(Debug, PartialEq)]
enum Step {
    Attempt(Vec<TableId>),
    Wait,
    LeaveBehind,
    /// Hold back the stream, and try these meanwhile.
    HoldBack(Vec<TableId>),
}

fn decide(facts: Facts) -> Step {
    let Facts { sound, rested, absent, is_patient, keeps_together, is_sink_up } = facts;
    if is_patient {
        let present = [sound, rested].concat();
        let waits = absent > 0 && (keeps_together || present.is_empty());
        return if waits { Step::Wait } else { Step::Attempt(present) };
    }
    match (sound.is_empty(), is_sink_up) {
        (false, _) => Step::Attempt(sound),
        // Nobody is owed anything, but there may be pieces and letters to store.
        _ if rested.is_empty() && absent == 0 => Step::Attempt(sound),
        (true, true) => Step::LeaveBehind,
        (true, false) => Step::HoldBack(rested),
    }
}

struct Retrying<'c, 'a> {
    commit: &'c mut Commit<'a>,
    /// Set when the first table is in trouble.
    patience_ends: Option<Instant>,
    is_holding_back: bool,
    has_answered_probe: bool,
    probe_at: Instant,
    probes: usize,
}

pub async fn write_all(commit: &mut Commit<'_>) -> Result<()> {
    let mut retrying = Retrying {
        commit,
        patience_ends: None,
        is_holding_back: false,
        has_answered_probe: false,
        probe_at: Instant::now(),
        probes: 0,
    };
    retrying.run().await?;
    commit.context.board.set_trouble("sink", None);
    Ok(())
}

impl Retrying<'_, '_> {
    async fn run(&mut self) -> Result<()> {
        // Even without changes there are pieces and letters to store, and a cut to publish.
        let mut has_attempted = false;
        loop {
            let has_opened = self.commit.roster.tend().await?;
            if self.is_holding_back && (has_opened || self.commit.has_written) {
                self.give_the_others_time();
            }
            self.commit.owe_removals();
            self.leave_behind_those_not_waited_for();
            if self.commit.owed.is_empty() && has_attempted {
                return Ok(());
            }
            let tables = match decide(self.facts()) {
                Step::Attempt(tables) => tables,
                Step::LeaveBehind => {
                    let tables: Vec<_> = self.commit.owed.keys().copied().collect();
                    tables.into_iter().for_each(|id| self.commit.leave_behind(id));
                    Vec::new()
                }
                Step::Wait => {
                    self.wait().await;
                    continue;
                }
                Step::HoldBack(tables) => {
                    self.hold_back().await?;
                    let can_write = |id: &TableId| self.commit.roster.get(*id).is_writable();
                    if self.has_answered_probe || tables.is_empty() || !tables.iter().all(can_write) {
                        self.wait().await;
                        continue;
                    }
                    tables
                }
            };
            if !(tables.is_empty() && has_attempted) {
                has_attempted |= self.attempt(&tables).await?;
            }
        }
    }

    fn facts(&mut self) -> Facts {
        let Commit { context, roster, lane, owed, .. } = &*self.commit;
        let mut facts = Facts {
            keeps_together: context.abilities.commits_together && lane.hold().is_some(),
            is_sink_up: self.has_answered_probe || self.commit.has_written,
            ..Facts::default()
        };
        for (&id, owed) in owed {
            match (roster.get(id).is_writable(), owed.failures) {
                (true, 0) => facts.sound.push(id),
                (true, _) => facts.rested.push(id),
                (false, _) => facts.absent += 1,
            }
        }
        let now = Instant::now();
        if facts.sound.len() < owed.len() {
            // The others' next batch is due in an interval.
            self.patience_ends.get_or_insert(now + LEAST_PATIENCE.max(context.config.commit.interval / 2));
        }
        facts.is_patient = self.patience_ends.is_none_or(|end| now < end);
        facts
    }

    /// A paused table will not be back soon, and one that is behind already must not hold up the rest.
    fn leave_behind_those_not_waited_for(&mut self) {
        let commit = &mut *self.commit;
        for id in commit.owed.keys().copied().collect::<Vec<_>>() {
            let table = commit.roster.get(id);
            if !table.is_writable() && (table.state().is_paused() || table.place().is_some()) {
                commit.leave_behind(id);
            }
        }
    }

    /// Tables come back from an outage one by one, and the first is no evidence against the rest.
    fn give_the_others_time(&mut self) {
        self.is_holding_back = false;
        self.patience_ends = Some(Instant::now() + PATIENCE_AFTER_OUTAGE);
        for id in self.commit.owed.keys() {
            self.commit.roster.get_mut(*id).note(Event::Woken);
        }
    }

    /// Goes on until the sink as a whole has answered. Returns false if one of the tables is paused before it does.
    async fn attempt(&mut self, tables: &[TableId]) -> Result<bool> {
        let context = self.commit.context;
        let began = Instant::now();
        let mut delays = backoff();
        let mut tables = tables.to_vec();
        while let Err(error) = self.commit.attempt(&tables).await? {
            // One may have been settled before the sink failed.
            tables.retain(|id| self.commit.owed.contains_key(id));
            if !context.until.is_service() && began.elapsed() >= GIVE_UP_AFTER {
                return Err(error);
            }
            context.board.metrics.commit_failures.inc();
            report::sink_is_down(context, format!("{error:#}"));
            report::post_tables(context, self.commit.roster);
            back_off(&mut delays).await;
            requests::serve_pauses(context, self.commit.roster).await?;
            if tables.iter().any(|&id| self.commit.roster.get(id).state().is_paused()) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn hold_back(&mut self) -> Result<()> {
        if Instant::now() < self.probe_at {
            return Ok(());
        }
        self.has_answered_probe = self.probe().await;
        self.probe_at = Instant::now() + PROBE_EVERY;
        let Commit { context, roster, owed, .. } = &mut *self.commit;
        if !self.has_answered_probe {
            self.is_holding_back = true;
            if let Some(fault) = owed.keys().find_map(|id| roster.get(*id).state().fault()) {
                report::sink_is_down(context, fault.cause.to_string());
            }
            // Pausing the tables is how a person lets the stream go on.
            requests::serve_pauses(context, roster).await?;
        }
        Ok(())
    }

    /// Whether the sink answers for a table that is not part of this commit. Each probe asks for another.
    async fn probe(&mut self) -> bool {
        let Commit { context, roster, owed, .. } = &*self.commit;
        let others = roster.iter().filter(|table| !owed.contains_key(&table.id()));
        let others: Vec<_> = others.filter_map(|table| table.index()?.table.in_sink().next()).collect();
        self.probes += 1;
        let Some(table) = others.get(self.probes % others.len().max(1)) else { return false };
        let terms = Terms::default();
        matches!(
            timeout(PROBE_LIMIT, context.sink.check(table, &context.writer.mirror, &terms)).await,
            Ok(Ok(_))
        )
    }

    async fn wait(&self) {
        report::post_tables(self.commit.context, self.commit.roster);
        tokio::select! {
            biased;
            () = self.commit.roster.opening_ended() => {}
            () = sleep(LOOK_EVERY) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::TableName;

    #[test]
    fn a_table_is_left_behind_only_after_patience_and_on_evidence() {
        let [a, b] = ["a", "b"].map(|name| TableName::parse(name).id());
        let failed = Facts { rested: vec![b], ..Facts::default() };
        assert_eq!(
            decide(Facts { is_patient: true, is_sink_up: true, ..failed.clone() }),
            Step::Attempt(vec![b])
        );
        assert_eq!(decide(Facts { sound: vec![a], ..failed.clone() }), Step::Attempt(vec![a]));
        assert_eq!(decide(Facts { is_sink_up: true, ..failed.clone() }), Step::LeaveBehind);
        assert_eq!(decide(failed), Step::HoldBack(vec![b]));
        assert_eq!(decide(Facts::default()), Step::Attempt(vec![]));
    }

    #[test]
    fn tables_that_change_together_wait_for_each_other_while_patience_lasts() {
        let a = TableName::parse("a").id();
        let one_absent = Facts { sound: vec![a], absent: 1, is_patient: true, ..Facts::default() };
        assert_eq!(decide(one_absent.clone()), Step::Attempt(vec![a]));
        let together = Facts { keeps_together: true, ..one_absent };
        assert_eq!(decide(together.clone()), Step::Wait);
        assert_eq!(decide(Facts { is_patient: false, ..together }), Step::Attempt(vec![a]));
    }
}
