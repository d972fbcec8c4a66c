//! Learns the source's tables from DDL or the live catalog, follows their migrations, and applies the
//! settings to them. Only `live` does I/O.

mod catalog;
mod ddl;
mod filter;
mod live;
mod mapping;
mod migration;
mod proposal;
mod protection;
mod settings;
mod tables;
mod types;

use std::path::Path;

use anyhow::{Result, bail};
pub use catalog::{Catalog, CatalogOrigin, SourceColumn, SourceTable};
pub use ddl::parse;
pub(crate) use live::{read_live, to_ddl};
pub use migration::{Known, Migration, follow, map};
pub use proposal::propose;
pub use tables::{Refusal, Tables};
pub use types::classify;

use crate::{
    config::{Config, SchemaConfig, read_text},
    database::Database,
    model::Stop,
};

const MAX_FILE_BYTES: u64 = 64 << 20;

pub(crate) fn read_file(path: &Path) -> Result<String, Stop> {
    read_text(path, MAX_FILE_BYTES).map_err(Stop::Usage)
}

/// A schema file, where there is one, takes the place of the live catalog.
pub(crate) async fn load(config: &Config, database: Option<&Database>) -> Result<Catalog> {
    let read =
        |text: &str, origin: &str| parse(text).map_err(|error| Stop::Usage(format!("{origin}: {error}")));
    Ok(match (&config.schema, database) {
        (Some(SchemaConfig::File(path)), _) => read(&read_file(path)?, &path.display().to_string())?,
        (Some(SchemaConfig::Sql(text)), _) => read(text, "schema.sql")?,
        (None, Some(database)) => read_live(database).await?,
        (None, None) => bail!(Stop::Usage(
            "schema.file: is missing; give a file of CREATE TABLE statements, or a [database] to read them from"
                .into()
        )),
    })
}
