//! Where the copy is kept.

pub mod firehose;
mod fit;
pub mod iceberg;
pub mod postgres;

use std::sync::Arc;

use anyhow::Result;
use arrow_array::RecordBatch;
use async_trait::async_trait;
use futures::stream::BoxStream;

use crate::{
    model::{Changes, Epoch, KeySeed, TableSchema, Version},
    state::{Merge, TableIndex},
};

/// A destination for merged changes.
///
/// A [`crate::model::Stop`] ends the worker: it has been fenced, or the failure is permanent.
/// After any other error the call is made again. If the failed call may have changed a table
/// (its outcome is unknown), or someone else has, the sink clears that index's `is_current`, at
/// once or at its next look; the table is then opened again and the batch merged anew.
#[async_trait]
pub trait Sink: Send + Sync {
    /// None if the sink cannot be read back. Its index then holds versions only, as tombstones.
    fn reader(&self) -> Option<Arc<dyn Reader>>;

    /// Says whether the table exists, and refuses one that cannot take this schema or is not
    /// `mirror`'s to write. Changes nothing.
    async fn check(&self, table: &TableSchema, mirror: &str) -> Result<bool>;

    /// Creates or extends each table, makes every earlier attempt to write to it fail from now
    /// on, and then loads its live rows into its empty index. The caller finishes the loading, so the
    /// index cannot be read here.
    async fn open(&mut self, tables: Vec<&mut TableIndex>, writer: &Writer) -> Result<()>;

    /// Why the sink could never take this row, which then becomes a dead letter.
    fn refusal(&self, _table: &TableSchema, _changes: &Changes, _row: usize) -> Option<String> {
        None
    }

    /// Applies each merge to its table, atomically for a sink that can be read, and then to its
    /// index. Returns only when all are durable. After an error some may have been applied.
    /// With a `cut`, the tables then hold whole transactions up to it, and the sink publishes that.
    async fn commit(
        &mut self,
        work: Vec<(&Merge, &mut TableIndex)>,
        writer: &Writer,
        cut: Option<Version>,
    ) -> Result<()>;

    /// A short step of looking after the tables, between commits. It never changes their rows.
    /// Returns whether work is still under way.
    async fn upkeep(
        &mut self,
        _tables: Vec<&mut TableIndex>,
        _writer: &Writer,
        _is_behind: bool,
    ) -> Result<bool> {
        Ok(false)
    }
}

/// Reads what a sink really stores. Works beside a writer, and in another process.
#[async_trait]
pub trait Reader: Send + Sync {
    /// The live rows of one state of the table, laid out as [`TableSchema::arrow`]. None if there
    /// is no such table.
    async fn rows(&self, table: &Arc<TableSchema>)
    -> Result<Option<BoxStream<'static, Result<RecordBatch>>>>;
}

/// The lease holder, as a sink needs to know it.
#[derive(Clone)]
pub struct Writer {
    pub mirror: String,
    pub epoch: Epoch,
    pub seed: KeySeed,
    pub lease: Arc<dyn Fence>,
}

#[async_trait]
pub trait Fence: Send + Sync {
    /// Fails with `Stop::Fenced` if the lease has passed to someone else.
    async fn confirm(&self) -> Result<()>;
}
