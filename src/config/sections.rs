//! Each section's keys, defaults and rules. `docs/settings.md` describes them.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    net::{SocketAddr, ToSocketAddrs},
    path::{Component, Path, PathBuf},
    time::Duration,
};

use globset::{Glob, GlobBuilder};

use super::{
    CommitConfig, Config, DatabaseConfig, FirehoseConfig, FirehoseMode, IcebergConfig, KinesisConfig,
    KmsKeys, Limits, Predicate, SchemaConfig, SinkConfig, SourceConfig, TableConfig, TableFilter, catalog,
    section::{Section, duration},
};
use crate::{
    model::{HashKey, Lookback, Overlap, SortKey, Start, TableName},
    platform::objects::Location,
};

const DAY: Duration = Duration::from_secs(86_400);
/// Well within the day for which Kinesis keeps records.
const LONGEST_TABLE_INTERVAL: Duration = Duration::from_secs(6 * 3600);
const NO_HISTORY_IN_FIREHOSE: &str = "Firehose cannot be read back, so it cannot hold each version once. \
    With sink.mode = \"append\" it keeps the changes that are sent, duplicates included";

pub fn read(document: toml::Table, folder: &Path) -> Result<Config, String> {
    let problems = RefCell::default();
    let config = config(Section::root(document, &problems), folder);
    let problems = problems.into_inner();
    if problems.is_empty() { Ok(config) } else { Err(format!("bad settings:\n  {}", problems.join("\n  "))) }
}

#[expect(clippy::disallowed_methods, reason = "settings are read before there is a clock to pass in")]
fn config(mut root: Section, folder: &Path) -> Config {
    let (mut from, mut state) = (root.section("source"), root.section("state"));
    let mut to = root.section("sink");
    let mut shape = root.section("schema");
    let sink = sink(&mut to, folder);
    let (source, commit) = (source(&mut from, folder), commit(root.section("commit"), &sink));
    let tables = tables(root.section("table"));
    let holds = commit.whole_transactions || tables.values().any(|table| table.interval.is_some());
    let filter = filter(root.section("tables"));
    let keeps_history =
        !filter.history.is_empty() || tables.values().any(|table| table.history == Some(true));
    let config = Config {
        start: from.parsed("start", str::parse).unwrap_or(Start::Earliest),
        upstream: upstream(&mut from),
        schema: schema(&mut shape, folder),
        pauses_before_discarding: shape.choice("on_change", &["follow", "pause"]) == "pause",
        database: database(root.section("database")),
        filter,
        hash_key: hash_key(
            root.section("privacy"),
            tables.values().any(|table| !table.hash_columns.is_empty()),
        ),
        tables,
        state: location(&mut state, "url", "state", folder),
        kms_keys: KmsKeys { source: kms_key(&mut from), state: kms_key(&mut state), sink: kms_key(&mut to) },
        keep_tombstones: state.duration("keep_tombstones").unwrap_or(14 * DAY),
        limits: Limits { holds, keeps_history, ..limits(root.section("limits"), folder, &source) },
        source,
        commit,
        sink,
        listen: root.section("http").parsed("listen", address).unwrap_or(([127, 0, 0, 1], 9090).into()),
    };
    if config.start.time().is_some_and(|time| time > chrono::Utc::now()) {
        from.problem("start", "is in the future");
    }
    let is_firehose = matches!(config.sink, SinkConfig::Firehose(_));
    if is_firehose && !config.filter.history.is_empty() {
        root.problem("tables.history", NO_HISTORY_IN_FIREHOSE);
    }
    for (name, table) in &config.tables {
        let key = |setting: &str| format!("table.{:?}.{setting}", name.to_string());
        if table.lookback.is_some() && config.database.is_none() {
            root.problem(&key("lookback"), "needs a [database] to read");
        }
        if table.interval.is_some() && config.commit.whole_transactions {
            let why =
                "cannot be used with commit.consistency = \"transaction\", which moves all tables together";
            root.problem(&key("interval"), why);
        }
        for (setting, is_set) in [
            ("partition_by", !table.partition_by.is_empty()),
            ("sort_by", !table.sort_by.is_empty()),
            ("deletes", table.deletes.is_some()),
        ] {
            if is_set && !matches!(config.sink, SinkConfig::Iceberg(_)) {
                root.problem(&key(setting), "applies only to an Iceberg sink");
            }
        }
        if table.history == Some(true) && is_firehose {
            root.problem(&key("history"), NO_HISTORY_IN_FIREHOSE);
        }
        for (setting, is_set) in [
            ("history_target", table.history_target.is_some()),
            ("keep_history", table.keep_history.is_some()),
        ] {
            if is_set && table.history.is_none() && !config.has_history(name) {
                root.problem(&key(setting), "needs history = true, or a pattern in tables.history");
            }
        }
    }
    config
}

fn source(section: &mut Section, folder: &Path) -> SourceConfig {
    match section.choice("kind", &["files", "kinesis"]) {
        "files" => {
            if section.text("stream").is_some() {
                section.problem("stream", "needs kind = \"kinesis\"");
            }
            SourceConfig::Files(location(section, "path", "stream", folder))
        }
        _ => SourceConfig::Kinesis(KinesisConfig {
            stream: section.required("stream", "the Kinesis stream's name or ARN"),
            consumer: section.text("consumer"),
            role_arn: section.text("role_arn"),
        }),
    }
}

fn upstream(section: &mut Section) -> Option<(String, String)> {
    let (cluster, stream) = (section.text("dsql_cluster"), section.text("dsql_stream"));
    if cluster.is_some() != stream.is_some() {
        section.problem("dsql_cluster", "goes together with dsql_stream");
    }
    cluster.zip(stream)
}

fn kms_key(section: &mut Section) -> Option<String> {
    // A policy cannot name a key by its id or alias.
    let is_arn = |text: &str| text.starts_with("arn:") && text.contains(":key/");
    section.parsed("kms_key", |text| {
        is_arn(text)
            .then(|| text.to_owned())
            .ok_or("expected the key's ARN, as arn:aws:kms:REGION:ACCOUNT:key/ID")
    })
}

fn schema(section: &mut Section, folder: &Path) -> Option<SchemaConfig> {
    let (file, sql) = (section.text("file"), section.text("sql"));
    if file.is_some() && sql.is_some() {
        section.problem("sql", "give either this or `file`");
    }
    file.map(|file| SchemaConfig::File(folder.join(file))).or(sql.map(SchemaConfig::Sql))
}

fn database(mut section: Section) -> Option<DatabaseConfig> {
    (!section.is_empty()).then(|| DatabaseConfig {
        url: section.required("url", "the source database, as postgres://USER@HOST/DATABASE").into(),
        watermark_table: section.text("watermark_table").map(|name| TableName::parse(&name)),
        connections: section.parsed("connections", connections).unwrap_or(4),
        rows_per_second: section.count("rows_per_second").map(|rows| rows as u64),
        settle: section.duration("settle").unwrap_or(Duration::from_secs(30)),
        verify_every: section.duration("verify_every"),
    })
}

/// Each has a page of rows in memory.
fn connections(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|count| (1..=32).contains(count)).ok_or("expected a whole number from 1 to 32")
}

fn filter(mut section: Section) -> TableFilter {
    let mut patterns = |key: &'static str| {
        let globs = section.list(key)?.into_iter().map(|pattern| {
            let qualified =
                if pattern.contains('.') || pattern == "*" { pattern } else { format!("public.{pattern}") };
            GlobBuilder::new(&qualified).case_insensitive(true).build()
        });
        let globs = globs.collect::<Result<Vec<_>, _>>().map_err(|error| section.problem(key, error)).ok()?;
        Some(globs.iter().map(Glob::compile_matcher).collect())
    };
    TableFilter {
        include: patterns("include"),
        exclude: patterns("exclude").unwrap_or_default(),
        history: patterns("history").unwrap_or_default(),
    }
}

fn tables(section: Section) -> BTreeMap<TableName, TableConfig> {
    let mut tables = BTreeMap::new();
    for (spelling, mut section) in section.sections() {
        let name = TableName::parse(&spelling);
        if tables.insert(name.clone(), table(&mut section)).is_some() {
            section.problem("*", format!("{name} has two sections; spell its name one way"));
        }
    }
    tables
}

fn table(section: &mut Section) -> TableConfig {
    let target = |text: &str| match text.split_once('.') {
        Some((schema, table)) if !schema.is_empty() && !table.is_empty() => Ok(TableName::new(schema, table)),
        _ => Err("expected \"namespace.table\""),
    };
    let table = TableConfig {
        target: section.parsed("target", target),
        partition_by: section.list("partition_by").unwrap_or_default(),
        sort_by: section.list("sort_by").iter().flatten().map(|text| SortKey::parse(text)).collect(),
        deletes: section.parsed("deletes", str::parse),
        include_columns: section.list("include_columns"),
        exclude_columns: section.list("exclude_columns"),
        hash_columns: section.list("hash_columns").unwrap_or_default(),
        condition: section.parsed("where", condition),
        renamed: section.section("renamed").pairs().into_iter().collect(),
        lookback: lookback(section.section("lookback")),
        interval: section.duration("interval"),
        history: section.flag("history"),
        history_target: section.parsed("history_target", target),
        keep_history: section.duration("keep_history"),
    };
    if table.interval.is_some_and(|interval| interval > LONGEST_TABLE_INTERVAL) {
        section
            .problem("interval", "must be at most 6h, since a restart reads that much of the stream again");
    }
    if table.include_columns.is_some() && table.exclude_columns.is_some() {
        section.problem("include_columns", "give either this or exclude_columns");
    }
    table
}

fn condition(text: &str) -> Result<(Predicate, Vec<String>), String> {
    let mut predicate = Predicate::parse(text)?;
    let names = predicate.columns_mut().into_iter().map(|name| name.clone()).collect();
    Ok((predicate, names))
}

fn hash_key(mut section: Section, is_needed: bool) -> Option<HashKey> {
    const LEAST_BYTES: usize = 32;
    let key = match is_needed {
        true => section.required("hash_key", "a secret of at least 32 bytes, as from `openssl rand -hex 32`"),
        false => section.text("hash_key")?,
    };
    if key.trim() != key {
        // Nobody else would compute the same hashes.
        section.problem("hash_key", "begins or ends with a space or a line break; remove that");
    } else if (1..LEAST_BYTES).contains(&key.len()) {
        section.problem("hash_key", "must be at least 32 bytes");
    }
    Some(HashKey::new(&key))
}

fn lookback(mut section: Section) -> Option<Lookback> {
    let overlap = |text: &str| text.parse().map(Overlap::Ids).or_else(|_| duration(text).map(Overlap::Time));
    (!section.is_empty()).then(|| Lookback {
        column: section.required("column", "a timestamp or increasing id column"),
        overlap: section.parsed("overlap", overlap).unwrap_or(Overlap::Time(Duration::from_secs(600))),
        every: section.duration("every").unwrap_or(Duration::from_secs(300)),
    })
}

fn sink(section: &mut Section, folder: &Path) -> SinkConfig {
    match section.choice("kind", &["iceberg", "postgres", "firehose"]) {
        "postgres" => SinkConfig::Postgres {
            url: section.required("url", "the database to write, as postgres://USER@HOST/DATABASE").into(),
        },
        "firehose" => SinkConfig::Firehose(FirehoseConfig {
            stream: section.required("stream", "the Firehose stream's name"),
            mode: match section.choice("mode", &["merge", "append"]) {
                "merge" => FirehoseMode::Merge,
                _ => FirehoseMode::Append,
            },
            role_arn: section.text("role_arn"),
        }),
        _ => {
            let config = IcebergConfig {
                catalog: catalog::read(section, folder),
                deletes: section.parsed("deletes", str::parse).unwrap_or_default(),
                keep_snapshots: section.duration("keep_snapshots").unwrap_or(DAY / 24),
                purge_deleted_after: section.duration("purge_deleted_after").unwrap_or(7 * DAY),
                rewrite_below: section.parsed("rewrite_below", small_size).unwrap_or(512 << 10),
                role_arn: section.text("role_arn"),
            };
            SinkConfig::Iceberg(config)
        }
    }
}

fn small_size(text: &str) -> Result<usize, &'static str> {
    let size = text.parse::<bytesize::ByteSize>().ok().filter(|size| size.0 <= 4 << 20);
    size.map(|size| size.0 as usize).ok_or("expected a size of at most 4MiB, as \"512KiB\", or 0")
}

fn commit(mut section: Section, sink: &SinkConfig) -> CommitConfig {
    let default = if sink.is_s3_tables() { catalog::S3_TABLES_INTERVAL } else { Duration::from_secs(10) };
    let interval = section.duration("interval").unwrap_or(default);
    if interval.is_zero() {
        section.problem("interval", "must be above 0");
    }
    let lateness = section.duration("allowed_lateness").unwrap_or(Duration::from_secs(5));
    let whole = section.choice("consistency", &["row", "transaction"]) == "transaction";
    if whole && matches!(sink, SinkConfig::Firehose(_)) {
        section.problem("consistency", "Firehose keeps no order, so it cannot publish whole transactions");
    }
    CommitConfig {
        interval,
        max_records: section.count("max_records").unwrap_or(500_000),
        whole_transactions: whole,
        allowed_lateness: lateness,
    }
}

fn limits(mut section: Section, folder: &Path, source: &SourceConfig) -> Limits {
    let size = |text: &str| match text.parse::<bytesize::ByteSize>() {
        Ok(size) if size.0 >= 64_000_000 => Ok(size.0 as usize),
        _ => Err("expected a size of at least 64MiB, as \"512MiB\""),
    };
    Limits {
        memory: section.parsed("memory", size).unwrap_or(512 << 20),
        dead_letters: section.count("dead_letters").unwrap_or(100_000),
        spill_folder: section.text("spill_folder").map_or_else(std::env::temp_dir, |path| folder.join(path)),
        fetches: matches!(source, SourceConfig::Kinesis(_)),
        holds: false,
        keeps_history: false,
    }
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.to_socket_addrs()
        .ok()
        .and_then(|mut all| all.next())
        .ok_or("expected an address, as \"127.0.0.1:9090\"")
}

pub fn location(section: &mut Section, key: &'static str, default: &str, folder: &Path) -> Location {
    let text = section.text(key).unwrap_or(default.into());
    let path = match text.split_once("://") {
        Some(("s3", rest)) => {
            let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            if bucket.is_empty() {
                section.problem(key, "names no bucket");
            }
            return Location::S3 { bucket: bucket.into(), prefix: prefix.trim_matches('/').into() };
        }
        Some(("file", path)) => path,
        Some((scheme, _)) => {
            section
                .problem(key, format!("{scheme}:// is not supported; give a folder or s3://bucket/prefix"));
            ""
        }
        None => &text,
    };
    // Object stores have no `..`, and the folder may not exist yet.
    let mut resolved = PathBuf::new();
    for part in folder.join(path).components() {
        if part == Component::ParentDir {
            resolved = resolved.canonicalize().unwrap_or(resolved);
            resolved.pop();
        } else {
            resolved.push(part);
        }
    }
    Location::Folder(resolved)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_problem_is_reported_under_its_key() {
        let text = "[comit]\n[commit]\nintervall = '1s'\nmax_records = 0\n[limits]\nmemory = 'lots'\n\
                    [sink]\nkind = 'postgres'\n[table.orders]\nlookback = { every = 5 }";
        let error = Config::parse(text, Path::new("/")).unwrap_err().to_string();
        for part in [
            "comit: unknown key; did you mean `commit`?",
            "commit.intervall: unknown key; did you mean `interval`?",
            "commit.max_records: expected a whole number",
            "limits.memory: expected a size",
            "sink.url: is missing",
            "table.\"orders\".lookback.every: expected a duration",
        ] {
            assert!(error.contains(part), "{part} is not in {error}");
        }
    }

    #[test]
    fn relative_paths_start_at_the_configuration() {
        let config = Config::parse("[state]\nurl = '../s'", Path::new("/no/such/folder")).unwrap();
        assert_eq!(config.state, Location::Folder("/no/such/s".into()));
    }
}
