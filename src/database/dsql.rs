//! Tells a DSQL cluster from any other PostgreSQL, and signs in to it.

use anyhow::{Context, Result, anyhow};
use aws_sdk_dsql::auth_token::{self, AuthTokenGenerator};
use tokio_postgres::config::Host;

use crate::platform::aws::Aws;

const CLUSTER_OPTION: &str = "amzn-cluster-id=";

#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    pub id: String,
    pub region: String,
    /// The name for which tokens are signed.
    host: String,
    /// Names that the certificate may have in place of a VPC endpoint's.
    pub other_names: Vec<String>,
    is_admin: bool,
}

impl Cluster {
    /// The hosts are `ID.dsql.REGION.on.aws`, its private form with `dsql-…`, and a VPC endpoint's
    /// own `vpce-….SERVICE.REGION.vpce.amazonaws.com`, which serves many clusters.
    pub fn of(config: &tokio_postgres::Config) -> Result<Option<Self>, String> {
        let [Host::Tcp(host)] = config.get_hosts() else { return Ok(None) };
        let host = host.to_lowercase();
        let is_dsql = |service: &str| service == "dsql" || service.starts_with("dsql-");
        let named = config.get_options().and_then(|options| options.split_once(CLUSTER_OPTION));
        let named = named.and_then(|(_, rest)| rest.split_whitespace().next());
        let is_admin = config.get_user() == Some("admin");
        match (&host.split('.').collect::<Vec<_>>()[..], named) {
            (&[id, service, region, "on", "aws"], _) if is_dsql(service) => {
                Ok(Some(Self { id: id.into(), region: region.into(), host: host.clone(), other_names: Vec::new(), is_admin }))
            }
            (&[_, service, region, "vpce", "amazonaws", "com"], Some(id)) => {
                let public = format!("{id}.dsql.{region}.on.aws");
                let other_names = vec![public.clone(), format!("{id}.{service}.{region}.on.aws")];
                Ok(Some(Self { id: id.into(), region: region.into(), host: public, other_names, is_admin }))
            }
            (&[_, service, _, "vpce", "amazonaws", "com"], None) if is_dsql(service) => Err(
                "a VPC endpoint needs the cluster's id; end the address with ?options=-c%20amzn-cluster-id%3DID".into(),
            ),
            _ => Ok(None),
        }
    }

    /// The IAM action that signing in takes.
    pub fn action(&self) -> &'static str {
        if self.is_admin { "dsql:DbConnectAdmin" } else { "dsql:DbConnect" }
    }

    pub async fn token(&self, aws: &Aws) -> Result<String> {
        let region = aws_config::Region::new(self.region.clone());
        let config = auth_token::Config::builder().hostname(&self.host).region(region).build();
        let generator = AuthTokenGenerator::new(config.map_err(|error| anyhow!(error))?);
        let aws = aws.config().await?;
        let token = match self.is_admin {
            true => generator.db_connect_admin_auth_token(&aws).await,
            false => generator.db_connect_auth_token(&aws).await,
        };
        Ok(token.map_err(|error| anyhow!(error)).context("cannot make an IAM token")?.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signed_for(address: &str) -> Result<Option<String>, String> {
        let cluster = Cluster::of(&format!("postgres://me@{address}").parse().unwrap())?;
        Ok(cluster.map(|cluster| cluster.host))
    }

    #[test]
    fn only_dsql_endpoints_get_tokens() {
        for host in ["abc.dsql.eu-west-1.on.aws", "abc.dsql-fnh4.us-east-1.on.aws"] {
            assert_eq!(signed_for(host), Ok(Some(host.into())));
        }
        assert_eq!(signed_for("abc.dsql.us-east-1.on.aws.example.com"), Ok(None));
        assert_eq!(signed_for("vpce-1.vpce-svc-2.us-east-1.vpce.amazonaws.com"), Ok(None));
    }

    #[test]
    fn a_vpc_endpoint_needs_the_cluster_and_signs_for_its_public_name() {
        let endpoint = "vpce-1-a.dsql-fnh4.us-east-1.vpce.amazonaws.com/postgres";
        assert!(signed_for(endpoint).unwrap_err().contains("amzn-cluster-id"));
        for options in ["-c%20amzn-cluster-id%3Dabc", "-c amzn-cluster-id=abc -c timezone=UTC"] {
            let found = signed_for(&format!("{endpoint}?options={options}"));
            assert_eq!(found, Ok(Some("abc.dsql.us-east-1.on.aws".into())));
        }
    }
}
