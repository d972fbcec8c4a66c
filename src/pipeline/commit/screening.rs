//! Before a batch is merged: finds the changes that a migration may have given another meaning.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context as _, Result};
use tokio::time::timeout;

use super::Commit;
use crate::{
    model::{Fault, Lineage, TableId, TableName, Version},
    normalize::Misfit,
    pipeline::context::Context,
};

const READ_WITHIN: Duration = Duration::from_secs(10);

impl Commit<'_> {
    /// An excluded column may have taken the name of a mirrored one, which no record would show. The catalog is
    /// read after the batch was, so it shows every migration that came before any of its changes.
    ///
    /// An unknown column in a chunked record, or on a second lane, may also be the first sign of a plain migration.
    ///
    /// Leaves behind each table that has changed, and returns whether there was one.
    pub(super) async fn confirm_columns(&mut self) -> Result<bool> {
        let context = self.context;
        let Some(database) = context.database.as_ref() else { return Ok(false) };
        let with_unknown_columns = self.with_unknown_columns();
        // Their changes may be held for a later batch.
        let mut tables = with_unknown_columns.clone();
        tables.extend(self.owed.keys().filter(|_| context.config.guards_columns()));
        if tables.is_empty() {
            return Ok(false);
        }
        let read = timeout(READ_WITHIN, database.catalog()).await;
        let catalog = read.context("cannot read the database's schema: no answer").flatten();
        let mut has_changed = false;
        for id in tables {
            let table = self.roster.get_mut(id);
            match &catalog {
                Ok(None) => break,
                Ok(Some(catalog)) => {
                    let known = context.lease.manifest().lineages.get(&table.name().to_string()).cloned();
                    if catalog.table(table.name()).zip(known).is_some_and(|(now, known)| now.is_as(&known)) {
                        continue;
                    }
                    has_changed = true;
                }
                Err(error) if table.schema().is_some_and(|schema| schema.has_column_list) => {
                    let remedy = "A table with a column list is written only while the database can show that no \
                        excluded column has been renamed. It catches up by itself; `dsql-mirror check` tries the database.";
                    table.fail(Fault::of(error).with_remedy(remedy))?;
                }
                Err(error) if with_unknown_columns.contains(&id) => table.fail(Fault::of(error))?,
                Err(_) => continue,
            }
            self.owed.entry(id).or_default();
            self.leave_behind(id);
        }
        Ok(has_changed)
    }

    fn with_unknown_columns(&self) -> BTreeSet<TableId> {
        let can_doubt = self.lane.normalizer().passes_over_the_unknown();
        let misfits = self.batch.misfits.iter().filter(|(name, misfit, version)| {
            can_doubt
                && matches!(misfit, Misfit::Column(_))
                && self.would_apply(name, *version)
                && !self.passes_over(name)
        });
        misfits.map(|(name, ..)| name.id()).collect()
    }

    /// Its records are read again, or by another lane, and are judged then.
    fn passes_over(&self, name: &TableName) -> bool {
        let table = self.roster.find(&name.to_string());
        table.is_some_and(|table| self.stopped.contains(&table.id()) || !self.lane.serves(table))
    }

    /// The catalog does not explain these, so they are from a migration that began and ended between two looks.
    /// The doubt drops them from this batch, and is stored no later than its checkpoint.
    pub(super) fn note_misfits(&self) {
        let lease = &self.context.lease;
        let can_doubt = self.lane.normalizer().passes_over_the_unknown();
        let mut vanished: BTreeMap<_, (Vec<&[String]>, Version)> = BTreeMap::new();
        for (name, misfit, version) in self.batch.misfits.iter() {
            match misfit {
                Misfit::Value(column) => {
                    // A scan's own rows are at its floor.
                    let is_scanned = lease.manifest().table(name).floor == Some(version);
                    if is_scanned || self.would_apply(name, version) {
                        lease.change().note_mistyped(name, column);
                    }
                }
                Misfit::Column(column) if can_doubt && !self.passes_over(name) => {
                    self.doubt(
                        name,
                        version,
                        &format!("records have a column {column} that the catalog does not account for"),
                    );
                }
                Misfit::Table(columns) if can_doubt && !columns.is_empty() => {
                    let (images, newest) = vanished.entry(name).or_default();
                    images.push(columns);
                    *newest = version.max(*newest);
                }
                _ => {}
            }
        }
        for (name, (images, version)) in vanished {
            self.note_vanished(name, &images, version);
        }
    }

    /// It may be a table of ours, which was renamed and then got its name back. `images` are its records' names.
    fn note_vanished(&self, name: &TableName, images: &[&[String]], version: Version) {
        let Context { lease, clock, .. } = self.context;
        let gone_at = lease.manifest().lineages.get(&name.to_string()).and_then(|lineage| lineage.gone_at);
        if gone_at.is_some_and(|gone_at| version <= gone_at) {
            return;
        }
        lease.change().note_vanished(name, version.max(Version::at(clock.now())), clock.now());
        // A delete has only its key, which would fit most tables.
        let fullest = images.iter().max_by_key(|names| names.len()).copied().unwrap_or_default();
        for table in self.lane.normalizer().tables() {
            let fits =
                lease.manifest().lineages.get(&table.name.to_string()).is_some_and(|it| has_all(it, fullest));
            if fits {
                self.doubt(&table.name, version, &format!("records of {name} may be its own"));
            }
        }
    }

    fn would_apply(&self, table: &TableName, version: Version) -> bool {
        self.context.lease.manifest().table(table).drops_until().is_none_or(|until| version > until)
    }

    fn doubt(&self, table: &TableName, version: Version, sign: &str) {
        let now = self.context.clock.now();
        if self.would_apply(table, version) {
            self.context.lease.change().doubt(table, version.max(Version::at(now)), sign, now);
        }
    }
}

fn has_all(lineage: &Lineage, names: &[String]) -> bool {
    let has = |name: &String| {
        lineage.column_named(name).is_some() || lineage.former_names.iter().any(|former| former.name == *name)
    };
    names.iter().all(has)
}
