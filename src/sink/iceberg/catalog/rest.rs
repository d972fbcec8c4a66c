//! The Iceberg REST protocol, which Glue and S3 Tables also speak.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use async_trait::async_trait;
use iceberg::{
    TableIdent, TableRequirement,
    spec::{MAIN_BRANCH, TableMetadata, TableMetadataBuildResult},
};
use iceberg_catalog_rest::{CommitTableRequest, StorageCredential};
use reqwest::{Client, Method, StatusCode, Url};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{Catalog, Loaded, NewTable, NotApplied, auth::Auth, new_location};
use crate::{
    config::{Flavor, RestConfig},
    model::{Stop, TableName},
    platform::aws::Aws,
};

pub struct Rest {
    config: RestConfig,
    url: Url,
    client: Client,
    auth: Auth,
    /// The address of `namespaces`, and the catalog's storage defaults.
    session: OnceCell<(Url, HashMap<String, String>)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct TableReply {
    metadata: TableMetadata,
    metadata_location: Option<String>,
    config: Option<HashMap<String, String>>,
    storage_credentials: Option<Vec<StorageCredential>>,
}

impl Rest {
    pub async fn new(config: &RestConfig, aws: &Aws) -> Result<Self> {
        let url = match (&config.url, &config.signing_name) {
            (Some(url), _) => url.clone(),
            (None, service) => match aws.config().await?.endpoint_url() {
                Some(endpoint) => format!("{}/iceberg", endpoint.trim_end_matches('/')),
                None => format!(
                    "https://{}.{}.amazonaws.com/iceberg",
                    service.as_deref().unwrap_or_default(),
                    aws.region().await?
                ),
            },
        };
        let url = Url::parse(&url).ok().filter(|url| url.scheme().starts_with("http"));
        let url = url.ok_or(Stop::Usage(
            "sink.url: expected an address that starts with https:// or http://".into(),
        ))?;
        let client = Client::builder()
            .connect_timeout(Duration::from_secs(5))
            .timeout(Duration::from_secs(60))
            .build()?;
        let auth = Auth::new(config, aws, &client, join(&url, &["v1", "oauth", "tokens"]));
        Ok(Self { config: config.clone(), url, client, auth, session: OnceCell::new() })
    }

    async fn session(&self) -> Result<&(Url, HashMap<String, String>)> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Reply {
            defaults: HashMap<String, String>,
            overrides: HashMap<String, String>,
        }
        let fetch = || async {
            let mut url = join(&self.url, &["v1", "config"]);
            if let Some(warehouse) = &self.config.warehouse {
                url.query_pairs_mut().append_pair("warehouse", warehouse);
            }
            let reply = self.call(Method::GET, url, None).await?;
            let Reply { mut defaults, overrides } =
                reply.context("the catalog knows no such sink.url or sink.warehouse")?;
            defaults.extend(overrides);
            let warehouse = self.config.warehouse.as_deref().unwrap_or_default();
            // The prefix arrives already encoded.
            let prefix = defaults.remove("prefix").unwrap_or_else(|| match self.config.flavor {
                Flavor::Plain => String::new(),
                Flavor::Glue => format!("catalogs/{warehouse}"),
                Flavor::S3Tables => url::form_urlencoded::byte_serialize(warehouse.as_bytes()).collect(),
            });
            let root = Url::parse(&format!("{}/{}", join(&self.url, &["v1"]), prefix.trim_matches('/')))?;
            Ok((join(&root, &["namespaces"]), defaults))
        };
        self.session.get_or_try_init(fetch).await
    }

    async fn table_url(&self, name: &TableName) -> Result<Url> {
        Ok(join(&self.session().await?.0, &[&name.schema, "tables", &name.table]))
    }

    /// None for 404.
    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        url: Url,
        body: Option<Value>,
    ) -> Result<Option<T>> {
        let what = format!("{method} {}", url.path());
        let mut request = self.client.request(method, url);
        if self.config.flavor == Flavor::Plain {
            request = request.header("X-Iceberg-Access-Delegation", "vended-credentials");
        }
        let request = body.iter().fold(request, |request, body| request.json(body)).build()?;
        let mut renewed = false;
        let reply = loop {
            let mut attempt = request.try_clone().context("the request is in memory")?;
            self.auth.sign(&mut attempt).await?;
            let reply = self.client.execute(attempt).await.map_err(reqwest::Error::without_url);
            let reply = reply.with_context(|| format!("cannot reach the catalog for {what}"))?;
            // 419 is the protocol's own "token expired".
            if !matches!(reply.status().as_u16(), 401 | 419) || std::mem::replace(&mut renewed, true) {
                break reply;
            }
            self.auth.forget_token().await;
        };
        let (status, bytes) =
            (reply.status(), reply.bytes().await.context("the catalog's reply was cut off")?);
        if status.is_success() {
            return serde_json::from_slice(&bytes)
                .map(Some)
                .with_context(|| format!("cannot read the reply to {what}"));
        }
        if status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let reply: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let message = reply["error"]["message"].as_str().or(reply["message"].as_str()).unwrap_or_default();
        Err(anyhow!(Refused(status)).context(format!("the catalog refused {what}: {message}")))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refused(StatusCode);

fn unless_it_exists(outcome: Result<Option<Value>>) -> Result<()> {
    match outcome {
        Ok(None) => bail!("the catalog answered 404 to a request to create"),
        Err(error)
            if error.downcast_ref::<Refused>().is_none_or(|refused| refused.0 != StatusCode::CONFLICT) =>
        {
            Err(error)
        }
        _ => Ok(()),
    }
}

fn join(base: &Url, segments: &[&str]) -> Url {
    let mut url = base.clone();
    url.path_segments_mut().expect("an http address has a path").pop_if_empty().extend(segments);
    url
}

#[async_trait]
impl Catalog for Rest {
    async fn load(&self, name: &TableName) -> Result<Option<Loaded>> {
        let Some(reply): Option<TableReply> =
            self.call(Method::GET, self.table_url(name).await?, None).await?
        else {
            return Ok(None);
        };
        let mut storage = self.session().await?.1.clone();
        storage.extend(reply.config.unwrap_or_default());
        let folder = format!("{}/", reply.metadata.location());
        let credentials =
            reply.storage_credentials.into_iter().flatten().filter(|c| folder.starts_with(&c.prefix));
        storage.extend(credentials.max_by_key(|c| c.prefix.len()).into_iter().flat_map(|c| c.config));
        Ok(Some(Loaded { metadata: Arc::new(reply.metadata), location: reply.metadata_location, storage }))
    }

    async fn create(&self, name: &TableName, mut new: NewTable) -> Result<()> {
        let namespaces = &self.session().await?.0;
        // Asking first lets a role use a namespace that it may not create.
        if self.call::<Value>(Method::GET, join(namespaces, &[&name.schema]), None).await?.is_none() {
            let body = json!({"namespace": [name.schema], "properties": {}});
            unless_it_exists(self.call(Method::POST, namespaces.clone(), Some(body)).await)?;
        }
        new.properties.insert("format-version".into(), "2".into());
        let mut body = json!({
            "name": name.table, "schema": new.schema, "partition-spec": new.spec.with_spec_id(0),
            "stage-create": false, "properties": new.properties,
        });
        if let Some(root) = &self.config.location {
            body["location"] = new_location(root, name).into();
        }
        unless_it_exists(
            self.call(Method::POST, join(namespaces, &[&name.schema, "tables"]), Some(body)).await,
        )
    }

    async fn swap(&self, name: &TableName, base: &Loaded, next: TableMetadataBuildResult) -> Result<Loaded> {
        let known = &base.metadata;
        let request = CommitTableRequest {
            identifier: Some(TableIdent::from_strs([&name.schema, &name.table])?),
            requirements: vec![
                TableRequirement::UuidMatch { uuid: known.uuid() },
                TableRequirement::RefSnapshotIdMatch {
                    r#ref: MAIN_BRANCH.into(),
                    snapshot_id: known.current_snapshot_id(),
                },
                TableRequirement::CurrentSchemaIdMatch { current_schema_id: known.current_schema_id() },
            ],
            updates: next.changes,
        };
        let reply =
            self.call(Method::POST, self.table_url(name).await?, Some(serde_json::to_value(request)?)).await;
        // Not 409, which may answer a proxy's retry of a commit that did happen.
        let is_definite = |error: &anyhow::Error| {
            error.downcast_ref::<Refused>().is_some_and(|refused| matches!(refused.0.as_u16(), 401 | 403))
        };
        let reply =
            reply.map_err(|error| if is_definite(&error) { error.context(NotApplied) } else { error })?;
        let reply: TableReply = reply.context("the table has been dropped")?;
        Ok(Loaded {
            metadata: Arc::new(reply.metadata),
            location: reply.metadata_location,
            storage: base.storage.clone(),
        })
    }
}
