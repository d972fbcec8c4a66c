//! Proves who we are to a REST catalog: a bearer token, OAuth2 client credentials, or SigV4.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use aws_sigv4::{
    http_request::{PayloadChecksumKind, SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4,
};
use reqwest::{
    Client, Request, RequestBuilder, Url,
    header::{AUTHORIZATION, HeaderMap, HeaderValue},
};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::{
    config::{OAuthConfig, RestConfig},
    platform::{
        aws::Aws,
        renewing::{Issued, Renewing},
    },
};

pub enum Auth {
    None,
    Token(SecretString),
    ClientCredentials(Renewing<HeaderValue>),
    SigV4 { service: String, aws: Aws },
}

impl Auth {
    pub fn new(config: &RestConfig, aws: &Aws, client: &Client, default_oauth_url: Url) -> Self {
        match (&config.signing_name, &config.oauth, &config.token) {
            (Some(service), ..) => Self::SigV4 { service: service.clone(), aws: aws.clone() },
            (_, Some(oauth), _) => {
                let url = oauth.url.clone().unwrap_or(default_oauth_url.into());
                let (oauth, client) = (oauth.clone(), client.clone());
                Self::ClientCredentials(Renewing::start(move || new_token(oauth.clone(), client.post(&url))))
            }
            (.., Some(token)) => Self::Token(token.clone()),
            _ => Self::None,
        }
    }

    pub async fn sign(&self, request: &mut Request) -> Result<()> {
        let header = match self {
            Self::None => return Ok(()),
            Self::SigV4 { service, aws } => return sign_for_aws(request, service, aws).await,
            Self::Token(token) => bearer(token)?,
            Self::ClientCredentials(token) => token.get().await.context("cannot get an OAuth2 token")?,
        };
        request.headers_mut().insert(AUTHORIZATION, header);
        Ok(())
    }

    /// The catalog has refused the token in these headers.
    pub fn replace_token(&self, sent: &HeaderMap) {
        if let Self::ClientCredentials(token) = self {
            token.replace(|current| sent.get(AUTHORIZATION) == Some(current));
        }
    }
}

fn bearer(token: &SecretString) -> Result<HeaderValue> {
    let mut header = HeaderValue::try_from(format!("Bearer {}", token.expose_secret().trim()))?;
    header.set_sensitive(true);
    Ok(header)
}

async fn new_token(config: OAuthConfig, request: RequestBuilder) -> Result<Issued<HeaderValue>> {
    #[derive(Deserialize)]
    struct Reply {
        access_token: SecretString,
        expires_in: Option<u32>,
    }
    let form = [
        ("grant_type", "client_credentials"),
        ("client_id", &config.client_id),
        ("client_secret", config.client_secret.expose_secret()),
        ("scope", &config.scope),
    ];
    let reply = async { request.form(&form).send().await?.error_for_status()?.json().await };
    let reply: Reply = reply.await.map_err(reqwest::Error::without_url)?;
    let lifetime = Duration::from_secs(reply.expires_in.unwrap_or(3600).into());
    Ok(Issued { value: bearer(&reply.access_token)?, lifetime: Some(lifetime) })
}

async fn sign_for_aws(request: &mut Request, service: &str, aws: &Aws) -> Result<()> {
    let (identity, region) = (aws.credentials().await?.into(), aws.region().await?);
    let mut settings = SigningSettings::default();
    settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
    let parameters = v4::SigningParams::builder().identity(&identity).region(&region).name(service);
    let parameters = parameters.time(SystemTime::now()).settings(settings).build()?.into();
    let body = SignableBody::Bytes(request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default());
    let signable =
        SignableRequest::new(request.method().as_str(), request.url().as_str(), std::iter::empty(), body)?;
    for header in sign(signable, &parameters)?.into_parts().0.into_parts().0 {
        request.headers_mut().insert(header.name(), header.value().try_into()?);
    }
    Ok(())
}
