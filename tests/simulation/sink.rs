//! A sink that behaves as Iceberg does: rows are deleted by position, and each table is
//! committed on its own, by compare-and-swap.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, bail, ensure};
use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray, cast::AsArray, types::Int64Type};
use async_trait::async_trait;
use dsql_mirror::{
    model::{TableSchema, Version},
    sink::{Reader, Sink, Writer},
    state::{Entry, LiveRows, Merge, Slot, TableIndex},
};
use futures::{StreamExt, stream::BoxStream};

use crate::{
    checker::{Row, TABLES},
    faults::Process,
    world::table_number,
};

#[derive(Clone, Default)]
pub struct Table {
    snapshot: u64,
    cut: Option<Version>,
    by_slot: BTreeMap<u64, Row>,
}

impl Table {
    pub fn rows(&self) -> Vec<Row> {
        self.by_slot.values().copied().collect()
    }
}

#[derive(Clone)]
pub struct Tables {
    pub process: Process,
    pub snapshots: [u64; TABLES],
}

impl Tables {
    async fn load(&self, table: usize) -> Result<Table> {
        Ok(self.process.read(async { self.process.world.lock().sink[table].clone() }).await?)
    }

    async fn swap(&mut self, table: usize, mut next: Table, writer: &Writer) -> Result<()> {
        writer.lease.confirm().await?;
        let (world, base) = (self.process.world.clone(), next.snapshot);
        next.snapshot += 1;
        let swap = async move {
            let mut world = world.lock();
            ensure!(world.sink[table].snapshot == base, "someone else committed first");
            world.checker.sink_shows(table, next.rows());
            if let Some(cut) = next.cut {
                world.checker.sink_claims(table, next.rows(), cut.0);
            }
            world.sink[table] = next;
            Ok(())
        };
        self.process.write(swap).await??;
        self.snapshots[table] = base + 1;
        Ok(())
    }
}

fn column(rows: &[Row], field: impl Fn(&Row) -> i64) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(rows.iter().map(field)))
}

#[async_trait]
impl Sink for Tables {
    fn reader(&self) -> Option<Arc<dyn Reader>> {
        Some(Arc::new(self.clone()))
    }

    async fn check(&self, _: &TableSchema, _: &str) -> Result<bool> {
        Ok(true)
    }

    async fn open(&mut self, tables: Vec<&mut TableIndex>, writer: &Writer) -> Result<()> {
        for index in tables {
            let table = self.load(table_number(&index.table)).await?;
            self.swap(table_number(&index.table), table.clone(), writer).await?;
            let entries = table
                .by_slot
                .iter()
                .map(|(&slot, row)| Entry { version: Version(row.version), slot: Slot(slot) });
            index.load(&[LiveRows {
                keys: writer.seed.keys([&column(&table.rows(), |row| row.id)]),
                entries: entries.collect(),
            }])?;
        }
        Ok(())
    }

    async fn commit(
        &mut self,
        work: Vec<(&Merge, &mut TableIndex)>,
        writer: &Writer,
        cut: Option<Version>,
    ) -> Result<()> {
        for (merge, index) in work {
            let (number, mut slots) = (table_number(&merge.table), Vec::new());
            if merge.changes_rows() {
                let mut table = self.load(number).await?;
                if table.snapshot != self.snapshots[number] {
                    index.is_current = false;
                    bail!("the table has moved");
                }
                table.by_slot.retain(|slot, _| {
                    merge.winners.iter().all(|w| w.replaces.is_none_or(|old| old.slot.0 != *slot))
                });
                for winner in merge.upserts() {
                    let rows = &merge.changes[winner.at.0 as usize].rows;
                    let field =
                        |at: usize| rows.column(at).as_primitive::<Int64Type>().value(winner.at.1 as usize);
                    let slot = (table.snapshot << 20) + slots.len() as u64;
                    table.by_slot.insert(slot, Row { id: field(0), value: field(1), version: field(2) });
                    slots.push(Slot(slot));
                }
                table.cut = cut;
                self.swap(number, table, writer).await?;
            }
            index.apply(merge, slots.into_iter())?;
        }
        Ok(())
    }
}

#[async_trait]
impl Reader for Tables {
    async fn rows(
        &self,
        table: &Arc<TableSchema>,
    ) -> Result<Option<BoxStream<'static, Result<RecordBatch>>>> {
        let rows = self.load(table_number(table)).await?.rows();
        let rescued = Arc::new(StringArray::new_null(rows.len()));
        let columns = vec![
            column(&rows, |row| row.id),
            column(&rows, |row| row.value),
            column(&rows, |row| row.version),
            rescued,
        ];
        Ok(Some(futures::stream::iter([Ok(RecordBatch::try_new(table.arrow(), columns)?)]).boxed()))
    }
}
