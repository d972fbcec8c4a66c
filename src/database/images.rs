//! Writes a row read from a database as DSQL's stream would show it, so that both pass through
//! the same conversion.

use anyhow::{Context, Result, bail};
use base64::{Engine, engine::general_purpose::STANDARD};
use tokio_postgres::{
    Row,
    types::{FromSql, Type},
};

use super::quoted;
use crate::model::{Column, DAY_MICROS, Kind, Stop, float_json};

/// PostgreSQL counts from 2000.
pub const EPOCH_DAYS: i64 = 10_957;
const MONTH_MICROS: i128 = 2_629_800_000_000;

/// What to select for these columns of a table that is called `t`.
pub fn select_list(columns: &[Column]) -> String {
    let expression = |column: &Column| match (column.kind, format!("t.{}", quoted(&column.name))) {
        (
            Kind::Decimal { .. }
            | Kind::WideNumeric { .. }
            | Kind::Char
            | Kind::Json
            | Kind::Jsonb
            | Kind::Text,
            name,
        ) => format!("{name}::text"),
        // A cast of inet would add its mask; this gives what the type itself prints.
        (Kind::Other, name) => format!("CASE WHEN {name} IS NOT NULL THEN concat({name}) END"),
        (_, name) => name,
    };
    columns.iter().map(expression).collect::<Vec<_>>().join(", ")
}

/// JSON images, one a line.
pub struct Images {
    /// Each column's name and a colon.
    labels: Vec<String>,
    text: Vec<u8>,
    pub rows: usize,
}

impl Images {
    pub fn new(columns: &[Column]) -> Self {
        let label = |(at, column): (usize, &Column)| {
            format!("{}{}:", if at == 0 { '{' } else { ',' }, serde_json::json!(column.name))
        };
        Self { labels: columns.iter().enumerate().map(label).collect(), text: Vec::new(), rows: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.text.len()
    }

    pub fn push(&mut self, row: &Row) -> Result<()> {
        for (at, (label, column)) in self.labels.iter().zip(row.columns()).enumerate() {
            self.text.extend_from_slice(label.as_bytes());
            match row.try_get(at)? {
                Some(Binary(bytes)) => write(column.type_(), bytes, &mut self.text)
                    .with_context(|| format!("column {}", column.name()))?,
                None => self.text.extend_from_slice(b"null"),
            }
        }
        self.text.extend_from_slice(b"}\n");
        self.rows += 1;
        Ok(())
    }

    pub fn take(&mut self) -> Result<String> {
        self.rows = 0;
        Ok(String::from_utf8(std::mem::take(&mut self.text))?)
    }
}

struct Binary<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Binary<'a> {
    fn from_sql(_: &Type, bytes: &'a [u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        Ok(Self(bytes))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

fn write(kind: &Type, bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let signed = |range: std::ops::Range<usize>| {
        let bytes = bytes.get(range).context("the server sent a short value")?;
        let add = |number: i64, &byte: &u8| number << 8 | i64::from(byte);
        anyhow::Ok(i128::from(bytes.iter().fold(i64::from(bytes[0].cast_signed() >> 7), add)))
    };
    let mut text = |text: &str| out.extend_from_slice(text.as_bytes());
    let number = match *kind {
        Type::INT2 => signed(0..2)?,
        Type::INT4 => signed(0..4)?,
        Type::INT8 | Type::TIME => signed(0..8)?,
        Type::OID => signed(0..4)? & 0xffff_ffff,
        Type::DATE => signed(0..4)? + i128::from(EPOCH_DAYS),
        Type::TIMESTAMP | Type::TIMESTAMPTZ => match signed(0..8)? as i64 {
            i64::MAX => 9_223_372_036_825_200_000,
            i64::MIN => -9_223_372_036_832_400_000,
            micros => i128::from(micros) + i128::from(EPOCH_DAYS * DAY_MICROS),
        },
        Type::TIMETZ => match (signed(0..8)?, signed(8..12)?) {
            (micros, 0) => micros,
            (micros, seconds_west) => (micros + seconds_west * 1_000_000).rem_euclid(DAY_MICROS.into()),
        },
        Type::INTERVAL => {
            match signed(0..8)? + signed(8..12)? * i128::from(DAY_MICROS) + signed(12..16)? * MONTH_MICROS {
                micros if i64::try_from(micros).is_ok() => micros,
                _ => {
                    text("null");
                    return Ok(());
                }
            }
        }
        Type::TEXT => return Ok(serde_json::to_writer(out, std::str::from_utf8(bytes)?)?),
        Type::UUID => {
            let id = uuid::Uuid::from_slice(bytes)?.hyphenated();
            ["\"", id.encode_lower(&mut [0; uuid::fmt::Hyphenated::LENGTH]), "\""].into_iter().for_each(text);
            return Ok(());
        }
        _ => {
            text(&match *kind {
                Type::BOOL => (bytes != [0]).to_string(),
                Type::FLOAT4 => float_json(f32::from_be_bytes(bytes.try_into()?)),
                Type::FLOAT8 => float_json(f64::from_be_bytes(bytes.try_into()?)),
                Type::BYTEA => format!("\"{}\"", STANDARD.encode(bytes)),
                _ => bail!(Stop::Usage(format!(
                    "the database has it as {kind}, which is not what the schema says"
                ))),
            });
            return Ok(());
        }
    };
    text(itoa::Buffer::new().format(number));
    Ok(())
}
