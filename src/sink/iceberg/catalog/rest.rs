//! The Iceberg REST protocol, which Glue and S3 Tables also speak.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use async_trait::async_trait;
use backon::Retryable;
use bytes::Bytes;
use iceberg::{
    TableIdent, TableRequirement, TableUpdate,
    spec::{MAIN_BRANCH, TableMetadata, TableMetadataBuildResult},
};
use iceberg_catalog_rest::{CommitTableRequest, StorageCredential};
use reqwest::{Client, Request, StatusCode, Url};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Catalog, Loaded, NewTable, NotApplied, auth::Auth, calls::Operation, new_location};
use crate::{
    config::{Flavor, RestConfig},
    model::{Stop, TableName},
    platform::{
        aws::{Aws, Call},
        backoff,
    },
};

const RETRIES: usize = 3;

pub struct Rest {
    config: RestConfig,
    url: Url,
    client: Client,
    auth: Auth,
    /// The address of `namespaces`, and the catalog's storage defaults.
    /// Catalog calls are only ever in streams that are read to their end.
    #[expect(clippy::disallowed_types)]
    session: tokio::sync::OnceCell<(Url, HashMap<String, String>)>,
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
        Ok(Self { config: config.clone(), url, client, auth, session: Default::default() })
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
            let reply = self.call(Operation::Config, url, None).await?;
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

    async fn update(&self, name: &TableName, base: &Loaded, updates: Vec<TableUpdate>) -> Result<Loaded> {
        let request = CommitTableRequest {
            identifier: Some(TableIdent::from_strs([&name.schema, &name.table])?),
            requirements: requirements(&base.metadata, &updates),
            updates,
        };
        let (url, body) = (self.table_url(name).await?, serde_json::to_value(request)?);
        let reply = self.call(Operation::UpdateTable, url, Some(body)).await?;
        let reply: TableReply = reply.context("the table has been dropped")?;
        Ok(Loaded { metadata: Arc::new(reply.metadata), location: reply.metadata_location, ..base.clone() })
    }

    /// None for 404. Every call may be repeated: a commit asserts the snapshot that it was planned on.
    async fn call<T: DeserializeOwned>(
        &self,
        operation: Operation,
        url: Url,
        body: Option<Value>,
    ) -> Result<Option<T>> {
        let what = format!("{} {}", operation.method(), url.path());
        let mut request = self.client.request(operation.method(), url);
        if self.config.vended_credentials {
            request = request.header("X-Iceberg-Access-Delegation", "vended-credentials");
        }
        let request = body.iter().fold(request, |request, body| request.json(body)).build()?;
        let mut is_repeat = false;
        let outcome = (|| self.send(&request, &what))
            .retry(backoff().take(RETRIES))
            .when(is_passing)
            .notify(|error, _| {
                is_repeat = true;
                tracing::warn!("{error:#}; trying again");
            })
            .await;
        match outcome {
            Ok(bytes) if bytes.is_empty() => Ok(Some(serde_json::from_str("null")?)),
            Ok(bytes) => {
                serde_json::from_slice(&bytes).with_context(|| format!("cannot read the reply to {what}"))
            }
            Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => Ok(None),
            Err(mut error)
                if matches!(status_of(&error), Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) =>
            {
                // An earlier attempt may have got through. So may one that is answered 409, by a proxy's retry.
                if matches!(operation, Operation::UpdateTable) && !is_repeat {
                    error = error.context(NotApplied);
                }
                let warehouse = self.config.warehouse.as_deref().unwrap_or_default();
                Err(match operation.iam_actions(&self.config) {
                    Some(actions) => error.context(Call::new(actions, &format!("catalog {warehouse}"))),
                    None => error,
                })
            }
            Err(error) => Err(error),
        }
    }

    async fn send(&self, request: &Request, what: &str) -> Result<Bytes> {
        let mut has_new_token = false;
        let reply = loop {
            let mut attempt = request.try_clone().context("the request is in memory")?;
            self.auth.sign(&mut attempt).await?;
            let sent = attempt.headers().clone();
            let reply = self.client.execute(attempt).await.map_err(reqwest::Error::without_url);
            let reply = reply.with_context(|| format!("cannot reach the catalog for {what}"))?;
            // 419 is the protocol's own "token expired".
            if !matches!(reply.status().as_u16(), 401 | 419) || has_new_token {
                break reply;
            }
            self.auth.replace_token(&sent);
            has_new_token = true;
        };
        let status = reply.status();
        let bytes = reply.bytes().await.map_err(reqwest::Error::without_url);
        let bytes = bytes.context("the catalog's reply was cut off")?;
        if status.is_success() {
            return Ok(bytes);
        }
        let reply: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let message = reply["error"]["message"].as_str().or(reply["message"].as_str()).unwrap_or_default();
        // After its first line, AWS's answer to a bad signature quotes the request's session token.
        let message = message.lines().next().unwrap_or_default();
        let advice = match status == StatusCode::BAD_REQUEST && message.to_lowercase().contains("credential")
        {
            true if self.config.vended_credentials => {
                " (if it cannot vend credentials, set sink.vended_credentials = false)"
            }
            _ => "",
        };
        Err(anyhow!(Refused(status)).context(format!("the catalog refused {what}: {message}{advice}")))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refused(StatusCode);

fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refused>().map(|refused| refused.0)
}

fn is_passing(error: &anyhow::Error) -> bool {
    match status_of(error) {
        Some(status) => matches!(status.as_u16(), 408 | 429 | 500 | 502..=504),
        None => error.is::<reqwest::Error>(),
    }
}

fn unless_it_exists(outcome: Result<Option<Value>>) -> Result<()> {
    match outcome {
        Ok(None) => bail!("the catalog answered 404 to a request to create"),
        Err(error) if status_of(&error) != Some(StatusCode::CONFLICT) => Err(error),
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
            self.call(Operation::LoadTable, self.table_url(name).await?, None).await?
        else {
            return Ok(None);
        };
        let mut storage = self.session().await?.1.clone();
        storage.extend(reply.config.unwrap_or_default());
        let folder = format!("{}/", reply.metadata.location());
        let credentials =
            reply.storage_credentials.into_iter().flatten().filter(|c| folder.starts_with(&c.prefix));
        storage.extend(credentials.max_by_key(|c| c.prefix.len()).into_iter().flat_map(|c| c.config));
        if self.config.flavor == Flavor::Plain && !self.config.vended_credentials {
            storage.remove("s3.access-key-id");
        }
        let (metadata, location) = (Arc::new(reply.metadata), reply.metadata_location);
        Ok(Some(Loaded { metadata, location, storage, warehouse: None }))
    }

    async fn create_namespace(&self, name: &str) -> Result<()> {
        let (url, body) = (self.session().await?.0.clone(), json!({"namespace": [name], "properties": {}}));
        unless_it_exists(self.call(Operation::CreateNamespace, url, Some(body)).await)
    }

    async fn create(&self, name: &TableName, mut new: NewTable) -> Result<()> {
        let namespaces = &self.session().await?.0;
        // Asking first lets a role use a namespace that it may not create.
        if self
            .call::<Value>(Operation::LoadNamespace, join(namespaces, &[&name.schema]), None)
            .await?
            .is_none()
        {
            self.create_namespace(&name.schema).await?;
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
            self.call(Operation::CreateTable, join(namespaces, &[&name.schema, "tables"]), Some(body)).await,
        )
    }

    async fn swap(&self, name: &TableName, base: &Loaded, next: TableMetadataBuildResult) -> Result<Loaded> {
        let updates =
            next.changes.into_iter().filter_map(|update| for_java(update, &base.metadata, &next.metadata));
        self.update(name, base, updates.collect()).await
    }

    async fn expire(&self, name: &TableName, base: &Loaded, snapshots: &[i64]) -> Result<Loaded> {
        // Before Iceberg 1.9, one update removes exactly one snapshot.
        let updates = snapshots.iter().map(|&id| TableUpdate::RemoveSnapshots { snapshot_ids: vec![id] });
        self.update(name, base, updates.collect()).await
    }

    async fn drop_table(&self, name: &TableName) -> Result<()> {
        let mut url = self.table_url(name).await?;
        // S3 Tables insists on a purge, and Glue refuses one.
        if self.config.is_s3_tables() {
            url.set_query(Some("purgeRequested=true"));
        }
        self.call::<Value>(Operation::DropTable, url, None).await.map(drop)
    }
}

fn requirements(base: &TableMetadata, changes: &[TableUpdate]) -> Vec<TableRequirement> {
    let mut all = vec![
        TableRequirement::UuidMatch { uuid: base.uuid() },
        TableRequirement::RefSnapshotIdMatch {
            r#ref: MAIN_BRANCH.into(),
            snapshot_id: base.current_snapshot_id(),
        },
        TableRequirement::CurrentSchemaIdMatch { current_schema_id: base.current_schema_id() },
    ];
    // We chose the new fields' ids, so nobody may have taken them since.
    if changes.iter().any(|change| matches!(change, TableUpdate::AddSpec { .. })) {
        let last_assigned_partition_id = base.last_partition_id();
        all.push(TableRequirement::LastAssignedPartitionIdMatch { last_assigned_partition_id });
    }
    all
}

/// A table that goes back to an earlier spec or schema adds none in a Java server's eyes, which then
/// refuses to choose "the last one added". So such a one is chosen by its id.
fn for_java(update: TableUpdate, base: &TableMetadata, next: &TableMetadata) -> Option<TableUpdate> {
    let (spec_id, schema_id) = (next.default_partition_spec_id(), next.current_schema_id());
    let is_known_spec = base.partition_spec_by_id(spec_id).is_some();
    let is_known_schema = base.schema_by_id(schema_id).is_some();
    match update {
        TableUpdate::AddSpec { .. } if is_known_spec => None,
        TableUpdate::SetDefaultSpec { .. } if is_known_spec => Some(TableUpdate::SetDefaultSpec { spec_id }),
        TableUpdate::AddSchema { .. } if is_known_schema => None,
        TableUpdate::SetCurrentSchema { .. } if is_known_schema => {
            Some(TableUpdate::SetCurrentSchema { schema_id })
        }
        other => Some(other),
    }
}
