//! The ways in which records do not fit the schema. Each may be the first sign of a migration.

use std::collections::BTreeMap;

use crate::model::{TableName, Version};

/// Bad input must not fill the memory with names.
const MAX_MISFITS: usize = 2000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Misfit {
    /// The schema lacks the table. With the names in the record's image, if it has one.
    Table(Vec<String>),
    /// A name that no column had at the record's time, as far as is known.
    Column(String),
    Key,
    /// This column's type could not have held the value.
    Value(String),
}

/// Each with the newest commit time that it came at.
#[derive(Clone, Debug, Default)]
pub struct Misfits(BTreeMap<(TableName, Misfit), Version>);

impl Misfits {
    #[cold]
    pub fn note(&mut self, table: &TableName, misfit: Misfit, version: Version) {
        let key = (table.clone(), misfit);
        if self.0.len() < MAX_MISFITS || self.0.contains_key(&key) {
            let newest = self.0.entry(key).or_insert(version);
            *newest = version.max(*newest);
        }
    }

    pub fn add(&mut self, others: Self) {
        for ((table, misfit), version) in others.0 {
            self.note(&table, misfit, version);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&TableName, &Misfit, Version)> {
        self.0.iter().map(|((table, misfit), version)| (table, misfit, *version))
    }
}
