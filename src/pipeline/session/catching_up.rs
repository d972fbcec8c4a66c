//! The loop's part in a second read, for tables that were left behind.

use anyhow::Result;

use super::Session;
use crate::pipeline::{
    catch_up::{CatchUp, Due},
    commit::Commit,
    intake::Arrival,
};

impl Session<'_> {
    pub(super) async fn accept_for_catch_up(&mut self, arrival: Arrival) -> Result<()> {
        let Some(catch_up) = self.catch_up.as_mut().filter(|catch_up| catch_up.can_go_on(self.roster)) else {
            if let (Some(catch_up), Arrival::End(Err(error))) = (self.catch_up.take(), arrival) {
                catch_up.fail(error, self.roster)?;
            }
            return Ok(());
        };
        match arrival {
            Arrival::Page(page) => {
                if catch_up.lane().lacks_room_for(&page.parsed) {
                    self.commit_catch_up().await?;
                }
                if let Some(catch_up) = &mut self.catch_up {
                    catch_up.lane().accept(*page);
                }
            }
            Arrival::Gap(gap) => catch_up.meet_gap(gap, self.roster).await?,
            Arrival::End(_) => {}
        }
        self.advance_catch_up().await
    }

    pub(super) async fn advance_catch_up(&mut self) -> Result<()> {
        self.catch_up.take_if(|catch_up| !catch_up.can_go_on(self.roster));
        let Some(catch_up) = &self.catch_up else {
            self.catch_up = CatchUp::start(&self.context, self.roster, &self.main).await?;
            return Ok(());
        };
        match catch_up.due(&self.main) {
            Due::Nothing => {}
            Due::Commit => self.commit_catch_up().await?,
            Due::Join => {
                self.commit_catch_up().await?;
                self.catch_up.iter_mut().for_each(CatchUp::join);
            }
            Due::HandOver => {
                self.catch_up.take().expect("it is due").hand_over(&mut self.main).await?;
                if self.main.is_full() {
                    self.commit().await?;
                }
            }
        }
        Ok(())
    }

    async fn commit_catch_up(&mut self) -> Result<()> {
        let Some(catch_up) = &mut self.catch_up else { return Ok(()) };
        catch_up.unjoin();
        let commit =
            Commit::seal(&self.context, self.roster, &mut self.letters, catch_up.lane(), None, false).await?;
        if commit.finish().await?.has_seen_migration {
            self.schema_watch.note_outdated();
        }
        self.main.note_version(catch_up.lane().progress().newest());
        self.catch_up.take_if(|catch_up| !catch_up.can_go_on(self.roster));
        Ok(())
    }
}
