//! What becomes of each of the source's tables.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Catalog, Migration, mapping::hint};
use crate::{
    config::TableFilter,
    model::{Lineage, Stop, TableId, TableName, TableSchema, Version},
};

#[derive(Clone, Debug)]
pub struct Tables {
    pub mirrored: Vec<Arc<TableSchema>>,
    /// Wanted, but not to be mirrored until someone changes the table or its settings.
    pub refused: BTreeMap<TableName, Refusal>,
    /// Wanted, but with neither a history nor a primary key to match updates and deletes by.
    pub keyless: BTreeSet<TableName>,
    pub watermarks: Option<TableName>,
    pub filter: TableFilter,
    pub catalog: Arc<Catalog>,
    /// What to remember from now on, by source name.
    pub lineages: BTreeMap<String, Lineage>,
    /// What has happened since the lineages that were known.
    pub migrations: Vec<Migration>,
    /// Names that the schema file has dropped or renamed, each with the table that it became.
    pub former_names: BTreeMap<TableName, Option<TableName>>,
    /// Set if the catalog is live and scans can mend the sink. A record of a table that the catalog lacks
    /// is then no dead letter: the table is gone, or is scanned under its new name.
    pub passes_over_the_unknown: bool,
    /// A scan stands in for each table's records up to here, so one that does not fit is no dead letter.
    pub doubted_until: BTreeMap<TableId, Version>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub reason: String,
    /// Set if all that is wrong is that another table wants the same target.
    pub(super) contender: Option<Arc<TableSchema>>,
}

impl Tables {
    /// The mirrored tables, then the refused ones.
    pub fn wanted(&self) -> impl Iterator<Item = &TableName> {
        self.mirrored.iter().map(|table| &table.name).chain(self.refused.keys())
    }

    /// Finds a table's source name, by that or by its name in the sink.
    pub fn find(&self, text: &str) -> Result<&TableName, String> {
        let name = TableName::parse(text);
        let by_target = || {
            let mut in_sink = self.mirrored.iter().flat_map(TableSchema::in_sink);
            in_sink.find(|table| table.target == name).map(|table| &table.name)
        };
        self.wanted().find(|wanted| **wanted == name).or_else(by_target).ok_or_else(|| {
            let known: Vec<_> = self.wanted().map(ToString::to_string).collect();
            format!("no mirrored table is named {name}{}", hint(&name.to_string(), &known))
        })
    }

    /// The same, for a table that must not be refused.
    pub fn named(&self, text: &str) -> Result<&Arc<TableSchema>, String> {
        let name = self.find(text)?;
        self.mirrored
            .iter()
            .find(|table| table.name == *name)
            .ok_or_else(|| self.refused[name].reason.clone())
    }

    /// For a verb that cannot leave a table for later.
    pub fn without_refusals(self) -> Result<Self, Stop> {
        match self.refused.values().next() {
            Some(refusal) => Err(Stop::Usage(refusal.reason.clone())),
            None => Ok(self),
        }
    }

    pub fn has_contenders(&self) -> bool {
        self.refused.values().any(|refusal| refusal.contender.is_some())
    }

    /// A table that already has its target keeps it, whichever others come to want it.
    pub fn favour_incumbents(&mut self, is_incumbent: impl Fn(&TableSchema) -> bool) {
        let incumbents =
            self.refused.extract_if(.., |_, refusal| refusal.contender.as_deref().is_some_and(&is_incumbent));
        self.mirrored.extend(incumbents.filter_map(|(_, refusal)| refusal.contender));
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.mirrored == other.mirrored && self.refused == other.refused && self.keyless == other.keyless
    }
}
