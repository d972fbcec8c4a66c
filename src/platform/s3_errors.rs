//! Cuts S3's error replies down to their code and message. The rest can quote the request, its
//! session token included, and `object_store` puts the whole reply into errors that get logged.

use async_trait::async_trait;
use object_store::{
    ClientOptions,
    client::{
        HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
    },
};

#[derive(Debug)]
pub struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Shortening(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct Shortening(HttpClient);

#[async_trait]
impl HttpService for Shortening {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let reply = self.0.execute(request).await?;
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

fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = xml.split_once(&format!("<{name}>"))?;
    rest.split('<').next()
}
