//! Connections to PostgreSQL and DSQL: TLS, IAM tokens and retries.

mod dsql;
pub mod images;
pub mod literal;
mod tls;

use std::{sync::Mutex, time::Duration};

use anyhow::{Context, Result, anyhow};
use backon::Retryable;
pub use dsql::Cluster;
use secrecy::{ExposeSecret, SecretString};
use tokio::time::{Instant, timeout};
use tokio_postgres::{
    Client, Row,
    types::{ToSql, Type},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{
    model::{Outage, Stop, TableName},
    platform::{aws::Aws, backoff},
};

/// DSQL closes a connection after an hour, and a transaction after five minutes.
const CONNECTION_LIFE: Duration = Duration::from_secs(50 * 60);
const QUERY_TIMEOUT: Duration = Duration::from_secs(310);

pub struct Database {
    setting: &'static str,
    config: tokio_postgres::Config,
    tls: MakeRustlsConnect,
    /// Set for DSQL, whose password is an IAM token.
    pub cluster: Option<Cluster>,
    aws: Aws,
    /// Statements that each new connection runs first.
    session: String,
    idle: Mutex<Vec<(Client, Instant)>>,
}

impl Database {
    /// `setting` is the key that `url` came from, for messages.
    pub fn new(url: &SecretString, setting: &'static str, aws: &Aws) -> Result<Self> {
        let usage = |problem: String| Stop::Usage(format!("{setting}: {problem}"));
        let (url, options) = tls::split(url.expose_secret());
        let parsed =
            url.parse::<tokio_postgres::Config>().ok().filter(|config| !config.get_hosts().is_empty());
        let mut config =
            parsed.ok_or(usage("expected postgres://USER[:PASSWORD]@HOST[:PORT]/DATABASE".into()))?;
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        let cluster = Cluster::of(&config).map_err(usage)?;
        let (mode, tls) = options.connector(cluster.as_ref()).map_err(usage)?;
        config.ssl_mode(mode).application_name("dsql-mirror").connect_timeout(Duration::from_secs(10));
        config
            .keepalives_idle(Duration::from_secs(30))
            .keepalives_interval(Duration::from_secs(10))
            .keepalives_retries(3);
        Ok(Self {
            setting,
            config,
            tls,
            cluster,
            aws: aws.clone(),
            session: String::new(),
            idle: Mutex::default(),
        })
    }

    pub fn with_session(self, session: String) -> Self {
        Self { session, ..self }
    }

    pub async fn connect(&self) -> Result<Client> {
        let mut config = self.config.clone();
        if let Some(cluster) = &self.cluster {
            config.password(cluster.token(&self.aws).await?);
        }
        let connecting = async {
            let (client, connection) = config.connect(self.tls.clone()).await.map_err(explain_login)?;
            tokio::spawn(connection);
            if !self.session.is_empty() {
                client.batch_execute(&self.session).await.map_err(explain)?;
            }
            anyhow::Ok(client)
        };
        let outcome =
            timeout(Duration::from_secs(30), connecting).await.unwrap_or_else(|late| Err(late.into()));
        outcome.with_context(|| format!("cannot connect to {}", self.setting))
    }

    /// Runs a short piece of work that may be repeated, on a new connection after each failure.
    pub async fn run<T, F>(&self, work: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<(Client, T)>>,
    {
        let attempt = || async {
            let (client, since) = match self.take_idle() {
                Some(idle) => idle,
                None => (self.connect().await?, Instant::now()),
            };
            let (client, value) =
                timeout(QUERY_TIMEOUT, work(client)).await.context("the query took too long")??;
            self.idle.lock().expect("no panic").push((client, since));
            Ok(value)
        };
        let outcome = attempt.retry(backoff().take(5)).when(is_passing).await;
        outcome.map_err(|error| if is_passing(&error) { Outage(error).into() } else { error })
    }

    fn take_idle(&self) -> Option<(Client, Instant)> {
        self.idle.lock().expect("no panic").pop().filter(|(_, since)| since.elapsed() < CONNECTION_LIFE)
    }

    /// Every parameter is text, which the statement casts.
    pub async fn query(&self, sql: &str, parameters: &[String]) -> Result<Vec<Row>> {
        self.run(|client| async move {
            let typed: Vec<_> =
                parameters.iter().map(|text| (text as &(dyn ToSql + Sync), Type::TEXT)).collect();
            let rows = client.query_typed(sql, &typed).await.map_err(explain)?;
            Ok((client, rows))
        })
        .await
    }
}

/// An error from the server, without the parts that may quote a row.
#[derive(Debug, thiserror::Error)]
#[error("{message} (SQLSTATE {code})")]
pub struct Refusal {
    pub code: String,
    message: String,
    /// The table and the constraint, if one was broken.
    pub broken: Option<(TableName, String)>,
}

pub fn explain(error: tokio_postgres::Error) -> anyhow::Error {
    let Some(refusal) = error.as_db_error() else { return error.into() };
    let code = refusal.code().code().to_owned();
    let message = if code.starts_with("22") { "a value does not fit its type" } else { refusal.message() };
    let broken = match (refusal.schema(), refusal.table(), refusal.constraint()) {
        (Some(schema), Some(table), Some(constraint)) => {
            Some((TableName::new(schema, table), constraint.into()))
        }
        _ => None,
    };
    anyhow!(Refusal { message: message.into(), code, broken })
}

/// DSQL answers every refused login with "access denied", and gives the cause as a hint. Other
/// errors lose their hints, which may quote a row.
fn explain_login(error: tokio_postgres::Error) -> anyhow::Error {
    let Some((refusal, hint)) = error.as_db_error().and_then(|refusal| Some((refusal, refusal.hint()?)))
    else {
        return explain(error);
    };
    let message = format!("{}: {hint}", refusal.message());
    anyhow!(Refusal { message, code: refusal.code().code().into(), broken: None })
}

pub fn sqlstate(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.code.as_str())
}

/// Conflicts, shutdowns, overload, lost connections, and DSQL's `XX000 server unavailable`.
fn is_passing(error: &anyhow::Error) -> bool {
    let passes = |code: &str| {
        ["40", "55000", "57", "53", "08", "XX", "OC"].iter().any(|class| code.starts_with(class))
    };
    Stop::of(error).is_none() && sqlstate(error).is_none_or(passes)
}

pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn quoted_table(name: &TableName) -> String {
    format!("{}.{}", quoted(&name.schema), quoted(&name.table))
}

/// A type without its length or precision, since a cast to those would cut a value silently.
pub fn unconstrained(sql_type: &str) -> String {
    match sql_type.split_once('(').zip(sql_type.split_once(')')) {
        Some((("character", _), _)) => "bpchar".into(),
        Some(((before, _), (_, after))) => format!("{before}{after}"),
        None => sql_type.into(),
    }
}
