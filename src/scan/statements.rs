//! The statements that read a table.
//!
//! DSQL may not use the key for `(a, b) > (…)` or `(a, b) IN (…)`, and would then read the whole
//! table for each page. So every statement here is a single range or point of the key.

use anyhow::{Context, Result};

use super::{KeyText, Range};
use crate::{
    database::{images::select_list, quoted, quoted_table, unconstrained},
    model::{Column, Kind, Lookback, Overlap, TableSchema},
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

/// Statements whose rows, one statement after another, are the range in its order. Each row ends with its
/// place in the order.
pub fn range(table: &TableSchema, range: &Range) -> Result<Vec<Statement>> {
    let (order, parts) = parts(table, range)?;
    let place: Vec<_> = order.iter().map(|column| format!("{}::text", name(column))).collect();
    let columns = format!("{}, {}", select_list(&table.source_columns()), place.join(", "));
    let select = |part: Statement| Statement { sql: format!("SELECT {columns} {}", part.sql), ..part };
    Ok(parts.into_iter().map(select).collect())
}

/// For each statement of the range, one that gives the place of every so many `rows` of it, up to `count` places.
pub fn boundaries(table: &TableSchema, range: &Range, rows: usize, count: usize) -> Result<Vec<Statement>> {
    let (order, parts) = parts(table, range)?;
    // Two places are compared as text to find the columns that they share, so a place ends with the first column
    // whose equal values may be spelled differently, as 1.0 and 1.00 are.
    let length =
        order.iter().position(|column| has_many_spellings(column.kind)).map_or(order.len(), |at| at + 1);
    let list = |item: &dyn Fn(usize) -> String| Vec::from_iter((0..length).map(item)).join(", ");
    let keys = list(&|at| format!("{} AS k{at}", name(order[at])));
    let (aliases, place) = (list(&|at| format!("k{at}")), list(&|at| format!("k{at}::text")));
    let walk = |part: Statement| {
        let walked = format!("SELECT {keys} {} LIMIT {}", part.sql, rows * count);
        let numbered =
            format!("SELECT {aliases}, row_number() OVER (ORDER BY {aliases}) AS n FROM ({walked}) walked");
        Statement {
            sql: format!("SELECT {place} FROM ({numbered}) numbered WHERE n % {rows} = 0 ORDER BY n"),
            ..part
        }
    };
    Ok(parts.into_iter().map(walk).collect())
}

fn has_many_spellings(kind: Kind) -> bool {
    use Kind::{Decimal, Double, Float, Interval, Jsonb, Other, WideNumeric};
    matches!(kind, Decimal { .. } | WideNumeric { .. } | Float | Double | Interval | Jsonb | Other)
}

/// The columns of the range's order, and each of its statements from `FROM` on. After the key (1, 2) they have
/// `a = 1 AND b > 2`, and then `a > 1`; or until (5, 6), `a > 1 AND a < 5`, and then `a = 5 AND b <= 6`.
fn parts<'a>(table: &'a TableSchema, range: &Range) -> Result<(Vec<&'a Column>, Vec<Statement>)> {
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
    let source = quoted_table(&table.name);
    // The first `equal` columns are as in `place`, and the next one is within the `bounds`.
    let part = |place: &[String], equal: usize, bounds: &[(&str, &String)]| {
        let (mut statement, mut conditions) = (base.clone(), conditions.clone());
        conditions.extend(statement.equalities(&order[..equal], place));
        for (operator, value) in bounds {
            conditions.push(statement.comparison(order[equal], operator, value));
        }
        let filter = if conditions.is_empty() { "true".into() } else { conditions.join(" AND ") };
        Statement {
            sql: format!("FROM {source} t WHERE {filter} ORDER BY {}", names.join(", ")),
            ..statement
        }
    };
    let Some(start) = range.after.as_ref().or(range.from.as_ref()) else {
        let whole = part(&[], 0, &[]);
        return Ok((order, vec![whole]));
    };
    let start = &start[..start.len().min(order.len())];
    let end = range.until.as_deref().unwrap_or_default();
    let lower =
        |at: usize| (if range.after.is_none() && at + 1 == start.len() { ">=" } else { ">" }, &start[at]);
    let upper = |at: usize| (if at + 1 == end.len() { "<=" } else { "<" }, &end[at]);
    let comparable = start.len().min(end.len()).saturating_sub(1);
    let shared = (0..comparable).take_while(|&at| start[at] == end[at]).count();

    let mut parts: Vec<_> = (shared + 1..start.len()).rev().map(|at| part(start, at, &[lower(at)])).collect();
    let between: Vec<_> =
        [lower(shared)].into_iter().chain((!end.is_empty()).then(|| upper(shared))).collect();
    parts.push(part(start, shared, &between));
    parts.extend((shared + 1..end.len()).map(|at| part(end, at, &[upper(at)])));
    Ok((order, parts))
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
