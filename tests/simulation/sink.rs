//! A sink that deletes rows by position and commits by compare-and-swap: each table on its own, as Iceberg
//! does, or all at once, as PostgreSQL does.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use anyhow::{Result, anyhow, bail};
use arrow_array::{Array, ArrayRef, Int64Array, RecordBatch, StringArray, cast::AsArray, types::Int64Type};
use async_trait::async_trait;
use dsql_mirror::{
    model::{Key, Stop, TableSchema, Version},
    sink::{Abilities, Cuts, Fit, Outcome, Reader, Sink, Terms, Writer},
    state::{Entry, Found, LiveRows, Merge, Slot, Slots, Winner},
};
use futures::{StreamExt, future::join_all, stream::BoxStream};

use crate::{
    checker::{Image, Row, TABLES},
    faults::{Injected, Process},
    world::{World, table_number},
};

#[derive(Clone, Default)]
pub struct Table {
    snapshot: u64,
    cut: Option<Version>,
    by_slot: BTreeMap<u64, Row>,
}

/// What is wrong with one table of the sink.
#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    Failing,
    NeedsPerson,
}

impl Table {
    pub fn rows(&self) -> Vec<Row> {
        let mut rows: Vec<_> = self.by_slot.values().copied().collect();
        rows.sort_by_key(|row| row.id);
        rows
    }

    fn apply(&mut self, merge: &Merge) -> Vec<Slot> {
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
        let values: serde_json::Value = serde_json::from_str(column.value(at)).ok()?;
        values["extra"].as_i64()
    };
    let image = Image { value: number("value").unwrap(), extra: number("extra").or_else(rescued) };
    Row { id: number("id").unwrap(), version: winner.version.0, image }
}

impl World {
    /// Says whether it has replaced all of these tables. If not, it has replaced none.
    fn swap(&mut self, tables: Vec<(usize, Table)>, every_table: Option<Version>) -> bool {
        if tables.iter().any(|(number, next)| self.sink[*number].snapshot != next.snapshot) {
            return false;
        }
        for (number, mut next) in tables {
            self.checker.sink_shows(number, &next.rows());
            if let Some(cut) = next.cut {
                self.checker.sink_claims(number, &next.rows(), cut.0);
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
    snapshots: Arc<Mutex<[u64; TABLES]>>,
}

impl Tables {
    pub fn new(process: Process) -> Self {
        Self { process, snapshots: Arc::default() }
    }

    async fn load(&self, number: usize) -> Result<Table> {
        let read = async {
            let world = self.process.world.lock();
            (world.sink[number].clone(), world.troubles[number])
        };
        match self.process.read(read).await? {
            (table, None) => Ok(table),
            (_, Some(Trouble::Failing)) => Err(Injected.into()),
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
        let number = table_number(&merge.table);
        let mut table = self.load(number).await.map_err(Outcome::NotApplied)?;
        if table.snapshot != self.snapshots.lock().unwrap()[number] {
            return Err(Outcome::Stale(anyhow!("the table has moved")));
        }
        let is_picky = self.process.world.lock().is_sink_picky;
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
                    tables.push((table_number(&merge.table), table));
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
        self.load(table_number(table)).await.map(|table| (table.snapshot > 0).then(Fit::default))
    }

    async fn open(
        &self,
        schema: &Arc<TableSchema>,
        _: &Terms,
        writer: &Writer,
        found: &mut (dyn FnMut(Found) -> Result<()> + Send),
    ) -> Result<()> {
        let number = table_number(schema);
        let table = self.load(number).await?;
        writer.lease.confirm().await?;
        if !self.swap(vec![(number, table.clone())], None).await? {
            bail!("someone else committed first");
        }
        let rows: Vec<_> = table.by_slot.values().copied().collect();
        let entry = |(&slot, row): (&u64, &Row)| Entry { version: Version(row.version), slot: Slot(slot) };
        found(Found::Rows(vec![LiveRows {
            keys: writer.seed.keys([&column(&rows, |row| Some(row.id))]),
            entries: table.by_slot.iter().map(entry).collect(),
        }]))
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
    async fn rows(
        &self,
        table: &Arc<TableSchema>,
    ) -> Result<Option<BoxStream<'static, Result<RecordBatch>>>> {
        let rows = self.load(table_number(table)).await?.rows();
        let mut columns = vec![column(&rows, |row| Some(row.id)), column(&rows, |row| Some(row.image.value))];
        if table.columns.len() > 2 {
            columns.push(column(&rows, |row| row.image.extra));
        }
        columns.push(column(&rows, |row| Some(row.version)));
        columns.push(Arc::new(StringArray::new_null(rows.len())));
        Ok(Some(futures::stream::iter([Ok(RecordBatch::try_new(table.arrow(), columns)?)]).boxed()))
    }
}
