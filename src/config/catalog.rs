//! The keys of `[sink]` that choose an Iceberg catalog, and the limits that come with it.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    CatalogConfig, Flavor, OAuthConfig, RestConfig, SinkConfig, section::Section, sections::location,
};
use crate::platform::objects::Location;

pub const S3_TABLES_INTERVAL: Duration = Duration::from_secs(60);
/// S3 Tables keeps every snapshot for this long, and refuses a table whose metadata is larger than this.
const S3_TABLES_KEEPS: Duration = Duration::from_secs(120 * 3600);
const S3_TABLES_METADATA_BYTES: f64 = 50e6;
/// A commit's snapshot and log entry as Iceberg's Java library writes them, with its share of compactions.
const METADATA_BYTES_PER_COMMIT: f64 = 1300.0;

pub fn read(section: &mut Section, folder: &Path) -> CatalogConfig {
    let rest = match section.choice("catalog", &["sqlite", "rest", "glue", "s3tables"]) {
        "sqlite" => return sqlite(section, folder),
        "rest" => rest(section),
        "glue" => RestConfig {
            warehouse: Some(section.required("warehouse", "the AWS account id")),
            location: Some(section.required("location", "the s3:// prefix for new tables")),
            vended_credentials: section.flag("lake_formation").unwrap_or(false),
            url: section.text("url"),
            ..signed(section, Flavor::Glue, Some("glue".into()))
        },
        _ => RestConfig {
            warehouse: Some(section.required("warehouse", "the table bucket's ARN")),
            location: section.text("location"),
            url: section.text("url"),
            ..signed(section, Flavor::S3Tables, Some("s3tables".into()))
        },
    };
    CatalogConfig::Rest(Box::new(rest))
}

fn sqlite(section: &mut Section, folder: &Path) -> CatalogConfig {
    let Location::Folder(warehouse) = location(section, "warehouse", "warehouse", folder) else {
        section.problem("warehouse", "must be a folder for catalog = \"sqlite\"; on S3 use another catalog");
        return CatalogConfig::Sqlite { warehouse: PathBuf::new() };
    };
    CatalogConfig::Sqlite { warehouse }
}

fn rest(section: &mut Section) -> RestConfig {
    let signing_name = section.text("signing_name");
    let warehouse = section.text("warehouse");
    // AWS's own guide sets S3 Tables up as a plain REST catalog.
    let is_table_bucket = |name: &String| name.starts_with("arn:") && name.contains(":s3tables:");
    let is_s3_tables =
        signing_name.as_deref() == Some("s3tables") || warehouse.as_ref().is_some_and(is_table_bucket);
    RestConfig {
        url: Some(section.required("url", "the catalog's address, without /v1")),
        warehouse,
        location: section.text("location"),
        vended_credentials: section.flag("vended_credentials").unwrap_or(!is_s3_tables),
        ..signed(section, if is_s3_tables { Flavor::S3Tables } else { Flavor::Plain }, signing_name)
    }
}

/// Only how the catalog is signed in to; the caller adds where it is.
fn signed(section: &mut Section, flavor: Flavor, signing_name: Option<String>) -> RestConfig {
    let oauth = section.text("client_id").map(|client_id| OAuthConfig {
        client_id,
        client_secret: section.required("client_secret", "the secret of client_id").into(),
        url: section.text("oauth_url"),
        scope: section.text("scope").unwrap_or("catalog".into()),
    });
    RestConfig {
        flavor,
        signing_name,
        oauth,
        token: section.text("token").map(Into::into),
        url: None,
        warehouse: None,
        location: None,
        vended_credentials: false,
    }
}

pub fn warnings(sink: &SinkConfig, interval: Duration) -> Vec<(String, String)> {
    let mut warnings = Vec::new();
    let bytes = S3_TABLES_KEEPS.div_duration_f64(interval) * METADATA_BYTES_PER_COMMIT;
    if sink.is_s3_tables() && bytes > S3_TABLES_METADATA_BYTES {
        warnings.push((
            format!(
                "at commit.interval = {}, a table that is always changing gathers about {:.0} MB of metadata in \
                 the 120 hours for which S3 Tables keeps snapshots, and commits are refused past 50 MB",
                humantime::format_duration(interval),
                bytes / 1e6
            ),
            "Set commit.interval = \"60s\", or lower the tables' maxSnapshotAgeHours in S3 Tables.".into(),
        ));
    }
    if matches!(sink, SinkConfig::Iceberg(iceberg) if iceberg.keep_snapshots >= iceberg.purge_deleted_after) {
        warnings.push((
            "sink.keep_snapshots keeps deleted rows for longer than sink.purge_deleted_after allows".into(),
            "Make keep_snapshots the shorter.".into(),
        ));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn config(sink: &str, more: &str) -> Config {
        Config::parse(&format!("{more}\n[sink]\ncatalog = 'rest'\nurl = 'http://c'\n{sink}"), Path::new("/"))
            .unwrap()
    }

    #[test]
    fn s3_tables_is_recognised_however_it_is_reached() {
        for sink in [
            "signing_name = 's3tables'",
            "warehouse = 'arn:aws:s3tables:us-east-1:111122223333:bucket/lake'",
            "signing_name = 'glue'\nwarehouse = '111122223333:s3tablescatalog/lake'",
        ] {
            assert_eq!(config(sink, "").commit.interval, S3_TABLES_INTERVAL, "{sink}");
            assert!(config(sink, "commit.interval = '20s'").warnings().is_empty());
            assert!(config(sink, "commit.interval = '10s'").warnings()[0].0.contains("50 MB"));
        }
        let plain = config("warehouse = 'lake'", "commit.interval = '1s'");
        assert!(!plain.sink.is_s3_tables() && plain.warnings().is_empty());
    }
}
