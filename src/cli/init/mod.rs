//! `init`: writes a configuration where there is none, and then those files that it needs: a schema
//! file, an IAM policy, and Firehose's tables.

mod firehose;
mod policy;
mod readers;
mod settings;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::{output::print, parts::Parts};
use crate::{
    config::{Config, SchemaConfig, SinkConfig},
    model::Stop,
    schema::{read_live, to_ddl},
};

const EXAMPLE_SCHEMA: &str = include_str!("../../../config/schema.sql");

#[derive(clap::Args, Default, PartialEq)]
#[command(
    after_help = "An existing configuration or schema.sql is never overwritten. Run `init` again without options \
    to rewrite iam-policy.json and firehose/ from them."
)]
pub struct Args {
    /// The Kinesis stream's name or ARN [default: read the folder "stream"]
    #[arg(long)]
    stream: Option<String>,
    /// Read by enhanced fan-out, under this name
    #[arg(long, requires = "stream")]
    consumer: Option<String>,
    /// The source, as postgres://USER@HOST/DATABASE, for its schema and the first load
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    /// A folder or s3://bucket/prefix [default: state]
    #[arg(long, value_name = "URL")]
    state: Option<String>,
    /// Where the copy is kept [default: iceberg]
    #[arg(long, value_parser = ["iceberg", "postgres", "firehose"])]
    sink: Option<String>,
    /// Iceberg's catalog [default: sqlite]
    #[arg(long, value_parser = ["sqlite", "rest", "glue", "s3tables"])]
    catalog: Option<String>,
    /// sqlite: a folder; glue: the account id; s3tables: the table bucket's ARN
    #[arg(long)]
    warehouse: Option<String>,
    /// The s3:// prefix for new tables, for glue
    #[arg(long)]
    location: Option<String>,
    /// An engine that will read the Iceberg tables. Name each, and the delete format will suit them all
    #[arg(long = "reader", value_name = "ENGINE", value_delimiter = ',', ignore_case = true)]
    readers: Vec<readers::Reader>,
    /// The REST catalog or the PostgreSQL sink
    #[arg(long, value_name = "URL")]
    sink_url: Option<String>,
    /// The Firehose stream's name
    #[arg(long, value_name = "NAME")]
    sink_stream: Option<String>,
    /// How Firehose applies changes [default: merge]
    #[arg(long, value_parser = ["merge", "append"])]
    mode: Option<String>,
}

pub async fn run(args: Args, file: Option<&Path>) -> Result<()> {
    let file = std::path::absolute(file.unwrap_or(Path::new("mirror.toml")))?;
    let folder = file.parent().map(PathBuf::from).unwrap_or_default();
    let text = (!file.exists()).then(|| settings::render(&args));
    let exists = Stop::Usage(format!("{} exists; edit it, or remove it first", file.display()));
    ensure!(text.is_some() || args == Args::default(), exists);
    ensure!(
        args.readers.is_empty() || settings::sink_kind(&args) == "iceberg",
        Stop::Usage("--reader applies only to an Iceberg sink".into())
    );
    let config = text.as_ref().map_or_else(|| Config::load(Some(&file)), |text| Config::parse(text, &folder));
    let parts = Parts::new(config.context("`dsql-mirror init --help` lists the options")?)?;

    let schema = new_schema_file(&parts).await?;
    text.iter().try_for_each(|text| write(&file, text))?;
    schema.iter().try_for_each(|(path, text)| write(path, text))?;
    if text.is_some() && args.stream.is_none() {
        fs::create_dir_all(folder.join("stream"))?;
    }
    let cluster = parts.database.as_ref().and_then(|database| database.cluster.as_ref());
    if let Some(policy) = policy::for_config(&parts.config, cluster) {
        write(&folder.join("iam-policy.json"), &format!("{policy:#}\n"))?;
    }
    if let SinkConfig::Firehose(sink) = &parts.config.sink {
        let files = firehose::files(&parts.all_tables().await?, sink.mode);
        files.iter().try_for_each(|(name, text)| write(&folder.join("firehose").join(name), text))?;
    }
    let is_example = schema.is_some_and(|(_, text)| text == EXAMPLE_SCHEMA);
    let first = if is_example { "put your CREATE TABLE statements in schema.sql, then " } else { "" };
    Ok(print(format!("Next: {first}run `dsql-mirror check` and `dsql-mirror run`."))?)
}

/// Its path and text, if the settings name one that does not exist.
async fn new_schema_file(parts: &Parts) -> Result<Option<(&Path, String)>> {
    let path = match &parts.config.schema {
        Some(SchemaConfig::File(path)) if !path.exists() => path,
        _ => return Ok(None),
    };
    let text = match &parts.database {
        Some(database) => read_live(database).await?.tables.iter().map(to_ddl).collect::<Vec<_>>().join("\n"),
        None => EXAMPLE_SCHEMA.into(),
    };
    Ok(Some((path, text)))
}

fn write(path: &Path, text: &str) -> Result<()> {
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text));
    written.with_context(|| format!("cannot write {}", path.display()))?;
    Ok(print(format!("Wrote {}", path.display()))?)
}
