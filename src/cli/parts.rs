//! Builds the concrete source, sink and store that the settings name.

use std::sync::Arc;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    config::{Config, SinkConfig, SourceConfig},
    database::Database,
    model::{Clock, KeySeed, Stop},
    observe::{Board, logs},
    pipeline::{Pipeline, Until},
    platform::aws::Aws,
    scan::{SourceDatabase, sql::Sql},
    schema::{self, Tables},
    sink::{Sink, firehose::Firehose, iceberg::Iceberg, postgres::Postgres},
    source::{Source, files::Files, kinesis::Kinesis},
    store::{Candidate, Request, Store},
};

pub struct Parts {
    pub config: Arc<Config>,
    pub aws: Aws,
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
        Ok(Self {
            config: Arc::new(config),
            aws,
            board: Board::new(clock.clone()),
            clock,
            database: database.map(Arc::new),
        })
    }

    pub async fn tables(&self) -> Result<Tables> {
        schema::load(&self.config, self.database.as_deref()).await
    }

    /// The source names of the tables given, or of all.
    pub fn choose(tables: &Tables, given: &[String]) -> Result<Vec<String>> {
        let named: Vec<_> =
            given.iter().map(|name| tables.named(name)).collect::<Result<_, _>>().map_err(Stop::Usage)?;
        let chosen = tables.mirrored.iter().filter(|table| given.is_empty() || named.contains(table));
        Ok(chosen.map(|table| table.name.to_string()).collect())
    }

    pub async fn store(&self) -> Result<Store> {
        Store::open(&self.config.state, &self.aws).await
    }

    pub async fn source(&self) -> Result<Arc<dyn Source>> {
        let (clock, board) = (self.clock.clone(), self.board.clone());
        Ok(match &self.config.source {
            SourceConfig::Files(location) => Arc::new(Files::open(location, &self.aws, clock, board).await?),
            SourceConfig::Kinesis(kinesis) => {
                Arc::new(Kinesis::open(kinesis, self.config.limits.fetch_bytes(), clock, board).await?)
            }
        })
    }

    pub async fn sink(&self) -> Result<Box<dyn Sink>> {
        Ok(match &self.config.sink {
            SinkConfig::Iceberg(iceberg) => Box::new(
                Iceberg::new(iceberg, self.config.limits.row_group_bytes(), self.clock.clone()).await?,
            ),
            SinkConfig::Postgres { url } => Box::new(Postgres::new(url, self.board.clone())?),
            SinkConfig::Firehose(firehose) => Box::new(Firehose::new(firehose).await?),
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
        let _progress = logs::Progress::show(board);
        pipeline.run().await
    }

    /// Leaves a request for the lease holder, and serves it here if there is none. Returns once it
    /// is done and `scanned` have been scanned.
    pub async fn ask(&self, tables: Tables, request: Request, scanned: Vec<String>) -> Result<()> {
        let reads_source = match request {
            Request::Scan { .. } => true,
            // Only the stream can show that transactions are whole.
            Request::Replay(_) => self.config.commit.whole_transactions,
            _ => false,
        };
        let mut pipeline = self.pipeline(tables, reads_source, Until::Stopped).await?;
        let request = pipeline.store.ask(request, self.clock.now(), &pipeline.candidate.id).await?;
        pipeline.until = Until::Served { request, tables: scanned };
        let stop = pipeline.stop.clone();
        self.drive(pipeline).await?;
        anyhow::ensure!(
            !stop.is_cancelled(),
            "stopped early; the request stands, and the next worker finishes it"
        );
        Ok(())
    }
}
