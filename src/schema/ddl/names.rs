//! Resolves the names of tables and types, as PostgreSQL does along its search path.

use sqlparser::{dialect::PostgreSqlDialect, parser::Parser, tokenizer::Token};

use super::{
    Script, TEMPORARY,
    statements::{Tokens, name, until},
};
use crate::{model::TableName, schema::classify};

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

impl Script {
    /// The name of something that is being created.
    pub fn new_name(&self, tokens: &mut Tokens) -> Result<TableName, String> {
        let mut found =
            TableName::new(self.search_path.first().map_or("public", String::as_str), name(tokens)?);
        while tokens.first().is_some_and(|token| token.token == Token::Period) {
            *tokens = &tokens[1..];
            found = TableName::new(found.table, name(tokens)?);
        }
        Ok(found)
    }

    /// The name of something that exists, looked for along the search path.
    pub fn qualified(&self, tokens: &mut Tokens) -> Result<TableName, String> {
        let (before, written) = (tokens.len(), self.new_name(tokens)?);
        let schemas = [TEMPORARY].into_iter().chain(self.search_path.iter().map(String::as_str));
        let mut candidates = schemas
            .filter(|_| before - tokens.len() == 1)
            .map(|schema| TableName::new(schema, &written.table));
        Ok(candidates
            .find(|name| self.tables.contains_key(name) || self.domains.contains_key(name))
            .unwrap_or(written.clone()))
    }

    pub fn data_type(&self, tokens: Tokens) -> Result<String, String> {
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
}

/// From what follows `search_path`.
pub fn search_path(tokens: Tokens) -> Vec<String> {
    let schemas = tokens.iter().skip(1).flat_map(|token| match &token.token {
        Token::SingleQuotedString(text) => text.split(',').map(|schema| schema.trim().to_owned()).collect(),
        _ => Vec::from_iter(name(&mut std::slice::from_ref(token))),
    });
    schemas.filter(|schema| !["", "$user", "default", "pg_catalog"].contains(&schema.as_str())).collect()
}
