//! The source's tables as a schema file or the database declares them, before any setting is applied.

use crate::model::{ColumnNumber, Lineage, TableName, Version};

#[derive(Clone, Debug)]
pub struct Catalog {
    pub tables: Vec<SourceTable>,
    pub origin: CatalogOrigin,
}

#[derive(Clone, Debug)]
pub enum CatalogOrigin {
    /// By the database's own clock, just after it was read.
    Live { read_at: Version },
    /// A running hash after each statement that shapes a table. Oids and numbers count from the file's start.
    File { trail: Vec<u64> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceTable {
    pub name: TableName,
    pub oid: u32,
    pub columns: Vec<SourceColumn>,
    pub key: Vec<String>,
    /// The highest that it has had, dropped columns included.
    pub last_number: ColumnNumber,
    /// Each time that a column got a name, in order. Only a file shows this.
    pub namings: Vec<(String, ColumnNumber)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceColumn {
    pub number: ColumnNumber,
    pub name: String,
    pub sql_type: String,
}

impl Catalog {
    pub fn read_at(&self) -> Option<Version> {
        if let CatalogOrigin::Live { read_at } = self.origin { Some(read_at) } else { None }
    }

    pub fn table(&self, name: &TableName) -> Option<&SourceTable> {
        self.tables.iter().find(|table| table.name == *name)
    }

    /// Whether its oids and numbers mean what the lineage's do. A file's do only if it has just grown at its end.
    pub fn continues(&self, lineage: &Lineage) -> bool {
        match (&self.origin, lineage.played) {
            (CatalogOrigin::Live { .. }, None) => true,
            (CatalogOrigin::File { trail }, Some(played)) => trail.contains(&played.hash),
            _ => false,
        }
    }
}

impl SourceTable {
    pub fn column(&self, number: ColumnNumber) -> Option<&SourceColumn> {
        self.columns.iter().find(|column| column.number == number)
    }

    pub fn column_named(&self, name: &str) -> Option<&SourceColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// Whether no migration lies between the lineage and this.
    pub fn is_as(&self, lineage: &Lineage) -> bool {
        let ours = self.columns.iter().map(|column| (column.number, &column.name, &column.sql_type));
        let known = lineage.columns.iter().map(|column| (column.number, &column.name, &column.sql_type));
        self.oid == lineage.oid && ours.eq(known)
    }

    /// A restored cluster may give a table its old oid, and other numbers. A dropped column cannot come back.
    pub fn could_follow(&self, lineage: &Lineage) -> bool {
        let is_possible = |column: &SourceColumn| {
            column.number > lineage.last_number || lineage.column(column.number).is_some()
        };
        self.oid == lineage.oid
            && self.last_number >= lineage.last_number
            && self.columns.iter().all(is_possible)
    }
}
