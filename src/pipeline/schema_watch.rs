//! Notices a schema change by the names in records that the schema does not know.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::Pipeline;
use crate::{normalize::Unknown, schema::Tables};

/// The live schema is read again for the same unknown name only this often.
const RECONSIDER_EVERY: Duration = Duration::from_secs(600);
const MAX_NAMES: usize = 1000;

pub struct SchemaWatch {
    fresh: Unknown,
    considered: Unknown,
    since: Instant,
}

impl Default for SchemaWatch {
    fn default() -> Self {
        Self { fresh: Unknown::new(), considered: Unknown::new(), since: Instant::now() }
    }
}

impl SchemaWatch {
    pub fn note(&mut self, names: &mut Unknown) {
        self.fresh.append(names);
    }

    /// Returns the database's tables if they have changed. Otherwise warns of unknown columns.
    pub async fn reconsider(&mut self, pipeline: &Pipeline) -> Result<Option<Tables>> {
        let mut unknown = std::mem::take(&mut self.fresh);
        if self.since.elapsed() > RECONSIDER_EVERY {
            *self = Self::default();
        }
        unknown.retain(|name| self.considered.len() < MAX_NAMES && self.considered.insert(name.clone()));
        if let Some(database) = pipeline.database.as_ref().filter(|_| !unknown.is_empty())
            && let Some(new) = database.tables().await?
            && (&new.mirrored, &new.keyless) != (&pipeline.tables.mirrored, &pipeline.tables.keyless)
        {
            tracing::info!("the database's schema has changed");
            return Ok(Some(new));
        }
        for (table, column) in unknown.iter().filter_map(|(table, column)| Some((table, column.as_ref()?))) {
            tracing::warn!(
                "records of {table} have a column {column:?} that the schema lacks. Add it there or, if it was \
                 renamed, set `renamed` under [table.\"{table}\"]"
            );
        }
        Ok(None)
    }
}
