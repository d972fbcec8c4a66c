//! Turns a TOML file and the environment into validated settings.

mod catalog;
mod document;
mod limits;
mod predicate;
mod section;
mod sections;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
pub use document::read_text;
use globset::GlobMatcher;
pub use limits::Limits;
pub use predicate::{Literal, Predicate};
use secrecy::SecretString;
pub use section::nearest;

use crate::{
    model::{Deletes, HashKey, Lookback, SortKey, Start, Stop, TableName},
    platform::objects::Location,
};

#[derive(Debug)]
pub struct Config {
    pub source: SourceConfig,
    pub start: Start,
    /// The DSQL cluster and stream whose health is polled.
    pub upstream: Option<(String, String)>,
    pub schema: Option<SchemaConfig>,
    /// `schema.on_change = "pause"`.
    pub pauses_before_discarding: bool,
    pub database: Option<DatabaseConfig>,
    pub filter: TableFilter,
    pub tables: BTreeMap<TableName, TableConfig>,
    pub hash_key: Option<HashKey>,
    pub state: Location,
    pub kms_keys: KmsKeys,
    pub keep_tombstones: Duration,
    pub sink: SinkConfig,
    pub commit: CommitConfig,
    pub limits: Limits,
    pub listen: SocketAddr,
}

impl Config {
    /// Reads `file`, else `DSQL_MIRROR_TOML`, else `mirror.toml`, and applies overrides.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        Self::load_over(file, &[])
    }

    /// `implied` are overrides that apply unless the environment has its own.
    pub fn load_over(file: Option<&Path>, implied: &[(&str, &str)]) -> Result<Self> {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        let implied = implied.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        let environment =
            implied.chain(std::env::vars_os().map(|(name, value)| (text(name), text(value)))).collect();
        let (document, folder) = document::load(file, &environment).map_err(Stop::Usage)?;
        Ok(sections::read(document, &folder).map_err(Stop::Usage)?)
    }

    /// What is allowed but unwise, each with its remedy.
    pub fn warnings(&self) -> Vec<(String, String)> {
        catalog::warnings(&self.sink, self.commit.interval)
    }

    /// Whether a scan can make a sink table right. Firehose cannot be read back, so its scans delete nothing.
    pub fn can_mend(&self) -> bool {
        self.database.is_some() && !matches!(self.sink, SinkConfig::Firehose(_))
    }

    pub fn has_history(&self, name: &TableName) -> bool {
        let own = self.tables.get(name).and_then(|table| table.history);
        own.unwrap_or_else(|| self.filter.history.iter().any(|pattern| pattern.is_match(name.to_string())))
    }

    pub fn deletes_of(&self, name: &TableName) -> Deletes {
        let SinkConfig::Iceberg(sink) = &self.sink else { return Deletes::default() };
        self.tables.get(name).and_then(|table| table.deletes).unwrap_or(sink.deletes)
    }

    pub fn guards_columns(&self) -> bool {
        self.tables.values().any(TableConfig::guards_columns)
    }

    pub fn parse(text: &str, folder: &Path) -> Result<Self> {
        let document = document::parse(text, "the configuration").map_err(Stop::Usage)?;
        Ok(sections::read(document, folder).map_err(Stop::Usage)?)
    }
}

#[derive(Clone, Debug)]
pub enum SourceConfig {
    Files(Location),
    Kinesis(KinesisConfig),
}

#[derive(Clone, Debug)]
pub struct KinesisConfig {
    pub stream: String,
    pub consumer: Option<String>,
    pub role_arn: Option<String>,
}

impl KinesisConfig {
    /// The Region and the account, if the stream is named by its ARN.
    pub fn region_and_account(&self) -> Option<(&str, &str)> {
        let mut parts = self.stream.strip_prefix("arn:")?.split(':').skip(2);
        parts.next().zip(parts.next())
    }

    /// `check --deep` subscribes under this name, since a second subscription would end a worker's.
    pub fn scratch_consumer(&self) -> Option<String> {
        self.consumer.as_ref().map(|name| format!("{name}.check"))
    }
}

/// ARNs of customer-managed keys. AWS applies them by itself, so only the IAM policy needs them.
#[derive(Clone, Debug)]
pub struct KmsKeys {
    pub source: Option<String>,
    pub state: Option<String>,
    pub sink: Option<String>,
}

#[derive(Clone, Debug)]
pub enum SchemaConfig {
    File(PathBuf),
    Sql(String),
}

#[derive(Clone, Debug)]
pub struct DatabaseConfig {
    pub url: SecretString,
    pub watermark_table: Option<TableName>,
    pub connections: usize,
    pub rows_per_second: Option<u64>,
    pub settle: Duration,
    pub verify_every: Option<Duration>,
}

#[derive(Clone, Debug, Default)]
pub struct TableFilter {
    include: Option<Vec<GlobMatcher>>,
    exclude: Vec<GlobMatcher>,
    history: Vec<GlobMatcher>,
}

impl TableFilter {
    pub fn admits(&self, name: &TableName) -> bool {
        let name = name.to_string();
        let matches = |patterns: &Vec<GlobMatcher>| patterns.iter().any(|pattern| pattern.is_match(&name));
        self.include.as_ref().is_none_or(matches) && !matches(&self.exclude)
    }

    /// Patterns of `include` and `history` that match none of these tables, each after its setting.
    pub fn unmatched<'a>(&'a self, tables: &'a [String]) -> impl Iterator<Item = (&'static str, &'a str)> {
        let included = self.include.iter().flatten().map(|pattern| ("include", pattern));
        included
            .chain(self.history.iter().map(|pattern| ("history", pattern)))
            .filter(|(_, pattern)| !tables.iter().any(|table| pattern.is_match(table)))
            .map(|(setting, pattern)| (setting, pattern.glob().glob()))
    }
}

#[derive(Clone, Debug, Default)]
pub struct TableConfig {
    pub target: Option<TableName>,
    pub partition_by: Vec<String>,
    pub sort_by: Vec<SortKey>,
    /// See [`Config::deletes_of`].
    pub deletes: Option<Deletes>,
    pub include_columns: Option<Vec<String>>,
    pub exclude_columns: Option<Vec<String>>,
    pub hash_columns: Vec<String>,
    /// The setting `where`, and the columns that it names.
    pub condition: Option<(Predicate, Vec<String>)>,
    /// Old name to new.
    pub renamed: BTreeMap<String, String>,
    pub lookback: Option<Lookback>,
    /// It commits no more often than this.
    pub interval: Option<Duration>,
    /// See [`Config::has_history`].
    pub history: Option<bool>,
    pub history_target: Option<TableName>,
    pub keep_history: Option<Duration>,
}

impl TableConfig {
    /// Whether a column that is taken for another could let something into the sink.
    pub fn guards_columns(&self) -> bool {
        self.hides_columns() || self.condition.is_some()
    }

    pub fn hides_columns(&self) -> bool {
        self.column_list().is_some() || !self.hash_columns.is_empty()
    }

    /// Each name in the settings that guard columns, after the name of its setting.
    pub fn guarded_names(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let filtered = self.condition.as_ref().map(|(_, names)| ("where", names));
        let lists =
            self.column_list().into_iter().chain([("hash_columns", &self.hash_columns)]).chain(filtered);
        lists.flat_map(|(setting, names)| names.iter().map(move |name| (setting, name)))
    }

    /// With the name of its setting.
    pub fn column_list(&self) -> Option<(&'static str, &Vec<String>)> {
        let included = self.include_columns.as_ref().map(|list| ("include_columns", list));
        included.or(self.exclude_columns.as_ref().map(|list| ("exclude_columns", list)))
    }
}

#[derive(Clone, Debug)]
pub enum SinkConfig {
    Iceberg(IcebergConfig),
    Postgres { url: SecretString },
    Firehose(FirehoseConfig),
}

impl SinkConfig {
    pub fn role_arn(&self) -> Option<&str> {
        match self {
            Self::Iceberg(iceberg) => iceberg.role_arn.as_deref(),
            Self::Firehose(firehose) => firehose.role_arn.as_deref(),
            Self::Postgres { .. } => None,
        }
    }

    pub fn is_s3_tables(&self) -> bool {
        matches!(self, Self::Iceberg(iceberg) if iceberg.catalog.is_s3_tables())
    }
}

#[derive(Clone, Debug)]
pub struct IcebergConfig {
    pub catalog: CatalogConfig,
    pub deletes: Deletes,
    pub keep_snapshots: Duration,
    pub purge_deleted_after: Duration,
    /// A table of up to this many bytes is rewritten whole, in place of getting delete files.
    pub rewrite_below: usize,
    pub role_arn: Option<String>,
}

#[derive(Clone, Debug)]
pub enum CatalogConfig {
    Sqlite { warehouse: PathBuf },
    Rest(Box<RestConfig>),
}

impl CatalogConfig {
    pub fn is_s3_tables(&self) -> bool {
        matches!(self, Self::Rest(rest) if rest.is_s3_tables())
    }
}

#[derive(Clone, Debug)]
pub struct RestConfig {
    pub flavor: Flavor,
    pub url: Option<String>,
    pub warehouse: Option<String>,
    /// Where new tables go, for a catalog that does not choose.
    pub location: Option<String>,
    pub token: Option<SecretString>,
    pub oauth: Option<OAuthConfig>,
    pub signing_name: Option<String>,
    /// Whether to ask the catalog for storage credentials.
    pub vended_credentials: bool,
}

impl RestConfig {
    /// Whether the tables are in a table bucket, reached directly or through Glue.
    pub fn is_s3_tables(&self) -> bool {
        let through_glue = self.warehouse.as_ref().is_some_and(|name| name.contains(":s3tablescatalog/"));
        self.flavor == Flavor::S3Tables || through_glue
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavor {
    Plain,
    Glue,
    S3Tables,
}

#[derive(Clone, Debug)]
pub struct OAuthConfig {
    pub client_id: String,
    pub client_secret: SecretString,
    pub url: Option<String>,
    pub scope: String,
}

#[derive(Clone, Debug)]
pub struct FirehoseConfig {
    pub stream: String,
    pub mode: FirehoseMode,
    pub role_arn: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FirehoseMode {
    Merge,
    Append,
}

#[derive(Clone, Debug)]
pub struct CommitConfig {
    pub interval: Duration,
    pub max_records: usize,
    pub whole_transactions: bool,
    pub allowed_lateness: Duration,
}
