//! Serves the stand-ins on loopback, at the cloud's distance, and counts what they are asked.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, Method, Uri},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use tokio::net::TcpSocket;

use super::{catalog::Catalog, s3::Objects};
use crate::http::RUNTIME;

const S3_LATENCY: Duration = Duration::from_millis(30);
const CATALOG_LATENCY: Duration = Duration::from_millis(150);

#[derive(Clone)]
pub struct Cloud {
    pub address: String,
    inside: Arc<Mutex<Inside>>,
}

#[derive(Default)]
pub struct Inside {
    pub objects: Objects,
    pub catalog: Catalog,
    /// By "BUCKET KIND" or "catalog METHOD".
    pub requests: BTreeMap<String, usize>,
    /// No latency, for checking the result.
    pub is_near: bool,
}

impl Cloud {
    pub fn start() -> Self {
        let _runtime = RUNTIME.enter();
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        // Hundreds connect at once, and one that finds the queue full waits a second.
        let listener = socket.listen(4096).unwrap();
        let cloud =
            Self { address: format!("http://{}", listener.local_addr().unwrap()), inside: Arc::default() };
        let routes =
            Router::new().fallback(answer).layer(DefaultBodyLimit::disable()).with_state(cloud.clone());
        RUNTIME.spawn(
            axum::serve(listener.tap_io(|stream| stream.set_nodelay(true).unwrap()), routes).into_future(),
        );
        cloud
    }

    pub fn lock(&self) -> MutexGuard<'_, Inside> {
        self.inside.lock().unwrap()
    }
}

async fn answer(
    State(cloud): State<Cloud>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let path = &uri.path()[1..];
    let steps: Vec<_> = path.split('/').collect();
    let query: BTreeMap<_, _> =
        url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
    let (service, latency) =
        if steps[0] == "v1" { ("catalog", CATALOG_LATENCY) } else { (steps[0], S3_LATENCY) };
    if !cloud.lock().is_near {
        tokio::time::sleep(latency).await;
    }
    let kind = match method.as_str() {
        _ if query.contains_key("list-type") => "LIST",
        _ if query.contains_key("delete") => "DELETE",
        other => other,
    };
    let Inside { objects, catalog, requests, .. } = &mut *cloud.lock();
    *requests.entry(format!("{service} {kind}")).or_default() += 1;
    let json = || serde_json::from_slice(&body).unwrap();
    match (kind, &steps[..]) {
        ("GET", ["v1", "config"]) => r#"{"defaults":{},"overrides":{}}"#.into_response(),
        ("GET", ["v1", "namespaces", _]) => "{}".into_response(),
        ("POST", ["v1", "namespaces", _, "tables"]) => catalog.create(&json()),
        ("GET", ["v1", .., name]) => catalog.load(name, query.contains_key("snapshots")),
        ("POST", ["v1", .., name]) => catalog.commit(name, &json()),
        ("LIST", _) => objects.list(service, &query),
        ("DELETE", _) => objects.delete(service, &body),
        ("PUT", _) => objects.put(path, &headers, &body),
        ("GET" | "HEAD", _) => objects.get(path, &headers),
        _ => panic!("the stand-in does not know {method} {uri}"),
    }
}
