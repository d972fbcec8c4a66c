//! Finds which known table a table of the catalog is: by its oid where that can be compared, else by its name.

use std::collections::BTreeSet;

use super::{Findings, Known, columns::Comparison};
use crate::{
    config::Config,
    model::{ColumnNumber, FormerName, KnownColumn, Lineage, TableName, Version},
    schema::{Catalog, CatalogOrigin, SourceColumn, SourceTable, mapping::names_by_setting, settings::Rules},
};

#[derive(Clone, Copy)]
pub struct Tracer<'a> {
    pub catalog: &'a Catalog,
    pub known: &'a Known,
    pub config: &'a Config,
    pub now: Version,
}

impl<'a> Tracer<'a> {
    /// Returns the table's lineage from now on.
    pub fn trace(&self, table: &SourceTable) -> (Lineage, Rules<'a>, Findings) {
        let name = table.name.to_string();
        let namesake = self.known.lineages.get(&name).filter(|lineage| !lineage.id.is_empty());
        let itself = self.find_by_oid(table).filter(|(_, old)| !self.is_coincidence(table, old, namesake));
        let ancestors = namesake.into_iter().chain(itself.map(|(_, lineage)| lineage));
        let inherited: BTreeSet<_> = ancestors.flat_map(|lineage| lineage.sections.clone()).collect();
        let rules = Rules::new(self.config, &table.name, &inherited);

        let mut findings = Findings::default();
        // It is a namesake's sink table that this one gets.
        let predecessor = namesake.filter(|old| self.catalog.continues(old) && !table.could_follow(old));
        if predecessor.is_some() {
            findings.steps.push("its name now means another table".into());
            findings.ambiguities.clone_from(&findings.steps);
            findings.discards = true;
        }
        let before = match (itself, namesake) {
            (Some((former, lineage)), _) => {
                if *former != name || lineage.gone_at.is_some() {
                    findings.steps.push(self.arrival(former, &name));
                    findings.wants_scan = true;
                }
                lineage.clone()
            }
            (None, Some(old)) if predecessor.is_none() => {
                // The file that it was known from may have been out of date.
                findings.wants_scan = self.catalog.read_at().is_some();
                self.renumbered(old, table, &rules)
            }
            (None, _) => {
                if namesake.is_none() && !self.known.lineages.is_empty() {
                    findings.steps.push("it is new".into());
                    // Its late records may carry other names, for it or for its columns.
                    findings.wants_scan = self.catalog.read_at().is_some();
                }
                self.founded(table, &rules)
            }
        };
        let comparison = Comparison { tracer: self, table, before: &before, namesake, rules: &rules };
        let after = comparison.run(&mut findings);
        if itself.is_none() {
            findings.leaks.extend(namesake.and_then(|old| possible_leak(old, &after, &rules)));
        }
        (after, rules, findings)
    }

    /// A restored cluster may hand out the old oids to other tables. It shows in that every name has another
    /// oid at once, and in columns that are more like those of the table's namesake.
    fn is_coincidence(&self, table: &SourceTable, same_oid: &Lineage, namesake: Option<&Lineage>) -> bool {
        let likeness =
            |old: &Lineage| table.columns.iter().filter(|it| old.column_named(&it.name).is_some()).count();
        let has_another_oid = |(name, old): (&String, &Lineage)| {
            self.catalog.table(&TableName::parse(name)).is_some_and(|now| now.oid != old.oid)
        };
        namesake.is_some_and(|namesake| likeness(namesake) > likeness(same_oid))
            && self.known.lineages.iter().filter(|(_, old)| old.gone_at.is_none()).all(has_another_oid)
    }

    /// With its name then. A table that has had several names is known under each, and the last one counts.
    fn find_by_oid(&self, table: &SourceTable) -> Option<(&'a String, &'a Lineage)> {
        let same = self
            .known
            .lineages
            .iter()
            .filter(|(_, old)| table.could_follow(old) && self.catalog.continues(old));
        same.max_by_key(|(_, old)| old.gone_at.unwrap_or(Version(i64::MAX)))
    }

    fn arrival(&self, former: &str, name: &str) -> String {
        let target = self.known.targets.get(former).filter(|_| self.config.database.is_none());
        match target {
            _ if former == name => "it is mirrored again".into(),
            Some(target) => format!("it was {former}, whose rows it has only if its target is {target}"),
            None => format!("it was {former}"),
        }
    }

    /// The lineage of a table that has no known past.
    fn founded(&self, table: &SourceTable, rules: &Rules) -> Lineage {
        let id = match &self.catalog.origin {
            CatalogOrigin::Live { .. } if self.known.lineages.values().all(|old| old.oid != table.oid) => {
                table.oid.to_string()
            }
            CatalogOrigin::Live { read_at } => format!("{}@{}", table.oid, read_at.0),
            CatalogOrigin::File { trail } => format!("{}@{:x}", table.oid, trail.last().unwrap_or(&0)),
        };
        // A file may show renames from before the mirror's time, whose records are still in the stream.
        let has_one_holder = |(name, number): &&(String, ColumnNumber)| {
            table.column(*number).is_some_and(|column| column.name != *name)
                && table.namings.iter().all(|(other, holder)| other != name || holder == number)
        };
        let former = |(name, number): &(String, ColumnNumber)| FormerName {
            name: name.clone(),
            number: *number,
            until: Version::default(),
        };
        let blank = Lineage {
            id,
            former_names: table.namings.iter().filter(has_one_holder).map(former).collect(),
            ..Lineage::default()
        };
        Comparison { tracer: self, table, before: &blank, namesake: None, rules }.lineage()
    }

    /// The old lineage in the catalog's own numbers, matched by name. A column that has no match gets a negative one.
    fn renumbered(&self, old: &Lineage, table: &SourceTable, rules: &Rules) -> Lineage {
        let founded = self.founded(table, rules);
        let is_free = |column: &&SourceColumn| old.column_named(&column.name).is_none();
        let mut taken = BTreeSet::new();
        let mut columns = Vec::new();
        for (unmatched, known) in (1..).zip(&old.columns) {
            let is_renamed = |column: &&SourceColumn| {
                let is_named = |formers: &[FormerName], name: &str, number| {
                    formers.iter().any(|former| former.name == name && former.number == number)
                };
                names_by_setting(&column.name, &rules.own).contains(&known.name)
                    || is_named(&founded.former_names, &known.name, column.number)
                    // The file has been rolled back.
                    || is_named(&old.former_names, &column.name, known.number)
            };
            let same =
                table.column_named(&known.name).or(table.columns.iter().filter(is_free).find(is_renamed));
            let number = same.map(|column| column.number).filter(|number| taken.insert(*number));
            columns.push(KnownColumn { number: number.unwrap_or(ColumnNumber(-unmatched)), ..known.clone() });
        }
        let new_number =
            |number| Some(columns[old.columns.iter().position(|known| known.number == number)?].number);
        let former_names = old.former_names.iter().filter_map(|former| {
            Some(FormerName {
                number: new_number(former.number).filter(|number| number.0 > 0)?,
                ..former.clone()
            })
        });
        Lineage {
            key: old.key.iter().filter_map(|number| new_number(*number)).collect(),
            former_names: former_names.collect(),
            columns,
            ..founded
        }
    }
}

/// Where only names can be compared, an excluded or hashed column that goes while another comes may be that one.
fn possible_leak(old: &Lineage, new: &Lineage, rules: &Rules) -> Option<String> {
    let has_gone = |column: &&KnownColumn| {
        (!column.standing.is_mirrored() || rules.hashes(&column.called))
            && !column.called.is_empty()
            && new
                .columns
                .iter()
                .all(|other| other.name != column.name && other.called.is_disjoint(&column.called))
    };
    let gone = old.columns.iter().find(has_gone)?;
    let come = new.columns.iter().find(|column| {
        column.standing.is_mirrored()
            && !rules.hashes(&column.called)
            && old.column_named(&column.name).is_none()
    })?;
    let (what, setting) =
        if gone.standing.is_mirrored() { ("hashed", "hash") } else { ("excluded", "exclude") };
    Some(format!(
        "the {what} column {} is gone, and the new column {} may be the same one. If so, add it to {setting}_columns first",
        gone.name, come.name
    ))
}
