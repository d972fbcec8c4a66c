//! Plain data that the other modules pass to each other.

mod cell;
mod change;
mod chunk;
mod errors;
mod filter;
mod history;
mod key;
mod lineage;
mod position;
mod privacy;
mod record;
mod scalar;
mod storage;
mod table;
mod time;

pub use cell::{Cell, Cells, decimal_text, float_json};
pub use change::{Changes, Counts, Op, Origin, versions_of};
pub use chunk::{ChunkId, PieceRole};
pub use errors::{Fault, Next, Outage, Stop};
pub use filter::{Condition, Filter, Judge, Operator, Term};
pub use history::{COMMITTED_AT_COLUMN, LOADED_AT_COLUMN, OP_COLUMN, SNAPSHOT, TableKind};
pub use key::{Digest, Key, KeySeed};
pub use lineage::{ColumnNumber, FormerName, Identity, KnownColumn, Lineage, Newcomers, Played, Standing};
pub use position::{Advance, FilePosition, Position, Positions, SequenceNumber, ShardPosition, Start};
pub use privacy::{Hash, HashKey, Privacy, SourceType};
pub use record::{DeadLetter, MAX_RECORD_BYTES, Offset, Record};
pub use scalar::{Scalar, names_a_zone, parse_moment};
pub use storage::{Deletes, SortKey};
pub use table::{
    Column, Kind, Lookback, Overlap, RESCUED_COLUMN, TableId, TableName, TableSchema, VERSION_COLUMN,
};
pub use time::{Clock, DAY_MICROS, Epoch, Time, Version};
