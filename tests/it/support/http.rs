//! HTTP from tests that are not async.

use std::sync::{Arc, LazyLock};

use axum::{
    Router,
    body::Bytes,
    extract::DefaultBodyLimit,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::IntoResponse,
};
use tokio::{net::TcpListener, runtime::Runtime};

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    Runtime::new().unwrap()
});

pub struct Request {
    pub method: String,
    /// With the query.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

pub fn request(method: &str, url: &str, headers: &[(&str, &str)], body: Vec<u8>) -> (u16, String) {
    static CLIENT: LazyLock<reqwest::Client> =
        LazyLock::new(|| reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).build().unwrap());
    RUNTIME.block_on(async {
        let request = CLIENT.request(method.parse().unwrap(), url).body(body);
        let reply = headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, *value))
            .send()
            .await
            .unwrap();
        (reply.status().as_u16(), reply.text().await.unwrap())
    })
}

/// Serves on loopback until the process ends, and returns the address. The handler may block.
pub fn serve(handler: impl Fn(Request) -> (u16, String) + Send + Sync + 'static) -> String {
    serve_with(&[], handler)
}

pub fn serve_with<Body: IntoResponse + Send + 'static>(
    headers: &'static [(&str, &str)],
    handler: impl Fn(Request) -> (u16, Body) + Send + Sync + 'static,
) -> String {
    let (listener, handler) =
        (RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap(), Arc::new(handler));
    let address = format!("http://{}", listener.local_addr().unwrap());
    let answer = move |method: Method, uri: Uri, sent: HeaderMap, body: Bytes| async move {
        let request = Request { method: method.to_string(), path: uri.to_string(), headers: sent, body };
        let (status, body) = tokio::task::spawn_blocking(move || handler(request)).await.unwrap();
        (StatusCode::from_u16(status).unwrap(), axum::response::AppendHeaders(headers.iter().copied()), body)
    };
    RUNTIME.spawn(
        axum::serve(listener, Router::new().fallback(answer).layer(DefaultBodyLimit::disable()))
            .into_future(),
    );
    address
}
