//! Asks DSQL how its stream is. From the Kinesis side, a failed stream looks caught up.

use std::time::Duration;

use anyhow::Result;
use aws_sdk_dsql::{Client, error::ProvideErrorMetadata, types::StreamStatus};

use super::{Board, Trouble};
use crate::platform::aws::{Aws, Call, explain};

/// None while the stream is active. The ids are bare, so `aws` must be in the stream's account and Region.
pub async fn trouble(aws: &Aws, cluster: &str, stream: &str) -> Result<Option<Trouble>> {
    let request =
        Client::new(&*aws.config().await?).get_stream().cluster_identifier(cluster).stream_identifier(stream);
    let (status, reason) = match request.send().await {
        Ok(reply) => (reply.status, reply.status_reason.map(|reason| format!(" ({})", reason.error))),
        Err(error) if error.code() == Some("ResourceNotFoundException") => {
            let region = aws.region().await?;
            return Ok(Some(Trouble::error(
                format!("DSQL finds no stream {stream} of cluster {cluster} in this account in {region}"),
                "Compare source.dsql_cluster and source.dsql_stream with `aws dsql list-streams`. The call is made \
                 in the Kinesis stream's Region, as source.role_arn if that is set. If the stream is gone, create a \
                 new one, then run `dsql-mirror backfill`.",
            )));
        }
        Err(error) => {
            let call = Call::new("dsql:GetStream", &format!("cluster/{cluster}/stream/{stream}"));
            return Err(explain("GetStream", error).context(call));
        }
    };
    let message = format!("DSQL reports its stream {stream} as {status}{}", reason.unwrap_or_default());
    Ok(match status {
        StreamStatus::Active => None,
        StreamStatus::Creating => {
            Some(Trouble::warning(message, "Changes start to arrive once it is ACTIVE."))
        }
        StreamStatus::Impaired => Some(Trouble::error(
            message,
            "DSQL holds changes for up to a week. Check its role, and the Kinesis stream's capacity and record size.",
        )),
        _ => Some(Trouble::error(
            message,
            "No more changes will come. Create a new DSQL stream, then run `dsql-mirror backfill`.",
        )),
    })
}

pub async fn watch(aws: &Aws, cluster: &str, stream: &str, board: &Board) {
    loop {
        let outcome = trouble(aws, cluster, stream).await;
        let unknown = outcome.as_ref().err().map(|error| {
            Trouble::warning(
                format!("cannot ask DSQL how its stream is: {error:#}"),
                "Allow dsql:GetStream on it, to source.role_arn if that is set.",
            )
        });
        board.set_trouble("upstream_unknown", unknown);
        if let Ok(trouble) = outcome {
            board
                .metrics
                .upstream_active
                .with_label_values(&[stream])
                .set(u8::from(trouble.is_none()).into());
            board.set_trouble("upstream", trouble);
        }
        tokio::time::sleep(Duration::from_secs(30)).await;
    }
}
