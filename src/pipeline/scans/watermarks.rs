//! Rows that we write to the watermark table and then see on the stream. Each one's commit time
//! is a version for a scan, and shows how fresh the mirror is from end to end.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{sync::Notify, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    model::{Stop, Time, Version},
    observe::Trouble,
    pipeline::Pipeline,
    scan::SourceDatabase,
};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(30);

pub struct Watermarks {
    worker: String,
    wake: Arc<Notify>,
    /// When the last of our rows to come back was written, and its commit time.
    seen: Option<(Time, Version)>,
    /// Ends only if the table can never be written.
    writing: AbortOnDropHandle<anyhow::Error>,
}

impl Watermarks {
    pub fn start(pipeline: &Pipeline, database: Arc<dyn SourceDatabase>, mirror: String) -> Self {
        let (worker, wake) = (pipeline.candidate.id.clone(), Arc::new(Notify::new()));
        let (clock, board, author, woken) =
            (pipeline.clock.clone(), pipeline.board.clone(), worker.clone(), wake.clone());
        let writing = tokio::spawn(async move {
            let mut kind = "heartbeat";
            loop {
                let data = format!("{author} {}", clock.now().to_rfc3339());
                let trouble = match database.mark(&mirror, kind, &data).await {
                    Err(error) if Stop::of(&error).is_some() => return error,
                    outcome => {
                        outcome.err().map(|error| format!("cannot write to the watermark table: {error:#}"))
                    }
                };
                board.set_trouble(
                    "watermarks",
                    trouble.map(|text| Trouble::warning(text, "Scans wait until it can be written.")),
                );
                kind = if timeout(HEARTBEAT_EVERY, woken.notified()).await.is_ok() {
                    "marker"
                } else {
                    "heartbeat"
                };
            }
        });
        Self { worker, wake, seen: None, writing: AbortOnDropHandle::new(writing) }
    }

    pub fn write_now(&self) {
        self.wake.notify_one();
    }

    /// Returns the newest commit time among those of the rows that are ours.
    pub fn note(&mut self, rows: &[(String, Version)]) -> Option<Version> {
        let ours = rows.iter().filter_map(|(data, version)| {
            Some((data.strip_prefix(&self.worker)?.trim().parse().ok()?, *version))
        });
        let newest = ours.max();
        self.seen = self.seen.max(newest);
        newest.map(|(_, version)| version)
    }

    pub fn written_since(&self, time: Time) -> Option<Version> {
        self.seen.filter(|(written, _)| *written >= time).map(|(_, version)| version)
    }

    pub async fn check(&mut self) -> Result<()> {
        if self.writing.is_finished() { Err((&mut self.writing).await?) } else { Ok(()) }
    }
}
