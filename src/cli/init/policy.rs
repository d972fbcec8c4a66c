//! The least that a worker's IAM role needs for a configuration.

use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::{
    config::{CatalogConfig, Config, Flavor, KinesisConfig, RestConfig, SinkConfig, SourceConfig},
    database::dsql_region,
    platform::objects::Location,
};

const READ: &[&str] = &["GetObject"];
const WRITE: &[&str] = &["GetObject", "PutObject", "DeleteObject", "AbortMultipartUpload"];

struct Policy {
    statements: Vec<Value>,
    /// `REGION:ACCOUNT`, with a star for what the settings do not say.
    scope: String,
}

pub fn for_config(config: &Config) -> Value {
    let from_arn = match &config.source {
        SourceConfig::Kinesis(kinesis) if kinesis.role_arn.is_none() => {
            kinesis.stream.split(':').collect::<Vec<_>>().get(3..5).map(|parts| parts.join(":"))
        }
        _ => None,
    };
    let region = std::env::var("AWS_REGION").unwrap_or("*".into());
    let mut policy = Policy { statements: Vec::new(), scope: from_arn.unwrap_or(format!("{region}:*")) };
    match &config.source {
        SourceConfig::Files(location) => policy.prefix("Archive", location, READ),
        SourceConfig::Kinesis(KinesisConfig { role_arn: Some(role), .. }) => {
            policy.allow("AssumeSourceRole", "sts", &["AssumeRole"], &[role])
        }
        SourceConfig::Kinesis(kinesis) => policy.kinesis(kinesis),
    }
    if let Some((cluster, stream)) = &config.upstream {
        policy.allow(
            "UpstreamHealth",
            "dsql",
            &["GetStream"],
            &[&policy.arn("dsql", &format!("cluster/{cluster}/stream/{stream}"))],
        );
    }
    if let Some(url) =
        config.database.as_ref().and_then(|database| url::Url::parse(database.url.expose_secret()).ok())
        && let Some((host, region)) = url.host_str().and_then(|host| Some((host, dsql_region(host)?)))
    {
        let action = if url.username() == "admin" { "DbConnectAdmin" } else { "DbConnect" };
        let (account, cluster) =
            (policy.scope.rsplit(':').next().unwrap_or("*"), host.split('.').next().unwrap_or(host));
        policy.allow(
            "ReadDatabase",
            "dsql",
            &[action],
            &[&format!("arn:aws:dsql:{region}:{account}:cluster/{cluster}")],
        );
    }
    policy.prefix("State", &config.state, WRITE);
    policy.sink(&config.sink);
    json!({"Version": "2012-10-17", "Statement": policy.statements})
}

impl Policy {
    fn arn(&self, service: &str, resource: &str) -> String {
        format!("arn:aws:{service}:{}:{resource}", self.scope)
    }

    fn allow(&mut self, id: &str, service: &str, actions: &[&str], resources: &[&str]) {
        let actions: Vec<_> = actions.iter().map(|action| format!("{service}:{action}")).collect();
        self.statements.push(json!({"Sid": id, "Effect": "Allow", "Action": actions, "Resource": resources}));
    }

    fn prefix(&mut self, id: &str, location: &Location, actions: &[&str]) {
        let Location::S3 { bucket, prefix } = location else { return };
        let pattern = if prefix.is_empty() { "*".into() } else { format!("{prefix}/*") };
        self.allow(&format!("{id}Objects"), "s3", actions, &[&format!("arn:aws:s3:::{bucket}/{pattern}")]);
        // Not narrowed to the prefix: without this, S3 answers 403 rather than 404 for a missing object.
        self.allow(&format!("{id}Listing"), "s3", &["ListBucket"], &[&format!("arn:aws:s3:::{bucket}")]);
    }

    fn kinesis(&mut self, config: &KinesisConfig) {
        let stream = if config.stream.starts_with("arn:") {
            config.stream.clone()
        } else {
            self.arn("kinesis", &format!("stream/{}", config.stream))
        };
        self.allow(
            "ReadStream",
            "kinesis",
            &["DescribeStreamSummary", "ListShards", "GetShardIterator", "GetRecords"],
            &[&stream],
        );
        if let Some(consumer) = &config.consumer {
            let actions = ["RegisterStreamConsumer", "DescribeStreamConsumer", "SubscribeToShard"];
            self.allow("FanOut", "kinesis", &actions, &[&stream, &format!("{stream}/consumer/{consumer}:*")]);
        }
    }

    fn sink(&mut self, sink: &SinkConfig) {
        let role = match sink {
            SinkConfig::Iceberg(iceberg) => iceberg.role_arn.as_ref(),
            SinkConfig::Firehose(firehose) => firehose.role_arn.as_ref(),
            SinkConfig::Postgres { .. } => None,
        };
        match (role, sink) {
            (Some(role), _) => self.allow("AssumeSinkRole", "sts", &["AssumeRole"], &[role]),
            (_, SinkConfig::Firehose(firehose)) => {
                let stream = self.arn("firehose", &format!("deliverystream/{}", firehose.stream));
                self.allow(
                    "WriteFirehose",
                    "firehose",
                    &["DescribeDeliveryStream", "PutRecordBatch"],
                    &[&stream],
                );
            }
            (_, SinkConfig::Iceberg(iceberg)) => {
                if let CatalogConfig::Rest(rest) = &iceberg.catalog {
                    self.catalog(rest);
                }
            }
            _ => {}
        }
    }

    fn catalog(&mut self, rest: &RestConfig) {
        let warehouse = rest.warehouse.as_deref().unwrap_or_default();
        match rest.flavor {
            Flavor::Plain => {}
            Flavor::Glue => {
                let region = self.scope.split(':').next().unwrap_or("*");
                let resources = ["catalog", "database/*", "table/*/*"]
                    .map(|resource| format!("arn:aws:glue:{region}:{warehouse}:{resource}"));
                let actions =
                    ["GetCatalog", "GetDatabase", "CreateDatabase", "GetTable", "CreateTable", "UpdateTable"];
                self.allow("Catalog", "glue", &actions, &resources.each_ref().map(String::as_str));
            }
            Flavor::S3Tables => {
                let actions = [
                    "GetTableBucket",
                    "GetNamespace",
                    "CreateNamespace",
                    "GetTable",
                    "CreateTable",
                    "GetTableMetadataLocation",
                    "UpdateTableMetadataLocation",
                    "GetTableData",
                    "PutTableData",
                ];
                self.allow("Catalog", "s3tables", &actions, &[warehouse, &format!("{warehouse}/table/*")]);
            }
        }
        if let Some(path) = rest.location.as_ref().and_then(|location| location.strip_prefix("s3://")) {
            let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
            self.prefix(
                "Warehouse",
                &Location::S3 { bucket: bucket.into(), prefix: prefix.trim_matches('/').into() },
                WRITE,
            );
        }
    }
}
