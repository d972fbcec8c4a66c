//! Makes a table's settings follow its columns through renames. Settings name columns, and nobody edits
//! them before a migration.

use std::{collections::BTreeSet, ops::Range};

use super::mapping::{hint, names_by_setting};
use crate::{
    config::{Config, Predicate, TableConfig},
    model::{KnownColumn, Lineage, TableName},
};

/// The settings that bear on one table.
pub struct Rules<'c> {
    pub own: TableConfig,
    pub config: &'c Config,
    /// The sections whose column lists and conditions apply, by name.
    lists: Vec<(String, &'c TableConfig)>,
}

impl<'c> Rules<'c> {
    /// `inherited` are sections that have applied to the table, or to another of its name.
    pub fn new(config: &'c Config, table: &TableName, inherited: &BTreeSet<String>) -> Self {
        let with_lists = config.tables.iter().filter(|(_, section)| section.guards_columns());
        let lists = with_lists.map(|(name, section)| (name.to_string(), section));
        Self {
            own: TableConfig {
                history: Some(config.has_history(table)),
                ..config.tables.get(table).cloned().unwrap_or_default()
            },
            config,
            lists: lists.filter(|(name, _)| *name == table.to_string() || inherited.contains(name)).collect(),
        }
    }

    pub fn sections(&self) -> BTreeSet<String> {
        self.lists.iter().map(|(name, _)| name.clone()).collect()
    }

    pub fn mentions(&self, name: &str) -> bool {
        let mut listed = self.lists.iter().flat_map(|(_, section)| section.guarded_names());
        self.own_section_mentions(name) || listed.any(|(_, listed)| listed == name)
    }

    pub fn hides_columns(&self) -> bool {
        self.lists.iter().any(|(_, section)| section.hides_columns())
    }

    /// `called` are the names by which the settings know the column, here and in the next.
    pub fn hashes(&self, called: &BTreeSet<String>) -> bool {
        self.lists.iter().flat_map(|(_, section)| &section.hash_columns).any(|name| called.contains(name))
    }

    pub fn filters_by(&self, called: &BTreeSet<String>) -> bool {
        let conditions = self.lists.iter().flat_map(|(_, section)| &section.condition);
        conditions.flat_map(|(_, names)| names).any(|name| called.contains(name))
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Predicate> {
        self.lists.iter().flat_map(|(_, section)| &section.condition).map(|(predicate, _)| predicate)
    }

    pub fn own_section_mentions(&self, name: &str) -> bool {
        let own = &self.own;
        own.guarded_names().any(|(_, listed)| listed == name)
            || own.renamed.iter().any(|(old, new)| old == name || new == name)
            || own.lookback.as_ref().is_some_and(|lookback| lookback.column == name)
            || own.sort_by.iter().any(|key| key.column.eq_ignore_ascii_case(name))
            || own.partition_by.iter().any(|text| text[partition_column(text)].eq_ignore_ascii_case(name))
    }

    pub fn leaves_out(&self, called: &BTreeSet<String>, is_key: bool) -> bool {
        let is_listed = |list: &Vec<String>| list.iter().any(|name| called.contains(name));
        self.lists.iter().any(|(_, section)| {
            section.exclude_columns.as_ref().is_some_and(is_listed)
                || section.include_columns.as_ref().is_some_and(|list| !is_key && !is_listed(list))
        })
    }

    /// The table's own settings, with each column under its present name, and without what concerned
    /// a column that is gone. Fails for a name that no column has had.
    pub fn resolve(&self, lineage: &Lineage) -> Result<TableConfig, String> {
        let mut settings = self.own.clone();
        for (key, name) in
            settings.guarded_names().chain(settings.renamed.keys().map(|name| ("renamed", name)))
        {
            if !lineage.mentioned.contains(name) {
                let known =
                    lineage.columns.iter().flat_map(|column| names_by_setting(&column.name, &settings));
                return Err(format!(
                    "{key}: there is no column {name}{}",
                    hint(name, &known.collect::<Vec<_>>())
                ));
            }
        }
        settings.partition_by.retain_mut(|text| {
            let span = partition_column(text);
            present_name(&text[span.clone()], lineage).map(|name| text.replace_range(span, &name)).is_some()
        });
        settings
            .sort_by
            .retain_mut(|key| present_name(&key.column, lineage).map(|name| key.column = name).is_some());
        settings.lookback = settings.lookback.take().and_then(|mut lookback| {
            lookback.column = present_name(&lookback.column, lineage)?;
            Some(lookback)
        });
        Ok(settings)
    }
}

/// None if its column is gone. A name that was never a column's stays, for its user to refuse.
fn present_name(name: &str, lineage: &Lineage) -> Option<String> {
    let is_it = |other: &String| other.eq_ignore_ascii_case(name);
    let mirrored = || lineage.columns.iter().filter(|column| column.standing.is_mirrored());
    if mirrored().any(|column| is_it(&column.name)) || !lineage.mentioned.iter().any(is_it) {
        return Some(name.to_owned());
    }
    mirrored().find(|column: &&KnownColumn| column.called.iter().any(is_it)).map(|column| column.name.clone())
}

/// Where the column is in `column`, `day(column)` or `bucket(16, column)`.
pub fn partition_column(text: &str) -> Range<usize> {
    let arguments =
        text.split_once('(').and_then(|(_, rest)| rest.trim_end().strip_suffix(')')).unwrap_or(text);
    let column =
        arguments.split(',').find(|argument| argument.trim().parse::<u32>().is_err()).unwrap_or(arguments);
    let column = column.trim().trim_matches('"');
    let start = text.rfind(column).unwrap_or(0);
    start..start + column.len()
}
