//! DSQL's change record: the fields around the row.

use std::borrow::Cow;

use super::{
    Mark,
    chunks::{Claim, MAX_FRAGMENTS},
    json::{Error, Field, Object, Outline, Scanner, Value, read_object},
    mould::Mould,
    values::whole_number,
};
use crate::model::{ChunkId, KeySeed, Op, TableName, Version};

/// A table's name is most of what varies the length of a tail.
const MOST_MOULDS: usize = 32;
const LONGEST_MOULD: usize = 1024;

/// The fields as found. Reused from record to record, since each foretells the next.
#[derive(Default)]
pub struct Envelope<'a> {
    head: Head<'a>,
    record: Outline<'a, Part>,
    source: Outline<'a, Name>,
    transaction: Outline<'a, Name>,
    before: Object<'a>,
    after: Object<'a>,
    tails: Tails<'a>,
}

/// A record's tail is all from its `source` on, if no image is in that. It is most of the text, and varies little.
#[derive(Default)]
struct Tails<'a> {
    /// At most one of each length.
    moulds: Vec<Mould<Name>>,
    /// The tail of the record at hand if it is to become one, and its values so far.
    new: Option<&'a str>,
    values: Vec<(Option<Name>, Value<'a>)>,
}

impl<'a> Tails<'a> {
    /// Returns whether it has taken the values from a tail that it knows.
    #[inline]
    fn recognise(&mut self, tail: &'a str, head: &mut Head<'a>) -> bool {
        self.new = None;
        self.values.clear();
        match self.moulds.iter().find(|mould| mould.len() == tail.len()) {
            Some(mould) if mould.fits(tail) => {
                mould.values(tail).for_each(|(name, value)| head.set(name, value));
                return true;
            }
            None if self.moulds.len() < MOST_MOULDS && tail.len() <= LONGEST_MOULD => self.new = Some(tail),
            _ => {}
        }
        false
    }

    /// For once the record has proved valid.
    fn learn(&mut self) {
        if let Some(tail) = self.new.take() {
            self.moulds.push(Mould::new(tail, &self.values));
        }
    }
}

/// A field at the top of a record.
enum Part {
    Before,
    After,
    Source,
    Transaction,
    Plain(Name),
}

#[derive(Clone, Copy, PartialEq)]
enum Name {
    Kind,
    Op,
    Version,
    Schema,
    Table,
    TransactionId,
    TotalRecords,
    RecordId,
    Chunked,
    ChunkId,
    Index,
    Data,
    /// Must stay last, since it sizes `Head::values`.
    Other,
}

impl Part {
    fn named(name: Cow<str>) -> Self {
        match &*name {
            "before" => Self::Before,
            "after" => Self::After,
            "source" => Self::Source,
            "transaction" => Self::Transaction,
            "type" => Self::Plain(Name::Kind),
            "op" => Self::Plain(Name::Op),
            "chunked" => Self::Plain(Name::Chunked),
            "chunk_id" => Self::Plain(Name::ChunkId),
            "index" => Self::Plain(Name::Index),
            "data" => Self::Plain(Name::Data),
            _ => Self::Plain(Name::Other),
        }
    }
}

impl Name {
    fn in_source(name: Cow<str>) -> Self {
        match &*name {
            "ts_ns" => Self::Version,
            "schema" => Self::Schema,
            "table" => Self::Table,
            "txId" => Self::TransactionId,
            _ => Self::Other,
        }
    }

    fn in_transaction(name: Cow<str>) -> Self {
        match &*name {
            "total_records" => Self::TotalRecords,
            "record_id" => Self::RecordId,
            _ => Self::Other,
        }
    }
}

#[derive(Default)]
struct Head<'a> {
    /// Some are left from earlier records, since clearing them all for each would cost more than `present` does.
    values: [Value<'a>; Name::Other as usize + 1],
    /// A bit for each name that the record has.
    present: u16,
    has_before: bool,
    has_after: bool,
}

impl<'a> Head<'a> {
    fn clear(&mut self) {
        self.present = 0;
        self.has_before = false;
        self.has_after = false;
    }

    #[inline(always)]
    fn set(&mut self, name: Name, value: Value<'a>) {
        self.values[name as usize] = value;
        self.present |= 1 << name as u16;
    }

    #[inline(always)]
    fn read(&mut self, scanner: &mut Scanner<'a>, name: Name, tails: &mut Tails<'a>) -> Result<(), Error> {
        let value = scanner.value()?;
        self.set(name, value);
        if tails.new.is_some() {
            tails.values.push((Some(name).filter(|name| *name != Name::Other), value));
        }
        Ok(())
    }

    #[inline(always)]
    fn get(&self, name: Name) -> Value<'a> {
        if self.present & 1 << name as u16 == 0 { Value::NULL } else { self.values[name as usize] }
    }
}

/// A change to one row.
pub struct Event<'a> {
    pub op: Op,
    pub version: Version,
    pub schema: Cow<'a, str>,
    pub table: Cow<'a, str>,
    /// Set if the image that the change needs comes in fragments.
    pub chunked: Option<Claim>,
    /// Set if the other image does.
    pub spare_chunk: Option<ChunkId>,
}

/// What a history keeps of a record besides its row. Either may be null.
#[derive(Clone, Copy, Default)]
pub struct Ids<'a> {
    pub transaction: Value<'a>,
    pub record: Value<'a>,
}

impl Event<'_> {
    pub fn name(&self) -> TableName {
        TableName::new(&*self.schema, &*self.table)
    }
}

pub struct Fragment<'a> {
    pub chunk: ChunkId,
    pub index: u32,
    pub data: Value<'a>,
}

impl<'a> Envelope<'a> {
    pub fn read(&mut self, bytes: &'a [u8]) -> Result<(), String> {
        let text = simdutf8::basic::from_utf8(bytes).map_err(|_| "the record is not UTF-8 text")?;
        self.head.clear();
        self.tails.new = None;
        Scanner::document(text, |scanner| self.scan(scanner)).map_err(|error| match error {
            Error::Syntax { .. } if text.contains('\0') => "the record is not UTF-8 text".into(),
            error => format!("the record {error}"),
        })?;
        self.tails.learn();
        Ok(())
    }

    fn scan(&mut self, scanner: &mut Scanner<'a>) -> Result<bool, Error> {
        let Self { head, record, source, transaction, before, after, tails } = self;
        scanner.object(record, Part::named, |scanner, part| {
            if matches!(part, Part::Before | Part::After) {
                tails.new = None;
            }
            let (outline, named): (_, fn(_) -> _) = match part {
                Part::Plain(name) => return head.read(scanner, *name, tails),
                Part::Before => return scanner.fields(before).map(|found| head.has_before = found),
                Part::After => return scanner.fields(after).map(|found| head.has_after = found),
                Part::Source if tails.recognise(scanner.rest(), head) => {
                    scanner.skip_to_last_brace();
                    return Ok(());
                }
                Part::Source => (&mut *source, Name::in_source),
                Part::Transaction => (&mut *transaction, Name::in_transaction),
            };
            scanner.object(outline, named, |scanner, name| head.read(scanner, *name, tails)).map(drop)
        })
    }

    pub fn fragment(&self) -> Result<Option<Fragment<'a>>, String> {
        let head = &self.head;
        if head.get(Name::Kind).text().as_deref() != Some("fragment") {
            return Ok(None);
        }
        let chunk = ChunkId::of(&head.get(Name::ChunkId).text().ok_or("the fragment has no chunk_id")?);
        let index = head.get(Name::Index).raw.parse().ok().filter(|&index| index < MAX_FRAGMENTS);
        let index = index.ok_or("the fragment's index is missing, or past the limit of 1,024 fragments")?;
        if !head.get(Name::Data).raw.starts_with('"') {
            return Err("the fragment has no data".into());
        }
        Ok(Some(Fragment { chunk, index, data: head.get(Name::Data) }))
    }

    pub fn event(&self) -> Result<Event<'a>, String> {
        let head = &self.head;
        let (mut before, mut after) = (None, None);
        match head.get(Name::Kind).text().as_deref() {
            Some("full") => {}
            None if head.get(Name::Kind).is_null() => {}
            Some("chunked") => {
                let images = members(head.get(Name::Chunked));
                (before, after) = (claim(images.get("before"))?, claim(images.get("after"))?);
            }
            _ => return Err("the record's type is not full, chunked or fragment".into()),
        }
        let version = self.version().ok_or("the record has no source.ts_ns that is a whole number")?;
        let (Some(schema), Some(table)) = (head.get(Name::Schema).text(), head.get(Name::Table).text())
        else {
            return Err("the record has no source.schema and source.table".into());
        };
        let op = match head.get(Name::Op).text().as_deref() {
            Some("d") => Op::Delete,
            _ if !head.has_after && after.is_none() => {
                return Err("the record is no delete, yet has no `after`".into());
            }
            Some("c") => Op::Insert,
            _ => Op::Update,
        };
        let (chunked, spare) = if op == Op::Delete { (before, after) } else { (after, before) };
        Ok(Event { op, version, schema, table, chunked, spare_chunk: spare.map(|claim| claim.chunk) })
    }

    pub fn version(&self) -> Option<Version> {
        // The library reads more digits at a time for an unsigned type.
        let nanos: u64 = whole_number(&self.head.get(Name::Version).numeral()?)?;
        nanos.try_into().ok().map(Version)
    }

    pub fn ids(&self) -> Ids<'a> {
        Ids { transaction: self.head.get(Name::TransactionId), record: self.head.get(Name::RecordId) }
    }

    /// The image that holds the key.
    pub fn image(&self, op: Op) -> &[Field<'a>] {
        match op {
            Op::Delete if self.head.has_before => self.before.fields(),
            Op::Insert | Op::Update if self.head.has_after => self.after.fields(),
            _ => &[],
        }
    }

    /// None for a version 1.0 record.
    pub fn mark(&self, seed: KeySeed, is_whole: bool) -> Option<Mark> {
        let total = self.head.get(Name::TotalRecords).raw.parse().ok()?;
        let hash = |value: Value| if total > 1 { seed.hash(value.raw.as_bytes()).0 } else { 0 };
        let record = is_whole.then(|| hash(self.head.get(Name::RecordId)));
        Some(Mark {
            version: self.version()?,
            transaction: hash(self.head.get(Name::TransactionId)),
            total,
            is_chunked: !self.head.get(Name::Chunked).is_null(),
            record,
        })
    }
}

fn members(value: Value) -> Object {
    let mut object = Object::default();
    read_object(value.raw, &mut object).map_or_else(|_| Object::default(), |()| object)
}

fn claim(value: Value) -> Result<Option<Claim>, String> {
    if value.is_null() {
        return Ok(None);
    }
    let fields = members(value);
    let chunk = ChunkId::of(&fields.get("chunk_id").text().ok_or("the chunked record has no chunk_id")?);
    let total = fields.get("total_fragments").raw.parse().ok().filter(|n| (1..=MAX_FRAGMENTS).contains(n));
    let total = total.ok_or("total_fragments is missing, or past the limit of 1,024")?;
    // AWS does not say whether the checksum is signed.
    let crc = fields.get("crc32c").numeral();
    let crc = crc.and_then(|text| text.parse().ok().or(text.parse().ok().map(i32::cast_unsigned)));
    Ok(Some(Claim { chunk, total, crc32c: crc.ok_or("the chunked record has no crc32c")? }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome<'a>(envelope: &mut Envelope<'a>, record: &'a [u8]) -> Result<String, String> {
        envelope.read(record)?;
        let Head { values, present, .. } = envelope.head;
        let values = Vec::from_iter(
            (0..Name::Other as usize).map(|at| (present >> at & 1 == 1).then_some(values[at])),
        );
        Ok(format!("{values:?} {:?}", envelope.image(Op::Update)))
    }

    #[test]
    fn a_record_is_read_alike_after_one_that_differs_in_any_byte() {
        let source = r#""source":{"ts_ns":1790,"txId":"a7","table":"größe","n":0,"x":[1],"e":"\n"}"#;
        let plain = source.replace(r#","e":"\n""#, "");
        let rest = r#""ts_ms":-1.5,"transaction":{"total_records":2,"record_id":""}"#;
        for (record, moulds) in [
            (format!(r#"{{"op":"u","after":{{"id":1}},{plain},{rest}}} "#), 1),
            (format!(r#"{{"op":"u","after":{{"id":1}},{source},{rest}}}"#), 1),
            (format!(r#"{{{plain},{rest},"op":"u","after":{{"id":1}}}}"#), 0),
        ] {
            for at in 0..record.len() {
                for byte in *b"\"\\ 019a{}],:.e\n\x1f\x7f" {
                    let mut changed = record.clone().into_bytes();
                    changed[at] = byte;
                    let mut envelope = Envelope::default();
                    envelope.read(record.as_bytes()).unwrap();
                    assert_eq!(envelope.tails.moulds.len(), moulds);
                    assert_eq!(outcome(&mut envelope, &changed), outcome(&mut Envelope::default(), &changed));
                    let again = record.as_bytes();
                    assert_eq!(outcome(&mut envelope, again), outcome(&mut Envelope::default(), again));
                }
            }
        }
    }
}
