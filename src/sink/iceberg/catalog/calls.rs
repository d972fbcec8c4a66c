//! The REST calls that we make, and the IAM actions by which AWS's catalogs judge each.

use reqwest::Method;

use crate::config::{Flavor, RestConfig};

#[derive(Clone, Copy)]
pub enum Operation {
    Config,
    LoadNamespace,
    CreateNamespace,
    CreateTable,
    LoadTable,
    UpdateTable,
    DropTable,
}

impl Operation {
    pub fn method(self) -> Method {
        match self {
            Self::Config | Self::LoadNamespace | Self::LoadTable => Method::GET,
            Self::CreateNamespace | Self::CreateTable | Self::UpdateTable => Method::POST,
            Self::DropTable => Method::DELETE,
        }
    }

    /// As a label of the count of requests.
    pub fn kind(self) -> &'static str {
        match self {
            Self::LoadTable => "load",
            Self::UpdateTable => "commit",
            Self::CreateTable => "create",
            Self::Config | Self::LoadNamespace | Self::CreateNamespace | Self::DropTable => "other",
        }
    }

    /// A refusal from S3 Tables names only the first of a call's actions, so we name them all.
    pub fn iam_actions(self, config: &RestConfig) -> Option<&'static str> {
        Some(match (config.flavor, self) {
            (Flavor::Plain, _) => return None,
            (Flavor::Glue, Self::Config) => "glue:GetCatalog",
            (Flavor::Glue, Self::LoadNamespace) => "glue:GetDatabase",
            (Flavor::Glue, Self::CreateNamespace) => "glue:CreateDatabase",
            (Flavor::Glue, Self::CreateTable) => "glue:CreateTable",
            (Flavor::Glue, Self::LoadTable) if config.vended_credentials => {
                "glue:GetTable and lakeformation:GetDataAccess"
            }
            (Flavor::Glue, Self::LoadTable) => "glue:GetTable",
            (Flavor::Glue, Self::UpdateTable) => "glue:UpdateTable",
            (Flavor::Glue, Self::DropTable) => "glue:DeleteTable",
            (Flavor::S3Tables, Self::Config) => "s3tables:GetTableBucket",
            (Flavor::S3Tables, Self::LoadNamespace) => "s3tables:GetNamespace",
            (Flavor::S3Tables, Self::CreateNamespace) => "s3tables:CreateNamespace",
            (Flavor::S3Tables, Self::CreateTable) => "s3tables:CreateTable and s3tables:PutTableData",
            (Flavor::S3Tables, Self::LoadTable) => {
                "s3tables:GetTableMetadataLocation and s3tables:GetTableData"
            }
            (Flavor::S3Tables, Self::UpdateTable) => {
                "s3tables:UpdateTableMetadataLocation, s3tables:PutTableData and s3tables:GetTableData"
            }
            (Flavor::S3Tables, Self::DropTable) => "s3tables:DeleteTable",
        })
    }
}
