//! Turns raw records into typed changes, without I/O.

mod builder;
pub mod chunks;
mod envelope;
pub mod flat;
pub mod hashing;
pub mod json;
mod layout;
mod misfits;
mod mould;
mod redaction;
mod rescued;
mod rows;
mod subject;
pub mod typed;
mod values;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use bytes::Bytes;
use chunks::Piece;
use envelope::{Envelope, Event, Ids};
use json::{Field, Object, is_same_name};
use layout::Layout;
pub use misfits::{Misfit, Misfits};
use rows::Rows;
pub use subject::Subject;

use crate::{
    model::{
        Changes, ChunkId, DeadLetter, KeySeed, MAX_RECORD_BYTES, Op, Origin, PieceRole, Record, TableId,
        TableName, TableSchema, Time, Version,
    },
    schema::Tables,
};

/// What some records turned out to be.
#[derive(Debug, Default)]
pub struct Parsed {
    pub changes: Vec<Changes>,
    pub letters: Vec<DeadLetter>,
    pub pieces: Vec<Piece>,
    /// Chunked images that nothing needs, such as an excluded table's.
    pub unwanted_chunks: Vec<ChunkId>,
    pub marks: Vec<Mark>,
    /// The `data` of rows seen in the watermark table.
    pub markers: Vec<(String, Version)>,
    pub misfits: Misfits,
    /// How many records each refused table had.
    pub refused: BTreeMap<TableId, u64>,
    pub excluded: u64,
    /// Records from before a migration that no longer fit their table, and that a scan stands in for.
    pub superseded: u64,
    pub rescued: u64,
    pub newest: Version,
}

/// A record's membership of a transaction.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub version: Version,
    pub transaction: u64,
    pub total: u32,
    pub is_chunked: bool,
    /// None while the record's image is still in pieces.
    pub record: Option<u64>,
}

pub struct Normalizer {
    tables: Tables,
    layouts: Vec<Layout>,
    by_name:
        HashMap<String, HashMap<String, usize, foldhash::fast::RandomState>, foldhash::fast::RandomState>,
    by_id: BTreeMap<TableId, usize>,
    /// Any table that is not among `tables` counts as excluded.
    ignores_the_rest: bool,
    seed: KeySeed,
    marks_transactions: bool,
}

impl Normalizer {
    pub fn new(tables: Tables, seed: KeySeed, marks_transactions: bool) -> Self {
        let mut by_name: HashMap<_, HashMap<_, _, _>, _> = HashMap::default();
        for (at, table) in tables.mirrored.iter().enumerate() {
            by_name.entry(table.name.schema.clone()).or_default().insert(table.name.table.clone(), at);
        }
        for (former, present) in &tables.former_names {
            if let Some(at) = tables.mirrored.iter().position(|table| Some(&table.name) == present.as_ref()) {
                by_name.entry(former.schema.clone()).or_default().insert(former.table.clone(), at);
            }
        }
        let layouts = tables.mirrored.iter().cloned().map(Layout::new).collect();
        let by_id = tables.mirrored.iter().map(|table| table.id).zip(0..).collect();
        Self { tables, layouts, by_name, by_id, ignores_the_rest: false, seed, marks_transactions }
    }

    /// One for a second read of the stream, which is made for these tables alone.
    pub fn only(&self, wanted: &[TableId]) -> Self {
        let mut tables = self.tables.clone();
        tables.mirrored.retain(|table| wanted.contains(&table.id));
        tables.refused.clear();
        Self { ignores_the_rest: true, ..Self::new(tables, self.seed, self.marks_transactions) }
    }

    pub fn seed(&self) -> KeySeed {
        self.seed
    }

    pub fn tables(&self) -> &[Arc<TableSchema>] {
        &self.tables.mirrored
    }

    pub fn passes_over_the_unknown(&self) -> bool {
        self.tables.passes_over_the_unknown
    }

    /// It must be one of [`Self::tables`].
    pub fn table(&self, id: TableId) -> &Arc<TableSchema> {
        &self.tables.mirrored[self.by_id[&id]]
    }

    fn find(&self, event: &Event) -> Option<usize> {
        self.by_name.get(&*event.schema)?.get(&*event.table).copied()
    }

    pub fn table_count(&self) -> usize {
        self.layouts.len()
    }

    /// `shard` names the file or shard, for dead letters. A record that does not say when it arrived did so `now`.
    pub fn parse(&self, shard: &str, records: &[Record], origin: Origin, now: Time) -> Parsed {
        let latest_now = Version::latest_for(now);
        let mut pass = Pass::new(self, records.len());
        let mut envelope = Envelope::default();
        for record in records {
            let position = || format!("{shard}{}", record.offset);
            // A dead letter may hold a chunked record in one piece.
            if record.data.len() > MAX_RECORD_BYTES && origin == Origin::Stream {
                if self.ignores_the_rest {
                    continue;
                }
                let cause = "the record is larger than the limit of 10 MiB".into();
                pass.out.letters.push(DeadLetter::truncated(position(), cause, &record.data));
                continue;
            }
            // Copies, so that a kept record does not hold its whole page in memory.
            let kept = || Bytes::copy_from_slice(&record.data);
            let latest = record.offset.arrival().map_or(latest_now, Version::latest_for);
            match envelope.read(&record.data).and_then(|()| pass.record(&envelope, latest)) {
                Ok(None) => {}
                Ok(Some((chunk, role))) => {
                    pass.out.pieces.push(Piece { chunk, role, position: position(), data: kept() })
                }
                // The first read has made that letter, and someone may have dropped it since.
                Err(_) if self.ignores_the_rest && !self.is_of_our_tables(&record.data) => {}
                Err(cause) => pass.out.letters.push(DeadLetter::new(position(), cause, vec![kept()])),
            }
        }
        pass.finish(origin)
    }

    fn is_of_our_tables(&self, record: &[u8]) -> bool {
        let mut envelope = Envelope::default();
        envelope.read(record).is_ok() && envelope.event().is_ok_and(|event| self.find(&event).is_some())
    }

    /// Joins the pieces that [`chunks::Pieces::whole`] counts. The error is the dead letter's cause.
    pub fn assemble(&self, mut pieces: Vec<Bytes>) -> (Parsed, Result<(), String>) {
        let fragments = pieces.split_off(1);
        let main = &pieces[0];
        let mut pass = Pass::new(self, 1);
        let mut envelope = Envelope::default();
        let outcome = envelope.read(main).and_then(|()| {
            let event = envelope.event()?;
            pass.mark(&envelope, true);
            let claim = event.chunked.as_ref().ok_or("the main record names no chunk")?;
            let text = chunks::join(claim, fragments)?;
            let mut image = Object::default();
            json::read_object(&text, &mut image).map_err(|error| format!("the reassembled image {error}"))?;
            pass.apply(&event, image.fields(), envelope.ids())
        });
        (pass.finish(Origin::Recovered), outcome)
    }

    /// Counts a chunked record as come, for its transaction, though it will never be joined.
    pub fn mark_of(&self, main: &[u8]) -> Option<Mark> {
        let mut envelope = Envelope::default();
        envelope.read(main).ok().filter(|()| self.marks_transactions)?;
        envelope.mark(self.seed, true)
    }

    /// Rows read from a database, one JSON image a line.
    pub fn scanned(&self, id: TableId, images: &str, version: Version) -> Parsed {
        let table = self.by_id[&id];
        let name = &self.tables.mirrored[table].name;
        let op = Op::Update;
        let expected_rows = memchr::memchr_iter(b'\n', images.as_bytes()).count();
        let mut pass = Pass { expected_rows, ..Pass::new(self, 0) };
        let mut image = Object::default();
        for text in images.lines() {
            let read = json::read_object(text, &mut image).map_err(|error| format!("the row {error}"));
            if let Err(cause) =
                read.and_then(|()| pass.push(table, op, version, image.fields(), Ids::default()))
            {
                let record = flat::envelope(name, op, version, text, &[]);
                pass.out.letters.push(DeadLetter::new(format!("scan of {name}"), cause, vec![record]));
            }
        }
        pass.finish(Origin::Scan)
    }
}

/// The columns of rows that a sink stored, one JSON image a line.
pub fn columns_of(table: &Arc<TableSchema>, images: &str) -> Result<Vec<arrow_array::ArrayRef>, String> {
    let (layout, mut image) = (Layout::new(table.clone()), Object::default());
    let mut rows = Rows::new(&layout, 0);
    for text in images.lines() {
        json::read_object(text, &mut image).map_err(|error| format!("a row {error}"))?;
        rows.push(Op::Update, Version(0), image.fields(), Ids::default(), &mut Parsed::default())?;
    }
    Ok(rows.into_columns())
}

/// Whether each of these stored rows passes the table's filter, which must be able to judge them.
pub fn passing(table: &Arc<TableSchema>, rows: &arrow_array::RecordBatch) -> Vec<bool> {
    let Some(filter) = &table.privacy.filter else { return vec![true; rows.num_rows()] };
    let flat = flat::Flat::of_rows(table, rows);
    let passes = |row: usize| {
        let text = flat.image(row, filter.columns.iter().copied());
        let mut image = Object::default();
        json::read_object(&text, &mut image).ok();
        let value = |at: usize| layout::scalar(table.columns[at].kind, image.get(&table.columns[at].name));
        filter.condition.judge(&value) == Some(true)
    };
    (0..rows.num_rows()).map(passes).collect()
}

/// One run over some records.
struct Pass<'n> {
    normalizer: &'n Normalizer,
    rows: Vec<Option<Box<Rows<'n>>>>,
    expected_rows: usize,
    /// The table of the last record that had its present name.
    last_table: Option<usize>,
    out: Parsed,
}

impl<'n> Pass<'n> {
    fn new(normalizer: &'n Normalizer, records: usize) -> Self {
        let rows: Vec<_> = normalizer.layouts.iter().map(|_| None).collect();
        // With room for chance, or half of many tables would outgrow their columns.
        let each = records.div_ceil(rows.len().max(1));
        Self {
            normalizer,
            expected_rows: (each + 3 * each.isqrt()).min(records),
            rows,
            last_table: None,
            out: Parsed::default(),
        }
    }

    /// Returns the record's role if it is a piece of a chunked one.
    fn record(
        &mut self,
        envelope: &Envelope,
        latest: Version,
    ) -> Result<Option<(ChunkId, PieceRole)>, String> {
        if let Some(fragment) = envelope.fragment()? {
            return Ok(Some((fragment.chunk, PieceRole::Fragment(fragment.index))));
        }
        let event = envelope.event();
        // It would beat every later change, and carry floors, horizons and cuts into the future with it.
        let version = event.as_ref().map_or_else(|_| envelope.version(), |event| Some(event.version));
        if let Some(version) = version.filter(|version| *version > latest) {
            return Err(format!("the record's commit time, {version}, {}", DeadLetter::FROM_THE_FUTURE));
        }
        let event = event.inspect_err(|_| self.mark(envelope, true))?;
        self.out.newest = self.out.newest.max(event.version);
        self.out.unwanted_chunks.extend(event.spare_chunk.clone());
        let waits = event.chunked.as_ref().filter(|_| !self.is_excluded(&event));
        self.mark(envelope, waits.is_none());
        if let Some(claim) = waits {
            if self.normalizer.find(&event).is_none() {
                self.out.misfits.note(&event.name(), Misfit::Table(Vec::new()), event.version);
            }
            return Ok(Some((claim.chunk.clone(), PieceRole::Main { total: claim.total })));
        }
        self.out.unwanted_chunks.extend(event.chunked.iter().map(|claim| claim.chunk.clone()));
        self.apply(&event, envelope.image(event.op), envelope.ids()).map(|()| None)
    }

    fn mark(&mut self, envelope: &Envelope, is_whole: bool) {
        if self.normalizer.marks_transactions {
            self.out.marks.extend(envelope.mark(self.normalizer.seed, is_whole));
        }
    }

    fn is_excluded(&self, event: &Event) -> bool {
        let Normalizer { tables, ignores_the_rest, .. } = self.normalizer;
        if *ignores_the_rest {
            return self.normalizer.find(event).is_none();
        }
        let Some(name) = self.present_name(event) else { return true };
        !tables.filter.admits(&name) || tables.keyless.contains(&name)
    }

    /// None if the schema file has dropped the table.
    fn present_name(&self, event: &Event) -> Option<TableName> {
        let name = event.name();
        self.normalizer.tables.former_names.get(&name).cloned().unwrap_or(Some(name))
    }

    fn find(&mut self, event: &Event) -> Option<usize> {
        let has_the_name = |at: &usize| {
            let name = &self.normalizer.tables.mirrored[*at].name;
            is_same_name(&name.table, &event.table) && is_same_name(&name.schema, &event.schema)
        };
        if let Some(last) = self.last_table.filter(has_the_name) {
            return Some(last);
        }
        let found = self.normalizer.find(event);
        self.last_table = found.filter(has_the_name);
        found
    }

    fn apply(&mut self, event: &Event, image: &[Field], ids: Ids) -> Result<(), String> {
        let tables = &self.normalizer.tables;
        if let Some(table) = self.find(event) {
            let outcome = self.push(table, event.op, event.version, image, ids);
            let is_doubted = || {
                tables
                    .doubted_until
                    .get(&tables.mirrored[table].id)
                    .is_some_and(|until| event.version <= *until)
            };
            // The key may be under that name, and the misfit raises a doubt.
            let has_unknown_name = || !self.normalizer.layouts[table].knows_all(image, event.version);
            if outcome.is_err() && (is_doubted() || (tables.passes_over_the_unknown && has_unknown_name())) {
                self.out.superseded += 1;
                return Ok(());
            }
            return outcome;
        }
        let name = self.present_name(event).unwrap_or_else(|| event.name());
        if tables.refused.contains_key(&name) {
            *self.out.refused.entry(name.id()).or_default() += 1;
            return Ok(());
        }
        if tables.watermarks.as_ref() == Some(&name) {
            let data = image.iter().find(|(name, _)| name == "data").and_then(|(_, value)| value.text());
            self.out.markers.extend(data.map(|data| (data.into_owned(), event.version)));
        } else if !self.is_excluded(event) {
            let columns = image.iter().map(|(column, _)| column.to_string()).collect();
            self.out.misfits.note(&name, Misfit::Table(columns), event.version);
            if !tables.passes_over_the_unknown {
                return Err(format!("table {name} is not in the schema; add it there, or to tables.exclude"));
            }
        }
        self.out.excluded += 1;
        Ok(())
    }

    fn push(
        &mut self,
        table: usize,
        op: Op,
        version: Version,
        image: &[Field],
        ids: Ids,
    ) -> Result<(), String> {
        let layout = &self.normalizer.layouts[table];
        let rows = self.rows[table].get_or_insert_with(|| Box::new(Rows::new(layout, self.expected_rows)));
        rows.push(op, version, image, ids, &mut self.out)
    }

    fn finish(mut self, origin: Origin) -> Parsed {
        let changes = self.rows.into_iter().flatten().map(|rows| rows.finish(origin, self.normalizer.seed));
        self.out.changes = changes.filter(|changes| !changes.keys.is_empty()).collect();
        self.out
    }
}

#[cfg(test)]
mod tests;
