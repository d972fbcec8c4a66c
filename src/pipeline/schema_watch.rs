//! Notices a schema change by the names in records that the schema does not know.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{context::Context, patience::wait_out};
use crate::{
    model::{Outage, TableName},
    normalize::Unknown,
    observe::Trouble,
    schema::Tables,
};

/// The live schema is read again for the same unknown name only this often.
const RECONSIDER_EVERY: Duration = Duration::from_secs(600);
const MAX_NAMES: usize = 1000;
const READ_WITHIN: Duration = Duration::from_secs(60);
const LOOK_FOR_KEYLESS_EVERY: Duration = Duration::from_secs(30);

pub struct SchemaWatch {
    context: Arc<Context>,
    /// What the session reads records by.
    tables: Tables,
    fresh: Unknown,
    considered: Unknown,
    since: Instant,
    _keyless: AbortOnDropHandle<()>,
}

impl SchemaWatch {
    pub fn new(context: Arc<Context>, tables: Tables) -> Self {
        warn_of_keyless(&context, &tables.keyless);
        Self {
            _keyless: AbortOnDropHandle::new(tokio::spawn(look_for_keyless(context.clone()))),
            context,
            tables,
            fresh: Unknown::new(),
            considered: Unknown::new(),
            since: Instant::now(),
        }
    }

    pub fn note(&mut self, names: &mut Unknown) {
        self.fresh.append(names);
    }

    /// Returns the database's tables if new names show that they have changed. Otherwise warns of unknown columns.
    pub async fn reconsider(&mut self) -> Result<Option<Tables>> {
        let mut unknown = std::mem::take(&mut self.fresh);
        if self.since.elapsed() > RECONSIDER_EVERY {
            self.considered.clear();
            self.since = Instant::now();
        }
        unknown.retain(|name| self.considered.len() < MAX_NAMES && self.considered.insert(name.clone()));
        if !unknown.is_empty()
            && let Some(new) = self.changed_tables().await?
        {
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

    /// The database's tables, if they have changed.
    pub async fn changed_tables(&self) -> Result<Option<Tables>> {
        let Some(mut new) = read_live(&self.context).await? else { return Ok(None) };
        new.favour_incumbents(|table| self.context.lease.manifest().is_incumbent(table));
        if new.is_same_as(&self.tables) {
            return Ok(None);
        }
        tracing::info!("the database's schema has changed");
        Ok(Some(new))
    }
}

/// None unless the schema follows the database. Records cannot be read without it, so this waits out an outage.
pub async fn read_live(context: &Context) -> Result<Option<Tables>> {
    let Some(database) = &context.database else { return Ok(None) };
    let read = || async {
        let late =
            |_| Err(Outage(anyhow!("cannot read the database's schema: no answer for a minute")).into());
        timeout(READ_WITHIN, database.tables()).await.unwrap_or_else(late)
    };
    wait_out(&context.board, context.until.is_service(), read).await
}

/// Such a table may never have a record to give it away.
async fn look_for_keyless(context: Arc<Context>) {
    let Some(database) = &context.database else { return };
    loop {
        sleep(LOOK_FOR_KEYLESS_EVERY).await;
        match database.tables().await {
            Ok(Some(tables)) => warn_of_keyless(&context, &tables.keyless),
            Ok(None) => return,
            Err(error) => tracing::debug!("{error:#}"),
        }
    }
}

fn warn_of_keyless(context: &Context, tables: &BTreeSet<TableName>) {
    let troubles = tables.iter().map(|table| {
        let message = format!(
            "{table} has no primary key, so its updates and deletes cannot be matched; it is left out"
        );
        (
            table.to_string(),
            Trouble::warning(message, "Create it with a primary key, or add it to tables.exclude."),
        )
    });
    context.board.set_troubles("keyless", troubles);
}
