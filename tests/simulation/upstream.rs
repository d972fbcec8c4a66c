//! The source database and its stream: unordered, repeated, late, in pieces, resharded and trimmed.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use dsql_mirror::{
    model::{Lookback, Offset, Outage, Position, Record, SequenceNumber, ShardPosition, TableSchema, Time},
    scan::{self, KeyText, Range, SourceDatabase},
    schema::Catalog,
    source::{Event, Gap, Page, Reach, Resume, Source},
};
use rand::{Rng, seq::IteratorRandom};
use serde_json::{Value, json};
use tokio::{sync::mpsc::Sender, time::Instant};

use crate::{
    checker::{Image, Row},
    faults::Process,
    world::{World, table_number},
};

pub const KEYS: i64 = 8;

#[derive(Default)]
pub struct Stream {
    shards: Vec<Shard>,
    on_the_way: Vec<(Instant, Bytes)>,
    /// They come a week late.
    impaired: Vec<Bytes>,
    ever_sent: Vec<Bytes>,
    pub bad_records: Vec<Bytes>,
    last_version: i64,
}

#[derive(Default)]
struct Shard {
    records: Vec<Bytes>,
    is_closed: bool,
    /// How many records are gone, and since when.
    trimmed: (usize, Time),
}

impl Stream {
    pub fn has_impaired_records(&self) -> bool {
        !self.impaired.is_empty()
    }

    /// When all that is on its way will have arrived.
    pub fn last_due(&self) -> Instant {
        self.on_the_way.iter().map(|(due, _)| *due).max().unwrap_or(Instant::now())
    }
}

fn to_json(id: i64, image: Image, has_extra_column: bool) -> Value {
    let mut row = json!({"id": id, "value": image.value});
    if has_extra_column {
        row["extra"] = image.extra.into();
    }
    row
}

impl World {
    fn next_version(&mut self) -> i64 {
        self.stream.last_version =
            (self.stream.last_version + 1).max(self.now().timestamp_nanos_opt().unwrap());
        self.stream.last_version
    }

    /// `is_streamed` is false for what the database held before its stream began.
    pub fn transact(&mut self, is_streamed: bool) {
        let (version, count) = (self.next_version(), self.rng.random_range(1..4));
        if !is_streamed {
            self.checker.first_streamed = version + 1;
        }
        let keys = (0..self.source_tables)
            .flat_map(|table| (0..KEYS).map(move |id| (table, id)))
            .choose_multiple(&mut self.rng, count);
        for (at, (table, id)) in keys.into_iter().enumerate() {
            let exists = self.checker.source_at(table, version).iter().any(|row| row.id == id);
            let has_extra_column = table == 0 && self.has_extra_column;
            let value = (!exists || self.rng.random_bool(0.6)).then(|| self.rng.random_range(0..1_000_000));
            let image = value.map(|value| Image { value, extra: has_extra_column.then_some(-value) });
            self.checker.source_commits(table, id, version, image);
            let mut record = json!({
                "op": if value.is_some() { "u" } else { "d" },
                "before": {"id": id},
                "after": image.map(|image| to_json(id, image, has_extra_column)),
                "source": {"ts_ns": version, "txId": version.to_string(), "schema": "public", "table": format!("t{table}")},
                "transaction": {"total_records": count, "record_id": at.to_string()},
            });
            if is_streamed && value.is_some() && self.rng.random_bool(0.15) {
                let (image, id) = (record["after"].take().to_string(), format!("{version}-{at}"));
                for (index, data) in [&image[..5], &image[5..]].into_iter().enumerate() {
                    self.send(
                        json!({"type": "fragment", "chunk_id": id, "index": index, "data": data}),
                        false,
                    );
                }
                record["type"] = "chunked".into();
                record["chunked"] = json!({"after": {"chunk_id": id, "total_fragments": 2, "crc32c": crc32c::crc32c(image.as_bytes()).to_string()}});
            }
            if is_streamed {
                // One record of each transaction is on time, which is all that its count needs.
                self.send(record, at == 0 && self.checker.whole_transactions);
            }
        }
    }

    fn send(&mut self, record: Value, is_on_time: bool) {
        let record = Bytes::from(record.to_string());
        self.stream.ever_sent.push(record.clone());
        match self.rng.random_range(0..100) {
            0..4 if !self.checker.whole_transactions && !self.checker.has_scans => {
                self.stream.impaired.push(record.clone())
            }
            0..15 if !is_on_time => self.deliver(record.clone(), 40_000),
            _ => self.deliver(record.clone(), 1000),
        }
        if self.rng.random_bool(0.15) {
            self.deliver(record, 60_000);
        }
    }

    pub fn deliver_impaired_records(&mut self) {
        for record in std::mem::take(&mut self.stream.impaired) {
            self.deliver(record, 10_000);
        }
    }

    pub fn send_everything_again(&mut self) {
        for record in self.stream.ever_sent.clone() {
            self.deliver(record, 15_000);
        }
    }

    fn deliver(&mut self, record: Bytes, within_ms: u64) {
        let due = Instant::now() + Duration::from_millis(self.rng.random_range(0..within_ms));
        self.stream.on_the_way.push((due, record));
    }

    pub fn send_bad_record(&mut self) {
        let record = Bytes::from(format!("{{broken {}", self.stream.bad_records.len()));
        self.stream.bad_records.push(record.clone());
        self.deliver(record, 1000);
    }

    /// Splits or merges.
    pub fn reshard(&mut self) {
        self.land();
        let (closing, opening) = if self.rng.random_bool(0.5) { (1, 2) } else { (2, 1) };
        let open = self.stream.shards.iter_mut().filter(|shard| !shard.is_closed);
        open.choose_multiple(&mut self.rng, closing).into_iter().for_each(|shard| shard.is_closed = true);
        self.stream.shards.extend((0..opening).map(|_| Shard::default()));
    }

    pub fn trim(&mut self) {
        self.land();
        self.checker.has_lost_records = true;
        let now = self.now() + Duration::from_millis(1);
        self.stream.shards.iter_mut().for_each(|shard| shard.trimmed = (shard.records.len(), now));
    }

    fn land(&mut self) {
        let mut due: Vec<_> =
            self.stream.on_the_way.extract_if(.., |(due, _)| *due <= Instant::now()).collect();
        due.sort_by_key(|(due, _)| *due);
        for (_, record) in due {
            self.stream
                .shards
                .iter_mut()
                .filter(|shard| !shard.is_closed)
                .choose(&mut self.rng)
                .unwrap()
                .records
                .push(record);
        }
    }

    /// The next page of one shard, after naming any shards that are new.
    fn poll(&mut self, next: &mut BTreeMap<usize, Option<usize>>, from: &Resume) -> Vec<Event> {
        self.land();
        let (mut events, mut page, now) = (Vec::new(), Page::default(), self.now());
        for id in next.len()..self.stream.shards.len() {
            let stored = from
                .positions
                .get(&id.to_string())
                .and_then(|p| if let Position::Shard(p) = p { p.last.clone() } else { None });
            next.insert(id, Some(stored.map_or(0, |(sequence, _)| sequence.0.parse().unwrap())));
            page.shards.push((id.to_string(), Reach::Behind(None)));
        }
        events.push(Event::Page(page));
        for (&id, cursor) in next.iter_mut() {
            let (shard, Some(at)) = (&self.stream.shards[id], cursor.filter(|_| self.rng.random_bool(0.7)))
            else {
                continue;
            };
            if at < shard.trimmed.0 {
                events.push(Event::Gap(Gap { what: format!("shard {id}"), until: shard.trimmed.1 }));
            }
            let start = at.max(shard.trimmed.0);
            let end = shard.records.len().min(start + self.rng.random_range(1..=from.max_page_records));
            let record =
                |at: usize| Record { data: shard.records[at].clone(), offset: Offset::Line(at as u64) };
            let reach = match (end == shard.records.len(), shard.is_closed) {
                (true, true) => Reach::Ended,
                (true, false) => Reach::CaughtUp(now),
                _ => Reach::Behind(None),
            };
            *cursor = (reach != Reach::Ended).then_some(end);
            let position = ShardPosition {
                last: Some((SequenceNumber(end.to_string()), now)),
                read_to: now,
                retention_hours: 24,
                ended: false,
            };
            let (name, positions) = (id.to_string(), vec![(id.to_string(), Position::Shard(position))]);
            events.push(Event::Page(Page {
                records: (start..end).map(record).collect(),
                positions,
                shards: vec![(name.clone(), reach)],
                name,
            }));
        }
        events
    }
}

#[async_trait]
impl Source for Process {
    async fn read(&self, from: Resume, out: Sender<Event>) -> Result<()> {
        let mut next = BTreeMap::new();
        loop {
            let events = self.world.lock().poll(&mut next, &from);
            self.await_point(1).await;
            for event in events {
                out.send(event).await?;
            }
            tokio::time::sleep(Duration::from_millis(700)).await;
        }
    }
}

impl Process {
    async fn select(
        &self,
        table: &TableSchema,
        wanted: impl Fn(&Row) -> bool + Sync,
        limit: usize,
    ) -> Result<scan::Page> {
        self.await_point(10).await;
        let rows =
            self.read(async { self.world.lock().checker.source_at(table_number(table), i64::MAX) }).await?;
        let rows: Vec<_> = rows.into_iter().filter(wanted).take(limit).collect();
        let has_extra_column = table.columns.len() > 2;
        let cut_short = rows.iter().filter(|row| row.image.extra.is_some() && !has_extra_column);
        self.world.lock().checker.read_without_extra.extend(cut_short.map(|row| row.image.value));
        let images =
            rows.iter().map(|row| format!("{}\n", to_json(row.id, row.image, has_extra_column))).collect();
        // Slow enough for the stream to overtake what was read.
        tokio::time::sleep(Duration::from_millis(1500)).await;
        Ok(scan::Page {
            images,
            rows: rows.len(),
            is_full: rows.len() == limit,
            last: rows.last().iter().map(|row| row.id.to_string()).collect(),
        })
    }
}

#[async_trait]
impl SourceDatabase for Process {
    async fn page(&self, table: &TableSchema, range: &Range, _: usize) -> Result<scan::Page> {
        let after = range.after.as_ref().map_or(-1, |key| key[0].parse().unwrap());
        let until = range.until.as_ref().map(|key| key[0].parse().unwrap());
        self.select(table, |row| row.id > after && until.is_none_or(|until| row.id <= until), 3).await
    }

    /// One stretch is shorter than a page, and one is longer.
    async fn boundaries(
        &self,
        table: &TableSchema,
        range: &Range,
        _: usize,
        _: usize,
    ) -> Result<Vec<KeyText>> {
        let after = range.after.as_ref().map_or(-1, |key| key[0].parse().unwrap());
        let rows =
            self.read(async { self.world.lock().checker.source_at(table_number(table), i64::MAX) }).await?;
        let ahead = rows.into_iter().filter(|row| row.id > after);
        Ok(ahead.skip(1).step_by(4).take(2).map(|row| vec![row.id.to_string()]).collect())
    }

    async fn lookup(&self, table: &TableSchema, keys: &[KeyText]) -> Result<String> {
        Ok(self.select(table, |row| keys.contains(&vec![row.id.to_string()]), usize::MAX).await?.images)
    }

    async fn highest(&self, _: &TableSchema, _: &Lookback) -> Result<Option<String>> {
        unreachable!("no table has a lookback")
    }

    async fn estimate_rows(&self, _: &TableSchema) -> Result<Option<u64>> {
        Ok(None)
    }

    async fn mark(&self, id: &str, kind: &str, data: &str) -> Result<()> {
        let (world, row) = (self.world.clone(), json!({"id": id, "type": kind, "data": data}));
        let write = async move {
            let mut world = world.lock();
            let source = json!({"ts_ns": world.next_version(), "schema": "public", "table": "marks"});
            world.send(json!({"op": "u", "after": row, "source": source}), false);
        };
        Ok(self.write(write).await?)
    }

    async fn catalog(&self) -> Result<Option<Catalog>> {
        let catalog = self.read(async { self.world.lock().catalog() }).await;
        Ok(Some(catalog.map_err(|injected| Outage(injected.into()))?))
    }
}
