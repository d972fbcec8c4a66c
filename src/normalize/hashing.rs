//! The text that each type is hashed by. Users compute the same hashes, so nothing here may change between releases.

use std::{borrow::Cow, sync::Arc};

use arrow_array::{Array, ArrayRef, StringArray, builder::StringBuilder, cast::AsArray};

use super::{
    flat,
    json::{Object, Value, read_object},
    values::convert,
};
use crate::{
    database::literal::literal,
    model::{Cell, Cells, Hash, HashKey, Kind, TableSchema},
};

/// In a dead letter, the value is an object with these two fields.
const HASHED: &str = "_cdc_hashed";
const KEY_ID: &str = "key";

/// None for a null. A value that is not of its column's type is hashed as it came.
pub fn hash_value(key: &HashKey, kind: Kind, value: Value) -> Option<Hash> {
    let text = match convert(kind, value) {
        Ok(cell) => text_of(kind, cell)?,
        Err(Cell::Int(clamped)) => if clamped > 0 { "infinity" } else { "-infinity" }.into(),
        Err(_) => value.text().unwrap_or(value.raw.into()),
    };
    Some(key.hash(&text))
}

/// Equal values have one text, whatever their column's size or scale.
fn text_of<'c>(kind: Kind, cell: Cell<'c>) -> Option<Cow<'c, str>> {
    Some(match (kind, cell) {
        (Kind::Jsonb, Cell::Text(json)) => without_spacing(&json).into(),
        (Kind::Text | Kind::Char | Kind::Uuid | Kind::Json | Kind::Other, Cell::Text(text)) => text,
        (Kind::Interval, Cell::Int(micros)) => micros.to_string().into(),
        (_, Cell::Float(number)) => (number + 0.0).to_string().replace("inf", "Infinity").into(),
        (_, Cell::Double(number)) => (number + 0.0).to_string().replace("inf", "Infinity").into(),
        (_, cell) => without_trailing_zeros(literal(kind, &cell)?).into(),
    })
}

/// Of the fraction in a number or a time.
fn without_trailing_zeros(text: String) -> String {
    let Some((whole, rest)) = text.split_once('.') else { return text };
    let (fraction, rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    match fraction.trim_end_matches('0') {
        "" => format!("{whole}{rest}"),
        fraction => format!("{whole}.{fraction}{rest}"),
    }
}

/// The stream and the database may space the same document differently.
pub fn without_spacing(json: &str) -> String {
    let mut in_string = false;
    let mut is_escaped = false;
    let keeps = |&character: &char| {
        in_string ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        in_string || !character.is_ascii_whitespace()
    };
    json.chars().filter(keeps).collect()
}

/// JSON that stands for a value which has been hashed, so that it is not hashed again.
pub fn marked(key: &HashKey, hash: &str) -> String {
    serde_json::json!({HASHED: hash, KEY_ID: key.id()}).to_string()
}

/// The hash and its key's id, if the value is [`marked`].
pub fn as_marked<'v>(value: Value<'v>) -> Option<(Cow<'v, str>, Cow<'v, str>)> {
    if !value.raw.starts_with('{') || !value.raw.contains(HASHED) {
        return None;
    }
    let mut object = Object::default();
    read_object(value.raw, &mut object).ok()?;
    let hash = object
        .get(HASHED)
        .text()
        .filter(|hash| hash.len() == 64 && hash.bytes().all(|it| it.is_ascii_hexdigit()));
    hash.zip(object.get(KEY_ID).text())
}

/// Hashes what a sink has stored in the clear. Each of `columns` comes with its place in the table. Returns their
/// hashes, and the rescued values that cannot be of a hashed column.
pub fn hash_stored(
    table: &TableSchema,
    columns: &[(usize, ArrayRef)],
    rescued: &ArrayRef,
) -> (Vec<ArrayRef>, ArrayRef) {
    let rescued = rescued.as_string::<i32>();
    let mut hashes: Vec<_> = columns.iter().map(|_| StringBuilder::new()).collect();
    let mut harmless = Vec::new();
    let is_plain = |name: &str| table.columns.iter().any(|it| it.sink_name == name && it.hashed.is_none());
    for row in 0..rescued.len() {
        let mut originals = Object::default();
        if rescued.is_valid(row) {
            read_object(rescued.value(row), &mut originals).ok();
        }
        for ((at, values), hashes) in columns.iter().zip(&mut hashes) {
            let column = &table.columns[*at];
            let hash =
                table.privacy.hash_key.as_ref().zip(column.hashed.as_ref()).and_then(|(key, source)| {
                    let from_cell = || Some(key.hash(&text_of(source.kind, Cells::of(values).get(row))?));
                    hash_value(key, source.kind, originals.get(&column.sink_name)).or_else(from_cell)
                });
            hashes.append_option(hash.as_ref().map(Hash::as_str));
        }
        let kept = originals.fields().iter().filter(|(name, _)| is_plain(name));
        let kept: Vec<_> = kept.map(|(name, value)| (&**name, value.raw.to_owned())).collect();
        harmless.push((!kept.is_empty()).then(|| flat::object(kept)));
    }
    let hashes = hashes.into_iter().map(|mut hashes| Arc::new(hashes.finish()) as ArrayRef).collect();
    (hashes, Arc::new(StringArray::from(harmless)))
}
