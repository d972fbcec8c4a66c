//! One value as PostgreSQL compares it, and as people type it.

use std::{borrow::Cow, cmp::Ordering};

use arrow_array::{
    timezone::Tz,
    types::{Date32Type, Time64MicrosecondType},
};
use arrow_cast::parse::{Parser, string_to_datetime};
use bigdecimal::BigDecimal;
use chrono::SubsecRound;

use super::{Kind, Time};

#[derive(Clone, Debug, PartialEq)]
pub enum Scalar<'a> {
    Null,
    /// Also booleans, days and microseconds. The highest and lowest of those stand for infinity.
    Int(i64),
    Number(BigDecimal),
    /// Also a numeric's NaN and infinities.
    Float(f64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
}

/// A time without a zone is in UTC.
pub fn parse_moment(text: &str) -> Option<Time> {
    moment_in("+00:00", text)
}

pub fn names_a_zone(text: &str) -> bool {
    parse_moment(text).is_some_and(|moment| moment_in("+01:00", text) == Some(moment))
}

fn moment_in(zone: &str, text: &str) -> Option<Time> {
    let zone: Tz = zone.parse().expect("it is an offset");
    string_to_datetime(&zone, text.trim()).ok().map(|time| time.to_utc())
}

impl Scalar<'static> {
    /// None if the text is no value of this kind.
    pub fn parse(kind: Kind, text: &str) -> Option<Self> {
        let trimmed = text.trim();
        let lower = trimmed.to_lowercase();
        Some(match (kind, lower.as_str()) {
            (Kind::Int | Kind::Long, _) => Self::Int(trimmed.parse().ok()?),
            (Kind::Interval, _) => Self::Int(trimmed.strip_suffix(" microseconds")?.parse().ok()?),
            (Kind::Float, _) => Self::Float(trimmed.parse::<f32>().ok()?.into()),
            (Kind::Double, _) => Self::Float(trimmed.parse().ok()?),
            (Kind::Decimal { .. } | Kind::WideNumeric { .. }, _) => Self::numeric(trimmed)?,
            (Kind::Bool, "t" | "true") => Self::Int(1),
            (Kind::Bool, "f" | "false") => Self::Int(0),
            (Kind::Bool, _) => return None,
            (Kind::Bytes, _) => Self::Bytes(hex::decode(trimmed.strip_prefix("\\x")?).ok()?.into()),
            (Kind::Date | Kind::Timestamp | Kind::Timestamptz, "infinity") => Self::Int(i64::MAX),
            (Kind::Date | Kind::Timestamp | Kind::Timestamptz, "-infinity") => Self::Int(i64::MIN),
            (Kind::Date, _) if trimmed.contains(':') => return None,
            (Kind::Date, _) => Self::Int(Date32Type::parse(trimmed)?.into()),
            (Kind::Timestamp | Kind::Timestamptz, _) => {
                Self::Int(parse_moment(trimmed)?.round_subsecs(6).timestamp_micros())
            }
            (Kind::Time | Kind::Timetz, _) if !trimmed.contains(':') => return None,
            (Kind::Time | Kind::Timetz, _) => {
                Self::Int(Time64MicrosecondType::parse(trimmed.trim_end_matches("+00"))?)
            }
            (Kind::Uuid, _) => Self::Text(uuid::Uuid::try_parse(trimmed).ok()?.to_string().into()),
            (Kind::Char, _) => Self::Text(text.trim_end_matches(' ').to_owned().into()),
            (Kind::Text | Kind::Json | Kind::Jsonb | Kind::Other, _) => Self::Text(text.to_owned().into()),
        })
    }

    pub fn numeric(text: &str) -> Option<Self> {
        if let Ok(whole) = text.parse() {
            return Some(Self::Int(whole));
        }
        let is_word = text.bytes().all(|byte| !byte.is_ascii_digit());
        if is_word { text.parse().ok().map(Self::Float) } else { text.parse().ok().map(Self::Number) }
    }
}

impl Scalar<'_> {
    /// None if either is null. Text is compared by its bytes, as in the C collation.
    pub fn compare(&self, other: &Scalar) -> Option<Ordering> {
        Some(match (self, other) {
            (Self::Int(a), Scalar::Int(b)) => a.cmp(b),
            (Self::Text(a), Scalar::Text(b)) => a.cmp(b),
            (Self::Bytes(a), Scalar::Bytes(b)) => a.cmp(b),
            (Self::Number(a), Scalar::Number(b)) => a.cmp(b),
            (Self::Number(a), Scalar::Int(b)) => a.cmp(&BigDecimal::from(*b)),
            (Self::Int(a), Scalar::Number(b)) => BigDecimal::from(*a).cmp(b),
            _ => {
                let (a, b) = self.float().zip(other.float())?;
                // NaN equals itself, and is above all else.
                a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
            }
        })
    }

    fn float(&self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(*number as f64),
            // Through text, which rounds as PostgreSQL does.
            Self::Number(number) => number.to_scientific_notation().parse().ok(),
            Self::Float(number) => Some(*number),
            Self::Null | Self::Text(_) | Self::Bytes(_) => None,
        }
    }
}
