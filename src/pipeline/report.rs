//! Posts the session's state on the board, and a copy in the manifest for `status` and standbys.

use std::collections::BTreeMap;

use indicatif::HumanCount;

use super::session::Session;
use crate::{
    model::Version,
    observe::{Board, Role, Status, TableStatus, Trouble, span},
    state::Merge,
    store::{Lease, Load, Manifest},
};

pub fn store_status(manifest: &mut Manifest, board: &Board) {
    manifest.status = serde_json::to_value(board.status()).unwrap_or_default();
}

/// The error is logged where the program ends, so it goes only into the stored report.
pub fn stopped_by(board: &Board, trouble: Trouble, lease: &Lease) {
    board.post(|status| status.role = Role::Stopped);
    let mut status = board.status();
    status.trouble.insert(0, trouble);
    lease.manifest().status = serde_json::to_value(status).unwrap_or_default();
}

pub fn stored_status(manifest: &Manifest) -> Status {
    let mut status: Status = serde_json::from_value(manifest.status.clone()).unwrap_or_default();
    fill(&mut status, manifest);
    status
}

fn fill(status: &mut Status, manifest: &Manifest) {
    let checkpoint = &manifest.checkpoint;
    (status.read_to, status.cut_ts_ns) = (checkpoint.read_to, checkpoint.cut.map(|cut| cut.0));
    (status.commits, status.committed_at, status.records) =
        (checkpoint.commits, checkpoint.committed_at, checkpoint.counts);
    status.dead_letters = manifest.dead_letters();
    status.parked_pieces = manifest.parked.values().map(|set| set.pieces.len()).sum();
}

impl Session<'_> {
    pub fn report(&self) {
        let (board, is_readable) = (&self.pipeline.board, self.pipeline.sink.reader().is_some());
        let manifest = self.lease.manifest();
        let letters = || {
            Trouble::warning(
                "records that could not be applied are waiting as dead letters",
                "dsql-mirror dead-letters list",
            )
        };
        board.set_trouble("dead_letters", (manifest.dead_letters() > 0).then(letters));
        board.post(|status| {
            fill(status, &manifest);
            status.commit_interval_seconds = self.pipeline.config.commit.interval.as_secs_f64();
            status.shards = self.progress.report();
            let earlier: BTreeMap<_, _> =
                status.tables.drain(..).map(|table| (table.name, table.freshness_seconds)).collect();
            status.tables.extend(self.indexes.iter().enumerate().map(|(table, index)| {
                let name = index.table.name.to_string();
                let scan =
                    manifest.tables.get(&name).and_then(|state| self.describe_scan(table, &state.load));
                TableStatus {
                    target: index.table.target.to_string(),
                    rows: (is_readable && index.is_current).then_some(index.rows),
                    newest_ts_ns: (index.newest.0 > 0).then_some(index.newest.0),
                    freshness_seconds: earlier.get(&name).copied().flatten(),
                    complete: scan.is_none(),
                    scan,
                    name,
                }
            }));
        });
    }

    pub fn report_freshness(&self, merges: &BTreeMap<usize, Merge>) {
        let now = Version::at(self.pipeline.clock.now());
        self.pipeline.board.post(|status| {
            for (&table, merge) in merges.iter().filter(|(_, merge)| merge.counts.applied > 0) {
                if let Some(table) = status.tables.get_mut(table) {
                    table.freshness_seconds = Some(merge.newest.before(now).as_secs_f64());
                }
            }
        });
    }

    fn describe_scan(&self, table: usize, load: &Load) -> Option<String> {
        let running = self
            .scans
            .as_ref()
            .and_then(|scans| scans.running.as_ref())
            .filter(|running| running.table == table);
        let (Some(scan), Some(running)) = (&load.running, running) else {
            return (load.is_busy() || (self.scans.is_some() && !load.loaded))
                .then(|| "waiting for a scan".into());
        };
        let (began, rows_then) = running.began;
        let rate = scan.rows.saturating_sub(rows_then) as f64 / began.elapsed().as_secs_f64();
        let rest = running.estimate.filter(|&estimate| estimate > scan.rows && rate > 0.0).map(|estimate| {
            format!(" of about {}, {} left", HumanCount(estimate), span((estimate - scan.rows) as f64 / rate))
        });
        Some(format!("scanned {} rows{}", HumanCount(scan.rows), rest.unwrap_or_default()))
    }
}
