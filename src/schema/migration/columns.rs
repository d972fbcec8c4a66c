//! What has become of a table's columns, and whether records can still be read by their names.
//!
//! The live catalog shows only where the migrations since the last look have ended, and a late record may be from any
//! step on the way. So of several changes at once, only those are trusted that no order of steps could confuse.

use std::collections::BTreeSet;

use super::{Findings, Tracer};
use crate::{
    model::{ColumnNumber, FormerName, KnownColumn, Lineage, Newcomers, Played, Standing},
    schema::{
        CatalogOrigin, SourceColumn, SourceTable, classify, mapping::names_by_setting, settings::Rules,
    },
};

pub struct Comparison<'a> {
    pub tracer: &'a Tracer<'a>,
    pub table: &'a SourceTable,
    /// In the table's own numbers.
    pub before: &'a Lineage,
    /// What was known under the table's name, which may have been another table.
    pub namesake: Option<&'a Lineage>,
    pub rules: &'a Rules<'a>,
}

/// How many columns of each kind there are.
#[derive(Default)]
struct Tally {
    renamed: i32,
    added: i32,
    dropped: i32,
}

impl Comparison<'_> {
    /// Returns the lineage from now on.
    pub fn run(&self, findings: &mut Findings) -> Lineage {
        let mut after = self.lineage();
        let tally = self.describe(&after, findings);
        self.find_reused_names(&after, findings);
        if after.key != self.before.key {
            let names = |lineage: &Lineage| {
                let columns = lineage.key.iter().filter_map(|number| lineage.column(*number));
                columns.map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
            };
            findings.note_loss(format!(
                "its key was ({}) and is now ({})",
                names(self.before),
                names(&after)
            ));
        }
        if after.played.is_none() {
            let unseen = (after.last_number.0 - self.before.last_number.0 - tally.added).max(0);
            let are_several = tally.renamed + tally.added + tally.dropped + unseen > 1;
            if are_several && tally.renamed > 0 {
                findings.ambiguities.push("several of its columns changed at once".into());
            } else if are_several && tally.added > 0 {
                let Tracer { config, now, .. } = *self.tracer;
                after.newcomers.retain(|earlier| earlier.until >= now.minus(config.keep_tombstones));
                after
                    .newcomers
                    .push(Newcomers { first: ColumnNumber(self.before.last_number.0 + 1), until: now });
            }
        }
        after
    }

    /// The lineage from now on, without any newcomers of this step.
    pub fn lineage(&self) -> Lineage {
        let Self { tracer, table, before, rules, .. } = self;
        let columns: Vec<_> = table.columns.iter().map(|column| self.known(column)).collect();
        let earlier = self.namesake.into_iter().flat_map(|namesake| &namesake.mentioned);
        let mentioned = earlier.chain(columns.iter().flat_map(|column| &column.called));
        Lineage {
            id: before.id.clone(),
            oid: table.oid,
            played: match &tracer.catalog.origin {
                CatalogOrigin::File { trail } => {
                    trail.last().map(|&hash| Played { hash, namings: table.namings.len() })
                }
                CatalogOrigin::Live { .. } => None,
            },
            key: table.key.iter().filter_map(|name| Some(table.column_named(name)?.number)).collect(),
            last_number: table.last_number,
            former_names: self.former_names(),
            newcomers: before.newcomers.clone(),
            sections: rules.sections(),
            mentioned: mentioned.filter(|name| rules.own_section_mentions(name)).cloned().collect(),
            gone_at: None,
            columns,
        }
    }

    fn known(&self, column: &SourceColumn) -> KnownColumn {
        let Self { table, before, rules, .. } = self;
        let was = before.column(column.number);
        // It takes over the settings of a column of its name that is gone.
        let replaced = self.namesake.and_then(|namesake| {
            let old = namesake.column_named(&column.name)?;
            (namesake.id != before.id || table.column(old.number).is_none()).then_some(old)
        });
        let mut called: BTreeSet<_> = names_by_setting(&column.name, &rules.own).into_iter().collect();
        called.extend(
            was.into_iter().chain(replaced).flat_map(|old| old.called.iter().chain([&old.name]).cloned()),
        );
        // A name from the file's distant past may since have gone to the column that the settings mean.
        let is_its_own = |name: &String| table.column_named(name).is_none();
        let in_the_file =
            table.namings.iter().filter(|(name, number)| *number == column.number && is_its_own(name));
        called.extend(in_the_file.map(|(name, _)| name.clone()));
        called.retain(|name| rules.mentions(name));

        let standing = match was {
            _ if !rules.leaves_out(&called, table.key.contains(&column.name)) => Standing::Mirrored,
            Some(was) if was.standing.is_mirrored() && was.name != column.name => Standing::Withdrawn,
            Some(was) if was.standing == Standing::Withdrawn => Standing::Withdrawn,
            _ => Standing::LeftOut,
        };
        let SourceColumn { number, name, sql_type } = column.clone();
        KnownColumn { number, name, sql_type, called, standing }
    }

    /// The namings that a file shows since it was last played.
    fn new_namings(&self) -> &[(String, ColumnNumber)] {
        self.before.played.and_then(|played| self.table.namings.get(played.namings..)).unwrap_or_default()
    }

    fn former_names(&self) -> Vec<FormerName> {
        let mut all = self.before.former_names.clone();
        let known = self.before.columns.iter().map(|column| (&column.name, column.number));
        for (name, number) in known.chain(self.new_namings().iter().map(|(name, number)| (name, *number))) {
            all.retain(|former| former.name != *name);
            all.push(FormerName { name: name.clone(), number, until: self.tracer.now });
        }
        // A column that only a changed file lacks may well come back, as when a rollout is undone and done again.
        all.retain(|former| former.number.0 > 0 && self.table.column_named(&former.name).is_none());
        all
    }

    fn describe(&self, after: &Lineage, findings: &mut Findings) -> Tally {
        let mut tally = Tally::default();
        for old in self.before.columns.iter().filter(|old| after.column(old.number).is_none()) {
            tally.dropped += 1;
            findings.steps.push(format!("column {} was dropped", old.name));
        }
        for column in &after.columns {
            let Some(old) = self.before.column(column.number) else {
                tally.added += 1;
                findings.steps.push(format!("column {} was added", column.name));
                continue;
            };
            if old.name != column.name {
                // One that the settings announce needs no guessing.
                let is_announced = names_by_setting(&column.name, &self.rules.own).contains(&old.name);
                tally.renamed += i32::from(!is_announced);
                findings.renames |=
                    !is_announced && old.standing.is_mirrored() && column.standing.is_mirrored();
                describe_rename(old, column, findings);
            }
            if !column.standing.is_mirrored() && !self.rules.filters_by(&column.called) {
                continue;
            }
            if !old.standing.is_mirrored() && column.standing.is_mirrored() {
                findings.steps.push(format!("column {} is no longer left out", column.name));
                findings.wants_scan = true;
            } else if classify(&old.sql_type).0 != classify(&column.sql_type).0 {
                findings.note_loss(format!(
                    "column {} was {} and is now {}",
                    column.name, old.sql_type, column.sql_type
                ));
            }
        }
        tally
    }

    fn find_reused_names(&self, after: &Lineage, findings: &mut Findings) {
        let Tracer { config, now, .. } = *self.tracer;
        // Without a database a reused name stops the table, so a name that no record can still carry is free.
        let is_recent =
            |former: &&FormerName| config.can_mend() || former.until >= now.minus(config.keep_tombstones);
        let formers =
            self.before.former_names.iter().filter(is_recent).map(|former| (&former.name, former.number));
        let mut holders: Vec<_> =
            formers.chain(self.before.columns.iter().map(|column| (&column.name, column.number))).collect();
        let on_the_way = self.new_namings().iter().map(|(name, number)| (name, *number));
        let mut reused = BTreeSet::new();
        for (name, number) in
            on_the_way.chain(after.columns.iter().map(|column| (&column.name, column.number)))
        {
            let is_filtered =
                |number| after.column(number).is_some_and(|it| self.rules.filters_by(&it.called));
            let is_read = |number| {
                is_filtered(number) || after.column(number).is_some_and(|it| it.standing.is_mirrored())
            };
            for &(_, earlier) in holders.iter().filter(|(held, earlier)| *held == name && *earlier != number)
            {
                let is_new = self.before.column(number).is_none_or(|old| old.name != *name);
                if is_new && is_filtered(earlier) && self.rules.filters_by(&[name.clone()].into()) {
                    findings.leaks.push(format!(
                        "`where` names {name}, which is now another column than it was. If it means the former one, \
                         change it first"
                    ));
                }
                if is_read(number) || is_read(earlier) {
                    reused.insert(name);
                    findings.discards |= after.column(earlier).is_none();
                }
            }
            holders.push((name, number));
        }
        for name in reused {
            let step = format!("the name {name} has gone to another column");
            findings.ambiguities.push(step.clone());
            findings.steps.push(step);
        }
    }
}

fn describe_rename(old: &KnownColumn, column: &KnownColumn, findings: &mut Findings) {
    let step = format!("column {} was renamed to {}", old.name, column.name);
    match (old.standing.is_mirrored(), column.standing.is_mirrored()) {
        (true, true) => findings.steps.push(step),
        (true, false) => {
            findings.discards = true;
            findings.steps.push(format!("{step}, which is excluded, so it leaves the sink"));
        }
        (false, true) => {
            findings.leaks.push(format!(
                    "{step}. It was left out, and the settings would now let it in. If that is not meant, change them first"
                ));
            findings.steps.push(step);
        }
        (false, false) => findings.steps.push(format!("{step}, and stays excluded")),
    }
}

impl Findings {
    /// A step after which what the sink holds is of no use.
    fn note_loss(&mut self, step: String) {
        self.ambiguities.push(step.clone());
        self.steps.push(step);
        self.discards = true;
    }
}
