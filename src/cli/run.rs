//! `run`: the service.

use anyhow::Result;
use futures::future::{OptionFuture, join};

use super::parts::Parts;
use crate::{
    observe::{http, upstream},
    pipeline::{Until, wait_out},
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
    for (message, remedy) in config.warnings() {
        tracing::warn!(remedy, "{message}");
    }
    let mirror = async {
        let until = if args.until_caught_up { Until::CaughtUp } else { Until::Stopped };
        let tables = wait_out(board, until.is_service(), || parts.tables()).await?;
        parts.drive(parts.pipeline(tables, true, until).await?).await
    };
    // On threads of their own, so that they answer while the pipeline computes.
    let (watched, aws, stream) = (board.clone(), parts.source_aws.clone(), config.upstream.clone());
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
