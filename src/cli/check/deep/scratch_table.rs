//! Takes a few made-up changes down the worker's own path into a sink.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use futures::TryStreamExt;
use serde_json::json;

use crate::{
    config::Config,
    model::{
        Cell, Cells, Clock, Deletes, Epoch, KeySeed, Offset, Op, Origin, Record, TableName, TableSchema,
        Version,
    },
    normalize::{Normalizer, flat},
    schema,
    sink::{Cuts, Fence, Outcome, Pace, Sink, Terms, Upkept, Writer},
    state::{Budget, Merge, TableIndex, Thresholds},
};

const SCHEMA: &str = "CREATE TABLE scratch (id bigint PRIMARY KEY, at timestamptz)";

pub struct ScratchTable {
    normalizer: Normalizer,
    budget: Arc<Budget>,
    index: TableIndex,
    writer: Writer,
    commits: i64,
}

/// Nobody else knows the table's name.
struct Unrivalled;

#[async_trait]
impl Fence for Unrivalled {
    async fn confirm(&self) -> Result<()> {
        Ok(())
    }
}

impl ScratchTable {
    /// Its name is also that of the mirror that owns it.
    pub fn new(target: TableName, deletes: Deletes, clock: Clock) -> Result<Self> {
        let config = Config::parse("", Path::new("/"))?;
        let tables = schema::parse(SCHEMA).and_then(|tables| schema::map(tables, &config));
        let mut tables = tables.map_err(|error| anyhow!(error))?;
        let (mirror, seed) = (target.table.clone(), KeySeed::default());
        let table = Arc::make_mut(&mut tables.mirrored[0]);
        table.target = target;
        table.deletes = deletes;
        let budget = Budget::new(config.limits.index_bytes(), config.limits.spill_folder);
        Ok(Self {
            index: TableIndex::new(tables.mirrored[0].clone(), &budget, Version(i64::MAX)),
            budget,
            normalizer: Normalizer::new(tables, seed, false),
            writer: Writer { mirror, epoch: Epoch(1), seed, clock, lease: Arc::new(Unrivalled) },
            commits: 0,
        })
    }

    pub fn schema(&self) -> Arc<TableSchema> {
        self.index.table.clone()
    }

    /// Creates it, or claims it again and reads its keys back.
    pub async fn open(&mut self, sink: &dyn Sink, partition_by: &[&str]) -> Result<()> {
        let partition_by = partition_by.iter().map(|&text| text.into()).collect();
        let schema = Arc::new(TableSchema { partition_by, ..TableSchema::clone(&self.index.table) });
        let mut index = TableIndex::new(schema.clone(), &self.budget, self.index.ceiling);
        sink.open(&schema, &Terms::default(), &self.writer, &mut |found| Ok(index.load_found(found)?))
            .await?;
        index.finish_loading()?;
        ensure!(index.digest == self.index.digest, "it does not hold the keys that were committed");
        self.index = index;
        Ok(())
    }

    /// Each commit's version is its number, from 1.
    pub async fn commit(&mut self, sink: &dyn Sink, changes: &[(Op, i64)]) -> Result<()> {
        self.commits += 1;
        let record = |&(op, id): &(Op, i64)| {
            let image = json!({"id": id, "at": 0}).to_string();
            let data = flat::envelope(&self.index.table.name, op, Version(self.commits), &image, &[]);
            Record { data, offset: Offset::Whole }
        };
        let records: Vec<_> = changes.iter().map(record).collect();
        let parsed = self.normalizer.parse("check", &records, Origin::Stream, self.writer.clock.now());
        let thresholds =
            Thresholds { floor: None, horizon: None, ceiling: self.index.ceiling, was_filtered: false };
        let merge = Merge::plan(&self.index, Arc::new(parsed.changes), thresholds, |_, _| None)?;
        let merges = [merge];
        match sink.commit(&merges, Cuts::default(), &self.writer).await?.pop() {
            Some(Outcome::Applied(slots)) => Ok(self.index.apply(&merges[0], slots)?),
            Some(Outcome::NotApplied(error) | Outcome::Unknown(error) | Outcome::Stale(error)) => Err(error),
            _ => bail!("the sink did not apply the commit"),
        }
    }

    pub async fn upkeep(&mut self, sink: &dyn Sink) -> Result<()> {
        match sink.upkeep(self.index.table.id, Pace::Normal, &self.writer).await {
            Upkept::Settled | Upkept::Busy | Upkept::Resting => Ok(()),
            Upkept::Moved(moves) => self.index.follow(moves).await,
            Upkept::Failed(error) | Upkept::Stale(error) => Err(error),
        }
    }

    /// `wanted` is each row's id and version, in order.
    pub async fn read_back(&self, sink: &dyn Sink, wanted: &[(i64, i64)]) -> Result<()> {
        let reader = sink.abilities().reader.context("this sink cannot be read back")?;
        let mut batches = reader.rows(&self.index.table).await?.context("it is gone")?;
        let mut found = Vec::new();
        while let Some(rows) = batches.try_next().await? {
            let cells = Cells::all(&rows);
            for row in 0..rows.num_rows() {
                if let (Cell::Int(id), Cell::Int(version)) = (cells[0].get(row), cells[2].get(row)) {
                    found.push((id, version));
                }
            }
        }
        found.sort();
        ensure!(found == wanted, "its ids and versions are {found:?}, and should be {wanted:?}");
        Ok(())
    }
}
