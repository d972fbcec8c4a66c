//! Whether an existing sink table can take a schema, and how it must be reshaped first.
//!
//! The table records which source column each of its columns holds, and that changes in the same commit as its
//! shape. So reshaping can be repeated after any kill, even where two columns trade names.

mod privacy;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Fit, Terms};
use crate::{
    database::unconstrained,
    model::{Column, ColumnNumber, OP_COLUMN, RESCUED_COLUMN, Stop, TableSchema, Term, VERSION_COLUMN},
};

/// Stored with the sink table, as JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Provenance {
    /// The id of the source table's lineage.
    table: String,
    /// By name in the sink: the column's number and type in the source.
    columns: BTreeMap<String, (ColumnNumber, String)>,
    /// Set for a history, which has no key that a sink would know of: the columns that tell its rows apart.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    history_key: Vec<String>,
    /// By name in the sink: the id of the key that each is hashed with.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    hashed: BTreeMap<String, String>,
    /// What every row that is written must meet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    filter: Vec<Term>,
}

/// A sink table as it is now.
pub struct Existing {
    /// Names and types.
    pub columns: Vec<(String, String)>,
    /// None for a table that does not record one.
    pub key: Option<Vec<String>>,
    pub owner: Option<String>,
    pub has_rows: bool,
    pub provenance: Provenance,
}

/// Numbers are places in [`Existing::columns`].
#[derive(Default)]
pub struct Reshaping {
    /// For each column of the schema, which existing one it is.
    pub places: Vec<Option<usize>>,
    /// Where the second is null, it takes the value of the first, which is then dropped.
    pub merged: Vec<(usize, usize)>,
    pub dropped: Vec<usize>,
    /// A history's columns that must give up their names, each with its new one. No scan could bring their values back.
    pub set_aside: Vec<(usize, String)>,
    /// Columns in the clear, among the dropped ones, each with the place in the schema of the column that gets its hashes.
    pub hashed: Vec<(usize, usize)>,
    /// Every row must be written anew, since it holds something that is now hidden.
    pub rewrites: bool,
    pub provenance: Provenance,
    pub fit: Fit,
}

/// How a sink spells things.
pub struct Dialect {
    pub type_of: fn(&Column) -> String,
    pub fold: fn(&str) -> String,
}

impl Provenance {
    pub fn of(table: &TableSchema) -> Self {
        let key = table.key_columns().filter(|_| table.is_history());
        let entry = |column: &Column| (column.sink_name.clone(), (column.number, column.sql_type.clone()));
        Self {
            table: table.identity.id.clone(),
            columns: table.columns.iter().map(entry).collect(),
            hashed: table
                .columns
                .iter()
                .filter_map(|it| Some((it.sink_name.clone(), table.hashed_with(it)?.into())))
                .collect(),
            filter: table.privacy.filter.iter().flat_map(|filter| filter.terms.clone()).collect(),
            history_key: key.map(|column| column.sink_name.clone()).collect(),
        }
    }

    /// Without one that can be read, columns are matched by name.
    pub fn parse(json: Option<&str>) -> Self {
        json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it is plain data")
    }

    pub fn forget_numbers(&mut self) {
        self.table.clear();
    }
}

impl Existing {
    pub fn fit(
        &self,
        table: &TableSchema,
        mirror: &str,
        terms: &Terms,
        dialect: Dialect,
    ) -> Result<Reshaping, Stop> {
        let mut fitting = Fitting { existing: self, table, terms, dialect, plan: Reshaping::default() };
        let outcome = self.check_owner(table, mirror, terms).and_then(|()| fitting.run());
        outcome.map_err(|why| {
            Stop::Usage(format!("sink table {} {why}. {}", table.target, table.new_target_advice()))
        })?;
        Ok(fitting.plan)
    }

    fn check_owner(&self, table: &TableSchema, mirror: &str, terms: &Terms) -> Result<(), String> {
        let has_versions = self.columns.iter().any(|(name, _)| name == VERSION_COLUMN);
        let whose = match &self.owner {
            Some(owner) if owner != mirror => "belongs to another mirror, or to a state store that is gone",
            None if self.has_rows && !has_versions => {
                return Err("already holds rows that no mirror wrote".into());
            }
            None if self.has_rows => "already holds rows, and names no mirror as its owner",
            _ => return Ok(()),
        };
        match terms.adopts {
            true => Ok(()),
            false => Err(format!(
                "{whose}. To make it this mirror's, run `dsql-mirror adopt {}`; to leave it, add it to tables.exclude",
                table.name.as_argument()
            )),
        }
    }
}

/// Its errors go on from "sink table T".
struct Fitting<'a> {
    existing: &'a Existing,
    table: &'a TableSchema,
    terms: &'a Terms,
    dialect: Dialect,
    plan: Reshaping,
}

impl Fitting<'_> {
    fn run(&mut self) -> Result<(), String> {
        self.check_kind()?;
        self.match_columns();
        self.merge_aliases()?;
        privacy::follow(self)?;
        self.replace_other_types()?;
        self.compare_keys()?;
        self.keep_old_keys_apart();
        self.clear_the_way()?;
        self.note_the_outcome();
        Ok(())
    }

    fn check_kind(&self) -> Result<(), String> {
        let Existing { provenance, columns, has_rows, .. } = self.existing;
        let is_history = match provenance.columns.is_empty() {
            false => !provenance.history_key.is_empty(),
            true if *has_rows => self.table.is_history() && columns.iter().any(|(name, _)| name == OP_COLUMN),
            true => return Ok(()),
        };
        match (is_history, self.table.is_history()) {
            (true, false) => Err("is a history table".into()),
            (false, true) => Err("holds current rows, and is no history table".into()),
            _ => Ok(()),
        }
    }

    fn name(&self, at: usize) -> &str {
        &self.existing.columns[at].0
    }

    /// What the table records of a column, if that is in the numbers of this source table.
    fn source_of(&self, at: usize) -> Option<&(ColumnNumber, String)> {
        let provenance = &self.existing.provenance;
        provenance.columns.get(self.name(at)).filter(|_| provenance.table == self.table.identity.id)
    }

    /// Columns that nothing is planned for.
    fn spare(&self) -> Vec<usize> {
        let is_spare = |at: &usize| {
            !self.plan.places.contains(&Some(*at))
                && !self.plan.dropped.contains(at)
                && self.plan.set_aside.iter().all(|(aside, _)| aside != at)
                && ![VERSION_COLUMN, RESCUED_COLUMN].contains(&self.name(*at))
        };
        (0..self.existing.columns.len()).filter(is_spare).collect()
    }

    fn spare_named(&self, name: &str) -> Option<usize> {
        let name = (self.dialect.fold)(name);
        self.existing
            .columns
            .iter()
            .position(|(stored, _)| *stored == name)
            .filter(|at| self.spare().contains(at))
    }

    /// By number first, then by name, and then by any other name that the column has.
    fn match_columns(&mut self) {
        let table = self.table;
        let holds = |at: &usize, column: &Column| {
            self.source_of(*at).is_some_and(|(number, _)| *number == column.number)
        };
        let by_number = |column| (0..self.existing.columns.len()).find(|at| holds(at, column));
        self.plan.places = table.columns.iter().map(by_number).collect();
        for (place, column) in table.columns.iter().enumerate() {
            if self.plan.places[place].is_none() {
                self.plan.places[place] =
                    self.spare_named(&column.sink_name).filter(|at| self.source_of(*at).is_none());
            }
        }
        for (place, column) in table.columns.iter().enumerate() {
            if self.plan.places[place].is_none() {
                let others = [&column.name].into_iter().chain(table.former_names_of(column));
                let unrecorded =
                    others.filter_map(|name| self.spare_named(name)).find(|at| self.source_of(*at).is_none());
                self.plan.places[place] =
                    column.aliases.iter().find_map(|alias| self.spare_named(alias)).or(unrecorded);
            }
        }
    }

    /// `renamed` has come late, and each of two columns has the values of some rows.
    fn merge_aliases(&mut self) -> Result<(), String> {
        for (place, column) in self.table.columns.iter().enumerate() {
            for alias in &column.aliases {
                let (Some(from), Some(into)) = (self.spare_named(alias), self.plan.places[place]) else {
                    continue;
                };
                if self.existing.columns[from].1 != self.existing.columns[into].1 {
                    let (from, into) = (self.name(from), self.name(into));
                    return Err(format!(
                        "has {from} and {into} with different types, so `renamed` cannot make them one column"
                    ));
                }
                let hashed = &self.existing.provenance.hashed;
                if hashed.get(self.name(from)) != hashed.get(self.name(into)) {
                    let (from, into) = (self.name(from), self.name(into));
                    return Err(format!(
                        "has {from} and {into}, which are not hashed alike; hash both before `renamed` makes them one column"
                    ));
                }
                self.plan.merged.push((from, into));
                self.plan.dropped.push(from);
                self.plan.fit.needs_scan = true;
            }
        }
        Ok(())
    }

    fn replace_other_types(&mut self) -> Result<(), String> {
        for (place, column) in self.table.columns.iter().enumerate() {
            let Some(at) = self.plan.places[place] else { continue };
            let (name, stored) = &self.existing.columns[at];
            let wanted = (self.dialect.type_of)(column);
            if *stored == wanted {
                continue;
            }
            self.plan.places[place] = None;
            if self.table.is_history() {
                self.set_aside(at);
            } else {
                self.discard(format!("has column {name} as {stored}, and the schema now makes it {wanted}"))?;
                self.plan.dropped.push(at);
                self.plan.merged.retain(|&(_, into)| into != at);
            }
        }
        Ok(())
    }

    fn compare_keys(&mut self) -> Result<(), String> {
        let table = self.table;
        let Some(stored) = self.existing.key.as_ref().filter(|_| !table.is_history()) else { return Ok(()) };
        let places = table.key.iter().map(|&at| self.plan.places[at]);
        let is_same =
            places.map(|at| at.map(|at| self.name(at))).eq(stored.iter().map(|name| Some(name.as_str())));
        // Its keys might not even be values of the new type, and a scan could not look them up.
        let is_retyped = stored.iter().zip(table.key_columns()).any(|(name, column)| {
            let recorded = self.existing.provenance.columns.get(name);
            recorded.is_some_and(|(_, sql_type)| unconstrained(sql_type) != unconstrained(&column.sql_type))
        });
        if is_same && !(is_retyped && self.terms.may_discard) {
            return Ok(());
        }
        let now: Vec<_> =
            table.key_columns().map(|column| format!("{} {}", column.sink_name, column.sql_type)).collect();
        let why =
            format!("has the key ({}), and the schema now gives ({})", stored.join(", "), now.join(", "));
        self.discard(why).map_err(|why| format!("{why}. If a key column was only renamed, set `renamed`"))?;
        self.plan.fit.empties = true;
        self.plan.merged.clear();
        self.plan.hashed.clear();
        self.plan.dropped.extend(self.spare());
        Ok(())
    }

    /// Under another key, a history's old rows would pass for versions of the wrong rows. So those lose the new key.
    fn keep_old_keys_apart(&mut self) {
        let key = &self.table.key;
        let Some(places) = key.iter().map(|&at| self.plan.places[at]).collect::<Option<Vec<_>>>() else {
            return;
        };
        let stays = |name: &String| places.iter().any(|&at| self.name(at) == name);
        let old = &self.existing.provenance.history_key;
        if !old.is_empty() && (old.len() != key.len() || !old.iter().all(stays)) {
            self.plan.places[key[0]] = None;
            self.set_aside(places[0]);
        }
    }

    /// Drops spare columns whose names are wanted, and those that have become excluded.
    fn clear_the_way(&mut self) -> Result<(), String> {
        for at in self.spare() {
            let name = self.name(at);
            let number = self.source_of(at).map(|(number, _)| number);
            let why = if number.is_some_and(|number| self.table.identity.withdrawn.contains(number)) {
                format!("has column {name}, which is now excluded")
            } else if self.table.columns.iter().all(|column| column.sink_name != name) {
                continue;
            } else if self.table.is_history() {
                self.set_aside(at);
                continue;
            } else {
                format!("has an earlier column named {name}")
            };
            // What it is known to hold is no longer mirrored, so no scan need bring it back.
            match number {
                Some(_) => self.plan.fit.discards.push(why),
                None => self.discard(why)?,
            }
            self.plan.dropped.push(at);
        }
        Ok(())
    }

    fn set_aside(&mut self, at: usize) {
        let prefix = former_prefix(self.name(at));
        let is_free = |name: &String| {
            let existing = self.existing.columns.iter().map(|(name, _)| name);
            let wanted = self.table.columns.iter().map(|column| &column.sink_name);
            existing
                .chain(wanted)
                .chain(self.plan.set_aside.iter().map(|(_, name)| name))
                .all(|it| it != name)
        };
        let free = (1..).map(|count| format!("{prefix}{count}")).find(is_free).expect("names do not run out");
        self.plan.set_aside.push((at, free));
    }

    fn discard(&mut self, why: String) -> Result<(), String> {
        if !self.terms.may_discard {
            return Err(why);
        }
        self.plan.fit.discards.push(why);
        self.plan.fit.needs_scan = true;
        Ok(())
    }

    fn note_the_outcome(&mut self) {
        let table = self.table;
        let mut provenance = Provenance::of(table);
        let spare = self.spare();
        provenance
            .columns
            .extend(spare.iter().filter_map(|&at| Some((self.name(at).into(), self.source_of(at)?.clone()))));
        let was_hashed = |&at: &usize| {
            Some((self.name(at).into(), self.existing.provenance.hashed.get(self.name(at))?.clone()))
        };
        provenance.hashed.extend(spare.iter().filter_map(was_hashed));
        let placed = || table.columns.iter().zip(&self.plan.places);
        let fresh = placed().filter(|(column, at)| at.is_none_or(|at| self.name(at) != column.sink_name));
        let fresh = fresh.map(|(column, _)| column.sink_name.clone()).collect();

        // By names alone, a column that appears while another goes may be the same one.
        let gone = spare.last().filter(|_| self.existing.provenance.table != table.identity.id);
        let added = placed().find(|(_, at)| at.is_none());
        let possible_rename =
            gone.zip(added).map(|(&at, (column, _))| (self.name(at).into(), column.name.clone()));
        // Every column that is written is recorded, so any other holds values from long ago.
        let is_revived = self.existing.provenance.table == table.identity.id
            && placed().any(|(_, at)| at.is_some_and(|at| self.source_of(at).is_none()));
        self.plan.fit.needs_scan |= possible_rename.is_some() || is_revived;
        self.plan.fit.possible_rename = possible_rename;
        self.plan.fit.fresh = fresh;
        self.plan.provenance = provenance;
    }
}

/// A number follows it. PostgreSQL keeps 63 bytes of a name.
fn former_prefix(name: &str) -> String {
    format!("{}_former_", &name[..name.floor_char_boundary(50)])
}
