//! The HTTP client under `object_store`. It shares connections between tables, and counts requests.
//!
//! It also cuts S3's error replies down to their code and message. The rest can quote the request, its
//! session token included, and `object_store` puts the whole reply into errors that get logged.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Mutex,
};

use async_trait::async_trait;
use object_store::{
    ClientConfigKey, ClientOptions,
    client::{
        HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
    },
};

use super::bill;

/// With the service that its requests are counted under.
#[derive(Debug)]
pub struct Connector(pub &'static str);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        // By the only option that we vary. Each client loads every root certificate.
        static CLIENTS: Mutex<BTreeMap<Option<String>, HttpClient>> = Mutex::new(BTreeMap::new());
        let mut clients = CLIENTS.lock().expect("no panic");
        let shared = match clients.entry(options.get_config_value(&ClientConfigKey::AllowHttp)) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(ReqwestConnector::default().connect(options)?).clone(),
        };
        Ok(HttpClient::new(Client { shared, service: self.0 }))
    }
}

#[derive(Debug)]
struct Client {
    shared: HttpClient,
    service: &'static str,
}

#[async_trait]
impl HttpService for Client {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        bill::count(self.service, kind(&request));
        let reply = self.shared.execute(request).await?;
        if reply.status().is_success() {
            return Ok(reply);
        }
        let (head, body) = reply.into_parts();
        let body = body.bytes().await?;
        let text = String::from_utf8_lossy(&body);
        let kept: Vec<_> = ["Code", "Message"].iter().filter_map(|name| element(&text, name)).collect();
        Ok(HttpResponse::from_parts(head, kept.join(": ").into()))
    }
}

fn kind(request: &HttpRequest) -> &'static str {
    let query = request.uri().query().unwrap_or_default();
    match request.method().as_str() {
        "GET" if query.contains("list-type=") => "list",
        "GET" => "get",
        "HEAD" => "head",
        "DELETE" => "delete",
        "POST" if query.starts_with("delete") => "delete",
        _ => "put",
    }
}

fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = xml.split_once(&format!("<{name}>"))?;
    rest.split('<').next()
}
