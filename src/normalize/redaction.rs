//! Takes out of a dead letter what the settings keep out of the sink. What is left replays to the same row.

use bytes::Bytes;

use super::{
    Normalizer,
    chunks::{self, Pieces},
    envelope::Envelope,
    flat,
    hashing::{as_marked, hash_value, marked},
    json::{Field, Object, Value, read_object},
    layout::{Layout, PASSED},
};
use crate::model::{DeadLetter, Op, PieceRole, Version};

/// Any name that a column has had counts.
const ANY_TIME: Version = Version(i64::MIN);

impl Normalizer {
    /// None if it stays as it is: there is nothing to take out, or it cannot be read that far.
    pub fn redact(&self, letter: &DeadLetter) -> Option<DeadLetter> {
        let (text, is_sound) = match &letter.records[..] {
            [record] => (String::from_utf8(record.to_vec()).ok()?, true),
            pieces => self.in_one_piece(pieces)?,
        };
        let redacted = Bytes::from(self.redact_record(&text)?);
        (letter.records != [redacted.clone()]).then(|| DeadLetter {
            truncated: letter.truncated || !is_sound,
            ..DeadLetter::new(letter.position.clone(), letter.cause.clone(), vec![redacted])
        })
    }

    fn guarded(&self, record: &Object) -> Option<&Layout> {
        let source = members(record.get("source"))?;
        let at = self.by_name.get(&*source.get("schema").text()?)?.get(&*source.get("table").text()?)?;
        Some(&self.layouts[*at]).filter(|it| it.table.has_column_list || it.table.privacy.filter.is_some())
    }

    /// The record that a whole set of pieces stands for, and whether its checksum is right.
    fn in_one_piece(&self, records: &[Bytes]) -> Option<(String, bool)> {
        let mut envelope = Envelope::default();
        let main = records.first()?;
        envelope.read(main).ok()?;
        let event = envelope.event().ok()?;
        let claim = event.chunked.as_ref()?;
        let mut fields = Object::default();
        read_object(str::from_utf8(main).ok()?, &mut fields).ok()?;
        self.guarded(&fields)?;

        let mut pieces = Pieces::default();
        pieces.add(PieceRole::Main { total: claim.total }, main.clone());
        for record in &records[1..] {
            let mut envelope = Envelope::default();
            envelope.read(record).ok()?;
            pieces.add(PieceRole::Fragment(envelope.fragment().ok()??.index), record.clone());
        }
        let image =
            chunks::concatenate(pieces.in_order().take(pieces.whole()?).skip(1).cloned().collect()).ok()?;
        read_object(&image, &mut Object::default()).ok()?;
        let is_sound = crc32c::crc32c(image.as_bytes()) == claim.crc32c;
        let side = if event.op == Op::Delete { "before" } else { "after" };
        let rest = fields.fields().iter().filter(|(name, _)| !["type", "chunked", side].contains(&&**name));
        let rest = rest.map(|(name, value)| (&**name, value.raw.to_owned()));
        Some((flat::object(rest.chain([(side, image)])), is_sound))
    }

    fn redact_record(&self, text: &str) -> Option<String> {
        let mut record = Object::default();
        read_object(text, &mut record).ok()?;
        let layout = self.guarded(&record)?;
        let is_delete = record.get("op").text().as_deref() == Some("d");
        let image = members(record.get(if is_delete { "before" } else { "after" }));
        let verdict = layout.table.privacy.filter.as_ref().zip(image.as_ref()).filter(|_| !is_delete);
        let verdict = verdict.and_then(|(filter, image)| {
            let found = layout.find_all(image.fields(), ANY_TIME);
            Some((filter, layout.passes(filter, image.fields(), &found, ANY_TIME).ok()?))
        });
        let becomes_delete = matches!(verdict, Some((_, false)));
        let redacted = image.as_ref().map_or("null".into(), |image| {
            let mut fields = redact_image(layout, image.fields(), is_delete || becomes_delete);
            if let Some((filter, true)) = verdict {
                fields.retain(|(name, _)| *name != PASSED);
                fields.push((PASSED, format!("\"{}\"", filter.id)));
            }
            // Or a replay would take a column that has been left out here for null.
            let is_unjudged = verdict.is_none() && !is_delete && layout.table.privacy.filter.is_some();
            if is_unjudged && fields.iter().all(|(name, _)| *name != PASSED) {
                fields.push((PASSED, "\"\"".into()));
            }
            flat::object(fields)
        });
        let replaced: &[_] = if becomes_delete { &["op", "before", "after"] } else { &["before", "after"] };
        let mut fields: Vec<_> = becomes_delete.then(|| ("op", "\"d\"".to_owned())).into_iter().collect();
        let rest = record.fields().iter().filter(|(name, _)| !replaced.contains(&&**name));
        fields.extend(rest.map(|(name, value)| (&**name, value.raw.to_owned())));
        fields.push((if is_delete || becomes_delete { "before" } else { "after" }, redacted));
        Some(flat::object(fields))
    }
}

fn members(value: Value) -> Option<Object> {
    let mut object = Object::default();
    read_object(value.raw, &mut object).ok().map(|()| object)
}

/// A delete needs only its key.
fn redact_image<'i>(layout: &Layout, image: &'i [Field], is_delete: bool) -> Vec<(&'i str, String)> {
    let table = &layout.table;
    let keeps_unknown = may_keep_unknown(layout, image, is_delete);
    let mut fields = Vec::new();
    for (name, value) in image {
        let raw = || value.raw.to_owned();
        let kept = match layout.place(name, ANY_TIME).map(|place| place.column) {
            None => keeps_unknown.then(raw),
            Some(Some(at)) if table.key.contains(&at) => Some(raw()),
            Some(_) if is_delete => None,
            Some(None) => (name == PASSED).then(raw),
            Some(Some(at)) => table.columns.get(at).map(|column| {
                let source = column.hashed.as_ref().zip(table.privacy.hash_key.as_ref());
                let hashed = source.filter(|_| as_marked(*value).is_none());
                hashed
                    .and_then(|(it, key)| Some(marked(key, hash_value(key, it.kind, *value)?.as_str())))
                    .unwrap_or_else(raw)
            }),
        };
        fields.extend(kept.map(|text| (&**name, text)));
    }
    fields
}

/// A column that the schema lacks may be a hidden one under a new name. But it may also be the key or the filter's
/// column under a new name, which the replay will need.
fn may_keep_unknown(layout: &Layout, image: &[Field], is_delete: bool) -> bool {
    let table = &layout.table;
    if !table.has_column_list && !is_delete {
        return true;
    }
    let found = layout.find_all(image, ANY_TIME);
    let unknown = image.iter().filter(|(name, _)| layout.place(name, ANY_TIME).is_none()).count();
    let is_plain = |at: &&usize| table.columns.get(**at).is_some_and(|column| column.hashed.is_none());
    let filtered = table
        .privacy
        .filter
        .iter()
        .flat_map(|filter| &filter.columns)
        .filter(|at| !is_delete && is_plain(at));
    // Each that is needed and missing is one of the unknown ones, so if there are no more, none is anything else.
    unknown <= table.key.iter().chain(filtered).filter(|&&at| found[at].is_none()).count()
}
