//! Names work that has not moved for a while, although the loop is turning and nothing has failed.

use std::time::Duration;

use tokio::time::Instant;

use super::{catch_up::CatchUp, context::Context, lane::Lane, scans::Scans};
use crate::observe::Trouble;

/// After a longer gap between two looks, it was the loop that kept the rest waiting.
const LONGEST_TURN: Duration = Duration::from_secs(60);

pub struct Stalls {
    looked_at: Instant,
    /// Since when the loop has been taking what arrives.
    listening_since: Instant,
}

impl Stalls {
    pub fn new() -> Self {
        Self { looked_at: Instant::now(), listening_since: Instant::now() }
    }

    pub fn look(
        &mut self,
        context: &Context,
        main: &Lane,
        catch_up: Option<&CatchUp>,
        scans: Option<&Scans>,
    ) {
        let now = Instant::now();
        if now - std::mem::replace(&mut self.looked_at, now) > LONGEST_TURN {
            self.listening_since = now;
        }
        let limit = context.stalled_after();
        let mut stalls = Vec::new();
        if now - self.listening_since >= limit {
            let mut add = |kind: &str, message: String, remedy: &str| {
                stalls.push((kind.into(), Trouble::error(message, remedy)))
            };
            let of_the_source =
                "The mirror keeps trying and loses nothing. `dsql-mirror check` tries the source.";
            if let Some(shard) = main.progress().silent_since(now - limit).filter(|_| main.is_reading()) {
                add(
                    "source",
                    format!("nothing has come from {shard} for a while, not even an empty reply"),
                    of_the_source,
                );
            }
            if let Some(shard) = catch_up.and_then(|catch_up| catch_up.silent_since(now - limit)) {
                add(
                    "catch_up",
                    format!("tables that are catching up have had nothing from {shard} for a while"),
                    of_the_source,
                );
            }
            if let Some(version) =
                main.hold().and_then(|hold| hold.incomplete_since(context.clock.now() - limit))
            {
                add(
                    "transaction",
                    format!(
                        "the transaction of {version} still lacks records, and holds back all later ones"
                    ),
                    "It is released after five minutes. `dsql-mirror dead-letters list` may have the missing records.",
                );
            }
            for (kind, table) in scans.into_iter().flat_map(|scans| scans.silent_for(limit)) {
                let remedy = "Its query is given up after five minutes, and tried again. `dsql-mirror check --deep` shows its plan.";
                add(kind, format!("the {kind} of {table} has not moved for a while"), remedy);
            }
        }
        context.board.set_troubles("stall", stalls);
    }
}
