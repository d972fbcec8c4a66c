//! Plays a DDL script, keeping only what shapes a table: names, columns, types and keys.

use std::collections::BTreeMap;

use sqlparser::{dialect::PostgreSqlDialect, parser::Parser, tokenizer::Token};

use super::{
    SourceTable,
    statements::{self, Tokens, clauses, eat, find, list, name, starts_with, until},
    types::classify,
};
use crate::model::TableName;

/// Words that end a column's type.
const COLUMN_OPTIONS: &[&str] = &[
    "NOT",
    "NULL",
    "DEFAULT",
    "PRIMARY",
    "UNIQUE",
    "CHECK",
    "REFERENCES",
    "CONSTRAINT",
    "GENERATED",
    "COLLATE",
    "STORAGE",
    "COMPRESSION",
    "USING",
];

const TEMPORARY: &str = "pg_temp";

pub fn parse(script: &str) -> Result<Vec<SourceTable>, String> {
    let mut catalog = Catalog::default();
    statements::for_each(script, |statement| catalog.run(statement))?;
    let tables = catalog.tables.into_iter().filter(|(name, _)| name.schema != TEMPORARY);
    Ok(tables
        .map(|(name, Shape { columns, key, renames, .. })| SourceTable { name, columns, key, renames })
        .collect())
}

#[derive(Default)]
struct Catalog {
    tables: BTreeMap<TableName, Shape>,
    domains: BTreeMap<TableName, String>,
    /// Unique indexes, which may later be made the primary key.
    indexes: BTreeMap<String, Vec<String>>,
    /// Empty means `public`.
    search_path: Vec<String>,
    /// The path to go back to when the transaction ends.
    outer_path: Option<Vec<String>>,
    /// A `DO` block makes its own checks, which cannot be followed here.
    is_in_block: bool,
}

#[derive(Clone, Default)]
struct Shape {
    columns: Vec<(String, String)>,
    key: Vec<String>,
    key_name: String,
    renames: Vec<(String, String)>,
}

impl Catalog {
    fn run(&mut self, mut tokens: Tokens) -> Result<(), String> {
        let all = tokens;
        let t = &mut tokens;
        if eat(t, "CREATE TABLE") || eat(t, "CREATE UNLOGGED TABLE") {
            return self.create_table(t);
        } else if eat(t, "ALTER TABLE") {
            return self.alter_table(t);
        } else if eat(t, "DROP TABLE") {
            eat(t, "IF EXISTS");
            for mut item in clauses(t) {
                self.tables.remove(&self.qualified(&mut item)?);
            }
        } else if eat(t, "CREATE DOMAIN") {
            let domain = self.new_name(t)?;
            eat(t, "AS");
            self.domains.insert(domain, self.data_type(t)?);
        } else if eat(t, "CREATE UNIQUE INDEX") {
            self.note_index(t);
        } else if eat(t, "DROP SCHEMA") {
            eat(t, "IF EXISTS");
            for mut item in clauses(t) {
                let schema = name(&mut item)?;
                self.tables.retain(|table, _| table.schema != schema);
            }
        } else if eat(t, "ALTER SCHEMA") && find(t, "RENAME TO").is_some() {
            let (old, new) = (name(t)?, name(&mut find(t, "RENAME TO").unwrap_or_default())?);
            let moved = |n: TableName| if n.schema == old { TableName::new(&new, n.table) } else { n };
            self.tables =
                std::mem::take(&mut self.tables).into_iter().map(|(n, shape)| (moved(n), shape)).collect();
        } else if eat(t, "SET search_path") || eat(t, "RESET search_path") || eat(t, "RESET ALL") {
            self.search_path = search_path(t);
        } else if eat(t, "SET LOCAL search_path") {
            let outer = std::mem::replace(&mut self.search_path, search_path(t));
            self.outer_path.get_or_insert(outer);
        } else if eat(t, "COMMIT") {
            self.search_path = self.outer_path.take().unwrap_or(self.search_path.clone());
        } else if eat(t, "CREATE TEMP TABLE") || eat(t, "CREATE TEMPORARY TABLE") {
            eat(t, "IF NOT EXISTS");
            self.tables.insert(TableName::new(TEMPORARY, name(t)?), Shape::default());
        } else if eat(t, "ALTER INDEX")
            && let Some(mut new) = find(t, "RENAME TO")
        {
            eat(t, "IF EXISTS");
            let (old, new) = (self.qualified(t)?.table, name(&mut new)?);
            self.tables
                .values_mut()
                .filter(|shape| shape.key_name == old)
                .for_each(|shape| shape.key_name.clone_from(&new));
        } else if starts_with(all, "DO") {
            return self.run_block(all);
        } else if !["GRANT", "REVOKE", "CREATE EVENT"].iter().any(|words| starts_with(all, words)) {
            return lone(all);
        }
        Ok(())
    }

    /// Migration tools wrap statements in `DO` blocks to make them repeatable.
    fn run_block(&mut self, tokens: Tokens) -> Result<(), String> {
        let Some(Token::DollarQuotedString(body)) = tokens
            .iter()
            .map(|token| &token.token)
            .find(|token| matches!(token, Token::DollarQuotedString(_)))
        else {
            return Ok(());
        };
        let was_in_block = std::mem::replace(&mut self.is_in_block, true);
        let outcome = statements::for_each(&body.value, |statement| {
            if find(statement, "EXECUTE").is_some_and(builds_table_ddl) {
                return Err(
                    "EXECUTE shapes a table in a way that cannot be read; use the output of pg_dump -s"
                        .into(),
                );
            }
            let before = until(statement, &["CREATE TABLE", "ALTER TABLE", "DROP TABLE", "CREATE DOMAIN"]);
            self.run(&statement[before.len()..])
        });
        self.is_in_block = was_in_block;
        outcome.map_err(|error| format!("in the DO block's {error}"))
    }

    /// The name of something that is being created.
    fn new_name(&self, tokens: &mut Tokens) -> Result<TableName, String> {
        let mut found =
            TableName::new(self.search_path.first().map_or("public", String::as_str), name(tokens)?);
        while tokens.first().is_some_and(|token| token.token == Token::Period) {
            *tokens = &tokens[1..];
            found = TableName::new(found.table, name(tokens)?);
        }
        Ok(found)
    }

    /// The name of something that exists, looked for along the search path.
    fn qualified(&self, tokens: &mut Tokens) -> Result<TableName, String> {
        let (before, written) = (tokens.len(), self.new_name(tokens)?);
        let schemas = [TEMPORARY].into_iter().chain(self.search_path.iter().map(String::as_str));
        let mut candidates = schemas
            .filter(|_| before - tokens.len() == 1)
            .map(|schema| TableName::new(schema, &written.table));
        Ok(candidates
            .find(|name| self.tables.contains_key(name) || self.domains.contains_key(name))
            .unwrap_or(written.clone()))
    }

    fn data_type(&self, tokens: Tokens) -> Result<String, String> {
        let tokens = until(tokens, COLUMN_OPTIONS);
        let mut rest = tokens;
        let named = self.qualified(&mut rest).map_err(|_| "expected a type")?;
        if let Some(base) = self.domains.get(&named).filter(|_| rest.is_empty()) {
            return Ok(base.clone());
        }
        if tokens.len() > 32 {
            return Err("cannot read the type".into());
        }
        let mut parser = Parser::new(&PostgreSqlDialect {}).with_tokens_with_locations(tokens.to_vec());
        let parsed = parser.parse_data_type().map_err(|error| format!("cannot read the type: {error}"))?;
        match parser.peek_token().token {
            Token::EOF => Ok(classify(&parsed.to_string()).1),
            Token::Word(word) if word.value.eq_ignore_ascii_case("array") => Ok("text".into()),
            extra => Err(format!("`{extra}` cannot follow the type {parsed}; is a comma missing?")),
        }
    }

    fn create_table(&mut self, t: &mut Tokens) -> Result<(), String> {
        let if_absent = eat(t, "IF NOT EXISTS") || self.is_in_block;
        let table = self.new_name(t)?;
        if self.tables.contains_key(&table) {
            return if if_absent { Ok(()) } else { Err(format!("table {table} is created twice")) };
        }
        let shape =
            self.shape(&table, t).map_err(|error| format!("cannot read CREATE TABLE {table}: {error}"))?;
        self.tables.insert(table, shape);
        Ok(())
    }

    fn shape(&self, table: &TableName, t: &mut Tokens) -> Result<Shape, String> {
        let mut shape = Shape { key_name: format!("{}_pkey", table.table), ..Shape::default() };
        if eat(t, "PARTITION OF") {
            return Ok(Shape { key_name: shape.key_name, ..self.existing(t)?.clone() });
        }
        if find(t, "AS").is_some() {
            return Err("its columns come from a query; write them out, or use pg_dump -s".into());
        }
        for mut item in list(t)? {
            if eat(&mut item, "LIKE") {
                let other = self.existing(&mut item)?;
                shape.columns.extend(other.columns.clone());
                if find(item, "INCLUDING ALL").or(find(item, "INCLUDING INDEXES")).is_some() {
                    shape.key.clone_from(&other.key);
                }
            } else {
                self.add(&mut shape, item)?;
            }
        }
        if eat(t, "INHERITS") {
            for mut parent in list(t)? {
                let inherited =
                    self.existing(&mut parent)?.columns.iter().filter(|(n, _)| shape.at(n).is_err());
                shape.columns = inherited.chain(&shape.columns).cloned().collect();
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
    fn add(&self, shape: &mut Shape, mut tokens: Tokens) -> Result<(), String> {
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
        shape.columns.push((column.clone(), sql_type));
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

    fn note_index(&mut self, t: &mut Tokens) -> Option<()> {
        while ["ASYNC", "CONCURRENTLY", "IF NOT EXISTS"].iter().any(|words| eat(t, words)) {}
        let index = name(t).ok()?;
        let open = t.iter().position(|token| token.token == Token::LParen)?;
        self.indexes.insert(index, names(&mut &t[open..]).ok()?);
        Some(())
    }

    fn alter_table(&mut self, t: &mut Tokens) -> Result<(), String> {
        eat(t, "ASYNC");
        let if_present = eat(t, "IF EXISTS");
        eat(t, "ONLY");
        let mut table = self.qualified(t)?;
        lone(t)?;
        if table.schema == TEMPORARY {
            return Ok(());
        }
        let Some(mut shape) = self.tables.remove(&table) else {
            // Dumps also say ALTER TABLE of views and sequences, to set an owner or a default.
            let shapes_it = clauses(t).iter().any(|action| starts_with(action, "ADD"));
            return if shapes_it && !if_present {
                Err(format!("table {table} has not been created yet"))
            } else {
                Ok(())
            };
        };
        for action in clauses(t) {
            self.alter(&mut table, &mut shape, action)
                .and_then(|()| shape.check_key())
                .map_err(|error| format!("cannot read ALTER TABLE {table}: {error}"))?;
        }
        self.tables.insert(table, shape);
        Ok(())
    }

    fn alter(&self, table: &mut TableName, shape: &mut Shape, mut action: Tokens) -> Result<(), String> {
        const HARMLESS: &[&str] = &[
            "OWNER",
            "SET",
            "RESET",
            "ENABLE",
            "DISABLE",
            "FORCE",
            "NO",
            "NOT",
            "OF",
            "CLUSTER",
            "REPLICA",
            "VALIDATE",
            "ATTACH",
            "DETACH",
            "INHERIT",
            "ALTER CONSTRAINT",
        ];
        let t = &mut action;
        if eat(t, "ADD") {
            self.add(shape, t)?;
        } else if eat(t, "DROP CONSTRAINT") {
            eat(t, "IF EXISTS");
            if name(t)? == shape.key_name {
                shape.key.clear();
            }
        } else if eat(t, "DROP") {
            eat(t, "COLUMN");
            let if_present = eat(t, "IF EXISTS") || self.is_in_block;
            let column = name(t)?;
            match shape.at(&column) {
                Ok(at) => drop(shape.columns.remove(at)),
                Err(error) if !if_present => return Err(error),
                Err(_) => {}
            }
            if shape.key.contains(&column) {
                shape.key.clear();
            }
        } else if eat(t, "RENAME TO") {
            table.table = name(t)?;
        } else if eat(t, "SET SCHEMA") {
            table.schema = name(t)?;
        } else if eat(t, "RENAME CONSTRAINT") {
            if name(t)? == shape.key_name && eat(t, "TO") {
                shape.key_name = name(t)?;
            }
        } else if eat(t, "RENAME") {
            eat(t, "COLUMN");
            let (old, _, new) = (name(t)?, eat(t, "TO"), name(t)?);
            let at = shape.at(&old)?;
            shape.key.iter_mut().filter(|column| **column == old).for_each(|column| column.clone_from(&new));
            shape.renames.iter_mut().filter(|(_, now)| *now == old).for_each(|(_, now)| now.clone_from(&new));
            shape.renames.push((old, new.clone()));
            shape.columns[at].0 = new;
        } else if HARMLESS.iter().any(|words| starts_with(t, words)) {
        } else if eat(t, "ALTER") {
            eat(t, "COLUMN");
            let column = name(t)?;
            if eat(t, "TYPE") || eat(t, "SET DATA TYPE") {
                let at = shape.at(&column)?;
                shape.columns[at].1 = self.data_type(t)?;
            }
        } else {
            return Err(format!("`{}` is not an action", t[0].token));
        }
        Ok(())
    }
}

impl Shape {
    fn at(&self, column: &str) -> Result<usize, String> {
        self.columns.iter().position(|(name, _)| name == column).ok_or(format!("there is no column {column}"))
    }

    fn set_key(&mut self, key: Vec<String>, constraint: Option<String>) -> Result<(), String> {
        if !self.key.is_empty() && self.key != key {
            return Err("it has two primary keys".into());
        }
        self.key = key;
        self.key_name = constraint.unwrap_or(std::mem::take(&mut self.key_name));
        Ok(())
    }

    fn check_key(&self) -> Result<(), String> {
        self.key
            .iter()
            .try_for_each(|column| self.at(column).map(drop).map_err(|e| format!("{e} for the primary key")))
    }
}

/// From what follows `search_path`.
fn search_path(tokens: Tokens) -> Vec<String> {
    let schemas = tokens.iter().skip(1).flat_map(|token| match &token.token {
        Token::SingleQuotedString(text) => text.split(',').map(|schema| schema.trim().to_owned()).collect(),
        _ => Vec::from_iter(name(&mut std::slice::from_ref(token))),
    });
    schemas.filter(|schema| !["", "$user", "default", "pg_catalog"].contains(&schema.as_str())).collect()
}

fn builds_table_ddl(tokens: Tokens) -> bool {
    let text =
        tokens.iter().map(|token| token.token.to_string().to_uppercase()).collect::<Vec<_>>().join(" ");
    let alters = [" COLUMN ", " RENAME ", " PRIMARY KEY"].iter().any(|part| text.contains(part))
        || (text.contains(" ADD ") && !text.contains(" ADD CONSTRAINT "));
    text.contains("CREATE TABLE") || (text.contains("ALTER TABLE") && alters)
}

fn names(t: &mut Tokens) -> Result<Vec<String>, String> {
    list(t)?.into_iter().map(|mut item| name(&mut item)).collect()
}

/// A statement that swallowed the next one must not hide it.
fn lone(tokens: Tokens) -> Result<(), String> {
    match ["CREATE TABLE", "ALTER TABLE"].into_iter().find(|words| find(tokens, words).is_some()) {
        Some(words) => Err(format!("a semicolon is missing before the next {words}")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests;
