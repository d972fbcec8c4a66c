//! The least that a worker's IAM role needs for a configuration, `check --deep` included.

use serde_json::{Value, json};

use crate::{
    cli::check::SCRATCH_TABLE_PREFIX,
    config::{CatalogConfig, Config, Flavor, KinesisConfig, RestConfig, SinkConfig, SourceConfig},
    database::Cluster,
    platform::objects::Location,
};

const READ: &[&str] = &["s3:GetObject"];
const WRITE: &[&str] = &["s3:GetObject", "s3:PutObject", "s3:DeleteObject"];
const WRITE_IN_PARTS: &[&str] =
    &["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"];
const GLUE_ACTIONS: [&str; 6] = [
    "glue:GetCatalog",
    "glue:GetDatabase",
    "glue:CreateDatabase",
    "glue:GetTable",
    "glue:CreateTable",
    "glue:UpdateTable",
];
const ENCRYPT: &[&str] = &["kms:GenerateDataKey", "kms:Decrypt"];

struct Policy {
    statements: Vec<Value>,
    /// Each is a star if the settings do not say it.
    region: String,
    account: String,
}

/// None if the settings use nothing of AWS.
pub fn for_config(config: &Config, cluster: Option<&Cluster>) -> Option<Value> {
    let from_stream = match &config.source {
        SourceConfig::Kinesis(kinesis) if kinesis.role_arn.is_none() => kinesis.region_and_account(),
        _ => None,
    };
    let own_region = std::env::var("AWS_REGION").unwrap_or("*".into());
    let (region, account) = from_stream.unwrap_or((&own_region, "*"));
    let mut policy = Policy { statements: Vec::new(), region: region.into(), account: account.into() };
    policy.source(config);
    if let Some(cluster) = cluster {
        let arn = format!("arn:aws:dsql:{}:{account}:cluster/{}", cluster.region, cluster.id);
        policy.allow("ReadDatabase", &[cluster.action()], &[&arn]);
    }
    policy.prefix("State", &config.state, WRITE);
    policy.key("StateKey", ENCRYPT, &config.kms_keys.state);
    policy.sink(config);
    (!policy.statements.is_empty()).then(|| json!({"Version": "2012-10-17", "Statement": policy.statements}))
}

impl Policy {
    fn arn(&self, service: &str, resource: &str) -> String {
        format!("arn:aws:{service}:{}:{}:{resource}", self.region, self.account)
    }

    fn allow(&mut self, id: &str, actions: &[&str], resources: &[&str]) -> &mut Value {
        self.statements
            .push_mut(json!({"Sid": id, "Effect": "Allow", "Action": actions, "Resource": resources}))
    }

    fn key(&mut self, id: &str, actions: &[&str], key: &Option<String>) {
        if let Some(key) = key {
            self.allow(id, actions, &[key]);
        }
    }

    fn prefix(&mut self, id: &str, location: &Location, actions: &[&str]) {
        let Location::S3 { bucket, prefix } = location else { return };
        let pattern = if prefix.is_empty() { "*".into() } else { format!("{prefix}/*") };
        self.allow(&format!("{id}Objects"), actions, &[&format!("arn:aws:s3:::{bucket}/{pattern}")]);
        // Not narrowed to the prefix: without this, S3 answers 403 rather than 404 for a missing object.
        self.allow(&format!("{id}Listing"), &["s3:ListBucket"], &[&format!("arn:aws:s3:::{bucket}")]);
    }

    fn source(&mut self, config: &Config) {
        match &config.source {
            SourceConfig::Kinesis(KinesisConfig { role_arn: Some(role), .. }) => {
                self.allow("AssumeSourceRole", &["sts:AssumeRole"], &[role]);
                return;
            }
            SourceConfig::Kinesis(kinesis) => self.kinesis(kinesis),
            SourceConfig::Files(location) => self.prefix("Archive", location, READ),
        }
        self.key("SourceKey", &["kms:Decrypt"], &config.kms_keys.source);
        if let Some((cluster, stream)) = &config.upstream {
            let arn = self.arn("dsql", &format!("cluster/{cluster}/stream/{stream}"));
            self.allow("UpstreamHealth", &["dsql:GetStream"], &[&arn]);
        }
    }

    fn kinesis(&mut self, config: &KinesisConfig) {
        let stream = match config.region_and_account() {
            Some(_) => config.stream.clone(),
            None => self.arn("kinesis", &format!("stream/{}", config.stream)),
        };
        let actions = [
            "kinesis:DescribeStreamSummary",
            "kinesis:ListShards",
            "kinesis:GetShardIterator",
            "kinesis:GetRecords",
        ];
        self.allow("ReadStream", &actions, &[&stream]);
        let Some((name, scratch)) = config.consumer.as_ref().zip(config.scratch_consumer()) else { return };
        let [consumer, scratch] = [name, &scratch].map(|name| format!("{stream}/consumer/{name}"));
        // A consumer's ARN ends with a timestamp, but a call that names the consumer is judged without it.
        let [consumer_arn, scratch_arn] = [&consumer, &scratch].map(|by_name| format!("{by_name}:*"));
        let actions =
            ["kinesis:RegisterStreamConsumer", "kinesis:DescribeStreamConsumer", "kinesis:SubscribeToShard"];
        self.allow("FanOut", &actions, &[&stream, &consumer, &consumer_arn, &scratch, &scratch_arn]);
        self.allow("RemoveScratchConsumer", &["kinesis:DeregisterStreamConsumer"], &[&scratch_arn]);
    }

    fn sink(&mut self, config: &Config) {
        if let Some(role) = config.sink.role_arn() {
            self.allow("AssumeSinkRole", &["sts:AssumeRole"], &[role]);
            return;
        }
        match &config.sink {
            SinkConfig::Firehose(firehose) => {
                let stream = self.arn("firehose", &format!("deliverystream/{}", firehose.stream));
                self.allow(
                    "WriteFirehose",
                    &["firehose:DescribeDeliveryStream", "firehose:PutRecordBatch"],
                    &[&stream],
                );
            }
            SinkConfig::Iceberg(iceberg) => {
                if let CatalogConfig::Rest(rest) = &iceberg.catalog {
                    self.catalog(rest);
                }
            }
            SinkConfig::Postgres { .. } => {}
        }
        self.key("SinkKey", ENCRYPT, &config.kms_keys.sink);
    }

    fn catalog(&mut self, rest: &RestConfig) {
        let warehouse = rest.warehouse.as_deref().unwrap_or_default();
        match rest.flavor {
            Flavor::Plain | Flavor::S3Tables if rest.signing_name.as_deref() == Some("glue") => {
                self.glue(warehouse, rest.vended_credentials)
            }
            Flavor::Plain => {}
            Flavor::Glue => self.glue(warehouse, rest.vended_credentials),
            Flavor::S3Tables => self.table_bucket(warehouse),
        }
        if let Some(path) = rest.location.as_ref().and_then(|location| location.strip_prefix("s3://")) {
            let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
            let location = Location::S3 { bucket: bucket.into(), prefix: prefix.trim_matches('/').into() };
            self.prefix("Warehouse", &location, WRITE_IN_PARTS);
        }
    }

    fn glue(&mut self, warehouse: &str, has_lake_formation: bool) {
        // A nested catalog, such as a table bucket, is named `ACCOUNT:s3tablescatalog/BUCKET`.
        let (account, nested) = warehouse.split_once(':').unwrap_or((warehouse, ""));
        if let Some((parent, _)) = nested.split_once('/') {
            let [parent, nested] =
                [parent, nested].map(|name| format!("arn:aws:glue:{}:{account}:catalog/{name}", self.region));
            let actions = [GLUE_ACTIONS.as_slice(), &["glue:DeleteTable"]].concat();
            self.allow("NestedCatalog", &actions, &[&parent, &nested]);
        }
        let [catalog, databases, tables, scratch] =
            ["catalog", "database/*", "table/*/*", &format!("table/*/{SCRATCH_TABLE_PREFIX}*")]
                .map(|resource| format!("arn:aws:glue:{}:{account}:{resource}", self.region));
        self.allow("Catalog", &GLUE_ACTIONS, &[&catalog, &databases, &tables]);
        self.allow("RemoveScratchTable", &["glue:DeleteTable"], &[&catalog, &databases, &scratch]);
        if has_lake_formation || !nested.is_empty() {
            // This action takes no resource; Lake Formation's own grants narrow it.
            self.allow("LakeFormation", &["lakeformation:GetDataAccess"], &["*"]);
        }
    }

    fn table_bucket(&mut self, bucket: &str) {
        let tables = format!("{bucket}/table/*");
        let actions = [
            "s3tables:GetTableBucket",
            "s3tables:GetNamespace",
            "s3tables:CreateNamespace",
            "s3tables:CreateTable",
            "s3tables:GetTableMetadataLocation",
            "s3tables:UpdateTableMetadataLocation",
            "s3tables:GetTableData",
            "s3tables:PutTableData",
        ];
        self.allow("Catalog", &actions, &[bucket, &tables]);
        // A table's ARN holds an id and not its name.
        self.allow("RemoveScratchTable", &["s3tables:DeleteTable"], &[&tables])["Condition"] =
            json!({"StringLike": {"s3tables:tableName": format!("{SCRATCH_TABLE_PREFIX}*")}});
    }
}
