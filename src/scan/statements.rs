//! The statements that read a table.
//!
//! DSQL may not use the key for `(a, b) > (…)` or `(a, b) IN (…)`, and would then read the whole
//! table for each page. So every statement here is a single range or point of the key.

use anyhow::{Context, Result};

use super::{KeyText, Range};
use crate::{
    database::{images::select_list, quoted, quoted_table, unconstrained},
    model::{Column, Lookback, Overlap, TableSchema},
};

/// Each repeats the list of columns, so few go into one statement.
const COMPOSITE_KEYS_AT_ONCE: usize = 50;

#[derive(Clone, Default)]
pub struct Statement {
    pub sql: String,
    /// Text, which the statement casts.
    pub parameters: Vec<String>,
}

impl Statement {
    fn parameter(&mut self, column: &Column, value: &str) -> String {
        self.parameters.push(value.into());
        format!("${}::{}", self.parameters.len(), unconstrained(&column.sql_type))
    }

    fn comparison(&mut self, column: &Column, operator: &str, value: &str) -> String {
        format!("{} {operator} {}", name(column), self.parameter(column, value))
    }

    fn equalities(&mut self, columns: &[&Column], values: &[String]) -> Vec<String> {
        columns.iter().zip(values).map(|(column, value)| self.comparison(column, "=", value)).collect()
    }

    pub fn limited(self, rows: usize) -> Self {
        Self { sql: format!("{} LIMIT {rows}", self.sql), ..self }
    }
}

fn name(column: &Column) -> String {
    format!("t.{}", quoted(&column.name))
}

fn lookback_column<'a>(table: &'a TableSchema, lookback: &Lookback) -> Result<&'a Column> {
    let column = table.columns.iter().find(|column| column.name == lookback.column);
    column.context("the lookback's column is not mirrored")
}

/// Statements whose rows, one statement after another, are the range in its order. After the key
/// (1, 2) they are `a = 1 AND b > 2`, and then `a > 1`. Each row ends with its place in the order.
pub fn range(table: &TableSchema, range: &Range) -> Result<Vec<Statement>> {
    let (mut order, mut base, mut conditions) = (Vec::new(), Statement::default(), Vec::new());
    if let Some((lookback, cursor)) = &range.lookback {
        let column = lookback_column(table, lookback)?;
        order.push(column);
        let bound = match lookback.overlap {
            _ if cursor.is_empty() => "IS NOT NULL".into(),
            Overlap::Time(span) => {
                format!(
                    ">= {} - interval '{} microseconds'",
                    base.parameter(column, cursor),
                    span.as_micros()
                )
            }
            Overlap::Ids(count) => format!(">= {}::bigint - {count}", base.parameter(column, cursor)),
        };
        conditions.push(format!("{} {bound}", name(column)));
    }
    order.extend(table.key_columns());

    let names: Vec<_> = order.iter().map(|column| name(column)).collect();
    let place: Vec<_> = names.iter().map(|name| format!("{name}::text")).collect();
    let (columns, source) = (select_list(&table.source_columns()), quoted_table(&table.name));
    let select = |conditions: &[String]| {
        let filter = if conditions.is_empty() { "true".into() } else { conditions.join(" AND ") };
        format!(
            "SELECT {columns}, {} FROM {source} t WHERE {filter} ORDER BY {}",
            place.join(", "),
            names.join(", ")
        )
    };
    let Some(start) = range.after.as_ref().or(range.from.as_ref()) else {
        return Ok(vec![Statement { sql: select(&conditions), ..base }]);
    };
    let given = start.len().min(order.len());
    let past_prefix = |equal: usize| {
        let (mut statement, mut conditions) = (base.clone(), conditions.clone());
        let includes_start = range.after.is_none() && equal + 1 == given;
        conditions.extend(statement.equalities(&order[..equal], start));
        conditions.push(statement.comparison(
            order[equal],
            if includes_start { ">=" } else { ">" },
            &start[equal],
        ));
        Statement { sql: select(&conditions), ..statement }
    };
    Ok((0..given).rev().map(past_prefix).collect())
}

/// Statements whose rows are those with these keys.
pub fn lookups(table: &TableSchema, keys: &[KeyText]) -> Vec<Statement> {
    let key: Vec<_> = table.key_columns().collect();
    let select =
        format!("SELECT {} FROM {} t WHERE", select_list(&table.source_columns()), quoted_table(&table.name));
    if let [column] = key[..] {
        let mut statement = Statement::default();
        let values: Vec<_> = keys.iter().map(|values| statement.parameter(column, &values[0])).collect();
        return vec![Statement {
            sql: format!("{select} {} IN ({})", name(column), values.join(", ")),
            ..statement
        }];
    }
    let points = |keys: &[KeyText]| {
        let mut statement = Statement::default();
        let point =
            |values: &KeyText| format!("{select} {}", statement.equalities(&key, values).join(" AND "));
        let sql = keys.iter().map(point).collect::<Vec<_>>().join(" UNION ALL ");
        Statement { sql, ..statement }
    };
    keys.chunks(COMPOSITE_KEYS_AT_ONCE).map(points).collect()
}

pub fn highest(table: &TableSchema, lookback: &Lookback) -> Result<String> {
    let column = name(lookback_column(table, lookback)?);
    // One row dated in the future must not carry the cursor past all that follow.
    let past = match lookback.overlap {
        Overlap::Time(_) => format!("WHERE {column} <= now()"),
        Overlap::Ids(_) => String::new(),
    };
    Ok(format!("SELECT max({column})::text FROM {} t {past}", quoted_table(&table.name)))
}
