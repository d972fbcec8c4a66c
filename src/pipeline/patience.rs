//! Waiting out an outage. The service waits for as long as it takes, in plain sight; a run that is meant to
//! end gives up.

use std::time::Duration;

use anyhow::Result;
use backon::Retryable;
use tokio::time::Instant;

use crate::{
    model::Outage,
    observe::{Board, Trouble},
    platform::backoff,
};

pub const GIVE_UP_AFTER: Duration = Duration::from_secs(60);

/// Says of each error whether to try again.
pub fn through_outage(is_service: bool) -> impl Fn(&anyhow::Error) -> bool {
    let began = Instant::now();
    move |error| error.is::<Outage>() && (is_service || began.elapsed() < GIVE_UP_AFTER)
}

pub async fn wait_out<T, F>(board: &Board, is_service: bool, attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let complain = |error: &anyhow::Error, _| {
        let remedy = "The mirror waits for it and loses nothing. `dsql-mirror check` tries each connection.";
        board.set_trouble("outage", Some(Trouble::error(format!("{error:#}"), remedy)));
        board.turning.note_turn();
    };
    let outcome = attempt.retry(backoff()).when(through_outage(is_service)).notify(complain).await;
    board.set_trouble("outage", None);
    outcome
}
