//! The Iceberg REST protocol, which Glue and S3 Tables also speak.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use iceberg::{
    TableIdent, TableRequirement, TableUpdate,
    spec::{MAIN_BRANCH, TableMetadata, TableMetadataBuildResult},
};
use reqwest::{StatusCode, Url};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    Catalog, Loaded, NewTable,
    calls::Operation,
    document::Document,
    new_location,
    transport::{Transport, status_of},
};
use crate::{
    config::{Flavor, RestConfig},
    model::{Stop, TableName},
    platform::aws::Aws,
};

pub struct Rest {
    config: RestConfig,
    url: Url,
    transport: Transport,
    /// The address of `namespaces`, and the catalog's storage defaults.
    /// Catalog calls are only ever in streams that are read to their end.
    #[expect(clippy::disallowed_types)]
    session: tokio::sync::OnceCell<(Url, HashMap<String, String>)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct TableReply<'a> {
    #[serde(borrow)]
    metadata: Document<'a>,
    metadata_location: Option<String>,
    config: Option<HashMap<String, String>>,
    storage_credentials: Option<Vec<StorageCredential>>,
}

#[derive(Deserialize)]
struct StorageCredential {
    prefix: String,
    config: HashMap<String, String>,
}

fn read_table(json: &[u8]) -> Result<Loaded> {
    let reply: TableReply = serde_json::from_slice(json)?;
    let (metadata, history) = reply.metadata.read()?;
    let mut storage = reply.config.unwrap_or_default();
    let folder = format!("{}/", metadata.location());
    let credentials =
        reply.storage_credentials.into_iter().flatten().filter(|c| folder.starts_with(&c.prefix));
    storage.extend(credentials.max_by_key(|c| c.prefix.len()).into_iter().flat_map(|c| c.config));
    Ok(Loaded {
        metadata: Arc::new(metadata),
        history: Some(Arc::new(history)),
        location: reply.metadata_location,
        storage,
        warehouse: None,
    })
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
        let transport = Transport::new(config, aws, join(&url, &["v1", "oauth", "tokens"]))?;
        Ok(Self { config: config.clone(), url, transport, session: Default::default() })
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

    async fn load_from(&self, url: Url) -> Result<Option<Loaded>> {
        let Some(loaded) = self.transport.call(Operation::LoadTable, url, None, read_table).await? else {
            return Ok(None);
        };
        let mut storage = self.session().await?.1.clone();
        storage.extend(loaded.storage);
        if self.config.flavor == Flavor::Plain && !self.config.vended_credentials {
            storage.remove("s3.access-key-id");
        }
        Ok(Some(Loaded { storage, ..loaded }))
    }

    async fn call<T: DeserializeOwned + Send + 'static>(
        &self,
        operation: Operation,
        url: Url,
        body: Option<Value>,
    ) -> Result<Option<T>> {
        let read = |json: &[u8]| Ok(serde_json::from_slice(if json.is_empty() { b"null" } else { json })?);
        self.transport.call(operation, url, body, read).await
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
        let mut url = self.table_url(name).await?;
        url.set_query(Some("snapshots=refs"));
        Ok(self.load_from(url).await?.map(|loaded| Loaded { history: None, ..loaded }))
    }

    async fn load_with_history(&self, name: &TableName) -> Result<Option<Loaded>> {
        self.load_from(self.table_url(name).await?).await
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
        new.properties.insert("format-version".into(), (new.format as u8).to_string());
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

    async fn swap(
        &self,
        name: &TableName,
        base: &Loaded,
        next: TableMetadataBuildResult,
        expired: &[i64],
    ) -> Result<Loaded> {
        let changes =
            next.changes.into_iter().filter_map(|update| for_java(update, &base.metadata, &next.metadata));
        // Before Iceberg 1.9, one update removes exactly one snapshot.
        let removals = expired.iter().map(|&id| TableUpdate::RemoveSnapshots { snapshot_ids: vec![id] });
        let updates: Vec<_> = changes.chain(removals).collect();
        let body = json!({
            "identifier": TableIdent::from_strs([&name.schema, &name.table])?,
            "requirements": requirements(&base.metadata, &updates),
            "updates": updates,
        });
        let url = self.table_url(name).await?;
        let reply = self.transport.call(Operation::UpdateTable, url, Some(body), read_table).await?;
        let loaded = reply.context("the table has been dropped")?;
        Ok(Loaded { storage: base.storage.clone(), ..loaded })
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

/// A table that goes back to an earlier spec, schema or order adds none in a Java server's eyes, which then
/// refuses to choose "the last one added". So such a one is chosen by its id.
fn for_java(update: TableUpdate, base: &TableMetadata, next: &TableMetadata) -> Option<TableUpdate> {
    let (spec_id, schema_id) = (next.default_partition_spec_id(), next.current_schema_id());
    let is_known_spec = base.partition_spec_by_id(spec_id).is_some();
    let is_known_schema = base.schema_by_id(schema_id).is_some();
    let sort_order_id = next.default_sort_order_id();
    let is_known_order = base.sort_order_by_id(sort_order_id).is_some();
    match update {
        TableUpdate::AddSortOrder { .. } if is_known_order => None,
        TableUpdate::SetDefaultSortOrder { .. } if is_known_order => {
            Some(TableUpdate::SetDefaultSortOrder { sort_order_id })
        }
        TableUpdate::AddSpec { .. } if is_known_spec => None,
        TableUpdate::SetDefaultSpec { .. } if is_known_spec => Some(TableUpdate::SetDefaultSpec { spec_id }),
        TableUpdate::AddSchema { .. } if is_known_schema => None,
        TableUpdate::SetCurrentSchema { .. } if is_known_schema => {
            Some(TableUpdate::SetCurrentSchema { schema_id })
        }
        other => Some(other),
    }
}
