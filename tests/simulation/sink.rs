//! A sink that deletes rows by position and commits by compare-and-swap: each table on its own, as Iceberg
//! does, or all at once, as PostgreSQL does.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use anyhow::{Result, anyhow, bail};
use arrow_array::{
    Array, ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray, cast::AsArray,
    new_null_array, types::Int64Type,
};
use async_trait::async_trait;
use dsql_mirror::{
    model::{Key, Stop, TableSchema, Time, Version},
    sink::{
        Abilities, Claimed, Cuts, Fit, Outcome, Reader, RowStream, Selection, Sieve, Sink, Terms, Writer,
    },
    state::{Entry, Found, LiveRows, Merge, Slot, Slots, Winner},
};
use futures::{StreamExt, TryStreamExt, future::join_all};

use crate::{
    checker::{Image, Row, TABLES},
    faults::{Injected, Process},
    history,
    upstream::KEYS,
    world::{World, table_number},
};

#[derive(Clone, Default)]
pub struct Table {
    snapshot: u64,
    cut: Option<Version>,
    by_slot: BTreeMap<u64, Row>,
    /// Only a history has these.
    pub entries: Vec<history::Entry>,
}

/// What is wrong with one table of the sink.
#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    Failing,
    NeedsPerson,
    HistoryFailing,
}

impl Table {
    pub fn rows(&self) -> Vec<Row> {
        let mut rows: Vec<_> = self.by_slot.values().copied().collect();
        rows.sort_by_key(|row| row.id);
        rows
    }

    fn apply(&mut self, merge: &Merge) -> Vec<Slot> {
        if merge.table.is_history() {
            self.entries.extend(merge.winners.iter().map(|winner| entry_of(merge, winner)));
            return Vec::new();
        }
        let replaced = merge.winners.iter().filter_map(|winner| winner.replaces);
        for entry in replaced.chain(merge.doubles.iter().copied()) {
            self.by_slot.remove(&entry.slot.0);
        }
        let mut slots = Vec::new();
        for winner in merge.upserts() {
            let slot = (self.snapshot << 20) + slots.len() as u64;
            self.by_slot.insert(slot, row_of(merge, winner));
            slots.push(Slot(slot));
        }
        slots
    }
}

const DELETED: i64 = -1;

fn entry_of(merge: &Merge, winner: &Winner) -> history::Entry {
    let rows = &merge.changes[winner.part as usize].rows;
    let at = winner.row as usize;
    let text = |name: &str| rows.column_by_name(name).unwrap().as_string::<i32>().iter().nth(at).unwrap();
    let Row { id, version, image } = row_of(merge, winner);
    let is_delete = text("_cdc_op") == Some("delete");
    assert_eq!(is_delete, image == Image { value: DELETED, extra: None });
    history::Entry {
        id,
        version,
        image: (!is_delete).then_some(image),
        transaction: text("_cdc_tx_id").map(str::to_owned),
        loaded_at: merge.table.load_times(rows)[at],
    }
}

/// Where a table is in [`World::sink`].
fn place(table: &TableSchema) -> usize {
    table_number(table) + if table.is_history() { TABLES } else { 0 }
}

/// A column that the schema lacks is among the rescued values.
fn row_of(merge: &Merge, winner: &Winner) -> Row {
    let rows = &merge.changes[winner.part as usize].rows;
    let at = winner.row as usize;
    let number = |name: &str| {
        let column = rows.column_by_name(name)?.as_primitive::<Int64Type>();
        column.is_valid(at).then(|| column.value(at))
    };
    let rescued = || {
        let column = rows.column(merge.table.rescued_at()).as_string::<i32>();
        let values: serde_json::Value =
            serde_json::from_str(column.is_valid(at).then(|| column.value(at))?).ok()?;
        values["extra"].as_i64()
    };
    let image = Image { value: number("value").unwrap_or(DELETED), extra: number("extra").or_else(rescued) };
    Row { id: number("id").unwrap(), version: winner.version.0, image }
}

impl World {
    /// Says whether it has replaced all of these tables. If not, it has replaced none.
    fn swap(&mut self, tables: Vec<(usize, Table)>, every_table: Option<Version>) -> bool {
        if tables.iter().any(|(number, next)| self.sink[*number].snapshot != next.snapshot) {
            return false;
        }
        for (number, mut next) in tables {
            if let Some(table) = number.checked_sub(TABLES) {
                let before = &self.sink[number].entries;
                for entry in before.iter().filter(|entry| !next.entries.contains(entry)) {
                    self.checker.history_loses(table, entry);
                }
                self.checker.history_gains(
                    table,
                    before,
                    next.entries.get(before.len()..).unwrap_or_default(),
                );
            } else {
                self.checker.sink_shows(number, &next.rows());
                if let Some(cut) = next.cut {
                    self.checker.sink_claims(number, &next.rows(), cut.0);
                }
            }
            next.snapshot += 1;
            self.sink[number] = next;
        }
        if let Some(cut) = every_table {
            (0..TABLES)
                .for_each(|number| self.checker.sink_has_reached(number, &self.sink[number].rows(), cut.0));
        }
        true
    }
}

#[derive(Clone)]
pub struct Tables {
    process: Process,
    /// Those that this worker's indexes describe.
    snapshots: Arc<Mutex<[u64; 2 * TABLES]>>,
}

impl Tables {
    pub fn new(process: Process) -> Self {
        Self { process, snapshots: Arc::default() }
    }

    async fn load(&self, number: usize) -> Result<Table> {
        let read = async {
            let world = self.process.world.lock();
            (world.sink[number].clone(), world.troubles[number % TABLES])
        };
        match self.process.read(read).await? {
            (table, None) => Ok(table),
            (table, Some(Trouble::HistoryFailing)) if number < TABLES => Ok(table),
            (_, Some(Trouble::Failing | Trouble::HistoryFailing)) => Err(Injected.into()),
            (_, Some(Trouble::NeedsPerson)) => bail!(Stop::Attention("injected need for a person".into())),
        }
    }

    async fn swap(
        &self,
        tables: Vec<(usize, Table)>,
        every_table: Option<Version>,
    ) -> Result<bool, Injected> {
        let snapshots: Vec<_> = tables.iter().map(|(number, table)| (*number, table.snapshot + 1)).collect();
        let world = self.process.world.clone();
        let has_swapped = self.process.write(async move { world.lock().swap(tables, every_table) }).await?;
        for (number, snapshot) in snapshots.into_iter().filter(|_| has_swapped) {
            self.snapshots.lock().unwrap()[number] = snapshot;
        }
        Ok(has_swapped)
    }

    /// The table as the merge would leave it.
    async fn prepare(&self, merge: &Merge, cuts: Cuts) -> Result<(Table, Vec<Slot>), Outcome> {
        let number = place(&merge.table);
        let mut table = self.load(number).await.map_err(Outcome::NotApplied)?;
        if table.snapshot != self.snapshots.lock().unwrap()[number] {
            return Err(Outcome::Stale(anyhow!("the table has moved")));
        }
        let is_picky = self.process.world.lock().is_sink_picky && !merge.table.is_history();
        let refused = merge.upserts().filter(|winner| is_picky && row_of(merge, winner).image.value % 8 == 0);
        let refused: Vec<(Key, String)> =
            refused.map(|winner| (winner.key, "injected refusal".into())).collect();
        if !refused.is_empty() {
            return Err(Outcome::Refused(refused));
        }
        let slots = table.apply(merge);
        table.cut = cuts.these_tables;
        Ok((table, slots))
    }

    /// All of them, or none.
    async fn commit_together(&self, merges: &[Merge], cuts: Cuts) -> Result<Vec<Outcome>> {
        let mut tables = Vec::new();
        let mut applied = Vec::new();
        for (at, merge) in merges.iter().enumerate() {
            if !merge.changes_rows() {
                applied.push(Outcome::Applied(Slots::Each(Vec::new())));
                continue;
            }
            match self.prepare(merge, cuts).await {
                Ok((table, slots)) => {
                    tables.push((place(&merge.table), table));
                    applied.push(Outcome::Applied(Slots::Each(slots)));
                }
                Err(outcome) => {
                    let mut outcomes: Vec<_> = merges.iter().map(|_| Outcome::Again).collect();
                    outcomes[at] = outcome;
                    return Ok(outcomes);
                }
            }
        }
        if tables.is_empty() {
            return Ok(applied);
        }
        // The lease is not confirmed: only a successor's claim stands between a replaced worker and the table.
        Ok(match self.swap(tables, cuts.every_table).await {
            Ok(true) => applied,
            Ok(false) => merges.iter().map(|_| Outcome::Stale(anyhow!("the table has moved"))).collect(),
            // As PostgreSQL, which cannot tell afterwards whether a transaction has landed.
            Err(Injected) if self.abilities().commits_together => {
                merges.iter().map(|_| Outcome::Stale(Injected.into())).collect()
            }
            Err(Injected) => merges.iter().map(|_| Outcome::Unknown(Injected.into())).collect(),
        })
    }
}

fn column(rows: &[Row], field: impl Fn(&Row) -> Option<i64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter(rows.iter().map(field)))
}

#[async_trait]
impl Sink for Tables {
    fn abilities(&self) -> Abilities {
        let commits_together = self.process.world.lock().commits_together;
        Abilities { reader: Some(Arc::new(self.clone())), commits_together }
    }

    async fn check(&self, table: &TableSchema, _: &str, _: &Terms) -> Result<Option<Fit>> {
        self.load(place(table)).await.map(|table| (table.snapshot > 0).then(Fit::default))
    }

    async fn open(
        &self,
        schema: &Arc<TableSchema>,
        terms: &Terms,
        writer: &Writer,
        found: &mut (dyn FnMut(Found) -> Result<()> + Send),
    ) -> Result<Claimed> {
        let number = place(schema);
        let mut table = self.load(number).await?;
        let key = |id: i64| writer.seed.keys([&(Arc::new(Int64Array::from(vec![id])) as ArrayRef)])[0];
        table.entries.retain(|entry| !terms.erased.contains(&key(entry.id)));
        writer.lease.confirm().await?;
        if !self.swap(vec![(number, table.clone())], None).await? {
            bail!("someone else committed first");
        }
        for id in (0..KEYS).filter(|&id| terms.erased.contains(&key(id))) {
            self.process.world.lock().checker.key_is_erased(number % TABLES, id);
        }
        if schema.is_history() {
            let loaded_at = table.entries.iter().map(|entry| entry.loaded_at).max();
            return Ok(Claimed {
                newest: table.entries.iter().map(|entry| Version(entry.version)).max(),
                loaded_at: loaded_at.and_then(Time::from_timestamp_micros),
                ..Claimed::default()
            });
        }
        let rows: Vec<_> = table.by_slot.values().copied().collect();
        let entry = |(&slot, row): (&u64, &Row)| Entry { version: Version(row.version), slot: Slot(slot) };
        found(Found::Rows(vec![LiveRows {
            keys: writer.seed.keys([&column(&rows, |row| Some(row.id))]),
            entries: table.by_slot.iter().map(entry).collect(),
        }]))?;
        Ok(Claimed::default())
    }

    async fn recall(&self, history: &Arc<TableSchema>, selection: &Selection) -> Result<Vec<RecordBatch>> {
        self.select(history, selection).await?.unwrap().try_collect().await
    }

    async fn commit(&self, merges: &[Merge], cuts: Cuts, _: &Writer) -> Result<Vec<Outcome>> {
        if self.abilities().commits_together {
            return self.commit_together(merges, cuts).await;
        }
        let cuts = Cuts { every_table: None, ..cuts };
        let each = merges.chunks(1).map(|merge| async move {
            match self.commit_together(merge, cuts).await {
                Ok(mut outcomes) => outcomes.remove(0),
                Err(error) => Outcome::NotApplied(error),
            }
        });
        Ok(join_all(each).await)
    }
}

#[async_trait]
impl Reader for Tables {
    async fn select(&self, table: &Arc<TableSchema>, selection: &Selection) -> Result<Option<RowStream>> {
        let stored = self.load(place(table)).await?;
        let entries = &stored.entries;
        let row = |entry: &history::Entry| Row {
            id: entry.id,
            version: entry.version,
            image: entry.image.unwrap_or(Image { value: DELETED, extra: None }),
        };
        let rows = if table.is_history() { entries.iter().map(row).collect() } else { stored.rows() };
        let op = |entry: &history::Entry| if entry.image.is_some() { "update" } else { "delete" };
        let layout = table.arrow();
        let columns = layout.fields().iter().map(|field| match field.name().as_str() {
            "id" => column(&rows, |row| Some(row.id)),
            "value" => column(&rows, |row| Some(row.image.value).filter(|value| *value != DELETED)),
            "extra" => column(&rows, |row| row.image.extra),
            "_cdc_ts_ns" => column(&rows, |row| Some(row.version)),
            "_cdc_op" => Arc::new(StringArray::from_iter_values(entries.iter().map(op))),
            "_cdc_loaded_at" => {
                let times = entries.iter().map(|entry| entry.loaded_at);
                Arc::new(TimestampMicrosecondArray::from_iter_values(times).with_timezone_utc())
            }
            _ => new_null_array(field.data_type(), rows.len()),
        });
        let all = RecordBatch::try_new(layout.clone(), columns.collect())?;
        Ok(Some(futures::stream::iter([Ok(Sieve::new(table, selection).pick(&all))]).boxed()))
    }
}
