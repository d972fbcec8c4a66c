//! The read-only HTTP routes.

use std::{io::ErrorKind, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header},
    response::{Html, IntoResponse},
    routing::get,
};
use tokio::net::TcpListener;

use super::{Board, Role, page};
use crate::model::Stop;

type Shared = State<Arc<Board>>;

/// Returns only with an error.
pub async fn serve(address: SocketAddr, board: Arc<Board>) -> Result<()> {
    let mut has_warned = false;
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            // Most likely the worker that this one will take over from.
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("http.listen: {address} is in use; HTTP will start when it is free");
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            Err(error) => bail!(Stop::Usage(format!("http.listen: cannot listen on {address}: {error}"))),
        }
    };
    tracing::info!(address = %listener.local_addr()?, "serving HTTP");
    let routes = Router::new()
        .route("/", get(home))
        .route(
            "/livez",
            get(|State(board): Shared| async move {
                probe(!board.turning.stuck.is_cancelled(), "the loop is stuck")
            }),
        )
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .route("/status", get(|State(board): Shared| async move { Json(board.status()) }));
    Ok(axum::serve(listener, routes.with_state(board)).await?)
}

fn probe(passes: bool, otherwise: &str) -> (StatusCode, String) {
    if passes {
        (StatusCode::OK, "ok\n".into())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, format!("{otherwise}\n"))
    }
}

/// A standby is ready, or a rollout would wait for it while it waits for the old worker to go.
async fn ready(State(board): Shared) -> impl IntoResponse {
    let status = board.status();
    let is_held_up = ["sink", "stalled"].iter().any(|kind| board.posted().trouble.contains_key(*kind));
    let is_working = status.role == Role::Holder && !is_held_up;
    probe(is_working || status.role == Role::Standby, &status.summary)
}

async fn metrics(State(board): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], board.metrics.render(&board.status()))
}

async fn home(State(board): Shared) -> impl IntoResponse {
    let history: Vec<_> = board.posted().history.iter().copied().collect();
    let policy =
        [(header::CONTENT_SECURITY_POLICY, "default-src 'none'; style-src 'unsafe-inline'; img-src data:")];
    (policy, Html(page::render(&board.status(), &history)))
}
