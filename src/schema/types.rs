//! PostgreSQL's many spellings of a type, reduced to one.

use crate::model::Kind;

/// The type's kind, and its name as `format_type` spells it. A type that is not built in, such
/// as an enum or an array, is carried as text.
pub fn classify(declared: &str) -> (Kind, String) {
    // A quoted name, such as an enum called "Interval", keeps its case.
    let text = if declared.contains('"') { declared.to_owned() } else { declared.to_lowercase() };
    let text = text.replace("pg_catalog.", "").replace('"', "");
    let (name, modifiers) = match (text.split_once('('), text.rsplit_once(')')) {
        (Some((before, rest)), Some((_, after))) => {
            (format!("{before} {after}"), rest.split(')').next().unwrap_or_default())
        }
        _ => (text.clone(), ""),
    };
    let name = name.split_whitespace().collect::<Vec<_>>().join(" ");
    let numbers: Vec<i32> = modifiers.split(',').filter_map(|n| n.replace(' ', "").parse().ok()).collect();
    let size = numbers.first().map(|n| format!("({n})")).unwrap_or_default();
    let (kind, name) = match name.as_str() {
        "smallint" | "int2" | "smallserial" | "serial2" => (Kind::Int, "smallint".into()),
        "integer" | "int" | "int4" | "serial" | "serial4" => (Kind::Int, "integer".into()),
        "bigint" | "int8" | "bigserial" | "serial8" => (Kind::Long, "bigint".into()),
        "oid" => (Kind::Long, name),
        "real" | "float4" => (Kind::Float, "real".into()),
        "float" if numbers.first().is_some_and(|&bits| bits <= 24) => (Kind::Float, "real".into()),
        "double precision" | "float8" | "float" => (Kind::Double, "double precision".into()),
        "numeric" | "decimal" | "dec" => numeric(&numbers),
        "boolean" | "bool" => (Kind::Bool, "boolean".into()),
        "bytea" => (Kind::Bytes, name),
        "date" => (Kind::Date, name),
        "timestamp" | "timestamp without time zone" => {
            (Kind::Timestamp, format!("timestamp{size} without time zone"))
        }
        "timestamptz" | "timestamp with time zone" => {
            (Kind::Timestamptz, format!("timestamp{size} with time zone"))
        }
        "time" | "time without time zone" => (Kind::Time, format!("time{size} without time zone")),
        "timetz" | "time with time zone" => (Kind::Timetz, format!("time{size} with time zone")),
        "uuid" => (Kind::Uuid, name),
        "bpchar" if size.is_empty() => (Kind::Char, name),
        "char" | "character" | "bpchar" | "nchar" => {
            (Kind::Char, format!("character({})", numbers.first().unwrap_or(&1)))
        }
        "varchar" | "character varying" | "char varying" => (Kind::Text, format!("character varying{size}")),
        "text" => (Kind::Text, name),
        "json" => (Kind::Json, name),
        "jsonb" => (Kind::Jsonb, name),
        "inet" | "cidr" | "macaddr" | "macaddr8" => (Kind::Other, name),
        _ if name.split(' ').next() == Some("interval") && !name.contains('[') => {
            (Kind::Interval, "interval".into())
        }
        _ => (Kind::Other, "text".into()),
    };
    (kind, name)
}

fn numeric(modifiers: &[i32]) -> (Kind, String) {
    // DSQL gives a bare numeric this precision and scale.
    let (precision, scale) = match modifiers {
        [] => return (Kind::Decimal { precision: 18, scale: 6 }, "numeric".into()),
        [precision] => (*precision, 0),
        [precision, scale, ..] => (*precision, *scale),
    };
    let kind = if (0..=precision).contains(&scale) && (1..=38).contains(&precision) {
        Kind::Decimal { precision: precision as u8, scale: scale as u8 }
    } else {
        Kind::WideNumeric { scale: scale.clamp(0, 1000) as u16 }
    };
    (kind, format!("numeric({precision},{scale})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_reduce_to_one_spelling() {
        for (declared, kind, name) in [
            ("INT8", Kind::Long, "bigint"),
            ("pg_catalog.\"varchar\"(20)", Kind::Text, "character varying(20)"),
            ("TIMESTAMP(3) WITH TIME ZONE", Kind::Timestamptz, "timestamp(3) with time zone"),
            ("float(24)", Kind::Float, "real"),
            ("DECIMAL(65,30)", Kind::WideNumeric { scale: 30 }, "numeric(65,30)"),
            ("numeric(5, -2)", Kind::WideNumeric { scale: 0 }, "numeric(5,-2)"),
            ("numeric(2,5)", Kind::WideNumeric { scale: 5 }, "numeric(2,5)"),
            ("interval day to second(3)", Kind::Interval, "interval"),
            ("\"Interval\"", Kind::Other, "text"),
            ("integer[]", Kind::Other, "text"),
            ("numeric(5,2)[]", Kind::Other, "text"),
        ] {
            assert_eq!(classify(declared), (kind, name.to_owned()), "{declared}");
        }
    }
}
