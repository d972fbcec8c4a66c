//! DSQL's change record: the fields around the row.

use std::borrow::Cow;

use super::{
    Mark,
    chunks::{ChunkId, Claim, MAX_FRAGMENTS},
    json::{Error, Field, Scanner, Value, read_object},
};
use crate::model::{KeySeed, Op, TableName, Version};

/// The fields as found. Reused from record to record, to keep its lists' memory.
#[derive(Default)]
pub struct Envelope<'a> {
    head: Head<'a>,
    before: Vec<Field<'a>>,
    after: Vec<Field<'a>>,
}

#[derive(Default)]
struct Head<'a> {
    kind: Value<'a>,
    op: Value<'a>,
    has_before: bool,
    has_after: bool,
    version: Value<'a>,
    schema: Value<'a>,
    table: Value<'a>,
    transaction: Value<'a>,
    total_records: Value<'a>,
    record_id: Value<'a>,
    chunked: Value<'a>,
    chunk_id: Value<'a>,
    index: Value<'a>,
    data: Value<'a>,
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
        self.head = Head::default();
        Scanner::document(text, |scanner, name| self.field(scanner, &name)).map_err(|error| match error {
            Error::Syntax { .. } if text.contains('\0') => "the record is not UTF-8 text".into(),
            error => format!("the record {error}"),
        })
    }

    fn field(&mut self, scanner: &mut Scanner<'a>, name: &str) -> Result<(), Error> {
        let head = &mut self.head;
        let mut image = |fields: &mut Vec<Field<'a>>| {
            fields.clear();
            scanner.object(|scanner, name| scanner.value().map(|value| fields.push((name, value))))
        };
        match name {
            "before" => head.has_before = image(&mut self.before)?,
            "after" => head.has_after = image(&mut self.after)?,
            "source" | "transaction" => {
                let is_source = name == "source";
                scanner.object(|scanner, name| {
                    let value = scanner.value()?;
                    match (is_source, &*name) {
                        (true, "ts_ns") => head.version = value,
                        (true, "schema") => head.schema = value,
                        (true, "table") => head.table = value,
                        (true, "txId") => head.transaction = value,
                        (false, "total_records") => head.total_records = value,
                        (false, "record_id") => head.record_id = value,
                        _ => {}
                    }
                    Ok(())
                })?;
            }
            _ => {
                let value = scanner.value()?;
                match name {
                    "type" => head.kind = value,
                    "op" => head.op = value,
                    "chunked" => head.chunked = value,
                    "chunk_id" => head.chunk_id = value,
                    "index" => head.index = value,
                    "data" => head.data = value,
                    _ => {}
                }
            }
        }
        Ok(())
    }

    pub fn fragment(&self) -> Result<Option<Fragment<'a>>, String> {
        let head = &self.head;
        if head.kind.text().as_deref() != Some("fragment") {
            return Ok(None);
        }
        let chunk = ChunkId::of(&head.chunk_id.text().ok_or("the fragment has no chunk_id")?);
        let index = head.index.raw.parse().ok().filter(|&index| index < MAX_FRAGMENTS);
        let index = index.ok_or("the fragment's index is missing, or past the limit of 1,024 fragments")?;
        if !head.data.raw.starts_with('"') {
            return Err("the fragment has no data".into());
        }
        Ok(Some(Fragment { chunk, index, data: head.data }))
    }

    pub fn event(&self) -> Result<Event<'a>, String> {
        let head = &self.head;
        let (mut before, mut after) = (None, None);
        match head.kind.text().as_deref() {
            Some("full") => {}
            None if head.kind.is_null() => {}
            Some("chunked") => {
                let images = members(head.chunked);
                (before, after) = (claim(member(&images, "before"))?, claim(member(&images, "after"))?);
            }
            _ => return Err("the record's type is not full, chunked or fragment".into()),
        }
        let version = self.version().ok_or("the record has no source.ts_ns that is a whole number")?;
        let (Some(schema), Some(table)) = (head.schema.text(), head.table.text()) else {
            return Err("the record has no source.schema and source.table".into());
        };
        let op = match head.op.text().as_deref() {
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

    fn version(&self) -> Option<Version> {
        self.head.version.numeral()?.parse().ok().filter(|&nanos| nanos >= 0).map(Version)
    }

    /// The image that holds the key.
    pub fn image(&self, op: Op) -> &[Field<'a>] {
        match op {
            Op::Delete if self.head.has_before => &self.before,
            Op::Insert | Op::Update if self.head.has_after => &self.after,
            _ => &[],
        }
    }

    /// None for a version 1.0 record.
    pub fn mark(&self, seed: KeySeed, is_whole: bool) -> Option<Mark> {
        let total = self.head.total_records.raw.parse().ok()?;
        let hash = |value: Value| if total > 1 { seed.hash(value.raw.as_bytes()).0 } else { 0 };
        let record = is_whole.then(|| hash(self.head.record_id));
        Some(Mark {
            version: self.version()?,
            transaction: hash(self.head.transaction),
            total,
            is_chunked: !self.head.chunked.is_null(),
            record,
        })
    }
}

fn members(object: Value) -> Vec<Field> {
    let mut fields = Vec::new();
    read_object(object.raw, &mut fields).map_or_else(|_| Vec::new(), |()| fields)
}

fn member<'a>(fields: &[Field<'a>], name: &str) -> Value<'a> {
    fields.iter().find(|field| field.0 == name).map(|field| field.1).unwrap_or_default()
}

fn claim(value: Value) -> Result<Option<Claim>, String> {
    if value.is_null() {
        return Ok(None);
    }
    let fields = members(value);
    let chunk = ChunkId::of(&member(&fields, "chunk_id").text().ok_or("the chunked record has no chunk_id")?);
    let total =
        member(&fields, "total_fragments").raw.parse().ok().filter(|n| (1..=MAX_FRAGMENTS).contains(n));
    let total = total.ok_or("total_fragments is missing, or past the limit of 1,024")?;
    // AWS does not say whether the checksum is signed.
    let crc = member(&fields, "crc32c").numeral();
    let crc = crc.and_then(|text| text.parse().ok().or(text.parse().ok().map(i32::cast_unsigned)));
    Ok(Some(Claim { chunk, total, crc32c: crc.ok_or("the chunked record has no crc32c")? }))
}
