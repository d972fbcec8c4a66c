//! Learns the source's tables from DDL or the live catalog, and applies the settings to them.

mod ddl;
mod live;
mod mapping;
mod tables;
mod types;

use anyhow::{Result, bail};
pub use ddl::parse;
pub(crate) use live::{read_live, to_ddl};
pub use mapping::map;
pub use tables::{Refusal, Tables};
pub use types::classify;

use crate::{
    config::{Config, SchemaConfig, read_text},
    database::Database,
    model::{Stop, TableName},
};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// A table as the source declares it.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceTable {
    pub name: TableName,
    /// Name and type, in order.
    pub columns: Vec<(String, String)>,
    pub key: Vec<String>,
    /// Each former name of a column, with its present one.
    pub renames: Vec<(String, String)>,
}

/// A schema file, where there is one, takes the place of the live catalog.
pub(crate) async fn load(config: &Config, database: Option<&Database>) -> Result<Tables> {
    let read =
        |text: &str, origin: &str| parse(text).map_err(|error| Stop::Usage(format!("{origin}: {error}")));
    let tables = match (&config.schema, database) {
        (Some(SchemaConfig::File(path)), _) => {
            read(&read_text(path, MAX_FILE_BYTES).map_err(Stop::Usage)?, &path.display().to_string())?
        }
        (Some(SchemaConfig::Sql(text)), _) => read(text, "schema.sql")?,
        (None, Some(database)) => read_live(database).await?,
        (None, None) => bail!(Stop::Usage(
            "schema.file: is missing; give a file of CREATE TABLE statements, or a [database] to read them from"
                .into()
        )),
    };
    Ok(map(tables, config).map_err(Stop::Usage)?)
}
