//! Plays a DDL script, keeping only what shapes a table: names, columns, types and keys.

mod alter;
mod create;
mod names;
mod shape;
mod statements;

use std::collections::BTreeMap;

use names::search_path;
use shape::Shape;
use sqlparser::tokenizer::Token;
use statements::{Tokens, clauses, eat, find, lone, name, starts_with, until};

use super::{Catalog, CatalogOrigin, SourceTable};
use crate::model::{ColumnNumber, KeySeed, TableName};

const TEMPORARY: &str = "pg_temp";
const SHAPING: [&str; 6] =
    ["CREATE TABLE", "CREATE UNLOGGED TABLE", "ALTER TABLE", "DROP TABLE", "DROP SCHEMA", "ALTER SCHEMA"];

pub fn parse(text: &str) -> Result<Catalog, String> {
    play(text, |_| {})
}

/// Shows `watch` the script after each statement.
pub fn play(text: &str, mut watch: impl FnMut(&Script)) -> Result<Catalog, String> {
    let mut script = Script::default();
    statements::for_each(text, |statement| script.run(statement).map(|()| watch(&script)))?;
    Ok(Catalog { tables: script.tables(), origin: CatalogOrigin::File { trail: script.trail } })
}

/// What the statements so far have made.
#[derive(Default)]
pub struct Script {
    tables: BTreeMap<TableName, Shape>,
    last_oid: u32,
    /// See [`CatalogOrigin::File`].
    trail: Vec<u64>,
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

impl Script {
    pub fn tables(&self) -> Vec<SourceTable> {
        let lasting = self.tables.iter().filter(|(name, _)| name.schema != TEMPORARY);
        lasting.map(|(name, shape)| shape.clone().into_table(name.clone())).collect()
    }

    /// Whether it has a table of this name with these columns, in this order.
    pub fn has(&self, table: &SourceTable) -> bool {
        self.tables.get(&table.name).is_some_and(|shape| {
            let ours = shape.columns.iter().map(|column| (&column.name, &column.sql_type));
            ours.eq(table.columns.iter().map(|column| (&column.name, &column.sql_type)))
                && shape.key == table.key
        })
    }

    pub fn last_number(&self, table: &TableName) -> Option<ColumnNumber> {
        self.tables.get(table).map(|shape| shape.last_number)
    }

    /// Spacing, comments and the case of keywords make no difference to the hash.
    fn extend_trail(&mut self, statement: Tokens) {
        let mut text = self.trail.last().unwrap_or(&0).to_string();
        for token in statement {
            text.push(' ');
            match &token.token {
                Token::Word(word) if word.quote_style.is_none() => text += &word.value.to_ascii_lowercase(),
                other => text += &other.to_string().replace('\r', ""),
            }
        }
        self.trail.push(KeySeed::default().hash(text.as_bytes()).0);
    }

    fn run(&mut self, mut tokens: Tokens) -> Result<(), String> {
        let all = tokens;
        if SHAPING.iter().any(|words| starts_with(all, words)) {
            self.extend_trail(all);
        }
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
}

fn builds_table_ddl(tokens: Tokens) -> bool {
    let text =
        tokens.iter().map(|token| token.token.to_string().to_uppercase()).collect::<Vec<_>>().join(" ");
    let alters = [" COLUMN ", " RENAME ", " PRIMARY KEY"].iter().any(|part| text.contains(part))
        || (text.contains(" ADD ") && !text.contains(" ADD CONSTRAINT "));
    text.contains("CREATE TABLE") || (text.contains("ALTER TABLE") && alters)
}

#[cfg(test)]
mod tests;
