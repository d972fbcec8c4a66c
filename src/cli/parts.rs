//! Builds the concrete source, sink and store that the settings name.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    config::{Config, IcebergConfig, KinesisConfig, SinkConfig, SourceConfig},
    database::Database,
    model::{Clock, KeySeed, Stop, Version},
    observe::{Board, logs},
    pipeline::{Pipeline, Until},
    platform::aws::Aws,
    scan::{SourceDatabase, sql::Sql},
    schema::{self, Catalog, Tables},
    sink::{Sink, firehose::Firehose, iceberg::Iceberg, postgres::Postgres},
    source::{Source, files::Files, kinesis::Kinesis},
    store::{Candidate, Manifest, Request, Store},
};

pub struct Parts {
    pub config: Arc<Config>,
    pub aws: Aws,
    /// As `source.role_arn`, in the stream's Region.
    pub source_aws: Aws,
    /// As `sink.role_arn`.
    pub sink_aws: Aws,
    pub clock: Clock,
    pub board: Arc<Board>,
    pub database: Option<Arc<Database>>,
}

impl Parts {
    /// Connects to nothing yet.
    pub fn new(config: Config) -> Result<Self> {
        let (aws, clock) = (Aws::default(), Clock::system());
        let database = config
            .database
            .as_ref()
            .map(|database| Database::new(&database.url, "database.url", &aws))
            .transpose()?;
        let source_aws = match &config.source {
            SourceConfig::Kinesis(kinesis) => {
                let region = kinesis.region_and_account().map(|(region, _)| region);
                aws.in_region(region).assuming(kinesis.role_arn.as_deref())
            }
            SourceConfig::Files(_) => aws.clone(),
        };
        Ok(Self {
            source_aws,
            sink_aws: aws.assuming(config.sink.role_arn()),
            config: Arc::new(config),
            aws,
            board: Board::new(clock.clone()),
            clock,
            database: database.map(Arc::new),
        })
    }

    /// With the migrations that no worker has followed yet.
    pub async fn tables(&self) -> Result<Tables> {
        let catalog = self.catalog().await?;
        self.follow(catalog, &self.store().await?.manifest().await?.unwrap_or_default())
    }

    pub async fn catalog(&self) -> Result<Catalog> {
        schema::load(&self.config, self.database.as_deref()).await
    }

    pub fn follow(&self, catalog: Catalog, manifest: &Manifest) -> Result<Tables> {
        let now = catalog.read_at().unwrap_or(Version::at(self.clock.now()));
        let mut tables =
            schema::follow(Arc::new(catalog), &manifest.known(), &self.config, now).map_err(Stop::Usage)?;
        tables.favour_incumbents(|table| manifest.has_its_targets(table));
        Ok(tables)
    }

    /// For a verb that has no state store, and so cannot leave a table for later.
    pub async fn all_tables(&self) -> Result<Tables> {
        Ok(schema::map(self.catalog().await?, &self.config).map_err(Stop::Usage)?.without_refusals()?)
    }

    /// The source names of the tables given, or of all.
    pub fn choose(tables: &Tables, given: &[String]) -> Result<Vec<String>> {
        let named: Vec<_> =
            given.iter().map(|name| tables.named(name)).collect::<Result<_, _>>().map_err(Stop::Usage)?;
        let chosen = tables.mirrored.iter().filter(|table| given.is_empty() || named.contains(table));
        Ok(chosen.map(|table| table.name.to_string()).collect())
    }

    /// The same, for a verb that matches the database's rows with the sink's.
    pub fn choose_keyed(tables: &Tables, given: &[String]) -> Result<Vec<String>> {
        let mut names = Self::choose(tables, given)?;
        for table in tables.mirrored.iter().filter(|table| !table.has_key()) {
            let name = table.name.to_string();
            ensure!(
                given.is_empty() || !names.contains(&name),
                Stop::Usage(format!(
                    "{name} has no primary key, so its rows cannot be matched with its history"
                ))
            );
            names.retain(|other| *other != name);
        }
        Ok(names)
    }

    pub async fn store(&self) -> Result<Store> {
        Store::open(&self.config.state, &self.aws).await
    }

    pub async fn source(&self) -> Result<Arc<dyn Source>> {
        let (clock, board) = (self.clock.clone(), self.board.clone());
        Ok(match &self.config.source {
            SourceConfig::Files(location) => Arc::new(Files::open(location, &self.aws, clock, board).await?),
            SourceConfig::Kinesis(kinesis) => Arc::new(self.kinesis(kinesis).await?),
        })
    }

    pub async fn kinesis(&self, config: &KinesisConfig) -> Result<Kinesis> {
        let fetch_bytes = self.config.limits.fetch_bytes();
        Kinesis::open(config, &self.source_aws, fetch_bytes, self.clock.clone(), self.board.clone()).await
    }

    pub async fn iceberg(&self, config: &IcebergConfig) -> Result<Iceberg> {
        Iceberg::new(
            config,
            self.sink_aws.clone(),
            &self.config.limits,
            self.clock.clone(),
            self.board.clone(),
        )
        .await
    }

    pub async fn sink(&self) -> Result<Arc<dyn Sink>> {
        Ok(match &self.config.sink {
            SinkConfig::Iceberg(iceberg) => Arc::new(self.iceberg(iceberg).await?),
            SinkConfig::Postgres { url } => Arc::new(Postgres::new(url, &self.aws, self.board.clone())?),
            SinkConfig::Firehose(firehose) => Arc::new(Firehose::new(firehose, &self.sink_aws).await?),
        })
    }

    pub fn source_database(&self) -> Result<Arc<dyn SourceDatabase>, Stop> {
        let database = self
            .database
            .clone()
            .ok_or(Stop::Usage("database.url: is missing; this verb reads the source database".into()))?;
        Ok(Arc::new(Sql { database, config: self.config.clone() }))
    }

    pub async fn pipeline(&self, tables: Tables, reads_source: bool, until: Until) -> Result<Pipeline> {
        Ok(Pipeline {
            config: self.config.clone(),
            tables,
            source: if reads_source { Some(self.source().await?) } else { None },
            sink: self.sink().await?,
            database: self.source_database().ok(),
            store: self.store().await?,
            candidate: Candidate {
                id: format!("{:012x}", rand::random::<u64>() >> 16),
                seed: KeySeed(rand::random(), rand::random()),
            },
            clock: self.clock.clone(),
            board: self.board.clone(),
            until,
            stop: CancellationToken::new(),
        })
    }

    /// Runs a pipeline to its end, or until a signal stops it.
    pub async fn drive(&self, pipeline: Pipeline) -> Result<()> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let (stop, board) = (pipeline.stop.clone(), self.board.clone());
        let _signals = AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            tracing::info!("stopping");
            stop.cancel();
        }));
        let _backstop = AbortOnDropHandle::new(tokio::spawn(exit_if_stuck(board.clone())));
        let _progress = logs::Progress::show(board);
        pipeline.run().await
    }

    /// Leaves a request for the lease holder, and serves it here if there is none. Returns once it
    /// is done and `scanned` have been scanned, with the request's name.
    pub async fn ask(&self, tables: Tables, request: Request, scanned: Vec<String>) -> Result<String> {
        let reads_source = match request {
            Request::Scan { .. } | Request::Erase { .. } => true,
            // A history is compared with its table only once that has all of the stream.
            Request::Adopt { .. } => {
                self.database.is_some() || tables.mirrored.iter().any(|it| it.history.is_some())
            }
            // Only the stream can show that transactions are whole.
            Request::Replay(_) => self.config.commit.whole_transactions,
            _ => false,
        };
        let mut pipeline = self.pipeline(tables, reads_source, Until::Stopped).await?;
        let request = pipeline.store.ask(request, self.clock.now(), &pipeline.candidate.id).await?;
        pipeline.until = Until::Served { request: request.clone(), tables: scanned };
        let stop = pipeline.stop.clone();
        self.drive(pipeline).await?;
        ensure!(!stop.is_cancelled(), "stopped early; the request stands, and the next worker finishes it");
        Ok(request)
    }
}

/// A stuck loop normally ends with an error. One that is stuck without yielding cannot even do that.
async fn exit_if_stuck(board: Arc<Board>) {
    board.turning.stuck.cancelled().await;
    tokio::time::sleep(Duration::from_secs(20)).await;
    tracing::error!(exit_status = 1, "the worker is stuck, and exits");
    std::process::exit(1);
}
