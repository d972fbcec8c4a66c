//! Whose row some raw records hold, even if they are a dead letter or only some pieces of a record.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{
    Normalizer, Parsed,
    envelope::{Envelope, Ids},
    flat,
    json::{Field, Object, read_object},
    rows::Rows,
};
use crate::model::{Key, Op, Origin, TableId, Version};

#[derive(Debug, PartialEq)]
pub enum Subject {
    /// The version is unknown without a main record.
    Row(Key, Option<Version>),
    AnotherTable,
    Unknown,
}

impl Normalizer {
    /// Which row of `table` it is. `records` are one record, or pieces of one.
    pub fn subject(&self, table: TableId, records: &[impl AsRef<[u8]>]) -> Subject {
        let at = self.by_id[&table];
        let mut version = None;
        let mut fragments = BTreeMap::new();
        for record in records {
            let mut envelope = Envelope::default();
            if envelope.read(record.as_ref()).is_err() {
                continue;
            }
            if let Ok(Some(fragment)) = envelope.fragment() {
                fragments.insert(fragment.index, fragment.data.text().unwrap_or_default());
            } else if let Ok(event) = envelope.event() {
                if self.find(&event) != Some(at) {
                    return Subject::AnotherTable;
                }
                version = Some(event.version);
                if event.chunked.is_none() {
                    return self.row(at, envelope.image(event.op), version);
                }
            }
        }
        let start: String = (0..).map_while(|index| fragments.get(&index).map(|text| &**text)).collect();
        let fields = whole_fields(&start);
        let mut image = Object::default();
        read_object(&fields, &mut image).ok();
        // A fragment does not name its table.
        let could_be_of = |at: &usize| self.layouts[*at].knows_all(image.fields(), Version::default());
        if version.is_none() && !(0..self.layouts.len()).filter(could_be_of).eq([at]) {
            return if could_be_of(&at) { Subject::Unknown } else { Subject::AnotherTable };
        }
        self.row(at, image.fields(), version)
    }

    fn row(&self, table: usize, image: &[Field], version: Option<Version>) -> Subject {
        let mut rows = Rows::new(&self.layouts[table], 1);
        let at = version.unwrap_or_default();
        match rows.push(Op::Delete, at, image, Ids::default(), &mut Parsed::default()) {
            Ok(()) => Subject::Row(rows.finish(Origin::Recovered, self.seed).keys[0], version),
            Err(_) => Subject::Unknown,
        }
    }
}

/// An object of the fields that are complete in the start of one.
fn whole_fields(start: &str) -> String {
    // A number at the very end may lack digits.
    let start = start.trim_end_matches(|c: char| c.is_ascii_digit() || "+-.eE".contains(c));
    let mut fields = Vec::new();
    serde_json::Deserializer::from_str(start).deserialize_map(Collector(&mut fields)).ok();
    flat::object(fields.iter().map(|(name, value)| (name.as_str(), value.get().to_owned())))
}

/// Keeps what it has read when the text ends early.
struct Collector<'f>(&'f mut Vec<(String, Box<RawValue>)>);

impl<'de> Visitor<'de> for Collector<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a row")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::whole_fields;

    #[test]
    fn a_value_that_may_go_on_in_the_next_fragment_is_left_out() {
        assert_eq!(whole_fields(r#"{"a":"x","id":12"#), r#"{"a":"x"}"#);
        assert_eq!(whole_fields(r#"{"id":12,"note":"a long no"#), r#"{"id":12}"#);
        assert_eq!(whole_fields(r#"{"id":12}"#), r#"{"id":12}"#);
        assert_eq!(whole_fields("te\"}"), "{}");
    }
}
