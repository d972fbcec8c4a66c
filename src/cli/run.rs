//! `run`: the service.

use anyhow::Result;
use futures::future::{OptionFuture, join};

use super::parts::Parts;
use crate::{
    observe::{http, upstream},
    pipeline::Until,
};

#[derive(clap::Args)]
pub struct Args {
    /// Exit once the stream is drained and every table is loaded
    #[arg(long)]
    until_caught_up: bool,
}

pub async fn run(args: Args, parts: Parts) -> Result<()> {
    let (config, board) = (&parts.config, &parts.board);
    board.metrics.memory_limit.set(config.limits.memory as f64);
    let mirror = async {
        let tables = parts.tables().await?;
        for table in &tables.keyless {
            tracing::warn!(
                "{table} has no primary key, so its updates and deletes cannot be matched; it is left out"
            );
        }
        let until = if args.until_caught_up { Until::CaughtUp } else { Until::Stopped };
        parts.drive(parts.pipeline(tables, true, until).await?).await
    };
    // On threads of their own, so that they answer while the pipeline computes.
    let (watched, aws, stream) = (board.clone(), parts.aws.clone(), config.upstream.clone());
    tokio::spawn(async move {
        let upstream =
            stream.as_ref().map(|(cluster, stream)| upstream::watch(&aws, cluster, stream, &watched));
        join(watched.watch(), OptionFuture::from(upstream)).await
    });
    tokio::select! {
        biased;
        outcome = tokio::spawn(http::serve(config.listen, board.clone())) => outcome??,
        outcome = mirror => outcome?,
    }
    let status = board.status();
    tracing::info!(
        records_read = board.metrics.records_read.get(),
        dead_letters = status.dead_letters,
        "done"
    );
    Ok(())
}
