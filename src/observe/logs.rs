//! Logs on stderr: plain beside a progress bar on a terminal, JSON anywhere else.

use std::{
    io::{self, IsTerminal, Write},
    sync::{Arc, LazyLock},
    time::Duration,
};

use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use tokio::task::JoinHandle;
use tracing_subscriber::EnvFilter;

use super::Board;

/// Hidden when stderr is no terminal.
static BAR: LazyLock<ProgressBar> = LazyLock::new(|| {
    ProgressBar::new_spinner()
        .with_style(ProgressStyle::with_template("{spinner} {wide_msg}").expect("valid"))
});

/// `RUST_LOG` overrides `level`.
pub fn start(level: &str) {
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| format!("error,dsql_mirror={level}").into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    if io::stderr().is_terminal() {
        logs.with_writer(|| AboveBar).init();
    } else {
        logs.json().flatten_event(true).with_writer(io::stderr).init();
    }
}

/// Draws until dropped.
pub struct Progress(JoinHandle<()>);

impl Progress {
    pub fn show(board: Arc<Board>) -> Self {
        Self(tokio::spawn(async move {
            while !BAR.is_hidden() && !BAR.is_finished() {
                let (status, read) = (board.status(), HumanCount(board.metrics.records_read.get()));
                let scan = status
                    .tables
                    .iter()
                    .find_map(|table| Some(format!(", {}: {}", table.name, table.scan.as_ref()?)));
                BAR.set_message(format!(
                    "{} | {read} records read{}",
                    status.summary,
                    scan.unwrap_or_default()
                ));
                BAR.tick();
                tokio::time::sleep(Duration::from_millis(150)).await;
            }
        }))
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.abort();
        BAR.finish_and_clear();
    }
}

struct AboveBar;

impl Write for AboveBar {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        BAR.suspend(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
