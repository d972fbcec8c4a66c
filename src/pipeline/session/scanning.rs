//! The loop's part in scans: it begins them between commits, and takes their rows into the open batch.

use anyhow::Result;

use super::Session;
use crate::{model::Origin, pipeline::scans::Scanned, schema::Tables};

impl Session<'_> {
    /// Returns the new tables if the schema must be followed before a scan begins.
    pub(super) async fn tend_scans(&mut self) -> Result<Option<Tables>> {
        let Some(scans) = &mut self.scans else { return Ok(None) };
        scans.tend(self.roster).await?;
        if self.main.is_recovering() {
            return Ok(None);
        }
        if let Some(plan) = scans.plan(self.roster, self.main.progress()) {
            // Its floor drops older records, so it must read every column that they have.
            if let Some(tables) = self.schema_watch.changed_tables().await? {
                return Ok(Some(tables));
            }
            // What an earlier scan of these tables has read must not count towards the new one.
            self.commit().await?;
            let Some(scans) = &mut self.scans else { return Ok(None) };
            scans.begin(plan, self.roster).await?;
        }
        self.start_next_scan().await;
        Ok(None)
    }

    async fn start_next_scan(&mut self) {
        if let Some(scans) = &mut self.scans {
            scans.start_next(self.roster, self.main.progress().newest()).await;
        }
    }

    pub(super) async fn accept_scanned(&mut self, scanned: Scanned) -> Result<()> {
        match scanned {
            Scanned::Step(step) => {
                if self.main.lacks_room_for(&step.parsed) {
                    self.commit().await?;
                }
                // Its earlier rows may have been passed over in that commit.
                if self.scans.as_ref().is_some_and(|scans| scans.is_running(step.table)) {
                    let batch = self.main.open_batch();
                    batch.add(step.parsed, Origin::Scan);
                    batch.advances.extend(step.advance.map(|advance| (step.table, advance)));
                }
            }
            Scanned::End(ended) => {
                self.commit().await?;
                if let Some(scans) = &mut self.scans {
                    scans.note_end(ended, self.roster)?;
                }
                self.start_next_scan().await;
            }
        }
        Ok(())
    }
}
