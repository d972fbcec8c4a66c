//! Connections to PostgreSQL and DSQL: TLS, IAM tokens and retries.

pub mod images;
pub mod literal;
mod tls;

use std::{sync::Mutex, time::Duration};

use anyhow::{Context, Result, anyhow};
use aws_sdk_dsql::auth_token::{self, AuthTokenGenerator};
use secrecy::{ExposeSecret, SecretString};
use tokio::time::{Instant, timeout};
use tokio_postgres::{
    Client, Row,
    config::Host,
    types::{ToSql, Type},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{
    model::{Stop, TableName},
    platform::{aws::Aws, backoff},
};

/// DSQL closes a connection after an hour, and a transaction after five minutes.
const CONNECTION_LIFE: Duration = Duration::from_secs(50 * 60);
const QUERY_TIMEOUT: Duration = Duration::from_secs(310);

pub struct Database {
    setting: &'static str,
    config: tokio_postgres::Config,
    tls: MakeRustlsConnect,
    /// Set if the password is an IAM token for this DSQL endpoint.
    dsql_host: Option<String>,
    aws: Aws,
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
        let dsql_host = match config.get_hosts() {
            [Host::Tcp(host)] if dsql_region(host).is_some() => Some(host.clone()),
            _ => None,
        };
        let (mode, tls) = options.connector(dsql_host.is_some()).map_err(usage)?;
        config.ssl_mode(mode).application_name("dsql-mirror").connect_timeout(Duration::from_secs(10));
        config
            .keepalives_idle(Duration::from_secs(30))
            .keepalives_interval(Duration::from_secs(10))
            .keepalives_retries(3);
        Ok(Self { setting, config, tls, dsql_host, aws: aws.clone(), idle: Mutex::default() })
    }

    pub async fn connect(&self) -> Result<Client> {
        let mut config = self.config.clone();
        if let Some(host) = &self.dsql_host {
            config.password(token(host, config.get_user(), &self.aws).await?);
        }
        let connecting = async {
            timeout(Duration::from_secs(30), config.connect(self.tls.clone())).await?.map_err(explain)
        };
        let (client, connection) =
            connecting.await.with_context(|| format!("cannot connect to {}", self.setting))?;
        tokio::spawn(connection);
        Ok(client)
    }

    /// Runs a short piece of work that may be repeated, on a new connection after each failure.
    pub async fn run<T, F>(&self, work: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<(Client, T)>>,
    {
        let mut delays = backoff().take(5);
        loop {
            let idle = self
                .idle
                .lock()
                .expect("no panic")
                .pop()
                .filter(|(_, since)| since.elapsed() < CONNECTION_LIFE);
            let attempt = async {
                let (client, since) =
                    if let Some(idle) = idle { idle } else { (self.connect().await?, Instant::now()) };
                let (client, value) =
                    timeout(QUERY_TIMEOUT, work(client)).await.context("the query took too long")??;
                self.idle.lock().expect("no panic").push((client, since));
                anyhow::Ok(value)
            };
            match attempt.await {
                Ok(value) => return Ok(value),
                Err(error) => match delays.next().filter(|_| is_passing(&error)) {
                    Some(delay) => tokio::time::sleep(delay).await,
                    None => return Err(error),
                },
            }
        }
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
}

pub fn explain(error: tokio_postgres::Error) -> anyhow::Error {
    let Some(refusal) = error.as_db_error() else { return error.into() };
    let code = refusal.code().code().to_owned();
    let message = if code.starts_with("22") { "a value does not fit its type" } else { refusal.message() };
    anyhow!(Refusal { message: message.into(), code })
}

pub fn sqlstate(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.code.as_str())
}

/// Conflicts, shutdowns, overload, lost connections, and DSQL's `XX000 server unavailable`.
fn is_passing(error: &anyhow::Error) -> bool {
    let passes =
        |code: &str| ["40", "57", "53", "08", "XX", "OC"].iter().any(|class| code.starts_with(class));
    Stop::of(error).is_none() && sqlstate(error).is_none_or(passes)
}

/// Of `CLUSTER.dsql.REGION.on.aws`, or of its private form with `dsql-…`.
pub fn dsql_region(host: &str) -> Option<&str> {
    match host.split('.').collect::<Vec<_>>()[..] {
        [_, service, region, "on", "aws"] if service == "dsql" || service.starts_with("dsql-") => {
            Some(region)
        }
        _ => None,
    }
}

async fn token(host: &str, user: Option<&str>, aws: &Aws) -> Result<String> {
    let region = aws_config::Region::new(dsql_region(host).unwrap_or_default().to_owned());
    let config = auth_token::Config::builder()
        .hostname(host)
        .region(region)
        .build()
        .map_err(|error| anyhow!(error))?;
    let (generator, aws) = (AuthTokenGenerator::new(config), aws.config().await?);
    let token = match user {
        Some("admin") => generator.db_connect_admin_auth_token(aws).await,
        _ => generator.db_connect_auth_token(aws).await,
    };
    Ok(token.map_err(|error| anyhow!(error)).context("cannot make an IAM token")?.to_string())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_dsql_endpoints_get_tokens() {
        assert_eq!(dsql_region("abc.dsql.eu-west-1.on.aws"), Some("eu-west-1"));
        assert_eq!(dsql_region("abc.dsql-fnh4.us-east-1.on.aws"), Some("us-east-1"));
        assert_eq!(dsql_region("abc.dsql.us-east-1.on.aws.example.com"), None);
    }
}
