//! What is remembered of a source table, so that its next migration can be recognised. Records carry only
//! names, and names get reused. These types are stored in the manifest.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Version;

/// A column's `attnum`: it outlasts a rename, and is never used again in its table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ColumnNumber(pub i32);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    /// Column numbers can be compared only under the same id. It is empty for a table that was known
    /// from records alone.
    pub id: String,
    pub oid: u32,
    /// Set if the numbers come from a schema file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub played: Option<Played>,
    pub columns: Vec<KnownColumn>,
    pub key: Vec<ColumnNumber>,
    /// The highest that it has had, dropped columns included.
    pub last_number: ColumnNumber,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub former_names: Vec<FormerName>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub newcomers: Vec<Newcomers>,
    /// The `[table]` sections whose column lists apply to it: its own, and those of its former names.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub sections: BTreeSet<String>,
    /// Names in its own section that a column has had. One that none has now is no typing mistake.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub mentioned: BTreeSet<String>,
    /// When it was seen that its name no longer means it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gone_at: Option<Version>,
}

/// How far a schema file had been played.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Played {
    /// Of all its statements that shape tables.
    pub hash: u64,
    /// How many times a column of this table had been given a name.
    pub namings: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownColumn {
    pub number: ColumnNumber,
    pub name: String,
    #[serde(rename = "type")]
    pub sql_type: String,
    /// Those of its present and former names that the settings use.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub called: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Standing::is_mirrored")]
    pub standing: Standing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    #[default]
    Mirrored,
    LeftOut,
    /// It was mirrored until it took an excluded name, so its values must leave the sink.
    Withdrawn,
}

impl Standing {
    pub fn is_mirrored(&self) -> bool {
        *self == Self::Mirrored
    }
}

/// A name that late records may still carry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormerName {
    pub name: String,
    pub number: ColumnNumber,
    /// When the name was seen to be free.
    pub until: Version,
}

/// Columns that were first seen together with other changes, and may have traded names before that.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Newcomers {
    pub first: ColumnNumber,
    /// A value for one of them in a record up to here cannot be trusted.
    pub until: Version,
}

/// What reading records and fitting a sink table need of a [`Lineage`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    pub id: String,
    /// It comes from the database's catalog, so its times are those of the migrations.
    pub is_live: bool,
    pub former_names: Vec<FormerName>,
    pub newcomers: Vec<Newcomers>,
    pub withdrawn: Vec<ColumnNumber>,
}

impl Lineage {
    pub fn column(&self, number: ColumnNumber) -> Option<&KnownColumn> {
        self.columns.iter().find(|column| column.number == number)
    }

    pub fn column_named(&self, name: &str) -> Option<&KnownColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn identity(&self) -> Identity {
        let withdrawn = self.columns.iter().filter(|column| column.standing == Standing::Withdrawn);
        Identity {
            id: self.id.clone(),
            is_live: self.played.is_none(),
            former_names: self.former_names.clone(),
            newcomers: self.newcomers.clone(),
            withdrawn: withdrawn.map(|column| column.number).collect(),
        }
    }

    /// Whether it knows something that the catalog and the settings alone do not show.
    pub fn has_history(&self) -> bool {
        let is_called_otherwise =
            |column: &KnownColumn| column.called.iter().any(|name| *name != column.name);
        !self.former_names.is_empty() || self.columns.iter().any(is_called_otherwise)
    }
}
