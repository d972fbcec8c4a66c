//! Gives a `where` its columns and types, by PostgreSQL's rules.

use std::{collections::BTreeSet, mem::discriminant};

use regex::Regex;

use super::types::classify;
use crate::{
    config::{Literal, Predicate},
    model::{Column, Condition, Filter, KeySeed, Kind, Operator, Scalar, Term, names_a_zone},
};

/// `columns` are the table's source columns, of which the first `stored` are in the sink. `place` finds one by its
/// name in the setting.
pub fn compile(
    predicate: &Predicate,
    columns: &[Column],
    stored: usize,
    place: &dyn Fn(&str) -> usize,
) -> Result<Filter, String> {
    let condition = Compiler { columns, place }.condition(predicate)?;
    let used: BTreeSet<_> = predicate.clone().columns_mut().into_iter().map(|name| place(name)).collect();
    let terms: Vec<_> =
        predicate.terms().into_iter().map(|it| term(it, |name| columns[place(name)].number.0)).collect();
    let id = KeySeed::default().hash(json(predicate).as_bytes());
    Ok(Filter {
        condition,
        can_judge_stored_rows: used.iter().all(|&at| at < stored && columns[at].hashed.is_none()),
        columns: used,
        terms,
        id: format!("{:016x}", id.0),
    })
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("it is plain data")
}

fn term(predicate: &Predicate, number: impl Fn(&str) -> i32) -> Term {
    if let Predicate::In(column, values) = predicate {
        let values = Some(values.iter().map(json).collect());
        return Term { named: column.clone(), numbered: number(column).to_string(), values };
    }
    let mut numbered = predicate.clone();
    numbered.columns_mut().into_iter().for_each(|name| *name = number(name).to_string());
    Term { named: json(predicate), numbered: json(&numbered), values: None }
}

struct Compiler<'a> {
    columns: &'a [Column],
    place: &'a dyn Fn(&str) -> usize,
}

impl Compiler<'_> {
    fn condition(&self, predicate: &Predicate) -> Result<Condition, String> {
        let all =
            |parts: &[Predicate]| parts.iter().map(|part| self.condition(part)).collect::<Result<_, _>>();
        Ok(match predicate {
            Predicate::Constant(truth) => Condition::Constant(*truth),
            Predicate::Not(inner) => Condition::Not(Box::new(self.condition(inner)?)),
            Predicate::All(parts) => Condition::All(all(parts)?),
            Predicate::Any(parts) => Condition::Any(all(parts)?),
            Predicate::IsNull(name) => Condition::IsNull((self.place)(name)),
            Predicate::In(name, values) => {
                let (at, column) = self.comparable(name)?;
                let equals =
                    |it| Ok(Condition::WithValue(at, Operator::Equal, value(column, it, values.len() > 1)?));
                Condition::Any(values.iter().map(equals).collect::<Result<_, String>>()?)
            }
            Predicate::WithValue(name, operator, literal) => {
                let (at, column) = self.comparable(name)?;
                Condition::WithValue(at, *operator, value(column, literal, false)?)
            }
            Predicate::WithColumn(name, operator, other) => {
                let ((at, column), (other_at, other)) = (self.comparable(name)?, self.comparable(other)?);
                if !(is_number(column.kind) && is_number(other.kind)) && column.kind != other.kind {
                    return Err(format!(
                        "{} cannot be compared with {}",
                        described(column),
                        described(other)
                    ));
                }
                Condition::WithColumn(at, *operator, other_at)
            }
            Predicate::Like { column, pattern, escape } => self.like(column, pattern.as_deref(), *escape)?,
        })
    }

    fn comparable(&self, name: &str) -> Result<(usize, &Column), String> {
        let at = (self.place)(name);
        let column = &self.columns[at];
        match column.kind {
            // The stream does not carry all that PostgreSQL compares of these.
            Kind::Timetz | Kind::Interval | Kind::Json | Kind::Jsonb | Kind::Other => {
                Err(format!("{} can only be tested with IS NULL", described(column)))
            }
            _ => Ok((at, column)),
        }
    }

    fn like(&self, name: &str, pattern: Option<&str>, escape: Option<char>) -> Result<Condition, String> {
        let at = (self.place)(name);
        let column = &self.columns[at];
        let length = match column.kind {
            Kind::Text => 0,
            Kind::Char => {
                column.sql_type.split(['(', ')']).nth(1).and_then(|length| length.parse().ok()).unwrap_or(0)
            }
            _ => return Err(format!("LIKE needs text, and cannot take {}", described(column))),
        };
        let Some(pattern) = pattern else { return Ok(Condition::Constant(None)) };
        let mut regex = String::from(r"(?s)\A");
        let mut characters = pattern.chars();
        while let Some(character) = characters.next() {
            match character {
                _ if Some(character) == escape => {
                    let escaped =
                        characters.next().ok_or(format!("the pattern '{pattern}' ends with its escape"))?;
                    regex += &regex::escape(&escaped.to_string());
                }
                '%' => regex += ".*",
                '_' => regex += ".",
                _ => regex += &regex::escape(&character.to_string()),
            }
        }
        let pattern =
            Regex::new(&(regex + r"\z")).map_err(|_| format!("the pattern for {name} is too long"))?;
        Ok(Condition::Like { column: at, pattern, length: length.min(u16::MAX.into()) })
    }
}

fn is_number(kind: Kind) -> bool {
    matches!(
        kind,
        Kind::Int | Kind::Long | Kind::Float | Kind::Double | Kind::Decimal { .. } | Kind::WideNumeric { .. }
    )
}

fn described(column: &Column) -> String {
    format!("{} ({})", column.name, column.sql_type)
}

fn value(column: &Column, literal: &Literal, is_in_a_list: bool) -> Result<Scalar<'static>, String> {
    let kind = column.kind;
    let (scalar, spelling) = match literal {
        Literal::Null => return Ok(Scalar::Null),
        Literal::Bool(truth) => {
            ((kind == Kind::Bool).then_some(Scalar::Int((*truth).into())), truth.to_string())
        }
        Literal::Number(digits) => {
            let number = match kind {
                // PostgreSQL gives a list its column's type, and compares a lone number with a real as doubles.
                Kind::Float if is_in_a_list => Scalar::parse(Kind::Float, digits),
                Kind::Float | Kind::Double => Scalar::parse(Kind::Double, digits),
                _ => Scalar::numeric(digits).filter(|_| is_number(kind)),
            };
            (number, digits.clone())
        }
        // PostgreSQL would pass over the zone, which nobody means.
        Literal::Text(text, _) if kind == Kind::Timestamp && names_a_zone(text) => {
            (None, format!("'{text}'"))
        }
        Literal::Text(text, None) => (Scalar::parse(kind, text), format!("'{text}'")),
        Literal::Text(text, Some(sql_type)) => {
            // A length or a scale would change the value.
            let fits = !sql_type.contains('(')
                && discriminant(&classify(sql_type).0) == discriminant(&kind)
                && kind != Kind::Char;
            (Scalar::parse(kind, text).filter(|_| fits), format!("{sql_type} '{text}'"))
        }
    };
    scalar.ok_or(format!("{} cannot be compared with {spelling}", described(column)))
}
