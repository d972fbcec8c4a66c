use std::path::Path;

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{
    Normalizer, Parsed,
    flat::Flat,
    json::{Object, read_object},
};
use crate::{
    config::Config,
    model::{KeySeed, Offset, Origin, Record, Time},
    schema,
};

const NOW: Time = Time::from_timestamp(1_790_000_000, 0).unwrap();

fn normalizer(sql_type: &str) -> Normalizer {
    let tables = schema::parse(&format!("CREATE TABLE t (id int PRIMARY KEY, v {sql_type})")).unwrap();
    Normalizer::new(
        schema::map(tables, &Config::parse("", Path::new("/")).unwrap()).unwrap(),
        KeySeed(1, 2),
        true,
    )
}

fn parse(normalizer: &Normalizer, record: impl Into<bytes::Bytes>) -> Parsed {
    normalizer.parse("test", &[Record { data: record.into(), offset: Offset::Whole }], Origin::Stream, NOW)
}

fn record(wire: &str) -> String {
    format!(
        r#"{{"op":"c","after":{{"id":1,"v":{wire}}},"source":{{"ts_ns":1,"schema":"public","table":"t"}}}}"#
    )
}

/// The stored value as JSON text, and whether it was rescued.
fn stored(sql_type: &str, wire: &str) -> (String, bool) {
    let normalizer = normalizer(sql_type);
    let parsed = parse(&normalizer, record(wire));
    let flat = Flat::new(&normalizer.tables()[0], &parsed.changes[0]);
    // A change that is turned back into a record must come out the same.
    assert_eq!(parse(&normalizer, flat.record(0)).changes[0].rows, parsed.changes[0].rows);
    let (line, mut fields) = (flat.line(0, false), Object::default());
    read_object(&line, &mut fields).unwrap();
    (fields.get("v").raw.into(), parsed.rescued == 1)
}

#[test]
fn what_a_column_cannot_hold_is_rescued_and_never_wrapped_rounded_or_zeroed() {
    for (sql_type, values) in [
        ("integer", &["2147483648", "1.5", "\"1\"", "true", "1e99"][..]),
        ("bigint", &["9223372036854775808", "-9223372036854775809", "[]"]),
        ("real", &["1e39", "1e-46", "\"1\"", "\"nan\""]),
        ("double precision", &["1e309", "1e-400"]),
        (
            "numeric(4,2)",
            &[
                "\"100\"",
                "\"0.001\"",
                "\"NaN\"",
                "\"-Infinity\"",
                "\"\"",
                "\".\"",
                "\"1_0\"",
                "\"1e-3\"",
                "1e-30",
            ],
        ),
        ("numeric(38,0)", &["\"100000000000000000000000000000000000000\""]),
        ("numeric(50,2)", &["\"1,5\""]),
        ("date", &["40000000", "\"2020-01-01\""]),
        ("time", &["-1", "86400000001"]),
        ("bytea", &["\"not base64\""]),
        ("boolean", &["1"]),
        ("text", &["1", "{}", r#""\ud800""#]),
    ] {
        values
            .iter()
            .for_each(|wire| assert_eq!(stored(sql_type, wire), ("null".into(), true), "{sql_type} {wire}"));
    }
    assert_eq!(stored("date", "2147483647"), ("2932896".into(), true));
    assert_eq!(stored("date", "-2147483648"), ("-719162".into(), true));
}

#[test]
fn other_spellings_of_a_number_are_read_exactly() {
    for (sql_type, wire, expected) in [
        ("integer", "1.0e3", "1000"),
        ("numeric(4,2)", "\"99.9900\"", "\"99.99\""),
        ("numeric(4,2)", "15e-1", "\"1.50\""),
        ("numeric(2,2)", "\"-0.01\"", "\"-0.01\""),
        ("numeric(50,1)", "\"-0\"", "\"0.0\""),
        ("numeric(50,1)", "\"NaN\"", "\"NaN\""),
    ] {
        assert_eq!(stored(sql_type, wire), (expected.into(), false));
    }
}

#[test]
fn a_bad_envelope_or_key_is_a_dead_letter_that_names_the_cause() {
    let (normalizer, good) = (normalizer("text"), record("null"));
    for (from, to, cause) in [
        ("\"op\"", "\"type\":\"new\",\"op\"", "type"),
        ("\"ts_ns\":1", "\"ts_ns\":1.5", "ts_ns"),
        ("\"table\"", "\"x\"", "source.table"),
        ("\"after\"", "\"x\"", "`after`"),
        ("\"c\"", "\"d\"", "key column id"),
        ("\"id\":1", "\"id\":\"x\"", "key column id"),
        ("\"t\"}}", "\"t\"}}{}", "one record a line"),
    ] {
        let parsed = parse(&normalizer, good.replace(from, to));
        assert!(parsed.changes.is_empty() && parsed.letters[0].cause.contains(cause), "{parsed:?}");
    }
}

#[test]
fn a_checksum_may_be_signed_or_not() {
    let (normalizer, image) = (
        normalizer("text"),
        (0..)
            .map(|id| format!(r#"{{"id":{id}}}"#))
            .find(|i| crc32c::crc32c(i.as_bytes()) >> 31 == 1)
            .unwrap(),
    );
    let (crc, fragment) = (
        crc32c::crc32c(image.as_bytes()),
        json!({"type": "fragment", "chunk_id": "c", "index": 0, "data": image}),
    );
    for (claimed, is_right) in [(i64::from(crc), true), (crc.cast_signed().into(), true), (1, false)] {
        let claim = json!({"after": {"chunk_id": "c", "total_fragments": 1, "crc32c": claimed.to_string()}});
        let main = json!({"type": "chunked", "op": "c", "chunked": claim, "source": {"ts_ns": 1, "schema": "public", "table": "t"}});
        let (parsed, outcome) =
            normalizer.assemble(vec![main.to_string().into(), fragment.to_string().into()]);
        assert_eq!((outcome.is_ok(), parsed.changes.len()), (is_right, usize::from(is_right)));
    }
}

/// Valid records of each kind, with a few bytes changed.
fn damaged_record() -> impl Strategy<Value = Vec<u8>> {
    let chunked = r#"{"type":"chunked","op":"c","chunked":{"after":{"chunk_id":"c","total_fragments":1,"crc32c":"1"}},"source":{"ts_ns":1,"schema":"public","table":"t"}}"#;
    let fragment = r#"{"type":"fragment","chunk_id":"c","index":0,"data":"{\"id\":1}"}"#;
    let valid = prop::sample::select(vec![
        record(r#"[-1.5e+3,{"é":"\u00e9\n"},true,false,null]"#),
        record("\"12.50\""),
        record(r#"1,"a_name_past_one_block":"and a value that is longer than two of them""#),
        record(r#"1,"a_name_past_one_blocks":12345678901234567.12345678901234567"#),
        record("1").replace(r#""id":1,"v":1"#, r#" "v" : 2 , "i\u0064" : 3 "#),
        record("1").replace(r#","v":1"#, ""),
        record("1").replace(r#""c","after""#, r#""d","after":null,"before""#),
        chunked.into(),
        fragment.into(),
    ]);
    let byte = prop_oneof![any::<u8>(), prop::sample::select(br#"{}[]",:\0123456789.-+eEu "#.to_vec())];
    (valid, prop::collection::vec((any::<prop::sample::Index>(), byte, 0..3), 0..4)).prop_map(
        |(text, edits)| {
            let mut bytes = text.into_bytes();
            for (at, byte, kind) in edits {
                let at = at.index(bytes.len());
                bytes.splice(at..at + usize::from(kind > 0), (kind < 2).then_some(byte));
            }
            bytes
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..Default::default() })]

    #[test]
    fn each_type_round_trips(long: i64, double: f64, single: f32, text: String, bytes: Vec<u8>, unscaled in -(10i128.pow(38) - 1)..10i128.pow(38), scale in 0..=38u8, micros in 0..=86_400_000_000i64) {
        use base64::{Engine, engine::general_purpose::STANDARD};
        let decimal = json!(crate::model::decimal_text(unscaled, scale)).to_string();
        for (sql_type, wire) in [
            ("bigint", long.to_string()), ("integer", (long as i32).to_string()), ("interval", long.to_string()),
            ("timestamptz", (long % 100_000_000_000_000_000).to_string()), ("date", (long % 2_000_000).to_string()),
            ("float8", format!("{double:?}")), ("real", format!("{single:?}")), ("boolean", (long < 0).to_string()),
            ("text", json!(text).to_string()), ("bytea", json!(STANDARD.encode(&bytes)).to_string()),
            (&format!("numeric(38,{scale})"), decimal.clone()), (&format!("numeric(99,{scale})"), decimal),
        ] {
            prop_assert_eq!(stored(sql_type, &wire), (wire.clone(), false), "{}", sql_type);
        }
        prop_assert!(!stored("time", &micros.to_string()).1);
    }

    #[test]
    fn damaged_records_never_panic_and_are_json_exactly_when_serde_says_so(records in prop::collection::vec(damaged_record(), 40)) {
        let normalizer = normalizer("numeric(9,2)");
        for (bytes, next) in records.iter().zip(records.iter().cycle().skip(1)) {
            let parsed = parse(&normalizer, bytes.clone());
            prop_assert_eq!(parsed.changes.len() + parsed.letters.len() + parsed.pieces.len() + parsed.excluded as usize, 1);
            normalizer.assemble(vec![bytes.clone().into(), next.clone().into()]).1.ok();
            if let Ok(text) = std::str::from_utf8(bytes) {
                let is_json = text.trim_start().starts_with('{') && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
                // serde passes over half a surrogate pair in a name only when it is ignoring the name.
                let is_read = read_object(text, &mut Object::default()).is_ok();
                prop_assert!(is_read == is_json || (is_json && serde_json::from_str::<Value>(text).is_err()), "{}", text);
            }
        }
    }

    #[test]
    fn a_record_is_read_alike_whatever_came_before_it(records in prop::collection::vec(damaged_record(), 40)) {
        let normalizer = normalizer("numeric(9,2)");
        let outcomes = |all: &[Parsed]| {
            let changes = all.iter().flat_map(|parsed| &parsed.changes);
            let lines = changes.flat_map(|changes| {
                let flat = Flat::new(&normalizer.tables()[0], changes);
                (0..changes.keys.len()).map(move |row| flat.record(row))
            });
            let letters = all.iter().flat_map(|parsed| &parsed.letters).map(|letter| letter.id.clone());
            let pieces = all.iter().flat_map(|parsed| &parsed.pieces).map(|piece| format!("{piece:?}"));
            (lines.collect::<Vec<_>>(), letters.collect::<Vec<_>>(), pieces.collect::<Vec<_>>())
        };
        let alone: Vec<_> = records.iter().map(|bytes| parse(&normalizer, bytes.clone())).collect();
        let page: Vec<_> = records.into_iter().map(|bytes| Record { data: bytes.into(), offset: Offset::Whole }).collect();
        prop_assert_eq!(outcomes(&[normalizer.parse("test", &page, Origin::Stream, NOW)]), outcomes(&alone));
    }
}

#[test]
fn an_object_with_more_fields_than_an_outline_foresees_is_read_again_whole() {
    let names =
        |late: &'static str| (0..3000).map(move |n| format!("{}{n}", if n < 2500 { "f" } else { late }));
    let text = |late| {
        format!("{{{}}}", names(late).map(|name| format!("\"{name}\":1")).collect::<Vec<_>>().join(","))
    };
    let (texts, mut object) = (["old", "new"].map(text), Object::default());
    texts.iter().for_each(|text| read_object(text, &mut object).unwrap());
    assert!(object.fields().iter().map(|field| field.0.to_string()).eq(names("new")));
}
