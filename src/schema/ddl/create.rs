//! `CREATE TABLE`, and the columns and constraints that it shares with `ALTER TABLE … ADD`.

use sqlparser::tokenizer::Token;

use super::{
    Script, Shape,
    statements::{Tokens, eat, find, list, lone, name, starts_with, until},
};
use crate::model::TableName;

impl Script {
    pub fn create_table(&mut self, t: &mut Tokens) -> Result<(), String> {
        let if_absent = eat(t, "IF NOT EXISTS") || self.is_in_block;
        let table = self.new_name(t)?;
        if self.tables.contains_key(&table) {
            return if if_absent { Ok(()) } else { Err(format!("table {table} is created twice")) };
        }
        let mut shape =
            self.shape(&table, t).map_err(|error| format!("cannot read CREATE TABLE {table}: {error}"))?;
        self.last_oid += 1;
        shape.oid = self.last_oid;
        self.tables.insert(table, shape);
        Ok(())
    }

    fn shape(&self, table: &TableName, t: &mut Tokens) -> Result<Shape, String> {
        let mut shape = Shape::new(table);
        if eat(t, "PARTITION OF") {
            let parent = self.existing(t)?;
            shape.copy_columns(parent);
            shape.key.clone_from(&parent.key);
            return Ok(shape);
        }
        if find(t, "AS").is_some() {
            return Err("its columns come from a query; write them out, or use pg_dump -s".into());
        }
        for mut item in list(t)? {
            if eat(&mut item, "LIKE") {
                let other = self.existing(&mut item)?;
                shape.copy_columns(other);
                if find(item, "INCLUDING ALL").or(find(item, "INCLUDING INDEXES")).is_some() {
                    shape.key.clone_from(&other.key);
                }
            } else {
                self.add(&mut shape, item)?;
            }
        }
        if eat(t, "INHERITS") {
            for mut parent in list(t)? {
                let own = shape.columns.len();
                shape.copy_columns(self.existing(&mut parent)?);
                shape.columns.rotate_left(own);
            }
        }
        lone(t)?;
        shape.check_key()?;
        Ok(shape)
    }

    fn existing(&self, t: &mut Tokens) -> Result<&Shape, String> {
        let table = self.qualified(t)?;
        self.tables.get(&table).ok_or(format!("table {table} has not been created yet"))
    }

    /// Adds a column or a constraint.
    pub fn add(&self, shape: &mut Shape, mut tokens: Tokens) -> Result<(), String> {
        let t = &mut tokens;
        let constraint = if eat(t, "CONSTRAINT") { Some(name(t)?) } else { None };
        if eat(t, "PRIMARY KEY") {
            let key = if eat(t, "USING INDEX") {
                let index = name(t)?;
                self.indexes.get(&index).cloned().ok_or(format!("no unique index is named {index}"))?
            } else {
                names(t)?
            };
            return shape.set_key(key, constraint);
        }
        let excludes = starts_with(t, "EXCLUDE USING")
            || (starts_with(t, "EXCLUDE") && t.get(1).is_some_and(|next| next.token == Token::LParen));
        if excludes
            || constraint.is_some()
            || ["UNIQUE", "CHECK", "FOREIGN KEY", "NOT NULL"].iter().any(|w| eat(t, w))
        {
            return match find(t, "PRIMARY KEY") {
                Some(_) => Err("a comma is missing before PRIMARY KEY".into()),
                None => Ok(()),
            };
        }
        eat(t, "COLUMN");
        let if_absent = eat(t, "IF NOT EXISTS") || self.is_in_block;
        let column = name(t)?;
        if shape.at(&column).is_ok() {
            return if if_absent { Ok(()) } else { Err(format!("column {column} is declared twice")) };
        }
        let sql_type = self.data_type(t).map_err(|error| format!("column {column}: {error}"))?;
        shape.add_column(column.clone(), sql_type);
        match find(t, "PRIMARY KEY") {
            Some([next, ..]) if next.token == Token::LParen => {
                Err("a comma is missing before PRIMARY KEY".into())
            }
            Some(_) => {
                let before = until(t, &["PRIMARY KEY"]);
                let mut last_two = &before[before.len().saturating_sub(2)..];
                let constraint = eat(&mut last_two, "CONSTRAINT").then(|| name(&mut last_two)).transpose()?;
                shape.set_key(vec![column], constraint)
            }
            None => Ok(()),
        }
    }

    pub fn note_index(&mut self, t: &mut Tokens) -> Option<()> {
        while ["ASYNC", "CONCURRENTLY", "IF NOT EXISTS"].iter().any(|words| eat(t, words)) {}
        let index = name(t).ok()?;
        let open = t.iter().position(|token| token.token == Token::LParen)?;
        self.indexes.insert(index, names(&mut &t[open..]).ok()?);
        Some(())
    }
}

fn names(t: &mut Tokens) -> Result<Vec<String>, String> {
    list(t)?.into_iter().map(|mut item| name(&mut item)).collect()
}
