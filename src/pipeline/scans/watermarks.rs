//! Rows that we write to the watermark table and then see on the stream. Each one's commit time
//! is a version for a scan, and shows how fresh the mirror is from end to end.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{sync::Notify, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    model::{Clock, Stop, Time, Version},
    observe::{Board, Trouble},
    platform::{back_off, backoff},
};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(30);

pub struct Watermarks {
    worker: String,
    clock: Clock,
    wake: Arc<Notify>,
    /// When the last of our rows to come back was written, and its commit time.
    seen: Option<(Time, Version)>,
    /// Ends only if the table can never be written.
    writing: AbortOnDropHandle<anyhow::Error>,
}

impl Watermarks {
    /// `write` is given a row's type and data.
    pub fn start<F: Future<Output = Result<()>> + Send>(
        worker: String,
        clock: Clock,
        board: Arc<Board>,
        write: impl Fn(&'static str, String) -> F + Send + 'static,
    ) -> Self {
        let wake = Arc::new(Notify::new());
        let (author, woken, authors_clock) = (worker.clone(), wake.clone(), clock.clone());
        let writing = tokio::spawn(async move {
            let (mut kind, mut delays) = ("heartbeat", backoff());
            loop {
                let data = format!("{author} {}", authors_clock.now().to_rfc3339());
                match write(kind, data).await {
                    Ok(()) => board.set_trouble("watermarks", None),
                    Err(error) if Stop::of(&error).is_some() => return error,
                    Err(error) => {
                        let message = format!("cannot write to the watermark table: {error:#}");
                        let trouble = Trouble::warning(message, "Scans wait until it can be written.");
                        board.set_trouble("watermarks", Some(trouble));
                        // A scan may be waiting for this very row.
                        back_off(&mut delays).await;
                        continue;
                    }
                }
                delays = backoff();
                let is_asked_for = timeout(HEARTBEAT_EVERY, woken.notified()).await.is_ok();
                kind = if is_asked_for { "marker" } else { "heartbeat" };
            }
        });
        Self { worker, clock, wake, seen: None, writing: AbortOnDropHandle::new(writing) }
    }

    /// Has a marker written. Returns a time for [`Self::written_since`].
    pub fn ask(&self) -> Time {
        // In this order, or the marker could be dated before it was asked for, and not count.
        let now = self.clock.now();
        self.wake.notify_one();
        now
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

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn a_marker_counts_however_quickly_it_is_written() {
        // The asker is always slower to read the clock than the writer.
        let (asker, system) = (thread::current().id(), Clock::system());
        let clock = Clock::new(move || {
            if thread::current().id() == asker {
                thread::sleep(Duration::from_millis(200));
            }
            system.now()
        });
        let (table, mut rows) = tokio::sync::mpsc::unbounded_channel();
        let write = move |_, data| std::future::ready(table.send(data).map_err(Into::into));
        let mut watermarks = Watermarks::start("w".into(), clock.clone(), Board::new(clock), write);
        rows.recv().await.expect("a heartbeat comes first");
        let asked_at = watermarks.ask();
        watermarks.note(&[(rows.recv().await.unwrap(), Version(7))]);
        assert_eq!(watermarks.written_since(asked_at), Some(Version(7)));
    }
}
