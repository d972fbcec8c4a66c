//! One wire value to one typed value: exactly, or not at all.

use std::{borrow::Cow, ops::RangeInclusive};

use base64::{Engine, engine::general_purpose::STANDARD};
use lexical_core::{
    FromLexicalWithOptions, ParseIntegerOptions, format, parse_integer_options::LARGE_NUMBERS,
};
use rust_decimal::Decimal;

use super::json::{Shape, Value};
use crate::model::{Cell, DAY_MICROS, Kind};

/// From PostgreSQL's first day to the year 99999, which every partition transform can take.
const HELD_DAYS: RangeInclusive<i64> = -2_440_588..=35_804_721;
/// Counts beyond this stand for infinity.
const FINITE_DAYS: i64 = 106_751_990;
const YEAR_1_DAY: i64 = -719_162;
const YEAR_10000_DAY: i64 = 2_932_897;

/// The error is what to store for a value that the column cannot hold.
#[inline(always)]
pub fn convert<'a>(kind: Kind, value: Value<'a>) -> Result<Cell<'a>, Cell<'a>> {
    if value.is_null() {
        return Ok(Cell::Null);
    }
    let cell = match kind {
        Kind::Int => integer(value).filter(|&n| i32::try_from(n).is_ok()).map(Cell::Int),
        Kind::Long | Kind::Interval => integer(value).map(Cell::Int),
        Kind::Float => float::<f32>(value).map(Cell::Float),
        Kind::Double => float::<f64>(value).map(Cell::Double),
        Kind::Decimal { precision, scale } => {
            value.numeral().and_then(|text| decimal(&text, precision, scale)).map(Cell::Decimal)
        }
        Kind::WideNumeric { scale } => {
            value.numeral().and_then(|text| wide_numeric(text, scale)).map(Cell::Text)
        }
        Kind::Bool => (value.shape == Shape::Bool).then(|| Cell::Bool(value.raw == "true")),
        Kind::Bytes => {
            value.text().and_then(|text| STANDARD.decode(&*text).ok()).map(|b| Cell::Bytes(b.into()))
        }
        Kind::Date => return moment(value, 1),
        Kind::Timestamp | Kind::Timestamptz => return moment(value, DAY_MICROS),
        Kind::Time | Kind::Timetz => integer(value).and_then(time_of_day).map(|text| Cell::Text(text.into())),
        Kind::Uuid => value.text().map(uuid).map(Cell::Text),
        Kind::Char => value.text().map(unpadded).map(Cell::Text),
        Kind::Text => value.text().map(Cell::Text),
        Kind::Json | Kind::Jsonb | Kind::Other if value.raw.starts_with('"') => value.text().map(Cell::Text),
        Kind::Json | Kind::Jsonb | Kind::Other => Some(Cell::Text(value.raw.into())),
    };
    cell.ok_or(Cell::Null)
}

/// For a value that [`convert`] has refused. False if the source's type can hold it, and only the sink's cannot.
#[cold]
pub fn is_of_another_type(kind: Kind, value: Value) -> bool {
    let is_not_finite =
        ["nan", "infinity", "-infinity"].contains(&&*value.raw.trim_matches('"').to_lowercase());
    match kind {
        Kind::Decimal { .. } => !is_not_finite,
        Kind::Date | Kind::Timestamp | Kind::Timestamptz => !is_not_finite && integer(value).is_none(),
        _ => true,
    }
}

#[inline(always)]
pub fn whole_number<N>(text: &str) -> Option<N>
where
    N: FromLexicalWithOptions<Options = ParseIntegerOptions>,
{
    lexical_core::parse_with_options::<_, { format::STANDARD }>(text.as_bytes(), &LARGE_NUMBERS).ok()
}

#[inline(always)]
fn integer(value: Value) -> Option<i64> {
    if value.shape != Shape::Number {
        return None;
    }
    whole_number(value.raw).or_else(|| decimal(value.raw, 19, 0)?.try_into().ok())
}

fn float<F: std::str::FromStr + Into<f64> + Copy>(value: Value) -> Option<F> {
    if value.shape != Shape::Number {
        return value.text().filter(|text| ["NaN", "Infinity", "-Infinity"].contains(&&**text))?.parse().ok();
    }
    let parsed: F = value.raw.parse().ok()?;
    let means_zero =
        || !value.raw.bytes().take_while(|b| !b"eE".contains(b)).any(|b| (b'1'..=b'9').contains(&b));
    (parsed.into().is_finite() && (parsed.into() != 0.0 || means_zero())).then_some(parsed)
}

/// Sign, whole digits and fraction digits, without the zeros that say nothing.
fn digits(text: &str) -> Option<(bool, &str, &str)> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (whole, rest) = unsigned.split_at(unsigned.bytes().take_while(u8::is_ascii_digit).count());
    let fraction = if rest.is_empty() { rest } else { rest.strip_prefix('.')? };
    let valid = whole.len() + fraction.len() > 0 && fraction.bytes().all(|b| b.is_ascii_digit());
    valid.then(|| (text.starts_with('-'), whole.trim_start_matches('0'), fraction.trim_end_matches('0')))
}

/// `rust_decimal` would round a longer mantissa.
fn without_exponent(text: &str) -> Option<String> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).filter(|_| text.len() <= 28)?;
    digits(mantissa).zip(exponent.parse::<i8>().ok())?;
    Decimal::from_scientific(text).ok().map(|number| number.to_string())
}

/// The usual case, in one pass: a short number without a sign, with as many places as its column.
#[inline(always)]
fn usual_decimal(text: &[u8], precision: u8, scale: u8) -> Option<i128> {
    let point = text.len().checked_sub(usize::from(scale) + 1).filter(|&point| text[point] == b'.')?;
    if point == 0 || text.len() - 1 > usize::from(precision.min(18)) {
        return None;
    }
    let add = |number: i64, byte: &u8| byte.is_ascii_digit().then(|| number * 10 + i64::from(byte - b'0'));
    text[point + 1..].iter().try_fold(text[..point].iter().try_fold(0, add)?, add).map(i128::from)
}

fn decimal(text: &str, precision: u8, scale: u8) -> Option<i128> {
    if let Some(number) = usual_decimal(text.as_bytes(), precision, scale) {
        return Some(number);
    }
    let Some((negative, whole, fraction)) = digits(text) else {
        return decimal(&without_exponent(text)?, precision, scale);
    };
    let padding = usize::from(scale).checked_sub(fraction.len())?;
    if whole.len() > usize::from(precision - scale) {
        return None;
    }
    let number = whole.bytes().chain(fraction.bytes()).fold(0, |n, digit| n * 10 + i128::from(digit - b'0'));
    Some(number * 10i128.pow(padding as u32) * if negative { -1 } else { 1 })
}

/// Padded to the scale, as PostgreSQL prints it, so that one value has one spelling.
fn wide_numeric(text: Cow<str>, scale: u16) -> Option<Cow<str>> {
    if ["NaN", "Infinity", "-Infinity"].contains(&&*text) {
        return Some(text);
    }
    let Some((negative, whole, fraction)) = digits(&text) else {
        return wide_numeric(without_exponent(&text)?.into(), scale);
    };
    let sign = if negative && whole.len() + fraction.len() > 0 { "-" } else { "" };
    let point = if scale > 0 || !fraction.is_empty() { "." } else { "" };
    Some(format!("{sign}{whole:0>1}{point}{fraction:0<width$}", width = usize::from(scale)).into())
}

/// A count since 1970, with `per_day` units to the day.
#[inline(always)]
fn moment(value: Value, per_day: i64) -> Result<Cell<'static>, Cell<'static>> {
    let day = match (integer(value), value.raw) {
        (Some(count), _) if HELD_DAYS.contains(&count.div_euclid(per_day)) => return Ok(Cell::Int(count)),
        (Some(count), _) => count / per_day,
        (None, "\"infinity\"" | "\"Infinity\"") => i64::MAX,
        (None, "\"-infinity\"" | "\"-Infinity\"") => i64::MIN,
        (None, _) => 0,
    };
    Err(match day {
        day if day > FINITE_DAYS => Cell::Int(YEAR_10000_DAY * per_day - 1),
        day if day < -FINITE_DAYS => Cell::Int(YEAR_1_DAY * per_day),
        _ => Cell::Null,
    })
}

fn time_of_day(micros: i64) -> Option<String> {
    let seconds = micros / 1_000_000;
    (0..=DAY_MICROS).contains(&micros).then(|| {
        format!(
            "{:02}:{:02}:{:02}.{:06}",
            seconds / 3600,
            seconds / 60 % 60,
            seconds % 60,
            micros % 1_000_000
        )
    })
}

#[inline(always)]
fn uuid(text: Cow<str>) -> Cow<str> {
    let is_usual =
        text.len() == 36 && !text.bytes().fold(false, |upper, byte| upper | byte.is_ascii_uppercase());
    if is_usual { text } else { uuid::Uuid::try_parse(&text).map_or(text, |id| id.to_string().into()) }
}

fn unpadded(text: Cow<str>) -> Cow<str> {
    if text.ends_with(' ') { text.trim_end_matches(' ').to_owned().into() } else { text }
}
