//! A table as the script has made it so far.

use crate::{
    model::{ColumnNumber, TableName},
    schema::{SourceColumn, SourceTable},
};

#[derive(Clone, Default)]
pub struct Shape {
    pub oid: u32,
    pub columns: Vec<SourceColumn>,
    pub key: Vec<String>,
    pub key_name: String,
    pub last_number: ColumnNumber,
    namings: Vec<(String, ColumnNumber)>,
}

impl Shape {
    pub fn new(table: &TableName) -> Self {
        Self { key_name: format!("{}_pkey", table.table), ..Self::default() }
    }

    pub fn into_table(self, name: TableName) -> SourceTable {
        let Self { oid, columns, key, last_number, namings, .. } = self;
        SourceTable { name, oid, columns, key, last_number, namings }
    }

    pub fn at(&self, name: &str) -> Result<usize, String> {
        self.columns.iter().position(|column| column.name == name).ok_or(format!("there is no column {name}"))
    }

    pub fn add_column(&mut self, name: String, sql_type: String) {
        self.last_number.0 += 1;
        self.namings.push((name.clone(), self.last_number));
        self.columns.push(SourceColumn { number: self.last_number, name, sql_type });
    }

    /// Adds those of the other's columns that it lacks.
    pub fn copy_columns(&mut self, other: &Self) {
        for column in &other.columns {
            if self.at(&column.name).is_err() {
                self.add_column(column.name.clone(), column.sql_type.clone());
            }
        }
    }

    pub fn rename_column(&mut self, old: &str, new: String) -> Result<(), String> {
        let at = self.at(old)?;
        if self.at(&new).is_ok() {
            return Err(format!("there is a column {new} already"));
        }
        self.key.iter_mut().filter(|column| *column == old).for_each(|column| column.clone_from(&new));
        self.namings.push((new.clone(), self.columns[at].number));
        self.columns[at].name = new;
        Ok(())
    }

    pub fn set_key(&mut self, key: Vec<String>, constraint: Option<String>) -> Result<(), String> {
        if !self.key.is_empty() && self.key != key {
            return Err("it has two primary keys".into());
        }
        self.key = key;
        self.key_name = constraint.unwrap_or(std::mem::take(&mut self.key_name));
        Ok(())
    }

    pub fn check_key(&self) -> Result<(), String> {
        self.key
            .iter()
            .try_for_each(|column| self.at(column).map(drop).map_err(|e| format!("{e} for the primary key")))
    }
}
