//! Which tables need a scan, and the version at which each begins.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::Watermarks;
use crate::{
    model::{Start, Version},
    observe::Trouble,
    pipeline::{Pipeline, Until, session::Session},
    store::{Manifest, Scan, Wanted},
};

const LONG_WAIT: Duration = Duration::from_secs(120);

impl Session<'_> {
    pub(super) fn want_first_loads(&mut self) {
        let tables = self.tables_to_scan();
        let mut manifest = self.lease.manifest();
        let start = manifest.checkpoint.start.and_then(Start::time).map_or(Version(0), Version::at);
        for table in tables {
            let load = &mut manifest.table(&self.indexes[table].table.name).load;
            let is_first = !load.loaded && !matches!(self.pipeline.until, Until::Served { .. });
            let again = load.again_after.filter(|after| self.progress.newest > *after);
            if let Some(after) = again.or(is_first.then_some(start)).filter(|_| !load.is_busy()) {
                load.want_full_scan(after);
                self.scans.iter_mut().for_each(|scans| scans.asked_at = None);
            }
            // Whatever asked for it, a first load stands in for all that came before the start.
            if let Some(wanted) = load.wanted.as_mut().filter(|_| !load.loaded) {
                wanted.after = wanted.after.max(start);
            }
        }
    }

    /// A commit time seen on the stream that is as new as everything committed before it was asked for.
    pub(super) fn version_if_needed(&mut self) -> Option<Version> {
        let is_wanted = self.tables_to_scan().into_iter().any(|table| self.load_of(table).wanted.is_some());
        let (scans, Pipeline { clock, board, .. }) = (self.scans.as_mut()?, &self.pipeline);
        if !is_wanted && scans.lookbacks.values().all(|due| *due > Instant::now()) {
            return None;
        }
        let asked_at = *scans.asked_at.get_or_insert_with(|| {
            scans.watermarks.iter().for_each(Watermarks::write_now);
            clock.now()
        });
        let is_caught_up = self.progress.caught_up_at() >= Some(asked_at);
        let version = match &scans.watermarks {
            Some(watermarks) => {
                watermarks.written_since(asked_at).map(|marker| marker.max(self.progress.newest))
            }
            None => is_caught_up.then_some(self.progress.newest),
        };
        let is_overdue = version.is_none() && is_caught_up && clock.since(asked_at) > LONG_WAIT;
        let remedy =
            "Check that the DSQL stream is ACTIVE and feeds this source, or unset database.watermark_table.";
        board.set_trouble(
            "marker",
            is_overdue.then(|| {
                Trouble::error("a row written to the watermark table has not come back on the stream", remedy)
            }),
        );
        version
    }

    pub(super) async fn begin_scans(&mut self, version: Version) -> Result<()> {
        let wanted =
            self.tables_to_scan().into_iter().filter_map(|table| Some((table, self.load_of(table).wanted?)));
        let wanted: Vec<(usize, Wanted)> = wanted.collect();
        let names: Vec<_> =
            wanted.iter().map(|(table, _)| self.indexes[*table].table.name.to_string()).collect();
        self.interrupt_scans(|name| names.iter().any(|wanted| wanted == name)).await?;
        // Firehose cannot be read back, so its scans set no floor and delete nothing.
        let is_readable = self.pipeline.sink.reader().is_some();
        let begin = |manifest: &mut Manifest| {
            for (table, wanted) in wanted {
                let state = manifest.table(&self.indexes[table].table.name);
                // That commit may have found more to repair, which needs a newer version.
                if state.load.wanted.take_if(|now| *now == wanted).is_none() {
                    continue;
                }
                if wanted.from.is_none() {
                    state.floor = state.floor.max(is_readable.then_some(version));
                    state.load.again_after = (version <= wanted.after).then_some(wanted.after);
                }
                let is_first = self.indexes[table].rows == 0;
                state.load.running =
                    Some(Scan { version, from: wanted.from, is_first, cursor: None, rows: 0 });
            }
        };
        self.lease.update(begin).await?;
        if let Some(scans) = &mut self.scans {
            let due = scans.lookbacks.extract_if(.., |_, due| *due <= Instant::now());
            scans.ready.extend(due.map(|(table, _)| (table, version)));
        }
        Ok(())
    }
}
